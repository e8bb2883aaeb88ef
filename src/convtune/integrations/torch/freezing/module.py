"""convtune.optimize, and the module that it returns: one lookup, then the frozen function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch.autograd import forward_ad

from convtune.core import arguments, torch_internals
from convtune.core.errors import CannotOptimize
from convtune.core.layouts import LAYOUTS, Layout
from convtune.core.torch_internals import tree_flatten
from convtune.integrations.torch.dispatch import untraced
from convtune.integrations.torch.freezing.compiled import index_while_compiling, run_while_compiling
from convtune.integrations.torch.freezing.domain import signature_of
from convtune.integrations.torch.freezing.flat import Call
from convtune.integrations.torch.freezing.freeze import Frozen
from convtune.integrations.torch.freezing.variants import (
    Autocast,
    Variants,
    check_modules,
    current_autocast,
    under,
)
from convtune.runtime import state

_captured: dict[int, Frozen] = {}  # Never dropped: a CUDA graph points to their constants.


def optimize(
    model: torch.nn.Module, example_inputs: Any, *, layout: Layout | None = None
) -> "OptimizedModel":
    """A fused and tuned copy of the model, for inference.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. The result
    takes other sizes too. `layout` is "channels_last" or "channels_first"; by default the model is
    timed in both and the winner is stored, unless results must be deterministic.

    Raises CannotOptimize for a model that is in training mode, or that torch.export cannot take.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise CannotOptimize("torch.export takes no TorchScript: pass the module it was made from")
    if torch_internals.is_faking():
        raise CannotOptimize(
            "a model is tuned by running it, which fake tensors cannot do: call optimize outside "
            "of FakeTensorMode and torch.export"
        )
    if layout is not None:
        arguments.one_of("layout", layout, LAYOUTS)
    check_modules(model)
    return OptimizedModel(model, _as_call(example_inputs), layout)


def _as_call(example_inputs: Any) -> Call:
    if isinstance(example_inputs, torch.Tensor):
        return (example_inputs,), {}
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    raise TypeError(
        "example_inputs must be a tensor, a tuple of arguments or a dict of keyword arguments, "
        f"got {type(example_inputs).__name__}"
    )


