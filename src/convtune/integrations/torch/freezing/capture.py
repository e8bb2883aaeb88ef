"""Exports a model as a graph with explicit casts and no in-place operations.

In such a graph nobody can tell a tensor from its copy, so the passes need not follow aliases.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from convtune.core import arguments, torch_internals
from convtune.core.errors import CannotOptimize, summary
from convtune.core.torch_internals import tree_leaves
from convtune.integrations.torch.freezing.original import state_error
from convtune.integrations.torch.freezing.symbolic import Exportable
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.layer import OWN_CONVOLUTION
from convtune.integrations.torch.graph.nodes import aten
from convtune.store.key import digest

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
_CONVOLUTIONS = (
    *_WITH_NUMERIC_PADDING.values(),
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
    aten.convolution.default,
    OWN_CONVOLUTION,
)
_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.type_as.default)
_RESHAPES = (aten.reshape.default, aten.flatten.using_ints)
_VIEWS = (aten.chunk.default, aten.expand_as.default, aten.unflatten.int, aten.view_as.default)
_ALIAS_OR_COPY = (*_CASTS, *_RESHAPES, aten.contiguous.default, aten.detach_.default)


@dataclass(frozen=True)
class Captured:
    """The graph takes constants, then the inputs' leaves; it returns the outputs' leaves."""

    graph: Graph
    branches: dict[str, GraphModule]  # Those of torch.cond and its like.
    overwritten: tuple[int, ...]  # The inputs that the model changes in place.
    inputs: tuple[Any, ...]  # As tracing saw them.
    name: str  # A hash of its operations and their sizes, but not of its weights.


def capture(model: Exportable) -> Captured:
    program = _export(model)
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
            raise state_error(f"its own {str(made.target).removeprefix('flat.model.')}")
    graph.output(tuple(outputs))
    sources = list(inputs.values())
    for node in (sources[at] for at in model.floats):
        for item in list(node.users):
            node.meta["val"] = item.meta["val"]
            nodes.replace(item, node)
    _fix_windows(graph)
    seen = tuple(
        node.meta["val"] if isinstance(leaf, torch.Tensor) or type(leaf) is int else leaf
        for node, leaf in zip(sources, model.inputs, strict=True)
    )
    names = [str(node.target) for node in graph.find_nodes(op="get_attr")]
    branches = {name: getattr(program.graph_module, name) for name in names}
    return Captured(graph, branches, tuple(overwritten), seen, _name_of(graph))


def _fix_windows(graph: Graph) -> None:
    """A layer needs its filter, channels and padding as numbers. int() makes each one a guard."""

    def number(node: Node) -> Any:
        value = node.meta.get("val")
        is_known = isinstance(value, torch.SymInt) and value.node.hint is not None
        return int(value) if is_known else node  # type: ignore[arg-type]

    for node in [node for node in graph.nodes if nodes.calls(node, *_CONVOLUTIONS)]:
        source, weight = node.all_input_nodes[0], node.args[1]
        x, w = source.meta["val"], weight.meta["val"]
        for size in (*w.shape, x.shape[1 - w.dim()]):
            if isinstance(size, torch.SymInt) and size.node.hint is not None:
                int(size)
        kept = 5 if node.target is OWN_CONVOLUTION else 0  # Up to its result's shape.
        node.args = (*node.args[:kept], *map_arg(node.args[kept:], number))
        pad = nodes.cast_source(source) or source
        if nodes.calls(pad, aten.pad.default, aten.constant_pad_nd.default):
            pad.args = map_arg(pad.args, number)


def _name_of(graph: Graph) -> str:
    def described(node: Node) -> Any:
        if not isinstance(value := node.meta.get("val"), torch.Tensor):
            return None
        steps = value.stride() if node.op == "placeholder" else ()
        numbers = (
            n.node.hint if isinstance(n, torch.SymInt) else n for n in (*value.shape, *steps)
        )
        return value.dtype, *numbers

    calls = [node for node in graph.nodes if nodes.operator_of(node)]
    return digest([f"{node.target}{map_arg(node.args, described)}" for node in calls])


def _export(model: Exportable) -> ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's own use.
            warnings.filterwarnings("ignore", ".*assigned during export")  # The guards saw to it.
            program: ExportedProgram = torch.export.export(
                model, model.inputs, dynamic_shapes=model.free_axes, strict=False
            )
            if _is_functional(program.graph):  # Tracing it again would double the time.
                _spell_out_padding(program.graph)
                _keep_dropout_an_alias(program.graph)
                _spell_out_copies(program.graph)
                return program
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
            f"torch.export cannot export {type(model.flat.model).__name__} ({summary(error)}). "
            "The usual cause is Python code that depends on a tensor's values: rewrite it with "
            "torch.cond or torch.where, optimize the submodules around it, or use "
            "convtune.enable(), which needs no export"
        ) from error
    return program


def _is_functional(graph: Graph) -> bool:
    """Whether nothing is written in place, and each operation's aliases are known or plain."""

    def is_plain(node: Node) -> bool:
        if (called := nodes.operator_of(node)) is None:
            return not isinstance(node.target, torch_internals.HigherOrderOperator)
        if called in (*_VIEWS, *_ALIAS_OR_COPY):
            return True
        if called.namespace != "aten" or torch_internals.schema_of(called).is_mutable:
            return False
        if nodes.calls(node, *_DROPOUTS):
            return _is_idle_dropout(node)
        if called is aten.batch_norm.default:
            return not nodes.arguments_of(node)["training"]
        return not (torch_internals.may_alias_or_write(called) or _hides_alias(node))

    return not torch_internals.is_autocast_enabled() and all(map(is_plain, graph.nodes))


