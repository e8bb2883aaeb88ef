"""Compiles a shared library where it will run, once, into PyTorch's folder for extensions."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from convtune import notices
from convtune.errors import LibraryError
from convtune.files import replacing
from convtune.settings import Settings, user_cache_dir

_FLAGS = ("-O1", "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-w")
_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Recipe:
    """`identity` is whatever else the binary depends on, such as a framework's version."""

    source: Path
    title: str
    identity: tuple[object, ...]
    options: Sequence[str]
    headers: Sequence[Path] = ()


def find_or_build(recipe: Recipe, settings: Settings) -> Path:
    if sys.platform != "linux":
        raise LibraryError(f"it is built on Linux only, and this is {sys.platform}")
    identity = (*recipe.identity, platform.machine(), _FLAGS)
    sources = b"".join(path.read_bytes() for path in (recipe.source, *recipe.headers))
    digest = hashlib.sha256(sources + repr(identity).encode()).hexdigest()[:16]
    extensions = os.environ.get("TORCH_EXTENSIONS_DIR")
    shared = Path(extensions) if extensions else user_cache_dir().with_name("torch_extensions")
    name = f"{recipe.source.stem}-{digest}.so"
    places = [folder / name for folder in (shared / "convtune", settings.cache_dir)]
    for path in places:
        if os.access(path, os.R_OK):
            return path
    found = next(filter(shutil.which, ("c++", "g++", "clang++")), "")
    if not (compiler := shlex.split(os.environ.get("CXX") or found)):
        raise LibraryError("it needs a C++ compiler, and none is on PATH or in CXX")
    if settings.verbose:
        notices.say(f"compiling {recipe.title} (once)")
    try:
        return _build(compiler, recipe, places[0])
    except OSError:  # A home folder that cannot be written.
        return _build(compiler, recipe, places[1])


def _build(compiler: list[str], recipe: Recipe, path: Path) -> Path:
    with replacing(path) as draft:
        draft.touch()
        command = [*compiler, *_FLAGS, str(recipe.source), "-o", str(draft), *recipe.options]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            reason = errors[0] if errors else f"exit status {done.returncode}"
            raise LibraryError(f"{compiler[0]} failed ({reason})")
    return path
