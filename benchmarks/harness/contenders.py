"""Who runs a model in models.py, and how."""

from typing import NamedTuple

from networks import NETWORKS

LAYOUTS = ["channels_first", "channels_last"]


class Contender(NamedTuple):
    """`side` is "pytorch", "benchmark" (cudnn.benchmark=True) or "convtune".

    A `second` one starts after the others, and is there only for its first step.
    """

    model: str
    side: str
    layout: str
    compiled: bool = False
    second: bool = False

    @property
    def is_ours(self) -> bool:
        return self.side == "convtune"

    @property
    def label(self) -> str:
        return f"{self.side} {self.layout}{' compiled' * self.compiled}{' second' * self.second}"

    def __str__(self) -> str:
        return f"{self.model}: {self.label}"


def line_up(model: str, layouts: list[str], compiled: bool, second: bool) -> list[Contender]:
    """PyTorch's own settings always, and first. The others run in `layouts`."""
    possible = LAYOUTS if len(NETWORKS[model].input) > 3 else LAYOUTS[:1]
    chosen = [layout for layout in possible if layout in layouts] or possible
    field = [Contender(model, side, each) for each in possible for side in ("pytorch", "benchmark")]
    field += [Contender(model, "convtune", layout) for layout in chosen]
    for layout in chosen:
        if compiled:
            field += [Contender(model, s, layout, compiled=True) for s in ("benchmark", "convtune")]
        if second:
            field += [Contender(model, s, layout, second=True) for s in ("pytorch", "convtune")]
    return field
