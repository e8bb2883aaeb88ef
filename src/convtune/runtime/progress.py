"""The one line that tells a waiting user what is going on."""

import contextlib
import threading
from collections.abc import Iterator

from convtune import notices
from convtune.hardware import hardware_of
from convtune.problem import Problem
from convtune.runtime import state
from convtune.settings import Settings

_QUIET_SECONDS = 2.0

_told_the_user = threading.Event()


@contextlib.contextmanager
def notice_if_slow(problem: Problem, settings: Settings) -> Iterator[None]:
    if not settings.verbose or _told_the_user.is_set():
        yield
        return

    def tell() -> None:
        if _told_the_user.is_set():  # By the alarm of a tuning around this one.
            return
        _told_the_user.set()
        notices.say(
            f"tuning convolutions for {hardware_of(problem.device).name}; each new shape is tuned "
            f"once, and remembered in {settings.cache_dir}"
        )

    alarm = threading.Timer(max(_QUIET_SECONDS - state.stats().tuning_seconds, 0.0), tell)
    alarm.daemon = True
    with contextlib.suppress(RuntimeError):  # No thread starts once the main one has returned.
        alarm.start()
    try:
        yield
    finally:
        alarm.cancel()
        if alarm.is_alive():
            alarm.join()
