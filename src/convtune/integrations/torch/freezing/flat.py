"""A model as a function from tensors to tensors, and its writes to list and dict arguments.

torch.export hands a model copies of its arguments, so a streaming cache would never be filled.
Here the new contents are further results, which each call then writes to the caller's own.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from convtune.core.errors import CannotOptimize
from convtune.core.torch_internals import TreeSpec, tree_flatten

Call = tuple[tuple[Any, ...], dict[str, Any]]

_LEAVES = (torch.Tensor, int, float, str, type(None), torch.SymInt, torch.SymFloat)


@dataclass(frozen=True)
class ResultSpec:
    """What a FlatModel's results stand for. Containers go by their place in `_containers`."""

    structure: TreeSpec  # Of the model's result, then of each written container's contents.
    written: tuple[int, ...]
    references: Mapping[int, int]  # The leaves that are containers of the call.

    def apply(self, results: Sequence[Any], call: Call) -> Any:
        """Makes the writes, and returns the model's result."""
        if not (self.written or self.references):
            return results[0] if self.structure.is_leaf() else self.structure.unflatten(results)
        containers, leaves = list(_containers(call)), list(results)
        identities = list(map(id, containers))
        for index in self.written:
            if identities.count(identities[index]) > 1:
                raise CannotOptimize(
                    f"the model writes to a {type(containers[index]).__name__} that is passed "
                    "twice: pass a copy for one of the two"
                )
        for position, index in self.references.items():
            leaves[position] = containers[index]
        whole = self.structure.unflatten(leaves)
        result, *contents = whole if self.written else [whole]
        for index, content in zip(self.written, contents, strict=True):
            container = containers[index]
            container.clear()
            (container.update if isinstance(content, dict) else container.extend)(content)
        return result


class FlatModel(torch.nn.Module):
    """Takes the leaves of a call. `results` describes its last run."""

    results: ResultSpec

    def __init__(self, model: torch.nn.Module, structure: TreeSpec) -> None:
        super().__init__()
        self.model, self.structure = model, structure

    def forward(self, *leaves: Any) -> tuple[Any, ...]:
        args, kwargs = call = self.structure.unflatten(leaves)
        containers = list(_containers(call))
        before = list(map(_children, containers))
        result = self.model(*args, **kwargs)
        written = [i for i, each in enumerate(containers) if _is_changed(each, *before[i])]
        whole = [result, *(_contents(containers[index]) for index in written)]
        places = {id(each): index for index, each in enumerate(containers)}
        results, structure = tree_flatten(whole if written else result, lambda x: id(x) in places)
        references = {at: places[id(x)] for at, x in enumerate(results) if id(x) in places}
        self.results = ResultSpec(structure, tuple(written), references)
        return tuple(None if at in references else each for at, each in enumerate(results))


def _containers(call: Call) -> Iterator[Any]:
    """Those among the arguments that can be written to, in an order that their structure fixes."""
    pending = [*call[0], *call[1].values()]
    while pending:
        value = pending.pop()
        if isinstance(value, _LEAVES):
            continue
        if not isinstance(value, tuple):
            yield value
        pending += _children(value)[0]


def _children(container: Any) -> tuple[list[Any], TreeSpec]:
    return tree_flatten(container, lambda each: each is not container)


def _is_changed(container: Any, children: Sequence[Any], structure: TreeSpec) -> bool:
    now, structure_now = _children(container)
    return structure_now != structure or list(map(id, now)) != list(map(id, children))


def _contents(container: Any) -> list[Any] | dict[Any, Any]:
    if isinstance(container, list | deque):
        return list(container)
    if isinstance(container, dict) and not hasattr(container, "__dataclass_fields__"):
        return dict(container)
    raise CannotOptimize(
        f"the model writes to an argument of type {type(container).__name__}, and an optimized "
        "model writes only to tensors, lists, deques and dicts: return the new values instead"
    )
