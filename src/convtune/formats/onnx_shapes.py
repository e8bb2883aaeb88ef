"""Finds the shapes of an ONNX model's tensors, without its weights and without running it.

ONNX's inference stops at a size that the graph computes, so small tensors are evaluated here. It
also stops at a size that depends on the data, such as the length of a synthesised sound. That size
is named after the tensor in which it first appears, and the user can set it like an input's.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx  # type: ignore[import-not-found]
import onnx.reference  # type: ignore[import-not-found]

MOST_SIZES = 1024  # A larger tensor holds weights, not sizes.
DEFAULT_SIZE = 100
_MOST_ROUNDS = 200
# Exporters compute sizes with these.
_FOLDED = frozenset(
    {"Constant", "ConstantOfShape", "Identity", "Cast", "Gather", "Slice", "Concat", "Reshape"}
    | {"Squeeze", "Unsqueeze", "Transpose", "Add", "Sub", "Mul", "Div", "Mod", "Neg", "Floor"}
    | {"Ceil", "Max", "Min", "Equal", "Where", "Not", "ReduceProd", "Expand", "Range", "Tile"}
    | {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Abs", "Round", "Clip"}
    | {"Pow", "Sqrt", "Reciprocal", "CastLike", "ReduceMax", "ReduceMin", "ReduceSum", "ScatterND"}
)
# The inputs whose values decide the result's shape.
_SIZE_INPUTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "TopK", "Split", "OneHot"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Slice": (1, 2),
    "Resize": (3,),
}
# One axis of the result is as long as the number of things that the operator found.
_COUNTING = ("NonZero", "NonMaxSuppression", "Compress", "Unique")
_WHOLE = (onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.BOOL)


class Tensor(NamedTuple):
    element: int
    shape: tuple[int, ...] | None


def tensors_of(graph: Any) -> dict[str, Tensor]:
    return {name: _tensor(kind) for name, kind in _types_of(graph).items()}


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def with_shapes(model: Any) -> Any:
    """Folding goes through a graph at once. ONNX's pass takes shapes in and out of subgraphs."""
    for _ in range(_MOST_ROUNDS):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        if not _fold(model.graph, model, {}, {}):
            break
    return model


def with_data_sizes(
    model: Any, given: Mapping[str, int], is_needed: Callable[[Any], bool]
) -> tuple[Any, dict[str, int]]:
    """Sets the sizes that depend on the data, as far as the needed nodes' operands depend on them.

    Returns the model with its shapes, and the sizes by name. One size can hide the next.
    """
    sizes: dict[str, int] = {}
    for _ in range(_MOST_ROUNDS):
        found = _DataSizes(model.graph, given).set_for(is_needed)
        if found.keys() <= sizes.keys():
            break
        sizes |= found
        model = with_shapes(model)
    return model, sizes


