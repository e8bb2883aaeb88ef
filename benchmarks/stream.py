"""Random audio lengths through a speech network, from cold, one utterance at a time.

    python benchmarks/stream.py [--train] [--buckets 20]
    python benchmarks/stream.py --device cpu --dtype float32 --channels 4 --lengths 4 --longest 1

convtune with an empty store, untuned PyTorch and cudnn.benchmark=True run one after the other,
a process each. The clock runs from before convtune.enable() to the end of the last call. A fourth
process goes first: it computes the results to compare with, and so no contender has to read
PyTorch's libraries from the disk.
"""

import math
import random
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from harness.agreement import worst_difference
from harness.output import Output, mebibytes, parser_for, positive
from harness.team import Team

CONTENDERS = ["convtune", "pytorch", "benchmark"]  # The first one's time limits the others.
RATE = 16_000
LONGEST_OVER_SHORTEST = 15
COMPARED = 6


def lengths_of(options: Namespace) -> list[int]:
    rng, longest = random.Random(options.seed), round(options.longest * RATE)
    shortest = longest // LONGEST_OVER_SHORTEST
    lengths = [rng.randint(shortest, longest) for _ in range(options.lengths)]
    if options.buckets is None:
        return lengths
    width = math.ceil((longest - shortest + 1) / options.buckets)
    return [longest - (longest - length) // width * width for length in lengths]


def run(
    team: Team, name: str, lengths: list[int], wanted: dict, limit: float, output: Output
) -> dict | None:
    if (start := team.ask(name, "begin")) is None:
        return None
    marks = [start]
    for quarter in range(1, 5):
        part = lengths[marks[-1]["done"] : len(lengths) * quarter // 4]
        if (mark := team.ask(name, "hear", part, list(wanted), limit)) is None:
            return None
        marks.append(mark)
        memory = ", ".join(
            f"{kind} {mebibytes(mark['memory'][kind])}" for kind in ("reserved", "in_use", "host")
        )
        text = f"{name:9} {mark['done']:5} lengths in {mark['seconds']:6.2f} s; {memory}"
        output.emit("quarter", text, contender=name, **mark)
        if mark["seconds"] > limit:
            break
    ended = time.perf_counter()
    if (results := team.ask(name, "results")) is None:
        return None
    exited = team.finish(name)
    exit_seconds = time.perf_counter() - ended
    calls, kept = results["calls"] or [math.nan], results["kept"]
    differences = [worst_difference(kept[index], wanted[index]) for index in kept]
    return {
        "done": mark["done"],
        "stopped": mark["done"] < len(lengths),
        "seconds": mark["seconds"],
        "seconds_until_exit": mark["seconds"] + exit_seconds if exited else math.inf,
        "enable_seconds": start["seconds"],
        "first_call_seconds": calls[0],
        "median_call_seconds": statistics.median(calls),
        "longest_later_call_seconds": max(calls[1:], default=math.nan),
        "difference": max(differences, default=math.nan),
        "memory": [each["memory"] for each in marks],
        "stats": results["stats"],
    }


def describe(name: str, result: dict) -> str:
    return (
        f"{name}: {'stopped after ' * result['stopped']}{result['done']} lengths in "
        f"{result['seconds']:.2f} s, {result['seconds_until_exit']:.2f} s until its exit. "
        f"Start {result['enable_seconds']:.2f} s, first call {result['first_call_seconds']:.2f} s, "
        f"median {result['median_call_seconds'] * 1e3:.2f} ms, "
        f"longest later {result['longest_later_call_seconds'] * 1e3:.0f} ms. "
        f"Results within {result['difference']:.1e} of PyTorch's. {result['stats'] or ''}"
    )


def compare(results: dict[str, dict], output: Output) -> None:
    ours = results["convtune"]
    for name, peer in results.items():
        if peer is not ours:
            ratio = ours["seconds"] / peer["seconds"]
            until_exit = ours["seconds_until_exit"] / peer["seconds_until_exit"]
            text = (
                f"convtune takes {'less than ' * peer['stopped']}{ratio:.2f}x the time of {name} "
                f"({until_exit:.2f}x until the exit)"
            )
            figures = {"ratio": ratio, "ratio_until_exit": until_exit}
            output.emit("ratio", text, over=name, upper_bound=peer["stopped"], **figures)


def main(options: Namespace) -> int:
    output, lengths = Output(options), lengths_of(options)
    names = [name for name in CONTENDERS if name in options.contenders]
    compared = sorted({(len(lengths) - 1) * i // (COMPARED - 1) for i in range(COMPARED)})
    results = {}
    # Spawned, not forked: a forked process skips the interpreter's shutdown, which is timed.
    with tempfile.TemporaryDirectory() as folder, Team(output, options.timeout) as team:
        for name in ["reference", *names]:
            store = Path(folder, name)
            team.start(name, "harness.listener:Listener", name, options, store, max(lengths))
        team.ask("reference", "begin")
        team.ask("reference", "hear", [lengths[index] for index in compared], range(COMPARED))
        kept = (team.ask("reference", "results") or {"kept": {}})["kept"]
        wanted = {compared[call]: result for call, result in kept.items()}
        team.stop(["reference"])
        if ready := team.ask_at_once(names, "describe"):
            environment = next(iter(ready.values()))
            output.emit("environment", str(environment), **environment)

        for name in names:
            ours = results["convtune"]["seconds"] if "convtune" in results else options.timeout / 2
            limit = ours * {"pytorch": options.stop_pytorch_at, "benchmark": options.stop_at}.get(
                name, math.inf
            )
            if result := run(team, name, lengths, wanted, limit, output):
                results[name] = result
                output.emit("contender", describe(name, result), contender=name, **result)
    if "convtune" in results:
        compare(results, output)
    return int(output.failures > 0)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--lengths", type=positive, default=2000, help="how many utterances")
    parser.add_argument(
        "--longest", type=float, default=15, help="in seconds; the shortest is a 15th of it"
    )
    parser.add_argument("--train", action="store_true", help="forward and backward")
    parser.add_argument("--buckets", type=positive, help="round up to this many different lengths")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument(
        "--stop-at",
        type=float,
        default=1.0,
        help="stop cudnn.benchmark at this multiple of convtune's time",
    )
    parser.add_argument("--stop-pytorch-at", type=float, default=2.0, help="likewise")
    parser.add_argument("--channels", type=positive, default=512)
    parser.add_argument(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        help="default: float16, or bfloat16 with --train",
    )
    given = parser.parse_args()
    given.dtype = given.dtype or ("bfloat16" if given.train else "float16")
    sys.exit(main(given))
