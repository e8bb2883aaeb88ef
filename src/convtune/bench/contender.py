"""One side of a comparison, in a process of its own: PyTorch's plan cache ignores its flags."""

import hashlib
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F

import convtune
from convtune.backends.base import Operands
from convtune.backends.pytorch import stock_plan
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

_GRAPH_SECONDS = 1e-3  # Long enough to hide the launch of the graph itself.
_MOST_CALLS_IN_A_GRAPH = 32
_HOST_CALLS = 12  # So few that the launch queue never fills up and makes the host wait.
_HOST_DEVICE_SECONDS = 10e-3
_SPIN_SECONDS = 0.02  # OpenMP threads of the contender before keep their cores busy this long.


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


class CallTimer:
    """Times a call that has run before. On a GPU, the current stream must not be the default."""

    def __init__(self, call: Callable[[], object], on_gpu: bool) -> None:
        self._call, self._on_gpu = call, on_gpu
        self._graph: torch.cuda.CUDAGraph | None = None
        time.sleep(0 if on_gpu else _SPIN_SECONDS)
        _wait(on_gpu)
        started = time.perf_counter()
        call()
        _wait(on_gpu)
        self._rough_seconds = time.perf_counter() - started

    def host_seconds(self) -> float:
        """The median time that one call keeps the calling thread busy."""
        calls = min(max(int(_HOST_DEVICE_SECONDS / self._rough_seconds), 3), _HOST_CALLS)
        times = []
        for _ in range(3 if self._rough_seconds * _HOST_CALLS < _HOST_DEVICE_SECONDS else 1):
            for _ in range(calls):
                started = time.perf_counter()
                self._call()
                times.append(time.perf_counter() - started)
            _wait(self._on_gpu)
        return statistics.median(times)

    def device_seconds(self) -> float:
        """One sample: the replay of a CUDA graph of several calls, or on a CPU the calls."""
        if not self._on_gpu:
            calls = _calls_in_a_sample(self._rough_seconds)
            time.sleep(_SPIN_SECONDS)
            self._call()  # Wakes the thread pool, which slept through the others' turns.
            started = time.perf_counter()
            for _ in range(calls):
                self._call()
            return (time.perf_counter() - started) / calls
        if self._graph is None:
            # From the device's time: on a slow host, a call's own would give short graphs of
            # unequal length, and a graph's launch would then weigh on one side more.
            self._calls = _calls_in_a_sample(_replay_seconds(self._capture(1)))
            self._graph = self._capture(self._calls)
        return _replay_seconds(self._graph) / self._calls

    def _capture(self, calls: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for _ in range(calls):
                self._call()
        finally:
            graph.capture_end()
        return graph


def _calls_in_a_sample(seconds_a_call: float) -> int:
    return min(max(int(_GRAPH_SECONDS / seconds_a_call), 1), _MOST_CALLS_IN_A_GRAPH)


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # Warms the cache after the others' turns, and keeps the GPU busy while the rest is queued.
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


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
        _wait(self._on_gpu)

    def first_call(self) -> float:
        before = convtune.stats().tuning_seconds
        self._winner = "pytorch"
        started = time.perf_counter()
        self._call()
        _wait(self._on_gpu)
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
        self._timer = CallTimer(self._call, self._on_gpu)
        return self._timer.host_seconds()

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


def _wait(on_gpu: bool) -> None:
    if on_gpu:
        torch.cuda.synchronize()


def _is_memory_tight() -> bool:
    """Three processes share the GPU, and none can free the others' caches."""
    device = torch.cuda.current_device()
    return bool(
        torch.cuda.memory_reserved() > torch.cuda.get_device_properties(device).total_memory / 6
    )
