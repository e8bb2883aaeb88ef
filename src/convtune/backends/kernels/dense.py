"""Layers of one group on tensor cores: the strip kernels, with every bundle on the same source.

A configuration's "sources" is the channels in one box of the source, and "results" those in one
bundle of the result.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from convtune.backends.base import Declined
from convtune.backends.kernels.block_statistics import WITH_PROLOGUE, StatisticsAlgorithm
from convtune.backends.kernels.boxes import Channels
from convtune.backends.kernels.config import Footprint, Work
from convtune.backends.kernels.geometry import Geometry, even_tile
from convtune.backends.kernels.launches import Constants, Fields, Schedule, divisor
from convtune.backends.kernels.split_sums import destination, sum_splits
from convtune.backends.kernels.strips import (
    StripConvolution,
    StripGradient,
    Strips,
    StripStatistics,
    granule,
    not_for_strips,
    tile_configs,
)
from convtune.core.arithmetic import ceil_div, round_up
from convtune.core.decision import Config
from convtune.core.problem import THIN_CHANNELS, Problem, is_dense_layer
from convtune.launch.program import Offset, Slot

_MOST_SOURCES = 512  # In one box.
_MOST_PART_BYTES = 1 << 26


def _widths(geometry: Geometry, count: int, options: Iterable[int]) -> list[int]:
    return sorted({min(even_tile(count, most, granule(geometry)), count) for most in options})


def _result_slabs(geometry: Geometry, most_channels: int) -> Iterator[Config]:
    count = geometry.result.size.channel
    for width in _widths(geometry, count, (32, 64)):
        for bundles in sorted({even_tile(ceil_div(count, width), most) for most in (1, 2, 4, 8)}):
            if bundles * width <= most_channels:
                yield {"results": width, "bundles": bundles}


class _Dense(Strips):
    shares_source = True

    @functools.cached_property
    def channels(self) -> tuple[Channels, Channels]:
        sources, results = self.config["sources"], self.config["results"]
        source = Channels(1, sources, round_up(sources, granule(self.geometry)))
        return source, Channels(self.config["bundles"], results, round_up(results, 8))


class _Convolution(_Dense, StripConvolution):
    """With one box for all source channels, strips.cu; with more, strips_in_passes.cu."""

    depths = (2, 0, 4)

    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        count = geometry.source.size.channel
        has_phases = any(slide.divisor > 1 for slide in geometry.slides)
        options = [n * granule(geometry) for n in ((2, 4, 8) if geometry.taps > 2 else (8, 16))]
        passes = [] if has_phases else _widths(geometry, count, options)
        widths = sorted({*passes, *([count] if count <= _MOST_SOURCES else [])})
        tiles = tile_configs(problem, geometry, (64, 128, 256, 512))
        for tile, slab, sources, strip in itertools.product(
            tiles, _result_slabs(geometry, 256), widths, (2, 4)
        ):
            points = math.prod(tile.values())
            strip = min(strip, ceil_div(points, 16))
            tasks = slab["bundles"] * ceil_div(points, 16 * strip)
            for warps in (4, 8) if sources == count else [tasks] if tasks <= 16 else []:
                yield {**tile, **slab, "sources": sources, "strip": strip, "warps": warps}

    @property
    def file(self) -> str:  # type: ignore[override]
        return "strips_in_passes.cu" if self.source_slabs > 1 else "strips.cu"

    def is_feasible(self) -> bool:
        return (
            self.source_slabs == 1 or self.tasks == self.config["warps"]
        ) and super().is_feasible()

    @functools.cached_property
    def footprint(self) -> Footprint:
        if self.source_slabs == 1:
            return super().footprint
        registers = self.registers + 24 * self.source.transposes
        boxes = self.source.bytes, self.result.bytes
        shared = sum(boxes) if self.problem.epilogue.has_side_input else max(boxes)
        return Footprint(32 * self.tasks, registers, shared)

    @property
    def results(self) -> int:
        return math.prod(self.problem.shapes[2])

    @functools.cached_property
    def splits(self) -> int:
        """As many as fill depth / 2 of the GPU's room."""
        room = self.hardware.processors * self.footprint.min_blocks(self.hardware)
        wanted = self.config["depth"] * room // 2 // (self.tiles * self.slabs)
        splits = max(min(wanted, self.source_slabs, _MOST_PART_BYTES // (4 * self.results)), 1)
        return ceil_div(self.source_slabs, ceil_div(self.source_slabs, splits))

    @property
    def blocks(self) -> int:
        return self.tiles * self.slabs * self.splits

    def work(self) -> Work:
        passes = ceil_div(self.source_slabs, self.splits)
        return self.with_boxes(passes, self.computing(), results=1)

    def estimate(self) -> float:
        moved = self.filter_bytes * 4 + (8 * self.splits * self.results if self.splits > 1 else 0)
        launches = 1 + (self.splits > 1)
        return (
            super().estimate()
            + moved / self.hardware.bandwidth
            + launches * self.hardware.launch_seconds
        )

    def constants(self) -> Constants:
        return {**super().constants(), "IS_SPLIT": self.splits > 1}

    def parts(self) -> Fields:
        parts = Offset(Slot.WORKSPACE, self.filter_bytes)
        return {**destination(parts, self.results), "bias": Slot.OUT}

    def arguments(self) -> Fields:
        if self.source_slabs == 1:
            return super().arguments()
        return {
            **self.operands(),
            "parts": self.parts(),
            **self.walk(),
            "splits": divisor(self.splits),
            "passes": self.source_slabs,
        }

    def schedule(self) -> Schedule:
        unsplit = super().schedule()
        if self.splits == 1:
            return unsplit
        adding = sum_splits(self.problem, self.parts(), self.splits)
        return Schedule(
            [*unsplit.launches, adding], self.filter_bytes + 4 * self.splits * self.results
        )


class _WithStatistics(_Dense, StripStatistics):
    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        count = geometry.source.size.channel
        return (each for each in _Convolution.space(problem, geometry) if each["sources"] == count)

    def estimate(self) -> float:
        return super().estimate() + self.hardware.launch_seconds  # For rearranging the filter.


class _FilterGradient(_Dense, StripGradient):
    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        options = (16, 32, 64) if geometry.taps > 2 else (32, 64, 128)
        for tile, slab, sources, shares in itertools.product(
            tile_configs(problem, geometry, (64, 128, 256, 512)),
            _result_slabs(geometry, 128),
            _widths(geometry, geometry.source.size.channel, options),
            (1, 2, 3, 4, 6, 9),
        ):
            if slab["bundles"] * shares <= 12:
                yield {**tile, **slab, "sources": sources, "shares": shares}


class ImplicitGemm(StatisticsAlgorithm):
    name = "implicit_gemm"
    optimism = 0.75
    features = WITH_PROLOGUE
    convolution = _Convolution
    with_statistics = _WithStatistics
    filter_gradient = _FilterGradient

    def objection(self, problem: Problem) -> Declined | None:
        if not is_dense_layer(problem):
            return Declined(
                f"needs one group of at least {THIN_CHANNELS} channels in and out, "
                f"got groups={problem.groups} and weight={problem.weight}"
            )
        return not_for_strips(problem) or _unfit_prologue(problem)


class Thin(ImplicitGemm):
    """The thin side is padded in shared memory only, where it costs no traffic."""

    name = "thin"
    optimism = 0.5

    def objection(self, problem: Problem) -> Declined | None:
        if problem.groups != 1 or min(problem.weight[:2]) >= THIN_CHANNELS:
            return Declined(
                f"needs one group of under {THIN_CHANNELS} channels in or out, "
                f"got groups={problem.groups} and weight={problem.weight}"
            )
        return not_for_strips(problem) or _unfit_prologue(problem)


def _unfit_prologue(problem: Problem) -> Declined | None:
    """It is for the layers between two norms in training, which memory bandwidth bounds."""
    if not problem.has_prologue:
        return None
    if problem.direction != "backward_filter" and (
        problem.direction != "forward" or not problem.has_reductions
    ):
        return Declined("takes a prologue only forward with statistics, and in backward_filter")
    if any((axis.taps, axis.stride, axis.low, axis.high) != (1, 1, 0, 0) for axis in problem.axes):
        return Declined(
            f"takes a prologue only with one tap, stride 1 and no padding, got weight="
            f"{problem.weight}, stride={problem.stride} and padding={problem.padding}"
        )
    if not Geometry.of(problem).channels_last:
        return Declined(f"takes a prologue only in channels_last, got {problem.layout}")
    return None
