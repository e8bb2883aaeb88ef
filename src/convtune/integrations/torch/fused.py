"""convtune::fused_conv: activation(scale * conv(input, weight) + side_scale * side + bias).

Here are its arguments and their rules, the same in PyTorch's operations, and its derivative.
Shapes are in PyTorch's order, with 1 to 3 spatial axes. The result is dense in the given layout.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from convtune.core import arguments
from convtune.core.errors import InvalidProblem, Unsupported
from convtune.core.fusion import ACTIVATIONS, Epilogue, Extent, Factor, Reductions
from convtune.core.hardware import hardware_of
from convtune.core.layouts import Layout, channel_sums, dense_strides
from convtune.core.problem import Axis, Problem, check_channels, check_fit
from convtune.integrations.torch.conventions import check_dtype, check_per_channel
from convtune.integrations.torch.dispatch import CallInfo, Task

SCHEMA = (
    "(Tensor input, Tensor weight, Tensor? bias, Tensor? side, float scale, Tensor? scales, "
    "float side_scale, Tensor? side_scales, int[] stride, int[] low, int[] high, int[] dilation, "
    "int groups, str activation, float negative_slope, bool channels_last, str? algorithm=None, "
    "bool vectored=False)"
)

DTYPES = (*arguments.DTYPES.values(), torch.int8)
_INT8_CAPABILITY = (6, 1)
_TENSORS = ("input", "weight", "bias", "side", "scales", "side_scales")


class FusedCall(NamedTuple):
    """The schema's arguments. `scales` and `side_scales` replace the number before them."""

    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    side: torch.Tensor | None
    scale: float
    scales: torch.Tensor | None
    side_scale: float
    side_scales: torch.Tensor | None
    stride: Sequence[int]
    low: Sequence[int]
    high: Sequence[int]
    dilation: Sequence[int]
    groups: int
    activation: str
    negative_slope: float
    channels_last: bool
    algorithm: str | None = None
    vectored: bool = False  # As in a Problem.
    statistics: Extent = "none"  # Only convtune::fused_conv_statistics has this one.

    @property
    def layout(self) -> Layout:
        return "channels_last" if self.channels_last else "channels_first"

    @property
    def axes(self) -> list[Axis]:
        window = (self.stride, self.dilation, self.low, self.high)
        columns = zip(self.input.shape[2:], self.weight.shape[2:], *window, strict=True)
        return [Axis(*column) for column in columns]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.input.shape[0], self.weight.shape[0], *(axis.outputs for axis in self.axes))

    @property
    def epilogue(self) -> Epilogue:
        side = "zero" if self.side is None else _kind(self.side_scale, self.side_scales)
        return Epilogue(self.activation, _kind(self.scale, self.scales), side, self.negative_slope)

    def without_statistics(self) -> tuple[Any, ...]:
        return self[:-1]

    def empty_result(self) -> torch.Tensor:
        check(self)
        shape = self.shape
        return self.input.new_empty_strided(shape, dense_strides(shape, self.layout))

    def problem(self) -> Problem:
        return Problem(
            self.input.shape,
            self.weight.shape,
            self.stride,
            list(zip(self.low, self.high, strict=True)),
            self.dilation,
            self.groups,
            dtype=self.input.dtype,
            layout=self.layout,
            device=self.input.device,
            bias=self.bias is not None,
            epilogue=self.epilogue,
            vectored=self.vectored,
            reductions=Reductions(self.statistics),
        )

    def info(self) -> CallInfo:
        check_device(problem := self.problem())
        # An operand is the argument of its name, or the plural if that one is given.
        indices = {name: i for i, name in enumerate(self._fields) if self[i] is not None}
        indices |= {name[:-1]: i for name, i in indices.items() if name[:-1] in indices}
        task = Task.of(problem, self, indices | {"a": 0, "b": 1})
        return CallInfo((task,), self.algorithm, insist=True)


def _kind(number: float, by_channel: torch.Tensor | None) -> Factor:
    if by_channel is not None:
        return "channel"
    return "one" if number == 1 else "scalar"


