"""Decisions that can serve here: from memory, from another rank or from the store.

Pins and denials are applied on the way out, and a winner must still build. Nothing is tuned.
"""

from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from convtune.backends import platforms, registry
from convtune.backends.base import Limits, Plan
from convtune.backends.split_plan import inner_problem, plain_problem
from convtune.core import notices
from convtune.core.decision import Decision, PlanSpec, Trial, worst_caveat
from convtune.core.errors import NoAlgorithmWorked
from convtune.core.lru import LRUCache
from convtune.core.problem import Problem
from convtune.core.settings import Effort, Settings, reaches
from convtune.distributed.training import SharedProblem
from convtune.runtime import carried, executable, search
from convtune.runtime.seeds import Unchecked
from convtune.store import eviction, rules
from convtune.store.folder import Store
from convtune.store.key import Distance, Key
from convtune.tuning.trial import Candidate

_MOST_KEPT = 1 << 11


class Known(NamedTuple):
    decision: Decision
    is_new: bool  # Made by this process, or by another rank of its job.


@dataclass(frozen=True)
class Memory:
    """For one device. All settings share it, so that none serves what another has replaced."""

    decisions: LRUCache[tuple[Path, Path], Known] = field(
        default_factory=lambda: LRUCache(_MOST_KEPT)
    )
    plans: LRUCache[tuple[Problem, PlanSpec, Limits], Plan] = field(
        default_factory=lambda: LRUCache(_MOST_KEPT)
    )


