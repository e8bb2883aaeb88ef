"""Folds nearest-neighbour upsampling into the filter of the layer behind it.

Taps that read copies of one pixel are added up beforehand. The result is a transposed convolution
of the small image, which for a 3x3 filter and a factor of 2 needs 4/9 of the products. In training
the gradients become those of that layer, so the large image never exists.
"""

import math
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from convtune.integrations.torch.graph import nearest, nodes
from convtune.integrations.torch.graph.builder import Builder, Value, like, value_of
from convtune.integrations.torch.graph.layer import (
    Layer,
    Operands,
    add_layer,
    layers_of,
    operands_of,
)
from convtune.integrations.torch.graph.nodes import aten, prims
from convtune.integrations.torch.graph.readers import before_boundaries, in_place_of, readers_of
from convtune.integrations.torch.graph.simplify import changing_nodes

_FEWEST_PIXELS = 256  # With fewer, reading the larger filter takes longer than the products saved.

# Whether an image has enough pixels, by its layer's place in the graph and its filter's shape.
SizeChoices = dict[tuple[int, ...], bool]


def fold_upsampling(graph: Graph, choices: SizeChoices) -> None:
    """Follows the `choices` that an earlier graph of the same model has made, and adds its own."""
    changing = changing_nodes(graph)
    for index, (node, layer) in enumerate(layers_of(graph).items()):
        if layer.direction != "forward" or (found := _upsampling_before(node)) is None:
            continue
        upsampling, small, factors = found
        operands = operands_of(node)
        batch, _, *sizes = map(nodes.example, like(small).shape)
        place = (index, *map(nodes.example, like(operands.b).shape))
        is_large = choices.setdefault(place, batch * math.prod(sizes) >= _FEWEST_PIXELS)
        for_filter = [each for each in readers_of(operands.a) if each is not node]
        if for_filter and small in changing:  # The backward pass would read it too late.
            continue
        if is_large and _can_fold(layer, operands, small, factors) and _fold(node, small, factors):
            for each in for_filter:
                _fold_filter_gradient(each, node)
            for each in nearest.gradients_of(upsampling):
                _fold_input_gradient(each, node, layer, operands.b)
    nearest.sum_over_cells(graph)
    nodes.prune(graph)


def _can_fold(layer: Layer, operands: Operands, small: Node, factors: list[int]) -> bool:
    taps = like(operands.b).shape[2:]
    if {*layer.stride, *layer.dilation} != {1}:
        return False
    # Other factors have no exact inverse, so their indices depend on rounding.
    if any(factor.bit_count() != 1 for factor in factors):
        return False
    if layer.groups > 1:  # Those wait for memory, not for their products.
        return False
    if like(small).is_cpu and like(operands.b).itemsize == 2:  # PyTorch would add up in 16 bits.
        return False
    # Unless each phase gets as many taps, kernels fill the filter with zeros, which spread NaN.
    axes = zip(taps, factors, layer.low, layer.high, strict=True)
    return all((count - 1) % factor == 0 and max(pad) < count for count, factor, *pad in axes)


def _fold(node: Node, small: Node, factors: list[int]) -> bool:
    layer, operands = node.meta["layer"], operands_of(node)
    build, dtype = Builder(node), like(node).dtype
    wide, weight = torch.promote_types(dtype, torch.float32), value_of(operands.b)
    if (unrounded := nodes.cast_source(weight)) and like(unrounded).dtype == wide:
        weight = unrounded  # Autocast has narrowed it, and the sums are rounded anyway.
    weight = build.cast(weight, wide)
    filters, _, *taps = like(weight).shape
    for axis, factor in enumerate(factors, 2):
        weight = _sums_of_neighbours(build, weight, axis, factor)
    weight = _transposed(build, weight)
    rounded = build.node(build.cast(weight, dtype))
    if nodes.is_constant(rounded):
        if not nodes.constant(rounded).isfinite().all():
            return False
        rounded.meta["unrounded"] = weight
    batch, _, *sizes = build.shape(small)
    axes = zip(sizes, factors, taps, layer.low, layer.high, strict=True)
    space = [build.plus(build.times(n, by), sum(pad) + 1 - count) for n, by, count, *pad in axes]
    low, high = (
        tuple(count - 1 - pad for count, pad in zip(taps, end, strict=True))
        for end in (layer.low, layer.high)
    )
    node.meta["layer"] = replace(
        layer, direction="backward_input", stride=tuple(factors), low=low, high=high
    )
    source = build.node(build.cast(small, dtype))
    node.args = tuple(Operands(source, rounded, operands.bias, shape=[batch, filters, *space]))
    return True