def check(call: FusedCall) -> None:
    """Kernels see only addresses, so whatever they take for granted is checked here."""
    x, weight = call.input, call.weight
    if x.dtype not in DTYPES:
        raise InvalidProblem(f"input must be {', '.join(arguments.DTYPES)} or int8, got {x.dtype}")
    check_dtype("weight", weight, x)
    check_channels(tuple(x.shape), tuple(weight.shape), call.groups)
    for name, least in (("stride", 1), ("low", 0), ("high", 0), ("dilation", 1)):
        values = arguments.whole_numbers(name, getattr(call, name), least)
        if len(values) != x.dim() - 2:
            raise InvalidProblem(
                f"{name} needs one entry per spatial axis: "
                f"the filter has {x.dim() - 2}, but {name}={values} has {len(values)}"
            )
    for index, axis in enumerate(call.axes):
        if axis.taps < 1:
            raise InvalidProblem(
                f"the filter needs at least one tap on each spatial axis: axis {index} has none"
            )
        check_fit(index, axis)
    arguments.one_of("activation", call.activation, ACTIVATIONS)
    if x.dtype == torch.int8:
        arguments.one_of("in int8, activation", call.activation, ("none", "relu"))
    shape = call.shape
    if call.side is not None and tuple(call.side.shape) != shape:
        raise InvalidProblem(
            f"side_input must have the output's shape: that is {shape}, "
            f"but side_input has {tuple(call.side.shape)}"
        )
    check_dtype("side_input", call.side, x)
    check_per_channel("bias", call.bias, shape[1])
    check_dtype("bias", call.bias, x, torch.float32 if x.dtype == torch.int8 else x.dtype)
    for name, vector in (("scale", call.scales), ("side_scale", call.side_scales)):
        check_per_channel(name, vector, shape[1])
        if vector is not None:
            check_dtype(
                name, vector, x, vector.dtype if vector.is_floating_point() else torch.float32
            )


def check_device(problem: Problem) -> None:
    if problem.dtype != torch.int8 or problem.device.type != "cuda":
        return
    if (gpu := hardware_of(problem.device)).capability < _INT8_CAPABILITY:
        raise Unsupported(
            "int8 convolution on a GPU needs compute capability 6.1 or later, "
            f"but {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
        )


def by_channel(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return vector.reshape([vector.shape[0]] + [1] * (like.dim() - 2))


def scaled(x: torch.Tensor, number: float, vector: torch.Tensor | None) -> torch.Tensor:
    """x times the vector, one entry for each channel, or else the number; in x's dtype."""
    if vector is not None:
        if x.dtype != torch.float64:
            vector = vector.float()
        return (x * by_channel(vector, x)).to(x.dtype)
    return x if number == 1 else x * number


def finished(call: FusedCall, sums: torch.Tensor) -> torch.Tensor:
    """The epilogue in PyTorch's operations, all out of place, so that any transform takes it."""
    dtype = call.input.dtype
    x = scaled(sums.to(torch.promote_types(dtype, torch.float32)), call.scale, call.scales)
    if call.side is not None:
        x = x + scaled(call.side.to(x.dtype), call.side_scale, call.side_scales)
    if call.bias is not None:
        x = x + by_channel(call.bias, x)
    x = ACTIVATIONS[call.activation].tensor(x, call.negative_slope, False)
    if dtype == torch.int8:
        x = x.nan_to_num(-128).round().clamp(-128, 127)
    return x.to(dtype)


def unfused(call: FusedCall) -> torch.Tensor:
    x, weight = call.input, call.weight
    if x.dtype == torch.int8:  # float64 holds every sum exactly.
        x, weight = x.double(), weight.double()
    elif x.dtype == torch.float16 and (call.scale != 1 or call.scales is not None):
        x, weight = x.float(), weight.float()  # The sums could overflow before they are scaled.
    padded = F.pad(x, arguments.pad_amounts(list(zip(call.low, call.high, strict=True))))
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3]
    sums = convolve(padded, weight, None, call.stride, 0, call.dilation, call.groups)
    return finished(call, sums.round() if call.input.dtype == torch.int8 else sums)


