"""Blocks that roll down a sheet of images, with the filter or its sums in registers."""

import collections
import dataclasses
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator

from convtune.backends.kernels import fusion, sheet
from convtune.backends.kernels.block_statistics import NO_PARTS, BlockStatistics
from convtune.backends.kernels.config import (
    CLOCK,
    PRODUCT_OPERATIONS,
    BlockConfig,
    Footprint,
    KernelConfig,
    SplitConfig,
    Work,
)
from convtune.backends.kernels.geometry import Geometry, View
from convtune.backends.kernels.launches import Constants, Fields, Launch, read
from convtune.backends.kernels.recompute import recompute_fields
from convtune.core.arithmetic import ceil_div, round_up
from convtune.core.decision import Config
from convtune.core.problem import Problem
from convtune.launch.program import Slot

_MOST_WARPS = 16
_MOST_REGISTERS = 255
_SCHEDULER_REGISTERS = 512  # For each lane.
_MOST_PRODUCTS = 256  # Unrolled in one step.
_SLAB_CHANNELS = (32, 64, 96, 128, 256)
_STAGES = (3, 4, 6)
_LATENCY = 1400  # Cycles, with the memory busy.
_STEP_CYCLES = 150  # A barrier, and the latencies of shared memory and of a product.
_L2_BYTES_A_CYCLE = 32  # For one multiprocessor.
_VARIED = 24  # The first so many of a ranking.
# A kernel ranks as so much slower for each one above it that shares a choice, or all its warps.
_SAME_CHOICE, _SAME_WARPS = 0.02, 0.1


def groups_a_bundle(problem: Problem) -> int:
    """The fewest whose channels, in and out, are whole octets."""
    return 8 // math.gcd(problem.weight[1], problem.weight[0] // problem.groups, 8)


def _widths(problem: Problem, geometry: Geometry) -> tuple[int, int]:
    bundles = problem.groups // groups_a_bundle(problem)
    return geometry.source.size.channel // bundles, geometry.result.size.channel // bundles


def _traits(config: Config) -> dict[object, float]:
    warps = tuple(config[name] for name in ("bundles", "shares", "spans", "strip"))
    choices = (choice for choice in config.items() if choice[0] != "depth")
    return {warps: _SAME_WARPS, **dict.fromkeys(choices, _SAME_CHOICE)}


