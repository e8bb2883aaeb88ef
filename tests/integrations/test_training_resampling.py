"""Upsampling, padding and trimming in a training graph: what is left, and that it is right."""

import pytest
import torch
import torch.nn.functional as F
from graph_support import distance, operations
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_support import (
    WIDTH,
    Apply,
    assert_trains_exactly,
    batches,
    conv,
    module,
    train,
    train_exactly,
    under_autocast,
)

from convtune.integrations.torch.graph import upsampling

pytestmark = [
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("error::convtune.ConvtuneWarning"),
]


def up(factor=2, mode="nearest"):
    return nn.Upsample(scale_factor=factor, mode=mode)


def pad(*amounts, value=0.0):
    return Apply(lambda x: F.pad(x, amounts, value=value))


def trim(start, end):
    return Apply(lambda x: x[..., start:end])


def checkpointed(*parts):
    return Apply(lambda x, a: checkpoint(a, x, use_reentrant=False), nn.Sequential(*parts))


def left_over(graphs, *names):
    return {name for found in map(operations, graphs) for name in names if found[name]}


def assert_folded(graphs, lowered):
    assert not left_over(graphs, "_unsafe_index", "index_put")
    assert all(max(layer.stride) > 1 for layer in lowered)


def assert_no_edges(graphs):
    assert not left_over(graphs, "constant_pad_nd", "slice", "slice_scatter")


FOLDED = {
    "by 4, with an uneven filter": (1, lambda: [up(4), nn.Conv1d(WIDTH, 8, 5, padding=1)]),
    "with padding between": (2, lambda: [up(mode="nearest-exact"), pad(2, 0, 0, 1), valid(2)]),
    "a video's frames": (3, lambda: [up((1, 2, 2)), conv(3, bias=False)]),
    "frozen weights": (1, lambda: [up(), conv(1).requires_grad_(False)]),
    "an input without a gradient": (1, lambda: [Apply(lambda x: x.detach()), up(), conv(1)]),
    "in a checkpoint": (2, lambda: [checkpointed(up(), conv(2), nn.Tanh())]),
}


def valid(rank, **options):
    return conv(rank, padding=0, **options)


@pytest.mark.parametrize("name", FOLDED)
def test_the_large_image_never_exists(name, device, compile_for, graphs, lowered):
    rank, make = FOLDED[name]
    model = Apply(lambda x, a: a(x) + x.mean(), nn.Sequential(*make()))

    assert_trains_exactly(model, compile_for(model, device), batches(rank, 1, device=device))

    assert_folded(graphs, lowered)


def test_a_folded_layer_returns_statistics(device, compile_for, graphs, lowered):
    model = nn.Sequential(up(), conv(2), nn.GroupNorm(4, WIDTH))

    assert_trains_exactly(model, compile_for(model, device), batches(2, 1, device=device))

    assert_folded(graphs, lowered)
    assert all(operations(each)["convolve_statistics"] == 1 for each in graphs)


def test_under_autocast(device, compile_for, graphs, lowered, monkeypatch):
    """As on a GPU, where the upsampling runs in float32 between two casts."""
    monkeypatch.setattr(upsampling, "_can_fold", lambda *_: True)
    widen = Apply(lambda x: x.float() if x.itemsize == 2 else x)
    model = nn.Sequential(up(), conv(1), widen, checkpointed(up(), pad(2, 0), valid(1))).to(device)
    inputs = batches(1, 1, device=device)
    exact = train_exactly(model, inputs)

    got = train(model, inputs, under_autocast(compile_for(model, device), torch.float16))

    assert max(distance(got[name], exact[name]) for name in exact) < 2e-3
    assert_folded(graphs, lowered)


