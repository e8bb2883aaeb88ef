"""Finds nearest-neighbour upsampling by whole factors, and its gradient."""

import operator
import struct
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Graph, Node

from convtune.core import torch_internals
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.builder import Builder, like
from convtune.integrations.torch.graph.nodes import aten, prims
from convtune.integrations.torch.graph.readers import before_boundaries, readers_of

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
_LONGEST = 1 << 21  # Up to here, float32 rounds no index up into the next cell.


def factors_of(node: Node) -> list[int] | None:
    """If place i of each spatial axis reads place i // factor of the node's operand."""
    if not nodes.calls(node, *_NEAREST, torch_internals.UNSAFE_INDEX):
        return None
    before, after = nodes.traced(node.args[0]), nodes.traced(node)
    if before is None or after is None or before.dim() != after.dim() or before.dim() < 3:
        return None
    if not before.is_floating_point() or not nodes.example(before.numel()):
        return None
    pairs = list(zip(before.shape[2:], after.shape[2:], strict=True))
    factors = [nodes.example(many) // nodes.example(few) for few, many in pairs]
    if not all(nodes.same(few * by, many) for (few, many), by in zip(pairs, factors, strict=True)):
        return None
    return factors if max(factors) > 1 and _repeats(node, factors) else None


def gradients_of(upsampling: Node) -> list[Node]:
    """The nodes that add a large image into zeros, at the places that the upsampling reads."""
    if upsampling.target is not torch_internals.UNSAFE_INDEX:
        return []
    indices: Any = upsampling.args[1]

    def is_gradient(node: Node) -> bool:
        given = nodes.arguments_of(node)
        zeros, places = given["self"], list(map(before_boundaries, given["indices"]))
        if not given["accumulate"] or places != list(indices) or not nodes.is_zeros(zeros):
            return False
        pairs = (zeros, upsampling.args[0]), (given["values"], upsampling)
        return all(nodes.same(like(a).shape, like(b).shape) for a, b in pairs)

    readers = dict.fromkeys(readers_of(indices[-1]))
    return [x for x in readers if nodes.calls(x, aten.index_put.default) and is_gradient(x)]


def sum_over_cells(graph: Graph) -> None:
    """Each gradient becomes a sum in a fixed order. Inductor would use atomics."""
    for upsampling in graph.find_nodes(op="call_function", target=torch_internals.UNSAFE_INDEX):
        if (factors := factors_of(upsampling)) is None:
            continue
        for node in gradients_of(upsampling):
            build, given = Builder(node), nodes.arguments_of(node)
            batch, channels, *sizes = given["self"].args[0]
            space = [each for pair in zip(sizes, factors, strict=True) for each in pair]
            cells = build.reshape(given["values"], batch, channels, *space)
            nodes.replace(node, build(aten.sum.dim_IntList, cells, [*range(3, 2 + len(space), 2)]))


def _repeats(node: Node, factors: list[int]) -> bool:
    if node.target is not torch_internals.UNSAFE_INDEX:
        scales = nodes.arguments_of(node)["scale_factors"]
        is_exact = all(factor.bit_count() == 1 for factor in factors)
        return is_exact and (scales is None or list(scales) == factors)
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
        if not _divides(_formula(index.args[0]), factor, nodes.example(like(index).shape[0])):
            return False
    return True


def _divides(formula: Any, factor: int, length: int) -> bool:
    """Whether the formula, computed in float32 and rounded down, is place // factor."""
    slope = sympy.diff(formula, _PLACE)
    if not slope.is_Rational or float(slope) != 1 / factor:
        return False
    offset = sympy.expand(formula / slope) - _PLACE
    if factor.bit_count() == 1:
        return bool(offset.is_Rational and 0 <= offset < 1)
    # With too small an inverse, as that of 41 is, a cell's first place falls into the cell before.
    (inverse,) = struct.unpack("f", struct.pack("f", 1 / factor))
    return offset in (0, sympy.S.Half) and inverse * factor > 1 - 2**-25 and length <= _LONGEST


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
        return sympy.cancel(_ARITHMETIC[value.target](*map(_formula, value.args)))
    is_exact = isinstance(fake, torch.Tensor) and fake.dtype in (torch.float32, torch.float64)
    is_exact |= isinstance(fake, torch.SymFloat)
    if nodes.calls(value, aten.scalar_tensor.default, torch.sym_float, *nodes.CASTS) and is_exact:
        return _formula(value.args[0])
    if isinstance(fake, torch.Tensor) and not fake.dim():
        return sympy.Symbol(value.name)  # A size such as n // 2, which a whole factor cancels.
    return sympy.nan
