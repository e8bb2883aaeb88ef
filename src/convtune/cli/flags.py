"""The flags that commands share. Nothing here may import PyTorch."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from convtune.cli import source_flags
from convtune.formats import spellings
from convtune.settings import EFFORTS, Mode

# command(name, purpose, *functions that add flags) adds a command, and returns its parser.
AddCommand = Callable[..., argparse.ArgumentParser]

_WORKLOAD = (
    "a file (CSV, ONNX, torch.export, HLO, an XLA autotune dump, MIOpenDriver or benchdnn lines), "
    "- for standard input, timm:NAME, torchvision:NAME, or a built-in workload: small, inception, "
    "suite, models, or one model (resnet50, convnext_tiny, ...)"
)
_LONGEST_TIMEOUT = 86400


def workloads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=_WORKLOAD)
    source_flags.shape(parser)
    source_flags.model_sizes(parser)


def workloads_and_device(parser: argparse.ArgumentParser) -> None:
    help = f"{_WORKLOAD}; default: one sized for the device"
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=help)
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU, if there is one")
    source_flags.shape(parser)
    source_flags.model_sizes(parser)


def json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def output(parser: argparse.ArgumentParser) -> None:
    help = "append a line of JSON to FILE as each problem finishes"
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=300.0,
        metavar="SECONDS",
        help="a problem fails if one side takes longer over one step; default: 300",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help=help)


def log(parser: argparse.ArgumentParser) -> None:
    help = "append a record of each tuning to FILE; outranks CONVTUNE_LOG"
    parser.add_argument("--log", metavar="FILE", help=help)


def program(parser: argparse.ArgumentParser) -> None:
    help = "the program and its arguments; every flag after its name is its own"
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help=help)
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    help = "tune nothing, and write the program's convolutions to FILE as a workload"
    parser.add_argument("--record", type=Path, metavar="FILE", help=help)
    parser.add_argument(
        "--mode",
        choices=get_args(Mode),
        help="on a new convolution: tune it (default), use the default algorithm (cached), or "
        "raise (strict); off leaves PyTorch alone",
    )


def selection(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "selection",
        "Lists are comma-separated, or the flag is repeated. --direction, --dtype and --layout "
        "filter the layers that state a value, and supply it to the others.",
    )
    lists: list[tuple[str, Callable[[str], str], str]] = [
        ("--name", str, "layers' names, or globs"),
        ("--family", str, "families (pointwise, dense2d, thin, ...), or globs"),
        (
            "--direction",
            spellings.direction,
            "forward, backward_input, backward_filter; default: all",
        ),
        ("--dtype", spellings.dtype, "float32 (default), float16, bfloat16, float64"),
        ("--layout", spellings.layout, "channels_first (default), channels_last"),
    ]
    for flag, read, help in lists:
        group.add_argument(flag, type=_list_of(read), action="extend", metavar="LIST", help=help)
    group.add_argument("--bias", action="store_true", help="give layers a bias, unless they say")
    group.add_argument("--sample", type=_positive, metavar="N", help="take N problems at random")
    group.add_argument("--seed", type=int, default=0, metavar="S", help="of the sample; default: 0")


def settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "Each outranks its CONVTUNE_ variable.")
    group.add_argument("--effort", choices=EFFORTS, help="how widely to search; default: normal")
    group.add_argument("--workspace-limit", metavar="SIZE", help="0, 512MiB, ...; default: 4GiB")
    group.add_argument(
        "--deterministic",
        action=argparse.BooleanOptionalAction,
        help="use only algorithms that repeat bit for bit; default: as PyTorch's flags say",
    )
    group.add_argument("--cache-dir", metavar="FOLDER", help="where decisions are stored")


def _list_of(read: Callable[[str], str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        items = [item.strip() for item in text.split(",") if item.strip()]
        if not items:
            raise argparse.ArgumentTypeError("needs a value")
        try:
            return [read(item) for item in items]
        except ValueError as rule:
            raise argparse.ArgumentTypeError(f"each value must be {rule}, got {text!r}") from None

    return parse


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, got {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) <= _LONGEST_TIMEOUT:
        raise argparse.ArgumentTypeError(
            f"must be above 0 and at most {_LONGEST_TIMEOUT}, got {text}"
        )
    return seconds
