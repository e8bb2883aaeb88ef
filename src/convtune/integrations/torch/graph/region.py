"""Runs a region as one list of launches, or else in PyTorch's operations.

The first call with each signature is compared with float64, at two corners of its results.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from convtune.backends.kernels import loading, pointwise
from convtune.backends.kernels.launches import Launch
from convtune.core import layouts, notices, torch_internals
from convtune.core.errors import LibraryError, summary
from convtune.core.layouts import MAX_ALIGNMENT, alignment_of
from convtune.core.lru import LRUCache
from convtune.integrations.torch.dispatch import Buffer, settings_in_force
from convtune.integrations.torch.graph import formulas, nodes
from convtune.integrations.torch.graph.joins import JOINS, Join, Placed
from convtune.launch.program import Program, execute_on
from convtune.tuning.reference import is_about_as_near

Tensors = tuple[torch.Tensor, ...]

_CORNER = 3  # Places on each axis.


class _Prepared(NamedTuple):
    buffers: list[Buffer]
    results: list[tuple[int, Any]]  # A buffer and, for a part of it, as_strided's arguments.
    program: Program

    def run(self, inputs: Sequence[torch.Tensor], addresses: list[int]) -> Tensors:
        first = inputs[0]
        made = [first.new_empty_strided(s, steps, dtype=dtype) for s, steps, dtype in self.buffers]
        words = addresses + [x.data_ptr() for x in made] + [0, 0]
        index = first.get_device()
        words[4:4] = 0, torch_internals.current_stream(index) if index >= 0 else 0
        execute_on(self.program, max(index, 0), words)
        return tuple([made[i].as_strided(*at) if at else made[i] for i, at in self.results])


class Region:
    """The graph takes tensors, then sizes. `axis` is that of its sums, counted from the end.

    With `shares_part`, a result that is also a part of the join is returned as a view of that.
    """

    def __init__(self, graph: Graph, axis: int | None, shares_part: bool) -> None:
        fakes = {node: fake for node in graph.nodes if (fake := nodes.traced(node)) is not None}
        self._axis = axis
        self._dtypes = {node: fake.dtype for node, fake in fakes.items()}
        self._inputs = [node for node in fakes if node.op == "placeholder"]
        self._outputs = graph.output_node().all_input_nodes
        self._steps = [node for node in fakes if node.op == "call_function"]
        self._join = Join(self._steps[-1]) if nodes.calls(self._steps[-1], *JOINS) else None
        operations = self._steps[:-1] if self._join else self._steps
        self._part = next((x for x in operations if self._join and x in self._join.parts), None)
        self._shared = self._part if shares_part else None
        self._read = [x for x in self._inputs if not x.users.keys().isdisjoint(operations)]
        self._stored = [x for x in self._outputs if x in operations and x is not self._shared]
        self._sums = [x for x in operations if axis and nodes.same(fakes[x].shape[axis], 1)]
        self._narrow = {fakes[x].dtype for x in operations if nodes.cast_source(x)}
        written = [*self._stored, *filter(None, [self._part])]
        self._formula = formulas.formula(self._read, operations, written)
        for node in graph.nodes:
            node.meta = {}
        self.module: Any = GraphModule({}, graph)
        kinds = [(fake.dtype, fake.dim()) for fake in fakes.values()]
        self.key = str((self.module.code, self._formula, kinds, self._sums))
        self._prepared = LRUCache[object, tuple[_Prepared | None]](64)

    def __call__(self, *inputs: Any) -> Any:
        first, settings = inputs[0], settings_in_force()
        if type(first) is not torch.Tensor or torch_internals.has_modes() or settings.mode == "off":
            return self.module(*inputs)
        tensors = inputs[: len(self._inputs)]
        addresses = [x.data_ptr() for x in tensors]
        offsets = [address % MAX_ALIGNMENT for address in addresses]
        views = [(x.shape, x.stride(), x.is_neg()) for x in tensors]
        signature = (first.get_device(), *offsets, *views)
        if (known := self._prepared.get(signature)) is not None:
            return known[0].run(tensors, addresses) if known[0] else self.module(*inputs)
        if settings.effort == "quick" or torch_internals.is_capturing(first.device):
            return self.module(*inputs)
        try:
            prepared = self._prepare(tensors, settings.cache_dir / "kernels")
            results = prepared and prepared.run(tensors, addresses)
            fault = results and self._fault(tensors, results)
        except LibraryError as error:
            fault = summary(error)
        if fault:
            notices.warn_once("region", f"PyTorch runs some operations between the layers: {fault}")
            prepared = results = None
        self._prepared.put(signature, (prepared,))
        return results or self.module(*inputs)

    def _prepare(self, inputs: Sequence[torch.Tensor], folder: Path) -> _Prepared | None:
        if not all(x.numel() and alignment_of(x) >= x.itemsize and not x.is_neg() for x in inputs):
            return None
        placed = {
            node: Placed(index, _meta(x.shape, x.stride(), x.dtype), alignment_of(x))
            for index, (node, x) in enumerate(zip(self._inputs, inputs, strict=True))
        }
        shape = list(torch.broadcast_shapes(*(placed[x].view.shape for x in self._read)))
        sources = (placed[x].view for x in self._read or self._inputs)
        order = _order(max(sources, key=lambda x: (x.numel(), x.dim())))
        buffers: list[Buffer] = []

        def allocate(node: Node, shape: Sequence[int]) -> Placed:
            more = len(shape) - len(order)
            strides = layouts.strides_in_order(shape, [*range(more), *(x + more for x in order)])
            buffers.append(Buffer(tuple(shape), strides, self._dtypes[node]))
            placed[node] = Placed(len(inputs) + len(buffers) - 1, _meta(*buffers[-1]))
            return placed[node]

        written = [allocate(node, self._shape_of(node, shape)) for node in self._stored]
        launches: list[Launch | None] = []
        if join := self._join:
            shapes = [shape if x is self._part else list(placed[x].view.shape) for x in join.parts]
            whole = allocate(join.node, join.shape(shapes))
            for node, place in zip(join.parts, join.places(shapes, whole), strict=True):
                if node is self._part and len(written) == len(self._stored):
                    written.append(place)
                    placed.setdefault(node, place)
                else:
                    launches.append(place.copy_from(placed[node].strided(place.view.shape)))
            launches += join.borders(whole)
        if written:
            operands = [placed[node].strided(shape) for node in self._read]
            operands += [each.strided(shape, is_written=True) for each in written]
            summed = self._axis and len(shape) + self._axis
            launches.insert(
                0, pointwise.launch(self._formula, shape, operands, summed, self._narrow)
            )
        if None in launches:
            return None
        results = [
            (
                placed[x].owner - len(inputs),
                _place_of(placed[x].view) if x is self._shared else None,
            )
            for x in self._outputs
        ]
        program = loading.program(list(filter(None, launches)), inputs[0].device, folder)
        return _Prepared(buffers, results, program)

    def _shape_of(self, node: Node, whole: Sequence[int]) -> list[int]:
        shape = list(whole)
        if self._axis and node in self._sums:
            shape[self._axis] = 1
        return shape

    def _fault(self, inputs: Sequence[torch.Tensor], results: Tensors) -> str | None:
        """No result may be much further from float64 than PyTorch's own is."""
        whole = {self._axis, *(self._join.axes if self._join else ())}
        verdicts: list[torch.Tensor] = []
        for end in (slice(_CORNER), slice(-_CORNER, None)):
            sample, got = (
                [
                    x[tuple(slice(None) if a in whole else end for a in range(-x.dim(), 0))]
                    for x in xs
                ]
                for xs in (inputs, results)
            )
            exact, theirs = self._evaluate(sample, True), self._evaluate(sample, False)
            verdicts += map(is_about_as_near, got, exact, theirs)
        return None if torch.stack(verdicts).all() else "their kernel differs from float64"

    def _evaluate(self, corners: Sequence[torch.Tensor], is_wide: bool) -> list[torch.Tensor]:
        values = {
            n: x.double() if is_wide else x for n, x in zip(self._inputs, corners, strict=True)
        }
        shape = torch.broadcast_shapes(*(values[x].shape for x in self._read))
        for node in self._steps:
            args, kwargs = map_arg((node.args, node.kwargs), values.get)
            call: Any = node.target
            if call in formulas.EXPANSIONS:  # Its own sizes are not a corner's.
                call, args = torch.Tensor.expand, (args[0], self._shape_of(node, shape))
            value = call(*args, **kwargs)
            values[node] = value.double() if is_wide else value
        return [values[node] for node in self._outputs]


def run_region(region: Region, *inputs: Any) -> Any:
    return region.module(*inputs) if torch.compiler.is_dynamo_compiling() else region(*inputs)


def _meta(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _place_of(view: torch.Tensor) -> tuple[Any, ...]:
    return view.shape, view.stride(), view.storage_offset()


def _order(tensor: torch.Tensor) -> Sequence[int]:
    """Of its axes in memory. Those of size 1 go where one of the two layouts has them."""

    def long(order: Sequence[int]) -> list[int]:
        return [axis for axis in order if tensor.shape[axis] > 1]

    own = layouts.order_of(tensor.shape, [step or 2**62 for step in tensor.stride()])
    usual = (layouts.memory_order(tensor.dim(), layout) for layout in layouts.LAYOUTS)
    return next((order for order in usual if long(order) == long(own)), own)
