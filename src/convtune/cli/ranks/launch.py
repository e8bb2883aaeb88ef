"""Where this process stands in a job, by the variables that torchrun and schedulers set."""

import os
from dataclasses import dataclass
from typing import Self

from convtune.errors import InvalidSetting

_NEEDED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_MOST_RANKS = 1 << 16


@dataclass(frozen=True, slots=True)
class Launch:
    """`has_agent` is whether torchrun holds the store. Otherwise rank 0 has to."""

    rank: int
    size: int
    host: str
    port: int
    has_agent: bool

    @classmethod
    def of_environment(cls) -> Self | None:
        """None unless this is one of several ranks."""
        if not all(os.environ.get(name, "").strip() for name in _NEEDED):
            return None
        if (size := _number("WORLD_SIZE", 1, _MOST_RANKS)) == 1:
            return None
        return cls(
            rank=_number("RANK", 0, size - 1),
            size=size,
            host=os.environ["MASTER_ADDR"].strip(),
            port=_number("MASTER_PORT", 1, 65535),
            has_agent=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )


def local_rank() -> int | None:
    is_set = os.environ.get("LOCAL_RANK", "").strip()
    return _number("LOCAL_RANK", 0, _MOST_RANKS) if is_set else None


def _number(name: str, least: int, most: int) -> int:
    text = os.environ[name].strip()
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise InvalidSetting(
            f"{name} must be a whole number from {least} to {most}, got {text!r}; "
            "--no-cluster ignores it"
        )
    return int(text)
