"""A call of aten::convolution or aten::convolution_backward: its Problems, and its answer.

On first sight PyTorch's own kernel runs. It rejects bad arguments in its own words, and shows
which strides the results must have, so convtune needs no copy of either set of rules.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from convtune.backends import platforms, stock
from convtune.core import arguments, reentrancy, torch_internals
from convtune.core.errors import InvalidProblem
from convtune.core.layouts import LAYOUTS, Layout, alignment_in, channel_sums, needs_copy
from convtune.core.problem import Axis, Direction, Problem, Shape, by_direction
from convtune.integrations.torch.dispatch import Arguments, CallInfo, DispatchEntry, Task, untraced
from convtune.runtime import state
from convtune.tuning.trial import is_out_of_memory

Tensors = Sequence[Any]  # Tensors, and None for one that is absent or not wanted.

_WINDOW = (
    "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
)
SCHEMAS = {
    "convolution": f"(Tensor input, Tensor weight, Tensor? bias, {_WINDOW})",
    "convolution_backward": (
        "(Tensor grad_output, Tensor input, Tensor weight, int[]? bias_sizes, "
        f"{_WINDOW}, bool[3] wanted)"
    ),
}
TRACED = "_convolution"  # What torch.jit.trace records: aten::convolution's arguments, then flags.


class _Role(NamedTuple):
    """One result of a call: its direction, and which of the arguments are a and b."""

    direction: Direction
    a: int
    b: int
    bias: bool = False


class AtenCall:
    """The arguments of either operator, as in SCHEMAS. The first three are its operands."""

    def __init__(self, given: Arguments, flags: Sequence[bool] = ()) -> None:
        self.arguments, self.operands = given, given[:3]
        self.flags = flags  # For PyTorch's kernel, in place of the global ones.
        self.is_backward = len(given) > 9
        self.weight_at = 2 if self.is_backward else 1
        self.window = given[4:10] if self.is_backward else given[3:]

    def by_pytorch(self, given: Arguments = ()) -> Tensors:
        settings = state.enabled_settings()
        if settings is not None and settings.deterministic and settings.mode != "off":
            with torch_internals.deterministic_cudnn():
                return self.by_stock_kernel(given or self.arguments)
        return self.by_stock_kernel(given or self.arguments)

    def by_stock_kernel(self, given: Arguments) -> Tensors:
        if self.is_backward:
            return stock.convolution_backward(*given)
        return (stock.convolution(*given, flags=self.flags),)

    def answer(self, entry: DispatchEntry | None, by_pytorch: Tensors) -> Tensors:
        """`by_pytorch` are PyTorch's results, if they have been computed already."""
        if entry is None or not any(entry.steps):
            return by_pytorch or self.by_pytorch()
        try:
            if not reentrancy.is_profiled():
                return self._run(entry)
            with reentrancy.unprofiled():  # The profiler has counted the convolution's arithmetic.
                return self._run(entry)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        return self.by_pytorch()  # With none of the entry's tensors left, it may still fit.

    def _run(self, entry: DispatchEntry) -> Tensors:
        arranged = entry.arrange(self.arguments)
        done = [step and entry.run(step, arranged) for step in entry.steps]
        if not self.is_backward:
            return [each and each.out for each in done]
        (for_input, for_weight), (_, *others, wanted) = done, self.arguments
        left = [wanted[0] and not for_input, *(each and not for_weight for each in wanted[1:])]
        results = list(self.by_pytorch([arranged[0], *others, left]) if any(left) else [None] * 3)
        if for_input:
            results[0] = for_input.out
        if for_weight:
            results[1:] = for_weight.out, for_weight.bias
            if wanted[2] and for_weight.bias is None:
                results[2] = channel_sums(arranged[0])
        return results

    def result_shapes(self) -> list[Shape | None]:
        """For a weight and a window that PyTorch has accepted before. The input may be any."""
        if self.is_backward:
            pairs = zip(self.operands[1:], self.arguments[-1], strict=False)
            return [tuple(tensor.shape) if is_wanted else None for tensor, is_wanted in pairs]
        (input, weight, _), (*window, transposed, extra, groups) = self.operands, self.window
        stride, padding, dilation, extra = (
            arguments.per_axis("window", values, weight.dim() - 2, 0)
            for values in (*window, extra or 0)
        )
        columns = zip(input.shape[2:], weight.shape[2:], stride, dilation, padding, strict=False)
        axes = [Axis(*column, column[-1]) for column in columns]
        if not transposed:
            return [(*input.shape[:1], len(weight), *(axis.outputs for axis in axes))]
        sizes = [(axis.size - 1) * axis.stride + axis.reach - 2 * axis.low for axis in axes]
        channels = weight.shape[1] * groups
        return [(*input.shape[:1], channels, *map(sum, zip(sizes, extra, strict=False)))]

    def info(self, results: Tensors) -> CallInfo:
        """`results` are strided as PyTorch's. No tasks means that convtune does not model this."""
        unmodelled = CallInfo((), is_aten=True)
        pairs = list(zip(self._roles(), results, strict=False))
        made = [result for role, result in pairs if role]
        if not made or why_not_modelled([*(t for t in self.operands if t is not None), *made]):
            return unmodelled
        used = [self.operands[i] for role, _ in pairs if role for i in (role.a, role.b)]
        # Of the layouts that the results have, the one in which the least needs copying first.
        layout = min(
            (each for each in LAYOUTS if not any(needs_copy(t, each) for t in made)),
            key=lambda each: sum(t.numel() for t in used if needs_copy(t, each)),
            default=None,
        )
        if layout is None:
            return unmodelled
        try:
            tasks = tuple(role and self._task(role, result, layout) for role, result in pairs)
        except InvalidProblem:  # PyTorch's backward operator checks less than a Problem does.
            return unmodelled
        return CallInfo(tasks, is_aten=True)

    def _roles(self) -> list[_Role | None]:
        transposed, wanted = self.window[3], self.arguments[-1]
        if not self.is_backward:
            has_bias = self.operands[2] is not None
            return [_Role("backward_input" if transposed else "forward", 0, 1, has_bias)]
        if transposed:  # That swaps the roles of grad_output and input.
            roles = [_Role("forward", 0, 2), _Role("backward_filter", 0, 1)]
        else:
            roles = [_Role("backward_input", 0, 2), _Role("backward_filter", 1, 0, wanted[2])]
        return [role if is_wanted else None for role, is_wanted in zip(roles, wanted, strict=False)]

    def _task(self, role: _Role, result: torch.Tensor, layout: Layout) -> Task:
        stride, padding, dilation, transposed, extra, groups = self.window
        a, b = self.operands[role.a], self.operands[role.b]
        input, weight, output = by_direction(role.direction, a.shape, b.shape, result.shape)
        low = arguments.per_axis("padding", padding, len(input) - 2, 0)
        extra = arguments.per_axis("output_padding", extra if transposed else 0, len(low), 0)
        problem = Problem(
            input,
            weight,
            stride,
            [(pad, max(pad - more, 0)) for pad, more in zip(low, extra, strict=True)],
            dilation,
            groups,
            role.direction,
            a.dtype,
            layout,
            a.device,
            role.bias,
            alignment=(alignment_in(a, layout), alignment_in(b, layout)),
        )
        if problem.output != tuple(output):
            raise InvalidProblem(f"output_padding={extra} reaches past the last window")
        indices = {"a": role.a, "b": role.b, "bias": 2}
        return Task.of(problem, self.arguments, indices, result.stride())


