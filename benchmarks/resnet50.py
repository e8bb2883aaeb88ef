"""Trains ResNet-50 for 20 steps, a process each: PyTorch, its tuner, convtune cold and warm.

Prints how far the losses differ, and what the first step costs. Needs a GPU and torchvision.

    python benchmarks/resnet50.py
"""

import json
import subprocess
import sys
import tempfile
import time

STEPS = 20
BATCH = 128


def train(cache_dir: str, benchmark: bool) -> dict[str, object]:
    import torch
    import torchvision

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = benchmark
    # Rounding grows by orders of magnitude a step through a fresh network's residual branches.
    model = torchvision.models.resnet50(zero_init_residual=True).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    images = torch.randn(BATCH, 3, 224, 224, device="cuda")
    labels = torch.randint(1000, [BATCH], device="cuda")
    torch.cuda.synchronize()

    started = time.perf_counter()
    if cache_dir:
        import convtune

        convtune.enable(cache_dir=cache_dir)
    losses, ends = [], []
    for _ in range(STEPS):
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        ends.append(time.perf_counter() - started)
    return {
        "losses": losses,
        "first_step": ends[0],
        "later_step": (ends[-1] - ends[4]) / (STEPS - 5),
        "trials": convtune.stats().trials if cache_dir else 0,
    }


def in_a_new_process(cache_dir: str = "", benchmark: bool = False) -> dict:
    command = [sys.executable, __file__, cache_dir, str(int(benchmark))]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    with tempfile.TemporaryDirectory() as store:
        runs = {
            "PyTorch": in_a_new_process(),
            "cudnn.benchmark": in_a_new_process(benchmark=True),
            "convtune, cold": in_a_new_process(store),
            "convtune, warm": in_a_new_process(store),
        }
    plain = runs["PyTorch"]["losses"]
    print(f"PyTorch's loss goes from {plain[0]:.4f} to {plain[-1]:.4f}")
    for name, run in runs.items():
        apart = max(
            abs(own - other) / other for own, other in zip(run["losses"], plain, strict=True)
        )
        print(
            f"{name:16} first step {run['first_step']:6.2f} s, "
            f"later {run['later_step'] * 1e3:.1f} ms, "
            f"{run['trials']:5} trials, losses within {apart:.1e} of PyTorch's"
        )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(train(sys.argv[1], sys.argv[2] == "1")))
