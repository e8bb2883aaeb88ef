"""Writes layers as the CSV that csv_reader reads back."""

import csv
import dataclasses
from collections.abc import Sequence
from typing import Any, TextIO

from convtune.formats import spellings
from convtune.formats.layer import Layer


def write_csv(layers: Sequence[Layer], file: TextIO) -> None:
    """The columns are Layer's fields, less those that every layer leaves open."""
    fields = [field.name for field in dataclasses.fields(Layer)]
    columns = [f for f in fields if any(getattr(layer, f) is not None for layer in layers)]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(columns)
    for layer in layers:
        writer.writerow(_cell(getattr(layer, column)) for column in columns)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return spellings.guarded(value)
    if isinstance(value, tuple):
        return "x".join(map(_axis, value))
    return str(int(value))


def _axis(value: int | tuple[int, int]) -> str:
    low, high = value if isinstance(value, tuple) else (value, value)
    return str(low) if low == high else f"{low}:{high}"
