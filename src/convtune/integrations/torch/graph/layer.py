"""A convolution with constant weights: how to recognise one in a graph, and to widen it."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.fx import Graph, Node

from convtune.core import arguments
from convtune.integrations.torch import operators
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.nodes import aten, unrounded

OWN_CONVOLUTION = operators.convolve
_FORWARD = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default, aten.convolution.default)
_TRANSPOSED = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)
_WHOLE_BITS = 13  # Enough for a 9x9 binomial filter. Learned weights span more, even in 16 bits.
_MULTIPLE = 8
_MOST_GROWTH = 1.5  # Beyond it, the added traffic would outweigh the faster kernels.


@dataclass(frozen=True, eq=False)
class Layer:
    """activation(scale * convolution + side_scale * side + bias).

    `scale` and `bias` have a float64 for each output channel. Nothing is rounded to `dtype` until
    all folding is done.
    """

    weight: torch.Tensor
    scale: torch.Tensor
    bias: torch.Tensor
    dtype: torch.dtype
    output: tuple[int, ...]
    stride: tuple[int, ...]
    low: tuple[int, ...]
    high: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    transposed: bool
    side_scale: float = 0.0
    activation: str = "none"
    negative_slope: float = 0.0

    def then_affine(self, scale: torch.Tensor | float, shift: torch.Tensor | float) -> Self | None:
        """This layer times `scale`, plus `shift`. None if the weights cannot take that in."""
        folded = replace(self, scale=self.scale * scale, bias=self.bias * scale + shift)
        # Such a filter gives exact counts and zeros, and only a power of two keeps it so.
        if (folded.scale.frexp().mantissa.abs() != 0.5).any() and _is_whole(self.weight):
            return None
        limits, unscaled = torch.finfo(self.dtype), self.weight.abs().max().item()
        largest = unscaled * folded.scale.abs().max().item()
        if 0 < largest < min(limits.smallest_normal, unscaled):  # Every weight would lose digits.
            return None
        return folded if largest <= limits.max and folded.bias.abs().max() <= limits.max else None

    def folded_weight(self) -> torch.Tensor:
        by_group: torch.Tensor = self.weight.double().unflatten(0, (self.groups, -1))
        shape = (self.groups, 1, -1) if self.transposed else (self.groups, -1, 1)
        scale = self.scale.view(*shape, *[1] * len(self.stride))
        return (by_group * scale).flatten(0, 1).to(self.dtype)


def _is_whole(weight: torch.Tensor) -> bool:
    """Whether it is small whole numbers times a power of two, as a box or Sobel filter is."""
    values = weight.double()
    if not (largest := values.abs().max().item()):
        return False
    unit = math.ldexp(1, math.frexp(largest)[1] - _WHOLE_BITS)
    return not (values / unit).frac().any()


def fused_layer(input: torch.Tensor, side: torch.Tensor | None) -> torch.Tensor:
    """The target of a node that stands for the Layer in its `meta`, until a layout is chosen."""
    raise TypeError("a graph with layers must be lowered before it runs")


def layers_of(graph: Graph) -> dict[Node, Layer]:
    return {node: node.meta["layer"] for node in graph.nodes if nodes.calls(node, fused_layer)}


def recognise(node: Node) -> tuple[Layer, Node] | None:
    """The layer and its input; None for anything that is left to PyTorch."""
    if (given := _convolution_arguments(node)) is None:
        return None
    out, weight, bias = nodes.traced(node), given["weight"], given["bias"]
    if not nodes.is_constant(weight) or not (bias is None or nodes.is_constant(bias)):
        return None
    x, weight = nodes.traced(given["input"]), unrounded(weight)
    if x is None or x.dim() != weight.dim() or 0 in (x.numel(), out.numel()):
        return None
    if out.dtype not in arguments.DTYPES.values() or out.device.type not in ("cpu", "cuda"):
        return None

    def per_axis(name: str) -> tuple[int, ...]:
        return arguments.per_axis(name, given[name], out.dim() - 2, 0)

    stride, low, high = per_axis("stride"), per_axis("padding"), per_axis("high")
    if given["transposed"]:
        high = tuple(cut - more for cut, more in zip(high, per_axis("output_padding"), strict=True))
        if any(-cut >= step for cut, step in zip(high, stride, strict=True)):
            return None  # No forward convolution has these sizes.
    ones = weight.new_ones(out.shape[1], dtype=torch.float64)
    layer = Layer(
        weight=weight,
        scale=ones,
        bias=torch.zeros_like(ones) if bias is None else unrounded(bias).double(),
        dtype=out.dtype,
        output=tuple(out.shape),
        stride=stride,
        low=low,
        high=tuple(max(cut, 0) for cut in high),
        dilation=per_axis("dilation"),
        groups=given["groups"],
        transposed=given["transposed"],
    )
    return layer, given["input"]


def _convolution_arguments(node: Node) -> dict[str, Any] | None:
    """Under aten.convolution's names, and with `high` for the padding at the end."""
    if not nodes.calls(node, *_FORWARD, *_TRANSPOSED, OWN_CONVOLUTION):
        return None
    given = nodes.arguments_of(node)
    if node.target is not OWN_CONVOLUTION:
        return {"transposed": node.target in _TRANSPOSED, "high": given["padding"]} | given
    if given["direction"] != "forward" or given["algorithm"] is not None:
        return None
    renamed = {"input": given["a"], "weight": given["b"], "padding": given["low"]}
    return given | renamed | {"transposed": False}


