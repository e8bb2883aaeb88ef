"""Rounds awkward channel counts up, where only layers with constant weights see the channels.

The fastest kernels need each pixel on a 16-byte boundary. The added channels repeat real ones, and
each reader shares a channel's weights between the two. Channels of zeros would not do: zero times
an infinity is NaN.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.layer import layers_of, operands_of

_MULTIPLE = 8
_MOST_GROWTH = 1.5  # Beyond it, the added traffic would outweigh the faster kernels.


def widen_channels(graph: Graph) -> None:
    for node in filter(_is_plain, layers_of(graph)):
        channels, pixels = len(_weight(node)), math.prod(nodes.traced(node).shape[2:])
        extra = -channels % _MULTIPLE
        if not extra or (not nodes.same(pixels, 1) and channels + extra > _MOST_GROWTH * channels):
            continue
        if node.meta["layer"].groups > 1 or not _only_layers_see(node):
            continue
        while extra:
            count = min(extra, len(_weight(node)))
            _repeat_channels(node, count)
            extra -= count
    nodes.prune(graph)


def _is_plain(node: Node) -> bool:
    """Whether it is a forward layer with constant weights."""
    if "layer" not in node.meta or node.meta["layer"].direction != "forward":
        return False
    _, weight, bias, _, scales, *_ = operands_of(node)
    return all(each is None or nodes.is_constant(each) for each in (weight, bias, scales))


def _weight(node: Node) -> Any:
    return nodes.constant(operands_of(node).b)


def _only_layers_see(node: Node) -> bool:
    """Whether this layer's channels end in ungrouped layers, perhaps by way of depthwise ones."""
    if operands_of(node).side is not None or operands_of(node).scales is not None:
        return False
    for user in node.users:
        if not _is_plain(user) or operands_of(user).side is node:
            return False
        groups = user.meta["layer"].groups
        if groups > 1 and not (_weight(user).shape[:2] == (groups, 1) and _only_layers_see(user)):
            return False
    return True


def _repeat_channels(node: Node, count: int) -> None:
    """Appends copies of the first `count` output channels."""
    for index, operand in enumerate(operands_of(node)[1:3], 1):
        if operand is not None:
            rows = nodes.constant(operand)
            node.update_arg(index, nodes.add_constant(node.graph, torch.cat([rows, rows[:count]])))
    layer, fake = node.meta["layer"], nodes.traced(node)
    node.meta["layer"] = replace(layer, groups=layer.groups + count if layer.groups > 1 else 1)
    node.meta["val"] = fake.new_empty(fake.shape[0], fake.shape[1] + count, *fake.shape[2:])
    for user in list(node.users):
        if user.meta["layer"].groups > 1:
            _repeat_channels(user, count)
        else:
            user.update_arg(1, nodes.add_constant(node.graph, _shared(_weight(user), count)))


def _shared(weight: torch.Tensor, count: int) -> torch.Tensor:
    """The weight is rounded already, so the two shares add up exactly."""
    shared = weight[:, :count]
    half = shared / 2
    # The smallest number has no half, and must not become a zero.
    other = torch.where(half == 0, shared, half)
    return torch.cat([shared - half, weight[:, count:], other], 1)
