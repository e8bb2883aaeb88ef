"""convtune bench: times convtune beside PyTorch's two modes and the floor.

With --output it keeps a journal: a line of JSON a problem, from which a rerun resumes.
"""

import contextlib
import json
import tempfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO, get_args

from convtune.backends.registry import all_algorithms
from convtune.bench.contender import Role
from convtune.bench.session import Bench, Comparison, Measurement, Summary, summarize
from convtune.cli.batch import (
    PROBLEM_FAILURES,
    Batch,
    entry_json,
    label_columns,
    reason_for,
    without_configs,
    work_through,
)
from convtune.cli.memory import check_fits
from convtune.cli.options import check_not_an_input, device_of, entries_of, settings_of
from convtune.cli.output import json_text, print_json, print_line, print_table
from convtune.cli.parser import UsageError
from convtune.core.errors import Unsupported
from convtune.core.hardware import hardware_of
from convtune.core.settings import Settings
from convtune.formats.selection import LayerProblem
from convtune.formats.workloads import builtin_names
from convtune.report.words import counted, duration, figure, ratio
from convtune.store.key import environment_of, sources_of

_ALL = "all"
_TIMED_SETTINGS = (
    "mode",
    "effort",
    "workspace_limit",
    "deterministic",
    "winograd_nonfused",
    "contain_nan",
    "fast_math",
    "launcher",
)

_IDENTITY = ("name", "direction", "dtype", "layout", "problem", "setup")


def execute(options: Namespace) -> int:
    flags = settings_of(options)
    settings = Settings.of(**flags)  # A bad value stops the command before any worker starts.
    device = device_of(options)
    entries = entries_of(options, device)
    if options.output is not None:
        files = [name for name in options.workloads if name.lower() not in builtin_names()]
        check_not_an_input(options.output, files)
    environment = environment_of(device)
    setup = environment | {name: getattr(settings, name) for name in _TIMED_SETTINGS}
    setup["algorithms"] = sources_of(all_algorithms())
    if options.in_model:  # Else left out, so that earlier releases' lines have the same fields.
        setup["in_model"] = True
    resumed = []
    with (
        _open_journal(options.output, setup) as journal,
        # An empty store, so that tuning times are those of a first run.
        tempfile.TemporaryDirectory(prefix="convtune-", ignore_cleanup_errors=True) as empty,
        Bench({"cache_dir": empty} | flags, options.timeout, in_model=options.in_model) as bench,
    ):

        def measure(entry: LayerProblem) -> Comparison:
            if comparison := journal.recall(entry):
                resumed.append(entry)
                return comparison
            try:
                if entry.problem.is_fused:
                    raise Unsupported(
                        "bench times one call of PyTorch's, and there is none with "
                        f"{entry.problem.fusion}; tune compares it with the separate operations"
                    )
                check_fits(entry.problem, processes=len(get_args(Role)))
                comparison = bench.measure(entry.problem)
            except PROBLEM_FAILURES as error:
                journal.write(entry, {"failure": reason_for(error)})
                raise
            journal.write(entry, comparison.to_json())
            return comparison

        batch = work_through(entries, measure, _describe)

    if options.json:
        results = [journal.line(entry, comparison.to_json()) for entry, comparison in batch.done]
        document = {"environment": environment, "results": results, "resumed": len(resumed)}
        print_json(document | batch.failures_json() | _summaries_json(batch))
        return batch.exit_code
    if batch.done:
        _print_results(batch, hardware_of(device).name, options.in_model)
        _print_summaries(batch)
    if resumed:
        print_line(
            f"{counted(len(resumed), 'result')} came from an earlier run, in {options.output}. "
            "To measure again, name another file."
        )
    for line in batch.failure_lines():
        print_line(line)
    return batch.exit_code


def _describe(comparison: Comparison) -> str:
    time = duration(comparison.convtune.device_seconds)
    return f"{comparison.winner}, {time}, speedup {ratio(comparison.speedup)}"


def _summaries(batch: Batch[Comparison], by_layout: bool) -> dict[tuple[str, str], Summary]:
    """By family and layout."""
    groups = defaultdict(list)
    for entry, comparison in batch.done:
        layout = str(entry.layer.layout) if by_layout else _ALL
        groups[entry.layer.family, layout].append(comparison)
    return {key: summarize(groups[key]) for key in sorted(groups)}


def _overall(batch: Batch[Comparison]) -> Summary:
    return summarize([comparison for _, comparison in batch.done])


def _summaries_json(batch: Batch[Comparison]) -> dict[str, Any]:
    return {
        "by_family_and_layout": [
            {"family": family, "layout": layout} | summary.to_json()
            for (family, layout), summary in _summaries(batch, by_layout=True).items()
        ],
        "by_family": [
            {"family": family} | summary.to_json()
            for (family, _), summary in _summaries(batch, by_layout=False).items()
        ],
        "summary": _overall(batch).to_json() if batch.done else None,
    }


