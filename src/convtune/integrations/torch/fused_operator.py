"""convtune::fused_conv: activation(scale * conv(input, weight) + side_scale * side + bias).

Shapes are in PyTorch's order, with 1 to 3 spatial axes, and the result is dense in the layout
asked for. convtune::fused_conv_inference is the same without a derivative, and so without a layer
of Python in front of the native launcher.
"""

from typing import Any

import torch

from convtune.integrations.torch import fused_call, fused_gradients, fused_kernel
from convtune.integrations.torch.fused_call import SCHEMA, FusedCall
from convtune.integrations.torch.hooks import untraced
from convtune.launch import native


@untraced
def _kernel(*arguments: Any) -> torch.Tensor:
    return fused_kernel.fused_conv(FusedCall(*arguments))[0]


@untraced
def _serve(*arguments: Any) -> tuple[Any, ...]:
    out, route = fused_kernel.fused_conv(FusedCall(*arguments))
    return out, route and route.encoded


def _fake(*arguments: Any) -> torch.Tensor:
    call = FusedCall(*arguments)
    fused_call.check(call)
    return call.empty_result()


_library = torch.library.Library("convtune", "FRAGMENT")
for _name in ("fused_conv", "fused_conv_inference"):
    _library.define(f"{_name}{SCHEMA} -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    # The launcher's kernels, which are for CPU and CUDA, outrank this one once it is loaded.
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"convtune::{_name}", _fake, lib=_library)
torch.library.register_autograd(
    "convtune::fused_conv",
    fused_gradients.backward,
    setup_context=fused_gradients.save,
    lib=_library,
)
# How the native launcher reaches Python. The last result is the route.
_library.define(f"serve_fused_conv{SCHEMA} -> (Tensor, Tensor?)")
_library.impl("serve_fused_conv", _serve, "CompositeExplicitAutograd")

fused_conv = torch.ops.convtune.fused_conv.default
fused_conv_inference = torch.ops.convtune.fused_conv_inference.default


def call_fused_conv(*arguments: Any) -> torch.Tensor:
    """As fused_conv(*arguments), but a known call skips torch.ops' reading of the arguments."""
    out = _by_shortcut(arguments)
    return fused_conv(*arguments) if out is None else out  # type: ignore[no-any-return]


def call_fused_conv_inference(*arguments: Any) -> torch.Tensor:
    """The same for fused_conv_inference."""
    out = _by_shortcut(arguments)
    return fused_conv_inference(*arguments) if out is None else out  # type: ignore[no-any-return]


def _by_shortcut(arguments: tuple[Any, ...]) -> torch.Tensor | None:
    if torch.compiler.is_dynamo_compiling() or native.fused_shortcut is None:
        return None
    return native.fused_shortcut(arguments)
