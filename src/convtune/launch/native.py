"""Builds and loads launcher.cpp, the hot path.

It uses PyTorch's C++ interface, which differs between releases, so it is compiled where it runs:
once for each PyTorch installation, into the folder that PyTorch keeps for such extensions. The
store gets a copy.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from convtune.core import notices
from convtune.core.errors import LibraryError, summary
from convtune.core.settings import Settings
from convtune.launch.libraries import BuildSpec, copy_to_store, find, find_or_build

_SOURCE = Path(__file__).with_name("launcher.cpp")
_HEADERS = _SOURCE.with_name("cpp")
_TORCH = Path(torch.__file__).parent
_LIBRARIES = ("-ltorch_cpu", "-lc10", "-ldl")
_TENSOR_TO_PYTHON = "_Z16THPVariable_WrapRKN2at10TensorBaseE"  # THPVariable_Wrap(TensorBase const&)
_NICENESS = 10
_BUILD_ERRORS = (OSError, subprocess.SubprocessError, LibraryError)

_lock = threading.Lock()
_launcher: ctypes.CDLL | None = None
_failure: str | None = None
_builder: threading.Thread | None = None

# By operator. Given its arguments as a tuple, the result if the call is known, or else None.
shortcuts: dict[str, Callable[[tuple[object, ...]], object] | None] = {}


class Operator(NamedTuple):
    """One of convtune's own. cpp/operators.h describes `kinds`."""

    name: str
    miss_handler: str
    kinds: str
    has_derivative: bool


def loaded() -> ctypes.CDLL | None:
    return _launcher


def for_settings(settings: Settings) -> ctypes.CDLL | None:
    """The launcher, if the settings want it and it can be had."""
    if settings.launcher == "native":
        return load(settings)
    if settings.launcher == "python" or sys.platform != "linux":
        return None
    # On a CPU only small convolutions need it, and it is not worth a wait: see hooks.py.
    has_gpu = torch.version.cuda is not None and torch.cuda.device_count() > 0
    if not (_launcher or has_gpu or not settings.background or find(_build_spec(), settings)):
        return None
    return _load_or_warn(settings)


def build_in_background(settings: Settings, when_loaded: Callable[[], object]) -> None:
    """Returns at once. Only the first call does anything."""
    global _builder

    def build() -> None:
        global _failure
        if sys.platform == "linux":  # There each thread has its own, which the compiler inherits.
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
        try:
            find_or_build(_build_spec(), settings, in_background=True)
        except _BUILD_ERRORS as error:
            _failure = _unavailable(error)
        if _load_or_warn(settings) is not None:
            when_loaded()

    if _builder is None and _failure is None:
        _builder = threading.Thread(target=build, name="convtune launcher", daemon=True)
        with contextlib.suppress(RuntimeError):  # No thread starts once the main one has returned.
            _builder.start()


def _load_or_warn(settings: Settings) -> ctypes.CDLL | None:
    try:
        return load(settings)
    except LibraryError as error:
        notices.warn_once(
            "launcher",
            f"{error}. Convolutions will be launched from Python, or on a CPU left to PyTorch "
            "if they are too small for that to pay.",
        )
        return None


def _unavailable(error: Exception) -> str:
    return f"convtune's native launcher is not available: {summary(error)}"


def install_operators(operators: Sequence[Operator], settings: Settings) -> None:
    """Gives them the launcher's kernels, if the settings want it. Those stay."""
    if (launcher := for_settings(settings)) is None or shortcuts:
        return
    wrap = getattr(ctypes.CDLL(str(_TORCH / "lib" / "libtorch_python.so")), _TENSOR_TO_PYTHON, None)
    text, address, anything = ctypes.c_char_p, ctypes.c_void_p, ctypes.py_object
    types = (text, text, text, ctypes.c_int, address, anything, anything, address)
    install = ctypes.PYFUNCTYPE(anything, *types)(("convtune_install_operator", launcher))
    common = (stream_getter(), torch.Tensor, torch.nn.Parameter, wrap)
    with _lock:
        for each in operators:
            if each.name not in shortcuts:
                texts = map(str.encode, each[:3])
                shortcuts[each.name] = install(*texts, each.has_derivative, *common)


def stream_getter() -> object:
    """The C function by which the launcher finds a GPU's current stream."""
    if torch.version.cuda is None:
        return None
    return ctypes.CDLL(str(_TORCH / "lib" / "libtorch_cuda.so")).aoti_torch_get_current_cuda_stream


def load(settings: Settings) -> ctypes.CDLL:
    global _launcher, _failure
    with _lock:
        if _launcher is None and _failure is None:
            try:
                _launcher = _open(find_or_build(_build_spec(), settings))
            except _BUILD_ERRORS as error:
                _failure = _unavailable(error)
        if _launcher is None:
            raise LibraryError(_failure)
        copy_to_store(Path(_launcher._name), settings)  # It may not be the first store in use.
        return _launcher


def _forget_parents_threads() -> None:
    global _lock, _builder
    _lock, _builder = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)


def _build_spec() -> BuildSpec:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    return BuildSpec(
        _SOURCE,
        "the launcher for this PyTorch installation",
        identity=(torch.__version__, torch.version.git_version, abi),
        options=[abi, f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}", *_LIBRARIES],
        headers=sorted(_HEADERS.glob("*.h")),
    )


def _open(path: Path) -> ctypes.CDLL:
    launcher = ctypes.CDLL(str(path))
    address, number = ctypes.c_void_p, ctypes.c_int64
    launcher.convtune_execute.argtypes = [address, number, address, address]
    # It keeps the GIL, so that no other thread starts a call while the kernels change.
    install = ctypes.PYFUNCTYPE(None, address)(("convtune_install", launcher))
    launcher.convtune_install = install  # type: ignore[attr-defined]
    return launcher
