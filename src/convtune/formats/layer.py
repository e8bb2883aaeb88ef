"""One convolution as a model states it. Every workload format is read into these.

`ConvLayer.of` takes PyTorch's arguments, `aten_layer` those of its operators, and `fitted_layer` an
output size in place of the high padding.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from convtune.core import arguments, torch_internals
from convtune.core.arguments import Padding, Pairs, PerAxis
from convtune.core.errors import InvalidProblem, Unsupported
from convtune.core.fusion import PLAIN, Epilogue, Fusion, Prologue, Reductions
from convtune.core.layouts import LAYOUTS, MAX_ALIGNMENT
from convtune.core.problem import DIRECTIONS, THIN_CHANNELS, Problem, Shape

_MOST_ELEMENTS = 1 << 59  # PyTorch counts bytes in 63 bits.
_MIRRORED = {"forward": "backward_input", "backward_input": "forward"}

# The arguments of aten::convolution after its tensors, which ConvLayer names alike.
WINDOW = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
# Problem's arguments that a layer hands on as they are.
DETAILS = (*Fusion._fields, "vectored", "tf32", "alignment")


class _Window(NamedTuple):
    """The part of a layer that its sizes do not change, which long workloads repeat."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    reach: tuple[int, ...]
    padding: Pairs | None  # None for "same".
    output_padding: tuple[int, ...]


@functools.lru_cache(maxsize=4096, typed=True)
def _window(
    taps: Shape, stride: PerAxis, padding: Padding, dilation: PerAxis, output_padding: PerAxis
) -> _Window:
    rank = len(taps)
    steps = arguments.per_axis("stride", stride, rank)
    gaps = arguments.per_axis("dilation", dilation, rank)
    is_same = isinstance(padding, str) and padding.lower() == "same"
    pairs = None if is_same else arguments.padding_pairs(padding, [0] * rank)
    extra = arguments.per_axis("output_padding", output_padding, rank, minimum=0)
    return _Window(steps, gaps, arguments.filter_reach(taps, gaps), pairs, extra)


@functools.lru_cache(maxsize=1 << 14)
def _same_padding(size: int, reach: int, stride: int) -> tuple[int, int]:
    return arguments.padding_pairs("same", arguments.same_totals([size], [reach], [stride]))[0]


def _shape(name: str, sizes: Sequence[int]) -> Shape:
    """The general check is too slow for a million rows, so plain tuples pass without it."""
    if type(sizes) is tuple and set(map(type, sizes)) == {int} and min(sizes) > 0:
        return sizes
    return arguments.whole_numbers(name, sizes, 1)


