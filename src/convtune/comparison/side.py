"""One side of a comparison, without or with convtune, and the ways to measure its steps."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from convtune.comparison.profile import Geometry, Profile
from convtune.comparison.survey import Layer, surveying
from convtune.core import reentrancy, torch_internals
from convtune.core.decision import Decision
from convtune.core.errors import ConvtuneError, InvalidSetting
from convtune.core.settings import Settings
from convtune.integrations.torch import hooks
from convtune.launch import native
from convtune.runtime import state

WARM_UP_STEPS = 3  # torch.compile compiles in the first, and records a CUDA graph in the second.
_FIRST_EVENT = "convtune compare"
_TWO_PROFILERS = (
    "compare needs PyTorch's profiler, and only one can run at a time: turn off your own"
)


@dataclass
class Side:
    """Each context manager goes around that many steps, and adds what it finds."""

    samples: list[float] = field(default_factory=list)  # Seconds a step, one for each round.
    profile: Profile = field(default_factory=Profile)
    layers: dict[Geometry, Layer] = field(default_factory=dict)
    winners: set[str] = field(default_factory=set)
    tuned: int = 0
    tuning_seconds: float = 0.0
    late_tuning: float = 0.0  # The largest share of a round that went to tuning.
    has_python_hooks: bool = False
    device: str = "CPU"
    is_cudnn_benchmarking: bool = False

    @contextlib.contextmanager
    def tuning(self) -> Iterator[None]:
        def note(decision: Decision) -> None:
            self.winners.add(decision.best.algorithm)

        started, stats = reentrancy.seconds_apart(), state.stats()
        state.observers.append(note)
        try:
            yield
        finally:
            state.observers.remove(note)
        self.tuning_seconds = reentrancy.seconds_apart() - started
        self.tuned = state.stats().problems_tuned - stats.problems_tuned

    @contextlib.contextmanager
    def timing(self, steps: int) -> Iterator[None]:
        started, apart = now(), reentrancy.seconds_apart()
        yield
        seconds = now() - started
        self.samples.append(seconds / steps)
        self.late_tuning = max(self.late_tuning, (reentrancy.seconds_apart() - apart) / seconds)
        self.has_python_hooks |= hooks.are_in_python()

    @contextlib.contextmanager
    def profiling(self, steps: int) -> Iterator[None]:
        """After all timing, as a GPU's launches can stay slower once they have been traced."""
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * torch.cuda.is_available()]
        refuse_other_profiler()
        now()
        profiler = profile(activities=activities, record_shapes=True, acc_events=True)
        profiler.start()
        try:
            with record_function(_FIRST_EVENT):  # It is lost if the step starts a profiler.
                pass
            started = now()
            yield
            seconds = now() - started
        finally:
            was_running = torch_internals.is_profiler_on()
            try:
                profiler.stop()
            except RuntimeError:  # PyTorch 2.11's, if the step's own profiler has stopped ours.
                if was_running:
                    raise
        if not (was_running and any(each.name == _FIRST_EVENT for each in profiler.events())):
            raise ConvtuneError(_TWO_PROFILERS)
        self.profile = Profile.of(profiler.events(), steps, seconds)
        if self.profile.on_gpu:
            self.device = torch.cuda.get_device_name(next(iter(_gpus_in_use()), None))
            self.is_cudnn_benchmarking = torch.backends.cudnn.benchmark

    def surveying(self, steps: int) -> contextlib.AbstractContextManager[None]:
        return surveying(self.layers)


def now() -> float:
    """Once the GPUs have done what they were given."""
    for index in _gpus_in_use():
        torch.cuda.synchronize(index)
    return time.perf_counter()


def _gpus_in_use() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if torch.cuda.memory_reserved(index)]


def refuse_other_profiler() -> None:
    """It would slow the steps down, and lose its events to ours."""
    if torch_internals.is_profiler_on():
        raise ConvtuneError(_TWO_PROFILERS)


def prepare(settings: Settings) -> None:
    """Waits for the launcher's build. In the background, it would slow the steps down."""
    if settings.mode == "off":
        raise InvalidSetting("compare needs convtune on for one side, but mode is 'off'")
    native.for_settings(replace(settings, background=False))


@contextlib.contextmanager
def without_convtune() -> Iterator[None]:
    """Also where the program asks for convtune itself: with enable(), the backend or optimize."""
    with hooks.enabled(mode="off"):
        state.is_baseline = True
        try:
            yield
        finally:
            state.is_baseline = False
