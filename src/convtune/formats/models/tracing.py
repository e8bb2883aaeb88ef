"""Lists the convolutions of one forward pass, each under the name of the module that ran it."""

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from convtune.arguments import dtype_name
from convtune.formats.aten import WINDOW, aten_layer
from convtune.formats.findings import Findings, model_dtype


class _Watcher(TorchDispatchMode):
    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings
        self._modules = [""]

    def enter(self, name: str, *_: Any) -> None:
        self._modules.append(name)

    def leave(self, *_: Any) -> None:
        self._modules.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.convolution.default:
            input, weight, bias, *window = args
            name, fields = self._modules[-1], dict(zip(WINDOW, window, strict=True))
            with self._findings.at(f"module {name}"):
                fields.update(dtype=model_dtype(dtype_name(input.dtype)), bias=bias is not None)
                self._findings.add(aten_layer(name, input.shape, weight.shape, **fields))
        return result


def trace(model: torch.nn.Module, input: torch.Tensor, findings: Findings) -> None:
    """Leaves hooks on the model, which is meant to be thrown away."""
    watcher = _Watcher(findings)
    for name, module in model.named_modules():
        module.register_forward_pre_hook(functools.partial(watcher.enter, name))
        module.register_forward_hook(watcher.leave)
    with torch.no_grad(), watcher:
        model(input)
