"""Finds the entry for a call of PyTorch's operators, with the rules for layers whose sizes change.

Such a layer's calls are worth a Problem only while the budget has credit. But cuDNN can take tens
of milliseconds over each size that it has not seen. Where borrowing a winner is quicker than that,
PyTorch's kernel must not run even once, so its results' strides are taken from an earlier size.
"""

import contextlib
import ctypes
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from convtune.core import reentrancy, torch_internals
from convtune.core.layouts import LAYOUTS, Layout, dense_strides
from convtune.core.lru import LRUCache
from convtune.core.problem import Shape
from convtune.integrations.torch import dispatch
from convtune.integrations.torch.aten import AtenCall, Tensors
from convtune.integrations.torch.dispatch import MAX_ENTRIES, CallInfo, DispatchEntry, Signature
from convtune.runtime import policy, state
from convtune.runtime.history import Budget, LayerCosts

# On a CPU, and for huge tensors, the strides follow a choice of kernel that depends on the size.
PREDICTABLE_DEVICES = ("cuda",)
_MOST_ELEMENTS = 2**31 - 1
_ENTRY_SECONDS = 1e-4  # From the launcher into Python, and back.
_QUICK_SECONDS = 5e-3  # Checking another size's winner takes longer than this.

_layers = LRUCache[Signature, "DynamicShapeState"](MAX_ENTRIES)
_seen_once = LRUCache[int, bool](MAX_ENTRIES)
state.on_change(_layers.clear)
state.on_change(_seen_once.clear)


class Lookup(NamedTuple):
    entry: DispatchEntry | None = None
    layer: "DynamicShapeState | None" = None
    results: Tensors = ()  # PyTorch's, if they had to be computed and can serve as the answer.


def find_entry(call: AtenCall) -> Lookup:
    settings = state.enabled_settings()
    if settings is None or settings.mode == "off" or reentrancy.is_inside_convtune():
        return Lookup()
    if torch_internals.is_tracing():  # A trace would record steps that suit these shapes only.
        return Lookup()
    signature = dispatch.signature(call.arguments, type(call))
    layer_key = (signature[call.weight_at], *signature[3:])
    entry, layer = dispatch.table.get(signature), _layers.get(layer_key)
    if entry is not None and entry.is_current:
        return Lookup(entry, layer)
    may_skip = not torch_internals.may_be_recomputed()  # Or the autotuner must hold its answer.
    if layer and may_skip and layer.budget.credit == "none" and (entry or layer.needs_credit):
        return Lookup(entry, layer)
    if torch_internals.is_capturing(call.operands[0].device):
        return Lookup()

    results: Tensors = ()
    info = entry.info if entry else layer.predict(call) if layer else None
    with contextlib.ExitStack() as charged:
        # For such a layer even looking at a call counts as tuning, unless it spares PyTorch more.
        if layer and (entry or info is None):
            charged.enter_context(layer.budget.spending(before=_ENTRY_SECONDS))
        if info is None:
            results = layer.time_default(call) if layer else call.by_pytorch()
            if layer and may_skip and layer.skips(signature):
                return Lookup(None, layer, results)
            info = call.info(results)
            if info.tasks:
                results = ()  # Tuning needs the memory.
        entry = info.prepare(settings)
    if settings is not state.enabled_settings():  # Another thread changed them meanwhile.
        return Lookup(results=results)
    if layer is None and (costs := [each.costs for each in entry.executables if each.costs]):
        layer = _layers.put(layer_key, DynamicShapeState(costs))
    return Lookup(dispatch.table.put(signature, entry), layer, results)


@dataclass
class DynamicShapeState:
    """Of one layer whose sizes keep changing."""

    costs: Sequence[LayerCosts]  # Of each problem in a call.
    _layouts: dict[object, Layout] = field(default_factory=dict)  # Of PyTorch's results.

    @property
    def budget(self) -> Budget:
        return self.costs[0].budget

    @property
    def needs_credit(self) -> bool:
        """Without it, a call is answered by the entry that it has, or else by PyTorch."""
        return all(each.needs_credit for each in self.costs)

    def encoded(self) -> torch.Tensor:
        """Lets the launcher apply that rule by itself."""
        even_at, expires = self.budget.even_at, math.inf if self.needs_credit else 0
        return dispatch.for_launcher([ctypes.addressof(even_at)], expires, even_at)

    def skips(self, signature: Signature) -> bool:
        pays, was_seen = [each.pays for each in self.costs], _seen_once.get(hash(signature))
        if policy.is_worth_describing(pays, self.budget.credit, bool(was_seen)):
            return False
        return _seen_once.put(hash(signature), True)

    def time_default(self, call: AtenCall) -> Tensors:
        """Runs PyTorch's kernel, and notes how much of its time borrowing could have saved."""
        started = time.monotonic()
        with self.budget.spending(0):
            results = call.by_pytorch()
        seconds = time.monotonic() - started
        is_avoidable = seconds > _QUICK_SECONDS and self._learn_layout(call, results)
        for each in self.costs:
            each.note_default(seconds / len(self.costs) if is_avoidable else 0.0)
        return results

    def _learn_layout(self, call: AtenCall, results: Tensors) -> bool:
        """Returns whether the results of other sizes can now be predicted."""
        shapes = call.result_shapes()
        made = [(shape, result) for shape, result in zip(shapes, results, strict=False) if shape]
        for layout in LAYOUTS:
            if all((r.shape, r.stride()) == (s, dense_strides(s, layout)) for s, r in made):
                if (pattern := _pattern(call.operands, shapes)) is not None:
                    self._layouts[pattern] = layout
                return pattern is not None
        return False

    def predict(self, call: AtenCall) -> CallInfo | None:
        """Describes a new size without PyTorch's kernel, if that is possible and pays."""
        if not all(each.pays == "borrowing" for each in self.costs):
            return None
        shapes, like = call.result_shapes(), call.operands[0]
        if (layout := self._layouts.get(_pattern(call.operands, shapes))) is None:
            return None
        blanks = [s and like.new_empty_strided(s, dense_strides(s, layout)) for s in shapes]
        return info if (info := call.info(blanks)).tasks else None


def _pattern(operands: Tensors, shapes: list[Shape | None]) -> object | None:
    """All that PyTorch's checks and strides depend on, but for the sizes that a Problem checks."""
    given = [each for each in operands if each is not None]
    every = [*(each.shape for each in given), *filter(None, shapes)]
    if given[0].device.type not in PREDICTABLE_DEVICES:
        return None
    if not all(min(shape, default=0) > 0 and math.prod(shape) < _MOST_ELEMENTS for shape in every):
        return None
    orders = [
        tuple(each.stride() == dense_strides(each.shape, layout) for layout in LAYOUTS)
        for each in given
    ]
    if not all(map(any, orders)):
        return None
    kinds = [(each.dtype, each.device, each.shape if each.dim() == 1 else None) for each in given]
    return (*orders, *kinds, *(tuple(size == 1 for size in shape) for shape in every))
