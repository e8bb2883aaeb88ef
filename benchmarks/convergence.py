"""Trains a small residual network on scikit-learn's digits, eagerly and through the backend.

    pip install scikit-learn
    python benchmarks/convergence.py [--bfloat16] [--seeds 3 --epochs 15]
    python benchmarks/convergence.py --device cpu

For each seed, both sides start from the same weights and see the same batches. A fifth of the
1,797 images is held out, and accuracy on those is measured eagerly, in eval mode, so it depends on
the running statistics too. The script fails if the two mean accuracies are over a point apart.
"""

import copy
import statistics
import sys
from argparse import Namespace

import torch
import torch.nn.functional as F
from harness.output import Output, parser_for, positive
from torch import nn

import convtune
from convtune.integrations.torch.graph.inductor import backend

BATCH, WIDTH = 64, 32
LARGEST_GAP = 0.01

Images = tuple[torch.Tensor, torch.Tensor]  # With their labels.


class Residual(nn.Module):
    def __init__(self, norm: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        first, second = (nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(2))
        self.branch = nn.Sequential(first, norm, activation, second)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(x + self.branch(x))


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, WIDTH, 3, padding=1, bias=False),
        nn.BatchNorm2d(WIDTH),
        nn.ReLU(),
        Residual(nn.GroupNorm(8, WIDTH), nn.SiLU()),
        nn.Conv2d(WIDTH, WIDTH, 3, stride=2, padding=1),
        Residual(nn.BatchNorm2d(WIDTH), nn.ReLU()),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(WIDTH, 10),
    )


def digits(device: str) -> tuple[Images, Images]:
    """Those to train on, and those that are held out."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32, device=device)[:, None] / 16
    labels = torch.tensor(data.target, device=device)
    is_held_out = torch.arange(len(labels), device=device) % 5 == 0
    return (images[~is_held_out], labels[~is_held_out]), (images[is_held_out], labels[is_held_out])


def train(model: nn.Module, data: Images, seed: int, options: Namespace) -> float:
    """Returns the last epoch's mean loss."""
    (images, labels), shuffler = data, torch.Generator().manual_seed(seed)
    steps = len(labels) // BATCH
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, options.epochs * steps)
    for _ in range(options.epochs):
        losses = []
        for batch in torch.randperm(len(labels), generator=shuffler).split(BATCH)[:steps]:
            with torch.autocast(options.device, torch.bfloat16, enabled=options.bfloat16):
                loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    return statistics.mean(losses)


@torch.no_grad()
def accuracy_of(model: nn.Module, data: Images) -> float:
    images, labels = data
    return (model.eval()(images).argmax(1) == labels).double().mean().item()


def main(options: Namespace) -> int:
    output, (training, held_out) = Output(options), digits(options.device)
    accuracies = {"eager": [], "convtune": []}
    for seed in range(options.seed, options.seed + options.seeds):
        torch.manual_seed(seed)
        start = network().to(options.device)
        for side, own in accuracies.items():
            model = copy.deepcopy(start)
            run = model if side == "eager" else torch.compile(model, backend=backend)
            loss, accuracy = train(run, training, seed, options), accuracy_of(model, held_out)
            own.append(accuracy)
            text = f"seed {seed}, {side}: loss {loss:.5f}, accuracy {accuracy:.2%}"
            output.emit("run", text, seed=seed, side=side, loss=loss, accuracy=accuracy)
    means = {side: statistics.mean(own) for side, own in accuracies.items()}
    text = "mean accuracy: eager {eager:.2%}, convtune {convtune:.2%}".format(**means)
    tuned = convtune.stats().problems_tuned
    output.emit("summary", f"{text}; {tuned} problems tuned", problems_tuned=tuned, **means)
    if not abs(means["eager"] - means["convtune"]) <= LARGEST_GAP:
        output.fail(f"the mean accuracies must be within {LARGEST_GAP:.0%}")
    return int(output.failures > 0)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=positive, default=3, help="how many, counted from --seed")
    parser.add_argument("--epochs", type=positive, default=15)
    parser.add_argument("--bfloat16", action="store_true", help="train under autocast")
    sys.exit(main(parser.parse_args()))
