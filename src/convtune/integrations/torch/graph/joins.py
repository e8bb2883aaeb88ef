"""Concatenation and padding at the end of a region, as places in one larger tensor."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from convtune.backends.kernels import pointwise
from convtune.backends.kernels.launches import Launch
from convtune.backends.kernels.pointwise import Strided
from convtune.core.layouts import MAX_ALIGNMENT
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.nodes import aten
from convtune.launch.program import Offset, Slot

JOINS = (aten.cat.default, aten.pad.default)


class Placed(NamedTuple):
    """A tensor that lies in one of a call's own. Those are its inputs, then its buffers."""

    owner: int
    view: torch.Tensor  # On the meta device.
    alignment: int = MAX_ALIGNMENT

    def strided(self, shape: Sequence[int], is_written: bool = False) -> Strided:
        view = self.view.expand(shape)
        offset = int(view.storage_offset()) * view.itemsize
        address, alignment = Offset(Slot.at(self.owner), offset), math.gcd(self.alignment, offset)
        return Strided(address, alignment, view.dtype, view.stride(), is_written)

    def narrow(self, axis: int, start: int, length: int) -> "Placed":
        return self._replace(view=self.view.narrow(axis, start, length))

    def copy_from(self, source: Strided) -> Launch | None:
        shape = self.view.shape
        return pointwise.launch(pointwise.COPY, shape, [source, self.strided(shape, True)])


class Join:
    """Axes are counted from the end."""

    def __init__(self, node: Node) -> None:
        given, rank = nodes.arguments_of(node), nodes.traced(node).dim()
        self.node = node
        self.parts: list[Node] = list(given.get("tensors") or [given["self"]])
        self._mode = given.get("mode")
        self._along = None if self._mode else given["dim"] % rank - rank
        pairs = zip(given["pad"][::2], given["pad"][1::2], strict=True) if self._mode else ()
        self._paddings = [(-1 - index, *pair) for index, pair in enumerate(pairs)]
        self.axes = {self._along, *(axis for axis, _, _ in self._paddings)}

    def shape(self, parts: Sequence[Sequence[int]]) -> list[int]:
        shape = list(parts[0])
        if self._along is not None:
            shape[self._along] = sum(part[self._along] for part in parts)
        for axis, low, high in self._paddings:
            shape[axis] += low + high
        return shape

    def places(self, parts: Sequence[Sequence[int]], whole: Placed) -> list[Placed]:
        if self._along is None:
            return [self._inside(whole, self._paddings)]
        views = whole.view.split([part[self._along] for part in parts], self._along)
        return [whole._replace(view=view) for view in views]

    def borders(self, whole: Placed) -> Iterator[Launch | None]:
        """Fills the padding from the inside, one axis after the other."""
        for index, (axis, low, high) in enumerate(self._paddings):
            filled = self._inside(whole, self._paddings[index + 1 :])
            end = filled.view.shape[axis] - high
            # For each border, the place that its first element repeats; and the step to the next.
            firsts, step = {
                "reflect": ((2 * low, end - 2), -1),
                "replicate": ((low, end - 1), 0),
                "circular": ((end - low, low), 1),
            }[str(self._mode)]
            if step and max(low, high) + (step < 0) > end - low:
                yield None  # PyTorch then says what is wrong.
                return
            for start, count, first in zip((0, end), (low, high), firsts, strict=True):
                if count:
                    border = filled.narrow(axis, start, count)
                    source = filled.narrow(axis, first, 1).strided(border.view.shape)
                    strides = list(source.strides)
                    strides[axis] = step * filled.view.stride(axis)
                    yield border.copy_from(source._replace(strides=tuple(strides)))

    @staticmethod
    def _inside(whole: Placed, paddings: Sequence[tuple[int, ...]]) -> Placed:
        for axis, low, high in paddings:
            whole = whole.narrow(axis, low, whole.view.shape[axis] - low - high)
        return whole
