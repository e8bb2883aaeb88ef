"""Random values for a problem's operands."""

import math
import random

import torch

from convtune.backends.base import Extras, Operands
from convtune.epilogue import Factor
from convtune.layouts import memory_of
from convtune.problem import Problem

_INT8_SPREAD = 60  # Of a result, so that a few saturate.


def draw(problem: Problem, operands: Operands, seed: int) -> Extras:
    """Fills the inputs, and returns the extras with their scalars.

    Results are near 1, so that float16 holds them all. In int8, an even seed gives small values
    and scales in tenths, so that many results are ties; an odd one gives the whole range.
    """
    generator = torch.Generator(problem.device).manual_seed(seed)
    rng, length = random.Random(seed), problem.reduction_length
    a, b, _, bias, (side, scale, side_scale) = operands
    is_int8, typical = problem.dtype == torch.int8, 1.0
    has_ties = is_int8 and seed % 2 == 0

    def fill(tensor: torch.Tensor, reach: float) -> None:
        if tensor.dtype == torch.int8:
            memory_of(tensor).random_(-int(reach), min(int(reach) + 1, 128), generator=generator)
        else:
            memory_of(tensor).uniform_(-reach, reach, generator=generator)

    def factor(given: torch.Tensor | float, kind: Factor, size: float) -> torch.Tensor | float:
        if kind in ("zero", "one"):
            return 1.0
        count = len(given) if isinstance(given, torch.Tensor) else 1
        sizes = (
            rng.choice((1, 3)) / 10 if has_ties else rng.uniform(0.5, 1) * size
            for _ in range(count)
        )
        values = torch.tensor(
            [rng.choice((-1, 1)) * each for each in sizes], dtype=torch.float32, device="cpu"
        )
        return given.copy_(values) if isinstance(given, torch.Tensor) else values.item()

    reach = math.sqrt(3) * length**-0.25
    if is_int8:
        reach = max(reach * math.sqrt(5 * _INT8_SPREAD), 1) if has_ties else 128
        typical = _INT8_SPREAD / (math.sqrt(length) * reach**2 / 3)
    fill(a, reach)
    fill(b, reach)
    if bias is not None and problem.direction != "backward_filter":
        fill(bias, _INT8_SPREAD / 2 if is_int8 else 1.0)
        if has_ties:
            bias.mul_(10).round_().div_(10)
    if side is not None:
        fill(side, 128 if is_int8 else 1.0)
    epilogue = problem.epilogue
    if epilogue.activation == "relu6" and bias is not None:
        bias[::2] += 5  # Or nothing would reach the upper bound.
    return Extras(
        side,
        factor(scale, epilogue.scale, typical),
        factor(side_scale, epilogue.side_scale, 0.5 if is_int8 else 1.0),
    )
