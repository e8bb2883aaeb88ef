"""Workload CSV. It is read with whole shapes in a cell, or with one number a column.

It is written in the first form.
"""

import contextlib
import dataclasses
import difflib
import functools
import gc
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import PurePath
from typing import Any, TextIO

from convtune.core.errors import InvalidWorkload
from convtune.core.fusion import PLAIN
from convtune.formats import spellings
from convtune.formats.layer import DETAILS, ConvLayer
from convtune.formats.request import Request
from convtune.formats.table import Row, Table, error_at, find_table, is_comment

_SHAPES = ("input", "weight")
_NUMBERS = ("n", "c", "h", "w", "k", "r", "s")
_FORMS = f"{' and '.join(_SHAPES)}, or {', '.join(_NUMBERS)}"

_GEOMETRY: Mapping[str, Callable[[str], Any]] = {
    "input": spellings.sizes,
    "weight": spellings.sizes,
    **dict.fromkeys(_NUMBERS, spellings.whole_number),
    "stride": spellings.steps,
    "padding": spellings.padding,
    "dilation": spellings.steps,
    "groups": spellings.whole_number,
    "transposed": spellings.boolean,
    "output_padding": spellings.sizes,
}
_PARSERS: Mapping[str, Callable[[str], Any]] = {
    **_GEOMETRY,
    "name": spellings.unguarded,
    "family": spellings.unguarded,
    "count": spellings.whole_number,
    "dtype": spellings.dtype_or_int8,
    "layout": spellings.layout,
    "direction": spellings.direction,
    "bias": spellings.boolean,
    **{n: functools.partial(spellings.fusion_part, type(p)) for n, p in PLAIN._asdict().items()},
    "vectored": spellings.boolean,
    "tf32": spellings.boolean,
    "alignment": spellings.sizes,
}
_OTHER_TITLES = {
    "input": "input_shape input_size",
    "weight": "weights weight_shape filter filter_shape",
    "stride": "strides",
    "padding": "pad pads",
    "dilation": "dilations",
    "groups": "group",
    "transposed": "transpose",
    "name": "layer_name",
    "dtype": "data_type precision",
    "layout": "data_format memory_format",
}
_COLUMNS = {
    spellings.squeezed(title): column
    for column in _PARSERS
    for title in (column, *_OTHER_TITLES.get(column, "").split())
}
# Titles such as pad_h. To pass over one would tune another convolution than the file means.
# The short ones are cuDNN's (u, v, g) and oneDNN's (sh, ph, dh).
_LOOKALIKES = {
    "stride": r"[hvw]?strid|([uv]|s[hw])$",
    "padding": r"[hvw]?pad|p[hw]$",
    "dilation": r"[hvw]?dila|d[hw]$",
    "groups": r"(g|numgroups|groupcount)$",
}
_EMPTY = ("", "-", "na", "n/a", "nan", "none", "null")
_MOST_TITLES_LISTED = 10
_MOST_ROWS_SAMPLED = 100

# Other locales' separators too: split there, the rest of a name could start a formula.
_NEEDS_QUOTES = re.compile(r'[",;|]')
_ROWS_A_WRITE = 1024  # Standard output may have no buffer.


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Rows make no cycles, and searching them for some takes a fifth of a long file's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def read_csv(text: str, source: str, request: Request | None = None) -> list[ConvLayer]:
    """Every row becomes a layer, or the file is refused. `request` hears of unread columns."""
    table = find_table(text, source, _is_header)
    if table is None:
        raise InvalidWorkload(f"{source}: {_why_no_header(text, source)}")
    for row in table.title:
        if _looks_like_layer(row):
            raise error_at(source, row.line, "this row stands above the header; move it below")
    layers: list[ConvLayer] = []
    header: Sequence[str | None] = []
    unread: list[str] = []
    stem = PurePath(source).stem
    for row in table.rows:
        try:
            try:
                layers.append(_read_layer(header, row.cells, f"{stem}.{len(layers)}"))
            except ValueError:
                # Joined files have a header each. Asking only now spares the other rows the test.
                if not _is_header(row.cells):
                    raise
                header = _read_header(row.cells)
                unread += [t for t, column in zip(row.cells, header, strict=False) if not column]
        except ValueError as cause:
            raise error_at(source, row.line, cause) from None
    if not layers:
        raise InvalidWorkload(f"{source}: there are no rows under the header")
    if titles := [repr(title[:40]) for title in dict.fromkeys(unread) if title]:
        listed = ", ".join(titles[:_MOST_TITLES_LISTED])
        more = ", ..." if len(titles) > _MOST_TITLES_LISTED else ""
        (request or Request()).remark(f"{source}: these columns are not read: {listed}{more}")
    return layers