class Rolling(BlockConfig):
    """A block has "bundles" x "shares" x "spans" warps, and a ring of "stages".

    Shares divide a bundle's result channels. Spans lie side by side, with "strip" x 16 points each.
    """

    starts_early = True

    @classmethod
    def space(cls, problem: Problem, geometry: Geometry) -> Iterator[Config]:
        count, widths = problem.groups // groups_a_bundle(problem), _widths(problem, geometry)
        most = [min(ceil_div(channels, max(widths)), _MOST_WARPS) for channels in _SLAB_CHANNELS]
        slabs = sorted({ceil_div(count, ceil_div(count, n)) for n in (1, *most)})
        octets = widths[1] // 8
        divisions = [n for n in range(1, octets + 1) if octets % n == 0]
        for bundles, shares, spans, strip, stages in itertools.product(
            slabs, divisions, (1, 2, 4, 8), (1, 2, 4), _STAGES
        ):
            if bundles * shares * spans <= _MOST_WARPS and spans * strip <= 16:
                warps = {"bundles": bundles, "shares": shares, "spans": spans}
                yield {**warps, "strip": strip, "stages": stages}

    @classmethod
    def ranking(cls, kernels: list[KernelConfig]) -> list[KernelConfig]:
        """Many are estimated near the floor, so among the first, variety decides."""
        rest = sorted(((each.estimate(), each) for each in kernels), key=lambda pair: pair[0])
        penalties = collections.defaultdict[object, float](float)
        chosen: list[KernelConfig] = []
        while rest and len(chosen) < _VARIED:
            scores = [
                seconds * (1 + sum(penalties[trait] for trait in _traits(each.config)))
                for seconds, each in rest[: 3 * _VARIED]
            ]
            chosen.append(rest.pop(scores.index(min(scores)))[1])
            for trait, penalty in _traits(chosen[-1].config).items():
                penalties[trait] += penalty
        return chosen + [each for _, each in rest]

    @functools.cached_property
    def rows(self) -> sheet.Course:
        return sheet.course(self.geometry.rows)

    @functools.cached_property
    def columns(self) -> sheet.Course:
        return sheet.course(self.geometry.columns)

    @property
    def points(self) -> int:
        return 16 * self.config["strip"] * self.config["spans"]

    @property
    def warps(self) -> int:
        return self.config["bundles"] * self.config["shares"] * self.config["spans"]

    @functools.cached_property
    def source(self) -> sheet.Stage:
        lines, scale = self.rows.slide.scale, self.columns.slide.scale
        columns = (self.points - 1) * scale + self.columns.high - self.columns.low + 1
        width = _widths(self.problem, self.geometry)[0]
        return sheet.Stage(lines, columns, scale, self.config["bundles"], width)

    @functools.cached_property
    def result(self) -> sheet.Stage:
        lines, scale = self.rows.slide.divisor, self.columns.slide.divisor
        width = _widths(self.problem, self.geometry)[1]
        return sheet.Stage(lines, self.points * scale, scale, self.config["bundles"], width)

    @property
    def octets(self) -> int:
        return self.result.width // 8 // self.config["shares"]

    @functools.cached_property
    def slabs(self) -> int:
        return ceil_div(self.geometry.result.size.channel, self.result.bundles * self.result.width)

    @property
    def chunks(self) -> int:
        """In a row of the window."""
        return self.columns.slide.taps * self.source.width // 8

    @functools.cached_property
    def pairs(self) -> int:
        phases = self.columns.slide.phases()
        return sum(ceil_div(len(taps) * self.source.width // 8, 2) for taps in phases)

    @property
    def products(self) -> int:
        """Of a warp, in a step."""
        return self.rows.slide.taps * self.pairs * self.octets * self.config["strip"]

    @functools.cached_property
    def pieces(self) -> int:
        """Of a thread, in a line of each tensor."""
        return sum(ceil_div(each.pieces, 32 * self.warps) for each in (self.source, self.result))

    @property
    @abstractmethod
    def registers(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @functools.cached_property
    def footprint(self) -> Footprint:
        return Footprint(32 * self.warps, self.registers, self.shared_bytes)

    @functools.cached_property
    def resident(self) -> int:
        """A warp's registers all come from one of the four schedulers."""
        warps = 4 * (_SCHEDULER_REGISTERS // round_up(self.registers, 8))
        return min(self.footprint.min_blocks(self.hardware), warps // self.warps)

    def is_feasible(self) -> bool:
        return (
            self.registers <= _MOST_REGISTERS
            and self.products <= _MOST_PRODUCTS
            and self.resident > 0
            and super().is_feasible()
        )

    @property
    def workers(self) -> int:
        """Blocks for one slab: all slabs together fill depth / 2 of the GPU's room."""
        room = self.hardware.processors * self.resident
        return max(self.config["depth"] * room // 2 // self.slabs, 1)

    @functools.cached_property
    def runs(self) -> sheet.Runs:
        return sheet.runs(self.problem.input[0], self.rows, self.columns, self.points, self.workers)

    def work(self) -> Work:
        """Of one step."""
        strip, source, result = self.config["strip"], self.source, self.result
        loads = source.lines * self.pairs * strip
        moved = source.lines * source.pieces + result.lines * result.pieces
        each = self.products + loads + 12 * (source.lines + result.lines) + 4 * strip * self.octets
        return Work(
            instructions=self.warps * (each + 30) + moved / 6,
            cache_cycles=self.warps * source.lines * 2 * self.chunks * strip + moved / 3,
            memory_bytes=self._step_bytes(),
            waits=1 / (self.config["stages"] - 1),
            tensor_products=self.warps * self.products * self._product_share(),
        )

    def _product_share(self) -> float:
        """Steps in a gap have no products."""
        return min(self.rows.slide.source_size / self.source.lines / self.rows.period, 1)

    def _step_bytes(self) -> float:
        """The tensors' share, and something for halos and for parts of 128-byte lines."""
        total = 0.0
        for view, stage in (
            (self.geometry.source, self.source),
            (self.geometry.result, self.result),
        ):
            run = 2 * stage.bundles * stage.width
            aligned = 128 if self.slabs == 1 else math.gcd(run, 2 * view.size.channel, 128)
            ragged = {16: 32, 32: 12, 64: 8, 128: 0}[aligned]
            halo = stage.columns / (self.points * stage.scale) - 1
            total += 2 * math.prod(view.size) * (1 + ragged / run + halo / 3)
        runs = self.runs
        return total / (self.slabs * runs.total * (runs.length + self.rows.lag / 2))

    def rolling_seconds(self, own_bytes: int) -> float:
        """`own_bytes` pass between a block and the L2 cache before or after its steps."""
        hardware, work, runs = self.hardware, self.work(), self.runs
        queued = ceil_div(self.blocks, hardware.processors)
        together = min(queued, self.resident)
        operations = work.tensor_products * PRODUCT_OPERATIONS
        products = operations * hardware.processors / hardware.tensor_rate
        uneven = round_up(together * self.warps, 4) / (together * self.warps)  # Among schedulers.
        computing = (
            work.instructions * uneven / 4,
            work.cache_cycles,
            products * uneven * CLOCK,
        )
        sharing = max(self.blocks / queued, hardware.processors / 2)
        memory = work.memory_bytes * sharing / hardware.bandwidth * CLOCK
        units = (*computing, memory)
        busy = together * (max(units) + 0.15 * (sum(units) - max(units)))
        alone = _STEP_CYCLES + 2 * work.instructions / self.warps + max(computing[1:])
        # A smooth maximum of the multiprocessor's time, one block's, and the wait for memory.
        step = math.sqrt(math.hypot(busy**2, alone**2, (_LATENCY * work.waits) ** 2))
        steps = ceil_div(runs.total * self.slabs, self.blocks) * (runs.length + self.rows.lag)
        cycles = steps * step + _LATENCY + together * own_bytes / _L2_BYTES_A_CYCLE
        return ceil_div(queued, together) * cycles / CLOCK + hardware.launch_seconds

    def row_taps(self) -> list[tuple[int, int, int]]:
        """For each row of the window: its results' phase and age, and its line of the source."""
        rows, taps = self.rows, {}
        for phase, own in enumerate(rows.slide.phases()):
            for tap, offset in own:
                age, from_last = divmod(rows.high - offset, rows.slide.scale)
                taps[tap] = phase, age, rows.slide.scale - 1 - from_last
        return [taps[tap] for tap in sorted(taps)]

    def column_chunks(self) -> list[tuple[int, int, int, int]]:
        """(phase, tap, first channel, offset). A phase's odd last one is repeated, with no tap."""
        chunks: list[tuple[int, int, int, int]] = []
        for phase, taps in enumerate(self.columns.slide.phases()):
            for (tap, at), channel in itertools.product(taps, range(0, self.source.width, 8)):
                offset = self.source.offset(at - self.columns.low) + 2 * channel
                chunks.append((phase, tap, channel, offset))
            if len(chunks) % 2:
                chunks.append((phase, -1, *chunks[-1][2:]))
        return chunks

    def constants(self) -> Constants:
        row_phases, ages, lines = zip(*self.row_taps(), strict=True)
        phases, taps, channels, offsets = zip(*self.column_chunks(), strict=True)
        return {
            "MIN_BLOCKS": self.resident,
            **{
                name.upper(): self.config[name] for name in ("bundles", "shares", "strip", "stages")
            },
            "Source": self.source.constants(),
            "Result": self.result.constants(),
            "POINTS": self.points,
            "OCTETS": self.octets,
            "GROUP_CHANNELS": self.problem.weight[1],
            "GROUP_FILTERS": self.problem.weight[0] // self.problem.groups,
            "LAG": self.rows.lag,
            "ROW_TAPS": self.rows.slide.taps,
            "ROW_PHASE": row_phases,
            "ROW_AGE": ages,
            "ROW_LINE": lines,
            "COLUMN_TAPS": self.columns.slide.taps,
            "PAIRS": self.pairs,
            "PAIR_PHASE": phases[::2],
            "CHUNK_TAP": taps,
            "CHUNK_CHANNEL": channels,
            "CHUNK_OFFSET": offsets,
        }

    def arguments(self) -> Fields:
        def fields(view: View, stage: sheet.Stage, first: tuple[int, int]) -> Fields:
            periods = self.rows.period * stage.lines, self.columns.period * stage.scale
            return sheet.fields(view, periods, first, self.runs.across)

        first = self.rows.high - self.source.lines + 1, self.columns.low
        return {
            "source": fields(self.geometry.source, self.source, first),
            "result": fields(self.geometry.result, self.result, (0, 0)),
            "runs": self.runs.fields(self.slabs),
        }

    def launch(self) -> Launch:
        return dataclasses.replace(super().launch(), prelude=read("queue.cuh"))


class RollingConvolution(Rolling):
    file = "rolling.cu"
    depths = (2, 1, 4, 8)

    @functools.cached_property
    def phase_lags(self) -> list[int]:
        taps, phases = self.row_taps(), range(self.result.lines)
        return [max((age for own, age, _ in taps if own == p), default=0) for p in phases]

    @functools.cached_property
    def registers(self) -> int:
        fused, live = self.problem.epilogue, sum(lag + 1 for lag in self.phase_lags)
        sums = 4 * self.config["strip"] * live * self.result.scale
        terms = (
            4 * self.problem.bias
            + 2 * (fused.scale == "channel")
            + 2 * (fused.side_scale == "channel")
        )
        an_octet = self.rows.slide.taps * self.chunks + sums + terms
        return an_octet * self.octets + 2 * self.pieces + 36

    @property
    def result_slots(self) -> int:
        """A side input comes with its source, and its slot is busy for one step more."""
        return self.config["stages"] + 1 if self.problem.epilogue.has_side_input else 2

    @property
    def ring_bytes(self) -> int:
        return self.config["stages"] * self.source.bytes + self.result_slots * self.result.bytes

    @property
    def filter_pitch(self) -> int:
        size = 2 * math.prod(self.problem.weight[1:])
        return size | 16 if groups_a_bundle(self.problem) == 1 else size

    @property
    def filter_bytes(self) -> int:
        stage = self.result if self.problem.direction == "forward" else self.source
        return stage.bundles * stage.width * self.filter_pitch

    @property
    def filter_start(self) -> int:
        """Behind all that is fetched before the first step."""
        if self.problem.epilogue.has_side_input:
            return self.ring_bytes - 2 * self.result.bytes
        return (self.config["stages"] - 1) * self.source.bytes

    @property
    def shared_bytes(self) -> int:
        return max(self.ring_bytes, self.filter_start + self.filter_bytes)

    @property
    def blocks(self) -> int:
        return self.slabs * self.runs.total

    def estimate(self) -> float:
        return self.rolling_seconds(self.filter_bytes)

    def constants(self) -> Constants:
        return {
            **super().constants(),
            **fusion.constants(self.problem),
            "IS_FORWARD": self.problem.direction == "forward",
            "PHASE_LAG": self.phase_lags,
            "RESULT_SLOTS": self.result_slots,
            "FILTER_PITCH": self.filter_pitch,
            "FILTER_START": self.filter_start,
            "HAS_STATISTICS": False,
        }

    def arguments(self) -> Fields:
        return {
            **super().arguments(),
            "filter": Slot.B,
            "filter_pieces": math.prod(self.problem.weight) // 8,
            "epilogue": fusion.started_fields(self.problem),
            "recompute": recompute_fields(self.problem, self.geometry),
            "parts": NO_PARTS,
        }


class RollingStatistics(BlockStatistics, RollingConvolution):
    """Forward, with the statistics of the whole batch."""

    @functools.cached_property
    def registers(self) -> int:
        """Of the 6 for an octet's sums, ptxas finds 4 among those that the plain kernel has."""
        return super().registers + 2 * self.octets

    @property
    def shared_bytes(self) -> int:
        return max(super().shared_bytes, fusion.MOMENTS_BYTES * 2 * self.octets * 32 * self.warps)

    @property
    def parts(self) -> int:
        return self.runs.total

    def work(self) -> Work:
        own, strip = super().work(), self.config["strip"]
        adding = 2 * strip * (10 * self.octets + 2) + 20
        return dataclasses.replace(own, instructions=own.instructions + self.warps * adding)

    def estimate(self) -> float:
        return super().estimate() + self.merging_seconds

    def constants(self) -> Constants:
        return {**super().constants(), "HAS_STATISTICS": True}

    def arguments(self) -> Fields:
        return {**super().arguments(), "parts": self.part_fields()}


class RollingGradient(Rolling, SplitConfig):
    file = "rolling_filter.cu"

    @functools.cached_property
    def registers(self) -> int:
        sums = 4 * (self.rows.slide.taps * self.pairs + self.problem.bias)
        kept = 2 * self.config["strip"] * (self.rows.lag + 1)
        return (sums + kept) * self.octets + 2 * self.pieces + 40 + 6 * self.problem.bias

    @property
    def shared_bytes(self) -> int:
        filters = self.config["spans"] * self.result.bundles * self.result.width
        ring = self.config["stages"] * (self.source.bytes + self.result.bytes)
        return max(ring, 4 * filters * (8 * self.chunks + 4))

    @property
    def workers(self) -> int:
        """No more than keep the parts within depth / 2 of the tensors' size."""
        tensors = math.prod(self.problem.input) + math.prod(self.problem.output)
        most = self.config["depth"] * tensors // (4 * math.prod(self.problem.weight))
        return max(min(super().workers, most), 1)

    @property
    def blocks_a_split(self) -> int:
        return self.slabs

    @property
    def most_splits(self) -> int:
        return self.runs.total

    @property
    def wanted_splits(self) -> int:
        return self.workers

    def estimate(self) -> float:
        own = 4 * self.result.bundles * self.result.width * math.prod(self.problem.weight[1:])
        return self.rolling_seconds(own) + self.adding_seconds

    def constants(self) -> Constants:
        return {**super().constants(), **self.sum_constants(), "HAS_BIAS": self.problem.bias}

    def arguments(self) -> Fields:
        return {**super().arguments(), "gradients": self.gradients(), "splits": self.splits}
