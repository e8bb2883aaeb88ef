"""Gives a graph's layers a layout, and makes each one a call of an operator."""

import operator
from typing import Any

from torch.fx import Graph, Node

from convtune.core.layouts import Layout, in_layout, memory_order
from convtune.integrations.torch import operators
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.attention import replace_wide_attention
from convtune.integrations.torch.graph.boundaries import must_be_saved
from convtune.integrations.torch.graph.builder import like
from convtune.integrations.torch.graph.layer import Layer, layers_of, operands_of
from convtune.integrations.torch.graph.regions import fuse_regions
from convtune.integrations.torch.graph.simplify import arranged

# Each function skips some of its operator's host time.
SHORTCUTS = {
    operators.call_convolve: operators.convolve,
    operators.call_convolve_prologue: operators.convolve_prologue,
    operators.call_convolve_statistics: operators.convolve_statistics,
    operators.call_fused_conv_inference: operators.fused_conv_inference,
    operators.call_fused_conv_statistics: operators.fused_conv_statistics,
    operators.call_statistics: operators.statistics,
}


def lower(graph: Graph, layout: Layout) -> Graph:
    """A lowered copy that runs without a compiler."""
    lowered = copy_of(graph)
    lower_in_place(lowered, dict.fromkeys(layers_of(lowered), layout))
    replace_wide_attention(lowered)
    fuse_regions(lowered)
    return lowered


def lower_in_place(graph: Graph, layouts: dict[Node, Layout]) -> None:
    """A layer's call keeps its `meta`."""
    made: dict[tuple[Node, Layout], Node] = {}
    for node, layout in layouts.items():
        a, b, bias, side, *_ = operands_of(node)
        for operand in filter(None, (a, b, side)):
            if layouts.get(operand) != layout:
                if (operand, layout) not in made:
                    made[operand, layout] = _arrange(operand, node, layout)
                node.replace_input_with(operand, made[operand, layout])
        if nodes.is_constant(bias):
            dense = nodes.constant(bias).contiguous()
            node.replace_input_with(bias, nodes.add_constant(graph, dense, "bias"))
    for node, layout in layouts.items():
        _call_operator(node, node.meta["layer"], layout)
    for node in graph.find_nodes(op="call_function", target=operators.statistics):
        node.target = operators.call_statistics
    nodes.prune(graph)


def _arrange(operand: Node, first_user: Node, layout: Layout) -> Node:
    """Puts an operand in the layout once. The operator would, but for each layer that reads it."""
    if nodes.is_constant(operand):
        value = in_layout(nodes.constant(operand), layout)
        return nodes.add_constant(operand.graph, value, "weight")
    return arranged(first_user, operand, memory_order(like(operand).dim(), layout))


def _call_operator(node: Node, layer: Layer, layout: Layout) -> None:
    a, b, bias, side, scales, shape, *affine = operands_of(node)
    window = (layer.stride, layer.low, layer.high, layer.dilation, layer.groups)
    last, question = layout == "channels_last", _question_for(node)
    algorithm, insist, vectored = None, True, False
    if layer.direction == "forward" and layer.prologue is None:
        factors = (layer.scale, scales, layer.side_scale, None)
        epilogue = (layer.activation, layer.negative_slope)
        node.args = (a, b, bias, side, *factors, *window, *epilogue, last)
        node.target = operators.call_fused_conv_inference
        if question:
            node.args += (algorithm, vectored)
            node.target = operators.call_fused_conv_statistics
    else:
        node.args = (a, b, bias, layer.direction, shape, *window, last, algorithm, insist)
        node.target = operators.call_convolve
        if layer.prologue or question:
            node.args += (*affine, *(layer.prologue or ("none", 0.0)))
            node.target = (
                operators.call_convolve_statistics if question else operators.call_convolve_prologue
            )
    if question:
        _take_answers(node, question)


def _question_for(node: Node) -> Node | None:
    """A call for the statistics of the layer's result, which the layer can return instead."""
    if must_be_saved(node):  # PyTorch saves that only if it is an operator's one result.
        return None
    return next((user for user in node.users if nodes.calls(user, operators.statistics)), None)


def _take_answers(node: Node, question: Node) -> None:
    others = [user for user in node.users if user is not question]
    node.args += question.args[1:]
    node.meta["val"] = (like(node), *like(question))
    out = nodes.add_call(node, operator.getitem, node, 0, like=like(node)[0])
    node.append(out)
    for user in others:
        user.replace_input_with(node, out)
    for answer in list(question.users):
        index: Any = answer.args[1]
        answer.args = (node, 1 + index)


def copy_of(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy
