"""Changes to a fresh network that let its results be compared between processes and dtypes."""

import torch
from torch import nn


class _FixedDepth(nn.Module):
    """Stochastic depth that drops the same samples in every step. The product stays."""

    def __init__(self, probability: float, batch: int) -> None:
        super().__init__()
        kept = torch.rand(batch, 1, 1, 1) >= probability
        self.register_buffer("factors", kept / (1 - probability))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.factors.to(x.dtype) if self.training else x


def remove_randomness(model: nn.Module, batch: int) -> None:
    """The masks that a step draws depend on the compiler, the layout and the dtype."""
    for module in list(model.modules()):
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, child in list(module.named_children()):
            if type(child).__name__ == "StochasticDepth" and child.p > 0:  # torchvision's.
                setattr(module, name, _FixedDepth(child.p, batch))


@torch.no_grad()
def calm_norms(model: nn.Module) -> None:
    """With few units switched off, a random network magnifies rounding less."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.InstanceNorm3d) and module.affine:
            module.weight.uniform_(0.3, 0.7)
            module.bias.uniform_(0.5, 1)
