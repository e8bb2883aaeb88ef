"""The Autotuner: cache, then policy, then seeds or a search. It owns all state about tuning."""

import atexit
import contextlib
import math
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import replace

import torch

from convtune.backends import platforms, registry
from convtune.backends.pytorch import default_plan
from convtune.backends.split_plan import plain_problem
from convtune.core import notices, torch_internals
from convtune.core.decision import Decision, PlanSpec
from convtune.core.errors import NoAlgorithmWorked, Unsupported
from convtune.core.lru import LRUCache
from convtune.core.problem import Problem
from convtune.core.settings import Settings
from convtune.runtime import carried, policy, seeds, state
from convtune.runtime.cache import Memory
from convtune.runtime.executable import Executable
from convtune.runtime.history import Budget, Deferred, FilterHistory, LayerHistory, SizeHistory
from convtune.runtime.policy import Step
from convtune.runtime.solver import Solver
from convtune.store import rules
from convtune.tuning import precompile
from convtune.tuning.trial import is_out_of_memory

COMPILING_DEVICES = ("cuda",)
_FAILED_SHIPPED_WINNERS = 3

_autotuners: dict[tuple[object, ...], "Autotuner"] = {}
_memories: defaultdict[torch.device, Memory] = defaultdict(Memory)
# Two tunings on one device would time each other.
_locks: defaultdict[torch.device, threading.RLock] = defaultdict(threading.RLock)
_at_once = ContextVar("at_once", default=False)
_compiling_ahead = ContextVar("compiling_ahead", default=False)


