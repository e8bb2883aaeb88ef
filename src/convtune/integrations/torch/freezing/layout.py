"""Turns a lowered graph into a function, and times both layouts."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from convtune.core.layouts import Layout, in_layout
from convtune.integrations.torch.freezing.constants import Pool
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.lowering import copy_of
from convtune.tuning.timing import timer_for

_MARGIN = 0.2  # The share of a layer's time that channels-first is hoped to save, at most.
_SAMPLES = 5
_MOST_REPEATS = 8  # More could overfill the GPU's queue of launches.


def as_function(
    graph: Graph, branches: dict[str, GraphModule], pool: Pool | None = None
) -> tuple[Callable[..., Any], str]:
    """A function of the inputs' leaves, and its source. Its constants are bound as arguments."""
    bare = copy_of(graph)
    constants = [nodes.constant(node) for node in bare.nodes if nodes.is_constant(node)]
    if pool is not None:
        constants = [pool.share(value) for value in constants]
    for node in bare.nodes:
        node.meta = {}  # It holds the weights as they were before folding.
    module = GraphModule(branches, bare)
    return functools.partial(module.forward, *constants), module.code


def faster_layout(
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
    device = next(iter(in_first)).meta["layer"].weight.device

    def graph_seconds(graph: Graph) -> float:
        function, _ = as_function(graph, branches)
        return _seconds(lambda: function(*inputs), device, 1)

    survey = _Survey(last, branches)
    survey.run(*inputs)
    counts = Counter(survey.kind_of.values())
    costs = {node: count * survey.seconds[node] for node, count in counts.items()}

    # How much longer channels-first takes, over all that has been timed in both layouts. The
    # operations between the layers come first, as they need no tuning.
    results = {node: survey.results[kind] for node, kind in survey.kind_of.items()}
    deficit = -graph_seconds(_without_layers(last, list(results.values())))
    rearranged = {id(each): in_layout(each, "channels_first") for each in survey.results.values()}
    deficit += graph_seconds(
        _without_layers(first, [rearranged[id(each)] for each in results.values()])
    )

    remaining = sum(costs.values())
    for node in sorted(costs, key=costs.__getitem__, reverse=True):
        if deficit > _MARGIN * remaining:
            return "channels_last"
        deficit += counts[node] * _layer_seconds(in_first[node], "channels_first") - costs[node]
        remaining -= costs[node]
    return "channels_first" if graph_seconds(first) < graph_seconds(last) else "channels_last"


class _Survey(Interpreter):
    """Runs a channels-last graph, and notes the time and a result of each distinct layer."""

    def __init__(self, graph: Graph, branches: dict[str, GraphModule]) -> None:
        super().__init__(torch.nn.ModuleDict(branches), graph=graph)
        self.extra_traceback = False
        self.kind_of: dict[Node, Node] = {}  # The first layer that is the same problem.
        self.seconds: dict[Node, float] = {}
        self.results: dict[Node, torch.Tensor] = {}
        self._kinds: dict[object, Node] = {}

    def run_node(self, n: Node) -> Any:
        if nodes.is_constant(n):
            return nodes.constant(n)
        result = super().run_node(n)
        if "layer" in n.meta:
            key = map_arg(n.args, lambda each: str((self.env[each].shape, self.env[each].dtype)))
            self.kind_of[n] = self._kinds.setdefault(key, n)
            if self.kind_of[n] is n:
                self.seconds[n], self.results[n] = _layer_seconds(n, "channels_last"), result
        return result


def _layers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if "layer" in node.meta]


def _without_layers(graph: Graph, results: Sequence[torch.Tensor]) -> Graph:
    """Every other node stays, those that only fed the layers too."""
    rest = copy_of(graph)
    for node, result in zip(_layers(rest), results, strict=True):
        nodes.replace(node, nodes.add_constant(rest, result))
    return rest


def _layer_seconds(node: Node, layout: Layout) -> float:
    """Tunes the layer if need be."""
    layer = node.meta["layer"]
    device = layer.weight.device
    generator = torch.Generator(device)

    def operand(each: Node) -> Any:
        if nodes.is_constant(each):
            return nodes.constant(each)
        shape = each.meta["layer"].output if "layer" in each.meta else nodes.traced(each).shape
        values = torch.randn(shape, dtype=layer.dtype, device=device, generator=generator)
        return in_layout(values, layout)

    call: Any = node.target
    return _seconds(functools.partial(call, *map_arg(node.args, operand)), device, _MOST_REPEATS)


def _seconds(run: Callable[[], object], device: torch.device, most_repeats: int) -> float:
    """The device's time: on a GPU, that of a replayed CUDA graph."""
    timer = timer_for(device)
    run()
    guess = timer.sample(run, 1, 0.0)
    repeats = min(int(timer.sample_seconds / max(guess.device, 1e-9)) + 1, most_repeats)
    return min(timer.sample(run, repeats, guess.host).device for _ in range(_SAMPLES))