def resembles_csv(text: str, source: str, *, needs_rows: bool) -> bool:
    """Whether a text that read_csv refuses was meant to be CSV.

    A header alone is weak evidence: a traceback can have the line "input, weight, bias".
    """
    if (table := find_table(text, source, _is_header) or _near_header(text, source)) is None:
        table = find_table(text, source, lambda cells: _looks_like_layer(Row(0, list(cells))))
        return table is not None and not needs_rows and not table.title  # Rows without a header.
    rows = []
    with contextlib.suppress(InvalidWorkload):
        for row in itertools.islice(table.rows, _MOST_ROWS_SAMPLED):
            rows.append(row)  # Those before a fault count.
    if not rows:
        return not needs_rows
    titles = rows[0].cells
    widths = {len(row.cells) for row in (*table.title, *rows[1:]) if _looks_like_layer(row)}
    if needs_rows:
        return _is_header(titles) and len(titles) in widths
    return bool(widths) or 2 * sum(map(bool, _columns(titles))) >= sum(map(bool, titles))


def _near_header(text: str, source: str) -> Table | None:
    return find_table(text, source, lambda cells: sum(map(bool, _columns(cells))) >= 2)


def _columns(titles: Sequence[str]) -> list[str | None]:
    return [_COLUMNS.get(spellings.squeezed(title).strip("#*'")) for title in titles]


def _form(columns: Sequence[str | None]) -> tuple[str, ...] | None:
    return next((form for form in (_SHAPES, _NUMBERS) if set(form) <= set(columns)), None)


def _is_header(cells: Sequence[str]) -> bool:
    return _form(_columns(cells)) is not None


def _why_no_header(text: str, source: str) -> str:
    if not text.strip():
        return "the file is empty"
    rule = f"a header with the columns {_FORMS} is needed"
    table = _near_header(text, source)
    if table is None or (row := next(table.rows, None)) is None:
        return f"{rule}, and there is none"
    found = _columns(row.cells)
    nearest = max((_SHAPES, _NUMBERS), key=lambda form: sum(column in found for column in form))
    missing = ", ".join(column for column in nearest if column not in found)
    return f"{rule}, but the one on line {row.line} lacks {missing}"


def _looks_like_layer(row: Row) -> bool:
    shape = r"(torch\.Size)?\W*\d+(\s*[xX*\N{MULTIPLICATION SIGN},; ]\s*\d+){2,}\W*"
    shapes = sum(bool(re.fullmatch(shape, cell)) for cell in row.cells)
    numbers = sum(bool(re.fullmatch(r"\d[\d.,]*", cell)) for cell in row.cells)
    return not is_comment(row.cells) and (shapes >= len(_SHAPES) or numbers >= len(_NUMBERS))


def _read_header(titles: Sequence[str]) -> list[str | None]:
    """The column at each position; None for one that is not read."""
    columns = _columns(titles)
    unused = _NUMBERS if _form(columns) == _SHAPES else _SHAPES
    for title, column in zip(titles, columns, strict=True):
        if column is None:
            _refuse_lookalike(title, columns)
        elif column not in unused and columns.count(column) > 1:
            raise ValueError(f"the header has the column {column} twice")
    width = max(position for position, title in enumerate(titles) if title) + 1
    return [None if column in unused else column for column in columns[:width]]


def _refuse_lookalike(title: str, present: Sequence[str | None]) -> None:
    word = spellings.squeezed(title)
    if word in ("d", "depth") and _form(present) == _NUMBERS:
        raise ValueError(f"the column {title!r} is not read: 3-D layers need input and weight")
    # A short name is one letter away from too many other words.
    # Files older than the DETAILS may have a column of their own such as "reduction".
    absent = [name for name in _PARSERS if name not in (*present, *DETAILS) and len(name) > 4]
    meant = [c for c, start in _LOOKALIKES.items() if c in absent and re.match(start, word)]
    if meant := meant or difflib.get_close_matches(word, absent, cutoff=0.85):
        raise ValueError(
            f"the column {title!r} is not read, but looks like {meant[0]}: give the values in one "
            f"column named {meant[0]}, or rename this one if it means something else"
        )


