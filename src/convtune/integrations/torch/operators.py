"""convtune's own operators, which need no enable().

convtune::convolve is any direction of any plain Problem. The three directions are each other's
derivatives, so gradients of every order are tuned too. convtune::fused_conv is described in
fused.py; convtune::fused_conv_inference is the same without a derivative.

The others are for the graph pass, and have no derivative. convtune::convolve_prologue first scales,
shifts and activates `a`. convtune::convolve_statistics and convtune::fused_conv_statistics also
return what convtune::statistics would for their result. See statistics.py, channelwise.py and
pooling.py.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from convtune.core import reentrancy, torch_internals
from convtune.core.errors import InvalidProblem
from convtune.core.fusion import EXTENTS, OPERAND_NAMES, Extent, Prologue, Reductions
from convtune.core.layouts import Layout, alignment_in, channel_sums, dense_strides
from convtune.core.problem import Direction, Problem
from convtune.core.settings import Settings
from convtune.integrations.torch import conventions, dispatch, fused, pooling, untuned
from convtune.integrations.torch.channelwise import ChannelwiseCall
from convtune.integrations.torch.dispatch import CallInfo, DispatchEntry, Task
from convtune.integrations.torch.fused import FusedCall
from convtune.integrations.torch.pooling import PoolCall, PoolGradientCall
from convtune.integrations.torch.statistics import (
    StatisticsCall,
    by_tensor_operations,
    empty_statistics,
)
from convtune.launch import native
from convtune.runtime import state

_T = TypeVar("_T")
Results = list[torch.Tensor]
WithStatistics = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # out, mean and variance.

_CONVOLVE_SCHEMA = (
    "(Tensor a, Tensor b, Tensor? bias, str direction, SymInt[] out_shape, SymInt[] stride, "
    "SymInt[] low, SymInt[] high, SymInt[] dilation, SymInt groups, bool channels_last, "
    "str? algorithm, bool insist)"
)
_PROLOGUE_SCHEMA = _CONVOLVE_SCHEMA.replace(
    ")", ", Tensor? source_scale, Tensor? source_shift, str activation, float negative_slope)"
)
# For each direction, how to get the gradients of a and b: a direction, and its two operands.
_DERIVATIVES = {
    "forward": (("backward_input", "gradient", "b"), ("backward_filter", "a", "gradient")),
    "backward_input": (("forward", "gradient", "b"), ("backward_filter", "gradient", "a")),
    "backward_filter": (("backward_input", "b", "gradient"), ("forward", "a", "gradient")),
}
# A schema's types, as cpp/operators.h spells them. A capital is for an optional one.
_KINDS = {"Tensor": "t", "List[int]": "l", "int": "i", "float": "f", "bool": "b", "str": "s"}
_KINDS["List[Tensor]"] = "m"


class ConvolveCall(NamedTuple):
    """The schema's arguments. `a` and `b` are as in a Problem, and `insist` as in a CallInfo."""

    a: torch.Tensor
    b: torch.Tensor
    bias: torch.Tensor | None
    direction: Direction
    out_shape: Sequence[int]
    stride: Sequence[int]
    low: Sequence[int]
    high: Sequence[int]
    dilation: Sequence[int]
    groups: int
    channels_last: bool
    algorithm: str | None
    insist: bool
    source_scale: torch.Tensor | None = None
    source_shift: torch.Tensor | None = None
    activation: str = "none"
    negative_slope: float = 0.0
    statistics: Extent = "none"

    @property
    def layout(self) -> Layout:
        return "channels_last" if self.channels_last else "channels_first"

    @property
    def prologue(self) -> Prologue:
        given = [each for each in (self.source_scale, self.source_shift) if each is not None]
        allowed = [[], [self.a.shape[1:2]] * 2, [self.a.shape[:2]] * 2]  # In the order of EXTENTS.
        if (shapes := [each.shape for each in given]) not in allowed:
            raise InvalidProblem(
                f"source_scale and source_shift must both have the shape {list(self.a.shape[1:2])} "
                f"or {list(self.a.shape[:2])}, got {list(map(list, shapes))}"
            )
        return Prologue(self.activation, EXTENTS[allowed.index(shapes)], self.negative_slope)

    def empty_result(self) -> torch.Tensor:
        return self.a.new_empty_strided(self.out_shape, dense_strides(self.out_shape, self.layout))

    def info(self) -> CallInfo:
        a, b, layout = self.a, self.b, self.layout
        problem = Problem(
            self.out_shape if self.direction == "backward_input" else a.shape,
            self.out_shape if self.direction == "backward_filter" else b.shape,
            self.stride,
            list(zip(self.low, self.high, strict=True)),
            self.dilation,
            self.groups,
            self.direction,
            a.dtype,
            layout,
            a.device,
            self.bias is not None,
            alignment=(alignment_in(a, layout), alignment_in(b, layout)),
            prologue=self.prologue,
            reductions=Reductions(self.statistics),
        )
        # Kernels see only addresses, so they would read past a tensor that is too small.
        if (shapes := (a.shape, b.shape, tuple(self.out_shape))) != problem.shapes:
            raise InvalidProblem(
                f"for {problem}, a, b and the result must have the shapes {problem.shapes}, "
                f"got {tuple(map(tuple, shapes))}"
            )
        conventions.check_dtype("b", b, a)
        conventions.check_dtype("bias", self.bias, a)
        conventions.check_per_channel("bias", self.bias, problem.bias_size)
        task = Task.of(problem, self, {name: i for i, name in enumerate(self._fields)})
        return CallInfo((task,), self.algorithm, self.insist)