class OptimizedModel(torch.nn.Module):
    """What convtune.optimize returns. It is called like the original, without autograd.

    `layout` is the layout of its layers, and `code` the source that runs for the example inputs.
    Its other attributes, its weights and its submodules are those of a copy of the original.
    """

    layout: Layout
    code: str
    _variants: Variants

    def __init__(self, model: torch.nn.Module, example: Call, layout: Layout | None) -> None:
        super().__init__()
        vars(self).update(training=False, _variants=Variants(model, layout))
        self._stand_for_copy()
        frozen, _ = self._find(*example)
        assert frozen is not None
        vars(self).update(layout=frozen.layout, code=frozen.code)

    def _stand_for_copy(self) -> None:
        """Without members of its own, PyTorch gets the copy's, from __getattr__."""
        for name in torch_internals.MODULE_MEMBERS:
            vars(self).pop(name, None)
        torch_internals.hooks_after_loading(self)[-1] = _run_hooks_after_loading

    def _exposed_copy(self) -> torch.nn.Module:
        self._variants.is_exposed = True
        return self._variants.model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if state.is_baseline:
            return self._run_original(args, kwargs)
        find = self._find_and_check
        if torch.compiler.is_dynamo_compiling():
            if (index := index_while_compiling(self._variants, (args, kwargs))) >= 0:
                return run_while_compiling(self._variants.exports[index][1], (args, kwargs))
            # Only here: PyTorch's wrapper fails while another thread is exporting.
            find = self._find_untraced
        frozen, leaves = find(args, kwargs)
        if frozen is None:
            return self._run_original(args, kwargs)
        with torch.no_grad(), torch_internals.without_autocast():
            results = frozen.function(*leaves)
        return frozen.results.apply(results, (args, kwargs))

    def _run_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.no_grad(), under(self._autocast()):
            return self._variants.model(*args, **kwargs)

    def _find_and_check(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Frozen | None, Sequence[Any]]:
        frozen, leaves = self._find(args, kwargs)
        if frozen is None:
            return None, leaves
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            _captured[id(frozen)] = frozen
        if frozen.overwritten:
            _check_apart(leaves, frozen.overwritten)
        if "storage_offset" in self._variants.guards.names:
            _check_no_offsets(leaves)
        if torch_internals.is_in_forward_ad():
            _check_no_tangents(leaves)
        return frozen, leaves

    _find_untraced = untraced(_find_and_check)

    def _find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Frozen | None, Sequence[Any]]:
        """None if torch.export asks for a function that is not there: nothing can be tuned then."""
        leaves: Sequence[Any] = args
        structure = None
        if kwargs or not all(isinstance(each, torch.Tensor) for each in args):
            leaves, structure = tree_flatten((args, kwargs))
        variants, autocast = self._variants, self._autocast()
        kind = (structure, autocast, variants.must_ignore_layout())
        key = (kind, tuple(map(signature_of, leaves)))
        if torch_internals.is_faking():
            frozen = None if _is_symbolic(leaves) else variants.fitting(key, leaves)
            with torch_internals.without_modes():
                changes = variants.guards.changes()
            is_same = all(torch_internals.is_fake_of(each.new, each.old) for each in changes)
            return frozen if is_same else None, leaves
        if variants.decisions.loaded:
            variants.note_store()
        frozen = variants.frozen.get(key)
        if frozen is None or not variants.guards.is_unchanged(with_layers=variants.is_exposed):
            frozen = variants.add(key, (args, kwargs))
        return frozen, leaves

    def _autocast(self) -> Autocast:
        is_enabled = torch_internals.is_autocast_enabled()
        return current_autocast() if is_enabled else self._variants.autocast

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_variants":
            raise AttributeError(name)
        return getattr(self._exposed_copy(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = (*vars(self), *torch_internals.MODULE_MEMBERS, torch_internals.COMPILED_MARK)
        if name in own or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._exposed_copy(), name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._exposed_copy(), name)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        self._stand_for_copy()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._exposed_copy().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._exposed_copy().load_state_dict(*args, **kwargs)

    def register_buffer(self, *args: Any, **kwargs: Any) -> None:
        self._exposed_copy().register_buffer(*args, **kwargs)

    def register_parameter(self, *args: Any, **kwargs: Any) -> None:
        self._exposed_copy().register_parameter(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._exposed_copy()._load_from_state_dict(*args)

    def train(self, mode: bool = True) -> Self:
        """Its layers are always put in eval mode, also inside a model that trains."""
        self.training = mode
        for module in self._variants.model.modules() if self._variants.is_exposed else ():
            module.training = False
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Makes to(), cuda() and half() raise: the frozen weights cannot follow them."""
        model = self._variants.model
        # Buffers count only if they are all there is: a model may keep some in another dtype.
        for weight in list(model.parameters()) or model.buffers():
            probe = fn(weight.new_empty([0] * weight.dim()))
            if (probe.dtype, probe.device) != (weight.dtype, weight.device):
                raise CannotOptimize(
                    f"a model optimized in {weight.dtype} on {weight.device} cannot move to "
                    f"{probe.dtype} on {probe.device}: move the original, and optimize it again"
                )
        return self

    def extra_repr(self) -> str:
        return f"{type(self._variants.model).__name__}, layout={self.layout}"


def _run_hooks_after_loading(optimized: OptimizedModel, keys: object) -> None:
    model = optimized._exposed_copy()
    for hook in torch_internals.hooks_after_loading(model).values():
        hook(model, keys)


def _is_symbolic(leaves: Sequence[Any]) -> bool:
    sizes = (size for each in leaves if isinstance(each, torch.Tensor) for size in each.shape)
    return any(isinstance(each, torch.SymInt) for each in (*sizes, *leaves))


def _check_no_offsets(leaves: Sequence[Any]) -> None:
    for index, each in enumerate(leaves):
        if isinstance(each, torch.Tensor) and each.storage_offset():
            raise CannotOptimize(
                "the model reads storage_offset(), which is traced as 0, but input "
                f"{index} has {each.storage_offset()}: pass a clone"
            )


def _check_no_tangents(leaves: Sequence[Any]) -> None:
    """no_grad() does not stop them, and PyTorch would take each layer's for zero."""
    for each in leaves:
        if isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None:
            raise CannotOptimize(
                "an optimized model has no derivative: use the original for forward-mode AD"
            )


def _check_apart(leaves: Sequence[Any], overwritten: Sequence[int]) -> None:
    """The graph writes to inputs at its very end, which is too late for one that overlaps."""
    places = [
        each.untyped_storage().data_ptr() if isinstance(each, torch.Tensor) else 0
        for each in leaves
    ]
    for index in overwritten:
        if places[index] and places.count(places[index]) > 1:
            raise CannotOptimize(
                f"the model changes input {index} in place, and another input shares its memory: "
                "pass a clone"
            )
