"""Takes into each convolution the padding before it, and the chain of operations after it."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from convtune.core import torch_internals
from convtune.core.fusion import ACTIVATIONS
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.layer import Layer, fused_layer, recognise
from convtune.integrations.torch.graph.nodes import aten, unrounded

_SUBTRACTED_FROM = (aten.rsub.Scalar, aten.rsub.Tensor)
_SUMS = (aten.add.Tensor, aten.sub.Tensor, *_SUBTRACTED_FROM)
_ACTIVATIONS = {row.operator: name for name, row in ACTIVATIONS.items()}
_CLAMPS = (aten.hardtanh.default, aten.clamp.default, aten.clamp_min.default)
_BOUNDS: dict[object, str] = {(0, 6): "relu6", (0, None): "relu"}


class _Fused(NamedTuple):
    layer: Layer
    side: Node | None = None


def fuse(graph: Graph) -> None:
    for node in list(graph.nodes):
        if (found := recognise(node)) is not None:
            _fuse_chain(node, *_take_padding(*found))
    nodes.prune(graph)


def _take_padding(layer: Layer, source: Node) -> tuple[Layer, Node]:
    pad = nodes.cast_source(source) or source  # Autocast comes between the two.
    if layer.transposed or not nodes.calls(pad, aten.pad.default, aten.constant_pad_nd.default):
        return layer, source
    given, rank = nodes.arguments_of(pad), len(layer.stride)
    amounts, inner = [*given["pad"], *[0] * 2 * rank], given["self"]
    is_zeros = given.get("mode", "constant") == "constant" and not given["value"]
    if not is_zeros or nodes.traced(inner) is None or not nodes.traced(inner).numel():
        return layer, source
    if min(amounts) < 0 or any(amounts[2 * rank :]):
        return layer, source
    if pad is not source:
        like = nodes.traced(inner).to(layer.dtype)
        inner = nodes.add_call(source, torch_internals.TO_COPY, inner, dtype=layer.dtype, like=like)
    low = tuple(own + amounts[2 * (rank - 1 - i)] for i, own in enumerate(layer.low))
    high = tuple(own + amounts[2 * (rank - 1 - i) + 1] for i, own in enumerate(layer.high))
    return _take_padding(replace(layer, low=low, high=high), inner)


def _fuse_chain(convolution: Node, layer: Layer, source: Node) -> None:
    chain = {convolution: _Fused(layer)}
    end = convolution
    while len(end.users) == 1:
        (user,) = end.users
        if (longer := _absorb(chain[end], end, user)) is None:
            break
        chain[user], end = longer, user
    while not _is_rounded_to(layer.dtype, end):
        chain.popitem()
        end = next(reversed(chain))
    # The new node goes at the chain's end: the side input may be computed after the convolution.
    fused = chain[end]
    node = nodes.add_call(end, fused_layer, source, fused.side, like=nodes.traced(convolution))
    node.meta["layer"] = fused.layer
    if (like := nodes.traced(end)).dtype != layer.dtype:  # Float32 constants, under autocast.
        node = nodes.add_call(end, torch_internals.TO_COPY, node, dtype=like.dtype, like=like)
    end.replace_all_uses_with(node)
    for each in reversed(chain):
        each.graph.erase_node(each)


def _is_rounded_to(dtype: torch.dtype, node: Node) -> bool:
    """Whether the model itself narrows this value to the dtype, so that a chain may end here.

    A value that it keeps wider, as in sums * std + mean under autocast, may not fit in the dtype.
    """
    if nodes.traced(node).dtype == dtype:
        return True
    return all(nodes.cast_source(user) and nodes.traced(user).dtype == dtype for user in node.users)


def _absorb(fused: _Fused, value: Node, user: Node) -> _Fused | None:
    """The layer that computes `user`, if one does, given the layer that computes `value`."""
    layer, out = fused.layer, nodes.traced(user)
    if out is None or out.shape != layer.output or not out.is_floating_point():
        return None
    if layer.activation != "none" or nodes.operator_of(user) is None:
        return None
    if fused.side is None and (affine := _as_affine(user, value, layer)):
        folded = layer.then_affine(*affine)
        return _Fused(folded) if folded else None
    if layer.transposed:
        return None
    if activation := _as_activation(user):
        slope = nodes.arguments_of(user).get("negative_slope", 0.0)
        return _Fused(replace(layer, activation=activation, negative_slope=slope), fused.side)
    if fused.side is None and (terms := _as_sum(user, value)):
        own_factor, side, side_factor = terms
        fake = nodes.traced(side)
        if fake is None or fake.shape != out.shape or not fake.dtype == out.dtype == layer.dtype:
            return None
        folded = layer.then_affine(own_factor, 0.0)
        return _Fused(replace(folded, side_scale=side_factor), side) if folded else None
    return None


def _as_activation(node: Node) -> str | None:
    given = nodes.arguments_of(node)
    if any(isinstance(argument, Node) for argument in list(given.values())[1:]):
        return None
    if nodes.calls(node, *_CLAMPS):
        low, high = given.get("min_val", given.get("min")), given.get("max_val", given.get("max"))
        return _BOUNDS.get((low, high))
    return _ACTIVATIONS.get(node.target) if given.get("approximate", "none") == "none" else None


def _as_sum(node: Node, value: Node) -> tuple[float, Any, float] | None:
    """a, other and b, where the node is a * value + b * other."""
    if not nodes.calls(node, *_SUMS):
        return None
    first, second, alpha = nodes.arguments_of(node).values()
    if node.target in _SUBTRACTED_FROM:
        first, second = second, first
    if first is second or not isinstance(alpha, int | float) or alpha == 0:
        return None
    factor = float(alpha if node.target is aten.add.Tensor else -alpha)
    return (1.0, second, factor) if first is value else (factor, first, 1.0)


def _as_affine(node: Node, value: Node, layer: Layer) -> tuple[Any, Any] | None:
    """Scale and shift, where the node is scale * value + shift with constants for each channel."""
    if nodes.calls(node, aten.batch_norm.default):
        return _batch_norm_as_affine(node)
    if terms := _as_sum(node, value):
        shift = _by_channel(terms[1], layer)
        return None if shift is None else (terms[0], shift * terms[2])
    if nodes.calls(node, aten.mul.Tensor):
        scale = _by_channel(nodes.other_operand(node, value), layer)
        return None if scale is None else (scale, 0.0)
    if nodes.calls(node, aten.div.Tensor) and node.args[0] is value:
        divisor = _by_channel(node.args[1], layer)
        return None if divisor is None else (1 / divisor, 0.0)
    return None


def _batch_norm_as_affine(node: Node) -> tuple[Any, Any] | None:
    given = nodes.arguments_of(node)
    tensors = [given[name] for name in ("weight", "bias", "running_mean", "running_var")]
    if given["training"] or not all(each is None or nodes.is_constant(each) for each in tensors):
        return None
    weight, bias, mean, variance = (each and unrounded(each).double() for each in tensors)
    scale = (variance + given["eps"]).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def _by_channel(operand: Any, layer: Layer) -> torch.Tensor | None:
    """A constant that broadcasts along every axis but the channels, as a vector."""
    if nodes.is_constant(operand):
        operand = unrounded(operand)
    elif not isinstance(operand, int | float):
        return None
    values = torch.as_tensor(operand, dtype=torch.float64, device=layer.scale.device)
    shape = (1,) * (len(layer.output) - values.dim()) + values.shape
    return values.flatten() if values.numel() == shape[1] else None
