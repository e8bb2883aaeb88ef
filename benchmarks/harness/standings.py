"""One model's figures, from what its contenders measured."""

import math

from harness.agreement import worst_difference
from harness.contenders import LAYOUTS, Contender
from harness.output import mebibytes

Results = dict[Contender, dict]


def fastest(
    results: Results, ours: bool, compiled: bool = False, layout: str | None = None
) -> Contender | None:
    field = [
        each
        for each, result in results.items()
        if "seconds" in result
        and (each.is_ours, each.compiled) == (ours, compiled)
        and layout in (None, each.layout)
    ]
    return min(field, key=lambda each: results[each]["seconds"], default=None)


def figures_of(contender: Contender, results: Results) -> dict[str, object]:
    """Results and memory are compared in one layout, since dropout's masks depend on it."""
    figures = {key: value for key, value in results[contender].items() if key != "trace"}
    trace = results[contender]["trace"]
    if len(trace[0]) == 1:
        figures["losses"] = [loss for (loss,) in trace]
    if peer := fastest(results, ours=False):
        figures["speedup"] = results[peer]["seconds"] / figures["seconds"]
    plain = contender._replace(side="benchmark" if contender.compiled else "pytorch")
    if plain in results and plain != contender:
        figures["difference"] = worst_difference(trace, results[plain]["trace"])
    tuner = results.get(contender._replace(side="benchmark"), {})
    if contender.is_ours and tuner.get("peak_bytes"):
        figures["memory_ratio"] = figures["peak_bytes"] / tuner["peak_bytes"]
    return figures


def describe(contender: Contender, figures: dict) -> str:
    spread = (max(figures["rounds"]) - min(figures["rounds"])) / figures["seconds"]
    text = (
        f"  {contender.label:33} {figures['seconds'] * 1e3:8.2f} ms (spread {spread:3.0%}) "
        f"{figures.get('speedup', math.nan):5.2f}x, peak {mebibytes(figures['peak_bytes'])}"
    )
    if "memory_ratio" in figures:
        text += f" ({figures['memory_ratio']:.3f}x cudnn.benchmark's)"
    if "difference" in figures:
        text += f", results within {figures['difference']:.1e}"
    if figures.get("late_trials"):
        text += f", {figures['late_trials']} TRIALS WHILE TIMED"
    return text


def savings(results: Results, layout: str | None) -> dict[str, float] | None:
    """Seconds a step that convtune saves, eager and compiled. None means each side's best."""
    saved = {}
    for mode, compiled in (("eager", False), ("compiled", True)):
        peer, ours = (fastest(results, side, compiled, layout) for side in (False, True))
        if peer is None or ours is None:
            return None
        saved[mode] = results[peer]["seconds"] - results[ours]["seconds"]
    return saved | {"ratio": saved["compiled"] / saved["eager"] if saved["eager"] > 0 else math.nan}


def verdict(model: str, results: Results, field: list[Contender]) -> tuple[str, dict] | None:
    peer, ours = fastest(results, ours=False), fastest(results, ours=True)
    if peer is None or ours is None:
        return None
    theirs, own = results[peer]["seconds"], results[ours]["seconds"]
    peers = [each for each in field if not (each.is_ours or each.compiled or each.second)]
    missing = [each.label for each in peers if each not in results]
    text = (
        f"{model}: {theirs / own:.3f}x. {ours.label} {own * 1e3:.2f} ms, "
        f"{peer.label} {theirs * 1e3:.2f} ms"
    )
    if missing:
        text += f", WITHOUT {' and '.join(missing)}"
    saved = {each or "best": s for each in (*LAYOUTS, None) if (s := savings(results, each))}
    for layout, each in saved.items():
        text += (
            f"\n        {layout}: saves {each['compiled'] * 1e3:.2f} ms compiled, "
            f"{each['eager'] * 1e3:.2f} ms eager ({each['ratio']:.0%})"
        )
    sides = {"peer": peer.label, "convtune": ours.label, "missing_peers": missing}
    return text, {"speedup": theirs / own, "saved": saved} | sides
