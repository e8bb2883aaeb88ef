"""Finds out whether a CUDA graph can hold a program, without harm to the process's other threads.

While any stream is being captured, CUDA fails every thread's wait for the whole device.
"""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from convtune.errors import LibraryError
from convtune.launch.driver import bind_context, checked
from convtune.launch.execute import execute_on
from convtune.launch.program import Program

_NON_BLOCKING_STREAM = 1
_THREAD_LOCAL_CAPTURE = 1
_DEVICE_WAITS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")  # In torch._C.

_lock = threading.Lock()


def capture_failure(
    program: Program, device_index: int, addresses: Sequence[int], extras: Sequence[int]
) -> str | None:
    """Records the program into a graph that is never run, out of PyTorch's sight."""
    with device_waits_held_back() as is_safe, torch.cuda.device(device_index):
        if not is_safe:
            return None
        bind_context(device_index)
        stream, graph = _stream(device_index), ctypes.c_void_p()
        try:
            checked("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL_CAPTURE)
            try:
                execute_on(program, device_index, [*addresses, stream.value or 0, *extras])
            finally:
                checked("cuStreamEndCapture", stream, ctypes.byref(graph))
                checked("cuGraphDestroy", graph)
        except LibraryError as error:
            return str(error)
    return None


@contextlib.contextmanager
def device_waits_held_back() -> Iterator[bool]:
    """No thread starts to synchronize inside. Gives False if one may have started already."""
    with _lock:
        waits = {name: getattr(torch._C, name) for name in _DEVICE_WAITS if hasattr(torch._C, name)}
        try:
            for name, wait in waits.items():
                setattr(torch._C, name, functools.partial(_after_the_capture, wait))
            running = {frame.f_code.co_name for frame in sys._current_frames().values()}
            yield running.isdisjoint(("synchronize", _after_the_capture.__name__))
        finally:
            for name, wait in waits.items():
                setattr(torch._C, name, wait)


def _after_the_capture(wait: Callable[..., None], *arguments: object) -> None:
    with _lock:
        pass
    wait(*arguments)


@functools.cache
def _stream(device_index: int) -> ctypes.c_void_p:
    stream = ctypes.c_void_p()
    checked("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING_STREAM)
    return stream
