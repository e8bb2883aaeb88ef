"""The graph pass fuses what lies between the layers, whichever way it is entered."""

import pytest
import torch
import torch.nn.functional as F
from graph_support import (
    Block,
    assert_right,
    group_norm_by_hand,
    layer_norm_by_hand,
    operations,
    padded,
    pretend_kernels,
    snake,
    with_cache,
    with_skip,
    without_code_generation,
)

import convtune
from convtune.integrations.torch.freezing import layout

FUSED, WITH_STATISTICS = "fused_conv_inference", "fused_conv_statistics"
SIZES = {1: (40,), 2: (12, 14), 3: (3, 5, 6)}

pytestmark = [
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("error::convtune.ConvtuneWarning"),
]


@pytest.fixture(autouse=True)
def kernels(store, request, monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "cached")
    torch.compiler.reset()
    return None if request.node.get_closest_marker("gpu") else pretend_kernels(monkeypatch)


def image(rank=2, batch=2, more=0, **options):
    return torch.randn(batch, 16, *(size + more for size in SIZES[rank]), **options)


def dtype_for(name, device):
    return torch.float32 if "upsampling" in name and device == "cpu" else torch.bfloat16


def upsampled(**options):
    return lambda m, x: m.a(F.interpolate(x, **options))


# The function, its rank, and all that `optimize` leaves of it but views.
BLOCKS = {
    "group norm": (
        lambda m, x: m.b(F.silu(m.norm(m.a(x)))) + x,
        2,
        {WITH_STATISTICS: 1, "region": 2, FUSED: 1},
    ),
    "time embedding": (
        lambda m, x: m.b(F.silu(m.norm(m.a(x) + x[:, :, :1, :1]) * (1 + x[:, :, 1:2, :1]))),
        2,
        {WITH_STATISTICS: 1, "add": 2, "region": 2, FUSED: 1},
    ),
    "instance norm": (
        lambda m, x: m.b(F.leaky_relu(F.instance_norm(m.a(x)), 0.1)),
        3,
        {WITH_STATISTICS: 1, "region": 2, FUSED: 1},
    ),
    "group norm by hand": (
        lambda m, x: m.b(F.gelu(group_norm_by_hand(m.a(x)))),
        1,
        {WITH_STATISTICS: 1, "region": 2, FUSED: 1},
    ),
    "skip": (with_skip, 2, {WITH_STATISTICS: 2, "region": 5, FUSED: 1}),
    "layer norm": (
        lambda m, x: m.b(F.layer_norm(m.a(x).movedim(1, -1), [16], m.k.flatten()).movedim(-1, 1)),
        2,
        {FUSED: 2, "region": 1},
    ),
    "layer norm by hand": (
        lambda m, x: m.b(F.gelu(layer_norm_by_hand(m.a(x)), approximate="tanh")),
        1,
        {FUSED: 2, "region": 1},
    ),
    "snake": (lambda m, x: x + m.b(snake(m.a(x), m.k)), 1, {FUSED: 2, "region": 1}),
    "causal cache": (with_cache, 3, {FUSED: 2, "region": 3, "add": 1}),
    "reflection": (padded("reflect"), 2, {FUSED: 2, "flip": 1, "region": 1}),
    "replication": (padded("replicate"), 2, {FUSED: 2, "flip": 1, "region": 1}),
    "circular padding": (padded("circular"), 2, {FUSED: 2, "flip": 1, "region": 1}),
    "upsampling": (upsampled(scale_factor=2.0), 2, {"convolve": 1}),
    "upsampling to a size": (
        lambda m, x: m.a(F.interpolate(x, [2 * n for n in x.shape[2:]], mode="nearest-exact")),
        2,
        {"convolve": 1},
    ),
    "pixel shuffle": (
        lambda m, x: F.conv2d(F.leaky_relu(F.pixel_shuffle(m.a(x), 2)), m.b.weight[:, :4]),
        2,
        {FUSED: 2, "region": 1},
    ),
    "trimmed": (lambda m, x: m.a(m.up(x)[..., 1:-2]), 1, {"convolve": 1, FUSED: 1}),
}
SMALL = {"reshape", "slice", "permute", "movedim", "unsqueeze", "expand", "clone"}


