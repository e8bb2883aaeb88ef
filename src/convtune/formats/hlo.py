"""Finds the convolutions in HLO text: a module, lines of a log, or an autotune dump.

A log is not valid HLO as a whole, so each convolution is cut out, with its operands' types,
before the rewriter's parser sees it.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from convtune.core.errors import Unsupported
from convtune.formats.collector import LayerCollector, held_dtype
from convtune.formats.layer import ConvLayer, SpatialAxis, fitted_layer
from convtune.rewriter import (
    Canonical,
    DimensionNumbers,
    GeneralConvolution,
    InvalidHlo,
    Reading,
    parse,
    readings,
    shortlist,
)
from convtune.rewriter.hlo import FIELDS, read_window
from convtune.rewriter.hlo_syntax import Instruction, Token, instructions, spelled, tokenize

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_ARRAY = r"[a-z]\w*+\[[^\[\]\n]*+\](?:\{[^{}\n]*+\})?"
# A cuDNN call gives a tuple: its result, then its workspace.
_HEAD = re.compile(
    rf"(?<![\w.%-])(?:(?P<name>%?[\w.-]++)\s*+=\s*+)?"
    rf"(?:(?:(?P<array>{_ARRAY})|\((?P<first>{_ARRAY})(?:,\s*+{_ARRAY})*+\))\s*+)?"
    r"(?P<opcode>[a-z][\w-]*+)\("
)
_OPERANDS = re.compile(r"(?:[^()]|\([^()]*+\))*+\)")
_OPERAND = re.compile(rf"({_ARRAY})?\s*+%?([\w.-]*+)\s*+[,)]")
_KEY = re.compile(r"\s*+,\s*+(?:/\*.*?\*/\s*+)?([\w-]++)\s*+=\s*+")
_WORD = re.compile(rf"{_STRING}|[^\s,{{}}\"]++")
_BRACE = re.compile(rf"{_STRING}|[{{}}]")
_DUMPED = re.compile(rf'\bhlo"?\s*:\s*({_STRING})')
_COMMENT = re.compile(r"^[ \t]*(?://|#(?!\S)).*", re.MULTILINE)
SIGN = re.compile(r"HloModule\s|dim_labels\s*=|__cudnn\$conv|\sconvolution\(|\bhlo\"?: \"")
_READ = ("window", "dim_labels", "feature_group_count", "batch_group_count", "convolution_kind")
# These leave the layer as it is.
_IGNORED = re.compile(
    "metadata|backend_config|frontend_attributes|sharding|operand_precision|precision_config|"
    "algorithm|statistics|origin|control-predecessors|schedule|api_version|custom_call_\\w+|"
    "operand_layout_constraints|output_to_operand_aliasing"
)

# The direction, and where input, filter and output stand among the two operands and the result.
_CUDNN_TARGETS = {
    "Forward": ("forward", (0, 1, 2)),
    "ForwardGraph": ("forward", (0, 1, 2)),
    "BiasActivationForward": ("forward", (0, 1, 2)),
    "BackwardInput": ("backward_input", (2, 1, 0)),
    "BackwardFilter": ("backward_filter", (0, 2, 1)),
}

_MOST_USUAL_TAPS = 7


class _Call(NamedTuple):
    """A convolution or a custom call. `defined` has the heads of earlier instructions, by name."""

    line: int
    head: re.Match[str]
    defined: dict[str, re.Match[str]]


def read_hlo(text: str, collector: LayerCollector) -> None:
    text, dumped = _DUMPED.subn(_unescaped, _COMMENT.sub("", text))
    for call in _calls(text):
        with collector.at(f"line {call.line}"):
            try:
                layer = _layer(call, collector)
            except InvalidHlo as error:  # Its line number is within the excerpt, not the file.
                raise ValueError(re.sub(r"^line \d+: ", "", str(error))) from None
            if layer:  # A dump repeats a convolution for each device.
                collector.add(layer, counted=not dumped)


def _unescaped(field: re.Match[str]) -> str:
    """A dump's quoted HLO. Its line breaks become spaces, which keeps the file's line numbers."""
    return re.sub(r"\\(.)", lambda pair: pair[1].replace("n", " "), field[1][1:-1])


def _calls(text: str) -> Iterator[_Call]:
    defined: dict[str, re.Match[str]] = {}
    line, counted_to = 1, 0
    for head in _HEAD.finditer(text):
        is_instruction = head["name"] or head["array"] or head["first"]
        is_alone = not text[max(head.start() - 1, 0) : head.start()].strip()
        if head["opcode"] in ("convolution", "custom-call") and (is_instruction or is_alone):
            line += text.count("\n", counted_to, head.start())
            counted_to = head.start()
            yield _Call(line, head, defined)
        if head["name"] and head["array"]:
            defined[head["name"].removeprefix("%")] = head


def _layer(call: _Call, collector: LayerCollector) -> ConvLayer | None:
    head = call.head
    operands, attributes = _operands_and_attributes(head)
    target = re.match(r'"?__cudnn\$conv(\w+)', attributes.get("custom_call_target", ""))
    if head["opcode"] == "custom-call" and not target:
        if "dim_labels" in attributes:
            raise Unsupported(
                "a custom call must have a __cudnn$conv target, "
                f"got {attributes.get('custom_call_target', 'none')}"
            )
        return None
    for key in attributes:
        if key not in _READ and not _IGNORED.fullmatch(key):
            if key in FIELDS:
                raise ValueError(f"{key} must stand inside window={{...}}")
            collector.unknown(key, _READ)
    lines = [
        _stub(name, known)
        for written, name in _OPERAND.findall(operands)
        # In a log, a name can come from another module. Its written type then differs.
        if (known := call.defined.get(name)) and written in ("", known["array"])
    ]
    lines.append(
        f"{head['array'] or head['first'] or ''} {head['opcode']}({operands}"
        + "".join(f", {key}={attributes[key]}" for key in _READ if key in attributes)
    )
    text, name = "\n".join(lines), (head["name"] or "").removeprefix("%")
    if re.search(r"[\[,]\s*(?:<=|\?)", text):
        raise Unsupported("its shapes are dynamic")
    if not target:
        return layer_of(name, parse(text))
    layer = _layer_of_call(name, target[1], instructions(tokenize(text))[-1])
    if target[1] in ("BiasActivationForward", "ForwardGraph"):
        collector.remark("a fused call is tuned without its activation and side input")
    return layer


def _stub(name: str, head: re.Match[str]) -> str:
    """An operand's definition, down to what tells a gradient from a forward convolution."""
    if head["opcode"] == "reverse":
        _, attributes = _operands_and_attributes(head)
        return f"{name} = {head['array']} reverse(), dimensions={attributes.get('dimensions')}"
    opcode = "constant" if head["opcode"] == "constant" else "parameter"
    return f"{name} = {head['array']} {opcode}()"


