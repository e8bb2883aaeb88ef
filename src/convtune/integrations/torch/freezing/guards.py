"""The state that a graph has baked in: the model's own, and the globals that its code reads.

The model's code is whatever ran in a forward pass, apart from PyTorch's and Python's own. Starting
at the model and at that code's globals, every container is watched in full. Of any other object,
those attributes are watched that the code names.
"""

import contextlib
import copy
import functools
import gc
import operator
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from convtune.core import torch_internals
from convtune.core.torch_internals import tree_flatten

Trace = dict[CodeType, dict[str, Any]]  # The code that has run, with its globals.

ABSENT = object()
_LIBRARIES = {"torch", "convtune", *sys.stdlib_module_names}
_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    FunctionType: ("__defaults__", "__kwdefaults__"),
}
_OWN = "its own "


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """Signal handlers and the garbage collector's callbacks are no part of the model."""
    in_handlers: set[FrameType] = set()

    def note(frame: FrameType, *_: object) -> None:
        if frame.f_back in in_handlers or _is_signal_handler(frame):
            in_handlers.add(frame)
        elif not _is_library(frame.f_globals.get("__name__")):
            trace[frame.f_code] = frame.f_globals

    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(note)
        yield


def _is_signal_handler(frame: FrameType) -> bool:
    """It is given the frame that it interrupts."""
    arguments = (each if type(each) is tuple else (each,) for each in frame.f_locals.values())
    return any(each is frame.f_back for group in arguments for each in group)


class Change(NamedTuple):
    """`container` is given if it is the model's own. Without a `key`, all of it has changed."""

    name: str
    old: Any
    new: Any
    container: Any = None
    key: Any = ABSENT

    def replace_with(self, value: Any) -> None:
        if self.key is ABSENT:
            self.container[:] = value
        elif value is ABSENT:
            self.container.pop(self.key, None)
        else:
            self.container[self.key] = value


