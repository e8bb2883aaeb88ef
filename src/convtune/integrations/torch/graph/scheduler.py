"""Makes kernels of the pointwise operations and the sums over pixels in a training graph.

Norms, activations, residuals and their gradients are all of those kinds. They are bound by memory
traffic, so a value is stored only if something else needs it in memory, or if computing it again
would read more. In the backward pass, a normalised and activated image is computed again from the
norm's input, and so is not saved.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from convtune.core.arguments import dtype_name
from convtune.core.formula import Formula, Result
from convtune.core.layouts import memory_order
from convtune.integrations.torch import operators
from convtune.integrations.torch.graph import expressions, nodes
from convtune.integrations.torch.graph.boundaries import backward_nodes, must_be_saved, save_results
from convtune.integrations.torch.graph.builder import Builder, like
from convtune.integrations.torch.graph.candidates import (
    REDUCTIONS,
    Candidates,
    is_read_in_place,
    is_worth_storing,
)
from convtune.integrations.torch.graph.expressions import Expression, Use
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.simplify import arranged, changing_nodes

_LOOKAHEAD = 8  # Later results that may join a kernel.
_MOST_SUMS = 4
# They read only the shape of their second operand, so another image can stand for it.
_POOL_GRADIENTS = (aten.max_pool2d_with_indices_backward.default, aten.avg_pool2d_backward.default)


@dataclass
class _Kernel:
    """It runs where its first result was computed."""

    results: list[Node]
    loaded: set[Node] = field(default_factory=set)  # The stored images that it takes as inputs.
    repeated: dict[Node, list[Node]] = field(default_factory=dict)  # With the layers that wait.


def schedule(graph: Graph) -> None:
    _Scheduler(graph).run()
    nodes.prune(graph)


class _Scheduler:
    """Plans all kernels on the graph as it is, and only then changes it."""

    def __init__(self, graph: Graph) -> None:
        self._order = {node: float(index) for index, node in enumerate(graph.nodes)}
        self._backward, self._changing = backward_nodes(graph), changing_nodes(graph)
        candidates = Candidates(graph, self._backward, self._changing)
        self._inner, self._sums = candidates.inner, candidates.sums
        results = candidates.needed_in_memory() | self._sums
        self._pending = dict.fromkeys(node for node in graph.nodes if node in results)
        self._stored: set[Node] = set()
        self._sources: dict[Node, Node] | None = None  # Of the images that are computed again.
        self._repeated: set[Node] = set()
        self._arranged: dict[Node, Node] = {}

    def run(self) -> None:
        kernels = []
        while self._pending:
            if self._is_left_to_readers(first := next(iter(self._pending))):
                del self._pending[first]
            else:
                kernels.append(self._plan(first))
        for node, source in (self._sources or {}).items():
            for user in [x for x in node.users if nodes.calls(x, *_POOL_GRADIENTS)]:
                if like(source).dtype == like(node).dtype and user.args[1] is node:
                    user.update_arg(1, source)
        made = dict(pair for kernel in kernels for pair in self._emit(kernel))
        for old, new in made.items():
            old.replace_all_uses_with(new)

    def _is_left_to_readers(self, node: Node) -> bool:
        """Inductor then computes it inside their kernels, and again in the backward pass."""
        if node in self._backward or node in self._sums or not is_read_in_place(node):
            return False
        is_whole = all(
            x not in self._inner or Use(node) == expressions.use_of(node, like(x))
            for x in node.users
        )
        return is_whole and sum(use.extents is None for use in self._inputs([node], False)) == 1

    def _plan(self, first: Node) -> _Kernel:
        is_backward = first in self._backward
        if is_backward and self._sources is None:
            self._sources = self._cheap_images()
        kernel = _Kernel([])
        for result in [*itertools.islice(self._pending, _LOOKAHEAD)]:
            inputs = self._inputs([self._image_of(result)], is_backward)
            if result is first or self._can_join(result, inputs, kernel):
                kernel.results.append(result)
                kernel.loaded |= {each.node for each in inputs if each.extents is None}
                del self._pending[result]
        self._store_costly_values(kernel)
        self._stored.update(each for each in kernel.results if each not in self._sums)
        for each in kernel.results:
            self._order[each] = min(self._order[each], self._order[first])
        if is_backward:
            self._repeat_for_filter_gradients(kernel)
        return kernel

    def _image_of(self, result: Node) -> Node:
        return result.all_input_nodes[0] if result in self._sums else result

    def _is_input(self, use: Use, is_backward: bool) -> bool:
        node = use.node
        if use.extents is not None:
            return node in self._sums or not self._changing.isdisjoint(node.all_input_nodes)
        is_cheap = is_backward and node in (self._sources or {})
        return node not in self._inner or (node in self._stored and not is_cheap)

    def _walk(self, images: Iterable[Node], is_backward: bool) -> Iterable[tuple[Use, Any]]:
        return expressions.walk(map(Use, images), lambda use: self._is_input(use, is_backward))

    def _inputs(self, images: Iterable[Node], is_backward: bool) -> list[Use]:
        return [use for use, operands in self._walk(images, is_backward) if operands is None]

    def _can_join(self, result: Node, inputs: list[Use], kernel: _Kernel) -> bool:
        """A sum may read one more image, as it does not make anything live for longer."""
        first, images = kernel.results[0], kernel.loaded
        own = {each.node for each in inputs if each.extents is None}
        if (result in self._backward) != (first in self._backward) or own.isdisjoint(images):
            return False
        if any(
            self._order[each.node] >= self._order[first]
            for each in inputs
            if each.node not in images
        ):
            return False
        if result in self._sums:
            return sum(each in self._sums for each in kernel.results) < _MOST_SUMS
        return own <= images

    def _store_costly_values(self, kernel: _Kernel) -> None:
        """Those that later kernels need, if writing and reading moves less than their inputs do."""
        reads: dict[Node, set[Node]] = {}
        roots = map(self._image_of, kernel.results)
        for (node, extents), operands in self._walk(roots, kernel.results[0] in self._backward):
            if extents is None:
                images = (x.node for x in operands or [] if isinstance(x, Use) and not x.extents)
                reads[node] = set().union(*map(reads.get, images)) if operands else {node}  # type: ignore[arg-type]
        for node in sorted(reads, key=self._order.__getitem__, reverse=True):
            is_costly = sum(like(x).itemsize for x in reads[node]) > 2 * like(node).itemsize
            is_new = self._is_unstored(node, kernel)
            if is_costly and is_new and is_worth_storing(node) and self._is_awaited(node, kernel):
                kernel.results.append(node)
                self._pending.pop(node, None)

    def _is_unstored(self, node: Node, kernel: _Kernel) -> bool:
        return node in self._inner and node not in self._stored and node not in kernel.results

    def _is_awaited(self, node: Node, kernel: _Kernel) -> bool:
        seen, pending = set[Node](), [node]
        while pending:
            for user in pending.pop().users:
                if user in self._pending:
                    return True
                if user not in seen and self._is_unstored(user, kernel):
                    seen.add(user)
                    pending.append(user)
        return False

    def _cheap_images(self) -> dict[Node, Node]:
        """Forward images that come from a single other, which the backward pass reads anyway."""
        later = (self._image_of(each) for each in self._pending if each in self._backward)
        read = {each.node for each in self._inputs(later, False)}
        sources = {}
        for node in sorted(self._stored, key=self._order.__getitem__):
            self._stored.remove(node)
            images = [each.node for each in self._inputs([node], False) if each.extents is None]
            self._stored.add(node)
            if len(images) == 1 and images[0] in read:
                sources[node] = images[0]
        return sources

    def _repeat_for_filter_gradients(self, kernel: _Kernel) -> None:
        """The kernel writes an image again if it reads the source. The readers wait for that."""
        first = kernel.results[0]
        for node, source in (self._sources or {}).items():
            if source not in kernel.loaded or node in self._repeated:
                continue
            readers = [x for x in node.users if x in self._backward and not self._is_ours(x)]
            if readers and all("layer" in x.meta for x in readers):
                waiting = self._descendants(readers, before=first)
                inputs = self._inputs(map(self._image_of, kernel.results), True)
                if not any(self._is_ours(x) or x.is_impure() for x in waiting) and (
                    waiting.isdisjoint(each.node for each in inputs)
                ):
                    self._repeated.add(node)
                    kernel.repeated[node] = sorted(waiting, key=self._order.__getitem__)
                    for index, each in enumerate(kernel.repeated[node], 1):
                        self._order[each] = self._order[first] + index / (len(waiting) + 1)

    def _is_ours(self, node: Node) -> bool:
        return node in self._inner or node in self._sums

    def _descendants(self, roots: list[Node], before: Node) -> set[Node]:
        found, pending = set[Node](), list(roots)
        while pending:
            if (node := pending.pop()) not in found and self._order[node] < self._order[before]:
                found.add(node)
                pending += node.users
        return found

    def _emit(self, kernel: _Kernel) -> Iterator[tuple[Node, Node]]:
        """Each result's node, and what replaces it."""
        first, written = kernel.results[0], [*kernel.results, *kernel.repeated]

        def is_input(use: Use) -> bool:
            if use.extents is None and use.node in self._inner:
                return use.node in kernel.loaded
            return self._is_input(use, False)

        expression = Expression(is_input, self._stored.__contains__)
        results = [
            Result(expression.add(self._image_of(node)), "float32", REDUCTIONS[node.target])
            if node in self._sums
            else Result(expression.add(node), dtype_name(like(node).dtype))
            for node in written
        ]
        by_sample = any(_keeps_batch(node) for node in written if node in self._sums)
        formula = Formula(tuple(expression.steps), tuple(results), by_sample).pruned()
        build, image = Builder(first), like(self._image_of(first))
        inputs = [self._operand(first, each, image) for each in expression.inputs]
        call = build.add(operators.run_formula, inputs, str(formula))
        outputs = [build.add(operator.getitem, call, index) for index in range(len(written))]
        if any(map(must_be_saved, written)):
            save_results(call)
        for node, made in zip(written, outputs, strict=True):
            if node in kernel.repeated:
                for reader in [x for x in node.users if x in self._backward and "layer" in x.meta]:
                    reader.replace_input_with(node, made)
                continue
            if node in self._sums:
                if by_sample and not _keeps_batch(node):
                    made = build(node.target, made, [0])
                made = build.cast(
                    build.reshape(made, *nodes.sizes_of(like(node))), like(node).dtype
                )
            yield node, made
        for node in itertools.chain(*kernel.repeated.values()):
            first.prepend(node)

    def _operand(self, before: Node, use: Use, image: torch.Tensor) -> Node:
        node, build = use.node, Builder(before)
        if use.extents is None:
            node = _of_rank(build, node, image.dim())
            # The gradient of a concatenation is read where it lies.
            if node in self._inner or nodes.calls(node, aten.slice.Tensor):
                return node
            if node not in self._arranged:
                order = memory_order(image.dim(), "channels_last")
                self._arranged[node] = arranged(before, node, order)
            return self._arranged[node]
        if nodes.traced(node) is None:
            made = {"dtype": torch.float32, "device": image.device}
            node = build.add(aten.scalar_tensor.default, node, **made)
        if use.extents.space:
            return _of_rank(build, node, image.dim())
        sizes = -1 if use.extents.batch else 1, int(image.shape[1]) if use.extents.channels else 1
        return build.reshape(node, *sizes, *[1] * (image.dim() - 2))  # type: ignore[no-any-return]


def _of_rank(build: Builder, node: Node, rank: int) -> Node:
    while like(node).dim() < rank:
        node = build(aten.unsqueeze.default, node, 0)
    return node


def _keeps_batch(node: Node) -> bool:
    return all(axis % like(node.args[0]).dim() for axis in nodes.arguments_of(node)["dim"])
