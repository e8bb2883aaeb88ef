"""Plain operations on one array, which any array library can apply."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Transpose:
    """Axis i of the result is axis order[i] of the argument, as in numpy.transpose."""

    order: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Reshape:
    """The same elements, in row-major order."""

    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Reverse:
    """Flips the axes that it lists."""

    axes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Pad:
    """Zeros before, after and between each axis's elements, as in jax.lax.pad. Never negative."""

    low: tuple[int, ...]
    high: tuple[int, ...]
    interior: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Slice:
    """Keeps start:stop:step of each axis, as in jax.lax.slice. In bounds, and never empty."""

    start: tuple[int, ...]
    stop: tuple[int, ...]
    step: tuple[int, ...]


Step = Transpose | Reshape | Reverse | Pad | Slice
Steps = tuple[Step, ...]
