"""The copies that bring a source and a filter into the layout that Hopper's copy engine reads."""

import math

from convtune.backends.base import Declined
from convtune.backends.forms.copying import BUFFER_ALIGNMENT, VECTOR_DTYPE, Copy
from convtune.backends.forms.views import View, along, plain_axes
from convtune.backends.kernels.algorithm import MOST_ELEMENTS
from convtune.backends.kernels.launches import Launch, side_by_side
from convtune.core.arithmetic import round_up
from convtune.core.hardware import Hardware
from convtune.core.layouts import MAX_ALIGNMENT, VECTOR
from convtune.core.problem import Problem
from convtune.launch.program import Offset, Slot


class ChannelsInnermost:
    """The summed channels are innermost in both, and padded to whole 16 bytes."""

    def __init__(self, problem: Problem) -> None:
        source, weight = problem.shapes[:2]
        self.channels = padded = round_up(source[1], MAX_ALIGNMENT // problem.dtype.itemsize)
        self._dtype = VECTOR_DTYPE if problem.vectored else problem.dtype
        self._layout = problem.layout
        if problem.vectored:
            source, weight = ((n, count // VECTOR, *sizes) for n, count, *sizes in (source, weight))
            padded //= VECTOR
        results, summed = (0, 1) if problem.direction == "forward" else (1, 0)
        source_axes = [[along(0, source[0])], [along(1, padded)], *plain_axes(source)[2:]]
        weight_axes = [[along(results, weight[results])], [along(summed, padded)]]
        views = View(source, source_axes), View(weight, weight_axes + plain_axes(weight)[2:])

        self._copies: list[Copy] = []
        self.workspace_bytes = 0
        self.source, self.filter = map(self._place, views, (Slot.A, Slot.B), problem.alignment)

    def objection(self) -> Declined | None:
        largest = max((math.prod(copy.view.shape) for copy in self._copies), default=0)
        if largest > MOST_ELEMENTS:
            return Declined(f"needs at most {MOST_ELEMENTS} elements in a copy, got {largest}")
        return None

    def launches(self) -> list[Launch]:
        return side_by_side([copy.launch() for copy in self._copies])

    def seconds(self, hardware: Hardware) -> float:
        moving = 2 * self.workspace_bytes / hardware.bandwidth
        return moving + hardware.launch_seconds / 2 * bool(self._copies)

    def _place(self, view: View, slot: Slot, alignment: int) -> Offset:
        if alignment == MAX_ALIGNMENT and view.is_identity(self._layout, "channels_last"):
            return Offset(slot, 0)
        buffer = Offset(Slot.WORKSPACE, self.workspace_bytes)
        self._copies.append(
            Copy(self._dtype, self._layout, view, "channels_last", buffer, slot, alignment)
        )
        size = math.prod(view.shape) * self._dtype.itemsize
        self.workspace_bytes += round_up(size, BUFFER_ALIGNMENT)
        return buffer
