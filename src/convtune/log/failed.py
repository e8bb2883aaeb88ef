"""A search in which no algorithm worked, in the shape of a decision without winners."""

import re
from dataclasses import dataclass
from typing import Self

from convtune.decision import Failure, Trial
from convtune.errors import NoAlgorithmWorked
from convtune.problem import Problem
from convtune.settings import Effort

_TRIAL = re.compile(r"^  (.+?)(?:\(((?:\w+=-?\d+ ?)+)\))?: (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class FailedSearch:
    problem: Problem
    trials: tuple[Trial, ...]
    effort: Effort
    tuning_seconds: float
    best: None = None
    best_no_workspace: None = None

    @classmethod
    def of(cls, problem: Problem, effort: Effort, seconds: float, error: NoAlgorithmWorked) -> Self:
        """The error has a line for each trial. Of the kinds of failure, only "wrong" shows."""
        trials = tuple(_trial(*line) for line in _TRIAL.findall(str(error)))
        return cls(problem, trials, effort, seconds)


def _trial(algorithm: str, parameters: str, reason: str) -> Trial:
    pairs = (pair.split("=") for pair in parameters.split())
    failure = Failure(reason, "wrong" if reason.startswith("wrong result") else "error")
    return Trial(algorithm, {name: int(value) for name, value in pairs}, failure=failure)
