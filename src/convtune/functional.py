"""conv and conv_transpose: PyTorch's functions with uneven padding and a choice of algorithm."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.jit import is_tracing  # type: ignore[attr-defined]

from convtune import arguments
from convtune.arguments import Padding, Pairs, PerAxis
from convtune.errors import InvalidProblem, Unsupported
from convtune.integrations.torch.operator import convolve
from convtune.problem import Axis, check_channels, check_fit


def conv(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    algorithm: str | None = None,
) -> torch.Tensor:
    """A 1-, 2- or 3-D convolution, as torch.nn.functional.conv2d and its siblings define it.

    `padding` also takes a (low, high) pair for each axis, and "same" with any stride.
    `algorithm` is None to tune, "default" for the heuristic choice, or one algorithm's name.
    Under torch.func, forward-mode AD and torch.jit.trace it is PyTorch's operator that is called,
    which enable() tunes.
    """
    x, weight, bias = _operands(input, weight, bias)
    x_shape, w_shape, rank = _shape(x), _shape(weight), weight.dim() - 2
    check_channels(x_shape, w_shape, groups)
    _check_bias(bias, w_shape[0])
    stride = arguments.per_axis("stride", stride, rank)
    dilation = arguments.per_axis("dilation", dilation, rank)
    reach = arguments.filter_reach(w_shape[2:], dilation)
    pairs = arguments.padding_pairs(padding, arguments.same_totals(x_shape[2:], reach, stride))
    axes = [
        Axis(x_shape[2 + i], w_shape[2 + i], stride[i], dilation[i], *pairs[i]) for i in range(rank)
    ]
    for index, axis in enumerate(axes):
        check_fit(index, axis)

    if _is_modelled(x, weight, algorithm):
        shape = [x_shape[0], w_shape[0], *(axis.outputs for axis in axes)]
        out = _convolve(
            x, weight, bias, "forward", shape, stride, pairs, dilation, groups, algorithm
        )
    else:
        pytorchs = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
        out = pytorchs(
            F.pad(x, arguments.pad_amounts(pairs)), weight, bias, stride, 0, dilation, groups
        )
    return out if x.dim() == input.dim() else out.squeeze(0)


def conv_transpose(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    algorithm: str | None = None,
) -> torch.Tensor:
    """A transposed convolution. With padding "same", each size is multiplied by its stride."""
    x, weight, bias = _operands(input, weight, bias)
    x_shape, w_shape, rank = _shape(x), _shape(weight), weight.dim() - 2
    if x_shape[1] != w_shape[0]:
        raise InvalidProblem(
            f"the input's channels must equal weight[0]: input={x_shape} has {x_shape[1]}, "
            f"but weight={w_shape} takes {w_shape[0]}"
        )
    channels = w_shape[1] * arguments.whole_numbers("groups", [groups], 1)[0]
    check_channels((1, channels, *x_shape[2:]), w_shape, groups)
    _check_bias(bias, channels)
    stride = arguments.per_axis("stride", stride, rank)
    dilation = arguments.per_axis("dilation", dilation, rank)
    extra = arguments.per_axis("output_padding", output_padding, rank, 0)
    if any(extra[i] >= max(stride[i], dilation[i]) for i in range(rank)):
        raise InvalidProblem(
            "output_padding must be less than stride or dilation on each axis: "
            f"output_padding={extra}, stride={stride}, dilation={dilation}"
        )
    reach = arguments.filter_reach(w_shape[2:], dilation)
    pairs = arguments.padding_pairs(padding, [max(reach[i] - stride[i], 0) for i in range(rank)])
    if isinstance(padding, str) and padding.lower() == "same":
        extra = tuple(extra[i] + max(stride[i] - reach[i], 0) for i in range(rank))
    # What is cut from each end of the full result; output padding gives some back.
    cuts = tuple((low, high - more) for (low, high), more in zip(pairs, extra, strict=True))
    sizes = [(x_shape[2 + i] - 1) * stride[i] + reach[i] - sum(cuts[i]) for i in range(rank)]
    if min(sizes) < 1:
        raise InvalidProblem(f"padding={pairs} must leave an output, but its size would be {sizes}")

    if not _is_modelled(x, weight, algorithm):
        pytorchs = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]
        full = pytorchs(x, weight, None, stride, 0, 0, groups, dilation)
        out = F.pad(full, arguments.pad_amounts(cuts, -1))
        out = out if bias is None else out + bias.view(-1, *[1] * rank)
    else:
        # Output past the last window is that of further input, all zero.
        beyond = tuple((0, max(-cuts[i][1], 0) // stride[i]) for i in range(rank))
        source = F.pad(x, arguments.pad_amounts(beyond)) if any(high for _, high in beyond) else x
        pairs = tuple((low, max(high, 0)) for low, high in cuts)
        window = (stride, pairs, dilation, groups, algorithm)
        out = _convolve(
            source, weight, bias, "backward_input", [x_shape[0], channels, *sizes], *window
        )
    return out if x.dim() == input.dim() else out.squeeze(0)


def _convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    direction: str,
    shape: Sequence[int],
    stride: Sequence[int],
    pairs: Pairs,
    dilation: Sequence[int],
    groups: int,
    algorithm: str | None,
) -> torch.Tensor:
    low, high = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    channels_last = _looks_channels_last(x) or _looks_channels_last(weight)
    window = (stride, low, high, dilation, groups, channels_last)
    out: torch.Tensor = convolve(x, weight, bias, direction, shape, *window, algorithm, True)
    return out


def _looks_channels_last(tensor: torch.Tensor) -> bool:
    """PyTorch's own rule; it has no such layout for 1-D."""
    return torch._prims_common.suggest_memory_format(tensor) != torch.contiguous_format


