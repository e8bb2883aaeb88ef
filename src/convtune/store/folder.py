"""Reads and writes decision files. No fault of the disk stops the program."""

import contextlib
import functools
import json
from dataclasses import dataclass
from pathlib import Path

from convtune import notices
from convtune.decision import Decision
from convtune.problem import Problem
from convtune.store import disk, machine, record, sizes
from convtune.store.key import Key


@dataclass(frozen=True)
class Store:
    cache_dir: Path

    @property
    def folder(self) -> Path:
        # A folder for each format, so that two releases on one store never overwrite each other.
        return self.cache_dir / "decisions" / f"v{record.FORMAT}"

    def load(self, key: Key, problem: Problem) -> Decision | None:
        decode = functools.partial(record.decode, key=key, problem=problem)
        return disk.load(
            "decision", self.folder, key.path, decode, lambda: self._warn_if_stale(key)
        )

    def save(self, key: Key, decision: Decision, unless_there: bool = False) -> None:
        disk.save("decision", self.folder, key.path, record.encode(key, decision), unless_there)
        if not key.is_inner and decision.caveat != "borrowed":
            sizes.note(self.cache_dir, key, decision.problem)

    def other_sizes(self, key: Key, problem: Problem) -> list[Decision]:
        return sizes.decisions(self.cache_dir, self.folder, key, problem)

    def _warn_if_stale(self, key: Key) -> None:
        """Says why a problem that was tuned on this device before is a miss now."""
        with contextlib.suppress(OSError, ValueError, RecursionError):
            for path in self.folder.parent.glob(f"v*/*/{key.path.name}"):
                if reason := _why_stale(json.loads(path.read_bytes()), key):
                    message = f"ignoring the stored decision {path}, and any like it: {reason}"
                    notices.warn_once(f"stale {self.folder}", message)
                    return

    def count(self) -> int:
        return sum(1 for _ in self.folder.glob("*/*.json"))


def _why_stale(data: object, key: Key) -> str | None:
    try:
        record.check_format(data, record.FORMAT)
    except ValueError as error:
        return str(error)
    environment = record.key_of(data).environment
    if not machine.same_device(environment, key.environment):
        return None
    return machine.why_outdated(environment, key.environment)
