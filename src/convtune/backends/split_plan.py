"""Any fusion, in tensor operations around a plan for the plain convolution."""

import torch

from convtune.backends.base import Operands, Plan
from convtune.core.fusion import ACTIVATIONS, PLAIN
from convtune.core.layouts import MAX_ALIGNMENT
from convtune.core.problem import Problem


def plain_problem(problem: Problem) -> Problem:
    """The bias stays in it unless an epilogue has to come first."""
    if problem.vectored:
        problem = problem.without_vectors()
    dtype = problem.dtype
    if dtype == torch.int8:
        dtype = torch.float64  # Which is exact. There is no plain convolution in int8.
    elif dtype == torch.float16 and problem.epilogue.scale != "one":
        dtype = torch.float32  # The sums could overflow before they are scaled.
    a, b = problem.alignment if dtype == problem.dtype else (MAX_ALIGNMENT, MAX_ALIGNMENT)
    alignment = (MAX_ALIGNMENT if problem.has_prologue else a, b)
    bias = problem.bias and not problem.has_epilogue
    return problem.replace(**PLAIN._asdict(), dtype=dtype, bias=bias, alignment=alignment)


def inner_problem(problem: Problem) -> Problem:
    """What `unfused` tunes. Reductions come off alone, so that the rest may stay fused."""
    if problem.has_reductions:
        return problem.replace(reductions=PLAIN.reductions)
    return plain_problem(problem)


def statistics_of(x: torch.Tensor, per_sample: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """In two passes, as a mean of squares cancels when the mean is far above the deviation."""
    axes = [*([] if per_sample else [0]), *range(2, x.dim())]
    estimate = x.mean(axes, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    variance, rest = torch.var_mean(x - estimate, axes, correction=0)
    return estimate.reshape(rest.shape) + rest, variance


def fill_statistics(problem: Problem, operands: Operands) -> None:
    mean, variance = statistics_of(operands.out, problem.reductions.statistics == "sample")
    operands.extras["mean"].copy_(mean)
    operands.extras["variance"].copy_(variance)


class SplitPlan(Plan):
    """`inner` runs the plain problem."""

    def __init__(self, problem: Problem, inner: Plan) -> None:
        self.problem = problem
        self._plain = plain_problem(problem)
        self._inner = inner
        self._wide = torch.promote_types(problem.dtype, torch.float32)

    def run(self, operands: Operands) -> Operands:
        plain, out = self._plain, operands.out
        is_widened = plain.dtype != self.problem.dtype
        a = self.prologue(operands) if self.problem.has_prologue else operands.a
        if is_widened and not self._inner.allocates_result:
            out = plain.empty(out.shape)
        bias = operands.bias if plain.bias else None
        sums = self._inner.run(Operands(a.to(plain.dtype), operands.b.to(plain.dtype), out, bias))
        del a
        # PyTorch allocates its own results, which are then finished where they lie.
        done = operands if is_widened else operands._replace(out=sums.out)
        self.finish(sums.out, done)
        return done._replace(bias=sums.bias) if plain.bias else done

    def prologue(self, operands: Operands) -> torch.Tensor:
        prologue, extras = self.problem.prologue, operands.extras
        x = operands.a.to(self._wide, copy=True)
        if prologue.affine != "none":
            x.mul_(self._spread(extras["source_scale"])).add_(self._spread(extras["source_shift"]))
        x = ACTIVATIONS[prologue.activation].tensor(x, prologue.negative_slope, True)
        return x.to(self.problem.dtype)

    def finish(self, sums: torch.Tensor, operands: Operands) -> None:
        """Fills the results. `sums` may be `operands.out`, and is overwritten."""
        if self.problem.has_epilogue:
            operands.out.copy_(self._epilogue(sums, operands))
        if self.problem.has_reductions:
            fill_statistics(self.problem, operands)

    def _epilogue(self, sums: torch.Tensor, operands: Operands) -> torch.Tensor:
        """Each operation rounds by itself, which int8 relies on."""
        epilogue, extras = self.problem.epilogue, operands.extras
        is_int8 = self.problem.dtype == torch.int8
        x = (sums.round_() if is_int8 else sums).to(self._wide)
        if epilogue.scale != "one":
            x.mul_(self._spread(extras["scale"]))
        if epilogue.side_scale == "one":
            x.add_(extras["side"])
        elif epilogue.has_side_input:
            x.add_(extras["side"].to(x.dtype) * self._spread(extras["side_scale"]))
        if operands.bias is not None:
            x.add_(self._spread(operands.bias))
        x = ACTIVATIONS[epilogue.activation].tensor(x, epilogue.negative_slope, True)
        return x.nan_to_num_(-128).round_().clamp_(-128, 127) if is_int8 else x

    def _spread(self, value: torch.Tensor | float) -> torch.Tensor | float:
        """Entries by channel, or by sample and channel, shaped to broadcast over space."""
        if not isinstance(value, torch.Tensor):
            return value
        return value.view(*value.shape, *[1] * self.problem.rank)
