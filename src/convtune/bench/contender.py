"""One side of a comparison, in a process of its own: PyTorch's plan cache ignores its flags."""

import functools
import hashlib
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F

import convtune
from convtune.backends.base import Operands
from convtune.backends.pytorch import stock_plan
from convtune.bench.timers import CallTimer, InModelTimer, wait
from convtune.core.arguments import pad_amounts
from convtune.core.decision import Decision
from convtune.core.errors import ConvtuneError
from convtune.core.hardware import hardware_of
from convtune.core.problem import Problem
from convtune.runtime import state
from convtune.store.key import environment_of
from convtune.tuning.case import Case

Role = Literal["default", "benchmark", "convtune"]
# PyTorch's own: cudnn.deterministic = True, or use_deterministic_algorithms(True).
DeterministicFlag = Literal["cudnn", "algorithms"]

# Every problem is tuned in full at its first call, even a new size of a known layer.
TUNED_AT_ONCE = {"background": False, "tuning_share": 1}


def torch_call(problem: Problem, operands: Operands) -> Callable[[], Operands]:
    """The call that a program, or autograd on its behalf, makes for this problem."""
    a, b, out, bias, _ = operands
    rank, groups = problem.rank, problem.groups
    even = [min(pair) for pair in problem.padding]
    rest = pad_amounts(
        [(low - min(low, high), high - min(low, high)) for low, high in problem.padding]
    )
    window = (list(problem.stride), even, list(problem.dilation))
    padded: Callable[[torch.Tensor], torch.Tensor] = lambda x: F.pad(x, rest) if any(rest) else x  # noqa: E731
    backward = torch.ops.aten.convolution_backward.default
    geometry = (*window, False, [0] * rank, groups)

    if problem.direction == "forward":
        function = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
        return lambda: Operands(a, b, function(padded(a), b, bias, *window, groups), bias)
    if problem.direction == "backward_filter":
        mask = [False, True, bias is not None]
        return lambda: Operands(a, b, *backward(b, padded(a), out, [len(out)], *geometry, mask)[1:])

    like = padded(out)
    extra = [
        (n + 2 * e - axis.reach) % axis.stride
        for n, e, axis in zip(like.shape[2:], even, problem.axes, strict=True)
    ]

    def backward_input() -> Operands:
        if bias is None:
            whole = backward(a, like, b, None, *geometry, [True, False, False])[0]
        else:
            whole = torch.convolution(a, b, bias, *window, True, extra, groups)
        return Operands(a, b, F.pad(whole, [-pad for pad in rest]) if any(rest) else whole, bias)

    return backward_input


class Contender:
    def __init__(
        self, role: Role, settings: Mapping[str, object], flag: DeterministicFlag | None = None
    ) -> None:
        self._role = role
        self._settings = settings
        self._flag = flag
        self._stream: torch.cuda.Stream | None = None

    def start(self) -> None:
        torch.backends.cudnn.benchmark = self._role == "benchmark"
        if self._role == "convtune":
            convtune.enable(**{**self._settings, **TUNED_AT_ONCE, "verbose": False})
            state.observers.append(self._note_winner)
        if self._flag == "cudnn" or state.current_settings(**self._settings).deterministic:
            torch.backends.cudnn.deterministic = True
        if self._flag == "algorithms":
            torch.use_deterministic_algorithms(True)

    def describe(self, device: torch.device) -> dict[str, Any]:
        return environment_of(device)

    def set_up(self, problem: Problem) -> None:
        """Everything that is not measured, so that the three contenders can do it at once."""
        self.release()
        self._problem = problem
        self._on_gpu = problem.device.type == "cuda"
        if self._on_gpu:
            torch.cuda.set_device(problem.device)
            # A graph cannot be captured on the default stream.
            self._stream = self._stream or torch.cuda.Stream()
            torch.cuda.set_stream(self._stream)
            if problem.dtype == torch.float32:
                torch.backends.cudnn.allow_tf32 = problem.tf32
        self._case = Case(problem, seed=0)
        self._call = torch_call(problem, self._case.operands)
        wait(self._on_gpu)

    def first_call(self) -> float:
        before = convtune.stats().tuning_seconds
        self._winner = "pytorch"
        started = time.perf_counter()
        self._call()
        wait(self._on_gpu)
        self._tuning_seconds = convtune.stats().tuning_seconds - before
        return time.perf_counter() - started

    def verdict(self) -> tuple[str, float, float, float]:
        """The winner, its error, the tuning time and the floor. Raises if the result is wrong."""
        # The default algorithm's whole output, for the real call's to be compared with.
        self._case.check(stock_plan(self._problem).run(self._case.operands))
        error, failure = self._case.check(self._call())
        if failure is not None:
            raise ConvtuneError(failure)
        floor = hardware_of(self._problem.device).roofline(self._problem)
        return self._winner, error, self._tuning_seconds, floor

    def digest(self, problem: Problem) -> str:
        """A hash of the result's bytes. The operands are seeded, and so alike in every process."""
        if vars(self).get("_problem") != problem:
            self.set_up(problem)
        done, hashed = self._call(), hashlib.sha256()
        for tensor in (done.out, done.bias):
            if tensor is not None:
                hashed.update(tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
        return hashed.hexdigest()

    def host_seconds(self) -> float:
        timer = CallTimer(self._call, self._on_gpu)
        self._timer: CallTimer | InModelTimer = timer
        return timer.host_seconds()

    def time_as_in_model(self) -> float:
        """For the samples from here on, after `host_seconds`. Returns the separator's seconds."""
        call_on = functools.partial(torch_call, self._problem)
        self._timer = InModelTimer(self._problem, self._case.operands, call_on)
        return self._timer.separator_seconds

    def device_seconds(self) -> float:
        """One sample, after `host_seconds`."""
        return self._timer.device_seconds()

    def release(self) -> None:
        for name in ("_timer", "_problem", "_case", "_call"):
            vars(self).pop(name, None)
        if self._stream is not None and _is_memory_tight():
            torch.cuda.empty_cache()

    def _note_winner(self, decision: Decision) -> None:
        self._winner = decision.best.chain


def _is_memory_tight() -> bool:
    """Three processes share the GPU, and none can free the others' caches."""
    device = torch.cuda.current_device()
    return bool(
        torch.cuda.memory_reserved() > torch.cuda.get_device_properties(device).total_memory / 6
    )
