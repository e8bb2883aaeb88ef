"""Everything that a store holds, read without knowing the problems beforehand."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from convtune.backends import registry
from convtune.core.decision import Decision
from convtune.core.errors import summary
from convtune.store import crashes, layouts, record, verdicts
from convtune.store.crashes import Death, Note
from convtune.store.key import Key, Machine, digest, environment_of
from convtune.store.layouts import StoredLayout
from convtune.store.verdicts import Verdict


@dataclass(frozen=True)
class StoreEntry:
    """One file. Either `unreadable` says why not, or it has its key and its content.

    `stale` says why it does not hold on this machine, and is None if it does. `other_device`
    tells apart an entry that may well hold on another machine that shares the store.
    """

    path: Path
    key: Key | None = None
    decision: Decision | None = None
    verdict: Verdict | None = None
    unreadable: str | None = None
    stale: str | None = None
    other_device: bool = False
    layout: StoredLayout | None = None

    @property
    def inner(self) -> bool:
        return self.key is not None and self.key.is_inner


@dataclass(frozen=True)
class Crash:
    """The note of a process that is gone. `stale` and `other_device` are as in a StoreEntry."""

    death: Death
    stale: str | None = None
    other_device: bool = False


def entries(cache_dir: Path) -> Iterator[StoreEntry]:
    """The decisions, of every format, in the order of their paths."""
    return _read_all(cache_dir / "decisions", _decision)


def verdict_entries(cache_dir: Path) -> Iterator[StoreEntry]:
    return _read_all(cache_dir / "verdicts", _verdict)


def layout_entries(cache_dir: Path) -> Iterator[StoreEntry]:
    return _read_all(cache_dir / "layouts", lambda data, key: {"layout": layouts.decode(data, key)})


def crash_entries(cache_dir: Path, others: Iterable[StoreEntry]) -> Iterator[Crash]:
    """A note has only its environment's hash. The other entries tell what that stands for."""
    by_hash = {_hash_in_notes(entry.key): entry for entry in others if entry.key and entry.decision}
    for death in crashes.deaths(cache_dir):
        if death.path is None:
            continue
        if death.note.environment in _hashes_here(death.note.problem.get("device")):
            yield Crash(death, _why_rewritten(death.note))
        elif entry := by_hash.get(death.note.environment):
            yield Crash(death, entry.stale, entry.other_device)
        else:
            yield Crash(death, "made in another environment, which has no decision")


def _hashes_here(device_type: object) -> Iterator[str]:
    gpus = torch.cuda.device_count() if device_type == "cuda" else 0
    for device in (torch.device("cpu"), *(torch.device("cuda", i) for i in range(gpus))):
        yield digest(environment_of(device))


def _hash_in_notes(key: Key) -> str:
    """Without the hash of all algorithms: a note has the version of its own one instead."""
    return digest({name: value for name, value in key.environment.items() if name != "algorithms"})


def _why_rewritten(note: Note) -> str | None:
    versions = {each.name: each.version for each in registry.BUILT_IN}
    is_same = versions.get(note.algorithm, note.version) == note.version
    return None if is_same else f"made with another version of {note.algorithm}"


def _decision(data: object, key: Key) -> dict[str, Any]:
    return {"decision": record.decode(data, key, record.problem_of(key.problem))}


def _verdict(data: object, key: Key) -> dict[str, Any]:
    return {"verdict": verdicts.decode(data, key)}


def _read_all(root: Path, decode: Callable[[object, Key], dict[str, Any]]) -> Iterator[StoreEntry]:
    machine = Machine()
    for path in sorted(root.glob("v*/*/*.json")):
        try:
            data = json.loads(path.read_bytes())
            record.check_format(data, record.FORMAT)
            key = record.key_of(data)
            content = decode(data, key)
            if path != root / f"v{record.FORMAT}" / key.path:
                raise ValueError("its name is not that of its problem and environment")
        except FileNotFoundError:  # Another process has pruned it since.
            continue
        except (OSError, ValueError, RecursionError) as error:
            yield StoreEntry(path, unreadable=summary(error).removeprefix("ValueError: "))
        else:
            stale, device = machine.why_stale(key.environment), machine.device_for(key.environment)
            yield StoreEntry(path, key, stale=stale, other_device=device is None, **content)