Call = ConvolveCall | FusedCall | StatisticsCall
UntunedCall = ChannelwiseCall | PoolCall | PoolGradientCall


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    # The gradients' calls repeat every argument from `stride` to `algorithm`.
    a, b, _bias, ctx.direction, _out_shape, *ctx.repeated, _insist = inputs
    ctx.save_for_backward(a, b)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    a, b = ctx.saved_tensors
    named = {"a": a, "b": b, "gradient": gradient}
    results: list[Any] = [None] * len(ctx.needs_input_grad)
    for index, (direction, first, second) in enumerate(_DERIVATIVES[ctx.direction]):
        if ctx.needs_input_grad[index]:
            operands = (named[first], named[second], None)
            shape = (a, b)[index].shape
            results[index] = convolve(*operands, direction, shape, *ctx.repeated, False)
    if ctx.needs_input_grad[2]:
        results[2] = channel_sums(gradient)
    return tuple(results)


def answer(call: Call) -> tuple[Results, DispatchEntry | None]:
    """Every call that the launcher does not answer itself. Also the entry, if it may keep that."""
    settings = dispatch.settings_in_force()
    # A number that is an operand may change from call to call, unless it is 1 and so left out.
    described: list[Any] = list(call)
    for index in _NUMBERS[type(call)]:
        described[index] = described[index] == 1
    signature = dispatch.signature(described, type(call), settings)
    is_lasting, entry = True, dispatch.table.get(signature)
    with torch_internals.below_autograd(), torch_internals.without_autocast():
        if entry is None or not entry.is_current:
            if isinstance(call, FusedCall):
                fused.check(call)
                if not call.input.numel() or not call.weight.numel():
                    out = fused.without_products(call)
                    return [out, *by_tensor_operations(out, call.statistics)], None
                if rewritten := fused.with_scales_applied(call):
                    return answer(rewritten)[0], None
            entry, is_lasting = _prepare(call, settings)
            if entry is None:
                return by_tensor_operations(call[0], call.statistics), None
            if is_lasting:
                dispatch.table.put(signature, entry)
            if is_lasting and settings.mode != "off":
                _install(settings)
        for observe in () if isinstance(call, StatisticsCall) else state.call_observers:
            observe(entry.info)
        (step,) = filter(None, entry.steps)
        done = entry.run(step, entry.arrange(call))
    results = [] if isinstance(call, StatisticsCall) else [done.out]
    if call.statistics != "none":
        results += [done.extras["mean"], done.extras["variance"]]
    is_native = is_lasting and settings.mode != "off" and settings.launcher != "python"
    return results, entry if is_native else None


