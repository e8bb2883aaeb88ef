"""The split plan: a plain problem's winner, with each part of the fusion as a pass of its own.

Reductions are a step apart: their pass follows the winner of the same problem without them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from convtune.backends.base import Algorithm, Declined, Limits, Operands, Plan, Solved, not_among
from convtune.backends.forms.copying import BUFFER_ALIGNMENT
from convtune.backends.forms.nesting import effort_objection, winner_for
from convtune.backends.kernels import launches, loading
from convtune.backends.kernels.algorithm import beyond_kernels
from convtune.backends.kernels.fusion import (
    finish_launch,
    passes_seconds,
    prologue_launch,
    statistics_schedule,
)
from convtune.backends.program_plan import ProgramPlan
from convtune.backends.split_plan import SplitPlan, fill_statistics, inner_problem, plain_problem
from convtune.core.arithmetic import round_up
from convtune.core.decision import Config
from convtune.core.fusion import PLAIN, Fusion
from convtune.core.hardware import hardware_of
from convtune.core.problem import Problem
from convtune.launch.program import Call, Offset, Slot, relocated

_LEAN = {"workspace": 0}  # Around the plain problem's best without workspace.
_WIDENING_SECONDS = 50e-6


class Unfused(Algorithm):
    name = "unfused"
    nests = True

    def __init__(self) -> None:
        self.version = launches.fingerprint()

    def supports(self, fusion: Fusion) -> bool:
        return True

    def configs(self, problem: Problem, limits: Limits) -> Sequence[Config] | Declined:
        if not problem.is_fused:
            return Declined("needs a fused problem")
        return effort_objection(limits) or [{}]

    def fastest_possible(self, problem: Problem) -> float:
        if problem.has_reductions:  # The inner winner may have the epilogue inside.
            problem = problem.replace(epilogue=PLAIN.epilogue)
        hardware, plain = hardware_of(problem.device).warm(problem), plain_problem(problem)
        # Only convtune's kernels come near the floor on groups, and they have the epilogue inside.
        running = hardware.roofline(plain) * (1.1 if problem.groups == 1 else 3)
        if plain.dtype != problem.dtype:  # Tensor operations widen the operands, from Python.
            running += 2 * plain.bytes_moved / hardware.bandwidth + _WIDENING_SECONDS
        return running + hardware.launch_seconds + passes_seconds(problem, hardware)

    def refine(
        self, problem: Problem, ranked: Sequence[Config], limits: Limits
    ) -> Sequence[Config]:
        solved = winner_for(inner_problem(problem), limits)
        return [_LEAN] if isinstance(solved, Solved) and solved.workspace_bytes else []

    def prepare(self, problem: Problem, config: Config, limits: Limits) -> Plan | Declined:
        if declined := not_among({} if config == _LEAN else config, self.configs(problem, limits)):
            return declined
        # Nesting and the limit stay as they are, so that plain calls share the decision.
        inner, lean = inner_problem(problem), replace(limits, workspace_bytes=0)
        solved = winner_for(inner, lean if config else limits)
        if isinstance(solved, Solved) and problem.has_reductions:
            return _with_statistics(problem, solved.plan, limits).around(solved)
        room = limits.workspace_bytes - _copy_bytes(problem)
        if isinstance(solved, Solved) and solved.workspace_bytes > room >= 0:
            solved = winner_for(inner, lean)
        if isinstance(solved, Declined):
            return solved
        return _with_passes(problem, solved.plan, limits).around(solved)


def _loaded(problem: Problem, limits: Limits, *passes: launches.Launch) -> list[Call]:
    device, folder = problem.device, limits.kernel_dir
    return [call for each in passes for call in loading.calls(each, device, folder)]


def _with_statistics(problem: Problem, inner: Plan, limits: Limits) -> Plan:
    hardware, inner_bytes = hardware_of(problem.device), inner.workspace_bytes
    if beyond_kernels(problem, hardware):
        known = inner_bytes if problem.device.type == "cpu" else None  # A GPU's is measured.
        return _Followed(inner, functools.partial(fill_statistics, problem), known)
    schedule = statistics_schedule(problem, hardware, limits.workspace_bytes)
    after = _loaded(problem, limits, *schedule.launches)
    # The parts come last, so they may lie where the inner workspace did.
    needed = None if inner_bytes is None else max(inner_bytes, schedule.workspace_bytes)
    if isinstance(inner, ProgramPlan) and (inner.fuses_bias or not problem.bias):
        return ProgramPlan(problem, [*inner.calls, *after], needed or 0, True, owns=inner)
    return _Followed(inner, ProgramPlan(problem, after, schedule.workspace_bytes, True).run, needed)


@dataclass
class _Followed(Plan):
    """A plan that needs Python, and then a pass over its result."""

    inner: Plan
    after: Callable[[Operands], object]
    workspace_bytes: int | None = None

    def run(self, operands: Operands) -> Operands:
        done = operands._replace(out=self.inner.run(operands).out)
        self.after(done)
        return done


def _copy_bytes(problem: Problem) -> int:
    """Of the source after the prologue."""
    size = math.prod(problem.shapes[0]) * problem.dtype.itemsize
    return round_up(size, BUFFER_ALIGNMENT) * problem.has_prologue


def _with_passes(problem: Problem, inner: Plan, limits: Limits) -> Plan:
    hardware, plain = hardware_of(problem.device), plain_problem(problem)
    copy_bytes, inner_bytes = _copy_bytes(problem), inner.workspace_bytes
    plan = SplitPlan(problem, inner)
    if plain.dtype != problem.dtype or beyond_kernels(problem, hardware):
        if problem.device.type == "cpu" and inner_bytes is not None:  # A GPU's is measured.
            widened = plain.bytes_moved * (plain.dtype != problem.dtype)
            plan.workspace_bytes = copy_bytes + widened + inner_bytes
        return plan

    loaded = functools.partial(_loaded, problem, limits)
    before = loaded(prologue_launch(problem)) if problem.has_prologue else []
    after = loaded(finish_launch(problem, hardware)) if problem.has_epilogue else []
    needed = None if inner_bytes is None else copy_bytes + inner_bytes
    if isinstance(inner, ProgramPlan) and (inner.fuses_bias or not plain.bias):
        moved = {Slot.A: Offset(Slot.WORKSPACE, 0)} if copy_bytes else {}
        middle = relocated(
            inner.calls, moved | {Slot.WORKSPACE: Offset(Slot.WORKSPACE, copy_bytes)}
        )
        return ProgramPlan(problem, [*before, *middle, *after], needed or 0, True, owns=inner)
    passes = ProgramPlan(problem, before, 0, True), ProgramPlan(problem, after, 0, True)
    plan = _KernelPasses(problem, inner, *passes)
    plan.workspace_bytes = needed
    return plan


class _KernelPasses(SplitPlan):
    """Around an inner plan that needs Python."""

    def __init__(
        self, problem: Problem, inner: Plan, before: ProgramPlan, after: ProgramPlan
    ) -> None:
        super().__init__(problem, inner)
        self._before, self._after = before, after

    def prologue(self, operands: Operands) -> torch.Tensor:
        copy = self.problem.empty(operands.a.shape)
        self._before.run_in(copy, operands)
        return copy

    def finish(self, sums: torch.Tensor, operands: Operands) -> None:
        self._after.run(operands)
