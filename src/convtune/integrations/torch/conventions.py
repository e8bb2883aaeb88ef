"""How PyTorch's convolution functions read their arguments, and when only PyTorch can run one."""

import numbers
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch.jit import is_tracing  # type: ignore[attr-defined]

from convtune.core import torch_internals
from convtune.core.errors import InvalidProblem, Unsupported
from convtune.runtime import state

Scale = float | torch.Tensor
_Result = TypeVar("_Result")


def check_tensors(**named: object) -> None:
    for name, tensor in named.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")


def check_ranks(input: torch.Tensor, weight: torch.Tensor) -> None:
    if not 3 <= weight.dim() <= 5 or weight.dim() - input.dim() not in (0, 1):
        raise InvalidProblem(
            "weight needs 3 to 5 axes, and input as many or, without a batch, one fewer: "
            f"got input={tuple(input.shape)} and weight={tuple(weight.shape)}"
        )


def check_dtype(
    name: str, tensor: torch.Tensor | None, x: torch.Tensor, dtype: torch.dtype | None = None
) -> None:
    """It must be on the device of the input `x`, and have `dtype` or else the input's."""
    if tensor is not None and (tensor.dtype, tensor.device) != (dtype or x.dtype, x.device):
        raise InvalidProblem(
            f"with an input that is {x.dtype} on {x.device}, {name} must be {dtype or x.dtype} on "
            f"that device, but it is {tensor.dtype} on {tensor.device}"
        )


def check_per_channel(name: str, vector: torch.Tensor | None, channels: int) -> None:
    if vector is not None and shape_of(vector) != (channels,):
        raise InvalidProblem(
            f"{name} needs one entry per output channel: there are {channels}, "
            f"but {name} has shape {shape_of(vector)}"
        )


def autocast(input: torch.Tensor, *others: torch.Tensor | None) -> tuple[Any, ...]:
    """The operands of a convolution, cast as autocast would cast them."""
    device = "cuda" if input.is_cuda else "cpu" if input.is_cpu else None
    if device is None or not torch.is_autocast_enabled(device) or input.dtype == torch.int8:
        return input, *others
    narrow = torch.get_autocast_dtype(device)
    return tuple(
        t.to(narrow) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in (input, *others)
    )


def is_channels_last(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """PyTorch's own rule; it has no such layout for 1-D."""
    suggest = torch_internals.suggest_memory_format
    return suggest(x) != torch.contiguous_format or suggest(weight) != torch.contiguous_format


def is_left_to_pytorch(
    x: torch.Tensor, algorithm: str | None, dtypes: Collection[torch.dtype]
) -> bool:
    if (obstacle := _obstacle(x, dtypes)) and algorithm not in (None, "default", "pytorch"):
        raise Unsupported(f"{algorithm} cannot run {obstacle}: only PyTorch can")
    return obstacle is not None or (state.is_baseline and x.is_floating_point())


def _obstacle(x: torch.Tensor, dtypes: Collection[torch.dtype]) -> str | None:
    if x.dtype not in dtypes or not (x.is_cuda or x.is_cpu):
        return f"{x.dtype} on {x.device}"
    if is_tracing():  # The trace would hold for these shapes only.
        return "under torch.jit.trace"
    # A custom operator has no forward derivative, and PyTorch would silently take it for zero.
    if torch_internals.is_under_functorch() or torch_internals.is_in_forward_ad():
        return "under torch.func or forward-mode AD"
    return None


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    return unrecorded(lambda: tuple(tensor.shape))


def unrecorded(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Sizes are plain numbers in there, where torch.jit.trace would hand out tensors."""
    if not is_tracing():
        return function(*arguments)
    with torch_internals.without_jit_trace():
        return function(*arguments)


def split_scale(
    name: str, scale: Scale, channels: int, x: torch.Tensor
) -> tuple[float, torch.Tensor | None]:
    """A number and None, or 1 and a vector for the channels, as the operator takes a scale.

    A tensor's values are never read here, as that would wait for the GPU.
    """
    if not isinstance(scale, torch.Tensor):
        if not isinstance(scale, (float, int, numbers.Real)):
            raise TypeError(f"{name} must be a number or a tensor, got {type(scale).__name__}")
        return float(scale), None
    shape = shape_of(scale)
    if shape == (channels,) and scale.is_floating_point():
        return 1.0, scale
    if shape not in ((), (1,)) or not scale.is_floating_point():
        raise InvalidProblem(
            f"{name} needs one floating-point number, or one per output channel: there are "
            f"{channels}, but {name} is {scale.dtype} with shape {shape}"
        )
    return 1.0, scale.to(x.device).expand(channels)
