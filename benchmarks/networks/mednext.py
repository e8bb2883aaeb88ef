"""A 3-D network in the manner of MedNeXt-S, with 5x5x5 depthwise filters."""

import torch
import torch.nn.functional as F
from torch import nn

_WIDTHS = (32, 64, 128, 256)  # The bottleneck has twice the last.


def _branch(kind: type[nn.Module], inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        kind(inputs, inputs, 5, stride, 2, groups=inputs),
        nn.GroupNorm(inputs, inputs),
        nn.Conv3d(inputs, 2 * inputs, 1),
        nn.GELU(),
        nn.Conv3d(2 * inputs, outputs, 1),
    )


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = _branch(nn.Conv3d, width, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.branch(x)


class _Resample(nn.Module):
    def __init__(self, kind: type[nn.Module], inputs: int, outputs: int) -> None:
        super().__init__()
        self.branch = _branch(kind, inputs, outputs, 2)
        self.shortcut = kind(inputs, outputs, 1, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.shortcut(x)


def _stage(width: int) -> nn.Sequential:
    return nn.Sequential(_Block(width), _Block(width))


class MedNeXt(nn.Module):
    def __init__(self, inputs: int = 1, classes: int = 3) -> None:
        super().__init__()
        self.stem = nn.Conv3d(inputs, _WIDTHS[0], 1)
        self.encoder = nn.ModuleList(map(_stage, _WIDTHS))
        self.down = nn.ModuleList(_Resample(nn.Conv3d, w, 2 * w) for w in _WIDTHS)
        self.bottleneck = _stage(2 * _WIDTHS[-1])
        self.up = nn.ModuleList(_Resample(nn.ConvTranspose3d, 2 * w, w) for w in _WIDTHS[::-1])
        self.decoder = nn.ModuleList(map(_stage, _WIDTHS[::-1]))
        self.head = nn.ConvTranspose3d(_WIDTHS[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skips = self.stem(x), []
        for stage, down in zip(self.encoder, self.down, strict=True):
            skips.append(stage(x))
            x = down(skips[-1])
        x = self.bottleneck(x)
        for up, stage in zip(self.up, self.decoder, strict=True):
            x = stage(F.pad(up(x), (1, 0) * 3) + skips.pop())  # Size n has become 2n - 1.
        return self.head(x)
