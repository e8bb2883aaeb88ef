"""Classes for a model's weights that let the guards see every write."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


class _TrackedBuffer(torch.Tensor):
    """PyTorch does not count a write through `data`, which is how weights are often averaged."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    data = property(torch.Tensor.detach, torch.Tensor.data.__set__)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()


class _TrackedParameter(torch.nn.Parameter):
    data = vars(_TrackedBuffer)["data"]


_TRACKED: dict[type, type] = {torch.nn.Parameter: _TrackedParameter, torch.Tensor: _TrackedBuffer}


@contextlib.contextmanager
def tracked_afterwards(model: torch.nn.Module) -> Iterator[None]:
    """Inside, the model's weights are plain ones, as its own code and torch.export expect."""

    def convert(classes: dict[type, type]) -> None:
        for weight in (*model.parameters(), *model.buffers()):
            weight.__class__ = classes.get(type(weight), type(weight))

    convert({tracked: plain for plain, tracked in _TRACKED.items()})
    try:
        yield
    finally:
        convert(_TRACKED)
