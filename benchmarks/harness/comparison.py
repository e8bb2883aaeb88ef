"""Runs the sides of some models: all compile at once, and one at a time has the GPU."""

import math
import os
import statistics
import tempfile
import threading
from argparse import Namespace
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from networks import NETWORKS

from harness import targets
from harness.agreement import mean_difference
from harness.kinds import summarize
from harness.output import Output
from harness.profile_page import profile_page
from harness.sides import EAGER, ENABLED, Side, fastest, sides_of
from harness.team import Team, start_fork_server

Results = dict[Side, dict]

_UNTIL_FIRST_RESULT = ("compile", "rehearse", "precompile", "first_call")
_GRAPH_ROUNDS = 3  # Replays vary little, and each round has to capture.
_KEPT_BUSY = 0.9  # With kernels for less of a step than this, the host is the limit.


def compare(options: Namespace, output: Output) -> None:
    modules = [] if options.no_preload else [NETWORKS[each].module for each in options.models]
    # An optimizer imports torch._dynamo in any case. Nothing of convtune is loaded ahead.
    forking = start_fork_server("torch", "torch._dynamo", *filter(None, modules))
    tables = []
    for models in groups_of(options):
        with (
            tempfile.TemporaryDirectory() as folder,
            Team(output, options.timeout, forking) as team,
        ):
            tables += Comparison(models, team, options, output, Path(folder)).run()
    if len(tables) > 1 or options.starts:
        print("", *tables, sep="\n\n")


def groups_of(options: Namespace) -> list[list[str]]:
    """The models that run together. Each of their processes takes memory on the GPU and host."""
    groups, room = [], 0
    for model in options.models:
        if (needed := len(sides_of(model, options))) > room:
            groups.append([])
            room = options.processes
        groups[-1].append(model)
        room -= needed
    return groups


class Comparison:
    def __init__(
        self, models: list[str], team: Team, options: Namespace, output: Output, folder: Path
    ) -> None:
        self._models, self._team, self._options, self._output = models, team, options, output
        self._folder = folder
        self._sides = [side for model in models for side in sides_of(model, options)]
        self._is_cold = "cold" in options.starts
        self._gpu = threading.Lock()
        self._wanted: dict[str, Future] = {}

    def run(self) -> list[str]:
        """Returns the tables."""
        built = self._start(self._sides)
        text = f"built {len(built)} of {len(self._sides)} sides"
        self._output.emit("environment", text, **next(iter(built.values()), {}))
        with ThreadPoolExecutor(1) as pool:
            for side in (each for each in self._sides if each.side == "float32"):
                self._wanted[side.model] = pool.submit(self._reference, side)
            if self._is_cold:
                wait(self._wanted.values())
            ready = self._each(self._get_model_ready, self._models)
        rows = {side: row for each in ready for side, row in each.items()}
        # Only once all are ready: a model that waits for the host needs that alone too.
        rows = self._profiled(self._take_turns(rows, self._options.rounds))
        tables = self._report("side", rows)
        if self._options.cuda_graphs:  # Late, as a capture that fails spoils its process.
            rounds = min(self._options.rounds, _GRAPH_ROUNDS)
            tables += self._report("graphed", self._take_turns(rows, rounds, "graph_turn"))
        self._team.stop(self._sides)
        if "second" in self._options.starts:
            self._second_processes(rows)
        return tables

    def _start(self, sides: list[Side]) -> Results:
        for side in sides:
            arguments = side, self._options, self._store(side), self._is_alone(side)
            self._team.start(side, "harness.runner:Runner", *arguments)
        return self._team.ask_at_once(sides, "stage", "build")

    def _is_alone(self, side: Side) -> bool:
        return (self._is_cold or side.second) and side.side != "direct"

    def _store(self, side: Side) -> Path:
        if self._is_cold or side.side in ("before", "direct"):
            return self._folder / f"{side.model}-{side.side}-{side.layout}"
        return (self._options.cache_dir or self._folder / side.model).absolute()

    def _compiler_cache(self, side: Side) -> Path:
        if self._is_cold:
            return Path(f"{self._store(side)}-inductor")
        return (self._options.compile_cache or self._folder / "inductor").absolute()

    def _each(self, function: Callable, items: list) -> list:
        """At the same time, unless cold starts are measured."""
        if self._is_cold:
            return list(map(function, items))
        with ThreadPoolExecutor(len(items) or 1) as pool:
            return list(pool.map(function, items))

    def _reference(self, side: Side) -> list | None:
        with self._gpu:
            row = self._stages(side, "sample")
        self._team.stop([side])
        if row is None:
            return None
        wanted = row["results"]
        figures = {
            "deviation": statistics.fmean(float(each.std()) for each in wanted),
            "largest": max(float(abs(each).max()) for each in wanted),
        }
        self._emit("reference", side, "deviation {deviation:.2g}, largest {largest:.2g}", figures)
        return wanted

    def _get_model_ready(self, model: str) -> Results:
        sides = [side for side in self._sides if side.model == model and side.side != "float32"]
        later = [side for side in sides if side.side in ENABLED and "best" in self._options.layouts]
        rows = self._get_all_ready(side for side in sides if side not in later)
        if later:
            with self._gpu:
                timed = self._take_turns({s: rows[s] for s in rows if s.side in EAGER}, 1)
            if best := fastest(timed, *EAGER):
                names = {side.side for side in later if side.layout == best.layout}
                worse = [s for s in later if s.side in names and s.layout != best.layout]
                self._team.stop(worse)
                later = [side for side in later if side not in worse]
            rows |= self._get_all_ready(later)
        return {side: rows[side] for side in sides if side in rows}

    def _get_all_ready(self, sides: Iterable[Side]) -> Results:
        sides = list(sides)
        rows = zip(sides, self._each(self._get_ready, sides), strict=True)
        return {side: row for side, row in rows if row}

    def _get_ready(self, side: Side) -> dict | None:
        """Compiles and tunes. Its rough figures go out at once, in case the run is cut short."""
        if (row := self._compiled(side)) is None:
            return None
        with self._gpu:
            tuned = self._stages(side, "first_call", "tune", "sample", "settle")
        if tuned is None:
            return None
        row |= tuned
        row["first_result_seconds"] = sum(row.get(f"{s}_seconds", 0) for s in _UNTIL_FIRST_RESULT)
        row["ready_seconds"] = row["first_result_seconds"] + row["tune_seconds"]
        got, wanted = row.pop("results"), self._wanted[side.model].result()
        row["distance"] = math.nan if wanted is None else mean_difference(got, wanted)
        text = (
            f"about {row['seconds'] * 1e3:.2f} ms, distance {row['distance']:.4f}, first result "
            f"in {row['first_result_seconds']:.1f} s, ready in {row['ready_seconds']:.1f} s"
        )
        if "stats" in row:
            text += ", tuned {problems_tuned} problems in {tuning_seconds:.1f} s".format(
                **row["stats"]
            )
        self._emit("second_process" if side.second else "ready", side, text, row)
        return row

    def _compiled(self, side: Side) -> dict | None:
        cache, threads = self._compiler_cache(side), os.cpu_count() or 1
        if not self._is_alone(side):  # Compilers start in bursts, so they outnumber the cores.
            compilers = sum(each.is_compiled for each in self._sides)
            threads = min(max(2 * threads // max(compilers, 1), 1), 6)
        if (row := self._team.ask(side, "stage", "compile", cache, threads)) is None:
            return None
        if side.is_compiled or side.is_optimized:
            self._emit("compiled", side, "compiled in {compile_seconds:.1f} s", row)
        if not side.is_ours or self._is_alone(side):
            return row
        with self._gpu:
            row |= self._stages(side, "rehearse") or {}
        if (kernels := self._stages(side, "precompile")) is None:
            return None
        text = "kernels for {problems} problems in {precompile_seconds:.1f} s"
        self._emit("precompiled", side, text, kernels)
        return row | kernels

    def _take_turns(self, rows: Results, rounds: int, stage: str = "turn") -> Results:
        """The rows of those that last, with their new times."""
        times = {side: [] for side in rows}
        for _ in range(rounds):
            for side, taken in times.items():
                taken.append((self._stages(side, stage) or {}).get("seconds"))
        return {
            side: rows[side] | {"seconds": statistics.median(taken), "rounds": taken}
            for side, taken in times.items()
            if None not in taken
        }

    def _profiled(self, rows: Results) -> Results:
        lock = self._folder / "profile.lock"
        profiles = self._team.ask_at_once(rows, "stage", "profile", lock)
        for side, profile in profiles.items():
            row = rows[side]
            row |= summarize(profile["rows"])
            if side.is_ours:
                row["late_trials"] = profile["stats"]["trials"] - row["stats"]["trials"]
        if self._options.profile:
            for side in filter(lambda side: side.is_ours, profiles):
                rivals = {s: rows[s] for s in profiles if s.model == side.model}
                rival = None if side.side == "enable" else fastest(rivals, "peer")
                if rival := rival or fastest(rivals, *EAGER):
                    self._write_profiles({s: rows[s] | profiles[s] for s in (rival, side)}, lock)
        return rows

    def _write_profiles(self, pair: Results, lock: Path) -> None:
        """The second of the pair is convtune's. If it waits for the host, that gets a page too."""
        _, (ours, row) = pair.items()
        sides = " and ".join(f"{s.label} at {r['seconds'] * 1e6:.0f} us" for s, r in pair.items())
        pages = {ours.model: list(pair.values())}
        if sum(row["device_ms"].values()) < _KEPT_BUSY * row["seconds"] * 1e3:
            of_host = [self._team.ask(side, "stage", "profile", lock, True) for side in pair]
            pages |= {} if None in of_host else {f"{ours.model}, host time": of_host}
        with self._options.profile.open("a") as file:
            for title, both in pages.items():
                file.write(profile_page(f"{title}: {sides} a step", *(e["rows"] for e in both)))

    def _report(self, kind: str, rows: Results) -> list[str]:
        tables = []
        for model in self._models:
            results = {side: row for side, row in rows.items() if side.model == model}
            planned = [side for side in self._sides if side.model == model]
            missing = [s for s in planned if s.side in (*EAGER, "peer") and s not in results]
            standing = targets.Standing(model, results, missing, self._options)
            for side, row in results.items():
                self._emit(kind, side, None, row | standing.ratios(side))
            tables.append(standing.table(f"{model}{', CUDA graphs' * (kind == 'graphed')}"))
            self._output.emit("table", f"\n{tables[-1]}", model=model)
        return tables

    def _second_processes(self, rows: Results) -> None:
        """PyTorch's default and the peer start again too, to show what convtune adds."""
        for first in rows:
            if first.side != "eager" and self._start([side := first._replace(second=True)]):
                row = self._get_ready(side)
                if row and (side.model, side.side) == ("kl_decoder", "optimize"):
                    self._unseen_resolution(side)
                self._team.stop([side])

    def _unseen_resolution(self, side: Side) -> None:
        if (row := self._stages(side, "unseen")) is None:
            return
        self._start([direct := Side(side.model, "direct", side.layout)])
        self._compiled(direct)
        self._stages(direct, "first_call", "tune", "settle")
        times = self._take_turns({side: {}, direct: {}}, self._options.rounds)
        self._team.stop([direct])
        steady, tuned = (times.get(each, {}).get("seconds", math.nan) for each in (side, direct))
        figures = {
            "extra_seconds": row["first_seconds"] - steady,
            "ms": steady * 1e3,
            "direct_ms": tuned * 1e3,
        }
        text = "unseen size: {extra_seconds:.2f} s once, {ms:.2f} ms, {direct_ms:.2f} ms if tuned"
        self._emit("unseen", side, text, figures)

    def _stages(self, side: Side, *names: str) -> dict | None:
        """None if one fails."""
        rows = [self._team.ask(side, "stage", name) for name in names]
        return None if None in rows else {key: row[key] for row in rows for key in row}

    def _emit(self, kind: str, side: Side, text: str | None, row: dict) -> None:
        """`text` may name fields of the row in braces."""
        self._output.emit(kind, text and f"{side}: {text.format(**row)}", **side._asdict(), **row)
