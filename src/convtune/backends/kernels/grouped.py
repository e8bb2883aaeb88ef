"""Narrow groups on tensor cores: cuda/grouped.cu, grouped_weights.cu and grouped_filter.cu."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from convtune.backends.base import Declined
from convtune.backends.kernels.algorithm import KernelAlgorithm, not_for_tensor_cores
from convtune.backends.kernels.boxed import Boxed, BoxedGradient
from convtune.backends.kernels.boxes import Box, Channels, Extent, Tile, column_run
from convtune.backends.kernels.cost import Footprint, Work
from convtune.backends.kernels.geometry import Geometry, Slide, ceil_div, even_tile, round_up
from convtune.backends.kernels.launches import Constants, Fields, Launch, Schedule
from convtune.decision import Config
from convtune.launch.program import Slot
from convtune.layouts import dense_strides
from convtune.problem import Problem

_WIDEST_GROUP = 64
_MOST_TAPS = 512
_MOST_PHASES = 64
_MOST_SLAB_CHANNELS = 128
_MOST_SUMS = 96  # In one thread.
_MOST_STAGED_FILTER_BYTES = 48 << 10
_MOST_UNROLLED_STEPS = 32


class _Bundling(NamedTuple):
    """Groups too narrow for a tensor core's 8 channels are multiplied several at a time."""

    groups: int
    source_width: int  # Of one group.
    result_width: int
    bundles: int

    @classmethod
    def of(cls, problem: Problem, geometry: Geometry) -> "_Bundling":
        source, result = (
            v.size.channel // problem.groups for v in (geometry.source, geometry.result)
        )
        most = max(8 // max(source, result), 1)
        groups = max(n for n in range(1, most + 1) if problem.groups % n == 0)
        return cls(groups, source, result, problem.groups // groups)

    def channels(self, bundles: int, width: int) -> Channels:
        return Channels(bundles, self.groups * width, round_up(self.groups * width, 8))

    def slab_sizes(self, least_channels: int) -> list[int]:
        padded = round_up(self.groups * max(self.source_width, self.result_width), 8)
        sizes = [n for n in range(1, _MOST_SLAB_CHANNELS // padded + 1) if self.bundles % n == 0]
        return [n for n in sizes if n * padded >= least_channels][:3] or sizes[-1:]


@functools.lru_cache(maxsize=64)
def _phases(slide: Slide) -> list[list[tuple[int, int]]]:
    """For each remainder of the result's place, its (tap, source offset) pairs."""
    return [
        [(tap, at) for tap in range(slide.taps) if (at := slide.source(phase, tap)) is not None]
        for phase in range(slide.divisor)
    ]


def _source_extent(slide: Slide, tile: int) -> Extent:
    offsets = [offset for phase in _phases(slide) for _, offset in phase]
    size = (tile - 1) * slide.scale + max(offsets) - min(offsets) + 1
    return Extent(size, tile * slide.scale, min(offsets), slide.scale)


def _tiles(problem: Problem, geometry: Geometry) -> list[Tile]:
    """From 32 to 512 points, as square as the tensor allows; whole small images several at once."""
    depth, height, width = (ceil_div(s.result_size, s.divisor) for s in geometry.slides)
    tiles = []
    for points, widest in itertools.product((32, 64, 128, 256, 512), (16, 32, 64)):
        widest = max(widest, points // (height * depth))
        columns = min(even_tile(width, min(widest, points), 2), width)
        planes = even_tile(depth, 4 if points // columns >= 16 else 1)
        rows = even_tile(height, max(points // (columns * planes), 1))
        images = even_tile(problem.input[0], max(points // (columns * planes * rows), 1))
        tiles.append(Tile(images, planes, rows, columns))
    return list(dict.fromkeys(tiles))


class _Grouped(Boxed):
    @classmethod
    def tilings(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        slabs = _Bundling.of(problem, geometry).slab_sizes(24 if geometry.channels_last else 16)
        for tile, bundles in itertools.product(_tiles(problem, geometry), slabs):
            sizes = {"images": tile.images, "planes": tile.depth, "rows": tile.rows}
            yield sizes | {"columns": tile.columns, "bundles": bundles}

    @functools.cached_property
    def bundling(self) -> _Bundling:
        return _Bundling.of(self.problem, self.geometry)

    @property
    def octets(self) -> int:
        return self.result.channels.padded // 8

    def _run(self, view_is_source: bool, advance: int) -> int:
        view = self.geometry.source if view_is_source else self.geometry.result
        # Wider runs would put a warp's transposed stores into the same banks.
        return column_run(self.geometry, view, advance, self.geometry.chunk // 4)

    @functools.cached_property
    def source(self) -> Box:
        geometry, tile = self.geometry, self.tile
        *outer, columns = map(_source_extent, geometry.slides, tile[1:])
        run = self._run(True, columns.advance if self.tile_counts[3] > 1 else 0)
        extents = (Extent(tile.images, tile.images), *outer, columns.aligned(run))
        channels = self.bundling.channels(self.config["bundles"], self.bundling.source_width)
        return Box(geometry, geometry.source, extents, channels, True, run)

    @functools.cached_property
    def result(self) -> Box:
        geometry, tile = self.geometry, self.tile
        divisors = (1, *(slide.divisor for slide in geometry.slides))
        extents = tuple(Extent(n * d, n * d, scale=d) for n, d in zip(tile, divisors, strict=True))
        channels = self.bundling.channels(self.config["bundles"], self.bundling.result_width)
        run, room = self._run(False, extents[3].size), round_up(tile.points, 16)
        return Box(geometry, geometry.result, extents, channels, True, run, room)

    def phase_taps(self) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Each phase's offset in the result's box, and its taps with theirs in the source's."""
        slides, starts = self.geometry.slides, [extent.start for extent in self.source.extents[1:]]
        for phase in itertools.product(*(range(slide.divisor) for slide in slides)):
            taps = []
            for picks in itertools.product(
                *(_phases(s)[p] for s, p in zip(slides, phase, strict=True))
            ):
                (depth, row, column), places = zip(*picks, strict=True)
                number = (depth * slides[1].taps + row) * slides[2].taps + column
                inside = (place - start for place, start in zip(places, starts, strict=True))
                taps.append((number, self.source.offset(*inside)))
            yield self.result.offset(*phase), taps

    @property
    def bank_conflicts(self) -> int:
        return math.gcd(self.geometry.columns.scale, 8)


class _Convolution(_Grouped):
    file = "grouped.cu"

    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        for tiling, strip, warps, staged in itertools.product(
            cls.tilings(problem, geometry), (1, 2, 3, 4), (4, 8), (0, 1)
        ):
            yield {**tiling, "strip": strip, "warps": warps, "staged": staged}

    @property
    def chunks_a_tap(self) -> int:
        return self.source.channels.padded // self.geometry.chunk

    @functools.cached_property
    def phase_steps(self) -> list[int]:
        counts = ([len(taps) for taps in _phases(slide)] for slide in self.geometry.slides)
        return [
            ceil_div(math.prod(taps) * self.chunks_a_tap, 2) for taps in itertools.product(*counts)
        ]

    @property
    def bundle_bytes(self) -> int:
        return sum(self.phase_steps) * self.octets * 256

    @property
    def staged_bytes(self) -> int:
        return self.config["staged"] * self.config["bundles"] * self.bundle_bytes

    @property
    def tasks(self) -> int:
        return self.config["bundles"] * ceil_div(self.tile.points, 16 * self.config["strip"])

    def is_feasible(self) -> bool:
        strip = self.config["strip"]
        return (
            16 * (strip - 1) < self.tile.points
            and 4 * strip * self.octets <= _MOST_SUMS
            and (self.config["warps"] == 4 or self.tasks > 4)
            and self.staged_bytes <= _MOST_STAGED_FILTER_BYTES
            and super().is_feasible()
        )

    @functools.cached_property
    def footprint(self) -> Footprint:
        strip = self.config["strip"]
        registers = max(4 * strip * self.octets + 6 * self.octets + 5 * strip + 28, 64)
        shared = self.source.bytes + self.result.bytes + self.staged_bytes
        return Footprint(32 * self.config["warps"], registers, shared)

    @property
    def blocks(self) -> int:
        return self.tiles * self.slabs

    def work(self) -> Work:
        strip, octets, steps = self.config["strip"], self.octets, sum(self.phase_steps)
        tasks = (self.tasks + round_up(self.tasks, self.config["warps"])) / 2  # Idle warps wait.
        stores = len(self.phase_steps) * 2 * strip * octets
        each = steps * (strip * (octets + 2) + octets + 1) + 4 * stores + 30 * strip + 40
        filter_bytes = self.config["bundles"] * self.bundle_bytes
        computing = Work(
            instructions=tasks * each,
            cache_cycles=tasks * (steps * (4 * strip * self.bank_conflicts + 2 * octets) + stores),
            memory_bytes=0.4 * filter_bytes,
            waits=0 if self.config["staged"] else steps / 8,
            tensor_products=self.tasks * steps * strip * octets,
        )
        return self.with_boxes(1, computing)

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
        longest = max(self.phase_steps)
        return {
            **self.box_constants(),
            "Tile": self.tile.constants(),
            "STRIP": self.config["strip"],
            "STAGES_FILTER": bool(self.config["staged"]),
            "STEPS": sum(self.phase_steps),
            "UNROLLED_STEPS": longest if longest <= _MOST_UNROLLED_STEPS else 4,
            "PHASES": len(self.phase_steps),
            "PHASE_START": [0, *itertools.accumulate(self.phase_steps)],
            "PHASE_OFFSET": [offset for offset, _ in self.phase_taps()],
            "CHUNK_OFFSET": [offset for _, _, offset in self.chunks],
        }

    def arguments(self) -> Fields:
        return {**self.views(), "fragments": Slot.WORKSPACE, "bias": self.bias, **self.walk()}

    def schedule(self) -> Schedule:
        problem, bundling, threads = self.problem, self.bundling, 256
        constants = {
            "THREADS": threads,
            "IS_FORWARD": problem.direction == "forward",
            "BUNDLED": bundling.groups,
            "SOURCE_WIDTH": bundling.source_width,
            "RESULT_WIDTH": bundling.result_width,
            "OCTETS": self.octets,
            "STEPS": sum(self.phase_steps),
            "CHUNK_TAP": [tap for tap, _, _ in self.chunks],
            "CHUNK_CHANNEL": [channel for _, channel, _ in self.chunks],
        }
        steps, size = (
            dense_strides(problem.weight, problem.layout),
            bundling.bundles * self.bundle_bytes,
        )
        arguments = {
            "filter": Slot.B,
            "fragments": Slot.WORKSPACE,
            "words": size // 4,
            "filter_step": steps[0],
            "channel_step": steps[1],
            "tap_step": steps[-1],
        }
        blocks = ceil_div(size // 4, threads)
        arranging = Launch(
            "grouped_weights.cu", problem.dtype, constants, blocks, threads, 0, arguments
        )
        return Schedule([arranging, self.launch()], size)


class _FilterGradient(_Grouped, BoxedGradient):
    file = "grouped_filter.cu"

    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        for tiling, shares in itertools.product(
            cls.tilings(problem, geometry), (1, 2, 3, 4, 5, 7, 8)
        ):
            if tiling["bundles"] * shares <= 16:
                yield {**tiling, "shares": shares}

    @property
    def all_pairs(self) -> int:
        return ceil_div(self.geometry.taps * self.source.channels.padded // 8, 2)

    @functools.cached_property
    def pairs(self) -> int:
        return even_tile(
            ceil_div(self.all_pairs, self.config["shares"]), min(_MOST_SUMS // 4 // self.octets, 12)
        )

    @property
    def portions(self) -> int:
        return ceil_div(self.all_pairs, self.pairs * self.config["shares"])

    @functools.cached_property
    def footprint(self) -> Footprint:
        sums = 4 * self.octets * (self.pairs + self.problem.bias)
        moving = 24 if self.geometry.channels_last else 56
        registers = sums + 2 * self.octets + 2 * self.pairs + moving + 16
        warps = self.config["bundles"] * self.config["shares"]
        return Footprint(32 * warps, registers, self.source.bytes + self.result.bytes)

    def work(self) -> Work:
        steps = self.threads // 32 * ceil_div(self.tile.points, 2 * self.geometry.chunk)
        computing = Work(
            instructions=steps * (self.pairs * (self.octets + 2) + self.octets + 16),
            cache_cycles=steps * (4 * self.pairs * self.bank_conflicts + 2 * self.octets),
            memory_bytes=0,
            waits=0 if self.geometry.channels_last else self.result.work(self.threads).waits,
            tensor_products=steps * self.pairs * self.octets,
        )
        return self.with_boxes(ceil_div(self.tiles, self.splits), computing)

    def constants(self) -> Constants:
        ((_, taps),) = self.phase_taps()
        return {
            **self.box_constants(),
            "Tile": self.tile.constants(),
            **self.sum_constants(),
            "HAS_BIAS": self.problem.bias,
            "BUNDLED": self.bundling.groups,
            "TAPS": len(taps),
            "TAP_OFFSET": [offset for _, offset in taps],
            "PAIRS": self.pairs,
            "SHARES": self.config["shares"],
            "PORTIONS": self.portions,
        }


class Grouped(KernelAlgorithm):
    name = "grouped"
    convolution = _Convolution
    filter_gradient = _FilterGradient

    def objection(self, problem: Problem) -> Declined | None:
        widths = problem.weight[1], problem.weight[0] // problem.groups
        if problem.groups == 1 or widths[0] == 1 or max(widths) > _WIDEST_GROUP:
            return Declined(
                f"needs several groups of 2 to {_WIDEST_GROUP} channels, got groups="
                f"{problem.groups} of {widths[0]} in and {widths[1]} out"
            )
        if (taps := math.prod(problem.weight[2:])) > _MOST_TAPS:
            return Declined(f"needs a filter of at most {_MOST_TAPS} taps, got {taps}")
        if problem.direction == "backward_input" and math.prod(problem.stride) > _MOST_PHASES:
            return Declined(
                f"needs strides whose product is at most {_MOST_PHASES}, got {problem.stride}"
            )
        return not_for_tensor_cores(problem)
