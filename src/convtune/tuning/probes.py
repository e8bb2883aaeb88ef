"""What one run on finite data cannot show: where a NaN goes, and whether the bits repeat."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator

import torch

from convtune.backends.base import Operands
from convtune.layouts import memory_of
from convtune.problem import Axis, Problem

Run = Callable[[Operands], Operands]

_REPEATS = 3


@contextlib.contextmanager
def as_nan(part: torch.Tensor) -> Iterator[None]:
    kept = part.clone()
    part.fill_(math.nan)
    try:
        yield
    finally:
        part.copy_(kept)


def leaks_between_samples(problem: Problem, operands: Operands, run: Run) -> bool:
    count = problem.input[0]
    if count == 1 or problem.direction == "backward_filter" or problem.dtype == torch.int8:
        return False
    # One in the middle has a neighbour on either side.
    for sample in (0, 1) if count == 2 else (count // 2,):
        with as_nan(operands.a[sample]):
            out = run(operands).out
        out[sample] = 0
        if not torch.linalg.vector_norm(out, math.inf).isfinite():
            return True
    return False


def spreads_nan(problem: Problem, operands: Operands, run: Run) -> bool:
    """Whether a NaN in the middle of the first sample reaches a result that does not sum it."""
    if problem.dtype == torch.int8:
        return False
    place = [size // 2 for size in operands.a.shape[2:]]
    with as_nan(operands.a[(0, 0, *place)]):
        out = run(operands).out
    if problem.direction == "backward_filter":
        out[: len(out) // problem.groups, 0] = 0
    else:
        is_forward = problem.direction == "forward"
        reached = [_reached(*each, is_forward) for each in zip(problem.axes, place, strict=True)]
        window = torch.tensor([*itertools.product(*reached)], dtype=torch.int64, device=out.device)
        first_group = out[0, : out.shape[1] // problem.groups]
        first_group.movedim(0, -1)[window.view(-1, problem.rank).unbind(1)] = 0
    return not torch.linalg.vector_norm(out, math.inf).isfinite()


def varies(operands: Operands, run: Run) -> bool:
    def bits() -> list[torch.Tensor]:
        results = (each for each in run(operands)[2:4] if isinstance(each, torch.Tensor))
        return [memory_of(each).view(torch.uint8) for each in results]

    first = [each.clone() for each in bits()]
    return not all(all(map(torch.equal, first, bits())) for _ in range(_REPEATS))


def _reached(axis: Axis, place: int, is_forward: bool) -> list[int]:
    shifts = [tap * axis.dilation - axis.low for tap in range(axis.taps)]
    if not is_forward:
        return [p for shift in shifts if 0 <= (p := place * axis.stride + shift) < axis.size]
    steps = (divmod(place - shift, axis.stride) for shift in shifts)
    return [p for p, rest in steps if not rest and 0 <= p < axis.outputs]