class Guards:
    """A snapshot of that state, which later calls are compared with."""

    def __init__(self, model: torch.nn.Module, trace: Trace) -> None:
        self.names = {name for code in trace for name in _names_in(code)}
        self._in_layers, self._elsewhere = _Values(), _Values()
        parts = [part for module in model.modules() for part in _parts_of(module)]
        self._layer_parts = set(map(id, [*parts, *model.parameters(), *model.buffers()]))
        self._pending: deque[tuple[str, Any]] = deque([(_OWN, model)])
        self._seen: dict[object, object] = {}
        self._walk()
        for code, variables in trace.items():
            self._watch_named("the global ", variables, set(code.co_names))
        self._walk()

    def is_unchanged(self, with_layers: bool = True) -> bool:
        """The layers and their weights are by far the most to compare."""
        is_same = self._elsewhere.is_unchanged()
        return is_same and (not with_layers or self._in_layers.is_unchanged())

    def changes(self) -> list[Change]:
        return [*self._in_layers.changes(), *self._elsewhere.changes()]

    def _walk(self) -> None:
        while self._pending:
            name, value = self._pending.popleft()
            if not isinstance(value, int | float | str | None) and self._is_new(id(value), value):
                self._visit(name, value)

    def _is_new(self, key: object, owner: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = owner  # Or its id could be used again.
        return is_new

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            for read in torch_internals.write_counters(value):
                self._values_for(value).add_read(name, read)
        elif isinstance(value, np.ndarray):
            self._watch(name, value.tobytes)
        elif isinstance(value, ContextVar):
            self._watch(name, functools.partial(value.get, ABSENT))
        elif isinstance(value, torch.nn.Module):
            self._pending += [(name, type(value))]
            self._watch_container(name, vars(value), torch_internals.NOT_FOR_FORWARD)
        elif isinstance(value, dict | list | set | deque):
            self._watch_container(name, value)
        elif isinstance(value, tuple):
            self._pending += [(name, each) for each in value]
        elif isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                self._watch_named(name, vars(value), self.names)
        elif isinstance(value, type):
            for base in value.__mro__:
                if not _is_library(base.__module__) and self._is_new((id(base),), base):
                    self._watch_named(f"the attribute {base.__name__}", vars(base), self.names)
        else:
            self._visit_object(name, value)

    def _visit_object(self, name: str, value: Any) -> None:
        kind = type(value)
        self._pending += [(name, kind)]
        self._pending += [(name, getattr(value, each)) for each in _WRAPPED.get(kind, ())]
        if isinstance(value, FunctionType):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            for variable, cell in cells:
                self._watch(f"the variable {variable}", _reader(cell, "cell_contents"))
        if isinstance(value, threading.local):
            self._watch(name, lambda: dict(vars(value)))
        elif kind.__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            self._watch_named(name, attributes, self.names)
            self._watch(name, attributes.__len__)  # A new one can hide the class's, or a default.
        for slot in self.names & {*getattr(kind, "__slots__", ())}:
            if isinstance(getattr(kind, slot, None), MemberDescriptorType):
                self._watch(_member(name, slot), _reader(value, slot))

    def _values_for(self, value: object) -> "_Values":
        return self._in_layers if id(value) in self._layer_parts else self._elsewhere

    def _watch_container(self, name: str, container: Any, ignored: tuple[str, ...] = ()) -> None:
        self._values_for(container).add_container(name, container)
        if isinstance(container, dict):
            items = ((key, value) for key, value in dict.items(container) if key not in ignored)
            self._pending += [(_member(name, key), value) for key, value in items]
        else:
            self._pending += [(name, each) for each in container]

    def _watch_named(self, name: str, variables: Any, names: set[str]) -> None:
        for key in names & variables.keys():
            if self._is_new((id(variables), key), variables):
                self._watch(_member(name, key), functools.partial(variables.get, key, ABSENT))

    def _watch(self, name: str, read: Callable[[], object]) -> None:
        with contextlib.suppress(ValueError):  # A closure's variable that has no value yet.
            self._pending.append((name, self._elsewhere.add_read(name, read)))


class _Values:
    """Containers beside copies of them, and functions beside what they returned."""

    def __init__(self) -> None:
        self._container_names: list[str] = []
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._read_names: list[str] = []
        self._reads: list[Callable[[], object]] = []
        self._results: list[object] = []

    def add_container(self, name: str, container: Any) -> None:
        self._container_names.append(name)
        self._containers.append(container)
        self._copies.append(_copy_of(container))

    def add_read(self, name: str, read: Callable[[], object]) -> object:
        self._results.append(result := read())
        self._read_names.append(name)
        self._reads.append(read)
        return result

    def is_unchanged(self) -> bool:
        """Runs on every call, so the comparisons are left to C."""
        try:
            is_same = self._containers == self._copies
            return is_same and list(map(operator.call, self._reads)) == self._results
        except Exception:  # Another tensor has taken one's place, and == gave no truth value.
            return False

    def changes(self) -> Iterator[Change]:
        """By value: a weight that a hook computes anew for each call has not changed."""
        containers = zip(self._container_names, self._containers, self._copies, strict=True)
        for name, container, old in containers:
            new, is_own = _copy_of(container), name.startswith(_OWN)
            if isinstance(container, dict):
                for key in old | new:
                    if not _is_same(*(pair := (old.get(key, ABSENT), new.get(key, ABSENT)))):
                        yield Change(_member(name, key), *pair, container if is_own else None, key)
            elif not _is_same(old, new):
                yield Change(name, old, new, container if is_own and type(new) is list else None)
        for name, read, old in zip(self._read_names, self._reads, self._results, strict=True):
            if not _is_same(old, new := read()):
                yield Change(name, old, new)


def _copy_of(container: Any) -> Any:
    """A subclass of dict can give any of its methods another meaning."""
    return dict(dict.items(container)) if isinstance(container, dict) else copy.copy(container)


def _parts_of(module: torch.nn.Module) -> list[object]:
    attributes = vars(module)
    return [attributes, *map(attributes.get, torch_internals.MODULE_ATTRIBUTES)]


def _reader(owner: object, attribute: str) -> Callable[[], object]:
    return functools.partial(getattr, owner, attribute, ABSENT)


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> list[str]:
    """Its own name, as PyTorch may be its caller. Its strings, as they may go to getattr."""
    strings = (each for each in code.co_consts if isinstance(each, str))
    # Names such as __class__ and __init__ would lead to all that a library has.
    return [code.co_name, *(name for name in (*code.co_names, *strings) if name[:2] != "__")]


def _member(name: str, key: object) -> str:
    if key in torch_internals.MODULE_MEMBERS:
        return name
    return f"{name}{key}" if name.endswith(" ") else f"{name}.{key}"


def _is_same(one: object, other: object) -> bool:
    if one is other:
        return True
    (these, structure), (those, other_structure) = tree_flatten(one), tree_flatten(other)
    return structure == other_structure and all(map(_is_same_leaf, these, those))


def _is_same_leaf(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, torch.Tensor):
        if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
            return False
        return bool(one.to_dense().isclose(other.to_dense(), 0, 0, equal_nan=True).all())
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)