@pytest.mark.parametrize("is_folded", [True, False])
def test_symbolic_sizes(is_folded, device, compile_for, graphs, lowered):
    first = conv(1, stride=2), up(2 if is_folded else 3), pad(1, 0)
    model = nn.Sequential(*first, conv(1, padding=2), trim(1, -2), nn.Tanh())
    inputs = [torch.randn(shape, device=device) for shape in ((3, WIDTH, 180), (5, WIDTH, 133))]

    assert_trains_exactly(model, compile_for(model, device, dynamic=True), inputs)

    assert len(lowered) == 6 and not left_over(graphs, "index_put", "slice_scatter")
    if is_folded:
        assert_folded(graphs, lowered)
    else:
        assert_no_edges(graphs)


def with_second_reader():
    return Apply(lambda x, a, b: b(y := a(x)) + y, up(), conv(2))


def concatenated():
    return Apply(lambda x, a, b: b(torch.cat([a(x), a(-x)], 1)), up(), conv(2, 1, 2 * WIDTH))


SUMMED = {
    "a second reader": (2, with_second_reader),
    "a concatenation": (2, concatenated),
    "odd factors": (3, lambda: checkpointed(up((1, 3, 5), "nearest-exact"), conv(3, 1))),
    "outside the layer's checkpoint": (1, lambda: nn.Sequential(up(), checkpointed(conv(1)))),
}


@pytest.mark.parametrize("name", SUMMED)
def test_any_other_gradient_is_a_sum_over_cells(name, device, compile_for, graphs, lowered):
    rank, make = SUMMED[name]
    model = make()

    assert_trains_exactly(model, compile_for(model, device), batches(rank, 1, device=device))

    assert not left_over(graphs, "index_put")
    assert all(max(layer.stride) == 1 for layer in lowered)


@pytest.mark.parametrize("factor", [2.5, 41])
def test_uneven_cells_keep_their_gradient(factor, compile_for, graphs):
    """In float32, 41 times its inverse is less than 1."""
    model = nn.Sequential(conv(1, 1), up(factor))

    compile_for(model)(torch.randn(2, WIDTH, 6))

    assert left_over(graphs, "index_put")


def transposed():
    return module("ConvTranspose", 1, WIDTH, WIDTH, 4, 2, 2)


EDGES = {
    "one side of a strided layer": (2, lambda: [pad(0, 1, 0, 1), valid(2, stride=2)]),
    "twice, in a checkpoint": (
        3,
        lambda: [checkpointed(pad(1, 0), pad(0, 2, 1, 1, 2, 0), valid(3))],
    ),
    "a causal layer": (1, lambda: [conv(1, dilation=2, padding=4), trim(0, -4)]),
    "both, with a stride": (1, lambda: [pad(3, 4), valid(1, stride=2, groups=4), trim(1, -2)]),
    "around a transposed layer": (1, lambda: [pad(1, 0), transposed(), trim(1, -2)]),
}


@pytest.mark.parametrize("name", EDGES)
def test_all_three_directions_take_the_edges(name, device, compile_for, graphs):
    rank, make = EDGES[name]
    model = nn.Sequential(*make(), nn.Tanh())

    assert_trains_exactly(model, compile_for(model, device), batches(rank, 1, device=device))

    assert_no_edges(graphs)


def test_other_edges_stay(device, compile_for):
    model = nn.Sequential(pad(2, -1), valid(1), trim(2, -1), pad(1, 1, value=0.5), valid(1))

    assert_trains_exactly(model, compile_for(model, device), batches(1, 1, device=device))


@pytest.mark.parametrize("first", [up, lambda: pad(1, 1)], ids=["upsampled", "padded"])
def test_a_buffer_that_changes_is_not_read_by_the_gradient(first, device, compile_for):
    def function(x, a):
        y = a(a.state) * x.mean()
        a.state.add_(x.detach())
        return y

    inner = nn.Sequential(first(), conv(1))
    inner.register_buffer("state", *batches(1, 1))
    model = Apply(function, inner)

    assert_trains_exactly(model, compile_for(model, device), batches(1, 1, device=device))