class Autotuner(Solver):
    """For one device, under one set of settings and of PyTorch's deterministic flags.

    It answers the program's calls. The policy says which of them may cost time for tuning.
    """

    def __init__(self, device: torch.device, settings: Settings) -> None:
        super().__init__(device, settings, _memories[device], _locks[device])
        self.deferred = Deferred()
        self._budget = Budget(settings.tuning_share)
        self._sizes = LRUCache[Problem, SizeHistory](1 << 14)
        self._layers = LRUCache[object, LayerHistory](1 << 12)
        self._filters = FilterHistory()
        self._failed_shipped = 0
        self._expected: dict[Problem, precompile.Compilation] = {}  # Until their first call.

    @classmethod
    def of(cls, device: torch.device, settings: Settings) -> "Autotuner":
        threads = device.type == "cpu" and torch.get_num_threads()  # Part of a CPU's keys.
        key = (device, threads, settings, state.determinism(settings))
        return _autotuners.get(key) or _autotuners.setdefault(key, cls(device, settings))

    def serve(self, problem: Problem, may_defer: bool = False) -> Executable:
        """The plan for a call. Where tuning is impossible, the program goes on with PyTorch's."""
        served = self.default(problem)
        self._expected.pop(problem, None)
        if self.settings.mode == "off" or not platforms.can_tune(self.device):
            return served
        try:
            decision = self._choose(served, may_defer)
        except Exception as error:
            if not _is_untunable(error):
                raise
            notices.warn_once("untuned", f"PyTorch runs this convolution untuned. {error}")
            return self.default(problem)
        if decision is None or (plan := self.build(decision, decision.best)) is None:
            return served
        for observe in state.observers:
            observe(decision)
        if not may_defer:  # Only convtune's own operators can be a saved model's.
            carried.note_served(self.settings.cache_dir, self.key_of(problem), decision)
        if (lean := decision.best_no_workspace) is not None:
            served.lean = lambda: self.build(decision, lean)
        return replace(served, plan=plan)

    def serve_named(self, problem: Problem, name: str) -> Executable:
        """That algorithm's best checked configuration. Raises Unsupported if it has none."""
        if name == "default":
            return replace(self.default(problem), insisted=True)
        if self.determinism == "flags":
            with self.measuring():
                trial = self.seeds(problem).first_of(registry.named(name))
        else:
            trial = self.profile(problem, name)
        if trial.ok:
            built = self.cache.build(problem, trial, self.limits)
            if built.plan is not None:
                return Executable(problem, built.plan, insisted=True)
            trial = built.trial
        raise Unsupported(f"{name} cannot run {problem}: {trial.failure}")

    def default(self, problem: Problem) -> Executable:
        deterministic = self.limits.deterministic
        return Executable(
            problem, default_plan(problem, deterministic), deterministic=deterministic
        )

    def expect(self, problem: Problem) -> precompile.Compilation:
        """Starts on the kernels that its first call will need. Nothing runs on the device."""
        if not self._may_compile_ahead or self.determinism == "flags":
            return precompile.Compilation()
        with self._lock:
            if platforms.why_not(self.device) or self.cache.peek(problem, self.limits):
                return precompile.Compilation()
            if problem not in self._expected:
                self._expected[problem] = self._compile(problem)
            return self._expected[problem]

    def expect_kernels(self, sources: Iterable[str]) -> None:
        """Those of an operator that has nothing to tune."""
        if self._may_compile_ahead and not platforms.why_not(self.device):
            precompile.start(sources, self.device, self.limits)

    def finish(self) -> None:
        """Tunes what waits for a later pass of the program."""
        if not (problems := self.deferred.problems()) or torch_internals.is_capturing(self.device):
            return
        if self.settings.verbose and self.device.type == "cuda":
            notices.say(f"finishing the tuning of {len(problems)} convolutions, for later runs")
        with self.measuring():
            self.deferred.start_compiling()
        for problem in problems:
            with _unless_untunable(), self.measuring():
                self.deferred.remove(problem)
                if self._confirm_shipped(problem) is None:
                    self.tune(problem, use_shipped=True)

    def _choose(self, served: Executable, may_defer: bool) -> Decision | None:
        """For one call. If the answer is provisional, `served` is told when to ask again."""
        problem, settings = served.problem, self.settings
        if settings.mode == "strict":
            return self.decide(problem)
        if _at_once.get() and self.determinism != "flags":
            if _compiling_ahead.get() and self._starts_compiling(problem):
                served.expires = 0.0
                return None
            if (decision := self.decide(problem)) is not None:
                with self.measuring():
                    self._learn(decision)
            return decision
        with self.measuring():
            size = self._sizes.get(problem) or self._sizes.put(problem, SizeHistory())
            if size.is_held:
                return size.decision
            size.calls += 1
            layer = self._layer(problem)
            try:
                if self._improve(problem, size, layer, may_defer):
                    self.deferred.remove(problem)
                    self._sizes.drop(problem)
                    return size.decision
            except NoAlgorithmWorked:
                self.deferred.remove(problem)
                raise
            finally:
                _count_deferred()
            size.is_held = torch_internals.may_be_recomputed()
            if size.is_held:
                return size.decision
            if settings.mode == "cached":  # Its answer lasts until the settings change.
                self._sizes.drop(problem)
                return size.decision
            served.expires = size.paused_until
            if problem not in self.deferred and self.determinism == "no":
                # Finite even without a budget, so that a checkpointed call still asks.
                served.expires = min(max(self._budget.even_at.value, size.paused_until), 1e9)
                if layer.is_changing and not self._has_rule_near(problem):
                    served.costs = layer.costs
            return size.decision

    @property
    def _may_compile_ahead(self) -> bool:
        settings = self.settings
        return settings.mode == "tune" and settings.background and settings.effort != "quick"

    def _starts_compiling(self, problem: Problem) -> bool:
        if not self._may_compile_ahead or self.find(problem, self.settings.effort):
            return False
        with self.measuring():
            size = self._sizes.get(problem) or self._sizes.put(problem, SizeHistory())
            if not size.is_compiling:
                size.is_compiling = True
                precompile.for_search(problem, self.limits)
        return True

    def _improve(
        self, problem: Problem, size: SizeHistory, layer: LayerHistory, may_defer: bool
    ) -> bool:
        """Updates the size's decision, if it is time to. Returns whether that is final."""
        is_budgeted = layer.is_changing and self.determinism == "no"
        is_budgeted &= self.settings.mode == "tune" and self.settings.tuning_share < 1
        is_charged = is_budgeted and policy.is_charged(layer.costs.pays, size.calls)
        if is_charged and self._budget.credit == "none" and not self._has_rule_near(problem):
            return False
        try:
            with self._budget.spending(is_charged):
                return self._look_up(problem, size, layer) or self._follow_policy(
                    problem, size, layer, may_defer
                )
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            notices.warn_once("memory", f"tuning is put off until memory is free. {error}")
            self.deferred.remove(problem)
            size.pause()
            return False

    def _look_up(self, problem: Problem, size: SizeHistory, layer: LayerHistory) -> bool:
        is_cached_mode = self.settings.mode == "cached"
        if (
            known := self._find(problem, "quick" if is_cached_mode else self.settings.effort)
        ) is None:
            return False
        state.count(hits=size.decision is None)
        is_final = is_cached_mode or self._is_final(*known)
        size.decision = known.decision if is_final else size.decision or known.decision
        if is_final:
            self._learn(known.decision)
        return is_final

    def _follow_policy(
        self, problem: Problem, size: SizeHistory, layer: LayerHistory, may_defer: bool
    ) -> bool:
        was_changing = layer.is_changing
        layer.add_size(problem)
        if layer.is_changing and not was_changing and self.settings.tuning_share < 1:
            for other in self.deferred.problems():  # These will probably never return.
                if other.layer == problem.layer:
                    self.deferred.remove(other)
        for step in policy.steps(self._state(problem, size, layer, may_defer)):
            if (decision := self._take(step, problem, size, layer)) is None:
                continue
            size.decision = decision
            if self._is_final(decision, is_new=True):
                self._learn(decision)
                return True
            if decision.caveat == "memory":
                size.pause()
            if self.determinism == "no":  # Or another process had stored one that may not stay.
                break
        return False

    def _state(
        self, problem: Problem, size: SizeHistory, layer: LayerHistory, may_defer: bool
    ) -> policy.State:
        settings = self.settings
        can_compile = self.device.type in COMPILING_DEVICES and settings.effort != "quick"
        can_defer = may_defer and can_compile and settings.background
        neighbour = None if size.decision else layer.neighbour(problem)
        return policy.State(
            is_cached_mode=settings.mode == "cached",
            determinism=self.determinism,
            tunes_every_size=settings.tuning_share == 1,
            has_override=rules.need_search(self.cache.rules, problem),
            may_be_recomputed=torch_internals.may_be_recomputed(),
            is_paused=time.monotonic() < size.paused_until,
            calls=size.calls,
            has_provisional=size.decision is not None and size.decision.caveat != "suspect",
            deferred=self.deferred.count_call(problem),
            can_defer=can_defer and not torch_internals.is_warming_up_for_a_graph(),
            changing="input" if layer.is_changing else self._filters.changing(problem),
            neighbour=neighbour.distance if neighbour else "none",
            credit=self._budget.credit,
            pays=layer.costs.pays,
        )

    def _take(
        self, step: Step, problem: Problem, size: SizeHistory, layer: LayerHistory
    ) -> Decision | None:
        match step:
            case Step.SEARCH:
                if layer.costs.pays == "searching":
                    layer.costs.note_search()
                self.deferred.remove(problem)
                return self.tune(problem, use_shipped=True)
            case Step.SEARCH_ON_BUDGET:
                with self._budget.spending():
                    return self.tune(problem, use_shipped=True)
            case Step.CONFIRM_SHIPPED:
                self.deferred.remove(problem)
                return self._confirm_shipped(problem)
            case Step.PREDICT:
                made = self.seeds(problem).predict()
                state.count(tuned=1, trials=len(made.trials), seconds=made.tuning_seconds)
                return self._keep(made)
            case Step.HEURISTICS_AND_DEFER:
                return self._defer(self.seeds(problem).heuristics())
            case Step.BORROW_AND_DEFER:
                return self._defer(self._borrow(problem, size, layer))
            case Step.BORROW_AND_STORE:
                return self._keep(self._borrow(problem, size, layer))
            case Step.BORROW_ON_BUDGET:
                price = policy.UNSEEN_SHAPE_COST_FACTOR if size.calls == 1 else 1
                return self._borrow(problem, size, layer, price)
            case Step.BORROW_WITHOUT_DEFAULT:
                started = time.monotonic()
                decision = self._borrow(problem, size, layer, price=0, without_default=True)
                # If it fails, the default's time comes on top.
                layer.costs.note_borrowing(time.monotonic() - started if decision else math.inf)
                return decision

    def _borrow(
        self,
        problem: Problem,
        size: SizeHistory,
        layer: LayerHistory,
        price: int = 1,
        without_default: bool = False,
    ) -> Decision | None:
        neighbour = layer.neighbour(problem)
        is_measured = size.decision is not None and not size.decision.is_a_guess
        if neighbour is None or neighbour.seeds == size.borrowed or is_measured:
            return None
        size.borrowed = neighbour.seeds
        with self._budget.spending(price):
            return self.seeds(problem).borrow(neighbour.seeds, layer.compiled, without_default)

    def _defer(self, rough: Decision | None) -> Decision | None:
        if rough is None:
            return None

        def compile() -> precompile.Compilation:
            if not self.settings.background:
                return precompile.Compilation()
            return self._compile(rough.problem, rough.best.cost)

        self.deferred.add(rough.problem, compile)
        self._layer(rough.problem).add_seeds(rough, seeds.for_other_sizes(rough))
        return rough

    def _compile(self, problem: Problem, best: float | None = None) -> precompile.Compilation:
        return precompile.for_search(problem, self.limits, best, self._likely_winner)

    def _likely_winner(self, problem: Problem) -> PlanSpec | None:
        """The plan that will probably make a search of it unnecessary."""
        stored = self.cache.peek(problem, self.limits)
        if stored is not None and not stored.is_a_guess:
            return stored.best.spec
        shipped = self._shipped(problem) if self._failed_shipped < _FAILED_SHIPPED_WINNERS else None
        return shipped.spec if shipped else None

    def _on_failed_shipped(self) -> None:
        self._failed_shipped += 1
        if self._failed_shipped == _FAILED_SHIPPED_WINNERS and self.settings.background:
            # More will fail, and their searches must not compile one after the other.
            for other in [*self.deferred.problems(), *self._expected]:
                if self._shipped(other) or self._shipped(plain_problem(other)):
                    self._compile(other)

    def _keep(self, decision: Decision | None) -> Decision | None:
        return decision and self.cache.put(decision, self.limits).decision

    def _work_meanwhile(self) -> bool:
        for problem in self.deferred.problems():
            with _unless_untunable():
                if self._shipped(problem) or not self._search_if_unclaimed(problem, True):
                    continue
            self.deferred.remove(problem)
            return True
        return False

    def _has_rule_near(self, problem: Problem) -> bool:
        return rules.may_concern_layer(self.cache.rules, problem)

    def _is_final(self, decision: Decision, is_new: bool) -> bool:
        return policy.is_final(decision, self.settings.effort, self.determinism, is_new)

    def _learn(self, decision: Decision) -> None:
        if decision.caveat != "borrowed":
            self._layer(decision.problem).add_seeds(decision, seeds.for_other_sizes(decision))

    def _layer(self, problem: Problem) -> LayerHistory:
        if (layer := self._layers.get(problem.layer)) is None:
            layer = self._layers.put(problem.layer, LayerHistory(self._budget))
            for stored in self.cache.other_sizes(problem, self.limits):
                layer.add_seeds(stored, seeds.for_other_sizes(stored))
        return layer


