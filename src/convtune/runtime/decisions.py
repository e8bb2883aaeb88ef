"""Looks a decision up in memory, then on disk, and tunes if the settings allow it."""

import contextlib
import functools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from convtune import notices, torch_flags
from convtune.backends import registry
from convtune.backends.base import Algorithm, Declined, Limits, Plan, Solved
from convtune.backends.forms.unfused import plain_problem
from convtune.backends.program_plan import ProgramPlan
from convtune.decision import Decision, Failure, Trial
from convtune.errors import ConvtuneError, NoAlgorithmWorked, NotTuned
from convtune.hardware import hardware_of
from convtune.launch import native
from convtune.log.failed import FailedSearch
from convtune.log.writer import log_tuning
from convtune.problem import Problem
from convtune.runtime import progress, state
from convtune.settings import EFFORTS, Effort, Settings
from convtune.store import rules
from convtune.store.folder import Store
from convtune.store.key import Key
from convtune.tuning.case import Case
from convtune.tuning.search import best_of, search, trial_mode
from convtune.tuning.timing import timer_for
from convtune.tuning.trial import Candidate, Rig, prepare

_NEARLY_AS_GOOD = 1.08

_known: dict[tuple[Path, Path, torch.device], Decision] = {}
# Never dropped: a CUDA graph or the native launcher may hold the addresses of their kernels.
_plans: dict[tuple[Problem, str, Limits], Plan] = {}
# A store's pins and denials are read once.
_rules_of = functools.cache(rules.load)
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
        contain_nan=settings.contain_nan,
        effort=settings.effort,
        kernel_dir=settings.cache_dir / "kernels",
        solve=functools.partial(_solve_inner, settings),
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
        return decision


def rebuild(problem: Problem, trial: Trial, settings: Settings, limits: Limits) -> Candidate:
    """The plan that this trial checked and timed, or a failure. Nothing is tuned for it."""
    algorithm = next((each for each in _field(limits) if each.name == trial.algorithm), None)
    if algorithm is None:
        return Candidate(replace(trial, failure=Failure("is not an algorithm", "declined")))
    key = (problem, trial.chain, limits)
    if key in _plans:
        return Candidate(trial, _plans[key])
    looking_up = replace(limits, solve=functools.partial(_recall_inner, settings, trial.inner))
    with trial_mode(problem):
        candidate = prepare(algorithm, problem, trial.config, looking_up)
    if candidate.plan is not None and candidate.trial.inner != trial.inner:
        candidate.fail(Failure(f"was checked around {trial.inner}, which has been replaced"))
    if candidate.plan is not None and not candidate.plan.needs_python:
        candidate.plan = _plans.setdefault(key, candidate.plan)
    return candidate


def _solve_inner(settings: Settings, problem: Problem, limits: Limits) -> Solved | Declined:
    """An inner problem is tuned and stored like any other, but counts as part of its outer one."""
    stored_under = _key_limits(settings, limits)
    with measuring(problem, settings):
        decision = _find(problem, settings, stored_under, limits.effort)
        return _inner_plan(decision or _tune(problem, settings, stored_under), settings, limits)


def _recall_inner(
    settings: Settings, chain: str | None, problem: Problem, limits: Limits
) -> Solved | Declined:
    """Prefers the chain that the outer plan was checked with, even if a later tuning beat it."""
    with measuring(problem, settings):
        if (decision := _find(problem, settings, _key_limits(settings, limits))) is None:
            return Declined(f"its inner problem, {problem}, has no decision")
        for trial in decision.trials:
            if (
                trial.ok
                and trial.chain == chain
                and (solved := _solved(decision, trial, settings, limits))
            ):
                return solved
        return _inner_plan(decision, settings, limits)


def _key_limits(settings: Settings, limits: Limits) -> Limits:
    """Outside any form, one decision serves the user's own calls and every tighter limit too."""
    return limits if limits.nesting else replace(limits, workspace_bytes=settings.workspace_limit)


