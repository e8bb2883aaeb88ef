"""Attention with one very wide head, as an autoencoder has it between its layers.

FlashAttention stops at a width of 256, and PyTorch's other kernel does not use Hopper's
instructions. Two matrix products around a softmax are faster there. As in PyTorch's kernel, the
scores are float32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from convtune.backends.kernels import pointwise
from convtune.backends.kernels.hopper import not_hopper
from convtune.core import torch_internals
from convtune.core.hardware import hardware_of
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.region import Region

_WIDEST_FLASH_HEAD = 256
_KEYS = range(2048, 32768 + 1, 8)  # Enough to fill the GPU, and few enough for one block's softmax.
_SCORES_AT_ONCE = 1 << 26


def replace_wide_attention(graph: Graph) -> None:
    for node in graph.find_nodes(
        op="call_function", target=aten.scaled_dot_product_attention.default
    ):
        given = nodes.arguments_of(node)
        operands = [given.pop(name) for name in ("query", "key", "value")]
        scale, fakes = given.pop("scale"), list(map(nodes.traced, operands))
        if any(given.values()) or isinstance(scale, Node) or not _is_wide(fakes):
            continue
        scale = int(fakes[0].shape[-1]) ** -0.5 if scale is None else scale
        softmax = nodes.add_constant(graph, _softmax(scale, fakes[0].dtype), "region")
        node.target, node.args, node.kwargs = run_attention, (softmax, *operands, scale), {}


def _is_wide(fakes: list[Any]) -> bool:
    if any(x is None or x.dim() != 4 or not nodes.same(x.shape[1], 1) for x in fakes):
        return False
    query = fakes[0]
    if query.itemsize != 2 or not pointwise.can_run(query.device, query.dtype):
        return False
    is_wide = nodes.is_static(query.shape[3:]) and query.shape[3] > _WIDEST_FLASH_HEAD
    return is_wide and not not_hopper(hardware_of(query.device))


def _softmax(scale: float, dtype: torch.dtype) -> Region:
    graph = Graph()
    scaled = graph.call_function(aten.mul.Tensor, (graph.placeholder("scores"), scale))
    weights = graph.call_function(aten.softmax.int, (scaled, -1))
    rounded = graph.call_function(torch_internals.TO_COPY, (weights,), {"dtype": dtype})
    for node in graph.nodes:
        kind = dtype if node is rounded else torch.float32
        node.meta["val"] = torch.empty(2, 2, dtype=kind, device="meta")
    graph.output((rounded,))
    return Region(graph, -1, shares_part=False)


def run_attention(
    softmax: Region, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
) -> torch.Tensor:
    is_traced = torch.compiler.is_dynamo_compiling() or torch_internals.has_modes()
    if is_traced or key.shape[2] not in _KEYS or not len(query) == len(key) == len(value):
        return F.scaled_dot_product_attention(query, key, value, scale=scale)
    out = value.new_empty(*query.shape[:3], value.shape[3])
    rows = _SCORES_AT_ONCE // key.shape[2]
    for queries, keys, values, results in zip(
        *(x[:, 0] for x in (query, key, value, out)), strict=True
    ):
        for some, into in zip(queries.split(rows), results.split(rows), strict=True):
            (weights,) = softmax(torch.mm(some, keys.T, out_dtype=torch.float32))
            torch.mm(weights, values, out=into)
    return out
