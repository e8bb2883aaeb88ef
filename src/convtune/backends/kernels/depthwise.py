"""Depthwise convolution in registers: cuda/depthwise.cu and cuda/depthwise_filter.cu."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from convtune.backends.base import Declined
from convtune.backends.kernels import fusion
from convtune.backends.kernels.algorithm import MOST_ELEMENTS, not_depthwise
from convtune.backends.kernels.block_statistics import (
    WITH_PROLOGUE,
    BlockStatistics,
    StatisticsAlgorithm,
)
from convtune.backends.kernels.config import BlockConfig, Footprint, KernelConfig, SplitConfig, Work
from convtune.backends.kernels.geometry import Geometry, Slide, even_tile
from convtune.backends.kernels.launches import NULL, Constants, Fields, divisor, tiling
from convtune.backends.kernels.register_tile import RegisterTile, tiled_axis
from convtune.core.arithmetic import ceil_div, round_up
from convtune.core.decision import Config
from convtune.core.fusion import ACTIVATIONS, Fusion
from convtune.core.problem import Problem
from convtune.launch.program import Slot

_THREADS = 128
_MOST_RESULTS = 64  # In one thread.
_MOST_PRODUCTS = 3600  # Unrolled; more take too long to compile, and overflow the code cache.
_MOST_REGISTERS = 232
_MOST_KEPT_WEIGHTS = 56
_MOST_PLANE_TAPS = 121
_MOST_INT8_TAPS = 1024  # float32 holds their sum exactly.
_WHOLE_AXIS = 16  # Up to this size, one tile may cover an axis.
_LINE_BYTES = 128
_CONVERSION_INSTRUCTIONS = {1: 3, 2: 1, 4: 0}  # To or from float32, by an element's bytes.
# For one element: all instructions, and those of the special function unit.
_ACTIVATION_COSTS = {
    "none": (0, 0),
    "relu": (1, 0),
    "relu6": (2, 0),
    "leaky_relu": (2, 0),
    "hardswish": (5, 0),
    "silu": (5, 2),
}
_LONG_ACTIVATION_COST = (20, 2)
_SPECIAL_CYCLES = 6  # A warp's takes 8, but the estimate adds stalls that this unit does not have.
_MOST_PARTS = 4096  # Of one mean, at depth 1. Merging many more takes longer than a launch.


def _tile_sizes(slide: Slide, sizes: tuple[int, ...]) -> list[int]:
    """A strided backward tile covers whole strides, so that every tile has the same taps."""
    fitting = {round_up(size, slide.divisor) for size in sizes if size < slide.result_size}
    whole = {slide.result_size} if slide.result_size <= _WHOLE_AXIS else set()
    return sorted(fitting | whole)


def _spacings(slide: Slide, may_coalesce: bool) -> list[int]:
    """Results a dilation apart share their sources. Those a warp apart load side by side."""
    if slide.divisor > 1:
        return [1]
    dilation = abs(slide.tap_step) if slide.taps > 1 and slide.scale == 1 else 1
    dilation = dilation if dilation < slide.result_size else 1
    return sorted({1, dilation, 32 if may_coalesce and slide.result_size >= 128 else 1})


def _images_as_rows_options(problem: Problem, geometry: Geometry) -> list[int]:
    """A filter too tall to unroll takes its rows in a loop, as the depth always does."""
    if "sample" in (problem.prologue.affine, problem.reductions.statistics):
        return [0]  # A tile must lie in one sample.
    if problem.rank == 1:
        return [1]
    return [0, 1] if problem.rank == 2 and geometry.taps > 49 else [0]


def _is_mirrored(problem: Problem) -> bool:
    """Whether a filter gradient's tiles are those of x, so that its prologue meets no halo."""
    is_simple = problem.weight[0] == problem.groups and not problem.bias
    applies = problem.direction == "backward_filter" and problem.has_prologue
    return applies and is_simple and max(problem.stride) <= 2


def _shaped(problem: Problem, geometry: Geometry, images_as_rows: int) -> Geometry:
    if _is_mirrored(problem):
        depth, rows, columns = (Slide.of(axis, backward=True) for axis in problem.with_rank(3).axes)
        x, dy = geometry.source, geometry.result
        geometry = replace(geometry, source=dy, result=x, depth=depth, rows=rows, columns=columns)
    return geometry.with_images_as_rows() if images_as_rows else geometry


