"""Reads the convolutions of an ONNX model: in its graph, its subgraphs and its functions.

Their sizes come from onnx_shapes, which needs the onnx package and no weights.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx  # type: ignore[import-not-found]
import onnx.inliner  # type: ignore[import-not-found]

from convtune.core.arguments import per_axis
from convtune.core.arithmetic import ceil_div
from convtune.core.errors import InvalidWorkload, Unsupported, summary
from convtune.formats.collector import LayerCollector, model_dtype
from convtune.formats.layer import ConvLayer, SpatialAxis, check_rank, fitted_layer
from convtune.formats.onnx_shapes import (
    DEFAULT_SIZE,
    MOST_SIZES,
    Tensor,
    graphs,
    subgraphs,
    tensors_of,
    with_data_sizes,
    with_shapes,
)
from convtune.formats.request import Request

_READ = {("", "Conv"), ("", "ConvTranspose"), ("com.microsoft", "FusedConv")}
_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_OF_TRANSPOSED = ("output_padding", "output_shape")
_DTYPES = {"float": "float32", "double": "float64"}

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def read_onnx(data: bytes, source: str, request: Request) -> list[ConvLayer]:
    collector = LayerCollector(source, request)
    try:
        model = _without_weights(onnx.load_model_from_string(data), source)
        names, unset, has_batch = _bind_inputs(model, source, request)
        model = with_shapes(model)
        if not unset:
            model, sizes = with_data_sizes(model, request.dims, _is_convolution)
            names += sizes
            if assumed := [f"--dim {name}=N" for name in sizes if name not in request.dims]:
                request.remark(
                    f"{source}: a size that depends on the data is taken to be {DEFAULT_SIZE}; "
                    f"set it with {' '.join(assumed)}"
                )
        request.report_unused_dims(names, source)
        for node, tensors in _convolutions(model.graph, {}):
            name = node.name or node.output[0]
            with collector.at(f"node {name}"):
                _check_node(node, collector)
                layer = _layer(name, node, tensors, unset)
                if request.batch and not has_batch:
                    layer = replace(layer, input=(request.batch, *layer.input[1:]))
                collector.add(layer)
                if node.op_type == "FusedConv":
                    collector.remark("a FusedConv is tuned without its activation")
    except InvalidWorkload:
        raise
    except Exception as error:  # onnx and protobuf have no common base for theirs.
        raise InvalidWorkload(f"{source}: this ONNX model is damaged ({summary(error)})") from None
    return collector.layers()


def _is_convolution(node: Any) -> bool:
    return bool(re.search("Conv(?!ert)", node.op_type))


def _convolutions(
    graph: Any, outer: Mapping[str, Tensor]
) -> Iterator[tuple[Any, Mapping[str, Tensor]]]:
    tensors = {**outer, **tensors_of(graph)}
    for node in graph.node:
        if _is_convolution(node):
            yield node, tensors
        for inner in subgraphs(node):
            yield from _convolutions(inner, tensors)


def _check_node(node: Any, collector: LayerCollector) -> None:
    if (node.domain.removeprefix("ai.onnx"), node.op_type) not in _READ:
        kind = f"{node.domain}.{node.op_type}".removeprefix(".")
        raise Unsupported(f"only Conv and ConvTranspose are read, got {kind}")
    read = _ATTRIBUTES + _OF_TRANSPOSED * (node.op_type == "ConvTranspose")
    for name in (each.name for each in node.attribute):
        if name not in read and not (node.op_type == "FusedConv" and name.startswith("activation")):
            collector.unknown(name, read)


def _layer(name: str, node: Any, tensors: Mapping[str, Tensor], unset: list[str]) -> ConvLayer:
    input, weight = (tensors.get(each, Tensor(0, None)) for each in node.input[:2])
    if input.shape is None or weight.shape is None:
        if unset:
            flags = " ".join(f"--dim {each}=N" for each in unset)
            raise ValueError(
                f"the model's input has dynamic sizes; give {flags}, or --batch and --image-size"
            )
        raise Unsupported(
            "its sizes cannot be inferred: they come from a loop, a branch, a list in the data or "
            "an operator that onnx does not know, or the given sizes do not fit the model"
        )
    if 0 in (*input.shape, *weight.shape):
        raise Unsupported(f"a tensor is empty: input={input.shape}, weight={weight.shape}")
    element = onnx.TensorProto.DataType.Name(input.element).lower()
    return _layer_of_attributes(
        name,
        input.shape,
        weight.shape,
        {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute},
        transposed=node.op_type == "ConvTranspose",
        dtype=model_dtype(_DTYPES.get(element, element)),
        bias=any(node.input[2:3]),
    )


def _layer_of_attributes(
    name: str,
    input: Sequence[int],
    weight: Sequence[int],
    attributes: Mapping[str, Any],
    *,
    transposed: bool,
    **fields: Any,
) -> ConvLayer:
    check_rank(rank := len(input) - 2)
    auto = attributes.get("auto_pad", b"").decode(errors="replace") or "NOTSET"
    if auto not in _AUTO_PADS:
        raise ValueError(f"auto_pad must be one of {', '.join(_AUTO_PADS)}, got {auto!r}")
    pads = (auto == "NOTSET" and attributes.get("pads")) or [0] * 2 * rank
    if len(weight) != len(input) or len(pads) != 2 * rank:
        raise ValueError(
            f"input={tuple(input)} needs a weight of {len(input)} axes and {2 * rank} pads, "
            f"got weight={tuple(weight)} and pads={tuple(pads)}"
        )
    stride, dilation = (per_axis(k, attributes.get(k, 1), rank) for k in ("strides", "dilations"))
    extra = per_axis("output_padding", attributes.get("output_padding", 0), rank, 0)
    # Older exporters put the batch and the channels in output_shape too.
    wanted = attributes.get("output_shape", [])[-rank:]
    axes = []
    for i, (size, taps) in enumerate(zip(input[2:], weight[2:], strict=True)):
        reach, step = (taps - 1) * dilation[i] + 1, stride[i]
        low, total = pads[i], pads[i] + pads[rank + i]
        if transposed:
            whole = (size - 1) * step + reach + extra[i]
            outputs = whole - total
            if wanted or auto.startswith("SAME"):
                outputs = per_axis("output_shape", wanted, rank)[i] if wanted else size * step
                low = _low(whole - outputs, auto)
        elif auto.startswith("SAME"):
            outputs = ceil_div(size, step)
            low = _low((outputs - 1) * step + reach - size, auto)
        else:
            outputs = (size + total - reach) // step + 1
        axes.append(SpatialAxis(size, taps, step, dilation[i], low, outputs))
    fields |= {"groups": attributes.get("group", 1), "transposed": transposed}
    return fitted_layer(name, input[:2], weight[:2], axes, **fields)


def _low(total: int, auto: str) -> int:
    """Only SAME_UPPER puts the odd element at the end."""
    return max(total + (auto != "SAME_UPPER"), 0) // 2


def _bind_inputs(model: Any, source: str, request: Request) -> tuple[list[str], list[str], bool]:
    """Sets dynamic sizes. Returns their names, those left open, and whether the batch is one."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    shapes = []
    for value in inputs:
        dims = value.type.tensor_type.shape.dim
        for axis, dim in enumerate(dims):
            if not _is_fixed(dim) and dim.dim_param in ("", "?", "None"):
                dim.dim_param = f"{value.name}.{axis}"
        shapes.append([dim.dim_value if _is_fixed(dim) else dim.dim_param for dim in dims])
    names = list(dict.fromkeys(size for each in shapes for size in each if isinstance(size, str)))
    own = {name: size for name, size in request.dims.items() if name in names}
    sizes = replace(request, dims=own).bind(shapes, source)  # Others may depend on the data.
    for dim in (dim for value in inputs for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]
    for graph in graphs(model.graph):
        for value in (*graph.value_info, *graph.output):
            for dim in value.type.tensor_type.shape.dim:
                if not _is_fixed(dim):
                    dim.Clear()  # Some exporters write -1, which would contradict inference.
    has_batch = any(shape and isinstance(shape[0], str) for shape in shapes)
    return names, [name for name in names if name not in sizes], has_batch


def _without_weights(model: Any, source: str) -> Any:
    """Shape inference would copy the weights several times. Functions are inlined too."""
    if not model.graph.node:
        raise InvalidWorkload(f"{source}: this ONNX model has no graph; the file may be cut short")
    for graph in graphs(model.graph):
        for tensor in graph.initializer:
            if math.prod(tensor.dims) > MOST_SIZES:
                for field in ("raw_data", "float_data", "int32_data", "double_data"):
                    tensor.ClearField(field)
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _is_fixed(dim: Any) -> bool:
    return bool(dim.dim_value > 0)
