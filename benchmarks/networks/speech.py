"""wav2vec2's feature encoder, then separable residual blocks: 13 convolutions."""

import torch
from torch import nn

_ENCODER = [(3, 2)] * 4 + [(2, 2)] * 2  # Size and stride, after the first layer.
_BLOCK_SIZES = (15, 31, 31)


class SpeechEncoder(nn.Module):
    def __init__(self, channels: int = 512) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv1d(1, channels, 10, 5, bias=False), nn.GroupNorm(channels, channels), nn.GELU()
        )
        for size, stride in _ENCODER:
            self.encoder.extend(
                [nn.Conv1d(channels, channels, size, stride, bias=False), nn.GELU()]
            )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(channels, channels, size, padding=size // 2, groups=channels, bias=False),
                nn.Conv1d(channels, channels, 1),
                nn.GELU(),
            )
            for size in _BLOCK_SIZES
        )
        for module in self.modules():
            if isinstance(module, nn.Conv1d):  # By default the signal would fade under the biases.
                nn.init.kaiming_normal_(module.weight)

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        x = self.encoder(audio)
        for block in self.blocks:
            x = x + block(x)
        return x
