"""Which nodes of a training graph go into formulas. Inductor keeps the others.

PyTorch decides later what the forward pass saves. It can compute Inductor's values again in the
backward pass, but only for Inductor's own kernels. So a node stays with Inductor where taking it
would save one more image.
"""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from convtune.integrations.torch import operators
from convtune.integrations.torch.graph import expressions, nodes
from convtune.integrations.torch.graph.builder import like
from convtune.integrations.torch.graph.expressions import Use, operation_of
from convtune.integrations.torch.graph.layer import image_shapes
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.simplify import owner_of, source_of_view

REDUCTIONS: dict[object, Any] = {aten.sum.dim_IntList: "sum", aten.mean.dim: "mean"}
FEWEST_CHANNELS = 8


class Candidates:
    """`inner` has the pointwise nodes on images, and `sums` the sums over their pixels."""

    def __init__(self, graph: Graph, backward: set[Node], changing: set[Node]) -> None:
        self._shapes, self._backward, self._changing = image_shapes(graph), backward, changing
        self._wanted = _wanted_in_backward(graph, backward)
        self._at_hand: set[Node] = set()  # Values that follow from the wanted ones.
        self._costly: set[Node] = set()  # Values that follow from one of Inductor's.
        self.inner, self.sums = set[Node](), set[Node]()
        for node in graph.nodes:
            if self._can_sum(node):
                self.sums.add(node)
            elif self._can_compute(node):
                self.inner.add(node)
            if node not in backward:
                self._note_forward(node)
        self.inner &= self._near_sums()
        self.sums = {x for x in self.sums if self._reads_an_image(x.all_input_nodes[0])}

    def needed_in_memory(self) -> set[Node]:
        """The values that other nodes read. Inductor computes those that are not worth storing."""

        def is_fused(node: Node, user: Node) -> bool:
            is_whole = user in self.inner and nodes.same(like(user).shape, like(node).shape)
            return is_whole or user in self.sums

        needed = set()
        pending = [x for x in self.inner if not all(is_fused(x, user) for user in x.users)]
        seen = set(pending)
        for node in pending:
            if is_worth_storing(node) and self._reads_an_image(node):
                needed.add(node)
            else:
                more = [x for x in node.all_input_nodes if x in self.inner and x not in seen]
                pending += more
                seen.update(more)
        return needed

    def _is_image(self, node: Any) -> bool:
        if nodes.traced(node) is None or nodes.shape_key(node) not in self._shapes:
            return False
        _, channels, *space = like(node).shape
        is_wide = channels >= FEWEST_CHANNELS and channels % 2 == 0
        return bool(is_wide) and not nodes.same(math.prod(space), 1)

    def _can_sum(self, node: Node) -> bool:
        if not nodes.calls(node, *REDUCTIONS) or not self._is_image(image := node.args[0]):
            return False
        return _sums_pixels(node) and self._can_read(image, like(image), node)

    def _can_compute(self, node: Node) -> bool:
        if not self._is_image(node) or (operation := operation_of(node)) is None:
            return False
        is_mask = _is_test(node) and node not in self._backward
        if is_mask and not self._at_hand.issuperset(self._images_of(node)):
            return False  # It is smaller than the image that it is made of.
        return all(self._can_read(each, like(node), node) for each in operation[1])

    def _can_read(self, operand: Any, image: torch.Tensor, user: Node) -> bool:
        if expressions.number_of(operand) is not None:
            return True
        if not isinstance(operand, Node) or (use := expressions.use_of(operand, image)) is None:
            return False
        if use.extents is None:
            # Inductor draws random numbers where it needs them, and never stores them.
            is_drawn = nodes.is_random(owner_of(operand))
            if is_drawn or (user in self._backward and operand in self._costly):
                return False
        return expressions.is_loadable(operand) and operand not in self._changing

    def _note_forward(self, node: Node) -> None:
        images = self._images_of(node)
        if node in self._wanted or (node in self.inner and self._at_hand.issuperset(images)):
            self._at_hand.add(node)
        if _is_test(node):
            return
        if any("layer" in x.meta or nodes.calls(x, operators.statistics) for x in node.users):
            return  # It is saved in any case.
        if node in self.inner:
            is_costly = not self._costly.isdisjoint(images)
        elif (viewed := source_of_view(node)) is not None:
            is_costly = viewed in self._costly or viewed in self.inner
        else:
            is_costly = nodes.is_pointwise_or_cast(node)
        if is_costly:
            self._costly.add(node)

    def _images_of(self, node: Node) -> list[Node]:
        return [each for each in node.all_input_nodes if self._is_image(each)]

    def _near_sums(self) -> set[Node]:
        """Where there is no sum, Inductor's kernels are as good."""
        found, pending = set(self.sums), list(self.sums)
        while pending:
            node = pending.pop()
            is_ours = node in self.inner or node in self.sums
            near = self._images_of(node) if is_ours else []
            if node not in self.sums:
                near += [x for x in node.users if x in self.inner or x in self.sums]
            pending += [x for x in near if x not in found]
            found.update(near)
        return found

    def _reads_an_image(self, node: Node) -> bool:
        """A kernel takes its size from one."""

        def is_input(use: Use) -> bool:
            return use.extents is not None or use.node not in self.inner

        uses = expressions.walk([Use(node)], is_input)
        return any(operands is None and use.extents is None for use, operands in uses)


def is_worth_storing(node: Node) -> bool:
    """A test or a widening is cheaper to repeat on its stored operand."""
    fake = like(node)
    is_widening = (source := nodes.cast_source(node)) and like(source).itemsize < fake.itemsize
    return (
        fake.dtype != torch.bool and not is_widening and not nodes.calls(node, aten.expand.default)
    )


def is_read_in_place(node: Node) -> bool:
    """Whether each of its readers could compute it as a part of its own kernel."""
    return all(
        is_read_in_place(user)
        if source_of_view(user) is not None
        else nodes.is_pointwise_or_cast(user)
        or nodes.calls(user, aten.cat.default, aten.glu.default, *REDUCTIONS)
        for user in node.users
    )


def _is_test(node: Node) -> bool:
    return nodes.traced(node) is not None and like(node).dtype == torch.bool


def _wanted_in_backward(graph: Graph, backward: set[Node]) -> set[Node]:
    """The forward values that the backward pass needs more of than a test."""
    wanted = set[Node]()
    for node in reversed(graph.nodes):
        is_passed_on = node in wanted and (
            nodes.is_pointwise_or_cast(node) or source_of_view(node) is not None
        )
        if (node in backward and node.op != "output") or (is_passed_on and not _is_test(node)):
            wanted.update(node.all_input_nodes)
    return wanted


def _sums_pixels(node: Node) -> bool:
    given, image, result = nodes.arguments_of(node), like(node.args[0]), nodes.traced(node)
    if result is None or not given["dim"] or not expressions.is_loadable(node):
        return False
    is_widened = given["dtype"] in (None, image.dtype, torch.float32)
    axes = {axis % image.dim() for axis in given["dim"]}
    return is_widened and axes - {0} == set(range(2, image.dim()))
