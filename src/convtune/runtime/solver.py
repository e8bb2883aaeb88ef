"""A decision for one problem, at once: from the cache, from a checked seed, or by a search."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import replace

import torch

from convtune.backends import registry
from convtune.backends.base import Declined, Limits, Plan, Solved
from convtune.backends.forms.unfused import Unfused
from convtune.backends.program_plan import ProgramPlan
from convtune.backends.split_plan import inner_problem
from convtune.core import notices, reentrancy, torch_internals
from convtune.core.decision import Decision, Trial
from convtune.core.errors import ConvtuneError, NotTuned
from convtune.core.hardware import hardware_of
from convtune.core.lru import LRUCache
from convtune.core.problem import Problem
from convtune.core.settings import Effort, Settings
from convtune.launch import native
from convtune.runtime import policy, search, seeds, state
from convtune.runtime.cache import DecisionCache, Known, Memory
from convtune.store import rules
from convtune.store.key import Key
from convtune.tuning.search import best_of, run_trials

_NEARLY_AS_GOOD = 1.08
_QUIET_SECONDS = 2.0


class Solver:
    """The half of an Autotuner that knows nothing of the program's calls."""

    def __init__(
        self, device: torch.device, settings: Settings, memory: Memory, lock: threading.RLock
    ) -> None:
        self.device, self.settings = device, settings
        self.determinism = state.determinism(settings)
        self.limits = Limits(
            workspace_bytes=settings.workspace_limit,
            deterministic=self.determinism != "no",
            winograd_nonfused=settings.winograd_nonfused,
            contain_nan=settings.contain_nan,
            fast_math=settings.fast_math,
            effort=settings.effort,
            kernel_dir=settings.cache_dir / "kernels",
            solve=self._solve,
        )
        self.cache = DecisionCache(settings, memory)
        self._lock = lock
        self._rejected = LRUCache[seeds.Unchecked, bool](1 << 14)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Sole use of the device's clock, with the launcher that will serve the winner."""
        hardware_of(self.device)  # Raises for a device that does not exist.
        if torch_internals.is_capturing(self.device):
            raise ConvtuneError(
                "nothing can be tuned or checked while a CUDA graph is being captured: "
                "make the same call once before the capture"
            )
        with reentrancy.apart():
            if self.device.type == "cuda":
                native.for_settings(self.settings)
            with self._lock, reentrancy.inside_convtune():
                yield

    def find(self, problem: Problem, least_effort: Effort = "quick") -> Decision | None:
        """What is stored, for any versions, or carried by a model. It may have a caveat."""
        with self.measuring():
            known = self._find(problem, least_effort)
        return known and known.decision

    def decide(self, problem: Problem) -> Decision | None:
        """Now and for good, as the mode says. None means the default algorithm."""
        if self.settings.mode == "tune":
            return self.tune(problem, keep_upgraded=True)
        decision = None if self.settings.mode == "off" else self.find(problem)
        state.count(hits=decision is not None)
        if decision is None and self.settings.mode == "strict":
            raise NotTuned(
                f"mode is strict, and {self.settings.cache_dir} holds no decision for {problem}; "
                "run once in mode tune, with the same settings; with tuning_share=1, that run "
                f"stores every size that it meets{self.cache.near_miss(problem, self.limits)}"
            )
        return decision

    def tune(
        self, problem: Problem, keep_upgraded: bool = False, use_shipped: bool = False
    ) -> Decision:
        """The result of a full search, whatever the mode. One rank of a job runs it.

        With `use_shipped`, a shipped winner may serve the plain problem inside a fused one.
        """

        def searched() -> Decision | None:
            if (known := self._find(problem, self.settings.effort)) is None:
                return None
            is_kept = keep_upgraded and known.decision.caveat == "upgraded"
            if not (is_kept or self._is_searched(known, use_shipped)):
                return None
            state.count(hits=1)
            return known.decision

        with self.measuring():
            if decision := searched() or self._search_if_unclaimed(problem, use_shipped):
                return decision
            self.cache.shared(problem, self.limits).wait(self._work_meanwhile)
            return searched() or self._search(problem, use_shipped)

    def profile(self, problem: Problem, name: str) -> Trial:
        algorithm = registry.named(name)
        with self.measuring():
            trials = run_trials(problem, [algorithm], self.limits, registry.DEFAULT)
        # Of several failures, one that got as far as running says the most.
        return best_of(trials, by_name=True) or min(trials, key=lambda trial: trial.error is None)

    def build(self, decision: Decision, trial: Trial) -> Plan | None:
        limits = replace(self.limits, effort=decision.effort)
        return self.cache.build(decision.problem.replace(device=self.device), trial, limits).plan

    def key_of(self, problem: Problem) -> Key:
        return self.cache.key_of(problem, self.limits)

    def seeds(self, problem: Problem) -> seeds.Seeds:
        return seeds.Seeds(problem, self.limits, self.settings, self.cache.rules)

    def notice_if_slow(self) -> contextlib.AbstractContextManager[None]:
        if not self.settings.verbose:
            return contextlib.nullcontext()
        return notices.say_once_if_slow(
            max(_QUIET_SECONDS - state.stats().tuning_seconds, 0.0),
            f"tuning convolutions for {hardware_of(self.device).name}; each new shape is tuned "
            f"once, and remembered in {self.settings.cache_dir}",
        )

    def _find(self, problem: Problem, least_effort: Effort) -> Known | None:
        if known := self.cache.get(problem, self.limits, least_effort):
            return known
        for old in self.cache.unchecked(problem, self.limits):
            if self._rejected.get(old):
                continue
            if decision := self.seeds(problem).adopt(old, self.cache.objection_to_child):
                may_write = self.settings.mode == "tune"
                self.cache.put(decision, self.limits, is_new=False, save=may_write)
                return self.cache.get(problem, self.limits, least_effort)
            self._rejected.put(old, True)
        return None

    def _is_searched(self, known: Known, use_shipped: bool) -> bool:
        if not policy.is_searched(known.decision, self.determinism, known.is_new):
            return False
        return use_shipped or not self._has_shipped_inside(known.decision)

    def _has_shipped_inside(self, decision: Decision) -> bool:
        if not any(trial.ok and trial.algorithm == Unfused.name for trial in decision.trials):
            return False
        inner = self.cache.peek(inner_problem(decision.problem), self.limits)
        return inner is not None and (inner.caveat == "shipped" or self._has_shipped_inside(inner))

    def _shipped(self, problem: Problem) -> Trial | None:
        """A user's own candidates, thorough effort, determinism and pins need the full search."""
        is_usual = self.settings.effort == "normal" and self.determinism == "no"
        is_usual &= registry.all_algorithms() == registry.BUILT_IN
        if not is_usual or rules.need_search(self.cache.rules, problem):
            return None
        return seeds.shipped_winner(problem)

    def _confirm_shipped(self, problem: Problem, is_inner: bool = False) -> Decision | None:
        if (shipped := self._shipped(problem)) is None:
            return None
        if (stored := self.cache.peek(problem, self.limits)) and not stored.is_a_guess:
            return None  # A doubtful search is repeated, as it would outrank this winner.
        if (decision := self.seeds(problem).confirm(shipped, is_inner)) is None:
            self._on_failed_shipped()
            return None
        state.count(tuned=not is_inner)
        return self.cache.put(decision, self.limits).decision

    def _search_if_unclaimed(self, problem: Problem, use_shipped: bool) -> Decision | None:
        with self.cache.shared(problem, self.limits).claimed() as is_mine:
            return self._search(problem, use_shipped) if is_mine else None

    def _search(self, problem: Problem, use_shipped: bool) -> Decision:
        solve = functools.partial(self._solve, use_shipped=use_shipped)
        with self.notice_if_slow():
            decision = self._search_under(replace(self.limits, solve=solve), problem)
        state.count(tuned=1, trials=len(decision.trials), seconds=decision.tuning_seconds)
        return decision

    def _search_under(self, limits: Limits, problem: Problem) -> Decision:
        key, denied = (
            self.cache.key_of(problem, limits),
            rules.named(self.cache.rules, "deny", problem),
        )
        found = search.in_full(problem, key, limits, self.settings, denied)
        return self.cache.put(found, limits).decision

    def _solve(
        self, problem: Problem, limits: Limits, use_shipped: bool = False
    ) -> Solved | Declined:
        """A form's inner problem is tuned and stored like any other, as part of its outer one."""
        most = limits.workspace_bytes
        if not limits.nesting:  # One decision serves the user's own calls and every tighter limit.
            limits = replace(limits, workspace_bytes=self.limits.workspace_bytes)
        with self.measuring():
            known = self.cache.get(problem, limits, limits.effort)
            # Inside a form nothing is shipped, so there is no need to look for that.
            stays = known and self._stays(known, use_shipped or limits.nesting > 0)
            decision = known.decision if known and stays else None
            if use_shipped and not limits.nesting:
                decision = decision or self._confirm_shipped(problem, is_inner=True)
            decision = decision or self._search_under(limits, problem)
        fitting = [trial for trial in decision.trials if trial.workspace_bytes <= most]
        if (best := best_of(fitting)) is None:
            return Declined(
                f"nothing runs its inner problem, {problem}, in {most} bytes of workspace"
            )
        # Around a list of C calls a form needs no Python, which is worth a few percent.
        near = [t for t in fitting if t.may_win and t.cost <= _NEARLY_AS_GOOD * best.cost]
        usable: Solved | None = None
        for trial in [best, *sorted(near, key=lambda trial: trial.cost)]:
            if plan := self.cache.build(
                problem, trial, replace(limits, effort=decision.effort)
            ).plan:
                solved = Solved(plan, trial.spec, trial.workspace_bytes)
                if isinstance(plan, ProgramPlan):
                    return solved
                usable = usable or solved
        return usable or Declined(f"the winner for its inner problem, {problem}, no longer works")

    def _stays(self, known: Known, use_shipped: bool) -> bool:
        # A plain problem's own calls may have been served by a seed, and must keep their bits.
        if self.limits.deterministic and known.decision.caveat in ("borrowed", "upgraded"):
            return True
        if use_shipped and known.decision.caveat == "shipped":
            return self._shipped(known.decision.problem) is not None
        return self._is_searched(known, use_shipped)

    def _on_failed_shipped(self) -> None:
        """A search follows."""

    def _work_meanwhile(self) -> bool:
        """While another rank tunes the problem at hand. Returns whether there was any work."""
        return False
