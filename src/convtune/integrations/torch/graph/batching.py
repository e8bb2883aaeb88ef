"""Gathers the small operations of a forward or a backward graph into a few launches.

Each layer casts its filter and its gradient, and each norm updates three buffers and scales a
gradient. Those are half of a step's launches. Inductor makes one kernel of a `foreach` operation
and of what feeds it, so the values pass through a product with 1.

That kernel's parts run in no order, and Inductor does not notice if one needs another. So a value
joins only if nothing else reads any step of it.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from convtune.core import torch_internals
from convtune.integrations.torch import operators
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.boundaries import is_training
from convtune.integrations.torch.graph.builder import like, trace
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.simplify import changing_nodes, owner_of, source_of_view

_MOST_ELEMENTS = 1 << 20  # A larger tensor takes longer than its launch.
_MOST_SAVED = 1 << 14  # What a forward graph puts off keeps its operands alive.
_MOST_IN_A_KERNEL = 24  # Triton compiles as many in half a second, and 99 in twelve.
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int64)
_COPIES = (*nodes.CASTS, aten.clone.default, aten.repeat.default)


def batch_small_operations(graph: Graph) -> None:
    if not graph.find_nodes(op="call_function", target=operators.run_formula):
        return
    end, changing, is_forward = graph.output_node(), changing_nodes(graph), not is_training(graph)
    if is_forward:
        _batch_operands(graph, changing)
        _batch_writes(graph, changing)
    most = _MOST_SAVED if is_forward else _MOST_ELEMENTS
    results = [x for x in end.all_input_nodes if len(x.users) == 1 and _is_small(x, most)]
    _batch([x for x in results if _are_stored(_sources(x), changing)], end)


def _batch_operands(graph: Graph, changing: set[Node]) -> None:
    """Those of convtune's operators that follow from the graph's inputs alone."""
    calls = [node for node in graph.nodes if node.target in operators.CALL_CLASSES]
    operands = dict.fromkeys(x for call in calls for x in call.all_input_nodes)
    inputs = {*graph.find_nodes(op="placeholder")} - changing
    values = [x for x in operands if _is_small(x, _MOST_ELEMENTS)]
    values = [x for x in values if inputs.issuperset(map(owner_of, _sources(x)))]
    needed = set(values)
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    first = next(node for node in graph.nodes if node not in needed and node.op != "placeholder")
    for node in [x for x in graph.nodes if x in needed and x.op != "placeholder"]:
        first.prepend(node)
    _batch(values, first)


def _batch_writes(graph: Graph, changing: set[Node]) -> None:
    """Inductor writes these in place, so only the buffer's own update may read it."""

    def can_join(write: Node) -> bool:
        target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        if write.users or len(value.users) > 1 or not _is_small(value, _MOST_SAVED):
            return False
        steps = _steps(value)
        readers = [user for user in target.users if user is not write]
        is_own = all(x in steps and _keeps_places(x) for x in readers)
        return is_own and _are_stored([x for x in _sources(value) if x is not target], changing)

    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    if len(writes := list(filter(can_join, writes))) > 1:
        targets, values = ([each.args[index] for each in writes] for index in range(2))
        for each in writes:
            graph.output_node().prepend(each)
        results = _results(writes[0], torch_internals.FOREACH_COPY, targets, values)
        for each, result in zip(writes, results, strict=True):
            each.update_arg(1, result)


def _batch(values: Sequence[Node], before: Node) -> None:
    if len(values) > 1:
        results = _results(before, torch_internals.FOREACH_MUL, list(values), 1)
        earlier = set(itertools.takewhile(lambda x: x is not before, before.graph.nodes))
        for value, result in zip(values, results, strict=True):
            value.replace_all_uses_with(result, lambda user: user not in earlier)


def _results(before: Node, target: object, *operands: Any) -> list[Node]:
    results = []
    for start in range(0, len(operands[0]), _MOST_IN_A_KERNEL):
        part = slice(start, start + _MOST_IN_A_KERNEL)
        given = [each[part] if isinstance(each, list) else each for each in operands]
        call = nodes.add_call(before, target, *given)
        trace(call, torch_internals.fake_mode_of(like(given[0][0])))
        for index, fake in enumerate(like(call)):
            results.append(nodes.add_call(before, operator.getitem, call, index, like=fake))
    return results


def _steps(value: Node) -> list[Node]:
    """The value, and the simple operations and views that only it depends on."""
    found = [value]
    for node in found:
        found += [x for x in node.all_input_nodes if len(x.users) == 1 and _is_step(x)]
    return found


def _sources(value: Node) -> list[Node]:
    steps = _steps(value)
    return [x for step in steps for x in step.all_input_nodes if x not in steps]


def _are_stored(sources: Sequence[Node], changing: set[Node]) -> bool:
    """Whether all are in memory before any of Inductor's kernels could compute them, and stay."""

    def is_stored(node: Node) -> bool:
        made = node.all_input_nodes[0] if nodes.calls(node, operator.getitem) else node
        is_call = made.target in (*operators.CALL_CLASSES, aten.mm.default)
        return is_call or (node.op == "placeholder" and node not in changing)

    return all(is_stored(owner_of(each)) for each in sources)


def _keeps_places(node: Node) -> bool:
    """Whether each element goes through the node and its readers to the same place in a write."""
    while not nodes.calls(node, aten.copy_.default):
        if not nodes.is_pointwise_or_cast(node):
            return False
        (node,) = node.users
    return True


def _is_step(node: Node) -> bool:
    """Inductor computes it where it is needed, on the usual stream."""
    if node.is_impure() or nodes.is_random(node) or "custom" in node.meta:
        return False
    is_simple = nodes.is_pointwise(node) or nodes.calls(node, *_COPIES, aten.sum.dim_IntList)
    return is_simple or source_of_view(node) is not None


def _is_small(node: Node, most: int) -> bool:
    """And it would take a launch, which yields nothing else."""
    fake = nodes.traced(node)
    if fake is None or not nodes.is_static(fake.shape) or not 0 < fake.numel() <= most:
        return False
    if fake.dtype not in _DTYPES or not torch_internals.is_non_overlapping_and_dense(fake):
        return False
    return _is_step(node) and owner_of(node) in _steps(node)
