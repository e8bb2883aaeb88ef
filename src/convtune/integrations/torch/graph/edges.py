"""Takes into each layer the zeros that are added before it, and the slice that follows it.

Each of the two is the other's gradient, so the same steps serve all three directions.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.builder import Builder, like
from convtune.integrations.torch.graph.layer import Layer, layers_of, operands_of
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.readers import (
    before_boundaries,
    in_place_of,
    read_sizes_off,
    readers_of,
)
from convtune.integrations.torch.graph.simplify import changing_nodes

_PADS = (aten.pad.default, aten.constant_pad_nd.default)


class _Margins(NamedTuple):
    """By how much an image is larger than a part of it, at the ends of each spatial axis."""

    low: list[int]
    high: list[int]

    @property
    def total(self) -> list[int]:
        return [low + high for low, high in zip(self.low, self.high, strict=True)]


def absorb_edges(graph: Graph) -> None:
    _sum_without_zeros(graph)
    changing = changing_nodes(graph)
    casts: dict[Node, Node] = {}  # Of padded images, made again without the padding.
    for node, layer in layers_of(graph).items():
        # What adds to the layer's padding comes first, so that there is some to take from.
        while layer.direction != "backward_input" and _take_zeros(node, 0, casts, changing):
            pass
        while layer.direction != "backward_filter" and _take_slice(node):
            pass
        index = int(layer.direction == "backward_filter")
        while layer.direction != "forward" and _take_zeros(node, index, casts, changing):
            pass
        if layer.direction == "forward":
            _drop_idle_taps(node)
    nodes.prune(graph)


def _sum_without_zeros(graph: Graph) -> None:
    """A bias's gradient, which would be the last reader of a trimmed result's padded gradient."""
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        given = nodes.arguments_of(node)
        while (found := _as_zero_padding(node.args[0])) is not None:
            if given["dim"] != [0, *range(2, like(found[0]).dim())]:
                break
            node.update_arg(0, found[0])


def _take_zeros(node: Node, index: int, casts: dict[Node, Node], changing: set[Node]) -> bool:
    """Those around the operand with this index."""
    layer, operand = node.meta["layer"], operands_of(node)[index]
    is_for_filter = layer.direction == "backward_filter"
    source = before_boundaries(operand) if is_for_filter else operand
    pad = nodes.cast_source(source) or source  # Autocast comes between the two.
    if (found := _as_zero_padding(pad)) is None:
        return False
    inner, margins = found
    others = [each for each in readers_of(source) if each is not node]
    if inner in changing and others:  # The backward pass would read it too late.
        return False
    layers = [each.meta["layer"] for each in others if "layer" in each.meta]
    if is_for_filter and any(each.direction == "forward" for each in layers):
        return False  # That layer keeps the padded image, and one to save is enough.
    is_input = layer.direction != "backward_input" and index == 0
    if (changed := _without(layer, margins, is_input)) is None:
        return False
    for each in (source, pad):
        read_sizes_off(each, inner, margins.total)
    if pad is not source:
        if source not in casts:
            build = Builder(source)
            casts[source] = build.add(source.target, inner, *source.args[1:], **source.kwargs)
        inner = casts[source]
    node.meta["layer"] = changed
    node.update_arg(index, in_place_of(operand, inner))
    return True


def _take_slice(node: Node) -> bool:
    """A causal layer pads both ends and cuts one off. That is the same as less padding."""
    layer, operands, source = node.meta["layer"], operands_of(node), node
    cut = _only_reader(node)
    if cut and nodes.cast_source(cut) and len(cut.users) == 1:  # As in a gradient under autocast.
        source, cut = cut, _only_reader(cut)
    if cut is None or (margins := _as_cut(cut)) is None:
        return False
    if (changed := _without(layer, margins, layer.direction != "forward")) is None:
        return False
    if layer.direction != "forward":
        build, (batch, channels, *sizes) = Builder(node), operands.shape
        space = [build.plus(size, -less) for size, less in zip(sizes, margins.total, strict=True)]
        node.args = tuple(operands._replace(shape=[batch, channels, *space]))
    part = like(cut) if source is node else like(node).new_empty(like(cut).shape)
    node.meta.update(layer=changed, val=part)
    source.meta["val"] = like(cut)
    read_sizes_off(node, node, margins.total)
    nodes.replace(cut, source)
    return True


def _only_reader(node: Node) -> Node | None:
    readers = readers_of(node)
    return readers[0] if len(readers) == 1 and readers[0] in node.users else None


def _without(layer: Layer, margins: _Margins, is_input: bool) -> Layer | None:
    """The layer for a smaller image: its input's side, in forward terms, or else its output's."""
    steps = [1 if is_input else -stride for stride in layer.stride]
    low, high = (
        tuple(own + step * margin for own, step, margin in zip(ends, steps, more, strict=True))
        for ends, more in zip((layer.low, layer.high), margins, strict=True)
    )
    return replace(layer, low=low, high=high) if min(low + high) >= 0 else None


def _as_zero_padding(node: Any) -> tuple[Node, _Margins] | None:
    """The image that the node puts zeros around, and how many."""
    if not nodes.calls(node, *_PADS, aten.slice_scatter.default):
        return None
    given = nodes.arguments_of(node)
    inner = given.get("src", given["self"])
    if not _are_images(node, inner):
        return None
    if "src" in given:
        margins = (
            _around_slice(given, like(node), like(inner)) if nodes.is_zeros(given["self"]) else None
        )
    else:
        margins = _of_pad(given, 1, like(node).dim() - 2)
        if margins and any(margins.total):
            is_zero = given.get("mode", "constant") == "constant" and not given["value"]
            margins = margins if is_zero else None
    return None if margins is None else (inner, margins)


def _as_cut(node: Node) -> _Margins | None:
    if not nodes.calls(node, aten.slice.Tensor, aten.constant_pad_nd.default):
        return None
    given = nodes.arguments_of(node)
    if not _are_images(node, given["self"]):
        return None
    if "pad" in given:
        return _of_pad(given, -1, like(node).dim() - 2)
    return _around_slice(given, like(given["self"]), like(node))


def _are_images(*values: Node) -> bool:
    fakes = list(map(nodes.traced, values))
    is_known = all(x is not None and x.dim() > 2 and nodes.example(x.numel()) for x in fakes)
    return is_known and len({x.dtype for x in fakes}) == 1


def _of_pad(given: dict[str, Any], sign: int, rank: int) -> _Margins | None:
    """If all its amounts have this sign, and are on spatial axes."""
    if not all(isinstance(each, int) and sign * each >= 0 for each in given["pad"]):
        return None
    amounts = [*(sign * each for each in given["pad"]), *[0] * 2 * rank]
    if any(amounts[2 * rank :]):
        return None
    return _Margins(amounts[2 * rank - 2 :: -2], amounts[2 * rank - 1 :: -2])


def _around_slice(given: dict[str, Any], whole: Any, part: Any) -> _Margins | None:
    start, axis = given["start"] or 0, given["dim"] % whole.dim()
    if axis < 2 or given["step"] != 1 or not isinstance(start, int) or start < 0:
        return None
    end = nodes.example(whole.shape[axis] - part.shape[axis]) - start
    if not nodes.same(whole.shape[axis], start + part.shape[axis] + end):
        return None
    low, high = ([n * (each == axis) for each in range(2, whole.dim())] for n in (start, end))
    return _Margins(low, high)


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
