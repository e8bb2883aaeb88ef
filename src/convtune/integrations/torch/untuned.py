"""What the operators with nothing to tune share: one check of each binary, and their entries."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from convtune.core import notices, torch_internals
from convtune.core.errors import LibraryError, summary
from convtune.core.layouts import dense_strides
from convtune.core.lru import LRUCache
from convtune.integrations.torch import dispatch
from convtune.integrations.torch.dispatch import Buffer
from convtune.launch.program import Program, Slot, execute
from convtune.runtime import state

table = LRUCache[dispatch.Signature, "Entry"](dispatch.MAX_ENTRIES)
state.on_change(table.clear)
_passed: dict[tuple[torch.device, Hashable], bool] = {}  # By binary.


@dataclass(frozen=True)
class Entry:
    """As a DispatchEntry. The program's operands are the inputs, and then the results."""

    program: Program
    workspace_bytes: int
    inputs: int
    copies: dict[int, Buffer]
    outputs: list[Buffer]

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        first, operands = inputs[0], list(inputs)
        for index, copy in self.copies.items():
            operands[index] = copy.beside(first).copy_(inputs[index])
        results = [each.beside(first) for each in self.outputs]
        workspace = first.new_empty(self.workspace_bytes, dtype=torch.uint8)
        addresses = [each.data_ptr() for each in (*operands, *results)] + [0, 0]
        execute(self.program, first.device, [*addresses[:4], workspace.data_ptr()], addresses[4:])
        return results

    @cached_property
    def encoded(self) -> torch.Tensor:
        read = {Slot.at(index): index for index in range(self.inputs)}
        written = {Slot.at(index): each for index, each in enumerate(self.outputs, self.inputs)}
        step = dispatch.encoded_step(self.program, self.workspace_bytes, read, written)
        return dispatch.encoded_entry(self.copies, [step], math.inf, self.program)


def dense_buffer(shape: Sequence[int], dtype: torch.dtype) -> Buffer:
    return Buffer(tuple(shape), dense_strides(shape, "channels_last"), dtype)


def has_passed(
    binary: Hashable, device: torch.device, instead: str, find_fault: Callable[[], str | None]
) -> bool:
    """Checks it once, and warns of what runs `instead`. Nothing can be checked during a capture."""
    key = device, binary
    if key not in _passed and not torch_internals.is_capturing(device):
        try:
            fault = find_fault()
        except LibraryError as error:
            fault = summary(error)
        if fault:
            notices.warn_once(instead, f"{instead}: {fault}")
        _passed[key] = not fault
    return _passed.get(key, False)
