"""Shared libraries: finds NVIDIA's, and compiles convtune's own, once, where they will run."""

import contextlib
import ctypes
import filecmp
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import struct
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from convtune.core import notices
from convtune.core.errors import LibraryError
from convtune.core.files import replacing
from convtune.core.settings import Settings, extensions_dir

_FLAGS = ("-O1", "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-w")
_TIMEOUT_SECONDS = 600
_BUILD_AND_RENAME = """
draft=$1 path=$2
shift 2
trap 'command -p rm -f "$draft"' EXIT
"$@" -o "$draft" && command -p mv "$draft" "$path"
"""


@functools.cache
def load_library(stem: str, major: int | str) -> ctypes.CDLL:
    """Prefers the copy that PyTorch uses, which is found by name. `major` may be a pattern."""
    name = f"lib{stem}.so.{major}"
    failures = []
    for place in (name, *_installed(name)):
        try:
            return ctypes.CDLL(str(place))
        except OSError as error:
            failures.append(str(error))
    raise LibraryError(f"{name} cannot be loaded: {failures[-1]}")


def _installed(name: str) -> Iterator[Path]:
    yield from Path(torch.__file__).parent.glob(f"lib/{name}")
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels.submodule_search_locations or []) if wheels else []:
        yield from sorted(Path(folder).glob(f"*/lib/{name}"), reverse=True)


@dataclass(frozen=True)
class BuildSpec:
    """`identity` is whatever else the binary depends on, such as a framework's version."""

    source: Path
    title: str
    identity: tuple[object, ...]
    options: Sequence[str]
    headers: Sequence[Path] = ()


def find(spec: BuildSpec, settings: Settings) -> Path | None:
    shared, own = _places(spec, settings)
    if os.access(shared, os.R_OK):
        return shared
    try:
        if not _is_whole(own.read_bytes()):  # The loader would end the process with SIGBUS.
            return None
        ctypes.CDLL(str(own))  # It may come from a machine with other system libraries.
    except (OSError, struct.error):
        return None
    return own


def _is_whole(library: bytes) -> bool:
    """A linker puts the table of sections last, and the ELF header says where that ends."""
    start, entry_bytes, count = struct.unpack_from("=Q10xHH", library, 40)
    return bool(len(library) >= start + entry_bytes * count)


def copy_to_store(path: Path, settings: Settings) -> None:
    """In mode tune, so that the store also serves on a machine that has no compiler."""
    if settings.mode == "tune":
        _copy_once(path, settings.cache_dir / path.name, settings.store_limit)


@functools.cache
def _copy_once(source: Path, target: Path, store_limit: int) -> None:
    with contextlib.suppress(OSError):  # Storing a decision will warn of that.
        is_there = target.exists() and filecmp.cmp(source, target, shallow=False)
        # Libraries are evicted last, so one that fills the store would cost it every decision.
        if not is_there and source.stat().st_size < store_limit / 4:
            with replacing(target) as draft:
                shutil.copy(source, draft)


def find_or_build(spec: BuildSpec, settings: Settings, in_background: bool = False) -> Path:
    """A build `in_background` goes on if this process ends, so that short programs get one too."""
    if sys.platform != "linux":
        raise LibraryError(f"it is built on Linux only, and this is {sys.platform}")
    path = find(spec, settings) or _compile(spec, settings, in_background)
    copy_to_store(path, settings)
    return path


def _compile(spec: BuildSpec, settings: Settings, in_background: bool) -> Path:
    found = next(filter(shutil.which, ("c++", "g++", "clang++")), "")
    if not (compiler := shlex.split(os.environ.get("CXX") or found)):
        raise LibraryError("it needs a C++ compiler, and none is on PATH or in CXX")
    if settings.verbose:
        notices.say(f"compiling {spec.title} (once{', in the background' * in_background})")
    command = [*compiler, *_FLAGS, str(spec.source), *spec.options]
    build = _build_detached if in_background else _build
    shared, own = _places(spec, settings)
    try:
        return build(command, shared)
    except OSError:  # A home folder that cannot be written.
        return build(command, own)


def _places(spec: BuildSpec, settings: Settings) -> list[Path]:
    identity = (*spec.identity, platform.machine(), _FLAGS)
    sources = b"".join(path.read_bytes() for path in (spec.source, *spec.headers))
    digest = hashlib.sha256(sources + repr(identity).encode()).hexdigest()[:16]
    shared = extensions_dir()
    name = f"{spec.source.stem}-{digest}.so"
    return [folder / name for folder in (shared / "convtune", settings.cache_dir)]


def _build(command: list[str], path: Path) -> Path:
    with replacing(path) as draft:
        draft.touch()
        _run([*command, "-o", str(draft)], command[0])
    return path


def _build_detached(command: list[str], path: Path) -> Path:
    """One at a time, or each of a data loader's workers would start a compiler."""
    import fcntl  # Windows has none.

    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Without locks, it is merely built twice.
            fcntl.flock(folder, fcntl.LOCK_EX)
        if not os.access(path, os.R_OK):
            (draft := path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")).touch()
            script = ["/bin/sh", "-c", _BUILD_AND_RENAME, "sh", str(draft), str(path), *command]
            _run(script, command[0], pass_fds=[folder], start_new_session=True)
    finally:
        with contextlib.suppress(OSError):  # Closing is not enough if the program has forked.
            fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)
    return path


def _run(command: list[str], compiler: str, **options: Any) -> None:
    options |= {"stdin": subprocess.DEVNULL, "timeout": _TIMEOUT_SECONDS}
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        reason = errors[0] if errors else f"exit status {done.returncode}"
        raise LibraryError(f"{compiler} failed ({reason})")
