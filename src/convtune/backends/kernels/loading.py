"""From a Launch to a call: compiled at most once, kept on disk, and loaded once for each device."""

import contextlib
import hashlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import torch

from convtune.backends.kernels.launches import Launch
from convtune.core import notices
from convtune.core.errors import summary
from convtune.core.files import replacing
from convtune.core.hardware import hardware_of
from convtune.launch import driver, nvrtc, tensor_maps
from convtune.launch.program import Call, Pointer, Program

_functions: dict[tuple[str, torch.device], int] = {}
_folders: defaultdict[str, list[Path]] = defaultdict(list)  # Where each loaded kernel is kept.
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


@dataclass
class Shortage:
    """The sources that would have had to be compiled. Plans made meanwhile lack their calls."""

    loads: bool
    sources: list[str] = field(default_factory=list)


_shortage = ContextVar[Shortage | None]("shortage", default=None)


@contextlib.contextmanager
def without_compiling(loads: bool) -> Iterator[Shortage]:
    """Unless it `loads`, even the kernels that are there stay off the device."""
    token = _shortage.set(shortage := Shortage(loads))
    try:
        yield shortage
    finally:
        _shortage.reset(token)


def compile_into(folder: Path | None, source: str, capability: tuple[int, int]) -> None:
    with _locks[_name(source, capability)]:
        binary(source, capability, folder)


def calls(launch: Launch, device: torch.device, folder: Path | None) -> list[Call]:
    hardware, source = hardware_of(device), launch.source()
    name = _name(source, hardware.capability)
    if (shortage := _shortage.get()) is not None and (name, device) not in _functions:
        if is_missing := not (folder and os.access(folder / f"{name}.bin", os.R_OK)):
            shortage.sources.append(source)
        if is_missing or not shortage.loads:
            return []
    with _locks[name]:  # Configurations that share a kernel wait for one compiler.
        if (name, device) not in _functions:
            image = binary(source, hardware.capability, folder)
            _functions[name, device] = driver.load_function(
                image, launch.entry, device.index, hardware.shared_memory
            )
            _folders[name] += [folder] if folder else []
        elif shortage is None and folder and folder not in _folders[name]:
            binary(source, hardware.capability, folder, _folders[name])  # For a second store.
            _folders[name].append(folder)
    maps = [Pointer([0] * tensor_maps.WORDS, is_aligned=True) for _ in launch.maps]
    encoding = [each.encode_call(into) for each, into in zip(launch.maps, maps, strict=True)]
    grid = (launch.blocks, launch.threads, launch.shared_bytes)
    parameters = [Pointer(launch.words()), *maps]
    early = launch.starts_early and hardware.capability >= (9, 0)
    return [*encoding, driver.launch_call(_functions[name, device], *grid, parameters, early)]


def program(launches: Sequence[Launch], device: torch.device, folder: Path) -> Program:
    opening, closing = driver.context_calls(device.index)
    launching = (call for each in launches for call in calls(each, device, folder))
    return Program([*opening, *launching], closing)


def binary(
    source: str, capability: tuple[int, int], folder: Path | None, others: Sequence[Path] = ()
) -> bytes:
    """If the folder lacks it, it gets a copy from one of the `others`, or else a new one."""
    if folder is None:
        return nvrtc.compile_cubin(source, capability)
    path = folder / f"{_name(source, capability)}.bin"
    if kept := _read(path):
        return kept
    copies = filter(None, (_read(other / path.name) for other in others))
    image = next(copies, None) or nvrtc.compile_cubin(source, capability)
    try:
        with replacing(path) as draft:
            draft.write_bytes(hashlib.sha256(image).digest() + image)
    except OSError as error:
        message = f"kernels will be compiled in each process: cannot write to {folder}"
        notices.warn_once(f"write {folder}", f"{message} ({summary(error)})")
    return image


def _read(path: Path) -> bytes | None:
    """A file starts with the hash of the rest: the driver would crash on a damaged binary."""
    try:
        kept = path.read_bytes()
    except OSError:
        return None
    return kept[32:] if kept[:32] == hashlib.sha256(kept[32:]).digest() else None


def _name(source: str, capability: tuple[int, int]) -> str:
    return hashlib.sha256(f"{nvrtc.version()} {capability} {source}".encode()).hexdigest()[:32]
