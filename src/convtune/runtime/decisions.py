"""Looks a decision up in memory, then on disk, and tunes if the settings allow it."""

import contextlib
import functools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from convtune import notices, torch_flags
from convtune.backends import registry
from convtune.backends.base import Algorithm, Declined, Limits, Plan, Solved
from convtune.backends.program_plan import ProgramPlan
from convtune.decision import Decision, Failure, Trial
from convtune.errors import ConvtuneError, NotTuned
from convtune.hardware import hardware_of
from convtune.launch import native
from convtune.log.writer import log_tuning
from convtune.problem import Problem
from convtune.runtime import progress, state
from convtune.settings import EFFORTS, Effort, Settings
from convtune.store.folder import Store
from convtune.store.key import Key
from convtune.tuning.case import Case
from convtune.tuning.search import search, trial_mode
from convtune.tuning.timing import timer_for
from convtune.tuning.trial import Candidate, Rig, prepare

_NEARLY_AS_GOOD = 1.08

_known: dict[tuple[Path, Path, torch.device], Decision] = {}
# Never dropped: a CUDA graph or the native launcher may hold the addresses of their kernels.
_plans: dict[tuple[Problem, str, Limits], Plan] = {}
# Two tunings on one device would time each other.
_device_locks: defaultdict[torch.device, threading.RLock] = defaultdict(threading.RLock)

# Told of each decision that a convolution is about to be run by, new or stored.
observers: list[Callable[[Decision], object]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_device_locks.clear)


class _Thread(threading.local):
    inside = False


_thread = _Thread()


def is_inside_convtune() -> bool:
    """Convolutions that a candidate calls for itself are PyTorch's, and are not tuned."""
    return _thread.inside


@contextlib.contextmanager
def inside_convtune() -> Iterator[None]:
    before, _thread.inside = _thread.inside, True
    try:
        yield
    finally:
        _thread.inside = before


@contextlib.contextmanager
def measuring(problem: Problem, settings: Settings) -> Iterator[None]:
    """Sole use of the device's clock, with the launcher that will serve the winner."""
    hardware_of(problem.device)  # Raises for a device that does not exist.
    if torch_flags.is_capturing(problem.device):
        raise ConvtuneError(
            "nothing can be tuned or checked while a CUDA graph is being captured: "
            "make the same call once before the capture"
        )
    if problem.device.type == "cuda":
        native.for_settings(settings)
    with _device_locks[problem.device], inside_convtune():
        yield


def decide(problem: Problem, settings: Settings) -> Decision | None:
    """None means the default algorithm."""
    if settings.mode == "off":
        return None
    if settings.mode == "tune":
        return find_or_tune(problem, settings)
    with measuring(problem, settings):
        decision = _find(problem, settings, limits_of(settings))
    if decision is not None:
        state.count(hits=1)
    elif settings.mode == "strict":
        raise NotTuned(
            f"mode is strict, and {settings.cache_dir} holds no decision for {problem}; "
            "run once in mode tune, with the same settings"
        )
    return decision


def limits_of(settings: Settings) -> Limits:
    chosen = settings.deterministic
    return Limits(
        workspace_bytes=settings.workspace_limit,
        deterministic=torch_flags.wants_determinism() if chosen is None else chosen,
        winograd_nonfused=settings.winograd_nonfused,
        effort=settings.effort,
        kernel_dir=settings.cache_dir / "kernels",
        solve=functools.partial(_solve_inner, settings, True),
    )


def find_or_tune(problem: Problem, settings: Settings) -> Decision:
    limits = limits_of(settings)
    with measuring(problem, settings):
        if decision := _find(problem, settings, limits, settings.effort):
            state.count(hits=1)
            return decision
        with progress.notice_if_slow(problem, settings):
            decision = _tune(problem, settings, limits)
        state.count(tuned=1, trials=len(decision.trials), seconds=decision.tuning_seconds)
        if settings.log is not None:
            log_tuning(settings.log, Key.of(problem, limits, _field(limits)), decision)
        return decision


