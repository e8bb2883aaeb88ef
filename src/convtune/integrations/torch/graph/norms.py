"""Batch, group and instance norms, as statistics for each channel and one pointwise pass.

A layer can give those statistics along with its result. Groups are then put together from their
channels, in tensors of a few hundred numbers.
"""

import itertools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from convtune.backends.kernels import pointwise
from convtune.core.fusion import Extent
from convtune.integrations.torch import operators
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.builder import Builder, Value, is_number, like
from convtune.integrations.torch.graph.layer import image_shapes, layers_of
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.ungrouping import groups_in, spread, ungroup

_VARIANCES = (aten.var.correction, aten.var.dim, aten.var_mean.correction, aten.var_mean.dim)
_DEVIATIONS = (aten.std.correction, aten.std.dim)
_ROOTS = (aten.sqrt.default, aten.rsqrt.default)

_Pair = tuple[Node, Node]  # A mean and a biased variance.
_Known = dict[tuple[Node, Extent], _Pair]


class _Grouping(NamedTuple):
    image: Node
    groups: int
    extent: Extent = "sample"


def share_statistics(graph: Graph) -> None:
    layers = layers_of(graph).values()
    # A transformer's tokens look like the channels of a 1-D signal.
    least_rank = 2 + min((len(layer.stride) for layer in layers), default=4)
    known: _Known = {}
    means: dict[_Grouping, list[Node]] = {}
    for node in list(graph.nodes) if layers else ():
        count = len(known)
        if nodes.calls(node, aten.group_norm.default, aten.instance_norm.default):
            _spell_out(node, known)
        elif (query := _as_variance(node)) is not None:
            if grouping := _grouping(*query[:2], min(least_rank, 4)):
                _replace_variance(node, grouping, query[2], known, means.pop(grouping, []))
        elif nodes.calls(node, aten.mean.dim):
            grouping = _grouping(node.args[0], node.args[1], 3)
            if grouping and _can_replace(like(node)):
                means.setdefault(grouping, []).append(node)
        if len(known) > count:  # The means that are left may come before the new statistics.
            means.clear()
    nodes.prune(graph)
    if known:
        normalised = [image for image, _ in known if not nodes.calls(image, *nodes.RESHAPES)]
        ungroup(graph, image_shapes(graph) | set(map(nodes.shape_key, normalised)))


def may_scale_each_term(product: Node, factor: Value) -> bool:
    """Whether a sum times this factor may be computed term by term.

    That loses exact zeros, unless it is a power of two, and makes NaN of an infinite factor.
    Some of PyTorch's own norm kernels do it, so a norm's two factors are allowed as well.
    """
    if is_number(factor):
        return math.frexp(abs(factor))[0] == 0.5
    if nodes.calls(product, aten.batch_norm.default):
        return True
    sources = list(map(_origin, nodes.tensor_inputs(product)))
    earlier = [each for each in sources if nodes.calls(each, aten.mul.Tensor, aten.div.Tensor)]
    sources += [_origin(x) for each in earlier for x in nodes.tensor_inputs(each)]
    roots = (each for each in sources if nodes.calls(each, *_ROOTS))
    # A norm adds its eps under the root.
    return any(nodes.calls(_origin(each.all_input_nodes[0]), aten.add.Tensor) for each in roots)


def _origin(node: Node) -> Node:
    """The nearest node, from this one back, that is a root or a sum or has not just one operand."""
    while len(inputs := nodes.tensor_inputs(node)) == 1:
        if nodes.calls(node, *_ROOTS, *nodes.SUMS):
            break
        node = inputs[0]
    return node


def _is_image(node: Any) -> bool:
    fake = nodes.traced(node)
    if fake is None or not 3 <= fake.dim() <= 5 or not nodes.is_static(fake.shape[1:2]):
        return False
    return bool(nodes.example(fake.numel())) and pointwise.can_run(fake.device, fake.dtype)


def _spell_out(node: Node, known: _Known) -> None:
    given = nodes.arguments_of(node)
    x = given["input"]
    if not _is_image(x) or not given.get("use_input_stats", True) or given.get("running_mean"):
        return
    build, channels = Builder(node), int(like(x).shape[1])
    groups, ones = given.get("num_groups", channels), [1] * (like(x).dim() - 2)
    if isinstance(groups, Node) or isinstance(given["eps"], Node):
        return
    mean, variance = _group_statistics(build, _Grouping(x, groups), known)
    factor = build(aten.rsqrt.default, build.plus(variance, given["eps"]))
    mean, factor = (spread(build, each, groups, like(x)) for each in (mean, factor))
    y = build.times(build(aten.sub.Tensor, x, mean), factor)
    for name, apply in (("weight", build.times), ("bias", build.plus)):
        if (vector := given[name]) is not None:
            vector = nodes.constant(vector) if nodes.is_constant(vector) else vector
            y = apply(y, build.reshape(vector, channels, *ones))
    nodes.replace(node, build.cast(y, like(node).dtype))


