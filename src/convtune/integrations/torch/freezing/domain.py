"""The inputs for which an exported graph holds.

Tracing with symbolic sizes notes each comparison that PyTorch or the model makes, such as `h % 2`
or the one inside squeeze(). A graph holds wherever they all come out as they did.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Graph

from convtune.core.errors import CannotOptimize
from convtune.core.torch_internals import tree_leaves

Signature = tuple[Any, ...] | str
_ANY_FLOAT = object()


class TensorFacts(NamedTuple):
    """Stands for a tensor that is not at hand."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def signature_of(leaf: Any) -> Signature:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    if isinstance(leaf, TensorFacts):
        return leaf
    if leaf is None or isinstance(leaf, int | float | str | torch.SymInt):
        return repr(leaf)  # Tells 1 from True and 0.0 from -0.0, and NaN equals itself.
    raise CannotOptimize(
        "inputs must be tensors, numbers, strings or None, in tuples, lists or dicts; got "
        f"{type(leaf).__name__}: wrap the model in a module that builds it from those"
    )


def is_plain_float(leaf: object) -> bool:
    """Symbolic arithmetic takes x == x and x * 0 == 0 for granted."""
    return type(leaf) is float and math.isfinite(leaf)


@dataclass(frozen=True)
class Domain:
    """`pattern` has the facts of each input, with expressions for those that may vary."""

    pattern: tuple[tuple[Any, ...], ...]
    conditions: tuple[Any, ...] = ()

    @classmethod
    def of(cls, graph: Graph, inputs: Sequence[Any]) -> Self:
        """`inputs` are as tracing saw them. To be called last: any pass may compare sizes."""
        facts = [_facts(each) for each in inputs]
        pattern = tuple(tuple(map(_expression, each)) for each in facts)
        free = [fact for each in facts for fact in each if isinstance(fact, torch.SymInt)]
        if not free:
            return cls(pattern)
        known = free[0].node.shape_env
        given = {symbol for size in free for symbol in size.node.expr.free_symbols}
        noted = [*known.guards, *known.deferred_runtime_asserts.get(None, ())]
        conditions = [known.replace(each.expr) for each in noted]
        for symbol, bounds in list(known.var_to_range.items()):
            if (value := known.replace(symbol)).free_symbols <= given:
                ends = ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper))
                conditions += [compare(value, end) for compare, end in ends if end.is_Integer]
        # PyTorch has cases of its own for sizes of 0 and 1, and tracing does not note them all.
        for value, hint in {size.node.expr: size.node.hint for size in sizes_in(graph)}.items():
            conditions.append(sympy.Ge(value, 2) if hint >= 2 else sympy.Eq(value, hint))
        return cls(pattern, tuple(dict.fromkeys(conditions)))

    def holds_for(self, leaves: Sequence[Any]) -> bool:
        pairs: list[tuple[Any, Any]] = []
        for leaf, wanted in zip(leaves, self.pattern, strict=True):
            if wanted == (_ANY_FLOAT,) and is_plain_float(leaf):
                continue
            if len(facts := _facts(leaf)) != len(wanted):
                return False
            pairs += zip(facts, wanted, strict=True)
        free = [(fact, wanted) for fact, wanted in pairs if isinstance(wanted, sympy.Expr)]
        if any(fact != wanted for fact, wanted in pairs if not isinstance(wanted, sympy.Expr)):
            return False
        if any(type(fact) is not int for fact, _ in free):
            return False
        values = {wanted: sympy.Integer(fact) for fact, wanted in free if wanted.is_Symbol}
        # Conditions that follow from a symbol's sign have been simplified away.
        if any(symbol.is_positive and not value > 0 for symbol, value in values.items()):
            return False
        try:
            is_alike = all(wanted.xreplace(values) == fact for fact, wanted in free)
            return is_alike and all(each.xreplace(values) is sympy.true for each in self.conditions)
        except (ArithmeticError, AssertionError, TypeError, ValueError):  # Such as x % 0.
            return False


def sizes_in(graph: Graph) -> Iterator[torch.SymInt]:
    for node in graph.nodes:
        for value in tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor):
                shape: Sequence[Any] = value.shape
                yield from (size for size in shape if isinstance(size, torch.SymInt))


def _facts(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, torch.Tensor):
        leaf = TensorFacts(leaf.shape, leaf.stride(), leaf.dtype, leaf.device)
    if isinstance(leaf, TensorFacts):
        return leaf.dtype, leaf.device, *leaf.shape, *leaf.strides
    if isinstance(leaf, torch.SymFloat):
        return (_ANY_FLOAT,)
    return (leaf if type(leaf) in (int, torch.SymInt) else repr(leaf),)


def _expression(fact: Any) -> Any:
    return fact.node.expr if isinstance(fact, torch.SymInt) else fact
