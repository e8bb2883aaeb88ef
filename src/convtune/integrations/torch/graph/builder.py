"""Adds operations to a graph. Those on constants are computed at once."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from convtune.core import torch_internals
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.nodes import aten, prims

Value = Any  # A node, a number, or a constant's tensor.


def value_of(operand: Any) -> Value:
    """A constant is taken as it was before autocast narrowed it."""
    return nodes.unrounded(operand) if nodes.is_constant(operand) else operand


def like(value: Value) -> Any:
    """Something with the value's shape and dtype."""
    return value.meta["val"] if isinstance(value, Node) else value


def is_number(value: Value) -> bool:
    return isinstance(value, int | float)


class Builder:
    """Inserts before a node. Only operators that Inductor does not decompose may be used."""

    def __init__(self, before: Node) -> None:
        self._before = before

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Value:
        leaves: list[Any] = []
        map_aggregate(args, leaves.append)
        if not any(isinstance(each, Node) for each in leaves):
            return target(*args, **kwargs)
        return self.add(target, *args, **kwargs)

    def add(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        given: Any = map_aggregate(args, self.node)
        node = nodes.add_call(self._before, target, *given, **kwargs)
        trace(node, torch_internals.fake_mode_of(self._before.meta["val"]))
        return node

    def node(self, value: Value) -> Any:
        is_constant = isinstance(value, torch.Tensor)
        return nodes.add_constant(self._before.graph, value) if is_constant else value

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value is None or is_number(value) or like(value).dtype == dtype:
            return value
        if isinstance(value, torch.Tensor):
            return value.to(dtype)
        return self(prims.convert_element_type.default, value, dtype)

    def reshape(self, value: Value, *shape: Any) -> Value:
        made = self(aten.reshape.default, value, list(shape))
        return value if nodes.same(like(made).shape, like(value).shape) else made

    def shape(self, node: Node) -> list[Any]:
        sizes = enumerate(like(node).shape)
        return [
            int(n) if nodes.is_static([n]) else self(aten.sym_size.int, node, i) for i, n in sizes
        ]

    def times(self, first: Value, second: Value) -> Value:
        return self._combine(operator.mul, aten.mul.Tensor, 1, first, second)

    def plus(self, first: Value, second: Value) -> Value:
        return self._combine(operator.add, aten.add.Tensor, 0, first, second)

    def _combine(self, on_numbers: Any, on_tensors: Any, neutral: int, *pair: Value) -> Value:
        first, second = sorted(pair, key=is_number)
        if is_number(second) and second == neutral:
            return first
        return self(on_tensors if torch.is_tensor(like(first)) else on_numbers, first, second)


def trace(node: Node, mode: Any) -> None:
    """Computes the node's fake value from its operands'."""

    def fake(operand: Any) -> Any:
        value = like(operand)
        is_real = torch.is_tensor(value) and torch_internals.fake_mode_of(value) is None
        return mode.from_tensor(value, static_shapes=True) if is_real else value

    args, kwargs = map_arg((node.args, node.kwargs), fake)
    target: Any = node.target
    with mode, torch_internals.with_python_dispatcher():
        node.meta["val"] = target(*args, **kwargs)
