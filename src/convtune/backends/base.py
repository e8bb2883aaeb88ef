"""What an algorithm is: a source of configurations, and of a plan for each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

import torch

from convtune.core.decision import Config, PlanSpec
from convtune.core.fusion import OPERAND_NAMES, Fusion
from convtune.core.layouts import from_vectors
from convtune.core.problem import THIN_CHANNELS, Problem
from convtune.core.settings import Effort


@dataclass(frozen=True, slots=True)
class Declined:
    reason: str


@dataclass(frozen=True, slots=True)
class Limits:
    """What the settings ask of a candidate."""

    workspace_bytes: int = 4 << 30
    deterministic: bool = False
    winograd_nonfused: bool = True
    contain_nan: bool = False  # Whether plans that spread NaN are out.
    fast_math: bool = False  # Whether plans that are no drop-in for PyTorch's may win.
    effort: Effort = "normal"
    kernel_dir: Path | None = None  # Where compiled kernels are kept.
    nesting: int = 0  # How many forms are around the problem.
    own_kernels: bool = True  # Whether convtune's convolution kernels compete.
    # Gives a form the winning plan for its inner problem.
    solve: "Callable[[Problem, Limits], Solved | Declined] | None" = field(
        default=None, repr=False, compare=False
    )


# A number is one that float32 holds.
Extras = Mapping[str, Any]


class Operands(NamedTuple):
    """The values of `Problem.operands`. `extras` has those after the bias, by name.

    An extra tensor with as many axes as the result is aligned to 16 bytes.
    """

    a: torch.Tensor
    b: torch.Tensor
    out: torch.Tensor
    bias: torch.Tensor | None = None
    extras: Extras = MappingProxyType({})

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Operands":
        """From values in the order of `Problem.operands`, with None for an unused one."""
        named = zip(OPERAND_NAMES[4:], values[4:], strict=False)
        return cls(*values[:4], extras={name: each for name, each in named if each is not None})  # type: ignore[misc]

    @property
    def values(self) -> list[Any]:
        """One for each of OPERAND_NAMES."""
        return [*self[:4], *map(self.extras.get, OPERAND_NAMES[4:])]

    def with_extras(self, **changes: Any) -> "Operands":
        return self._replace(extras={**self.extras, **changes})

    def without_vectors(self) -> "Operands":
        """A vectored problem's inputs, copied into channels-last."""
        side = {"side": from_vectors(self.extras["side"])} if "side" in self.extras else {}
        return self._replace(a=from_vectors(self.a), b=from_vectors(self.b)).with_extras(**side)


Run = Callable[[Operands], Operands]


class Plan(ABC):
    """One way to run one problem, ready to go. It keeps no data from call to call."""

    workspace_bytes: int | None = None  # None if unknown: the tuner then measures it.
    needs_python: ClassVar[bool] = True  # False if the native launcher can run it alone.
    launch_seconds: float = 0.0  # If it can, the least time that its C calls have taken so far.
    children: tuple[PlanSpec, ...] = ()  # For a form, what runs its inner problems.
    allocates_result: bool = False  # Whether it has no use for the `out` that it is given.
    spreads_nan: bool = False  # Whether a NaN or infinity can reach results beyond its window.
    needs_fast_math: bool = False  # Whether it is known not to sum each window's own products.

    @abstractmethod
    def run(self, operands: Operands) -> Operands:
        """Returns the operands that hold the results: those given, unless it had to allocate."""

    def capture_failure(self, operands: Operands) -> str | None:
        """Why a CUDA graph cannot hold this plan, if it cannot."""
        return None

    def around(self, *inner: "Solved") -> Self:
        """Takes on the names and the marks of the plans inside it."""
        specs = tuple(each.spec for each in inner)
        self.children = specs if len(set(specs)) > 1 else specs[:1]
        self.spreads_nan = any(each.plan.spreads_nan for each in inner)
        self.needs_fast_math = any(each.plan.needs_fast_math for each in inner)
        return self


class Solved(NamedTuple):
    """An inner problem's plan, and its name."""

    plan: Plan
    spec: PlanSpec
    workspace_bytes: int = 0  # As measured, if the plan does not state it.


