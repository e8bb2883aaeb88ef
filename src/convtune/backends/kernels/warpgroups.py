"""Layers of one group on Hopper's warpgroup products and copy engine: cuda/warpgroups.cu.

A configuration's tile is 64 x "warpgroups" x "repeats" by "width". "points_left" says whether the
first of those counts points or filters, and "resident" how many blocks share a multiprocessor.

Two keys are optional. With "planes" a block keeps its filters in shared memory, and if there are
several it rolls along the outermost axis. "more_readers" adds warps that take statistics.
"""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from convtune.backends.base import Declined, Limits
from convtune.backends.kernels import fusion, hopper
from convtune.backends.kernels.algorithm import not_for_tensor_cores
from convtune.backends.kernels.block_statistics import BlockStatistics, StatisticsAlgorithm
from convtune.backends.kernels.channels_innermost import ChannelsInnermost
from convtune.backends.kernels.config import CLOCK, Footprint, KernelConfig
from convtune.backends.kernels.geometry import Geometry, even_tile
from convtune.backends.kernels.hopper import Steps
from convtune.backends.kernels.launches import Constants, Fields, Launch, Schedule, divisor
from convtune.core.arithmetic import ceil_div, round_up
from convtune.core.decision import Config
from convtune.core.hardware import Hardware
from convtune.core.layouts import VECTOR
from convtune.core.problem import Problem
from convtune.launch.program import Offset, Slot
from convtune.launch.tensor_maps import TensorMap

_MOST_SHIFTS = 11
_COPY_LATENCY = 450  # Cycles.
_SPARE_REGISTERS = 38  # Beside the sums.
_READ_LATENCY = 600  # Cycles, from a busy L2 cache.
_READER_REGISTERS = 56  # Beside the loads in flight.
_HANDOVER_BYTES = 16
_MOST_WIDTH = 256
_MOST_KEPT_BYTES = 160 << 10
_LEAST_USES = 4  # Of a kept filter, by each block.
_OFFERED_KEEPING = 3
_WORTH_KEEPING = 0.96  # Times the best estimate without.
_NARROW_ROW_CYCLES = 2.8  # To copy a row of 32 bytes.
_MOST_WAVES = 8  # That more segments may fill.
_SHORT_SUM = 1024  # Terms. With more, the products take longer than any readers.
_LEFT_SIDES = ((1, 1), (1, 2), (2, 1), (3, 1), (2, 2), (4, 1))  # Warpgroups and repeats.


@functools.lru_cache(maxsize=32)
def _steps(problem: Problem, shifts: int, planes: int = 1) -> Steps:
    geometry = Geometry.of(problem)
    packed = VECTOR if problem.vectored and not geometry.channels_last else 1
    return Steps(geometry, problem.rank, shifts, packed, planes)


@functools.lru_cache(maxsize=16)
def _operands(problem: Problem) -> ChannelsInnermost:
    return ChannelsInnermost(problem)


def _shift_counts(problem: Problem, geometry: Geometry) -> list[int]:
    columns = geometry.columns
    if columns.scale > 1 or columns.divisor > 1:
        return [1]
    most = max(n for n in range(1, _MOST_SHIFTS + 1) if columns.taps % n == 0)
    return [1] if _steps(problem, most).objection() else sorted({1, most})


def _plane_counts(problem: Problem, geometry: Geometry) -> list[int]:
    """Rolling needs a window that moves by one plane, and has no gaps."""
    *inner, outermost = slides = _steps(problem, 1).slides
    is_dense = outermost.scale == abs(outermost.tap_step) == 1
    rolls = inner and is_dense and all(slide.divisor == 1 for slide in slides)
    is_suited = geometry.channels_last and problem.dtype != torch.int8
    return sorted({1, outermost.taps}) if rolls and is_suited else [1]


def _alternates(config: Config) -> bool:
    """Whether some of its warpgroups can store while the others multiply."""
    return "planes" in config and config["warpgroups"] > 1


