"""Drives the three contenders, which take turns on one device."""

import multiprocessing
import statistics
from collections.abc import Mapping
from typing import Any, Self, get_args

import torch

from convtune.arguments import resolve_device
from convtune.bench import contender
from convtune.bench.contender import Role
from convtune.bench.results import Comparison, Measurement
from convtune.errors import ConvtuneError
from convtune.problem import Problem
from convtune.settings import Settings

_ROUNDS = 3
_SUSPECT_BELOW = 0.98  # A speedup under this is measured again, at greater length.
_ROUNDS_AGAIN = 11
_SLOW_SECONDS = 5e-3  # A call this long varies so little that one sample will do.


class _Worker:
    def __init__(self, role: Role, settings: Mapping[str, object], timeout: float) -> None:
        self._timeout = timeout
        context = multiprocessing.get_context("spawn")
        self.role = role
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=contender.serve, args=(theirs, role, dict(settings)), daemon=True
        )
        self._process.start()
        theirs.close()

    def send(self, method: str, *arguments: object) -> None:
        try:
            self._pipe.send((method, arguments))
        except OSError:
            raise self._lost() from None

    def receive(self) -> Any:
        try:
            if not self._pipe.poll(self._timeout):
                raise ConvtuneError(f"{self.role}: no answer within {self._timeout:g} s")
            error, result = self._pipe.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        if error is not None:
            raise ConvtuneError(f"{self.role}: {error}")
        return result

    def ask(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def stop(self) -> None:
        self._pipe.close()
        self._process.kill()
        self._process.join()

    def _lost(self) -> ConvtuneError:
        self._process.join(5)
        return ConvtuneError(f"the {self.role} process ended with status {self._process.exitcode}")


class Bench:
    def __init__(self, settings: Mapping[str, object], timeout: float = 300.0) -> None:
        """`timeout` is for one step of one contender. PyTorch's own tuner can stall for longer."""
        self._timeout = timeout
        Settings.of(**settings)  # A bad value is reported here, not from a worker.
        self._settings = settings
        self._workers: list[_Worker] = []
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
        if problem.device != self._device:
            self._stop()
            self._device = problem.device
        try:
            return self._measure(problem)
        except BaseException:
            self._stop()  # A CUDA error spoils its process for good.
            raise

    def _measure(self, problem: Problem) -> Comparison:
        workers = self._running()
        self._ask_all("set_up", problem)
        first = [worker.ask("first_call") for worker in workers]
        winner, error, tuning_seconds, floor = workers[-1].ask("verdict")
        host = [worker.ask("host_seconds") for worker in workers]
        device = self._device_seconds(_ROUNDS, _SLOW_SECONDS)
        if remeasured := device[1] / device[2] < _SUSPECT_BELOW:
            device = self._device_seconds(_ROUNDS_AGAIN, 20 * _SLOW_SECONDS)
        default, benchmark, ours = map(Measurement, device, host, first)
        return Comparison(
            problem, default, benchmark, ours, floor, tuning_seconds, winner, error, remeasured
        )

    def _device_seconds(self, rounds: int, slow_seconds: float) -> list[float]:
        samples: list[list[float]] = [[] for _ in self._workers]
        for _ in range(rounds):
            for worker, taken in zip(self._workers, samples, strict=True):
                if not taken or taken[0] < slow_seconds:
                    taken.append(worker.ask("device_seconds"))
        return [statistics.median(taken) for taken in samples]

    def _running(self) -> list[_Worker]:
        if not self._workers:
            self._workers = [
                _Worker(role, self._settings, self._timeout) for role in get_args(Role)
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
