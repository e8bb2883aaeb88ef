"""What is known of each problem, whichever source it came from, and of several together."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from convtune.core.arguments import dtype_name
from convtune.core.decision import Decision, Trial
from convtune.core.errors import InvalidWorkload
from convtune.core.problem import Problem
from convtune.formats.layer import ConvLayer, family_of
from convtune.report.words import counted, in_words, ratio

# "trials" were timed by the tuner, "bench" by real calls in processes of their own, and "jax"
# inside programs that XLA compiled.
Method = Literal["trials", "bench", "jax"]

XLA = "XLA"  # As a candidate: XLA's own convolution.

_CAVEATS = {
    "glanced": "only a few guesses were compared",
    "shipped": "convtune's own guess was checked and timed here, and nothing else was tried",
    "borrowed": "the winner was taken over from a similar problem",
    "predicted": (
        "under PyTorch's deterministic flags the winner was checked, but not chosen by its time; "
        "convtune tune --deterministic searches"
    ),
    "disturbed": "other work on the device disturbed the timings",
    "memory": "too little memory was free to try every candidate",
    "suspect": "a candidate was left out, as a process died while running it",
}


class InvalidSource(InvalidWorkload):
    """A store, log or file of results cannot be read, or lacks what was asked for."""


@dataclass(frozen=True, slots=True)
class ReadingTrial(Trial):
    """A candidate for a JAX convolution: a plan, and the problem that it runs."""

    reading: str = ""


@dataclass(frozen=True, slots=True)
class Result:
    """`before` is the framework's own time, and `peer` PyTorch's with cudnn.benchmark=True.

    A verdict has its `jax_call`. A decision that was made on the way to one is `for_jax`.
    """

    layer: ConvLayer
    problem: Problem
    best: Trial
    trials: tuple[Trial, ...]
    before: float | None
    tuning_seconds: float | None
    best_no_workspace: Trial | None = None
    peer: float | None = None
    floor: float | None = None
    caveat: str | None = None
    id: str | None = None
    jax_call: str | None = None
    for_jax: bool = False

    @classmethod
    def of(cls, decision: Decision) -> Self:
        return cls(
            layer=layer_for(decision.problem),
            problem=decision.problem,
            best=decision.best,
            trials=decision.trials,
            before=pytorch_seconds(decision.problem, decision.trials),
            tuning_seconds=decision.tuning_seconds,
            best_no_workspace=decision.best_no_workspace,
            caveat=decision.caveat,
        )

    @property
    def after(self) -> float:
        return self.best.seconds or 0.0

    @property
    def gain(self) -> float | None:
        return quotient(self.before, self.after)

    @property
    def total_after(self) -> float:
        return self.layer.count * self.after

    @property
    def total_before(self) -> float:
        """Unless the framework and the winner both have a time, nothing is claimed as saved."""
        return self.layer.count * (self.before if self.before and self.after else self.after)

    @property
    def with_fast_math(self) -> Trial | None:
        """The trial that would have beaten the winner, were it a drop-in."""
        faster = [
            trial
            for trial in self.trials
            if trial.ok and trial.deviation and 0 < (trial.seconds or 0) < self.after
        ]
        trial = min(faster, key=lambda trial: trial.cost, default=None)
        return trial if trial and self.best.may_win and trial.cost < self.best.cost else None

    @property
    def identity(self) -> tuple[Problem, str | None]:
        """Several calls of JAX can come to one problem."""
        return self.problem, self.jax_call

    @property
    def label(self) -> str:
        return f"{self.layer.name} {self.layer.direction}"

    def over_floor(self, trial: Trial) -> float | None:
        return quotient(trial.seconds, self.floor)

    def ranked(self) -> list[Trial]:
        """The winner, its rivals by cost, then those that deviate, failed, or never ran."""
        never_ran = {"skipped": 1, "declined": 2}

        def place(trial: Trial) -> tuple[bool, bool, bool, float, int]:
            kind = "" if trial.failure is None else trial.failure.kind
            standing = trial != self.best, not trial.may_win, not trial.ok
            return *standing, trial.cost, never_ran.get(kind, 0)

        return sorted(self.trials, key=place)


@dataclass(frozen=True)
class Run:
    """Results that can be added up: one device, one set of versions and limits, one method.

    `environment` has the limits too. `time` is that of the newest result, in Unix seconds.
    """

    environment: Mapping[str, Any]
    method: Method
    results: tuple[Result, ...]
    time: float = 0.0

    @property
    def device(self) -> str:
        if "device" in self.environment:
            return str(self.environment["device"])
        on_gpu = any(result.problem.device.type == "cuda" for result in self.results)
        return f"{'GPU' if on_gpu else 'CPU'} (model not recorded)"

    @property
    def baseline(self) -> str:
        """Whose time "before" is."""
        return XLA if self.method == "jax" else "PyTorch"

    @property
    def in_totals(self) -> list[Result]:
        """Without what was tuned for JAX, unless that is all there is."""
        return [result for result in self.results if not result.for_jax] or list(self.results)

    @property
    def description(self) -> str:
        """Everything that tells it from another run."""
        rest = (f"{k}={json.dumps(v)}" for k, v in self.environment.items() if k != "device")
        return " ".join([self.device, *rest, f"method={self.method}"]).replace('"', "")


def pytorch_seconds(problem: Problem, trials: Sequence[Trial]) -> float | None:
    # For a fused problem, "pytorch" is a stand-in in a wider type, which no program would run.
    if problem.is_fused:
        return None
    return next((t.seconds for t in trials if t.algorithm == "pytorch" and t.ok), None)


def quotient(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def _shape_of(problem: Problem) -> str:
    """Its description without the direction, dtype and layout, which have their own columns."""
    return str(problem).split(" ", 1)[1].rsplit(", ", 2)[0]


def layer_for(problem: Problem) -> ConvLayer:
    """Stores and logs keep no names or counts, so a layer is named by its shapes."""
    return ConvLayer(
        name=_shape_of(problem),
        input=problem.input,
        weight=problem.weight,
        stride=problem.stride,
        padding=problem.padding,
        dilation=problem.dilation,
        groups=problem.groups,
        transposed=False,
        output_padding=(0,) * problem.rank,
        count=1,
        family=family_of(problem.weight, problem.groups),
        dtype=dtype_name(problem.dtype),
        layout=problem.layout,
        direction=problem.direction,
        bias=problem.bias,
    )


def candidate_name(trial: Trial) -> str:
    name = in_words(trial, settings=True)
    return f"{name}, as {trial.reading}" if isinstance(trial, ReadingTrial) else name


def caveat_note(caveat: str) -> str:
    return f"provisional ({caveat}): {_CAVEATS.get(caveat, '?')}"


def for_jax_note(run: Run) -> str | None:
    if not (count := sum(result.for_jax for result in run.results)):
        return None
    if count < len(run.results):
        return f"Left out: {counted(count, 'problem')} tuned for a JAX program"
    return "All were tuned for a JAX program, whose gain is over XLA: see --environment jax"


def fast_math_note(result: Result) -> str | None:
    if deviation := result.best.deviation:
        name = in_words(result.best)
        return f"{name} is no drop-in ({deviation}), and serves only because it is pinned"
    if (trial := result.with_fast_math) is None:
        return None
    return (
        f"{in_words(trial)} would be {ratio(quotient(result.after, trial.seconds))} faster, "
        f"but is no drop-in ({trial.deviation}); fast_math=True allows it"
    )


@dataclass(frozen=True, slots=True)
class Totals:
    """Times added up, each layer as often as its count says.

    `peer`, `floor` and `tuning_seconds` are None unless every result has one.
    """

    problems: int
    before: float
    after: float
    peer: float | None
    floor: float | None
    mean_gain: float | None
    tuning_seconds: float | None
    without_before: int

    @classmethod
    def of(cls, results: Sequence[Result]) -> Self:
        counts = [result.layer.count for result in results]
        gains = [result.gain for result in results if result.gain]
        tunings = list({result.problem: result.tuning_seconds for result in results}.values())
        return cls(
            problems=len(results),
            before=sum(result.total_before for result in results),
            after=sum(result.total_after for result in results),
            peer=_weighted([result.peer for result in results], counts),
            floor=_weighted([result.floor for result in results], counts),
            mean_gain=statistics.geometric_mean(gains) if gains else None,
            tuning_seconds=_weighted(tunings, [1] * len(tunings)),
            without_before=sum(not result.gain for result in results),
        )

    @property
    def gain(self) -> float | None:
        return quotient(self.before, self.after) if self.without_before < self.problems else None


def by_layer(results: Sequence[Result], most: int) -> list[tuple[str, Totals]]:
    """The `most` layers that took longest before, each over all its rows."""
    groups = defaultdict(list)
    for result in results:
        groups[result.layer.name].append(result)
    totals = [(name, Totals.of(group)) for name, group in groups.items()]
    return sorted(totals, key=lambda named: -named[1].before)[:most]


def _weighted(values: Sequence[float | None], counts: Sequence[int]) -> float | None:
    known = [value * n for value, n in zip(values, counts, strict=True) if value is not None]
    return sum(known) if len(known) == len(values) else None
