"""Sampled elements of a result, in float64, straight from the definition.

    y[n, k, p] = sum over c, r of x[n, group(k) * C + c, p*stride + r*dilation - low] * w[k, c, r]

The two gradients sum the same products over the other indices. Only indexing, multiplying and
summing are used, so the reference shares no code with any candidate.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

from convtune.backends.base import Extras, Operands
from convtune.core.fusion import Epilogue, Prologue
from convtune.core.problem import Axis, Problem

_FLOAT32_ERROR = 1e-5
_ELEMENTS_AT_ONCE = 1 << 22
_CHANNELS = 6
_POSITIONS = {1: 32, 2: 7, 3: 5}  # On each spatial axis, by rank.
_TAPS = {1: 12, 2: 4, 3: 3}

# Written apart from fusion.ACTIVATIONS, and without PyTorch's activations: (x, slope).
FORMULAS: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "none": lambda x, _: x,
    "relu": lambda x, _: torch.where(x < 0, 0, x),
    "relu6": lambda x, _: torch.where(x < 0, 0, torch.where(x > 6, 6, x)),
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, slope * x),
    "silu": lambda x, _: x / (1 + torch.exp(-x)),
    "gelu": lambda x, _: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "hardswish": lambda x, _: x * torch.where(x < -3, 0, torch.where(x > 3, 1, x / 6 + 0.5)),
    "mish": lambda x, _: x * torch.tanh(torch.log1p(torch.exp(x))),
}
_FEATURES = {
    *("prologue.activation", "prologue.affine", "prologue.negative_slope", "reductions.statistics"),
    *("epilogue.activation", "epilogue.scale", "epilogue.side_scale", "epilogue.negative_slope"),
}

_Source = Callable[..., torch.Tensor]  # (images, channels, *places), as indices of a.


@dataclass(frozen=True)
class Samples:
    index: tuple[torch.Tensor, ...]  # result[index] has the shape of `values`.
    values: torch.Tensor


def activated(x: torch.Tensor, part: Prologue | Epilogue) -> torch.Tensor:
    if part.activation not in FORMULAS:
        raise NotImplementedError(f"the reference has no formula for {part.activation!r}")
    return FORMULAS[part.activation](x, part.negative_slope)


def sample_result(problem: Problem, operands: Operands, rng: random.Random) -> Samples:
    """With the prologue, without the bias. Every corner is sampled, and a part of every border."""
    if unknown := problem.fusion.features - _FEATURES:
        raise NotImplementedError(f"the reference has no formula for {', '.join(sorted(unknown))}")
    source = functools.partial(_after_prologue, problem, operands.a, operands.extras)
    if problem.direction == "backward_filter":
        return _sample_filter_gradient(problem, source, operands.b, rng)
    return _sample_image(problem, source, operands.b, rng)


def _after_prologue(
    problem: Problem, a: torch.Tensor, extras: Extras, *index: torch.Tensor
) -> torch.Tensor:
    x = a[index].double()
    if (affine := problem.prologue.affine) != "none":
        space = (None,) * (a.dim() - len(index))  # The axes that the index takes whole.
        entry = (*(index[:2] if affine == "sample" else index[1:2]), *space)
        x = x * extras["source_scale"][entry].double() + extras["source_shift"][entry].double()
    return activated(x, problem.prologue)


def with_epilogue(problem: Problem, samples: Samples, operands: Operands) -> torch.Tensor:
    """The samples' values with the bias and the epilogue. int8 is defined by float32 arithmetic."""
    is_int8, epilogue = problem.dtype == torch.int8, problem.epilogue
    scale, side_scale = (operands.extras.get(name, 1.0) for name in ("scale", "side_scale"))

    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x.float().double() if is_int8 else x

    def of_channel(factor: torch.Tensor | float) -> torch.Tensor | float:
        return factor.double()[samples.index[1]] if isinstance(factor, torch.Tensor) else factor

    x = rounded(rounded(samples.values) * of_channel(scale))
    if epilogue.has_side_input:
        side = operands.extras["side"]
        x = rounded(x + rounded(side[samples.index].double() * of_channel(side_scale)))
    if operands.bias is not None:
        x = rounded(x + of_channel(operands.bias))
    x = activated(x, epilogue)
    return x.round().clamp(-128, 127) if is_int8 else x


