"""Time for tuning, earned as a share of the time that passes."""

import contextlib
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from ctypes import c_double

_HEAD_START_SECONDS = 10.0  # As if the program had run this long already.
_MOST_SAVED_SECONDS = 200.0  # Of run time, so that a long calm does not end in a long stall.
_REMEMBERED = 15
_ENOUGH_TO_JUDGE = 8
_FIRST_BORROWING_GUESS = 0.008
_TUNING_GUESS = 1.5


class _Thread(threading.local):
    accounted = 0.0  # Seconds inside spending() blocks, so that one around them skips those.


_thread = _Thread()


class Budget:
    """A tuning cannot be cut short, so the last one may leave a debt, which is earned back."""

    def __init__(self, share: float) -> None:
        self._share = share
        # When the credit was, or will be, zero. The launcher reads it too.
        self.even_at = c_double(time.monotonic() - _HEAD_START_SECONDS if share else math.inf)

    @property
    def has_credit(self) -> bool:
        return time.monotonic() > self.even_at.value

    @property
    def has_plenty(self) -> bool:
        """Enough to spend some on a size that may never come again."""
        return time.monotonic() > self.even_at.value + _HEAD_START_SECONDS / 2

    def _charge(self, seconds: float) -> None:
        if self._share:
            earliest = max(self.even_at.value, time.monotonic() - _MOST_SAVED_SECONDS)
            self.even_at.value = earliest + seconds / self._share

    @contextlib.contextmanager
    def spending(self, price: float = 1, before: float = 0.0) -> Iterator[None]:
        """The innermost block's price holds. `before` is time that was spent on the way here."""
        started, accounted = time.monotonic(), _thread.accounted
        try:
            yield
        finally:
            elapsed = time.monotonic() - started
            self._charge(before + price * (elapsed - (_thread.accounted - accounted)))
            _thread.accounted = accounted + elapsed


class Pace:
    """For one layer: what a new size costs the default, and what it costs to borrow instead."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._default = deque([0.0] * 3, _REMEMBERED)
        self._default_total = 0.0
        self._borrowing = deque([_FIRST_BORROWING_GUESS] * 3, _REMEMBERED)
        self._was_tuned = False

    @property
    def borrowing_pays(self) -> bool:
        return statistics.median(self._default) > statistics.median(self._borrowing)

    @property
    def tuning_pays(self) -> bool:
        """Without a winner to lend, the default has by now cost about as much as a tuning."""
        is_slow = statistics.median(self._default) > _FIRST_BORROWING_GUESS
        has_nothing = not (self._was_tuned or self.borrowing_pays)
        return is_slow and has_nothing and self._default_total > _TUNING_GUESS

    @property
    def needs_credit(self) -> bool:
        """Whether it is known that nothing done for a new size would pay for itself."""
        return len(self._default) > _ENOUGH_TO_JUDGE and not (
            self.borrowing_pays or self.tuning_pays
        )

    def note_default(self, seconds: float) -> None:
        self._default.append(seconds)
        self._default_total += seconds

    def note_borrowing(self, seconds: float) -> None:
        self._borrowing.append(seconds)

    def note_tuning(self) -> None:
        self._was_tuned = True
        self._borrowing.extend([_FIRST_BORROWING_GUESS] * _REMEMBERED)
