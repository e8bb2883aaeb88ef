"""What models.py times: a training step, or one inference."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from networks import Network
from torch.nn.utils import parametrize

_OPTIMIZERS = {"SGD": {"lr": 0.01, "momentum": 0.9}, "AdamW": {"lr": 2e-4}}


class Training:
    """Forward and loss under bfloat16 autocast, backward, optimizer. One batch serves them all."""

    def __init__(self, network: Network, model: torch.nn.Module, inputs: torch.Tensor) -> None:
        self.model: Callable = model
        self._inputs, self._classes = inputs, network.classes
        kind = getattr(torch.optim, network.optimizer)
        self._optimizer = kind(model.parameters(), **_OPTIMIZERS[network.optimizer])
        self._target: torch.Tensor | None = None

    def forward(self, model: Callable) -> torch.Tensor:
        with torch.autocast(self._inputs.device.type, torch.bfloat16):
            out = model(self._inputs)
            if self._target is None:
                self._target = self._target_for(out)
            return (F.cross_entropy if self._classes else F.l1_loss)(out, self._target)

    def __call__(self) -> torch.Tensor:
        loss = self.forward(self.model)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def _target_for(self, out: torch.Tensor) -> torch.Tensor:
        drawn = {"device": out.device, "generator": torch.Generator(out.device).manual_seed(0)}
        if self._classes:
            return torch.randint(self._classes, (len(out), *out.shape[2:]), **drawn)
        return torch.rand(out.shape, **drawn) - 0.5


class Inference:
    """Weights are in bfloat16, as autocast's host time would hide some of convtune's."""

    def __init__(self, network: Network, model: torch.nn.Module, inputs: torch.Tensor) -> None:
        for module in list(model.modules()):
            if parametrize.is_parametrized(module, "weight"):
                parametrize.remove_parametrizations(module, "weight")
        self.model: Callable = model.eval().bfloat16()
        self._inputs = inputs.bfloat16()

    def forward(self, model: Callable) -> torch.Tensor:
        with torch.inference_mode():
            return model(self._inputs)

    def __call__(self) -> torch.Tensor:
        out = self.forward(self.model)
        if out.is_cuda:
            torch.cuda.synchronize()  # A caller waits for each answer.
        return out
