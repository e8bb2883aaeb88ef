"""The bias and scales that a fused graph gets: always there, and always aligned.

cuDNN suggests the same engines whatever alignment it is told for them, so it gets 16 bytes.
"""

import ctypes
import functools
from collections.abc import Sequence

import torch

from convtune.backends.base import Extras, Operands
from convtune.backends.program_plan import ProgramPlan
from convtune.launch import driver
from convtune.launch.program import Call, Slot
from convtune.layouts import MAX_ALIGNMENT
from convtune.problem import Problem

_MISALIGNED = bytes(byte for byte in range(256) if byte % MAX_ALIGNMENT)
_TABLE = ctypes.create_string_buffer(_MISALIGNED)
_FEWEST_ZEROS = 1 << 16


class AligningPlan(ProgramPlan):
    """Its program refuses a misaligned address. The launcher then leaves the call to `run`."""

    def __init__(
        self, problem: Problem, calls: Sequence[Call], workspace_bytes: int, owns: object
    ) -> None:
        by_channel = {
            Slot.BIAS: problem.bias,
            Slot.SCALE: problem.epilogue.scale == "channel",
            Slot.SIDE_SCALE: problem.epilogue.side_scale == "channel",
        }
        guards = [_guard(slot) for slot, used in by_channel.items() if used]
        super().__init__(problem, [*guards, *calls], workspace_bytes, fuses_bias=True, owns=owns)

    def run_in(self, workspace: torch.Tensor | None, operands: Operands) -> Operands:
        a, b, out, bias, (side, *factors) = operands
        scales = [_aligned(each) if isinstance(each, torch.Tensor) else each for each in factors]
        bias = None if bias is None else _aligned(bias)
        super().run_in(workspace, Operands(a, b, out, bias, Extras(side, scales[0], scales[1])))
        return operands


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.data_ptr() % MAX_ALIGNMENT else tensor


def _guard(slot: Slot) -> Call:
    """memchr looks for the address's low byte, and returns 0, success, if the table lacks it."""
    return Call(ctypes.CDLL(None).memchr, [ctypes.addressof(_TABLE), slot, len(_MISALIGNED)])


def zeros(device: torch.device, size: int) -> int:
    """The address of at least this many zero bytes."""
    return _zeros(device.index, max(1 << size.bit_length(), _FEWEST_ZEROS))


@functools.cache
def _zeros(device_index: int, size: int) -> int:
    """Never freed, and not from PyTorch, whose current pool may be a CUDA graph's own."""
    driver.bind_context(device_index)
    address = ctypes.c_uint64()
    driver.checked("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    driver.checked("cuMemsetD8_v2", address, 0, ctypes.c_size_t(size))
    driver.checked("cuStreamSynchronize", None)
    return address.value
