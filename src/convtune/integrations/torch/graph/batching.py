"""Gathers the small operations of a forward or a backward graph into a few launches.

Each layer casts its filter and its gradient, and each norm updates three buffers and scales a
gradient. Those are half of a step's launches. Inductor makes one kernel of a `foreach` operation
and of what feeds it, so the values pass through a product with 1.
"""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from convtune.core import torch_internals
from convtune.integrations.torch import operators
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.boundaries import is_training
from convtune.integrations.torch.graph.builder import like, trace
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.simplify import changing_nodes, source_of_view

_MOST_ELEMENTS = 1 << 20  # A larger tensor takes longer than its launch.
_MOST_SAVED = 1 << 14  # What a forward graph puts off keeps its operands alive.


def batch_small_operations(graph: Graph) -> None:
    if not graph.find_nodes(op="call_function", target=operators.run_formula):
        return
    end, is_forward = graph.output_node(), not is_training(graph)
    if is_forward:
        _batch_operands(graph)
        _batch_writes(graph)
    most = _MOST_SAVED if is_forward else _MOST_ELEMENTS
    _batch([x for x in end.all_input_nodes if _is_small(x, most) and _has_one_use(x)], end)


def _batch_operands(graph: Graph) -> None:
    """Those of convtune's operators that follow from the graph's inputs alone."""
    changing, early, calls = changing_nodes(graph), dict[Node, None](), []
    for node in graph.nodes:
        is_simple = _is_simple(node) or source_of_view(node) is not None
        if node.target in operators.CALL_CLASSES:
            calls.append(node)
        elif node.op == "placeholder" or (is_simple and early.keys() >= {*node.all_input_nodes}):
            early |= {} if node in changing else {node: None}
    operands = (x for call in calls for x in call.all_input_nodes if x in early)
    values = [x for x in dict.fromkeys(operands) if _is_small(x, _MOST_ELEMENTS)]
    needed = set(values)
    for node in reversed(early):
        needed.update(node.all_input_nodes if node in needed else ())
    first = next(node for node in graph.nodes if node not in needed and node.op != "placeholder")
    for node in [x for x in early if x in needed and x.op != "placeholder"]:
        first.prepend(node)
    _batch(values, first)


def _batch_writes(graph: Graph) -> None:
    """They come last in a graph."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    writes = [x for x in writes if _is_small(x.args[1], _MOST_SAVED) and not x.users]
    if len(writes) > 1:
        targets, values = ([each.args[index] for each in writes] for index in range(2))
        for each in writes:
            graph.output_node().prepend(each)
        results = _results(writes[0], torch_internals.FOREACH_COPY, targets, values)
        for each, result in zip(writes, results, strict=True):
            each.update_arg(1, result)


def _batch(values: Sequence[Node], before: Node) -> None:
    if len(values) > 1:
        results = _results(before, torch_internals.FOREACH_MUL, list(values), 1)
        earlier = set(itertools.takewhile(lambda x: x is not results[0], before.graph.nodes))
        for value, result in zip(values, results, strict=True):
            value.replace_all_uses_with(result, lambda user: user not in earlier)


def _results(before: Node, target: object, first: list[Node], *others: object) -> list[Node]:
    call = nodes.add_call(before, target, first, *others)
    trace(call, torch_internals.fake_mode_of(like(first[0])))
    return [
        nodes.add_call(before, operator.getitem, call, index, like=fake)
        for index, fake in enumerate(like(call))
    ]


def _is_simple(node: Node) -> bool:
    """Inductor computes it where it is needed, on the usual stream."""
    is_copy = nodes.calls(node, *nodes.CASTS, aten.clone.default, aten.repeat.default)
    is_pure = not node.is_impure() and not nodes.is_random(node) and "custom" not in node.meta
    return is_pure and (is_copy or nodes.is_pointwise(node))


def _is_small(node: Node, most: int) -> bool:
    """And it would take a launch."""
    fake = nodes.traced(node)
    if fake is None or not nodes.is_static(fake.shape) or not 0 < fake.numel() <= most:
        return False
    if fake.dtype == torch.bool or not torch_internals.is_non_overlapping_and_dense(fake):
        return False
    while (viewed := source_of_view(node)) is not None:
        node = viewed
    return _is_simple(node) or nodes.calls(node, aten.sum.dim_IntList)


def _has_one_use(node: Node) -> bool:
    """Or the product would be a second copy, which no longer shares memory with its views."""
    while (viewed := source_of_view(node)) is not None and len(node.users) == 1:
        node = viewed
    return len(node.users) == 1
