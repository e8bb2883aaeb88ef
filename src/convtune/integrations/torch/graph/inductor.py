"""The pass inside torch.compile. Inductor compiles all that is not a convolution."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from convtune.core import inductor_internals, torch_internals
from convtune.core.layouts import (
    Layout,
    in_order,
    order_of,
    strides_in_order,
    with_strides,
)
from convtune.integrations.torch import operators
from convtune.integrations.torch.dispatch import settings_in_force
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.batching import batch_small_operations
from convtune.integrations.torch.graph.boundaries import boundary, is_training
from convtune.integrations.torch.graph.builder import Builder, like, trace
from convtune.integrations.torch.graph.kernels_ahead import start_compiling
from convtune.integrations.torch.graph.layer import layers_of, operands_of
from convtune.integrations.torch.graph.lowering import SHORTCUTS, lower_in_place
from convtune.integrations.torch.graph.nodes import aten, prims
from convtune.integrations.torch.graph.pools import replace_pools
from convtune.integrations.torch.graph.prologues import absorb_prologues
from convtune.integrations.torch.graph.rewrite import rewrite
from convtune.integrations.torch.graph.scheduler import schedule
from convtune.integrations.torch.graph.simplify import read_sizes_early, source_of_view
from convtune.runtime import state

_FEWEST_CHANNELS = 16  # Of a layer that gains from channels-last.
# With these, Inductor does not call aten::convolution, where enable() waits.
_BYPASSING = ("cpp_wrapper", "max_autotune", "max_autotune_gemm", "conv_1x1_as_mm")
_CHANNELS_LAST = {(0, 2, 3, 1): torch.channels_last, (0, 2, 3, 4, 1): torch.channels_last_3d}


def backend(
    model: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """torch.compile(model, backend="convtune"). `mode` and `options` are Inductor's."""
    config = inductor_internals.config_for(mode, options)
    was_baseline = state.is_baseline
    torch_internals.guard_compiled_code(lambda: state.is_baseline == was_baseline, "compare")
    if not was_baseline:
        config = with_pass(config, always=True)
    return inductor_internals.compile(model, inputs, config)


def with_pass(config: Mapping[str, Any], always: bool) -> dict[str, Any]:
    """Inductor's options, with the pass behind the user's own.

    Unless `always`, a training graph whose convolutions reach enable() anyway is left as it is.
    """
    setting = functools.partial(inductor_internals.setting, config)
    settings = settings_in_force()
    trains = always or any(map(setting, _BYPASSING))
    # A recording runs in mode off, and must see the layers that the other modes will run.
    schedules = settings.mode != "off" or bool(state.call_observers)
    schedules &= settings.effort != "quick" and not setting("emulate_precision_casts")
    steps: dict[str, Callable[[Graph], None]] = {
        # Earlier than freezing, which then folds the new filters.
        "joint_custom_pre_pass": functools.partial(_fuse, trains=trains, schedules=schedules),
        "post_grad_custom_post_pass": batch_small_operations,
    }
    passes = {name: _Pass(setting(name), step, trains, schedules) for name, step in steps.items()}
    return {**config, **passes}


class _Pass(inductor_internals.CustomGraphPass):
    def __init__(self, earlier: Any, step: Callable[[Graph], None], *options: bool) -> None:
        self._earlier = (
            list(earlier) if isinstance(earlier, list | tuple) else [earlier] * bool(earlier)
        )
        self._step, self._options = step, options

    def __call__(self, graph: Graph) -> None:
        for each in (*self._earlier, self._step):
            each(graph)

    def uuid(self) -> Any:
        """Inductor's cache skips passes. None turns it off, as the user's pass would have."""
        theirs = [getattr(each, "uuid", lambda: None)() for each in self._earlier]
        return None if None in theirs else (_sources(), *self._options, *theirs)


def _fuse(graph: Graph, trains: bool, schedules: bool) -> None:
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    if not convolutions or (is_training(graph) and not trains):
        return
    mode = torch_internals.fake_mode_of(like(convolutions[0]))
    rewrite(graph, for_inductor=True)
    layouts = _layouts(graph)
    if schedules and is_training(graph) and set(layouts.values()) == {"channels_last"}:
        read_sizes_early(graph)
        absorb_prologues(graph)
        replace_pools(graph)
        schedule(graph)
    lower_in_place(graph, layouts)
    _trace_again(graph, mode)
    start_compiling(graph)


