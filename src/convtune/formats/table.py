"""A file's lines, and delimited text as rows under a header. It knows nothing of convolutions."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from convtune.core.errors import InvalidWorkload
from convtune.core.files import decode_text

_SEPARATORS = ",;\t|"
_DOS_END_OF_FILE = "\x1a"
_MOST_TITLE_LINES = 100
_MOST_ROWS = 1_000_000
_LONGEST_HEADER = 1 << 16
_LIST_CONTENT = r"[\d.:()\[\] ,]+"
_LIST_START = re.compile(rf"(torch\.Size)?[(\[]{_LIST_CONTENT}")
_UNTIDY = re.compile(r"[\s\u200b(\[]")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    """`rows` starts with the header. `title` holds the rows above it."""

    title: list[Row]
    rows: Iterator[Row]


def error_at(source: str, line: int, cause: object) -> InvalidWorkload:
    return InvalidWorkload(f"{source}, line {line}: {cause}")


def plain_text(data: bytes, source: str) -> str:
    """With every line ended by a newline alone. Joined files have a byte-order mark each."""
    text = decode_text(data).replace("\ufeff", "").rstrip(_DOS_END_OF_FILE)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Zeros may stand where a crash lost rows, so they are not passed over.
    if (zero := text.find("\0")) >= 0:
        cause = (
            "a NUL byte, so this is not a text file, or it is damaged; save a spreadsheet as CSV"
        )
        raise error_at(source, text.count("\n", 0, zero) + 1, cause)
    return text


def find_table(text: str, source: str, is_header: Callable[[Sequence[str]], bool]) -> Table | None:
    """The separator is the one that splits some line into a header."""
    lines = text.split("\n", _MOST_TITLE_LINES)
    for index, line, separator in _possible_headers(lines[:_MOST_TITLE_LINES]):
        if is_header(_split_line(line, separator)):
            title = [Row(i + 1, _split_line(lines[i], separator)) for i in range(index)]
            body = "\n".join([line, *lines[index + 1 :]])
            return Table(title, _rows(body, separator, index + 1, source))
    return None


def _possible_headers(lines: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """The likeliest first: a title or a comment may well speak of the columns."""
    for separators, commented in itertools.product((_SEPARATORS, " "), (False, True)):
        for index, line in enumerate(lines):
            bare = re.sub(r"^\s*#+ +(?=\w)", "", line)  # NumPy writes its header as a comment.
            if (bare != line) == commented and len(line) <= _LONGEST_HEADER:
                yield from ((index, bare, separator) for separator in separators)


def _split_line(line: str, separator: str) -> list[str]:
    try:
        return _tidy(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
    except csv.Error:
        return []


def _rows(text: str, separator: str, first_line: int, source: str) -> Iterator[Row]:
    # Lines with a digit, since a spreadsheet may save a million empty rows.
    filled = re.finditer(r"\d.*", text.partition("\n")[2])
    if text.count("\n") > _MOST_ROWS and next(itertools.islice(filled, _MOST_ROWS, None), None):
        raise InvalidWorkload(f"{source}: a table can have at most {_MOST_ROWS:,} rows; split it")
    # Strict reading refuses an open quote, which would swallow the rows below it. It also
    # refuses harmless spaces after a closing quote, so those go first.
    if separator != " " and '" ' in text:
        end = re.escape(separator) + r"\n"
        quoted = rf'(?<![^{end} ])("(?:[^"]|"")*+")(?: +(?![^{end}]))?'
        text = re.sub(quoted, r"\1", text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for raw in reader:
            following = first_line + reader.line_num
            if following > line + 1 and _swallows_rows(raw, separator):
                cause = f"a quote here closes on line {following - 1}, which joins the rows between"
                raise error_at(source, line, cause)
            cells = _tidy(raw)
            if not _is_decoration(cells):
                yield Row(line, cells)
            line = following
    except csv.Error as error:
        raise error_at(source, line, f"a quote is misplaced or never closed ({error})") from None


def _swallows_rows(raw: Sequence[str], separator: str) -> bool:
    """Two stray quotes make one cell of all between them. A note of several lines is prose."""
    number = rf"{re.escape(separator)} *[(\[]?\d"
    return any(
        "\n" in cell and cell.count(separator) >= len(raw) - 1 and len(re.findall(number, cell)) > 1
        for cell in raw
    )


def _tidy(raw: list[str]) -> list[str]:
    """Trims the cells, and mends an unquoted (3, 3) that the separator cut in two."""
    if not _UNTIDY.search("".join(raw)):
        return raw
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
