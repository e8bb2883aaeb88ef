"""Two convolutions, to try the benchmark itself in seconds."""

from torch import nn


class Toy(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU(), nn.Conv2d(8, 8, 1))
