"""One run of the program that `convtune compare` measures. It ends once it has what it came for."""

import atexit
import contextlib
import functools
import gc
import multiprocessing
import os
import pickle
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

import convtune
from convtune.cli.run import run_program
from convtune.comparison import steps
from convtune.comparison.side import (
    WARM_UP_STEPS,
    Side,
    now,
    refuse_other_profiler,
    without_convtune,
)
from convtune.comparison.steps import Marker
from convtune.core import reentrancy
from convtune.core.errors import ConvtuneError
from convtune.core.notices import say
from convtune.core.settings import Mode

Activity = Literal["timing", "profiling", "surveying"]

_SECONDS_TO_TIME = 1.0
_FEWEST_STEPS, _MOST_STEPS = 5, 200
_FEWEST_MARKS = 3
_SECONDS_TO_AWAIT_OPTIMIZER = 60.0
PROFILED_STEPS = 3
_STEPS_AFTER_TIMING = PROFILED_STEPS + 1  # The survey takes one.


@dataclass
class Run:
    """The order, and after the run its results too.

    The first run has no `windows`. It tunes, and finds the `marker` and how many steps to time.
    Without a marker, the whole program is one step.
    """

    argv: Sequence[str]
    is_module: bool
    settings: dict[str, object]
    steps: int | None
    side: Side
    mode: Mode  # "off" for the side without convtune.
    marker: Marker | None = None
    marks: int = 0  # How many the program is known to reach.
    warm_up: int = 0
    windows: Sequence[tuple[Activity, int]] = ()
    is_complete: bool = False


class _Scout:
    """Notes when each marker comes by, not counting the time that goes to tuning."""

    def __init__(self, run: Run) -> None:
        self._run, self._times = run, defaultdict[Marker, list[float]](list)

    def is_done(self, marker: Marker) -> bool:
        refuse_other_profiler()
        self._times[marker].append(now() - reentrancy.seconds_apart())
        if marker != self._best(fewest=1):
            return False
        steps = self._steps(times := self._times[marker])
        if steps is None or len(times) < WARM_UP_STEPS + steps + _STEPS_AFTER_TIMING:
            return False
        # Validation, or the accumulation of gradients, may come before an optimizer's first step.
        is_late = times[-1] - times[0] > _SECONDS_TO_AWAIT_OPTIMIZER
        return marker.is_optimizer or is_late or not self._has_optimizer

    def conclude(self) -> None:
        run, marker = self._run, self._best(_FEWEST_MARKS)
        if marker is None:
            run.steps = 1
            return
        run.marker, run.marks = marker, self._count(marker)
        run.warm_up = min(WARM_UP_STEPS, run.marks - 1)
        run.steps = min(self._steps(self._times[marker]) or run.marks, run.marks - run.warm_up)

    @functools.cached_property
    def _has_optimizer(self) -> bool:
        return any(issubclass(type(each), torch.optim.Optimizer) for each in gc.get_objects())

    def _count(self, marker: Marker) -> int:
        return len(self._times[marker])

    def _best(self, fewest: int) -> Marker | None:
        """An optimizer's step takes in all of a training step, however many calls that has."""
        markers = [each for each in self._times if self._count(each) >= fewest]
        optimizers = [each for each in markers if each.is_optimizer]
        return max(optimizers or markers, key=self._count, default=None)

    def _steps(self, times: list[float]) -> int | None:
        if self._run.steps:
            return self._run.steps
        start, *ends = times[WARM_UP_STEPS - 1 :] or [0.0]
        enough = (
            steps
            for steps, end in enumerate(ends, 1)
            if steps >= _FEWEST_STEPS and (end - start >= _SECONDS_TO_TIME or steps == _MOST_STEPS)
        )
        return next(enough, None)


def _measure(run: Run) -> Iterator[None]:
    """Yields to let the program take one step."""
    for _ in range(run.warm_up):
        yield
    for activity, count in run.windows:
        with getattr(run.side, activity)(count):
            for _ in range(count):
                yield


def main() -> None:
    path = Path(sys.argv[1])
    run: Run = pickle.loads(path.read_bytes())
    scopes, process = contextlib.ExitStack(), os.getpid()
    scout, measuring = _Scout(run), _measure(run)
    if run.mode == "off":
        scopes.enter_context(without_convtune())
    else:
        convtune.enable()
    if not run.windows:
        scopes.enter_context(run.side.tuning())

    def save() -> None:
        if not run.windows:
            convtune.finish_tuning()
            scout.conclude()
        scopes.close()
        run.is_complete = True
        path.write_bytes(pickle.dumps(run))

    def advance() -> bool:
        return next(measuring, True) is True

    def on_step(marker: Marker) -> None:
        with _kept_from_program():
            if (marker == run.marker and advance()) if run.windows else scout.is_done(marker):
                save()
                _stop_program(0)

    def at_exit() -> None:
        is_sound = os.getpid() == process and not hasattr(sys, "last_value")
        with _kept_from_program():
            if is_sound and (not run.windows or (run.marker is None and advance())):
                save()

    if run.marker or not run.windows:
        steps.watch(on_step, with_models=not (run.marker and run.marker.is_optimizer))
    atexit.register(at_exit)
    if run.windows:
        advance()
    sys.exit(run_program(run.argv, run.is_module))


@contextlib.contextmanager
def _kept_from_program() -> Iterator[None]:
    """An error in measuring ends the run. In the program, it would set off the clean-up."""
    try:
        yield
    except Exception as error:
        say(str(error) if isinstance(error, ConvtuneError) else traceback.format_exc())
        _stop_program(1)


def _stop_program(code: int) -> None:
    """At once, as its own clean-up might save a model that has had a few steps over a good one."""
    if sys.platform == "win32":  # Elsewhere, the command ends the whole process group.
        for child in multiprocessing.active_children():
            child.kill()
    os._exit(code)
