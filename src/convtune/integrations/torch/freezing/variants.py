"""A private copy of a model, its frozen functions, and which of them serves each signature."""

import contextlib
import copy
import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.nn.modules.lazy import LazyModuleMixin

from convtune.core import notices, torch_internals
from convtune.core.errors import CannotOptimize, summary
from convtune.core.layouts import Layout
from convtune.core.lru import LRUCache
from convtune.core.torch_internals import tree_leaves
from convtune.integrations.torch.dispatch import settings_in_force, untraced
from convtune.integrations.torch.freezing.constants import Pool
from convtune.integrations.torch.freezing.domain import Signature
from convtune.integrations.torch.freezing.flat import Call
from convtune.integrations.torch.freezing.freeze import Frozen, freeze
from convtune.integrations.torch.freezing.guards import Guards, Trace
from convtune.integrations.torch.freezing.layout import UNTIMED_LAYOUT
from convtune.integrations.torch.freezing.shapes import LayerShapes, sizes_of
from convtune.integrations.torch.freezing.symbolic import Freedom
from convtune.integrations.torch.freezing.weights import tracked_afterwards
from convtune.integrations.torch.graph.upsampling import SizeChoices
from convtune.runtime import state
from convtune.runtime.carried import CarriedDecisions

Autocast = tuple[tuple[str, torch.dtype], ...]
# The structure of a call, its autocast, whether a timed layout is ruled out, and its signatures.
Key = tuple[tuple[object, Autocast, bool], tuple[Signature, ...]]

_MOST_SIGNATURES = 1 << 12  # A float argument may never repeat.
# Symbolic sizes make an export up to four times slower. A larger model, such as a diffusion U-Net,
# pays that only once it meets a second size.
_MOST_MODULES_AT_ONCE = 400
_MANY_CHANGES = 4
_TRACERS = ("torch.export.", "torch.fx.")

_exporting = threading.RLock()  # torch.export changes global state.
# torch.compile passes only constants to a function that it does not trace.
by_name: "weakref.WeakValueDictionary[str, Variants]" = weakref.WeakValueDictionary()


def current_autocast() -> Autocast:
    enabled = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