def without_products(call: FusedCall) -> torch.Tensor:
    """For an empty input or weight."""
    out = call.empty_result()
    return out.copy_(finished(call, out.zero_())) if out.numel() else out


def with_scales_applied(call: FusedCall) -> FusedCall | None:
    """Plans take their scales in float32, which would cost float64 half of its digits."""
    kinds = {call.epilogue.scale, call.epilogue.side_scale}
    if call.input.dtype != torch.float64 or kinds <= {"zero", "one"}:
        return None
    weight = scaled(call.weight.transpose(0, 1), call.scale, call.scales).transpose(0, 1)
    side = None if call.side is None else scaled(call.side, call.side_scale, call.side_scales)
    return call._replace(
        weight=weight, side=side, scale=1.0, scales=None, side_scale=1.0, side_scales=None
    )


def _output_shows_slope(call: FusedCall) -> bool:
    """Whether the activation's derivative can be read from its result."""
    row = ACTIVATIONS[call.activation]
    return row.derives_from_result and not (row.has_slope and call.negative_slope < 0)


def save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    """Keeps only what the derivative reads: the rest may be freed, or changed in place."""
    call = FusedCall(*inputs)
    kept = output if _output_shows_slope(call) else None
    if kept is not None or call.activation == "none":
        call = call._replace(bias=None, side=None if call.side_scales is None else call.side)
    ctx.save_for_backward(*(getattr(call, name) for name in _TENSORS), kept)
    ctx.call = call._replace(**dict.fromkeys(_TENSORS))  # type: ignore[arg-type]


def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    *tensors, output = ctx.saved_tensors
    call = ctx.call._replace(**dict(zip(_TENSORS, tensors, strict=True)))
    wanted = dict(zip(FusedCall._fields, ctx.needs_input_grad, strict=False))
    x, weight = call.input, call.weight
    gradient = _through_activation(call, gradient, output)

    results = {}
    if wanted["input"] or wanted["weight"]:
        of_sums = scaled(gradient, call.scale, call.scales)
        if wanted["input"]:
            results["input"] = _convolve(call, of_sums, weight, "backward_input", x.shape)
        if wanted["weight"]:
            results["weight"] = _convolve(call, x, of_sums, "backward_filter", weight.shape)
    if wanted["bias"]:
        results["bias"] = channel_sums(gradient)
    if wanted["side"]:
        results["side"] = scaled(gradient, call.side_scale, call.side_scales)
    wide = torch.promote_types(x.dtype, torch.float32)
    if wanted["scales"]:
        if x.dtype == torch.float16:  # Sums that are yet to be scaled may overflow it.
            x, weight = x.float(), weight.float()
        sums = _convolve(call, x, weight, "forward", gradient.shape)
        results["scales"] = channel_sums(gradient.to(wide) * sums).to(call.scales.dtype)
    if wanted["side_scales"] and call.side is not None:
        products = gradient.to(wide) * call.side
        results["side_scales"] = channel_sums(products).to(call.side_scales.dtype)
    return tuple(results.get(name) for name in wanted)


def _through_activation(call: FusedCall, gradient: torch.Tensor, output: Any) -> Any:
    if call.activation == "none":
        return gradient
    if output is None:  # Computing the activation's argument again saves storing it.
        # Without the activation it is another problem, which a named algorithm may decline.
        algorithm = call.algorithm and "default"
        output = torch.ops.convtune.fused_conv(
            *call._replace(activation="none", algorithm=algorithm).without_statistics()
        )
    return ACTIVATIONS[call.activation].derivative(gradient, output, call.negative_slope)


def _convolve(call: FusedCall, a: torch.Tensor, b: torch.Tensor, direction: str, shape: Any) -> Any:
    if call.input.numel() == 0 or call.weight.numel() == 0:
        return a.new_zeros(shape)
    window = (call.stride, call.low, call.high, call.dilation, call.groups, call.channels_last)
    return torch.ops.convtune.convolve(a, b, None, direction, shape, *window, call.algorithm, False)
