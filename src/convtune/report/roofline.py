"""The geometry of the roofline plot, in the units of its SVG. Both axes are logarithmic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from convtune.report.rates import Rates
from convtune.report.results import Result

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 548, 14, 336
_MARGIN = 0.15  # Decades beyond the outermost points.
_TERA = 1e12
_SHORTEST = 1e-12  # Keeps the axes finite, whatever a file says.


@dataclass(frozen=True, slots=True)
class Scale:
    """From the decades `low` to `high`, onto the coordinates `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> Self:
        low, high = math.log10(min(values)) - _MARGIN, math.log10(max(values)) + _MARGIN
        more = max(1 - (high - low), 0) / 2  # A whole decade always has ticks.
        return cls(low - more, high + more, start, end)

    def at(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        steps = (1, 3) if self.high - self.low < 4 else (1,)
        decades = range(math.floor(self.low), math.ceil(self.high) + 1)
        values = [step * 10.0**decade for decade in decades for step in steps]
        return [(self.at(v), f"{v:g}") for v in values if self.low <= math.log10(v) <= self.high]


class Point(NamedTuple):
    row: int
    result: Result
    x: float
    after: float
    before: float | None
    radius: float


class Roof(NamedTuple):
    precision: str
    tflops: float
    corners: list[tuple[float, float]]


@dataclass(frozen=True)
class Roofline:
    x: Scale
    y: Scale
    points: list[Point]
    roofs: list[Roof]
    terabytes: float


def roofline(results: Sequence[Result], rates: Rates) -> Roofline | None:
    """None if nothing took measurable time. The points need no rates; only the roofs do."""
    if not (timed := [(i, result) for i, result in enumerate(results) if result.after]):
        return None
    bandwidth, peaks = rates.roofs(results)
    terabytes, peaks = bandwidth / _TERA, {name: peak / _TERA for name, peak in peaks.items()}
    ridges = [peak / terabytes for peak in peaks.values()]
    x = Scale.around([*(_intensity(r) for _, r in timed), *ridges], _LEFT, _RIGHT)
    heights = [_tflops(r, seconds) for _, r in timed for seconds in (r.before, r.after) if seconds]
    y = Scale.around([*heights, *peaks.values()], _BOTTOM, _TOP)
    longest = max(result.total_after for _, result in timed)
    points = [
        Point(
            row=row,
            result=result,
            x=x.at(_intensity(result)),
            after=y.at(_tflops(result, result.after)),
            before=y.at(_tflops(result, result.before)) if result.before else None,
            radius=round(2.5 + 4 * math.sqrt(result.total_after / longest), 1),
        )
        for row, result in timed
    ]
    roofs = []
    for name, peak in sorted(peaks.items(), key=lambda named: named[1]):
        foot = min(max(10**x.low, 10**y.low / terabytes), peak / terabytes)
        corners = [(foot, foot * terabytes), (peak / terabytes, peak), (10**x.high, peak)]
        roofs.append(Roof(name, peak, [(x.at(across), y.at(up)) for across, up in corners]))
    return Roofline(x, y, points, roofs, terabytes)


def _intensity(result: Result) -> float:
    return result.problem.operations / result.problem.bytes_touched


def _tflops(result: Result, seconds: float) -> float:
    return result.problem.operations / max(seconds, _SHORTEST) / _TERA
