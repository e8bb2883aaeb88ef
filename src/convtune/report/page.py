"""Fills in the page. Everything is escaped, and no data reaches its script or its style sheet."""

import base64
import hashlib
from importlib import resources
from typing import Any

import jinja2

from convtune.report import words
from convtune.report.advice import Report, advise, in_other_layout
from convtune.report.results import (
    Totals,
    by_layer,
    candidate_name,
    caveat_note,
    fast_math_note,
    for_jax_note,
)
from convtune.report.roofline import roofline
from convtune.report.words import in_words
from convtune.version import __version__

_MOST_BARS = 12
_MOST_GAPS = 3
_FILTERS: dict[str, Any] = {
    "candidate_name": candidate_name,
    "caveat_note": caveat_note,
    "counted": words.counted,
    "duration": words.duration,
    "fast_math_note": fast_math_note,
    "figure": words.figure,
    "for_jax_note": for_jax_note,
    "in_words": in_words,
    "printable": words.printable,
    "ratio": words.ratio,
    "size": words.size,
}


def fill(template: str, **values: object) -> str:
    jinja = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    jinja.filters |= _FILTERS
    page = jinja.get_template(template)
    return page.render(version=__version__, style=_asset("page.css"), **values)


def render(report: Report, title: str) -> str:
    results = sorted(report.run.in_totals, key=lambda result: -result.total_before)
    above_floor = [result for result in results if result.floor and result.after > result.floor]
    above_floor.sort(key=lambda r: r.layer.count * (r.after - (r.floor or 0)), reverse=True)
    has_other_layout = any(in_other_layout(result.problem) for result in results)
    script = _asset("page.js")
    return fill(
        "page.html",
        title=title,
        run=report.run,
        rates=report.rates,
        missing=report.missing,
        results=results,
        totals=Totals.of(results),
        layers=by_layer(results, _MOST_BARS),
        plot=roofline(results, report.rates),
        advice=advise(report),
        has_other_layout=has_other_layout and report.run.method != "jax",
        gaps=above_floor[:_MOST_GAPS],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _printable(value: Any) -> Any:
    # Markup, which macros return, is a subclass and has been through here already.
    return words.printable(value) if type(value) is str else value


def _asset(name: str) -> str:
    return (resources.files("convtune.report") / name).read_text(encoding="utf-8")
