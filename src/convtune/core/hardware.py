"""What a device is, and the least time in which it could run a problem."""

import functools
import math
import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from convtune.core.errors import InvalidProblem
from convtune.core.problem import Problem

_GPU_LAUNCH_SECONDS = 2e-6

# Per multiprocessor and clock, from NVIDIA's architecture papers: float32 operations, and dense
# float16 tensor-core operations that accumulate in float32.
_GPU_RATES = {
    (6, 0): (128, 0),
    (6, 1): (256, 0),
    (7, 0): (128, 1024),
    (8, 0): (128, 2048),
    (8, 6): (256, 1024),
    (9, 0): (256, 4096),
    (10, 0): (256, 8192),
    (12, 0): (256, 1024),
}
# Large products and copies sustain about this much of the rates at the highest clock.
_TENSOR_SUSTAINED = 0.74
_MEMORY_SUSTAINED = 0.9
_MEASURED_ON = (9, 0)
_BURST = 1.05  # By how much a trial there, which is short, can outrun the sustained rate.
# No multiprocessor takes more bytes a clock from the L2 cache. A quarter of that is what an H200
# gets from its memory, so the estimates that were fitted there assume as much.
_CACHE_BYTES_A_CLOCK = 64
_CACHE_SUSTAINED = 0.25


@dataclass(frozen=True, slots=True)
class Hardware:
    """Rates are estimates from the device's properties, in operations or bytes a second."""

    name: str
    capability: tuple[int, int]
    processors: int
    scalar_rate: float
    tensor_rate: float
    bandwidth: float
    launch_seconds: float
    shared_memory: int = 0  # The most that one block can have.
    cache_bytes: int = 0  # Of the L2 cache.
    cache_bandwidth: float = math.inf  # At its peak. `bandwidth` is that of the memory.
    headroom: float = 1.0  # By how much arithmetic may outrun its estimated rate.

    def rate(self, problem: Problem) -> float:
        if problem.dtype.itemsize <= 2:
            return max(self.tensor_rate, self.scalar_rate) * 2 / problem.dtype.itemsize
        return max(self.tensor_rate / 2, self.scalar_rate) if problem.tf32 else self.scalar_rate

    def floor(self, problem: Problem) -> float:
        """Seconds that no trial beats, although it finds its operands in the cache.

        Only FFT and Winograd can, with fewer operations.
        """
        computing = problem.operations / self.rate(problem) / self.headroom
        moving = self._moving_seconds(problem.bytes_touched, self.cache_bandwidth)
        return max(computing, moving, self.launch_seconds / 2)  # Launches overlap.

    def roofline(self, problem: Problem) -> float:
        """max(operations / rate, bytes / bandwidth, one launch), in seconds."""
        computing = problem.operations / self.rate(problem)
        return max(computing, problem.bytes_touched / self.bandwidth, self.launch_seconds)

    def warm(self, problem: Problem) -> Self:
        """For estimating a trial's time: with the bandwidth that a warm cache gives the problem."""
        size = problem.bytes_touched
        seconds = self._moving_seconds(size, _CACHE_SUSTAINED * self.cache_bandwidth)
        gains = self.cache_bytes and 0 < seconds < size / self.bandwidth
        return replace(self, bandwidth=size / seconds) if gains else self

    def _moving_seconds(self, size: int, cache_bandwidth: float) -> float:
        """All of it passes through the cache, and what the cache cannot hold comes from memory."""
        return max(size / cache_bandwidth, (size - self.cache_bytes) / self.bandwidth)


def hardware_of(device: torch.device) -> Hardware:
    return _gpu(device.index) if device.type == "cuda" else _cpu(torch.get_num_threads())


def model_of(device: torch.device) -> tuple[str, int]:
    """The name and the processor count. Unlike `hardware_of`, it makes no context on a GPU."""
    if device.type != "cuda":
        cpu = hardware_of(device)
        return cpu.name, cpu.processors
    gpu = _properties(device.index)
    return gpu.name, gpu.multi_processor_count


@functools.cache
def _properties(index: int) -> Any:
    if index >= (count := torch.cuda.device_count()):
        raise InvalidProblem(f"device cuda:{index} does not exist: PyTorch sees {count} GPUs")
    return torch.cuda.get_device_properties(index)


@functools.cache
def _gpu(index: int) -> Hardware:
    gpu = _properties(index)
    with torch.cuda.device(index):  # PyTorch reads these two from the current device.
        clock, memory_clock = gpu.clock_rate * 1e3, gpu.memory_clock_rate * 1e3
    capability = (gpu.major, gpu.minor)
    known = max((c for c in _GPU_RATES if c <= capability), default=min(_GPU_RATES))
    scalar, tensor = _GPU_RATES[known]
    clocks = gpu.multi_processor_count * clock
    # Memory moves a bus's width on both edges of its clock.
    bandwidth = 2 * memory_clock * gpu.memory_bus_width / 8
    return Hardware(
        name=gpu.name,
        capability=capability,
        processors=gpu.multi_processor_count,
        scalar_rate=scalar * clocks,
        tensor_rate=tensor * clocks * _TENSOR_SUSTAINED,
        bandwidth=bandwidth * _MEMORY_SUSTAINED or math.inf,
        launch_seconds=_GPU_LAUNCH_SECONDS,
        shared_memory=getattr(gpu, "shared_memory_per_block_optin", 0),  # Not under ROCm.
        cache_bytes=gpu.L2_cache_size,
        cache_bandwidth=_CACHE_BYTES_A_CLOCK * clocks,
        headroom=_BURST if capability == _MEASURED_ON else 1 / _TENSOR_SUSTAINED,
    )


@functools.cache
def _cpu(threads: int) -> Hardware:
    """Generous rates: two fused multiply-add units a core at 4 GHz, fed from a shared cache."""
    vectors = torch.backends.cpu.get_cpu_capability()
    lanes = {"AVX512": 16, "AVX2": 8}.get(vectors, 4)
    scalar_rate = threads * lanes * 4 * 4e9
    name = f"{_cpu_model()} ({vectors})"
    return Hardware(name, (0, 0), threads, scalar_rate, 2 * scalar_rate, threads * 40e9, 0.0)


def _cpu_model() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, platform.processor() or platform.machine())
