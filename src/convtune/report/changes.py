"""What differs between two runs, problem by problem."""

import statistics
from dataclasses import dataclass
from typing import Any, Self

from convtune.report.results import Result, Run, quotient
from convtune.report.words import in_words

NOISE = 0.05  # Times from two runs differ by this much with nothing changed.


@dataclass(frozen=True, slots=True)
class Change:
    old: Result
    new: Result

    @property
    def speedup(self) -> float | None:
        return quotient(self.old.after, self.new.after)

    @property
    def new_winner(self) -> bool:
        return self.old.best.chain != self.new.best.chain

    @property
    def faster(self) -> bool:
        return self.new.after * (1 + NOISE) < self.old.after

    @property
    def slower(self) -> bool:
        return self.new.after > self.old.after * (1 + NOISE)

    @property
    def winners(self) -> tuple[str, str]:
        """With their settings where nothing else tells them apart."""
        old, new = self.old.best, self.new.best
        settings = self.new_winner and in_words(old) == in_words(new)
        return in_words(old, settings), in_words(new, settings)


@dataclass(frozen=True)
class Changes:
    """`matched` has the worst loss first. `environment` has the fields that differ."""

    environment: dict[str, tuple[Any, Any]]
    matched: list[Change]
    only_old: list[Result]
    only_new: list[Result]

    @classmethod
    def between(cls, old: Run, new: Run) -> Self:
        facts = [{**run.environment, "method": run.method} for run in (old, new)]
        pairs = {name: (facts[0].get(name), facts[1].get(name)) for name in facts[0] | facts[1]}
        olds, news = ({result.identity: result for result in run.results} for run in (old, new))
        matched = [Change(olds[each], news[each]) for each in olds if each in news]
        return cls(
            environment={name: pair for name, pair in pairs.items() if pair[0] != pair[1]},
            matched=sorted(matched, key=lambda change: change.speedup or 1),
            only_old=[result for each, result in olds.items() if each not in news],
            only_new=[result for each, result in news.items() if each not in olds],
        )

    @property
    def mean_speedup(self) -> float | None:
        speedups = [change.speedup for change in self.matched if change.speedup]
        return statistics.geometric_mean(speedups) if speedups else None
