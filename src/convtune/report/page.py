"""Fills in the page. Everything is escaped, and no data reaches its script or its style sheet."""

import base64
import hashlib
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any

import jinja2

from convtune.report.advice import advise, in_other_layout
from convtune.report.chains import in_words
from convtune.report.findings import Findings
from convtune.report.results import shape_of
from convtune.report.roofline import roofline
from convtune.report.totals import Totals, by_layer
from convtune.version import __version__

_MOST_BARS = 12
_MOST_GAPS = 3


def render(findings: Findings, title: str, wording: Mapping[str, Callable[..., str]]) -> str:
    """`wording` has the functions of cli/words.py, so that the page reads as the tables do."""

    def readable(value: Any) -> Any:
        # Markup, which macros return, is a subclass and has been through here already.
        return wording["printable"](value) if type(value) is str else value

    jinja = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=readable,
    )
    jinja.filters |= {**wording, "in_words": in_words, "shape": shape_of}
    results = sorted(findings.run.results, key=lambda result: -result.total_before)
    floored = [result for result in results if result.floor and result.after > result.floor]
    floored.sort(key=lambda r: r.layer.count * ((r.floor or 0) - r.after))
    script = _asset("page.js")
    return jinja.from_string(_asset("page.html")).render(
        title=title,
        version=__version__,
        run=findings.run,
        rates=findings.rates,
        missing=findings.missing,
        results=results,
        totals=Totals.of(results),
        layers=by_layer(results, _MOST_BARS),
        plot=roofline(results, findings.rates),
        advice=advise(findings),
        has_other_layout=any(in_other_layout(result.problem) for result in results),
        gaps=floored[:_MOST_GAPS],
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (resources.files("convtune.report") / name).read_text(encoding="utf-8")
