"""Reads the JSON graph in a torch.export file. torch.export.load could run pickled code."""

import json
import re
import zipfile
import zlib
from collections import ChainMap
from collections.abc import Mapping
from typing import IO, Any

from convtune.errors import InvalidWorkload, Unsupported, summary
from convtune.formats.aten import WINDOW, aten_layer, is_channels_last
from convtune.formats.findings import Findings, model_dtype
from convtune.formats.layer import Layer
from convtune.formats.models.symbols import evaluate, symbol_of
from convtune.formats.request import Request

_GRAPH = re.compile(r"(.*/)?(models/[^/]+|serialized_exported_program)\.json")
_READ = re.compile(r"torch\.ops\.aten\.(conv[123]d|conv_transpose[123]d|_?convolution)\.\w+")
_OTHER = re.compile(r"conv(?!ert)", re.IGNORECASE)
# The ScalarType of torch/_export/serde/schema.py.
_DTYPES = {1: "uint8", 2: "int8", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64"}
_DTYPES |= {9: "complex32", 10: "complex64", 11: "complex128", 13: "bfloat16"}
_MOST_BYTES = 512 << 20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
_WRONG_FORM = (LookupError, TypeError, AttributeError)

Json = Mapping[str, Any]


def is_zip(head: bytes) -> bool:
    return head.startswith(b"PK\x03\x04")


def read_exported(file: IO[bytes], source: str, request: Request) -> list[Layer]:
    findings = Findings(source, request)
    try:
        for graph in _graphs(file, source):
            _Walk(graph, source, request, findings).visit(graph, ChainMap())
    except InvalidWorkload:
        raise
    except (*_DAMAGE, *_WRONG_FORM) as error:
        raise InvalidWorkload(
            f"{source}: this archive is damaged, or of an unknown version ({summary(error)})"
        ) from None
    return findings.layers()


def _graphs(file: IO[bytes], source: str) -> list[Json]:
    with zipfile.ZipFile(file) as archive:
        members = [each for each in archive.infolist() if _GRAPH.fullmatch(each.filename)]
        if not members:
            raise InvalidWorkload(
                f"{source}: this archive holds no torch.export graph. Save a model with "
                "torch.export.save, or a spreadsheet as CSV; a checkpoint has no input sizes"
            )
        if sum(each.file_size for each in members) > _MOST_BYTES:
            raise InvalidWorkload(f"{source}: a graph can have at most {_MOST_BYTES >> 20} MiB")
        return [json.loads(archive.read(each))["graph_module"]["graph"] for each in members]


class _Walk:
    def __init__(self, graph: Json, source: str, request: Request, findings: Findings) -> None:
        self._findings = findings
        names = [each["as_tensor"]["name"] for each in graph["inputs"] if "as_tensor" in each]
        shapes = [graph["tensor_values"][name]["sizes"] for name in names]
        self._symbols = {
            symbol: size["as_expr"]["hint"]["as_int"]
            for shape in shapes
            for size in shape
            if isinstance(symbol := _named(size), str) and size["as_expr"].get("hint")
        }
        asked = request.bind([list(map(_named, shape)) for shape in shapes], source)
        self._symbols |= asked
        self._has_example_sizes = not asked
        is_bound = any(shape and _named(shape[0]) in asked for shape in shapes)
        self._batch = None if is_bound else request.batch

    def visit(self, graph: Json, outer: ChainMap[str, Any]) -> None:
        tensors = outer.new_child(graph["tensor_values"])
        for node in graph["nodes"]:
            given = {each["name"]: each["arg"] for each in node["inputs"]}
            for each in node["inputs"]:  # The branches of cond, and the bodies of autocast blocks.
                if "as_graph" in each["arg"]:
                    self.visit(each["arg"]["as_graph"]["graph"], tensors)
            if _OTHER.search(node["target"]):
                with self._findings.at(f"node {_name(node)}"):
                    if not _READ.fullmatch(node["target"]):
                        raise Unsupported(f"{node['target']} is not a plain convolution")
                    self._findings.add(self._layer(node, given, tensors))

    def _layer(self, node: Json, given: Json, tensors: Json) -> Layer:
        input, weight, output = (
            tensors[each["as_tensor"]["name"]]
            for each in (given["input"], given["weight"], node["outputs"][0])
        )
        fields = {"transposed": "transpose" in node["target"]}
        fields |= {name: _literal(name, given[name]) for name in WINDOW if name in given}
        shape, filter = self._sizes(input["sizes"]), self._sizes(weight["sizes"])
        is_last = len(shape) == len(filter) > 3 and (
            is_channels_last(shape, self._sizes(input["strides"]))
            or is_channels_last(filter, self._sizes(weight["strides"]))
        )
        if self._batch:
            shape = [self._batch, *shape[1 - len(filter) :]]
        return aten_layer(
            _name(node),
            shape,
            filter,
            **fields,
            # Under autocast, only the output shows what the convolution runs in.
            dtype=model_dtype(_DTYPES.get(output["dtype"], f"type {output['dtype']}")),
            layout="channels_last" if is_last else None,
            bias="as_tensor" in given.get("bias", {}),
        )

    def _sizes(self, sizes: list[Json]) -> list[int]:
        return [
            size["as_int"] if "as_int" in size else self._size(size["as_expr"]) for size in sizes
        ]

    def _size(self, symbolic: Json) -> int:
        if self._has_example_sizes and symbolic.get("hint"):
            return int(symbolic["hint"]["as_int"])
        return evaluate(symbolic["expr_str"], self._symbols)


def _named(size: Json) -> int | str:
    """A symbol's name; anything else counts as fixed."""
    return ("as_expr" in size and symbol_of(size["as_expr"]["expr_str"])) or 0


def _name(node: Json) -> str:
    """The innermost module's path, else the node's own name."""
    stack = node.get("metadata", {}).get("nn_module_stack", "")
    path = "".join(stack.rpartition(";")[2].split(",")[1:2])
    return path or str(node.get("name") or node["target"])


def _literal(name: str, argument: Json) -> Any:
    for kind in ("as_ints", "as_int", "as_bool", "as_string"):
        if kind in argument:
            return argument[kind]
    raise Unsupported(f"its {name} is computed while the model runs")
