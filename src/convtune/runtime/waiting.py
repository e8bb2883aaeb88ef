"""Problems whose full tuning is put off until the program has been through its model once.

Then all their kernels are ordered, and compile side by side. A size that never returns costs none.
"""

from collections.abc import Callable
from dataclasses import dataclass

from convtune.problem import Problem
from convtune.runtime.ahead import Order

_MOST_CALLS_A_PASS = 9  # More probably means that the end of a pass has gone unnoticed.


@dataclass
class _Entry:
    place_order: Callable[[], Order]
    order: Order | None = None
    calls: int = 1
    calls_a_pass: int = 0  # Known once the pass is over.


class Waiting:
    def __init__(self) -> None:
        self._entries: dict[Problem, _Entry] = {}
        self._calls_without_news = 0

    def add(self, problem: Problem, place_order: Callable[[], Order]) -> None:
        self._entries[problem] = _Entry(place_order)
        self._calls_without_news = 0

    def remove(self, problem: Problem) -> None:
        self._entries.pop(problem, None)

    def problems(self) -> list[Problem]:
        return list(self._entries)

    def __contains__(self, problem: Problem) -> bool:
        return problem in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def is_due(self, problem: Problem) -> bool:
        """Counts a call. The third pass waits for the compiler, so that three warm-ups suffice."""
        entry = self._entries[problem]
        self._calls_without_news += 1
        if not entry.calls_a_pass:
            self._notice_end_of_pass(entry)
        entry.calls += 1
        is_third_pass = entry.calls > 2 * entry.calls_a_pass
        is_alone = all(other.weight == problem.weight for other in self._entries)
        return entry.order is not None and (is_third_pass or is_alone or entry.order.is_ready)

    def place_orders(self) -> None:
        for entry in self._entries.values():
            entry.order = entry.order or entry.place_order()

    def _notice_end_of_pass(self, called: _Entry) -> None:
        """Blocks repeat within a pass, but the first layer seldom does."""
        new = [entry for entry in self._entries.values() if not entry.calls_a_pass]
        if called is new[0] or self._calls_without_news > 2 * len(new):
            for entry in new:
                entry.calls_a_pass = min(entry.calls, _MOST_CALLS_A_PASS)
            self.place_orders()
