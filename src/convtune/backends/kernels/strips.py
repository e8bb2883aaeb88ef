"""Implicit matrix products on tensor cores, for any division of the channels: cuda/strip*."""

import dataclasses
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from convtune.backends.base import Declined
from convtune.backends.kernels import fusion
from convtune.backends.kernels.algorithm import not_for_tensor_cores
from convtune.backends.kernels.block_statistics import BlockStatistics
from convtune.backends.kernels.boxes import (
    Box,
    Boxed,
    BoxedGradient,
    Channels,
    Extent,
    Tile,
    column_run,
)
from convtune.backends.kernels.config import Footprint, Work
from convtune.backends.kernels.geometry import Geometry, Slide, View, even_tile
from convtune.backends.kernels.launches import Constants, Fields, Launch, Schedule, divisor
from convtune.backends.kernels.recompute import recompute_fields
from convtune.core.arithmetic import ceil_div, round_up
from convtune.core.decision import Config
from convtune.core.layouts import dense_strides
from convtune.core.problem import Problem
from convtune.launch.program import Slot

_MOST_TAPS = 1024
_MOST_PHASES = 64
_MOST_STEPS = 2048
_MOST_STRIP_SUMS, _MOST_GRADIENT_SUMS = 128, 96  # In one thread.
_MOST_UNROLLED_PRODUCTS = 600
_MOST_ROUNDS = 64  # Tiles that add to one mean, each with a rounding.
_PROLOGUE_INSTRUCTIONS = {"none": 4.5, "relu": 4.5, "relu6": 5, "leaky_relu": 6.5}  # An element.


def not_for_strips(problem: Problem) -> Declined | None:
    if problem.reductions.statistics != "none" and (channels := problem.shapes[2][1]) % 2:
        return Declined(f"takes statistics only of an even number of channels, got {channels}")
    if (taps := math.prod(problem.weight[2:])) > _MOST_TAPS:
        return Declined(f"needs a filter of at most {_MOST_TAPS} taps, got {taps}")
    if problem.direction == "backward_input" and math.prod(problem.stride) > _MOST_PHASES:
        return Declined(
            f"needs strides whose product is at most {_MOST_PHASES}, got {problem.stride}"
        )
    return not_for_tensor_cores(problem)


def granule(geometry: Geometry) -> int:
    """Source channels are padded to a multiple of this: whole octets, and whole chunks."""
    return max(8, geometry.chunk)


