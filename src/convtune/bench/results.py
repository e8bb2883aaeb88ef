"""What a benchmark measured, for one problem and for many."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from convtune.problem import Problem

_RATIOS = ("speedup", "speedup_over_default", "host_ratio", "floor_ratio")


@dataclass(frozen=True)
class Measurement:
    device_seconds: float
    host_seconds: float
    first_call_seconds: float


@dataclass(frozen=True)
class Comparison:
    problem: Problem
    default: Measurement
    benchmark: Measurement
    convtune: Measurement
    floor_seconds: float
    tuning_seconds: float
    winner: str
    error: float
    remeasured: bool = False

    @property
    def speedup(self) -> float:
        """Over cudnn.benchmark=True, in device time."""
        return self.benchmark.device_seconds / self.convtune.device_seconds

    @property
    def speedup_over_default(self) -> float:
        return self.default.device_seconds / self.convtune.device_seconds

    @property
    def host_ratio(self) -> float:
        return self.convtune.host_seconds / self.default.host_seconds

    @property
    def floor_ratio(self) -> float:
        return self.convtune.device_seconds / self.floor_seconds

    def to_json(self) -> dict[str, Any]:
        ratios = {name: getattr(self, name) for name in _RATIOS}
        return asdict(self) | {"problem": self.problem.to_json()} | ratios


@dataclass(frozen=True)
class Summary:
    """Ratios are geometric means."""

    problems: int
    speedup: float
    speedup_over_default: float
    host_ratio: float
    floor_ratio: float
    worst_speedup: float
    median_tuning_seconds: float

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def summarize(comparisons: Sequence[Comparison]) -> Summary:
    means = {
        name: statistics.geometric_mean(getattr(each, name) for each in comparisons)
        for name in _RATIOS
    }
    return Summary(
        problems=len(comparisons),
        worst_speedup=min(each.speedup for each in comparisons),
        median_tuning_seconds=statistics.median(each.tuning_seconds for each in comparisons),
        **means,
    )
