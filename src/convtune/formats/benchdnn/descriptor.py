"""One descriptor, such as g32mb1_ic32ih112oc32oh112kh3ph1n"conv2*4", as str2desc reads it."""

import re
from typing import Any

from convtune.errors import Unsupported
from convtune.formats.fitting import Axis, fitted_layer, weight_channels
from convtune.formats.layer import Layer

PAIR = r"(g|mb|[io]c|[iokspd][dhw])([0-9]{1,18})_?"
_PAIR = re.compile(PAIR)
_UNUSED = {"i": 0, "o": 0, "k": 0, "s": 1, "p": 0, "d": 0}
_DEFAULT_BATCH = 2


def read_descriptor(word: str, *, transposed: bool, batch: int, **fields: Any) -> Layer:
    """A `batch` of 0 leaves the descriptor's own."""
    values, name = _pairs(word)
    if missing := [key for key in ("ic", "oc") if not values.get(key)]:
        raise ValueError(f"a descriptor needs {' and '.join(missing)} above 0, got {word[:80]!r}")
    axes = [_axis(values, letter, transposed) for letter in _letters(values)]
    if not (batch := batch or values.get("mb", _DEFAULT_BATCH)):
        raise Unsupported("mb0 leaves nothing to compute")
    groups = values.get("g", 1)
    weight = weight_channels(values["ic"], values["oc"], groups, transposed)
    repeated = re.fullmatch(r"(.*)\*([1-9][0-9]{0,8})", name)
    name, count = (repeated[1], int(repeated[2])) if repeated else (name, 1)
    fields |= {"transposed": transposed, "groups": groups, "count": count}
    return fitted_layer(name, (batch, values["ic"]), weight, axes, **fields)


def _pairs(word: str) -> tuple[dict[str, int], str]:
    values, at = {}, 0
    while pair := _PAIR.match(word, at):
        values[pair[1]], at = int(pair[2]), pair.end()
    if not at or word[at : at + 1] not in ("", "n"):
        raise ValueError(
            "a descriptor is keys with numbers of 0 or more, such as mb2ic3ih8oc4kh3, "
            f"but {word[:80]!r} has {word[at : at + 20]!r}"
        )
    return values, word[at + 1 :].strip('"')


def _letters(values: dict[str, int]) -> str:
    """Whose keys give each spatial axis: h alone is a square, and d alone a cube."""
    used = "".join(
        letter
        for letter in "dhw"
        if any(values.get(key + letter, unused) != unused for key, unused in _UNUSED.items())
    )
    if used not in ("w", "h", "hw", "d", "dhw"):
        raise ValueError(
            f"a descriptor gives the axes w, h, h and w, d, or all three, got {used or 'none'}"
        )
    return {"h": "hh", "d": "ddd"}.get(used, used)


def _axis(values: dict[str, int], letter: str, transposed: bool) -> Axis:
    size, outputs, taps, stride, low, gap = (values.get(k + letter, v) for k, v in _UNUSED.items())
    if not (size and taps and stride):
        raise ValueError(
            f"i{letter}, k{letter} and s{letter} must be above 0, got {size}, {taps} and {stride}"
        )
    reach = (taps - 1) * (gap + 1) + 1
    if not outputs and transposed:
        outputs = (size - 1) * stride + reach - 2 * low
    elif not outputs:
        outputs = _divide(size - reach + 2 * low, stride) + 1
    elif f"p{letter}" not in values:
        wide, narrow = (outputs, size) if transposed else (size, outputs)
        low = _divide((narrow - 1) * stride - wide + reach, 2)
    return Axis(size, taps, stride, gap + 1, low, outputs)


def _divide(number: int, by: int) -> int:
    """Towards zero, as C does."""
    return number // by if number >= 0 else -(-number // by)