def _prepare(call: Call, settings: Settings) -> tuple[DispatchEntry | None, bool]:
    """Also whether the entry may serve later calls."""
    if isinstance(call, StatisticsCall):
        call.check()
        return call.prepare(settings), True
    info = call.info()
    is_lasting = info.algorithm is not None or not (
        reentrancy.is_inside_convtune() or torch_internals.is_capturing(call[0].device)
    )
    return (info if is_lasting else info._replace(algorithm="default")).prepare(
        settings
    ), is_lasting


def _answer_untuned(call: UntunedCall) -> tuple[Results, untuned.Entry | None]:
    settings = dispatch.settings_in_force()
    described = [*call.inputs, call.formula] if isinstance(call, ChannelwiseCall) else call
    signature = dispatch.signature(described, type(call), settings)
    with torch_internals.below_autograd(), torch_internals.without_autocast():
        if (entry := untuned.table.get(signature)) is None:
            call.check()
            if (entry := call.prepare(settings)) is None:
                return call.by_tensor_operations(), None
            untuned.table.put(signature, entry)
            _install(settings)
        return entry.run(call.inputs), None if settings.launcher == "python" else entry


def _install(settings: Settings) -> None:
    with reentrancy.signals_relayed():  # The launcher may have to be built.
        native.install_operators(_FOR_LAUNCHER, settings)


def _empty_results(call: Call | UntunedCall) -> Results:
    if isinstance(call, UntunedCall):
        call.check()
        return call.empty_results()
    if isinstance(call, StatisticsCall):
        call.check()
        return empty_statistics(call.input, call.statistics)
    out = call.empty_result()
    return [out, *empty_statistics(out, call.statistics)]


_NUMBERS: dict[type, set[int]] = {}  # The arguments of each kind of call that are such operands.
_FOR_LAUNCHER: list[native.Operator] = []
CALL_CLASSES: dict[object, Any] = {}  # By operator.


def _define(
    name: str, schema: str, kind: Any, *derivative: Any, like: str = "", results: int = 1
) -> Any:
    """`derivative` is a backward function and its setup. An operator shares `like`'s entries.

    With no number of `results`, it returns a list.
    """

    def respond(call: Any) -> tuple[Results, Any]:
        return _answer_untuned(call) if isinstance(call, UntunedCall) else answer(call)

    def handle_miss(*arguments: Any) -> list[Any]:
        tensors, entry = respond(kind(*arguments))
        return [*tensors, entry and entry.encoded]

    def returned(tensors: Results) -> Any:
        return tensors[0] if results == 1 else tuple(tensors) if results else tensors

    def fake(*arguments: Any) -> Any:
        return returned(_empty_results(kind(*arguments)))

    library, qualified = dispatch.library, f"convtune::{name}"
    returns = ", ".join(["Tensor"] * results) or "Tensor[]"
    library.define(f"{name}{schema} -> ({returns})", tags=[torch.Tag.pt2_compliant_tag])
    # The launcher's kernels, which are for CPU and CUDA, outrank this one once it is loaded.
    kernel = dispatch.untraced(lambda *arguments: returned(respond(kind(*arguments))[0]))
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(qualified, fake, lib=library)
    if derivative:
        backward, save = derivative
        torch.library.register_autograd(qualified, backward, setup_context=save, lib=library)
    if not like:
        dispatch.define_miss_handler(name, schema, handle_miss)
    operator = getattr(torch.ops.convtune, name).default
    CALL_CLASSES[operator] = kind
    kinds = "".join(map(_kind_of, torch_internals.schema_of(operator).arguments))
    _NUMBERS[kind] = {index for index, letter in enumerate(kinds) if letter == "n"}
    handler = f"convtune::serve_{like or name}"
    _FOR_LAUNCHER.append(native.Operator(name, handler, kinds, bool(derivative)))
    return operator


