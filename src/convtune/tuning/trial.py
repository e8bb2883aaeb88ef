"""One candidate's way from configuration to Trial: prepare, run, check, time."""

import dataclasses
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch

from convtune.backends.base import Algorithm, Declined, Limits, Operands, Plan, not_meant_for
from convtune.decision import Config, Failure, Trial
from convtune.errors import Unsupported, summary
from convtune.problem import Problem
from convtune.tuning.case import Case
from convtune.tuning.timing import Sample, Timer

_CLEAR_LOSER = 3  # Times the best cost so far.
_MOST_REPEATS = 16
_FIRST_HOST_GUESS = 60e-6
_USUAL_LAUNCH_SECONDS = 25e-6  # About what PyTorch's own call takes.
# In a trial the host's caches are cold, and an ordinary cuDNN launch was seen to take up to 85 us.
_SLOW_LAUNCH_SECONDS = 90e-6


@dataclass
class Candidate:
    """`plan` is None once the candidate has failed."""

    trial: Trial
    plan: Plan | None = None
    samples: list[float] = field(default_factory=list)
    host_seconds: float = _FIRST_HOST_GUESS

    def update(self, **changes: Any) -> None:
        self.trial = dataclasses.replace(self.trial, **changes)

    def fail(self, failure: Failure) -> None:
        self.plan = None
        self.update(failure=failure, seconds=None)


def failure_from(error: Exception) -> Failure:
    if isinstance(error, Unsupported):
        return Failure(summary(error), "declined")
    return Failure(summary(error), "memory" if is_out_of_memory(error) else "error")


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate" in str(error)


def prepare(algorithm: Algorithm, problem: Problem, config: Config, limits: Limits) -> Candidate:
    candidate = Candidate(Trial(algorithm.name, config))
    try:
        plan = not_meant_for(algorithm, problem) or algorithm.prepare(problem, config, limits)
    except Exception as error:  # Whatever goes wrong costs this candidate and nothing more.
        candidate.fail(failure_from(error))
        return candidate
    if isinstance(plan, Declined):
        candidate.fail(Failure(plan.reason, "declined"))
    else:
        candidate.plan = plan
        candidate.update(inner=plan.inner)
        _set_workspace(candidate, plan.workspace_bytes or 0, limits)
        if plan.spreads_nan:
            _mark_as_spreading(candidate, limits)
    return candidate


def _mark_as_spreading(candidate: Candidate, limits: Limits) -> None:
    candidate.update(spreads_nan=True)
    if limits.contain_nan:
        candidate.fail(Failure("spreads NaN beyond its window, and contain_nan is on", "declined"))


def _set_workspace(candidate: Candidate, size: int, limits: Limits) -> None:
    candidate.update(workspace_bytes=size)
    if size > limits.workspace_bytes:
        message = f"needs {size} bytes of workspace, and the limit is {limits.workspace_bytes}"
        candidate.fail(Failure(message, "workspace"))


@dataclass(frozen=True)
class Rig:
    """Tries prepared candidates on one case."""

    case: Case
    timer: Timer
    limits: Limits

    def examine(self, candidate: Candidate, best_cost: float) -> None:
        """Checks the candidate and takes a short look at its time. A clear loser runs only once."""
        if (plan := candidate.plan) is None:
            return
        try:
            at_least = self._check(candidate, plan)
        except Exception as error:
            self._record(candidate, error)
            return
        if candidate.plan is None:
            return
        if at_least > max(_CLEAR_LOSER * best_cost, self.timer.sample_seconds):
            candidate.update(seconds=at_least)
            return
        if math.isinf(best_cost):
            self.sample(candidate, 1)
            candidate.samples.clear()
        # The same number of runs for rivals, so that the clock's own cost weighs on all alike.
        self.sample(candidate, self.repeats(min(best_cost, candidate.trial.cost), brief=True))

    def repeats(self, seconds: float, brief: bool = False) -> int:
        """How many runs of this length make a sample."""
        runs = min(self.timer.sample_seconds / max(seconds, 1e-9), _MOST_REPEATS)
        return max(round(runs / (4 if brief else 1)), 1)

    def check(self, candidate: Candidate) -> None:
        if (plan := candidate.plan) is not None:
            try:
                self._check(candidate, plan)
            except Exception as error:
                self._record(candidate, error)

    def sample(self, candidate: Candidate, repeats: int) -> None:
        """Takes one more sample. The trial's time is the median of all."""
        if (plan := candidate.plan) is None:
            return
        try:
            operands = self.case.operands
            sample = self.timer.sample(lambda: plan.run(operands), repeats, candidate.host_seconds)
        except Exception as error:
            self._record(candidate, error)
            return
        candidate.samples.append(sample.device)
        candidate.host_seconds = sample.host
        candidate.update(
            seconds=statistics.median(candidate.samples),
            host_seconds=_host_charge(plan, sample),
        )

    def _check(self, candidate: Candidate, plan: Plan) -> float:
        self.case.poison_results()
        done, at_least = self.timer.first_run(lambda: plan.run(self.case.operands))
        error, failure = self.case.check(done)
        candidate.update(error=error)
        if failure := failure or self.case.loses_nan(plan.run):
            candidate.fail(failure)
        elif plan.workspace_bytes is None and self.case.problem.device.type == "cuda":
            del done
            _set_workspace(candidate, _measure_workspace(plan, self.case.operands), self.limits)
        if candidate.plan is not None and (reason := plan.capture_failure(self.case.operands)):
            candidate.fail(Failure(f"cannot be captured in a CUDA graph: {reason}", "error"))
        return at_least

    def _record(self, candidate: Candidate, error: Exception) -> None:
        candidate.fail(failure_from(error))
        self.case.restore_inputs()  # Raises if the device itself is lost, and so ends the search.


def _host_charge(plan: Plan, sample: Sample) -> float:
    """Some of cuDNN's engines, and its classic interface, pick a kernel anew on each call."""
    if plan.needs_python:
        return sample.host
    launch = min(plan.launch_seconds, sample.host)
    return launch - _USUAL_LAUNCH_SECONDS if launch > _SLOW_LAUNCH_SECONDS else 0.0


def _measure_workspace(plan: Plan, operands: Operands) -> int:
    """What a run asks of PyTorch's allocator beyond its results. The user's peak stays as it is."""

    def requested() -> int:
        counters = torch.cuda.memory_stats_as_nested_dict(operands.a.device)
        return int(counters.get("requested_bytes", {}).get("all", {}).get("allocated", 0))

    before = requested()
    done = plan.run(operands)
    results = [new for new, old in zip(done[:4], operands[:4], strict=True) if new is not old]
    return max(requested() - before - sum(t.nbytes for t in results if t is not None), 0)
