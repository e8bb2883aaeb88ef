"""Reads stores, logs and printed results into runs. None of it needs their device."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from convtune.core.decision import Failure, PlanSpec, Trial
from convtune.core.errors import ConvtuneWarning, Unsupported, summary
from convtune.core.files import decode_text
from convtune.core.problem import Problem
from convtune.log.reader import read_log
from convtune.log.values import InvalidLog, LogResult
from convtune.report.results import InvalidSource, Method, Result, Run, layer_for, pytorch_seconds
from convtune.report.verdicts import reading_identity, tuned_readings, verdict_result
from convtune.report.words import counted
from convtune.store import listing
from convtune.store.key import Key, digest
from convtune.store.record import amount, field, optional, problem_of, trial_of

_MOST_LISTED = 8

_RunKey = tuple[str, Method]  # The environment as JSON, and the method.

_Measurement = tuple[dict[str, Any], Method, Result]

_DAMAGE = (ValueError, TypeError, RecursionError)


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """PyTorch's runs, then JAX's, each newest first. Of two like results, the later is kept."""
    results: defaultdict[_RunKey, dict[object, Result]] = defaultdict(dict)
    times: defaultdict[_RunKey, float] = defaultdict(float)
    environments: dict[_RunKey, dict[str, Any]] = {}
    for path in paths:
        try:
            found = list(_read(path))
        except OSError as error:
            raise InvalidSource(f"{path} cannot be read: {error.strerror}") from None
        if not found:
            raise nothing_in(path)
        for time, (environment, method, result) in found:
            run = json.dumps(environment, sort_keys=True), method
            results[run][result.layer, result.identity] = result
            times[run] = max(times[run], time)
            environments.pop(run, None)  # Keeps the runs in the order of their last results.
            environments[run] = environment
    # The lines of one file share its time, and then the run that was written last is the newest.
    runs = [
        Run(environment, run[1], tuple(results[run].values()), times[run])
        for run, environment in reversed(environments.items())
    ]
    return sorted(runs, key=lambda run: (_only_serves_jax(run), run.method == "jax", -run.time))


def nothing_in(path: Path) -> InvalidSource:
    return InvalidSource(
        f"{path} holds no results yet. Tune your program with `convtune run SCRIPT [ARGS...]`, "
        "or try a built-in workload with `convtune tune small`."
    )


def _only_serves_jax(run: Run) -> bool:
    return all(result.for_jax for result in run.results)


def choose_run(runs: Sequence[Run], wanted: str | None) -> Run:
    """The first whose description has every wanted word. Warns of those that it passes over."""
    words = (wanted or "").lower().split()
    matching = [run for run in runs if all(word in run.description.lower() for word in words)]
    if not matching:
        listed = "; ".join(run.description for run in runs[:_MOST_LISTED])
        raise InvalidSource(f"no environment has {wanted!r}; those to choose from are: {listed}")
    chosen, *others = matching
    if chosen.method != "jax" and (of_jax := [run for run in others if run.method == "jax"]):
        message = (
            "PyTorch's results are shown. There are also results for "
            f"{counted(len(of_jax[0].results), 'JAX convolution')}, which `--environment jax` "
            "compares with XLA."
        )
        warnings.warn(message, ConvtuneWarning, stacklevel=2)
    kind = chosen.baseline, _only_serves_jax(chosen)
    if others := [run for run in others if (run.baseline, _only_serves_jax(run)) == kind]:
        listed = "; ".join(_difference(run, chosen) for run in others[:_MOST_LISTED])
        message = (
            f"the results are from {len(others) + 1} environments, and only the newest is shown; "
            f"--environment chooses among the others: {listed}"
        )
        warnings.warn(message, ConvtuneWarning, stacklevel=2)
    return chosen


def _difference(run: Run, chosen: Run) -> str:
    shared = chosen.description.split()
    return " ".join(w for w in run.description.split() if w not in shared) or run.description


def _read(path: Path) -> Iterator[tuple[float, _Measurement]]:
    if path.is_dir():
        yield from _read_store(path)
        return
    text, time = decode_text(path.read_bytes()).lstrip(), path.stat().st_mtime
    if text.startswith("{"):
        yield from ((time, found) for found in _read_printed(text.encode(), str(path)))
        return
    try:
        yield from _read_log(path)
    except InvalidLog as error:
        raise InvalidSource(f"{error}; nor is it a store, or JSON from tune or bench") from None


def _read_store(path: Path) -> Iterator[tuple[float, _Measurement]]:
    unreadable = []
    readings: set[str] = set()
    for entry in [*listing.verdict_entries(path), *listing.entries(path)]:
        if (key := entry.key) is None:
            unreadable.append(f"{entry.path}: {entry.unreadable}")
            continue
        time, environment = entry.path.stat().st_mtime, key.environment | key.limits
        if entry.verdict is not None:
            readings.update(tuned_readings(key, entry.verdict))
            try:
                yield time, (environment, "jax", verdict_result(key, entry.verdict))
            except (*_DAMAGE, KeyError, Unsupported) as error:
                unreadable.append(f"{entry.path}: {summary(error)}")
        elif (decision := entry.decision) is not None and not entry.inner:
            for_jax = reading_identity(key, str(decision.problem)) in readings
            result = replace(Result.of(decision), id=key.path.stem, for_jax=for_jax)
            yield time, (environment, "trials", result)
    _warn_of(unreadable, path)


def _read_log(path: Path) -> Iterator[tuple[float, _Measurement]]:
    unreadable = []
    records = read_log(path)
    for record in records:
        if record.time is None:
            unreadable.append(f"{record.schema} wrote it, and it states no problem of convtune's")
            continue
        try:
            problem = problem_of(_plain(record.problem))
            if record.best is None or not record.best.ok:
                raise ValueError("it has no winner")
        except ValueError as error:
            unreadable.append(str(error))
            continue
        trials, lean = tuple(map(_logged_trial, record.results)), record.best_no_workspace
        result = Result(
            layer=layer_for(problem),
            problem=problem,
            best=_logged_trial(record.best),
            trials=trials,
            before=pytorch_seconds(problem, trials),
            tuning_seconds=record.tuning_seconds,
            best_no_workspace=None if lean is None else _logged_trial(lean),
            caveat=record.caveat,
            id=Key(
                environment={}, limits=_plain(record.limits), problem=problem.to_json()
            ).path.stem,
        )
        environment = _plain(record.environment) | _plain(record.limits)
        yield record.time.timestamp(), (environment, "trials", result)
    if records and len(unreadable) == len(records):
        raise InvalidSource(f"no record of {path} can be shown; the first: {unreadable[0]}")
    _warn_of(unreadable, path)


def _warn_of(reasons: Sequence[str], path: Path) -> None:
    if reasons:
        message = f"{path}: left out {len(reasons)} that cannot be read (the first: {reasons[0]})"
        warnings.warn(message, ConvtuneWarning, stacklevel=2)


def _logged_trial(result: LogResult) -> Trial:
    kind: Any = result.failure_kind or "wrong"
    return Trial(
        algorithm=result.algorithm,
        config=dict(result.config),
        seconds=result.seconds if result.ok else None,
        host_seconds=result.host_seconds,
        workspace_bytes=result.workspace_bytes,
        error=result.error,
        failure=None if result.failure is None else Failure(result.failure, kind),
        children=PlanSpec.parse_children(result.algorithm, result.inner),
        deviation=result.deviation,
    )


def _plain(value: Any) -> Any:
    """Frozen JSON as a store has it, so that the two compare equal."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _read_printed(data: bytes, source: str) -> Iterator[_Measurement]:
    """The JSON of `tune` and `bench`, or the lines of `bench --output`.

    Yields each result with its environment. Failed and damaged ones are left out, with a warning.
    """
    environment, items = _items(data)
    reasons, failed = [], 0
    for place, item in items.items():
        try:
            item = json.loads(item) if isinstance(item, bytes) else item
            if isinstance(item, dict) and "failure" in item:
                failed += 1
            else:
                method, result = _printed_result(item)
                # One file of bench can hold several runs, so each result states its own setup.
                setup = optional(item, "setup", dict)
                identity = digest([result.layer.name, result.problem.to_json()])
                yield setup or environment, method, replace(result, id=identity)
        except _DAMAGE as error:
            reasons.append(f"{place}: {summary(error).removeprefix('ValueError: ')}")
    if reasons and len(reasons) == len(items):
        raise InvalidSource(f"{source} is not the JSON of tune or bench: {reasons[0]}")
    skipped = [f"{len(reasons)} that cannot be read (the first, {reasons[0]})"] if reasons else []
    skipped += [f"{failed} that failed when run"] if failed else []
    if skipped:
        message = f"{source}: of {len(items)} results, left out {' and '.join(skipped)}"
        warnings.warn(message, ConvtuneWarning, stacklevel=2)


