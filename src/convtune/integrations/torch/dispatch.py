"""The dispatch table, which serves the hooks and convtune's own operators alike.

A call is its operator's arguments. On a miss it is described as a CallInfo, whose tasks name their
operands by the arguments' indices. With a plan for each task, that makes a DispatchEntry, which
runs here or, encoded, in the native launcher.
"""

import ctypes
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch

from convtune.backends.base import Operands
from convtune.backends.program_plan import ProgramPlan
from convtune.backends.pytorch import StockPlan
from convtune.core import reentrancy, torch_internals
from convtune.core.errors import Unsupported
from convtune.core.fusion import OPERAND_NAMES
from convtune.core.layouts import MAX_ALIGNMENT, alignment_of, dense_strides, in_layout, is_dense
from convtune.core.lru import LRUCache
from convtune.core.problem import Problem, Shape
from convtune.core.settings import Settings
from convtune.launch.program import Program, Slot
from convtune.runtime import state
from convtune.runtime.autotuner import Autotuner
from convtune.runtime.executable import Executable

Arguments = Sequence[Any]
Signature = tuple[object, ...]

MAX_ENTRIES = 1 << 14
_NEVER = 2**63 - 1
_SCALARS = {int, float, bool, str, type(None)}
# c10::ScalarType, whose numbers are fixed by saved files.
_SCALAR_TYPES = {
    torch.int8: 1,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bfloat16: 15,
}

table = LRUCache[Signature, "DispatchEntry"](MAX_ENTRIES)
state.on_change(table.clear)
library = torch.library.Library("convtune", "FRAGMENT")
_last_read: tuple[dict[Any, Any], Settings] | None = None


