"""Computes the sizes that torch.export writes as SymPy's srepr, without running the text."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from convtune.errors import Unsupported

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, power: Fraction(base) ** _small(power),
    "PowByNatural": lambda base, power: base ** _small(power),
    "Max": max,
    "Min": min,
    "Float": lambda text: float(text),
    "Rational": Fraction,
    "CeilDiv": lambda a, b: -(-a // b),
    "RoundToInt": round,
    "TruncToInt": math.trunc,
    **dict.fromkeys(("Integer", "ToFloat", "Identity"), operator.pos),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
}
_MOST_POWER = 8


def symbol_of(expression: str) -> str | None:
    """The name, if the expression is a lone symbol."""
    match = re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", expression)
    return match[1] if match else None


def evaluate(expression: str, values: Mapping[str, int]) -> int:
    def value(node: ast.expr) -> Any:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return ast.literal_eval(node)
        function = values.__getitem__ if node.func.id == "Symbol" else _FUNCTIONS[node.func.id]
        arguments = list(map(value, node.args))
        if node.func.id not in ("Symbol", "Float") and any(
            not isinstance(each, int | float | Fraction) for each in arguments
        ):
            raise TypeError
        return function(*arguments)

    try:
        return int(value(ast.parse(expression, mode="eval").body))
    except (KeyError, SyntaxError, TypeError, ValueError, ArithmeticError):
        raise Unsupported(f"a size cannot be computed from the inputs: {expression[:80]}") from None


def _small(power: int) -> int:
    if abs(power) > _MOST_POWER:
        raise OverflowError
    return power
