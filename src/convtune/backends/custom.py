"""A user's own function as an algorithm."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from convtune.backends.base import Algorithm, Declined, Limits, Plan, TensorPlan
from convtune.decision import Config
from convtune.problem import Problem

UserFunction = Callable[[Problem, torch.Tensor, torch.Tensor, torch.Tensor], object]


class Custom(Algorithm):
    built_in = False

    def __init__(self, name: str, function: UserFunction) -> None:
        self.name = name
        self.version = _fingerprint(function)
        self.file = _file_of(function)
        self._function = function

    def configs(self, problem: Problem, limits: Limits) -> Sequence[Config] | Declined:
        return [{}]

    def prepare(self, problem: Problem, config: Config, limits: Limits) -> Plan | Declined:
        def fill(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
            # Inside an operator autograd is shut off. Entering the mode that already holds opens
            # it again, so that a function which passed its trial with autograd also runs later.
            with torch.inference_mode(torch.is_inference_mode_enabled()), torch.no_grad():
                # Aliases, so that a call such as unsqueeze_ cannot reshape the caller's tensors.
                self._function(problem, a.detach(), b.detach(), out.detach())

        return TensorPlan(problem, fill)


def _file_of(function: UserFunction) -> str | None:
    name = getattr(getattr(function, "__code__", None), "co_filename", "")
    return str(Path(name).absolute()) if name.endswith(".py") else None


def _fingerprint(function: UserFunction) -> str:
    try:
        text = inspect.getsource(function).encode()
    except (OSError, TypeError):  # Typed at a prompt, or a callable object.
        text = getattr(getattr(function, "__code__", None), "co_code", b"")
    return hashlib.sha256(text).hexdigest()[:16]
