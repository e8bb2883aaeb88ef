"""One convolution in one direction: the whole key of a decision."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeVar, get_args

import torch

from convtune.core import arguments, torch_internals
from convtune.core.arguments import DTYPES, Padding, Pairs, PerAxis
from convtune.core.errors import InvalidProblem
from convtune.core.fusion import PLAIN, Epilogue, Fusion, Operand, Prologue, Reductions
from convtune.core.layouts import (
    LAYOUTS,
    MAX_ALIGNMENT,
    VECTOR,
    Layout,
    dense_strides,
    fits_both_layouts,
)

Direction = Literal["forward", "backward_input", "backward_filter"]
DIRECTIONS: tuple[Direction, ...] = get_args(Direction)

Shape = tuple[int, ...]
T = TypeVar("T")

THIN_CHANNELS = 8  # Fewer than this cannot fill a tensor core's tile.

_DTYPES = DTYPES | {"int8": torch.int8}
_MOST_INT8_PRODUCTS = 2**17 - 1  # Their sum then fits 32 bits.
# Format 1 spells these out even at their defaults. Any change here drops users' pins.
_ALWAYS_IN_KEY = {
    "problem": {
        *("input", "weight", "stride", "padding", "dilation", "groups", "direction"),
        *("dtype", "layout", "device", "bias", "tf32", "alignment"),
    },
    "epilogue": {"activation", "scale", "side_scale", "negative_slope"},
}


def by_direction(direction: Direction, first: T, second: T, third: T) -> tuple[T, T, T]:
    """Turns (input, weight, output) into (a, b, out), and, being its own inverse, back again."""
    if direction == "forward":
        return first, second, third
    return (third, second, first) if direction == "backward_input" else (first, third, second)


class Axis(NamedTuple):
    """One spatial axis. Output p reads input p * stride + tap * dilation - low."""

    size: int
    taps: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def reach(self) -> int:
        """How many input positions lie from a window's first tap to its last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.size + self.low + self.high - self.reach) // self.stride + 1


