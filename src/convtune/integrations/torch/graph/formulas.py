"""The operations that cuda/pointwise.cu can run, and each one's C++."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from convtune.core.fusion import ACTIVATIONS, Pointwise
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.nodes import aten

_Template = str | Callable[[dict[str, Any]], str | None]

EXPANSIONS = (aten.expand.default, aten.expand_as.default)

_GELUS = {
    "none": "activated<Gelu>({self}, 0.0f)",
    "tanh": "0.5f * {self} * (1.0f + hyperbolic_tangent("
    "0.7978845608f * ({self} + 0.044715f * {self} * {self} * {self})))",
}
_ELU = "elu({self}, {alpha})"
_LENGTH = "root(sum({self} * {self}))"
_VARIANCES = ("variance({self}, {correction})", "variance({self}, 1.0f)")
_LAYER_NORM = "({input} - mean({input})) * inverse_root(variance({input}, 0.0f) + {eps})"
_RMS_NORM = "{input} * inverse_root(mean({input} * {input}) + {eps})"
_BOUNDS = {"min": "greater({}, {{min}})", "max": "lesser({}, {{max}})"}
_AFFINE = {"weight": "{} * {{weight}}", "bias": "{} + {{bias}}"}
_POWERS = {
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    0.5: "root({self})",
    -0.5: "inverse_root({self})",
    -1: "1.0f / {self}",
}


def _activation(row: Pointwise) -> str:
    return f"activated<{row.cuda}>({{self}}, {'{negative_slope}' if row.has_slope else '0.0f'})"


# By the names in each operator's schema. A function picks one from the arguments, or None.
_POINTWISE: dict[object, _Template] = {
    **dict.fromkeys((aten.clone.default, *EXPANSIONS), "{self}"),
    aten.add.Tensor: lambda given: "{self} + " + _with_alpha(given, "{other}"),
    aten.sub.Tensor: lambda given: "{self} - " + _with_alpha(given, "{other}"),
    aten.rsub.Scalar: lambda given: "{other} - " + _with_alpha(given, "{self}"),
    aten.mul.Tensor: "{self} * {other}",
    aten.div.Tensor: "{self} / {other}",
    aten.neg.default: "-{self}",
    aten.abs.default: "absolute({self})",
    aten.square.default: _POWERS[2],
    aten.sqrt.default: _POWERS[0.5],
    aten.rsqrt.default: _POWERS[-0.5],
    aten.reciprocal.default: _POWERS[-1],
    aten.pow.Tensor_Scalar: lambda given: _POWERS.get(given["exponent"]),
    aten.exp.default: "exponential({self})",
    aten.log.default: "logarithm({self})",
    aten.sin.default: "sine({self})",
    aten.cos.default: "cosine({self})",
    aten.tanh.default: "hyperbolic_tangent({self})",
    aten.sigmoid.default: "1.0f / (1.0f + exponential(-{self}))",
    aten.clamp_min.default: "greater({self}, {min})",
    aten.clamp_max.default: "lesser({self}, {max})",
    aten.hardtanh.default: "lesser(greater({self}, {min_val}), {max_val})",
    aten.clamp.default: lambda given: _around(given, "{self}", _BOUNDS),
    aten.elu.default: lambda given: _ELU * (given["scale"] == given["input_scale"] == 1),
    **{row.operator: _activation(row) for row in ACTIVATIONS.values() if row.operator},
    aten.gelu.default: lambda given: _GELUS[given["approximate"]],
}
_WITH_SUMS: dict[object, _Template] = {
    aten.sum.dim_IntList: "sum({self})",
    aten.mean.dim: "mean({self})",
    aten.var.dim: "variance({self}, {unbiased})",
    aten.var.correction: lambda given: _VARIANCES[given["correction"] is None],
    aten.linalg_vector_norm.default: lambda given: _LENGTH * (given["ord"] == 2),
    aten.softmax.int: "softmax({self})",
    aten.layer_norm.default: lambda given: _around(given, _LAYER_NORM, _AFFINE),
    aten.rms_norm.default: lambda given: _around(given, _RMS_NORM, _AFFINE),
}


def _with_alpha(given: dict[str, Any], term: str) -> str:
    return term if given["alpha"] == 1 else "{alpha} * " + term


def _around(given: dict[str, Any], text: str, optional: dict[str, str]) -> str:
    for name, wrapper in optional.items():
        text = text if given.get(name) is None else wrapper.format(text)
    return text


def template_of(node: Node) -> str | None:
    """None if the kernel has no such operation."""
    if nodes.cast_source(node):
        return "{self}" if nodes.traced(node).itemsize == 4 else "rounded({self})"
    if (entry := _POINTWISE.get(node.target) or _WITH_SUMS.get(node.target)) is None:
        return None
    if node.target in _WITH_SUMS and summed_axis(node) is None:
        return None
    return entry if isinstance(entry, str) else entry(nodes.arguments_of(node)) or None


def summed_axis(node: Node) -> int | None:
    """Counted from the end. None unless there is exactly one, which the result keeps."""
    if node.target not in _WITH_SUMS:
        return None
    given = nodes.arguments_of(node)
    if "normalized_shape" in given:  # Without `eps`, the releases of PyTorch differ.
        return -1 if len(given["normalized_shape"]) == 1 and given["eps"] is not None else None
    rank, axes = nodes.traced(node).dim(), given["dim"]
    axes = [axes] if isinstance(axes, int) else list(axes or [])
    is_plain = len(axes) == 1 and given.get("keepdim", True) and given.get("dtype") is None and rank
    return axes[0] % rank - rank if is_plain else None


def formula(read: Sequence[Node], operations: Sequence[Node], written: Sequence[Node]) -> str:
    """The kernel's operands are the nodes that are read, then those that are written."""
    lines = [f"const Values {node.name} = load<{i}>();" for i, node in enumerate(read)]
    lines += [f"const Values {node.name} = {_expression(node)};" for node in operations]
    lines += [f"store<{i}>({node.name});" for i, node in enumerate(written, len(read))]
    return " ".join(lines)


def _expression(node: Node) -> str:
    given = {"self": node.args[0]} if nodes.cast_source(node) else nodes.arguments_of(node)
    texts = {name: x.name for name, x in given.items() if isinstance(x, Node)}
    texts |= {name: _literal(x) for name, x in given.items() if isinstance(x, int | float)}
    return str(template_of(node)).format(**texts)


def _literal(number: float) -> str:
    single = torch.tensor(float(number), dtype=torch.float32, device="cpu").item()
    return f"__uint_as_float({struct.unpack('<I', struct.pack('<f', single))[0]}u)"
