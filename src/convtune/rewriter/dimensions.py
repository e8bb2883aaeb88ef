"""Which axis of each array means what, and XLA's dim_labels notation for it."""

import re
from typing import NamedTuple, Self

from convtune.errors import InvalidProblem

_LETTERS = ("bf", "oi", "bf")
_DIGITS = "0123456789"


class DimensionNumbers(NamedTuple):
    """Positions of axes, in the order of jax.lax.ConvDimensionNumbers.

    lhs and out list (batch, feature, *spatial), and rhs (output feature, input feature, *spatial).
    """

    lhs: tuple[int, ...]
    rhs: tuple[int, ...]
    out: tuple[int, ...]

    @classmethod
    def from_labels(cls, labels: str) -> Self:
        """From text such as "b01f_01io->b01f"."""
        if not (match := re.fullmatch(r"([^_>-]+)_([^_>-]+)->([^_>-]+)", labels)):
            raise InvalidProblem(f"dim_labels must look like b01f_01io->b01f, got {labels!r}")
        rank = max(len(match[1]) - 2, 0)
        positions = []
        for name, letters, given in zip(cls._fields, _LETTERS, match.groups(), strict=True):
            wanted = letters + _DIGITS[:rank]
            if sorted(given) != sorted(wanted):
                raise InvalidProblem(
                    f"in dim_labels={labels}, {name} needs each of {', '.join(wanted)} once, "
                    f"got {given}"
                )
            positions.append(tuple(given.index(label) for label in wanted))
        return cls(*positions)

    @property
    def labels(self) -> str:
        if (rank := len(self.lhs) - 2) > len(_DIGITS):
            raise InvalidProblem(f"dim_labels can name at most 10 spatial axes, got {rank}")
        lhs, rhs, out = (
            "".join(label for _, label in sorted(zip(axes, letters + _DIGITS, strict=False)))
            for axes, letters in zip(self, _LETTERS, strict=True)
        )
        return f"{lhs}_{rhs}->{out}"
