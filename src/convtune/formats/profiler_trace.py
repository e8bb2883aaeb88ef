"""Reads the convolutions in a trace of PyTorch's profiler, as export_chrome_trace writes it.

One call leaves an event for each operator that it passes through: conv2d, convolution,
_convolution, and then a library's. Exactly one of them is read.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from convtune.core.errors import InvalidProblem, InvalidWorkload, Unsupported, summary
from convtune.core.layouts import fits_both_layouts
from convtune.formats.collector import LayerCollector, held_dtype
from convtune.formats.layer import WINDOW, ConvLayer, aten_layer, is_channels_last
from convtune.formats.table import error_at

SIGN = re.compile(r'\A\s*+(?:```\w*+\s*+)?[\[{](?s:.*?)(?:"traceEvents"\s*:|"ph"\s*:\s*"X")')
_CONVOLUTION = re.compile(r"(?!\w*::\w*(?:reorder|prepack))\w+::\w*conv(?!er)\w*")
_FENCE = re.compile(r"^```\w*", re.MULTILINE)
_FUSED = re.compile("relu|pointwise")
_OPERATOR_CATEGORIES = ("cpu_op", "operator")

_GENERAL = "stride padding dilation transposed output_padding groups"
# Each operator's leading arguments, in the order of its schema.
ARGUMENTS = {
    "aten::convolution": f"input weight bias {_GENERAL}",
    "aten::_convolution": f"input weight bias {_GENERAL}",
    "aten::convolution_backward": f"grad_output input weight bias_sizes {_GENERAL} output_mask",
    "aten::cudnn_convolution": "input weight padding stride dilation groups",
    "aten::cudnn_convolution_transpose": (
        "input weight padding output_padding stride dilation groups"
    ),
    "aten::cudnn_convolution_relu": "input weight bias stride padding dilation groups",
    "aten::cudnn_convolution_add_relu": "input weight z alpha bias stride padding dilation groups",
    "aten::miopen_convolution": "input weight bias padding stride dilation groups",
    "aten::mkldnn_convolution": "input weight bias padding stride dilation groups",
    "mkldnn::_convolution_pointwise": "input weight bias padding stride dilation groups",
    "mkldnn::_convolution_pointwise_": "other input weight bias padding stride dilation groups",
}
# What the overload of _convolution_pointwise with a second tensor takes, and how many in all.
_BINARY, _BINARY_COUNT = "input other weight bias padding stride dilation groups", 13
# These come before autocast, and do not record padding="same". They are read only if the trace
# was cut down so far that it lacks the operators inside them.
WRAPPERS = {
    f"aten::{name}{rank}d": f"input weight bias stride padding {rest}"
    for name, rest in (
        ("conv", "dilation groups"),
        ("conv_transpose", "output_padding groups dilation"),
    )
    for rank in (1, 2, 3)
}
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
}
_WHOLE = 2
_RECORDED = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")


class _Event(NamedTuple):
    thread: str
    start: float
    end: float
    name: str
    recorded: str  # JSON, so that equal calls can be counted before any becomes a layer.


def read_profiler_trace(text: str, collector: LayerCollector) -> None:
    calls = Counter((event.name, event.recorded) for event in _calls(_events(text, collector)))
    if not calls:
        raise InvalidWorkload(
            f"{collector.source}: this trace has no convolution operator of PyTorch; record it "
            "with ProfilerActivity.CPU among the activities, and with record_shapes=True"
        )
    for (name, recorded), count in calls.items():
        with collector.at(name):
            try:
                layers = list(_layers(name, json.loads(recorded), count))
            except InvalidProblem as cause:  # The profiler also records calls that raised.
                raise Unsupported(str(cause)) from None
            except (LookupError, TypeError, AttributeError, RuntimeError) as error:
                raise ValueError(f"the event's arguments are damaged ({summary(error)})") from None
            for layer in layers:
                collector.add(layer)
            if _FUSED.search(name):
                collector.remark("a fused call is tuned without its activation and side input")


def _events(text: str, collector: LayerCollector) -> list[_Event]:
    """Other events are dropped as they are parsed, since a trace can hold millions."""
    events = []

    def collect(entry: dict[str, Any]) -> dict[str, Any] | None:
        if "ph" not in entry:
            return entry
        is_operator = str(entry.get("cat", "cpu_op")).lower() in _OPERATOR_CATEGORIES
        if is_operator and entry["ph"] == "X" and _CONVOLUTION.fullmatch(str(entry.get("name"))):
            start, given = float(entry["ts"]), entry.get("args", {})
            recorded = json.dumps({key: given[key] for key in _RECORDED if key in given})
            thread = f"{entry.get('pid')} {entry.get('tid')}"
            end = start + float(entry["dur"])
            if not math.isfinite(end):
                raise ValueError(f"ts and dur must be finite, got {start} and {entry['dur']}")
            events.append(_Event(thread, start, end, entry["name"], recorded))
        return None

    try:
        # The profiler does not escape control characters in names.
        json.loads(
            _FENCE.sub("", text) if "```" in text else text, object_hook=collect, strict=False
        )
    except json.JSONDecodeError as error:
        cause = f"this trace is not valid JSON, and may be cut short ({error.msg})"
        raise error_at(collector.source, error.lineno, cause) from None
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        cause = f"an event of this trace is damaged ({summary(error)})"
        raise InvalidWorkload(f"{collector.source}: {cause}") from None
    return events


def _calls(events: list[_Event]) -> list[_Event]:
    """One event for each call: the outermost that states it in full, or else the innermost."""
    found: list[_Event] = []
    for event in sorted(events, key=lambda each: (each.thread, each.start, -each.end)):
        last = found[-1] if found else None
        # Times are rounded, so an event's ends may stick out of its parent. Its middle does not.
        if not last or last.thread != event.thread or (event.start + event.end) / 2 >= last.end:
            found.append(event)
        elif _rank(last.name) < _WHOLE and _rank(last.name) <= _rank(event.name):
            found[-1] = event
    return sorted(found, key=lambda each: each.start)


def _rank(name: str) -> int:
    """What runs inside convtune's own operators is a plan's work, and not the program's."""
    return _WHOLE if name in ARGUMENTS or name.startswith("convtune::") else int(name in WRAPPERS)


