"""The whole way from a model and one call's inputs to a tuned function."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from convtune.core import torch_internals
from convtune.core.errors import CannotOptimize, ConvtuneWarning
from convtune.core.layouts import Layout
from convtune.core.torch_internals import tree_flatten
from convtune.integrations.torch.freezing.capture import Captured, capture
from convtune.integrations.torch.freezing.constants import Pool, fold_constants
from convtune.integrations.torch.freezing.domain import Domain, is_plain_float, sizes_in
from convtune.integrations.torch.freezing.flat import Call, FlatModel, ResultSpec
from convtune.integrations.torch.freezing.function import as_function
from convtune.integrations.torch.freezing.guards import Guards, Trace
from convtune.integrations.torch.freezing.layout import choose_layout, compile_ahead
from convtune.integrations.torch.freezing.original import (
    are_close,
    cloned,
    forget,
    is_within,
    run_stateless,
    trial_run,
)
from convtune.integrations.torch.freezing.shapes import LayerShapes
from convtune.integrations.torch.freezing.symbolic import Exportable, Freedom, symbolic_tracing
from convtune.integrations.torch.graph import nodes, simplify
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.rewrite import rewrite
from convtune.integrations.torch.graph.upsampling import SizeChoices
from convtune.runtime import autotuner

_MOST_DIFFERENCE = 0.2  # Of an output's norm. Rounding in a deep 16-bit model stays well below.
_MOST_TRACING_DIFFERENCE = 1e-5  # The same, before any pass has changed the graph.
_READ_MEMORY_ORDER = (aten.sym_stride.int, aten.sym_storage_offset.default)


@dataclass(frozen=True)
class Frozen:
    """A model for the inputs in its `domain`. It must run without autograd and autocast."""

    function: Callable[..., Any]
    code: str
    layout: Layout
    results: ResultSpec
    overwritten: tuple[int, ...]
    domain: Domain
    freedom: Freedom
    shapes: LayerShapes


def freeze(
    model: torch.nn.Module,
    call: Call,
    layout: Layout | None,
    pool: Pool,
    trace: Trace,
    most: Freedom,
    choices: SizeChoices,
) -> Frozen:
    """Follows the autocast in force. With no layout, takes the faster one."""
    leaves, structure = tree_flatten(call)
    flat = FlatModel(model, structure)
    wanted, kept = run_stateless(flat, leaves, trace)
    results = flat.results

    def rewritten(freedom: Freedom) -> Captured:
        """Raises if the model cannot be traced with that much freedom."""
        exportable = Exportable(flat, cloned(leaves), freedom)
        is_static = freedom == "nothing"
        forget(kept)
        before = None if is_static else Guards(model, trace)
        try:
            with contextlib.nullcontext() if is_static else symbolic_tracing(trace):
                captured = capture(exportable)
        finally:
            forget(kept)  # Or the example's values would pass for those of each call.
        with torch_internals.without_autocast():
            if before is not None:
                if before.changes() or flat.results != results:
                    raise CannotOptimize("the model keeps a symbol")
                _check_symbolic(captured, leaves, wanted)
            simplify.normalise(captured.graph)
            fold_constants(captured.graph)
            rewrite(captured.graph, wanted, choices=choices)
        return captured

    freedom, captured = _freest(rewritten, most, leaves)
    with torch_internals.without_autocast(), autotuner.at_once():
        layout, graph = choose_layout(captured, layout, leaves)
        function, code = as_function(graph, captured.branches, pool)
        compile_ahead(function, leaves)
        got = function(*cloned(leaves))
        if not any(map(nodes.is_random, captured.graph.nodes)):
            _compare(got, wanted)
    domain = Domain.of(captured.graph, captured.inputs)
    shapes = LayerShapes.of(graph, captured)
    return Frozen(function, code, layout, results, captured.overwritten, domain, freedom, shapes)


def _freest(
    attempt: Callable[[Freedom], Captured], most: Freedom, leaves: Sequence[Any]
) -> tuple[Freedom, Captured]:
    if most == "floats" and any(map(is_plain_float, leaves)):
        with contextlib.suppress(Exception):
            return most, attempt(most)
        most = "ints"
    if most != "nothing":
        with contextlib.suppress(Exception):  # The static export meets a real fault again.
            return most, attempt(most)
    return "nothing", attempt("nothing")


def _check_symbolic(captured: Captured, leaves: Sequence[Any], wanted: Sequence[Any]) -> None:
    """Python has more ways to tell a symbol from a number than symbolic_tracing knows of."""
    if any(size.node.hint is None for size in sizes_in(captured.graph)):
        raise CannotOptimize("a size depends on data")
    if any(nodes.calls(node, *_READ_MEMORY_ORDER) for node in captured.graph.nodes):
        raise CannotOptimize("the model computes with strides, which a layout changes")
    function, _ = as_function(captured.graph, captured.branches)
    with trial_run():
        if not are_close(function(*cloned(leaves)), wanted, _MOST_TRACING_DIFFERENCE):
            raise CannotOptimize("the model computes something else for a symbol")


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
