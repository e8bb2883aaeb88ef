"""Reads and writes decision files. No fault of the disk stops the program.

An index for each layer lists its latest decisions, so that a new size finds one to borrow. An index
is a hint: one that is lost, stale or damaged only costs a tuning.
"""

import contextlib
import functools
import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from convtune.core import notices
from convtune.core.decision import Decision, Quality
from convtune.core.files import replacing
from convtune.core.problem import Problem
from convtune.store import record
from convtune.store.key import Key, digest, same_device

_INDEX_FORMAT = 1
_MOST_SIZES = 16


@dataclass(frozen=True)
class Store:
    cache_dir: Path

    @property
    def folder(self) -> Path:
        # A folder for each format, so that two releases on one store never overwrite each other.
        return self.cache_dir / "decisions" / f"v{record.FORMAT}"

    def load(self, key: Key, problem: Problem) -> Decision | None:
        decode = functools.partial(record.decode, key=key, problem=problem)
        return record.load("decision", self.folder, key.path, decode)

    def other_versions(self, key: Key) -> list[Key]:
        return other_versions(self.folder, key)

    def other_device(self, key: Key) -> dict[str, Any] | None:
        """The model and the processor count of another device that has a decision for the key."""
        for _, other in _same_name(self.folder, key):
            if not same_device(other.environment, key.environment):
                return {name: other.environment.get(name) for name in ("device", "processors")}
        return None

    def save(self, key: Key, decision: Decision, unless_there: bool = False) -> None:
        record.save("decision", self.folder, key.path, record.encode(key, decision), unless_there)
        if not key.is_inner and decision.quality > Quality.ROUGH:
            self.add_to_index(key)

    def add_to_index(self, key: Key) -> None:
        path = self._index(key)
        names = [name for name in _names_in(path) if name != key.path.stem]
        with contextlib.suppress(OSError), replacing(path) as draft:
            draft.write_text("\n".join([*names, key.path.stem][-_MOST_SIZES:]) + "\n")

    def other_sizes(self, key: Key, problem: Problem) -> list[Decision]:
        """The layer's decisions at other sizes, oldest first."""
        found = []
        for name in _names_in(self._index(key)):
            with contextlib.suppress(OSError, ValueError, RecursionError):
                data = json.loads((self.folder / key.path.with_stem(name)).read_bytes())
                fields = record.key_of(data).problem
                other = record.problem_of(fields).replace(device=problem.device)
                if other.layer == problem.layer and other != problem:
                    found.append(record.decode(data, replace(key, problem=fields), other))
        return found

    def count(self) -> int:
        return sum(1 for _ in self.folder.glob("*/*.json"))

    def _index(self, key: Key) -> Path:
        """Named by what Problem.layer holds, as the key spells it, so that new fields keep it."""
        layer = key.problem | {"input": None, "padding": [low for low, _ in key.problem["padding"]]}
        name = f"{digest([key.limits, layer])}.txt"
        return self.cache_dir / "sizes" / f"v{_INDEX_FORMAT}" / key.path.parent / name


def other_versions(folder: Path, key: Key) -> list[Key]:
    """For a key that has no file: those that differ only in versions and have one, newest first."""
    newest_first = sorted(_same_name(folder, key), key=lambda pair: -pair[0])
    return [
        old
        for _, old in newest_first
        if same_device(old.environment, key.environment) and not old.is_incomplete
    ]


def _same_name(folder: Path, key: Key) -> list[tuple[float, Key]]:
    """For a key that has no file: those of other environments that have one, with its time."""
    own, found = folder / key.path, []
    for other, names in _other_environments(own.parent).items():
        if own.name not in names or os.path.lexists(own):
            continue
        with contextlib.suppress(OSError, ValueError, RecursionError):
            data = json.loads((path := other / own.name).read_bytes())
            if other.parent != folder:
                theirs = f"its format is {record.field(data, 'format', int)}"
                ours = f"this release reads format {record.FORMAT}"
                message = f"ignoring {path}, and any like it: {theirs}, and {ours}"
                notices.warn_once(f"format {folder}", message)
            else:
                environment = record.key_of(data).environment
                found.append((path.stat().st_mtime, replace(key, environment=environment)))
    return found


def _names_in(index: Path) -> list[str]:
    try:
        return re.findall("[0-9a-f]{24}", index.read_text(errors="replace"))[-_MOST_SIZES:]
    except OSError:
        return []


@functools.lru_cache(maxsize=8)
def _other_environments(own: Path) -> dict[Path, frozenset[str]]:
    """The file names in every environment's folder but this one, in all formats.

    Listed once a process: a program with changing shapes has thousands of misses, and a file that
    appears later only costs a tuning.
    """
    names = {}
    with contextlib.suppress(OSError):
        for folder in sorted(set(own.parents[1].glob("v*/*")) - {own}):
            with contextlib.suppress(OSError):
                names[folder] = frozenset(path.name for path in folder.iterdir())
    return names
