"""Chooses the layout of a whole model: the stored one, or else the faster one."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from convtune.core.layouts import LAYOUTS, Layout, in_layout
from convtune.core.problem import THIN_CHANNELS
from convtune.core.settings import reaches
from convtune.core.torch_internals import tree_leaves, tree_map_only
from convtune.integrations.torch.dispatch import settings_in_force
from convtune.integrations.torch.freezing.capture import Captured
from convtune.integrations.torch.freezing.function import as_function
from convtune.integrations.torch.freezing.original import cloned
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.builder import like
from convtune.integrations.torch.graph.layer import layers_of, operands_of
from convtune.integrations.torch.graph.lowering import copy_of, lower
from convtune.runtime import autotuner
from convtune.store import layouts
from convtune.tuning.timing import timer_for

UNTIMED_LAYOUT: Layout = "channels_last"
_MARGIN = 0.2  # The share of a layer's time that channels-first is hoped to save, at most.
_SAMPLES = 5
_PRODUCTS_A_MOVE = 400  # As many as take the time of reading and writing one element.
_MOSTLY = 0.9
_MOST_REPEATS = 8  # More could overfill the GPU's queue of launches.


def compile_ahead(function: Callable[..., Any], inputs: Sequence[Any]) -> None:
    """Starts the compilations for all its untuned layers, so that they run side by side."""
    if _device_of(inputs).type in autotuner.COMPILING_DEVICES:
        with autotuner.compiling_ahead():
            function(*cloned(inputs))


def choose_layout(
    captured: Captured, given: Layout | None, inputs: Sequence[Any]
) -> tuple[Layout, Graph]:
    """The given one, or else the stored one, or else the faster one; and the graph in it."""
    settings, layout = settings_in_force(), given
    if layout is None and settings.mode != "off" and not _is_mostly_dense(captured.graph):
        tuner = autotuner.Autotuner.of(_device_of(inputs), settings)
        key = layouts.key_of(captured.name, tuner.device, tuner.limits)
        stored = layouts.load(settings.cache_dir, key)
        if settings.mode != "tune":  # The store's decisions for other sizes are in that layout.
            stored = stored or layouts.from_other_versions(settings.cache_dir, key)
        elif stored is None or not reaches(stored.effort, settings.effort):
            graphs = {each: lower(captured.graph, each) for each in LAYOUTS}
            compile_ahead(as_function(graphs[UNTIMED_LAYOUT], captured.branches)[0], inputs)
            layout = _faster_layout(graphs, captured.branches, cloned(inputs))
            layouts.save(settings.cache_dir, key, layouts.StoredLayout(settings.effort, layout))
            return layout, graphs[layout]
        layout = stored.layout if stored else None
    layout = layout or UNTIMED_LAYOUT
    return layout, lower(captured.graph, layout)


def _is_mostly_dense(graph: Graph) -> bool:
    """On tensor cores, a dense layer with several taps has never been faster in channels-first."""
    dense = total = 0
    for node, layer in layers_of(graph).items():
        out, weight = like(node), like(operands_of(node).b)
        products = weight.numel() // nodes.example(out.shape[1])
        work = nodes.example(out.numel()) * max(products, _PRODUCTS_A_MOVE)
        is_dense = layer.groups == 1 and min(weight.shape[:2]) >= THIN_CHANNELS
        has_taps = math.prod(weight.shape[2:]) > 1
        dense += work if is_dense and has_taps and out.is_cuda and out.itemsize == 2 else 0
        total += work
    return dense > _MOSTLY * total


def _device_of(inputs: Sequence[Any]) -> torch.device:
    """A timestep may be on the CPU beside an image on a GPU."""
    devices = [each.device for each in inputs if isinstance(each, torch.Tensor)]
    return next((each for each in devices if each.type != "cpu"), torch.device("cpu"))


def _faster_layout(
    graphs: dict[Layout, Graph], branches: dict[str, GraphModule], inputs: Sequence[Any]
) -> Layout:
    """The graphs are one model, lowered in each layout. It may overwrite the inputs.

    Channels-last is tuned in full. Channels-first is then tuned layer by layer, the costliest
    first, until it could not catch up even if every remaining layer won by a margin. Tuning both
    at quick effort would be cheaper, but would leave out the compiled kernels.
    """
    last, first = graphs["channels_last"], graphs["channels_first"]
    in_first = dict(zip(_layers(last), _layers(first), strict=True))
    if not in_first:
        return "channels_last"
    survey = _Survey(last, branches)
    survey.run(*inputs)
    device = tree_leaves(list(survey.results.values()))[0].device

    def graph_seconds(graph: Graph) -> float:
        function, _ = as_function(graph, branches)
        return _seconds(lambda: function(*inputs), device, 1)

    counts = Counter(survey.kind_of.values())
    costs = {node: count * survey.seconds[node] for node, count in counts.items()}

    # How much longer channels-first takes, over all that has been timed in both layouts. The
    # operations between the layers come first, as they need no tuning.
    results = {node: survey.results[kind] for node, kind in survey.kind_of.items()}
    deficit = -graph_seconds(_without_layers(last, list(results.values())))
    rearrange = functools.partial(in_layout, layout="channels_first")
    rearranged = {
        id(each): tree_map_only(torch.Tensor, rearrange, each) for each in survey.results.values()
    }
    deficit += graph_seconds(
        _without_layers(first, [rearranged[id(each)] for each in results.values()])
    )

    remaining = sum(costs.values())
    for node in sorted(costs, key=costs.__getitem__, reverse=True):
        if deficit > _MARGIN * remaining:
            return "channels_last"
        seconds = _layer_seconds(in_first[node], "channels_first", survey.operands[node])
        deficit += counts[node] * seconds - costs[node]
        remaining -= costs[node]
    return "channels_first" if graph_seconds(first) < graph_seconds(last) else "channels_last"


@dataclass(frozen=True)
class _Operand:
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.shape, tensor.dtype, tensor.device)


class _Survey(Interpreter):
    """Runs a channels-last graph, and notes the time and a result of each distinct layer."""

    def __init__(self, graph: Graph, branches: dict[str, GraphModule]) -> None:
        super().__init__(torch.nn.ModuleDict(branches), graph=graph)
        self.extra_traceback = False
        self.kind_of: dict[Node, Node] = {}  # The first layer that is the same problem.
        self.seconds: dict[Node, float] = {}
        self.results: dict[Node, Any] = {}
        self.operands: dict[Node, list[Any]] = {}  # In the order of its arguments, without data.
        self._kinds: dict[object, Node] = {}

    def run_node(self, n: Node) -> Any:
        if nodes.is_constant(n):
            return nodes.constant(n)
        result = super().run_node(n)
        if "layer" in n.meta:
            given = [self.env[each] for each in tree_leaves(n.args) if isinstance(each, Node)]
            operands = tree_map_only(torch.Tensor, _Operand.of, given)
            key = repr((n.target, map_arg(n.args, lambda _: "operand"), operands))
            self.kind_of[n] = self._kinds.setdefault(key, n)
            if self.kind_of[n] is n:
                self.operands[n], self.results[n] = operands, result
                self.seconds[n] = _layer_seconds(n, "channels_last", operands)
        return result


def _layers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if "layer" in node.meta]


def _without_layers(graph: Graph, results: Sequence[Any]) -> Graph:
    """Every other node stays, those that only fed the layers too."""
    rest = copy_of(graph)
    for node, result in zip(_layers(rest), results, strict=True):
        nodes.replace(node, nodes.add_constant(rest, result))
    return rest


def _layer_seconds(node: Node, layout: Layout, operands: Sequence[Any]) -> float:
    """Tunes the layer if need be."""
    device = next(each.device for each in operands if isinstance(each, _Operand))
    generator, remaining = torch.Generator(device), iter(operands)

    def operand(each: Node) -> Any:
        like = next(remaining)
        if nodes.is_constant(each):
            return nodes.constant(each)
        if not isinstance(like, _Operand):
            return like
        values = torch.randn(like.shape, dtype=like.dtype, device=like.device, generator=generator)
        return in_layout(values, layout)

    call: Any = node.target
    run = functools.partial(call, *map_arg(node.args, operand), **node.kwargs)
    return _seconds(run, device, _MOST_REPEATS)


def _seconds(run: Callable[[], object], device: torch.device, most_repeats: int) -> float:
    """The device's time: on a GPU, that of a replayed CUDA graph."""
    timer = timer_for(device)
    run()
    guess = timer.sample(run, 1, 0.0)
    repeats = min(int(timer.sample_seconds / max(guess.device, 1e-9)) + 1, most_repeats)
    return min(timer.sample(run, repeats, guess.host).device for _ in range(_SAMPLES))
