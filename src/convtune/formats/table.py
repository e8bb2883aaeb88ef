"""Splits delimited text into rows under a header. It knows nothing of convolutions."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from convtune.errors import InvalidWorkload

_SEPARATORS = ",;\t| "
_MOST_TITLE_LINES = 100
_LIST_CONTENT = r"[\d.:()\[\] ,]+"
_LIST_START = re.compile(rf"(torch\.Size)?[(\[]{_LIST_CONTENT}")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    """`rows` starts with the header. `title` holds the rows above it."""

    title: list[Row]
    rows: Iterator[Row]


def error_at(source: str, line: int, cause: object) -> InvalidWorkload:
    return InvalidWorkload(f"{source}, line {line}: {cause}")


def find_table(text: str, source: str, is_header: Callable[[Sequence[str]], bool]) -> Table | None:
    """The separator is the one that splits some line into a header."""
    lines = text.split("\n", _MOST_TITLE_LINES)
    for index, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for separator in _SEPARATORS:
            if is_header(_split_line(line, separator)):
                title = [Row(i + 1, _split_line(lines[i], separator)) for i in range(index)]
                return Table(title, _rows("\n".join(lines[index:]), separator, index + 1, source))
    return None


def _split_line(line: str, separator: str) -> list[str]:
    try:
        return _tidy(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
    except csv.Error:
        return []


def _rows(text: str, separator: str, first_line: int, source: str) -> Iterator[Row]:
    # Strict reading refuses an open quote, which would swallow the rows below it. It also
    # refuses harmless spaces after a closing quote, so those go first.
    if separator != " ":
        text = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for raw in reader:
            cells = _tidy(raw)
            if not _is_decoration(cells):
                yield Row(line, cells)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise error_at(source, line, f"a quote is misplaced or never closed ({error})") from None


def _tidy(raw: Sequence[str]) -> list[str]:
    """Trims the cells, and mends an unquoted (3, 3) that the separator cut in two."""
    cells: list[str] = []
    for cell in raw:
        cell = " ".join(cell.replace("\u200b", "").split())
        if cells and _is_open_list(cells[-1]) and re.fullmatch(_LIST_CONTENT, cell):
            cells[-1] += f",{cell}"
        else:
            cells.append(cell)
    return cells


def _is_open_list(cell: str) -> bool:
    if not _LIST_START.fullmatch(cell):
        return False
    return sum(map(cell.count, "([")) > sum(map(cell.count, ")]"))


def is_comment(cells: Sequence[str]) -> bool:
    """A row whose name merely starts with #, such as #1, is not one."""
    first = cells[0] if cells else ""
    return first.startswith("#") and (first[1:2] in (" ", "#") or not any(cells[1:]))


def _is_decoration(cells: Sequence[str]) -> bool:
    """An empty row, a comment, or Markdown's rule or closing fence."""
    return is_comment(cells) or not "".join(cells).strip("-=:+` ")