def _inner_plan(decision: Decision, settings: Settings, limits: Limits) -> Solved | Declined:
    problem, most = decision.problem, limits.workspace_bytes
    fitting = [trial for trial in decision.trials if trial.workspace_bytes <= most]
    if (best := best_of(fitting)) is None:
        return Declined(f"nothing runs its inner problem, {problem}, in {most} bytes of workspace")
    # Around a list of C calls a form needs no Python, which is worth a few percent.
    near = [trial for trial in fitting if trial.cost <= _NEARLY_AS_GOOD * best.cost]
    usable: Solved | None = None
    for trial in [best, *sorted(near, key=lambda trial: trial.cost)]:
        if solved := _solved(decision, trial, settings, limits):
            if isinstance(solved.plan, ProgramPlan):
                return solved
            usable = usable or solved
    return usable or Declined(f"the winner for its inner problem, {problem}, no longer works")


def _solved(decision: Decision, trial: Trial, settings: Settings, limits: Limits) -> Solved | None:
    # Of a user's functions, only a winner has been checked again since it was stored.
    if trial != decision.best and all(each.name != trial.algorithm for each in registry.BUILT_IN):
        return None
    made_under = replace(_key_limits(settings, limits), effort=decision.effort)
    plan = rebuild(decision.problem, trial, settings, made_under).plan
    return None if plan is None else Solved(plan, trial.chain, trial.workspace_bytes)


def _field(limits: Limits) -> tuple[Algorithm, ...]:
    """A user's functions see only the user's own problems."""
    return registry.BUILT_IN if limits.nesting else registry.all_algorithms()


def _tune(problem: Problem, settings: Settings, limits: Limits) -> Decision:
    key = Key.of(problem, limits, _field(limits))
    decision = _search_allowed(problem, settings, limits, key)
    Store(settings.cache_dir).save(key, decision)
    if not limits.nesting:
        _forget_those_around(problem)
        if settings.log is not None:
            log_tuning(settings.log, key, decision)
    if (allowed := rules.applied(_rules_of(settings.cache_dir), decision)) is None:
        raise NoAlgorithmWorked(f"Every algorithm that worked for {problem} is denied")
    _known[settings.cache_dir, key.path, problem.device] = allowed
    return allowed


def _search_allowed(problem: Problem, settings: Settings, limits: Limits, key: Key) -> Decision:
    """A denied algorithm is not even run, except the default, which others are compared with."""
    denied = {*rules.named(_rules_of(settings.cache_dir), "deny", problem)}
    denied &= {each.name for each in _field(limits)} - {registry.DEFAULT.name}
    field = tuple(each for each in _field(limits) if each.name not in denied)
    started = time.perf_counter()
    try:
        decision = search(problem, field, limits)
    except NoAlgorithmWorked as error:
        if settings.log is not None and not limits.nesting:
            seconds = time.perf_counter() - started
            log_tuning(
                settings.log, key, FailedSearch(problem, error.trials, limits.effort, seconds)
            )
        raise
    skipped = Failure("not tried: it was denied", "skipped")
    left_out = tuple(Trial(name, failure=skipped) for name in sorted(denied))
    return replace(decision, trials=decision.trials + left_out) if denied else decision


def _forget_those_around(plain: Problem) -> None:
    """Fused decisions that rest on its earlier one must be vetted again."""
    for place, decision in list(_known.items()):
        rests_on_it = decision.problem.is_fused and decision.best.inner is not None
        if rests_on_it and plain_problem(decision.problem) == plain:
            _known.pop(place, None)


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
        if (decision := _allowed(decision, settings, made_under)) is None:
            return None
        if reason := _why_unusable(decision.best, problem, settings, made_under):
            message = f"ignoring the stored decision for {problem}: {decision.best.label} {reason}"
            notices.warn_once(f"unusable {settings.cache_dir}", message)
            return None
        _known[place] = decision
    return decision


def _allowed(stored: Decision, settings: Settings, limits: Limits) -> Decision | None:
    """After pins and denials. One on an inner problem can rule out the forms around it."""
    if not (in_force := _rules_of(settings.cache_dir)):
        return stored
    decision = rules.applied(in_force, stored)
    while decision is not None and (winner := decision.best).inner is not None:
        if (failure := rebuild(stored.problem, winner, settings, limits).trial.failure) is None:
            break
        decision = rules.without(decision, {winner: failure})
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
    _rules_of.cache_clear()
