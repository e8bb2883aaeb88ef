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


def write_csv(layers: Sequence[Layer], file: TextIO) -> None:
    """The columns are Layer's fields, less those that every layer leaves open."""
    fields = [field.name for field in dataclasses.fields(Layer)]
    columns = [f for f in fields if any(getattr(layer, f) is not None for layer in layers)]
    file.write(",".join(columns) + "\n")
    for values in map(attrgetter(*columns), layers) if layers else ():
        file.write(",".join(map(_cell, values)) + "\n")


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
