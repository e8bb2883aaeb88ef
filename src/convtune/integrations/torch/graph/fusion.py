"""Takes into each layer the chain of operations after it.

Factors go into the weights if both are constants, and else into the epilogue. Nothing is rounded
until the chain ends.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.activations import activation_after
from convtune.integrations.torch.graph.builder import Builder, Value, is_number, like, value_of
from convtune.integrations.torch.graph.layer import Layer, add_layer, layers_of, operands_of
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.norms import may_scale_each_term

_WHOLE_BITS = 13  # Enough for a 9x9 binomial filter. Learned weights span more, even in 16 bits.


@dataclass(frozen=True, eq=False)
class _Chain:
    """`scale` and `bias` are numbers, or wide vectors with one entry or one for each channel."""

    layer: Layer
    weight: Value
    out: torch.Tensor
    bias: Value
    scale: Value = 1.0
    side: Node | None = None

    @property
    def is_constant(self) -> bool:
        return not any(isinstance(each, Node) for each in (self.weight, self.scale, self.bias))

    def widened(self, build: Builder, vector: Value) -> Value:
        wide = torch.promote_types(self.out.dtype, torch.float32)
        return build.cast(vector, wide if isinstance(vector, Node) else torch.float64)


def fuse(graph: Graph, is_decomposed: bool) -> None:
    for node, layer in layers_of(graph).items():
        if layer.direction != "backward_filter":
            _fuse_chain(node, layer, is_decomposed)
    nodes.prune(graph)


def _fuse_chain(node: Node, layer: Layer, is_decomposed: bool) -> None:
    operands, out = operands_of(node), nodes.traced(node)
    first = _Chain(layer, value_of(operands.b), out, 0.0)
    if operands.bias is not None:
        first = replace(first, bias=first.widened(Builder(node), value_of(operands.bias)))
    chains, end = {node: first}, node
    while (longer := _absorb(chains[end], end, is_decomposed)) is not None:
        end, chains[end] = longer
    while not _is_rounded_to(out.dtype, end):
        chains.popitem()
        end = next(reversed(chains))
    if end is node:
        return
    # The new node goes at the chain's end: the side input may be computed after the convolution.
    chain, build = chains[end], Builder(end)
    layer, channels = chain.layer, int(out.shape[1])

    def vector(value: Value, dtype: torch.dtype) -> Value:
        if is_number(value):
            make = build if chain.is_constant else build.add
            return make(aten.full.default, [channels], value, dtype=dtype, device=out.device)
        return build.cast(build(aten.expand.default, value, [channels]), dtype)

    has_bias = isinstance(chain.bias, Node) or torch.as_tensor(chain.bias).any()
    operands = operands._replace(bias=vector(chain.bias, out.dtype) if has_bias else None)
    if chain.is_constant:
        operands = operands._replace(b=_scaled_weight(chain, vector(chain.scale, torch.float64)))
    elif is_number(chain.scale):
        layer = replace(layer, scale=float(chain.scale))
    else:
        operands = operands._replace(scales=vector(chain.scale, torch.float32))
    fused = add_layer(end, layer, operands._replace(side=chain.side), out)
    # Float32 constants widen the result under autocast.
    end.replace_all_uses_with(build.cast(fused, like(end).dtype))


def _scaled_weight(chain: _Chain, scale: torch.Tensor) -> torch.Tensor:
    groups, rank = chain.layer.groups, len(chain.layer.stride)
    by_group: torch.Tensor = chain.weight.double().unflatten(0, (groups, -1))
    shape = (groups, -1, 1) if chain.layer.direction == "forward" else (groups, 1, -1)
    return (by_group * scale.reshape(*shape, *[1] * rank)).flatten(0, 1).to(chain.out.dtype)


def _is_rounded_to(dtype: torch.dtype, node: Node) -> bool:
    """Whether the model itself narrows this value to the dtype, so that a chain may end here.

    A value that it keeps wider, as in sums * std + mean under autocast, may not fit in the dtype.
    """
    if nodes.traced(node).dtype == dtype:
        return True
    return all(nodes.cast_source(user) and nodes.traced(user).dtype == dtype for user in node.users)


def _absorb(chain: _Chain, value: Node, is_decomposed: bool) -> tuple[Node, _Chain] | None:
    """A later node and the chain that computes it, given the chain that computes `value`."""
    layer = chain.layer
    takes_epilogue = layer.direction == "forward" and layer.activation == "none"
    if takes_epilogue and (found := activation_after(value, is_decomposed)):
        layer = replace(layer, activation=found.name, negative_slope=found.slope)
        return found.end, replace(chain, layer=layer)
    user = next(iter(value.users), None)
    if len(value.users) != 1 or user is None or (out := nodes.traced(user)) is None:
        return None
    if not nodes.same(out.shape, chain.out.shape) or not out.is_floating_point():
        return None
    if nodes.cast_source(user):
        is_exact = torch.promote_types(out.dtype, chain.out.dtype) == out.dtype
        return (user, chain) if is_exact else None
    if layer.activation != "none" or nodes.operator_of(user) is None:
        return None
    longer = None
    if affine := _as_affine(Builder(user), user, value, chain):
        longer = _then_affine(user, chain, *affine)
    elif takes_epilogue and chain.side is None and (terms := _as_sum(user, value)):
        own_factor, side, side_factor = terms
        fake = nodes.traced(side)
        if fake is None or not nodes.same(fake.shape, out.shape):
            return None
        if fake.dtype == out.dtype == chain.out.dtype and fake.device == out.device:
            longer = _then_affine(user, chain, own_factor, 0.0)
        if longer is not None:
            longer = replace(longer, layer=replace(layer, side_scale=side_factor), side=side)
    return None if longer is None else (user, longer)


def _then_affine(node: Node, chain: _Chain, scale: Value, shift: Value) -> _Chain | None:
    """The chain times `scale`, plus `shift`. None if that would cost range or exactness."""
    build, layer = Builder(node), chain.layer
    if chain.side is not None:
        if not is_number(scale) or not 2**-20 < abs(layer.side_scale * scale) < 2**20:
            return None
        layer = replace(layer, side_scale=layer.side_scale * scale)
    bias = build.plus(build.times(chain.bias, scale), shift)
    longer = replace(chain, layer=layer, scale=build.times(chain.scale, scale), bias=bias)
    if longer.is_constant:
        return longer if _fits_in_weights(longer) else None
    if is_number(scale) and abs(scale) == 1 and is_number(shift) and not shift:
        return longer if layer.direction == "forward" or scale == 1 else None
    # What is not known cannot be checked, and float16 has little range to spare.
    if layer.direction != "forward" or chain.out.dtype in (torch.float16, torch.float64):
        return None
    # A count minus a number must stay exactly zero, which a rounded bias would not let it.
    if is_number(shift) and shift:
        return None
    is_one_term = is_number(chain.bias) and not chain.bias and chain.side is None
    return longer if is_one_term or may_scale_each_term(node, scale) else None


def _fits_in_weights(chain: _Chain) -> bool:
    scale, bias = (torch.as_tensor(each, dtype=torch.float64) for each in (chain.scale, chain.bias))
    # Such a filter gives exact counts and zeros, and only a power of two keeps it so.
    if (scale.frexp().mantissa.abs() != 0.5).any() and is_whole(chain.weight):
        return False
    limits, unscaled = torch.finfo(chain.out.dtype), chain.weight.abs().max().item()
    largest = unscaled * scale.abs().max().item()
    if 0 < largest < min(limits.smallest_normal, unscaled):  # Every weight would lose digits.
        return False
    return bool(largest <= limits.max and bias.abs().max() <= limits.max)


def is_whole(weight: torch.Tensor) -> bool:
    """Whether it is small whole numbers times a power of two, as a box or Sobel filter is."""
    values = weight.double()
    if not (largest := values.abs().max().item()):
        return False
    unit = math.ldexp(1, math.frexp(largest)[1] - _WHOLE_BITS)
    return not (values / unit).frac().any()


def _as_sum(node: Node, value: Node) -> tuple[float, Any, float] | None:
    """a, other and b, where the node is a * value + b * other."""
    if not nodes.calls(node, *nodes.SUMS):
        return None
    first, second, alpha = nodes.arguments_of(node).values()
    if node.target in nodes.SUBTRACTED_FROM:
        first, second = second, first
    if first is second or not is_number(alpha) or alpha == 0:
        return None
    factor = float(alpha if node.target is aten.add.Tensor else -alpha)
    return (1.0, second, factor) if first is value else (factor, first, 1.0)


def _as_affine(build: Builder, node: Node, value: Node, chain: _Chain) -> tuple[Any, Any] | None:
    """Scale and shift, where the node is scale * value + shift with entries for each channel."""
    if nodes.calls(node, aten.batch_norm.default):
        return _batch_norm_as_affine(node)
    if terms := _as_sum(node, value):
        shift = _by_channel(build, terms[1], chain)
        return None if shift is None else (terms[0], build.times(shift, terms[2]))
    if nodes.calls(node, aten.mul.Tensor):
        scale = _by_channel(build, nodes.other_operand(node, value), chain)
        return None if scale is None else (scale, 0.0)
    if nodes.calls(node, aten.div.Tensor) and node.args[0] is value:
        divisor = _by_channel(build, node.args[1], chain)
        if isinstance(divisor, torch.Tensor) or (is_number(divisor) and divisor):
            return 1 / divisor, 0.0
    return None


def _batch_norm_as_affine(node: Node) -> tuple[Any, Any] | None:
    given = nodes.arguments_of(node)
    tensors = [given[name] for name in ("weight", "bias", "running_mean", "running_var")]
    if given["training"] or not all(each is None or nodes.is_constant(each) for each in tensors):
        return None
    weight, bias, mean, variance = (each and nodes.unrounded(each).double() for each in tensors)
    scale = (variance + given["eps"]).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def _by_channel(build: Builder, operand: Any, chain: _Chain) -> Value:
    """A number, or a vector for what broadcasts along every axis but the channels. Else None."""
    if is_number(operand):
        return float(operand) if math.isfinite(operand) else None
    fake, value = nodes.traced(operand), value_of(operand)
    if fake is None or not nodes.is_static(fake.shape) or fake.is_complex():
        return None
    shape = (1,) * (chain.out.dim() - fake.dim()) + fake.shape
    if fake.numel() != shape[1]:
        return None
    if isinstance(value, torch.Tensor):
        return value.flatten().to(chain.out.device, torch.float64)
    # Known weights are worth more than one fused step: they take factors for nothing.
    if isinstance(chain.weight, torch.Tensor) or fake.device != chain.out.device:
        return None
    if nodes.same(fake.shape, chain.out.shape):
        return None
    return chain.widened(build, build.reshape(value, -1))
