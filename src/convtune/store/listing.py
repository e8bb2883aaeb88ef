"""Everything that a store holds, read without knowing the problems beforehand."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convtune.decision import Decision
from convtune.errors import summary
from convtune.store import record, verdicts
from convtune.store.key import Key
from convtune.store.machine import Machine
from convtune.store.verdicts import Verdict


@dataclass(frozen=True)
class Entry:
    """One file. Either `unreadable` says why not, or it has its key and its decision or verdict.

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

    @property
    def inner(self) -> bool:
        return self.key is not None and self.key.is_inner


def entries(cache_dir: Path) -> Iterator[Entry]:
    """The decisions, of every format, in the order of their paths."""
    return _read_all(cache_dir / "decisions", _decision)


def verdict_entries(cache_dir: Path) -> Iterator[Entry]:
    return _read_all(cache_dir / "verdicts", _verdict)


def _decision(data: object, key: Key) -> dict[str, Any]:
    return {"decision": record.decode(data, key, record.problem_of(key.problem))}


def _verdict(data: object, key: Key) -> dict[str, Any]:
    return {"verdict": verdicts.decode(data, key)}


def _read_all(root: Path, decode: Callable[[object, Key], dict[str, Any]]) -> Iterator[Entry]:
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
            yield Entry(path, unreadable=summary(error).removeprefix("ValueError: "))
        else:
            stale, device = machine.why_stale(key.environment), machine.device_for(key.environment)
            yield Entry(path, key, stale=stale, other_device=device is None, **content)
