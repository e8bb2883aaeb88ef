"""Host time of one small cuDNN convolution, from plain PyTorch and from each launcher.

python benchmarks/host_time.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import convtune

CALLS = 50


def microseconds(call: Callable[[], object]) -> float:
    call()
    samples = []
    for _ in range(40):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(CALLS):
            call()
        samples.append((time.perf_counter() - started) / CALLS)
    return statistics.median(samples) * 1e6


def main() -> None:
    x, w = (
        torch.randn(shape, device="cuda", dtype=torch.float16).to(memory_format=torch.channels_last)
        for shape in ((1, 256, 14, 14), (256, 256, 3, 3))
    )
    print(f"PyTorch: {microseconds(lambda: F.conv2d(x, w, padding=1)):.1f} us")
    with tempfile.TemporaryDirectory() as store:
        problem = convtune.Problem(
            x.shape, w.shape, padding=1, dtype=x.dtype, layout="channels_last"
        )
        print("winner:", convtune.tune(problem, cache_dir=store, launcher="python").best.chain)
        for launcher in ("python", "native"):
            with convtune.enabled(cache_dir=store, launcher=launcher):
                print(f"{launcher}: {microseconds(lambda: F.conv2d(x, w, padding=1)):.1f} us")


if __name__ == "__main__":
    main()
