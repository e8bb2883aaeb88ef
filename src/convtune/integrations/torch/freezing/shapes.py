"""The shapes that a graph's layers have for given inputs. A saved model's decisions go by them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Graph, GraphModule

from convtune.integrations.torch.freezing.capture import Captured
from convtune.integrations.torch.graph import nodes
from convtune.runtime.carried import OperandShapes


@dataclass(frozen=True, eq=False)
class LayerShapes:
    inputs: tuple[Any, ...]  # The inputs' sizes, as expressions.
    operands: frozenset[tuple[Any, Any]]  # For the example, and as expressions.

    @classmethod
    def of(cls, lowered: Graph, captured: Captured) -> Self:
        operands = frozenset(
            (a and tuple(map(read, a)), tuple(map(read, b)))
            for a, b in _traced_operands(lowered, captured.branches)
            for read in (nodes.example, sympy.sympify)
        )
        return cls(tuple(map(sympy.sympify, sizes_of(captured.inputs))), operands)

    def at(self, sizes: Sequence[int]) -> set[OperandShapes]:
        pairs = zip(self.inputs, sizes, strict=True)
        values = {symbol: sympy.Integer(size) for symbol, size in pairs if symbol.is_Symbol}
        free = {n for a, b in self.operands for n in (*(a or ()), *b) if not isinstance(n, int)}
        known = {n: n.xreplace(values) for n in free}
        return {
            (a and tuple(known.get(n, n) for n in a), tuple(known.get(n, n) for n in b))
            for a, b in self.operands
        }


def sizes_of(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """The tensors' sizes, and the ints."""
    parts = ([n] if type(n) in (int, torch.SymInt) else getattr(n, "shape", ()) for n in leaves)
    return tuple(size for part in parts for size in part)


def _traced_operands(graph: Graph, branches: dict[str, GraphModule]) -> Iterator[tuple[Any, Any]]:
    inner = (m for each in branches.values() for m in each.modules() if isinstance(m, GraphModule))
    for node in (node for each in (graph, *(m.graph for m in inner)) for node in each.nodes):
        called = nodes.operator_of(node)
        is_own = "layer" in node.meta or (called and called.namespace == "convtune")
        if is_own and len(node.args) > 1:
            a, b = map(nodes.traced, node.args[:2])
            if b is not None:
                yield None if a is None else a.shape, b.shape
