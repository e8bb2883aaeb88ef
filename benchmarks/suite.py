"""A workload under enable() with its default settings, against cudnn.benchmark=True.

    python benchmarks/suite.py [--workload suite] [--output suite.jsonl]
    python benchmarks/suite.py --device cpu --workload small --sample 2

Unlike `convtune bench`, which searches every problem in full, it lets a shipped winner serve if
that passes its checks. No size borrows another's winner. The two processes take turns on the
device. Further processes compile kernels ahead.

Both sides are timed as a layer runs inside a model, as by `convtune bench --in-model`. The calls
rotate over copies of their operands and results that fill the L2 cache three times. A small kernel
of PyTorch's, the separator, runs before each call, and the separators' own time is subtracted.

Problems that --output already holds, timed by the same method, are not measured again.
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from argparse import Namespace
from collections import defaultdict
from functools import partial

from harness.compiling import compile_kernels
from harness.output import Output, parser_for, positive
from harness.team import Replaceable, start_fork_server

import convtune
from convtune.bench.contender import Contender
from convtune.bench.session import device_seconds
from convtune.bench.worker import Worker
from convtune.core.errors import ConvtuneError
from convtune.core.settings import Settings
from convtune.formats.selection import Selection
from convtune.formats.workloads import read_workload
from convtune.runtime import state
from convtune.runtime.autotuner import Autotuner


class Enabled(Contender):
    def start(self) -> None:
        convtune.enable(**self._settings, tuning_share=1, verbose=False)
        state.observers.append(self._note_winner)

    def tuned(self) -> dict:
        self.first_call()
        convtune.finish_tuning()
        self.first_call()
        winner, error, _, floor = self.verdict()
        decision = Autotuner.of(self._problem.device, Settings.of(**self._settings)).find(
            self._problem
        )
        deviating = [trial for trial in decision.trials if trial.deviation]
        return {
            "winner": winner,
            "error": error,
            "floor": floor,
            "caveat": decision.caveat,
            "tuned_seconds": decision.best.seconds,
            "tuning_seconds": decision.tuning_seconds,
            "deviating": [(t.chain, t.seconds, t.deviation) for t in deviating],
        }


def compile_for(job: tuple) -> None:
    problem, cache_dir = job
    compile_kernels(problem, Settings.of(cache_dir=cache_dir), may_be_shipped=True).wait()


def measure(problem, peer: Replaceable, ours: Replaceable, options: Namespace) -> dict:
    for side in (ours, peer):
        side.ask("set_up", problem)
    row = ours.ask("tuned")
    try:
        peer.ask("first_call", timeout=options.peer_timeout)
    except ConvtuneError as error:
        return row | {"untimed": str(error)}
    row["peer_host_seconds"] = peer.ask("host_seconds")
    row["host_seconds"] = ours.ask("host_seconds")
    if not options.warm:
        row["peer_separator_seconds"] = peer.ask("time_as_in_model")
        row["separator_seconds"] = ours.ask("time_as_in_model")
    (theirs, own), _ = device_seconds(
        [partial(side.ask, "device_seconds") for side in (peer, ours)]
    )
    return row | {"peer_seconds": theirs, "seconds": own, "speedup": theirs / own}


def summarize(rows: list[dict], output: Output) -> None:
    families = defaultdict(list)
    for row in (row for row in rows if "speedup" in row):
        families[f"{row['family']} {row['problem']['layout']}"].append(row)
    timed = [row for members in families.values() for row in members]
    for family, members in [*sorted(families.items()), ("all", timed)] if timed else []:
        figures = {
            "problems": len(members),
            "speedup": statistics.geometric_mean(row["speedup"] for row in members),
            "worst": min(row["speedup"] for row in members),
            "over_floor": statistics.geometric_mean(r["seconds"] / r["floor"] for r in members),
            "host": statistics.geometric_mean(
                row["host_seconds"] / row["peer_host_seconds"] for row in members
            ),
        }
        text = (
            "{problems:3} problems, {speedup:.2f}x (worst {worst:.2f}x), {over_floor:.1f} floors, "
            "{host:.2f} of the peer's host time"
        )
        output.emit("summary", f"{family:27} {text.format(**figures)}", family=family, **figures)


def main(options: Namespace) -> int:
    is_resumed = options.output is not None and options.output.exists()
    earlier = map(json.loads, options.output.read_text().splitlines() if is_resumed else [])
    rows = [row for row in earlier if row["kind"] == "problem"]
    rows = [row for row in rows if row.get("in_model", False) != options.warm]
    output, forking = Output(options), start_fork_server("convtune.bench.contender")
    selection = Selection(tuple(options.name), sample=options.sample, seed=options.seed)
    entries = selection.entries(read_workload(options.workload), options.device)
    done = [row["problem"] for row in rows]
    entries = [entry for entry in entries if entry.problem.to_json() not in done]
    with (
        tempfile.TemporaryDirectory() as empty,
        multiprocessing.get_context(forking).Pool(options.compilers) as compilers,
    ):
        cache_dir = options.cache_dir or empty

        def start(role: str, factory: str) -> Worker:
            arguments = role, {"cache_dir": cache_dir}
            return Worker(role, factory, arguments, options.timeout, forking, tracebacks=True)

        peer = Replaceable(partial(start, "benchmark", "suite:Contender"))
        ours = Replaceable(partial(start, "convtune", "suite:Enabled"))
        compiled = compilers.imap(compile_for, [(entry.problem, cache_dir) for entry in entries])
        for entry, _ in zip(entries, compiled, strict=True):
            layer = entry.layer
            label = f"{layer.name} {layer.direction} {layer.layout}"
            row = {"name": layer.name, "family": layer.family, "problem": entry.problem.to_json()}
            row["in_model"] = not options.warm
            try:
                rows.append(row := row | measure(entry.problem, peer, ours, options))
            except ConvtuneError as error:
                output.fail(f"{label}: {error}")
                continue
            ratio = f"{row['speedup']:.2f}x" if "speedup" in row else "not timed"
            output.emit("problem", f"{label}: {ratio}, {row['winner']}", **row)
            if output.seconds > options.seconds:
                break
        if entries:
            environment = peer.ask("describe", entries[0].problem.device)
            output.emit("environment", str(environment), **environment)
        peer.close()
        ours.close()
    summarize(rows, output)
    return int(output.failures > 0)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--workload", default="suite")
    parser.add_argument("--name", nargs="+", default=[], help="only layers with these names")
    parser.add_argument("--sample", type=positive, help="this many problems; default: all")
    parser.add_argument(
        "--warm", action="store_true", help="replay one call back to back, with a warm L2 cache"
    )
    parser.add_argument("--compilers", type=positive, default=max(os.cpu_count() // 2, 1))
    parser.add_argument("--cache-dir", help="the store; default: an empty one")
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="start no problem after this long"
    )
    parser.add_argument(
        "--peer-timeout", type=float, default=15, help="seconds for PyTorch's first call"
    )
    sys.exit(main(parser.parse_args()))