@functools.cache
def _sources() -> bytes:
    files = sorted(map(str, Path(__file__).parents[3].rglob("*.py")))
    return inductor_internals.hash_of_files(tuple(files))


def _layouts(graph: Graph) -> dict[Node, Layout]:
    """Channels-last for all, unless that could cost more in copies than it gains."""
    layers = layers_of(graph)
    sizes = {node: nodes.example(like(node).numel()) for node in layers}
    wide = sum(size for node, size in sizes.items() if like(node).shape[1] >= _FEWEST_CHANNELS)
    forward = sum(layer.direction == "forward" for layer in layers.values())
    if max(forward, len(layers) - 2 * forward) > 1 and 2 * wide > sum(sizes.values()):
        return dict.fromkeys(layers, "channels_last")
    return {node: _traced_layout(like(operands_of(node).a)) for node in layers}


def _traced_layout(fake: torch.Tensor) -> Layout:
    is_last = nodes.same(fake.stride(1), 1) and not nodes.same(fake.shape[1], 1)
    return "channels_last" if is_last else "channels_first"


def _trace_again(graph: Graph, mode: Any) -> None:
    """Leaves only operators, with fake values that have the new strides. Inductor follows those."""
    changed: set[Node] = set()
    for node in list(graph.nodes):
        if nodes.calls(node, boundary):
            nodes.replace(node, node.all_input_nodes[0])
        elif nodes.calls(node, with_strides, in_order):
            changed.add(_spell_out_copy(node))
        elif nodes.calls(node, *SHORTCUTS, *operators.UNTUNED):
            node.target = SHORTCUTS.get(node.target, node.target)  # type: ignore[arg-type]
            trace(node, mode)
            inductor_internals.require_strides(node)
            changed.add(node)
        elif not changed.isdisjoint(node.all_input_nodes) and _follows_strides(node):
            trace(node, mode)
            changed.add(node)
        if nodes.calls(node, aten.reshape.default) and _is_view(node):
            node.target = aten.view.default  # Which is what Inductor's own patterns look for.


def _follows_strides(node: Node) -> bool:
    """Other operators have their operands pinned, so their results stay as they were."""
    if node.is_impure() or node.meta.get("unbacked_bindings"):
        return False
    called = nodes.operator_of(node)
    return called.namespace in ("aten", "prims") if called else node.target is operator.getitem


def _is_view(node: Node) -> bool:
    return torch_internals.share_memory(like(node), like(node.args[0]))


def _spell_out_copy(node: Node) -> Node:
    source = node.all_input_nodes[0]
    order: list[int] = list(node.args[1])  # type: ignore[arg-type]
    fake = like(source)
    if node.target is with_strides:
        order = list(order_of(map(nodes.example, fake.shape), order))
    wanted = zip(fake.shape, fake.stride(), strides_in_order(fake.shape, order), strict=True)
    if not all(nodes.same(size, 1) or nodes.same(own, step) for size, own, step in wanted):
        source = _copy_in_order(Builder(node), source, order)
    if _reaches_cond(node):
        source = _with_fixed_order(Builder(node), source)
    nodes.replace(node, source)
    return source


def _reaches_cond(node: Node) -> bool:
    return any(
        user.target is torch.ops.higher_order.cond or (source_of_view(user) and _reaches_cond(user))
        for user in node.users
    )


def _with_fixed_order(build: Builder, source: Node) -> Node:
    """Inductor lays a copy out as it likes, yet compiles cond's branches for the traced strides."""
    strides = [
        int(step) if nodes.is_static([step]) else build(aten.sym_stride.int, source, axis)
        for axis, step in enumerate(like(source).stride())
    ]
    return build.add(prims.inductor_force_stride_order.default, source, strides)


def _copy_in_order(build: Builder, source: Node, order: list[int]) -> Node:
    """Not as a view, if possible. Inductor fails on an output that is one, at sizes like n // 2."""
    if order == sorted(order):
        return build.add(aten.clone.default, source, memory_format=torch.contiguous_format)
    if memory_format := _CHANNELS_LAST.get(tuple(order)):
        return build.add(aten.clone.default, source, memory_format=memory_format)
    dense = _copy_in_order(build, build.add(aten.permute.default, source, order), sorted(order))
    return build.add(aten.permute.default, dense, list(map(order.index, range(len(order)))))
