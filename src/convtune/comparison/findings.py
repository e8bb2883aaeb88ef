"""From the two sides' measurements to the verdict, the costliest layers, and what to try next."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from convtune.comparison.profile import Geometry, Profile, Work
from convtune.comparison.result import Comparison, LayerCost, Leftover, Times, first_of
from convtune.comparison.side import Side
from convtune.comparison.survey import Layer

_WORTH_A_ROW = 0.01  # Shares of a step.
_WORTH_ADVICE = 0.2
_FEW_CONVOLUTIONS = 0.1
_WORTH_ANOTHER_LOOK = 1.05  # A ratio of medians.
# These copy a channels-last image to channels-first. Beyond this share of the layers' time, that
# costs about as much as the layers gain.
_COPYING_NORMS, _MOST_COPYING = ("aten::instance_norm", "aten::group_norm"), 0.25


def conclude(before: Side, after: Side, method: str) -> Comparison:
    old, new = Times(tuple(before.samples)), Times(tuple(after.samples))
    was, is_now = before.profile.fitted_to(old.median), after.profile.fitted_to(new.median)
    speedup = old.median / new.median
    # A difference that convtune cannot have caused is noise too, however steady it was.
    could_gain = after.winners - {"pytorch"} or is_now.calls_convtune
    is_possible = could_gain if speedup > 1 else after.winners
    is_promising = bool(could_gain) and speedup >= _WORTH_ANOTHER_LOOK
    if not (is_possible and old.differs_from(new)) or was.calls_convtune:
        speedup = 1.0
    if after.winners:
        advice = list(_advice(speedup, is_promising, was, is_now, before.layers))
    elif any(layer.refusal is None for layer in before.layers.values()):
        advice = ["Compare in mode 'tune': convtune had no decision for any of these layers."]
    else:
        advice = ["Nothing: convtune was given no convolution that it can tune."]
    return Comparison(
        speedup,
        before.device,
        method,
        old,
        new,
        after.tuned,
        after.tuning_seconds,
        was.shares,
        is_now.shares,
        _layer_costs(was, is_now, before.layers),
        _bypassed(is_now, before.layers),
        _unfused(is_now) if after.winners else [],
        advice,
        list(_notes(before, after)),
    )


def _layer_costs(
    before: Profile, after: Profile, surveyed: Mapping[Geometry, Layer]
) -> list[LayerCost]:
    """A layer whose input was another in the survey has changing sizes, which share a row."""
    names = defaultdict[Geometry, list[str]](list)
    for geometry, layer in surveyed.items():
        names[geometry] += layer.names
        names[geometry._replace(input=())] += layer.names

    def row_of(geometry: Geometry) -> Geometry:
        any_size = geometry._replace(input=())
        return any_size if geometry not in surveyed and any_size in names else geometry

    counts, old, new = (defaultdict[Geometry, float](float) for _ in range(3))
    for geometry, calls in before.forward_calls.items():
        counts[row_of(geometry)] += calls
    for work, seconds in before.seconds.items():
        if work.readings:
            old[row_of(work.readings[0])] += seconds
    for work, seconds in after.seconds.items():
        if row := next((row for row in map(row_of, work.readings) if row in old), None):
            new[row] += seconds
    return [
        LayerCost(
            tuple(dict.fromkeys(names[row])), _shape(row), counts[row], old[row], new.get(row)
        )
        for row in sorted(old, key=old.__getitem__, reverse=True)
    ]


def _shape(geometry: Geometry) -> str:
    def sizes(values: tuple[int, ...]) -> str:
        return "x".join(map(str, values))

    words = [f"{sizes(geometry.input) or 'changing'} * {sizes(geometry.weight)}"]
    for name, values in (("stride", geometry.stride), ("dilation", geometry.dilation)):
        if max(values) > 1:
            words.append(f"{name} {sizes(values if len(set(values)) > 1 else values[:1])}")
    return ", ".join(words + ["transposed"] * geometry.transposed)


def _bypassed(profile: Profile, surveyed: Mapping[Geometry, Layer]) -> list[Leftover]:
    times = defaultdict[tuple[str, str], float](float)
    for work, seconds in profile.seconds.items():
        if work.kind != "convolution" or work.is_convtunes:
            continue
        layer = surveyed.get(work.readings[0]) if work.readings else None
        if layer is not None and layer.refusal:
            times[first_of(layer.names), layer.refusal] += seconds
        elif layer is None and work.has_own_flags:
            why = "it carries cuDNN flags of its own, which differ from the global ones"
            times[_shape(work.readings[0]), why] += seconds
        elif "::" in work.operator.partition(" ")[0] and not work.readings:
            times[work.operator, "convtune does not take this operator"] += seconds
        elif not work.readings and not work.is_compiled:
            why = "a CUDA graph keeps the kernels that it was captured with"
            times["kernels without an operator", why] += seconds
    return _costliest_first(times)


def _unfused(profile: Profile) -> list[Leftover]:
    times, way = defaultdict[tuple[str, str], float](float), _way_in(profile)
    for work, seconds in profile.seconds.items():
        if work.kind in ("norm", "pointwise") and not work.is_convtunes:
            is_operator = work.operator.startswith("aten::")
            what = work.operator.removeprefix("aten::") if is_operator else f"{work.kind} kernels"
            times[what, _why_unfused(work, profile, way)] += seconds
    worth = {
        key: time for key, time in times.items() if time >= _WORTH_A_ROW * profile.wall_seconds
    }
    return _costliest_first(worth)


def _why_unfused(work: Work, profile: Profile, way: str) -> str:
    if way == "eager":
        return "eager code shows convtune one convolution at a time"
    if way == "compiled" and not work.is_compiled:
        return "it runs outside the compiled graph"
    if not profile.calls_convtune:
        return "plain torch.compile fuses with convolutions only for inference"
    if work.kind == "norm":
        return "a norm needs all of its statistics before it can scale"
    if profile.trains:
        return "the backward pass needs the value before it, or it follows no layer"
    return "it does not follow a layer directly, or the layer's result is also used elsewhere"


def _way_in(profile: Profile) -> str:
    layers = [work for work in profile.seconds if work.kind == "convolution"]
    if any(work.is_compiled for work in layers):
        return "compiled"
    # Only the graph pass makes calls of these.
    made = ("convtune::fused_conv_inference", "convtune::fused_conv_statistics")
    return "optimize" if any(work.operator in made for work in layers) else "eager"


def _costliest_first(times: Mapping[tuple[str, str], float]) -> list[Leftover]:
    found = [Leftover(what, seconds, why) for (what, why), seconds in times.items()]
    return sorted(found, key=lambda each: each.seconds, reverse=True)


def _advice(
    speedup: float,
    is_promising: bool,
    before: Profile,
    after: Profile,
    surveyed: Mapping[Geometry, Layer],
) -> Iterator[str]:
    way, shares = _way_in(after), after.shares
    if surveyed and not before.shares["convolution"]:
        yield "Do the work in one thread: the profiler saw no convolution, so the shares are off."
        return
    if before.calls_convtune:
        yield "Compare the original model, to see what convtune gains."
    elif speedup > 1:
        yield "Use convtune.enable() for this step." if way == "eager" else "Keep convtune on."
    elif (share := before.shares["convolution"]) < _FEW_CONVOLUTIONS:
        yield f"Look elsewhere first: convolutions are only {share:.0%} of the step."
    elif speedup < 1:
        yield "Leave convtune off for this step as it is."
    elif is_promising:
        yield "Compare again with more rounds or runs: the noise may be hiding a gain."
    else:
        yield "This step, as it is, has no need of convtune."
    between = shares["norm"] + shares["pointwise"] + shares["copies"]
    if between >= _WORTH_ADVICE and (way == "eager" or not after.calls_convtune):
        ways = 'torch.compile(model, backend="convtune")'
        ways += "" if after.trains else " or convtune.optimize(model, inputs)"
        yield f"Try {ways}: {between:.0%} of the step is norms, pointwise work and copies."
    if after.on_gpu:
        yield from _advice_on_layers(before, surveyed, is_eager=way == "eager")
    if after.on_gpu and shares["host"] >= _WORTH_ADVICE:
        yield (
            f"Try a larger batch, CUDA graphs or a faster data loader: the GPU waits for the host "
            f"during {shares['host']:.0%} of the step."
        )
    elif shares["host"] >= 2 * _WORTH_ADVICE:
        yield f"Profile your Python and data loading: {shares['host']:.0%} of the step is there."


def _advice_on_layers(
    profile: Profile, surveyed: Mapping[Geometry, Layer], is_eager: bool
) -> Iterator[str]:
    total, in_float32, channels_first = 0.0, 0.0, defaultdict[int, float](float)
    for work, seconds in profile.seconds.items():
        if work.readings and (layer := surveyed.get(work.readings[0])):
            total += seconds
            in_float32 += seconds * (layer.dtype == torch.float32)
            channels_first[len(work.readings[0].stride)] += seconds * (not layer.is_channels_last)
    copying = sum(time for work, time in profile.seconds.items() if work.operator in _COPYING_NORMS)
    may_gain = is_eager and copying < _MOST_COPYING * total
    for rank, name in ((2, "channels_last"), (3, "channels_last_3d")):
        if may_gain and channels_first[rank] > total / 2:
            yield f"Try model.to(memory_format=torch.{name}): most layers are channels-first."
    if in_float32 > total / 2:
        yield "Try torch.autocast with bfloat16: most layers are in float32."


def _notes(before: Side, after: Side) -> Iterator[str]:
    if before.profile.calls_convtune:
        yield (
            "The step calls convtune's operators itself, as an exported graph does, so neither "
            "side is free of convtune and no gain is claimed."
        )
    if before.has_python_hooks:
        yield "Other threads kept convtune's Python hooks in place, which slowed both sides."
    if after.late_tuning >= 2 * _WORTH_A_ROW:
        yield (
            f"Tuning went on during the timing, as it does for new sizes or on a busy device. It "
            f"took up to {after.late_tuning:.0%} of a round."
        )
    if before.profile.on_gpu and after.winners and not before.is_cudnn_benchmarking:
        yield "cudnn.benchmark is off. Turn it on to compare convtune with cuDNN's own search."