@dataclass(frozen=True, slots=True, init=False)
class Problem:
    """A convolution. Shapes are the forward ones, in PyTorch's order, whatever the direction.

    `stride`, `padding`, `dilation` and `groups` take what convtune.conv does. `device=None` is the
    GPU if there is one. Arguments are normalised, so problems that are the same work compare
    equal; bad ones raise InvalidProblem. Operands are called a and b, and the result out:

    | direction       | a           | b           | out         | with bias=True           |
    | forward         | input       | weight      | output      | a bias is added to out   |
    | backward_input  | grad_output | weight      | grad_input  | a bias is added to out   |
    | backward_filter | input       | grad_output | grad_weight | also the bias's gradient |

    A transposed convolution is the backward_input direction. `layout` holds for all three tensors.
    `tf32=None` follows PyTorch's flag. `alignment` is that of a's and b's addresses, in bytes.
    Any problem may have a `prologue` on a, and all but a filter gradient an `epilogue` and
    `reductions`. A forward problem may be in int8, with a bias in float32. If it is `vectored`,
    its channels-first tensors hold their memory as (batch, channels / 4, *space, 4).
    """

    input: Shape
    weight: Shape
    stride: tuple[int, ...]
    padding: Pairs
    dilation: tuple[int, ...]
    groups: int
    direction: Direction
    dtype: torch.dtype
    layout: Layout
    device: torch.device
    bias: bool
    tf32: bool
    alignment: tuple[int, int]
    epilogue: Epilogue
    vectored: bool
    prologue: Prologue
    reductions: Reductions

    def __init__(
        self,
        input: Sequence[int],
        weight: Sequence[int],
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        direction: str = "forward",
        dtype: torch.dtype | str = torch.float32,
        layout: str = "channels_first",
        device: torch.device | str | None = None,
        bias: bool = False,
        tf32: bool | None = None,
        alignment: Sequence[int] = (MAX_ALIGNMENT, MAX_ALIGNMENT),
        epilogue: Epilogue | Mapping[str, Any] = PLAIN.epilogue,
        vectored: bool = False,
        prologue: Prologue | Mapping[str, Any] = PLAIN.prologue,
        reductions: Reductions | Mapping[str, Any] = PLAIN.reductions,
    ) -> None:
        def put(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        put("input", arguments.whole_numbers("input", input, 1))
        put("weight", arguments.whole_numbers("weight", weight, 1))
        put("groups", arguments.whole_numbers("groups", [groups], 1)[0])
        check_channels(self.input, self.weight, self.groups)
        put("stride", arguments.per_axis("stride", stride, self.rank))
        put("dilation", arguments.per_axis("dilation", dilation, self.rank))
        reach = arguments.filter_reach(self.weight[2:], self.dilation)
        totals = arguments.same_totals(self.input[2:], reach, self.stride)
        put("padding", arguments.padding_pairs(padding, totals))
        put("padding", tuple(_canonical_padding(i, axis) for i, axis in enumerate(self.axes)))

        put("direction", arguments.one_of("direction", direction, DIRECTIONS))
        put("dtype", _DTYPES[arguments.one_of("dtype", arguments.dtype_name(dtype), _DTYPES)])
        layout = arguments.one_of("layout", layout, LAYOUTS)
        put("layout", layout if self.layout_matters else "channels_first")
        put("device", arguments.resolve_device(device))
        put("bias", bool(bias))
        can_use_tf32 = self.dtype == torch.float32 and self.device.type == "cuda"
        put(
            "tf32",
            can_use_tf32 and bool(torch_internals.conv_allows_tf32() if tf32 is None else tf32),
        )
        put("alignment", _checked_alignment(alignment, self.dtype))
        for name, part in _checked_fusion((prologue, epilogue, reductions), self)._asdict().items():
            put(name, part)
        if vectored:
            _check_vectors(self)
        put("vectored", bool(vectored) and self.layout_matters)

    def replace(self, **changes: Any) -> Self:
        """A copy with these arguments changed, checked like a new problem."""
        return dataclasses.replace(self, **changes)

    def without_vectors(self) -> Self:
        """A vectored problem's work on plain channels-last tensors."""
        return self.replace(vectored=False, layout="channels_last")

    def with_rank(self, rank: int) -> Self:
        """The same work on the same memory, with leading spatial axes of size 1 up to this rank."""
        ones = (1,) * (rank - self.rank)
        if not ones:
            return self
        return self.replace(
            input=(*self.input[:2], *ones, *self.input[2:]),
            weight=(*self.weight[:2], *ones, *self.weight[2:]),
            stride=ones + self.stride,
            padding=((0, 0),) * len(ones) + self.padding,
            dilation=ones + self.dilation,
        )

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.input) - 2

    @property
    def layer(self) -> tuple[object, ...]:
        """What stays the same when batch and image size change.

        High padding is left out, as "same" makes it depend on the size.
        """
        window = (self.weight, self.stride, tuple(low for low, _ in self.padding), self.dilation)
        numbers = (self.dtype, self.tf32, self.layout, self.vectored, self.alignment)
        return (*window, self.groups, self.direction, *numbers, self.bias, self.fusion)

    @property
    def axes(self) -> tuple[Axis, ...]:
        columns = (self.input[2:], self.weight[2:], self.stride, self.dilation, self.padding)
        return tuple(Axis(n, r, s, d, *pad) for n, r, s, d, pad in zip(*columns, strict=True))

    @property
    def output(self) -> Shape:
        """The shape of the forward result, whatever the direction."""
        return (self.input[0], self.weight[0], *(axis.outputs for axis in self.axes))

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """The shapes of a, b and out."""
        return by_direction(self.direction, self.input, self.weight, self.output)

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        """In the order of fusion.OPERAND_NAMES, up to the last in use. An unused one is None."""
        a, b, out = self.shapes
        sums_bias = self.direction == "backward_filter"
        listed = [
            Operand("a", a, self.dtype),
            Operand("b", b, self.dtype),
            Operand("out", out, self.dtype, is_written=True),
            Operand("bias", (self.bias_size,), self.bias_dtype, sums_bias) if self.bias else None,
            *self.fusion.operands(a, out, self.dtype).values(),
        ]
        while listed[-1] is None:
            listed.pop()
        return tuple(listed)

    @property
    def bias_size(self) -> int:
        return self.input[1] if self.direction == "backward_input" else self.weight[0]

    @property
    def bias_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype == torch.int8 else self.dtype

    @property
    def fusion(self) -> Fusion:
        return Fusion(self.prologue, self.epilogue, self.reductions)

    @property
    def is_fused(self) -> bool:
        """Whether more than a bias surrounds the convolution, as it always does in int8."""
        return self.fusion != PLAIN

    @property
    def has_prologue(self) -> bool:
        return self.prologue != PLAIN.prologue

    @property
    def has_epilogue(self) -> bool:
        return self.epilogue != PLAIN.epilogue

    @property
    def has_reductions(self) -> bool:
        return self.reductions != PLAIN.reductions

    @property
    def layout_matters(self) -> bool:
        """False if both layouts are the same memory order for all three tensors."""
        return not all(map(fits_both_layouts, (self.input, self.weight, self.output)))

    @property
    def channels_innermost(self) -> bool:
        """Channels-last, or of shapes for which both layouts are the same memory order."""
        return self.layout == "channels_last" or not self.layout_matters

    @property
    def evenly_padded(self) -> bool:
        return all(low == high for low, high in self.padding)

    @property
    def operations(self) -> int:
        """Multiplications and additions in the definition, the same in every direction."""
        return 2 * math.prod(self.output) * math.prod(self.weight[1:])

    @property
    def bytes_moved(self) -> int:
        """Each operand read once and the result written once."""
        side = math.prod(self.shapes[2]) * self.epilogue.has_side_input
        return (sum(map(math.prod, self.shapes)) + side) * self.dtype.itemsize

    @property
    def bytes_touched(self) -> int:
        """As bytes_moved, less the inputs that a stride skips, unless their gradient is written."""
        if self.direction == "backward_input":
            return self.bytes_moved
        read = math.prod(min(axis.size, axis.outputs * axis.taps) for axis in self.axes)
        skipped = math.prod(self.input[:2]) * (math.prod(self.input[2:]) - read)
        return self.bytes_moved - skipped * self.dtype.itemsize

    @property
    def reduction_length(self) -> int:
        """How many products one element of the result sums, on average."""
        return max(self.operations // 2 // math.prod(self.shapes[2]), 1)

    def empty(self, shape: Sequence[int]) -> torch.Tensor:
        """An uninitialised tensor of this problem's dtype, layout and device."""
        strides = dense_strides(shape, self.layout)
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)

    def to_json(self) -> dict[str, Any]:
        """Arguments that rebuild the problem. A device's index is no part of a decision.

        Keys, pins and denials are hashes of this. A field that has its default is left out, here
        and in each part of the fusion, so that adding one changes none of them.
        """
        values = _key_fields(self, _defaults_of(type(self).__init__), "problem")
        for name, plain in PLAIN._asdict().items():
            if name in values:
                # The plain one's values, as an unused parameter does not keep its default.
                values[name] = _key_fields(values[name], _values_of(plain), name)
        return values | {"dtype": arguments.dtype_name(self.dtype), "device": self.device.type}

    def __str__(self) -> str:
        def joined(numbers: Sequence[object]) -> str:
            return "x".join(map(str, numbers))

        padding = [low if low == high else f"{low}:{high}" for low, high in self.padding]
        optional = {
            f"stride {joined(self.stride)}": max(self.stride) > 1,
            f"padding {joined(padding)}": any(padding),
            f"dilation {joined(self.dilation)}": max(self.dilation) > 1,
            f"groups {self.groups}": self.groups > 1,
            "bias": self.bias,
            str(self.fusion): self.is_fused,
            "vectored": self.vectored,
        }
        parts = [f"{self.direction} {joined(self.input)} * {joined(self.weight)}"]
        parts += [text for text, shown in optional.items() if shown]
        return ", ".join([*parts, arguments.dtype_name(self.dtype), self.layout])