@pytest.mark.parametrize("name", BLOCKS)
def test_optimize_leaves_one_pass_between_two_layers(name, device):
    function, rank, wanted = BLOCKS[name]
    options = {"device": device, "dtype": dtype_for(name, device)}
    model, x = Block(function, rank).to(**options), image(rank, **options)

    optimized = convtune.optimize(model, x, layout="channels_last")

    assert_right(optimized, model, x)
    assert_right(optimized, model, image(rank, 3, more=3, **options))
    assert {k: n for k, n in operations(optimized.code).items() if k not in SMALL} == wanted


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_inductors_spelling_is_recognised(name, dynamic):
    function, rank, wanted = BLOCKS[name]
    dtype = dtype_for(name, "cpu")
    model, graphs = Block(function, rank).to(dtype), []
    compiled = torch.compile(model, backend=without_code_generation(graphs), dynamic=dynamic)

    assert_right(compiled, model, image(rank, dtype=dtype))
    if dynamic:
        assert_right(compiled, model, image(rank, 3, more=3, dtype=dtype))

    (found,) = map(operations, graphs)
    layers = (FUSED, WITH_STATISTICS, "convolve", "convolution", "statistics")
    assert [found[each] for each in layers] == [wanted.get(each, 0) for each in layers]


def test_a_concatenation_of_stored_tensors_is_not_copied(device):
    model = Block(lambda m, x: F.silu(m.wide(torch.cat([m.a(x), x], 1)) * m.k)).to(device)
    x = image(device=device)

    optimized = convtune.optimize(model, x, layout="channels_last")

    assert_right(optimized, model, x)
    assert operations(optimized.code) == {FUSED: 3}


def mean_before_a_norm(m, x):
    y = m.a(x)
    return y.mean((2, 3), keepdim=True) + m.norm(y) * y.var((2, 3), correction=0, keepdim=True)


def groups_in_channels_last(m, x):
    groups = m.norm(m.a(x)).flatten(2).reshape(2, 4, 4, -1)
    return groups.to(torch.bfloat16, memory_format=torch.channels_last).reshape(2, 16, -1) + 1


def many_steps_on_groups(m, x):
    groups = m.norm(m.a(x)).flatten(2)
    for _ in range(20):  # Each value has two uses, so there are 2**20 paths.
        groups = groups + groups.tanh()
    return groups.reshape(x.shape)


