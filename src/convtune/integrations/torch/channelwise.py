"""convtune::channelwise: a Formula on images of the shape (batch, channels, *space).

An input may be broadcast over the batch, over the channels, or over all of space. Images come back
channels-last, and sums in the shape (channels) or (batch, channels). There is nothing to tune, so a
kernel serves once its binary has passed a check on the device. Until then, tensor operations do.
"""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from convtune.backends.kernels import channelwise, loading, pointwise
from convtune.backends.kernels.algorithm import MOST_ELEMENTS
from convtune.backends.kernels.channelwise import Operand, Size
from convtune.backends.kernels.launches import Schedule
from convtune.core import reentrancy
from convtune.core.errors import InvalidProblem
from convtune.core.formula import DTYPES, parse
from convtune.core.hardware import hardware_of
from convtune.core.layouts import MAX_ALIGNMENT, alignment_of
from convtune.core.settings import Settings
from convtune.integrations.torch.dispatch import Buffer
from convtune.integrations.torch.untuned import Entry, dense_buffer, has_passed
from convtune.launch.program import Offset, Slot
from convtune.tuning.reference import is_about_as_near

_CHECKED_SIZE = (2, 3, 700)  # Samples, vectors and pixels. The sums are split, and end unevenly.


class ChannelwiseCall(NamedTuple):
    inputs: list[torch.Tensor]
    formula: str

    @property
    def shape(self) -> list[int]:
        sizes = zip(*(each.shape for each in self.inputs), strict=True)
        return [next((n for n in axis if n != 1), 1) for axis in sizes]

    def check(self) -> None:
        inputs, count = self.inputs, parse(self.formula).inputs
        kinds = {(each.dim(), each.device) for each in inputs}
        if len(inputs) != count or len(kinds) > 1 or not 3 <= inputs[0].dim() <= 5:
            raise InvalidProblem(
                f"the formula needs {count} inputs on one device, all with the same 3 to 5 axes, "
                f"got {[(tuple(each.shape), str(each.device)) for each in inputs]}"
            )
        shape = self.shape
        for each in inputs:
            parts = ((each.shape[at], shape[at]) for at in map(slice, (0, 1, 2), (1, 2, None)))
            fits = all(list(own) == whole or all(n == 1 for n in own) for own, whole in parts)
            if not fits or each.dtype not in (torch.bool, *DTYPES.values()):
                raise InvalidProblem(
                    f"an input needs one of bool, {', '.join(DTYPES)}, and the shape {shape} or 1 "
                    f"for its batch, its channels or all its space, "
                    f"got {each.dtype} {list(each.shape)}"
                )

    def empty_results(self) -> list[torch.Tensor]:
        return [each.beside(self.inputs[0]) for each in self.buffers()]

    def buffers(self) -> list[Buffer]:
        formula, image = parse(self.formula), tuple(self.shape)
        sums = image[:2] if formula.by_sample else image[1:2]
        return [
            dense_buffer(sums if each.reduction else image, DTYPES[each.dtype])
            for each in formula.results
        ]

    def by_tensor_operations(self) -> list[torch.Tensor]:
        values = parse(self.formula).evaluate(self.inputs, torch.float32)
        return list(map(torch.Tensor.copy_, self.empty_results(), values))

    def sources(self) -> list[str]:
        """Of the kernels that it will run."""
        planned = _plan(self)
        return [each.source() for each in planned[0].launches] if planned else []

    def prepare(self, settings: Settings) -> Entry | None:
        """None leaves the call to tensor operations."""
        first, (samples, channels, *space) = self.inputs[0], self.shape
        dtypes = {each.dtype for each in self.inputs} | parse(self.formula).dtypes
        if settings.mode == "off" or len(dtypes - {torch.float32, torch.bool}) > 1:
            return None
        pixels = math.prod(space)
        if not 0 < samples * pixels <= MOST_ELEMENTS or not 0 < channels <= MOST_ELEMENTS:
            return None
        with reentrancy.apart():
            if not pointwise.can_run(first.device, channelwise.narrowest(dtypes)):
                return None
            folder = settings.cache_dir / "kernels"
            if (planned := _plan(self)) is None or not _is_trusted(self, planned[0], folder):
                return None
            return _entry(self, *planned, folder)


