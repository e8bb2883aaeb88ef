"""One candidate's way from configuration to Trial: prepare, run, check, time."""

import contextlib
import dataclasses
import functools
import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from convtune.backends.base import Algorithm, Declined, Limits, Operands, Plan, Run, not_meant_for
from convtune.backends.program_plan import ProgramPlan
from convtune.backends.pytorch import PyTorch, StockPlan, default_plan
from convtune.core.decision import Config, Failure, Trial, Violation
from convtune.core.errors import Unsupported, summary
from convtune.core.problem import Problem
from convtune.tuning import memory, watch
from convtune.tuning.case import Case, leaks_between_samples, varies, wrote
from convtune.tuning.inputs import POISON, Redzones
from convtune.tuning.timing import Sample, Timer

_CLEAR_LOSER = 3  # Times the best cost so far.
_MOST_REPEATS = 16
_FIRST_HOST_GUESS = 60e-6
_USUAL_LAUNCH_SECONDS = 25e-6  # About what PyTorch's own call takes, until it has been measured.
# In a trial the host's caches are cold, and an ordinary cuDNN launch was seen to take up to 85 us.
_SLOW_LAUNCH_SECONDS = 90e-6
_SLOW_LAUNCHES = 1.5  # Times PyTorch's own, on a host where that is more.
_USUAL_LAUNCH_SHARE = 0.03  # PyTorch's own is charged this, of the shorter of its two times.
_WAY_TO_PYTHON_SECONDS = 100e-6  # From PyTorch's dispatcher to a plan, which no trial includes.
_MOST_RETAKES = 4
_SAME_TIME = 1.05
_STEADY = 1.15  # The most that a median may be of the fastest sample.
_LONGEST_UNBROKEN = 1e-3  # A longer sample on a shared GPU always holds some of the other's work.
_LONGEST_HOLD_UP = 0.02
# As PyTorch's CPU allocator, the CUDA driver and runtime, cuDNN, cuBLAS and cuFFT say it.
_NO_MEMORY = re.compile("can't allocate|OUT_OF_MEMORY|error: out of memory|ALLOC(ATION)?_FAILED")


@dataclass
class Candidate:
    """`plan` is None once the candidate has failed."""

    trial: Trial
    plan: Plan | None = None
    samples: list[float] = field(default_factory=list)
    host_seconds: float | None = None
    was_held_up: bool = False  # In its last sample.
    is_probed: bool = False

    @property
    def is_steady(self) -> bool:
        if self.plan is None or not self.samples:
            return True
        is_close = statistics.median(self.samples) <= _STEADY * min(self.samples)
        return is_close and not self.was_held_up

    def update(self, **changes: Any) -> None:
        self.trial = dataclasses.replace(self.trial, **changes)

    def fail(self, failure: Failure) -> None:
        self.plan = None
        self.update(failure=failure, seconds=None, deviation=None)


def failure_from(error: Exception) -> Failure:
    if isinstance(error, Unsupported):
        return Failure(summary(error), "declined")
    return Failure(summary(error), "memory" if is_out_of_memory(error) else "error")


def is_out_of_memory(error: BaseException) -> bool:
    is_plain = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_plain or _NO_MEMORY.search(str(error)) is not None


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
        candidate.update(children=plan.children)
        _set_workspace(candidate, plan.workspace_bytes or 0, limits)
        if plan.spreads_nan:
            _mark_as_spreading(candidate, limits)
        if plan.needs_fast_math and not limits.fast_math:
            candidate.update(deviation="does not simply sum each window's own products")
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


