"""A 3-D U-Net in the manner of nnU-Net."""

import itertools

import torch
from torch import nn

_WIDTHS = (32, 64, 128, 256, 320, 320)


def _stage(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    layers = []
    for channels, step in ((inputs, stride), (outputs, 1)):
        layers += [
            nn.Conv3d(channels, outputs, 3, step, 1),
            nn.InstanceNorm3d(outputs, affine=True),
            nn.LeakyReLU(inplace=True),
        ]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, inputs: int = 4, classes: int = 3) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(_WIDTHS))
        self.stem = _stage(inputs, _WIDTHS[0])
        self.down = nn.ModuleList(_stage(fine, coarse, 2) for fine, coarse in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose3d(c, fine, 2, 2) for fine, c in reversed(pairs))
        self.merge = nn.ModuleList(_stage(2 * fine, fine) for fine, _ in reversed(pairs))
        self.head = nn.Conv3d(_WIDTHS[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def dynunet() -> nn.Module:
    """nnU-Net's network, as MONAI has it."""
    from monai.networks.nets import DynUNet

    strides = [1] + [2] * (len(_WIDTHS) - 1)
    return DynUNet(
        spatial_dims=3,
        in_channels=4,
        out_channels=3,
        kernel_size=[3] * len(_WIDTHS),
        strides=strides,
        upsample_kernel_size=strides[1:],
        filters=_WIDTHS,
    )