@contextlib.contextmanager
def under(autocast: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, dtype in autocast:
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield


class Variants:
    is_layout_timed = False
    is_exposed = False  # Whether the program has had the chance to change the copy's layers.
    _changes = 0

    def __init__(self, model: torch.nn.Module, layout: Layout | None) -> None:
        self.model = _private_copy(model)
        self.layout = layout
        self.autocast = current_autocast()
        self.decisions = CarriedDecisions()
        # The example's, like the layout. Or the layers would depend on the order of later calls.
        self._choices: SizeChoices = {}
        # Of a large model, for each kind of call. A graph without symbols may be fused otherwise,
        # so a loaded model must make one for the same inputs, or its decisions would not fit.
        self._static_inputs: dict[str, tuple[Signature, ...]] = {}
        self._register()
        self._start_afresh()

    def _register(self) -> None:
        self.name = uuid.uuid4().hex
        by_name[self.name] = self
        # Larger than the table of signatures, so that a size that recurs is noted again in time.
        self._met = LRUCache[tuple[LayerShapes, tuple[int, ...]], bool](2 * _MOST_SIGNATURES)

    def _start_afresh(self) -> None:
        self.frozen: dict[Key, Frozen] = {}
        self.exports: list[tuple[Key, Frozen]] = []  # Each with the signature of its example.
        self._freedoms: dict[object, Freedom] = {}
        self._trace: Trace = {}
        self.guards = Guards(self.model, self._trace)
        self._pool = Pool()

    def must_ignore_layout(self) -> bool:
        """Whether a clock chose it, and results must now repeat from run to run."""
        return self.is_layout_timed and self.layout != UNTIMED_LAYOUT and _must_repeat()

    def note_store(self) -> None:
        """The decisions that it was loaded with now stand behind the store that is in force."""
        self.decisions.stores.add(settings_in_force().cache_dir)

    def fitting(self, key: Key, leaves: Sequence[Any]) -> Frozen | None:
        """The first function that holds for these inputs, if the model's state is unchanged."""
        is_static = bool(self._static_inputs) and self._static_inputs.get(repr(key[0])) == key[1]
        for example, frozen in self.exports:
            is_alike = example[0] == key[0] and not is_static
            if example == key or (is_alike and frozen.domain.holds_for(leaves)):
                self._note_sizes(frozen, leaves)
                return frozen
        return None

    def _note_sizes(self, frozen: Frozen, leaves: Sequence[Any]) -> None:
        if not self._met.get(met := (frozen.shapes, sizes_of(leaves))):
            self._met.put(met, True)

    @untraced
    def add(self, key: Key, call: Call) -> Frozen:
        """Finds or makes the function for this call. If the state has changed, all others go."""
        leaves = tree_leaves(call)
        inputs = [each for each in leaves if isinstance(each, torch.Tensor)]
        _check_freezable(inputs)
        devices = {each.device for each in (*self.model.parameters(), *inputs)}
        if any(map(torch_internals.is_capturing, devices)):
            raise CannotOptimize(
                "an optimized model cannot meet new input sizes or changed weights while a CUDA "
                "graph is being captured: make the same call once before the capture"
            )
        self.note_store()
        with _exporting:
            if not self.guards.is_unchanged(with_layers=self.is_exposed):
                self._count_change()
                self._start_afresh()
            if (frozen := self.fitting(key, leaves)) is None:
                with _undisturbed(devices, key[0][1]):
                    frozen = self._export(key, call)
            if len(self.frozen) >= _MOST_SIGNATURES:
                self.frozen.clear()
            self.frozen[key] = frozen
            return frozen

    def _export(self, key: Key, call: Call) -> Frozen:
        check_modules(self.model)
        is_untimed = self.must_ignore_layout() if self.layout else _must_repeat()
        layout = UNTIMED_LAYOUT if is_untimed else self.layout
        is_large = sum(1 for _ in self.model.modules()) > _MOST_MODULES_AT_ONCE
        is_static = is_large and self._static_inputs.get(repr(key[0]), key[1]) == key[1]
        # What has failed for such a call would fail again, and take as long.
        most: Freedom = "nothing" if is_static else self._freedoms.get(key[0], "floats")
        with tracked_afterwards(self.model):
            frozen = freeze(self.model, call, layout, self._pool, self._trace, most, self._choices)
        if is_static:
            self._static_inputs[repr(key[0])] = key[1]
        else:
            self._freedoms[key[0]] = frozen.freedom
        self.guards = Guards(self.model, self._trace)
        self.exports.append((key, frozen))
        self._note_sizes(frozen, tree_leaves(call))
        if self.layout is None:
            self.layout, self.is_layout_timed = frozen.layout, not is_untimed
        return frozen

    def _count_change(self) -> None:
        self._changes += 1
        if self._changes >= _MANY_CHANGES and (changes := self.guards.changes()):
            message = (
                f"{type(self.model).__name__} is exported again, which is slow, each time that "
                f"{changes[0].name} changes: if you can, pass it as a tensor argument"
            )
            notices.warn_once(f"exported again {type(self.model).__name__}", message)

    def __getstate__(self) -> dict[str, Any]:
        unsaved = ("name", "frozen", "exports", "guards", "_freedoms", "_trace", "_pool", "_met")
        saved = {name: value for name, value in vars(self).items() if name not in unsaved}
        own = {each for (shapes, sizes), _ in self._met.items() for each in shapes.at(sizes)}
        return saved | {"decisions": self.decisions.to_text(own)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._static_inputs, self._choices = {}, {}  # Earlier files have neither.
        vars(self).update(state, decisions=CarriedDecisions(state.get("decisions")))
        self._register()
        self._start_afresh()


def check_modules(model: torch.nn.Module) -> None:
    for path, module in model.named_modules():
        name = f"submodule {path}" if path else "the model"
        # What torch.export makes is in the mode that it was traced in, whatever its flags say.
        kind = type(module)
        is_traced = kind is torch.nn.Module or kind.__module__.startswith(_TRACERS)
        if module.training and not is_traced:
            raise CannotOptimize(
                f"optimize is for inference, but {name} is in training mode: "
                "call model.eval() first"
            )
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():  # type: ignore[misc]
            raise CannotOptimize(
                f"{name} is lazy and has no weights yet: call the model once first"
            )


def _must_repeat() -> bool:
    """Not even deterministic=True lets a clock choose: the layout is not shared among ranks."""
    return state.determinism(settings_in_force()) != "no"


def _check_freezable(inputs: list[torch.Tensor]) -> None:
    if is_tracing():
        raise CannotOptimize(
            "torch.jit.trace cannot record an optimized model: trace the original, or use "
            "torch.export on sizes that the optimized model has met"
        )
    for tensor in inputs:
        if tensor.layout != torch.strided or tensor.is_meta:
            raise CannotOptimize(
                "a model is tuned by running it, so its inputs must be dense tensors that hold "
                f"data; got {tensor.layout} on {tensor.device}"
            )


def _private_copy(model: torch.nn.Module) -> torch.nn.Module:
    with torch.inference_mode(False):
        # deepcopy refuses computed tensors, such as those that weight_norm leaves on a module.
        memo: dict[int, Any] = {
            id(value): value.detach().clone()
            for module in model.modules()
            for value in vars(module).values()
            if isinstance(value, torch.Tensor) and not value.is_leaf
        }
        try:
            return copy.deepcopy(model, memo).requires_grad_(False)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CannotOptimize(
                f"optimize works on a copy, but copy.deepcopy fails on {type(model).__name__} "
                f"({summary(error)}): remove that attribute, or optimize the submodules"
            ) from error


@contextlib.contextmanager
def _undisturbed(devices: set[torch.device], autocast: Autocast) -> Iterator[None]:
    """Sets the modes for tracing, and keeps trial runs out of the program's random numbers."""
    gpus = [device for device in devices if device.type == "cuda"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        if gpus:
            stack.enter_context(torch.cuda.device(gpus[0]))
        stack.enter_context(under(autocast))
        yield
