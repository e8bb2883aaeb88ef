"""Finds the steps of a program that does not mark them: its optimizer's, or its model's calls."""

import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from convtune.core import reentrancy, torch_internals
from convtune.integrations.torch.dispatch import untraced
from convtune.integrations.torch.freezing.module import OptimizedModel


class Marker(NamedTuple):
    """The same object in every run of a program: the nth of its class to be used."""

    is_optimizer: bool
    class_name: str
    nth: int


def watch(on_step: Callable[[Marker], None], with_models: bool) -> None:
    """For good. Reports the main thread's optimizer steps, and its outermost calls of models."""
    markers: dict[tuple[int, type], Marker | None] = {}
    counts = Counter[str]()
    process = os.getpid()

    def is_watched() -> bool:
        if threading.current_thread() is not threading.main_thread() or os.getpid() != process:
            return False
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False  # Reading the clock waits for the GPU, which would break the capture.
        return not (reentrancy.is_inside_convtune() or torch_internals.has_modes())

    @untraced
    def report(source: object, *_: object) -> None:
        if not is_watched():
            return
        if (key := (id(source), type(source))) not in markers:
            is_optimizer, name = isinstance(source, torch.optim.Optimizer), _class_name(source)
            is_marker = is_optimizer or _is_model(source)
            markers[key] = Marker(is_optimizer, name, counts[name]) if is_marker else None
            counts[name] += is_marker
        if marker := markers[key]:
            on_step(marker)

    register_optimizer_step_post_hook(report)
    if not with_models:
        return
    # A forward hook would be copied and pickled with the model, and torch.compile would trace it.
    call, calls = torch.nn.Module.__call__, threading.local()

    def call_and_report(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(calls, "is_inside", False):
            return call(self, *args, **kwargs)
        calls.is_inside = True
        try:
            result = call(self, *args, **kwargs)
        finally:
            calls.is_inside = False
        report(self)
        return result

    torch_internals.never_compile_alone(call_and_report)
    torch.nn.Module.__call__ = call_and_report  # type: ignore[method-assign]


def _is_model(module: Any) -> bool:
    """A loss or a transform of the data has no weights, and may be called for each sample."""
    hides_weights = isinstance(module, OptimizedModel | torch.jit.ScriptModule)
    return hides_weights or next(module.parameters(), None) is not None


def _class_name(source: object) -> str:
    is_wrapper = type(source).__name__ == "OptimizedModule"  # torch.compile's.
    return type(next(source.children()) if is_wrapper else source).__name__  # type: ignore[attr-defined]
