"""Convolutions that take statistics of what they store, in parts that a second launch merges."""

from abc import abstractmethod
from typing import ClassVar

from convtune.backends.base import Declined, Limits
from convtune.backends.kernels import fusion
from convtune.backends.kernels.algorithm import KernelAlgorithm
from convtune.backends.kernels.config import MOST_PART_BYTES, KernelConfig
from convtune.backends.kernels.geometry import Geometry
from convtune.backends.kernels.launches import NULL, Fields, Schedule, divisor
from convtune.core.decision import Config
from convtune.core.fusion import BASIC_EPILOGUE, PLAIN, Fusion
from convtune.core.hardware import Hardware
from convtune.core.problem import Problem
from convtune.launch.program import Offset, Slot

_SHORT_SECONDS = 10e-6

_WITH_STATISTICS = BASIC_EPILOGUE | {"reductions.statistics"}
WITH_PROLOGUE = _WITH_STATISTICS | {
    f"prologue.{name}" for name in ("activation", "affine", "negative_slope")
}

# The struct BlockParts of cuda/block_moments.cuh, in a kernel without statistics.
NO_PARTS: Fields = {"data": NULL, "workers": divisor(1), "channels": 0}


class BlockStatistics(KernelConfig):
    """Goes before a convolution's class among the bases, and adds the launch that merges parts."""

    @property
    @abstractmethod
    def parts(self) -> int:
        """Of one channel of one set, at most."""

    @property
    def part_tiling(self) -> tuple[int, int, int]:
        """The parts of a tile, and the points of a set and of a tile. By default all are filled."""
        return self.parts, 1, 1

    @property
    def parts_offset(self) -> int:
        """In the workspace."""
        return 0

    @property
    def sets(self) -> int:
        return fusion.statistics_sets(self.problem)

    @property
    def part_bytes(self) -> int:
        return fusion.PART_BYTES * self.sets * self.geometry.result.size.channel * self.parts

    def part_fields(self) -> Fields:
        data, channels = Offset(Slot.WORKSPACE, self.parts_offset), self.problem.shapes[2][1]
        return {"data": data, "workers": divisor(self.parts), "channels": channels}

    @property
    def merging_seconds(self) -> float:
        return self.hardware.launch_seconds + 2 * self.part_bytes / self.hardware.bandwidth

    def is_feasible(self) -> bool:
        return super().is_feasible() and self.part_bytes <= MOST_PART_BYTES

    def schedule(self) -> Schedule:
        offset = self.parts_offset
        merging = fusion.merging_launch(self.problem, self.parts, *self.part_tiling, offset)
        return Schedule([*super().schedule().launches, merging], offset + self.part_bytes)


class StatisticsAlgorithm(KernelAlgorithm):
    """A family whose convolution has a variant that takes statistics."""

    features: ClassVar[frozenset[str]] = _WITH_STATISTICS
    with_statistics: ClassVar[type[BlockStatistics]]
    # The split plan's search compiles the plain kernels as well, so few fused ones are added to it,
    # and fewer where the passes that they would save are short.
    fused_offers: ClassVar[int] = 4
    fused_offers_for_short_passes: ClassVar[int] = 2

    def supports(self, fusion: Fusion) -> bool:
        return fusion.features <= self.features

    def _config_class(self, problem: Problem) -> type[KernelConfig]:
        return self.with_statistics if problem.has_reductions else super()._config_class(problem)

    def offer(
        self, problem: Problem, hardware: Hardware, limits: Limits
    ) -> list[Config] | Declined:
        offered = super().offer(problem, hardware, limits)
        if isinstance(offered, Declined) or problem.fusion.features <= BASIC_EPILOGUE:
            return offered
        if problem.has_reductions:
            geometry, limit = Geometry.of(problem), limits.workspace_bytes
            kernels = [self.with_statistics(problem, geometry, hardware, each) for each in offered]
            if not (offered := [each.config for each in kernels if each.part_bytes <= limit]):
                least = min(each.part_bytes for each in kernels)
                return Declined(
                    f"its statistics need {least} bytes of workspace, and the limit is {limit}"
                )
        if limits.effort == "thorough":
            return offered
        saved = fusion.passes_seconds(problem.replace(epilogue=PLAIN.epilogue), hardware)
        is_short = saved < _SHORT_SECONDS
        return offered[: self.fused_offers_for_short_passes if is_short else self.fused_offers]

    def refusal(self, problem: Problem, hardware: Hardware) -> Declined | None:
        declined = super().refusal(problem, hardware)
        if declined or not problem.has_reductions:
            return declined
        if not Geometry.of(problem).channels_last:
            return Declined(f"takes statistics only in channels_last, got {problem.layout}")
        return None
