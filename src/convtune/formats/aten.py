"""A Layer from the arguments of one of PyTorch's convolution operators."""

from collections.abc import Sequence
from typing import Any

from convtune.errors import Unsupported
from convtune.formats.fitting import check_rank
from convtune.formats.layer import Layer
from convtune.layouts import is_dense

# The arguments of aten::convolution after its tensors, which Layer names alike.
WINDOW = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def aten_layer(name: str, input: Sequence[int], weight: Sequence[int], **fields: Any) -> Layer:
    if len(input) == len(weight) - 1:  # One image, without a batch.
        input = (1, *input)
    check_rank(len(input) - 2)
    if 0 in (*input, *weight):
        raise Unsupported(f"a tensor is empty: input={tuple(input)}, weight={tuple(weight)}")
    if not fields.get("transposed"):  # PyTorch ignores it then.
        fields.pop("output_padding", None)
    return Layer.of(name, input, weight, **fields)


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """False for a tensor that fits both layouts."""
    return is_dense(shape, strides, "channels_last") and not is_dense(
        shape, strides, "channels_first"
    )