AWKWARD = {
    "view_as": lambda m, x: m.a(x).view_as(x.flatten(1)) * 2,
    "mean before a norm": mean_before_a_norm,
    "groups in channels-last": groups_in_channels_last,
    "many steps on groups": many_steps_on_groups,
    "bias of unknown size": lambda m, x: F.conv2d(x, m.a.weight, x[x > 0][:16]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_optimize_takes_awkward_programs(name, monkeypatch):
    if "unknown size" in name and torch.__version__ < "2.13":
        pytest.skip("torch.export cannot trace it")
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")  # Which compiles no kernels for regions.
    model, x = Block(AWKWARD[name]), image()

    assert_right(convtune.optimize(model, x, layout="channels_last"), model, x)


def test_statistics_as_outputs_keep_their_precision_and_their_own_memory(monkeypatch):
    def statistics(m, x):
        means = x.mean((2, 3)), x.mean((2, 3), keepdim=True)
        return m.a(x), *means, x.var((2, 3), correction=0), x.double().var((1, 2, 3), correction=0)

    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")
    model, x = Block(statistics), image()

    got, wanted = convtune.optimize(model, x, layout="channels_last")(x), model(x)
    got[1].zero_()

    torch.testing.assert_close(got[2:4], wanted[2:4])
    torch.testing.assert_close(got[4], wanted[4], rtol=1e-12, atol=0)


SCALED = {
    "one factor": lambda m, x: (m.valid(x) * m.k).relu(),
    "several": lambda m, x: (m.valid(x) * 2 * m.k * m.k).relu(),
    "a root": lambda m, x: (m.valid(x) * m.k.sqrt()).relu(),
    "after a residual": lambda m, x: (m.valid(x) + x[:, :, 2:, 2:]) * 0.3 * m.k,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SCALED)
def test_a_factor_after_a_sum_keeps_zeros_and_infinities(name, dtype):
    model, x = Block(SCALED[name]), torch.randint(0, 2, (2, 16, 12, 12)).to(dtype)
    model.valid.weight.fill_(1), model.valid.bias.fill_(-71)
    model.k[0, 0] = torch.inf
    compiled = torch.compile(model.to(dtype), backend=without_code_generation([]))

    got, wanted = compiled(x), model(x)

    for question in (torch.isnan, torch.isinf, torch.logical_not):
        assert question(wanted).any() and torch.equal(question(got), question(wanted))


@pytest.mark.parametrize("affine", [False, True])
def test_a_batch_norm_after_a_bias_is_part_of_the_layer(affine):
    norm, graphs = torch.nn.BatchNorm2d(16, affine=affine).eval().requires_grad_(False), []
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    model = torch.nn.Sequential(Block(lambda m, x: m.a(x)), norm, torch.nn.ReLU())

    assert_right(torch.compile(model, backend=without_code_generation(graphs)), model, image())
    assert operations(*graphs)[FUSED] == 1 and "relu" not in operations(*graphs)


def test_a_mean_with_two_symbolic_sizes():
    def statistics(m, x):
        y = m.a(x.flatten(0, 1))
        return y.view(*x.shape[:3], -1).mean(-1).flatten() + y.var(2, correction=0).flatten()

    model = Block(statistics, rank=1)
    compiled = torch.compile(model, backend=without_code_generation([]), dynamic=True)

    assert_right(compiled, model, torch.randn(2, 3, 16, 5))


def test_a_slice_of_a_strided_layers_gradient_at_odd_and_even_sizes():
    def longer(m, x):
        return F.conv1d(torch.cat([x * 2, x[..., :2].detach()], 2), m.a.weight, None, 2, 1)

    model, graphs = Block(longer, rank=1), []
    backend = without_code_generation(graphs, trains=True)
    compiled = torch.compile(model, backend=backend, dynamic=True)

    for more in (0, 1):
        x = image(1, more=more, requires_grad=True)
        got, wanted = (torch.autograd.grad(f(x).square().sum(), x) for f in (compiled, model))
        torch.testing.assert_close(got, wanted)
    assert len(graphs) == 1


def test_inductor_gets_no_view_as_the_output_of_a_strided_layer():
    model, graphs = Block(lambda m, x: F.conv2d(m.a(x), m.b.weight, stride=3)), []
    compiled = torch.compile(model, backend=without_code_generation(graphs), dynamic=True)

    assert_right(compiled, model, image())
    assert "permute" not in operations(*graphs)


@pytest.mark.gpu
def test_attention_with_one_wide_head():
    def attend(m, x):
        tokens = m.a(x).flatten(2).mT[:, None]
        return F.scaled_dot_product_attention(tokens * 3, tokens, tokens)

    model = Block(attend, width=320).cuda().bfloat16()
    x = torch.randn(2, 320, 96, 104, device="cuda", dtype=torch.bfloat16)

    optimized = convtune.optimize(model, x, layout="channels_last")

    assert_right(optimized, model, x)
    assert_right(optimized, model, x[..., :9, :9].clone())
    assert ("run_attention" in optimized.code) == (torch.cuda.get_device_capability() == (9, 0))


def test_folded_upsampling_keeps_a_nan_in_its_window(device, monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "tune" if device == "cuda" else "cached")
    options = {"device": device, "dtype": dtype_for("upsampling", device)}
    model, x = Block(upsampled(scale_factor=2.0)).to(**options), image(**options)
    optimized = convtune.optimize(model, x, layout="channels_last")
    x[0, 3, 5, 0] = x[1, 0, 11, 7] = torch.nan

    assert "convolve" in optimized.code
    assert torch.equal(optimized(x).isnan(), model(x).isnan())


@pytest.mark.parametrize(("taps", "is_timed"), [(3, False), (1, True)])
def test_layouts_are_not_timed_for_dense_layers_on_a_gpu(taps, is_timed, device, monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "tune")
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")
    timed = []
    monkeypatch.setattr(layout, "_faster_layout", lambda *_: timed.append(1) or "channels_last")
    options = {"device": device, "dtype": torch.bfloat16}

    convtune.optimize(torch.nn.Conv2d(16, 16, taps, **options).eval(), image(**options))

    assert bool(timed) == (is_timed or device == "cpu")
