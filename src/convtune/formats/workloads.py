"""Finds a workload, built in or by its path, and hands it to the reader of its format."""

import functools
import gzip
import io
import os
import re
import sys
import zlib
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import IO, Any

import torch

from convtune.core.errors import InvalidWorkload, how_to_install, summary
from convtune.formats import (
    benchdnn,
    benchdnn_log,
    convolution_params,
    hlo,
    miopen,
    onednn_verbose,
    profiler_trace,
    stablehlo,
    zoo,
)
from convtune.formats.collector import LayerCollector
from convtune.formats.csv_file import read_csv, resembles_csv
from convtune.formats.exported import read_exported
from convtune.formats.layer import ConvLayer
from convtune.formats.request import Request
from convtune.formats.table import plain_text

_MOST_BYTES = 64 << 20
_MOST_MODEL_BYTES = 2 << 30  # Protobuf's own limit.
_MOST_TRACE_BYTES = 1 << 30
# The first that a text shows the sign of reads it. Those with a name can share a log, and so are
# reported if another comes first.
_TEXT_FORMATS = (
    (profiler_trace.SIGN, profiler_trace.read_profiler_trace, None),
    (miopen.COMMAND, miopen.read_miopen, None),
    (benchdnn_log.RESULT, benchdnn.read_benchdnn, "benchdnn's results"),
    (onednn_verbose.CONVOLUTION, onednn_verbose.read_onednn_verbose, "oneDNN's verbose lines"),
    (convolution_params.SIGN, convolution_params.read_convolution_params, "ConvolutionParams"),
    (stablehlo.SIGN, stablehlo.read_stablehlo, "StableHLO"),
    (hlo.SIGN, hlo.read_hlo, "HLO"),
    (benchdnn_log.COMMAND, benchdnn.read_benchdnn, None),
    (benchdnn_log.BATCH_LINE, benchdnn.read_benchdnn, None),
    (onednn_verbose.SIGN, onednn_verbose.read_onednn_verbose, None),
)
_FORMATS = (
    "convtune reads CSV with the columns input and weight, ONNX and torch.export models, PyTorch "
    "profiler traces, PyTorch's ConvolutionParams dump, HLO, StableHLO, XLA's autotune dumps, "
    "MIOpenDriver commands, benchdnn's batch files and output, and oneDNN's verbose log"
)
# Protobuf has no magic number, but a model starts with ir_version and then another of its fields.
_ONNX = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")
_ZIP = b"PK\x03\x04"
_CUDNN_CALL = b"__cudnn$conv"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # In a log that was written for a terminal.
_GZIP = b"\x1f\x8b"
_JSON = re.compile(rb'\s*[\[{]\s*["{]')
_HEAD_BYTES = 64
_PLAIN = Request()

_BUILTIN_FILES = ("small", "inception", "suite", "models")


def read_workload(workload: str | Path, request: Request = _PLAIN) -> list[ConvLayer]:
    """A built-in name, - for standard input, a path, a model's name, or a line of a text format.

    That is their order of rank, except that timm:NAME and torchvision:NAME are always models.
    """
    if workload == "-":
        return _read_stream(sys.stdin.buffer, "stdin", request)
    path = os.path.expanduser(workload)  # noqa: PTH111  Path's raises for a name such as ~$a.csv.
    if isinstance(workload, str):
        if layers := _builtin_layers(workload.lower()):
            return _resized(layers, workload, request)
        if zoo.names_a_package(workload):
            return zoo.read_model(workload, request)
        if not os.path.lexists(path) and (layers := _without_file(workload, request)):
            return layers
    try:
        with Path(path).open("rb") as file:
            return _read_stream(file, path, request)
    except FileNotFoundError:
        raise InvalidWorkload(
            f"{workload}: there is no such file or built-in workload; the built-in ones are "
            f"{', '.join(builtin_names())}. Other models are timm:NAME and torchvision:NAME"
        ) from None
    except OSError as error:
        raise InvalidWorkload(f"{workload}: cannot be read: {error.strerror}") from None


def parse_workload(data: bytes, source: str, request: Request = _PLAIN) -> list[ConvLayer]:
    """`source` names the data in messages."""
    return _read_stream(io.BytesIO(data), source, request)


def _without_file(workload: str, request: Request) -> list[ConvLayer]:
    if re.fullmatch(r"\w+", workload) and (package := zoo.package_with(workload)):
        return zoo.read_model(f"{package}:{workload}", request)
    if layers := _read_log(workload, "argument", request):
        return _resized(layers, "argument", request)
    return []


