"""Overlapping windows of a tensor shaped (images, groups, channels, *space), as strided views.

A grid is a list of levels, each with a (count, step) for every spatial axis. With two levels,

    windows[n, g, c, i, j] = x[n, g, c, start + i*step_0 + j*step_1]

where i and j have one entry per axis. Taps and outputs are two such levels; so are tiles and the
positions within a tile.
"""

import math
from collections.abc import Iterable, Sequence
from types import EllipsisType

import torch

from convtune.layouts import Layout
from convtune.problem import Shape

Grid = Sequence[Sequence[tuple[int, int]]]


def extents(grid: Grid) -> Shape:
    """How far the grid stretches along each axis."""
    axes = zip(*grid, strict=True)
    return tuple(1 + sum((count - 1) * step for count, step in axis) for axis in axes)


def covered(grid: Grid) -> int:
    """Elements a channel in the copy that `gather` or `scatter` may have to make."""
    return math.prod(extents(grid))


def windows(tensor: torch.Tensor, grid: Grid) -> torch.Tensor:
    shape, strides = list(tensor.shape[:3]), list(tensor.stride()[:3])
    for level in grid:
        for (count, step), stride in zip(level, tensor.stride()[3:], strict=True):
            shape.append(count)
            strides.append(step * stride)
    return tensor.as_strided(shape, strides)


def gather(
    tensor: torch.Tensor, starts: Sequence[int], grid: Grid, dtype: torch.dtype, layout: Layout
) -> torch.Tensor:
    """The windows. If they leave the tensor, they view a padded copy of this dtype and layout."""
    wanted = extents(grid)
    inside = crop(tensor, starts, wanted)
    if inside.shape[3:] == wanted:
        return windows(inside, grid)
    padded = allocate(tensor, wanted, dtype, layout).zero_()
    crop(padded, [-start for start in starts], tensor.shape[3:]).copy_(inside)
    return windows(padded, grid)


def scatter(values: torch.Tensor, target: torch.Tensor, grid: Grid, layout: Layout) -> None:
    """Writes windows that do not overlap, and drops what lies past the target's end."""
    wanted = extents(grid)
    if target.shape[3:] == wanted:
        windows(target, grid).copy_(values)
        return
    whole = allocate(target, wanted, target.dtype, layout)
    windows(whole, grid).copy_(values)
    target.copy_(crop(whole, [0] * len(wanted), target.shape[3:]))


def crop(tensor: torch.Tensor, starts: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
    """The part of a box that lies inside the tensor, which may be empty."""
    box = (slice(max(s, 0), max(s + n, 0)) for s, n in zip(starts, lengths, strict=True))
    return at(tensor, box)


def at(tensor: torch.Tensor, index: Iterable[slice | int | None]) -> torch.Tensor:
    """Indexes the last axes, however many come before them."""
    whole_index: list[EllipsisType | slice | int | None] = [..., *index]
    return tensor[tuple(whole_index)]


def allocate(
    like: torch.Tensor, space: Sequence[int], dtype: torch.dtype, layout: Layout
) -> torch.Tensor:
    """Uninitialised, with the images, groups, channels and device of `like`."""
    images, groups, channels = like.shape[:3]
    if layout == "channels_first":
        return torch.empty((images, groups, channels, *space), dtype=dtype, device=like.device)
    memory = torch.empty((images, *space, groups, channels), dtype=dtype, device=like.device)
    return memory.movedim((-2, -1), (1, 2))


def packed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Contiguous and of this dtype, in at most one copy."""
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()
