"""What an autotuner remembers of the program's calls. The policy's state is drawn from it."""

import contextlib
import math
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from ctypes import c_double
from dataclasses import dataclass
from typing import Literal, NamedTuple

from convtune.core.decision import Decision, PlanSpec, Quality
from convtune.core.lru import LRUCache
from convtune.core.problem import Problem
from convtune.runtime.policy import Credit, Pays
from convtune.tuning.precompile import Compilation

_HEAD_START_SECONDS = 10.0  # As if the program had run this long already.
_MOST_SAVED_SECONDS = 200.0  # Of run time, so that a long calm does not end in a long stall.
_REMEMBERED = 15
_ENOUGH_TO_JUDGE = 8
_FIRST_BORROWING_GUESS = 0.008
_SEARCH_GUESS = 1.5
_LONGEST_PAUSE_SECONDS = 300
_MOST_STEADY_SIZES = 8  # A pyramid's levels, the last batch of an epoch, and evaluation.
_MOST_STEADY_FILTERS = 16  # Tacotron's bank has as many.
_MOST_NEIGHBOURS = 32
_NEAR = 1.9  # Times the operations. Half or twice the batch deserves a tuning of its own.
_MOST_CALLS_A_PASS = 9  # More probably means that the end of a pass has gone unnoticed.


class _Thread(threading.local):
    accounted = 0.0  # Seconds inside spending() blocks, so that one around them skips those.


_thread = _Thread()


class Budget:
    """Time for tuning, earned as a share of the time that passes.

    A tuning cannot be cut short, so the last one may leave a debt, which is earned back.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        # When the credit was, or will be, zero. The launcher reads it too.
        self.even_at = c_double(time.monotonic() - _HEAD_START_SECONDS if share else math.inf)

    @property
    def credit(self) -> Credit:
        """Plenty is enough to spend some on a size that may never come again."""
        saved = time.monotonic() - self.even_at.value
        return "plenty" if saved > _HEAD_START_SECONDS / 2 else "some" if saved > 0 else "none"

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


class LayerCosts:
    """For one layer: what a new size costs the default, and what it costs to borrow instead."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._default = deque([0.0] * 3, _REMEMBERED)
        self._default_total = 0.0
        self._borrowing = deque([_FIRST_BORROWING_GUESS] * 3, _REMEMBERED)
        self._was_searched = False

    @property
    def pays(self) -> Pays:
        """With no winner to borrow, a search pays once the default has cost about as much."""
        default = statistics.median(self._default)
        if default > statistics.median(self._borrowing):
            return "borrowing"
        is_slow = default > _FIRST_BORROWING_GUESS and self._default_total > _SEARCH_GUESS
        return "searching" if is_slow and not self._was_searched else "nothing"

    @property
    def needs_credit(self) -> bool:
        """Whether it is known that nothing done for a new size would pay for itself."""
        return len(self._default) > _ENOUGH_TO_JUDGE and self.pays == "nothing"

    def note_default(self, seconds: float) -> None:
        self._default.append(seconds)
        self._default_total += seconds

    def note_borrowing(self, seconds: float) -> None:
        self._borrowing.append(seconds)

    def note_search(self) -> None:
        self._was_searched = True
        self._borrowing.extend([_FIRST_BORROWING_GUESS] * _REMEMBERED)


@dataclass
class SizeHistory:
    """For a problem without a final decision."""

    calls: int = 0
    decision: Decision | None = None
    is_held: bool = False  # A call may yet be recomputed, so the decision must stay.
    is_compiling: bool = False
    borrowed: tuple[PlanSpec, ...] = ()
    shortages: int = 0
    paused_until: float = 0.0

    def pause(self) -> None:
        """After too little memory; longer each time."""
        pause = min(2.0 ** min(self.shortages, 16) - 1, _LONGEST_PAUSE_SECONDS)
        self.shortages, self.paused_until = self.shortages + 1, time.monotonic() + pause


class Neighbour(NamedTuple):
    seeds: tuple[PlanSpec, ...]
    distance: Literal["near", "far"]