def _read_layer(header: Sequence[str | None], cells: Sequence[str], unnamed: str) -> ConvLayer:
    if len(cells) != len(header):
        _check_length(header, cells)
    values: dict[str, Any] = {"name": unnamed}
    for column, cell in zip(header, cells, strict=False):
        if column == "name":
            values[column] = _read_name(cell) or unnamed
        elif column and (value := _read_cell(column, cell)) is not None:
            values[column] = value
    if "," in "".join(cells):
        _refuse_decimal_pairs(dict(zip(header, cells, strict=False)))
    form = _SHAPES if "input" in header else _NUMBERS
    if missing := [column for column in form if column not in values]:
        raise ValueError(f"{missing[0]} has no value; remove the row if it is not a layer")
    if form == _NUMBERS:
        values["input"], values["weight"] = _take_shapes(values)
    return ConvLayer.of(**values)


def _check_length(header: Sequence[str | None], cells: Sequence[str]) -> None:
    counts = f"the header has {len(header)} cells and this row has {len(cells)}"
    if any(cells[len(header) :]):
        raise ValueError(f'{counts}; a value that holds the separator needs quotes, as in "3,3"')
    if cut_off := [column for column in header[len(cells) :] if column in _GEOMETRY]:
        raise ValueError(f"{counts}, so {cut_off[0]} is missing")


def _read_name(cell: str) -> str:
    # The sums of the second form's columns make a valid, enormous convolution.
    if spellings.is_summary(cell):
        raise ValueError(f"{cell!r} looks like a summary: remove the row, or rename it")
    return spellings.unguarded(cell)


def _refuse_decimal_pairs(row: Mapping[str | None, str]) -> None:
    """A padding of 1,0 is a pair, unless the row's other numbers have decimal commas."""
    decimal = [c for c, cell in row.items() if c in _GEOMETRY and spellings.has_decimal_comma(cell)]
    pairs = [column for column in decimal if column in ("padding", "output_padding")]
    for column in pairs if len(decimal) > len(pairs) else ():
        if int(number := row[column].partition(",")[0]):
            raise ValueError(
                f"{column} {row[column]!r} may be one number or two: write {number} or {number}x0"
            )


@functools.lru_cache(maxsize=1 << 14)  # Long files repeat few values.
def _read_cell(column: str, cell: str) -> Any:
    if not cell or (column != "family" and cell.lower() in _EMPTY):
        return None
    try:
        return _PARSERS[column](cell)
    except ValueError as rule:
        shown = cell if len(cell) <= 60 else f"{cell[:60]}..."
        raise ValueError(f"{column} must be {rule}, got {shown!r}") from None


def _take_shapes(values: dict[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    n, c, h, w, k, r, s = map(values.pop, _NUMBERS)
    groups = values.get("groups", 1)
    if groups < 1 or c % groups or k % groups:
        raise ValueError(f"groups must divide c and k, got groups={groups}, c={c} and k={k}")
    channels = (c, k // groups) if values.get("transposed") else (k, c // groups)
    return (n, c, h, w), (*channels, r, s)


def write_csv(layers: Sequence[ConvLayer], file: TextIO) -> None:
    """The columns are ConvLayer's fields, less those that every layer leaves open."""
    fields = [field.name for field in dataclasses.fields(ConvLayer)]
    columns = [f for f in fields if any(getattr(layer, f) is not None for layer in layers)]
    file.write(",".join(columns) + "\n")
    for start in range(0, len(layers), _ROWS_A_WRITE):
        rows = map(attrgetter(*columns), layers[start : start + _ROWS_A_WRITE])
        file.write("".join(",".join(map(_format_cell, values)) + "\n" for values in rows))


@functools.lru_cache(maxsize=4096)  # Long files repeat few values.
def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        text = spellings.guarded(value)
        return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
    if isinstance(value, tuple):
        return "x".join(map(_format_padding if isinstance(value[0], tuple) else str, value))
    return str(int(value)) if isinstance(value, int) else spellings.fusion_text(value)


def _format_padding(pair: tuple[int, int]) -> str:
    low, high = pair
    return str(low) if low == high else f"{low}:{high}"
