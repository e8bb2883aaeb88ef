"""The layout in which a whole model ran faster. A lost one only costs timing it again."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from convtune.backends import registry
from convtune.backends.base import Limits
from convtune.core.layouts import LAYOUTS, Layout
from convtune.core.settings import EFFORTS, Effort
from convtune.store import record
from convtune.store.folder import other_versions
from convtune.store.key import Key

FORMAT = 1


@dataclass(frozen=True)
class StoredLayout:
    effort: Effort
    layout: Layout


def key_of(graph: str, device: torch.device, limits: Limits) -> Key:
    """`graph` is a hash of the model's operations and sizes."""
    return Key.for_fields({"graph": graph}, device, limits, registry.all_algorithms())


def folder(cache_dir: Path) -> Path:
    return cache_dir / "layouts" / f"v{FORMAT}"


def load(cache_dir: Path, key: Key) -> StoredLayout | None:
    return record.load("layout", folder(cache_dir), key.path, lambda data: decode(data, key))


def from_other_versions(cache_dir: Path, key: Key) -> StoredLayout | None:
    stored = (load(cache_dir, old) for old in other_versions(folder(cache_dir), key))
    return next(filter(None, stored), None)


def save(cache_dir: Path, key: Key, stored: StoredLayout) -> None:
    record.save("layout", folder(cache_dir), key.path, encode(key, stored))


def encode(key: Key, stored: StoredLayout) -> dict[str, Any]:
    return {"format": FORMAT} | asdict(key) | asdict(stored)


def decode(data: object, key: Key) -> StoredLayout:
    record.check_format(data, FORMAT)
    if record.key_of(data) != key:
        raise ValueError("it belongs to another model or environment")
    layout: Any = record.field(data, "layout", str)
    effort: Any = record.field(data, "effort", str)
    if layout not in LAYOUTS or effort not in EFFORTS:
        raise ValueError(f"{layout!r:.40} is not a layout, or {effort!r:.40} not an effort")
    return StoredLayout(effort, layout)
