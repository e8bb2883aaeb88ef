"""What models.py times: a training step, or one inference."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from networks import Network

_OPTIMIZERS = {"SGD": {"lr": 0.01, "momentum": 0.9}, "AdamW": {"lr": 2e-4}}


class Step:
    """Inference. `compute` leaves the weights alone, and can be captured in a CUDA graph."""

    def __init__(self, model: torch.nn.Module, inputs: list[torch.Tensor]) -> None:
        self.model: Callable = model
        self.inputs = inputs

    def forward(self, model: Callable) -> torch.Tensor:
        return model(*self.inputs)

    def compute(self) -> torch.Tensor:
        return self.forward(self.model)

    def finish(self) -> None:
        pass

    def release(self) -> None:
        """Frees what `compute` has left behind."""

    def results(self) -> list[torch.Tensor]:
        """What is compared with float32."""
        return [self.compute()]

    def __call__(self) -> torch.Tensor:
        result = self.compute()
        self.finish()
        return result


class Awaited(Step):
    """Inference for a caller who waits for each answer."""

    def forward(self, model: Callable) -> torch.Tensor:
        with torch.inference_mode():
            return model(*self.inputs)

    def finish(self) -> None:
        if self.inputs[0].is_cuda:
            torch.cuda.synchronize()


class Training(Step):
    """Forward and loss under bfloat16 autocast, backward, optimizer. One batch serves them all."""

    def __init__(
        self, model: torch.nn.Module, inputs: list[torch.Tensor], network: Network, autocast: bool
    ) -> None:
        super().__init__(model, inputs)
        self._loss, self._autocast = network.loss, autocast
        self._parameters = list(model.parameters())
        kind = getattr(torch.optim, network.optimizer)
        self._optimizer = kind(self._parameters, **_OPTIMIZERS[network.optimizer])
        self._target: torch.Tensor | None = None

    def forward(self, model: Callable) -> torch.Tensor:
        with torch.autocast(self.inputs[0].device.type, torch.bfloat16, enabled=self._autocast):
            out = model(*self.inputs)
            if self._target is None:
                self._target = self._target_for(out)
            return getattr(F, self._loss)(out, self._target)

    def compute(self) -> torch.Tensor:
        self.release()
        loss = self.forward(self.model)
        loss.backward()
        return loss.detach()

    def finish(self) -> None:
        self._optimizer.step()

    def release(self) -> None:
        self._optimizer.zero_grad()

    def results(self) -> list[torch.Tensor]:
        """Each filter's and matrix's gradient, and those of all vectors as one.

        A bias ahead of a norm has the gradient 0, from which no relative distance can be taken.
        """
        self.compute()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        vectors = [each.flatten() for each in gradients if each.dim() < 2]
        return [each for each in gradients if each.dim() >= 2] + [torch.cat(vectors)]

    def _target_for(self, out: torch.Tensor) -> torch.Tensor:
        drawn = {"device": out.device, "generator": torch.Generator(out.device).manual_seed(0)}
        if self._loss == "cross_entropy":
            return torch.randint(out.shape[1], (len(out), *out.shape[2:]), **drawn)
        return torch.rand(out.shape, **drawn) - 0.5