class Algorithm(ABC):
    name: str
    version: str = ""  # Changes when stored decisions about this algorithm stop holding.
    built_in: ClassVar[bool] = True
    compiles: ClassVar[bool] = False  # Whether `prepare` may take as long as a compiler does.
    nests: ClassVar[bool] = False  # Whether `prepare` tunes an inner problem.
    takes_vectors: ClassVar[bool] = False  # Whether it is shown vectored problems.

    def supports(self, fusion: Fusion) -> bool:
        """A fused problem is shown only to an algorithm that says so."""
        return False

    @abstractmethod
    def configs(self, problem: Problem, limits: Limits) -> Sequence[Config] | Declined:
        """What is worth trying, the most promising first. Nothing is compiled for this."""

    @abstractmethod
    def prepare(self, problem: Problem, config: Config, limits: Limits) -> Plan | Declined:
        """Called from several threads at once. `config` may come from disk: validate it."""

    def refine(
        self, problem: Problem, ranked: Sequence[Config], limits: Limits
    ) -> Sequence[Config]:
        """More to try, given this algorithm's configurations that came near the best time."""
        return ()

    def fastest_possible(self, problem: Problem) -> float:
        """An optimistic time in seconds. The tuner skips an algorithm that cannot win."""
        return 0.0


@dataclass(frozen=True)
class TensorPlan(Plan):
    """A plan written in tensor operations. `fill(a, b, out)` leaves the bias to this class."""

    problem: Problem
    fill: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]
    workspace_bytes: int | None = None

    def run(self, operands: Operands) -> Operands:
        self.fill(operands.a, operands.b, operands.out)
        finish_bias(self.problem, operands)
        return operands


def not_meant_for(algorithm: Algorithm, problem: Problem) -> Declined | None:
    if problem.is_fused and not algorithm.supports(problem.fusion):
        return Declined(f"does not fuse this: {problem.fusion}")
    if problem.vectored and not algorithm.takes_vectors:
        return Declined("does not read vectors of four channels; it follows the form unvectored")
    return None


def not_among(config: Config, valid: Sequence[Config] | Declined) -> Declined | None:
    if isinstance(valid, Declined):
        return valid
    # True and 2.0 compare equal to whole numbers, and JSON can hold both.
    if config not in valid or any(type(value) is not int for value in config.values()):
        return Declined(f"the configuration must be one of {list(valid)}, got {dict(config)}")
    return None


def fused_gradient(problem: Problem) -> Declined | None:
    """A prologue sees only the source and reductions only the result, whatever the direction."""
    if problem.has_epilogue and problem.direction != "forward":
        return Declined(f"fuses an epilogue only in the direction forward, got {problem.direction}")
    return None


def cudnn_may_add_zeros(problem: Problem) -> bool:
    """Its tensor-core kernels fill their tiles with zero weights, which then meet data."""
    is_strided_gradient = problem.direction == "backward_input" and max(problem.stride) > 1
    is_narrow = problem.groups > 1 or problem.weight[1] < THIN_CHANNELS
    applies = problem.device.type == "cuda" and problem.direction != "backward_filter"
    return applies and problem.dtype != torch.int8 and (is_narrow or is_strided_gradient)


def not_on_nvidia(problem: Problem) -> Declined | None:
    is_nvidia = problem.device.type == "cuda" and torch.version.cuda is not None
    return None if is_nvidia else Declined("needs an NVIDIA GPU")


def finish_bias(problem: Problem, operands: Operands) -> None:
    """Adds the bias, or sums its gradient, after a convolution that left it out."""
    if operands.bias is None:
        return
    if problem.direction == "backward_filter":
        torch.sum(operands.b, dim=[0, *range(2, operands.b.dim())], out=operands.bias)
    else:
        operands.out.add_(operands.bias.view(-1, *[1] * problem.rank))


def spreading_objection(spreads_nan: bool, limits: Limits) -> Declined | None:
    if spreads_nan and limits.contain_nan:
        return Declined("spreads NaN beyond its window, and contain_nan is on")
    return None
