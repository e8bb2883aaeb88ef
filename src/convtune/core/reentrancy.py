"""Sets convtune's own work apart from the program's modes, profiler and signal handlers."""

import contextlib
import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from convtune.core import torch_internals

_PROFILE_LABEL = "convtune::autotune"
_SIGNALS = sorted(map(int, signal.valid_signals()))
_SIGACTION_BYTES = 512  # More than any system's struct sigaction.
_libc = None if sys.platform == "win32" else ctypes.CDLL(None)


class _Thread(threading.local):
    inside = False
    is_apart = False
    is_unprofiled = False
    is_relaying = False


_thread = _Thread()
_seconds_apart = 0.0


def is_inside_convtune() -> bool:
    """Convolutions that a candidate calls for itself are PyTorch's, and are not tuned."""
    return _thread.inside


@contextlib.contextmanager
def inside_convtune() -> Iterator[None]:
    before, _thread.inside = _thread.inside, True
    try:
        yield
    finally:
        _thread.inside = before


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Out of reach of the program's transforms, modes and profiler, and of its signal handlers.

    vmap would forbid the trials' random numbers, and a mode would fake them or count them.
    """
    if _thread.is_apart:
        yield
        return
    with signals_relayed(), contextlib.ExitStack() as stack:
        stack.callback(setattr, _thread, "is_apart", False)
        _thread.is_apart = True
        stack.callback(_count_time_since, time.perf_counter())
        if is_profiled():  # One event, or the time would count as the convolution's own.
            stack.enter_context(torch_internals.profiler_event(_PROFILE_LABEL))
            stack.enter_context(unprofiled())
        with torch_internals.without_modes():
            yield


def seconds_apart() -> float:
    """How long this process has kept the program waiting so far, for look-ups and tuning."""
    return _seconds_apart


def _count_time_since(started: float) -> None:
    global _seconds_apart
    _seconds_apart += time.perf_counter() - started


def is_profiled() -> bool:
    return torch_internals.is_profiler_on() and not _thread.is_unprofiled


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Hides this thread's operators from the profiler. Only for where is_profiled() holds."""
    try:
        _thread.is_unprofiled = True
        torch_internals.set_operators_recorded(False)
        yield
    finally:
        torch_internals.set_operators_recorded(True)
        _thread.is_unprofiled = False


class _Interrupted(BaseException):
    """Like KeyboardInterrupt, it passes every `except Exception`."""


class _Relay:
    def __init__(self) -> None:
        self.raised: list[Exception] = []
        self.is_open = True
        self.may_interrupt = False


class _Wrapper:
    def __init__(self, handler: Callable[..., object], relay: _Relay) -> None:
        self.handler, self.relay = handler, relay

    def __call__(self, number: int, frame: FrameType | None) -> None:
        relay = self.relay
        if not relay.is_open:  # The program got it from signal.signal(), and has put it back.
            self.handler(number, frame)
            return
        try:
            self.handler(number, frame)
        except Exception as error:
            relay.raised.append(error)
        else:
            _wrap_all(relay)  # The handler may have installed another.
            return
        # On the way into or out of the block nothing would catch it, so there it waits for the end.
        is_at_edge = frame and frame.f_code.co_filename in (__file__, contextlib.__file__)
        if relay.may_interrupt and not is_at_edge:
            raise _Interrupted


@contextlib.contextmanager
def signals_relayed() -> Iterator[None]:
    """An exception from a signal handler ends the outermost such block, and is raised from it.

    A handler runs in the middle of whatever the main thread is doing. Its TimeoutError would look
    like a candidate's failure or an unreadable file, and be stored as such.
    """
    if _thread.is_relaying or threading.current_thread() is not threading.main_thread():
        yield
        return
    relay = _Relay()
    try:
        _thread.is_relaying = True
        _wrap_all(relay)
        relay.may_interrupt = True
        if relay.raised:
            raise _Interrupted
        yield
    except (_Interrupted, Exception):
        if not relay.raised:
            raise
    finally:
        relay.may_interrupt = _thread.is_relaying = False
        try:
            _unwrap_all()
        finally:
            relay.is_open = False
    if relay.raised:
        error = relay.raised.pop(0)
        raise error from error.__cause__  # Without _Interrupted in its traceback.


def _wrap_all(relay: _Relay) -> None:
    for number in _SIGNALS:
        handler = signal.getsignal(number)
        if isinstance(handler, _Wrapper):
            handler = handler.handler
        if callable(handler) and handler is not signal.default_int_handler:
            _replace(number, _Wrapper(handler, relay))


def _unwrap_all() -> None:
    for number in _SIGNALS:
        if isinstance(wrapper := signal.getsignal(number), _Wrapper):
            _replace(number, wrapper.handler)


def _replace(number: int, handler: Callable[..., Any]) -> None:
    """Only Python's part. signal.signal() also resets SA_RESTART, and drops a handler in C."""
    if _libc is None:
        signal.signal(number, handler)
        return
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _libc.sigaction(number, None, action)
    try:
        signal.signal(number, handler)
    finally:
        _libc.sigaction(number, action, None)
