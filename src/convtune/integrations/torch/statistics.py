"""convtune::statistics: the mean and the biased variance of each channel, or of each sample's.

On a GPU it is the split plan's last pass by itself. That has nothing to tune, so its dispatch entry
is made here, once the binary has passed a check on the device.
"""

import math
from typing import NamedTuple

import torch

from convtune.backends.base import Operands, not_on_nvidia
from convtune.backends.kernels import loading
from convtune.backends.kernels.algorithm import beyond_kernels
from convtune.backends.kernels.fusion import statistics_schedule, statistics_width
from convtune.backends.program_plan import ProgramPlan
from convtune.backends.split_plan import statistics_of
from convtune.core import arguments, reentrancy
from convtune.core.errors import InvalidProblem
from convtune.core.fusion import EXTENTS, Extent, Reductions
from convtune.core.hardware import hardware_of
from convtune.core.layouts import MAX_ALIGNMENT, alignment_of, dense_strides, is_dense
from convtune.core.problem import Problem, Shape
from convtune.core.settings import Settings
from convtune.integrations.torch.dispatch import Buffer, CallInfo, DispatchEntry, Step, Task
from convtune.integrations.torch.untuned import has_passed
from convtune.launch.program import Offset, Slot, relocated
from convtune.runtime.executable import Executable
from convtune.tuning import reference

_CHECKED_WORKSPACE = 1 << 20


class StatisticsCall(NamedTuple):
    input: torch.Tensor
    statistics: Extent

    def check(self) -> None:
        x = self.input
        arguments.one_of("statistics", self.statistics, EXTENTS[1:])
        if not 3 <= x.dim() <= 5 or x.dtype not in arguments.DTYPES.values():
            raise InvalidProblem(
                f"input needs 3 to 5 axes and one of {', '.join(arguments.DTYPES)}, "
                f"got {x.dtype} {tuple(x.shape)}"
            )

    def prepare(self, settings: Settings) -> DispatchEntry | None:
        """None leaves the call to tensor operations."""
        x = self.input
        if not (x.is_cuda and x.numel()) or settings.mode == "off" or settings.effort == "quick":
            return None
        layout = "channels_last" if x.stride(1) == 1 else "channels_first"
        problem = _problem(tuple(x.shape), x.dtype, layout, x.device, self.statistics)
        if not_on_nvidia(problem) or beyond_kernels(problem, hardware_of(x.device)):
            return None
        with reentrancy.apart():
            return entry_for(problem, x, settings) if is_trusted(problem, settings) else None


def empty_statistics(x: torch.Tensor, extent: Extent) -> list[torch.Tensor]:
    operands = filter(None, Reductions(extent).operands(x.shape, x.dtype).values())
    return [x.new_empty(each.shape, dtype=each.dtype) for each in operands]


def by_tensor_operations(x: torch.Tensor, extent: Extent) -> list[torch.Tensor]:
    if not (results := empty_statistics(x, extent)) or not x.numel():
        return [each.fill_(math.nan) for each in results]
    return list(map(torch.Tensor.copy_, results, statistics_of(x, extent == "sample")))


def _problem(
    shape: Shape, dtype: torch.dtype, layout: str, device: torch.device, extent: Extent = "sample"
) -> Problem:
    """A convolution whose result is like the input."""
    weight = (shape[1], *[1] * (len(shape) - 1))
    return Problem(
        shape, weight, groups=shape[1], dtype=dtype, layout=layout, device=device
    ).replace(reductions=Reductions(extent))


def _plan(problem: Problem, workspace_bytes: int, settings: Settings) -> ProgramPlan:
    """It reads a, where the split plan's pass reads the result."""
    device, folder = problem.device, settings.cache_dir / "kernels"
    schedule = statistics_schedule(problem, hardware_of(device), workspace_bytes)
    calls = [call for each in schedule.launches for call in loading.calls(each, device, folder)]
    calls = relocated(calls, {Slot.OUT: Offset(Slot.A, 0)})
    return ProgramPlan(problem, calls, schedule.workspace_bytes, fuses_bias=True)


def entry_for(problem: Problem, x: torch.Tensor, settings: Settings) -> DispatchEntry:
    outputs = {
        position: Buffer(each.shape, dense_strides(each.shape, "channels_first"), each.dtype)
        for position, each in enumerate(problem.operands)
        if each and each.name in ("mean", "variance")
    }
    copies = {}
    if alignment_of(x) < MAX_ALIGNMENT or not is_dense(x.shape, x.stride(), problem.layout):
        copies[0] = Buffer(problem.input, dense_strides(x.shape, problem.layout), x.dtype)
    task = Task(problem, {0: 0}, outputs, copies)
    served = Executable(problem, _plan(problem, settings.workspace_limit, settings), insisted=True)
    return DispatchEntry(CallInfo((task,)), (served,), (Step(task, served),), copies)


def is_trusted(problem: Problem, settings: Settings) -> bool:
    """Whether this problem's binaries have passed."""
    width = statistics_width(problem)
    is_last = problem.channels_innermost or math.prod(problem.input[2:]) == 1

    def find_fault() -> str | None:
        # Odd multiples keep the width. Several blocks share a channel, and the last is ragged.
        shape = (2, 17 * width, 531) if is_last else (2, 3, 4099 * width)
        layout = "channels_last" if is_last else "channels_first"
        return _fault(_problem(shape, problem.dtype, layout, problem.device), settings)

    binary, instead = (problem.dtype, is_last, width), "PyTorch computes the statistics of norms"
    return has_passed(binary, problem.device, instead, find_fault)


def _fault(problem: Problem, settings: Settings) -> str | None:
    """On noise, whose mean in the second sample is far above its deviation."""
    noise = torch.randn(problem.input, generator=torch.Generator().manual_seed(0), device="cpu")
    noise[1] += min(0.25 / torch.finfo(problem.dtype).eps, 1000)
    x = problem.empty(problem.input).copy_(noise)
    got = [each.fill_(math.nan) for each in empty_statistics(x, "sample")]
    extras = dict(zip(("mean", "variance"), got, strict=True))
    _plan(problem, _CHECKED_WORKSPACE, settings).run(Operands(x, x, x, None, extras))
    exact = reference.statistics(x.cpu(), per_sample=True)
    for name, wanted, share in zip(extras, exact, (2e-6, 1e-3), strict=True):
        if not (
            (error := (extras[name].cpu() - wanted).abs()) <= 1e-5 + share * wanted.abs()
        ).all():
            return f"the kernel's {name} is off by up to {error.max():.2g}"
    return None
