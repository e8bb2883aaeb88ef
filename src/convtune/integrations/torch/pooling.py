"""convtune::max_pool and its gradient, on images of the shape (batch, channels, *space).

The pool also returns `places`: for each result, the number of the tap that won, as an int8. The
gradient needs only those. Results are channels-last. The kernels serve as channelwise.py's do.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from convtune.backends.kernels import loading, pointwise, pooling
from convtune.backends.kernels.algorithm import MOST_ELEMENTS
from convtune.backends.kernels.channelwise import vector_length
from convtune.backends.kernels.launches import Launch
from convtune.backends.kernels.pooling import Image, Window
from convtune.core import reentrancy
from convtune.core.errors import InvalidProblem
from convtune.core.formula import DTYPES
from convtune.core.layouts import alignment_of, is_dense
from convtune.core.settings import Settings
from convtune.integrations.torch.dispatch import Buffer
from convtune.integrations.torch.untuned import Entry, dense_buffer, has_passed
from convtune.launch.program import Slot

_WINDOW = "int[] size, int[] stride, int[] padding, int[] dilation"
SCHEMA = f"(Tensor input, {_WINDOW}, bool ceil_mode)"
GRADIENT_SCHEMA = f"(Tensor gradient, Tensor places, {_WINDOW}, SymInt[] space)"


class PoolCall(NamedTuple):
    input: torch.Tensor
    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    ceil_mode: bool

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [self.input]

    @property
    def window(self) -> Window:
        return Window(self.size, self.stride, self.padding, self.dilation)

    def check(self) -> None:
        _check(self.input, self.window)
        if any(n < 1 for n in self._shape()[2:]):
            raise InvalidProblem(f"{self.window} does not fit into {list(self.input.shape[2:])}")

    def _shape(self) -> list[int]:
        shape = list(self.input.shape)
        axes = zip(self.window.extents, self.stride, self.padding, strict=True)
        for axis, (extent, stride, low) in enumerate(axes, 2):
            # A window that is rounded up must still start before the end of the image.
            more = min(stride - 1, extent - low - 1) if self.ceil_mode else 0
            shape[axis] = (shape[axis] + 2 * low - extent + more) // stride + 1
        return shape

    def buffers(self) -> list[Buffer]:
        return [dense_buffer(self._shape(), dtype) for dtype in (self.input.dtype, torch.int8)]

    def empty_results(self) -> list[torch.Tensor]:
        return [each.beside(self.input) for each in self.buffers()]

    def by_tensor_operations(self) -> list[torch.Tensor]:
        x, (out, places) = self.input, self.empty_results()
        pool = getattr(F, f"max_pool{len(self.size)}d")
        # On a GPU, PyTorch's channels-last kernel may name a pixel outside a window of -inf.
        values, indices = pool(x.contiguous(), *self[1:], return_indices=True)
        taps, below = 0, 1
        for axis in reversed(range(len(self.size))):
            starts = torch.arange(out.shape[2 + axis], device=x.device) * self.stride[axis]
            starts = starts.view(-1, *[1] * (len(self.size) - 1 - axis)) - self.padding[axis]
            taps += (indices % x.shape[2 + axis] - starts) // self.dilation[axis] * below
            indices, below = indices // x.shape[2 + axis], below * self.size[axis]
        return [out.copy_(values), places.copy_(torch.as_tensor(taps))]

    def launch(self, views: Sequence[Buffer]) -> Launch:
        whole, pooled, _ = _images(views)
        return pooling.forward(self.window, self.input.dtype, whole, pooled, Slot.at(2))

    def prepare(self, settings: Settings) -> Entry | None:
        return _prepare(self, settings)


class PoolGradientCall(NamedTuple):
    """`space` is that of the pool's input."""

    gradient: torch.Tensor
    places: torch.Tensor
    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    space: Sequence[int]

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [self.gradient, self.places]

    @property
    def window(self) -> Window:
        return Window(self.size, self.stride, self.padding, self.dilation)

    def check(self) -> None:
        gradient, places = self.inputs
        _check(gradient, self.window)
        wanted = gradient.shape, torch.int8, gradient.device
        if (got := (places.shape, places.dtype, places.device)) != wanted:
            raise InvalidProblem(f"places must be {wanted}, got {got}")
        if len(self.space) != len(self.size) or any(n < 1 for n in self.space):
            raise InvalidProblem(f"space needs {len(self.size)} positive sizes, got {self.space}")

    def buffers(self) -> list[Buffer]:
        return [dense_buffer([*self.gradient.shape[:2], *self.space], self.gradient.dtype)]

    def empty_results(self) -> list[torch.Tensor]:
        return [each.beside(self.gradient) for each in self.buffers()]

    def by_tensor_operations(self) -> list[torch.Tensor]:
        gradient, window = self.gradient, self.window
        spans = [n * step for n, step in zip(gradient.shape[2:], self.stride, strict=True)]
        axes = zip(spans, window.extents, self.space, self.padding, strict=True)
        padded = [max(span + extent, low + n) for span, extent, n, low in axes]
        sums = gradient.new_zeros([*gradient.shape[:2], *padded], dtype=torch.float32)
        shifts = window._replace(padding=[0] * len(spans)).shifts()
        for tap, shift in reversed(list(enumerate(shifts))):
            reached = sums[_slices(shift, spans, self.stride)]
            reached += gradient.where(self.places == tap, 0)
        inside = _slices(self.padding, self.space, [1] * len(spans))
        return [self.empty_results()[0].copy_(sums[inside])]

    def launch(self, views: Sequence[Buffer]) -> Launch:
        pooled, _, whole = _images(views)
        return pooling.gradient(self.window, self.gradient.dtype, whole, pooled, Slot.at(1))

    def prepare(self, settings: Settings) -> Entry | None:
        return _prepare(self, settings)


