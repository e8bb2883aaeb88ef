"""From a GeneralConvolution to HLO text."""

from collections.abc import Iterable

from convtune.errors import InvalidProblem
from convtune.rewriter.convolution import GeneralConvolution
from convtune.rewriter.hlo.names import DTYPES, KINDS

_ELEMENTS = {dtype: name for name, dtype in DTYPES.items()}
_KIND_NAMES = {direction: name for name, direction in KINDS.items()}


def to_hlo(conv: GeneralConvolution) -> str:
    """One instruction, which parse() reads back. Where rhs came from is left out."""
    if conv.dtype not in _ELEMENTS:
        raise InvalidProblem(f"HLO has no element type for dtype {conv.dtype!r}")
    lhs, rhs, out = (
        f"{_ELEMENTS[conv.dtype]}[{_joined(',', shape)}]"
        for shape in (conv.lhs_shape, conv.rhs_shape, conv.out_shape)
    )
    parts = {
        f"%conv = {out} convolution({lhs} %lhs, {rhs} %rhs)": True,
        f"window={{{_window(conv)}}}": conv.rank > 0,
        f"dim_labels={conv.dimensions.labels}": True,
        f"feature_group_count={conv.feature_group_count}": conv.feature_group_count > 1,
        f"batch_group_count={conv.batch_group_count}": conv.batch_group_count > 1,
        f"convolution_kind={_KIND_NAMES.get(conv.kind or '')}": conv.kind is not None,
    }
    return ", ".join(text for text, shown in parts.items() if shown)


def _window(conv: GeneralConvolution) -> str:
    is_implied = conv.kind == "backward_input"  # dgrad stands for a reversal.
    fields = (
        ("size", [axis.taps for axis in conv.axes], None),
        ("stride", conv.strides, 1),
        ("pad", [f"{low}_{high}" for low, high in conv.padding], "0_0"),
        ("lhs_dilate", conv.lhs_dilation, 1),
        ("rhs_dilate", conv.rhs_dilation, 1),
        ("rhs_reversal", [int(flag != is_implied) for flag in conv.reversal], 0),
    )
    return " ".join(
        f"{name}={_joined('x', values)}"
        for name, values, default in fields
        if any(value != default for value in values)
    )


def _joined(separator: str, values: Iterable[object]) -> str:
    return separator.join(map(str, values))