def tile_configs(problem: Problem, geometry: Geometry, counts: tuple[int, ...]) -> list[Config]:
    """Of about so many points, as square as the tensor allows; small images several at once."""
    depth, height, width = (ceil_div(s.result_size, s.divisor) for s in geometry.slides)
    tiles = []
    for points, widest in itertools.product(counts, (16, 32, 64)):
        widest = max(widest, points // (height * depth))
        columns = min(even_tile(width, min(widest, points), 2), width)
        planes = even_tile(depth, 4 if points // columns >= 16 else 1)
        rows = even_tile(height, max(points // (columns * planes), 1))
        images = even_tile(problem.input[0], max(points // (columns * planes * rows), 1))
        tiles.append(Tile(images, planes, rows, columns))
    if "sample" in (problem.prologue.affine, problem.reductions.statistics):
        tiles = [tile._replace(images=1) for tile in tiles]  # Each sample has its own numbers.
    names = ("images", "planes", "rows", "columns")
    return [dict(zip(names, tile, strict=True)) for tile in dict.fromkeys(tiles)]


@functools.lru_cache(maxsize=256)
def _source_extent(slide: Slide, tile: int) -> Extent:
    offsets = [offset for phase in slide.phases() for _, offset in phase]
    size = (tile - 1) * slide.scale + max(offsets) - min(offsets) + 1
    return Extent(size, tile * slide.scale, min(offsets), slide.scale)


class Strips(Boxed):
    shares_source: ClassVar[bool]  # Whether all bundles of results read the same source channels.

    @property
    @abstractmethod
    def channels(self) -> tuple[Channels, Channels]:
        """Of the source's box and of the result's."""

    @property
    def octets(self) -> int:
        return self.result.channels.padded // 8

    @property
    def source_slabs(self) -> int:
        """How many boxes the source channels of one sum fill."""
        count = self.geometry.source.size.channel
        return ceil_div(count, self.source.channels.width) if self.shares_source else 1

    def _run(self, view: View, advance: int) -> int:
        # Wider runs would put a warp's transposed stores into the same banks.
        return column_run(self.geometry, view, advance, self.geometry.chunk // 4)

    @functools.cached_property
    def source(self) -> Box:
        geometry, tile = self.geometry, self.tile
        *outer, columns = map(_source_extent, geometry.slides, tile[1:])
        run = self._run(geometry.source, columns.advance if self.tile_counts[3] > 1 else 0)
        extents = (Extent(tile.images, tile.images), *outer, columns.aligned(run))
        return Box(geometry, geometry.source, extents, self.channels[0], True, run)

    @functools.cached_property
    def result(self) -> Box:
        geometry, tile = self.geometry, self.tile
        divisors = (1, *(slide.divisor for slide in geometry.slides))
        extents = tuple(Extent(n * d, n * d, scale=d) for n, d in zip(tile, divisors, strict=True))
        run, room = self._run(geometry.result, extents[3].size), round_up(tile.points, 16)
        return Box(geometry, geometry.result, extents, self.channels[1], True, run, room)

    def phase_taps(self) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Each phase's offset in the result's box, and its taps with theirs in the source's."""
        slides, starts = self.geometry.slides, [extent.start for extent in self.source.extents[1:]]
        for phase in itertools.product(*(range(slide.divisor) for slide in slides)):
            taps = []
            for picks in itertools.product(
                *(s.phases()[p] for s, p in zip(slides, phase, strict=True))
            ):
                (depth, row, column), places = zip(*picks, strict=True)
                number = (depth * slides[1].taps + row) * slides[2].taps + column
                inside = (place - start for place, start in zip(places, starts, strict=True))
                taps.append((number, self.source.offset(*inside)))
            yield self.result.offset(*phase), taps

    @property
    def bank_conflicts(self) -> int:
        return math.gcd(self.geometry.columns.scale, 8)

    def with_prologue(self, computing: Work) -> Work:
        """The work on one box of the source, with that of cuda/box_prologue.cuh."""
        if not self.problem.has_prologue:
            return computing
        each = _PROLOGUE_INSTRUCTIONS.get(self.problem.prologue.activation, 11)
        elements = self.source.points * self.source.slots / 32
        return dataclasses.replace(
            computing,
            instructions=computing.instructions + elements * each + self.threads,
            cache_cycles=computing.cache_cycles + self.source.bytes / 64 + self.threads,
        )

    def box_constants(self) -> Constants:
        own = {"Tile": self.tile.constants(), "SHARE_SOURCE": self.shares_source}
        return {**super().box_constants(), **own}


class StripConvolution(Strips):
    """Forward and backward_input. Its configuration has "bundles", "strip" and "warps"."""

    file = "strips.cu"
    starts_early = True

    @property
    def chunks_a_tap(self) -> int:
        return self.source.channels.padded // self.geometry.chunk

    @functools.cached_property
    def phase_chunks(self) -> list[int]:
        counts = ([len(taps) for taps in slide.phases()] for slide in self.geometry.slides)
        return [math.prod(taps) * self.chunks_a_tap for taps in itertools.product(*counts)]

    @functools.cached_property
    def phase_steps(self) -> list[int]:
        return [ceil_div(chunks, 2) for chunks in self.phase_chunks]

    @property
    def recomputes(self) -> bool:
        """Groups that share a product meet each other's data with zero weights."""
        group = self.geometry.source.size.channel // self.problem.groups
        return self.source.channels.width > group and self.problem.dtype.is_floating_point

    @property
    def bundle_bytes(self) -> int:
        """Of the rearranged filter, for one box of the source."""
        return sum(self.phase_steps) * self.octets * 256

    @property
    def filter_bytes(self) -> int:
        return self.slabs * self.config["bundles"] * self.source_slabs * self.bundle_bytes

    @property
    def tasks(self) -> int:
        return self.config["bundles"] * ceil_div(self.tile.points, 16 * self.config["strip"])

    @property
    def registers(self) -> int:
        strip, fused = self.config["strip"], self.problem.epilogue
        an_octet = 4 * strip + 6 + 2 * (fused.scale == fused.side_scale == "channel")
        return max(an_octet * self.octets + 5 * strip + 28, 64)

    def is_feasible(self) -> bool:
        strip = self.config["strip"]
        return (
            16 * (strip - 1) < self.tile.points
            and 4 * strip * self.octets <= _MOST_STRIP_SUMS
            and (self.config["warps"] <= 4 or self.tasks > 4)
            and sum(self.phase_steps) <= _MOST_STEPS
            and self.filter_bytes < 2**31
            and super().is_feasible()
        )

    @functools.cached_property
    def footprint(self) -> Footprint:
        return Footprint(
            32 * self.config["warps"], self.registers, self.source.bytes + self.result.bytes
        )

    @property
    def blocks(self) -> int:
        return self.tiles * self.slabs

    def computing(self) -> Work:
        """On one box of the source."""
        strip, octets, steps = self.config["strip"], self.octets, sum(self.phase_steps)
        tasks = (self.tasks + round_up(self.tasks, self.config["warps"])) / 2  # Idle warps wait.
        stores = len(self.phase_steps) * 2 * strip * octets / self.source_slabs
        each = steps * (strip * (octets + 2) + octets + 1) + 4 * stores + 30 * strip + 40
        return Work(
            instructions=tasks * each,
            cache_cycles=tasks * (steps * (4 * strip * self.bank_conflicts + 2 * octets) + stores),
            memory_bytes=0.4 * self.config["bundles"] * self.bundle_bytes,
            waits=steps / 8,
            tensor_products=self.tasks * steps * strip * octets,
        )

    def work(self) -> Work:
        return self.with_boxes(1, self.with_prologue(self.computing()))

    @functools.cached_property
    def chunks(self) -> list[tuple[int, int, int]]:
        """(tap, first channel, offset). A phase's odd last chunk is repeated, with no tap."""
        chunks: list[tuple[int, int, int]] = []
        for _, taps in self.phase_taps():
            for (tap, offset), i in itertools.product(taps, range(self.chunks_a_tap)):
                chunks.append((tap, i * self.geometry.chunk, offset + 16 * i))
            if len(chunks) % 2:
                chunks.append((-1, 0, chunks[-1][2]))
        return chunks

    def constants(self) -> Constants:
        products = sum(self.phase_steps) * self.config["strip"] * (self.octets + 1)
        return {
            **self.box_constants(),
            **fusion.started_constants(self.problem),
            "STRIP": self.config["strip"],
            "STEPS": sum(self.phase_steps),
            "UNROLLED_STEPS": max(self.phase_steps) if products <= _MOST_UNROLLED_PRODUCTS else 4,
            "PHASES": len(self.phase_steps),
            "PHASE_START": [0, *itertools.accumulate(self.phase_steps)],
            "PHASE_CHUNKS": self.phase_chunks,
            "PHASE_OFFSET": [offset for offset, _ in self.phase_taps()],
            "CHUNK_OFFSET": [offset for _, _, offset in self.chunks],
            "RECOMPUTES": self.recomputes,
        }

    def operands(self) -> Fields:
        fields = fusion.started_fields(self.problem)
        return {**self.views(), "fragments": Slot.WORKSPACE, "epilogue": fields}

    def arguments(self) -> Fields:
        recompute = recompute_fields(self.problem, self.geometry)
        return {**self.operands(), **self.walk(), "recompute": recompute}

    def schedule(self) -> Schedule:
        problem, geometry, threads = self.problem, self.geometry, 256
        constants = {
            "THREADS": threads,
            "IS_FORWARD": problem.direction == "forward",
            "SHARE_SOURCE": self.shares_source,
            "SOURCE_WIDTH": self.source.channels.width,
            "RESULT_WIDTH": self.result.channels.width,
            "OCTETS": self.octets,
            "STEPS": sum(self.phase_steps),
            "CHUNK_TAP": [tap for tap, _, _ in self.chunks],
            "CHUNK_CHANNEL": [channel for _, channel, _ in self.chunks],
        }
        steps, words = dense_strides(problem.weight, problem.layout), self.filter_bytes // 4
        arguments = {
            "filter": Slot.B,
            "fragments": Slot.WORKSPACE,
            "passes": divisor(self.source_slabs),
            "group_sources": divisor(geometry.source.size.channel // problem.groups),
            "group_results": divisor(geometry.result.size.channel // problem.groups),
            "groups": problem.groups,
            "words": words,
            "filter_step": steps[0],
            "channel_step": steps[1],
            "tap_step": steps[-1],
        }
        grid = ceil_div(words, threads), threads, 0
        arranging = Launch(
            "strip_weights.cu", problem.dtype, constants, *grid, arguments, starts_early=True
        )
        return Schedule([arranging, self.launch()], self.filter_bytes)


class StripStatistics(BlockStatistics, StripConvolution):
    """With the result's statistics. Its blocks fill depth / 2 of the GPU's room."""

    file = "strips_statistics.cu"
    depths = (2, 4, 8)

    @property
    def set_tiles(self) -> int:
        return self.tiles // self.sets

    @functools.cached_property
    def parts(self) -> int:
        room = self.hardware.processors * self.footprint.min_blocks(self.hardware)
        wanted = self.config["depth"] * room // 2 // (self.sets * self.slabs)
        return min(max(wanted, ceil_div(self.set_tiles, _MOST_ROUNDS)), self.set_tiles)

    @property
    def parts_offset(self) -> int:
        return self.filter_bytes

    @property
    def blocks(self) -> int:
        return self.sets * self.parts * self.slabs

    def is_feasible(self) -> bool:
        return not self.result.transposes and super().is_feasible()

    @functools.cached_property
    def footprint(self) -> Footprint:
        threads, vector = 32 * self.config["warps"], self.result.vector
        shared = self.source.bytes + self.result.bytes + 4 * (2 * vector + 1) * threads
        merging = fusion.MOMENTS_BYTES * vector * threads
        return Footprint(threads, self.registers, max(shared, merging))

    def work(self) -> Work:
        warps, vector = self.config["warps"], self.result.vector
        adding = self.result.points * self.result.slots * (4 + 1 / vector) / 32
        saving, rounds = warps * (4 * vector + 2), self.set_tiles / self.parts
        own, merging = super().work(), warps * 30 * vector
        return Work(
            instructions=rounds * (own.instructions + adding + 2 * saving) + merging,
            cache_cycles=rounds * (own.cache_cycles + saving),
            memory_bytes=rounds * own.memory_bytes,
            waits=math.ceil(rounds) * own.waits + 1,
            tensor_products=rounds * own.tensor_products,
        )

    def estimate(self) -> float:
        return super().estimate() + self.merging_seconds

    def constants(self) -> Constants:
        # Layers before a norm seldom have a bias, and its loads would be a tenth of the work.
        fused = {**fusion.constants(self.problem), **fusion.prologue_constants(self.problem)}
        return {**super().constants(), **fused}

    def arguments(self) -> Fields:
        own = {"parts": self.part_fields(), "set_tiles": self.set_tiles}
        return {**super().arguments(), **own, "affine": fusion.prologue_fields(self.problem)}


class StripGradient(Strips, BoxedGradient):
    """backward_filter. Its configuration has "bundles" and "shares"."""

    file = "strips_filter.cu"

    @property
    def all_pairs(self) -> int:
        return ceil_div(self.geometry.taps * self.source.channels.padded // 8, 2)

    @functools.cached_property
    def pairs(self) -> int:
        most = min(_MOST_GRADIENT_SUMS // 4 // self.octets, 12)
        return even_tile(ceil_div(self.all_pairs, self.config["shares"]), most)

    @property
    def portions(self) -> int:
        return ceil_div(self.all_pairs, self.pairs * self.config["shares"])

    @property
    def blocks_a_split(self) -> int:
        return super().blocks_a_split * self.source_slabs

    def is_feasible(self) -> bool:
        # The kernel that computes a NaN sum again would read x without its prologue.
        is_exact = not (self.problem.has_prologue and self.pads_dy)
        return self.config["shares"] <= self.all_pairs and is_exact and super().is_feasible()

    @functools.cached_property
    def footprint(self) -> Footprint:
        sums = 4 * self.octets * (self.pairs + self.problem.bias)
        moving = 56 if self.source.transposes or self.result.transposes else 24
        moving += 2 * self.geometry.chunk * (self.problem.prologue.affine != "none")
        registers = sums + 2 * self.octets + 2 * self.pairs + moving + 16
        warps = self.config["bundles"] * self.config["shares"]
        return Footprint(32 * warps, registers, self.source.bytes + self.result.bytes)

    def work(self) -> Work:
        steps = self.threads // 32 * ceil_div(self.tile.points, 2 * self.geometry.chunk)
        computing = Work(
            instructions=steps * (self.pairs * (self.octets + 2) + self.octets + 16),
            cache_cycles=steps * (4 * self.pairs * self.bank_conflicts + 2 * self.octets),
            memory_bytes=0,
            waits=self.result.work(self.threads).waits if self.result.transposes else 0,
            tensor_products=steps * self.pairs * self.octets,
        )
        return self.with_boxes(ceil_div(self.tiles, self.splits), self.with_prologue(computing))

    def constants(self) -> Constants:
        ((_, taps),) = self.phase_taps()
        return {
            **self.box_constants(),
            **self.sum_constants(),
            **fusion.prologue_constants(self.problem),
            "HAS_BIAS": self.problem.bias,
            "TAPS": len(taps),
            "TAP_OFFSET": [offset for _, offset in taps],
            "PAIRS": self.pairs,
            "SHARES": self.config["shares"],
            "PORTIONS": self.portions,
        }

    def arguments(self) -> Fields:
        return {
            **super().arguments(),
            "source_slabs": divisor(self.source_slabs),
            "group_filters": divisor(self.problem.weight[0] // self.problem.groups),
            "group_channels": self.problem.weight[1],
            "affine": fusion.prologue_fields(self.problem),
        }
