"""Turns a graph into a Python function."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from convtune.integrations.torch.freezing.constants import Pool
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.lowering import copy_of
from convtune.integrations.torch.graph.nodes import aten

# Methods and functions take a fraction of the host time that a call through torch.ops does.
_QUICKER: dict[object, Any] = {
    aten.sym_size.int: "size",
    aten.reshape.default: "reshape",
    aten.permute.default: "permute",
    aten.transpose.int: "transpose",
    aten.unsqueeze.default: "unsqueeze",
    aten.select.int: "select",
    aten.split.Tensor: "split",
    aten.linear.default: torch.nn.functional.linear,
}


def as_function(
    graph: Graph, branches: dict[str, GraphModule], pool: Pool | None = None
) -> tuple[Callable[..., Any], str]:
    """A function of the inputs' leaves, and its source. Its constants are bound as arguments."""
    bare = copy_of(graph)
    constants = [nodes.constant(node) for node in bare.nodes if nodes.is_constant(node)]
    if pool is not None:
        constants = [pool.share(value) for value in constants]
    for node in bare.nodes:
        node.meta = {}  # It holds the weights as they were before folding.
        if node.op == "call_function" and (quicker := _QUICKER.get(node.target)):
            node.op, node.target = "call_method" if isinstance(quicker, str) else node.op, quicker
    module = GraphModule(branches, bare)
    return functools.partial(module.forward, *constants), module.code
