"""Puts convtune in front of PyTorch's convolution kernels, and takes it away again."""

import contextlib
import ctypes
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from convtune.integrations.torch import kernels
from convtune.launch import native
from convtune.runtime import state
from convtune.runtime.api import finish_tuning
from convtune.settings import Settings

_lock = threading.RLock()
_installed: tuple[ctypes.CDLL | None, Callable[[], object]] | None = None  # And how to undo it.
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
    global _installed
    active = _is_active(settings)
    launcher = native.for_settings(settings) if settings and active else None
    with _lock:
        _scopes[new_scope or next(reversed(_scopes))] = settings
        # PyTorch frees a removed kernel even while another thread is inside it. So if there are
        # other threads, the hooks stay, and pass every call on.
        alone = len(sys._current_frames()) == 1
        if _installed is not None and (_installed[0] is not launcher if active else alone):
            _installed[1]()
            _installed = None
        state.set_enabled(settings)
        if active and _installed is None:
            _installed = launcher, _install_native(launcher) if launcher else _install_python()


def _install_python() -> Callable[[], object]:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():  # PyTorch warns that one of its kernels is being overridden.
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in ("CPU", "CUDA"):
            library.impl("convolution", _convolution, key)
            library.impl("convolution_backward", _convolution_backward, key)
    return library._destroy


def _install_native(launcher: ctypes.CDLL) -> Callable[[], object]:
    launcher.convtune_install(native.stream_getter())
    return launcher.convtune_uninstall


def _reset_launcher() -> None:
    if (launcher := native.loaded()) is not None:
        launcher.convtune_reset(is_enabled())


def untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of a kernel, without paying a second or two to import it."""
    shielded = torch._compile._disable_dynamo(kernel)

    def run(*arguments: Any) -> Any:
        return (shielded if "torch._dynamo" in sys.modules else kernel)(*arguments)

    return run


@untraced
def _convolution(*arguments: Any) -> torch.Tensor:
    return kernels.convolution(*arguments)[0]


@untraced
def _convolution_backward(*arguments: Any) -> tuple[Any, ...]:
    return tuple(kernels.convolution_backward(*arguments)[0])


@untraced
def _serve_convolution(*arguments: Any) -> tuple[Any, ...]:
    out, lesson = kernels.convolution(*arguments)
    return out, *lesson.encoded()


@untraced
def _serve_convolution_backward(*arguments: Any) -> tuple[Any, ...]:
    gradients, lesson = kernels.convolution_backward(*arguments)
    return *gradients, *lesson.encoded()


# How the native launcher reaches Python. The last two results are the lesson.
_WINDOW = (
    "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
)
_ours = torch.library.Library("convtune", "FRAGMENT")
_ours.define(
    f"serve_convolution(Tensor input, Tensor weight, Tensor? bias, {_WINDOW}) "
    "-> (Tensor, Tensor?, Tensor?)"
)
_ours.define(
    "serve_convolution_backward(Tensor grad_output, Tensor input, Tensor weight, "
    f"int[]? bias_sizes, {_WINDOW}, bool[3] wanted) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
)
_ours.impl("serve_convolution", _serve_convolution, "CompositeExplicitAutograd")
_ours.impl("serve_convolution_backward", _serve_convolution_backward, "CompositeExplicitAutograd")
state.on_change(_reset_launcher)