def _operands_and_attributes(head: re.Match[str]) -> tuple[str, dict[str, str]]:
    """The operands' text includes their closing bracket."""
    text = head.string
    if not (operands := _OPERANDS.match(text, head.end())):
        raise ValueError(f"the bracket of {head['opcode']}( is never closed")
    attributes, at = {}, operands.end()
    while key := _KEY.match(text, at):
        at = _end_of_value(text, key.end())
        if key[1] in attributes:
            raise ValueError(f"{key[1]} is given twice")
        attributes[key[1]] = text[key.end() : at]
    if lost := re.compile(rf"[\s,]*+({'|'.join(_READ)})=").match(text, at):
        raise ValueError(f"one comma must stand before {lost[1]}")
    return operands[0], attributes


def _end_of_value(text: str, start: int) -> int:
    if not text.startswith("{", start):
        return word.end() if (word := _WORD.match(text, start)) else start
    depth = 0
    for token in _BRACE.finditer(text, start):
        depth += (token[0] == "{") - (token[0] == "}")
        if not depth:
            return token.end()
    return len(text)  # Logs cut long lines short, most often in an attribute that is not read.


def _layer_of_call(name: str, target: str, call: Instruction) -> ConvLayer:
    """`target` follows __cudnn$conv. Window and dim_labels are always the forward ones."""
    if target not in _CUDNN_TARGETS:
        raise Unsupported(f"__cudnn$conv{target} is not known")
    direction, order = _CUDNN_TARGETS[target]
    result, labels = call.array_type(), call.attribute("dim_labels")
    if len(call.operands) < 2 or result is None or labels is None:
        raise ValueError("a cuDNN call needs two operands, its result's shape and dim_labels")
    first = call.operands[0]
    if not any(token.text == "[" for token in first.written) and first.definition is None:
        raise Unsupported("its operands are named without their shapes; give the whole module")
    types = [first.array_type(), call.operands[1].array_type(), result]
    dtype = held_dtype(types[0].dtype)
    input, weight, output = (types[at].shape for at in order)
    window = call.attribute("window")
    fields = read_window(window) if window else {}
    fields.pop("size", None)
    conv = _forward(input, weight, labels.text, fields)
    if conv.out_shape != output:
        raise ValueError(
            "the output's shape must follow from input, filter, window and dim_labels: "
            f"they give {conv.out_shape}, but it is {output}"
        )
    if max(conv.lhs_dilation, default=1) > 1:
        raise Unsupported(f"cuDNN has no lhs_dilate, got {conv.lhs_dilation}")
    written = first.definition.declared if first.definition else first.written
    channels = (conv.dimensions.out if order[0] else conv.dimensions.lhs)[1]
    return fitted_layer(
        name,
        [input[axis] for axis in conv.dimensions.lhs[:2]],
        [weight[axis] for axis in conv.dimensions.rhs[:2]],
        [
            SpatialAxis(a.size, a.taps, a.stride, a.rhs_dilation, a.low, a.outputs)
            for a in conv.axes
        ],
        groups=conv.feature_group_count,
        dtype=dtype,
        layout="channels_last" if _innermost(written, len(input)) == channels else "channels_first",
        direction=direction,
        bias=target == "BiasActivationForward",
    )


