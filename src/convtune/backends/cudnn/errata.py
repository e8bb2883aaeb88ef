"""The engines that must not run: those with known faults, and those of the user's errata file.

The file is that of NVIDIA's cuDNN front end, which PyTorch reads too. As there, a rule holds
whatever `input_shape`, `filter_shape` or `arch` it names.
"""

import functools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convtune.backends import cublas
from convtune.backends.cudnn import library
from convtune.backends.cudnn.graph import Choice
from convtune.core.problem import Problem

VARIABLE = "CUDNN_ERRATA_JSON_FILE"
_OPERATIONS = {
    "forward": "ConvFwd",
    "backward_input": "ConvBwdData",
    "backward_filter": "ConvBwdFilter",
}
_NOT_FIXED = -1


@dataclass(frozen=True)
class Rule:
    """It holds from cuDNN version `start` up to, and without, `end`. Knobs look like "k2=3"."""

    operation: str
    engine: int
    start: int = 0
    end: int = _NOT_FIXED
    knobs: tuple[str, ...] = ()
    origin: str = "PyTorch refuses"
    is_from_file: bool = False

    def forbids(self, choice: Choice) -> bool:
        spelled = "".join(f"_k{knob}={value}" for knob, value in choice.knobs)
        return choice.engine == self.engine and all(knob in spelled for knob in self.knobs)


# As in PyTorch 2.14's aten/src/ATen/native/cudnn/Conv_v8.cpp.
_EVERYWHERE = (Rule("ConvFwd", 5, 92301, 92400),)  # Not deterministic, and does not say so.
_IN_3D = (Rule("ConvFwd", 23, 90800, 91500), Rule("ConvBwdData", 23))  # Wrong results.
_CALLING_CUBLAS = (
    Rule("ConvFwd", 58, 92300),
    Rule("ConvBwdData", 63, 92300),
    Rule("ConvBwdFilter", 63, 92300),
)
# Wrong results in cuDNN 9.19. PyTorch never meets them, as it pads both sides alike.
_UNEVENLY_PADDED = tuple(
    Rule(operation, engine, origin="uneven padding breaks")
    for operation, engines in {"ConvBwdData": [50], "ConvBwdFilter": [1, 18, 20]}.items()
    for engine in engines
)


def rules_for(problem: Problem, adds_bias: bool = False) -> list[Rule]:
    """Those in force for this problem's graph. Ask `file_fault` first."""
    rules = [*_EVERYWHERE, *_user_rules()]
    if problem.rank > 2:
        rules += _IN_3D
    if not problem.evenly_padded:
        rules += _UNEVENLY_PADDED
    if cublas.known_fault(problem.device):
        rules += _CALLING_CUBLAS
    convolution, version = _OPERATIONS[problem.direction], library.version() or 0

    def is_for_this_graph(rule: Rule) -> bool:
        # A fused graph has engines of its own. Releases of the front end spell its steps
        # differently, so a rule for one fused graph holds for all of them.
        first, _, steps = rule.operation.partition("_")
        return first == convolution and bool(steps) == (problem.is_fused or adds_bias)

    return [
        rule
        for rule in filter(is_for_this_graph, rules)
        if rule.start <= version and (rule.end < 0 or version < rule.end)
    ]


def objection(problem: Problem, choice: Choice, adds_bias: bool = False) -> str | None:
    for rule in rules_for(problem, adds_bias):
        if rule.forbids(choice):
            return f"{rule.origin} engine {rule.engine} of {rule.operation} here"
    return None


def file_fault() -> str | None:
    """Why the user's file cannot be read. It may then forbid any engine, so none may run."""
    try:
        _user_rules()
    except (OSError, ValueError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        return f"{VARIABLE}={os.environ[VARIABLE]} cannot be read: {reason}"
    return None


def _user_rules() -> Sequence[Rule]:
    path = os.environ.get(VARIABLE)
    return _read(path) if path else ()


@functools.cache
def _read(path: str) -> Sequence[Rule]:
    """Once a process, as in PyTorch."""
    try:
        document = json.loads(Path(path).read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or not isinstance(document.get("rules"), list):
        raise ValueError('it must be an object with a list of "rules"')
    return tuple(_parsed(document["rules"]))


def _parsed(entries: list[Any]) -> Iterator[Rule]:
    for number, entry in enumerate(entries, 1):
        try:
            yield _rule(entry)
        except ValueError as error:
            raise ValueError(f"in rule {number}, {error}") from None


def _rule(entry: Any) -> Rule:
    if not isinstance(entry, dict):
        raise ValueError(f'there must be an "operation" and an "engine", got {entry!r:.60}')

    def whole(name: str, default: int | None = None) -> int:
        value = entry.get(name, default)
        if not (type(value) is int or (type(value) is float and value.is_integer())):
            raise ValueError(f'"{name}" must be a whole number, got {value!r:.60}')
        return int(value)

    if not isinstance(operation := entry.get("operation"), str):
        raise ValueError(f'"operation" must be a name such as "ConvFwd", got {operation!r:.60}')
    given = entry.get("knob") or []
    knobs = given if isinstance(given, list) else [given]
    if not all(isinstance(knob, str) for knob in knobs):
        raise ValueError(f'"knob" must be a list such as ["k2=3"], got {given!r:.60}')
    start, end = whole("cudnn_version_start", 0), whole("cudnn_version_end", _NOT_FIXED)
    return Rule(
        operation.strip(),
        whole("engine"),
        start,
        end,
        tuple(knobs),
        f"{VARIABLE} forbids",
        is_from_file=True,
    )