def _fold_filter_gradient(node: Node, folded: Node) -> None:
    """A tap's gradient is the sum of those of the folded taps that it went into."""
    build, layer = Builder(node), replace(folded.meta["layer"], direction="backward_filter")
    (large, gradient, *_), (small, weight, *_) = operands_of(node), operands_of(folded)
    operands = Operands(gradient, in_place_of(large, small), shape=build.shape(weight))
    made = add_layer(node, layer, operands, like(node).new_empty(like(weight).shape))
    dtype = like(node).dtype
    total = _transposed(build, build.cast(made, torch.promote_types(dtype, torch.float32)))
    for axis, factor in enumerate(layer.stride, 2):
        whole, total, count = total, 0, int(like(node).shape[axis])
        for shift in range(factor):
            total = build.plus(total, build(aten.slice.Tensor, whole, axis, shift, shift + count))
    for user in list(node.users):
        if nodes.cast_source(user) and like(user).dtype == like(total).dtype:
            user.replace_all_uses_with(total)  # Autocast widens it, so it is not rounded twice.
    nodes.replace(node, build.cast(total, dtype))


def _fold_input_gradient(scatter: Node, folded: Node, layer: Layer, weight: Node) -> None:
    """`scatter` is the upsampling's gradient. `layer` and `weight` are as before the folding."""
    node, dtype = nodes.arguments_of(scatter)["values"], like(folded).dtype
    while len(node.users) == 1 and (source := _same_values(node, dtype)) is not None:
        node = source
    if len(node.users) != 1 or node.meta.get("layer") != replace(layer, direction="backward_input"):
        return
    gradient, own, bias, *_ = operands_of(node)
    if bias is not None or before_boundaries(own) is not before_boundaries(weight):
        return
    strided = replace(folded.meta["layer"], direction="forward")
    operands = Operands(gradient, in_place_of(own, operands_of(folded).b))
    made = add_layer(node, strided, operands, like(node).new_empty(like(scatter).shape))
    nodes.replace(scatter, Builder(scatter).cast(made, like(scatter).dtype))


def _transposed(build: Builder, weight: Value) -> Value:
    """A transposed layer's filter from a forward layer's, or the other way round."""
    space = list(range(2, like(weight).dim()))
    return build(aten.permute.default, build(prims.rev.default, weight, space), [1, 0, *space])


def _sums_of_neighbours(build: Builder, weight: Value, axis: int, count: int) -> Value:
    total, later = 0, [0, 0] * (like(weight).dim() - 1 - axis)
    for shift in range(count):
        amounts = [*later, shift, count - 1 - shift]
        total = build.plus(total, build(aten.constant_pad_nd.default, weight, amounts))
    return total


def _upsampling_before(layer: Node) -> tuple[Node, Node, list[int]] | None:
    """It, the small image and the factors, if only the layer and its gradient read the result."""
    node = operands_of(layer).a
    dtype = like(node).dtype
    if not all(each is layer or _is_filter_gradient(each, layer) for each in readers_of(node)):
        return None
    while (source := _same_values(node, dtype)) is not None and len(readers_of(source)) == 1:
        node = source
    if (factors := nearest.factors_of(node)) is None:
        return None
    small = node.all_input_nodes[0]
    while (source := _same_values(small, dtype)) is not None:
        small = source
    return node, small, factors


def _is_filter_gradient(node: Node, layer: Node) -> bool:
    if node.meta.get("layer") != replace(layer.meta["layer"], direction="backward_filter"):
        return False
    large, weight, *_ = operands_of(layer)
    is_same_filter = nodes.same(like(node).shape, like(weight).shape)
    return is_same_filter and before_boundaries(operands_of(node).b) is not large


def _same_values(node: Node, dtype: torch.dtype) -> Node | None:
    """The operand, if the node only copies it, or casts it no narrower than `dtype`."""
    if nodes.calls(node, aten.clone.default):
        return node.all_input_nodes[0]
    source = nodes.cast_source(node)
    return (
        source
        if source and torch.promote_types(dtype, like(node).dtype) == like(node).dtype
        else None
    )
