"""What every pass asks of a graph's nodes.

The passes keep their notes in a node's `meta`:

    val         the fake tensor that tracing saw; its sizes may be symbols
    constant    the value of a constant, which is a placeholder in the graph
    unrounded   a constant's value before a cast narrowed it
    layer       the Layer that the node computes
    strides     those that the original model gives this output
    pinned      the node that holds this one's value in its original strides
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental import symbolic_shapes

from convtune.core import torch_internals

aten = torch.ops.aten
prims = torch.ops.prims

CASTS = (torch_internals.TO_COPY, prims.convert_element_type.default)
RESHAPES = (aten.view.default, aten.reshape.default, torch_internals.UNSAFE_VIEW)
SUBTRACTED_FROM = (aten.rsub.Scalar, aten.rsub.Tensor)
SUMS = (aten.add.Tensor, aten.sub.Tensor, *SUBTRACTED_FROM)
_INHERITED = (
    *("stack_trace", "nn_module_stack"),  # Where a node comes from.
    *("partitioner_tag", "recompute", "ac_graph_id", "has_backward_hook"),  # In which pass it runs.
    *("custom", "memory_budget"),  # The user's annotations, such as a stream.
)


def calls(value: object, *targets: object) -> bool:
    return isinstance(value, Node) and value.op == "call_function" and value.target in targets


def operator_of(node: Node) -> torch_internals.OpOverload | None:
    return node.target if isinstance(node.target, torch_internals.OpOverload) else None


def is_pointwise(node: Node) -> bool:
    operator = operator_of(node)
    return operator is not None and torch.Tag.pointwise in operator.tags


def is_pointwise_or_cast(node: Node) -> bool:
    return is_pointwise(node) or calls(node, *CASTS)


def is_zeros(value: Any) -> bool:
    return calls(value, aten.full.default) and traced(value) is not None and value.args[1] == 0


def is_random(node: Node) -> bool:
    operator = operator_of(node)
    if operator is None or torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    return bool(arguments_of(node).get("dropout_p", True))


def arguments_of(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, defaults included."""
    declared = torch_internals.schema_of(node.target).arguments
    positional = {each.name: value for each, value in zip(declared, node.args, strict=False)}
    return {each.name: each.default_value for each in declared} | positional | dict(node.kwargs)


def other_operand(binary: Node, known: Node) -> Any:
    first, second = binary.args
    return second if first is known else first


def traced(value: object) -> Any:
    """The fake tensor that tracing saw; None for anything else, or if data decides its size."""
    fake = value.meta.get("val") if isinstance(value, Node) else None
    if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided or fake.is_nested:
        return None
    is_known = is_static(fake.shape) or not symbolic_shapes.free_unbacked_symbols(fake.shape)
    return fake if is_known else None


def tensor_inputs(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if traced(each) is not None]


def is_static(sizes: Iterable[Any]) -> bool:
    return all(symbolic_shapes.is_concrete_int(size) for size in sizes)


def same(first: Any, second: Any) -> bool:
    """Whether two sizes, or two shapes, are equal for every input. `==` would add a guard."""
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(same, first, second))
    return bool(symbolic_shapes.statically_known_true(first == second))


def shape_key(node: Node) -> str:
    """Equal for shapes that are spelled alike. Hashing a symbolic size would add a guard."""
    return str(tuple(node.meta["val"].shape))


def sizes_of(fake: torch.Tensor) -> list[int]:
    """For a reshape, with -1 for a symbolic one."""
    return [int(size) if is_static([size]) else -1 for size in fake.shape]


def example(size: Any) -> int:
    """A size as it was while tracing. Only speed may depend on it."""
    return size if isinstance(size, int) else int(size.node.hint)


def is_constant(value: object) -> bool:
    return isinstance(value, Node) and "constant" in value.meta


def constant(node: Node) -> Any:
    return node.meta["constant"]


def unrounded(node: Node) -> Any:
    """A constant as it was before autocast narrowed it, so that folding rounds only once."""
    return node.meta.get("unrounded", constant(node))


def add_constant(graph: Graph, value: object, name: str = "constant") -> Node:
    with graph.inserting_before(None):
        node = graph.create_node("placeholder", name)
    node.target = node.name  # The graph makes names unique, but not targets.
    node.meta.update(constant=value, val=value)
    return node


def add_call(before: Node, target: Any, *args: Any, like: Any = None, **kwargs: Any) -> Node:
    """It counts as a part of `before`. `like` is a tensor with the result's shape and dtype."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {key: before.meta[key] for key in _INHERITED if key in before.meta}
    node.meta["val"] = like
    return node


def replace(node: Node, other: Node) -> None:
    node.replace_all_uses_with(other)
    node.graph.erase_node(node)


def cast_source(value: object) -> Node | None:
    """The operand of a node that changes nothing but the dtype, between floating-point ones."""
    if not isinstance(value, Node) or not calls(value, *CASTS):
        return None
    source = value.all_input_nodes[0]
    before, after = traced(source), traced(value)
    if before is None or after is None or before.device != after.device:
        return None
    return source if before.is_floating_point() and after.is_floating_point() else None


def before_casts(node: Node) -> Node:
    while (source := cast_source(node)) is not None:
        node = source
    return node


def prune(graph: Graph) -> None:
    """Erases the nodes and the constants that nothing uses."""
    for node in reversed(graph.nodes):
        if not node.users and (is_constant(node) or not node.is_impure()):
            graph.erase_node(node)
