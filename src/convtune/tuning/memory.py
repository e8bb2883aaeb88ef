"""Whether a device has the memory for trials, beside the program that fills it.

A process that runs out of the CPU's memory is killed, where a GPU only raises an error. So a search
on a CPU keeps within three times the memory of the call itself, and asks Linux what is left.
"""

import contextlib
import ctypes
import math
import mmap
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch

from convtune.backends.base import Limits
from convtune.core import torch_internals
from convtune.core.arithmetic import round_up
from convtune.core.decision import Trial
from convtune.core.errors import NoAlgorithmWorked
from convtune.core.problem import Problem

_MARGIN = 256 << 20  # For the kernels that get loaded, which PyTorch's allocator does not see.
_MOST_FOR_COMPARING = 512 << 20
_CPU_MARGIN = 64 << 20  # For generated code, and what the C allocator keeps.
_CPU_PEAKS = 3  # The most that a search adds, in units of the call's own peak.

_ALWAYS_AFFORDABLE = 32 << 20
INNER_SEARCH = 5  # Times the outer operands' bytes: a form's copies, and their own search.

_ROOT = Path("/")
# For cgroup versions 2 and 1: the mount, the limits, the usage, and the prefix in memory.stat.
_UNIFIED = ("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", "")
_LEGACY = ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")


@dataclass(frozen=True)
class Room:
    """`spare` is what was left for candidates' workspace."""

    device: torch.device
    spare: float = 0
    total: float = math.inf

    def was_short(self, trials: Sequence[Trial], workspace_limit: int) -> bool:
        """A candidate that runs out of memory with the whole limit to spare always will."""
        kinds = {trial.failure.kind for trial in trials if trial.failure is not None}
        if self.device.type != "cuda":  # Its memory is shared with every other process.
            return "memory" in kinds
        if "memory" in kinds and self.spare < min(workspace_limit, self.total / 2):
            return True
        # A library that cannot load a kernel does not always say why.
        return "error" in kinds and _free(self.device) < _MARGIN // 4


@contextlib.contextmanager
def for_trials(problem: Problem) -> Iterator[Room]:
    """Raises OutOfMemoryError, without having allocated anything, if there is too little."""
    result = math.prod(problem.shapes[2]) * problem.dtype.itemsize
    if (device := problem.device).type != "cuda":
        # Linux grants what it does not have and then kills the process, so this errs on the
        # safe side: PyTorch's call may copy all three tensors, beside its result.
        needed = _CPU_PEAKS * (problem.bytes_moved + result)
        yield Room(device, _spare(problem, needed, host_available() - _CPU_MARGIN))
        return
    if torch.cuda.get_allocator_backend() == "pluggable":
        raise NoAlgorithmWorked(
            f"Trials of {problem} need the allocator's statistics, and a pluggable one has none"
        )
    needed = problem.bytes_moved + result + min(2 * result, _MOST_FOR_COMPARING)
    free, total = _free_and_total(device)
    allocated, reserved, _ = _held(device)
    # Without a limit, cudaMallocAsync gives a huge fraction.
    allowed = int(min(torch.cuda.get_per_process_memory_fraction(device), 1) * total)
    spare = _spare(problem, needed, min(free + reserved - _MARGIN, allowed) - allocated)
    if free < _MARGIN:
        _release_cache()
    blocks = _held(device).blocks
    try:
        yield Room(device, spare, total)
    finally:
        # Or the program's next tensors would split the trials' blocks, and pin them. Under a
        # limit, the trials' blocks may have taken the place of the program's, and be no larger.
        after = _held(device)
        if after.blocks != blocks and min(_free(device), allowed - after.reserved) < allowed // 4:
            _release_cache()


def _spare(problem: Problem, needed: int, available: float) -> float:
    if available < needed:
        raise torch.OutOfMemoryError(
            f"Trials of {problem} need {needed >> 20} MiB, and {int(max(available, 0)) >> 20} MiB "
            "can be spared"
        )
    return available - needed


def _free(device: torch.device) -> int:
    return _free_and_total(device)[0]