@dataclass(frozen=True, slots=True)
class ConvLayer:
    """Shapes are those of PyTorch's conv, or of its conv_transpose if `transposed`.

    From `dtype` on, a field is None where the source leaves it open.
    """

    name: str
    input: Shape
    weight: Shape
    stride: tuple[int, ...]
    padding: Pairs
    dilation: tuple[int, ...]
    groups: int
    transposed: bool
    output_padding: tuple[int, ...]
    count: int
    family: str
    dtype: str | None
    layout: str | None
    direction: str | None
    bias: bool | None
    prologue: Prologue | None = None
    epilogue: Epilogue | None = None
    reductions: Reductions | None = None
    vectored: bool | None = None
    tf32: bool | None = None
    alignment: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls,
        name: str,
        input: Sequence[int],
        weight: Sequence[int],
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        transposed: bool = False,
        output_padding: PerAxis = 0,
        count: int = 1,
        family: str | None = None,
        dtype: str | None = None,
        layout: str | None = None,
        direction: str | None = None,
        bias: bool | None = None,
        **details: Any,
    ) -> Self:
        """Raises InvalidProblem unless the arguments describe a convolution."""
        input = _shape("input", input)
        weight = _shape("weight", weight)
        if not 3 <= len(input) <= 5 or len(weight) != len(input):
            raise InvalidProblem(
                "input and weight need the same number of axes, 3 to 5 (two, then 1 to 3 spatial "
                f"ones): input={input} has {len(input)} and weight={weight} has {len(weight)}"
            )
        if groups < 1 or count < 1:
            raise InvalidProblem(f"groups and count must be at least 1, got {groups} and {count}")
        given = (weight[2:], stride, padding, dilation, output_padding)
        try:
            window = _window(*given)
        except TypeError:  # A list is no key for the cache.
            window = _window.__wrapped__(*given)
        if transposed and window.padding is None:
            raise InvalidProblem("a transposed convolution needs its padding as numbers, not same")
        pairs = window.padding or tuple(map(_same_padding, input[2:], window.reach, window.stride))
        if dtype == "int8" or (details and any(map(details.get, Fusion._fields))):
            direction = direction or "forward"  # Its gradients are other problems, and plain ones.
        layer = cls(
            name=name,
            input=input,
            weight=weight,
            stride=window.stride,
            padding=pairs,
            dilation=window.dilation,
            groups=groups,
            transposed=transposed,
            output_padding=window.output_padding,
            count=count,
            family=family or family_of(weight, groups),
            dtype=dtype,
            layout=layout,
            direction=direction,
            bias=bias,
            **details,
        )
        if any(layer.output_padding) and not transposed:
            raise InvalidProblem(
                f"output_padding={layer.output_padding} is for transposed convolutions only"
            )
        if (elements := max(map(math.prod, layer._checked_shapes(window.reach)))) > _MOST_ELEMENTS:
            raise InvalidProblem(
                f"a tensor can have at most {_MOST_ELEMENTS:.1e} elements, got {elements:.1e}"
            )
        if details:
            layer.problem("cpu")  # Problem has their rules.
        return layer

    @classmethod
    def of_problem(cls, name: str, problem: Problem, count: int) -> Self:
        """The layer whose problem() is this one, on its device."""
        # Only a transposed layer's result takes a bias in that direction.
        transposed = problem.direction == "backward_input" and problem.bias
        unread = [(x.size + x.low + x.high - x.reach) % x.stride for x in problem.axes]
        usual = PLAIN._asdict() | {"vectored": False, "alignment": (MAX_ALIGNMENT,) * 2}
        usual["tf32"] = problem.dtype == torch.float32 and problem.device.type == "cuda"
        return cls.of(
            name,
            problem.output if transposed else problem.input,
            problem.weight,
            stride=problem.stride,
            padding=problem.padding,
            dilation=problem.dilation,
            groups=problem.groups,
            transposed=transposed,
            output_padding=unread if transposed else 0,
            count=count,
            dtype=arguments.dtype_name(problem.dtype),
            layout=problem.layout,
            direction="forward" if transposed else problem.direction,
            bias=problem.bias,
            **{n: value for n in DETAILS if (value := getattr(problem, n)) != usual[n]},
        )

    def problem(self, device: torch.device | str | None = None) -> Problem:
        """What this layer runs in its direction. Open fields take Problem's defaults."""
        direction = self.direction or "forward"
        input, padding = self._mirror() if self.transposed else (self.input, self.padding)
        # A bias plays no part in the input's gradient. A transposed layer's bias gradient sums
        # the Problem's input, which is not the sum that backward_filter offers.
        uses_bias = direction == "forward" or (
            direction == "backward_filter" and not self.transposed
        )
        return Problem(
            input,
            self.weight,
            self.stride,
            padding,
            self.dilation,
            self.groups,
            direction=_MIRRORED.get(direction, direction) if self.transposed else direction,
            dtype=self.dtype or "float32",
            layout=self.layout or "channels_first",
            device=device,
            bias=bool(self.bias) and uses_bias,
            **{name: value for name in DETAILS if (value := getattr(self, name)) is not None},
        )

    def _checked_shapes(self, reach: Sequence[int]) -> tuple[Shape, Shape, Shape]:
        """Problem has the rules, but is too slow to build for each row that plainly obeys them."""
        input, padding = self._mirror() if self.transposed else (self.input, self.padding)
        weight, groups = self.weight, self.groups
        sizes = [
            (size + low + high - span) // step + 1
            for size, (low, high), span, step in zip(
                input[2:], padding, reach, self.stride, strict=True
            )
        ]
        if (
            min(sizes) > 0
            and type(groups) is int
            and input[1] == weight[1] * groups
            and weight[0] % groups == 0
            and (self.dtype is None or self.dtype in arguments.DTYPES)
            and (self.layout is None or self.layout in LAYOUTS)
            and (self.direction is None or self.direction in DIRECTIONS)
        ):
            return input, weight, (input[0], weight[0], *sizes)
        return self.problem("cpu").shapes

    def _mirror(self) -> tuple[Shape, Pairs]:
        """Input and padding of the plain convolution whose output is this layer's input."""
        if self.input[1] != self.weight[0]:
            raise InvalidProblem(
                "a transposed convolution's weight starts with the input's channels: "
                f"input={self.input} has {self.input[1]}, but weight={self.weight}"
            )
        sizes, padding = [], []
        for axis, reach in enumerate(arguments.filter_reach(self.weight[2:], self.dilation)):
            step, extra = self.stride[axis], self.output_padding[axis]
            low, high = self.padding[axis]
            # With dilation, PyTorch allows an output_padding of a stride or more. The plain
            # convolution would find one more window there, unless its high padding gives way.
            limit = min(max(step, self.dilation[axis]), step + high)
            if extra >= limit:
                raise InvalidProblem(
                    f"output_padding must be less than {limit} on spatial axis {axis}, with this "
                    f"stride, dilation and padding, got {extra}"
                )
            sizes.append((self.input[2 + axis] - 1) * step + reach - low - high + extra)
            padding.append((low, high - max(extra - step + 1, 0)))
        if min(sizes) < 1:
            raise InvalidProblem(f"the padding leaves no output: its size would be {tuple(sizes)}")
        return (self.input[0], self.weight[1] * self.groups, *sizes), tuple(padding)


