"""Seeds: plans that are known from elsewhere, and serve once they have passed the check here.

They come from a neighbouring size, from before an upgrade, from a saved model, from cuDNN's
heuristics, from the cost model, or from the winners that convtune ships. Trying a few takes
milliseconds.
"""

import contextlib
import functools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import resources
from itertools import islice, takewhile
from typing import NamedTuple

from convtune.backends import registry
from convtune.backends.base import Algorithm, Limits
from convtune.backends.cudnn.engines import CompiledEngines, Engines
from convtune.backends.kernels import loading
from convtune.backends.kernels.algorithm import KernelAlgorithm
from convtune.backends.kernels.prediction import clear_winner
from convtune.backends.portable.direct import Direct
from convtune.backends.portable.im2col import Im2col
from convtune.core import notices
from convtune.core.decision import Decision, Failure, PlanSpec, Quality, Trial, worst_caveat
from convtune.core.errors import NoAlgorithmWorked
from convtune.core.hardware import Hardware, hardware_of
from convtune.core.problem import Problem
from convtune.core.settings import Settings
from convtune.runtime import executable, search, state
from convtune.store import rules
from convtune.store.key import Distance
from convtune.tuning import memory, precompile
from convtune.tuning.search import STEADY_DEVICES, configs_of, first_that_passes, quick_search
from convtune.tuning.trial import Candidate

_DEFAULT = PlanSpec(registry.DEFAULT.name)
_MOST_HEURISTICS = 3
_MOST_BORROWED = 3
_MOST_PREDICTED = 8  # Configurations of one algorithm.
_MOST_COMPILATIONS = 8  # For one seed. Some kernels would need another binary for every size.
_SAME_SPEED = 1.1
_TIMER_SECONDS = 1e-6  # What the times of the shortest kernels scatter by.
_SHIPPED_FROM = Hardware("NVIDIA H200", (9, 0), 132, 66.9e12, 792e12, 4.33e12, 2e-6)


class Unchecked(NamedTuple):
    """A decision from the store under other versions, or else one that a saved model carries."""

    decision: Decision
    distance: Distance
    is_carried: bool = False


def for_other_sizes(decision: Decision) -> list[PlanSpec]:
    """The winner, then other algorithms' best, in case its configuration fits no other size.

    A library's engine fits nearly any size, and needs nothing compiled.
    """
    leaders = {decision.best.algorithm: decision.best}
    for trial in sorted((t for t in decision.trials if t.may_win), key=lambda trial: trial.cost):
        leaders.setdefault(trial.algorithm, trial)
    ranked = enumerate(leaders.values())
    return [t.spec for rank, t in ranked if rank < _MOST_BORROWED or t.algorithm == Engines.name]


def shipped_winner(problem: Problem) -> Trial | None:
    """With the time to expect here: more than it took, if this GPU's floor is higher."""
    hardware = hardware_of(problem.device)
    table = shipped_table("sm_{}{}.jsonl".format(*hardware.capability))
    if (winner := table.get(json.dumps(problem.to_json(), sort_keys=True))) is None:
        return None
    slowdown = max(hardware.roofline(problem) / _SHIPPED_FROM.roofline(problem), 1)
    return replace(winner, seconds=winner.cost * slowdown)


@functools.cache
def shipped_table(name: str) -> dict[str, Trial]:
    """By problem. benchmarks/ship.py writes the files."""
    path, table = resources.files(__package__) / "data" / name, {}
    for line in map(json.loads, path.read_text().splitlines() if path.is_file() else []):
        winner = replace(Trial.of(PlanSpec.parse(line["winner"])), seconds=line["us"] / 1e6)
        table[json.dumps(line["problem"], sort_keys=True)] = winner
    return table


