"""PyTorch's own convolution kernels, reachable while convtune's hooks stand in front of them."""

from collections.abc import Sequence
from typing import Any

import torch

from convtune.core import torch_internals

# Taken at import, which is before any hook exists. One kernel serves every device.
_FORWARD = torch.library.get_kernel("aten::convolution", "CPU")
_WITH_FLAGS = torch.library.get_kernel("aten::_convolution", "CPU")
_BACKWARD = torch.library.get_kernel("aten::convolution_backward", "CPU")


def _global_flags() -> tuple[bool, bool, bool, bool]:
    """benchmark, deterministic, cudnn_enabled and allow_tf32, as aten::_convolution takes them."""
    return (
        torch_internals.is_cudnn_benchmarking(),
        torch_internals.wants_determinism(),
        torch_internals.is_cudnn_enabled(),
        torch_internals.conv_allows_tf32(),
    )


def convolution(*arguments: Any, flags: Sequence[bool] = ()) -> torch.Tensor:
    """aten::convolution only adds the flags. Doing that here skips aten::_convolution's hook."""
    keys = torch_internals.CPU_KEYS
    with torch_internals.in_stock_kernel():
        if torch_internals.is_tracing():  # The trace records that inner call.
            result: torch.Tensor = _FORWARD.call_boxed(keys, *arguments)
        else:
            result = _WITH_FLAGS.call_boxed(keys, *arguments, *(flags or _global_flags()))
    return result


def cudnn_convolution(*arguments: Any) -> torch.Tensor:
    """Takes aten::convolution's arguments, without a bias."""
    input, weight, _, stride, padding, dilation, transposed, extra, groups = arguments
    benchmark, deterministic, _, allow_tf32 = _global_flags()
    rest = (stride, dilation, groups, benchmark, deterministic, allow_tf32)
    with torch_internals.in_stock_kernel():
        if transposed:
            return torch.cudnn_convolution_transpose(input, weight, padding, extra, *rest)
        return torch.cudnn_convolution(input, weight, padding, *rest)


def convolution_backward(*arguments: Any) -> tuple[Any, ...]:
    """The gradients of input, weight and bias; one that the mask leaves out may be None."""
    return tuple(_BACKWARD.call_boxed(torch_internals.CPU_KEYS, *arguments))
