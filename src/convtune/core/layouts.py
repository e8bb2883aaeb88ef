"""The two dense memory orders of a tensor shaped (batch, channels, *space)."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

import torch

Layout = Literal["channels_first", "channels_last"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)

MAX_ALIGNMENT = 16  # No kernel gains from an address that is aligned to more bytes.
VECTOR = 4  # Channels that lie side by side in TensorFlow's int8 formats.


def memory_order(axis_count: int, layout: Layout) -> list[int]:
    """The axes, from the outermost in memory to the innermost."""
    axes = list(range(axis_count))
    if layout == "channels_last" and axis_count > 2:
        axes.append(axes.pop(1))
    return axes


def dense_strides(shape: Sequence[int], layout: Layout) -> tuple[int, ...]:
    return strides_in_order(shape, memory_order(len(shape), layout))


def strides_in_order(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def order_of(shape: Iterable[int], strides: Iterable[int]) -> tuple[int, ...]:
    """A tensor's axes, from the outermost in memory. A tie goes to the longer axis."""
    keys = [(-step, -size) for size, step in zip(shape, strides, strict=True)]
    return tuple(sorted(range(len(keys)), key=keys.__getitem__))


def is_dense(shape: Sequence[int], strides: Sequence[int], layout: Layout) -> bool:
    return _same_memory_order(shape, strides, dense_strides(shape, layout))


def _same_memory_order(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """The stride of an axis of size 1 is never used, so it may be anything."""
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def fits_both_layouts(shape: Sequence[int]) -> bool:
    return is_dense(shape, dense_strides(shape, "channels_first"), "channels_last")


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor with exactly these strides; a copy only if its memory order differs."""
    own = tensor.stride()
    if own == strides:
        return tensor
    if _same_memory_order(tensor.shape, own, strides):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The tensor, dense with its axes in this order; a copy only if it is not."""
    return with_strides(tensor, strides_in_order(tensor.shape, order))


def in_layout(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The tensor with the layout's exact strides; a copy only if its memory order differs."""
    return with_strides(tensor, dense_strides(tensor.shape, layout))


def channel_sums(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.sum([0, *range(2, tensor.dim())])


def memory_of(dense: torch.Tensor) -> torch.Tensor:
    """A flat view of the elements, in the order in which they lie in memory."""
    return dense.as_strided([dense.numel()], [1])


def from_vectors(stored: torch.Tensor) -> torch.Tensor:
    """Channels-last, from int8 whose memory is ordered (batch, channels / 4, *space, 4)."""
    count, channels, *sizes = stored.shape
    words = stored.reshape(-1).view(torch.int32).view(count, channels // VECTOR, *sizes)
    moved = words.movedim(1, -1).contiguous().view(-1).view(torch.int8)
    return moved.as_strided(stored.shape, dense_strides(stored.shape, "channels_last"))


def to_vectors(tensor: torch.Tensor) -> torch.Tensor:
    """The inverse of from_vectors()."""
    count, channels, *sizes = tensor.shape
    words = tensor.movedim(1, -1).reshape(-1).view(torch.int32)
    moved = words.view(count, *sizes, channels // VECTOR).movedim(-1, 1).contiguous()
    return moved.view(-1).view(torch.int8).view(tensor.shape)


def alignment_of(tensor: torch.Tensor) -> int:
    """The largest power of two, up to MAX_ALIGNMENT, that divides the tensor's address."""
    address = tensor.data_ptr() | MAX_ALIGNMENT
    return address & -address


def needs_copy(tensor: torch.Tensor, layout: Layout) -> bool:
    """Weights mapped from a safetensors file can be aligned to less than an element's size."""
    is_misaligned = alignment_of(tensor) < tensor.dtype.itemsize
    return is_misaligned or not is_dense(tensor.shape, tensor.stride(), layout)


def alignment_in(tensor: torch.Tensor, layout: Layout) -> int:
    """What the tensor's alignment will be once it is in the layout."""
    return MAX_ALIGNMENT if needs_copy(tensor, layout) else alignment_of(tensor)
