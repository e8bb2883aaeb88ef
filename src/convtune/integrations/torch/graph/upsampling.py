"""Folds nearest-neighbour upsampling into the filter of the layer behind it.

Taps that read copies of one pixel are added up beforehand. The result is a transposed convolution
of the small image, which for a 3x3 filter and a factor of 2 needs 4/9 of the products.
"""

import math
import operator
from dataclasses import replace
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Graph, Node

from convtune.core import torch_internals
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.builder import Builder, Value, like, value_of
from convtune.integrations.torch.graph.layer import Layer, Operands, layers_of, operands_of
from convtune.integrations.torch.graph.nodes import aten, prims

_FEWEST_PIXELS = 256  # With fewer, reading the larger filter takes longer than the products saved.
_NEAREST = (
    *(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec),
    *torch_internals.NEAREST_EXACT,
)
_ARITHMETIC = {
    aten.add.Tensor: sympy.Add,
    **dict.fromkeys((aten.mul.Tensor, operator.mul), sympy.Mul),
    **dict.fromkeys((aten.div.Tensor, aten.true_divide.Tensor, operator.truediv), operator.truediv),
}
_PLACE = sympy.Dummy()

# Whether an image has enough pixels, by its layer's place in the graph and its filter's shape.
SizeChoices = dict[tuple[int, ...], bool]


def fold_upsampling(graph: Graph, choices: SizeChoices) -> None:
    """Follows the `choices` that an earlier graph of the same model has made, and adds its own."""
    for index, (node, layer) in enumerate(layers_of(graph).items()):
        operands = operands_of(node)
        if layer.direction != "forward" or (found := _before_upsampling(operands.a)) is None:
            continue
        batch, _, *sizes = map(nodes.example, like(found[0]).shape)
        place = (index, *map(nodes.example, like(operands.b).shape))
        is_large = choices.setdefault(place, batch * math.prod(sizes) >= _FEWEST_PIXELS)
        if is_large and _can_fold(layer, operands, *found):
            _fold(node, layer, operands, *found)
    nodes.prune(graph)


def _can_fold(layer: Layer, operands: Operands, small: Node, factors: list[int]) -> bool:
    taps = like(operands.b).shape[2:]
    if {*layer.stride, *layer.dilation} != {1}:
        return False
    if layer.groups > 1:  # Those wait for memory, not for their products.
        return False
    if like(small).is_cpu and like(operands.b).itemsize == 2:  # PyTorch would add up in 16 bits.
        return False
    # Unless each phase gets as many taps, kernels fill the filter with zeros, which spread NaN.
    axes = zip(taps, factors, layer.low, layer.high, strict=True)
    return all((count - 1) % factor == 0 and max(pad) < count for count, factor, *pad in axes)


def _fold(node: Node, layer: Layer, operands: Operands, small: Node, factors: list[int]) -> None:
    build, dtype = Builder(node), like(node).dtype
    weight = build.cast(value_of(operands.b), torch.promote_types(dtype, torch.float32))
    filters, _, *taps = like(weight).shape
    for axis, factor in enumerate(factors, 2):
        weight = _sums_of_neighbours(build, weight, axis, factor)
    weight = build(prims.rev.default, weight, list(range(2, 2 + len(taps))))
    weight = build(aten.permute.default, weight, [1, 0, *range(2, 2 + len(taps))])
    rounded = build.node(build.cast(weight, dtype))
    if nodes.is_constant(rounded):
        if not nodes.constant(rounded).isfinite().all():
            return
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


def _sums_of_neighbours(build: Builder, weight: Value, axis: int, count: int) -> Value:
    total, later = 0, [0, 0] * (like(weight).dim() - 1 - axis)
    for shift in range(count):
        amounts = [*later, shift, count - 1 - shift]
        total = build.plus(total, build(aten.constant_pad_nd.default, weight, amounts))
    return total


def _before_upsampling(large: Node) -> tuple[Node, list[int]] | None:
    """The small image, and the factor on each spatial axis. Nothing else may use the large one."""
    node, dtype = large, like(large).dtype
    while len(node.users) == 1 and (source := _same_values(node, dtype)) is not None:
        node = source
    if len(node.users) != 1 or not nodes.calls(node, *_NEAREST, torch_internals.UNSAFE_INDEX):
        return None
    small = node.all_input_nodes[0]
    before, after = nodes.traced(small), nodes.traced(node)
    if before is None or before.dim() != after.dim() or not before.is_floating_point():
        return None
    pairs = list(zip(before.shape[2:], after.shape[2:], strict=True))
    factors = [nodes.example(many) // nodes.example(few) for few, many in pairs]
    # Other factors have no exact inverse, so their indices depend on rounding.
    if max(factors) < 2 or any(factor.bit_count() != 1 for factor in factors):
        return None
    if not all(nodes.same(few * by, many) for (few, many), by in zip(pairs, factors, strict=True)):
        return None
    if not _repeats(node, factors):
        return None
    while (source := _same_values(small, dtype)) is not None:
        small = source
    return small, factors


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


def _repeats(node: Node, factors: list[int]) -> bool:
    """Whether place i of each axis reads place i // factor."""
    if node.target is not torch_internals.UNSAFE_INDEX:
        scales = nodes.arguments_of(node)["scale_factors"]
        return scales is None or list(scales) == factors
    indices: Any = node.args[1]
    if list(indices[:2]) != [None, None] or len(indices) != 2 + len(factors):
        return False
    for axis, (index, factor) in enumerate(zip(indices[2:], factors, strict=True)):
        for _ in factors[axis + 1 :]:
            if not nodes.calls(index, aten.unsqueeze.default) or index.args[1] != -1:
                return False
            index = index.args[0]
        if not nodes.calls(index, *nodes.CASTS) or like(index).shape[1:]:
            return False
        offset = _formula(index.args[0]) * factor - _PLACE
        if not (offset.is_Rational and 0 <= offset < 1):
            return False
    return True


def _formula(value: Any) -> Any:
    """An index as a function of its place, in exact arithmetic. NaN for anything else."""
    if not isinstance(value, Node):
        return sympy.Rational(value)
    fake = value.meta.get("val")
    if isinstance(fake, torch.SymInt):
        return fake.node.expr
    if nodes.calls(value, prims.iota.default):
        return value.kwargs["start"] + value.kwargs["step"] * _PLACE
    if nodes.calls(value, *_ARITHMETIC) and len(value.args) == 2 and not value.kwargs:
        return sympy.expand(_ARITHMETIC[value.target](*map(_formula, value.args)))
    is_exact = isinstance(fake, torch.Tensor) and fake.dtype in (torch.float32, torch.float64)
    is_exact |= isinstance(fake, torch.SymFloat)
    if nodes.calls(value, aten.scalar_tensor.default, torch.sym_float, *nodes.CASTS) and is_exact:
        return _formula(value.args[0])
    return sympy.nan
