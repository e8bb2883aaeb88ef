"""Collects the results that explain and report show: from earlier runs, or by tuning."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

import convtune
from convtune.cli.batch import label, work_through
from convtune.cli.flags import SHAPE_FLAGS
from convtune.cli.memory import check_fits
from convtune.cli.options import device_of, entries_of, selection_of, settings_of
from convtune.cli.output import ExitCode, print_message, warnings_as_messages
from convtune.cli.parser import UsageError
from convtune.core.arguments import resolve_device
from convtune.core.errors import ConvtuneError
from convtune.core.hardware import hardware_of
from convtune.core.problem import Problem
from convtune.core.settings import Settings
from convtune.formats.selection import LayerProblem
from convtune.report.advice import Report, in_other_layout
from convtune.report.results import InvalidSource, Result, Run
from convtune.report.roofline import Rates, rates_of, stated_rates
from convtune.report.sources import choose_run, nothing_in, read_runs
from convtune.report.words import duration, printable
from convtune.runtime.autotuner import Autotuner
from convtune.store.folder import Store
from convtune.store.key import Key


def gather(
    options: Namespace, most: int | None = None, both_layouts: bool = False
) -> tuple[Report, int]:
    """The report and the exit code. It refuses to tune more than `most` problems."""
    settings, stated = Settings.of(**settings_of(options)), _stated_rates(options)
    if len(wanted := options.environment or [None]) > 1:
        raise UsageError("--environment can be given twice only with explain --compare")
    lacks_gpu = resolve_device(options.device).type == "cuda" and not torch.cuda.is_available()
    may_tune = not (options.sources or options.environment or _id(options) or lacks_gpu)
    if may_tune and names_a_workload(options):
        device = device_of(options)
        entries = entries_of(options, device)
        _check_count([entry.layer.name for entry in entries], most)
        rates = stated or Rates("device", hardware_of(device))
        return _tuned(entries, options, rates, both_layouts)
    if both_layouts:
        raise UsageError("--both-layouts tunes, so it needs a workload, its device and no --from")
    if not (options.sources or os.path.lexists(settings.cache_dir)):
        raise nothing_in(settings.cache_dir)
    return recorded(options, options.sources or [settings.cache_dir], wanted[0]), ExitCode.OK


def recorded(options: Namespace, paths: Sequence[Path], environment: str | None) -> Report:
    """What the flags select from these sources."""
    with warnings_as_messages():
        runs = read_runs([path.expanduser() for path in paths])
        if options.device is not None:
            kind = resolve_device(options.device).type
            if not (runs := [run for run in runs if run.results[0].problem.device.type == kind]):
                raise InvalidSource(f"{_joined(paths)} holds no results for device {kind}")
        if (wanted := _id(options)) and not (runs := _with_id(runs, wanted)):
            raise InvalidSource(
                f"no result in {_joined(paths)} has the id {wanted!r}; "
                "without --id, the costliest are listed with their ids"
            )
        run = choose_run(runs, environment)
    rates = _stated_rates(options) or rates_of(run)
    if not names_a_workload(options):
        if options.batch or options.image_size or options.dim:
            print_message(
                "--batch, --image-size and --dim need a WORKLOAD, and are ignored without one"
            )
        return Report.of_selection(run, rates, replace(selection_of(options), bias=None))
    entries = entries_of(options, run.results[0].problem.device)
    report = Report.of_workload(run, rates, entries)
    if _id(options):  # The workload's other problems were not asked for.
        report = replace(report, missing=())
    if not report.run.results:
        held = sorted({f"{r.layer.dtype} {r.layer.layout}" for r in run.results})
        raise InvalidSource(
            f"{_joined(paths)} holds no result for {label(entries[0])}, or any other problem "
            f"selected; its results for {run.device} are in {', '.join(held)}"
        )
    return report


def _id(options: Namespace) -> str | None:
    return vars(options).get("id")  # Only explain has the flag.


def _with_id(runs: Sequence[Run], start: str) -> list[Run]:
    kept = [tuple(r for r in run.results if (r.id or "").startswith(start)) for run in runs]
    return [replace(run, results=found) for run, found in zip(runs, kept, strict=True) if found]


def names_a_workload(options: Namespace) -> bool:
    return any(getattr(options, name) for name in ("workloads", *SHAPE_FLAGS))


def _tuned(
    entries: Sequence[LayerProblem], options: Namespace, rates: Rates, both_layouts: bool
) -> tuple[Report, int]:
    flags = settings_of(options)
    settings = Settings.of(**flags)
    found: dict[Problem, Result] = {}

    def key_of(problem: Problem) -> Key:
        return Autotuner.of(problem.device, settings).key_of(problem)

    def tune(entry: LayerProblem) -> Result:
        check_fits(entry.problem)
        decision = convtune.tune(entry.problem, verbose=False, **flags)
        found[entry.problem] = replace(Result.of(decision), id=key_of(entry.problem).path.stem)
        return found[entry.problem]

    def look_up(problem: Problem) -> Result | None:
        if problem in found:
            return found[problem]
        decision = Store(settings.cache_dir).load(key_of(problem), problem)
        return None if decision is None else Result.of(decision)

    # Tuned only so that the advice can look them up. They stay out of the results.
    twins = [
        LayerProblem(replace(entry.layer, layout=twin.layout), twin)
        for entry in entries
        if both_layouts and (twin := in_other_layout(entry.problem))
    ]
    batch = work_through(
        [*entries, *twins], tune, lambda r: f"{r.best.algorithm}, {duration(r.after)}"
    )
    results = tuple(
        rates.with_floor(replace(found[entry.problem], layer=entry.layer))
        for entry in entries
        if entry.problem in found
    )
    if not results and batch.interrupted:
        raise KeyboardInterrupt
    if not results:
        raise ConvtuneError(printable(batch.failure_lines()[0]))
    key = key_of(results[0].problem)
    missing = tuple(label(entry) for entry in entries if entry.problem not in found)
    run = Run(key.environment | key.limits, "trials", results)
    return Report(run, rates, look_up, missing), batch.exit_code


def _stated_rates(options: Namespace) -> Rates | None:
    tensor, scalar, bandwidth = options.peak_tflops, options.float32_tflops, options.bandwidth
    if not (tensor or scalar or bandwidth):
        return None
    if not (bandwidth and (tensor or scalar)):
        raise UsageError("a floor needs --bandwidth, and --peak-tflops or --float32-tflops")
    return stated_rates(tensor or 0.0, scalar or 0.0, bandwidth)


def _check_count(names: Sequence[str], most: int | None) -> None:
    if most is not None and len(names) > most:
        examples = "; ".join(list(dict.fromkeys(names))[:3])
        raise UsageError(
            f"at most {most} problems can be explained at once, and {len(names)} are selected: "
            f"narrow them with --name (such as {examples}), --direction, --dtype or --layout"
        )


def _joined(paths: Sequence[Path]) -> str:
    return " with ".join(map(str, paths))