@functools.cache
def _defaults_of(function: Callable[..., object]) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}


def _values_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _key_fields(value: Any, defaults: Mapping[str, Any], kind: str) -> dict[str, Any]:
    fields, always = _values_of(value).items(), _ALWAYS_IN_KEY.get(kind, ())
    return {n: _as_lists(v) for n, v in fields if n in always or v != defaults[n]}


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value


def is_dense_layer(problem: Problem) -> bool:
    """One group that is not thin: what libraries run near the floor."""
    return problem.groups == 1 and min(problem.weight[:2]) >= THIN_CHANNELS


def check_channels(input: Shape, weight: Shape, groups: int) -> None:
    arguments.whole_numbers("groups", [groups], 1)
    if not 3 <= len(input) <= 5 or len(weight) != len(input):
        raise InvalidProblem(
            "input and weight need the same number of axes, 3 to 5 (two, then 1 to 3 spatial "
            f"ones): input={input} has {len(input)} and weight={weight} has {len(weight)}"
        )
    if input[1] != weight[1] * groups:
        raise InvalidProblem(
            f"the input's channels must equal weight[1] x groups: input={input} has {input[1]}, "
            f"but weight={weight} with groups={groups} takes {weight[1] * groups}"
        )
    if weight[0] % groups:
        raise InvalidProblem(
            f"groups must divide the output channels: weight={weight} has {weight[0]}, "
            f"and groups={groups}"
        )


