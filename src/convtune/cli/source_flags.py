"""The flags that state a convolution, or complete a model. Nothing here may import PyTorch."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from convtune.formats import spellings

Value = TypeVar("Value")

# Named as Layer.of names them.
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


def shape(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("one convolution", "Sizes are in PyTorch's order.")
    for flag, help in {
        "--input": "batch x channels x image: 8x64x56x56",
        "--weight": "output channels x input channels per group x filter: 64x64x3x3",
        "--stride": "one number, or one per axis; default: 1",
        "--dilation": "default: 1",
        "--output-padding": "of a transposed convolution; default: 0",
    }.items():
        group.add_argument(flag, type=_read(spellings.sizes), metavar="SIZES", help=help)
    help = "1, 1x2, 0:1x0:1 where uneven, same or valid; default: 0"
    group.add_argument("--padding", type=_read(spellings.padding), metavar="SIZES", help=help)
    group.add_argument("--groups", type=_read(_size), metavar="N", help="default: 1")
    help = "with the shapes of conv_transpose"
    group.add_argument("--transposed", action="store_true", default=None, help=help)


def model_sizes(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sizes of a model")
    help = "replaces the workload's; default for a model's name: 32"
    group.add_argument("--batch", type=_read(_size), metavar="N", help=help)
    help = "224 or 480x640, for a model's name or a file with dynamic sizes"
    group.add_argument("--image-size", type=_read(_sizes), metavar="SIZES", help=help)
    help = "a dynamic size of an ONNX or torch.export file; may be repeated"
    group.add_argument("--dim", type=_read(_dim), action="append", metavar="NAME=N", help=help)


def _read(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    def read(text: str) -> Value:
        try:
            return parse(text)
        except ValueError as rule:
            raise argparse.ArgumentTypeError(f"must be {rule}, got {text!r}") from None

    return read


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
