"""What torch.export needs to trace a model with sizes and numbers that may vary."""

import contextlib
import dis
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, Literal

import torch
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, guard_scalar

from convtune.core import torch_internals
from convtune.core.errors import CannotOptimize
from convtune.integrations.torch.freezing.domain import is_plain_float
from convtune.integrations.torch.freezing.flat import FlatModel
from convtune.integrations.torch.freezing.guards import Trace

# What may vary, from the most to the least. "ints" are sizes and int arguments.
Freedom = Literal["floats", "ints", "nothing"]

_STANDS_FOR = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_NUMBER_TYPES = {"int", "float", "bool"}
_LOGGERS = (
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
    "torch._export.non_strict_utils",
)


class Exportable(torch.nn.Module):
    """Takes the free floats as tensors, since export would make constants of them."""

    def __init__(self, flat: FlatModel, leaves: Sequence[Any], freedom: Freedom) -> None:
        super().__init__()
        self.flat = flat
        are_free = freedom == "floats"
        self.floats = [at for at, leaf in enumerate(leaves) if are_free and is_plain_float(leaf)]
        self.inputs = tuple(
            torch.tensor(leaf, dtype=torch.float64, device="cpu") if at in self.floats else leaf
            for at, leaf in enumerate(leaves)
        )
        self.free_axes = None if freedom == "nothing" else (tuple(map(_free_axes, leaves)),)
        # Such as the stride from which a codec computes its padding.
        self.counts = [
            (torch_internals.buffers_of(module), name, buffer.dtype, buffer.device, int(buffer))
            for module in flat.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if _is_count(name, buffer)
        ]

    def forward(self, *leaves: Any) -> tuple[Any, ...]:
        given = (leaf.item() if at in self.floats else leaf for at, leaf in enumerate(leaves))
        try:
            with _known_counts(self.counts):
                return self.flat.forward(*given)
        except GuardOnDataDependentSymNode as error:
            if self.free_axes is None:
                raise
            # For its own error, PyTorch would print the whole graph so far.
            raise CannotOptimize("the model needs the value of a symbol") from error


@contextlib.contextmanager
def _known_counts(
    counts: Sequence[tuple[Any, str, torch.dtype, torch.device, int]],
) -> Iterator[None]:
    """Tracing knows the value of a tensor that is made from a number, but not of a buffer."""
    with contextlib.ExitStack() as stack:
        for buffers, name, dtype, device, value in counts:
            stack.callback(buffers.__setitem__, name, buffers[name])
            buffers[name] = torch.tensor(value, dtype=dtype, device=device)
        yield


def _is_count(name: str, buffer: torch.Tensor) -> bool:
    is_whole = not buffer.dim() and buffer.dtype in (torch.int32, torch.int64)
    return is_whole and name != "num_batches_tracked"


def _free_axes(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return {axis: Dim.AUTO for axis, size in enumerate(leaf.shape) if size > 1}
    return Dim.AUTO if type(leaf) is int else None


@contextlib.contextmanager
def symbolic_tracing(trace: Trace) -> Iterator[None]:
    """Quiet, since a static export follows if this one fails."""
    if any(map(_tests_exact_types, trace)):
        raise CannotOptimize("the model can tell a symbol from a number")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_internals.quick_and_guarded_symbols())
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(_drop)
            stack.callback(logger.removeFilter, _drop)
        for kind in _STANDS_FOR:
            stack.callback(setattr, kind, "__repr__", kind.__repr__)
            kind.__repr__ = _guarded_repr(kind.__repr__, trace)  # type: ignore[method-assign]
        for code, variables in trace.items():
            for question in (isinstance, hasattr):
                if (name := question.__name__) in code.co_names and name not in variables:
                    variables[name] = functools.partial(_as_for_a_number, question)
                    stack.callback(variables.pop, name)
        yield


def _tests_exact_types(code: CodeType) -> bool:
    """Whether it may hold `type(n) is int` or `case float()`, which a symbol fails unnoticed."""
    if not _NUMBER_TYPES & set(code.co_names):
        return False
    steps = list(dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    asks = "type" in names or any(step.opname == "MATCH_CLASS" for step in steps)
    asks |= any(step.argval == "__class__" and step.opname == "LOAD_ATTR" for step in steps)
    return asks and bool(names & _NUMBER_TYPES)


def _guarded_repr(original: Callable[[Any], str], trace: Trace) -> Callable[[Any], str]:
    """The model's code gets the number as text, and the graph then holds for that number only."""

    def text(symbol: Any) -> str:
        is_for_model = sys._getframe(1).f_code in trace
        return repr(guard_scalar(symbol)) if is_for_model else original(symbol)

    return text


def _as_for_a_number(question: Callable[[Any, Any], bool], value: Any, what: Any) -> bool:
    """For the model's code, which must take the same branch for a symbol as for its number."""
    return question(_STANDS_FOR.get(type(value), value), what)


def _drop(record: logging.LogRecord) -> bool:
    return False