def _read_stream(file: IO[bytes], source: str, request: Request) -> list[ConvLayer]:
    head = file.read(_HEAD_BYTES)
    if not head.startswith(_GZIP):
        return _read_unpacked(head, file, source, request)
    try:
        with gzip.open(io.BytesIO(_rest(head, file, source, _MOST_MODEL_BYTES))) as unpacked:
            return _read_unpacked(unpacked.read(_HEAD_BYTES), unpacked, source, request)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidWorkload(
            f"{source}: this gzip file is damaged or cut short ({summary(error)})"
        ) from None


def _read_unpacked(head: bytes, file: Any, source: str, request: Request) -> list[ConvLayer]:
    """Formats are told apart here, by content."""
    if head.startswith(_ZIP):
        # Of a file, only the graph is read, however large the weights are.
        whole = (
            file if file.seekable() else io.BytesIO(_rest(head, file, source, _MOST_MODEL_BYTES))
        )
        return read_exported(whole, source, request)
    most = _MOST_TRACE_BYTES if _JSON.match(head) else _MOST_BYTES
    data = _rest(head, file, source, _MOST_MODEL_BYTES if _ONNX.match(head) else most)
    if _ONNX.match(head) and _CUDNN_CALL not in data:  # A binary autotune dump starts alike.
        return _read_onnx(data, source, request)
    return _resized(_read_text(data, source, request), source, request)


def _rest(head: bytes, file: IO[bytes], source: str, most: int) -> bytes:
    parts, size = [head], len(head)
    while size <= most and (part := file.read(1 << 24)):
        parts.append(part)
        size += len(part)
    if size > most:
        raise InvalidWorkload(f"{source}: a workload can have at most {most >> 20} MiB")
    return b"".join(parts)


def _read_text(data: bytes, source: str, request: Request) -> list[ConvLayer]:
    try:
        text = plain_text(data, source)
    except InvalidWorkload as error:
        if _CUDNN_CALL not in data:
            raise InvalidWorkload(f"{error}. {_FORMATS}") from None
        text = data.decode("latin-1")  # A binary autotune dump holds its HLO as text.
    # CSV comes first, as its cells may quote any of the others.
    try:
        return read_csv(text, source, request)
    except InvalidWorkload as error:
        if not text or text.isspace() or resembles_csv(text, source, needs_rows=True):
            raise
        as_csv = error
    if layers := _read_log(_COLOUR.sub("", text), source, request):
        return layers
    if resembles_csv(text, source, needs_rows=False):
        raise as_csv
    raise InvalidWorkload(f"{source}: the format of this file is not known. {_FORMATS}")


def _read_log(text: str, source: str, request: Request) -> list[ConvLayer]:
    """A dump, script or log of another program. Empty if the text looks like none."""
    for rank, (sign, read, _) in enumerate(_TEXT_FORMATS):
        if sign.search(text):
            read(text, collector := LayerCollector(source, request))
            layers = collector.layers()
            # A trace holds nothing else, and searching it takes longer than reading it.
            for other, _, name in () if sign is profiler_trace.SIGN else _TEXT_FORMATS[rank + 1 :]:
                if name and other.search(text):
                    request.remark(f"{source}: a file is read as one format; passed over: {name}")
            return layers
    return []


def _read_onnx(data: bytes, source: str, request: Request) -> list[ConvLayer]:
    try:
        from convtune.formats.onnx_model import read_onnx
    except ImportError as error:
        raise InvalidWorkload(
            f"{source}: ONNX models need onnx: {how_to_install('onnx')} ({summary(error)})"
        ) from None
    return read_onnx(data, source, request)


def _resized(layers: list[ConvLayer], source: str, request: Request) -> list[ConvLayer]:
    """A list of layers can change its batch, but does not say how their sizes follow an image's."""
    request.bind([], source)  # With no inputs to bind, it reports --dim and --image-size as unused.
    if request.batch is None:
        return layers
    return [replace(layer, input=(request.batch, *layer.input[1:])) for layer in layers]


def builtin_names() -> list[str]:
    return [*_BUILTIN_FILES, *dict.fromkeys(map(_model_of, _read_builtin("models")))]


def _builtin_layers(name: str) -> list[ConvLayer]:
    """Empty if no built-in workload has this name."""
    if name in _BUILTIN_FILES:
        return list(_read_builtin(name))
    return [layer for layer in _read_builtin("models") if _model_of(layer) == name]


def default_workload(device: torch.device) -> tuple[str, str]:
    """The name and dtype of a workload that tunes on this device while the user waits."""
    if device.type == "cpu":
        return "small", "float32"
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return "resnet50", "bfloat16" if has_bfloat16 else "float16"


def _model_of(layer: ConvLayer) -> str:
    return layer.name.rpartition(".")[0]


@functools.cache
def _read_builtin(name: str) -> tuple[ConvLayer, ...]:
    file = resources.files("convtune.formats") / "data" / f"{name}.csv"
    return tuple(read_csv(file.read_text(encoding="utf-8"), name))
