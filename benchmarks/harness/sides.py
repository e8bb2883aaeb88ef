"""The ways in which models.py runs a generative model."""

from argparse import Namespace
from typing import NamedTuple

from networks import GENERATIVE

from harness.contenders import LAYOUTS

SIDES = ["eager", "peer", "backend", "enable", "optimize"]
STARTS = ["cold", "second"]
_PYTORCH = ("float32", "eager", "peer")


class Side(NamedTuple):
    """Beside SIDES and STARTS, `side` names the float32 reference and two more uses of optimize.

    "before" imports another source tree, and "direct" is optimized at the unseen resolution.
    """

    model: str
    side: str
    layout: str = LAYOUTS[0]

    @property
    def is_ours(self) -> bool:
        return self.side not in _PYTORCH

    @property
    def is_optimized(self) -> bool:
        return self.side in ("optimize", "before", "direct", *STARTS)

    def __str__(self) -> str:
        return f"{self.model}: {self.side} {self.layout}"


def sides_of(model: str, options: Namespace) -> list[Side]:
    possible = LAYOUTS if len(GENERATIVE[model].inputs[0]) > 3 else LAYOUTS[:1]
    layouts = {
        "peer": [each for each in possible if each in options.layouts] or possible,
        "backend": possible[-1:],
        "optimize": options.optimize_layouts,
        "before": options.optimize_layouts,
    }
    names = ["float32", *options.sides, *["before"] * bool(options.before)]
    sides = [Side(model, name, each) for name in names for each in layouts.get(name, LAYOUTS[:1])]
    if model == "kl_decoder":
        names = [*options.starts, *["direct"] * ("second" in options.starts)]
        sides += [Side(model, name, options.optimize_layouts[0]) for name in names]
    return sides
