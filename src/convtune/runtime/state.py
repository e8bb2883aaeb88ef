"""What the whole process shares: the settings in force, and the statistics."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from convtune.core import torch_internals
from convtune.core.decision import Decision
from convtune.core.settings import Settings

# "flags" is PyTorch's flags alone, under which no clock may choose. "asked" is deterministic=True.
Determinism = Literal["no", "flags", "asked"]


@dataclass(frozen=True, slots=True)
class Stats:
    """`cache_hits` counts decisions that were looked up and found, not convolutions run.

    `problems_pending` is how many now wait for their full tuning.
    """

    problems_tuned: int = 0
    cache_hits: int = 0
    trials: int = 0
    tuning_seconds: float = 0.0
    problems_borrowed: int = 0
    problems_pending: int = 0


_lock = threading.Lock()
_stats = Stats()
_enabled: Settings | None = None
_on_change: list[Callable[[], object]] = []

# Set by compare for its side without convtune, on which optimize and the backend stand aside too.
is_baseline = False
# Told of each decision that a convolution is about to be run by, new or stored.
observers: list[Callable[[Decision], object]] = []
# Given the CallInfo of each call of convtune's own operators that Python answers: in mode off, all.
call_observers: list[Callable[[Any], object]] = []


def stats() -> Stats:
    """What convtune has done in this process so far."""
    return _stats


def count(
    tuned: int = 0, hits: int = 0, trials: int = 0, seconds: float = 0.0, borrowed: int = 0
) -> None:
    global _stats
    with _lock:
        old = _stats
        _stats = Stats(
            old.problems_tuned + tuned,
            old.cache_hits + hits,
            old.trials + trials,
            old.tuning_seconds + seconds,
            old.problems_borrowed + borrowed,
            old.problems_pending,
        )


def set_pending(problems: int) -> None:
    global _stats
    with _lock:
        _stats = replace(_stats, problems_pending=problems)


def enabled_settings() -> Settings | None:
    return _enabled


def set_enabled(settings: Settings | None) -> None:
    global _enabled
    _enabled = settings
    announce_change()


def current_settings(**arguments: object) -> Settings:
    """The arguments, over the settings given to enable() or else over the environment."""
    return Settings.of(**arguments) if _enabled is None else _enabled.updated(**arguments)


def determinism(settings: Settings) -> Determinism:
    if settings.deterministic is None:
        return "flags" if torch_internals.wants_determinism() else "no"
    return "asked" if settings.deterministic else "no"


def on_change(forget: Callable[[], object]) -> None:
    """For caches of what was decided, which new settings or algorithms make stale."""
    _on_change.append(forget)


def announce_change() -> None:
    for forget in _on_change:
        forget()
