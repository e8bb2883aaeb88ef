"""convtune tune: tunes a workload and stores the decisions."""

import statistics
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import convtune
from convtune.cli.batch import Batch, work_through
from convtune.cli.labels import label_columns, record, without_configs
from convtune.cli.memory import check_fits
from convtune.cli.options import device_of, entries_of, settings_of
from convtune.cli.output import print_json, print_line, print_table
from convtune.cli.words import counted, duration, ratio, size
from convtune.decision import Decision, Trial
from convtune.formats.selection import Entry
from convtune.hardware import hardware_of
from convtune.settings import Settings


@dataclass(frozen=True, slots=True)
class _Tuned:
    decision: Decision
    stored: bool  # The decision was there already.

    @property
    def seconds(self) -> float:
        return self.decision.best.seconds or 0.0

    @property
    def pytorch_seconds(self) -> float | None:
        own = (t for t in self.decision.trials if t.algorithm == "pytorch" and t.ok)
        return next((trial.seconds for trial in own), None)

    @property
    def gain(self) -> float | None:
        return (
            self.pytorch_seconds / self.seconds if self.pytorch_seconds and self.seconds else None
        )

    @property
    def tuning_seconds(self) -> float:
        return 0.0 if self.stored else self.decision.tuning_seconds


def execute(options: Namespace) -> int:
    flags = settings_of(options)
    store = str(Settings.of(**flags).cache_dir)
    device = device_of(options)

    def tune(entry: Entry) -> _Tuned:
        check_fits(entry.problem)
        before = convtune.stats().problems_tuned
        decision = convtune.tune(entry.problem, verbose=False, **flags)
        return _Tuned(decision, stored=convtune.stats().problems_tuned == before)

    batch = work_through(entries_of(options, device), tune, _describe)
    device_name = hardware_of(device).name
    if options.json:
        results = [record(entry) | _result_json(tuned) for entry, tuned in batch.done]
        document = {"device": device_name, "cache_dir": store, "results": results}
        print_json(document | batch.mishaps_json() | {"summary": _summary(batch)})
        return batch.exit_code
    if batch.done:
        _print_results(batch, device_name)
        _print_summary(batch)
        print_line(f"Decisions are stored in {store}")
    for line in batch.mishap_lines():
        print_line(line)
    return batch.exit_code


def _describe(tuned: _Tuned) -> str:
    origin = "stored" if tuned.stored else f"tuned in {duration(tuned.tuning_seconds)}"
    return f"{tuned.decision.best.algorithm}, {duration(tuned.seconds)} ({origin})"


def _summary(batch: Batch[_Tuned]) -> dict[str, Any]:
    results = [tuned for _, tuned in batch.done]
    compared = [(entry.layer.count, tuned) for entry, tuned in batch.done if tuned.gain]
    gains = [tuned.gain for tuned in results if tuned.gain]
    return {
        "problems": len(results),
        "tuned": sum(not tuned.stored for tuned in results),
        "stored": sum(tuned.stored for tuned in results),
        "failed": len(batch.failed),
        "tuning_seconds": sum(tuned.tuning_seconds for tuned in results),
        "gain": statistics.geometric_mean(gains) if gains else None,
        "seconds": sum(count * tuned.seconds for count, tuned in compared),
        "pytorch_seconds": sum(count * (tuned.pytorch_seconds or 0) for count, tuned in compared),
    }


def _result_json(tuned: _Tuned) -> dict[str, Any]:
    best, frugal = tuned.decision.best, tuned.decision.best_no_workspace
    return {
        "best": _trial_json(best),
        "best_no_workspace": frugal and _trial_json(frugal),
        "pytorch_seconds": tuned.pytorch_seconds,
        "gain": tuned.gain,
        "stored": tuned.stored,
        "tuning_seconds": tuned.tuning_seconds,
        "trials": [_trial_json(trial) for trial in tuned.decision.trials],
    }


def _trial_json(trial: Trial) -> dict[str, Any]:
    fields = (
        "algorithm",
        "ok",
        "seconds",
        "host_seconds",
        "workspace_bytes",
        "error",
        "failure",
        "chain",
    )
    return {field: getattr(trial, field) for field in fields} | {"config": dict(trial.config)}


def _print_results(batch: Batch[_Tuned], device_name: str) -> None:
    labels, shared = label_columns([entry for entry, _ in batch.done])
    results = [tuned for _, tuned in batch.done]
    print_line(", ".join([device_name, *shared]))
    print_line()
    print_table(
        labels | {"winner": [without_configs(tuned.decision.best.chain) for tuned in results]},
        {
            "time": [duration(tuned.seconds) for tuned in results],
            "workspace": [size(tuned.decision.best.workspace_bytes) for tuned in results],
            "gain": [ratio(tuned.gain) for tuned in results],
            "tuning": ["stored" if t.stored else duration(t.tuning_seconds) for t in results],
        },
    )
    print_line()


def _print_summary(batch: Batch[_Tuned]) -> None:
    summary = _summary(batch)
    print_line(
        f"{counted(summary['problems'], 'problem')}: {summary['tuned']} tuned in "
        f"{summary['tuning_seconds']:.1f} s, {summary['stored']} already stored."
    )
    if summary["gain"]:
        print_line(
            f"Gain over PyTorch: {ratio(summary['gain'])} (geometric mean). All layers together: "
            f"{duration(summary['pytorch_seconds'])} -> {duration(summary['seconds'])}."
        )
