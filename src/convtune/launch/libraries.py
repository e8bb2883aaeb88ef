"""Finds NVIDIA's shared libraries, preferring the copies that PyTorch uses."""

import ctypes
import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path

import torch

from convtune.errors import LibraryError


@functools.cache
def load_library(stem: str, major: int | str) -> ctypes.CDLL:
    """`major` may be a pattern. A library that the process has already loaded is found by name."""
    name = f"lib{stem}.so.{major}"
    failures = []
    for place in (name, *_installed(name)):
        try:
            return ctypes.CDLL(str(place))
        except OSError as error:
            failures.append(str(error))
    raise LibraryError(f"{name} cannot be loaded: {failures[-1]}")


def _installed(name: str) -> Iterator[Path]:
    yield from Path(torch.__file__).parent.glob(f"lib/{name}")
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels.submodule_search_locations or []) if wheels else []:
        yield from sorted(Path(folder).glob(f"*/lib/{name}"), reverse=True)
