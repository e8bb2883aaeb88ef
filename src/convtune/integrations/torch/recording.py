"""Counts the convolutions that a program runs, while PyTorch's own kernels compute them."""

import functools
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from convtune.core import torch_internals
from convtune.core.arguments import dtype_name
from convtune.core.errors import InvalidProblem, Unsupported
from convtune.core.layouts import fits_both_layouts, is_dense
from convtune.core.problem import Problem
from convtune.formats.collector import LayerCollector, held_dtype
from convtune.formats.layer import WINDOW, ConvLayer, aten_layer
from convtune.formats.request import Request
from convtune.integrations.torch import compiling, hooks
from convtune.integrations.torch.aten import AtenCall, Tensors, is_served, override
from convtune.integrations.torch.dispatch import CallInfo, untraced
from convtune.runtime import state

aten = torch.ops.aten


class _Geometry(NamedTuple):
    input: tuple[int, ...]
    weight: tuple[int, ...]
    window: tuple[Any, ...]


class _Call(NamedTuple):
    geometry: _Geometry
    dtype: torch.dtype
    is_channels_last: bool
    direction: str
    bias: bool
    refuses_tf32: bool


class Recording:
    """Sees every thread's calls from start() to stop(). It cannot be used beside enable()."""

    def __init__(self, on_call: Callable[[AtenCall, Tensors], object] | None = None) -> None:
        self._on_call = on_call
        self._calls: Counter[_Call | Problem] = Counter()
        self._lock = threading.Lock()
        self._libraries: list[torch.library.Library] = []

    def start(self) -> None:
        self._libraries = [override(self._kernel, key) for key in ("CPU", "CUDA")]
        self._libraries.append(library := torch.library.Library("aten", "IMPL"))
        for operator in (aten.cudnn_convolution.default, aten.cudnn_convolution_transpose.default):
            kernel = untraced(functools.partial(self._cudnn_kernel, operator))
            library.impl(operator, kernel, "BackendSelect", with_keyset=True)
        state.call_observers.append(self._count_own)
        compiling.install(hooks.is_enabled)

    def stop(self) -> None:
        if self._libraries:
            state.call_observers.remove(self._count_own)
        while self._libraries:
            torch_internals.unregister(self._libraries.pop())

    def layers(self, source: str, request: Request) -> list[ConvLayer]:
        """In the order of their first calls. The directions of one layer share its name."""
        collector, names = LayerCollector(source, request), dict[object, str]()
        with self._lock:
            calls = list(self._calls.items())
        for call, count in calls:
            geometry = call.geometry if isinstance(call, _Call) else _geometry_of(call)
            name = names.setdefault(geometry, f"conv.{len(names)}")
            with collector.at(name):
                collector.add(_layer(name, call, count))
        return collector.layers()

    def _count_own(self, info: CallInfo) -> None:
        if info.algorithm is None:  # A call that names its algorithm needs no decision.
            with self._lock:
                self._calls.update(task.problem for task in info.tasks if task)

    def _cudnn_kernel(self, operator: Any, keys: Any, *given: Any) -> Any:
        result = operator.redispatch(torch_internals.below_backend_select(keys), *given)
        input, weight, padding, *extra, stride, dilation, groups, _, deterministic, tf32 = given
        if is_served(input, deterministic, True, tf32):
            window = (stride, padding, dilation, bool(extra), extra[0] if extra else 0, groups)
            self._count(AtenCall((input, weight, None, *window)), [result])
        return result

    def _kernel(self, call: AtenCall) -> Tensors:
        results = call.by_stock_kernel(call.arguments)
        self._count(call, results)
        return results

    def _count(self, call: AtenCall, results: Tensors) -> None:
        if torch_internals.is_tracing():  # Such a call is never tuned, and its sizes are tensors.
            return
        if self._on_call:
            self._on_call(call, results)
        input, weight = call.operands[call.weight_at - 1 : call.weight_at + 1]
        if call.is_backward:
            wanted = call.arguments[-1]
            kinds = [("backward_input", False), ("backward_filter", bool(wanted[2]))]
        else:
            wanted, kinds = [True], [("forward", call.operands[2] is not None)]
        window = tuple(tuple(part) if isinstance(part, list) else part for part in call.window)
        geometry = _Geometry(tuple(input.shape), tuple(weight.shape), window)
        last = _ran_channels_last([*itertools.compress(results[:2], wanted), input, weight])
        could_use_tf32 = input.is_cuda and input.dtype == torch.float32
        refuses_tf32 = could_use_tf32 and not torch_internals.conv_allows_tf32()
        with self._lock:
            for direction, bias in itertools.compress(kinds, wanted):
                self._calls[_Call(geometry, input.dtype, last, direction, bias, refuses_tf32)] += 1


def _geometry_of(problem: Problem) -> _Geometry:
    return _Geometry(problem.input, problem.weight, problem.axes)


def _ran_channels_last(tensors: Sequence[torch.Tensor]) -> bool:
    """The first tensor whose shape tells the layouts apart decides."""
    telling = (t for t in tensors if t.layout == torch.strided and not fits_both_layouts(t.shape))
    return any(is_dense(t.shape, t.stride(), "channels_last") for t in itertools.islice(telling, 1))


def _layer(name: str, call: _Call | Problem, count: int) -> ConvLayer:
    try:
        if isinstance(call, Problem):
            return ConvLayer.of_problem(name, call, count)
        return aten_layer(
            name,
            call.geometry.input,
            call.geometry.weight,
            **dict(zip(WINDOW, call.geometry.window, strict=True)),
            count=count,
            dtype=held_dtype(dtype_name(call.dtype)),
            layout="channels_last" if call.is_channels_last else "channels_first",
            direction=call.direction,
            bias=call.bias,
            tf32=False if call.refuses_tf32 else None,
        )
    except InvalidProblem as cause:  # PyTorch ran it, so the limit is convtune's.
        raise Unsupported(str(cause)) from None
