"""A Layer from ONNX's Conv or ConvTranspose."""

from collections.abc import Mapping, Sequence
from typing import Any

from convtune.arguments import per_axis
from convtune.arithmetic import ceil_div
from convtune.formats.fitting import Axis, check_rank, fitted_layer
from convtune.formats.layer import Layer

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def onnx_layer(
    name: str,
    input: Sequence[int],
    weight: Sequence[int],
    attributes: Mapping[str, Any],
    *,
    transposed: bool,
    **fields: Any,
) -> Layer:
    check_rank(rank := len(input) - 2)
    auto = attributes.get("auto_pad", b"").decode(errors="replace") or "NOTSET"
    if auto not in _AUTO_PADS:
        raise ValueError(f"auto_pad must be one of {', '.join(_AUTO_PADS)}, got {auto!r}")
    pads = (auto == "NOTSET" and attributes.get("pads")) or [0] * 2 * rank
    if len(weight) != len(input) or len(pads) != 2 * rank:
        raise ValueError(
            f"input={tuple(input)} needs a weight of {len(input)} axes and {2 * rank} pads, "
            f"got weight={tuple(weight)} and pads={tuple(pads)}"
        )
    stride, dilation = (per_axis(k, attributes.get(k, 1), rank) for k in ("strides", "dilations"))
    extra = per_axis("output_padding", attributes.get("output_padding", 0), rank, 0)
    # Older exporters put the batch and the channels in output_shape too.
    wanted = attributes.get("output_shape", [])[-rank:]
    axes = []
    for i, (size, taps) in enumerate(zip(input[2:], weight[2:], strict=True)):
        reach, step = (taps - 1) * dilation[i] + 1, stride[i]
        low, total = pads[i], pads[i] + pads[rank + i]
        if transposed:
            whole = (size - 1) * step + reach + extra[i]
            outputs = whole - total
            if wanted or auto.startswith("SAME"):
                outputs = per_axis("output_shape", wanted, rank)[i] if wanted else size * step
                low = _low(whole - outputs, auto)
        elif auto.startswith("SAME"):
            outputs = ceil_div(size, step)
            low = _low((outputs - 1) * step + reach - size, auto)
        else:
            outputs = (size + total - reach) // step + 1
        axes.append(Axis(size, taps, step, dilation[i], low, outputs))
    fields |= {"groups": attributes.get("group", 1), "transposed": transposed}
    return fitted_layer(name, input[:2], weight[:2], axes, **fields)


def _low(total: int, auto: str) -> int:
    """Only SAME_UPPER puts the odd element at the end."""
    return max(total + (auto != "SAME_UPPER"), 0) // 2
