"""NVIDIA's run-time compiler, which PyTorch's CUDA builds bring along. No nvcc is needed."""

import ctypes
import functools
from typing import Any

import torch

from convtune.errors import LibraryError
from convtune.launch.libraries import load_library


def _library() -> ctypes.CDLL:
    # A CPU build names no CUDA release; any NVRTC can then compile for another machine.
    return load_library("nvrtc", (torch.version.cuda or "[0-9][0-9]").partition(".")[0])


def _checked(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        describe = _library().nvrtcGetErrorString
        describe.restype = ctypes.c_char_p
        raise LibraryError(f"{name} failed with {describe(status).decode()}")


@functools.cache
def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _checked("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def compile_cubin(source: str, capability: tuple[int, int]) -> bytes:
    """Releases the interpreter's lock, so threads compile side by side."""
    # NVRTC opens this one by name, which only finds a wheel's copy if it is loaded already.
    load_library("nvrtc-builtins", "{}.{}".format(*version()))
    own_instructions = "a" if capability == (9, 0) else ""
    target = f"--gpu-architecture=sm_{capability[0]}{capability[1]}{own_instructions}"
    options = [option.encode() for option in (target, "--std=c++17", "-default-device", "-w")]
    program = ctypes.c_void_p()
    _checked(
        "nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None
    )
    try:
        try:
            array = (ctypes.c_char_p * len(options))(*options)
            _checked("nvrtcCompileProgram", program, len(options), array)
        except LibraryError as error:
            log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise LibraryError(f"{error}: {log.strip()}") from None
        return _read(program, "CUBIN")
    finally:
        _checked("nvrtcDestroyProgram", ctypes.byref(program))


def _read(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _checked(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _checked(f"nvrtcGet{what}", program, buffer)
    return buffer.raw
