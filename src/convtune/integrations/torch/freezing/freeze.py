"""The whole way from a model and one call's inputs to a tuned function."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from convtune.core import torch_internals
from convtune.core.errors import ConvtuneWarning
from convtune.core.layouts import LAYOUTS, Layout
from convtune.core.torch_internals import tree_flatten
from convtune.integrations.torch.freezing.capture import capture
from convtune.integrations.torch.freezing.constants import Pool, fold_constants
from convtune.integrations.torch.freezing.flat import Call, FlatModel, ResultSpec
from convtune.integrations.torch.freezing.guards import Trace
from convtune.integrations.torch.freezing.layout import as_function, faster_layout
from convtune.integrations.torch.freezing.original import cloned, forget, is_within, run_stateless
from convtune.integrations.torch.graph import nodes, simplify
from convtune.integrations.torch.graph.lowering import lower
from convtune.integrations.torch.graph.regions import fuse_regions
from convtune.integrations.torch.graph.rewrite import rewrite
from convtune.runtime import autotuner

_MOST_DIFFERENCE = 0.2  # Of an output's norm. Rounding in a deep 16-bit model stays well below.


@dataclass(frozen=True)
class Frozen:
    """A model for one signature of inputs. It must run without autograd and autocast."""

    function: Callable[..., Any]
    code: str
    layout: Layout
    results: ResultSpec
    overwritten: tuple[int, ...]


def freeze(
    model: torch.nn.Module, call: Call, layout: Layout | None, pool: Pool, trace: Trace
) -> Frozen:
    """Follows the autocast in force. With no layout, takes the faster one."""
    leaves, structure = tree_flatten(call)
    flat = FlatModel(model, structure)
    wanted, kept = run_stateless(flat, leaves, trace)
    results = flat.results
    captured = capture(flat, cloned(leaves))
    forget(kept)  # Or the example's values would pass for those of each call.
    with torch_internals.without_autocast(), autotuner.at_once():
        simplify.normalise(captured.graph)
        fold_constants(captured.graph)
        rewrite(captured.graph, wanted)
        layouts = [layout] if layout else LAYOUTS
        graphs = {each: fuse_regions(lower(captured.graph, each)) for each in layouts}
        layout = layout or faster_layout(graphs, captured.branches, cloned(leaves))
        function, code = as_function(graphs[layout], captured.branches, pool)
        got = function(*cloned(leaves))
        if not any(map(nodes.is_random, captured.graph.nodes)):
            _compare(got, wanted)
    return Frozen(function, code, layout, results, captured.overwritten)


def _compare(got: Sequence[Any], wanted: Sequence[Any]) -> None:
    """Only warns: a model that sorts or thresholds can turn rounding into any difference."""
    for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        if not isinstance(theirs, torch.Tensor) or not theirs.is_floating_point():
            continue
        is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if is_alike and is_within(_MOST_DIFFERENCE, ours, theirs):
            continue
        message = (
            f"output {index} of the optimized model is far from the original's: check whether "
            "the model keeps state in Python, which torch.export misses, or magnifies rounding"
        )
        warnings.warn(message, ConvtuneWarning, stacklevel=2)