def _operands(input: Any, weight: Any, bias: Any) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """Batched, cast as autocast would, and checked against each other."""
    named = {"input": input, "weight": weight} | ({} if bias is None else {"bias": bias})
    for name, tensor in named.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if not 3 <= weight.dim() <= 5 or weight.dim() - input.dim() not in (0, 1):
        raise InvalidProblem(
            "weight needs 3 to 5 axes, and input as many or, without a batch, one fewer: "
            f"got input={tuple(input.shape)} and weight={tuple(weight.shape)}"
        )
    device = input.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        narrow = torch.get_autocast_dtype(device)
        named = {
            name: t.to(narrow) if t.is_floating_point() and t.dtype != torch.float64 else t
            for name, t in named.items()
        }
    x = named["input"]
    for name, tensor in named.items():
        if (tensor.dtype, tensor.device) != (x.dtype, x.device):
            raise InvalidProblem(
                f"{name} must have the input's dtype and device: it is {tensor.dtype} on "
                f"{tensor.device}, but the input is {x.dtype} on {x.device}"
            )
    return x if x.dim() == weight.dim() else x.unsqueeze(0), named["weight"], named.get("bias")


def _check_bias(bias: torch.Tensor | None, channels: int) -> None:
    if bias is not None and _shape(bias) != (channels,):
        raise InvalidProblem(
            f"bias needs one entry per output channel: there are {channels}, "
            f"but bias has shape {tuple(bias.shape)}"
        )


def _is_modelled(x: torch.Tensor, weight: torch.Tensor, algorithm: str | None) -> bool:
    if (obstacle := _obstacle(x)) and algorithm not in (None, "default", "pytorch"):
        raise Unsupported(f"{algorithm} cannot run {obstacle}: only PyTorch can")
    return obstacle is None and x.numel() > 0 and weight.numel() > 0


def _obstacle(x: torch.Tensor) -> str | None:
    if x.dtype not in arguments.DTYPES.values() or x.device.type not in ("cpu", "cuda"):
        return f"{x.dtype} on {x.device}"
    if is_tracing():  # The trace would hold for these shapes only.
        return "under torch.jit.trace"
    # A custom operator has no forward derivative, and PyTorch would silently take it for zero.
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "under torch.func or forward-mode AD"
    return None


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """Plain numbers, even under torch.jit.trace, which would hand out tensors."""
    if not is_tracing():
        return tuple(tensor.shape)
    tracing = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return tuple(tensor.shape)
    finally:
        torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]