def _group_statistics(build: Builder, grouping: _Grouping, known: _Known) -> _Pair:
    """In float32, of shape (batch or 1, groups, 1)."""
    shape = (-1, grouping.groups, int(like(grouping.image).shape[1]) // grouping.groups)
    by_channel = _channel_statistics(build, grouping.image, grouping.extent, known)
    means, variances = (build.reshape(each, *shape) for each in by_channel)
    if shape[2] == 1:
        return means, variances
    mean = build(aten.mean.dim, means, [2], True)
    distance = build(aten.sub.Tensor, means, mean)
    squares = build.plus(variances, build.times(distance, distance))
    return mean, build(aten.mean.dim, squares, [2], True)


def _channel_statistics(build: Builder, x: Node, extent: Extent, known: _Known) -> _Pair:
    while (narrow := nodes.cast_source(x)) and like(narrow).itemsize < like(x).itemsize:
        x = narrow
    if (x, extent) in known:
        return known[x, extent]
    if extent == "sample" and (shifted := _as_shifted(x)):
        mean, variance = _channel_statistics(build, shifted[0], extent, known)
        mean = build.plus(mean, build.reshape(shifted[1], -1, int(like(x).shape[1])))
    elif _joins_channels(x):
        parts = [_channel_statistics(build, part, extent, known) for part in x.all_input_nodes]
        mean, variance = (
            build(aten.cat.default, list(each), -1) for each in zip(*parts, strict=True)
        )
    else:
        both = build(operators.statistics, x, extent)
        mean, variance = (build(operator.getitem, both, index) for index in range(2))
    return known.setdefault((x, extent), (mean, variance))


def _as_shifted(x: Node) -> _Pair | None:
    """An image and what is added to each of its channels, such as a time embedding."""
    if not nodes.calls(x, aten.add.Tensor) or x.kwargs:
        return None
    whole = like(x).shape
    by_channel = [whole[1], *[1] * (len(whole) - 2)]
    for image, shift in itertools.permutations(filter(_is_image, x.all_input_nodes), 2):
        if nodes.same(like(image).shape, whole) and nodes.same(like(shift).shape[1:], by_channel):
            return image, shift
    return None


def _joins_channels(x: Node) -> bool:
    if not nodes.calls(x, aten.cat.default):
        return False
    parts, axis = nodes.arguments_of(x).values()
    is_plain = list(parts) == x.all_input_nodes and all(map(_is_image, parts))
    return is_plain and axis % like(x).dim() == 1


def _as_variance(node: Node) -> tuple[Any, Any, Any] | None:
    """The operand, the axes and the correction."""
    if nodes.calls(node, *_VARIANCES, *_DEVIATIONS):
        given = nodes.arguments_of(node)
        correction = given.get("correction", given.get("unbiased"))
        return given["self"], given["dim"], 1 if correction is None else correction
    if not nodes.calls(node, aten.mean.dim) or node.kwargs:
        return None
    square: Any = node.args[0]
    is_power = nodes.calls(square, aten.pow.Tensor_Scalar) and square.args[1] == 2
    is_product = nodes.calls(square, aten.mul.Tensor) and square.args[0] is square.args[1]
    if not (is_power or is_product or nodes.calls(square, aten.square.default)):
        return None
    if not nodes.calls(distance := square.args[0], aten.sub.Tensor) or distance.kwargs:
        return None
    x, mean = distance.args
    is_own = nodes.calls(mean, aten.mean.dim) and mean.args == (x, node.args[1], True)
    return (x, node.args[1], 0) if is_own else None


def _grouping(view: Any, axes: Any, least_rank: int) -> _Grouping | None:
    """The image, if reducing these axes of a view of it gives one number for each group."""
    if (fake := nodes.traced(view)) is None or not axes or not fake.dim():
        return None
    reduced = {axis % fake.dim() for axis in axes}
    long = [axis for axis, size in enumerate(fake.shape) if not nodes.same(size, 1)]
    kept = [axis for axis in long if axis not in reduced]
    if kept == [1] and long[0] == 0 and len(long) > 2 and fake.dim() >= least_rank:
        return _Grouping(view, int(fake.shape[1]), "channel") if _is_image(view) else None
    if kept != long[: len(kept)] or kept == long:
        return None
    count, found = math.prod(fake.shape[axis] for axis in kept), None
    while nodes.traced(view) is not None:
        is_image = _is_image(view) and like(view).dim() >= least_rank
        if is_image and (groups := groups_in(count, like(view))):
            found = _Grouping(view, groups)
        source = nodes.cast_source(view)
        is_widened = source is not None and like(source).itemsize < like(view).itemsize
        if not (is_widened or nodes.calls(view, *nodes.RESHAPES, aten.clone.default)):
            break
        view = view.args[0]
    return found


def _replace_variance(
    node: Node, grouping: _Grouping, correction: Any, known: _Known, means: list[Node]
) -> None:
    """`means` are earlier nodes with the same groups' means."""
    is_pair = not torch.is_tensor(like(node))
    result = like(node)[0] if is_pair else like(node)
    space = like(grouping.image).shape[grouping.extent == "sample" :]
    if not _can_replace(result) or isinstance(correction, Node):
        return
    if correction and not nodes.is_static(space):
        return
    count = math.prod(map(nodes.example, space)) // grouping.groups
    if count <= correction:
        return
    build = Builder(means[0] if means else node)
    mean, variance = _group_statistics(build, grouping, known)
    variance = build.times(variance, count / (count - correction))
    if nodes.calls(node, *_DEVIATIONS):
        variance = build(aten.sqrt.default, variance)
    wanted = {node: variance}
    if is_pair:
        wanted = {user: mean if user.args[1] else variance for user in node.users}
    for old, new in (wanted | dict.fromkeys(means, mean)).items():
        made = build.cast(build.reshape(new, *nodes.sizes_of(like(old))), like(old).dtype)
        if "pinned" in old.meta:  # Or two outputs could share their memory.
            made = build(aten.clone.default, made)
        old.replace_all_uses_with(made)


def _can_replace(result: torch.Tensor) -> bool:
    """Statistics are float32, and a reshape can work out only one size."""
    return result.itemsize <= 4 and nodes.sizes_of(result).count(-1) <= 1