def _forward(
    input: tuple[int, ...], weight: tuple[int, ...], labels: str, window: dict[str, Any]
) -> GeneralConvolution:
    # Groups are taken from the shapes, as a filter's gradient may state them as batch groups.
    numbers, groups = DimensionNumbers.from_labels(labels), 1
    if len(input) == len(weight) == len(numbers.lhs) and weight[numbers.rhs[1]]:
        groups = max(input[numbers.lhs[1]] // weight[numbers.rhs[1]], 1)
    return GeneralConvolution(input, weight, labels, feature_group_count=groups, **window)


def _innermost(written: list[Token], rank: int) -> int:
    """A layout such as {1,3,2,0} lists the axes from the innermost."""
    layout = next((spelled(token.inside) for token in written if token.text == "{"), "")
    first = re.match("[0-9]{1,2}", layout)
    return int(first[0]) if first else rank - 1


def layer_of(name: str, conv: GeneralConvolution) -> ConvLayer:
    """The layer that a general convolution computes, or is a gradient of."""
    reading = _reading(conv.before_reverse())
    if not isinstance(core := reading.core, Canonical):
        raise Unsupported(core.reason)
    return ConvLayer.of(
        name,
        core.input,
        core.weight,
        stride=core.stride,
        padding=core.padding,
        dilation=core.dilation,
        groups=core.groups,
        dtype=conv.dtype,
        layout=reading.layout,
        direction=reading.direction,
        bias=False,
    )


def _reading(conv: GeneralConvolution) -> Reading:
    """As written, if it looks like a plain or transposed layer; else shortlist's first.

    The shortlist alone would not do: a deep layer's image can be smaller than its filter, and the
    two should still not trade places.
    """
    batch, features = conv.dimensions.lhs[:2]  # A filter's gradient has them the other way round.
    is_plain = batch < features and conv.batch_group_count == 1 and conv.kind in (None, "forward")
    is_gradient = any(a.reversal or a.lhs_dilation > 1 or min(a.low, a.high) < 0 for a in conv.axes)
    if is_plain and not is_gradient:
        xlas, *others = readings(conv)
        if xlas.direction == "forward":
            return xlas
        if all(axis.taps <= _MOST_USUAL_TAPS for axis in conv.axes):
            return next(each for each in others if (each.direction, each.a) == ("forward", "lhs"))
    if is_plain and (direction := _direction_with_rhs_as_filter(conv)):
        for each in readings(conv):
            if (each.direction, each.a) == (direction, "lhs"):
                return each
    return shortlist(conv)[0]


def _direction_with_rhs_as_filter(conv: GeneralConvolution) -> str | None:
    """None unless the text shows that rhs is a filter. Only a filter is reversed."""
    if _is_transposed(conv):
        return "backward_input"
    if not any(a.reversal for a in conv.axes):
        return None
    # A gradient has no stride. It is padded by less than its filter, plus the rows that a strided
    # layer never read.
    could_be_gradient = all(
        a.stride == 1 and a.low < a.reach and a.high < a.reach + a.lhs_dilation - 1
        for a in conv.axes
    )
    if any(a.lhs_dilation > 1 for a in conv.axes):
        return "backward_input" if could_be_gradient else None
    # As a gradient, this would be that of a layer with more padding than image.
    sliding = [a for a in conv.axes if a.taps > 1]
    shrinks = sliding and all(a.outputs < a.taps and a.low == a.high == 0 for a in sliding)
    return "backward_input" if could_be_gradient and not shrinks else "forward"


def _is_transposed(conv: GeneralConvolution) -> bool:
    """Whether it is a transposed layer, or the input gradient of a strided one.

    Neither has padding as wide as its filter.
    """
    return any(a.lhs_dilation > 1 for a in conv.axes) and all(
        a.stride == 1 and max(a.low, a.high) <= (a.taps - 1) * a.rhs_dilation for a in conv.axes
    )