class _DataSizes:
    """Walks back from tensors of unknown shape to the numbers that would make it known."""

    def __init__(self, graph: Any, given: Mapping[str, int]) -> None:
        self._graph, self._given = graph, given
        self._nodes = [node for each in graphs(graph) for node in each.node]
        self._producers = {name: node for node in self._nodes for name in node.output}
        self._types = {name: kind for g in graphs(graph) for name, kind in _types_of(g).items()}
        self._data = _from_data(graph)
        self._found: dict[str, int] = {}

    def set_for(self, is_needed: Callable[[Any], bool]) -> dict[str, int]:
        wanted = [(self._shape, name) for n in self._nodes if is_needed(n) for name in n.input[:2]]
        seen = set()
        while wanted:
            if (step := wanted.pop()) not in seen and step[1]:
                seen.add(step)
                wanted += step[0](step[1])
        return self._found

    def _known(self, name: str) -> tuple[int, ...] | None:
        return _tensor(self._types[name]).shape if name in self._types else None

    def _shape(self, name: str) -> list[Any]:
        """Like _value, it returns what has to be known first."""
        node = self._producers.get(name)
        if node is None or self._known(name) is not None:
            return []
        inner = [value.name for graph in subgraphs(node) for value in graph.output]
        if unknown := [
            each for each in (*node.input, *inner) if each and self._known(each) is None
        ]:
            return [(self._shape, each) for each in unknown]
        dims = self._types[name].tensor_type.shape.dim if name in self._types else []
        if node.op_type in _COUNTING:
            open_axes = [axis for axis, dim in enumerate(dims) if not dim.HasField("dim_value")]
            if len(open_axes) == 1 and name in self._data:
                dims[open_axes[0]].dim_value = self._size(name)
            return []
        positions = _SIZE_INPUTS.get(node.op_type, ())
        return [(self._value, each) for at, each in enumerate(node.input) if at in positions]

    def _value(self, name: str) -> list[Any]:
        node, shape = self._producers.get(name), self._known(name)
        if shape is None:
            return [(self._shape, name)]
        if node and node.op_type in ("Shape", "Size"):
            return [(self._shape, node.input[0])]
        if node and node.op_type in _FOLDED and not self._starts_a_size(node):
            return [(self._value, each) for each in node.input]
        if name in self._data and math.prod(shape) == 1 and (node is None or len(node.output) == 1):
            kind = onnx.helper.tensor_dtype_to_np_dtype(self._types[name].tensor_type.elem_type)
            value = np.full(shape, self._size(name), kind)
            if node is None:
                self._graph.initializer.append(onnx.numpy_helper.from_array(value, name))
            else:
                _make_constant(node, value)
        return []

    def _starts_a_size(self, node: Any) -> bool:
        """Whether it makes one number of data. Set there, all sizes that follow from it agree."""
        operands = [name for name in node.input if name in self._data]
        if not operands or self._elements(node.output[0]) != 1:
            return False
        if node.op_type == "Gather":  # Either from a list of sizes, or from data.
            source = self._producers.get(node.input[0])
            return source is None or source.op_type != "Concat"
        return node.op_type.startswith("Reduce") or any(
            self._elements(name) != 1 or self._types[name].tensor_type.elem_type not in _WHOLE
            for name in operands
        )

    def _elements(self, name: str) -> int | None:
        return None if (shape := self._known(name)) is None else math.prod(shape)

    def _size(self, name: str) -> int:
        return self._found.setdefault(name, self._given.get(name, DEFAULT_SIZE))


def _from_data(graph: Any) -> set[str]:
    """The tensors whose values the inputs' shapes do not settle."""
    data: set[str] = set()
    for each in graphs(graph):
        data |= {value.name for value in each.input} - {tensor.name for tensor in each.initializer}
        for node in each.node:
            reads_data = node.op_type not in ("Shape", "Size") and not data.isdisjoint(node.input)
            if reads_data or node.op_type.startswith("Random") or any(subgraphs(node)):
                data.update(node.output)
    return data


def _fold(graph: Any, model: Any, outer: Mapping[str, Any], above: Mapping[str, Any]) -> bool:
    """Replaces the nodes whose small results are known by constants, and infers what follows.

    Returns whether it found anything new.
    """
    types, values, changed = {**outer, **_types_of(graph)}, dict(above), False
    values |= {tensor.name: tensor for tensor in graph.initializer if _is_small(tensor)}
    for node in graph.node:
        for inner in subgraphs(node):
            changed |= _fold(inner, model, types, values)
        for name, kind in _inferred(node, model, types, values).items():
            if name in types:
                types[name].CopyFrom(kind)
            else:
                types[name] = graph.value_info.add(name=name, type=kind).type
            changed = True
        if (value := _value(node, model, types, values)) is not None:
            changed |= node.op_type != "Constant"
            _make_constant(node, value)
        has_tensor = node.op_type == "Constant" and node.attribute[0].name == "value"
        if has_tensor and _is_small(node.attribute[0].t):
            values[node.output[0]] = node.attribute[0].t
    return changed


