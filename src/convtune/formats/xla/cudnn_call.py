"""XLA's calls into cuDNN. Their window and dim_labels are the forward ones in every direction."""

import re
from typing import Any

from convtune.errors import Unsupported
from convtune.formats.findings import held_dtype
from convtune.formats.fitting import Axis, fitted_layer
from convtune.formats.layer import Layer
from convtune.rewriter import DimensionNumbers, GeneralConvolution
from convtune.rewriter.hlo.instructions import Instruction
from convtune.rewriter.hlo.tokens import Token, spelled
from convtune.rewriter.hlo.window import read_window

# The direction, and where input, filter and output stand among the two operands and the result.
_TARGETS = {
    "Forward": ("forward", (0, 1, 2)),
    "ForwardGraph": ("forward", (0, 1, 2)),
    "BiasActivationForward": ("forward", (0, 1, 2)),
    "BackwardInput": ("backward_input", (2, 1, 0)),
    "BackwardFilter": ("backward_filter", (0, 2, 1)),
}


def layer_of_call(name: str, target: str, call: Instruction) -> Layer:
    """`target` is what follows __cudnn$conv."""
    if target not in _TARGETS:
        raise Unsupported(f"__cudnn$conv{target} is not known")
    direction, order = _TARGETS[target]
    result, labels = call.array_type(), call.attribute("dim_labels")
    if len(call.operands) < 2 or result is None or labels is None:
        raise ValueError("a cuDNN call needs two operands, its result's shape and dim_labels")
    first = call.operands[0]
    if not any(token.text == "[" for token in first.written) and first.definition is None:
        raise Unsupported("its operands are named without their shapes; give the whole module")
    types = [first.array_type(), call.operands[1].array_type(), result]
    dtype = held_dtype(types[0].dtype)
    input, weight, output = (types[at].shape for at in order)
    window = call.attribute("window")
    fields = read_window(window) if window else {}
    fields.pop("size", None)
    conv = _forward(input, weight, labels.text, fields)
    if conv.out_shape != output:
        raise ValueError(
            "the output's shape must follow from input, filter, window and dim_labels: "
            f"they give {conv.out_shape}, but it is {output}"
        )
    if max(conv.lhs_dilation, default=1) > 1:
        raise Unsupported(f"cuDNN has no lhs_dilate, got {conv.lhs_dilation}")
    written = first.definition.declared if first.definition else first.written
    channels = (conv.dimensions.out if order[0] else conv.dimensions.lhs)[1]
    return fitted_layer(
        name,
        [input[axis] for axis in conv.dimensions.lhs[:2]],
        [weight[axis] for axis in conv.dimensions.rhs[:2]],
        [Axis(a.size, a.taps, a.stride, a.rhs_dilation, a.low, a.outputs) for a in conv.axes],
        groups=conv.feature_group_count,
        dtype=dtype,
        layout="channels_last" if _innermost(written, len(input)) == channels else "channels_first",
        direction=direction,
        bias=target == "BiasActivationForward",
    )


def _forward(
    input: tuple[int, ...], weight: tuple[int, ...], labels: str, window: dict[str, Any]
) -> GeneralConvolution:
    # Groups are taken from the shapes, as a filter's gradient may state them as batch groups.
    numbers, groups = DimensionNumbers.from_labels(labels), 1
    if len(input) == len(weight) == len(numbers.lhs) and weight[numbers.rhs[1]]:
        groups = max(input[numbers.lhs[1]] // weight[numbers.rhs[1]], 1)
    return GeneralConvolution(input, weight, labels, feature_group_count=groups, **window)


def _innermost(written: list[Token], rank: int) -> int:
    """A layout such as {1,3,2,0} lists the axes from the innermost."""
    layout = next((spelled(token.inside) for token in written if token.text == "{"), "")
    first = re.match("[0-9]{1,2}", layout)
    return int(first[0]) if first else rank - 1
