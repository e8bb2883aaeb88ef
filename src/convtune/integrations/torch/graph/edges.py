"""Takes into each layer the zeros that are added before it, and the slice that follows it."""

from dataclasses import replace

from torch.fx import Graph, Node

from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.builder import Builder, like
from convtune.integrations.torch.graph.layer import layers_of, operands_of
from convtune.integrations.torch.graph.nodes import aten


def absorb_edges(graph: Graph) -> None:
    for node, layer in layers_of(graph).items():
        while layer.direction == "forward" and _take_padding(node):
            pass
        while layer.direction != "backward_filter" and _take_slice(node):
            pass
        if layer.direction == "forward":
            _drop_idle_taps(node)
    nodes.prune(graph)


def _take_padding(node: Node) -> bool:
    layer, source = node.meta["layer"], operands_of(node).a
    pad = nodes.cast_source(source) or source  # Autocast comes between the two.
    if not nodes.calls(pad, aten.pad.default, aten.constant_pad_nd.default):
        return False
    given, rank = nodes.arguments_of(pad), len(layer.stride)
    amounts, inner = [*given["pad"], *[0] * 2 * rank], given["self"]
    if not all(isinstance(each, int) and each >= 0 for each in amounts) or any(amounts[2 * rank :]):
        return False
    is_zeros = given.get("mode", "constant") == "constant" and not given["value"]
    if nodes.traced(inner) is None or not nodes.example(nodes.traced(inner).numel()):
        return False
    if any(amounts) and not is_zeros:
        return False
    if pad is not source:
        inner = Builder(source).add(source.target, inner, *source.args[1:], **source.kwargs)
    low = tuple(own + amounts[2 * (rank - 1 - i)] for i, own in enumerate(layer.low))
    high = tuple(own + amounts[2 * (rank - 1 - i) + 1] for i, own in enumerate(layer.high))
    node.meta["layer"] = replace(layer, low=low, high=high)
    node.update_arg(0, inner)
    return True


def _take_slice(node: Node) -> bool:
    """A causal layer pads both ends and cuts one off. That is the same as less padding."""
    cut = next(iter(node.users), None)
    if len(node.users) != 1 or cut is None or not nodes.calls(cut, aten.slice.Tensor):
        return False
    given, whole, part = nodes.arguments_of(cut), nodes.traced(node), nodes.traced(cut)
    start, axis = given["start"] or 0, given["dim"] % whole.dim()
    if part is None or axis < 2 or given["step"] != 1 or not isinstance(start, int) or start < 0:
        return False
    length = part.shape[axis]
    end = nodes.example(whole.shape[axis] - length) - start
    if not nodes.example(length) or not nodes.same(whole.shape[axis], start + length + end):
        return False
    layer, operands = node.meta["layer"], operands_of(node)
    low, high, at = list(layer.low), list(layer.high), axis - 2
    if layer.direction == "forward":
        low[at] -= start * layer.stride[at]
        high[at] -= end * layer.stride[at]
        if min(low[at], high[at]) < 0:
            return False
    else:
        low[at] += start
        high[at] += end
        shape = list(operands.shape)
        shape[axis] = Builder(node).plus(shape[axis], -start - end)
        node.args = tuple(operands._replace(shape=shape))
    node.meta.update(layer=replace(layer, low=tuple(low), high=tuple(high)), val=part)
    nodes.replace(cut, node)
    return True


def _drop_idle_taps(node: Node) -> None:
    """On a video's first frames, the first taps of a causal filter meet only padding."""
    layer, weight = node.meta["layer"], operands_of(node).b
    # Zero times an infinite weight is NaN, so the weights must be known.
    if not nodes.is_constant(weight):
        return
    low, kept = list(layer.low), nodes.unrounded(weight)
    for at, outputs in enumerate(nodes.traced(node).shape[2:]):
        if nodes.is_static([outputs]) and not layer.high[at]:
            step, taps = layer.dilation[at], kept.shape[2 + at]
            idle = (low[at] - 1 - (int(outputs) - 1) * layer.stride[at]) // step + 1
            if 0 < idle < taps and idle * step <= low[at]:
                kept, low[at] = kept.narrow(2 + at, idle, taps - idle), low[at] - idle * step
    if tuple(low) != layer.low and nodes.constant(weight).isfinite().all():
        narrowed = nodes.add_constant(node.graph, kept.to(like(weight).dtype))
        narrowed.meta["unrounded"] = kept
        node.meta["layer"] = replace(layer, low=tuple(low))
        node.update_arg(1, narrowed)
