"""Where a step's time goes, from PyTorch's profiler: by kind of work, and by layer."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self, get_args

from torch.autograd import DeviceType  # type: ignore[attr-defined]

from convtune.core.problem import Axis
from convtune.formats.profiler_trace import ARGUMENTS

Event = Any  # The profiler's FunctionEvent.
Kind = Literal["convolution", "norm", "pointwise", "copies", "products", "host"]
KINDS: tuple[Kind, ...] = get_args(Kind)

# The first match in the name of an operator, or of a kernel that has none, decides. Inductor names
# a kernel after all the operators around it, so a bias has "convolution" in its name.
_RULES: list[tuple[str, Kind]] = [
    (r"^convtune::autotune", "host"),
    (r"^triton_tem.*convolution", "convolution"),
    (r"^triton_tem", "products"),
    (r"(batch|group|layer|instance|rms|weight)_?norm|bn_[fb]w|^convtune(::|_)statistics", "norm"),
    (r"^triton_|compiledfxgraph", "pointwise"),
    (r"^convtune(::|_)(pointwise|channelwise|prologue|finish|max_pool)", "pointwise"),
    (r"^convtune_rearrange", "copies"),
    (r"conv(?!ert)|fprop|dgrad|wgrad", "convolution"),
    (r"attention|flash|fmha|gemm|nvjet|cutlass|linear$|matmul|einsum|mm_?$|lstm|gru", "products"),
    (r"copy|memcpy|nchwtonhwc|nhwctonchw|pad|upsample|shuffle|repeat", "copies"),
    (r"::(to|clone|contiguous|cat|stack|reshape|flatten|roll|flip|type_as)$", "copies"),
    (r"", "pointwise"),
]
# These only cast or pad, and then call aten::convolution.
_WRAPPER = re.compile(r"aten::(conv(_transpose)?[123]d|_convolution_mode)$")
# Such as "Command Buffer Full". The profiler also gives it the kernels of an operator with its id.
_CUDAS_OWN = re.compile(r"[A-Z]\w*( [A-Z]\w*)+|cu(da)?[A-Z]\w*")
_COMPILED = "CompiledFxGraph"
_TRACED = ("aten::_convolution", "aten::cudnn_convolution", "aten::cudnn_convolution_transpose")


class Geometry(NamedTuple):
    """What tells layers apart in a profile. The shapes are those of the forward call."""

    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool

    @classmethod
    def of(cls, input: Any, weight: Any, stride: Any, dilation: Any, transposed: Any) -> Self:
        rank = len(weight) - 2
        stride, dilation = ((tuple(each) * rank)[:rank] for each in (stride, dilation))
        return cls(tuple(input), tuple(weight), stride, dilation, bool(transposed))


class Work(NamedTuple):
    """`readings` are the layers that a call may belong to, the likeliest first."""

    operator: str
    kind: Kind
    is_compiled: bool = False
    readings: tuple[Geometry, ...] = ()

    @property
    def is_convtunes(self) -> bool:
        return self.operator.startswith("convtune")

    @property
    def has_own_flags(self) -> bool:
        return self.operator in _TRACED


@dataclass
class Profile:
    """Of one step. On a GPU the times are the kernels', and on a CPU the operators' own."""

    wall_seconds: float = 0.0
    on_gpu: bool = False
    trains: bool = False
    seconds: dict[Work, float] = field(default_factory=lambda: defaultdict(float))
    forward_calls: dict[Geometry, float] = field(default_factory=lambda: defaultdict(float))

    @classmethod
    def of(cls, events: Sequence[Event], steps: int, wall_seconds: float) -> Self:
        kernels = list(kernel_times(events))
        profile = cls(wall_seconds / steps, on_gpu=bool(kernels))
        on_host = [event for event in events if event.device_type == DeviceType.CPU]
        for event, name, microseconds in kernels or _operator_times(on_host):
            profile.seconds[_work_of(event, name)] += microseconds / 1e6 / steps
        for event in on_host:
            profile.trains |= event.name.startswith("autograd::engine")
            if event.name in ("aten::convolution", *_TRACED) and _owner(event) is event:
                profile.forward_calls[_readings(event)[0]] += 1 / steps
        return profile

    def fitted_to(self, step_seconds: float) -> Self:
        """With the times as parts of a real step. The profiler slows the host, but not a GPU."""
        whole = max(sum(self.seconds.values()), step_seconds if self.on_gpu else self.wall_seconds)
        seconds = {work: time * step_seconds / whole for work, time in self.seconds.items()}
        return replace(self, wall_seconds=step_seconds, seconds=seconds)

    @property
    def shares(self) -> dict[Kind, float]:
        shares = dict.fromkeys(KINDS, 0.0)
        for work, seconds in self.seconds.items():
            shares[work.kind] += seconds / self.wall_seconds
        shares["host"] += max(1 - sum(shares.values()), 0)
        return shares

    @property
    def calls_convtune(self) -> bool:
        """Whether convtune's own operators ran, as the graph pass and its functions make them."""
        return any(work.is_convtunes and work.kind != "host" for work in self.seconds)


