"""Two ways to time a call: replayed back to back, or as it runs inside a model.

A replay finds its operands in the L2 cache, and convtune's kernels then also set themselves up
while the call before ends. A model's layers get neither.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable

import torch

from convtune.backends.base import Operands
from convtune.core import torch_internals
from convtune.core.errors import ConvtuneError
from convtune.core.hardware import hardware_of
from convtune.core.layouts import MAX_ALIGNMENT
from convtune.core.problem import Problem

Call = Callable[[], object]

_GRAPH_SECONDS = 1e-3  # Long enough to hide the launch of the graph itself.
_MOST_CALLS_IN_A_GRAPH = 32
_HOST_CALLS = 12  # So few that the launch queue never fills up and makes the host wait.
_HOST_DEVICE_SECONDS = 10e-3
_SPIN_SECONDS = 0.02  # OpenMP threads of the contender before keep their cores busy this long.

_CACHE_SIZES = 3  # Move between two uses of an operand. A cache does not evict strictly in order.
_CPU_CACHE_BYTES = 32 << 20  # Assumed, for the last level.
_MOST_COPIES = 128
_MOST_BYTES = 1 << 30  # Of all copies together.
_BASELINE_SAMPLES = 3
_WAIT_CYCLES = (1 << 21, 1 << 23, 1 << 25)  # About 1, 4 and 16 ms.


class CallTimer:
    """Times a call that has run before. On a GPU, the current stream must not be the default."""

    def __init__(self, call: Call, on_gpu: bool) -> None:
        self._call, self._on_gpu = call, on_gpu
        self._graph: torch.cuda.CUDAGraph | None = None
        time.sleep(0 if on_gpu else _SPIN_SECONDS)
        wait(on_gpu)
        started = time.perf_counter()
        call()
        wait(on_gpu)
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
            wait(self._on_gpu)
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
        def run() -> None:
            for _ in range(calls):
                self._call()

        return _capture(run)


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


def rotation_size(problem: Problem, cache_bytes: int) -> tuple[int, int]:
    """How many sets of operands take turns, and by how many bytes they fall short of evicting."""
    wanted = _CACHE_SIZES * cache_bytes
    copies = math.ceil(wanted / problem.bytes_touched)
    copies = max(min(copies, _MOST_COPIES, _MOST_BYTES // problem.bytes_moved), 1)
    return copies, max(wanted - copies * problem.bytes_touched, 0)


def copy_inputs(operands: Operands) -> Operands:
    """With the same strides and alignment, so that it is the same problem."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        offset = tensor.data_ptr() % MAX_ALIGNMENT // tensor.dtype.itemsize
        memory = tensor.new_empty(offset + tensor.numel())
        return memory.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)

    bias = None if operands.bias is None else copy(operands.bias)
    return operands._replace(a=copy(operands.a), b=copy(operands.b), bias=bias)


class InModelTimer:
    """Calls rotate over copies of the operands, each behind a small kernel of PyTorch's.

    A call's time is what it adds to a run of those separators alone, so it includes the gap that
    its launch leaves. On a GPU, the current stream must not be the default.
    """

    def __init__(
        self, problem: Problem, operands: Operands, call_on: Callable[[Operands], Call]
    ) -> None:
        self._on_gpu = problem.device.type == "cuda"
        cache_bytes = hardware_of(problem.device).cache_bytes or _CPU_CACHE_BYTES
        copies, missing = rotation_size(problem, cache_bytes)
        calls = [call_on(operands), *(call_on(copy_inputs(operands)) for _ in range(copies - 1))]
        self._calls = calls  # A CUDA graph does not keep their operands alive.
        self._filler = torch.ones(missing // 4, dtype=torch.float32, device=problem.device)
        self._counter = torch.zeros((), dtype=torch.float32, device=problem.device)
        separator = functools.partial(self._counter.add_, 1)

        _rotate(calls, separator, 1)  # Nothing may run for the first time during a capture.
        self._run = self._prepare(calls, separator, 1)
        rounds = max(_calls_in_a_sample(self._seconds(self._run) / copies) // copies, 1)
        if rounds > 1:
            self._run = self._prepare(calls, separator, rounds)
        self._count = rounds * copies
        alone = self._prepare([lambda: None] * copies, separator, rounds)
        # The least, since a sample that was held up would make the call look faster than it is.
        least = min(self._seconds(alone) for _ in range(_BASELINE_SAMPLES))
        self.separator_seconds = least / self._count

    def device_seconds(self) -> float:
        """One sample."""
        both = self._seconds(self._run) / self._count
        if both <= self.separator_seconds:
            raise ConvtuneError(
                f"a call must add time to the kernel before it, but they took {both * 1e6:.2f} us "
                f"together and that kernel {self.separator_seconds * 1e6:.2f} us alone"
            )
        return both - self.separator_seconds

    def _prepare(self, calls: list[Call], separator: Call, rounds: int) -> Call:
        run = functools.partial(_rotate, calls, separator, rounds)
        return _capture(run).replay if self._on_gpu else run

    def _seconds(self, run: Call) -> float:
        if not self._on_gpu:
            time.sleep(_SPIN_SECONDS)
            self._lead_in(run)
            started = time.perf_counter()
            run()
            return time.perf_counter() - started
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for cycles in _WAIT_CYCLES:
            # The separators alone are over before a slow host has queued the next launch.
            torch_internals.keep_gpu_busy(cycles)
            self._lead_in(run)
            start.record()
            run()
            end.record()
            was_queued_in_time = not start.query()
            end.synchronize()
            if was_queued_in_time:
                break
        return float(start.elapsed_time(end)) / 1e3

    def _lead_in(self, run: Call) -> None:
        """Leaves the cache as a long rotation would: the first operands gone, results to write."""
        run()
        if len(self._filler):
            self._filler.sum()


def _capture(run: Call) -> torch.cuda.CUDAGraph:
    """On the current stream. Unlike torch.cuda.graph, it does not empty the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        run()
    finally:
        graph.capture_end()
    return graph


def _rotate(calls: list[Call], separator: Call, rounds: int) -> None:
    # A result that is kept until its call's next turn has memory of its own.
    results: dict[int, object] = {}
    for _ in range(rounds):
        for index, call in enumerate(calls):
            results.pop(index, None)
            separator()
            results[index] = call()


def wait(on_gpu: bool) -> None:
    if on_gpu:
        torch.cuda.synchronize()
