"""The ways in which models.py runs a model."""

from argparse import Namespace
from typing import NamedTuple

from networks import GENERATIVE, NETWORKS

LAYOUTS = ["channels_first", "channels_last"]
EAGER = ("default", "eager")
ENABLED = ("enable", "enable_compiled")
SIDES = [*EAGER, "peer", *ENABLED, "backend", "optimize"]


class Side(NamedTuple):
    """Beside SIDES, `side` names the float32 reference and two more uses of optimize.

    "before" imports another source tree, and "direct" is optimized at the unseen resolution.
    A `second` side is a later process, which finds the first one's store and compiler cache.
    """

    model: str
    side: str
    layout: str = LAYOUTS[0]
    second: bool = False

    @property
    def is_ours(self) -> bool:
        return self.side not in ("float32", *EAGER, "peer")

    @property
    def is_compiled(self) -> bool:
        return self.side in ("peer", "enable_compiled", "backend")

    @property
    def is_optimized(self) -> bool:
        return self.side in ("optimize", "before", "direct")

    @property
    def label(self) -> str:
        return f"{self.side} {self.layout}{', second process' * self.second}"

    def __str__(self) -> str:
        return f"{self.model}: {self.label}"


def sides_of(model: str, options: Namespace) -> list[Side]:
    """The reference, and then each of --sides in its layouts."""
    possible = LAYOUTS if len(NETWORKS[model].inputs[0]) > 3 else LAYOUTS[:1]

    def among(wanted: list[str]) -> list[str]:
        return [each for each in possible if each in wanted] or possible

    usual = {"peer": among(options.layouts), "backend": possible[-1:]}
    usual |= dict.fromkeys(("optimize", "before"), options.optimize_layouts)
    if model not in GENERATIVE:
        usual |= dict.fromkeys(EAGER, possible) | dict.fromkeys(ENABLED, among(options.layouts))
    sides = []
    for text in ["float32", *options.sides, *["before"] * bool(options.before)]:
        name, _, layout = text.partition(":")
        layouts = among([layout]) if layout else usual.get(name, LAYOUTS[:1])
        sides += [Side(model, name, each) for each in layouts]
    return list(dict.fromkeys(sides))


def fastest(results: dict[Side, dict], *names: str) -> Side | None:
    sides = [side for side in results if side.side in names]
    return min(sides, key=lambda side: results[side]["seconds"], default=None)
