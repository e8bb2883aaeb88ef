"""Looks a decision up in memory, then on disk, and tunes if the settings allow it."""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from convtune import notices, torch_flags
from convtune.backends import registry
from convtune.backends.base import Algorithm, Limits
from convtune.decision import Decision, Trial
from convtune.errors import ConvtuneError, NotTuned
from convtune.hardware import hardware_of
from convtune.launch import native
from convtune.log.writer import log_tuning
from convtune.problem import Problem
from convtune.runtime import state
from convtune.settings import EFFORTS, Settings
from convtune.store.folder import Store
from convtune.store.key import Key
from convtune.tuning.case import Case
from convtune.tuning.search import search, trial_mode
from convtune.tuning.timing import timer_for
from convtune.tuning.trial import Rig, prepare

_QUIET_SECONDS = 2.0

_known: dict[tuple[Path, Path, torch.device], Decision] = {}
# Two tunings on one device would time each other.
_device_locks: defaultdict[torch.device, threading.RLock] = defaultdict(threading.RLock)
_told_the_user = threading.Event()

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
        decision = _find(problem, settings)
    if decision is not None:
        state.count(hits=1)
    elif settings.mode == "strict":
        raise NotTuned(
            f"mode is strict, and {settings.cache_dir} holds no decision for {problem}; "
            "run once in mode tune, with the same settings"
        )
    return decision


def find_or_tune(problem: Problem, settings: Settings) -> Decision:
    with measuring(problem, settings):
        decision = _find(problem, settings)
        if decision and EFFORTS.index(decision.effort) >= EFFORTS.index(settings.effort):
            state.count(hits=1)
            return decision
        limits, algorithms = state.limits_of(settings), registry.all_algorithms()
        with _notice_if_slow(problem, settings):
            decision = search(problem, algorithms, limits)
        state.count(tuned=1, trials=len(decision.trials), seconds=decision.tuning_seconds)
        key = Key.of(problem, limits, algorithms)
        _known[settings.cache_dir, key.path, problem.device] = decision
        Store(settings.cache_dir).save(key, decision)
        if settings.log is not None:
            log_tuning(settings.log, key, decision)
        return decision


def _find(problem: Problem, settings: Settings) -> Decision | None:
    limits, algorithms = state.limits_of(settings), registry.all_algorithms()
    key = Key.of(problem, limits, algorithms)
    place = (settings.cache_dir, key.path, problem.device)
    if place not in _known:
        if (decision := Store(settings.cache_dir).load(key, problem)) is None:
            return None
        if reason := _why_unusable(decision.best, problem, limits, algorithms):
            message = f"ignoring the stored decision for {problem}: {decision.best.label} {reason}"
            notices.warn_once(f"unusable {settings.cache_dir}", message)
            return None
        _known[place] = decision
    return _known[place]


def _why_unusable(
    winner: Trial, problem: Problem, limits: Limits, algorithms: tuple[Algorithm, ...]
) -> str | None:
    algorithm = next((each for each in algorithms if each.name == winner.algorithm), None)
    if algorithm is None:
        return "is not an algorithm"
    with trial_mode(problem):
        candidate = prepare(algorithm, problem, winner.config, limits)
        if not algorithm.built_in:  # Its source is in the key, but not the code that it calls.
            rig = Rig(Case(problem), timer_for(problem.device), limits)
            rig.check(prepare(registry.DEFAULT, problem, {}, Limits()))
            rig.check(candidate)
    return None if candidate.trial.ok else f"no longer works: {candidate.trial.failure}"


def forget() -> None:
    """Drops the decisions in memory, so that the next look-up reads and vets the store's."""
    _known.clear()


@contextlib.contextmanager
def _notice_if_slow(problem: Problem, settings: Settings) -> Iterator[None]:
    if not settings.verbose or _told_the_user.is_set():
        yield
        return

    def tell() -> None:
        _told_the_user.set()
        notices.say(
            f"tuning convolutions for {hardware_of(problem.device).name}; each new shape is tuned "
            f"once, and remembered in {settings.cache_dir}"
        )

    alarm = threading.Timer(max(_QUIET_SECONDS - state.stats().tuning_seconds, 0.0), tell)
    alarm.daemon = True
    alarm.start()
    try:
        yield
    finally:
        alarm.cancel()
