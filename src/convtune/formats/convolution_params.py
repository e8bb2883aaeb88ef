"""Reads the ConvolutionParams dump that PyTorch prints when a call to cuDNN fails.

Its form is that of operator<< in PyTorch's cudnn/ConvShared.cpp and cudnn/Descriptors.cpp. Fields
are searched for by name, since logs put a prefix before each line and web pages join the lines.
"""

import re

from convtune.formats.collector import LayerCollector, held_dtype
from convtune.formats.layer import ConvLayer, check_rank

SIGN = re.compile(r"ConvolutionParams(?=\s|\\n)(?=(?s:.){0,400}?data_type\s*=\s*(?:CUDNN_|\(unk))")
# The next dump begins with a program, whose keyword arguments look like fields.
_END = re.compile(r"ConvolutionParams|import torch|Pointer addresses|\Z")
_TENSOR = re.compile(r"(input|output|weight):\s*(?:Tensor|Filter)Descriptor")
_DTYPES = {
    "CUDNN_DATA_FLOAT": "float32",
    "CUDNN_DATA_DOUBLE": "float64",
    "CUDNN_DATA_HALF": "float16",
    "CUDNN_DATA_BFLOAT16": "bfloat16",
    "(unknown data-type 9)": "bfloat16",  # From a PyTorch that had no name for it yet.
}
_LAYOUTS = {
    **dict.fromkeys(("Contiguous", "CUDNN_TENSOR_NCHW"), "channels_first"),
    **dict.fromkeys(("ChannelsLast", "ChannelsLast3d", "CUDNN_TENSOR_NHWC"), "channels_last"),
}
_WORD = r"\w+|\(unknown data-type \d+\)"
_NUMBER = r"\d{1,18}(?![\w.])"


def read_convolution_params(text: str, collector: LayerCollector) -> None:
    line, counted_to = 1, 0
    for start in SIGN.finditer(text):
        line, counted_to = line + text.count("\n", counted_to, start.start()), start.start()
        dump = text[start.end() : next(_END.finditer(text, start.end())).start()]
        with collector.at(f"line {line}"):
            # Each rank of a job prints the same failure.
            collector.add(_layer(dump.replace("\\n", "\n")), counted=False)


def _layer(dump: str) -> ConvLayer:
    """The dump is the same for all three directions, and cuDNN is not given the bias."""
    params, *parts = _TENSOR.split(dump)
    tensors = dict(zip(parts[::2], parts[1::2], strict=True))
    if missing := [name for name in ("input", "output", "weight") if name not in tensors]:
        raise ValueError(
            f"the dump has no descriptor of its {missing[0]}; copy it down to 'Pointer addresses'"
        )
    if len(parts) > 2 * len(tensors):
        raise ValueError("the lines of several dumps are mixed; keep those of one process")
    input, output, weight = (_shape(tensors[name]) for name in ("input", "output", "weight"))
    check_rank(rank := len(input) - 2)
    # Each list has three entries, of which 2-D layers leave the last at 0.
    stride, padding, dilation = (
        _numbers(_field(params, name, rf"\[(?:\s*{_NUMBER}\s*,?){{{rank},3}}\]"))[:rank]
        for name in ("stride", "padding", "dilation")
    )
    dtype = held_dtype(_DTYPES.get(kind := _field(params, "data_type", _WORD), kind))
    if "memory_format" in params:
        layout = _field(params, "memory_format", _WORD)
    else:
        layout = _field(tensors["weight"], "tensor_format", _WORD)
    if layout not in _LAYOUTS:
        raise ValueError(f"the layout must be one of {', '.join(_LAYOUTS)}, got {layout[:40]!r}")
    refuses_tf32 = dtype == "float32" and re.search(r"allow_tf32\s*=\s*false", params, re.I)
    layer = ConvLayer.of(
        "",
        input,
        weight,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=int(_field(params, "groups", _NUMBER)),
        dtype=dtype,
        layout=_LAYOUTS[layout],
        tf32=False if refuses_tf32 else None,
    )
    if (computed := layer.problem("cpu").output) != output:
        raise ValueError(
            "the output's shape must follow from input, weight, stride, padding and dilation: "
            f"they give {computed}, but it is {output}"
        )
    return layer


def _shape(descriptor: str) -> tuple[int, ...]:
    rank = int(_field(descriptor, "nbDims", r"[1-8]\b"))
    return _numbers(_field(descriptor, "dimA", rf"(?:{_NUMBER}\s*,\s*){{{rank - 1}}}{_NUMBER}"))


def _field(text: str, name: str, value: str) -> str:
    if not (key := re.search(rf"\b{name}\s*=\s*", text)):
        raise ValueError(f"the dump lacks its line '{name} = ...'")
    if not (found := re.compile(value).match(text, key.end())):
        got = text[key.end() :].partition("\n")[0]
        raise ValueError(f"{name} is incomplete, or not as PyTorch prints it: {got[:40]!r}")
    return found[0]


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