def _free_and_total(device: torch.device) -> tuple[int, int]:
    free, total = torch.cuda.mem_get_info(device)
    # An integrated GPU shares the host's memory, and CUDA counts the page cache as used.
    is_integrated = torch.cuda.get_device_properties(device).is_integrated
    if is_integrated and (on_host := on_machine()) < math.inf:
        return min(int(on_host), total), total
    return free, total


class _Held(NamedTuple):
    allocated: int
    reserved: int
    blocks: dict[str, int]  # Counters of the reserved bytes. The native allocator's include sums.


def _held(device: torch.device) -> _Held:
    counters = torch.cuda.memory_stats_as_nested_dict(device)
    allocated, reserved = (
        counters.get(name, {}).get("all", {}) for name in ("allocated_bytes", "reserved_bytes")
    )
    return _Held(allocated.get("current", 0), reserved.get("current", 0), dict(reserved))


def _release_cache() -> None:
    if not torch_internals.is_warming_up_for_a_graph():
        torch.cuda.empty_cache()


def spare_bytes(problem: Problem, limits: Limits) -> float:
    """What is left for a candidate's workspace."""
    if problem.device.type != "cpu" or limits.effort == "thorough":
        return math.inf
    # Beside the operands: two results to compare with, and a probe's masks.
    results = math.prod(problem.shapes[2]) * (2 * problem.dtype.itemsize + 2)
    allowed = max(3 * problem.bytes_moved, _ALWAYS_AFFORDABLE)
    return max(allowed - problem.bytes_moved - results, 0)


def is_tight(problem: Problem) -> bool:
    return problem.device.type == "cpu" and INNER_SEARCH * problem.bytes_moved > _ALWAYS_AFFORDABLE


def release_freed(problem: Problem) -> None:
    """glibc keeps the temporaries of earlier runs, and seldom fits the next ones into them."""
    if is_tight(problem) and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_unused(problem: Problem, result: torch.Tensor) -> None:
    """Gives the pages back while a plan makes its own result. They return as zeros when touched."""
    if is_tight(problem) and platform.libc_ver()[0] == "glibc":
        start = round_up(result.data_ptr(), mmap.PAGESIZE)
        length = (result.data_ptr() + result.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        span = ctypes.c_void_p(start), ctypes.c_size_t(max(length, 0))
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def host_available() -> float:
    """Bytes, or infinity where the system does not say. The page cache gives way, so it is free."""
    return min([on_machine(), *_left_in_cgroups(), *_left_under_rlimits()])


def on_machine() -> float:
    return 1024 * _number(_read("proc/meminfo"), "MemAvailable:", math.inf)


def _left_in_cgroups() -> Iterator[float]:
    """A limit on any ancestor holds too. In a container, the mount's root is its own group."""
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):/(.*)$", _read("proc/self/cgroup")):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limits, usage, prefix = _LEGACY if controllers else _UNIFIED
        for group in (PurePosixPath(path), *PurePosixPath(path).parents):
            limit = min(_number(_read(mount, group, name), "", math.inf) for name in limits)
            if limit < 1 << 62:  # Version 1 writes "no limit" as a huge number.
                counters = _read(mount, group, "memory.stat")
                lists = ("active_file", "inactive_file")
                cache = sum(_number(counters, prefix + name, 0) for name in lists)
                yield limit - _number(_read(mount, group, usage), "", 0) + cache


def _left_under_rlimits() -> Iterator[float]:
    limits = _read("proc/self/limits")
    for name, counter in (("Max address space", "VmSize:"), ("Max data size", "VmData:")):
        if (limit := _number(limits, name, math.inf)) < math.inf:
            yield limit - 1024 * _number(_read("proc/self/status"), counter, 0)


def _read(*parts: str | PurePosixPath) -> str:
    try:
        return _ROOT.joinpath(*parts).read_text(errors="replace")
    except OSError:
        return ""


def _number(text: str, label: str, default: float) -> float:
    """The one that follows the label at the start of a line."""
    found = re.search(rf"(?m)^{label}[ \t]*(\d+)", text)
    return int(found[1]) if found else default