def check_fit(index: int, axis: Axis) -> None:
    if axis.outputs < 1:
        raise InvalidProblem(
            f"the filter must fit inside the padded input: on spatial axis {index} it spans "
            f"{axis.reach}, but the input is {axis.size} + {axis.low} + {axis.high} long"
        )


def _canonical_padding(index: int, axis: Axis) -> tuple[int, int]:
    """High padding that no window reaches changes nothing: prefer even padding, else the least."""
    check_fit(index, axis)
    if axis._replace(high=axis.low).outputs == axis.outputs:
        return axis.low, axis.low
    return axis.low, max((axis.outputs - 1) * axis.stride + axis.reach - axis.size - axis.low, 0)


def _checked_alignment(alignment: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    values = arguments.whole_numbers("alignment", alignment, 1)
    if len(values) != 2 or any(v < dtype.itemsize or MAX_ALIGNMENT % v for v in values):
        raise InvalidProblem(
            f"alignment needs two powers of two from {dtype.itemsize} to {MAX_ALIGNMENT}, "
            f"got {values}"
        )
    return values


def _checked_fusion(given: Sequence[Any], problem: Problem) -> Fusion:
    parts = []
    for name, part, kind in zip(Fusion._fields, given, map(type, PLAIN), strict=True):
        parts.append(kind(**part) if isinstance(part, Mapping) else part)
        if not isinstance(parts[-1], kind):
            raise InvalidProblem(f"{name} must be a convtune.{kind.__name__}, got {part!r}")
    fusion = Fusion(*parts)
    if problem.direction == "backward_filter" and fusion != PLAIN._replace(
        prologue=fusion.prologue
    ):
        raise InvalidProblem(
            "an epilogue or a reduction needs direction forward or backward_input, "
            "got backward_filter"
        )
    if problem.dtype != torch.int8:
        return fusion
    if problem.direction != "forward":
        raise InvalidProblem(f"int8 needs direction forward, got {problem.direction}")
    if fusion != PLAIN._replace(epilogue=fusion.epilogue):
        raise InvalidProblem(f"int8 takes no prologue and no reductions, got {fusion}")
    return fusion._replace(epilogue=_int8_epilogue(fusion.epilogue, problem))


def _int8_epilogue(epilogue: Epilogue, problem: Problem) -> Epilogue:
    arguments.one_of("in int8, activation", epilogue.activation, ("none", "relu"))
    if (count := problem.reduction_length) > _MOST_INT8_PRODUCTS:
        raise InvalidProblem(
            f"in int8, a result may sum at most {_MOST_INT8_PRODUCTS} products, which 32 bits "
            f"hold: weight={problem.weight} makes it {count}"
        )
    # An int8 problem then always counts as fused, which its rounding and saturation need.
    ones = [name for name in ("scale", "side_scale") if getattr(epilogue, name) == "one"]
    return dataclasses.replace(epilogue, **dict.fromkeys(ones, "scalar"))  # type: ignore[arg-type]


def _check_vectors(problem: Problem) -> None:
    counts = (*problem.weight[:2], *problem.alignment)
    is_int8_first = (problem.dtype, problem.layout) == (torch.int8, "channels_first")
    if not is_int8_first or any(count % VECTOR for count in counts):
        raise InvalidProblem(
            f"vectored needs int8, channels_first, and multiples of {VECTOR} as channels and "
            f"alignment: got {arguments.dtype_name(problem.dtype)}, {problem.layout}, "
            f"weight={problem.weight} and alignment={problem.alignment}"
        )