def kernel_times(events: Sequence[Event]) -> Iterator[tuple[Event | None, str, float]]:
    """Each kernel's microseconds, with the operator that launched it if the profiler knows one."""
    labels = {event.name for event in events if event.is_user_annotation}
    kernels = [e for e in events if e.device_type != DeviceType.CPU and e.name not in labels]
    shares = _own_shares(kernels)
    unclaimed = defaultdict[str, float](float)
    for kernel in kernels:
        unclaimed[kernel.name] += kernel.time_range.elapsed_us()
    for event in (each for each in events if not _CUDAS_OWN.fullmatch(each.name)):
        for kernel in (each for each in event.kernels if each.name in shares):
            unclaimed[kernel.name] -= kernel.duration
            yield event, kernel.name, kernel.duration * shares[kernel.name]
    yield from ((None, name, time * shares[name]) for name, time in unclaimed.items() if time > 1)


def _own_shares(kernels: Iterable[Event]) -> dict[str, float]:
    """A kernel that starts early waits for the one before it, and that time must count once."""
    whole, own = defaultdict[str, float](float), defaultdict[str, float](float)
    busy_until = -math.inf
    for start, end, name in sorted((k.time_range.start, k.time_range.end, k.name) for k in kernels):
        whole[name] += end - start
        own[name] += max(end - max(start, busy_until), 0)
        busy_until = max(busy_until, end)
    return {name: own[name] / time for name, time in whole.items() if time}


def _operator_times(events: Iterable[Event]) -> Iterator[tuple[Event, str, float]]:
    """Inductor's loops for a CPU have no events, and show as their graph's own time."""
    for event in events:
        if _COMPILED in event.name or _owner(event) is not None:
            yield event, _COMPILED, event.self_cpu_time_total


def _work_of(event: Event | None, kernel: str) -> Work:
    is_compiled = any(_COMPILED in each.name for each in _outermost_first(event))
    if (owner := _owner(event)) is not None:
        return Work(owner.name, kind_of(owner.name), is_compiled, _readings(owner))
    return Work(kernel, kind_of(kernel), is_compiled or kernel.startswith("triton_"))


def kind_of(name: str) -> Kind:
    # A library's template arguments mention copies and padding, whatever the kernel does.
    text = (name if "at::native" in name else name.partition("<")[0]).lower()
    return next(kind for pattern, kind in _RULES if re.search(pattern, text))


def _outermost_first(event: Event | None) -> list[Event]:
    return [] if event is None else [*_outermost_first(event.cpu_parent), event]


def _owner(event: Event | None) -> Event | None:
    """The operator that the program called. A convolution owns its copies, and its bias."""
    operators = [
        each
        for each in _outermost_first(event)
        if re.fullmatch(r"\w+::\w+", each.name) and not _WRAPPER.match(each.name)
    ]
    layers = (each for each in operators if _has_layer(each.name))
    return next(layers, operators[0] if operators else None)


def _has_layer(name: str) -> bool:
    return name.startswith(("aten::convolution", *_TRACED, "convtune::conv", "convtune::fused"))


def _readings(event: Event) -> tuple[Geometry, ...]:
    name, shapes, values = event.name, event.input_shapes, event.concrete_inputs
    if name in ("aten::convolution", "aten::convolution_backward", *_TRACED):
        names = ARGUMENTS[name].split()
        shape, value = (dict(zip(names, each, strict=False)) for each in (shapes, values))
        stride, dilation = value["stride"], value["dilation"]
        transposed = value.get("transposed", name.endswith("transpose"))
        ways = [(shape["input"], shape["weight"], transposed)]
    elif name.startswith("convtune::fused"):  # Forward, or a transposed layer's input gradient.
        (a, b), (stride, low, high, dilation) = shapes[:2], values[8:12]
        columns = zip(a[2:], b[2:], stride, dilation, low, high, strict=True)
        out = [a[0], b[0], *(Axis(*column).outputs for column in columns)]
        ways = [(a, b, False), (out, b, True)]
    elif name.startswith("convtune::convolve"):  # The profiler does not record the direction.
        (a, b), (out, stride, _, _, dilation) = shapes[:2], values[4:9]
        ways = [(a, b, False), (a, b, True), (out, b, False), (out, b, True)]
        ways += [(a, out, False), (b, out, True)]
    else:
        return ()
    return tuple(Geometry.of(x, w, stride, dilation, transposed) for x, w, transposed in ways)
