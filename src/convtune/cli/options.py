"""Turns parsed flags into settings, a device and the problems to run."""

from argparse import Namespace
from dataclasses import replace

import torch

from convtune.arguments import resolve_device
from convtune.formats.builtin import default_workload
from convtune.formats.layer import Layer
from convtune.formats.selection import Entry, Selection
from convtune.formats.workloads import read_workload
from convtune.hardware import hardware_of

_SETTINGS = ("mode", "effort", "workspace_limit", "deterministic", "cache_dir", "log")


def settings_of(options: Namespace) -> dict[str, object]:
    """Only those given, so that the rest come from the environment."""
    return {name: v for name in _SETTINGS if (v := getattr(options, name, None)) is not None}


def device_of(options: Namespace) -> torch.device:
    device = resolve_device(options.device)
    hardware_of(device)  # Raises if it does not exist.
    return device


def layers_of(options: Namespace) -> list[Layer]:
    return _selection(options).layers(_read(options.workloads))


def entries_of(options: Namespace, device: torch.device) -> list[Entry]:
    selection, workloads = _selection(options), options.workloads
    if not workloads:
        name, dtype = default_workload(device)
        selection, workloads = replace(selection, dtype=selection.dtype or (dtype,)), [name]
    return selection.entries(_read(workloads), device)


def _read(workloads: list[str]) -> list[Layer]:
    return [layer for workload in workloads for layer in read_workload(workload)]


def _selection(options: Namespace) -> Selection:
    return Selection(
        name=tuple(options.name or ()),
        family=tuple(options.family or ()),
        dtype=tuple(options.dtype or ()),
        layout=tuple(options.layout or ()),
        direction=tuple(options.direction or ()),
        bias=options.bias or None,
        sample=options.sample,
        seed=options.seed,
    )
