"""Pixel shuffle after a layer with constant weights.

An activation behind the shuffle moves in front of it, where the layer takes it in. The filters are
then put in the order of the pixels, so that in channels-last only whole rows are left to move.
"""

import torch
from torch.fx import Graph, Node

from convtune.backends.kernels import pointwise
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.activations import activation_after
from convtune.integrations.torch.graph.builder import Builder, like
from convtune.integrations.torch.graph.layer import operands_of
from convtune.integrations.torch.graph.nodes import aten


def _shuffles(graph: Graph) -> list[Node]:
    found = graph.find_nodes(op="call_function", target=aten.pixel_shuffle.default)
    return [x for x in found if nodes.traced(x) is not None and isinstance(x.args[1], int)]


def activate_before_shuffles(graph: Graph) -> None:
    for shuffle in _shuffles(graph):
        if found := activation_after(shuffle, is_decomposed=False):
            end, source = found.end, shuffle.all_input_nodes[0]
            early = Builder(shuffle).add(end.target, source, *end.args[1:], **end.kwargs)
            shuffle.replace_input_with(source, early)
            shuffle.meta["val"] = like(end)  # A clamp can make floats of integers.
            nodes.replace(end, shuffle)


def reorder_filters(graph: Graph) -> None:
    for shuffle in _shuffles(graph):
        node, out = shuffle.all_input_nodes[0], like(shuffle)
        if not _can_reorder(node) or out.dim() != 4 or not pointwise.can_run(out.device, out.dtype):
            continue
        channels = int(out.shape[1])
        factor: int = shuffle.args[1]  # type: ignore[assignment]
        for index, operand in enumerate(operands_of(node)[1:3], 1):
            if operand is not None:
                rows = nodes.constant(operand).unflatten(0, (channels, -1)).transpose(0, 1)
                node.update_arg(index, nodes.add_constant(graph, torch.flatten(rows, 0, 1)))
        build, step = Builder(shuffle), factor * channels
        batch, _, height, width = build.shape(node)
        lines = (build(aten.slice.Tensor, node, 1, i * step, (i + 1) * step) for i in range(factor))
        woven = build(aten.cat.default, [build(aten.unsqueeze.default, x, 3) for x in lines], 3)
        pixels = build(aten.permute.default, woven, [0, 2, 3, 4, 1])
        sizes = (build.times(size, factor) for size in (height, width))
        image = build.reshape(pixels, batch, *sizes, channels)
        nodes.replace(shuffle, build(aten.permute.default, image, [0, 3, 1, 2]))


def _can_reorder(node: Node) -> bool:
    layer = node.meta.get("layer")
    if layer is None or (layer.direction, layer.groups, len(node.users)) != ("forward", 1, 1):
        return False
    _, weight, bias, side, scales, *_ = operands_of(node)
    is_plain = side is None and scales is None
    return is_plain and all(x is None or nodes.is_constant(x) for x in (weight, bias))
