"""Runs the sides of the generative models: all compile at once, and one at a time has the GPU."""

import math
import os
import shutil
import statistics
import tempfile
import threading
from argparse import Namespace
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from networks import GENERATIVE

from harness import targets
from harness.agreement import worst_difference
from harness.output import Output
from harness.sides import STARTS, Side, sides_of
from harness.team import Team, start_fork_server

_UNTIL_FIRST_RESULT = ("compile", "rehearse", "precompile", "first_call")


def compare(options: Namespace, output: Output) -> None:
    modules = [] if options.no_preload else [GENERATIVE[each].module for each in options.models]
    forking = start_fork_server("torch", "torch._dynamo", *modules)
    with tempfile.TemporaryDirectory() as folder, Team(output, options.timeout, forking) as team:
        Comparison(team, options, output, Path(folder)).run()


class Comparison:
    def __init__(self, team: Team, options: Namespace, output: Output, folder: Path) -> None:
        self._team, self._options, self._output, self._folder = team, options, output, folder
        self._sides = [side for model in options.models for side in sides_of(model, options)]
        self._gpu = threading.Lock()
        self._reference_jobs: dict[str, Future] = {}

    def run(self) -> None:
        for side in self._sides:
            factory = "harness.side_runner:SideRunner"
            self._team.start(side, factory, side, self._options, self._home(side))
        built = self._team.ask_at_once(self._sides, "stage", "build")
        text = f"built {len(built)} of {len(self._sides)} sides"
        self._output.emit("environment", text, **next(iter(built.values()), {}))
        with ThreadPoolExecutor(len(self._options.models)) as pool:
            ready = list(pool.map(self._get_model_ready, self._options.models))
        tables = self._measure({side: row for rows in ready for side, row in rows.items()})
        self._measure_starts()
        print(*tables, sep="\n\n")

    def _home(self, side: Side) -> Path:
        """The folder of its store. A start's is temporary, so that it can be measured again."""
        if side.side in STARTS:
            return self._folder / "starts"
        name = f"{side.model}-{side.side}" if side.side in ("before", "direct") else side.model
        return (self._options.cache_dir or self._folder).absolute() / name

    def _get_model_ready(self, model: str) -> dict[Side, dict]:
        reference, *sides = (s for s in self._sides if s.model == model and s.side not in STARTS)
        with ThreadPoolExecutor(len(sides) + 1) as pool:
            self._reference_jobs[model] = pool.submit(self._reference, reference)
            rows = dict(zip(sides, pool.map(self._get_ready, sides), strict=True))
        return {side: row for side, row in rows.items() if row and side.side != "direct"}

    def _measure(self, ready: dict[Side, dict]) -> list[str]:
        """Only once all are ready: a model that waits for the host needs that alone too."""
        rows = {side: ready[side] | timed for side, timed in self._take_turns(list(ready)).items()}
        lock, tables = self._folder / "profile.lock", []
        for side, row in self._team.ask_at_once(rows, "stage", "profile", lock).items():
            rows[side] |= row
        for model in self._options.models:
            results = {side: row for side, row in rows.items() if side.model == model}
            for side, row in results.items():
                self._emit("side", side, None, row | targets.ratios(side, results))
            tables.append(targets.table(model, results))
            self._output.emit("table", f"\n{tables[-1]}", model=model)
        self._team.stop(rows)
        return tables

    def _reference(self, side: Side) -> object:
        with self._gpu:
            row = self._stages(side, "first_call", "settle")
        self._team.stop([side])
        if row is None:
            return None
        wanted = row["output"]
        figures = {"deviation": float(wanted.std()), "largest": float(abs(wanted).max())}
        self._emit("reference", side, "deviation {deviation:.2f}, largest {largest:.2f}", figures)
        return wanted

    def _get_ready(self, side: Side) -> dict | None:
        """Compiles and tunes. Its rough figures go out at once, in case the run is cut short."""
        cache = (self._options.compile_cache or self._folder / "inductor").absolute()
        compilers = sum(each.side in ("peer", "backend") for each in self._sides)
        threads = min(max(2 * (os.cpu_count() or 1) // max(compilers, 1), 1), 6)
        if (row := self._team.ask(side, "stage", "compile", cache, threads)) is None:
            return None
        if side.side not in ("eager", "enable"):
            self._emit("compiled", side, "compiled in {compile_seconds:.1f} s", row)
        if side.is_ours:
            with self._gpu:
                row |= self._stages(side, "rehearse") or {}
            if (compiled := self._stages(side, "precompile")) is None:
                return None
            text = "kernels for {problems} problems in {precompile_seconds:.1f} s"
            self._emit("precompiled", side, text, compiled)
            row |= compiled
        with self._gpu:
            if (tuned := self._stages(side, "first_call", "settle")) is None:
                return None
        row |= tuned
        row["first_result_seconds"] = sum(row.get(f"{s}_seconds", 0) for s in _UNTIL_FIRST_RESULT)
        got, wanted = row.pop("output"), self._reference_jobs[side.model].result()
        is_comparable = wanted is not None and got.shape == wanted.shape and side.side != "direct"
        row["distance"] = worst_difference([got], [wanted]) if is_comparable else math.nan
        text = (
            f"about {row['seconds'] * 1e3:.2f} ms, distance {row['distance']:.4f}, "
            f"had the GPU for {row['first_call_seconds'] + row['settle_seconds']:.1f} s"
        )
        self._emit("ready", side, text + _tuning(row), row)
        return row

    def _take_turns(self, sides: list[Side]) -> dict[Side, dict]:
        rounds = {side: [] for side in sides}
        for _ in range(self._options.rounds):
            for side, taken in rounds.items():
                taken.append((self._stages(side, "turn") or {}).get("seconds"))
        return {
            side: {"seconds": statistics.median(taken), "rounds": taken}
            for side, taken in rounds.items()
            if None not in taken
        }

    def _measure_starts(self) -> None:
        """These come last, to have the host alone too."""
        sides = {side.side: side for side in self._sides}
        for side in (sides[name] for name in STARTS if name in sides):
            filled = self._home(side._replace(side="optimize"))
            if "cold" not in sides and filled.exists():
                shutil.copytree(filled, self._home(side), dirs_exist_ok=True)
            if (row := self._stages(side, "first_call", "settle")) is not None:
                del row["output"]
                text = f"first result in {{first_call_seconds:.1f}} s{_tuning(row)}"
                self._emit("start", side, text, row)
        if "second" not in sides or not (row := self._stages(sides["second"], "unseen")):
            return
        times = self._take_turns([sides["second"], sides["direct"]])
        steady, direct = (
            times.get(sides[name], {}).get("seconds", math.nan) for name in ("second", "direct")
        )
        figures = {
            "extra_seconds": row["first_seconds"] - steady,
            "ms": steady * 1e3,
            "direct_ms": direct * 1e3,
        }
        text = "unseen size: {extra_seconds:.2f} s once, {ms:.2f} ms, {direct_ms:.2f} ms if tuned"
        self._emit("unseen", sides["second"], text, figures)

    def _stages(self, side: Side, *names: str) -> dict | None:
        """None if one fails."""
        rows = [self._team.ask(side, "stage", name) for name in names]
        return None if None in rows else {key: row[key] for row in rows for key in row}

    def _emit(self, kind: str, side: Side, text: str | None, row: dict) -> None:
        """`text` may name fields of the row in braces."""
        self._output.emit(kind, text and f"{side}: {text.format(**row)}", **side._asdict(), **row)


def _tuning(row: dict) -> str:
    text = ", tuned {problems_tuned} problems in {tuning_seconds:.1f} s"
    return text.format(**row["stats"]) if "stats" in row else ""
