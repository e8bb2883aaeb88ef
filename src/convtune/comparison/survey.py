"""What a profile does not hold: each layer's modules, and whether convtune would take its calls."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType

import torch

from convtune.comparison.profile import Geometry
from convtune.integrations.torch import aten
from convtune.integrations.torch.aten import AtenCall, Tensors
from convtune.integrations.torch.conventions import is_channels_last
from convtune.integrations.torch.recording import Recording


@dataclass
class Layer:
    """All calls with one geometry. `refusal` is why PyTorch keeps them, if it does."""

    dtype: torch.dtype
    is_channels_last: bool
    refusal: str | None
    names: list[str] = field(default_factory=list)


@contextlib.contextmanager
def surveying(layers: dict[Geometry, Layer]) -> Iterator[None]:
    """Compiled code runs eagerly inside, as it has no modules. convtune must be off."""
    names: dict[int, str] = {}
    kept: list[torch.nn.Module] = []  # So that no id is used again.

    def name_of(modules: list[torch.nn.Module]) -> str:
        if id(modules[0]) not in names:
            root = next(each for each in reversed(modules) if modules[0] in each.modules())
            kept.append(root)
            for name, module in root.named_modules():
                names.setdefault(id(module), name or type(module).__name__)
        return names[id(modules[0])].replace("_orig_mod.", "")

    def note(call: AtenCall, results: Tensors) -> None:
        if call.is_backward:
            return
        (input, weight, _), (stride, _, dilation, transposed, *_) = call.operands, call.window
        geometry = Geometry.of(input.shape, weight.shape, stride, dilation, transposed)
        if geometry not in layers:
            refusal = aten.why_not_modelled([input, weight, *results])
            layers[geometry] = Layer(input.dtype, is_channels_last(input, weight), refusal)
        modules = list(_calling_modules())
        if modules and (name := name_of(modules)) not in layers[geometry].names:
            layers[geometry].names.append(name)

    recording = Recording(note)
    with torch.compiler.set_stance("force_eager"):
        recording.start()
        try:
            yield
        finally:
            recording.stop()


def _calling_modules() -> Iterator[torch.nn.Module]:
    """Those with a method on the stack, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), torch.nn.Module):
            yield owner
        frame = frame.f_back
