"""A View's gather or scatter as one launch of rearrange.cu or slabs.cu, in kernels/cuda."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from convtune.arithmetic import ceil_div
from convtune.backends.forms.slabs import cut_into_slabs
from convtune.backends.forms.views import View, offset_of
from convtune.backends.kernels.launches import NULL, Fields, Launch, divisor
from convtune.launch.program import Offset, Slot
from convtune.layouts import MAX_ALIGNMENT, Layout, dense_strides

BUFFER_ALIGNMENT = 512  # That of PyTorch's allocator, which libraries are used to.
VECTOR_DTYPE = torch.float32  # Four channels of int8 move as one such element, bit for bit.

_THREADS = 256
_CHANNEL_AXIS = 1
_SIDE_BY_SIDE = 4  # Threads whose vectors are neighbours in the inner tensor: two sectors.


class _Digit(NamedTuple):
    size: int
    move: tuple[int, ...]  # The inner offset, the outer one, and each checked coordinate.

    def times(self, factor: int, size: int) -> "_Digit":
        return _Digit(size, tuple(factor * step for step in self.move))


class _Walk(NamedTuple):
    """A view in terms of memory. The digits are in the inner tensor's order, the fastest first."""

    digits: list[_Digit]
    start: tuple[int, ...]
    sizes: list[int]  # Of the checked coordinates.
    is_checked: bool


