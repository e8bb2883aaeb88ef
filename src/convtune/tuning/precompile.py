"""Compiles the kernels that a search will probably ask for, in the background."""

import contextlib
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

import torch

from convtune.backends import registry
from convtune.backends.base import Algorithm, Limits, Solved
from convtune.backends.kernels import loading
from convtune.backends.kernels.algorithm import KernelAlgorithm
from convtune.backends.program_plan import ProgramPlan
from convtune.core.decision import Failure, PlanSpec
from convtune.core.hardware import hardware_of
from convtune.core.problem import Problem, is_dense_layer
from convtune.core.threads import compiler_count
from convtune.tuning.search import configs_of, reason_to_skip
from convtune.tuning.trial import prepare

_LIBRARY_FLOORS = 1.6  # About what a library takes for a dense layer.
_OWN_ESTIMATES = 1.6  # About what a kernel takes, over its family's optimistic time.
_NICENESS = 10

LikelyWinner = Callable[[Problem], PlanSpec | None]

# Layers share most kernels, and a second job for one would idle a thread until the first has ended.
_jobs = WeakValueDictionary[tuple[object, ...], Future[None]]()


@dataclass(frozen=True)
class Compilation:
    futures: Sequence[Future[None]] = ()

    @property
    def is_ready(self) -> bool:
        return all(future.done() for future in self.futures)

    def wait(self) -> None:
        for future in self.futures:
            with contextlib.suppress(Exception):  # The search will meet it again, and record it.
                future.result()


def for_search(
    problem: Problem,
    limits: Limits,
    best: float | None = None,
    likely_winner: LikelyWinner = lambda _: None,
) -> Compilation:
    """Returns at once. `best` is the time to beat, if one has been measured.

    Where it, or the plain problem inside it, has a `likely_winner`, only that is compiled.
    """
    if problem.device.type != "cuda":
        return Compilation()
    with loading.without_compiling(loads=False) as shortage:
        _rehearse(problem, limits, best or _library_time(problem), likely_winner)
    return start(shortage.sources, problem.device, limits)


def start(sources: Iterable[str], device: torch.device, limits: Limits) -> Compilation:
    capability, futures = hardware_of(device).capability, []
    with contextlib.suppress(RuntimeError):  # No thread starts once the main one has returned.
        for source in dict.fromkeys(sources):
            job = (limits.kernel_dir, source, capability)
            if (future := _jobs.get(job)) is None or future.done():
                future = _jobs[job] = _pool().submit(loading.compile_into, *job)
            futures.append(future)
    return Compilation(futures)


def cancel() -> None:
    """Drops what has not begun. Python waits for the rest before it exits."""
    pool = _pool()
    _pool.cache_clear()
    pool.shutdown(wait=False, cancel_futures=True)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # One core stays with the program.
    return ThreadPoolExecutor(max(compiler_count() - 1, 1), "convtune compiler", _lower_priority)


def _lower_priority() -> None:
    with contextlib.suppress(AttributeError, OSError):  # On Linux, each thread has its own.
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)


def _rehearse(problem: Problem, limits: Limits, best: float, likely_winner: LikelyWinner) -> Solved:
    """Prepares what the search would, with estimates in place of its measurements."""
    if not limits.nesting and (spec := likely_winner(problem)):
        return _rehearse_plan(spec, problem, limits)

    def solve(inner: Problem, limits: Limits) -> Solved:
        return _rehearse(inner, limits, min(first_best, _library_time(inner)), likely_winner)

    first_best, limits = best, replace(limits, solve=solve)
    for algorithm in filter(_has_kernels, registry.BUILT_IN):
        with contextlib.suppress(Exception):  # The search will meet it again, and record it.
            configs = configs_of(algorithm, problem, limits)
            if isinstance(configs, Failure) or reason_to_skip(algorithm, problem, limits, best):
                continue
            for config in configs:
                prepare(algorithm, problem, config, limits)
            if isinstance(algorithm, KernelAlgorithm):
                best = min(best, _OWN_ESTIMATES * algorithm.fastest_possible(problem))
    return Solved(ProgramPlan(problem, []), PlanSpec(""))


def _rehearse_plan(spec: PlanSpec, problem: Problem, limits: Limits) -> Solved:
    children = itertools.cycle(spec.children)
    limits = replace(limits, solve=lambda *inner: _rehearse_plan(next(children), *inner))
    for algorithm in filter(_has_kernels, registry.BUILT_IN):
        if algorithm.name == spec.algorithm:
            prepare(algorithm, problem, spec.config, limits)
    return Solved(ProgramPlan(problem, []), spec)


def _has_kernels(algorithm: Algorithm) -> bool:
    """A library's plan is never rehearsed: making one takes time, and can use the device."""
    return isinstance(algorithm, KernelAlgorithm) or algorithm.nests


def _library_time(problem: Problem) -> float:
    roofline = hardware_of(problem.device).warm(problem).roofline(problem)
    return _LIBRARY_FLOORS * roofline if is_dense_layer(problem) else math.inf


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
    os.register_at_fork(after_in_child=_jobs.clear)