class DecisionCache:
    def __init__(self, settings: Settings, memory: Memory) -> None:
        self.store = Store(settings.cache_dir)
        self.rules = rules.load(settings.cache_dir)
        self._settings = settings
        self._memory = memory
        self._keys = LRUCache[tuple[Problem, Limits], Key](_MOST_KEPT)

    def key_of(self, problem: Problem, limits: Limits) -> Key:
        return self._keys.get((problem, limits)) or self._keys.put(
            (problem, limits), Key.of(problem, limits, registry.offered(limits))
        )

    def shared(self, problem: Problem, limits: Limits) -> SharedProblem:
        return SharedProblem(self.key_of(problem, limits), problem, self._settings)

    def get(self, problem: Problem, limits: Limits, least_effort: Effort) -> Known | None:
        def is_enough(decision: Decision, effort: Effort = least_effort) -> bool:
            return reaches(decision.effort, effort)

        key = self.key_of(problem, limits)
        known = self._memory.decisions.get(self._place(key))
        if known is not None and known.decision.caveat is None and is_enough(known.decision):
            return known
        stored = offer = None if known else self.store.load(key, problem)
        if stored is not None:
            is_done = stored.caveat in (None, "shipped")
            offer = stored if is_done and is_enough(stored, self._settings.effort) else None
        theirs = self.shared(problem, limits).agreed(offer)
        if theirs is not None and (served := self._usable(theirs, limits)):
            if self._settings.mode != "strict":
                self.store.save(key, theirs)
            known = self._remember(key, served, is_new=True)
        elif stored and is_enough(stored) and (served := self._usable(stored, limits)):
            known = self._remember(key, served, is_new=False)
        return known if known and is_enough(known.decision) else None

    def put(self, mine: Decision, limits: Limits, is_new: bool = True, save: bool = True) -> Known:
        """Returns the decision to serve, which is another process's if that came first."""
        key, served = self.key_of(mine.problem, limits), None
        if save and mine.caveat != "memory" and platforms.can_tune(mine.problem.device):
            earlier = self._earlier(key, mine, limits, is_new)
            served = earlier and self._usable(earlier, limits)
            self.store.save(key, earlier if earlier and served else mine)
            eviction.keep_within(self.store.cache_dir, self._settings.store_limit)
        if served is None:
            ruled = rules.applied(self.rules, mine)
            is_unchanged = ruled is not None and ruled.winners == mine.winners
            served = ruled if is_unchanged else self._usable(mine, limits)
        if served is None:
            raise NoAlgorithmWorked(f"Every algorithm that worked for {mine.problem} is denied")
        if not (limits.nesting or mine.is_a_guess):
            self._forget_those_around(mine.problem)
        return self._remember(key, served, is_new)

    def peek(self, problem: Problem, limits: Limits) -> Decision | None:
        """What `get` or `unchecked` would start from. Nothing is built, and no rank is asked."""
        key = self.key_of(problem, limits)
        known = self._memory.decisions.get(self._place(key))
        decision = known.decision if known else self.store.load(key, problem)
        decision = decision or next((old.decision for old in self.unchecked(problem, limits)), None)
        return decision if decision and reaches(decision.effort, limits.effort) else None

    def unchecked(self, problem: Problem, limits: Limits) -> list[Unchecked]:
        """If none serves here: from other versions, and from loaded models. The nearest first."""
        key = self.key_of(problem, limits)
        if self._memory.decisions.get(self._place(key)):
            return []

        def is_wanted(old: Decision, distance: Distance) -> bool:
            # Where a search may run, it does better than another device's winner. And a prediction
            # must be the one that an empty store would give.
            is_weak = old.caveat == "predicted" or distance == Distance.OTHER_DEVICE
            return not (is_weak and self._settings.mode == "tune")

        stored = (
            Unchecked(old, key.distance_to(old_key))
            for old_key in self.store.other_versions(key)
            if (old := self.store.load(old_key, problem))
        )
        found = list(islice((each for each in stored if is_wanted(*each[:2])), 1))
        for old_key, old in carried.find(self.store.cache_dir, key):
            if is_wanted(old, distance := key.distance_to(old_key)):
                # It lacks most trials, so it is never final: `convtune tune` may replace it.
                caveat = worst_caveat(old.caveat, "upgraded")
                old = replace(old, problem=problem, caveat=caveat)
                found.append(Unchecked(old, distance, is_carried=True))
        return sorted(found, key=lambda each: each.distance)

    def near_miss(self, problem: Problem, limits: Limits) -> str:
        """For an error: the other device, if any, for which the store has this problem."""
        key = self.key_of(problem, limits)
        if (other := self.store.other_device(key)) is None:
            return ""
        unit = "threads" if problem.device.type == "cpu" else "processors"
        theirs, ours = (
            f"{each['device']!s:.80} ({unit}: {each['processors']!s:.20})"
            for each in (other, key.environment)
        )
        return f". The store holds one for {theirs}, but this is {ours}"

    def other_sizes(self, problem: Problem, limits: Limits) -> list[Decision]:
        """The stored decisions of the same layer, for use as seeds."""
        stored = self.store.other_sizes(self.key_of(problem, limits), problem)
        return [*filter(None, (rules.applied(self.rules, each) for each in stored))]

    def build(self, problem: Problem, trial: Trial, limits: Limits) -> Candidate:
        """The plan that this trial checked and timed, or a failure."""
        if (plan := self._memory.plans.get(key := (problem, trial.spec, limits))) is not None:
            return Candidate(trial, plan)
        candidate = executable.build(problem, trial.spec, limits, self.objection_to_child)
        if candidate.plan is not None and not candidate.plan.needs_python:
            self._memory.plans.put(key, candidate.plan)
        return candidate

    def objection_to_child(self, problem: Problem, spec: PlanSpec, limits: Limits) -> str | None:
        if rules.forbid(self.rules, spec, problem):
            return "is ruled out"
        if limits.nesting or limits.deterministic:
            return None
        # A fused problem follows a later search of its plain one, if its bits may change.
        key = self.key_of(problem, replace(limits, workspace_bytes=self._settings.workspace_limit))
        known = self._memory.decisions.get(self._place(key))
        plain = known.decision if known else self.store.load(key, problem)
        if plain is None or plain.is_a_guess:
            return None
        has_passed = any(trial.ok and trial.spec == spec for trial in plain.trials)
        return None if has_passed else "has been replaced"

    def _forget_those_around(self, plain: Problem) -> None:
        for place, (decision, _) in self._memory.decisions.items():
            is_around = decision.problem.is_fused and decision.best.children
            if is_around and plain in (f(decision.problem) for f in (inner_problem, plain_problem)):
                self._memory.decisions.drop(place)

    def _place(self, key: Key) -> tuple[Path, Path]:
        return self.store.cache_dir, key.path

    def _remember(self, key: Key, decision: Decision, is_new: bool) -> Known:
        return self._memory.decisions.put(self._place(key), Known(decision, is_new))

    def _earlier(self, key: Key, mine: Decision, limits: Limits, is_new: bool) -> Decision | None:
        """What another rank or process decided meanwhile: both must go on with the same winner."""
        # The first offer holds for the whole job, so one that a search may replace is not made.
        is_shared = is_new and mine.caveat not in ("borrowed", "predicted")
        if is_shared and (theirs := self.shared(mine.problem, limits).agreed(mine)):
            return theirs
        if not (limits.deterministic or mine.is_a_guess):
            return None
        self.store.save(key, mine, unless_there=True)
        if (stored := self.store.load(key, mine.problem)) is None or stored.best == mine.best:
            return None
        is_weaker = not reaches(stored.effort, mine.effort) or stored.is_a_guess
        return None if is_weaker and (mine.caveat == "shipped" or not mine.is_a_guess) else stored

    def _usable(self, stored: Decision, limits: Limits) -> Decision | None:
        """After pins and denials, and only if its winner can still be built."""
        problem, limits = stored.problem, replace(limits, effort=stored.effort)
        pinned = rules.named(self.rules, "pin", problem)

        def objection(trial: Trial) -> str | None:
            candidate = self.build(problem, trial, limits)
            # A user's function has its source in the key, but not the code that it calls. Of the
            # built-in ones, the search probed its winners, and a rule can bring up any other.
            if not (registry.is_built_in(trial.spec) and trial in stored.winners):
                search.check(candidate, problem, limits, self._settings)
            if not candidate.trial.ok:
                return f"no longer works: {candidate.trial.failure}"
            return None if trial.algorithm in pinned else candidate.trial.deviation

        decision = rules.applied(self.rules, stored)
        while decision is not None and (reason := objection(winner := decision.best)):
            # A pin or denial on an inner problem can rule out the forms around it.
            if not self.rules or (winner == stored.best and not winner.children):
                message = f"ignoring the stored decision for {problem}: {winner.label} {reason}"
                notices.warn_once(f"unusable {self.store.cache_dir}", message)
                return None
            decision = rules.without(decision, {winner: reason})
        if decision and stored.caveat == "shipped" and decision.best != stored.best and not pinned:
            decision = replace(decision, caveat="glanced")  # Only the default was tried beside it.
        if decision is None or (lean := decision.best_no_workspace) is None:
            return decision
        is_doubtful = lean not in (decision.best, stored.best_no_workspace) and objection(lean)
        return replace(decision, best_no_workspace=None) if is_doubtful else decision
