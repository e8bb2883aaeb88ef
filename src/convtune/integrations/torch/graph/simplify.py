"""Rewrites around the convolutions: one spelling for each operation, fewer kernels, and the
model's own strides wherever another layout could be noticed.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from convtune.core import torch_internals
from convtune.core.layouts import in_order, order_of, strides_in_order, with_strides
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.boundaries import boundary
from convtune.integrations.torch.graph.builder import Builder
from convtune.integrations.torch.graph.layer import OWN_CONVOLUTION
from convtune.integrations.torch.graph.nodes import aten

_BATCH_NORMS = (
    torch_internals.BATCH_NORM_INFERENCE,
    aten.cudnn_batch_norm.default,
    aten.native_batch_norm.default,
)

# Up to this many elements, an exponential for each costs less than one more launch.
_MOST_GATED = {"cuda": 1 << 20, "cpu": 1 << 11}
_TAKE_ANY_STRIDES = (
    *(*nodes.CASTS, *nodes.RESHAPES, OWN_CONVOLUTION),
    *(torch_internals.UNSAFE_INDEX, *torch_internals.NEAREST_EXACT),
)
_NEED_THEIR_STRIDES = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.scaled_dot_product_attention.default,  # Or it falls back to its slowest kernel.
    aten.view.dtype,
    aten.view_as_complex.default,
)


def normalise(graph: Graph) -> None:
    """Drops export's assertions, and leaves one spelling for a cast, a stack and a batch norm."""
    for node in list(graph.nodes):
        if nodes.calls(node, torch_internals.ASSERT_METADATA):
            graph.erase_node(node)
        elif nodes.calls(node, operator.getitem) and node.args[1] == 0:
            _respell_batch_norm(node)
        elif nodes.calls(node, aten.type_as.default, aten.stack.default):
            _respell_copy(node)
    nodes.prune(graph)


def _respell_copy(node: Node) -> None:
    fakes = list(map(nodes.traced, [node, *node.all_input_nodes]))
    if any(fake is None or fake.device != fakes[0].device for fake in fakes):
        return
    source, other = nodes.arguments_of(node).values()
    if node.target is aten.stack.default:
        parts = [Builder(node).add(aten.unsqueeze.default, part, other) for part in source]
        node.target, node.args, node.kwargs = aten.cat.default, (parts, other), {}
    elif fakes[0].dtype != fakes[1].dtype:
        node.target, node.args = torch_internals.TO_COPY, (source,)
        node.kwargs = {"dtype": fakes[0].dtype}


def _respell_batch_norm(result: Node) -> None:
    if not nodes.calls(norm := result.all_input_nodes[0], *_BATCH_NORMS):
        return
    given = nodes.arguments_of(norm)
    if not given.get("training"):
        eps = given.get("eps", given.get("epsilon"))
        result.target = aten.batch_norm.default
        result.args = (*list(given.values())[:5], False, 0.0, eps, True)


def drop_copies(graph: Graph) -> None:
    """Drops clones, aliases (eval-mode dropout is one) and whatever else changes no value."""
    changing = changing_nodes(graph)
    for node in reversed(graph.nodes):
        # A pinned copy stays: without it, an output could share an input's memory.
        source = None if "pinned" in node.meta else _source_of_needless_copy(node)
        if source is not None and source not in changing:
            nodes.replace(node, source)
    nodes.prune(graph)


def _source_of_needless_copy(node: Node) -> Node | None:
    if nodes.calls(node, aten.alias.default, aten.detach.default):
        return node.all_input_nodes[0]
    if nodes.calls(
        node, *nodes.RESHAPES, aten.slice.Tensor, aten.type_as.default, aten.copy.default
    ):
        given: Any = node.args[node.target is aten.copy.default]
        before, after = nodes.traced(given), nodes.traced(node)
        if before is None or after is None or not nodes.same(before.shape, after.shape):
            return None
        return given if (before.dtype, before.device) == (after.dtype, after.device) else None
    if nodes.calls(node, aten.mul.Tensor, aten.div.Tensor):
        before = nodes.traced(node.args[0])
        is_idle = bool(node.args[1] == 1 and before is not None and before.is_floating_point())
        return node.all_input_nodes[0] if is_idle else None
    if nodes.calls(node, aten.clone.default):
        if nodes.calls(node.args[0], aten.slice.Tensor):  # It lets the rest be freed.
            return None
        # Without a shared rearrangement, each user might make its own. A layer does anyway.
        users = [user for user in node.users if "layer" not in user.meta]
        is_shared = len(node.users) == len(users) > 1 and node.kwargs.get("memory_format")
        return None if is_shared else node.all_input_nodes[0]
    if nodes.calls(node, aten.permute.default) and nodes.calls(node.args[0], aten.permute.default):
        turned: Any = node.args[0]
        order = [turned.args[1][axis] % len(turned.args[1]) for axis in node.args[1]]  # type: ignore[union-attr]
        return turned.args[0] if order == sorted(order) else None
    wide = nodes.cast_source(node)
    if wide is None or (source := nodes.cast_source(wide)) is None:
        return None
    first, middle, last = (nodes.traced(each).dtype for each in (source, wide, node))
    return source if first == last and middle.itemsize > first.itemsize else None


def read_sizes_early(graph: Graph) -> None:
    """A pointwise result's sizes are read off its operand, so that it need not exist for them."""
    for node in graph.nodes:
        while nodes.calls(node, aten.sym_size.int, aten.sym_numel.default):
            made = node.all_input_nodes[0]
            if not nodes.is_pointwise_or_cast(made) or (fake := nodes.traced(made)) is None:
                break
            shapes = {x: nodes.traced(x).shape for x in nodes.tensor_inputs(made)}
            if not (same := [x for x, shape in shapes.items() if nodes.same(shape, fake.shape)]):
                break
            node.update_arg(0, same[0])


