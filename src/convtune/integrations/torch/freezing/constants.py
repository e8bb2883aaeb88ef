"""Computes once whatever does not depend on the inputs."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from convtune.core.layouts import memory_of
from convtune.core.torch_internals import tree_leaves
from convtune.integrations.torch.graph import nodes

_MOST_NEW_ELEMENTS = 1 << 22  # Beyond its operands' size, a result is cheaper to make than to keep.


def fold_constants(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not _is_foldable(node):
            continue
        args, kwargs = map_arg((node.args, node.kwargs), nodes.constant)
        folded = nodes.add_constant(graph, node.target(*args, **kwargs), node.name)
        source = nodes.cast_source(node)
        if source and nodes.traced(source).itemsize > nodes.traced(node).itemsize:
            folded.meta["unrounded"] = nodes.constant(source)
        operands = node.all_input_nodes
        nodes.replace(node, folded)
        for operand in operands:
            if not operand.users:
                graph.erase_node(operand)
                del operand.meta["constant"], operand.meta["val"]  # Frees it at once.
    nodes.prune(graph)


def _is_foldable(node: Node) -> bool:
    if node.op != "call_function" or not all(map(nodes.is_constant, node.all_input_nodes)):
        return False
    if node.target is operator.getitem:
        return True
    called = nodes.operator_of(node)
    if called is None or called.namespace != "aten" or nodes.is_random(node) or node.is_impure():
        return False
    return _elements(node) <= sum(map(_elements, node.all_input_nodes)) + _MOST_NEW_ELEMENTS


def _elements(node: Node) -> int:
    counts = [t.numel() for t in tree_leaves(node.meta.get("val")) if isinstance(t, torch.Tensor)]
    return sum(count for count in counts if isinstance(count, int))


class Pool:
    """Keeps one private copy of each constant, which the graphs for all input sizes share."""

    def __init__(self) -> None:
        self._kept: defaultdict[object, list[torch.Tensor]] = defaultdict(list)

    def share(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        copy = value.clone()
        if copy.layout != torch.strided or copy.is_quantized:
            return copy
        alike = self._kept[copy.shape, copy.stride(), copy.dtype, copy.device]
        for kept in alike:
            if torch.equal(_bytes_of(kept), _bytes_of(copy)):  # As numbers, -0.0 equals 0.0.
                return kept
        alike.append(copy)
        return copy


def _bytes_of(dense: torch.Tensor) -> torch.Tensor:
    return memory_of(dense).view(torch.uint8)
