"""A checked decision in milliseconds: the default against a few guesses, with nothing compiled."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from convtune.backends import registry
from convtune.backends.base import Limits
from convtune.backends.cudnn.engines import CompiledEngines, Engines
from convtune.backends.kernels import loading
from convtune.decision import Decision, Failure, Trial
from convtune.errors import NoAlgorithmWorked
from convtune.problem import Problem
from convtune.runtime import ahead, chains, decisions, precautions, room, state
from convtune.settings import Settings
from convtune.store import rules
from convtune.tuning.search import configs_of, glance, trial_mode
from convtune.tuning.trial import Candidate

_LIBRARY_GUESSES = 3
_MOST_LENT = 3


def worth_lending(decision: Decision) -> tuple[Trial, ...]:
    """The winner, then other algorithms' best, in case its configuration fits no other size."""
    leaders = {decision.best.algorithm: decision.best}
    for trial in sorted((t for t in decision.trials if t.ok), key=lambda trial: trial.cost):
        leaders.setdefault(trial.algorithm, trial)
    return tuple(leaders.values())[:_MOST_LENT]


def borrow(problem: Problem, settings: Settings, lent: Sequence[Trial]) -> Decision | None:
    """Tries the first of another size's trials that applies to this one."""
    decision = _glance(problem, settings, lent, 1)
    state.count(borrowed=decision is not None)
    return decision and replace(decision, caveat="borrowed")


def among_libraries(problem: Problem, settings: Settings) -> Decision | None:
    library = registry.named(Engines.name)
    configs = configs_of(library, problem, decisions.limits_of(settings))
    first = () if isinstance(configs, Failure) else configs[:_LIBRARY_GUESSES]
    return _glance(problem, settings, [Trial(library.name, each) for each in first], len(first))


def _glance(
    problem: Problem, settings: Settings, guesses: Sequence[Trial], most: int
) -> Decision | None:
    limits, in_force = decisions.limits_of(settings), decisions.rules_of(settings.cache_dir)
    unwanted = [CompiledEngines.name, *rules.named(in_force, "deny", problem)]
    wanted = (g for g in guesses if not any(map(functools.partial(rules.uses, g), unwanted)))
    with room.for_trials(problem), precautions.taken(settings, problem.device), trial_mode(problem):
        candidates = list(islice(_prepared(problem, wanted, settings, limits), most))
        try:
            decision = glance(problem, candidates, limits, registry.DEFAULT)
        except NoAlgorithmWorked:
            return None
    state.count(trials=len(decision.trials), seconds=decision.tuning_seconds)
    return decision


def _prepared(
    problem: Problem, guesses: Iterable[Trial], settings: Settings, limits: Limits
) -> Iterator[Candidate]:
    for guess in guesses:
        if guess.algorithm == registry.DEFAULT.name:  # It competes anyway, and beat the rest.
            return
        with loading.without_compiling(loads=True) as shortage:
            candidate = chains.as_chained(problem, guess, limits)
        if shortage.sources and settings.background and settings.effort != "quick":
            ahead.order(shortage.sources, problem, settings)  # For the next size.
        if candidate.plan is not None and not shortage.sources:
            yield candidate