class LayerHistory:
    """A layer: the problems that differ only in batch and image size."""

    def __init__(self, budget: Budget) -> None:
        self.costs = LayerCosts(budget)
        self.compiled = Counter[PlanSpec]()  # How often a seed has lacked its kernels.
        self._sizes: set[tuple[int, ...]] = set()
        self._tuned = LRUCache[Problem, tuple[PlanSpec, ...]](_MOST_NEIGHBOURS)
        self._rough = LRUCache[Problem, tuple[PlanSpec, ...]](_MOST_NEIGHBOURS)

    @property
    def is_changing(self) -> bool:
        return len(self._sizes) > _MOST_STEADY_SIZES

    def add_size(self, problem: Problem) -> None:
        """For a size without a final decision. Any number that have one are steady."""
        if not self.is_changing:
            self._sizes.add(problem.input)

    def add_seeds(self, decision: Decision, seeds: Iterable[PlanSpec]) -> None:
        table = self._tuned if decision.quality > Quality.ROUGH else self._rough
        table.put(decision.problem, tuple(seeds))

    def neighbour(self, problem: Problem) -> Neighbour | None:
        """The nearest size that is tuned, or else one that waits for its tuning."""

        def distance(other: tuple[Problem, object]) -> float:
            return abs(math.log(other[0].operations / problem.operations))

        tuned, rough = (
            [other for other in table.items() if other[0] != problem]
            for table in (self._tuned, self._rough)
        )
        if not (others := tuned or rough):
            return None
        is_near = min(map(distance, tuned + rough)) < math.log(_NEAR)
        return Neighbour(min(others, key=distance)[1], "near" if is_near else "far")


class FilterHistory:
    """Notices a filter whose size follows the input's, as in a second derivative or a correlation.

    Each of its sizes is a new layer, with nothing to borrow.
    """

    def __init__(self) -> None:
        self._steady = LRUCache[object, set[tuple[int, ...]]](1 << 12)

    def changing(self, problem: Problem) -> Literal["nothing", "filter"]:
        """The first few sizes that are seen with as many channels count as steady."""
        kind = (problem.weight[0], problem.groups, problem.direction)
        sizes = self._steady.get(kind) or self._steady.put(kind, set())
        if len(sizes) < _MOST_STEADY_FILTERS:
            sizes.add(problem.weight[2:])
        return "nothing" if problem.weight[2:] in sizes else "filter"


@dataclass
class _Waiting:
    compile: Callable[[], Compilation]
    compilation: Compilation | None = None
    calls: int = 1
    calls_a_pass: int = 0  # Known once the pass is over.


class Deferred:
    """Problems whose search waits until the program has been through its model once.

    Then all their kernels compile side by side. A size that never returns costs none.
    """

    def __init__(self) -> None:
        self._entries: dict[Problem, _Waiting] = {}
        self._calls_since_new = 0

    def add(self, problem: Problem, compile: Callable[[], Compilation]) -> None:
        self._entries[problem] = _Waiting(compile)
        self._calls_since_new = 0

    def remove(self, problem: Problem) -> None:
        self._entries.pop(problem, None)

    def problems(self) -> list[Problem]:
        return list(self._entries)

    def __contains__(self, problem: Problem) -> bool:
        return problem in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def count_call(self, problem: Problem) -> Literal["no", "waiting", "due"]:
        """The third pass waits for the compiler, so that three warm-ups suffice."""
        if (entry := self._entries.get(problem)) is None:
            return "no"
        self._calls_since_new += 1
        if not entry.calls_a_pass:
            self._notice_end_of_pass(entry)
        entry.calls += 1
        is_third_pass = entry.calls > 2 * entry.calls_a_pass
        is_alone = all(other.weight == problem.weight for other in self._entries)
        if entry.compilation is None:
            return "waiting"
        return "due" if is_third_pass or is_alone or entry.compilation.is_ready else "waiting"

    def start_compiling(self) -> None:
        for entry in self._entries.values():
            entry.compilation = entry.compilation or entry.compile()

    def _notice_end_of_pass(self, called: _Waiting) -> None:
        """Blocks repeat within a pass, but the first layer seldom does."""
        new = [entry for entry in self._entries.values() if not entry.calls_a_pass]
        if called is new[0] or self._calls_since_new > 2 * len(new):
            for entry in new:
                entry.calls_a_pass = min(entry.calls, _MOST_CALLS_A_PASS)
            self.start_compiling()
