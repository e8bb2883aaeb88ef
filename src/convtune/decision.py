"""What tuning finds out: trials, and the decision drawn from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from convtune.problem import Problem
from convtune.settings import Effort

Config = Mapping[str, int]

FailureKind = Literal["declined", "skipped", "workspace", "memory", "wrong", "error"]


class Failure(str):
    """Why a candidate is out: the message, with its kind attached."""

    kind: FailureKind

    def __new__(cls, message: str, kind: FailureKind = "error") -> "Failure":
        failure = super().__new__(cls, message)
        failure.kind = kind
        return failure


@dataclass(frozen=True, slots=True)
class Trial:
    """One configuration of one algorithm on one problem.

    `seconds` is device time, and None for a failure. `host_seconds` is the host time that counts
    against a GPU candidate: all of it for one in Python, and for others only a slow launch.
    `inner` is, for a form, the chain that runs its inner problem.
    """

    algorithm: str
    config: Config = field(default_factory=dict, hash=False)
    seconds: float | None = None
    host_seconds: float = 0.0
    workspace_bytes: int = 0
    error: float | None = None
    failure: Failure | None = None
    inner: str | None = None
    spreads_nan: bool = False

    @property
    def ok(self) -> bool:
        return self.failure is None

    @property
    def cost(self) -> float:
        """What trials are ranked by."""
        return float("inf") if self.seconds is None else self.seconds + self.host_seconds

    @property
    def label(self) -> str:
        values = " ".join(f"{name}={value}" for name, value in self.config.items())
        return f"{self.algorithm}({values})" if values else self.algorithm

    @property
    def chain(self) -> str:
        """As in "space_to_depth, then cudnn(engine=48)"."""
        return f"{self.label}, then {self.inner}" if self.inner else self.label


@dataclass(frozen=True, slots=True)
class Decision:
    """`best_no_workspace` is None if every candidate that passed needs workspace."""

    problem: Problem
    best: Trial
    best_no_workspace: Trial | None
    trials: tuple[Trial, ...]
    effort: Effort
    tuning_seconds: float
