"""convtune.optimize beside eager PyTorch and torch.compile with freezing, on timm's models.

    python benchmarks/optimize.py --layout channels_last --kernels 12
    python benchmarks/optimize.py --device cpu --models test_resnet    # Small: does it run?

Models are in bfloat16, with random weights. Batch 1 is replayed from a CUDA graph on every side;
other batches run eagerly, so host time counts. Each side gets its input in its own layout. Errors
are against float32, relative to the norm of the logits.

The processes start, export and compile at the same time, and then take turns to tune and to time.
"""

import os
import sys
import tempfile
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from harness.output import Output, parser_for
from harness.profile_page import top_kernels
from harness.sides import LAYOUTS
from harness.team import Team, start_fork_server

MODELS = ["resnet50", "mobilenetv2_100", "regnety_032"]
SIDES = ["convtune", "eager", "compiled"]
TARGETS = {"eager": 1.6, "compiled": 1.1}
MOST_ERROR = 0.05


def processes_of(options: Namespace) -> dict[str, tuple]:
    """By name: the side, cudnn.benchmark, and the (model, batch, layout) that it measures."""
    pairs = [(model, batch) for batch in options.batches for model in options.models]
    processes = {}
    for side, layout in (("convtune", options.layout), ("compiled", "channels_last")):
        for model, batch in pairs:
            cases = [(model, batch, layout)]
            processes[f"{side} {model} {batch}"] = side, side == "compiled", cases
    for flag in (False, True):  # PyTorch's plan cache ignores it, so each value needs a process.
        cases = [(*pair, layout) for pair in pairs for layout in LAYOUTS]
        processes[f"eager, cudnn.benchmark={flag}"] = "eager", flag, cases
    return {name: each for name, each in processes.items() if each[0] in options.sides}


def report(row: dict, options: Namespace, output: Output) -> None:
    text = (
        "{model:16} {batch:4} {side:9}{milliseconds:8.3f} ms, error {error:.4f} "
        "({layout}, cudnn.benchmark={benchmark})"
    ).format(milliseconds=row["seconds"] * 1e3, **row)
    if row["side"] == "convtune":
        text += "; tuned {tuned} in {tuning_seconds:.0f} s".format(**row)
    if "kernels" in row:
        text = "\n".join([text, *top_kernels("Its", row["kernels"], options.kernels)])
    output.emit("contender", text, **row)
    if not row["error"] <= MOST_ERROR:
        output.fail(f"{row['side']} is wrong on {row['model']}: error {row['error']:.4f}")


def compare(rows: list[dict], output: Output) -> None:
    """With the best setting of each side."""
    best = defaultdict(dict)
    for row in sorted(rows, key=lambda row: row["seconds"]):
        best[row["model"], row["batch"]].setdefault(row["side"], row["seconds"])
    for (model, batch), seconds in sorted(best.items()):
        for side, target in TARGETS.items():
            if {side, "convtune"} <= seconds.keys():
                speedup = seconds[side] / seconds["convtune"]
                text = f"{model}, batch {batch}: {speedup:.2f}x over {side} (target {target}x)"
                output.emit("ratio", text, model=model, batch=batch, over=side, speedup=speedup)


def main(options: Namespace) -> int:
    output, processes, rows = Output(options), processes_of(options), []
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # All of them build at the same time.
    forking = start_fork_server("torch", "torch._dynamo", "timm")
    with tempfile.TemporaryDirectory() as folder, Team(output, options.timeout, forking) as team:
        store = (options.cache_dir or Path(folder, "store")).absolute()
        for name, arguments in processes.items():
            team.start(name, "harness.inference:InferenceRunner", *arguments, options, store)
        team.ask_at_once(processes, "prepare")
        for name, (_, _, cases) in processes.items():
            for case in cases:
                if row := team.ask(name, "measure", case):
                    report(row, options, output)
                    rows.append(row)
            team.stop([name])
    compare(rows, output)
    return int(output.failures > 0)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="timm's names")
    parser.add_argument("--batches", nargs="+", type=int, help="default: 128 and 1; on a CPU, 2")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--layout", choices=LAYOUTS, help="default: optimize times both")
    parser.add_argument("--cache-dir", type=Path, help="convtune's store; default: an empty one")
    parser.add_argument("--kernels", type=int, nargs="?", const=12, help="prints the top kernels")
    parser.set_defaults(timeout=400)
    given = parser.parse_args()
    given.batches = given.batches or ([128, 1] if given.device == "cuda" else [2])
    sys.exit(main(given))