def widen_channels(graph: Graph) -> None:
    """Rounds awkward channel counts up, where only convolutions see the channels.

    The fastest kernels need each pixel on a 16-byte boundary. The added channels repeat real ones,
    and each reader shares a channel's weights between the two. Channels of zeros would not do:
    zero times an infinity is NaN.
    """
    for node in layers_of(graph):
        layer = node.meta["layer"]
        channels, pixels = layer.output[1], math.prod(layer.output[2:])
        extra = -channels % _MULTIPLE
        if not extra or (pixels > 1 and channels + extra > _MOST_GROWTH * channels):
            continue
        if layer.groups > 1 or not _only_layers_see(node):
            continue
        while extra:
            count = min(extra, node.meta["layer"].output[1])
            _repeat_channels(node, count)
            extra -= count


def _only_layers_see(node: Node) -> bool:
    """Whether this layer's channels end in ungrouped layers, perhaps by way of depthwise ones."""
    if node.meta["layer"].transposed or node.args[1] is not None:
        return False
    for user in node.users:
        reader = user.meta.get("layer")
        if reader is None or reader.transposed or user.args[1] is node:
            return False
        if reader.groups > 1 and not (_is_depthwise(reader) and _only_layers_see(user)):
            return False
    return True


def _is_depthwise(layer: Layer) -> bool:
    return layer.weight.shape[:2] == (layer.groups, 1)


def _repeat_channels(node: Node, count: int) -> None:
    """Appends copies of the first `count` output channels."""
    layer = node.meta["layer"]
    batch, channels, *space = layer.output
    node.meta["layer"] = replace(
        layer,
        weight=torch.cat([layer.weight, layer.weight[:count]]),
        scale=torch.cat([layer.scale, layer.scale[:count]]),
        bias=torch.cat([layer.bias, layer.bias[:count]]),
        output=(batch, channels + count, *space),
        groups=layer.groups + count if layer.groups > 1 else 1,
    )
    for user in node.users:
        reader = user.meta["layer"]
        if reader.groups > 1:
            _repeat_channels(user, count)
        else:
            user.meta["layer"] = _with_shared_weights(reader, count)


def _with_shared_weights(reader: Layer, count: int) -> Layer:
    weight = reader.folded_weight()  # Rounded first, so that the two shares add up exactly.
    shared = weight[:, :count]
    half = shared / 2
    # The smallest number has no half, and must not become a zero.
    other = torch.where(half == 0, shared, half)
    weight = torch.cat([shared - half, weight[:, count:], other], 1)
    return replace(reader, weight=weight, scale=torch.ones_like(reader.scale))
