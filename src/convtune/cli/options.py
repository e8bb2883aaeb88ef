"""Turns parsed flags into settings, a device and the problems to run."""

import os
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from convtune.cli.flags import SHAPE_FLAGS
from convtune.cli.output import print_message
from convtune.cli.parser import UsageError
from convtune.core.arguments import resolve_device
from convtune.core.hardware import hardware_of
from convtune.formats.layer import ConvLayer
from convtune.formats.request import Request
from convtune.formats.selection import LayerProblem, Selection
from convtune.formats.workloads import default_workload, read_workload

_SETTINGS = (
    "mode",
    "effort",
    "workspace_limit",
    "deterministic",
    "contain_nan",
    "fast_math",
    "cache_dir",
    "log",
    "cluster",
)


def settings_of(options: Namespace) -> dict[str, object]:
    """Only those given, so that the rest come from the environment."""
    return {name: v for name in _SETTINGS if (v := getattr(options, name, None)) is not None}


def device_of(options: Namespace) -> torch.device:
    device = resolve_device(options.device)
    hardware_of(device)  # Raises if it does not exist.
    return device


def check_not_an_input(output: Path, inputs: Iterable[str | Path], flag: str = "--output") -> None:
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise UsageError(f"{flag} {output} would overwrite an input")


def layers_of(options: Namespace) -> list[ConvLayer]:
    shape = _shape(options)
    if not options.workloads and not shape:
        raise UsageError(
            "the following arguments are required: WORKLOAD, or --input and --weight "
            f"(see convtune {options.command} --help)"
        )
    return selection_of(options).layers(_read(options.workloads, options) + shape)


def entries_of(
    options: Namespace, device: torch.device, default: tuple[str, str] | None = None
) -> list[LayerProblem]:
    """`default` is the device's default workload, for a process that must not ask the device."""
    selection, workloads, shape = selection_of(options), options.workloads, _shape(options)
    if not workloads and not shape:
        name, dtype = default or default_workload(device)
        selection, workloads = replace(selection, dtype=selection.dtype or (dtype,)), [name]
    return selection.entries(_read(workloads, options) + shape, device)


def _read(workloads: list[str], options: Namespace) -> list[ConvLayer]:
    given = vars(options)  # Not every command that reads workloads has these flags.
    dims = dict(given.get("dim") or ())
    request = Request(given.get("batch"), given.get("image_size") or (), dims, print_message)
    if not workloads and (request.batch or request.image_size or dims):
        raise UsageError("--batch, --image-size and --dim need a WORKLOAD; --input has its sizes")
    return [layer for workload in workloads for layer in read_workload(workload, request)]


def _shape(options: Namespace) -> list[ConvLayer]:
    given = {name: v for name in SHAPE_FLAGS if (v := getattr(options, name, None)) is not None}
    if not given:
        return []
    if missing := [f"--{name}" for name in ("input", "weight") if name not in given]:
        first = next(iter(given)).replace("_", "-")
        raise UsageError(f"--{first} states a convolution, which needs {' and '.join(missing)} too")
    return [ConvLayer.of("conv", **given)]


def selection_of(options: Namespace) -> Selection:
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
