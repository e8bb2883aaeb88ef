"""Runs the original model: for results to compare with, and to see that it keeps no state."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from convtune.core import reentrancy
from convtune.core.errors import CannotOptimize, summary
from convtune.core.torch_internals import tree_flatten, tree_leaves, tree_map_only
from convtune.integrations.torch.freezing.flat import FlatModel
from convtune.integrations.torch.freezing.guards import Change, Guards, Trace, tracing


def run_stateless(
    flat: FlatModel, leaves: Sequence[Any], trace: Trace
) -> tuple[tuple[Any, ...], list[Change]]:
    """Its results, and the tensors that it keeps but never uses again. Adds to the trace.

    Raises if it changes anything else, or if its results depend on earlier calls.
    """
    at_first = Guards(flat.model, {})
    _run_on_other_values(flat, leaves)  # So that what is set up only once is not traced.
    with tracing(trace):
        _run_on_other_values(flat, leaves)
    before = Guards(flat.model, trace)
    results = _run(flat, cloned(leaves))
    kept = before.changes()
    for change in kept:
        if not _is_kept_tensor(change):
            raise state_error(change.name)
    set_up = [change for change in at_first.changes() if change.container is not None]

    def check_repeats(suspect: Change) -> None:
        with contextlib.suppress(CannotOptimize):
            if are_close(_run(flat, cloned(leaves)), results):
                return
        raise state_error(suspect.name)

    if kept:
        check_repeats(kept[0])
        forget(kept)
        check_repeats(kept[0])
    if tensors := [each for each in set_up if any(map(torch.is_tensor, tree_leaves(each.new)))]:
        for change in set_up:
            change.replace_with(change.old)
        check_repeats(tensors[0])
    return results, kept


def forget(kept: Sequence[Change]) -> None:
    for change in kept:
        change.replace_with(tree_map_only(torch.Tensor, lambda _: None, change.new))


def cloned(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """The model may overwrite its inputs, and export takes one tensor given twice for one input."""
    return tuple(tree_map_only(torch.Tensor, _clone_with_strides, leaves))


def _clone_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """With the very same strides, which decide whether contiguous() and reshape() copy."""
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    memory = tensor.detach().as_strided([span if tensor.numel() else 0], [1])
    return memory.clone().as_strided(shape, strides).detach()


def _run_on_other_values(flat: FlatModel, leaves: Sequence[Any]) -> None:
    def other(tensor: torch.Tensor) -> torch.Tensor:
        """Values stay within [0, 1] or [-1, 1], and indices stay valid."""
        return tensor / 2 + 0.25 if tensor.is_floating_point() else torch.zeros_like(tensor)

    try:
        _run(flat, tree_map_only(torch.Tensor, other, leaves))
    except CannotOptimize:  # It may have rules for its inputs' values.
        _run(flat, cloned(leaves))


@contextlib.contextmanager
def trial_run() -> Iterator[None]:
    """Unfused layers are not worth tuning, and each run draws the same random numbers."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with reentrancy.inside_convtune(), torch.random.fork_rng(gpus, device_type="cuda"):
        yield


def _run(flat: FlatModel, leaves: Sequence[Any]) -> tuple[Any, ...]:
    try:
        with trial_run():
            return flat.forward(*leaves)
    except (torch.OutOfMemoryError, CannotOptimize):
        raise
    except Exception as error:
        args, kwargs = flat.structure.unflatten(
            tree_map_only(torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)} {t.device}", leaves)
        )
        raise CannotOptimize(
            f"{type(flat.model).__name__} itself fails on the arguments {args} and keywords "
            f"{kwargs} ({summary(error)}): pass inputs that the original model takes"
        ) from error


def _is_kept_tensor(change: Change) -> bool:
    (new, structure), (old, earlier) = tree_flatten(change.new), tree_flatten(change.old)
    if change.container is None or structure != earlier:
        return False
    return all(
        a is b or (torch.is_tensor(a) and torch.is_tensor(b)) for a, b in zip(new, old, strict=True)
    )


def are_close(these: Sequence[Any], those: Sequence[Any], least_share: float = 0.0) -> bool:
    """To one rounding, as a GPU's sums need not repeat."""

    def is_close(one: Any, other: Any) -> bool:
        if not (torch.is_tensor(one) and torch.is_tensor(other)):
            return type(one) is type(other) and repr(one) == repr(other)
        if one.shape != other.shape or not one.is_floating_point():
            return torch.equal(one, other)
        return is_within(max(torch.finfo(one.dtype).eps, least_share), one, other)

    return len(these) == len(those) and all(map(is_close, these, those))


def is_within(share: float, got: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Whether they differ by at most this share of the wanted one's norm."""
    got, wanted = (each.float().nan_to_num(0, 0, 0) for each in (got, wanted))
    return bool((got - wanted).norm() <= share * wanted.norm())


def state_error(name: str) -> CannotOptimize:
    return CannotOptimize(
        f"the model or a hook changes {name} when it runs, and an optimized model has no "
        "state: pass that value in and out, or optimize the submodules around it"
    )