class _Convolution(KernelConfig):
    file = "warpgroups.cu"
    depths = (2, 1)  # At 2, side inputs are prefetched, and a kept filter's warpgroups alternate.
    starts_early = True

    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        filters = geometry.result.size.channel
        channel_bytes = geometry.source.size.channel * geometry.element_bytes
        widest = next((n for n in (32, 64) if channel_bytes <= n), 128)
        step = 16 if problem.dtype == torch.int8 else 8
        counts = (16, 32, 48, 56, 64, 72, 80, 96, 112, 128, 144, 160, 176, 200, 224, 256)
        slabs = (16, 32, 64, 96, 128, 192, 256)
        widths = {
            0: sorted({round_up(count, step) for count in counts}),
            1: sorted({even_tile(filters, most, step) for most in slabs}),
        }
        a_filter = geometry.taps * channel_bytes
        shift_counts = _shift_counts(problem, geometry)
        plane_counts = _plane_counts(problem, geometry)
        for points_left, (warpgroups, repeats), shifts in itertools.product(
            (1, 0) if geometry.channels_last or problem.vectored else (0,),
            _LEFT_SIDES,
            shift_counts,
        ):
            left = 64 * warpgroups * repeats
            if not points_left and even_tile(filters, left, 64) != left:
                continue
            may_keep = points_left and shifts == shift_counts[-1]
            has_choice = widest == 128 and (shifts > 1 or channel_bytes % 128)
            for width, row_bytes, resident in itertools.product(
                widths[points_left], (128, 64) if has_choice else (widest,), (1, 2, 3)
            ):
                config = {
                    "points_left": points_left,
                    "warpgroups": warpgroups,
                    "repeats": repeats,
                    "width": width,
                    "shifts": shifts,
                    "row_bytes": row_bytes,
                    "resident": resident,
                }
                if repeats * width <= _MOST_WIDTH:
                    yield config
                if may_keep and resident * width * a_filter <= _MOST_KEPT_BYTES:
                    fitting = (n for n in plane_counts if n * repeats * width <= _MOST_WIDTH)
                    yield from (config | {"planes": planes} for planes in fitting)

    @classmethod
    def ranking(cls, kernels: list[KernelConfig]) -> list[KernelConfig]:
        """The model errs alike on kernels of one kind, so each further one counts as slower.

        A few that keep their filters come first, if they promise a gain. The others come last.
        """
        seen: Counter[tuple[int, ...]] = Counter()

        def handicapped(kernel: KernelConfig) -> float:
            names = ("points_left", "shifts", "resident", "planes")
            kind = tuple(kernel.config.get(name, 0) for name in names)
            seen[kind] += 1
            return kernel.estimate() * (1 + 0.025 * seen[kind])

        ranked = sorted(super().ranking(kernels), key=handicapped)
        plain = [kernel for kernel in ranked if "planes" not in kernel.config]
        keeping = [kernel for kernel in ranked if "planes" in kernel.config]
        worth = _WORTH_KEEPING * plain[0].estimate() if plain else math.inf
        count = sum(kernel.estimate() < worth for kernel in keeping[:_OFFERED_KEEPING])
        return [*keeping[:count], *plain, *keeping[count:]]

    def __init__(
        self, problem: Problem, geometry: Geometry, hardware: Hardware, config: Config
    ) -> None:
        super().__init__(problem, geometry, hardware, config)
        self.keeps_filter, self.planes = "planes" in config, config.get("planes", 1)
        self.steps = _steps(problem, config["shifts"], self.planes)
        self.operands = _operands(problem)
        sides = (64 * config["warpgroups"] * config["repeats"], config["width"])
        self.points, self.filters = sides if config["points_left"] else sides[::-1]
        self.slabs = ceil_div(geometry.result.size.channel, self.filters)
        self.phases, self.all_points = len(self.steps.by_phase), self.steps.points
        if self.planes > 1:
            self.phases = self._segment_length()
            self.all_points = problem.input[0] * self.segments * self.plane_points
        self.tiles = self.slabs * ceil_div(self.all_points, self.points)
        row_bytes = config["row_bytes"]
        self.passes = ceil_div(self.operands.channels * geometry.element_bytes, row_bytes)
        self.point_bytes = round_up(
            (self.points + self.steps.halo) * row_bytes, hopper.SWIZZLE_BYTES
        )
        self.filter_bytes = round_up(self.planes * self.filters * row_bytes, hopper.SWIZZLE_BYTES)
        a_pass = config["shifts"] * self.filter_bytes
        self.stage_bytes = self.point_bytes + (0 if self.keeps_filter else a_pass)
        self.kept_bytes = self.keeps_filter * len(self.steps.steps) * self.passes * a_pass

    @property
    def plane_points(self) -> int:
        return round_up(math.prod(walk.grid for walk in self.steps.walks[:-1]), self.points)

    @property
    def segments(self) -> int:
        return ceil_div(self.steps.walks[-1].grid, self.phases)

    def _segment_length(self) -> int:
        """Short segments fill the GPU evenly, but each starts with planes that store nothing."""
        size, room = self.steps.walks[-1].grid, self.room
        across = self.slabs * self.problem.input[0] * self.plane_points // self.points
        counts = (max(waves * room // across, 1) for waves in range(1, _MOST_WAVES + 1))
        return min(
            (ceil_div(size, count) for count in counts),
            key=lambda n: ceil_div(across * ceil_div(size, n), room) * (n + self.planes - 1),
        )

    @property
    def rounds(self) -> int:
        """How often a tile goes through the steps."""
        return self.phases + self.planes - 1 if self.planes > 1 else 1

    @property
    def readers(self) -> int:
        """Warps that take the result's statistics."""
        return 0

    @property
    def pairs_touch(self) -> bool:
        """Whether a thread's neighbouring sums are neighbours in the result too."""
        channels_touch = self.geometry.channels_last or self.steps.packed > 1
        return bool(self.config["points_left"]) == channels_touch

    @property
    def patch(self) -> int:
        return min(self.config["width"], 128 // self.geometry.element_bytes)

    @property
    def lines_and_run(self) -> tuple[int, int]:
        """A patch's shape in the order of the result's memory."""
        points, channels = (16, self.patch) if self.config["points_left"] else (self.patch, 16)
        if self.geometry.channels_last:
            return points, channels
        return channels // self.steps.packed, points * self.steps.woven * self.steps.packed

    @property
    def line_bytes(self) -> int:
        """An odd multiple of what a row's lanes write at once keeps the rows in different banks."""
        size = self.geometry.element_bytes
        unit = max(8 * size, 16) if self.pairs_touch else 16
        return (ceil_div(self.lines_and_run[1] * size, unit) | 1) * unit

    @functools.cached_property
    def epilogue_bytes(self) -> int:
        """Of each warp's patches and terms."""
        config, fused = self.config, self.problem.epilogue
        keeps_all = fused.has_side_input or self.steps.woven > 1
        patches = config["repeats"] * ceil_div(config["width"], self.patch) if keeps_all else 1
        lines = self.lines_and_run[0]
        kinds = 3 if "channel" in (fused.scale, fused.side_scale) else self.problem.bias
        channels = config["width"] if config["points_left"] else 16 * config["repeats"]
        terms = max(4 * kinds * channels, 8)
        return 4 * config["warpgroups"] * (patches * lines * self.line_bytes + terms)

    @property
    def vector(self) -> int:
        geometry, columns = self.geometry, self.steps.result_axes[0]
        if geometry.channels_last:
            return math.gcd(geometry.chunk, geometry.result.size.channel)
        packed = self.steps.packed
        points = math.gcd(geometry.chunk // packed, columns.grid, columns.size)
        return packed * (points if columns.step == packed else 1)

    @property
    def other_bytes(self) -> int:
        """Of shared memory, beside the ring."""
        if self.keeps_filter:
            return self.kept_bytes + self.epilogue_bytes + _HANDOVER_BYTES + 8 * hopper.MOST_STAGES
        return self.epilogue_bytes + _HANDOVER_BYTES * bool(self.readers)

    @functools.cached_property
    def stages(self) -> int:
        room = (self.hardware.shared_memory + 1024) // self.config["resident"] - 1024
        return min((room - self.other_bytes) // (self.stage_bytes + 16), hopper.MOST_STAGES)

    @functools.cached_property
    def footprint(self) -> Footprint:
        sums = self.config["repeats"] * self.planes * self.config["width"] // 2
        shared_bytes = self.stages * (self.stage_bytes + 16) + self.other_bytes
        threads = 128 * self.config["warpgroups"] + 32 * (1 + self.readers)
        return Footprint(threads, sums + _SPARE_REGISTERS, shared_bytes)

    def is_feasible(self) -> bool:
        resident = self.config["resident"]
        return (
            self.stages >= 2 + (self.config["shifts"] == 1 or self.keeps_filter)
            and self.footprint.registers <= hopper.most_registers(resident * self.footprint.threads)
            and self.points + self.steps.halo <= hopper.MOST_COPIED_ROWS
            and (resident == 1 or self.tiles > (resident - 1) * self.hardware.processors)
            and self.tiles < 2**30
            and self.all_points <= hopper.MOST_POINTS
            and (not self.keeps_filter or self.tiles * self.rounds >= _LEAST_USES * self.blocks)
        )

    @property
    def room(self) -> int:
        """For blocks. A multiple of the slabs, if each block has to keep to one."""
        step = self.slabs if self.keeps_to_a_slab else 1
        return max(self.hardware.processors * self.config["resident"] // step, 1) * step

    @property
    def keeps_to_a_slab(self) -> bool:
        return self.keeps_filter

    @property
    def blocks(self) -> int:
        return min(self.tiles, self.room)

    @property
    def unevenness(self) -> float:
        """How many more turns the blocks take for keeping to their slabs."""
        room = self.hardware.processors * self.config["resident"]
        return ceil_div(self.tiles, self.blocks) / ceil_div(self.tiles, room)

    def estimate(self) -> float:
        """Its rates are fitted to timings of 860 configurations on an H200."""
        config, hardware = self.config, self.hardware
        queued = ceil_div(self.tiles, hardware.processors)
        stages, storing = self.rounds * len(self.steps.steps) * self.passes, self._storing_cycles()
        busy = stages * self._stage_cycles(fill=self.tiles / (queued * hardware.processors))
        alone = max(busy, stages * _COPY_LATENCY / (self.stages - 1)) + storing
        cycles = max(queued * (busy + storing), ceil_div(queued, config["resident"]) * alone)
        moving = 1.2 * self.problem.bytes_touched / hardware.bandwidth
        running = math.hypot((cycles / CLOCK) ** 2, moving**2) ** 0.5
        seconds = float(running) + hardware.launch_seconds / 4 + self.operands.seconds(hardware)
        return seconds * self.unevenness

    def _stage_cycles(self, fill: float) -> float:
        config = self.config
        products = config["shifts"] * config["row_bytes"] // 32
        products *= config["warpgroups"] * config["repeats"]
        # A product reads both sides from shared memory, at 128 bytes a cycle.
        width = self.planes * config["width"]
        multiplying = products * max(width / 2, 16 + width / 4)
        if config["warpgroups"] == config["resident"] == 1:
            multiplying *= 1.25
        rows = (
            self.points
            + self.steps.halo
            + config["shifts"] * self.filters * (not self.keeps_filter)
        )
        a_row = config["row_bytes"] / 80 if config["row_bytes"] > 32 else _NARROW_ROW_CYCLES
        return math.hypot(multiplying, rows * a_row * fill)

    def _storing_cycles(self) -> float:
        locating = 0.12 * len(self.steps.result_axes) / self.vector / self.config["warpgroups"]
        moving = max(self.geometry.element_bytes, 2) / 23
        moving *= 1 + self.problem.epilogue.has_side_input
        phase = self.points * self.filters * (moving + locating) + 200
        phase *= 0.7 if _alternates(self.config) else 1  # Not fitted.
        return self.phases * phase * (1 if self.pairs_touch else 1.35)

    def constants(self) -> Constants:
        config, steps = self.config, self.steps
        names = ("warpgroups", "repeats", "width", "shifts", "row_bytes")
        axes, has_phases = steps.result_axes[:-1], len(steps.by_phase) > 1
        return {name.upper(): config[name] for name in names} | {
            "MIN_BLOCKS": config["resident"],
            "POINTS_LEFT": bool(config["points_left"]),
            "READERS": self.readers,
            "READ_AT_ONCE": 1,
            "RANK": self.problem.rank,
            "STAGES": self.stages,
            "POINT_BYTES": self.point_bytes,
            "FILTER_BYTES": self.filter_bytes,
            "SHIFT_ROWS": abs(self.geometry.columns.tap_step),
            "SHIFT_TAPS": 1 if self.geometry.columns.tap_step > 0 else -1,
            "KEPT_BYTES": self.kept_bytes,
            "PLANES": self.planes,
            "PLANE_TAPS": steps.plane_taps,
            "PHASES": len(steps.by_phase),
            "PHASE_START": [0, *itertools.accumulate(map(len, steps.by_phase.values()))],
            "PHASE_PLACE": [place for phase in steps.places for place in phase if has_phases],
            "SPREAD": [axis.spread for axis in axes],
            "STEP_TAP": [step.tap for step in steps.steps],
            "STEP_OFFSET": [offset for step in steps.steps for offset in step.offsets],
            "AXES": len(axes),
            "CHANNELS_LAST": self.geometry.channels_last,
            "PATCH": self.patch,
            "LINE_BYTES": self.line_bytes,
            "VECTOR": self.vector,
            "WOVEN": steps.woven,
            "PACKED": steps.packed,
            "LINES": self.lines_and_run[0],
            "RUN": self.lines_and_run[1],
            "PAIRS_TOUCH": self.pairs_touch and steps.woven == 1,
            **fusion.constants(self.problem),
        }

    def arguments(self) -> Fields:
        view, (*axes, images) = self.geometry.result, self.steps.result_axes
        result = {
            **self._segment_fields(),
            "data": view.slot,
            "axes": [
                {"grid": divisor(axis.grid), "size": axis.size, "step": axis.step}
                for axis in axes or [images]
            ],
            "images": images.size,
            "image_step": images.step,
            "channels": view.size.channel,
            "channel_step": view.step.channel,
        }
        walks = [
            {"grid": divisor(walk.grid), "stride": walk.stride, "start": walk.lower}
            for walk in self.steps.walks
        ]
        counts = {"tiles": self.tiles, "blocks": self.blocks, "passes": self.passes}
        counts["overlaps"] = self.config["depth"] - 1
        operands = {"result": result, "epilogue": fusion.FIELDS}
        return {**operands, "walks": walks, "slabs": divisor(self.slabs), **counts}

    def _segment_fields(self) -> Fields:
        if self.planes == 1:
            return {}
        planes, images = self.steps.unmerged_axes[-2:]
        return {
            "plane_points": divisor(self.plane_points),
            "segments": divisor(self.segments),
            "length": self.phases,
            "planes": planes.size,
            "plane_step": planes.step,
            "sample_step": images.step,
        }

    def launch(self) -> Launch:
        operands, steps, dtype = self.operands, self.steps, self.problem.dtype
        _, strides, lower, upper = zip(*steps.walks, strict=True)
        sizes = (*(slide.source_size for slide in steps.slides), self.problem.input[0])
        filter_sizes = (operands.channels, self.geometry.taps, self.geometry.result.size.channel)
        rows, row_bytes = self.points + steps.halo, self.config["row_bytes"]
        walk = (rows, row_bytes, lower, upper, strides)
        maps = (
            TensorMap(operands.source, dtype, (operands.channels, *sizes), *walk),
            TensorMap(operands.filter, dtype, filter_sizes, self.filters, row_bytes),
        )
        prelude = hopper.prelude(self.planes * self.config["width"])
        return dataclasses.replace(super().launch(), maps=maps, prelude=prelude)

    def schedule(self) -> Schedule:
        return Schedule([*self.operands.launches(), self.launch()], self.operands.workspace_bytes)


class _WithStatistics(BlockStatistics, _Convolution):
    """Further warps read each tile back: cuda/readers.cuh."""

    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        is_short = geometry.taps * geometry.source.size.channel <= _SHORT_SUM
        for config in super().space(problem, geometry):
            yield config
            if is_short and config["points_left"] and config["resident"] < 3:
                yield {**config, "more_readers": 4 // config["resident"]}

    @functools.cached_property
    def readers(self) -> int:
        """A multiprocessor hands out registers to four warps at a time, so up to three are free."""
        resident = self.config["resident"]
        free = max(-resident * (4 * self.config["warpgroups"] + 1) % 4 // resident, 1)
        return free + self.config.get("more_readers", 0)

    @functools.cached_property
    def walkers(self) -> int:
        """Threads that share a vector of channels."""
        return 32 * self.readers // (self.filters // self.vector)

    @property
    def registers(self) -> int:
        return hopper.most_registers(self.config["resident"] * self.footprint.threads)

    @functools.cached_property
    def read_at_once(self) -> int:
        most = min((self.registers - _READER_REGISTERS) // 5, 12)
        return even_tile(ceil_div(self.points, self.walkers), most, 1)

    @property
    def set_points(self) -> int:
        return self.all_points // self.sets

    @functools.cached_property
    def parts(self) -> int:
        overlapped = ceil_div(self.set_points - 1, self.points) + 1
        return min(overlapped, self.blocks // self.slabs) * self.walkers

    @property
    def part_tiling(self) -> tuple[int, int, int]:
        return self.walkers, self.set_points, self.points

    @property
    def parts_offset(self) -> int:
        return self.operands.workspace_bytes

    @property
    def keeps_to_a_slab(self) -> bool:
        return True

    def is_feasible(self) -> bool:
        has_room = self.walkers > 0 and self.registers >= _READER_REGISTERS + 16
        return has_room and super().is_feasible()

    def estimate(self) -> float:
        """The readers may set the pace, and they read the last phase alone. Not fitted."""
        rounds = ceil_div(self.points, self.walkers * self.read_at_once)
        a_round = _READ_LATENCY + 1.5 * self.read_at_once * (4 * self.vector + 20)
        new_sets = self.points / self.set_points / self.rounds
        a_phase = (rounds + new_sets) * a_round / CLOCK
        turns = ceil_div(self.tiles, self.blocks)
        # Readers that barely keep up hold the others back whenever memory is slow.
        running = math.hypot(super().estimate() ** 2, (turns * self.phases * a_phase) ** 2) ** 0.5
        return float(running) + a_phase + self.merging_seconds

    def constants(self) -> Constants:
        return {**super().constants(), "READ_AT_ONCE": self.read_at_once}

    def arguments(self) -> Fields:
        parts = {
            "data": Offset(Slot.WORKSPACE, self.parts_offset),
            "set_points": divisor(self.set_points),
            "points": self.all_points,
            "a_channel": self.parts,
        }
        return {"parts": parts, **super().arguments()}


class WarpgroupGemm(StatisticsAlgorithm):
    name = "warpgroup_gemm"
    takes_vectors = True
    optimism = 0.8
    convolution = _Convolution
    with_statistics = _WithStatistics
    fused_offers, fused_offers_for_short_passes = 8, 3

    def objection(self, problem: Problem) -> Declined | None:
        if problem.direction == "backward_filter":
            return Declined("needs the direction forward or backward_input")
        if problem.groups != 1:
            return Declined(f"needs one group, got groups={problem.groups}")
        steps = _steps(problem, 1)
        return not_for_tensor_cores(problem) or steps.objection() or _operands(problem).objection()

    def refine(
        self, problem: Problem, ranked: Sequence[Config], limits: Limits
    ) -> Sequence[Config]:
        refined = super().refine(problem, ranked, limits)
        return [c for c in refined if problem.epilogue.has_side_input or _alternates(c)]

    def refusal(self, problem: Problem, hardware: Hardware) -> Declined | None:
        return hopper.not_hopper(hardware) or super().refusal(problem, hardware)
