"""optimize and the fused calls keep what PyTorch keeps: counts, zeros, signs, NaN and infinity."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convtune
from convtune.integrations.torch.freezing import layout as timing

LAST, FIRST = "channels_last", "channels_first"

pytestmark = pytest.mark.usefixtures("exact_float32")


def assert_identical(got, wanted):
    torch.testing.assert_close(got.cpu(), wanted.cpu(), rtol=0, atol=0, equal_nan=True)


def kept_by_pytorch(function, device, *tensors):
    """The CPU's result. A winner may lose what PyTorch's own choice on the device loses."""
    wanted, theirs = function(*tensors), function(*(each.to(device) for each in tensors))
    if not torch.allclose(theirs.cpu(), wanted, rtol=0, atol=0, equal_nan=True):
        pytest.skip("PyTorch's own choice is not exact here")
    return wanted


def whole(*shape, low=-2, high=3):
    return torch.randint(low, high, shape).float()


def spoiled(x):
    """With a NaN in a corner, and infinities far from it."""
    x = x.clone()
    x[0, 0, 0, 0], x[0, -1, -2, -3], x[-1, 0, 4, 4] = torch.nan, torch.inf, -torch.inf
    return x


def layer(weight, **options):
    filters, width, *taps = weight.shape
    conv = nn.Conv2d(width * options.get("groups", 1), filters, taps, bias=False, **options)
    conv.weight.data = weight
    return conv


class Then(nn.Module):
    def __init__(self, first, function):
        super().__init__()
        self.first, self.function = first, function
        self.eval()

    def forward(self, x):
        return self.function(self.first(x))


@pytest.fixture
def untuned(monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "cached")


def weights_of(optimized):
    (frozen,) = optimized._variants.frozen.values()
    return sorted(tuple(each.shape[:2]) for each in frozen.function.args if each.dim() == 4)


@pytest.mark.parametrize("activation", [nn.Identity, nn.ReLU, nn.ReLU6])
def test_added_channels_turn_no_infinity_into_nan(untuned, activation):
    model = nn.Sequential(
        layer(whole(14, 8, 3, 3, low=1), padding=1),
        activation(),
        layer(whole(14, 1, 3, 1, low=1), groups=14),
        layer(whole(8, 14, 1, 1, low=1)),
    ).eval()
    x = spoiled(whole(2, 8, 12, 12))

    optimized = convtune.optimize(model, x, layout=LAST)

    assert weights_of(optimized) == [(8, 16), (16, 1), (16, 8)]
    assert model(x).isinf().any() == (activation is not nn.ReLU6)
    assert_identical(optimized(x), model(x))


@pytest.mark.parametrize("width", [1, 3, 7])
def test_a_layer_of_one_pixel_may_gain_more_channels_than_it_has(untuned, width):
    model = nn.Sequential(layer(whole(width, 4, 1, 1, low=1)), layer(whole(8, width, 1, 1, low=1)))
    x = whole(3, 4, 1, 1)
    x[0, 1], x[1, 2] = torch.inf, torch.nan

    optimized = convtune.optimize(model.eval(), x, layout=LAST)

    assert weights_of(optimized) == [(8, 4), (8, 8)]
    assert_identical(optimized(x), model(x))


def test_shared_weights_lose_no_bit_and_none_becomes_zero(untuned):
    smallest = 2.0**-24
    reader = torch.tensor([1.0, 3.0, 1023.0]).view(3, 1, 1, 1).expand(3, 7, 1, 1) * smallest
    model = nn.Sequential(layer(torch.ones(7, 1, 1, 1)), layer(reader.clone())).half().eval()
    x = torch.tensor([torch.inf, 1]).half().view(2, 1, 1, 1)

    got = convtune.optimize(model, x, layout=LAST)(x)

    assert_identical(got[0], model(x)[0])
    assert_identical(got[1, 1:], model(x)[1, 1:])


SCALED = {
    "a mean": (torch.ones(1, 1, 7, 7), lambda y: y / 49),
    "a gradient": (torch.tensor([1.0, 6, -7]).view(1, 1, 1, 3), lambda y: (y * 0.1).relu()),
    "a binomial": (torch.tensor([1.0, 4, 6, 4, 1]).view(1, 1, 5, 1) / 16, lambda y: y / 0.3),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SCALED)
def test_a_factor_after_a_filter_of_whole_numbers_keeps_its_exact_results(untuned, name, dtype):
    weight, function = SCALED[name]
    model = Then(layer(weight), function).to(dtype)
    x = torch.cat([torch.full((1, 1, 12, 12), 3.0), whole(1, 1, 12, 12, low=0)]).to(dtype)

    assert_identical(convtune.optimize(model, x, layout=LAST)(x), model(x))


def test_a_power_of_two_is_folded_into_whole_numbers_and_any_factor_into_learned_ones(untuned):
    learned = nn.Conv2d(8, 8, 3).weight.data.bfloat16()
    for weight, factor in [(torch.ones(8, 8, 3, 3), -0.25), (learned, 0.3)]:
        model, x = Then(layer(weight), lambda y, k=factor: y * k), torch.ones(1, 8, 4, 4)

        assert "mul" not in convtune.optimize(model, x.to(weight.dtype), layout=LAST).code


def test_an_open_gate_passes_its_values_unchanged(untuned):
    x = torch.cat([torch.randn(500), torch.tensor([3e38, -torch.inf, torch.nan])])
    model = Then(nn.Identity(), lambda y: y * torch.sigmoid(y.isnan() + 20.0))

    optimized = convtune.optimize(model, x)

    assert "softplus_backward" in optimized.code
    assert_identical(optimized(x), x)


def test_a_tuned_model_counts_exactly_and_is_causal(device):
    model = nn.Sequential(
        nn.ZeroPad2d((14, 0, 14, 0)), layer(torch.ones(1, 1, 15, 15)), nn.ReLU()
    ).eval()
    x = (torch.rand(1, 1, 48, 48) < 0.005).float()
    future = x.clone()
    future[..., 40, 40], future[..., 44, 20] = torch.nan, torch.inf
    wanted = [kept_by_pytorch(lambda y: model.to(y.device)(y), device, y) for y in (x, future)]

    optimized = convtune.optimize(model.to(device), x.to(device), layout=FIRST)

    assert_identical(optimized(x.to(device)), wanted[0])
    assert_identical(optimized(future.to(device)), wanted[1])
    assert_identical(wanted[1][..., :40, :], wanted[0][..., :40, :])


@pytest.fixture
def contests(untuned, monkeypatch):
    """The clock always favours channels-first."""
    held = []
    monkeypatch.setenv("CONVTUNE_MODE", "tune")
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")
    monkeypatch.setattr(timing, "_faster_layout", lambda *given: held.append(given) or FIRST)
    return held


def layouts_of(optimized):
    return [frozen.layout for frozen in optimized._variants.frozen.values()]


@pytest.mark.parametrize("by", ["flag", "setting"])
def test_no_clock_chooses_the_layout_of_a_deterministic_model(contests, monkeypatch, by):
    model, x = nn.Conv2d(8, 8, 3).eval(), torch.randn(1, 8, 5, 5)
    if by == "flag":
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    else:
        monkeypatch.setenv("CONVTUNE_DETERMINISTIC", "1")

    assert convtune.optimize(model, x).layout == LAST
    assert convtune.optimize(model, x, layout=FIRST).layout == FIRST
    assert contests == []


def test_a_timed_layout_does_not_serve_under_flags_that_are_set_later(contests, monkeypatch):
    model, x = nn.Conv2d(8, 8, 3).eval(), torch.randn(1, 8, 5, 5)
    timed, given = convtune.optimize(model, x), convtune.optimize(model, x, layout=FIRST)
    compiled = torch.compile(timed, backend="aot_eager")
    torch.testing.assert_close(compiled(x), model(x))

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    for optimized in (timed, given, compiled):
        torch.testing.assert_close(optimized(x), model(x))

    assert (layouts_of(timed), layouts_of(given), len(contests)) == ([FIRST, LAST], [FIRST], 1)


def test_a_saved_model_that_does_not_say_how_its_layout_was_chosen_keeps_it(contests):
    model, x = nn.Conv2d(8, 8, 3).eval(), torch.randn(1, 8, 5, 5)
    optimized = convtune.optimize(model, x)
    del optimized._variants.is_layout_timed
    torch.save(optimized, file := io.BytesIO())

    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    torch.testing.assert_close(loaded(x), model(x))
    assert layouts_of(loaded) == [FIRST]


@pytest.mark.parametrize(
    ("activation", "scale", "side_scale"), [("relu", 1, 1), ("relu6", 2, 0), (None, 0, -1)]
)
def test_a_fused_call_gives_what_the_separate_operations_give(
    device, activation, scale, side_scale
):
    x, weight, bias = whole(2, 2, 24, 24, low=0), whole(2, 2, 9, 9, low=1), whole(2)
    x *= torch.rand(x.shape) < 0.02
    side = whole(2, 2, 24, 24)
    side[1, 1, 20, 20], side[1, 0, 22, 3] = torch.nan, torch.inf
    for given in (x, spoiled(x)):
        sums = kept_by_pytorch(F.conv2d, device, F.pad(given, (8, 0, 8, 0)), weight)
        wanted = scale * sums + side_scale * side + bias.view(-1, 1, 1)

        got = convtune.fused_conv(
            *(each.to(device) for each in (given, weight, bias)),
            padding=[(8, 0), (8, 0)],
            scale=scale,
            side_input=side.to(device),
            side_scale=side_scale,
            activation=activation,
        )

        assert_identical(got, getattr(F, activation)(wanted) if activation else wanted)


@pytest.mark.parametrize("zero", [0.0, torch.tensor(0.0)], ids=["number", "tensor"])
def test_tensorflows_call_ignores_a_side_input_of_scale_zero(device, zero):
    x, weight, bias = spoiled(whole(2, 2, 16, 16)), whole(2, 2, 6, 6, low=1), whole(2)
    wanted = kept_by_pytorch(F.conv2d, device, F.pad(x, (2, 3, 2, 3)), weight, bias).relu()

    got = convtune.fused_conv2d_bias_activation(
        *(each.to(device) for each in (x, weight, bias)),
        strides=[1, 1, 1, 1],
        padding="SAME",
        side_input=torch.full_like(wanted, torch.nan, device=device),
        side_input_scale=zero,
        data_format="NCHW",
        filter_format="OIHW",
    )

    assert_identical(got, wanted)


def test_output_padding_beyond_the_last_window_stays_free_of_nan():
    x, weight = spoiled(whole(2, 2, 8, 8)), whole(2, 2, 3, 3, low=1)
    window = {"stride": 1, "dilation": 3, "output_padding": 2}

    assert_identical(
        convtune.conv_transpose(x, weight, **window), F.conv_transpose2d(x, weight, **window)
    )


@pytest.mark.parametrize("algorithm", ["fft", "winograd"])
def test_an_algorithm_that_is_named_runs_without_fast_math(algorithm):
    x, weight = (torch.randn(shape, requires_grad=True) for shape in [(1, 4, 8, 8), (4, 4, 3, 3)])
    pairs = [(convtune.conv, F.conv2d), (convtune.conv_transpose, F.conv_transpose2d)]
    for ours, theirs in pairs:
        outs = ours(x, weight, algorithm=algorithm), theirs(x, weight)
        gradients = [torch.autograd.grad(out.sum(), (x, weight)) for out in outs]

        torch.testing.assert_close(*zip(outs, gradients, strict=True), rtol=1e-3, atol=1e-3)