def _spell_out_copies(graph: Graph) -> None:
    """For the operations that return an alias or a copy, as their operand's strides allow."""
    for node in [node for node in graph.nodes if nodes.calls(node, *_ALIAS_OR_COPY)]:
        source, result = node.all_input_nodes[0], node.meta["val"]
        given, is_alias = nodes.arguments_of(node), bool(_memory_of(node) & _memory_of(source))
        if node.target in _RESHAPES:
            if not is_alias:
                dense = {"memory_format": torch.contiguous_format}
                with result.fake_mode:
                    like = source.meta["val"].clone(**dense)
                copy = nodes.add_call(node, aten.clone.default, source, like=like, **dense)
                node.replace_input_with(source, copy)
            if node.target is aten.reshape.default:
                node.target = aten.view.default
            continue
        options: dict[str, Any] = {}
        if is_alias or node.target is aten.detach_.default:
            node.target = aten.alias.default
        elif node.target in _CASTS:
            node.target = torch_internals.TO_COPY
            options["dtype"] = result.dtype
            if given.get("memory_format") is not None:
                options["memory_format"] = given["memory_format"]
            if result.device != source.meta["val"].device:
                options["device"] = result.device
        else:
            node.target = aten.clone.default
            options["memory_format"] = node.kwargs.get("memory_format", torch.contiguous_format)
        node.args, node.kwargs = (source,), options


def _hides_alias(node: Node) -> bool:
    """Whether the result shares an operand's memory though the schema does not say so.

    type_as and einsum can. Unless export decomposes them, it loses later writes to that result.
    """
    called = nodes.operator_of(node)
    if called is None or any(
        result.alias_info for result in torch_internals.schema_of(called).returns
    ):
        return False
    return any(_memory_of(node) & _memory_of(operand) for operand in node.all_input_nodes)


def _memory_of(node: Node) -> set[StorageWeakRef]:
    tensors = [t for t in tree_leaves(node.meta.get("val")) if isinstance(t, torch.Tensor)]
    return {StorageWeakRef(t.untyped_storage()) for t in tensors if t.layout == torch.strided}


def _is_idle_dropout(node: Node) -> bool:
    _, probability, is_training = nodes.arguments_of(node).values()
    return not (probability and is_training)


def _keep_dropout_an_alias(graph: Graph) -> None:
    """Idle dropout returns its input. Export makes that a copy, and loses later writes to it."""
    for node in graph.nodes:
        if nodes.calls(node, *_DROPOUTS) and _is_idle_dropout(node):
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}


def _spell_out_padding(graph: Graph) -> None:
    """CUDA's autocast reaches padding="same" only inside the operator, where no trace sees it."""
    named = [node for node in graph.nodes if nodes.calls(node, *_WITH_NUMERIC_PADDING)]
    for node in named:
        given = nodes.arguments_of(node)
        source, taps = given["input"], list(map(int, given["weight"].meta["val"].shape[2:]))
        if given["padding"] == "same":
            dilation = list(given["dilation"]) * (len(taps) // len(given["dilation"]))
            totals = [reach - 1 for reach in arguments.filter_reach(taps, dilation)]
            amounts = arguments.pad_amounts(arguments.padding_pairs("same", totals))
            with (fake := source.meta["val"]).fake_mode:
                like = aten.constant_pad_nd.default(fake, amounts)
            source = nodes.add_call(node, aten.constant_pad_nd.default, source, amounts, like=like)
        node.target = _WITH_NUMERIC_PADDING[node.target]
        node.args = tuple((given | {"input": source, "padding": [0] * len(taps)}).values())
        node.kwargs = {}