def rebuild(problem: Problem, trial: Trial, settings: Settings, limits: Limits) -> Candidate:
    """The plan that this trial checked and timed, or a failure. Nothing is tuned for it."""
    algorithm = next((each for each in _field(limits) if each.name == trial.algorithm), None)
    if algorithm is None:
        return Candidate(replace(trial, failure=Failure("is not an algorithm", "declined")))
    key = (problem, trial.chain, limits)
    if key in _plans:
        return Candidate(trial, _plans[key])
    looking_up = replace(limits, solve=functools.partial(_solve_inner, settings, False))
    with trial_mode(problem):
        candidate = prepare(algorithm, problem, trial.config, looking_up)
    if candidate.plan is not None and candidate.trial.inner != trial.inner:
        candidate.fail(Failure(f"was checked around {trial.inner}, which has been replaced"))
    if candidate.plan is not None and not candidate.plan.needs_python:
        candidate.plan = _plans.setdefault(key, candidate.plan)
    return candidate


def _solve_inner(
    settings: Settings, may_tune: bool, problem: Problem, limits: Limits
) -> Solved | Declined:
    """An inner problem is tuned and stored like any other, but counts as part of its outer one."""
    with measuring(problem, settings):
        decision = _find(problem, settings, limits)
        if decision is None and not may_tune:
            return Declined(f"its inner problem, {problem}, has no decision")
        decision = decision or _tune(problem, settings, limits)
        # Around a list of C calls a form needs no Python, which is worth a few percent.
        near = [t for t in decision.trials if t.cost <= _NEARLY_AS_GOOD * decision.best.cost]
        usable: Solved | None = None
        for trial in [decision.best, *sorted(near, key=lambda trial: trial.cost)]:
            if plan := rebuild(problem, trial, settings, limits).plan:
                solved = Solved(plan, trial.chain, trial.workspace_bytes)
                if isinstance(plan, ProgramPlan):
                    return solved
                usable = usable or solved
    return usable or Declined(f"the winner for its inner problem, {problem}, no longer works")


def _field(limits: Limits) -> tuple[Algorithm, ...]:
    """A user's functions see only the user's own problems."""
    return registry.BUILT_IN if limits.nesting else registry.all_algorithms()


def _tune(problem: Problem, settings: Settings, limits: Limits) -> Decision:
    decision = search(problem, _field(limits), limits)
    key = Key.of(problem, limits, _field(limits))
    _known[settings.cache_dir, key.path, problem.device] = decision
    Store(settings.cache_dir).save(key, decision)
    return decision


def _find(
    problem: Problem, settings: Settings, limits: Limits, least_effort: Effort = "quick"
) -> Decision | None:
    key = Key.of(problem, limits, _field(limits))
    place = (settings.cache_dir, key.path, problem.device)
    decision = _known.get(place) or Store(settings.cache_dir).load(key, problem)
    if decision is None or EFFORTS.index(decision.effort) < EFFORTS.index(least_effort):
        return None
    if place not in _known:
        made_under = replace(limits, effort=decision.effort)
        if reason := _why_unusable(decision.best, problem, settings, made_under):
            message = f"ignoring the stored decision for {problem}: {decision.best.label} {reason}"
            notices.warn_once(f"unusable {settings.cache_dir}", message)
            return None
        _known[place] = decision
    return decision


def _why_unusable(
    winner: Trial, problem: Problem, settings: Settings, limits: Limits
) -> str | None:
    candidate = rebuild(problem, winner, settings, limits)
    # A user's function has its source in the key, but not the code that it calls.
    if candidate.plan is not None and not registry.named(winner.algorithm).built_in:
        with trial_mode(problem):
            rig = Rig(Case(problem), timer_for(problem.device), limits)
            rig.check(prepare(registry.DEFAULT, problem, {}, Limits()))
            rig.check(candidate)
    return None if candidate.trial.ok else f"no longer works: {candidate.trial.failure}"


def forget() -> None:
    """Drops the decisions in memory, so that the next look-up reads and vets the store's."""
    _known.clear()
