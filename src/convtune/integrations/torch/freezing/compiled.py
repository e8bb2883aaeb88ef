"""An optimized model inside torch.compile, which traces the frozen function in its place.

The function is looked up once, while tracing, and a guard repeats the check on the model's state.
"""

import operator
import weakref
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from convtune.core import torch_internals
from convtune.core.torch_internals import tree_flatten, tree_leaves
from convtune.integrations.torch.freezing.domain import TensorFacts, signature_of
from convtune.integrations.torch.freezing.flat import Call
from convtune.integrations.torch.freezing.freeze import Frozen
from convtune.integrations.torch.freezing.variants import (
    Autocast,
    Variants,
    by_name,
    current_autocast,
)


def index_while_compiling(variants: Variants, call: Call) -> int:
    """Among its exports. Negative if the call needs an export, or checks on its tensors' memory."""
    leaves, structure = tree_flatten(call)
    blank = structure.unflatten([0] * len(leaves))
    is_plain = not call[1] and all(isinstance(each, torch.Tensor) for each in call[0])
    described = [_described(each) for each in leaves]
    index: int = _index(variants.name, None if is_plain else blank, current_autocast(), described)
    return index


def run_while_compiling(frozen: Frozen, call: Call) -> Any:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if torch.is_autocast_enabled("cuda"):
            with torch.autocast("cuda", enabled=False):
                results = frozen.function(*tree_leaves(call))
        else:
            results = frozen.function(*tree_leaves(call))
    return frozen.results.apply(results, call)


def _described(leaf: Any) -> Any:
    """As constants: torch.compile then guards on each size and number."""
    if isinstance(leaf, torch.Tensor):
        shape, strides = ([operator.index(n) for n in each] for each in (leaf.shape, leaf.stride()))
        return tuple(shape), tuple(strides), leaf.dtype, leaf.device
    return guard_scalar(leaf) if isinstance(leaf, int | float) else leaf


@torch_internals.assume_constant_result
def _index(name: str, blank: Call | None, autocast: Autocast, described: list[Any]) -> int:
    variants = by_name[name]
    structure = None if blank is None else tree_flatten(blank)[1]
    leaves = [TensorFacts(*each) if isinstance(each, tuple) else each for each in described]
    ignores_layout = variants.must_ignore_layout()
    kind = (structure, autocast or variants.autocast, ignores_layout)
    frozen = variants.fitting((kind, tuple(map(signature_of, leaves))), leaves)
    if frozen is None or frozen.overwritten or "storage_offset" in variants.guards.names:
        return -1
    index = next(at for at, (_, each) in enumerate(variants.exports) if each is frozen)
    weak = weakref.ref(frozen)

    def holds() -> bool:
        now = by_name.get(name)
        if now is None or index >= len(now.exports) or now.exports[index][1] is not weak():
            return False
        if torch_internals.is_in_forward_ad() or now.must_ignore_layout() != ignores_layout:
            return False
        return now.guards.is_unchanged(with_layers=now.is_exposed)

    if not holds():
        return -1
    torch_internals.guard_compiled_code(holds, "the optimized model's state is unchanged")
    return index
