"""The launches of cuda/max_pool.cu and cuda/max_pool_gradient.cu. Sizes are arguments."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from convtune.backends.kernels.channelwise import vector_length
from convtune.backends.kernels.geometry import Place, View
from convtune.backends.kernels.launches import Constants, Fields, Launch, divisor
from convtune.core.arithmetic import ceil_div
from convtune.launch.program import Slot

MOST_TAPS = 128  # A tap's number is an int8.
_MOST_CELL = 256  # Pixels that a thread writes.
_MOST_AREA = 1 << 15  # That a dilated window spans.
_THREADS = 256
_RESIDENT = 2  # Blocks on each multiprocessor, at least.


class Window(NamedTuple):
    """One entry for each spatial axis."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @property
    def extents(self) -> list[int]:
        return [(n - 1) * step + 1 for n, step in zip(self.size, self.dilation, strict=True)]

    @property
    def fits(self) -> bool:
        return (
            math.prod(self.size) <= MOST_TAPS
            and math.prod(self.stride) <= _MOST_CELL
            and math.prod(self.extents) <= _MOST_AREA
        )

    def shifts(self) -> list[tuple[int, ...]]:
        """For each tap, where it lies in the first window."""
        axes = zip(self.size, self.padding, self.dilation, strict=True)
        return list(itertools.product(*(range(-low, n * d - low, d) for n, low, d in axes)))


class Image(NamedTuple):
    """Of the shape (batch, channels, *space), with contiguous channels."""

    slot: Slot
    shape: Sequence[int]
    strides: Sequence[int]

    def fields(self) -> Fields:
        size = Place(*self.shape[:2], *_in_3d(self.shape[2:], 1))
        steps = self.strides[0], 1, *_in_3d(self.strides[2:], 0)
        used = Place(*(step * (n > 1) for n, step in zip(size, steps, strict=True)))
        return View(self.slot, size, used, vector=1).fields()


def forward(
    window: Window, dtype: torch.dtype, whole: Image, pooled: Image, places: Slot
) -> Launch:
    shifts = window.shifts()
    tables = {"TAPS": len(shifts), "SHIFTS": _table(shifts)}
    return _launch("max_pool.cu", tables, pooled.shape[2:], window, dtype, whole, pooled, places)


def gradient(
    window: Window, dtype: torch.dtype, whole: Image, pooled: Image, places: Slot
) -> Launch:
    seen: dict[tuple[int, ...], list[tuple[int, tuple[int, ...]]]] = {
        pixel: [] for pixel in itertools.product(*map(range, window.stride))
    }
    for tap, shift in reversed(list(enumerate(window.shifts()))):
        cells, pixel = zip(*map(divmod, shift, window.stride), strict=True)
        seen[pixel].append((tap, tuple(-each for each in cells)))
    # The pixel with the most windows comes first, so that most loads start together.
    steps = [
        (pixel, tap, near, index + 1 >= len(seen[pixel]))
        for pixel in sorted(seen, key=lambda each: -len(seen[each]))
        for index, (tap, near) in enumerate(seen[pixel] or [(-1, (0,) * len(pixel))])
    ]
    pixels, taps, windows, is_last = zip(*steps, strict=True)
    distinct = list(dict.fromkeys(windows))
    tables = {
        "NEAR_COUNT": len(distinct),
        "NEAR": _table(distinct),
        "STEPS": len(steps),
        "PIXELS": _table(pixels),
        "WINDOWS": list(map(distinct.index, windows)),
        "IS_NEW": [windows.index(each) == step for step, each in enumerate(windows)],
        "PLACES": taps,
        "IS_LAST": is_last,
    }
    grid = list(map(ceil_div, whole.shape[2:], window.stride))
    return _launch("max_pool_gradient.cu", tables, grid, window, dtype, whole, pooled, places)


def _launch(
    file: str,
    tables: Constants,
    grid: Sequence[int],
    window: Window,
    dtype: torch.dtype,
    whole: Image,
    pooled: Image,
    places: Slot,
) -> Launch:
    samples, channels = whole.shape[:2]
    count = vector_length(channels, [dtype])
    depths, rows, columns = _in_3d(grid, 1)
    cells = samples * math.prod(grid) * channels // count
    constants = {
        "THREADS": _THREADS,
        "MIN_BLOCKS": _RESIDENT,
        "COUNT": count,
        "RANK": len(grid),
        "STRIDE": _in_3d(window.stride, 1),
        **tables,
    }
    arguments = {
        "whole": whole.fields(),
        "pooled": pooled.fields(),
        "places": places,
        "vectors": divisor(channels // count),
        "columns": divisor(columns),
        "rows": divisor(rows),
        "depths": divisor(depths),
        "cells": cells,
    }
    return Launch(file, dtype, constants, ceil_div(cells, _THREADS), _THREADS, 0, arguments)


def _in_3d(values: Sequence[int], missing: int) -> list[int]:
    return [*[missing] * (3 - len(values)), *values]


def _table(points: Sequence[Sequence[int]]) -> list[int]:
    return [each for point in points for each in _in_3d(point, 0)]