class CudnnCall(AtenCall):
    """Of torch.cudnn_convolution or its transpose, which have strides and errors of their own."""

    def by_stock_kernel(self, given: Arguments) -> Tensors:
        return (stock.cudnn_convolution(*given),)


def is_served(input: torch.Tensor, deterministic: bool, use_cudnn: bool, allow_tf32: bool) -> bool:
    """For a call with flags of its own. Plans follow the global ones, so those must give as much.

    cpp/convolution.h has the same rule.
    """
    if torch_internals.is_in_stock_kernel():
        return False
    if deterministic and not torch_internals.wants_determinism():
        return False
    return not input.is_cuda or (
        use_cudnn
        and torch_internals.is_cudnn_enabled()
        and (input.dtype != torch.float32 or allow_tf32 == torch_internals.conv_allows_tf32())
    )


def override(kernel: Callable[..., Any], key: str) -> torch.library.Library:
    """Puts the kernel, which takes an AtenCall and returns its results, in front of PyTorch's."""

    def run(*given: Any) -> Any:
        results = kernel(call := AtenCall(given))
        return tuple(results) if call.is_backward else results[0]

    def run_traced(*given: Any) -> Any:
        plain, flags = given[:9], given[9:]
        if not is_served(given[0], *flags[1:]):
            return stock.convolution(*plain, flags=flags)
        settings = state.enabled_settings()
        is_off = settings is None or settings.mode == "off"
        return kernel(AtenCall(plain, flags if is_off else ()))[0]

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in SCHEMAS:
            library.impl(name, untraced(run), key)
        library.impl(TRACED, untraced(run_traced), key)
    return library


def why_not_modelled(tensors: Sequence[torch.Tensor]) -> str | None:
    first = tensors[0]
    if first.dtype not in arguments.DTYPES.values():
        return f"convtune does not tune {first.dtype}"
    if first.is_cuda and not torch_internals.is_cudnn_enabled():
        return "torch.backends.cudnn.enabled is False"
    if first.is_cuda and not platforms.can_tune(first.device):
        return "convtune cannot tune on this GPU: see convtune doctor"
    if first.is_cpu and first.dtype == torch.float32 and not torch_internals.cpu_conv_is_exact():
        return "the program lets oneDNN round float32 operands"
    if not all((t.dtype, t.device) == (first.dtype, first.device) for t in tensors):
        return "its operands differ in dtype or device"
    return None if all(t.numel() for t in tensors) else "it is empty"
