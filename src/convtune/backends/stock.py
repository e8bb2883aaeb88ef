"""PyTorch's own convolution kernels, reachable while convtune's hooks stand in front of them."""

from typing import Any

import torch

# Taken at import, which is before any hook exists. One kernel serves every device.
_FORWARD = torch.library.get_kernel("aten::convolution", "CPU")
_BACKWARD = torch.library.get_kernel("aten::convolution_backward", "CPU")
_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def convolution(*arguments: Any) -> torch.Tensor:
    result: torch.Tensor = _FORWARD.call_boxed(_KEYS, *arguments)
    return result


def convolution_backward(*arguments: Any) -> tuple[Any, ...]:
    """The gradients of input, weight and bias; one that the mask leaves out may be None."""
    return tuple(_BACKWARD.call_boxed(_KEYS, *arguments))
