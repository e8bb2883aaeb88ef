"""Exports a model as a graph with fixed sizes, explicit casts and no in-place operations.

In such a graph nobody can tell a tensor from its copy, so the passes need not follow aliases.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from convtune.core import arguments, torch_internals
from convtune.core.errors import CannotOptimize, summary
from convtune.core.torch_internals import tree_leaves
from convtune.integrations.torch.freezing.flat import FlatModel
from convtune.integrations.torch.freezing.original import state_error
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.nodes import aten

_WITH_NUMERIC_PADDING = {
    aten.conv1d.padding: aten.conv1d.default,
    aten.conv2d.padding: aten.conv2d.default,
    aten.conv3d.padding: aten.conv3d.default,
}
_DROPOUTS = [
    getattr(aten, f"{kind}dropout{in_place}").default
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for in_place in ("", "_")
]


@dataclass(frozen=True)
class Captured:
    """The graph takes constants, then the inputs' leaves; it returns the outputs' leaves."""

    graph: Graph
    branches: dict[str, GraphModule]  # Those of torch.cond and its like.
    overwritten: tuple[int, ...]  # The inputs that the model changes in place.


def capture(flat: FlatModel, leaves: tuple[Any, ...]) -> Captured:
    program = _export(flat, leaves)
    graph = Graph()
    results: Any = graph.graph_copy(program.graph, {})
    state = program.state_dict | program.constants
    inputs: dict[str, Node] = {}
    placeholders = graph.find_nodes(op="placeholder")
    for node, given in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if given.kind == InputKind.USER_INPUT:
            inputs[given.arg.name] = node
        else:
            value = torch.empty(0) if given.kind == InputKind.TOKEN else state[str(given.target)]
            node.meta["constant"] = value.detach() if isinstance(value, torch.Tensor) else value

    outputs, overwritten = [], []
    for result, made in zip(results, program.graph_signature.output_specs, strict=True):
        if made.kind == OutputKind.USER_OUTPUT:
            outputs.append(result)
        elif made.kind == OutputKind.USER_INPUT_MUTATION:
            graph.call_function(aten.copy_.default, (inputs[str(made.target)], result))
            overwritten.append(list(inputs).index(str(made.target)))
        elif made.kind != OutputKind.TOKEN:
            raise state_error(f"its own {str(made.target).removeprefix('model.')}")
    graph.output(tuple(outputs))
    names = [str(node.target) for node in graph.find_nodes(op="get_attr")]
    branches = {name: getattr(program.graph_module, name) for name in names}
    return Captured(graph, branches, tuple(overwritten))


def _export(flat: FlatModel, leaves: tuple[Any, ...]) -> ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's own use.
            warnings.filterwarnings("ignore", ".*assigned during export")  # The guards saw to it.
            program: ExportedProgram = torch.export.export(flat, leaves, strict=False)
            aliasing = set()
            for module in program.graph_module.modules():
                if isinstance(module, GraphModule):
                    _spell_out_padding(module.graph)
                    _keep_dropout_an_alias(module.graph)
                    module.recompile()
                    aliasing |= {node.target for node in module.graph.nodes if _hides_alias(node)}
            known: Any = torch.export.default_decompositions() if aliasing else {}
            program = program.run_decompositions({op: known[op] for op in aliasing if op in known})
    except Exception as error:
        raise CannotOptimize(
            f"torch.export cannot export {type(flat.model).__name__} ({summary(error)}). The "
            "usual cause is Python code that depends on a tensor's values: rewrite it with "
            "torch.cond or torch.where, optimize the submodules around it, or use "
            "convtune.enable(), which needs no export"
        ) from error
    return program


def _hides_alias(node: Node) -> bool:
    """Whether the result shares an operand's memory though the schema does not say so.

    type_as and einsum can. Unless export decomposes them, it loses later writes to that result.
    """

    def memory_of(each: Node) -> set[StorageWeakRef]:
        tensors = [t for t in tree_leaves(each.meta.get("val")) if isinstance(t, torch.Tensor)]
        return {StorageWeakRef(t.untyped_storage()) for t in tensors if t.layout == torch.strided}

    called = nodes.operator_of(node)
    if called is None or any(
        result.alias_info for result in torch_internals.schema_of(called).returns
    ):
        return False
    return any(memory_of(node) & memory_of(operand) for operand in node.all_input_nodes)


def _keep_dropout_an_alias(graph: Graph) -> None:
    """Idle dropout returns its input. Export makes that a copy, and loses later writes to it."""
    for node in graph.nodes:
        if nodes.calls(node, *_DROPOUTS):
            source, probability, is_training = nodes.arguments_of(node).values()
            if not (probability and is_training):
                node.target, node.args, node.kwargs = aten.alias.default, (source,), {}


def _spell_out_padding(graph: Graph) -> None:
    """CUDA's autocast reaches padding="same" only inside the operator, where no trace sees it."""
    named = [node for node in graph.nodes if nodes.calls(node, *_WITH_NUMERIC_PADDING)]
    for node in named:
        given = nodes.arguments_of(node)
        source, taps = given["input"], given["weight"].meta["val"].shape[2:]
        if given["padding"] == "same":
            dilation = list(given["dilation"]) * (len(taps) // len(given["dilation"]))
            totals = [reach - 1 for reach in arguments.filter_reach(taps, dilation)]
            amounts = arguments.pad_amounts(arguments.padding_pairs("same", totals))
            source = nodes.add_call(node, aten.constant_pad_nd.default, source, amounts)
        node.target = _WITH_NUMERIC_PADDING[node.target]
        node.args = tuple((given | {"input": source, "padding": [0] * len(taps)}).values())
        node.kwargs = {}
