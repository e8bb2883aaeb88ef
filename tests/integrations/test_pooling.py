"""convtune's max pool and its gradient pick what PyTorch picks, alone and in a training graph."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from graph_support import distance, operations
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_support import (
    WIDTH,
    Apply,
    all_gradients,
    assert_trains_exactly,
    batches,
    conv,
    module,
    train,
    train_exactly,
    under_autocast,
)

from convtune import ConvtuneWarning, InvalidProblem
from convtune.backends.kernels.pooling import Window
from convtune.core.layouts import in_layout, is_dense
from convtune.integrations.torch import operators, pooling, untuned
from convtune.launch import nvrtc

pytestmark = [
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("error::convtune.ConvtuneWarning"),
]

STEM = [3, 3], [2, 2], [1, 1], [1, 1]
# The dtype, the shape, and the window's size, stride, padding and dilation.
CASES = {
    "overlapping": (torch.bfloat16, (3, 24, 13, 18), STEM),
    "float16": (torch.float16, (2, 8, 9, 1), STEM),
    "3-D": (torch.bfloat16, (2, 12, 5, 6, 7), ([2] * 3, [2] * 3, [0] * 3, [1] * 3)),
    "uneven": (torch.float32, (2, 12, 7, 8, 9), ([3, 1, 2], [2, 2, 1], [1, 0, 1], [1, 1, 3])),
    "with gaps": (torch.float16, (1, 5, 43), ([2], [5], [1], [2])),
    "stride 1": (torch.float32, (2, 6, 4, 11), ([5, 4], [1, 1], [2, 2], [1, 2])),
}


def awkward(shape, dtype, device):
    """Mostly ties, among them both zeros, with windows of -inf and windows with several NaNs."""
    x = torch.randn(shape).round()
    for value, share in ((math.nan, 0.1), (math.inf, 0.05), (-math.inf, 0.1)):
        x[torch.rand(shape) < share] = value
    x[:, 1], x[:, 2] = -math.inf, torch.randn(x[:, 2].shape) - 5
    return in_layout(x.to(device, dtype), "channels_last")


def assert_pools(x, window, ceil_mode=False, view=lambda each: each):
    out, places = operators.max_pool(view(x), *window, ceil_mode)
    gradient = torch.randn_like(out).where(torch.rand_like(out) > 0.02, math.inf)
    got = operators.max_pool_gradient(view(gradient), view(places), *window, x.shape[2:])

    exact = x.cpu().float().contiguous().requires_grad_()
    wanted = getattr(F, f"max_pool{x.dim() - 2}d")(exact, *window, ceil_mode)
    wanted.backward(gradient.cpu().float())
    for ours, theirs in ((out, wanted), (got, exact.grad)):
        torch.testing.assert_close(ours.cpu(), theirs.to(x.dtype), rtol=0, atol=0, equal_nan=True)
        assert is_dense(ours.shape, ours.stride(), "channels_last")
    assert torch.equal(out.cpu().signbit()[wanted == 0], wanted.signbit()[wanted == 0])


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_and_the_fallback_agree_with_pytorch(name, device, launched, monkeypatch):
    dtype, shape, window = CASES[name]

    for mode in ("cached", "off"):
        monkeypatch.setenv("CONVTUNE_MODE", mode)
        for ceil_mode in (False, True):
            assert_pools(awkward(shape, dtype, device), window, ceil_mode)

    assert {each.file for each in launched} == {"max_pool.cu", "max_pool_gradient.cu"}


VIEWS = {
    "channels-first": lambda x: x.contiguous(),
    "some channels of a wider image": lambda x: torch.cat([x, x], 1)[:, 16:],
    "misaligned channels": lambda x: torch.cat([x[:, :3], x, x[:, :5]], 1)[:, 3:19],
    "with gaps between its rows": lambda x: torch.cat([x, x], 3)[..., : x.shape[3]],
}


def test_any_view_from_either_launcher(device, launched, launcher, monkeypatch):
    x = awkward((2, 16, 7, 9), torch.bfloat16, device)

    for view in VIEWS.values():
        assert_pools(x, STEM, view=view)
    if launcher == "native":
        monkeypatch.setattr(untuned.Entry, "run", None)
    for view in VIEWS.values():
        assert_pools(x, STEM, view=view)
    assert launched


def test_a_wrong_kernel_never_serves(device, launched, monkeypatch):
    shifts = Window.shifts
    monkeypatch.setattr(Window, "shifts", lambda window: shifts(window)[::-1])
    x = awkward((2, 8, 5, 5), torch.bfloat16, device)

    with pytest.warns(ConvtuneWarning, match="max pools: their kernel differs"):
        got = operators.max_pool(x, *STEM, False)

    assert torch.equal(
        got[1].cpu(), pooling.PoolCall(x.cpu(), *STEM, False).by_tensor_operations()[1]
    )


def test_bad_arguments_are_refused():
    x, places = torch.ones(2, 8, 4, 4), torch.zeros(2, 8, 4, 4, dtype=torch.int8)

    for call, message in [
        (lambda: operators.max_pool(x.double(), *STEM, False), "got torch.float64"),
        (lambda: operators.max_pool(x[0], *STEM, False), "needs 1 entries"),
        (lambda: operators.max_pool(x, [12, 12], *STEM[1:], False), "at most 128 taps"),
        (lambda: operators.max_pool(x, [1, 1], *STEM[1:], False), "half its size"),
        (lambda: operators.max_pool(x, [7, 7], *STEM[1:], False), "does not fit"),
        (lambda: operators.max_pool_gradient(x, places[:1], *STEM, [8, 8]), "places must be"),
        (lambda: operators.max_pool_gradient(x, places, *STEM, [8]), "2 positive sizes"),
    ]:
        with pytest.raises(InvalidProblem, match=message):
            call()


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_kernels_compile(dtype, capability):
    pool = pooling.PoolCall(torch.zeros(1, 8, 5, 5, dtype=dtype), *STEM, False)
    gradient = pooling.PoolGradientCall(*pool.empty_results(), *STEM, [5, 5])

    for call in (pool, gradient):
        assert nvrtc.compile_cubin(pooling._plan(call)[0].source(), capability)


def around(pool, rank=2):
    first = conv(rank, bias=False), module("BatchNorm", rank, WIDTH), nn.ReLU()
    return nn.Sequential(*first, pool, conv(rank))


def unpooled(size):
    def function(x, middle):
        small, indices = F.max_pool2d(x, size, return_indices=True)
        return F.max_unpool2d(middle(small), indices, size, output_size=x.shape[2:])

    return around(Apply(function, conv(2)))


def checkpointed():
    def function(x, *parts):
        for part in parts:
            x = checkpoint(part, x, use_reentrant=False)
        return x

    return Apply(function, nn.Sequential(conv(2), nn.MaxPool2d(2)), conv(2))


def pyramid():
    def function(x, first, pool, last):
        once = pool(y := first(x))
        return last(torch.cat([y, once, pool(once)], 1))

    return Apply(function, conv(2), nn.MaxPool2d(3, 1, 1), conv(2, 1, 3 * WIDTH))


# The rank, the model, and how many of its pools convtune takes.
MODELS = {
    "1-D": (1, lambda: around(nn.MaxPool1d(3, 2, 1), 1), 1),
    "3-D, with 27 taps": (3, lambda: around(nn.MaxPool3d(3, 2, 1, ceil_mode=True), 3), 1),
    "unpooled": (2, lambda: unpooled(2), 1),
    "unpooled, with 35 taps": (2, lambda: unpooled((5, 7)), 1),
    "checkpointed": (2, checkpointed, 1),
    "one after another": (2, pyramid, 2),
    "too many taps": (2, lambda: around(nn.MaxPool2d(13, 4, 6)), 0),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_exactly(name, device, compile_for, graphs):
    rank, make, pools = MODELS[name]
    model = make()
    compiled = compile_for(model, device)

    assert_trains_exactly(model, compiled, batches(rank, 1, device=device))

    for found in map(operations, graphs):
        assert found["max_pool"] == found["max_pool_gradient"] == pools
        assert not pools or not found["scatter_add"] + found["max_pool2d_with_indices_backward"]


def test_one_graph_serves_all_sizes_and_saves_no_input_of_the_pool(device, compile_for, graphs):
    model = nn.Sequential(conv(2), nn.MaxPool2d(3, 2, 1, ceil_mode=True), conv(2))
    compiled = compile_for(model, device, dynamic=True)

    for shape in [(2, WIDTH, 10, 14), (3, WIDTH, 12, 18)]:
        model.zero_grad()
        assert_trains_exactly(model, compiled, [x := torch.randn(shape, device=device)])

    result = compiled(x.requires_grad_())
    saved = result.grad_fn.saved_tensors
    assert sum(each.shape == x.shape for each in saved) == 1  # The first layer's input.
    assert torch.int8 in {each.dtype for each in saved}
    assert [operations(code)["max_pool_gradient"] for code in graphs] == [1] * (device == "cpu")


def test_autocast_is_as_accurate_as_eager(device, compile_for, graphs):
    model, inputs = around(nn.MaxPool2d(3, 2, 1)).to(device), batches(2, 1, device=device)
    exact, other = all_gradients(train_exactly(model, inputs)), copy.deepcopy(model)

    eager = train(other, inputs, under_autocast(other, torch.bfloat16))
    got = train(model, inputs, under_autocast(compile_for(model, device), torch.bfloat16))

    assert distance(all_gradients(got), exact) < 1.5 * distance(all_gradients(eager), exact)
    assert all(operations(code)["max_pool_gradient"] == 1 for code in graphs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_large_images_on_a_gpu(dtype):
    assert_pools(awkward((9, 64, 112, 111), dtype, "cuda"), STEM)
    assert_pools(awkward((2, 32, 33, 48, 50), dtype, "cuda"), CASES["3-D"][2], ceil_mode=True)
