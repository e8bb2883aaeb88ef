"""The steps of the pass. Each follows the dataflow, and holds for symbolic sizes."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph

from convtune.integrations.torch.graph import shuffles, simplify
from convtune.integrations.torch.graph.boundaries import mark_boundaries
from convtune.integrations.torch.graph.concatenation import split_at_concatenations
from convtune.integrations.torch.graph.edges import absorb_edges
from convtune.integrations.torch.graph.fusion import fuse
from convtune.integrations.torch.graph.layer import recognise
from convtune.integrations.torch.graph.norms import share_statistics
from convtune.integrations.torch.graph.upsampling import SizeChoices, fold_upsampling
from convtune.integrations.torch.graph.widening import widen_channels


def rewrite(
    graph: Graph,
    outputs: Sequence[Any] = (),
    for_inductor: bool = False,
    choices: SizeChoices | None = None,
) -> None:
    """`outputs` are the model's real results, if it has run."""
    simplify.pin_strides(graph, outputs)
    simplify.drop_copies(graph)
    if for_inductor:
        mark_boundaries(graph)
    else:
        simplify.merge_sigmoids(graph)
    shuffles.activate_before_shuffles(graph)
    recognise(graph)
    absorb_edges(graph)
    fold_upsampling(graph, {} if choices is None else choices)
    fuse(graph, is_decomposed=for_inductor)
    simplify.drop_copies(graph)
    split_at_concatenations(graph)
    shuffles.reorder_filters(graph)
    widen_channels(graph)
    share_statistics(graph)