def _inferred(
    node: Any, model: Any, types: Mapping[str, Any], values: Mapping[str, Any]
) -> dict[str, Any]:
    """The types of those results whose whole shapes have become known."""
    names = [name for name in node.input if name]
    wanted = [n for n in node.output if n and (n not in types or _tensor(types[n]).shape is None)]
    if not wanted or not all(name in types for name in names) or any(subgraphs(node)):
        return {}
    if (node.domain, node.op_type) == ("com.microsoft", "FusedConv"):  # onnx has no schema for it.
        fused, node = node, onnx.helper.make_node("Conv", node.input[:2], node.output)
        node.attribute.extend(a for a in fused.attribute if not a.name.startswith("activation"))
    operands = {name: types[name] for name in names}
    if node.op_type == "STFT" and len((signal := _tensor(types[names[0]])).shape or ()) == 2:
        # PyTorch exports a real signal without the last axis that onnx asks for.
        shape = [*(signal.shape or ()), 1]
        operands[names[0]] = onnx.helper.make_tensor_type_proto(signal.element, shape)
    try:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, _opsets(model).get(node.domain, 0), node.domain),
            node,
            operands,
            {name: values[name] for name in names if name in values},
            opset_imports=model.opset_import,
        )
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ):
        return {}  # A convolution that needs the result is reported.
    return {n: found[n] for n in wanted if n in found and _tensor(found[n]).shape is not None}


def _value(node: Any, model: Any, types: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
    """None for a constant that is a tensor already."""
    if node.domain or len(node.output) != 1:
        return None
    given = {each.name: each for each in node.attribute}
    if node.op_type in ("Shape", "Size") and node.input[0] in types:
        if (shape := _tensor(types[node.input[0]]).shape) is None:
            return None
        start, end = (given[key].i if key in given else None for key in ("start", "end"))
        return np.array(shape[start:end] if node.op_type == "Shape" else math.prod(shape), np.int64)
    names = [name for name in node.input if name]
    if (node.op_type == "Constant" and "value" in given) or not all(n in values for n in names):
        return None
    shape = _tensor(types[node.output[0]]).shape if node.output[0] in types else None
    is_small = shape is not None and math.prod(shape) <= MOST_SIZES
    # Old exporters write arange as NonZero, whose result is no longer than its operand.
    if not (is_small and node.op_type in _FOLDED) and node.op_type != "NonZero":
        return None
    operands = {name: onnx.numpy_helper.to_array(values[name]) for name in names}
    try:
        with np.errstate(all="ignore"):
            evaluator = onnx.reference.ReferenceEvaluator(node, opsets=_opsets(model))
            outputs: Any = evaluator.run(None, operands)
    except Exception:  # Such as an index beyond a given size. Most results decide no shape.
        return None
    return np.asarray(outputs[0])


def _make_constant(node: Any, value: Any) -> None:
    tensor = onnx.numpy_helper.from_array(value)
    node.CopyFrom(onnx.helper.make_node("Constant", [], node.output[:1], value=tensor))


def _opsets(model: Any) -> dict[str, int]:
    return {each.domain: each.version for each in model.opset_import}


def _is_small(tensor: Any) -> bool:
    return math.prod(tensor.dims) <= MOST_SIZES and not tensor.external_data


def _types_of(graph: Any) -> dict[str, Any]:
    """Apart from those of initializers, these are the graph's own messages, and can be changed."""
    found: dict[str, Any] = {}
    for value in (*graph.output, *graph.value_info, *graph.input):
        if value.name not in found or _tensor(value.type).shape is not None:
            found[value.name] = value.type
    make_type = onnx.helper.make_tensor_type_proto
    return found | {each.name: make_type(each.data_type, each.dims) for each in graph.initializer}


def _tensor(kind: Any) -> Tensor:
    tensor = kind.tensor_type
    sizes = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
    is_known = tensor.HasField("shape") and min(sizes, default=0) >= 0
    return Tensor(tensor.elem_type, sizes if is_known else None)
