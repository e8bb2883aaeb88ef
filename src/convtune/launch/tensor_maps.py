"""Tensors as Hopper's copy engine sees them. A map holds an address, so each run makes its own."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from convtune.launch import driver
from convtune.launch.program import Argument, Call, Offset, Pointer

WORDS = 16

# The numbers of cuda.h. As TF32, float32 is rounded on its way in.
_DATA_TYPES = {torch.int8: 0, torch.float16: 6, torch.bfloat16: 9, torch.float32: 11}
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_FETCH_128_BYTES = 2


@dataclass(frozen=True)
class TensorMap:
    """A dense tensor whose `sizes` start with its channels. A copy takes `rows` x `row_bytes`.

    Without corners, the rows are neighbours on the last axis. With them, they are the points that
    `strides` reach between the corners, running on from row to row and from image to image.
    """

    address: Offset
    dtype: torch.dtype
    sizes: tuple[int, ...]
    rows: int
    row_bytes: int
    lower: tuple[int, ...] = ()  # From the first place of each spatial axis,
    upper: tuple[int, ...] = ()  # and from its last.
    strides: tuple[int, ...] = ()

    def encode_call(self, into: Pointer) -> Call:
        steps = [self.sizes[0] * self.dtype.itemsize]
        for size in self.sizes[1:-1]:
            steps.append(steps[-1] * size)
        rank, channels = len(self.sizes), self.row_bytes // self.dtype.itemsize
        tensor: list[Argument] = [into, _DATA_TYPES[self.dtype], rank, self.address]
        tensor += [Pointer(self.sizes), Pointer(steps)]
        modes = [0, _SWIZZLES[self.row_bytes], _FETCH_128_BYTES, 0]
        if not self.lower:
            box = [_ints([channels, *[1] * (rank - 2), self.rows]), _ints([1] * rank)]
            return Call(driver.library().cuTensorMapEncodeTiled, [*tensor, *box, *modes])
        corners, strides = (_ints(self.lower), _ints(self.upper)), _ints([1, *self.strides, 1])
        walk: list[Argument] = [*corners, channels, self.rows, strides]
        return Call(driver.library().cuTensorMapEncodeIm2col, [*tensor, *walk, *modes])


def _ints(values: Sequence[int]) -> Pointer:
    even = [*values, *[0] * (len(values) % 2)]
    return Pointer(struct.unpack(f"<{len(even) // 2}q", struct.pack(f"<{len(even)}i", *even)))