def _plan(call: ChannelwiseCall) -> tuple[Schedule, dict[int, Buffer]] | None:
    """Also the inputs that have to be copied first."""
    formula, (samples, channels, *space) = parse(call.formula), call.shape
    outputs = call.buffers()
    dtypes = [x.dtype for x in call.inputs] + [each.dtype for each in outputs]
    count = channelwise.vector_length(channels, dtypes)
    operands, copies = [], {}
    for index, x in enumerate(call.inputs):
        if (operand := _operand(index, Buffer(x.shape, x.stride(), x.dtype))) and not x.is_neg():
            width = min(count * x.itemsize, MAX_ALIGNMENT) if operand.has_channels else x.itemsize
            steps = (x.itemsize * each for each in (operand.sample_stride, operand.pixel_stride))
            if math.gcd(alignment_of(x), *steps) % width == 0:
                operands.append(operand)
                continue
        copies[index] = dense_buffer(x.shape, x.dtype)
        operands += filter(None, [_operand(index, copies[index])])
    for index, (shape, strides, dtype) in enumerate(outputs, len(operands)):
        if len(shape) == 1:
            shape, strides = (1, *shape), (0, *strides)
        operands += filter(None, [_operand(index, Buffer(shape, strides, dtype))])
    if any(max(x.sample_stride, x.pixel_stride) > MOST_ELEMENTS for x in operands):
        return None
    size = Size(samples, channels, math.prod(space))
    return channelwise.schedule(formula, size, operands, hardware_of(call.inputs[0].device)), copies


def _operand(position: int, view: Buffer) -> Operand | None:
    """None unless its channels are contiguous, and its pixels equally far apart."""
    steps = [stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    space = [(size, step) for size, step in zip(view.shape[2:], steps[2:], strict=True) if size > 1]
    pixel_stride, pixels = space[-1][1] if space else 0, 1
    for size, step in reversed(space):
        if step != pixels * pixel_stride or not step:
            return None
        pixels *= size
    if steps[1] != (view.shape[1] > 1):
        return None
    address = Offset(Slot.at(position), 0)
    return Operand(address, view.dtype, steps[0], pixel_stride, view.shape[1] > 1)


def _entry(
    call: ChannelwiseCall, schedule: Schedule, copies: dict[int, Buffer], folder: Path
) -> Entry:
    program = loading.program(schedule.launches, call.inputs[0].device, folder)
    return Entry(program, schedule.workspace_bytes, len(call.inputs), copies, call.buffers())


def _is_trusted(call: ChannelwiseCall, schedule: Schedule, folder: Path) -> bool:
    first = schedule.launches[0]
    # A value at a threshold may fall on either side, but hardly in both draws.
    faults = (_fault(call, first.constants["COUNT"], seed, folder) for seed in range(2))
    device, instead = call.inputs[0].device, "PyTorch runs some norms and activations"
    return has_passed(first.source(), device, instead, lambda: next(faults) and next(faults))


def _fault(call: ChannelwiseCall, count: int, seed: int, folder: Path) -> str | None:
    """On small inputs that need the same binary. What is by channel, as a variance, is positive."""
    drawn = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}
    samples, vectors, pixels = _CHECKED_SIZE
    inputs = []
    for x in call.inputs:
        is_long = (x.shape[0] > 1, x.shape[1] > 1, math.prod(x.shape[2:]) > 1)
        sizes = zip((samples, vectors * count, pixels), is_long, strict=True)
        shape = [size if is_kept else 1 for size, is_kept in sizes]
        noise = torch.randn(shape, **drawn) if is_long[2] else torch.rand(shape, **drawn) + 0.5  # type: ignore[call-overload]
        inputs.append(noise > noise.mean() if x.dtype == torch.bool else noise.to(x.dtype))
    small = call._replace(inputs=[each.to(call.inputs[0].device) for each in inputs])
    planned = _plan(small)
    assert planned is not None
    formula, got = parse(call.formula), _entry(small, *planned, folder).run(small.inputs)
    exact, theirs = (formula.evaluate(inputs, wide) for wide in (torch.float64, torch.float32))
    narrowest = channelwise.narrowest(formula.dtypes | {x.dtype for x in inputs})
    rows = zip(got, exact, theirs, strict=True)
    is_right = all(is_about_as_near(ours.cpu(), a, b, narrowest) for ours, a, b in rows)
    return None if is_right else "their kernel differs from float64"
