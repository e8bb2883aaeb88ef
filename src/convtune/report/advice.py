"""The results that a report is about, and the advice that the run's other measurements give.

A change is judged only on the problems that were timed both ways.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from convtune.core.problem import Problem
from convtune.formats.selection import LayerProblem, Selection
from convtune.report.results import Result, Run
from convtune.report.roofline import Rates

LookUp = Callable[[Problem], Result | None]

Topic = Literal["layout", "dtype", "workspace", "fast_math", "slower"]

OTHER_LAYOUT = {"channels_first": "channels_last", "channels_last": "channels_first"}

_NOISE = 0.03  # Two timings of one kernel differ by about this much.


@dataclass(frozen=True)
class Report:
    """`look_up` finds any problem measured alike. `missing` labels the layers with no result."""

    run: Run
    rates: Rates
    look_up: LookUp
    missing: tuple[str, ...] = ()

    @classmethod
    def of_selection(cls, run: Run, rates: Rates, selection: Selection) -> Self:
        kept = set(selection.layers([result.layer for result in run.results]))
        results = tuple(rates.with_floor(r) for r in run.results if r.layer in kept)
        return cls(replace(run, results=results), rates, _index(run))

    @classmethod
    def of_workload(cls, run: Run, rates: Rates, entries: Sequence[LayerProblem]) -> Self:
        look_up, results, missing = _index(run), [], []
        for entry in entries:
            # Whether TF32 was allowed is a fact of the run, and no workload states it.
            problem = entry.problem
            if found := look_up(problem) or look_up(problem.replace(tf32=not problem.tf32)):
                results.append(rates.with_floor(replace(found, layer=entry.layer, for_jax=False)))
            else:
                missing.append(f"{entry.layer.name} {entry.layer.direction}")
        return cls(replace(run, results=tuple(results)), rates, look_up, tuple(missing))


def _index(run: Run) -> LookUp:
    return {result.problem: result for result in run.results}.get


@dataclass(frozen=True, slots=True)
class Advice:
    """`covered` take `now` seconds as they are, and took `then` with the change to `value`.

    `eligible` counts the problems that the change would touch, measured or not.
    """

    topic: Topic
    value: str
    covered: tuple[Result, ...]
    eligible: int
    now: float
    then: float

    @property
    def saving(self) -> float:
        """Of the covered problems' time; negative for a loss."""
        return 1 - self.then / self.now

    @property
    def matters(self) -> bool:
        return abs(self.saving) > _NOISE


def advise(report: Report) -> list[Advice]:
    results = [result for result in report.run.in_totals if result.after]
    found = [*_layouts(results, report), *_dtypes(results, report)]
    lean = [(r, r.best_no_workspace.seconds if r.best_no_workspace else None) for r in results]
    found += _advice("workspace", "0", [(r, s) for r, s in lean if r.best.workspace_bytes])
    faster = [(r, trial.seconds) for r in results if (trial := r.with_fast_math)]
    found += _advice("fast_math", "True", faster)
    losing = [(r, r.before) for r in results if r.before and r.before < (1 - _NOISE) * r.after]
    return [*found, *_advice("slower", "pytorch", losing)]


def in_other_layout(problem: Problem) -> Problem | None:
    if problem.vectored or not problem.layout_matters:
        return None
    return problem.replace(layout=OTHER_LAYOUT[problem.layout])


def _layouts(results: Sequence[Result], report: Report) -> list[Advice]:
    found: list[Advice] = []
    for layout, other in OTHER_LAYOUT.items():
        twins = [(r, in_other_layout(r.problem)) for r in results if r.problem.layout == layout]
        found += _advice("layout", other, [(r, _time(t, report)) for r, t in twins if t])
    # A report of both layouts would say the same thing from either side.
    pairs = [{r.problem.replace(layout="channels_first") for r in a.covered} for a in found]
    if len(found) == 2 and pairs[0] == pairs[1]:
        return [max(found, key=lambda advice: advice.saving)]
    return found


def _dtypes(results: Sequence[Result], report: Report) -> Iterator[Advice]:
    wide = [result for result in results if result.layer.dtype == "float32"]
    for dtype in ("bfloat16", "float16"):
        times = [(r, _time(r.problem.replace(dtype=dtype), report)) for r in wide]
        yield from _advice("dtype", dtype, times)


def _time(problem: Problem, report: Report) -> float | None:
    result = report.look_up(problem)
    return None if result is None else result.after


def _advice(
    topic: Topic, value: str, times: Sequence[tuple[Result, float | None]]
) -> Iterator[Advice]:
    if measured := [(result, seconds) for result, seconds in times if seconds]:
        covered = tuple(result for result, _ in measured)
        now = sum(result.total_after for result in covered)
        then = sum(result.layer.count * seconds for result, seconds in measured)
        yield Advice(topic, value, covered, len(times), now, then)
