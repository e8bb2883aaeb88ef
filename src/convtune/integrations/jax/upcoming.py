"""Convolutions that have been traced and not yet lowered, whose kernels can be compiled early.

JAX lowers one equation at a time, but has traced the whole program by then. This is only a hint:
a trace may never be lowered, and it does not show which filters come from a reverse.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convtune.integrations.jax.convolution import Convolution
from convtune.settings import Settings

_MOST_NOTES = 512


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


class _Note(NamedTuple):
    arrays: tuple[_Array, ...]
    parameters: tuple[tuple[str, Any], ...]
    settings: Settings


_lock = threading.Lock()
_notes: dict[_Note, None] = {}  # A set, oldest first.


def traced(arrays: Sequence[Any], parameters: Mapping[str, Any], settings: Settings) -> None:
    """`arrays` are the types of lhs, rhs and the result."""
    with _lock:
        _notes[_note(arrays, parameters, settings)] = None
        if len(_notes) > _MOST_NOTES:
            del _notes[next(iter(_notes))]


def lowered(arrays: Sequence[Any], parameters: Mapping[str, Any], settings: Settings) -> None:
    with _lock:
        _notes.pop(_note(arrays, parameters, settings), None)


def take(settings: Settings) -> list[Convolution]:
    """Those traced under these settings, in order. Each is given once."""
    with _lock:
        notes = [note for note in _notes if note.settings == settings]
        for note in notes:
            del _notes[note]
    found = (Convolution.of(note.arrays, dict(note.parameters)) for note in notes)
    return [convolution for convolution in found if convolution is not None]


def _note(arrays: Sequence[Any], parameters: Mapping[str, Any], settings: Settings) -> _Note:
    types = tuple(_Array(array.shape, array.dtype) for array in arrays)
    return _Note(types, tuple(sorted(parameters.items())), settings)