def statistics(out: torch.Tensor, per_sample: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the biased variance of a stored result, a few samples at a time."""
    parts = out.split(max(_ELEMENTS_AT_ONCE // out[0].numel(), 1))
    means = torch.cat([part.double().flatten(2).mean(2) for part in parts])
    centres = means if per_sample else means.mean(0).expand_as(means)
    pairs = zip(parts, centres.split(len(parts[0])), strict=True)
    squares = torch.cat([(x.double().flatten(2) - c[..., None]).square().mean(2) for x, c in pairs])
    return (means, squares) if per_sample else (centres[0], squares.mean(0))


def _elements_at_once(problem: Problem) -> int:
    """Only a GPU needs large pieces, to hide its launches."""
    return _ELEMENTS_AT_ONCE // (1 if problem.device.type == "cuda" else 32)


def _picks(size: int, count: int, rng: random.Random) -> list[int]:
    """Both ends, their neighbours if there is room, and random places between."""
    if size <= count:
        return list(range(size))
    depth = max(count // 3, 1)
    ends = [*range(depth), *range(size - depth, size)]
    return sorted(ends + rng.sample(range(depth, size - depth), count - len(ends)))


def _along(values: torch.Tensor, first_axis: int, axes: int) -> torch.Tensor:
    """The values, shaped to broadcast from `first_axis` on in a tensor of `axes` axes."""
    return values.reshape(*values.shape, *[1] * (axes - first_axis - values.dim()))


def sources(axis: Axis, positions: list[int], forward: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """For each position and tap, where it reads, and whether that place exists."""
    position = torch.tensor(positions, device="cpu")[:, None]
    shift = torch.arange(axis.taps, device="cpu") * axis.dilation - axis.low
    if forward:
        source, size = position * axis.stride + shift, axis.size
        on_grid = torch.ones_like(source, dtype=torch.bool)
    else:
        source, size = (position - shift) // axis.stride, axis.outputs
        on_grid = (position - shift) % axis.stride == 0
    return source.clamp(0, size - 1), on_grid & (source >= 0) & (source < size)


def _sample_image(
    problem: Problem, source: _Source, weight: torch.Tensor, rng: random.Random
) -> Samples:
    forward = problem.direction == "forward"
    shape, rank, device = problem.shapes[2], problem.rank, weight.device
    images, channels = _picks(shape[0], 3, rng), _picks(shape[1], _CHANNELS, rng)
    positions = [_picks(size, _POSITIONS[rank], rng) for size in shape[2:]]

    # Products are laid out as (image, summed channel, position, tap, position, tap, ...).
    axes = 2 + 2 * rank
    places, exists = [], torch.ones((), dtype=torch.bool, device=device)
    for i, (axis, picked) in enumerate(zip(problem.axes, positions, strict=True)):
        place, valid = sources(axis, picked, forward)
        places.append(_along(place.to(device), 2 + 2 * i, axes))
        exists = exists & _along(valid.to(device), 2 + 2 * i, axes)
    image_index = _along(torch.tensor(images, device=device), 0, axes)
    tap_shape = [size for axis in problem.axes for size in (1, axis.taps)]

    summed, per_group = problem.shapes[0][1] // problem.groups, shape[1] // problem.groups
    step = max(_elements_at_once(problem) // (len(images) * exists.numel()), 1)
    values = weight.new_zeros(len(images), len(channels), *map(len, positions), dtype=torch.float64)
    for slot, channel in enumerate(channels):
        group, within = divmod(channel, per_group)
        first = group * summed
        taps = weight[channel] if forward else weight[first : first + summed, within]
        for start in range(0, summed, step):
            stop = min(start + step, summed)
            channel_index = _along(
                torch.arange(first + start, first + stop, device=device), 1, axes
            )
            read = source(image_index, channel_index, *places) * exists
            products = read * taps[start:stop].double().reshape(-1, *tap_shape)
            values[:, slot] += products.sum([1, *range(3, axes, 2)])

    picked_axes = enumerate([images, channels, *positions])
    index = [_along(torch.tensor(p, device=device), i, 2 + rank) for i, p in picked_axes]
    return Samples(tuple(index), values)


def _overlap(axis: Axis, tap: int) -> tuple[slice, slice]:
    """The inputs and the outputs that this tap pairs up."""
    shift = tap * axis.dilation - axis.low
    first = max(-(shift // axis.stride), 0)
    count = max(min((axis.size - 1 - shift) // axis.stride + 1, axis.outputs) - first, 0)
    start = first * axis.stride + shift
    return slice(start, start + count * axis.stride, axis.stride), slice(first, first + count)


def _sample_filter_gradient(
    problem: Problem, source: _Source, gradient: torch.Tensor, rng: random.Random
) -> Samples:
    filters, width = problem.weight[:2]
    pairs = list(itertools.product(_picks(filters, 3, rng), _picks(width, 2, rng)))
    out_channels = torch.tensor([k for k, _ in pairs], device=gradient.device)
    within = torch.tensor([c for _, c in pairs], device=gradient.device)
    in_channels = out_channels // (filters // problem.groups) * width + within
    picked = [_picks(axis.taps, _TAPS[problem.rank], rng) for axis in problem.axes]

    taps = list(itertools.product(*picked))
    values = gradient.new_zeros(len(pairs), len(taps), dtype=torch.float64)
    plane = max(math.prod(problem.input[2:]), math.prod(gradient.shape[2:]))
    step = max(4 * _elements_at_once(problem) // (len(pairs) * plane), 1)
    for images in torch.arange(len(gradient), device=gradient.device)[:, None].split(step):
        x, dy = source(images, in_channels), gradient[images, out_channels].double()
        for slot, tap in enumerate(taps):
            inputs, outputs = zip(*map(_overlap, problem.axes, tap), strict=True)
            products = x[(..., *inputs)] * dy[(..., *outputs)]
            values[:, slot] += products.sum([0, *range(2, x.dim())])

    tap_index = torch.tensor(taps, device=gradient.device).unbind(1)
    return Samples((out_channels[:, None], within[:, None], *tap_index), values)


def is_about_as_near(
    got: torch.Tensor, exact: torch.Tensor, theirs: torch.Tensor, rounded: torch.dtype | None = None
) -> torch.Tensor:
    """To the exact result, as PyTorch's is. `rounded` is the narrowest dtype on the way."""
    is_finite, limits = exact.isfinite() & theirs.isfinite(), torch.finfo(rounded or got.dtype)
    ours, other, size = (x.where(is_finite, 0).norm() for x in (got - exact, theirs - exact, exact))
    allowed = 4 * other + max(limits.eps, _FLOAT32_ERROR) * size + limits.smallest_normal
    return torch.le(ours, allowed)
