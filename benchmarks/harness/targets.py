"""One model's sides as ratios to eager and to the peer, against the targets."""

from argparse import Namespace

from networks import GENERATIVE, NETWORKS

from harness.agreement import worst_difference
from harness.kinds import KINDS
from harness.sides import EAGER, Side, fastest

_MOST_DISTANCE = 1.2
_MOST_COLD_START = 2.0
_HIGHER_IS_BETTER = ("over_peer", "over_eager", "per_second")
_OF_EAGER = {"distance_ratio": "distance", "memory": "peak_bytes", "call_memory": "call_bytes"}
_OF_PEER = {"memory_over_peer": "peak_bytes", "ready_over_peer": "ready_seconds"}
_COLUMNS = {
    "ms": "ms",
    "spread": "spread",
    "per_second": "per_s",
    **dict(zip(KINDS, ("conv", "matmul", "pointw", "copies"), strict=True)),
    "mebibytes": "MiB",
    "ready_seconds": "ready_s",
    "over_peer": "x_peer",
    "over_eager": "x_eager",
    "distance_ratio": "dist",
    "memory": "mem",
    "call_memory": "mem_call",
    "memory_over_peer": "mem_peer",
    "ready_over_peer": "rdy_peer",
}
# Beyond this distance, eager's own result is mostly rounding, and a ratio to it shows nothing.
_MOST_OWN_DISTANCE = 0.5


class Standing:
    """Eager and the peer each stand for the fastest of their sides. `missing` ones failed."""

    def __init__(
        self, model: str, results: dict[Side, dict], missing: list[Side], options: Namespace
    ) -> None:
        self._results, self._missing = results, missing
        self._eager = results.get(fastest(results, *EAGER), {})
        self._peer = results.get(fastest(results, "peer"), {})
        self._targets = {"distance_ratio": _MOST_DISTANCE}
        if options.trains or model in GENERATIVE:
            self._targets |= NETWORKS[model].targets
        if options.trains:
            self._targets["memory_over_peer"] = 1.0
            if "cold" in options.starts:
                self._targets["ready_over_peer"] = _MOST_COLD_START

    def ratios(self, side: Side) -> dict[str, object]:
        """A ratio whose other side is absent is left out, and its target counts as missed."""
        row, eager, peer = self._results[side], self._eager, self._peer
        found = {"per_second": row["batch"] / row["seconds"]}
        for title, other, keys in (("eager", eager, _OF_EAGER), ("peer", peer, _OF_PEER)):
            found |= {f"over_{title}": other["seconds"] / row["seconds"]} if other else {}
            found |= {name: row[key] / other[key] for name, key in keys.items() if other.get(key)}
        if eager.get("distance", 0) > _MOST_OWN_DISTANCE:
            del found["distance_ratio"]
        if "losses" in eager:
            found["loss_difference"] = worst_difference(row["losses"], eager["losses"])
        if side.side not in ("backend", "optimize"):
            return found
        met = {
            name: name in found
            and (found[name] >= bar if name in _HIGHER_IS_BETTER else found[name] <= bar)
            for name, bar in self._targets.items()
        }
        return found | {"met": met}

    def table(self, title: str) -> str:
        rows = {side: self._figures(side) for side in self._results}
        shown = [key for key in _COLUMNS if any(key in row for row in rows.values())]

        def line(label: str, cells: list[str], notes: str = "") -> str:
            return f"{label:<31}{''.join(f'{cell:>9}' for cell in cells)}  {notes}".rstrip()

        lines = [line(title, [_COLUMNS[key] for key in shown])]
        for side, row in rows.items():
            lines.append(line(side.label, [_cell(row.get(key)) for key in shown], _notes(row)))
        if any("met" in row for row in rows.values()):
            bars = [_cell(self._targets[key]) if key in self._targets else "" for key in shown]
            lines.append(line("target", bars))
        if self._eager:
            lines.append(f"eager is {self._eager['distance']:.4f} from float32")
        if apart := [row["loss_difference"] for row in rows.values() if "loss_difference" in row]:
            lines[-1] += f"; all losses are within {max(apart):.2%} of its own"
        if self._missing:
            lines.append(f"WITHOUT {' and '.join(side.label for side in self._missing)}")
        return "\n".join(lines)

    def _figures(self, side: Side) -> dict[str, object]:
        row = self._results[side]
        figures = row | row.get("device_ms", {}) | self.ratios(side)
        return figures | {
            "ms": row["seconds"] * 1e3,
            "spread": f"{(max(row['rounds']) - min(row['rounds'])) / row['seconds']:.0%}",
            "mebibytes": row["peak_bytes"] >> 20,
        }


def _notes(row: dict) -> str:
    missed = [name for name, is_met in row.get("met", {}).items() if not is_met]
    verdict = f"MISSES {' '.join(missed)}" if missed else "meets all" * ("met" in row)
    late = f"{row['late_trials']} TRIALS WHILE TIMED" if row.get("late_trials") else ""
    return ", ".join(filter(None, [verdict, late]))


def _cell(figure: object) -> str:
    if isinstance(figure, float):
        return f"{figure:.{0 if figure >= 1000 else 2}f}"
    return "-" if figure is None else str(figure)
