"""Chooses among a workload's layers, and fills in what they leave open."""

import itertools
import random
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any

import torch

from convtune.core.errors import InvalidWorkload
from convtune.core.problem import DIRECTIONS, Problem
from convtune.formats.layer import DETAILS, ConvLayer

_MOST_LISTED = 20
_OPEN = ("dtype", "layout", "direction", "bias")  # ConvLayer's fields before DETAILS.
_open_values = attrgetter(*_OPEN)
_fixed_values = attrgetter(*(f.name for f in fields(ConvLayer) if f.name not in _OPEN + DETAILS))
_details = attrgetter(*DETAILS)


@dataclass(frozen=True, slots=True)
class LayerProblem:
    """A problem to run. `layer` leaves nothing open, and has the direction that users know."""

    layer: ConvLayer
    problem: Problem


@dataclass(frozen=True, slots=True)
class Selection:
    """`name` and `family` hold globs. An empty tuple lets everything through.

    `dtype`, `layout` and `direction` filter the layers that state a value, and supply each of
    their values to those that do not. `bias` only supplies.
    """

    name: tuple[str, ...] = ()
    family: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    layout: tuple[str, ...] = ()
    direction: tuple[str, ...] = ()
    bias: bool | None = None
    sample: int | None = None
    seed: int = 0

    def layers(self, workload: Sequence[ConvLayer]) -> list[ConvLayer]:
        """A sample is drawn from single problems, so its layers leave nothing open."""
        layers = list(workload)
        for field in ("family", "name", "dtype", "layout", "direction"):
            layers = _filtered(layers, field, getattr(self, field))
        layers = _supplied(
            layers,
            dtype=self.dtype,
            layout=self.layout,
            direction=self.direction,
            bias=() if self.bias is None else (self.bias,),
        )
        if self.sample is None:
            return layers
        layers = _completed(layers)
        chosen = random.Random(self.seed).sample(range(len(layers)), min(self.sample, len(layers)))
        return [layers[index] for index in sorted(chosen)]

    def entries(
        self, workload: Sequence[ConvLayer], device: torch.device | str | None
    ) -> list[LayerProblem]:
        return [
            LayerProblem(layer, layer.problem(device))
            for layer in _completed(self.layers(workload))
        ]


def _filtered(layers: list[ConvLayer], field: str, patterns: Sequence[str]) -> list[ConvLayer]:
    if not patterns:
        return layers
    values = dict.fromkeys(getattr(layer, field) for layer in layers)
    kept = {v for v in values if v is None or any(_matches(v, pattern) for pattern in patterns)}
    if not kept:
        raise InvalidWorkload(
            f"no layer has the {field} {' or '.join(patterns)}; "
            f"those to choose from have {_listed(list(values))}"
        )
    return [layer for layer in layers if getattr(layer, field) in kept]


def _matches(value: str, pattern: str) -> bool:
    # macOS stores an accent as a character of its own.
    value, pattern = (unicodedata.normalize("NFC", text).lower() for text in (value, pattern))
    # Equality counts too, since a name such as blocks[0] is no glob for itself.
    return value == pattern or fnmatchcase(value, pattern)


def _listed(values: Sequence[str]) -> str:
    more = len(values) - _MOST_LISTED
    return ", ".join(values[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _completed(layers: Iterable[ConvLayer]) -> list[ConvLayer]:
    return _supplied(
        layers, dtype=["float32"], layout=["channels_first"], direction=DIRECTIONS, bias=[False]
    )


def _supplied(layers: Iterable[ConvLayer], **choices: Sequence[Any]) -> list[ConvLayer]:
    """Each layer once for every combination of the choices that it leaves open."""
    if not any(choices.values()):
        return list(layers)
    offered = [tuple(dict.fromkeys(choices[field])) or (None,) for field in _OPEN]
    result: list[ConvLayer] = []
    for layer in layers:
        fixed, stated, details = _fixed_values(layer), _open_values(layer), _details(layer)
        options = [o if s is None else (s,) for s, o in zip(stated, offered, strict=True)]
        result += [ConvLayer(*fixed + values + details) for values in itertools.product(*options)]
    return result
