"""Gives a graph's layers a layout, and makes each one a call of an operator."""

from torch.fx import Graph, Node

from convtune.core.layouts import Layout, dense_strides, in_layout, with_strides
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.layer import OWN_CONVOLUTION, Layer, layers_of
from convtune.integrations.torch.operators import call_fused_conv_inference


def lower(graph: Graph, layout: Layout) -> Graph:
    """A copy in which each layer is one call of an operator; the call keeps the layer's `meta`."""
    lowered = copy_of(graph)
    arranged: dict[Node, Node] = {}
    for node, layer in layers_of(lowered).items():
        for operand in node.all_input_nodes:
            if "layer" not in operand.meta:
                if operand not in arranged:
                    arranged[operand] = _arrange(operand, node, layout)
                node.replace_input_with(operand, arranged[operand])
        _call_operator(node, layer, layout)
    nodes.prune(lowered)
    return lowered


def _arrange(operand: Node, first_user: Node, layout: Layout) -> Node:
    """Puts an operand in the layout once. The operator would, but for each layer that reads it."""
    if nodes.is_constant(operand):
        return nodes.add_constant(operand.graph, in_layout(nodes.constant(operand), layout))
    like = nodes.traced(operand)
    strides = dense_strides(like.shape, layout)
    return nodes.add_call(first_user, with_strides, operand, strides, like=like)


def _call_operator(node: Node, layer: Layer, layout: Layout) -> None:
    source, side = node.args
    weight = nodes.add_constant(node.graph, in_layout(layer.folded_weight(), layout), "weight")
    bias = None
    if layer.bias.any():
        bias = nodes.add_constant(node.graph, layer.bias.to(layer.dtype), "bias")
    window = (layer.stride, layer.low, layer.high, layer.dilation, layer.groups)
    last = layout == "channels_last"
    if layer.transposed:
        operands, algorithm, insist = (source, weight, bias), None, True
        node.target = OWN_CONVOLUTION
        node.args = (*operands, "backward_input", layer.output, *window, last, algorithm, insist)
    else:
        scales = (1.0, None, layer.side_scale, None)
        activation = (layer.activation, float(layer.negative_slope))
        node.target = call_fused_conv_inference
        node.args = (source, weight, bias, side, *scales, *window, *activation, last)


def copy_of(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy
