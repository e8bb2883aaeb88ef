"""The launches of a Formula: cuda/channelwise.cu. Sizes are arguments."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from convtune.backends.kernels.launches import Launch, Macro, Schedule, divisor, read
from convtune.core.arithmetic import ceil_div, round_up
from convtune.core.formula import Formula, Result
from convtune.core.hardware import Hardware
from convtune.core.layouts import MAX_ALIGNMENT
from convtune.launch.program import Offset, Slot

_THREADS = 256
_RESIDENT = 2  # Blocks on each multiprocessor.
# Multiprocessors differ in speed, which more blocks even out. But each has to add its sums up.
_WAVE_BYTES, _WAVE_BYTES_WITH_SUMS = 32 << 20, 256 << 20
_MOST_WAVES = 16
_LOADS = 8  # That a thread has in flight.
_MOST_LANES = 32


class Operand(NamedTuple):
    """Its channels are contiguous. Strides are in elements, and 0 where it is broadcast."""

    address: Offset
    dtype: torch.dtype
    sample_stride: int
    pixel_stride: int
    has_channels: bool = True


class Size(NamedTuple):
    samples: int
    channels: int
    pixels: int


def narrowest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """A mask does not count."""
    return min({torch.float32, *dtypes} - {torch.bool}, key=lambda each: each.itemsize)


def vector_length(channels: int, dtypes: Sequence[torch.dtype]) -> int:
    """The channels that one thread takes. Each operand must be aligned to them, or to 16 bytes."""
    return math.gcd(channels, MAX_ALIGNMENT // narrowest(dtypes).itemsize)


def schedule(
    formula: Formula, size: Size, operands: Sequence[Operand], hardware: Hardware
) -> Schedule:
    """`operands` are the formula's inputs, and then its results."""
    inputs, results = list(operands[: formula.inputs]), list(operands[formula.inputs :])
    sums = [index for index, each in enumerate(formula.results) if each.reduction]
    terms = size.pixels * (1 if formula.by_sample else size.samples)
    factors = [1 / terms if formula.results[i].reduction == "mean" else 1.0 for i in sums]
    moved = math.prod(size) * sum(each.dtype.itemsize for each in operands if each.pixel_stride)
    waves = min(max(moved // (_WAVE_BYTES_WITH_SUMS if sums else _WAVE_BYTES), 1), _MOST_WAVES)
    grid = _Grid(formula, size, operands, waves * _RESIDENT * hardware.processors)
    if not sums or (grid.splits == 1 and (formula.by_sample or grid.sets == 1)):
        return Schedule([grid.launch(operands, factors)])

    count = grid.sets * grid.splits * size.channels
    part_bytes = round_up(4 * count, MAX_ALIGNMENT)
    strides = grid.splits * size.channels, size.channels
    parts = [
        Operand(Offset(Slot.WORKSPACE, index * part_bytes), torch.float32, *strides)
        for index in range(len(sums))
    ]
    merged = [*parts, *(results[index] for index in sums)]
    for index, part in zip(sums, parts, strict=True):
        results[index] = part
    merging = Formula(
        tuple(("input", index) for index in range(len(sums))),
        tuple(Result(index, "float32", "sum") for index in range(len(sums))),
        formula.by_sample,
    )
    second = _Grid(merging, Size(grid.sets, size.channels, grid.splits), merged, blocks=0)
    launches = grid.launch([*inputs, *results], [1.0] * len(sums)), second.launch(merged, factors)
    return Schedule(launches, len(sums) * part_bytes)


class _Grid:
    """With no `blocks` to aim for, no sum is split."""

    def __init__(
        self, formula: Formula, size: Size, operands: Sequence[Operand], blocks: int
    ) -> None:
        self._formula = formula
        inputs = operands[: formula.inputs]
        self._count = vector_length(size.channels, [each.dtype for each in operands])
        # A batch is one long image if each sample goes on where the last one ended.
        is_one = all(x.sample_stride == size.pixels * x.pixel_stride for x in operands)
        self.sets, self._pixels = (
            (1, size.samples * size.pixels) if is_one else (size.samples, size.pixels)
        )
        loads = sum(
            ceil_div(self._count * each.dtype.itemsize, MAX_ALIGNMENT)
            for each in inputs
            if each.pixel_stride
        )
        self._items = max(_LOADS // max(loads, 1), 1)
        self._vectors, steps = size.channels // self._count, ceil_div(self._pixels, self._items)
        most_lanes = _MOST_LANES if blocks else min(max(_THREADS // steps, 2), _MOST_LANES)
        lanes = ceil_div(self._vectors, ceil_div(self._vectors, most_lanes))
        # Even, so that slabs share no 32-byte sector.
        self._lanes = lanes + lanes % 2 * (lanes < self._vectors)
        self._slabs = ceil_div(self._vectors, self._lanes)
        self._walkers = min(_THREADS // self._lanes, steps)
        rounds = ceil_div(steps, self._walkers)
        self.splits = max(min(blocks // (self.sets * self._slabs), rounds), 1)

    def launch(self, operands: Sequence[Operand], factors: Sequence[float]) -> Launch:
        """`factors` scale the sums."""
        formula = self._formula
        has_pixels = [each.pixel_stride > 0 for each in operands[: formula.inputs]]
        code, numbers = _code(formula, has_pixels)
        dtype = narrowest({x.dtype for x in operands} | formula.dtypes)
        images = {each.dtype for each in formula.results if not each.reduction}
        constants = {
            **code,
            "THREADS": _THREADS,
            "MIN_BLOCKS": _RESIDENT,
            "OPERANDS": len(operands),
            "INPUTS": formula.inputs,
            "NUMBERS": len(factors) + len(numbers) + 1,
            "COUNT": self._count,
            "ITEMS": self._items,
            "IS_PRECISE": dtype == torch.float32 or "float32" in images,
            "BYTES": [each.dtype.itemsize for each in operands],
            "HAS_CHANNELS": [each.has_channels for each in operands],
            "HAS_PIXELS": has_pixels,
        }
        blocks = self.sets * self.splits * self._slabs
        arguments = {
            "operands": [
                {
                    "data": each.address,
                    "set_step": each.sample_stride * (self.sets > 1),
                    "pixel_step": each.pixel_stride,
                }
                for each in operands
            ],
            "lanes": divisor(self._lanes),
            "slabs": divisor(self._slabs),
            "splits": divisor(self.splits),
            "walkers": self._walkers,
            "vectors": self._vectors,
            "pixels": self._pixels,
            "blocks": blocks,
            "numbers": [_bits(each) for each in (*factors, *numbers, 0.0)],
        }
        size = blocks, self._lanes * self._walkers, 4 * len(factors) * _THREADS * self._count
        prelude = read("functions.cuh")
        return Launch("channelwise.cu", dtype, constants, *size, arguments, (), prelude, True)


def _code(formula: Formula, has_pixels: Sequence[bool]) -> tuple[dict[str, Macro], list[float]]:
    """The kernel's three macros, and the numbers that it takes as arguments, after the factors."""
    varies: list[bool] = []
    for name, *given in formula.steps:
        is_fixed = name == "constant" or (name == "input" and not has_pixels[given[0]])
        varies.append(not is_fixed and (name == "input" or any(varies[i] for i in given)))
    steps = list(zip(formula.steps, varies, strict=True))
    # The compiler can simplify with a literal, which only pays where it runs for each pixel.
    literals = {i for (name, *given), each in steps if each and name != "input" for i in given}
    sums = [(i, each) for i, each in enumerate(formula.results, formula.inputs) if each.reduction]
    once, repeated, numbers = list[str](), list[str](), list[float]()
    for index, ((name, *given), is_repeated) in enumerate(steps):
        if name == "input":
            text = f"input<{given[0]}>({'loaded' if is_repeated else 'fixed'})"
        elif name == "constant" and index in literals:
            text = f"__uint_as_float({_bits(given[0]) % 2**32}u)"
        elif name == "constant":
            text = f"number({len(sums) + len(numbers)})"
            numbers.append(given[0])
        elif name in Formula.ROUNDINGS:
            text = f"rounded(v{given[0]})"
        else:
            text = f"aten::{name}({', '.join(f'v{i}' for i in given)})"
        (repeated if is_repeated else once).append(f"const Values v{index} = {text};")
    for index, result in enumerate(formula.results, formula.inputs):
        if result.reduction:
            once.append(f"Values sum{index} = 0.0f;")
            repeated.append(f"sum{index} = sum{index} + v{result.step};")
        else:
            repeated.append(f"store<{index}>(v{result.step}, pixel);")
    ending = [f"share({which}, sum{index});" for which, (index, _) in enumerate(sums)]
    ending += ["__syncthreads();"] * bool(sums)
    ending += [f"store_sum<{i}>({which}, number({which}));" for which, (i, _) in enumerate(sums)]
    parts = {"BY_CHANNEL": once, "BY_PIXEL": repeated, "SUMS": ending}
    return {name: Macro(" ".join(lines)) for name, lines in parts.items()}, numbers


def _bits(number: float) -> int:
    single = torch.tensor(number, dtype=torch.float32, device="cpu").item()  # It may overflow.
    return int(struct.unpack("<i", struct.pack("<f", single))[0])
