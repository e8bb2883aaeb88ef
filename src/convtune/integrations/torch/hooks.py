"""Puts convtune in front of PyTorch's convolution kernels, and takes it away again.

The hooks are the native launcher's, or else Python's. Those cost about as much as a small
convolution on a CPU, so where such calls come quickly, the launcher is built in the background.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from convtune.api import finish_tuning
from convtune.backends import platforms, registry
from convtune.core import reentrancy, torch_internals
from convtune.core.settings import Settings
from convtune.integrations.torch import compiling, dispatch, dynamic_shapes
from convtune.integrations.torch.aten import SCHEMAS, TRACED, AtenCall, CudnnCall, Tensors, override
from convtune.launch import native
from convtune.runtime import state
from convtune.store import rules

_CALLS_TO_JUDGE = 64
_QUICK_CALL_SECONDS = 600e-6  # From one call to the next. Of more, Python's share is small.


class _CpuCalls:
    """Those that came through Python's hooks, under the present settings."""

    def __init__(self) -> None:
        self.since, self.count = time.monotonic(), 0
        self.has_winner = False  # Other than PyTorch.


_lock = threading.RLock()
_native: ctypes.CDLL | None = None
_in_python: dict[str, tuple[torch.library.Library, object]] = {}  # By dispatch key, with kernels.
_removed = deque[object](maxlen=64)  # Or PyTorch would free kernels that calls are still inside.
_cpu_calls = _CpuCalls()
# The program's scope, then each open enabled() block. The last one holds. Blocks of different
# threads can end in any order, so each removes its own entry.
_scopes: dict[object, Settings | None] = {"program": None}


def enable(**settings: object) -> None:
    """Tunes every PyTorch convolution from here on, forward and backward, in all threads."""
    _switch_to(Settings.of(**settings))


def disable() -> None:
    """Gives the convolutions back to PyTorch, and finishes the tuning that has been put off."""
    _switch_to(None)
    finish_tuning()


def is_enabled() -> bool:
    return _is_active(state.enabled_settings())


def are_in_python() -> bool:
    return bool(_in_python)


@contextlib.contextmanager
def enabled(**settings: object) -> Iterator[None]:
    """Like enable(), until the block ends; then whatever held before holds again."""
    scope = object()
    _switch_to(state.current_settings(**settings), scope)
    try:
        yield
    finally:
        with _lock:
            del _scopes[scope]
            _switch_to(next(reversed(_scopes.values())))
    if not is_enabled():
        finish_tuning()


def _is_active(settings: Settings | None) -> bool:
    return settings is not None and settings.mode != "off"


def _switch_to(settings: Settings | None, new_scope: object = None) -> None:
    global _cpu_calls
    if settings and state.is_baseline:
        settings = settings.updated(mode="off")
    active = _is_active(settings)
    with reentrancy.signals_relayed():
        launcher = native.for_settings(settings) if settings and active else None
    with _lock:
        _scopes[new_scope or next(reversed(_scopes))] = settings
        # A thread that starts a call just as its kernel is removed could crash. So if there are
        # other threads, the hooks stay, and pass every call on.
        if active or len(sys._current_frames()) == 1:
            if _native is not launcher:
                _remove_native()
            if launcher or not active:
                _remove_python(*_in_python)
        state.set_enabled(settings)
        if active:
            compiling.install(is_enabled)
        _cpu_calls = _CpuCalls()
        if launcher:
            _install_native(launcher)
        elif active:
            _install_python()


def _install_python() -> None:
    keys = {"CPU", "CUDA"}
    if reason := platforms.why_not_on_any_gpu():
        keys.remove("CUDA")
        if torch.cuda.device_count():
            platforms.warn(reason)
    for key in keys - _in_python.keys():
        library = override(_kernel, key)
        kernels = [torch.library.get_kernel(f"aten::{name}", key) for name in (*SCHEMAS, TRACED)]
        _in_python[key] = library, kernels


def _remove_python(*keys: str) -> None:
    for key in keys:
        library, in_use = _in_python.pop(key)
        _removed.append(in_use)
        torch_internals.unregister(library)


def _install_native(launcher: ctypes.CDLL) -> None:
    global _native
    if _native is None:
        launcher.convtune_install(native.stream_getter())
        _native = launcher


def _remove_native() -> None:
    global _native
    if _native is not None:
        _native.convtune_uninstall()
        _native = None


def _note_call(operand: torch.Tensor, entry: dispatch.DispatchEntry | None) -> None:
    if not operand.is_cpu or reentrancy.is_inside_convtune():
        return
    calls = _cpu_calls
    if entry is not None and any(entry.steps):
        calls.has_winner = True
    calls.count += 1
    if calls.count >= _CALLS_TO_JUDGE:
        started, calls.since, calls.count = calls.since, time.monotonic(), 0
        if calls.since - started < _CALLS_TO_JUDGE * _QUICK_CALL_SECONDS:
            _get_python_out_of_the_way()


def _get_python_out_of_the_way() -> None:
    """Has the launcher built. Until it is there, PyTorch takes the CPU's calls if it won all."""
    with reentrancy.signals_relayed(), _lock:
        settings = state.enabled_settings()
        if settings is not None and _is_active(settings):
            if settings.launcher == "python":
                return
            native.build_in_background(settings, _adopt_launcher)
            _adopt_launcher()
            if _cpu_calls.has_winner or _needs_every_call(settings):
                return
        _remove_python(*_in_python.keys() & {"CPU"})


def _needs_every_call(settings: Settings) -> bool:
    """Whether the user has asked for something that calls yet to come would go without."""
    return (
        settings.mode == "strict"
        or settings.tuning_share == 1
        or settings.contain_nan
        or settings.log is not None
        or state.determinism(settings) != "no"
        or bool(rules.load(settings.cache_dir))
        or registry.all_algorithms() != registry.BUILT_IN
    )


def _adopt_launcher() -> None:
    """It goes in front before Python's kernels go, so that no call in between misses both."""
    with _lock:
        settings, launcher = state.enabled_settings(), native.loaded()
        if launcher and settings and _is_active(settings) and settings.launcher != "python":
            launcher.convtune_reset(True)
            _install_native(launcher)
            _remove_python(*_in_python)


def _reset_launcher() -> None:
    if (launcher := native.loaded()) is not None:
        launcher.convtune_reset(is_enabled())


def _kernel(call: AtenCall) -> Tensors:
    entry, _, results = dynamic_shapes.find_entry(call)
    results = call.answer(entry, results)
    _note_call(call.operands[0], entry)
    return results


def _handle_miss(*arguments: Any, kind: type[AtenCall] = AtenCall) -> list[Any]:
    call = kind(arguments)
    entry, layer, results = dynamic_shapes.find_entry(call)
    return [*call.answer(entry, results), entry and entry.encoded, layer and layer.encoded()]


for _name, _schema in SCHEMAS.items():
    dispatch.define_miss_handler(_name, _schema, _handle_miss)
# Only the launcher hooks cuDNN's operators. In Python, each call that PyTorch won would pay for it.
dispatch.define_miss_handler(
    "cudnn_convolution", SCHEMAS["convolution"], functools.partial(_handle_miss, kind=CudnnCall)
)
state.on_change(_reset_launcher)
if hasattr(os, "register_at_fork"):  # The thread that builds the launcher takes the lock too.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
