"""What a comparison found, and the same as text, JSON and a page."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from convtune.comparison.profile import Kind
from convtune.report import page
from convtune.report.words import counted, duration, printable, ratio

FEWEST_ROUNDS = 3
_SMALLEST_CHANGE = 0.02
_TELLING_ROUNDS = 5
_KINDS: Mapping[Kind, str] = {
    "convolution": "convolution",
    "norm": "norm",
    "pointwise": "pointwise, pooling and sums",
    "copies": "copies",
    "products": "matrix products and attention",
    "host": "waiting for the host",
}


@dataclass(frozen=True)
class Times:
    """Seconds a step, one for each round."""

    rounds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> tuple[float, float]:
        """The middle half. Of three rounds, that is all."""
        low, _, high = statistics.quantiles(self.rounds, n=4)
        return low, high

    def differs_from(self, other: "Times") -> bool:
        faster, slower = sorted((self, other), key=lambda times: times.median)
        is_apart = faster.spread[1] < slower.spread[0]
        if len(self.rounds) < _TELLING_ROUNDS:  # One time in ten, three rounds part by chance.
            widths = sum(high - low for low, high in (faster.spread, slower.spread))
            is_apart = slower.median - faster.median >= widths
        return is_apart and slower.median >= faster.median * (1 + _SMALLEST_CHANGE)


@dataclass(frozen=True)
class LayerCost:
    """Layers of one shape together, with their gradients. `after` is None if fusion changed it."""

    names: tuple[str, ...]
    shape: str
    count: float
    before: float
    after: float | None


@dataclass(frozen=True)
class Leftover:
    """Work that convtune left as it was."""

    what: str
    seconds: float
    why: str


class Table(NamedTuple):
    """The first row has the titles. `numbers` are the columns that line up on the right."""

    rows: Sequence[Sequence[str]]
    numbers: Sequence[int]

    def __str__(self) -> str:
        rows = [list(map(printable, row)) for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligned = [str.rjust if i in self.numbers else str.ljust for i in range(len(widths))]
        cells = (zip(aligned, row, widths, strict=True) for row in rows)
        return "\n".join("  ".join(f(cell, n) for f, cell, n in row).rstrip() for row in cells)


@dataclass(frozen=True, repr=False)
class Comparison:
    """`speedup` is exactly 1 unless a difference stands out from the noise."""

    speedup: float
    device: str
    method: str
    before: Times
    after: Times
    problems_tuned: int
    tuning_seconds: float
    shares: Mapping[Kind, float]
    shares_after: Mapping[Kind, float]
    layers: Sequence[LayerCost]
    bypassed: Sequence[Leftover]
    unfused: Sequence[Leftover]
    advice: Sequence[str]
    notes: Sequence[str]

    @property
    def convolution_share(self) -> float:
        return self.shares["convolution"]

    @property
    def repaid_after(self) -> int | None:
        """In steps. None without a gain."""
        if self.speedup <= 1:
            return None
        return math.ceil(self.tuning_seconds / (self.before.median - self.after.median))

    @property
    def verdict(self) -> str:
        if self.speedup == 1:
            return "No gain is claimed: any difference is within the noise."
        if self.speedup > 1:
            return f"A step is {ratio(self.speedup)} as fast with convtune."
        return f"No gain: a step takes {ratio(1 / self.speedup)} as long with convtune."

    @property
    def tuning(self) -> str:
        if not self.problems_tuned:
            return "Nothing needed tuning."
        text = f"Tuning {counted(self.problems_tuned, 'problem')} took "
        text += f"{duration(self.tuning_seconds)}, once"
        steps = self.repaid_after
        return f"{text}." if steps is None else f"{text}, which {counted(steps, 'step')} repay."

    def tables(self, most_rows: int | None = None) -> list[Table]:
        sides = (self.before, self.after)
        step = [
            ["", "without", "with convtune"],
            ["step", *(duration(side.median) for side in sides)],
            ["middle half of the rounds", *(" to ".join(map(duration, s.spread)) for s in sides)],
            *(
                [n, f"{self.shares[k]:.0%}", f"{self.shares_after[k]:.0%}"]
                for k, n in _KINDS.items()
            ),
        ]
        layers = [
            [
                first_of(each.names),
                each.shape,
                f"{each.count:.3g}",
                duration(each.before),
                "fused" if each.after is None else duration(each.after),
            ]
            for each in self.layers[:most_rows]
        ]
        titles = ["costliest layers", "input * weight", "count", "without", "with"]
        tables = [Table(step, (1, 2)), Table([titles, *layers], (2, 3, 4))]
        for title, found in (
            ("bypassed convtune", self.bypassed),
            ("stayed unfused", self.unfused),
        ):
            rows = [[each.what, duration(each.seconds), each.why] for each in found[:most_rows]]
            tables.append(Table([[title, "time", "why"], *rows], (1,)))
        return [table for table in tables if table.rows[1:]]

    def __str__(self) -> str:
        head = [
            f"{self.verdict} {self.tuning}",
            f"On the {self.device}. {self.method}",
            *self.notes,
        ]
        advice = ["What to try next:", *(f"- {line}" for line in self.advice)]
        parts = ["\n".join(map(printable, head)), *map(str, self.tables(5)), "\n".join(advice)]
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        share = self.convolution_share
        return f"Comparison(speedup={self.speedup:.2f}, convolution_share={share:.2f})"

    def to_dict(self) -> dict[str, Any]:
        """For JSON. Times are in seconds."""
        times = {
            name: {"median": side.median, "spread": side.spread, "rounds": side.rounds}
            for name, side in (("before", self.before), ("after", self.after))
        }
        derived = {"convolution_share": self.convolution_share, "repaid_after": self.repaid_after}
        return asdict(self) | times | derived

    def to_html(self, title: str = "Comparison") -> str:
        """One page that needs no other file."""
        return page.fill("comparison.html", title=title, comparison=self, kinds=_KINDS)


def first_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - 1} more" if names[1:] else ""
    return names[0] + more if names else "(no module)"
