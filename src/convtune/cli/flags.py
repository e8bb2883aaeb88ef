"""The flags that commands share. Nothing here may import PyTorch."""

import argparse
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, get_args

from convtune.cli.scripts import workload
from convtune.core.files import expanded
from convtune.core.settings import EFFORTS, Mode
from convtune.formats import spellings

_WORKLOAD = (
    "a file (CSV, ONNX, torch.export, HLO, an XLA autotune dump, MIOpenDriver or benchdnn lines), "
    "- for standard input, timm:NAME, torchvision:NAME, or a built-in workload: small, inception, "
    "suite, models, or one model (resnet50, convnext_tiny, ...)"
)
_LONGEST_TIMEOUT = 86400
_RATES = (1e-6, 1e9)

Value = TypeVar("Value")

# Named as ConvLayer.of names them.
SHAPE_FLAGS = (
    "input",
    "weight",
    "stride",
    "padding",
    "dilation",
    "groups",
    "transposed",
    "output_padding",
)


def workloads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workloads", nargs="*", type=workload, metavar="WORKLOAD", help=_WORKLOAD)
    _shape(parser)
    _model_sizes(parser)


def workloads_and_device(parser: argparse.ArgumentParser) -> None:
    help = f"{_WORKLOAD}; default: one sized for the device"
    parser.add_argument("workloads", nargs="*", type=workload, metavar="WORKLOAD", help=help)
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU, if there is one")
    _shape(parser)
    _model_sizes(parser)


def json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def bench(parser: argparse.ArgumentParser) -> None:
    _timeout(parser, "a problem fails if one side takes longer over one step")
    help = "append a line of JSON to FILE as each problem finishes"
    parser.add_argument("--output", type=path, metavar="FILE", help=help)


def log(parser: argparse.ArgumentParser) -> None:
    help = "append a record of each tuning to FILE; outranks CONVTUNE_LOG"
    parser.add_argument("--log", type=_not_a_folder, metavar="FILE", help=help)


def load(parser: argparse.ArgumentParser) -> None:
    help = "first run a Python file, or import a module, that registers algorithms; repeatable"
    parser.add_argument("--load", action="append", default=[], metavar="FILE_OR_MODULE", help=help)


def supervision(parser: argparse.ArgumentParser) -> None:
    _timeout(parser, "a candidate counts as hung if one step of it takes longer")


def ranks(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "ranks", "With RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set, as by torchrun."
    )
    group.add_argument(
        "--cluster",
        action=argparse.BooleanOptionalAction,
        help="share the workload with the other ranks; outranks CONVTUNE_CLUSTER; default: yes",
    )
    group.add_argument(
        "--rank-timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="a rank, or the job's store, counts as lost after this long in silence; default: 60",
    )


def candidate(parser: argparse.ArgumentParser) -> None:
    help = "the arguments of convtune.Problem as a JSON object, as warnings and --json print them"
    parser.add_argument("problem", metavar="PROBLEM_JSON", help=help)
    parser.add_argument("algorithm", metavar="ALGORITHM", help="its name")
    help = "one configuration, as a JSON object of whole numbers; default: each of them"
    parser.add_argument("--config", metavar="JSON", help=help)
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the problem's")


def program(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FLAGS] (SCRIPT | -m MODULE) [ARGS...]"
    help = "the program and its arguments; every flag after its name is its own"
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help=help)
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")


def compare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The program runs several times, and has its effects each time."
    help = "how many steps each run times; default: as many as take a second, from 5 to 200"
    parser.add_argument("--steps", type=int, metavar="N", help=help)
    help = "how many timed runs each side gets; default: 3"
    parser.add_argument("--runs", type=int, default=3, metavar="N", help=help)
    parser.add_argument("--html", type=path, metavar="FILE", help="also write a page")


def run(parser: argparse.ArgumentParser) -> None:
    help = "tune nothing, and write the program's convolutions to FILE as a workload"
    parser.add_argument("--record", type=path, metavar="FILE", help=help)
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
    group.add_argument(
        "--contain-nan",
        action=argparse.BooleanOptionalAction,
        help="leave out algorithms that spread a NaN or infinity beyond its window; default: no",
    )
    group.add_argument(
        "--fast-math",
        action=argparse.BooleanOptionalAction,
        help="let FFT, Winograd and others win that are no drop-in for PyTorch's; default: no",
    )
    group.add_argument("--cache-dir", metavar="FOLDER", help="where decisions are stored")


def _shape(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("one convolution", "Sizes are in PyTorch's order.")
    for flag, help in {
        "--input": "batch x channels x image: 8x64x56x56",
        "--weight": "output channels x input channels per group x filter: 64x64x3x3",
        "--stride": "one number, or one per axis; default: 1",
        "--dilation": "default: 1",
        "--output-padding": "of a transposed convolution; default: 0",
    }.items():
        group.add_argument(flag, type=_checked(spellings.sizes), metavar="SIZES", help=help)
    help = "1, 1x2, 0:1x0:1 where uneven, same or valid; default: 0"
    group.add_argument("--padding", type=_checked(spellings.padding), metavar="SIZES", help=help)
    group.add_argument("--groups", type=_checked(_size), metavar="N", help="default: 1")
    help = "with the shapes of conv_transpose"
    group.add_argument("--transposed", action="store_true", default=None, help=help)


def _model_sizes(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sizes of a model")
    help = "replaces the workload's; default for a model's name: 32"
    group.add_argument("--batch", type=_checked(_size), metavar="N", help=help)
    help = "224 or 480x640, for a model's name or a file with dynamic sizes"
    group.add_argument("--image-size", type=_checked(_sizes), metavar="SIZES", help=help)
    help = "a dynamic size of an ONNX or torch.export file; may be repeated"
    group.add_argument("--dim", type=_checked(_dim), action="append", metavar="NAME=N", help=help)


def _timeout(parser: argparse.ArgumentParser, effect: str) -> None:
    help = f"{effect}; default: 300"
    parser.add_argument("--timeout", type=_seconds, default=300.0, metavar="SECONDS", help=help)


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


def _checked(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """A flag's type, from a function whose ValueError completes "must be ..."."""

    def read(text: str) -> Value:
        try:
            return parse(text)
        except ValueError as rule:
            raise argparse.ArgumentTypeError(f"must be {rule}, got {text!r}") from None

    return read


@_checked
def path(text: str) -> Path:
    """A shell leaves the ~ of --output=~/x as it is. Absolute if ./~name would lose its dot."""
    return expanded(text).absolute() if text.startswith("./~") else expanded(text)


@_checked
def rate(text: str) -> float:
    least, most = _RATES
    with contextlib.suppress(ValueError):
        if least <= (value := float(text)) <= most:
            return value * 1e12
    raise ValueError(f"a number from {least:g} to {most:g}")


@_checked
def _not_a_folder(text: str) -> str:
    if text.endswith(("/", os.sep)) or os.path.isdir(os.path.expanduser(text)):  # noqa: PTH111, PTH112
        raise ValueError("a file, not a folder")
    return text


@_checked
def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("a whole number of 1 or more")
    return int(text)


@_checked
def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text)) <= _LONGEST_TIMEOUT:
            return seconds
    raise ValueError(f"above 0 and at most {_LONGEST_TIMEOUT}, in seconds")


def _size(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 1 << 31:
        raise ValueError(f"a whole number from 1 to {(1 << 31) - 1}")
    return int(text)


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(_size(str(size)) for size in spellings.sizes(text))


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise ValueError("a name and its size, such as height=224")
    return name, _size(size)
