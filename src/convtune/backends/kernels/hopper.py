"""What the kernels on Hopper's warpgroup products and copy engine have in common.

The copy engine walks over a grid of points, which is moved a little for each tap. In a filter
gradient it walks over both operands, point for point.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from convtune.backends.base import Declined
from convtune.backends.kernels.geometry import Geometry, Slide
from convtune.backends.kernels.launches import read
from convtune.core.arithmetic import ceil_div, round_up
from convtune.core.hardware import Hardware

SWIZZLE_BYTES = 1024  # The pattern repeats after so many.
MOST_STAGES = 12
MOST_COPIED_ROWS = 1024
MOST_POINTS = 2**31 - 2**16
_CAPABILITY = (9, 0)

_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # By rank. Offsets have as many, without a sign.
_MOST_STRIDE = 8
_MOST_PHASES = 64
_MOST_TAPS = 1024


def not_hopper(hardware: Hardware) -> Declined | None:
    if hardware.capability != _CAPABILITY:
        return Declined(f"needs compute capability {_CAPABILITY}, got {hardware.capability}")
    return None


def most_registers(threads: int) -> int:
    """For each of so many on a multiprocessor, whose four quarters have their own registers."""
    return 512 // ceil_div(threads // 32, 4) // 8 * 8


def prelude(width: int) -> str:
    """hopper.cuh for products so wide. An asm statement has to spell out each of its registers."""
    count = width // 2
    registers = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f"kind(sums[{index}])" for index in range(count))
    return (
        f'#define PRODUCT_WIDTH "{width}"\n'
        f'#define PRODUCT_OPERANDS " {{{registers}}}, %{count}, %{count + 1}"\n'
        f"#define PRODUCT_SUMS(kind, sums) {sums}\n"
    ) + read("hopper.cuh")


class Walk(NamedTuple):
    """One axis. Point p of the grid lies at p * stride + lower in the source."""

    grid: int
    stride: int
    lower: int
    upper: int  # The grid's last place, counted from the source's last.


class Step(NamedTuple):
    tap: int
    offsets: tuple[int, ...]


class ResultAxis(NamedTuple):
    """Point p of the grid lies at p * spread + the phase's place, if that is below `size`."""

    grid: int
    size: int
    step: int
    spread: int = 1


