"""Narrow groups on tensor cores.

`grouped` runs the strip kernels, with one group or a few as each bundle. `grouped_rolling` is for
channels-last layers whose filter fits a warp's registers.
"""

import functools
import itertools
from collections.abc import Iterator

import torch

from convtune.backends.base import Declined
from convtune.backends.kernels.block_statistics import StatisticsAlgorithm
from convtune.backends.kernels.boxes import Channels
from convtune.backends.kernels.geometry import Geometry
from convtune.backends.kernels.rolling import (
    RollingConvolution,
    RollingGradient,
    RollingStatistics,
    groups_a_bundle,
)
from convtune.backends.kernels.strips import (
    StripConvolution,
    StripGradient,
    Strips,
    StripStatistics,
    granule,
    not_for_strips,
    tile_configs,
)
from convtune.core.arithmetic import round_up
from convtune.core.decision import Config
from convtune.core.layouts import MAX_ALIGNMENT
from convtune.core.problem import Problem

_WIDEST_GROUP = 64
_MOST_SLAB_CHANNELS = 128

_WIDEST_BUNDLE = 32
_MOST_STRIDE = 4
_MOST_REACH = 16


def _bundle_widths(problem: Problem, geometry: Geometry) -> tuple[int, int]:
    """Groups too narrow for a tensor core's granule share a block-diagonal product."""
    source, result = (v.size.channel // problem.groups for v in (geometry.source, geometry.result))
    most = max(granule(geometry) // max(source, result), 1)
    groups = max(n for n in range(1, most + 1) if problem.groups % n == 0)
    return groups * source, groups * result


def _tilings(problem: Problem, geometry: Geometry) -> Iterator[Config]:
    widths = _bundle_widths(problem, geometry)
    count = geometry.source.size.channel // widths[0]
    padded = round_up(max(widths), granule(geometry))
    sizes = [n for n in range(1, _MOST_SLAB_CHANNELS // padded + 1) if count % n == 0]
    least = granule(geometry) * (3 if geometry.channels_last else 2)
    slabs = [n for n in sizes if n * padded >= least][:3] or sizes[-1:]
    for tile, bundles in itertools.product(
        tile_configs(problem, geometry, (32, 64, 128, 256, 512)), slabs
    ):
        yield {**tile, "bundles": bundles}


class _Grouped(Strips):
    shares_source = False

    @functools.cached_property
    def channels(self) -> tuple[Channels, Channels]:
        bundles, (sources, results) = (
            self.config["bundles"],
            _bundle_widths(self.problem, self.geometry),
        )
        source = Channels(bundles, sources, round_up(sources, granule(self.geometry)))
        return source, Channels(bundles, results, round_up(results, 8))


class _Convolution(_Grouped, StripConvolution):
    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        for tiling, strip, warps in itertools.product(
            _tilings(problem, geometry), (1, 2, 3, 4), (4, 8)
        ):
            yield {**tiling, "strip": strip, "warps": warps}


class _WithStatistics(_Grouped, StripStatistics):
    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        return _Convolution.space(problem, geometry)


class _FilterGradient(_Grouped, StripGradient):
    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        for tiling, shares in itertools.product(_tilings(problem, geometry), (1, 2, 3, 4, 5, 7, 8)):
            if tiling["bundles"] * shares <= 16:
                yield {**tiling, "shares": shares}


class Grouped(StatisticsAlgorithm):
    name = "grouped"
    optimism = 0.6
    convolution = _Convolution
    with_statistics = _WithStatistics
    filter_gradient = _FilterGradient

    def objection(self, problem: Problem) -> Declined | None:
        widths = problem.weight[1], problem.weight[0] // problem.groups
        if problem.groups == 1 or widths[0] == 1 or max(widths) > _WIDEST_GROUP:
            return Declined(
                f"needs several groups of 2 to {_WIDEST_GROUP} channels, got groups="
                f"{problem.groups} of {widths[0]} in and {widths[1]} out"
            )
        return not_for_strips(problem)


class GroupedRolling(StatisticsAlgorithm):
    name = "grouped_rolling"
    optimism = 0.8
    convolution = RollingConvolution
    with_statistics = RollingStatistics
    filter_gradient = RollingGradient

    def objection(self, problem: Problem) -> Declined | None:
        unfit = _unfit_groups(problem) or _unfit_tensors(problem) or _unfit_window(problem)
        return unfit or _unfit_statistics(problem)


def _unfit_groups(problem: Problem) -> Declined | None:
    widths = problem.weight[1], problem.weight[0] // problem.groups
    got = f"got groups={problem.groups} of {widths[0]} in and {widths[1]} out"
    if widths[0] == 1 or max(widths) > _WIDEST_BUNDLE:
        return Declined(f"needs groups of 2 to {_WIDEST_BUNDLE} channels, {got}")
    together = groups_a_bundle(problem)
    if problem.groups % together or together * max(widths) > _WIDEST_BUNDLE:
        return Declined(
            f"needs groups that form equal bundles of 8, 16, 24 or 32 channels in and out, {got}"
        )
    return None


def _unfit_tensors(problem: Problem) -> Declined | None:
    if problem.dtype not in (torch.float16, torch.bfloat16):
        dtype = str(problem.dtype).removeprefix("torch.")
        return Declined(f"needs float16 or bfloat16, got {dtype}")
    if problem.layout != "channels_last":
        return Declined(f"needs channels_last, got {problem.layout}")
    if min(problem.alignment) < MAX_ALIGNMENT:
        return Declined(f"needs operands aligned to {MAX_ALIGNMENT} bytes, got {problem.alignment}")
    return None


def _unfit_window(problem: Problem) -> Declined | None:
    if problem.rank > 2:
        return Declined(f"needs 1 or 2 spatial axes, got {problem.rank}")
    if max(problem.stride) > _MOST_STRIDE:
        return Declined(f"needs strides of at most {_MOST_STRIDE}, got {problem.stride}")
    if (reach := max(axis.reach for axis in problem.axes)) > _MOST_REACH:
        return Declined(f"needs a window that reaches over at most {_MOST_REACH}, got {reach}")
    return None


def _unfit_statistics(problem: Problem) -> Declined | None:
    """A thread's points lie in several samples at once."""
    extent = problem.reductions.statistics
    if extent != "none" and (problem.direction, extent) != ("forward", "channel"):
        return Declined(
            f"takes only channel statistics, forward, got {extent} statistics, {problem.direction}"
        )
    return None
