"""Keeps the pass from merging nodes that must run apart.

A checkpoint says which values the backward pass computes again, and a stream says where a node
runs. A merged node could obey only one of its parts. So a value that crosses from one checkpoint,
policy or stream to another goes through a `boundary` node, which no other step can match.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from convtune.integrations.torch.graph import nodes


def boundary(value: torch.Tensor) -> torch.Tensor:
    raise TypeError("a graph's boundaries must be removed before it runs")


def is_training(graph: Graph) -> bool:
    return any("tangents" in node.name for node in graph.find_nodes(op="placeholder"))


def backward_nodes(graph: Graph) -> set[Node]:
    """Those that depend on a result's gradient."""
    found = {node for node in graph.find_nodes(op="placeholder") if "tangents" in node.name}
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def mark_boundaries(graph: Graph) -> None:
    # Without a backward pass, a checkpoint means nothing.
    keys = ("ac_graph_id", "recompute") if is_training(graph) else ()

    def scope(node: Node) -> tuple[Any, ...]:
        return *map(node.meta.get, keys), node.meta.get("custom", {}).get("stream")

    made: dict[tuple[Any, ...], Node] = {}
    for user in [node for node in graph.nodes if _only_reads(node)]:
        for value in user.all_input_nodes:
            if scope(value) != scope(user) and (fake := nodes.traced(value)) is not None:
                if (key := (value, *scope(user))) not in made:
                    made[key] = nodes.add_call(user, boundary, value, like=fake)
                user.replace_input_with(value, made[key])


def _only_reads(node: Node) -> bool:
    return node.op == "call_function" and not node.is_impure()


def must_be_saved(node: Node) -> bool:
    """Whether the partitioner will save this value of a checkpoint: for another, or for a hook."""
    readers = [user for user in node.users if nodes.calls(user, boundary)]
    is_hooked = bool(readers and node.meta.get("has_backward_hook"))
    return "ac_graph_id" in node.meta and (
        is_hooked or any("ac_graph_id" in x.meta for x in readers)
    )


def save_results(call: Node) -> None:
    """PyTorch ignores the mark on one of several results, and fails if another is recomputed."""
    for node in (call, *call.users):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
