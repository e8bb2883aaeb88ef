"""Reads and writes decision files. No fault of the disk stops the program."""

import json
from dataclasses import dataclass
from pathlib import Path

from convtune import notices
from convtune.decision import Decision
from convtune.errors import summary
from convtune.files import replacing
from convtune.problem import Problem
from convtune.store import record
from convtune.store.key import Key


@dataclass(frozen=True)
class Store:
    cache_dir: Path

    @property
    def folder(self) -> Path:
        # A folder for each format, so that two releases on one store never overwrite each other.
        return self.cache_dir / "decisions" / f"v{record.FORMAT}"

    def load(self, key: Key, problem: Problem) -> Decision | None:
        path = self.folder / key.path
        try:
            return record.decode(json.loads(path.read_bytes()), key, problem)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, RecursionError) as error:
            message = f"ignoring the stored decision {path}: {summary(error)}"
            notices.warn_once(f"read {self.folder}", message)
            return None

    def save(self, key: Key, decision: Decision) -> None:
        try:
            with replacing(self.folder / key.path) as draft:
                draft.write_text(json.dumps(record.encode(key, decision)) + "\n")
        except OSError as error:
            message = f"decisions last only for this process: cannot write to {self.folder}"
            notices.warn_once(f"write {self.folder}", f"{message} ({summary(error)})")

    def count(self) -> int:
        return sum(1 for _ in self.folder.glob("*/*.json"))
