"""A user's own function as an algorithm."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from functools import partial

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
        self._function = function

    def configs(self, problem: Problem, limits: Limits) -> Sequence[Config] | Declined:
        return [{}]

    def prepare(self, problem: Problem, config: Config, limits: Limits) -> Plan | Declined:
        return TensorPlan(problem, partial(self._function, problem))


def _fingerprint(function: UserFunction) -> str:
    try:
        text = inspect.getsource(function).encode()
    except (OSError, TypeError):  # Typed at a prompt, or a callable object.
        text = getattr(getattr(function, "__code__", None), "co_code", b"")
    return hashlib.sha256(text).hexdigest()[:16]
