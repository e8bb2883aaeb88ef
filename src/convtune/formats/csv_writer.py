"""Writes layers as the CSV that csv_reader reads back."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, TextIO

from convtune.formats import spellings
from convtune.formats.layer import Layer

# Other locales' separators too: split there, the rest of a name could start a formula.
_NEEDS_QUOTES = re.compile(r'[",;|]')
_ROWS_A_WRITE = 1024  # Standard output may have no buffer.


def write_csv(layers: Sequence[Layer], file: TextIO) -> None:
    """The columns are Layer's fields, less those that every layer leaves open."""
    fields = [field.name for field in dataclasses.fields(Layer)]
    columns = [f for f in fields if any(getattr(layer, f) is not None for layer in layers)]
    file.write(",".join(columns) + "\n")
    for start in range(0, len(layers), _ROWS_A_WRITE):
        rows = map(attrgetter(*columns), layers[start : start + _ROWS_A_WRITE])
        file.write("".join(",".join(map(_cell, values)) + "\n" for values in rows))


@functools.lru_cache(maxsize=4096)  # Long files repeat few values.
def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        text = spellings.guarded(value)
        return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
    if isinstance(value, tuple):
        return "x".join(map(_axis if isinstance(value[0], tuple) else str, value))
    return str(int(value))


def _axis(pair: tuple[int, int]) -> str:
    low, high = pair
    return str(low) if low == high else f"{low}:{high}"
