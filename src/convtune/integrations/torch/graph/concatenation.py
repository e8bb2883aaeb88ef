"""A layer on two stored tensors, joined along the channels, as one layer on each.

The second takes the first one's result as its side input. That moves fewer bytes than a copy of
both tensors would, if the result has fewer channels than they have together.
"""

from dataclasses import replace

import torch
from torch.fx import Graph, Node

from convtune.backends.kernels import pointwise
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.builder import like
from convtune.integrations.torch.graph.fusion import is_whole
from convtune.integrations.torch.graph.layer import (
    Layer,
    Operands,
    add_layer,
    layers_of,
    operands_of,
)
from convtune.integrations.torch.graph.nodes import aten

_MULTIPLE = 16  # Channels of a part. Other counts would slow both layers down.


def split_at_concatenations(graph: Graph) -> None:
    for node, layer in layers_of(graph).items():
        operands = operands_of(node)
        if (parts := _stored_parts(operands.a)) is None or not _can_split(node, layer, operands):
            continue
        weights = nodes.constant(operands.b).split([int(like(x).shape[1]) for x in parts], 1)
        plain = replace(layer, activation="none", negative_slope=0.0)
        first = add_layer(node, plain, Operands(parts[0], weights[0]), like(node))
        second = nodes.add_constant(graph, weights[1])
        node.args = tuple(operands._replace(a=parts[1], b=second, side=first))
        node.meta["layer"] = replace(layer, side_scale=1.0)
    nodes.prune(graph)


def _stored_parts(joined: Node) -> list[Node] | None:
    """None also if a region makes one of them, as that writes straight into the joined tensor."""
    if not nodes.calls(joined, aten.cat.default) or len(joined.users) > 1:
        return None
    (parts, axis), whole = nodes.arguments_of(joined).values(), like(joined)
    if len(parts) != 2 or axis % whole.dim() != 1:
        return None
    for part in parts:
        fake, called = nodes.traced(part), nodes.operator_of(part)
        if fake is None or (fake.dim(), fake.dtype) != (whole.dim(), whole.dtype):
            return None
        if not nodes.is_static(fake.shape[1:2]) or not fake.shape[1] or fake.shape[1] % _MULTIPLE:
            return None
        if called is not None and torch.Tag.pointwise in called.tags and len(part.users) == 1:
            return None
    return list(parts)


def _can_split(node: Node, layer: Layer, operands: Operands) -> bool:
    out = like(node)
    if (layer.direction, layer.groups, operands.side, operands.scales) != (
        "forward",
        1,
        None,
        None,
    ):
        return False
    # The first sums are rounded. They could overflow float16, and would not stay exact counts.
    if out.dtype == torch.float16 or not pointwise.can_run(out.device, out.dtype):
        return False
    if not nodes.is_constant(operands.b) or is_whole(weight := nodes.constant(operands.b)):
        return False
    return bool(weight.shape[0] < weight.shape[1])
