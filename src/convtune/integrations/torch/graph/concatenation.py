"""A layer on two stored tensors, joined along the channels, as one layer on each.

The second takes the first one's result as its side input. That moves fewer bytes than a copy of
both tensors would, if the result has fewer channels than they have together.
In training, each part also gets its own two gradients.
"""

from dataclasses import replace

import torch
from torch.fx import Graph, Node

from convtune.backends.kernels import pointwise
from convtune.core import torch_internals
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.builder import Builder, like
from convtune.integrations.torch.graph.fusion import is_whole
from convtune.integrations.torch.graph.layer import (
    Layer,
    Operands,
    add_layer,
    layers_of,
    operands_of,
)
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.simplify import changing_nodes

_MULTIPLE = 16  # Channels of a part. Other counts would slow both layers down.
LEAST_TRAINED_BYTES = 64 << 20  # A smaller copy takes less time than three more launches lose.


def split_at_concatenations(graph: Graph) -> None:
    changing = changing_nodes(graph)  # The backward pass would read what was written later.
    for node, layer in layers_of(graph).items():
        operands = operands_of(node)
        if (parts := _parts(operands.a)) is None or not _can_split(node, layer, operands):
            continue
        if nodes.is_constant(operands.b):
            if _gains_with_constant(operands, parts):
                _split_forward(node, parts)
        elif changing.isdisjoint(parts) and (gradients := _gradients(node)):
            for_filter, for_input = gradients
            _split_filter_gradient(for_filter, parts)
            weights = _split_forward(node, parts)
            for each in for_input:
                _split_input_gradient(each, parts, weights)
    nodes.prune(graph)


def _parts(joined: Node) -> list[Node] | None:
    if not nodes.calls(joined, aten.cat.default):
        return None
    (parts, axis), whole = nodes.arguments_of(joined).values(), like(joined)
    if len(parts) != 2 or axis % whole.dim() != 1:
        return None
    for fake in map(nodes.traced, parts):
        if fake is None or (fake.dim(), fake.dtype) != (whole.dim(), whole.dtype):
            return None
        if not nodes.is_static(fake.shape[1:2]) or not fake.shape[1] or fake.shape[1] % _MULTIPLE:
            return None
    return list(parts)


def _can_split(node: Node, layer: Layer, operands: Operands) -> bool:
    out, (filters, channels, *_) = like(node), like(operands.b).shape
    if (layer.direction, layer.groups) != ("forward", 1) or operands.side or operands.scales:
        return False
    # The first sums are rounded. They could overflow float16.
    is_safe = out.dtype != torch.float16 and pointwise.can_run(out.device, out.dtype)
    return is_safe and bool(filters < channels)


def _gains_with_constant(operands: Operands, parts: list[Node]) -> bool:
    """A region writes straight into the joined tensor. And rounded sums are no exact counts."""
    is_region = any(nodes.is_pointwise(part) and len(part.users) == 1 for part in parts)
    is_shared = len(operands.a.users) > 1
    return not (is_region or is_shared or is_whole(nodes.constant(operands.b)))


def _gradients(node: Node) -> tuple[Node, list[Node]] | None:
    """The layer's filter and input gradients, if nothing else reads the joined tensor."""
    joined, weight, *_ = operands_of(node)
    layer, fake = node.meta["layer"], like(joined)
    window = (layer.stride, layer.low, layer.high, layer.dilation, layer.groups)
    readers = [x for x in joined.users if x is not node and not nodes.calls(x, aten.sym_size.int)]
    if [each.meta.get("layer") for each in readers] != [Layer("backward_filter", *window)]:
        return None
    _, gradient, *_ = operands_of(readers[0])
    if gradient is joined or nodes.example(fake.numel()) * fake.itemsize < LEAST_TRAINED_BYTES:
        return None
    for_input = Layer("backward_input", *window)
    found = [x for x in gradient.users if x.meta.get("layer") == for_input]
    return readers[0], [x for x in found if operands_of(x)[:3] == (gradient, weight, None)]


def _split_forward(node: Node, parts: list[Node]) -> list[Node]:
    """Returns the parts of the filter."""
    operands, layer, build = operands_of(node), node.meta["layer"], Builder(node)
    whole = nodes.constant(operands.b) if nodes.is_constant(operands.b) else operands.b
    weights = [build.node(build(aten.slice.Tensor, whole, 1, *ends)) for ends in _ends(parts)]
    plain = replace(layer, activation="none", negative_slope=0.0)
    first = add_layer(node, plain, Operands(parts[0], weights[0]), like(node))
    node.args = tuple(operands._replace(a=parts[1], b=weights[1], side=first))
    node.meta["layer"] = replace(layer, side_scale=1.0)
    for size in [x for x in operands.a.users if nodes.calls(x, aten.sym_size.int)]:
        if size.args[1] != 1:
            size.update_arg(0, parts[0])
    return weights


def _split_filter_gradient(node: Node, parts: list[Node]) -> None:
    halves = [_on_channels(node, operands_of(node)._replace(a=part), part) for part in parts]
    nodes.replace(node, Builder(node).add(aten.cat.default, halves, 1))


def _split_input_gradient(node: Node, parts: list[Node], weights: list[Node]) -> None:
    """Each part's gradient is then dense, where it was a slice that had to be copied."""
    halves = {
        ends: _on_channels(node, operands_of(node)._replace(b=weight), part)
        for ends, weight, part in zip(_ends(parts), weights, parts, strict=True)
    }
    for user in [x for x in node.users if nodes.calls(x, aten.slice.Tensor)]:
        _, axis, start, end, step = nodes.arguments_of(user).values()
        if (axis % like(node).dim(), step) == (1, 1) and (start, end) in halves:
            nodes.replace(user, halves[start, end])
    nodes.replace(node, Builder(node).add(aten.cat.default, list(halves.values()), 1))


def _on_channels(node: Node, operands: Operands, part: Node) -> Node:
    """A gradient like the node, whose second axis has only the part's channels."""
    channels, (first, _, *rest) = int(like(part).shape[1]), operands.shape
    whole = like(node)
    with torch_internals.fake_mode_of(whole):
        fake = whole.new_empty(whole.shape[0], channels, *whole.shape[2:])
    return add_layer(
        node, node.meta["layer"], operands._replace(shape=[first, channels, *rest]), fake
    )


def _ends(parts: list[Node]) -> list[tuple[int, int]]:
    first, second = (int(like(each).shape[1]) for each in parts)
    return [(0, first), (first, first + second)]
