"""The workloads that come with convtune."""

import functools
from importlib import resources

import torch

from convtune.formats.csv_reader import read_csv
from convtune.formats.layer import Layer

_FILES = ("small", "inception", "suite", "models")


def builtin_names() -> list[str]:
    return [*_FILES, *dict.fromkeys(map(_model_of, _read("models")))]


def builtin_layers(name: str) -> list[Layer]:
    """Empty if no built-in workload has this name."""
    if name in _FILES:
        return list(_read(name))
    return [layer for layer in _read("models") if _model_of(layer) == name]


def default_workload(device: torch.device) -> tuple[str, str]:
    """The name and dtype of a workload that tunes on this device while the user waits."""
    if device.type == "cpu":
        return "small", "float32"
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return "resnet50", "bfloat16" if has_bfloat16 else "float16"


def _model_of(layer: Layer) -> str:
    return layer.name.rpartition(".")[0]


@functools.cache
def _read(name: str) -> tuple[Layer, ...]:
    file = resources.files("convtune.formats") / "data" / f"{name}.csv"
    return tuple(read_csv(file.read_text(encoding="utf-8"), name))