class Seeds:
    """Tries seeds on one problem. A result of None means that none holds."""

    def __init__(
        self, problem: Problem, limits: Limits, settings: Settings, in_force: Sequence[rules.Rule]
    ) -> None:
        self._problem, self._limits, self._settings = problem, limits, settings
        self._denied = rules.named(in_force, "deny", problem)
        self._pinned = rules.named(in_force, "pin", problem)

    def borrow(
        self, seeds: Sequence[PlanSpec], compiled: Counter[PlanSpec], without_default: bool = False
    ) -> Decision | None:
        """Times the first of another size's seeds that applies here against the default.

        `without_default`, the next one or else tensor operations take the default's place.
        """
        # cuDNN would compile those anew for this size.
        seeds = [seed for seed in seeds if not seed.uses(CompiledEngines.name)]

        def candidates() -> list[Candidate]:
            if not without_default:
                better = takewhile(lambda seed: seed != _DEFAULT, seeds)
                return [*self._ready([_DEFAULT]), *islice(self._ready(better, compiled), 1)]
            others = self._ready((seed for seed in seeds if seed != _DEFAULT), compiled)
            if _needs_baseline(chosen := list(islice(others, 2))):
                chosen += self._ready([PlanSpec(Direct.name)])
            return chosen

        decision = self._quick_search(candidates)
        # Where two results differ, only the default is known to be the right one.
        if decision is None or (without_default and not all(t.ok for t in decision.trials)):
            return None
        state.count(borrowed=1)
        return decision if decision.caveat == "memory" else replace(decision, caveat="borrowed")

    def heuristics(self) -> Decision | None:
        def candidates() -> list[Candidate]:
            engines = [each for each in registry.BUILT_IN if each.name == Engines.name]
            listed = (trial for each in engines for trial in self._configured(each) if trial.ok)
            return [*self._ready([_DEFAULT, *(t.spec for t in islice(listed, _MOST_HEURISTICS))])]

        return self._quick_search(candidates)

    def confirm(self, shipped: Trial, is_inner: bool = False) -> Decision | None:
        """If it passes here, and is about as fast as it was, and as the default."""

        def candidates() -> list[Candidate]:
            # Compiled here if need be: in the background it would queue behind all other layers.
            both = self._allowed(dict.fromkeys([_DEFAULT, shipped.spec]))
            built = [executable.build(self._problem, seed, self._limits) for seed in both]
            return [candidate for candidate in built if candidate.plan is not None]

        decision = self._quick_search(candidates, with_finals=True, is_inner=is_inner)
        if decision is None or decision.caveat == "memory":
            return None
        here = next((trial for trial in decision.trials if trial.spec == shipped.spec), None)
        if here is None or not _keeps_up(here, min(shipped.cost, decision.best.cost)):
            return None
        return replace(decision, best=here, caveat="shipped")

    def adopt(self, unchecked: Unchecked, objection: executable.Objection) -> Decision | None:
        """A decision from elsewhere, whose winners are checked again.

        Its other trials stay, for pins and denials. Whatever those bring up is checked then.
        """
        old, distance, is_carried = unchecked
        problem, limits = self._problem, replace(self._limits, effort=old.effort)
        kind, when = ("saved", "loading") if is_carried else ("stored", "an upgrade")

        @functools.cache
        def fault(spec: PlanSpec) -> str | None:
            state.count(trials=distance != Distance.NONE)
            candidate = executable.build(problem, spec, limits, objection)
            search.check(candidate, problem, limits, self._settings)
            found = candidate.trial.failure or candidate.trial.deviation
            return found and f"it failed its check after {when}: {found}"

        # As in a search, what is denied does not even run, except the default.
        denied = [t for t in old.trials if t.ok and any(map(t.spec.uses, self._denied))]
        skipped = {t: "not tried: it was denied" for t in denied if t.spec != _DEFAULT}
        if (decision := rules.without(old, skipped)) is None:
            return None
        with memory.for_trials(problem):
            if why := fault(decision.best.spec):
                message = f"ignoring the {kind} winner for {problem}, {decision.best.label}: {why}"
                notices.warn_once(f"upgrade {self._settings.cache_dir}", message)
                if self._settings.mode == "tune":
                    return None
            while faults := {t: reason for t in decision.winners if (reason := fault(t.spec))}:
                if (decision := rules.without(decision, faults)) is None:
                    return None
        if why:  # Where no search may run, the next best trial serves.
            return replace(decision, caveat="glanced")
        if distance <= Distance.SAME_CODE:
            return decision
        if not self._pinned and (by_default := self._default_if_faster(decision)):
            return None if self._settings.mode == "tune" else by_default
        if distance == Distance.OTHER_DEVICE:
            return replace(decision, caveat=worst_caveat(old.caveat, "glanced"))
        return replace(decision, caveat="upgraded") if old.quality == Quality.FINAL else decision

    def predict(self) -> Decision:
        """Without a clock: the order depends only on the problem, the device and the versions."""

        def in_order() -> Iterator[Trial]:
            allowed = {a.name: a for a in registry.all_algorithms() if a.name not in self._denied}
            for name in filter(allowed.__contains__, self._pinned):
                yield from self._configured(allowed[name])
            if self._limits.effort != "quick":
                kernels = [each for each in allowed.values() if isinstance(each, KernelAlgorithm)]
                yield from filter(None, [clear_winner(kernels, self._problem, self._limits)])
            # PyTorch declines while cudnn.benchmark is on, and tensor operations run anything.
            for name in filter(
                allowed.__contains__, (_DEFAULT.algorithm, Engines.name, Im2col.name)
            ):
                yield from self._configured(allowed[name])

        return self._first_that_passes(in_order(), self._pinned)

    def first_of(self, algorithm: Algorithm) -> Trial:
        """Without a clock: its first configuration that passes, or else a failed one."""
        try:
            return self._first_that_passes(self._configured(algorithm), [algorithm.name]).best
        except NoAlgorithmWorked as error:
            if not error.trials:
                raise
            failed: Trial = error.trials[0]
            return failed

    def _configured(self, algorithm: Algorithm) -> list[Trial]:
        if isinstance(configs := configs_of(algorithm, self._problem, self._limits), Failure):
            return [Trial(algorithm.name, failure=configs)]
        children = (_DEFAULT,) if algorithm.nests else ()
        return [Trial(algorithm.name, c, children=children) for c in configs[:_MOST_PREDICTED]]

    def _first_that_passes(self, trials: Iterable[Trial], named: Sequence[str]) -> Decision:
        problem, limits = self._problem, self._limits
        built = (
            executable.build(problem, t.spec, limits) if t.ok else Candidate(t) for t in trials
        )
        run = functools.partial(first_that_passes, problem, built, limits, registry.DEFAULT, named)
        return search.guarded(run, problem, limits, self._settings)

    def _default_if_faster(self, old: Decision) -> Decision | None:
        """Another cuDNN can mean another kernel by the same number, and a far slower one."""
        is_timed = self._problem.device.type in STEADY_DEVICES and not self._limits.deterministic
        if not is_timed or (seed := old.best.spec) == _DEFAULT:
            return None
        rival = executable.build(self._problem, seed, replace(self._limits, effort=old.effort))
        decision = self._quick_search(lambda: [*self._ready([_DEFAULT]), rival], with_finals=True)
        return None if decision is None or _keeps_up(rival.trial, decision.best.cost) else decision

    def _quick_search(
        self,
        candidates: Callable[[], list[Candidate]],
        with_finals: bool = False,
        is_inner: bool = False,
    ) -> Decision | None:
        def run() -> Decision:
            if not (chosen := candidates()):
                raise NoAlgorithmWorked("no seed applies")
            baseline = registry.DEFAULT if _needs_baseline(chosen) else None
            return quick_search(self._problem, chosen, self._limits, baseline, with_finals)

        with contextlib.suppress(NoAlgorithmWorked):
            decision = search.guarded(run, self._problem, self._limits, self._settings)
            if not is_inner:  # Its time is part of the outer search's.
                state.count(trials=len(decision.trials), seconds=decision.tuning_seconds)
            return decision
        return None

    def _allowed(self, seeds: Iterable[PlanSpec]) -> Iterator[PlanSpec]:
        return (seed for seed in seeds if not any(map(seed.uses, self._denied)))

    def _ready(
        self, seeds: Iterable[PlanSpec], compiled: Counter[PlanSpec] | None = None
    ) -> Iterator[Candidate]:
        """Those that can run with what is compiled. Others compile for the layer's next size."""
        may_compile = self._settings.background and self._settings.effort != "quick"
        for seed in self._allowed(seeds):
            with loading.without_compiling(loads=True) as shortage:
                candidate = executable.build(self._problem, seed, self._limits)
            if not shortage.sources:
                yield from [candidate] if candidate.plan is not None else []
            elif may_compile and compiled is not None and compiled[seed] < _MOST_COMPILATIONS:
                compiled[seed] += 1
                precompile.start(shortage.sources, self._problem.device, self._limits)


def _keeps_up(trial: Trial, seconds: float) -> bool:
    return trial.may_win and (trial.seconds or math.inf) <= _SAME_SPEED * seconds + _TIMER_SECONDS


def _needs_baseline(candidates: Sequence[Candidate]) -> bool:
    """Only a library's result is good enough without another to compare all of it with."""
    libraries = (_DEFAULT.algorithm, Engines.name)
    return len(candidates) == 1 and candidates[0].trial.algorithm not in libraries