def family_of(weight: Shape, groups: int) -> str:
    """Layers of one family are limited by the same thing, and tend to share a winner."""
    rank = len(weight) - 2
    if groups > 1:
        return f"depthwise{rank}d" if weight[1] == 1 else "grouped"
    if min(weight[:2]) < THIN_CHANNELS:
        return "thin"
    return "pointwise" if max(weight[2:]) == 1 else f"dense{rank}d"


class SpatialAxis(NamedTuple):
    """One spatial axis. Unlike a Problem's, it has the output's size and no high padding."""

    size: int
    taps: int
    stride: int
    dilation: int
    low: int
    outputs: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def check_rank(rank: int) -> None:
    if not 1 <= rank <= 3:
        raise Unsupported(f"a layer has 1 to 3 spatial axes, got {rank}")


def weight_channels(inputs: int, outputs: int, groups: int, transposed: bool) -> tuple[int, int]:
    if groups < 1 or inputs % groups or outputs % groups:
        raise ValueError(
            f"the groups must divide the channels: {groups} groups, "
            f"{inputs} channels in and {outputs} out"
        )
    return (inputs, outputs // groups) if transposed else (outputs, inputs // groups)


def fitted_layer(
    name: str,
    input: Sequence[int],
    weight: Sequence[int],
    axes: Sequence[SpatialAxis],
    *,
    transposed: bool = False,
    **fields: Any,
) -> ConvLayer:
    """`input` and `weight` are the two leading sizes of each. `fields` are ConvLayer's others."""
    check_rank(len(axes))
    for axis in axes:
        if min(axis.size, axis.taps, axis.stride, axis.dilation, axis.outputs) < 1:
            raise ValueError(
                "size, filter, stride, dilation and output must be at least 1, got "
                f"{axis.size}, {axis.taps}, {axis.stride}, {axis.dilation} and {axis.outputs}"
            )
    sizes, padding, extra = zip(*map(_transposed if transposed else _plain, axes), strict=True)
    return ConvLayer.of(
        name,
        (*input, *sizes),
        (*weight, *(axis.taps for axis in axes)),
        stride=[axis.stride for axis in axes],
        padding=padding,
        dilation=[axis.dilation for axis in axes],
        transposed=transposed,
        output_padding=extra,
        **fields,
    )


def _plain(axis: SpatialAxis) -> tuple[int, tuple[int, int], int]:
    """The input's size, the padding and the output padding.

    Negative padding crops the input, which leaves the same sums to compute.
    """
    size, low = axis.size + min(axis.low, 0), max(axis.low, 0)
    high = (axis.outputs - 1) * axis.stride + axis.reach - size - low
    if high <= -axis.stride:
        size, high = size + high, 0
    if size < 1:
        raise Unsupported("every window lies in the padding")
    # Up to a stride more of padding adds no window, so even padding is kept where it fits.
    return size, (low, low if 0 <= low - high < axis.stride else max(high, 0)), 0


def _transposed(axis: SpatialAxis) -> tuple[int, tuple[int, int], int]:
    low = axis.low
    high = (axis.size - 1) * axis.stride + axis.reach - low - axis.outputs
    if low < 0 or high <= -axis.stride:
        raise Unsupported(
            "a transposed layer's output can overhang its windows only at the end, by less than "
            f"the stride of {axis.stride}, but its padding is ({low}, {high})"
        )
    padded = low if 0 <= low - high < axis.stride else max(high, 0)
    return axis.size, (low, padded), padded - high


def aten_layer(name: str, input: Sequence[int], weight: Sequence[int], **fields: Any) -> ConvLayer:
    if len(input) == len(weight) - 1:  # One image, without a batch.
        input = (1, *input)
    check_rank(len(input) - 2)
    if 0 in (*input, *weight):
        raise Unsupported(f"a tensor is empty: input={tuple(input)}, weight={tuple(weight)}")
    if not fields.get("transposed"):  # PyTorch ignores it then.
        fields.pop("output_padding", None)
    return ConvLayer.of(name, input, weight, **fields)


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """By PyTorch's own rule, in which slices and the strides of a 1x1 filter count too."""
    tensor = torch.empty_strided(shape, strides, device="meta")
    return bool(torch_internals.suggest_memory_format(tensor) != torch.contiguous_format)
