"""Who needs a value in a training graph, where boundaries and questions for sizes stand between."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.boundaries import boundary
from convtune.integrations.torch.graph.builder import like
from convtune.integrations.torch.graph.nodes import aten


def before_boundaries(value: Any) -> Any:
    while nodes.calls(value, boundary):
        value = value.args[0]
    return value


def in_place_of(old: Node, new: Node) -> Node:
    """The new value, behind a boundary if the old one is."""
    if nodes.calls(old, boundary):
        return nodes.add_call(old, boundary, new, like=like(new))
    return new


def readers_of(node: Node) -> list[Node]:
    """Those that need its elements."""
    return [user for user in _users(node) if not nodes.calls(user, aten.sym_size.int)]


def read_sizes_off(node: Node, other: Node, added: Sequence[int]) -> None:
    """The node need not exist for its sizes, which are the other's plus `added` in space."""
    for user in _users(node):
        if nodes.calls(user, aten.sym_size.int):
            axis = nodes.arguments_of(user)["dim"]
            size = nodes.add_call(user, user.target, other, axis, like=like(other).shape[axis])
            if more := [0, 0, *added][axis]:
                size = nodes.add_call(user, operator.add, size, more, like=like(user))
            nodes.replace(user, size)


def _users(node: Node) -> list[Node]:
    return [x for user in node.users for x in (_users(user) if user.target is boundary else [user])]