class _Tiled(BlockConfig):
    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        vectors = [1]
        if geometry.channels_last and problem.weight[0] == problem.groups:
            widest = math.gcd(problem.groups, geometry.source.vector, geometry.result.vector)
            vectors = [vector for vector in (1, 2, 4, 8) if vector <= widest]
        for images_as_rows in _images_as_rows_options(problem, geometry):
            shaped = _shaped(problem, geometry, images_as_rows)
            is_odd = (shaped.columns.source_size | shaped.columns.result_size) % 2 == 1
            for vector, rows, columns, row_spacing, spacing in itertools.product(
                vectors,
                _tile_sizes(shaped.rows, (1, 2, 4, 7, 8)),
                _tile_sizes(
                    shaped.columns, (1, 2, 4, 7, 8) if shaped.channels_last else (1, 2, 4, 8, 16)
                ),
                _spacings(shaped.rows, False),
                _spacings(shaped.columns, is_odd and not shaped.channels_last),
            ):
                if vector * rows * columns <= _MOST_RESULTS:
                    yield {
                        "rows": rows,
                        "columns": columns,
                        "vector": vector,
                        "row_spacing": row_spacing,
                        "column_spacing": spacing,
                        "images_as_rows": images_as_rows,
                    }

    @classmethod
    def ranking(cls, kernels: list[KernelConfig]) -> list[KernelConfig]:
        """A prologue favours narrow vectors, whose tiles have less halo. Wide ones get a turn."""
        ranked = super().ranking(kernels)
        if not ranked or not ranked[0].problem.has_prologue:
            return ranked
        alike = {kernel.config["vector"]: itertools.count() for kernel in ranked}
        return sorted(ranked, key=lambda k: k.estimate() * 1.04 ** next(alike[k.config["vector"]]))

    @functools.cached_property
    def tile(self) -> RegisterTile:
        config = self.config
        shaped = _shaped(self.problem, self.geometry, config["images_as_rows"])
        rows = tiled_axis(shaped.rows, config["rows"], config["row_spacing"])
        columns = tiled_axis(shaped.columns, config["columns"], config["column_spacing"])
        return RegisterTile(shaped, rows, columns, config["vector"])

    @property
    def plane_taps(self) -> int:
        return self.tile.rows.slide.taps * self.tile.columns.slide.taps

    @property
    def channels(self) -> int:
        return self.geometry.result.size.channel

    @functools.cached_property
    def tile_counts(self) -> tuple[int, int, int, int]:
        size = self.tile.geometry.result.size
        return size.image, size.depth, self.tile.rows.count, self.tile.columns.count

    def is_feasible(self) -> bool:
        return (
            self.plane_taps <= _MOST_PLANE_TAPS
            and math.prod(self.tile_counts) * self.channels <= MOST_ELEMENTS
            and self.tile.products <= _MOST_PRODUCTS
            and self.footprint.registers <= _MOST_REGISTERS
            and super().is_feasible()
        )

    def registers(self, weights: int) -> int:
        """With room for the next row's loads to be in flight."""
        row = len(self.tile.columns.offsets) * self.tile.vector
        prologue = 2 * self.tile.vector * (self.problem.prologue.affine != "none")
        return self.tile.results + weights + 3 * row // 2 + 28 + prologue

    def contiguous_lanes(self, most: int) -> int:
        """Threads side by side on the channels: the count that wastes the least of the slabs."""
        needed = self.channels // self.tile.vector
        line = _LINE_BYTES // (self.tile.vector * self.geometry.element_bytes)

        def usefulness(lanes: int) -> tuple[float, int]:
            filled = needed / round_up(needed, lanes) * (_THREADS // lanes * lanes) / _THREADS
            sectors = 1.0 if lanes >= needed or lanes % (line // 4) == 0 else 0.8
            return round(filled * sectors * min(lanes / min(line, needed), 1) ** 0.25, 2), lanes

        return max(range(1, min(needed, most) + 1), key=usefulness)

    def with_prologue(self, instructions: float, sources: float) -> float:
        """In a scheduler's cycles. Special functions run beside the other instructions."""
        prologue = self.problem.prologue
        elements = self.tile.results if _is_mirrored(self.problem) else sources
        each, special = _ACTIVATION_COSTS.get(prologue.activation, _LONG_ACTIVATION_COST)
        issued = instructions + elements * (each + (prologue.affine != "none"))
        shorter, longer = sorted((issued, elements * special * _SPECIAL_CYCLES))
        return longer + 0.25 * shorter

    def tile_work(self, planes: float, lanes: int) -> Work:
        """For one warp of tiles, without the filter."""
        tile, size = self.tile, self.geometry.element_bytes
        rows = len(tile.rows.offsets)
        moved = tile.results * (1 + self.problem.epilogue.has_side_input)
        loads, runs = planes * rows * len(tile.loads), moved / tile.vector / tile.result_run
        sources = planes * rows * len(tile.columns.offsets) * tile.vector
        conversions = (sources + tile.results) * _CONVERSION_INSTRUCTIONS[size]
        per_access = 3 + self.geometry.channels_last + tile.vector * size / 8
        instructions = planes * (tile.products + 6 * rows + 20) + conversions + 70
        scale = tile.columns.slide.scale / tile.columns.slide.divisor
        if self.geometry.channels_last:
            lines = max(32 * tile.vector * size / _LINE_BYTES, 32 / lanes)
            source_lines = result_lines = lines
        else:
            spread = tile.columns.tile if tile.columns.spacing == 1 else 1
            stretches = ceil_div(32, tile.columns.count)
            row_bytes = min(tile.columns.count, 32) * spread * size
            apart = tile.rows.tile * tile.columns.slide.result_size * size
            source_lines, result_lines = (
                min(
                    stretches
                    * min(1 + row_bytes * s / _LINE_BYTES, 1 + apart * s * s / _LINE_BYTES),
                    32,
                )
                if apart * s * s > _LINE_BYTES
                else max(stretches * apart * s * s / _LINE_BYTES, 1)
                for s in (scale, 1)
            )
        # Vertical halos come through the L2 cache, at about twice the memory's speed.
        own_rows = tile.rows.tile * tile.rows.slide.scale / tile.rows.slide.divisor
        halo = max(planes * rows - own_rows, 0) * (0.4 if self.geometry.channels_last else 0.1)
        source = (own_rows + halo) * tile.columns.tile * scale * tile.vector
        return Work(
            instructions=self.with_prologue(instructions + (loads + runs) * per_access, sources),
            cache_cycles=loads * source_lines + 2 * runs * result_lines,
            memory_bytes=32 * size * (source + moved),
            waits=planes * (1 + loads / planes / 24),
        )

    def views(self) -> Fields:
        shaped = self.tile.geometry
        return {"source": shaped.source.fields(), "result": shaped.result.fields()}

    def tile_constants(self) -> Constants:
        prologue = fusion.prologue_constants(self.problem)
        return {**self.tile.constants(), **self.multiplier, **prologue}


class _Convolution(_Tiled):
    file = "depthwise.cu"
    starts_early = True
    depths = (2, 1, 4, 8)

    @property
    def keeps_filter(self) -> bool:
        return (
            not self.geometry.channels_last
            or self.plane_taps * self.tile.vector <= _MOST_KEPT_WEIGHTS
        )

    @property
    def filter_taps(self) -> int:
        return self.geometry.taps * self.multiplier["SUMMED"]

    @property
    def most_lanes(self) -> int:
        """As many as keep the staged filter under 40 KiB, from 4 to a warp."""
        fitting = (40 << 10) // (4 * self.filter_taps * self.tile.vector)
        return min(max(1 << max(fitting.bit_length() - 1, 0), 4), 32)

    @property
    def filter_pitch(self) -> int:
        return self.most_lanes * self.tile.vector + min(self.tile.vector, 4)

    @functools.cached_property
    def lanes(self) -> int:
        return self.contiguous_lanes(self.most_lanes) if self.geometry.channels_last else 1

    @property
    def slabs(self) -> int:
        return (
            ceil_div(self.channels, self.lanes * self.tile.vector)
            if self.geometry.channels_last
            else 1
        )

    @property
    def threads(self) -> int:
        return _THREADS // self.lanes * self.lanes

    @functools.cached_property
    def tiling(self) -> Fields:
        return tiling(*self.tile_counts, 1 if self.geometry.channels_last else self.channels)

    @property
    def rounds(self) -> int:
        """Only a staged filter makes it worth a block's while to stay for more tiles."""
        return (
            self.config["depth"]
            if self.geometry.channels_last
            else ceil_div(self.config["depth"], 2)
        )

    @property
    def blocks(self) -> int:
        return self.slabs * ceil_div(self.tiling["count"], self.rounds * (_THREADS // self.lanes))

    @functools.cached_property
    def footprint(self) -> Footprint:
        weights = self.plane_taps if self.keeps_filter else self.tile.columns.slide.taps
        staged = 4 * self.filter_taps * self.filter_pitch * self.geometry.channels_last
        return Footprint(_THREADS, self.registers(weights * self.tile.vector), staged)

    def work(self) -> Work:
        tile, depth = self.tile, self.tile.geometry.depth
        planes = self.multiplier["SUMMED"] * max(depth.taps / depth.divisor, 1)
        each, count = self.tile_work(planes, self.lanes), self.rounds * _THREADS / 32
        rows = tile.rows.slide.taps if self.keeps_filter else len(tile.rows.links)
        weights = planes * rows * tile.columns.slide.taps
        staged = self.filter_taps * self.lanes * tile.vector / 32 * self.geometry.channels_last
        return Work(
            instructions=count * (each.instructions + 2 * weights) + 12 * staged,
            cache_cycles=count * (each.cache_cycles + weights * tile.vector) + 3 * staged,
            memory_bytes=count * each.memory_bytes,
            waits=self.rounds * each.waits + 1 + staged / 16,
        )

    def constants(self) -> Constants:
        own = {"KEEPS_FILTER": self.keeps_filter, "FILTER_PITCH": self.filter_pitch}
        fused = fusion.started_constants(self.problem)
        return {**self.tile_constants(), **own, **fused, "HAS_STATISTICS": False}

    def arguments(self) -> Fields:
        return {
            **self.views(),
            "filter": Slot.B,
            "epilogue": fusion.started_fields(self.problem),
            "tiling": self.tiling,
            "lanes": divisor(self.lanes),
            "slabs": divisor(self.slabs),
            "slots": _THREADS // self.lanes,
            "rounds": self.rounds,
            "affine": fusion.prologue_fields(self.problem),
            "statistics": {"parts": NULL, "set_blocks": divisor(1), "set_tiles": 0},
        }


class _WithStatistics(BlockStatistics, _Convolution):
    """Each block writes one part for each of its channels."""

    @property
    def slots(self) -> int:
        return _THREADS // self.lanes

    @property
    def set_tiles(self) -> int:
        return math.prod(self.tile_counts) // self.sets

    @property
    def rounds(self) -> int:
        return self.config["depth"] * ceil_div(self.set_tiles, self.slots * _MOST_PARTS)

    @property
    def parts(self) -> int:
        return ceil_div(self.set_tiles, self.rounds * self.slots)

    @property
    def blocks(self) -> int:
        return self.slabs * self.sets * self.parts

    @functools.cached_property
    def footprint(self) -> Footprint:
        plain, vector = super().footprint, self.tile.vector
        shared_bytes = plain.shared_bytes + fusion.MOMENTS_BYTES * _THREADS * vector
        return Footprint(_THREADS, plain.registers + 2 * vector, shared_bytes)

    def tile_work(self, planes: float, lanes: int) -> Work:
        work, tile = super().tile_work(planes, lanes), self.tile
        moments = 4 * tile.results + 6 * tile.vector + 10
        return replace(work, instructions=work.instructions + moments)

    def work(self) -> Work:
        work, merging = super().work(), ceil_div(self.lanes * self.tile.vector, 32)
        instructions = work.instructions + 100 + 20 * merging * self.slots
        return replace(work, instructions=instructions, waits=work.waits + self.slots / 12)

    def estimate(self) -> float:
        return super().estimate() + self.merging_seconds

    def constants(self) -> Constants:
        return {**super().constants(), "HAS_STATISTICS": True}

    def arguments(self) -> Fields:
        own = {"parts": Slot.WORKSPACE, "set_blocks": divisor(self.parts)}
        return {**super().arguments(), "statistics": {**own, "set_tiles": self.set_tiles}}

    def config_within(self, workspace_bytes: int) -> Config:
        """Blocks that take more tiles write fewer parts."""
        fits = self.part_bytes <= workspace_bytes
        return self.config if fits else {**self.config, "depth": max(self.depths)}


class _FilterGradient(_Tiled, SplitConfig):
    file = "depthwise_filter.cu"

    @functools.cached_property
    def lanes(self) -> int:
        if self.geometry.channels_last:
            return self.contiguous_lanes(32)
        # Small planes of neighbouring channels lie side by side, so a block takes several.
        return even_tile(self.channels, max(_THREADS // math.prod(self.tile_counts[1:]), 1))

    @property
    def slots(self) -> int:
        plane = 1 if self.geometry.channels_last else math.prod(self.tile_counts[1:])
        most = _THREADS // self.lanes
        return most // plane * plane or most

    @property
    def threads(self) -> int:
        return self.lanes * self.slots

    @property
    def slabs(self) -> int:
        return ceil_div(self.channels, self.lanes * self.tile.vector)

    @property
    def blocks_a_split(self) -> int:
        return self.slabs * self.tile.geometry.depth.taps

    @property
    def most_splits(self) -> int:
        return ceil_div(math.prod(self.tile_counts), self.slots)

    @property
    def pads_dy(self) -> bool:
        """Sums are computed again from x as it is stored, so a prologue skips those products."""
        is_ragged = self.tile.rows.is_ragged or self.tile.columns.is_ragged
        return is_ragged and not self.problem.has_prologue

    @property
    def sums(self) -> int:
        return (self.plane_taps + 1) * self.tile.vector

    @functools.cached_property
    def footprint(self) -> Footprint:
        return Footprint(_THREADS, self.registers(self.sums), 4 * self.sums * (_THREADS + 1))

    def work(self) -> Work:
        each, rounds = self.tile_work(1, self.lanes), ceil_div(self.most_splits, self.splits)
        warps = ceil_div(self.threads, 32)
        # The blocks of other depth taps read the same memory at about the same time.
        shared = 0.4 + 0.6 / self.tile.geometry.depth.taps
        return Work(
            instructions=warps * (rounds * each.instructions + 4 * self.sums + 100),
            cache_cycles=warps * (rounds * each.cache_cycles + 2 * self.sums),
            memory_bytes=rounds * each.memory_bytes * shared * self.threads / 32,
            waits=rounds * each.waits + 2,
        )

    def constants(self) -> Constants:
        own = {"HAS_BIAS": self.problem.bias, "PADS_DY": self.pads_dy}
        own["MIRRORED"] = _is_mirrored(self.problem)
        return {**self.tile_constants(), **self.sum_constants(), **own}

    def arguments(self) -> Fields:
        return {
            **self.views(),
            "gradients": self.gradients(),
            "tiling": tiling(*self.tile_counts),
            "lanes": divisor(self.lanes),
            "slots": divisor(self.slots),
            "slabs": divisor(self.slabs),
            "splits": self.splits,
            "affine": fusion.prologue_fields(self.problem),
        }


class Depthwise(StatisticsAlgorithm):
    name = "depthwise"
    optimism = 0.4
    features = WITH_PROLOGUE
    convolution = _Convolution
    with_statistics = _WithStatistics
    filter_gradient = _FilterGradient
    fused_offers = fused_offers_for_short_passes = 8

    def supports(self, fusion: Fusion) -> bool:
        """Padding skips the scale and the shift, but not the activation."""
        return super().supports(fusion) and ACTIVATIONS[fusion.prologue.activation].keeps_zero

    def objection(self, problem: Problem) -> Declined | None:
        taps = math.prod(problem.weight[2:])
        if problem.dtype == torch.int8 and taps > _MOST_INT8_TAPS:
            return Declined(
                f"in int8, needs a filter of at most {_MOST_INT8_TAPS} taps, got {taps}"
            )
        return not_depthwise(problem)