class Buffer(NamedTuple):
    """A tensor that each call allocates."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype

    def beside(self, other: torch.Tensor) -> torch.Tensor:
        return other.new_empty_strided(self.shape, self.strides, dtype=self.dtype)

    def encoded(self) -> list[int]:
        return [_SCALAR_TYPES[self.dtype], *_counted(self.shape), *_counted(self.strides)]


class Task(NamedTuple):
    """One Problem of a call. `inputs` and `outputs` go by position in Problem.operands."""

    problem: Problem
    inputs: dict[int, int]  # The index of the argument.
    outputs: dict[int, Buffer]
    copies: dict[int, Buffer]  # By argument, for those that a plan cannot read where they are.

    @classmethod
    def of(
        cls, problem: Problem, arguments: Arguments, indices: Mapping[str, int], strides: Shape = ()
    ) -> Self:
        """`indices` has each input's argument, by operand name. `strides` are the result's."""
        task = cls(problem, {}, {}, {})
        for position, operand in enumerate(problem.operands):
            if operand is None:
                continue
            dense = Buffer(
                operand.shape, dense_strides(operand.shape, problem.layout), operand.dtype
            )
            if operand.is_written:
                is_given = strides and operand.name == "out"
                task.outputs[position] = dense._replace(strides=strides) if is_given else dense
                continue
            index = task.inputs[position] = indices[operand.name]
            if operand.shape and not _is_readable(arguments[index], position, dense, problem):
                task.copies[index] = dense
        return task


def _is_readable(tensor: torch.Tensor, position: int, wanted: Buffer, problem: Problem) -> bool:
    others = MAX_ALIGNMENT if problem.is_fused else wanted.dtype.itemsize
    return (
        tensor.dtype == wanted.dtype
        and alignment_of(tensor) >= (problem.alignment[position] if position < 2 else others)
        and is_dense(tensor.shape, tensor.stride(), problem.layout)
    )


class CallInfo(NamedTuple):
    """What a call computes. It holds no tensors, so an entry can be made from it again."""

    tasks: tuple[Task | None, ...]
    algorithm: str | None = None
    insist: bool = False  # Otherwise the default stands in for an algorithm that declines.
    is_aten: bool = False  # Then tuning can wait, and what PyTorch wins stays PyTorch's own call.

    def prepare(self, settings: Settings) -> "DispatchEntry":
        """Tunes what is due."""
        with reentrancy.apart():
            served = [task and self._serve(task.problem, settings) for task in self.tasks]
        steps = [
            Step(task, each)
            if task and each and not (self.is_aten and isinstance(each.plan, StockPlan))
            else None
            for task, each in zip(self.tasks, served, strict=True)
        ]
        copies = {i: copy for step in steps if step for i, copy in step.task.copies.items()}
        return DispatchEntry(self, tuple(filter(None, served)), tuple(steps), copies)

    def _serve(self, problem: Problem, settings: Settings) -> Executable:
        tuner = Autotuner.of(problem.device, settings)
        if self.algorithm is None:
            return tuner.serve(problem, may_defer=self.is_aten)
        try:
            return tuner.serve_named(problem, self.algorithm)
        except Unsupported:
            if self.insist:
                raise
        return tuner.serve_named(problem, "default")


class Step(NamedTuple):
    task: Task
    executable: Executable

    def encoded(self) -> list[int] | None:
        """None if the plan needs Python."""
        (problem, inputs, outputs, _), plan = self.task, self.executable.plan
        read = {Slot.at(position): index for position, index in inputs.items()}
        written = {Slot.at(position): buffer for position, buffer in outputs.items()}
        window = (problem.stride, [low for low, _ in problem.padding], problem.dilation)
        if isinstance(plan, ProgramPlan) and plan.fuses_bias:
            return encoded_step(plan.program, plan.workspace_bytes, read, written)
        written.pop(Slot.BIAS, None)
        bias = read.get(Slot.BIAS, -1)
        if isinstance(plan, ProgramPlan):
            return encoded_step(plan.program, plan.workspace_bytes, read, written, bias)
        if isinstance(plan, StockPlan) and problem.direction == "forward":
            return encoded_step(None, 0, read, written, bias, window, problem.groups)
        return None


@dataclass(frozen=True)
class DispatchEntry:
    """All that is needed to answer a call again. A step of None leaves its task to PyTorch."""

    info: CallInfo
    executables: tuple[Executable, ...]  # Also those that are left to PyTorch.
    steps: tuple[Step | None, ...]
    copies: dict[int, Buffer]

    @cached_property
    def expires(self) -> float:
        return min((each.expires for each in self.executables), default=math.inf)

    @property
    def is_current(self) -> bool:
        return self.expires == math.inf or all(each.is_current for each in self.executables)

    def arrange(self, arguments: Arguments) -> Arguments:
        arranged = list(arguments)
        for index, copy in self.copies.items():
            arranged[index] = copy.beside(arguments[index]).copy_(arguments[index])
        return arranged

    def run(self, step: Step, arranged: Arguments) -> Operands:
        (problem, inputs, outputs, _), executable = step
        values: list[Any] = [None] * len(OPERAND_NAMES)
        for position, index in inputs.items():
            value = arranged[index]
            values[position] = ctypes.c_float(value).value if type(value) is float else value
        for position, buffer in outputs.items():
            values[position] = buffer.beside(values[0])
        if executable.plan.needs_python and not self.info.is_aten:
            # It may read the strides of axes of size 1.
            values[:2] = (in_layout(each, problem.layout) for each in values[:2])
        out, has_extras = values[2], max(*inputs, *outputs) > 3
        done = executable.run(Operands.of(values) if has_extras else Operands(*values[:4]))
        if done.out is out:
            return done
        if self.info.is_aten:
            return done._replace(out=out.copy_(done.out))
        # Autograd forbids in-place changes, such as relu_, to a result that is a view.
        return done._replace(out=in_layout(done.out, problem.layout).detach())

    @cached_property
    def encoded(self) -> torch.Tensor | None:
        """For the launcher, or None if a step needs Python."""
        steps = [step.encoded() if step else [] for step in self.steps]
        plans = [each.plan for each in self.executables]
        return None if None in steps else encoded_entry(self.copies, steps, self.expires, plans)


def encoded_step(
    program: Program | None,
    workspace_bytes: int,
    read: Mapping[Slot, int],
    written: Mapping[Slot, Buffer],
    bias: int = -1,
    window: Sequence[Sequence[int]] = ((), (), ()),
    groups: int = 0,
) -> list[int]:
    """As cpp/entry.h reads it. Without a program, PyTorch convolves, and needs the window."""
    slots = max(program.slots, 1 + max(*read, *written)) if program else 0
    words = [ctypes.addressof(program.encoded) if program else 0, workspace_bytes, slots, bias]
    words += [len(read), *(word for pair in read.items() for word in pair)]
    words += _encoded_buffers(written)
    return [*words, *(word for part in window for word in _counted(part)), groups]


def encoded_entry(
    copies: Mapping[int, Buffer], steps: Sequence[Any], expires: float, owns: object
) -> torch.Tensor:
    """An empty step leaves its result to the caller."""
    words = [word for step in steps for word in (bool(step), *step)]
    return for_launcher([*_encoded_buffers(copies), len(steps), *words], expires, owns)


def _counted(values: Sequence[int]) -> list[int]:
    return [len(values), *values]


def _encoded_buffers(buffers: Mapping[Any, Buffer]) -> list[int]:
    return [len(buffers), *(w for at, each in buffers.items() for w in (at, *each.encoded()))]


def for_launcher(words: Sequence[int], expires: float, owns: object) -> torch.Tensor:
    """Keeps alive what the words point to, for as long as the launcher holds it."""
    array: Any = (ctypes.c_int64 * (1 + len(words)))(int(min(expires * 1e9, _NEVER)), *words)
    array.owns = owns
    return torch.frombuffer(array, dtype=torch.int64)


def signature(arguments: Arguments, *more: object) -> Signature:
    """All that an entry depends on, starting with one item for each argument."""
    described = [
        each
        if type(each) in _SCALARS
        else tuple(each)
        if type(each) is list
        else (each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % MAX_ALIGNMENT)
        for each in arguments
    ]
    return (*described, *more, torch_internals.snapshot())


def settings_in_force() -> Settings:
    """As state.current_settings(), but the environment is parsed only when it has changed."""
    global _last_read
    if (settings := state.enabled_settings()) is not None:
        return settings
    # Comparing the dictionary behind os.environ costs less than one look-up through it.
    variables = getattr(os.environ, "_data", os.environ)
    last = _last_read
    if last is None or last[0] != variables:
        last = _last_read = dict(variables), Settings.of()
    return last[1]


def untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of a kernel, without paying a second or two to import it."""
    shielded = torch_internals.without_dynamo(kernel)

    def run(*arguments: Any) -> Any:
        return (shielded if "torch._dynamo" in sys.modules else kernel)(*arguments)

    return run


def define_miss_handler(name: str, schema: str, handler: Callable[..., list[Any]]) -> None:
    """How the launcher reaches Python. The handler returns the results, then what to remember."""
    library.define(f"serve_{name}{schema} -> Tensor?[]")
    library.impl(f"serve_{name}", untraced(handler), "CompositeExplicitAutograd")
