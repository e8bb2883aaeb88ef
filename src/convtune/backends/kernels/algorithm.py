"""A family of kernels as an algorithm: which configurations to offer, and their plans."""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch

from convtune.backends.base import Algorithm, Declined, Limits, Plan, fused_gradient, not_on_nvidia
from convtune.backends.kernels import launches, loading
from convtune.backends.kernels.config import KernelConfig
from convtune.backends.kernels.geometry import Geometry
from convtune.backends.program_plan import ProgramPlan
from convtune.core.decision import Config
from convtune.core.fusion import BASIC_EPILOGUE, Fusion
from convtune.core.hardware import Hardware, hardware_of
from convtune.core.problem import Problem

OLDEST_CAPABILITY = (8, 0)
_OFFERED = {"quick": 8, "normal": 8, "thorough": 24}
_REFINED = 2
_REFINED_DEPTHS = 4  # A filter gradient's fifth, which splits nothing, is for tight limits only.
# Indices are 32 bits wide. The margin is for tiles and halos that reach past a tensor's end.
MOST_ELEMENTS = 2**31 - 2**24
_MOST_WINDOW = 2**16


class KernelAlgorithm(Algorithm):
    compiles = True
    optimism: ClassVar[float]  # The least share of the cost model's time that has been measured.
    convolution: ClassVar[type[KernelConfig]]  # Forward and backward_input.
    filter_gradient: ClassVar[type[KernelConfig]]

    def __init__(self) -> None:
        self.version = launches.fingerprint()

    @abstractmethod
    def objection(self, problem: Problem) -> Declined | None:
        """Why this family cannot run the problem on any GPU."""

    def supports(self, fusion: Fusion) -> bool:
        return fusion.features <= BASIC_EPILOGUE

    def configs(self, problem: Problem, limits: Limits) -> Sequence[Config] | Declined:
        if declined := not_on_nvidia(problem):
            return declined
        if not limits.own_kernels:
            return Declined("gains nothing from the form around this problem")
        return self.offer(problem, hardware_of(problem.device), limits)

    def offer(
        self, problem: Problem, hardware: Hardware, limits: Limits
    ) -> list[Config] | Declined:
        """The best by the cost model; each with a depth whose workspace is within the limit."""
        if declined := self.refusal(problem, hardware):
            return declined
        leaders = _leaders(self._config_class(problem), problem, hardware)[
            : _OFFERED[limits.effort]
        ]
        offered = [kernel.config_within(limits.workspace_bytes) for kernel in leaders]
        return offered or Declined(
            f"no tile for weight={problem.weight}, stride={problem.stride} and dilation="
            f"{problem.dilation} stays within its limits on registers, shared memory and unrolling"
        )

    def ranked(self, problem: Problem, hardware: Hardware) -> list[KernelConfig]:
        return _ranked(self._config_class(problem), problem, hardware)

    def fastest_possible(self, problem: Problem) -> float:
        kind, hardware = self._config_class(problem), hardware_of(problem.device)
        leaders = _leaders(kind, problem, hardware)[: _OFFERED["normal"]]
        if (warm := hardware.warm(problem)) != hardware:
            leaders = [kind(problem, each.geometry, warm, each.config) for each in leaders]
        return self.optimism * min(each.estimate() for each in leaders)

    def refine(
        self, problem: Problem, ranked: Sequence[Config], limits: Limits
    ) -> Sequence[Config]:
        depths = self._config_class(problem).depths[:_REFINED_DEPTHS]
        return [{**config, "depth": depth} for config in ranked[:_REFINED] for depth in depths]

    def configure(
        self, problem: Problem, hardware: Hardware, config: Config
    ) -> KernelConfig | Declined:
        if declined := self.refusal(problem, hardware):
            return declined
        kind = self._config_class(problem)
        shape = {name: value for name, value in config.items() if name != "depth"}
        if config.get("depth") not in kind.depths or shape not in _space(kind, problem):
            return Declined(f"{dict(config)} is not one of its configurations for this problem")
        kernel = kind(problem, Geometry.of(problem), hardware, config)
        return kernel if kernel.is_feasible() else Declined(f"{dict(config)} does not fit this GPU")

    def prepare(self, problem: Problem, config: Config, limits: Limits) -> Plan | Declined:
        if declined := not_on_nvidia(problem):
            return declined
        kernel = self.configure(problem, hardware_of(problem.device), config)
        if isinstance(kernel, Declined):
            return kernel
        schedule = kernel.schedule()
        calls = [
            call
            for launch in schedule.launches
            for call in loading.calls(launch, problem.device, limits.kernel_dir)
        ]
        return ProgramPlan(problem, calls, schedule.workspace_bytes, fuses_bias=True)

    def _config_class(self, problem: Problem) -> type[KernelConfig]:
        return self.filter_gradient if problem.direction == "backward_filter" else self.convolution

    def refusal(self, problem: Problem, hardware: Hardware) -> Declined | None:
        declined = fused_gradient(problem) or self.objection(problem)
        return declined or beyond_kernels(problem, hardware)


def beyond_kernels(problem: Problem, hardware: Hardware) -> Declined | None:
    """What none of convtune's kernels can do."""
    if hardware.capability < OLDEST_CAPABILITY:
        return Declined(f"needs compute capability {OLDEST_CAPABILITY}, got {hardware.capability}")
    if problem.dtype == torch.float64:
        return Declined("needs float16, bfloat16 or float32, got float64")
    return _too_large(problem)


def not_depthwise(problem: Problem) -> Declined | None:
    if problem.weight[1] != 1:
        return Declined(f"needs 1 input channel per group, got {problem.weight[1]}")
    return None


def not_for_tensor_cores(problem: Problem) -> Declined | None:
    if problem.dtype == torch.float32 and not problem.tf32:
        return Declined("multiplies float32 as TF32, which is off")
    return None


def _too_large(problem: Problem) -> Declined | None:
    padded = math.prod(axis.size + axis.low + axis.high for axis in problem.axes)
    largest = max(*map(math.prod, problem.shapes), math.prod(problem.input[:2]) * padded)
    if largest > MOST_ELEMENTS:
        return Declined(f"needs tensors of at most {MOST_ELEMENTS} elements, padded; got {largest}")
    window = max(max(axis.reach, axis.stride, axis.low, axis.high) for axis in problem.axes)
    if window > _MOST_WINDOW:
        return Declined(f"needs reach, stride and padding of at most {_MOST_WINDOW}, got {window}")
    return None


@functools.lru_cache(maxsize=16)
def _space(kind: type[KernelConfig], problem: Problem) -> list[Config]:
    configs = kind.space(problem, Geometry.of(problem))
    return list({tuple(config.items()): config for config in configs}.values())


@functools.lru_cache(maxsize=1024)
def _leaders(kind: type[KernelConfig], problem: Problem, hardware: Hardware) -> list[KernelConfig]:
    """Kept from compiling a whole model's kernels ahead until its tuning."""
    return _ranked(kind, problem, hardware)[: max(_OFFERED.values())]


@functools.lru_cache(maxsize=16)
def _ranked(kind: type[KernelConfig], problem: Problem, hardware: Hardware) -> list[KernelConfig]:
    geometry, depth = Geometry.of(problem), {"depth": kind.depths[0]}
    kernels = (kind(problem, geometry, hardware, {**c, **depth}) for c in _space(kind, problem))
    return kind.ranking([kernel for kernel in kernels if kernel.is_feasible()])