@dataclass
class Profiler:
    """Tries prepared candidates on one case."""

    case: Case
    timer: Timer
    limits: Limits
    is_contended: bool = False  # Whether other work has been seen on the device.
    usual_launch: float = _USUAL_LAUNCH_SECONDS

    def examine(self, candidate: Candidate, best_cost: float) -> None:
        """Checks the candidate and takes a short look at its time. A clear loser runs only once."""
        at_least = self.check(candidate)
        if candidate.plan is None:
            return
        too_slow = _LONGEST_HOLD_UP if self.is_contended else self.timer.sample_seconds
        if at_least > max(_CLEAR_LOSER * best_cost, too_slow):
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

    def check(self, candidate: Candidate) -> float:
        """Returns a time that the candidate will not beat."""
        if (plan := candidate.plan) is not None:
            with self._guarding(candidate):
                return self._check(candidate, plan)
        return math.inf

    def probe(self, candidate: Candidate, trust_its_mark: bool = False) -> None:
        """The checks that take further runs, and so are kept for those that may be served.

        With `trust_its_mark`, where a NaN goes is probed only if that decides whether it may win.
        """
        if (plan := candidate.plan) is None or candidate.is_probed:
            return
        problem, operands, limits = self.case.problem, self.case.operands, self.limits
        candidate.is_probed = True
        is_judged = not (limits.fast_math or candidate.trial.deviation)
        is_judged &= candidate.trial.algorithm != PyTorch.name
        with self._guarding(candidate):
            if leaks_between_samples(problem, operands, plan.run):
                candidate.fail(Violation("wrong result: a NaN in one sample reaches another"))
            elif limits.deterministic and varies(problem, operands, plan.run):
                candidate.fail(Failure("is not deterministic: its runs differ", "declined"))
            elif is_judged or limits.contain_nan or not trust_its_mark:
                found = self.case.probe(plan.run, default_plan(problem, limits.deterministic).run)
                if is_judged:
                    candidate.update(deviation=found.deviation)
                if found.spreads_nan:
                    _mark_as_spreading(candidate, limits)
            if violation := self.case.repair():
                candidate.fail(violation)

    def sample(self, candidate: Candidate, repeats: int) -> None:
        """Takes one more sample. The trial's time is the median of all."""
        if (plan := candidate.plan) is None:
            return
        with self._guarding(candidate):
            if plan.allocates_result:
                memory.release_unused(self.case.problem, self.case.operands.out)
            guess = candidate.host_seconds or _FIRST_HOST_GUESS
            sample = self._undisturbed_sample(plan, repeats, guess)
            # The least, as a plan that waits for the device would make each wait longer.
            if candidate.host_seconds is not None:
                sample = sample._replace(host=min(sample.host, candidate.host_seconds))
            candidate.samples.append(sample.device)
            candidate.host_seconds = sample.host
            candidate.was_held_up = sample.was_held_up
            if not (plan.needs_python or plan.launch_seconds):  # It is PyTorch's own call.
                self.usual_launch = sample.host or self.usual_launch
            seconds = statistics.median(candidate.samples)
            charge = _host_charge(plan, seconds, sample.host, self.usual_launch)
            if plan.needs_python and self.case.problem.device.type == "cpu":
                charge = _WAY_TO_PYTHON_SECONDS
            candidate.update(seconds=seconds, host_seconds=charge)
            # Unlike a list of C calls, Python need not do what it did in its check.
            if plan.needs_python and (violation := self.case.repair()):
                candidate.fail(violation)

    def _undisturbed_sample(self, plan: Plan, repeats: int, host_guess: float) -> Sample:
        """Beside other work, a short sample counts once a second one confirms it."""
        operands, taken = self.case.operands, list[Sample]()
        for _ in range(_MOST_RETAKES):
            if taken:
                memory.release_freed(self.case.problem)
            taken.append(self.timer.sample(lambda: plan.run(operands), repeats, host_guess))
            self.is_contended |= taken[-1].was_held_up
            fastest, *others = sorted(taken)
            if not self.is_contended or fastest.device * repeats > _LONGEST_UNBROKEN:
                break
            if others and others[0].device <= _SAME_TIME * fastest.device:
                return fastest._replace(was_held_up=False)
        return fastest

    def _guarded_run(self, plan: Plan) -> tuple[float, float, Failure | None]:
        """A time that the plan will not beat, its error, and its failure."""
        if not isinstance(plan, StockPlan):  # It allocates its own.
            self.case.poison_results()
        run, redzones = _with_guarded_workspace(plan)
        done, at_least = self.timer.first_run(lambda: run(self.case.operands))
        error, failure = self.case.check(done)
        if redzones is not None and redzones.are_damaged():
            failure = wrote(redzones.repair() or "outside its workspace")
        return at_least, error, failure

    def _check(self, candidate: Candidate, plan: Plan) -> float:
        at_least, error, failure = self._guarded_run(plan)
        candidate.update(error=error)
        if failure := failure or self.case.loses_nan(plan.run) or self.case.cancels(plan.run):
            candidate.fail(failure)
        elif plan.workspace_bytes is None and self.case.problem.device.type == "cuda":
            _set_workspace(candidate, _measure_workspace(plan, self.case.operands), self.limits)
        if candidate.plan is not None and (reason := plan.capture_failure(self.case.operands)):
            candidate.fail(Failure(f"cannot be captured in a CUDA graph: {reason}", "error"))
        return at_least

    @contextlib.contextmanager
    def _guarding(self, candidate: Candidate) -> Iterator[None]:
        problem, watching = self.case.problem, watch.current()
        memory.release_freed(problem)
        with watching.running(problem, candidate.trial.algorithm, candidate.trial.config):
            try:
                yield
            except Exception as error:
                candidate.fail(failure_from(error))
            else:
                if isinstance(candidate.trial.failure, Violation):
                    watching.caught(problem, candidate.trial)
                return
            # Outside the handler, whose traceback keeps the failed run's memory alive.
            self.case.repair()  # Raises if the device itself is lost, and so ends the search.


def _with_guarded_workspace(plan: Plan) -> tuple[Run, Redzones | None]:
    """Other plans take their temporaries from PyTorch, as they go."""
    if not isinstance(plan, ProgramPlan) or not plan.workspace_bytes:
        return plan.run, None
    redzones = Redzones(plan.problem.device)
    workspace = redzones.allocate("its workspace", plan.workspace_bytes, is_input=False)
    return functools.partial(plan.run_in, workspace.fill_(POISON)), redzones


def _host_charge(plan: Plan, device: float, host: float, usual: float) -> float:
    """Many models wait for the host, so of two that are about as fast the lighter launch wins."""
    if plan.needs_python:
        return host
    launch = min(plan.launch_seconds or host, host)
    charge = _USUAL_LAUNCH_SHARE * min(device, usual) * min(launch / usual, 1)
    # Some of cuDNN's engines, and its classic interface, pick a kernel anew on each call.
    is_slow = launch > max(_SLOW_LAUNCH_SECONDS, _SLOW_LAUNCHES * usual)
    return charge + (launch - usual if is_slow else 0.0)


def _measure_workspace(plan: Plan, operands: Operands) -> int:
    """What a run asks of PyTorch's allocator beyond its results. The user's peak stays as it is."""

    def requested() -> int:
        counters = torch.cuda.memory_stats_as_nested_dict(operands.a.device)
        return int(counters.get("requested_bytes", {}).get("all", {}).get("allocated", 0))

    before = requested()
    done = plan.run(operands)
    results = [new for new, old in zip(done[:4], operands[:4], strict=True) if new is not old]
    return max(requested() - before - sum(t.nbytes for t in results if t is not None), 0)
