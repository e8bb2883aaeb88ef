"""Pointwise operations on images, and sums over their pixels, as a value that has a text form."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from convtune.core.errors import InvalidProblem

# PyTorch's functions, with the number of their operands. cuda/channelwise.cu has each one too.
FUNCTIONS = {
    **dict.fromkeys(("neg", "abs", "relu", "reciprocal", "sqrt", "rsqrt", "logical_not"), 1),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "maximum", "minimum"), 2),
    **dict.fromkeys(("gt", "ge", "lt", "le", "logical_and", "logical_or"), 2),
    "where": 3,
}
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}

# ("input", position), ("constant", number), or a function or a rounding and the steps it reads.
Step = tuple[Any, ...]


class Result(NamedTuple):
    """A reduction's dtype is float32."""

    step: int
    dtype: str
    reduction: Literal["", "sum", "mean"] = ""


@dataclass(frozen=True)
class Formula:
    """Steps are computed in float32. A sum is over the whole batch, unless it is `by_sample`."""

    ROUNDINGS: ClassVar = ("float16", "bfloat16")

    steps: tuple[Step, ...]
    results: tuple[Result, ...]
    by_sample: bool = False

    @functools.cached_property
    def inputs(self) -> int:
        return sum(step[0] == "input" for step in self.steps)

    @property
    def dtypes(self) -> set[torch.dtype]:
        """Those that it rounds to."""
        names = [step[0] for step in self.steps] + [each.dtype for each in self.results]
        return {DTYPES[name] for name in names if name in DTYPES}

    @functools.cached_property
    def _last_readers(self) -> dict[int, int]:
        last: dict[int, int] = {}
        for index, (name, *given) in enumerate(self.steps):
            if name not in ("input", "constant"):
                last |= dict.fromkeys(given, index)
        return last | {each.step: len(self.steps) for each in self.results}

    def __str__(self) -> str:
        return json.dumps([self.steps, self.results, self.by_sample], separators=(",", ":"))

    def pruned(self) -> "Formula":
        """Without the steps that no result needs."""
        used = {each.step for each in self.results}
        for index, (name, *given) in reversed(list(enumerate(self.steps))):
            if name == "input":
                used.add(index)
            elif name != "constant" and index in used:
                used.update(given)
        places = {index: place for place, index in enumerate(sorted(used))}
        kept = (self.steps[index] for index in places)
        steps = (
            s if s[0] in ("input", "constant") else (s[0], *map(places.get, s[1:])) for s in kept
        )
        results = (each._replace(step=places[each.step]) for each in self.results)
        return Formula(tuple(steps), tuple(results), self.by_sample)

    def evaluate(self, inputs: Sequence[torch.Tensor], wide: torch.dtype) -> list[torch.Tensor]:
        """In tensor operations, with results of the dtype `wide`.

        Each step can be a whole image, so it is dropped after its last reader.
        """
        shape = torch.broadcast_shapes(*(each.shape for each in inputs))
        values: dict[int, torch.Tensor] = {}
        for index, (name, *given) in enumerate(self.steps):
            if name == "input":
                value = inputs[given[0]]
            elif name == "constant":
                value = torch.tensor(given[0], dtype=torch.float64, device="cpu")
                value = inputs[0].new_full((), value.to(wide).item(), dtype=wide)
            elif name in self.ROUNDINGS:
                value = values[given[0]].to(DTYPES[name])
            elif name == "where":
                value = torch.where(values[given[0]] != 0, values[given[1]], values[given[2]])
            else:
                value = getattr(torch, name)(*[values[i] for i in given])
            values[index] = value.to(wide)
            values = {i: each for i, each in values.items() if self._last_readers.get(i, i) > index}
        axes = [*[0] * (not self.by_sample), *range(2, len(shape))]
        whole = [(values[each.step].expand(shape), each.reduction) for each in self.results]
        return [getattr(image, how)(axes) if how else image for image, how in whole]


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Formula:
    """A formula may come from a saved graph, and parts of it become a kernel's source."""
    try:
        steps, results, by_sample = json.loads(text)
        formula = Formula(
            tuple(map(tuple, steps)), tuple(Result(*each) for each in results), bool(by_sample)
        )
        _check(formula)
    except (ValueError, TypeError) as error:
        raise InvalidProblem(f"{text!r:.60} is no formula: {error}") from None
    return formula


def _check(formula: Formula) -> None:
    def are_before(end: int, *places: object) -> bool:
        return all(type(each) is int and 0 <= each < end for each in places)

    arity = FUNCTIONS | dict.fromkeys((*Formula.ROUNDINGS, "input", "constant"), 1)
    for index, (name, *given) in enumerate(formula.steps):
        if arity.get(name) != len(given):
            raise ValueError(f"step {index} needs a known function and its operands, got {name!r}")
        if name == "constant":
            float(given[0] + 0)
        elif not are_before(formula.inputs if name == "input" else index, *given):
            raise ValueError(f"step {index} can only read what comes before it, got {given}")
    for step, dtype, reduction in formula.results:
        is_known = reduction in ("sum", "mean") if reduction else dtype in DTYPES
        is_known &= dtype == "float32" or not reduction
        if not is_known or not are_before(len(formula.steps), step):
            raise ValueError(f"a result needs a step and a dtype, got {step, dtype, reduction}")
    if not formula.inputs or not formula.results:
        raise ValueError(f"it needs inputs and results, got {formula.inputs} inputs")
