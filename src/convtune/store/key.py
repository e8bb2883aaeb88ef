"""What a decision holds for (a problem, limits and an environment), and whether it holds here."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Self

import torch

from convtune.backends import cublas, platforms, registry
from convtune.backends.base import Algorithm, Limits
from convtune.backends.cudnn import library as cudnn
from convtune.core.hardware import model_of
from convtune.core.problem import Problem
from convtune.version import __version__

_VERSIONS = ("convtune", "torch", "cuda", "cudnn", "cublas", "algorithms")


class Distance(IntEnum):
    """How far one environment is from another."""

    NONE = 0
    SAME_CODE = 1  # Only convtune's version number differs.
    OTHER_VERSIONS = 2
    OTHER_DEVICE = 3


@dataclass(frozen=True)
class Key:
    environment: dict[str, Any]
    limits: dict[str, Any]
    problem: dict[str, Any]

    @classmethod
    def of(cls, problem: Problem, limits: Limits, algorithms: Sequence[Algorithm]) -> Self:
        """Effort is left out: a decision also serves every lower effort than its own."""
        return cls.for_fields(problem.to_json(), problem.device, limits, algorithms)

    @classmethod
    def for_fields(
        cls,
        fields: dict[str, Any],
        device: torch.device,
        limits: Limits,
        algorithms: Sequence[Algorithm],
    ) -> Self:
        scope = {
            "workspace_bytes": limits.workspace_bytes,
            "deterministic": limits.deterministic,
            "winograd_nonfused": limits.winograd_nonfused,
            "registered": {each.name: each.version for each in algorithms if not each.built_in},
        }
        scope |= {name: True for name in ("contain_nan", "fast_math") if getattr(limits, name)}
        if limits.nesting:
            inner = {"own_kernels": limits.own_kernels, "effort": limits.effort}
            scope |= {"nesting": limits.nesting, **inner}
        environment = environment_of(device) | {"algorithms": sources_of(algorithms)}
        return cls(environment, scope, fields)

    @property
    def is_inner(self) -> bool:
        """Whether its problem lies inside a form, and so is one that no user asked for."""
        return bool(self.limits.get("nesting"))

    @property
    def is_incomplete(self) -> bool:
        """Whether candidates are missing in its environment, so that no decision is final."""
        return bool(self.environment.get("incomplete"))

    def distance_to(self, other: Self) -> Distance:
        ours, theirs = self.environment, other.environment
        if not same_device(ours, theirs):
            return Distance.OTHER_DEVICE
        if theirs | {"convtune": ours["convtune"]} != ours:
            return Distance.OTHER_VERSIONS
        return Distance.NONE if theirs == ours else Distance.SAME_CODE

    @functools.cached_property
    def path(self) -> Path:
        return Path(digest(self.environment), f"{digest([self.limits, self.problem])}.json")


def environment_of(device: torch.device) -> dict[str, Any]:
    name, processors = model_of(device)
    environment = {
        "device": name,
        "processors": processors,
        "convtune": __version__,
        "torch": str(torch.__version__),
    }
    if device.type == "cuda":
        environment |= {"cuda": torch.version.cuda, "cudnn": None}
        if torch.version.cuda is not None:
            environment["cudnn"] = cudnn.version()
            if (version := cublas.version()) is not None:
                environment["cublas"] = version
        if platforms.why_not(device):  # Or ranks that lack nothing would take this one's winners.
            environment["incomplete"] = True
    return environment


def sources_of(algorithms: Sequence[Algorithm]) -> str:
    return digest({each.name: each.version for each in algorithms if each.built_in})


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


class Machine:
    """This machine's devices. CUDA starts only if a GPU's entry is asked about."""

    def device_for(self, environment: Mapping[str, Any]) -> torch.device | None:
        """A device here of the same model, whatever the versions."""
        for device, here in self._gpus if "cuda" in environment else self._cpus:
            if same_device(environment, here):
                return device
        return None

    def why_stale(self, environment: Mapping[str, Any]) -> str | None:
        if (device := self.device_for(environment)) is None:
            name, count = environment.get("device"), environment.get("processors")
            return f"made on another device: {name!s:.80} with {count!s:.20} processors"
        here = dict(self._cpus if device.type == "cpu" else self._gpus)[device]
        return why_outdated(environment, here)

    @functools.cached_property
    def _cpus(self) -> list[tuple[torch.device, dict[str, Any]]]:
        return [_described(torch.device("cpu"))]

    @functools.cached_property
    def _gpus(self) -> list[tuple[torch.device, dict[str, Any]]]:
        return [_described(torch.device("cuda", i)) for i in range(torch.cuda.device_count())]


def same_device(environment: Mapping[str, Any], here: Mapping[str, Any]) -> bool:
    return all(environment.get(name) == here.get(name) for name in ("device", "processors"))


def why_outdated(environment: Mapping[str, Any], here: Mapping[str, Any]) -> str | None:
    changes = [
        f"{name} {environment.get(name)!s:.40} (now {here.get(name)})"
        for name in _VERSIONS
        if environment.get(name) != here.get(name)
    ]
    return f"made with {', '.join(changes)}" if changes else None


def _described(device: torch.device) -> tuple[torch.device, dict[str, Any]]:
    return device, environment_of(device) | {"algorithms": sources_of(registry.BUILT_IN)}
