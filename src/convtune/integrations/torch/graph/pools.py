"""Gives each max pool that has a gradient to convtune::max_pool and convtune::max_pool_gradient.

Inductor spells a small window as a pool with offsets, from which it computes the indices. Those
offsets are convtune's places. In PyTorch 2.13, it spells a 2-D gradient as a scatter_add.
"""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from convtune.backends.kernels import pointwise
from convtune.backends.kernels.algorithm import MOST_ELEMENTS
from convtune.backends.kernels.pooling import Window
from convtune.core.inductor_internals import OFFSETS_TO_INDICES, POOL_WITH_OFFSETS
from convtune.core.layouts import memory_order
from convtune.integrations.torch import operators
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.boundaries import boundary, must_be_saved, save_results
from convtune.integrations.torch.graph.builder import Builder, like
from convtune.integrations.torch.graph.candidates import FEWEST_CHANNELS
from convtune.integrations.torch.graph.layer import image_shapes
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.simplify import arranged

_RANKS: dict[object, int] = {
    aten.max_pool2d_with_indices.default: 2,
    aten.max_pool3d_with_indices.default: 3,
}
_GRADIENTS = (
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
)
_COPIES = (boundary, aten.clone.default, aten.reshape.default)  # They keep the elements' order.


class _Gradient(NamedTuple):
    pooled: Node
    whole: Node


def replace_pools(graph: Graph) -> None:
    shapes = image_shapes(graph)
    for node in [each for each in graph.nodes if nodes.calls(each, POOL_WITH_OFFSETS, *_RANKS)]:
        if (window := _window(node)) is None or not _pools_an_image(node, shapes):
            continue
        if gradients := list(_gradients(node, window)):
            _replace(node, window, gradients)
    nodes.prune(graph)


def _window(node: Node) -> Window | None:
    """Of a pool or its gradient, if that is on a batch and the kernels can take it."""
    given = nodes.arguments_of(node)
    if (image := nodes.traced(given["self"])) is None:
        return None
    size, rank = given["kernel_size"], image.dim() - 2
    parts = [size, given["stride"] or size, given["padding"], given["dilation"]]
    parts = [[each] if isinstance(each, int) else list(each) for each in parts]
    is_batch = nodes.calls(node, *_GRADIENTS) or _RANKS.get(node.target, len(size)) == rank
    if not is_batch or not all(isinstance(n, int) for each in parts for n in each):
        return None
    window = Window(*(each * rank if len(each) == 1 else each for each in parts))
    return window if window.fits else None


def _pools_an_image(pool: Node, shapes: set[str]) -> bool:
    """One that is channels-last, as a layer reads or writes its shape, or that of the result."""
    x = pool.all_input_nodes[0]
    near = [x, *_results(pool, 0)]
    if nodes.calls(x, aten.unsqueeze.default):  # A 1-D pool.
        near.append(x.all_input_nodes[0])
    if shapes.isdisjoint(map(nodes.shape_key, near)) or not pointwise.can_run(
        like(x).device, like(x).dtype
    ):
        return False
    is_wide = nodes.example(like(x).shape[1]) >= FEWEST_CHANNELS
    return is_wide and nodes.example(like(x).numel()) <= MOST_ELEMENTS


def _results(pool: Node, index: int) -> list[Node]:
    return [x for x in pool.users if nodes.calls(x, operator.getitem) and x.args[1] == index]


def _with_copies(node: Node, *targets: object) -> Iterator[Node]:
    yield node
    for user in node.users:
        if nodes.calls(user, *targets) and user.args[0] is node:
            yield from _with_copies(user, *targets)


def _gradients(pool: Node, window: Window) -> Iterator[_Gradient]:
    whole, pooled = like(pool.args[0]), like(pool)[0]
    for result in _results(pool, 1):
        for indices in _with_copies(result, OFFSETS_TO_INDICES, *_COPIES):
            for user in indices.users:
                found = None
                if nodes.calls(user, *_GRADIENTS) and _window(user) == window:
                    found = _Gradient(user.all_input_nodes[0], user)
                elif nodes.calls(user, aten.scatter_add.default) and user.args[2] is indices:
                    found = _scattered(user, pooled, whole)
                if found and _is_like(found.pooled, pooled) and _is_like(found.whole, whole):
                    yield found


def _is_like(node: Node, wanted: torch.Tensor) -> bool:
    fake = nodes.traced(node)
    return fake is not None and fake.dtype == wanted.dtype and nodes.same(fake.shape, wanted.shape)


def _scattered(scatter: Node, pooled: torch.Tensor, whole: torch.Tensor) -> _Gradient | None:
    """It adds to zeros in float32, with a row for each channel of each sample."""
    zeros, axis, indices, first = nodes.arguments_of(scatter).values()
    if not nodes.is_zeros(zeros) or axis != 1 or like(scatter).dtype != torch.float32:
        return None
    for each, image in ((scatter, whole), (indices, pooled), (first, pooled)):
        rows = math.prod(image.shape[:2]), math.prod(image.shape[2:])
        if not nodes.same(like(each).shape, rows):
            return None

    def is_copy(node: Node) -> bool:
        is_kept = like(node).dtype in (torch.float32, whole.dtype)
        return is_kept and (nodes.calls(node, *_COPIES) or nodes.cast_source(node) is not None)

    source = first
    while is_copy(source) and not _is_like(source, pooled):
        source = source.args[0]
    while nodes.calls(source, aten.clone.default):
        source = source.args[0]
    last = scatter
    while len(last.users) == 1:
        (user,) = last.users
        is_done = _is_like(last, whole) and not nodes.calls(user, aten.clone.default)
        if is_done or nodes.traced(user) is None or not is_copy(user):
            break
        last = user
    return _Gradient(source, last)


def _replace(pool: Node, window: Window, gradients: list[_Gradient]) -> None:
    given, build = nodes.arguments_of(pool), Builder(pool)
    x = given["self"]
    space = build.shape(x)[2:]
    call = build.add(operators.max_pool, _channels_last(pool, x), *window, given["ceil_mode"])
    out, places = (build.add(operator.getitem, call, index) for index in range(2))
    if any(map(must_be_saved, _results(pool, 0))):
        save_results(call)
    for pooled, whole in gradients:
        operands = _channels_last(whole, pooled), places, *window, space
        whole.replace_all_uses_with(Builder(whole).add(operators.max_pool_gradient, *operands))
    if pool.target is not POOL_WITH_OFFSETS:  # The model may use the indices itself.
        places = build.add(OFFSETS_TO_INDICES, places, window.size, space, *window[1:])
    for index, new in enumerate((out, places)):
        for old in _results(pool, index):
            old.replace_all_uses_with(new)


def _channels_last(before: Node, image: Node) -> Node:
    if nodes.calls(image, aten.slice.Tensor):  # The gradient of a concatenation is read in place.
        return image
    return arranged(before, image, memory_order(like(image).dim(), "channels_last"))
