"""The launch of a formula on strided tensors: cuda/pointwise.cu. Sizes are arguments."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from convtune.backends import platforms
from convtune.backends.kernels.algorithm import MOST_ELEMENTS, OLDEST_CAPABILITY
from convtune.backends.kernels.launches import Launch, Macro, divisor, read
from convtune.core.arithmetic import ceil_div
from convtune.core.hardware import hardware_of
from convtune.core.layouts import MAX_ALIGNMENT
from convtune.launch.program import Offset

COPY = "store<1>(load<0>());"

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_THREADS = 128
_ITEMS = 4
_MOST_VALUES = 64  # Of one tensor, in a thread's registers.
_LANES = [2**power for power in range(10)]
_FEW_THREADS = 1 << 16
_CONTIGUOUS, _REPEATED, _STRIDED = range(3)


class Strided(NamedTuple):
    """An operand. Its strides, which may be 0 or negative, are for the whole formula's shape."""

    address: Offset
    alignment: int
    dtype: torch.dtype
    strides: tuple[int, ...]
    is_written: bool = False


def can_run(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or dtype not in _DTYPES or platforms.why_not(device):
        return False
    return hardware_of(device).capability >= OLDEST_CAPABILITY


def launch(
    formula: str,
    shape: Sequence[int],
    operands: Sequence[Strided],
    summed: int | None = None,
    rounded: Collection[torch.dtype] = (),
) -> Launch | None:
    """`summed` is the axis of the formula's sums, and `rounded` the types that it rounds to.

    None if the kernel cannot do it, or would be slow.
    """
    halves = {*rounded, *(each.dtype for each in operands)} - {torch.float32}
    spans = (sum((n - 1) * abs(s) for n, s in zip(shape, x.strides, strict=True)) for x in operands)
    if len(halves) > 1 or max(math.prod(shape), *spans) > MOST_ELEMENTS:
        return None
    sizes, steps = _merged_axes(shape, operands, summed)
    access = [{1: _CONTIGUOUS, 0: _REPEATED}.get(own[0], _STRIDED) for own in steps]
    count = _vector_length(sizes[0], operands, steps)
    items, grid = _ITEMS, [sizes[0] // count, *sizes[1:]]
    item_axis = int(len(grid) > 1 and grid[1] >= 4 * _ITEMS)  # There they share what is by channel.
    if summed is not None:
        if _STRIDED in access or not (lanes := _lanes(grid[0], count)):
            return None
        items, item_axis = ceil_div(grid[0], lanes), 0
    elif math.prod(grid) < _FEW_THREADS or grid[item_axis] < 4 * _ITEMS:
        items = 1
    length = grid[item_axis]
    grid[item_axis] = ceil_div(length, items) if summed is None else lanes
    if (threads := math.prod(grid)) > MOST_ELEMENTS:
        return None
    lanes = 1 if summed is None else grid[0]
    block = lanes if lanes > 32 else _THREADS
    blocks = ceil_div(threads, block)
    constants = {
        "FORMULA": Macro(formula),
        "THREADS": block,
        "OPERANDS": len(operands),
        "AXES": len(sizes),
        "COUNT": count,
        "ITEMS": items,
        "ITEM_AXIS": item_axis,
        "LANES": lanes,
        "IS_PRECISE": any(each.is_written and each.dtype.itemsize == 4 for each in operands),
        "BYTES": [each.dtype.itemsize for each in operands],
        "ACCESS": access,
        "IS_SHARED": [own[item_axis] == 0 for own in steps],
    }
    described = [
        {"data": each.address, "steps": [own[0] * count, *own[1:]], "element_step": own[0]}
        for each, own in zip(operands, steps, strict=True)
    ]
    arguments = {"operands": described, "grid": list(map(divisor, grid))}
    arguments |= {"items": length, "threads": threads, "blocks": blocks}  # type: ignore[dict-item]
    dtype, prelude = halves.pop() if halves else torch.float32, read("functions.cuh")
    size = blocks, block, 4 * (lanes // 32) * (lanes > 32)
    return Launch("pointwise.cu", dtype, constants, *size, arguments, prelude=prelude)


def _merged_axes(
    shape: Sequence[int], operands: Sequence[Strided], summed: int | None
) -> tuple[list[int], list[list[int]]]:
    """The sizes from the innermost axis on, and each operand's steps along them."""
    leading = max((each for each in operands if each.is_written), key=lambda x: all(x.strides))
    others = [axis for axis, size in enumerate(shape) if size > 1 and axis != summed]
    axes = [] if summed is None else [summed]
    axes += sorted(others, key=lambda axis: abs(leading.strides[axis]))
    sizes: list[int] = []
    columns: list[list[int]] = []
    for axis in axes or [0]:
        steps = [each.strides[axis] for each in operands]
        is_free = len(sizes) > (summed is not None)
        if is_free and steps == [step * sizes[-1] for step in columns[-1]]:
            sizes[-1] *= shape[axis]
        else:
            sizes.append(shape[axis])
            columns.append(steps)
    return sizes, [list(own) for own in zip(*columns, strict=True)]


def _vector_length(size: int, operands: Sequence[Strided], steps: Sequence[Sequence[int]]) -> int:
    count = math.gcd(size, MAX_ALIGNMENT // min(each.dtype.itemsize for each in operands))
    for each, (inner, *outer) in zip(operands, steps, strict=True):
        widest = MAX_ALIGNMENT // each.dtype.itemsize
        aligned = math.gcd(each.alignment // each.dtype.itemsize, *outer)
        if inner == 1 and aligned < widest:
            count = math.gcd(count, aligned)
    return count


def _lanes(vectors: int, count: int) -> int:
    """The threads that share a sum: those that leave the fewest idle, with a few vectors each."""
    fitting = [n for n in _LANES if ceil_div(vectors, n) * count <= _MOST_VALUES]
    few = [n for n in fitting if ceil_div(vectors, n) <= _ITEMS + 1] or fitting[-1:]
    return min(few, key=lambda n: (ceil_div(vectors, n) * n, n), default=0)
