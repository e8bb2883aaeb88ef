"""The layout in which a whole model ran faster. A lost one only costs timing it again."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from convtune.backends import registry
from convtune.backends.base import Limits
from convtune.core.layouts import LAYOUTS, Layout
from convtune.core.settings import EFFORTS, Effort, reaches
from convtune.store import record
from convtune.store.key import Key

FORMAT = 1
_FOLDER = f"layouts/v{FORMAT}"


def key_of(graph: str, device: torch.device, limits: Limits) -> Key:
    """`graph` is a hash of the model's operations and sizes."""
    return Key.for_fields({"graph": graph}, device, limits, registry.all_algorithms())


def load(cache_dir: Path, key: Key, least_effort: Effort) -> Layout | None:
    def decode(data: object) -> Layout | None:
        record.check_format(data, FORMAT)
        if record.key_of(data) != key:
            raise ValueError("it belongs to another model or environment")
        layout: Any = record.field(data, "layout", str)
        effort: Any = record.field(data, "effort", str)
        if layout not in LAYOUTS or effort not in EFFORTS:
            raise ValueError(f"{layout!r:.40} is not a layout, or {effort!r:.40} not an effort")
        return layout if reaches(effort, least_effort) else None

    return record.load("layout", cache_dir / _FOLDER, key.path, decode)


def save(cache_dir: Path, key: Key, layout: Layout, effort: Effort) -> None:
    encoded = {"format": FORMAT} | dataclasses.asdict(key) | {"effort": effort, "layout": layout}
    record.save("layout", cache_dir / _FOLDER, key.path, encoded)
