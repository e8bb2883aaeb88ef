"""Whole models with random weights: a training step under bfloat16 autocast, or inference.

    python benchmarks/models.py [--models resnet50 hifigan] [--layouts best] [--compile]
    python benchmarks/models.py --models dynunet unet2d --sides eager peer backend --cuda-graphs
    python benchmarks/models.py --models resnet50 --sides peer backend --starts cold second
    python benchmarks/models.py --inference --batch 1
    python benchmarks/models.py --models generative [--sides eager optimize]
    python benchmarks/models.py --device cpu --small --models toy

A side is one way to run a model:

    default           PyTorch as it comes
    eager             with cudnn.benchmark=True
    peer              torch.compile with cudnn.benchmark=True
    enable            convtune.enable()
    enable_compiled   plain torch.compile under convtune.enable()
    backend           torch.compile(backend="convtune")
    optimize          convtune.optimize, for inference

Each side has a process for each of its layouts; "eager:channels_last" asks for one layout. All
compile at the same time, and each has the GPU to itself while it tunes. Then they take turns, and a
step's time is wall time, as the median of the rounds. Training draws no random masks: dropout is
off, and stochastic depth always drops the same samples.

To save GPU time, convtune's kernels are compiled ahead, and a model's sides share a store and
Inductor's cache. So the time to get ready is a user's only with "--starts cold". Then each side
gets ready alone, with an empty store and empty caches, whatever --cache-dir and --compile-cache
say. Call convtune.enable() once beforehand, as that builds the launcher for the machine.

The generative models (decoders and a U-Net; "generative" stands for the main four) run inference in
bfloat16. They and unet2d need diffusers or transformers, dynunet needs MONAI, and the classifiers
need torchvision.

In the table, "eager" is the fastest side of default and eager, and "peer" the faster layout:

    spread            from the fastest round to the slowest
    per_s             images, or other samples, a second
    conv to copies    device milliseconds by kind of kernel; pointw includes norms and the optimizer
    MiB               peak memory
    ready_s           seconds to compile and tune; rdy_peer is its ratio to the peer's
    x_peer, x_eager   speedups
    dist              distance from float32 over eager's: of the output, or of one step's gradients
                      as the mean over the weights
    mem, mem_peer     peak memory over eager's, and over the peer's
    mem_call          as mem, less what was allocated before the step

--cuda-graphs adds a second table, in which every side replays a graph of its forward and backward
pass. Its device times and memory are still those of the step without a graph.
"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from harness.comparison import compare
from harness.output import Output, parser_for, positive
from harness.sides import EAGER, LAYOUTS, SIDES
from networks import DEFAULT, GENERATIVE, MAIN_GENERATIVE, NETWORKS


def make_parser() -> ArgumentParser:
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=[*NETWORKS, "generative"], default=DEFAULT)
    parser.add_argument(
        "--sides",
        nargs="+",
        choices=[*SIDES, *(f"{side}:{layout}" for side in SIDES for layout in LAYOUTS)],
        metavar="SIDE[:LAYOUT]",
        help="default: default eager enable; if generative, eager peer backend enable optimize",
    )
    parser.add_argument("--compile", action="store_true", help="add peer, enable_compiled, backend")
    parser.add_argument(
        "--layouts",
        nargs="+",
        choices=[*LAYOUTS, "best"],
        default=LAYOUTS,
        help="of peer, enable and enable_compiled; with best, the last two follow eager",
    )
    parser.add_argument("--inference", action="store_true", help="in bfloat16, awaiting each call")
    parser.add_argument("--batch", type=positive, help="default: each model's own")
    parser.add_argument("--small", action="store_true", help="inputs that suit a CPU")
    parser.add_argument(
        "--cuda-graphs", action="store_true", help="also time every side as a CUDA graph"
    )
    parser.add_argument(
        "--starts",
        nargs="+",
        choices=["cold", "second"],
        default=[],
        help="second starts the sides again on their stores; kl_decoder then gets a new size too",
    )
    parser.add_argument("--second-process", action="store_true", help="--starts cold second")
    parser.add_argument("--cache-dir", type=Path, help="the store; default: an empty one a model")
    parser.add_argument("--compile-cache", type=Path, help="Inductor's; default: an empty one")
    parser.add_argument("--profile", type=Path, help="a file to append kernel times to")
    parser.add_argument("--steps", type=positive, default=5, help="whose losses are compared")
    parser.add_argument("--rounds", type=positive, help="default: 15, or 5 if generative")
    parser.add_argument("--turn-seconds", type=float, default=0.2, help="timed in each round")
    parser.add_argument(
        "--processes", type=positive, default=28, help="at a time, unless one model needs more"
    )
    parser.add_argument(
        "--optimize-layouts",
        nargs="+",
        choices=[*LAYOUTS, "auto"],
        default=["channels_last"],
        help="with auto, optimize chooses, and holds the GPU while it exports",
    )
    parser.add_argument("--before", type=Path, help="another src/, whose optimize also runs")
    parser.add_argument("--no-preload", action="store_true", help="if an import starts CUDA")
    parser.set_defaults(timeout=600)
    return parser


def parse(arguments: list[str] | None = None) -> Namespace:
    parser = make_parser()
    options = parser.parse_args(arguments)
    groups = (MAIN_GENERATIVE if each == "generative" else [each] for each in options.models)
    options.models = list(dict.fromkeys(model for each in groups for model in each))
    if len({model in GENERATIVE for model in options.models}) > 1:
        parser.error("generative models need a run of their own")
    is_generative = options.models[0] in GENERATIVE
    options.trains = not (is_generative or options.inference)
    options.rounds = options.rounds or (5 if is_generative else 15)
    if options.sides is None:
        generative = ["eager", "peer", "backend", "enable", "optimize"]
        options.sides = generative if is_generative else [*EAGER, "enable"]
    if options.compile:
        options.sides += ["peer", "enable_compiled", "backend"]
    if options.second_process:
        options.starts = ["cold", "second"]
    if options.trains and (options.before or any("optimize" in each for each in options.sides)):
        parser.error("optimize cannot train: add --inference")
    if options.cuda_graphs and options.device != "cuda":
        parser.error(f"--cuda-graphs needs --device cuda, got {options.device}")
    return options


if __name__ == "__main__":
    output = Output(given := parse())
    compare(given, output)
    sys.exit(int(output.failures > 0))