def _with_extent(schema: str) -> str:
    return re.sub(r"=\w+", "", schema).replace(")", ", str statistics)")


def _kind_of(argument: Any) -> str:
    if argument.type.kind() == "OptionalType":
        return _KINDS[str(argument.type.getElementType())].upper()
    letter = _KINDS[str(argument.type)]
    if letter == "f" and argument.name in OPERAND_NAMES:
        return "n"
    return "B" if argument.default_value is False else letter


convolve = _define("convolve", _CONVOLVE_SCHEMA, ConvolveCall, _backward, _save)
fused_conv = _define("fused_conv", fused.SCHEMA, FusedCall, fused.backward, fused.save)
fused_conv_inference = _define("fused_conv_inference", fused.SCHEMA, FusedCall, like="fused_conv")
statistics = _define("statistics", _with_extent("(Tensor input)"), StatisticsCall, results=2)
convolve_prologue = _define("convolve_prologue", _PROLOGUE_SCHEMA, ConvolveCall)
convolve_statistics = _define(
    "convolve_statistics", _with_extent(_PROLOGUE_SCHEMA), ConvolveCall, results=3
)
fused_conv_statistics = _define(
    "fused_conv_statistics", _with_extent(fused.SCHEMA), FusedCall, results=3
)
run_formula = _define("channelwise", "(Tensor[] inputs, str formula)", ChannelwiseCall, results=0)
max_pool = _define("max_pool", pooling.SCHEMA, PoolCall, results=2)
max_pool_gradient = _define("max_pool_gradient", pooling.GRADIENT_SCHEMA, PoolGradientCall)
UNTUNED = (run_formula, max_pool, max_pool_gradient)


def call_convolve(*arguments: Any) -> torch.Tensor:
    """As convolve(*arguments), but a known call skips torch.ops' reading of the arguments."""
    return _by_shortcut("convolve", convolve, arguments)


def call_fused_conv(*arguments: Any) -> torch.Tensor:
    return _by_shortcut("fused_conv", fused_conv, arguments)


def call_fused_conv_inference(*arguments: Any) -> torch.Tensor:
    return _by_shortcut("fused_conv_inference", fused_conv_inference, arguments)


def call_statistics(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return _by_shortcut("statistics", statistics, arguments)


def call_convolve_prologue(*arguments: Any) -> torch.Tensor:
    return _by_shortcut("convolve_prologue", convolve_prologue, arguments)


def call_convolve_statistics(*arguments: Any) -> WithStatistics:
    return _by_shortcut("convolve_statistics", convolve_statistics, arguments)


def call_fused_conv_statistics(*arguments: Any) -> WithStatistics:
    return _by_shortcut("fused_conv_statistics", fused_conv_statistics, arguments)


def _by_shortcut(name: str, operator: Any, arguments: tuple[Any, ...]) -> _T:  # type: ignore[type-var]
    shortcut = None if torch.compiler.is_dynamo_compiling() else native.shortcuts.get(name)
    out: Any = shortcut(arguments) if shortcut else None
    return operator(*arguments) if out is None else out  # type: ignore[no-any-return]


def run_fused(call: FusedCall) -> torch.Tensor:
    """Calls the tuned operator, or PyTorch's separate operations where that cannot run."""
    if conventions.is_left_to_pytorch(call.input, call.algorithm, fused.DTYPES):
        conventions.unrecorded(fused.check, call)
        return fused.unfused(call)
    return _by_shortcut("fused_conv", fused_conv, call.without_statistics())
