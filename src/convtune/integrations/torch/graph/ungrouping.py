"""Moves a norm's arithmetic from a view of its groups to the image itself, forward and backward.

A view such as (batch, groups, rest) or (1, batch * channels, *space) has no channels-last form.
"""

import contextlib
import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.boundaries import is_training
from convtune.integrations.torch.graph.builder import Builder, Value, like
from convtune.integrations.torch.graph.nodes import aten

_SUMS = (aten.sum.dim_IntList, aten.mean.dim)


def ungroup(graph: Graph, shapes: set[str]) -> None:
    """`shapes` are the images'. What is rebuilt in vain, as no image comes of it, is pruned."""
    images: dict[Node, Node] = {}  # For a node of another shape, the same elements as an image.
    given = dict.fromkeys(graph.nodes)
    for node in given:
        if node.op != "call_function" or nodes.traced(node) is None:
            continue
        source: Any = next(iter(node.all_input_nodes), None)
        if nodes.calls(node, *nodes.RESHAPES) and nodes.traced(source) is not None:
            image = source if nodes.shape_key(source) in shapes else images.get(source)
            if image is not None and nodes.same(like(image).shape, like(node).shape):
                node.replace_all_uses_with(image)
            elif image is not None and nodes.shape_key(node) not in shapes:
                images[node] = image
        elif nodes.calls(node, *_SUMS) and source in images:
            _sum_pixels(node, images[source])
        elif _is_elementwise(node) and not images.keys().isdisjoint(node.all_input_nodes):
            with contextlib.suppress(LookupError):
                images[node] = _rebuilt(node, images)
    nodes.prune(graph)
    if not is_training(graph):  # Among the steps on the statistics, these would cut their region.
        for node in [each for each in reversed(graph.nodes) if each not in given]:
            min(node.users).prepend(node)


def _is_elementwise(node: Node) -> bool:
    is_pointwise = nodes.is_pointwise(node) or nodes.cast_source(node) is not None
    return is_pointwise and not nodes.is_random(node) and not node.is_impure()


def _rebuilt(node: Node, images: dict[Node, Node]) -> Node:
    build, grouped = Builder(node), like(node)
    image = like(next(images[each] for each in node.all_input_nodes if each in images))

    def moved(operand: Node) -> Any:
        if (fake := nodes.traced(operand)) is None:
            if torch.is_tensor(like(operand)):
                raise LookupError
            return operand
        if not nodes.same(fake.shape, grouped.shape):
            if operand in images:
                raise LookupError
            return _by_channel(build, operand, grouped, image) if fake.dim() else operand
        if not nodes.same(like(images[operand]).shape, image.shape):
            raise LookupError
        return images[operand]

    args, kwargs = map_arg((node.args, node.kwargs), moved)
    # A memory format is for one rank, which the image need not have.
    return build.add(node.target, *args, **{k: kwargs[k] for k in kwargs if k != "memory_format"})


def _by_channel(build: Builder, node: Node, grouped: torch.Tensor, image: torch.Tensor) -> Value:
    """What broadcasts over the groups' view, shaped to broadcast over the image."""
    shape = (*[1] * (grouped.dim() - like(node).dim()), *like(node).shape)
    length = max((i + 1 for i, size in enumerate(shape) if not nodes.same(size, 1)), default=0)
    if not length:
        return build.reshape(node, *[1] * image.dim())
    groups = groups_in(math.prod(grouped.shape[:length]), image)
    is_shared = nodes.same(shape[0], 1) and nodes.same(grouped.shape[0], image.shape[0])
    if not groups or not nodes.same(shape[is_shared:length], grouped.shape[is_shared:length]):
        raise LookupError
    return spread(build, node, groups, image)


def _sum_pixels(node: Node, image: Node) -> None:
    """If that is what it sums, for each channel of each sample."""
    given, grouped, sizes = nodes.arguments_of(node), like(node.args[0]), nodes.sizes_of(like(node))
    if not given["dim"] or given["dtype"] is not None or sizes.count(-1) > 1:
        return
    reduced = {axis % grouped.dim() for axis in given["dim"]}
    long = [axis for axis, size in enumerate(grouped.shape) if not nodes.same(size, 1)]
    kept = [axis for axis in long if axis not in reduced]
    count = math.prod(grouped.shape[axis] for axis in kept)
    if kept == long[: len(kept)] and nodes.same(count, math.prod(like(image).shape[:2])):
        build = Builder(node)
        total = build(node.target, image, list(range(2, like(image).dim())))
        node.replace_all_uses_with(build.reshape(total, *sizes))


def spread(build: Builder, by_group: Value, groups: int, image: torch.Tensor) -> Value:
    """An entry for each channel, shaped to broadcast over the image."""
    channels = int(image.shape[1])
    if groups < channels:
        by_group = build.reshape(by_group, -1, groups, 1)
        each = build(aten.expand.default, by_group, [-1, groups, channels // groups])
        by_group = build(aten.clone.default, each, memory_format=torch.contiguous_format)
    return build.reshape(by_group, -1, channels, *[1] * (image.dim() - 2))


def groups_in(count: Any, image: torch.Tensor) -> int | None:
    """The groups of a sample, if the whole image has `count` groups of whole channels."""
    groups = nodes.example(count) // nodes.example(image.shape[0])
    is_whole = groups and int(image.shape[1]) % groups == 0
    return groups if is_whole and nodes.same(count, groups * image.shape[0]) else None
