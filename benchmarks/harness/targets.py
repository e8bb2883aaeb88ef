"""The sides of a generative model as ratios to eager and to the peer, against the targets."""

from networks import GENERATIVE

from harness.kinds import KINDS
from harness.sides import Side

_MOST_DISTANCE = 1.2
_RATIOS = ["over_peer", "over_eager", "distance_ratio", "memory", "call_memory"]
_OF_EAGER = {"distance_ratio": "distance", "memory": "peak_bytes", "call_memory": "call_bytes"}


def ratios(side: Side, results: dict[Side, dict]) -> dict[str, object]:
    """A ratio whose other side is absent is left out, and its target counts as missed."""
    row, eager = results[side], results.get(Side(side.model, "eager"), {})
    found = {name: row[key] / eager[key] for name, key in _OF_EAGER.items() if eager.get(key)}
    if eager:
        found["over_eager"] = eager["seconds"] / row["seconds"]
    if peers := [each["seconds"] for other, each in results.items() if other.side == "peer"]:
        found["over_peer"] = min(peers) / row["seconds"]
    if side.side not in ("backend", "optimize"):
        return found
    met = {
        name: name in found and (found[name] >= bar if "over" in name else found[name] <= bar)
        for name, bar in _targets(side.model).items()
    }
    return found | {"met": met}


def table(model: str, results: dict[Side, dict]) -> str:
    def line(label: str, cells: list[str], verdict: str = "") -> str:
        return f"{label:<24}{''.join(f'{cell:>9}' for cell in cells)}  {verdict}".rstrip()

    titles = [
        "ms",
        "conv",
        "matmul",
        "pointw",
        "copies",
        "MiB",
        "first_s",
        "x_peer",
        "x_eager",
        "dist",
        "mem",
        "mem_call",
    ]
    lines = [line(model, titles)]
    for side, row in results.items():
        found = ratios(side, results)
        figures = [row["seconds"] * 1e3, *map(row.get("device_ms", {}).get, KINDS)]
        figures += [row["peak_bytes"] >> 20, row["first_result_seconds"], *map(found.get, _RATIOS)]
        missed = [name for name, is_met in found.get("met", {}).items() if not is_met]
        verdict = f"MISSES {' '.join(missed)}" if missed else "meets all" * ("met" in found)
        lines.append(line(f"{side.side} {side.layout}", list(map(_cell, figures)), verdict))
    bars = [_cell(_targets(model).get(name)) for name in _RATIOS]
    return "\n".join([*lines, line("target", [""] * (len(titles) - len(bars)) + bars)])


def _targets(model: str) -> dict[str, float]:
    return GENERATIVE[model].targets | {"distance_ratio": _MOST_DISTANCE}


def _cell(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.2f}" if isinstance(figure, float) else str(figure)
