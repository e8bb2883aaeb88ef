"""Compiling side by side."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from convtune.hardware import usable_cores

_MOST_THREADS = 16  # Each compiler may hold a few hundred megabytes.

Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        try:
            results = pool.map(function, items)
        except RuntimeError:  # Once the main thread has returned, Python starts no more workers.
            results = map(function, items)
        return list(results)
