"""The bias, or its gradient, for a list of C calls that leaves it out."""

import math
from collections.abc import Sequence

from convtune.backends.base import Limits
from convtune.backends.kernels import loading
from convtune.backends.kernels.algorithm import beyond_kernels
from convtune.backends.kernels.channel_sums import ChannelSums
from convtune.backends.kernels.finish import finish_launch
from convtune.backends.kernels.launches import Schedule
from convtune.backends.program_plan import ProgramPlan
from convtune.errors import LibraryError
from convtune.hardware import Hardware, hardware_of
from convtune.launch.program import Call, Slot
from convtune.layouts import MAX_ALIGNMENT
from convtune.problem import Problem

_LEAST_SHARE_OF_SPLITS = 4  # With under a quarter of its blocks, the sum cannot fill the bus.


def plan_with_bias(
    problem: Problem,
    calls: Sequence[Call],
    workspace_bytes: int,
    limits: Limits,
    owns: object = None,
) -> ProgramPlan:
    """Where convtune's kernels cannot finish the bias, the plan leaves it to PyTorch."""
    schedule = bias_schedule(problem, hardware_of(problem.device), workspace_bytes, limits)
    if schedule is None or (own := _loaded(schedule, problem, limits)) is None:
        return ProgramPlan(problem, calls, workspace_bytes, owns=owns)
    both = [*own, *calls] if problem.direction == "backward_filter" else [*calls, *own]
    return ProgramPlan(problem, both, schedule.workspace_bytes, fuses_bias=True, owns=owns)


def bias_schedule(
    problem: Problem, hardware: Hardware, workspace_bytes: int, limits: Limits
) -> Schedule | None:
    """Its workspace includes the convolution's `workspace_bytes`, and is 0 if that is.

    The gradient is summed before the convolution runs. Its parts can therefore lie in that one's
    workspace or, if it has none, in the filter's gradient.
    """
    if not problem.bias or limits.effort == "quick" or beyond_kernels(problem, hardware):
        return None
    if problem.direction != "backward_filter":
        return Schedule([finish_launch(problem, hardware)], workspace_bytes)
    if problem.alignment[1] < MAX_ALIGNMENT:
        return None
    sums = ChannelSums.of(problem)
    filter_bytes = math.prod(problem.weight) * problem.dtype.itemsize
    room = limits.workspace_bytes if workspace_bytes else filter_bytes
    best = sums.best_splits(hardware)
    splits = min(best, sums.splits_within(room))
    if splits * _LEAST_SHARE_OF_SPLITS < best:
        return None
    if not workspace_bytes:
        return Schedule(sums.launches(splits, Slot.OUT))
    needed = max(workspace_bytes, sums.part_bytes(splits))
    return Schedule(sums.launches(splits, Slot.WORKSPACE), needed)


def _loaded(schedule: Schedule, problem: Problem, limits: Limits) -> list[Call] | None:
    try:
        loaded = [
            loading.calls(each, problem.device, limits.kernel_dir) for each in schedule.launches
        ]
    except LibraryError:  # A missing compiler must not take cuDNN and cuBLAS out of the field.
        return None
    return [call for calls in loaded for call in calls]
