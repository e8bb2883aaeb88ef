"""Results, advice and changes as JSON. Times are in seconds."""

from dataclasses import asdict
from typing import Any

from convtune.core.decision import Trial
from convtune.report.advice import Advice, Report, advise
from convtune.report.changes import Changes
from convtune.report.results import ReadingTrial, Result, Totals
from convtune.report.words import in_words

Json = dict[str, Any]


def explanation(report: Report) -> Json:
    has_costs = report.run.method == "trials"
    results = [
        _result(result) | {"candidates": [_trial(t, result, has_costs) for t in result.ranked()]}
        for result in report.run.results
    ]
    return _origin(report) | {"results": results}


def overview(report: Report) -> Json:
    totals = Totals.of(report.run.in_totals)
    return _origin(report) | {
        "totals": asdict(totals) | {"gain": totals.gain},
        "advice": [_advice(advice) for advice in advise(report)],
        "results": [_result(result) for result in report.run.results],
    }


def comparison(changes: Changes) -> Json:
    return {
        "environment": {name: {"old": a, "new": b} for name, (a, b) in changes.environment.items()},
        "mean_speedup": changes.mean_speedup,
        "matched": [
            {"old": _result(c.old), "new": _result(c.new)}
            | {"speedup": c.speedup, "new_winner": c.new_winner}
            for c in changes.matched
        ],
        "only_old": [_result(result) for result in changes.only_old],
        "only_new": [_result(result) for result in changes.only_new],
    }


def trial_json(trial: Trial) -> Json:
    """As tune and check print it."""
    fields = ("algorithm", "ok", "seconds", "host_seconds", "workspace_bytes", "error", "failure")
    return {field: getattr(trial, field) for field in fields} | {
        "failure_kind": None if trial.failure is None else trial.failure.kind,
        "spreads_nan": trial.spreads_nan,
        "deviation": trial.deviation,
        "chain": trial.chain,
        "config": dict(trial.config),
    }


def _origin(report: Report) -> Json:
    return {
        "environment": report.run.environment,
        "method": report.run.method,
        "baseline": report.run.baseline,
        "floors_from": report.rates.origin,
        "missing": report.missing,
    }


def _result(result: Result) -> Json:
    fields = ("name", "family", "count", "direction", "dtype", "layout")
    faster = result.with_fast_math
    return {name: getattr(result.layer, name) for name in fields} | {
        "id": result.id,
        "problem": result.problem.to_json(),
        "jax_call": result.jax_call,
        "for_jax": result.for_jax,
        "winner": result.best.chain,
        "caveat": result.caveat,
        "before": result.before,
        "after": result.after,
        "gain": result.gain,
        "floor": result.floor,
        "with_fast_math": faster and {"winner": faster.chain, "after": faster.seconds},
    }


def _trial(trial: Trial, result: Result, has_costs: bool) -> Json:
    costs = ("host_seconds", "workspace_bytes")
    return {
        "algorithm": trial.algorithm,
        "config": dict(trial.config),
        "chain": trial.chain,
        "words": in_words(trial),
        "reading": trial.reading if isinstance(trial, ReadingTrial) else None,
        "winner": trial == result.best,
        "seconds": trial.seconds,
        **{name: getattr(trial, name) if has_costs else None for name in costs},
        "over_floor": result.over_floor(trial),
        "error": trial.error,
        "failure": trial.failure,
        "failure_kind": None if trial.failure is None else trial.failure.kind,
        "spreads_nan": trial.spreads_nan,
        "deviation": trial.deviation,
    }


def _advice(advice: Advice) -> Json:
    fields = ("topic", "value", "saving", "now", "then", "eligible")
    covered = [result.label for result in advice.covered]
    return {name: getattr(advice, name) for name in fields} | {"covered": covered}
