"""convtune.compare: both sides of a step take turns in the caller's process."""

import contextlib
import functools
from collections.abc import Callable

from convtune.api import finish_tuning
from convtune.comparison.findings import conclude
from convtune.comparison.result import FEWEST_ROUNDS, Comparison
from convtune.comparison.side import (
    WARM_UP_STEPS,
    Side,
    now,
    prepare,
    refuse_other_profiler,
    without_convtune,
)
from convtune.core.errors import InvalidSetting
from convtune.core.notices import say
from convtune.integrations.torch import compiling, hooks
from convtune.runtime import state
from convtune.tuning.trial import is_out_of_memory

_ROUND_SECONDS = 0.2
_MOST_STEPS_IN_A_ROUND = 1000
_MOST_PROFILED_STEPS = 10
_MOST_TUNING_STEPS = 12  # A step whose sizes keep changing is never done.
_SLOW_STEP_SECONDS = 1.0


class _Step:
    def __init__(self, function: Callable[[], object]) -> None:
        self.function, self.calls = function, 0

    def run(self, times: int = 1) -> None:
        for _ in range(times):
            self.function()
        self.calls += times


def compare(
    step: Callable[[], object], *, rounds: int | None = None, **settings: object
) -> Comparison:
    """Times `step()` without and with convtune, prints what it found, and returns it.

    The step runs many times, and has its effects each time. `rounds` is how often each side is
    timed: by default 9 times, or 5 if a step takes over a second.
    """
    if not callable(step):
        raise TypeError(
            "step must be a function without arguments, as in compare(lambda: model(x)), "
            f"got {type(step).__name__}"
        )
    if rounds is not None and (type(rounds) is not int or rounds < FEWEST_ROUNDS):
        raise InvalidSetting(f"rounds must be a whole number from {FEWEST_ROUNDS}, got {rounds!r}")
    refuse_other_profiler()
    prepare(state.current_settings(**settings))
    say("compare runs the step many times, and whatever the step changes is changed each time")
    compiling.install(hooks.is_enabled)  # Or the first side's compiled code would serve both.
    work, before, after = _Step(step), Side(), Side()
    with_convtune = functools.partial(hooks.enabled, **settings)
    sides: list[tuple[Side, Callable[[], contextlib.AbstractContextManager[None]]]]
    sides = [(before, without_convtune), (after, with_convtune)]

    with without_convtune():
        work.run(WARM_UP_STEPS)
        started = now()
        work.run()
        seconds = now() - started
    with with_convtune(), after.tuning():
        _tune(work)
    steps = max(round(_ROUND_SECONDS / max(seconds, _ROUND_SECONDS / _MOST_STEPS_IN_A_ROUND)), 1)
    for index in range(rounds or (5 if seconds > _SLOW_STEP_SECONDS else 9)):
        for side, switch in sides[:: -1 if index % 2 else 1]:  # So that a drift favours neither.
            _measure(work, switch(), side.timing, steps)
    for side, switch in sides:
        _measure(work, switch(), side.profiling, min(steps, _MOST_PROFILED_STEPS))
    try:
        with without_convtune(), before.surveying(1):
            work.run()
    except Exception as error:  # A compiled step may only fit as such. Its layers go unnamed.
        if not is_out_of_memory(error):
            raise

    ran = f"It ran {work.calls} times, and was timed in {len(before.samples)} rounds a side."
    comparison = conclude(before, after, f"A step is one call of the function. {ran}")
    print(comparison)
    return comparison


def _tune(work: _Step) -> None:
    for done in range(1, 1 + _MOST_TUNING_STEPS):
        stats = state.stats()
        work.run()
        finish_tuning()
        if done >= WARM_UP_STEPS and state.stats() == stats:
            return


def _measure(
    work: _Step,
    side: contextlib.AbstractContextManager[None],
    measuring: Callable[[int], contextlib.AbstractContextManager[None]],
    steps: int,
) -> None:
    with side:
        work.run()  # A switch empties the dispatch table.
        with measuring(steps):
            work.run(steps)
