"""The generator of HiFi-GAN V1, with the weight normalisation that it trains with."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

_RATES = (8, 8, 2, 2)
_SIZES = (3, 7, 11)
_DILATIONS = (1, 3, 5)
_SLOPE = 0.1


def _conv(inputs: int, outputs: int, size: int, dilation: int = 1) -> nn.Conv1d:
    return nn.Conv1d(inputs, outputs, size, padding=size // 2 * dilation, dilation=dilation)


class _Residual(nn.Module):
    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.dilated = nn.ModuleList(_conv(width, width, size, each) for each in _DILATIONS)
        self.plain = nn.ModuleList(_conv(width, width, size) for _ in _DILATIONS)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for dilated, plain in zip(self.dilated, self.plain, strict=True):
            x = x + plain(F.leaky_relu(dilated(F.leaky_relu(x, _SLOPE)), _SLOPE))
        return x


class Generator(nn.Module):
    def __init__(self, mels: int = 80, width: int = 512) -> None:
        super().__init__()
        self.stem = _conv(mels, width, 7)
        self.up, self.stages = nn.ModuleList(), nn.ModuleList()
        for rate in _RATES:
            width //= 2
            self.up.append(nn.ConvTranspose1d(2 * width, width, 2 * rate, rate, rate // 2))
            self.stages.append(nn.ModuleList(_Residual(width, size) for size in _SIZES))
        self.head = _conv(width, 1, 7)
        for module in list(self.modules()):
            if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
                weight_norm(module)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        for up, (first, *others) in zip(self.up, self.stages, strict=True):
            x = up(F.leaky_relu(x, _SLOPE))
            total = first(x)
            for block in others:
                total = total + block(x)
            x = total / len(_SIZES)
        return torch.tanh(self.head(F.leaky_relu(x)))