@dataclass(frozen=True)
class Steps:
    """Axes start with the columns. `shifts` neighbouring taps of a row make one step.

    With several `planes`, a step also has all the taps of the outermost axis, which are so many.
    """

    geometry: Geometry
    rank: int
    shifts: int = 1
    packed: int = 1  # Channels of a channels-first result that lie side by side.
    planes: int = 1

    @property
    def slides(self) -> tuple[Slide, ...]:
        return self.geometry.slides[::-1][: self.rank]

    @property
    def halo(self) -> int:
        return (self.shifts - 1) * abs(self.geometry.columns.tap_step)

    @property
    def plane_taps(self) -> int:
        """From a tap to the one that reads the next plane."""
        *inner, outermost = self.slides
        return outermost.tap_step * math.prod(s.taps for s in inner) if self.planes > 1 else 0

    @property
    def woven(self) -> int:
        """How many phases share each stretch of the result's memory."""
        return 1 if self.geometry.channels_last else self.geometry.columns.divisor

    @functools.cached_property
    def places(self) -> list[tuple[int, ...]]:
        """Where each phase starts on each axis. Woven phases leave together."""
        return [(0 if self.woven > 1 else column, *rest) for column, *rest in self.by_phase]

    @functools.cached_property
    def walks(self) -> list[Walk]:
        walks = []
        for index, slide in enumerate(self.slides):
            grid = ceil_div(slide.result_size, slide.divisor)
            if index == 0 and self.halo:  # Channels-first rows keep some of their alignment.
                run = 1 if self.geometry.channels_last else math.gcd(grid, 4 if grid < 128 else 8)
                grid = round_up(grid + self.halo, run)
            lower = min(offset for phase in slide.phases() for _, offset in phase)
            last = lower + (grid - 1) * slide.scale
            walks.append(Walk(grid, slide.scale, lower, last - (slide.source_size - 1)))
        return walks

    @functools.cached_property
    def points(self) -> int:
        return self.geometry.result.size.image * math.prod(walk.grid for walk in self.walks)

    @functools.cached_property
    def by_phase(self) -> dict[tuple[int, ...], list[Step]]:
        """The columns' phase changes fastest. A step names its tap that reads furthest left."""
        tap_steps = [math.prod(s.taps for s in self.slides[:i]) for i in range(self.rank)]
        phases = {}
        for backwards in itertools.product(*(range(s.divisor) for s in reversed(self.slides))):
            phase = backwards[::-1]
            columns, *others = (s.phases()[p] for s, p in zip(self.slides, phase, strict=True))
            leftmost = sorted(columns, key=lambda pair: pair[1])[:: self.shifts]
            if self.planes > 1:
                others[-1] = [min(others[-1], key=lambda pair: pair[1])]
            phases[phase] = [
                Step(
                    sum(tap * step for (tap, _), step in zip(picks[::-1], tap_steps, strict=True)),
                    tuple(at - w.lower for (_, at), w in zip(picks[::-1], self.walks, strict=True)),
                )
                for picks in itertools.product(*others[::-1], leftmost)
            ]
        return phases

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [step for steps in self.by_phase.values() for step in steps]

    @functools.cached_property
    def unmerged_axes(self) -> list[ResultAxis]:
        """The last is the images."""
        view = self.geometry.result
        steps = (view.step.column, view.step.row, view.step.depth)
        axes = [
            ResultAxis(walk.grid, slide.result_size, step * self.packed, slide.divisor)
            for walk, slide, step in zip(self.walks, self.slides, steps, strict=False)
        ]
        if self.woven > 1:
            axes[0] = axes[0]._replace(grid=axes[0].grid * self.woven, spread=1)
        return [*axes, ResultAxis(view.size.image, view.size.image, view.step.image)]

    @functools.cached_property
    def result_axes(self) -> list[ResultAxis]:
        """Without phases, axes are merged where they can be. With planes, they span only one."""
        axes = self.unmerged_axes[:-2] if self.planes > 1 else self.unmerged_axes
        if len(self.by_phase) > 1:
            return axes
        merged = axes[:1]
        for axis in axes[1:]:
            inner = merged[-1]
            if inner.grid == inner.size and inner.size * inner.step == axis.step:
                merged[-1] = ResultAxis(inner.size * axis.size, inner.size * axis.size, inner.step)
            else:
                merged.append(axis)
        return merged

    def objection(self) -> Declined | None:
        strides = [slide.scale * slide.divisor for slide in reversed(self.slides)]
        if max(strides) > _MOST_STRIDE or math.prod(s.divisor for s in self.slides) > _MOST_PHASES:
            return Declined(
                f"needs strides of at most {_MOST_STRIDE}, and for backward_input at most "
                f"{_MOST_PHASES} in all; got {strides}"
            )
        if self.geometry.taps > _MOST_TAPS:
            return Declined(f"needs at most {_MOST_TAPS} taps, got {self.geometry.taps}")
        if declined := not_within_corners(self.walks, max(max(s.offsets) for s in self.steps)):
            return declined
        if self.points * self.woven > MOST_POINTS:
            return Declined(f"needs under 2^31 points, with their halos; got {self.points}")
        return None


def not_within_corners(walks: list[Walk], offset: int) -> Declined | None:
    """`offset` is the furthest that a step moves the points."""
    most = 2 ** (_CORNER_BITS[len(walks)] - 1)
    corners = [corner for walk in walks for corner in (walk.lower, walk.upper)]
    if not (-most <= min(corners) <= max(corners) < most and offset < 2 * most):
        return Declined(
            f"needs windows that start within {most} of the input's edges and reach over at "
            f"most {2 * most}; got {max(map(abs, corners))} and {offset + 1}"
        )
    return None


@dataclass(frozen=True)
class PairedWalks:
    """Axes start with the columns. A step moves x, and its shifts move dy.

    Each row of dy starts with zeros. A shift that runs past a row's end reads those of the next.
    """

    steps: Steps

    @property
    def counts(self) -> list[int]:
        """Steps on each axis. A row's last one may have shifts to spare."""
        columns, *others = self.steps.slides
        return [ceil_div(columns.taps, self.steps.shifts), *(slide.taps for slide in others)]

    @property
    def spacings(self) -> list[int]:
        columns, *others = self.steps.slides
        return [columns.tap_step * self.steps.shifts, *(slide.tap_step for slide in others)]

    @functools.cached_property
    def x(self) -> list[Walk]:
        """If one step is a whole row of taps, neighbouring rows share their padding."""
        columns, *others = self.steps.walks
        most = self.steps.halo if self.counts[0] == 1 else 0
        shared = max(min(-columns.lower, columns.upper, most), 0)
        return [columns._replace(grid=columns.grid - shared, lower=columns.lower + shared), *others]

    @functools.cached_property
    def dy(self) -> list[Walk]:
        pairs = zip(self.x, self.steps.slides, strict=True)
        return [Walk(walk.grid, 1, slide.result_size - walk.grid, 0) for walk, slide in pairs]

    @functools.cached_property
    def points(self) -> int:
        return self.steps.geometry.result.size.image * math.prod(walk.grid for walk in self.x)

    def objection(self) -> Declined | None:
        return self.steps.objection() or not_within_corners(self.dy, 0)