def _items(data: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The environment, and each result under its place in the file. Lines are left unparsed."""
    try:
        document = json.loads(data)
        results = [*field(document, "results", list), *(document.get("failures") or ())]
    except _DAMAGE:
        lines = enumerate(data.splitlines(), 1)
        return {}, {f"line {number}": line for number, line in lines if line.strip()}
    environment = document.get("environment")
    if not isinstance(environment, dict):
        environment = {"device": document["device"]} if "device" in document else {}
    return environment, {f"result {number}": item for number, item in enumerate(results, 1)}


def _printed_result(item: Any) -> tuple[Method, Result]:
    problem = problem_of(field(item, "problem", dict))
    if not 1 <= (count := field(item, "count", int)) < 2**63:
        raise ValueError(f"'count' must be at least 1 and under 2**63, got {count!r:.40}")
    names: dict[str, Any] = {n: field(item, n, str) for n in ("name", "family", "direction")}
    layer = replace(layer_for(problem), count=count, layout=field(item, "layout", str), **names)
    if "convtune" in item:
        return "bench", replace(_benched(item, problem), layer=layer)
    trials = tuple(map(_printed_trial, field(item, "trials", list)))
    if not (best := _printed_trial(item.get("best"))).ok:
        raise ValueError("its winner did not pass")
    lean = _printed_trial(item["best_no_workspace"]) if item.get("best_no_workspace") else None
    # What was stored already is printed with a tuning time of 0.
    tuning = None if item.get("stored") else amount(item, "tuning_seconds", float)
    before = pytorch_seconds(problem, trials)
    caveat = optional(item, "caveat", str)
    return "trials", Result(layer, problem, best, trials, before, tuning, lean, caveat=caveat)


def _benched(item: dict[str, Any], problem: Problem) -> Result:
    default, peer, ours = (
        amount(item.get(side), "device_seconds", float)
        for side in ("default", "benchmark", "convtune")
    )
    winner = Trial.of(PlanSpec.parse(field(item, "winner", str)))
    best = replace(winner, seconds=ours, error=optional(item, "error", float))
    theirs = (Trial("PyTorch's default", {}, default), Trial("cudnn.benchmark=True", {}, peer))
    return Result(
        layer=layer_for(problem),
        problem=problem,
        best=best,
        trials=(best, *theirs),
        before=default,
        tuning_seconds=amount(item, "tuning_seconds", float),
        peer=peer,
        floor=amount(item, "floor_seconds", float) or None,
    )


def _printed_trial(item: Any) -> Trial:
    failure = None
    if (message := optional(item, "failure", str)) is not None:
        # Without a recorded kind, all that is known is that it is out.
        kind: Any = optional(item, "failure_kind", str) or "out"
        failure = Failure(message, kind)
    return trial_of(item, failure, field(item, "chain", str).partition(", then ")[2] or None)
