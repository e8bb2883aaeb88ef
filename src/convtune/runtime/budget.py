"""Time for tuning, earned as a share of the time that passes."""

import contextlib
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator

_HEAD_START_SECONDS = 10.0  # As if the program had run this long already.
_MOST_SAVED_SECONDS = 200.0  # Of run time, so that a long calm does not end in a long stall.
_REMEMBERED = 9
_FIRST_BORROWING_GUESS = 0.008


class Budget:
    """A tuning cannot be cut short, so the last one may leave a debt, which is earned back."""

    def __init__(self, share: float) -> None:
        self._share = share
        # When the credit was, or will be, zero.
        self.even_at = time.monotonic() - _HEAD_START_SECONDS if share else math.inf

    @property
    def has_credit(self) -> bool:
        return time.monotonic() > self.even_at

    @property
    def has_plenty(self) -> bool:
        """Enough to spend some on a size that may never come again."""
        return time.monotonic() > self.even_at + _HEAD_START_SECONDS / 2

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            earliest = max(self.even_at, started - _MOST_SAVED_SECONDS)
            self.even_at = earliest + (time.monotonic() - started) / self._share


class Pace:
    """For one layer: what a new size costs the default, and what it costs to borrow instead."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.default_seconds = deque([0.0] * 3, _REMEMBERED)
        self.borrowing_seconds = deque([_FIRST_BORROWING_GUESS] * 3, _REMEMBERED)

    @property
    def borrowing_pays(self) -> bool:
        return statistics.median(self.default_seconds) > statistics.median(self.borrowing_seconds)
