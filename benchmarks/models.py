"""Whole models with random weights: a training step under bfloat16 autocast, or inference.

    python benchmarks/models.py [--models resnet50 hifigan] [--layouts best] [--second-process]
    python benchmarks/models.py --models resnet50 --layouts channels_last --compile
    python benchmarks/models.py --inference --batch 1
    python benchmarks/models.py --device cpu --small --models toy
    python benchmarks/models.py --models generative [--sides eager optimize] [--starts cold second]

The peer is the best of PyTorch's four settings: cudnn.benchmark on or off, in either layout. Each
contender has its own process, and the device to itself while it warms up and tunes. Then they take
turns; a step's time is wall time, as the median of the rounds. Without --cache-dir, each model and
layout starts from an empty store. All models are built, and compiled, before any is timed.

The generative models (decoders and a U-Net from diffusers and transformers; "generative" stands for
the main four) run inference in bfloat16. Their peer is torch.compile with cudnn.benchmark=True, in
its better layout. A side tunes as soon as it has compiled, and convtune's sides share one store for
each model, so only --starts gives the time of a cold start. In the table, conv to copies are device
milliseconds. dist (from float32), mem (the peak) and mem_call (the peak above what was allocated
before the call) are ratios to eager.
"""

import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from harness.comparison import compare
from harness.contenders import LAYOUTS, line_up
from harness.output import Output, parser_for, positive
from harness.race import Race
from harness.sides import SIDES, STARTS
from harness.team import Team, start_fork_server
from networks import GENERATIVE, MAIN_GENERATIVE, NETWORKS, REAL

COMPILE_TIMEOUT = 900


def compile_all(team: Team, contenders: list, cache: Path, output: Output) -> None:
    # Compilers start in bursts, so there are more of them than cores.
    threads = max(2 * (os.cpu_count() or 1) // len(contenders), 1)
    done = team.ask_at_once(contenders, "compile", cache, threads, timeout=COMPILE_TIMEOUT)
    for contender, seconds in done.items():
        text = f"{contender} in {seconds:.0f} s"
        output.emit("compiled", text, **contender._asdict(), seconds=seconds)


def main(options: Namespace) -> int:
    output = Output(options)
    if options.models[0] in GENERATIVE:
        compare(options, output)
        return int(output.failures > 0)
    fields = {
        model: line_up(model, options.layouts, options.compile, options.second_process)
        for model in options.models
    }
    everyone = [contender for field in fields.values() for contender in field]
    # An optimizer imports torch._dynamo in any case. Nothing of convtune is loaded ahead.
    packages = {NETWORKS[model].factory.partition(".")[0] for model in fields} - {"networks"}
    forking = start_fork_server("torch", "torch._dynamo", *packages)
    with tempfile.TemporaryDirectory() as folder, Team(output, options.timeout, forking) as team:
        for each in everyone:
            store = Path(folder, f"{each.model}-{each.side}-{each.layout}")
            if each.is_ours and options.cache_dir:
                store = options.cache_dir.absolute()
            team.start(each, "harness.runner:Runner", each, options, store)
        if options.compile:
            cache = (options.compile_cache or Path(folder, "inductor")).absolute()
            compile_all(team, [each for each in everyone if each.compiled], cache, output)
        team.ask_at_once(everyone, "built")
        headlines = [Race(field, team, options, output).run() for field in fields.values()]
    if len(headlines) > 1:
        print(*filter(None, headlines), sep="\n")
    return int(output.failures > 0)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=[*NETWORKS, *GENERATIVE, "generative"], default=REAL
    )
    parser.add_argument(
        "--layouts",
        nargs="+",
        choices=[*LAYOUTS, "best"],
        default=LAYOUTS,
        help="of convtune and of torch.compile; best is the peer's better one",
    )
    parser.add_argument("--inference", action="store_true", help="in bfloat16, awaiting each call")
    parser.add_argument("--batch", type=positive, help="default: that of the models workload")
    parser.add_argument("--small", action="store_true", help="inputs that suit a CPU")
    parser.add_argument("--compile", action="store_true", help="also torch.compile, on both sides")
    parser.add_argument("--compile-cache", type=Path, help="inductor's; default: an empty one")
    parser.add_argument("--cache-dir", type=Path, help="one store for all of convtune's processes")
    parser.add_argument(
        "--second-process", action="store_true", help="also the first step from a full store"
    )
    parser.add_argument("--profile", type=Path, help="a file to append kernel times to")
    parser.add_argument("--steps", type=positive, default=5, help="whose losses are compared")
    parser.add_argument("--rounds", type=positive, help="default: 15, or 5 if generative")
    parser.add_argument("--turn-seconds", type=float, default=0.2, help="timed in each round")
    group = parser.add_argument_group("generative models")
    group.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    group.add_argument(
        "--optimize-layouts",
        nargs="+",
        choices=[*LAYOUTS, "auto"],
        default=["channels_last"],
        help="with auto, optimize chooses, and holds the GPU while it exports",
    )
    group.add_argument(
        "--starts",
        nargs="+",
        choices=STARTS,
        default=[],
        help="of optimize on kl_decoder: from an empty store; from a full one, then at a new size",
    )
    group.add_argument("--before", type=Path, help="another src/, whose optimize also runs")
    group.add_argument("--no-preload", action="store_true", help="if an import starts CUDA")
    parser.set_defaults(timeout=300)
    options = parser.parse_args()
    groups = (MAIN_GENERATIVE if each == "generative" else [each] for each in options.models)
    options.models = list(dict.fromkeys(model for each in groups for model in each))
    if len({model in GENERATIVE for model in options.models}) > 1:
        parser.error("generative models need a run of their own")
    options.rounds = options.rounds or (5 if options.models[0] in GENERATIVE else 15)
    sys.exit(main(options))
