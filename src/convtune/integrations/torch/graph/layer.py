"""A convolution as one node, whichever operator stood for it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from convtune.core import arguments
from convtune.core.problem import Direction
from convtune.integrations.torch import operators
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.builder import Builder, Value
from convtune.integrations.torch.graph.nodes import aten

OWN_CONVOLUTION = operators.convolve
_FORWARD = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default, aten.convolution.default)
_TRANSPOSED = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)


@dataclass(frozen=True)
class Layer:
    """activation(scale * convolution + side_scale * side + bias). The names are a Problem's."""

    direction: Direction
    stride: tuple[int, ...]
    low: tuple[int, ...]
    high: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    scale: float = 1.0
    side_scale: float = 0.0
    activation: str = "none"
    negative_slope: float = 0.0
    prologue: tuple[str, float] | None = None  # Its activation and slope. It excludes an epilogue.


class Operands(NamedTuple):
    """A layer node's arguments. `scales` replaces `scale`; a plain forward layer has no `shape`."""

    a: Value
    b: Value
    bias: Value = None
    side: Value = None
    scales: Value = None
    shape: Any = None
    source_scale: Value = None
    source_shift: Value = None


def fused_layer(*operands: Any) -> torch.Tensor:
    """The target of a node that stands for the Layer in its `meta`, until a layout is chosen."""
    raise TypeError("a graph with layers must be lowered before it runs")


def layers_of(graph: Graph) -> dict[Node, Layer]:
    return {node: node.meta["layer"] for node in graph.nodes if nodes.calls(node, fused_layer)}


def operands_of(node: Node) -> Operands:
    return Operands(*node.args)


def image_shapes(graph: Graph) -> set[str]:
    """Of what layers read and write. Another tensor's second axis need not be its channels."""
    layers = [
        node for node, layer in layers_of(graph).items() if layer.direction != "backward_filter"
    ]
    return {nodes.shape_key(each) for node in layers for each in (node, operands_of(node).a)}


def add_layer(before: Node, layer: Layer, operands: Operands, like: torch.Tensor) -> Node:
    node = nodes.add_call(before, fused_layer, *map(Builder(before).node, operands), like=like)
    node.meta["layer"] = layer
    return node


def recognise(graph: Graph) -> None:
    """Makes a layer of each convolution, and of each gradient of one, that a Problem can be."""
    for node in list(graph.nodes):
        if nodes.calls(node, aten.convolution_backward.default):
            _recognise_gradients(node)
        elif (given := _convolution_arguments(node)) is not None:
            _recognise_convolution(node, given)
    nodes.prune(graph)


def _convolution_arguments(node: Node) -> dict[str, Any] | None:
    """Under aten.convolution's names, and with `high` for the padding at the end."""
    if not nodes.calls(node, *_FORWARD, *_TRANSPOSED, OWN_CONVOLUTION):
        return None
    given = nodes.arguments_of(node)
    if node.target is not OWN_CONVOLUTION:
        return {"transposed": node.target in _TRANSPOSED} | given
    if given["direction"] != "forward" or given["algorithm"] is not None:
        return None
    renamed = {"input": given["a"], "weight": given["b"], "padding": given["low"]}
    return given | renamed | {"transposed": False}


def _recognise_convolution(node: Node, given: dict[str, Any]) -> None:
    direction: Direction = "backward_input" if given["transposed"] else "forward"
    if (layer := _layer(direction, given, node)) is None:
        return
    operands = Operands(given["input"], given["weight"], given["bias"])
    if given["transposed"]:
        build, out = Builder(node), nodes.traced(node)
        batch, _, *sizes = build.shape(operands.a)
        ends = zip(
            sizes, layer.stride, out.shape[2:], nodes.traced(operands.a).shape[2:], strict=True
        )
        space = [
            build.plus(build.times(size, step), nodes.example(made) - step * nodes.example(read))
            for size, step, made, read in ends
        ]
        operands = operands._replace(shape=[batch, int(out.shape[1]), *space])
    nodes.replace(node, add_layer(node, layer, operands, nodes.traced(node)))


def _recognise_gradients(node: Node) -> None:
    given = nodes.arguments_of(node)
    gradient, x, weight = given["grad_output"], given["input"], given["weight"]
    is_transposed = given["transposed"]
    for_input = _layer("forward" if is_transposed else "backward_input", given, gradient)
    for_weight = _layer("backward_filter", given, gradient)
    if for_input is None or for_weight is None:
        return
    for result in list(node.users):
        build, like = Builder(node), result.meta.get("val")
        if like is None:
            continue
        if result.args[1] == 0:
            operands = Operands(gradient, weight, shape=None if is_transposed else build.shape(x))
            made = add_layer(node, for_input, operands, like)
        elif result.args[1] == 1:
            pair = (gradient, x) if is_transposed else (x, gradient)
            made = add_layer(node, for_weight, Operands(*pair, shape=build.shape(weight)), like)
        else:
            made = build(aten.sum.dim_IntList, gradient, [0, *range(2, 2 + len(for_input.stride))])
        nodes.replace(result, made)


def _layer(direction: Direction, given: dict[str, Any], output: Node) -> Layer | None:
    """None for anything that is left to PyTorch."""
    tensors = (output, given["input"], given["weight"], given.get("bias"))
    out, x, weight, *_ = fakes = [nodes.traced(each) for each in tensors if each is not None]
    if any(each is None or not nodes.example(each.numel()) for each in fakes):
        return None
    if x.dim() != weight.dim() or not nodes.is_static([*weight.shape, x.shape[1], out.shape[1]]):
        return None
    if len({(each.dtype, each.device) for each in fakes}) > 1:
        return None
    if out.dtype not in arguments.DTYPES.values() or out.device.type not in ("cpu", "cuda"):
        return None
    window = [given[name] for name in ("stride", "padding", "dilation")]
    window += [given.get("high", given["padding"]), given.get("output_padding", [0])]
    if any(isinstance(each, Node) for part in (*window, [given["groups"]]) for each in part):
        return None
    stride, low, dilation, high, extra = (
        arguments.per_axis("window", each, x.dim() - 2, 0) for each in window
    )
    if given["transposed"]:
        high = tuple(cut - more for cut, more in zip(high, extra, strict=True))
        if any(-cut >= step for cut, step in zip(high, stride, strict=True)):
            return None  # No forward convolution has these sizes.
    high = tuple(max(cut, 0) for cut in high)
    return Layer(direction, stride, low, high, dilation, given["groups"])
