"""Recognises an activation, as one operator or as the several that Inductor makes of it."""

import functools
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from convtune.core import torch_internals
from convtune.core.fusion import ACTIVATIONS
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.nodes import aten

_BY_OPERATOR = {row.operator: name for name, row in ACTIVATIONS.items()}
_CLAMPS = (aten.hardtanh.default, aten.clamp.default, aten.clamp_min.default)
_BOUNDS: dict[object, str] = {(0, 6): "relu6", (0, None): "relu"}
_MOST_STEPS = 8


class Activation(NamedTuple):
    name: str
    slope: float
    end: Node


def activation_after(value: Node, is_decomposed: bool) -> Activation | None:
    """The one that is the value's only use."""
    if is_decomposed and (found := _decomposed(value)):
        return found
    user = next(iter(value.users), None)
    if len(value.users) != 1 or user is None or nodes.operator_of(user) is None:
        return None
    given = nodes.arguments_of(user)
    if any(isinstance(argument, Node) for argument in list(given.values())[1:]):
        return None
    name = _BY_OPERATOR.get(user.target) if given.get("approximate", "none") == "none" else None
    if nodes.calls(user, *_CLAMPS):
        low, high = given.get("min_val", given.get("min")), given.get("max_val", given.get("max"))
        name = _BOUNDS.get((low, high))
    return Activation(name, float(given.get("negative_slope", 0.0)), user) if name else None


def activation_between(value: Node, end: Node) -> tuple[str, float] | None:
    """Its name and slope, whatever else uses its steps, and through any casts."""
    numbers: list[float] = []

    def term(node: Any, steps: int) -> Any:
        if not isinstance(node, Node):
            numbers.extend([node] if isinstance(node, int | float) else [])
            return node
        if (node := nodes.before_casts(node)) is nodes.before_casts(value):
            return "x"
        if not steps or not nodes.is_pointwise(node):
            return node
        return (node.target, *(term(each, steps - 1) for each in node.args), *node.kwargs.items())

    found = term(end, _MOST_STEPS)
    rows = ((name, numbers if row.has_slope else [0.0]) for name, row in ACTIVATIONS.items())
    pairs = ((name, float(slope)) for name, slopes in rows for slope in slopes)
    return next((pair for pair in pairs if found == _term_of(*pair)), None)


def _decomposed(value: Node) -> Activation | None:
    terms = _terms(value)
    for end in reversed(terms):
        inside = _ancestors(end, terms) - {end}
        if any(user not in inside and user is not end for each in inside for user in each.users):
            continue
        numbers = [x for each in inside - {value} for x in each.args if isinstance(x, int | float)]
        for name, row in ACTIVATIONS.items():
            for slope in numbers if row.has_slope else [0.0]:
                if end is not value and terms[end] == _term_of(name, slope):
                    return Activation(name, float(slope), end)
    return None


def _terms(value: Node) -> dict[Node, Any]:
    """The first few pointwise nodes that depend on nothing else, each as a nested tuple."""
    terms: dict[Node, Any] = {value: "x"}
    pending = list(value.users)
    while pending and len(terms) <= _MOST_STEPS:
        node = pending.pop(0)
        if nodes.is_pointwise(node) and all(each in terms for each in node.all_input_nodes):
            given = [terms[each] if isinstance(each, Node) else each for each in node.args]
            terms[node] = (node.target, *given, *node.kwargs.items())
            pending += node.users
    return terms


def _ancestors(node: Node, among: dict[Node, Any]) -> set[Node]:
    return {node}.union(
        *(_ancestors(each, among) for each in node.all_input_nodes if each in among)
    )


@functools.lru_cache(maxsize=64)
def _term_of(name: str, slope: float) -> Any:
    """As this release of Inductor spells it."""
    row, table = ACTIVATIONS[name], torch_internals.inductor_decompositions()
    with torch_internals.without_modes(), torch_internals.outside_of_compiling():
        x = torch.zeros(2, dtype=torch.float32, device="cpu")
        graph = make_fx(lambda x: row.tensor(x, slope, False), table)(x).graph
    return _terms(next(iter(graph.nodes))).get(graph.output_node().all_input_nodes[0])
