"""Two profiles side by side, as text."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

Rows = list[dict]

_MOST = {"operators": 14, "layers": 30, "kernels": 16}
_NOISE = re.compile(r"void |at::native::|at::|\(anonymous namespace\)::|c10::|std::|cudnn::|aten::")


def profile_page(title: str, peer: Rows, ours: Rows) -> str:
    def operator(row: dict) -> str:
        return _short(row["operator"], 70)

    def layer(row: dict) -> str:
        direction = "backward" if row["operator"].endswith("backward") else "forward "
        direction = direction if row["operator"].startswith("aten::") else row["operator"]
        return row["layer"] and f"{direction} {row['layer']}"

    def kernels_of(name: str) -> str:
        times = _sums((row for row in ours if layer(row) == name), lambda row: row["kernel"])
        return "  <- " + ", ".join(f"{_short(k, 36)} {t:.0f}" for k, t in times.most_common(3))

    lines = [f"== {title}", "Microseconds of one step: the peer's, then convtune's."]
    lines += _table(peer, ours, lambda row: "all convolutions" if row["layer"] else "all else", 2)
    lines += ["By operator", *_table(peer, ours, operator, _MOST["operators"])]
    lines += ["By convolution, with convtune's longest kernels"]
    lines += _table(peer, ours, layer, _MOST["layers"], kernels_of)
    for side, rows in (("The peer's", peer), ("convtune's", ours)):
        lines += top_kernels(side, rows, _MOST["kernels"])
    return "\n".join(lines) + "\n\n"


def top_kernels(whose: str, rows: Rows, most: int) -> list[str]:
    times, calls = (_sums(rows, lambda r: r["kernel"], of) for of in ("microseconds", "calls"))
    lines = [f"{whose} kernels: {times.total():.0f} us in {calls.total()} launches"]
    for name, time in times.most_common(most):
        lines.append(f"{time:9.0f} {calls[name]:5}x  {_short(name, 130)}")
    return lines


def _table(
    peer: Rows,
    ours: Rows,
    key: Callable[[dict], str],
    most: int,
    note: Callable[[str], str] = lambda _: "",
) -> list[str]:
    """What costs convtune most comes first."""
    before, after = _sums(peer, key), _sums(ours, key)
    names = sorted({*before, *after} - {""}, key=lambda name: (-after[name], -before[name]))
    lines = [f"{before[name]:9.0f} {after[name]:9.0f}  {name}{note(name)}" for name in names[:most]]
    if rest := names[most:]:
        sums = (f"{sum(times[name] for name in rest):9.0f}" for times in (before, after))
        lines.append(f"{' '.join(sums)}  {len(rest)} more")
    return lines


def _sums(rows: Iterable[dict], key: Callable[[dict], str], of: str = "microseconds") -> Counter:
    sums = Counter()
    for row in rows:
        sums[key(row)] += row[of]
    return sums


def _short(name: str, length: int) -> str:
    return _NOISE.sub("", name)[:length]
