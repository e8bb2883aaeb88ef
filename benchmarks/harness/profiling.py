"""Where a step's device time goes: each kernel, under the operator that launched it.

It shares no code with convtune.compare, which is checked against it, and which --before may lack.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity, profile

# Where each has its input, which the weight follows, and its stride.
_CONVOLUTIONS = {"aten::convolution": (0, 3), "aten::convolution_backward": (1, 4)}
_OWN_CONVOLUTIONS = ("convtune::convolve", "convtune::fused_conv")
_NO_OWNER = ("(no operator)", "")


def kernel_times(step: Callable[[], object], on_gpu: bool) -> list[dict[str, object]]:
    """Unless `on_gpu`, an operator's own host time stands in for its kernel."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with profile(activities=activities, record_shapes=True, acc_events=True) as profiler:
        step()
    events = profiler.events()
    labels = {event.name for event in events if event.is_user_annotation}
    on_device = [e for e in events if e.device_type != DeviceType.CPU and e.name not in labels]
    shares = own_shares((e.time_range.start, e.time_range.end, e.name) for e in on_device)
    times, calls, unclaimed = Counter(), Counter(), Counter()
    for event in on_device:
        unclaimed[event.name] += event.time_range.elapsed_us()
        calls[*_NO_OWNER, event.name] += 1
    for event in (each for each in events if each.device_type == DeviceType.CPU):
        if event.name == "Command Buffer Full":  # It repeats another operator's kernels.
            continue
        kernels = [(kernel.name, kernel.duration) for kernel in event.kernels]
        for name, microseconds in kernels if on_gpu else [(event.name, event.self_cpu_time_total)]:
            if name not in labels:
                key = (*_owner(event), name)
                times[key] += microseconds
                calls[key] += 1
                calls[*_NO_OWNER, name] -= 1
                unclaimed[name] -= microseconds
    times.update({(*_NO_OWNER, name): t for name, t in unclaimed.items() if t > 1})
    fields = ("operator", "layer", "kernel")
    return [
        dict(
            zip(fields, key, strict=True),
            microseconds=time * shares.get(key[2], 1),
            calls=calls[key],
        )
        for key, time in times.items()
    ]


def own_shares(runs: Iterable[tuple[float, float, str]]) -> dict[str, float]:
    """A kernel that starts early waits for the one before it, and that time must count once."""
    whole, own, busy_until = Counter(), Counter(), -math.inf
    for start, end, name in sorted(runs):
        whole[name] += end - start
        own[name] += max(end - max(start, busy_until), 0)
        busy_until = max(busy_until, end)
    return {name: own[name] / time for name, time in whole.items() if time}


def _owner(event: FunctionEvent) -> tuple[str, str]:
    """A convolution owns all that runs beneath it, such as copies and the sum for its bias."""
    owner, above = (event.name, ""), event
    while above is not None:
        if above.name in _CONVOLUTIONS:
            owner = (above.name, _layer(above))
        elif above.name.startswith(_OWN_CONVOLUTIONS) and above.input_shapes:
            owner = (above.name, " * ".join(map(_joined, above.input_shapes[:2])))
        above = above.cpu_parent
    return owner


def _joined(values: list[int]) -> str:
    return "x".join(map(str, values))


def _layer(event: FunctionEvent) -> str:
    first, window = _CONVOLUTIONS[event.name]
    text = " * ".join(map(_joined, event.input_shapes[first : first + 2]))
    if values := event.concrete_inputs[window : window + 4]:
        stride, _, dilation, transposed = values
        for mark, sizes in (("s", stride), ("d", dilation)):
            text += f" {mark}{_joined(sizes)}" if sizes and max(sizes) > 1 else ""
        text += " transposed" * bool(transposed)
    return text