@dataclass(frozen=True)
class Copy:
    """`alignment` is that of the outer tensor's address."""

    dtype: torch.dtype
    outer_layout: Layout
    view: View
    inner_layout: Layout
    inner: Offset
    outer: Slot
    alignment: int
    adds_bias: bool = False

    def launch(self) -> Launch:
        walk = self._walk()
        return self._in_slabs(walk) or self._in_patches(walk)

    def _walk(self) -> _Walk:
        view = self.view
        reached = [axis for axis, margins in view.margins.items() if any(margins)]
        checked = list(dict.fromkeys([_CHANNEL_AXIS] * self.adds_bias + reached))
        strides = dense_strides(view.outer, self.outer_layout)

        def move(inner: int, moves: dict[int, int]) -> tuple[int, ...]:
            return inner, offset_of(moves, strides), *([moves.get(a, 0) for a in checked] or [0])

        digits: list[_Digit] = []
        for size, moves in reversed(view.digits(self.inner_layout)):
            digits.append(_Digit(size, move(math.prod(d.size for d in digits), dict(moves))))
        start, sizes = move(0, dict(view.shifts)), [view.size(axis) for axis in checked] or [1]
        return _Walk(_merged(digits) or [_Digit(1, move(1, {}))], start, sizes, bool(reached))

    def _in_slabs(self, walk: _Walk) -> Launch | None:
        """For [batch][channels][plane] outside and [batch][plane][channels] inside."""
        if walk.is_checked or any(walk.start) or len(walk.digits) not in (2, 3):
            return None
        channels, plane, batch, *_ = [digit.size for digit in walk.digits] + [1]
        moves = [(1, plane, int(self.adds_bias)), (channels, 1, 0), (channels * plane,) * 2 + (0,)]
        if [digit.move for digit in walk.digits] != moves[: len(walk.digits)]:
            return None
        chunk = MAX_ALIGNMENT // self.dtype.itemsize
        patches_are_wide = plane % chunk == 0
        if patches_are_wide or channels % chunk or self.alignment < MAX_ALIGNMENT:
            return None
        if (slabs := cut_into_slabs(batch, channels // chunk, plane)) is None:
            return None
        constants = self._constants() | {
            "PLANE": plane,
            "PITCH": slabs.pitch,
            "BUNDLES": slabs.bundles,
            "ABREAST": slabs.abreast,
            "WALKERS": slabs.walkers,
        }
        counts = {"bundles_per_entry": divisor(channels // chunk), "bundles": slabs.total}
        grid = slabs.blocks, slabs.threads, slabs.shared_bytes
        return Launch("slabs.cu", self.dtype, constants, *grid, self._addresses() | counts)

    def _in_patches(self, walk: _Walk) -> Launch:
        (digits, start, sizes, is_checked), mirrored = _forwards(walk)
        contiguous = next((d for d in digits if d.move[1] == 1), digits[0])
        run = self._run(contiguous, digits, start, sizes)
        lines = math.gcd(digits[0].size, MAX_ALIGNMENT // self.dtype.itemsize)
        if contiguous is digits[0]:
            run, lines = (run, 1) if 2 * run >= lines else (1, lines)
        elif lines == 1:
            run = 1
        order = _thread_order(digits, contiguous, run, lines)
        threads = math.prod(digit.size for digit in order)
        constants = self._constants() | {
            "THREADS": _THREADS,
            "DIGITS": len(order),
            "CHECKS": len(sizes),
            "IS_CHECKED": is_checked,
            "MIRRORED": mirrored.size,
            "LINES": lines,
            "RUN": run,
            "RUN_HAS_CHANNELS": self.adds_bias and contiguous.move[2] == 1,
        }
        arguments = self._addresses() | {
            "digits": [{"count": divisor(d.size), "move": _fields(d.move)} for d in order],
            "start": _fields(start),
            "line": _fields(digits[0].move),
            "run": _fields(contiguous.move),
            "mirrored_step": divisor(mirrored.move[0]),
            "sizes": sizes,
            "threads": threads,
        }
        blocks = ceil_div(threads, _THREADS)
        return Launch("rearrange.cu", self.dtype, constants, blocks, _THREADS, 0, arguments)

    def _constants(self) -> dict[str, object]:
        return {"GATHERS": self.outer != Slot.OUT, "HAS_BIAS": self.adds_bias}

    def _addresses(self) -> dict[str, object]:
        bias = Slot.BIAS if self.adds_bias else NULL
        return {"inner": self.inner, "outer": self.outer, "bias": bias}

    def _run(
        self, contiguous: _Digit, digits: list[_Digit], start: tuple[int, ...], sizes: list[int]
    ) -> int:
        """The longest vector that is aligned, and wholly inside the outer tensor or outside."""
        if contiguous.move[1] != 1 or any(step not in (0, 1) for step in contiguous.move[2:]):
            return 1
        others = [start, *(digit.move for digit in digits if digit is not contiguous)]
        moved = [i for i, step in enumerate(contiguous.move) if i and step]
        multiples = [move[i] for move in others for i in moved] + [sizes[i - 2] for i in moved[1:]]
        return math.gcd(self.alignment // self.dtype.itemsize, contiguous.size, *multiples)


def _merged(digits: list[_Digit]) -> list[_Digit]:
    merged: list[_Digit] = []
    for digit in digits:
        if merged and merged[-1].times(merged[-1].size, digit.size) == digit:
            merged[-1] = merged[-1]._replace(size=merged[-1].size * digit.size)
        else:
            merged.append(digit)
    return merged


def _forwards(walk: _Walk) -> tuple[_Walk, _Digit]:
    """Turns around a digit that reads the outer tensor backwards, so that vectors can lie along it.

    The kernel mirrors that digit of each inner offset instead. It has size 1 if there is none.
    """
    fastest, *slower = walk.digits
    backwards = next((digit for digit in slower if digit.move[1] == -1), None)
    if backwards is None or any(digit.move[1] == 1 for digit in walk.digits):
        return walk, fastest._replace(size=1)
    inner, *others = backwards.move
    turned = _Digit(backwards.size, (inner, *(-step for step in others)))
    end = (at + (turned.size - 1) * step for at, step in zip(walk.start[1:], others, strict=True))
    digits = _merged([turned if digit is backwards else digit for digit in walk.digits])
    return walk._replace(digits=digits, start=(0, *end)), turned


def _thread_order(digits: list[_Digit], contiguous: _Digit, run: int, lines: int) -> list[_Digit]:
    """A few neighbours in the inner tensor, then those in the outer one, so both fill sectors."""
    fastest, *slower = digits
    if contiguous is fastest:
        return [fastest.times(run * lines, fastest.size // (run * lines)), *slower]
    near = math.gcd(fastest.size // lines, _SIDE_BY_SIDE)
    order = [
        fastest.times(lines, near),
        contiguous.times(run, contiguous.size // run),
        fastest.times(lines * near, fastest.size // (lines * near)),
        *(digit for digit in slower if digit is not contiguous),
    ]
    return [digit for digit in order if digit.size > 1] or order[:1]


def _fields(move: tuple[int, ...]) -> Fields:
    return {"inner": move[0], "outer": move[1], "coordinates": list(move[2:])}
