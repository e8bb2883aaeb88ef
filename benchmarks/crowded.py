"""Tuning on a crowded GPU: one that is nearly full, and one that another process keeps busy.

    python benchmarks/crowded.py full [--share 0.95]
    python benchmarks/crowded.py busy [--sample 6]

`full` trains torchvision's ResNet-18 from an empty store, beside a tensor so large that plain
PyTorch's step fills that share of the device. `busy` tunes suite problems beside a process that
multiplies matrices, and compares each winner with that of a quiet device, on the quiet one's clock.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import torch

import convtune
from convtune.formats.selection import Selection
from convtune.formats.workloads import read_workload
from convtune.store.folder import Store


def full(options: argparse.Namespace, store: Path) -> None:
    import torchvision

    model = torchvision.models.resnet18().cuda()
    images = torch.randn(256, 3, 224, 224, device="cuda")

    def step() -> float:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(images).float().square().mean()
        loss.backward()
        return loss.item()

    def used() -> float:
        free, total = torch.cuda.mem_get_info()
        return 1 - free / total

    step()
    size = (options.share - used()) * torch.cuda.mem_get_info()[1]
    ballast = torch.empty(int(size), dtype=torch.uint8, device="cuda")
    print(f"PyTorch: loss {step():.5f}, with {used():.1%} of the device in use", flush=True)
    with convtune.enabled(cache_dir=store):
        for _ in range(4):
            print(f"convtune: loss {step():.5f}, {used():.1%}; {convtune.stats()}", flush=True)
    print(f"{Store(store).count()} decisions stored, beside {ballast.nbytes >> 30} GiB of ballast")


def keep_busy(is_running, should_stop) -> None:
    matrix = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    while not should_stop.is_set():
        for _ in range(50):
            matrix @ matrix
        torch.cuda.synchronize()
        is_running.set()


def busy(options: argparse.Namespace, store: Path) -> None:
    entries = Selection().entries(read_workload("suite"), "cuda")
    problems = [
        each.problem for each in random.Random(options.seed).sample(entries, options.sample)
    ]
    quiet = [convtune.tune(problem, cache_dir=store / "quiet") for problem in problems]
    (store / "busy").mkdir()
    (store / "busy" / "kernels").symlink_to(store / "quiet" / "kernels")
    context = multiprocessing.get_context("spawn")
    is_running, should_stop = context.Event(), context.Event()
    context.Process(target=keep_busy, args=(is_running, should_stop), daemon=True).start()
    is_running.wait()
    for calm in quiet:
        started = time.perf_counter()
        crowded = convtune.tune(calm.problem, cache_dir=store / "busy")
        costs = {trial.chain: trial.cost for trial in calm.trials}
        cost = costs.get(crowded.best.chain)
        verdict = f"{cost / calm.best.cost:.2f}x the best" if cost else "was not tried when quiet"
        print(
            f"{calm.problem}: its winner {verdict}; measured {crowded.best.cost * 1e6:.1f} us "
            f"against {calm.best.cost * 1e6:.1f} us, in {time.perf_counter() - started:.1f} s; "
            f"caveat: {crowded.caveat}",
            flush=True,
        )
    should_stop.set()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("crowd", choices=["full", "busy"])
    parser.add_argument("--share", type=float, default=0.95)
    parser.add_argument("--sample", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"full": full, "busy": busy}[given.crowd](given, Path(folder))