def changing_nodes(graph: Graph) -> set[Node]:
    """Those whose memory the graph writes to."""
    written = {
        owner_of(n.args[0]) for n in graph.nodes if _writes(n) and isinstance(n.args[0], Node)
    }
    return {node for node in graph.nodes if written and owner_of(node) in written}


def _writes(node: Node) -> bool:
    called = nodes.operator_of(node)
    return called is not None and torch_internals.schema_of(called).is_mutable


def owner_of(node: Node) -> Node:
    while (viewed := source_of_view(node)) is not None:
        node = viewed
    return node


def merge_sigmoids(graph: Graph) -> None:
    """x * sigmoid(x) becomes SiLU, and a small x * sigmoid(gate) one kernel."""
    for sigmoid in graph.find_nodes(op="call_function", target=aten.sigmoid.default):
        product = next(iter(sigmoid.users), None)
        if len(sigmoid.users) != 1 or not nodes.calls(product, aten.mul.Tensor):
            continue
        assert product is not None
        gate, x = sigmoid.args[0], nodes.other_operand(product, sigmoid)
        fakes = [nodes.traced(each) for each in (gate, x, product)]
        if any(fake is None or not fake.is_floating_point() for fake in fakes):
            continue
        if len({(fake.dtype, fake.device) for fake in fakes}) > 1:
            continue
        if x is gate:
            product.target, product.args = aten.silu.default, (x,)
        elif nodes.example(fakes[2].numel()) <= _MOST_GATED.get(fakes[2].device.type, 0):
            # softplus_backward(x, gate) is x * sigmoid(gate), which ATen has under no other name.
            product.target = aten.softplus_backward.default
            # Beyond the threshold, where the sigmoid rounds to 1, it passes x on unchanged.
            product.args = (x, gate, 1, math.log(4 / torch.finfo(fakes[2].dtype).eps))
    nodes.prune(graph)


def pin_strides(graph: Graph, outputs: Sequence[Any]) -> None:
    """After this, any other node may change its layout. `outputs` are the real ones, if known."""
    end = graph.output_node()
    results: Any = end.args[0]
    for result, real in zip(results, outputs, strict=False):
        if nodes.traced(result) is not None and source_of_view(result) is None and _is_dense(real):
            result.meta["strides"] = real.stride()  # Fake tensors only imitate them.
    for node in list(graph.nodes):
        if node is end or _notices_strides(node):
            for operand in node.all_input_nodes:
                _pin(node, operand, escapes=node is end)
    for node in graph.nodes:
        if nodes.calls(node, *nodes.RESHAPES):
            node.target = aten.reshape.default
        elif nodes.calls(node, aten.view_as.default):
            node.target = aten.reshape_as.default


def _notices_strides(node: Node) -> bool:
    if isinstance(node.target, torch_internals.HigherOrderOperator):
        return True
    if (called := nodes.operator_of(node)) is None or called in _TAKE_ANY_STRIDES:
        return False
    if torch.Tag.pointwise in called.tags or called.namespace == "prims":
        return nodes.is_random(node) or "strided" in called.__name__
    # Private and foreign operators may rely on a contiguous() that tracing saw do nothing.
    is_public = called.namespace == "aten" and not called.__name__.startswith("_")
    return not is_public or called in _NEED_THEIR_STRIDES or nodes.is_random(node)


def _pin(user: Node, operand: Node, escapes: bool) -> None:
    """Pins the tensor that owns the memory: the strides of its views follow."""
    while (viewed := source_of_view(operand)) is not None:
        user, operand = operand, viewed
    if escapes and nodes.is_constant(operand) and nodes.traced(operand) is not None:
        # The caller may write to a result.
        copy = nodes.add_call(user, aten.clone.default, operand, like=nodes.traced(operand))
        user.replace_input_with(operand, copy)
        operand = copy
    if operand.op != "call_function" or operand.target in (with_strides, in_order):
        return
    if "pinned" not in operand.meta:
        pinned = operand
        if _is_dense(fake := nodes.traced(operand)):
            strides = tuple(map(nodes.example, operand.meta.get("strides", fake.stride())))
            order = order_of(map(nodes.example, fake.shape), strides)
            pinned = arranged(operand, operand, order, strides)
            operand.append(pinned)
        operand.meta["pinned"] = pinned
    user.replace_input_with(operand, operand.meta["pinned"])


def arranged(
    before: Node, operand: Node, order: Sequence[int], strides: Sequence[int] = ()
) -> Node:
    """The operand, dense in this order of axes. `strides` settle those of axes of size 1."""
    fake = nodes.traced(operand)
    if nodes.is_static(fake.shape):
        strides = strides or strides_in_order(list(map(int, fake.shape)), order)
        copy = nodes.add_call(before, with_strides, operand, tuple(strides), like=fake)
    else:
        copy = nodes.add_call(before, in_order, operand, tuple(order), like=fake)
    if "recompute" in copy.meta:  # A policy that saves a layer's result does not mean its operands.
        copy.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
    return copy


def _is_dense(tensor: Any) -> bool:
    is_strided = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return is_strided and torch_internals.is_non_overlapping_and_dense(tensor)


def source_of_view(node: Node) -> Node | None:
    """The node of which this one is a view."""
    if nodes.calls(node, operator.getitem):
        parts = node.all_input_nodes[0]
        return parts if source_of_view(parts) else None
    called = nodes.operator_of(node)
    is_view = called is not None and (called.is_view or called in nodes.RESHAPES)
    return node.all_input_nodes[0] if is_view or node.target is boundary else None
