"""Takes a norm and an activation into the layer behind them, and into its filter gradient.

That is for depthwise layers, and 1x1 layers with few filters. They cost no more than a pass over
their input, so writing that input would double their time.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from convtune.integrations.torch import operators
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.activations import activation_between
from convtune.integrations.torch.graph.boundaries import backward_nodes
from convtune.integrations.torch.graph.builder import Builder, Value, like
from convtune.integrations.torch.graph.expressions import Use, is_loadable, operation_of, walk
from convtune.integrations.torch.graph.layer import Layer, layers_of, operands_of
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.norms import may_scale_each_term
from convtune.integrations.torch.graph.simplify import changing_nodes

# Of the input. A smaller one stays in the L2 cache, and the gain would not repay two more searches.
LEAST_BYTES = 16 << 20
_MOST_FILTERS = 64  # Of a 1x1 layer.

_Affine = tuple[Value, Value]  # A scale and a shift.


def absorb_prologues(graph: Graph) -> None:
    backward, changing = backward_nodes(graph), changing_nodes(graph)
    for node, layer in layers_of(graph).items():
        if node not in backward and _can_take_one(node, layer):
            _absorb(node, backward, changing)
    nodes.prune(graph)


def _can_take_one(node: Node, layer: Layer) -> bool:
    operands = operands_of(node)
    x, window = like(operands.a), (layer.stride, layer.low, layer.high, layer.dilation)
    if layer != Layer("forward", *window, layer.groups) or operands.scales is not None:
        return False
    if layer.groups != x.shape[1] and not _is_projection(node, layer):
        return False
    is_large = nodes.example(x.numel()) * x.itemsize >= LEAST_BYTES
    return is_large and x.itemsize == 2 and is_loadable(operands.a)


def _is_projection(node: Node, layer: Layer) -> bool:
    """Its kernels take a prologue only along with statistics."""
    filters, channels, *taps = map(int, like(operands_of(node).b).shape)
    is_pointwise = {*taps, *layer.stride, layer.groups} == {1} and not any(layer.low + layer.high)
    has_norm = any(nodes.calls(user, operators.statistics) for user in node.users)
    return is_pointwise and has_norm and filters <= min(channels // 2, _MOST_FILTERS)


def _absorb(node: Node, backward: set[Node], changing: set[Node]) -> None:
    image = operands_of(node).a
    readers = [user for user in image.users if not _is_for_a_derivative(user, backward)]
    if not all(each is node or _is_gradient_of(each, node) for each in readers):
        return

    def is_input(use: Use) -> bool:
        """So is an image that others read: it is stored anyway."""
        return use.extents is not None or any(
            "layer" in user.meta for user in use.node.users if use.node is not image
        )

    chain = dict(walk([Use(image)], is_input))
    inputs = [use for use, operands in chain.items() if operands is None]
    sources = [use.node for use in inputs if use.extents is None or use.extents.space]
    if len(sources) != 1 or not all(is_loadable(x) and x not in changing for x, _ in inputs):
        return
    source, build = sources[0], Builder(node)
    if like(source).dtype != like(image).dtype or Use(source) not in chain:
        return
    affine: dict[Use, _Affine] = {Use(source): (1.0, 0.0)}
    for use, operands in chain.items():
        if operands and (terms := _as_affine(build, use.node, operands, affine)):
            affine[use] = terms
    for use, terms in reversed(affine.items()):
        if use.node is not source and (activation := activation_between(use.node, image)):
            scale, shift = _as_vectors(build, terms, source)
            node.args = tuple(operands_of(node)._replace(shape=_shape_of(build, node, source)))
            for each in readers:
                given = operands_of(each)._replace(a=source, source_scale=scale, source_shift=shift)
                each.args = tuple(given)
                each.meta["layer"] = replace(each.meta["layer"], prologue=activation)
            return


def _is_for_a_derivative(user: Node, backward: set[Node]) -> bool:
    """Such a use of the activation's result computes it again."""
    if operation_of(user) is None:
        return False
    return user in backward or all(_is_for_a_derivative(each, backward) for each in user.users)


def _is_gradient_of(user: Node, node: Node) -> bool:
    is_same = user.meta.get("layer") == replace(node.meta["layer"], direction="backward_filter")
    return is_same and operands_of(user).b is not operands_of(node).a


def _as_affine(
    build: Builder, node: Node, operands: list[Any], affine: dict[Use, _Affine]
) -> _Affine | None:
    """If it is a scale and a shift of the source, with entries by channel or by sample."""
    name, _ = operation_of(node) or ("", None)
    images = [each for each in operands if isinstance(each, Use) and each.extents is None]
    if len(images) != 1 or images[0] not in affine or name not in ("", "add", "sub", "mul"):
        return None
    scale, shift = affine[images[0]]
    if not name:
        return scale, shift
    is_first = operands[0] == images[0]
    other = operands[1] if is_first else operands[0]
    if isinstance(other, Use):
        if nodes.traced(other.node) is None:
            return None
        other = build.cast(other.node, torch.float32)
    if name == "mul":
        if shift and not may_scale_each_term(node, other):
            return None
        return build.times(scale, other), build.times(shift, other) if shift else 0.0
    if name == "sub" and not is_first:
        return None
    return scale, build.plus(shift, build.times(other, -1 if name == "sub" else 1))


def _as_vectors(build: Builder, terms: _Affine, source: Node) -> list[Node]:
    """Both of the shape (channels) or, if one differs between samples, (batch, channels)."""
    image, (batch, channels, *space) = like(source), build.shape(source)
    fakes = [like(each) for each in terms if isinstance(each, Node)]
    by_sample = any(x.dim() == image.dim() and not nodes.same(x.shape[0], 1) for x in fakes)
    shape = [batch if by_sample else 1, channels, *[1] * len(space)]
    made = {"dtype": torch.float32, "device": image.device}
    whole = (
        build(aten.expand.default, each, shape)
        if isinstance(each, Node)
        else build.add(aten.full.default, shape, each, **made)
        for each in terms
    )
    return [build.reshape(each, *[-1] * by_sample, channels) for each in whole]


def _shape_of(build: Builder, node: Node, source: Node) -> list[Any]:
    """The layer's result's, in terms of the source's."""
    layer, (batch, _, *sizes) = node.meta["layer"], build.shape(source)
    taps, space = like(operands_of(node).b).shape[2:], []
    for size, count, *window in zip(
        sizes, taps, layer.low, layer.high, layer.dilation, layer.stride, strict=True
    ):
        low, high, dilation, stride = window
        extra = low + high - dilation * (int(count) - 1) - 1 + stride
        space.append(build(operator.floordiv, build.plus(size, extra), stride))
    return [batch, int(like(node).shape[1]), *space]