@contextlib.contextmanager
def at_once() -> Iterator[None]:
    """Inside, every problem is tuned in full at first sight, unless no clock may choose."""
    token = _at_once.set(True)
    try:
        yield
    finally:
        _at_once.reset(token)


@contextlib.contextmanager
def compiling_ahead() -> Iterator[None]:
    """Inside at_once(): an untuned problem only starts its compilations, and PyTorch serves it."""
    token = _compiling_ahead.set(True)
    try:
        yield
    finally:
        _compiling_ahead.reset(token)


def finish_tuning() -> None:
    try:
        for autotuner in list(_autotuners.values()):
            autotuner.finish()
    finally:
        _count_deferred()


def forget() -> None:
    """Drops all that is in memory, so that the next call reads the store again."""
    _autotuners.clear()
    _memories.clear()
    _count_deferred()


@atexit.register
def finish_at_exit() -> None:
    """So that a program of one pass leaves a full store too. Not after an error."""
    try:
        if not hasattr(sys, "last_value"):
            with contextlib.suppress(KeyboardInterrupt):
                finish_tuning()
    finally:
        precompile.cancel()


def _count_deferred() -> None:
    autotuners = list(_autotuners.values())
    count = sum(len(each.deferred) for each in autotuners)
    is_idle = not count and not any(each._expected for each in autotuners)
    if state.stats().problems_pending and is_idle:
        precompile.cancel()
    state.set_pending(count)


def _is_untunable(error: Exception) -> bool:
    return isinstance(error, NoAlgorithmWorked) or is_out_of_memory(error)


@contextlib.contextmanager
def _unless_untunable() -> Iterator[None]:
    """For a problem that no call is waiting for. Its next call will meet the same failure."""
    try:
        yield
    except Exception as error:
        if not _is_untunable(error):
            raise


# This hook runs earlier, while threads can still start, and so kernels compile side by side.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(finish_at_exit)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_autotuners.clear)
    os.register_at_fork(after_in_child=_locks.clear)