def _print_results(batch: Batch[Comparison], device_name: str, in_model: bool) -> None:
    labels, shared = label_columns([entry for entry, _ in batch.done])
    results = [comparison for _, comparison in batch.done]

    def microseconds(seconds: Callable[[Comparison], float]) -> list[str]:
        return [figure(seconds(comparison) * 1e6) for comparison in results]

    print_line(", ".join([device_name, *shared]))
    print_line("Microseconds a call. peer is PyTorch with cudnn.benchmark=True; default, without.")
    if in_model:
        print_line("As inside a model: operands are in no cache, and calls cannot overlap.")
    print_line()
    print_table(
        labels | {"winner": [without_configs(comparison.winner) for comparison in results]},
        {
            "default": microseconds(lambda c: c.default.device_seconds),
            "peer": microseconds(lambda c: c.benchmark.device_seconds),
            "convtune": microseconds(lambda c: c.convtune.device_seconds),
            "floor": microseconds(lambda c: c.floor_seconds),
            "speedup\nover peer": [ratio(comparison.speedup) for comparison in results],
            "host\ndefault": microseconds(lambda c: c.default.host_seconds),
            "host\nconvtune": microseconds(lambda c: c.convtune.host_seconds),
            "tuning": [f"{comparison.tuning_seconds:.2f} s" for comparison in results],
        },
    )
    print_line()


def _print_summaries(batch: Batch[Comparison]) -> None:
    rows = list(_summaries(batch, by_layout=True).items())
    families = [family for (family, _), _ in rows]
    # A family in one layout would repeat its row.
    rows += [row for row in _summaries(batch, False).items() if families.count(row[0][0]) > 1]
    rows.append(((_ALL, _ALL), _overall(batch)))
    summaries = [summary for _, summary in rows]
    print_line("Geometric means")
    print_table(
        {
            "family": [family for (family, _), _ in rows],
            "layout": [layout.removeprefix("channels_") for (_, layout), _ in rows],
        },
        {
            "problems": [str(summary.problems) for summary in summaries],
            "over\npeer": [ratio(summary.speedup) for summary in summaries],
            "worst": [ratio(summary.worst_speedup) for summary in summaries],
            "over\ndefault": [ratio(summary.speedup_over_default) for summary in summaries],
            "time /\nfloor": [ratio(summary.floor_ratio) for summary in summaries],
            "host /\ndefault": [ratio(summary.host_ratio) for summary in summaries],
            "median\ntuning": [f"{summary.median_tuning_seconds:.2f} s" for summary in summaries],
        },
    )


class _Journal:
    """`setup` is what a measurement depends on besides its problem. `file` may be None."""

    def __init__(self, file: TextIO | None, earlier: list[bytes], setup: Mapping[str, Any]) -> None:
        self._file = file
        self._setup = {"setup": setup}
        self._earlier: dict[str, dict[str, Any]] = {}
        for text in earlier:
            # Lines of other programs, or one cut short by a crash, stay where they are.
            with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                if "failure" not in (line := json.loads(text)):
                    self._earlier[_identity(line)] = line

    def line(self, entry: LayerProblem, outcome: Mapping[str, Any]) -> dict[str, Any]:
        return entry_json(entry) | dict(outcome) | self._setup

    def write(self, entry: LayerProblem, outcome: Mapping[str, Any]) -> None:
        if self._file is not None:
            try:
                print(json_text(self.line(entry, outcome)), file=self._file, flush=True)
            except OSError as error:
                raise _unwritable(self._file.name, error) from None

    def recall(self, entry: LayerProblem) -> Comparison | None:
        """What an earlier run with this setup measured."""
        try:
            line = self._earlier[_identity(self.line(entry, {}))]
            return Comparison(
                entry.problem,
                default=_measurement(line["default"]),
                benchmark=_measurement(line["benchmark"]),
                convtune=_measurement(line["convtune"]),
                floor_seconds=_positive(line["floor_seconds"]),
                tuning_seconds=float(line["tuning_seconds"]),
                winner=str(line["winner"]),
                error=float(line["error"]),
                remeasured=bool(line["remeasured"]),
            )
        except (KeyError, TypeError, ValueError):
            return None


@contextlib.contextmanager
def _open_journal(path: Path | None, setup: Mapping[str, Any]) -> Iterator[_Journal]:
    if path is None:
        yield _Journal(None, [], setup)
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        earlier = path.read_bytes() if path.is_file() else b""  # A pipe cannot be read back.
        file = path.open("a", encoding="utf-8")
    except OSError as error:
        raise _unwritable(path, error) from None
    try:
        if earlier and not earlier.endswith(b"\n"):
            file.write("\n")
        yield _Journal(file, earlier.splitlines(), setup)
    finally:
        with contextlib.suppress(OSError):  # Each line was flushed, or its failure reported.
            file.close()


def _unwritable(path: object, error: OSError) -> UsageError:
    return UsageError(f"--output {path} cannot be written: {error.strerror}")


def _identity(line: Mapping[str, Any]) -> str:
    return json.dumps([line[field] for field in _IDENTITY], sort_keys=True)


def _measurement(values: Mapping[str, Any]) -> Measurement:
    fields = ("device_seconds", "host_seconds", "first_call_seconds")
    return Measurement(*(_positive(values[field]) for field in fields))


def _positive(value: Any) -> float:
    if not float(value) > 0:
        raise ValueError(f"a time must be above 0, got {value}")
    return float(value)
