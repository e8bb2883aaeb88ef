"""The device, as a contender's process sees it. On a CPU, its memory counts as 0."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import torch


class Device:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.is_gpu = name == "cuda"
        # The driver and NVRTC keep binaries of their own, which would warm a cold start.
        os.environ["CUDA_CACHE_PATH"] = f"{folder}-cuda"

    def describe(self) -> dict[str, object]:
        return {
            "device": torch.cuda.get_device_name() if self.is_gpu else "cpu",
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
        }

    def wait(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()

    def seconds(self, run: Callable[[], object], repeats: int) -> float:
        """Wall time a run, from an idle device to an idle device."""
        started = time.perf_counter()
        for _ in range(repeats):
            run()
        self.wait()
        return (time.perf_counter() - started) / repeats

    def leave_default_stream(self) -> None:
        """For good: a capture fails if autograd has anything to do on the default stream."""
        torch.cuda.set_stream(torch.cuda.Stream())

    def captured(self, run: Callable[[], object]) -> Callable[[], None]:
        """Replays `run`, which has run before on the current stream."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            run()
        return graph.replay

    def release(self) -> None:
        if self.is_gpu:
            torch.cuda.empty_cache()

    def reset_peak(self) -> None:
        if self.is_gpu:
            torch.cuda.reset_peak_memory_stats()

    def memory(self) -> dict[str, int]:
        """In bytes. `in_use` is of all processes, and includes contexts and loaded kernels."""
        free, total = torch.cuda.mem_get_info() if self.is_gpu else (0, 0)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {
            "reserved": torch.cuda.memory_reserved() if self.is_gpu else 0,
            "peak": torch.cuda.max_memory_allocated() if self.is_gpu else 0,
            "in_use": total - free,
            "total": total,
            "host": pages * os.sysconf("SC_PAGE_SIZE"),
        }
