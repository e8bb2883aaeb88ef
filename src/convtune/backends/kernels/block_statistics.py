"""Statistics that a convolution's blocks take of what they store: cuda/block_moments.cuh."""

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

# The split plan's search compiles the plain kernels as well, so few of these are added to it.
_OFFERED, _OFFERED_FOR_SHORT_PASSES = 4, 2
_SHORT_SECONDS = 10e-6

NO_PARTS: Fields = {"data": NULL, "workers": divisor(1), "channels": 0}


class BlockStatistics(KernelConfig):
    """Goes before a convolution's class among the bases, and adds the launch that merges parts."""

    @property
    @abstractmethod
    def parts(self) -> int:
        """Of one channel of one set: one for each block that shares it."""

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
        merging = fusion.merging_launch(
            self.problem, self.parts, self.parts, workspace_offset=offset
        )
        return Schedule([*super().schedule().launches, merging], offset + self.part_bytes)


class StatisticsAlgorithm(KernelAlgorithm):
    """A family whose convolution has a variant that takes statistics."""

    with_statistics: ClassVar[type[BlockStatistics]]

    def supports(self, fusion: Fusion) -> bool:
        return fusion.features <= BASIC_EPILOGUE | {"reductions.statistics"}

    def _config_class(self, problem: Problem) -> type[KernelConfig]:
        is_plain = problem.reductions == PLAIN.reductions
        return super()._config_class(problem) if is_plain else self.with_statistics

    def offer(
        self, problem: Problem, hardware: Hardware, limits: Limits
    ) -> list[Config] | Declined:
        offered = super().offer(problem, hardware, limits)
        is_plain = problem.fusion.features <= BASIC_EPILOGUE
        if isinstance(offered, Declined) or is_plain or limits.effort == "thorough":
            return offered
        saved = fusion.passes_seconds(problem.replace(epilogue=PLAIN.epilogue), hardware)
        return offered[: _OFFERED_FOR_SHORT_PASSES if saved < _SHORT_SECONDS else _OFFERED]

    def refusal(self, problem: Problem, hardware: Hardware) -> Declined | None:
        declined = super().refusal(problem, hardware)
        if declined or problem.reductions == PLAIN.reductions:
            return declined
        if not Geometry.of(problem).channels_last:
            return Declined(f"takes statistics only in channels_last, got {problem.layout}")
        if (channels := problem.shapes[2][1]) % 2:
            return Declined(f"takes statistics only of an even number of channels, got {channels}")
        return None