def _layers(name: str, recorded: Mapping[str, Any], count: int) -> Iterator[ConvLayer]:
    if name.startswith("convtune::"):
        raise Unsupported("convtune's own operators are recorded by `convtune run --record`")
    if not (arguments := ARGUMENTS.get(name) or WRAPPERS.get(name)):
        raise Unsupported("this operator is not a plain convolution")
    if not recorded.get("Input Dims") or not recorded.get("Concrete Inputs"):
        lacking = "strides and padding" if recorded.get("Input Dims") else "shapes"
        raise ValueError(
            f"the trace has no {lacking}; record it with "
            "torch.profiler.profile(record_shapes=True), on PyTorch 2.1 or later"
        )
    if name == "mkldnn::_convolution_pointwise" and len(recorded["Input Dims"]) == _BINARY_COUNT:
        arguments = _BINARY
    shapes, types, strides, values = (
        dict(zip(arguments.split(), recorded.get(key, ()), strict=False)) for key in _RECORDED
    )
    fields = {"transposed": "transpose" in name}
    fields |= {key: _value(key, values[key]) for key in WINDOW if key in arguments.split()}
    dtypes = {held_dtype(_DTYPES.get(types[key], types[key])) for key in ("input", "weight")}
    if len(dtypes) > 1:
        raise Unsupported(f"a layer's tensors have one dtype, got {' and '.join(sorted(dtypes))}")
    directions = [("forward", bool(shapes.get("bias")))]
    if "output_mask" in arguments:
        to_input, to_filter, to_bias = _value("output_mask", values["output_mask"])
        directions = [("backward_input", False)] * bool(to_input)
        directions += [("backward_filter", bool(to_bias))] * bool(to_filter)
    for direction, bias in directions:
        yield aten_layer(
            "",
            shapes["input"],
            shapes["weight"],
            **fields,
            count=count,
            dtype=min(dtypes),
            layout=_layout(shapes, strides),
            direction=direction,
            bias=bias,
        )


def _value(name: str, text: str) -> Any:
    """The profiler writes numbers and lists as Python does, and a string as nothing."""
    try:
        value = json.loads(text.lower())
    except json.JSONDecodeError:
        raise Unsupported(f"its {name} is not recorded as numbers, got {text[:40]!r}") from None
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _layout(shapes: Mapping[str, Any], strides: Mapping[str, Any]) -> str | None:
    """PyTorch runs a 2-D or 3-D layer in channels-last if either operand is, even if sliced."""
    if not strides:  # Older releases do not record them.
        return None
    operands = ["input", "weight"]
    if "grad_output" in shapes and all(fits_both_layouts(shapes[key]) for key in operands):
        operands = ["grad_output"]  # Both gradients fit either layout, so convtune copies nothing.
    is_last = len(shapes["weight"]) > 3 and any(
        len(shapes[key]) == len(strides[key]) > 3 and is_channels_last(shapes[key], strides[key])
        for key in operands
    )
    return "channels_last" if is_last else "channels_first"