_Call = PoolCall | PoolGradientCall


def _check(image: torch.Tensor, window: Window) -> None:
    if image.dtype not in DTYPES.values() or not 3 <= image.dim() <= 5:
        raise InvalidProblem(
            f"an image needs one of {', '.join(DTYPES)} and 3 to 5 axes, "
            f"got {image.dtype} {list(image.shape)}"
        )
    if {len(each) for each in window} != {image.dim() - 2}:
        raise InvalidProblem(f"{window} needs {image.dim() - 2} entries in each part")
    is_padded_well = all(0 <= 2 * p <= n for p, n in zip(window.padding, window.size, strict=True))
    is_positive = min(*window.size, *window.stride, *window.dilation) > 0
    if not is_padded_well or not is_positive or math.prod(window.size) > pooling.MOST_TAPS:
        raise InvalidProblem(
            f"a window needs positive numbers, at most {pooling.MOST_TAPS} taps, and at most half "
            f"its size as padding, got {window}"
        )


def _slices(starts: Sequence[int], spans: Sequence[int], steps: Sequence[int]) -> tuple[Any, ...]:
    return ..., *(slice(a, a + n, step) for a, n, step in zip(starts, spans, steps, strict=True))


def _images(views: Sequence[Buffer]) -> list[Image]:
    return [Image(Slot.at(index), x.shape, x.strides) for index, x in enumerate(views)]


def _prepare(call: _Call, settings: Settings) -> Entry | None:
    """None leaves the call to tensor operations."""
    first = call.inputs[0]
    counts = [first.numel(), *(math.prod(each.shape) for each in call.buffers())]
    if settings.mode == "off" or not call.window.fits:
        return None
    if not all(0 < count <= MOST_ELEMENTS for count in counts):
        return None
    with reentrancy.apart():
        if not pointwise.can_run(first.device, first.dtype):
            return None
        folder, (launch, copies) = settings.cache_dir / "kernels", _plan(call)
        count, instead = launch.constants["COUNT"], "PyTorch runs some max pools"
        if not has_passed(
            launch.source(), first.device, instead, lambda: _fault(call, count, folder)
        ):
            return None
        return _entry(call, launch, copies, folder)


def _plan(call: _Call) -> tuple[Launch, dict[int, Buffer]]:
    """Also the inputs that have to be copied first."""
    count = vector_length(call.inputs[0].shape[1], [call.inputs[0].dtype])
    copies = {
        index: dense_buffer(x.shape, x.dtype)
        for index, x in enumerate(call.inputs)
        if not _is_readable(x, count)
    }
    views = [
        copies.get(i) or Buffer(x.shape, x.stride(), x.dtype) for i, x in enumerate(call.inputs)
    ]
    return call.launch([*views, *call.buffers()]), copies


def _is_readable(x: torch.Tensor, count: int) -> bool:
    """In accesses of `count` channels. An image may have gaps, as a part of a concatenation has."""
    if x.is_neg() or alignment_of(x) < count * x.itemsize:
        return False
    if x.dtype == torch.int8:
        return is_dense(x.shape, x.stride(), "channels_last")
    steps = [step * (n > 1) for n, step in zip(x.shape, x.stride(), strict=True)]
    span = sum((n - 1) * step for n, step in zip(x.shape, steps, strict=True))
    is_aligned = math.gcd(count, steps[0], *steps[2:]) == count
    return is_aligned and steps[1] == (x.shape[1] > 1) and span < MOST_ELEMENTS


def _entry(call: _Call, launch: Launch, copies: dict[int, Buffer], folder: Path) -> Entry:
    program = loading.program([launch], call.inputs[0].device, folder)
    return Entry(program, 0, len(call.inputs), copies, call.buffers())


def _fault(call: _Call, count: int, folder: Path) -> str | None:
    """On small inputs that need the same binary. Nothing rounds but the last step of a sum."""
    drawn: Any = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    first, window = call.inputs[0], call.window
    space = [
        extent + 2 * step + 1 for extent, step in zip(window.extents, window.stride, strict=True)
    ]
    x = torch.randn([2, 3 * count, *space], **drawn).mul(2).round()  # With many ties.
    x[1, 0] = -math.inf
    x[0][torch.rand(x.shape[1:], **drawn) < 0.1] = math.nan
    small: Any = PoolCall(x.to(first.dtype), *window, True)
    if isinstance(call, PoolGradientCall):
        out, places = small.by_tensor_operations()
        small = PoolGradientCall(torch.randn(out.shape, **drawn).to(out), places, *window, space)
    moved = type(small)(*(x.to(first.device) if torch.is_tensor(x) else x for x in small))
    got = _entry(moved, *_plan(moved), folder).run(moved.inputs)
    pairs = zip(got, small.by_tensor_operations(), strict=True)
    is_right = all(x.cpu().allclose(y, rtol=0, atol=0, equal_nan=True) for x, y in pairs)
    return None if is_right else "their kernel differs from PyTorch's"
