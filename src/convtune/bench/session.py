"""Drives the three contenders, which take turns on one device, and sums up their times."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self, get_args

import torch

from convtune.bench.contender import DeterministicFlag, Role
from convtune.bench.worker import Worker
from convtune.core.arguments import resolve_device
from convtune.core.problem import Problem
from convtune.core.settings import Settings

_RATIOS = ("speedup", "speedup_over_default", "host_ratio", "floor_ratio")

_ROUNDS = 3
_SUSPECT_BELOW = 0.98  # A speedup under this is measured again, at greater length.
_ROUNDS_AGAIN = 11
_SLOW_SECONDS = 5e-3  # A call this long varies so little that one sample will do.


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


def in_turns(
    samplers: Sequence[Callable[[], float]], rounds: int, slow_seconds: float = math.inf
) -> list[float]:
    """Each one's median. One whose first sample is above `slow_seconds` gives no more."""
    samples: list[list[float]] = [[] for _ in samplers]
    for _ in range(rounds):
        for sample, taken in zip(samplers, samples, strict=True):
            if not taken or taken[0] < slow_seconds:
                taken.append(sample())
    return [statistics.median(taken) for taken in samples]


def device_seconds(samplers: Sequence[Callable[[], float]]) -> tuple[list[float], bool]:
    """The last two are the peer and convtune. Also says whether a loss was measured again."""
    *_, peer, ours = seconds = in_turns(samplers, _ROUNDS, _SLOW_SECONDS)
    if peer / ours < _SUSPECT_BELOW:
        return in_turns(samplers, _ROUNDS_AGAIN, 20 * _SLOW_SECONDS), True
    return seconds, False


def start_contender(
    role: Role,
    settings: Mapping[str, object],
    timeout: float,
    start_method: str = "spawn",
    flag: DeterministicFlag | None = None,
) -> Worker:
    factory = "convtune.bench.contender:Contender"
    return Worker(role, factory, (role, dict(settings), flag), timeout, start_method)


class Bench:
    def __init__(
        self,
        settings: Mapping[str, object],
        timeout: float = 300.0,
        peer_timeout: float | None = None,
        start_method: str = "spawn",
        flag: DeterministicFlag | None = None,
        in_model: bool = False,
    ) -> None:
        """`timeout` is for one step of one contender.

        `peer_timeout` replaces it for PyTorch's first call, in which its own tuner can stall.
        `flag` is set in every contender's process. `in_model` takes device times with cold
        operands and another kernel between calls.
        """
        self._timeout = timeout
        self._peer_timeout = peer_timeout
        self._start_method = start_method
        self._flag = flag
        self._in_model = in_model
        Settings.of(**settings)  # A bad value is reported here, not from a worker.
        self._settings = settings
        self._workers: list[Worker] = []
        self._device = resolve_device(None)
        self._environments: dict[torch.device, dict[str, Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @property
    def environment(self) -> dict[str, Any]:
        """Of the device that was measured last."""
        if self._device not in self._environments:
            self._running()
        return self._environments[self._device]

    def measure(self, problem: Problem) -> Comparison:
        with self._working_on(problem.device):
            return self._measure(problem)

    def digest(self, problem: Problem) -> str:
        """A hash of convtune's result, from seeded operands."""
        with self._working_on(problem.device):
            return str(self._running()[-1].ask("digest", problem))

    @contextlib.contextmanager
    def _working_on(self, device: torch.device) -> Iterator[None]:
        if device != self._device:
            self._stop()
            self._device = device
        try:
            yield
        except BaseException:
            self._stop()  # A CUDA error spoils its process for good.
            raise

    def _measure(self, problem: Problem) -> Comparison:
        workers = self._running()
        self._ask_all("set_up", problem)
        first = [worker.ask("first_call", timeout=self._peer_timeout) for worker in workers[:-1]]
        first.append(workers[-1].ask("first_call"))
        winner, error, tuning_seconds, floor = workers[-1].ask("verdict")
        host = [worker.ask("host_seconds") for worker in workers]
        if self._in_model:
            for worker in workers:
                worker.ask("time_as_in_model")
        samplers = [functools.partial(worker.ask, "device_seconds") for worker in workers]
        device, remeasured = device_seconds(samplers)
        default, benchmark, ours = map(Measurement, device, host, first)
        return Comparison(
            problem, default, benchmark, ours, floor, tuning_seconds, winner, error, remeasured
        )

    def _running(self) -> list[Worker]:
        if not self._workers:
            self._workers = [
                start_contender(role, self._settings, self._timeout, self._start_method, self._flag)
                for role in get_args(Role)
            ]
            self._ask_all("start")
            self._environments[self._device] = self._workers[0].ask("describe", self._device)
        return self._workers

    def _ask_all(self, method: str, *arguments: object) -> None:
        for worker in self._workers:
            worker.send(method, *arguments)
        for worker in self._workers:
            worker.receive()

    def _stop(self) -> None:
        for worker in self._workers:
            worker.stop()
        self._workers = []
