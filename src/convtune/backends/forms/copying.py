"""A View's gather or scatter as one launch of kernels/cuda/rearrange.cu."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from convtune.arithmetic import ceil_div
from convtune.backends.forms.views import View, offset_of
from convtune.backends.kernels.launches import NULL, Fields, Launch, divisor
from convtune.launch.program import Offset, Slot
from convtune.layouts import MAX_ALIGNMENT, Layout, dense_strides
from convtune.problem import Problem

_THREADS = 256
_CHANNEL_AXIS = 1
_SIDE_BY_SIDE = 4  # Threads whose vectors are neighbours in the inner tensor: two sectors.


class _Digit(NamedTuple):
    size: int
    move: tuple[int, ...]  # The inner offset, the outer one, and each checked coordinate.

    def times(self, factor: int, size: int) -> "_Digit":
        return _Digit(size, tuple(factor * step for step in self.move))


@dataclass(frozen=True)
class Copy:
    """`problem` is the outer one. `alignment` is that of the outer tensor's address."""

    problem: Problem
    view: View
    inner_layout: Layout
    inner: Offset
    outer: Slot
    alignment: int
    adds_bias: bool = False

    def launch(self) -> Launch:
        view = self.view
        reached = [axis for axis, margins in view.margins.items() if any(margins)]
        checked = list(dict.fromkeys([_CHANNEL_AXIS] * self.adds_bias + reached))
        strides = dense_strides(view.outer, self.problem.layout)

        def move(inner: int, moves: dict[int, int]) -> tuple[int, ...]:
            return inner, offset_of(moves, strides), *([moves.get(a, 0) for a in checked] or [0])

        digits: list[_Digit] = []  # The fastest first, and merged where they can be.
        for size, moves in reversed(view.digits(self.inner_layout)):
            digit = _Digit(size, move(math.prod(d.size for d in digits), dict(moves)))
            if digits and digits[-1].times(digits[-1].size, size) == digit:
                digit = digits[-1]._replace(size=digits.pop().size * size)
            digits.append(digit)
        digits = digits or [_Digit(1, move(1, {}))]
        start, sizes = move(0, dict(view.shifts)), [view.size(axis) for axis in checked] or [1]

        contiguous = next((d for d in digits if d.move[1] == 1), digits[0])
        run = self._run(contiguous, digits, start, sizes)
        lines = math.gcd(digits[0].size, MAX_ALIGNMENT // self.problem.dtype.itemsize)
        if contiguous is digits[0]:
            run, lines = (run, 1) if 2 * run >= lines else (1, lines)
        elif lines == 1:
            run = 1
        order = _thread_order(digits, contiguous, run, lines)
        threads = math.prod(digit.size for digit in order)
        constants = {
            "THREADS": _THREADS,
            "GATHERS": self.outer != Slot.OUT,
            "DIGITS": len(order),
            "CHECKS": len(sizes),
            "IS_CHECKED": bool(reached),
            "LINES": lines,
            "RUN": run,
            "HAS_BIAS": self.adds_bias,
            "RUN_HAS_CHANNELS": self.adds_bias and contiguous.move[2] == 1,
        }
        arguments = {
            "inner": self.inner,
            "outer": self.outer,
            "bias": Slot.BIAS if self.adds_bias else NULL,
            "digits": [{"count": divisor(d.size), "move": _fields(d.move)} for d in order],
            "start": _fields(start),
            "line": _fields(digits[0].move),
            "run": _fields(contiguous.move),
            "sizes": sizes,
            "threads": threads,
        }
        blocks = ceil_div(threads, _THREADS)
        return Launch("rearrange.cu", self.problem.dtype, constants, blocks, _THREADS, 0, arguments)

    def _run(
        self, contiguous: _Digit, digits: list[_Digit], start: tuple[int, ...], sizes: list[int]
    ) -> int:
        """The longest vector that is aligned, and wholly inside the outer tensor or outside."""
        if contiguous.move[1] != 1 or any(step not in (0, 1) for step in contiguous.move[2:]):
            return 1
        others = [start, *(digit.move for digit in digits if digit is not contiguous)]
        moved = [i for i, step in enumerate(contiguous.move) if i and step]
        multiples = [move[i] for move in others for i in moved] + [sizes[i - 2] for i in moved[1:]]
        return math.gcd(self.alignment // self.problem.dtype.itemsize, contiguous.size, *multiples)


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
