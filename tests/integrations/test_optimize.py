"""convtune.optimize gives the model's own results, from fewer operations."""

import copy
import io
import re
import threading
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only

import convtune
from convtune import CannotOptimize
from convtune.integrations.torch.freezing import layout as timing

LAST, FIRST = "channels_last", "channels_first"
FUSED = "fused_conv_inference"

pytestmark = [
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("error:.*far from the original"),
]


@pytest.fixture(autouse=True)
def untuned(store, monkeypatch):
    """Most of these tests are about graphs, whichever algorithm runs the layers."""
    monkeypatch.setenv("CONVTUNE_MODE", "cached")


@pytest.fixture
def tuned(untuned, monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "tune")
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")


def batch_norm(channels, kind=nn.BatchNorm2d):
    norm = kind(channels).requires_grad_(False)
    norm.weight.uniform_(0.5, 1.5), norm.bias.normal_()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return norm


class Net(nn.Module):
    """Runs function(self, *inputs). Has two convolutions, a batch norm and a constant to use."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1, bias=False)
        self.norm = batch_norm(8)
        self.register_buffer("k", torch.rand(8, 1, 1) + 0.5)
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def block(m, x):
    y = m.norm(m.a(x))
    y += x
    return y.relu_()


def image(batch=2, **options):
    return torch.randn(batch, 8, 6, 8, **options)


def operations(optimized):
    return Counter(re.findall(r"(?:torch\.ops\.\w+\.|_call_)(\w+)", optimized.code))


def assert_same(optimized, model, *args, tolerance=1e-4, **kwargs):
    """Structure, dtypes, strides and values, of the results and of the inputs afterwards."""
    sides = []
    for each in (optimized, model):
        given = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        with torch.no_grad():
            sides.append(tree_flatten((each(*given[0], **given[1]), given)))
    assert sides[0][1] == sides[1][1]
    for got, wanted in zip(sides[0][0], sides[1][0], strict=True):
        if isinstance(wanted, torch.Tensor):
            torch.testing.assert_close(
                got, wanted, rtol=tolerance, atol=tolerance, check_stride=True
            )
        else:
            assert got == wanted


def checked(model, *args, layout=LAST, tolerance=1e-4):
    optimized = convtune.optimize(model, args, layout=layout)
    assert_same(optimized, model, *args, tolerance=tolerance)
    return optimized


def frozen_norm(m, x):
    scale = m.norm.weight * (m.norm.running_var + 1e-5).rsqrt()
    shift = m.norm.bias - m.norm.running_mean * scale
    return F.relu(m.a(x) * scale.reshape(1, -1, 1, 1) + shift.reshape(1, -1, 1, 1))


def silu_by_hand(m, x):
    y = m.a(x)
    return torch.sigmoid(y) * y


FULLY_FUSED = {
    "block": (block, 1),
    "side first, with alpha": (lambda m, x: torch.add(x, m.a(x), alpha=-0.5).relu(), 1),
    "side second, with alpha": (lambda m, x: m.a(x).add_(x, alpha=3), 1),
    "side subtracted": (lambda m, x: m.a(x) - x, 1),
    "subtracted from side": (lambda m, x: x - m.a(x), 1),
    "into a copy of the side": (lambda m, x: x.clone().add_(m.a(x)), 1),
    "constant side": (lambda m, x: m.a(x) + m.k.expand(2, 8, 6, 8).cumsum(3), 1),
    "two convolutions": (lambda m, x: F.relu(m.norm(m.a(x)) + m.norm(m.b(x))), 2),
    "input and side at once": (lambda m, x: (y := m.a(x)) + m.b(y), 2),
    "frozen norm": (frozen_norm, 1),
    "arithmetic": (lambda m, x: (2 - m.k * m.b(x)) / m.k / 3 - m.k, 1),
    "relu6": (lambda m, x: F.relu6(m.a(x) * 9, inplace=True), 1),
    "hardtanh": (lambda m, x: F.hardtanh_(m.a(x) * 9, 0, 6), 1),
    "clamp": (lambda m, x: m.a(x).clamp(min=0), 1),
    "leaky_relu": (lambda m, x: F.leaky_relu_(m.a(x), 0.3), 1),
    "silu": (lambda m, x: F.silu(m.a(x), inplace=True), 1),
    "silu by hand": (silu_by_hand, 1),
    "gelu": (lambda m, x: F.gelu(m.a(x)), 1),
    "hardswish": (lambda m, x: F.hardswish(m.a(x), inplace=True), 1),
    "mish": (lambda m, x: F.mish(m.a(x)), 1),
    "dropout": (lambda m, x: F.dropout(m.a(x), training=False).relu(), 1),
    "dead code": (lambda m, x: (m.b(x).exp(), m.a(x))[1], 1),
    "padding": (lambda m, x: m.a(F.pad(F.pad(x, (0, 1, 2, 3)), (1, 0))), 1),
    "same": (lambda m, x: F.conv2d(x, m.a.weight[..., :2], padding="same", dilation=(2, 3)), 1),
    "valid": (lambda m, x: F.conv2d(x, m.a.weight, padding="valid", stride=2), 1),
    "weight from the input": (lambda m, x: F.conv2d(m.a(x), x).relu(), 2),
    "scaled residual": (lambda m, x: (x + m.a(x)) / 2**0.5, 1),
    "causal slice": (lambda m, x: m.a(F.pad(x, (2, 2)))[..., :-3].relu(), 1),
    "computed weight": (lambda m, x: F.conv2d(x, m.a.weight / m.a.weight.std()), 1),
    "convtune.conv": (lambda m, x: m.norm(convtune.conv(x, m.a.weight, None, 2, "same")), 1),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", FULLY_FUSED)
def test_nothing_is_left_but_the_convolutions(name):
    function, count = FULLY_FUSED[name]

    assert operations(checked(Net(function), image())) == {FUSED: count}


def used_twice(m, x):
    y = m.a(x)
    return m.norm(y), y


def added_to_itself(m, x):
    y = m.a(x)
    return y + y


LEFT_ALONE = {
    "used twice": (used_twice, "batch_norm"),
    "added to itself": (added_to_itself, "add"),
    "broadcast side": (lambda m, x: m.a(x) + x[:, :1], "add"),
    "broadcast result": (lambda m, x: m.a(x[:1]) + x, "add"),
    "wider side": (lambda m, x: m.a(x) + x.double(), "add"),
    "two sides": (lambda m, x: m.a(x) + x + x, "add"),
    "add after the activation": (lambda m, x: m.a(x).relu() + x, "add"),
    "norm after the activation": (lambda m, x: m.norm(m.a(x).relu()), "batch_norm"),
    "norm after the side": (lambda m, x: m.norm(m.a(x) + x), "batch_norm"),
    "scale by column": (lambda m, x: m.a(x) * m.k.flatten(), "mul"),
    "divisor": (lambda m, x: m.k / (m.a(x) + 50), "div"),
    "division by zero": (lambda m, x: m.a(x) / (m.k * 0), "div"),
    "tanh gelu": (lambda m, x: F.gelu(m.a(x), approximate="tanh"), "gelu"),
    "other bounds": (lambda m, x: F.hardtanh(m.a(x), 0, 1), "hardtanh"),
    "reflection": (lambda m, x: m.a(F.pad(x, (1, 1, 1, 1), "reflect")), "pad"),
    "padding with ones": (lambda m, x: m.a(F.pad(x, (1, 1), value=1)), "pad"),
    "cropping": (lambda m, x: m.a(F.pad(x, (-1, 1))), "pad"),
    "padded channels": (lambda m, x: m.a(F.pad(x[:, 1:], (0, 0, 0, 0, 1, 0))), "pad"),
    "no batch axis": (lambda m, x: m.a(x[0]), "conv2d"),
    "batch statistics": (
        lambda m, x: F.batch_norm(m.a(x), None, None, training=True),
        "_native_batch_norm_legit",
    ),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_does_not_fit_an_epilogue_stays(name):
    function, operation = LEFT_ALONE[name]

    assert operations(checked(Net(function), image()))[operation] == 1


def through_an_alias(m, x):
    y = m.a(x)
    earlier = y[:, :4]
    y.relu_()
    return earlier + 1


def through_dropout(m, x):
    y = m.a(x)
    F.dropout(y, training=False).relu_()
    F.dropout2d(y, p=0).sub_(1)
    return y


def through_undeclared_aliases(m, x):
    y = m.a(x)
    y.type_as(x).relu_()
    torch.einsum("nchw->nhwc", y).sub_(1)
    torch.broadcast_tensors(y, x)[0].mul_(2)
    return y


def side_changed_meanwhile(m, x):
    side = x * 2
    y = m.a(side)
    side[:, 1].zero_()
    return y + side


def input_overwritten(m, x):
    before = x.clone()
    x += m.a(x)
    return m.b(before), x.relu_()


def branching(m, x):
    return torch.cond(x.sum() > 0, lambda y: y.view(-1) + 1, lambda y: y.view(-1) - 1, (m.a(x),))


TRICKY = {
    "through an alias": through_an_alias,
    "through dropout": through_dropout,
    "through undeclared aliases": through_undeclared_aliases,
    "side changed meanwhile": side_changed_meanwhile,
    "input overwritten": input_overwritten,
    "view": lambda m, x: m.a(x).relu().view(x.size(0), -1),
    "channel shuffle": lambda m, x: m.b(m.a(x).view(2, 2, 4, 6, 8).transpose(1, 2).flatten(1, 2)),
    "views as results": lambda m, x: (m.a(x)[:, 1:, ::2].mT, *m.b(x).chunk(2, 1)),
    "as_strided": lambda m, x: m.a(x)[1:].as_strided((5, 5), (7, 2), 3) + 1,
    "as_strided of a copy": lambda m, x: m.a(x)[1:].clone().as_strided((5,), (3,), 0) + 1,
    "view as complex": lambda m, x: torch.view_as_complex(m.a(x)[..., :2]).abs(),
    "view as bytes": lambda m, x: m.a(x).view(torch.uint8).view(torch.float32),
    "channels-last result": lambda m, x: m.a(x).contiguous(memory_format=torch.channels_last),
    "pooled result": lambda m, x: F.adaptive_avg_pool2d(m.a(x), 1),
    "sizes from data": lambda m, x: m.a(x)[x > 0],
    "other normalisations": lambda m, x: F.instance_norm(F.group_norm(m.a(x), 2)),
    "cond": branching,
    "no convolution": lambda m, x: x + m.k,
}


@pytest.mark.parametrize("name", TRICKY)
def test_aliases_and_strides_behave_as_in_the_original(name):
    model, x = Net(TRICKY[name]), image()

    assert_same(convtune.optimize(model, x, layout=LAST), model, image())


def test_results_share_no_memory_that_the_originals_do_not():
    model = Net(lambda m, x: (x.clone(), y := m.a(x), y.clone(), (m.k * 2)[1:]))
    x = image()
    optimized, before = checked(model, x, layout=FIRST), x.clone()

    results = optimized(x)
    for index, result in enumerate(results):
        result.fill_(index)

    assert [result.unique().item() for result in results] == [0, 1, 2, 3]
    assert torch.equal(x, before)
    assert_same(optimized, model, x)


def test_an_input_with_gaps_is_traced_with_them():
    model, whole = Net(lambda m, x: m.a(x.contiguous().relu_())), image()
    x, before = whole[..., 1::2], whole.clone()

    torch.testing.assert_close(convtune.optimize(model, x, layout=LAST)(x), model(x))
    assert torch.equal(whole, before)


def test_an_overwritten_input_may_not_overlap_another():
    x = image()
    optimized = checked(Net(lambda m, x, y: m.a(x.relu_()) + y), x, x)

    with pytest.raises(CannotOptimize, match="changes input 0 in place"):
        optimized(x, x)


@pytest.mark.parametrize("layout", [LAST, FIRST])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_rank_and_transposed_convolutions(rank, layout):
    conv, transposed, norm = (
        getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "BatchNorm")
    )
    model = nn.Sequential(
        *(conv(4, 6, 3, 2, 1, groups=2), batch_norm(6, norm), nn.ReLU()),
        *(transposed(6, 4, 3, 2, 0, 1, groups=2), batch_norm(4, norm), nn.ReLU()),
    ).eval()

    optimized = checked(model, torch.randn(2, 4, *[5] * rank), layout=layout)

    assert operations(optimized) == {FUSED: 1, "convolve": 1, "relu": 1}


def test_odd_widths_between_convolutions_are_padded(tuned, monkeypatch):
    def excite(m, x):
        y = m.expand(x)
        return x * m.last(m.middle(y).relu().mean((2, 3), True)).sigmoid()

    inner = nn.Sequential(nn.Conv2d(8, 14, 1), nn.SiLU(), nn.Conv2d(14, 14, 3, groups=14))
    last = nn.Sequential(nn.Conv2d(10, 3, 1), nn.ReLU(), nn.Conv2d(3, 8, 1))
    model = Net(excite, expand=inner, middle=nn.Conv2d(14, 10, 1), last=last)
    seen = []
    monkeypatch.setattr("convtune.runtime.state.observers", [seen.append])

    optimized = checked(model, image())

    widths = [decision.problem.weight[:2] for decision in seen]
    assert widths == [(16, 8), (16, 1), (10, 16), (8, 10), (8, 8)]
    assert operations(optimized) == {FUSED: 5, "mean": 1, "softplus_backward": 1}


def test_a_gate_saturates_like_a_sigmoid():
    gates = torch.tensor([-torch.inf, -200, -30, 0, 30, 100, 200, torch.inf]).view(8, 1, 1)

    optimized = checked(Net(lambda m, x, g: g.sigmoid() * x), image(), gates, tolerance=1e-6)

    assert operations(optimized) == {"softplus_backward": 1}


def test_weights_are_rounded_once():
    model = Net(lambda m, x: m.norm(m.b(x)))
    model.norm.bias.zero_(), model.norm.running_mean.zero_()
    one_hot = torch.eye(8).view(8, 8, 1, 1)
    exact = copy.deepcopy(model).double()(one_hot.double())

    with torch.autocast("cpu"):
        optimized = convtune.optimize(model, one_hot, layout=LAST)

    assert torch.equal(optimized(one_hot), exact.bfloat16())


def test_weights_that_would_overflow_are_not_folded():
    model = Net(lambda m, x: m.b(x) * 1e3 * 1e4).half()

    optimized = checked(model, image().half() * 1e-3, tolerance=20)

    assert operations(optimized) == {FUSED: 1, "mul": 1}


def test_weights_that_would_underflow_are_not_folded():
    model = Net(lambda m, x: m.b(x) / 1e3 / 1e4).half()

    optimized = checked(model, image().half() * 1e4, tolerance=1e-5)

    assert operations(optimized) == {FUSED: 1, "div": 1}


@pytest.mark.parametrize(("dtype", "std", "mean"), [("bfloat16", 1, 1e3), ("float16", 3e4, 6e3)])
def test_a_result_that_autocast_leaves_wide_is_not_rounded(dtype, std, mean):
    model = Net(lambda m, x: m.norm(m.b(x * 3)) * (m.k * std) + m.k * mean)

    with torch.autocast("cpu", getattr(torch, dtype)):
        optimized, x = convtune.optimize(model, image(), layout=LAST), image()
        torch.testing.assert_close(optimized(x), model(x), rtol=0, atol=0.2 * std)

    assert "batch_norm" not in operations(optimized)


def test_constants_that_differ_in_the_sign_of_zero_stay_apart():
    checked(Net(lambda m, x: (x.copysign(torch.zeros(8)), x.copysign(-torch.zeros(8)))), image())


def test_the_autocast_of_the_optimize_call_holds(device):
    same = nn.Conv2d(8, 8, 3, padding="same")
    model = Net(lambda m, x: m.b(frozen_norm(m, x)) + m.same(x), same=same).to(device)
    autocast = torch.autocast(device, torch.bfloat16)
    with autocast:
        optimized = convtune.optimize(model, image(device=device), layout=LAST)

    assert set(operations(optimized)) == {FUSED, "_to_copy"}
    assert_same(optimized, autocast(model.forward), image(3, device=device), tolerance=0.05)


def test_the_autocast_of_a_call_outranks_it():
    model = Net(block)
    optimized = checked(model, image())

    with torch.autocast("cpu"):
        assert_same(optimized, model, image(), tolerance=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tuned_model_in_the_faster_layout(dtype, device, tuned):
    model = Net(lambda m, x: m.b(block(m, x)).flatten(1)).to(device, dtype)
    x = image(device=device, dtype=dtype)
    before = convtune.stats().problems_tuned

    optimized = checked(model, x, layout=None, tolerance=1e-4 if dtype == torch.float32 else 0.05)

    assert optimized.layout in (LAST, FIRST)
    assert 2 <= convtune.stats().problems_tuned - before <= 4


@pytest.mark.parametrize(
    ("slowness", "winner", "timed"), [(3, LAST, 1), (1.01, LAST, 2), (0.5, FIRST, 2)]
)
def test_the_contest_ends_once_a_layout_cannot_catch_up(
    slowness, winner, timed, tuned, monkeypatch
):
    layouts, wholes = [], iter([0, 0, slowness, 1])

    def layer_seconds(node, layout, operands):
        layouts.append(layout)
        return slowness if layout == FIRST else 1

    monkeypatch.setattr(timing, "_layer_seconds", layer_seconds)
    monkeypatch.setattr(timing, "_seconds", lambda *_: next(wholes))

    optimized = checked(Net(lambda m, x: m.b(m.a(m.a(x)))), image(), layout=None)

    assert optimized.layout == winner
    assert Counter(layouts) == {LAST: 2, FIRST: timed}


@pytest.mark.parametrize("example", [1, 2])
def test_other_sizes_work(example):
    def special_at_one(m, x):
        pooled = block(m, x).mean((2, 3)).squeeze()
        return pooled if len(x) < 3 else -pooled

    model = Net(special_at_one)
    optimized = checked(model, image(example))

    for x in (image(1), image(2), torch.randn(3, 8, 5, 5), image(0)):
        assert_same(optimized, model, x)
    with pytest.raises(CannotOptimize, match=r"itself fails on .*\[2, 7, 6, 8\]"):
        optimized(image()[:, 1:])


def test_all_sizes_share_the_weights():
    optimized = checked(Net(block), image())
    optimized(image(1))

    first, second = (each.function.args for each in optimized._variants.frozen.values())

    assert len(first) == 2
    assert list(map(id, first)) == list(map(id, second))


def test_keywords_and_nested_results():
    def nested(m, x, extras=(), flip=False):
        return {"y": [m.a(x) + sum(extras), None], "flip": flip, "z": (-x if flip else x,)}

    model = Net(nested)
    example = {"x": image(), "extras": [image(), image()], "flip": True}
    optimized = convtune.optimize(model, example, layout=LAST)

    assert_same(optimized, model, **example)
    assert_same(optimized, model, **example | {"flip": False})
    assert_same(optimized, model, image())
    with pytest.raises(CannotOptimize, match="got object"):
        optimized(image(), flip=object())


@pytest.mark.filterwarnings("ignore:.*weight_norm", "ignore:.*assigned during export")
def test_the_original_and_the_result_are_independent():
    model, x = Net(block), image()
    nn.utils.weight_norm(model.a)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    optimized = convtune.optimize(model, x)

    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.a.parameters())
    wanted = model(x)
    for tensor in model.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(optimized(x), wanted)
    torch.testing.assert_close(optimized(x[:1]), wanted[:1])


def test_random_operations_stay_random():
    model, x = Net(lambda m, x: torch.randn_like(m.a(x)) + torch.rand(8)), image()
    optimized = convtune.optimize(model, x, layout=LAST)

    torch.manual_seed(1)
    got = [optimized(x), optimized(x)]
    torch.manual_seed(1)

    torch.testing.assert_close(got, [model(x), model(x)])


def test_it_copies_and_saves_and_records_no_gradients():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), batch_norm(8), nn.Linear(8, 2)).eval()
    with torch.inference_mode():
        optimized = checked(model, image())
    torch.save(optimized, file := io.BytesIO())
    file.seek(0)

    assert_same(copy.deepcopy(optimized).to("cpu"), model, image())
    assert_same(torch.load(file, weights_only=False), model, image())
    assert not optimized(image(requires_grad=True)).requires_grad
    with pytest.raises(CannotOptimize, match="move the original"):
        optimized.half()


def test_it_meets_new_sizes_under_torch_compile():
    model = Net(block)
    compiled = torch.compile(checked(model, image()), backend="aot_eager")

    for batch in (2, 3):
        assert_same(compiled, model, image(batch))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_what_it_cannot_do_is_refused():
    x = image()
    optimized = checked(Net(block), x)

    with pytest.raises(CannotOptimize, match="original for forward-mode AD"):
        torch.func.jvp(optimized, (x,), (x,))
    with pytest.raises(CannotOptimize, match="trace the original"):
        torch.jit.trace(optimized, x)
    for unfit in (x.to_sparse(), x.to("meta")):
        with pytest.raises(CannotOptimize, match="dense tensors that hold data"):
            optimized(unfit)
    with pytest.raises(CannotOptimize, match="no TorchScript"):
        convtune.optimize(torch.jit.script(nn.Conv2d(8, 8, 1)).eval(), x)


@pytest.mark.gpu
def test_it_is_captured_in_a_cuda_graph(tuned):
    model, x = Net(block).cuda(), image(device="cuda")
    optimized = convtune.optimize(model, x, layout=LAST)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = optimized(x)
        with pytest.raises(CannotOptimize, match="once before the capture"):
            optimized(x[:1])

    x.normal_()
    graph.replay()

    torch.testing.assert_close(out, model(x), rtol=1e-4, atol=1e-4)


def partly_training():
    model = Net(block)
    model.norm.train()
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Net(block).train(), r"the model is in training mode: call model.eval\(\)"),
        (partly_training, "submodule norm is in training mode"),
        (lambda: Net(lambda m, x: x if x.sum() > 0 else -x), r"cannot export Net.*enable\(\)"),
        (lambda: Net(lambda m, x: x * m.k.add_(1)), "changes its own k"),
        (lambda: Net(block, lock=threading.Lock()), "deepcopy fails on Net"),
        (lambda: Net(block, a=nn.LazyConv2d(8, 1)), "submodule a is lazy"),
    ],
)
def test_a_refusal_says_what_to_do(make, message):
    with pytest.raises(CannotOptimize, match=message):
        convtune.optimize(make(), image())


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        convtune.optimize(block, image())
    with pytest.raises(TypeError, match="a tensor, a tuple"):
        convtune.optimize(Net(block), image().numpy())
    with pytest.raises(ValueError, match="layout must be"):
        convtune.optimize(Net(block), image(), layout="NHWC")


def test_state_that_export_misses_gets_a_warning():
    calls = iter(range(1, 9))

    with pytest.warns(convtune.ConvtuneWarning, match="far from the original"):
        convtune.optimize(Net(lambda m, x: m.a(x) * next(calls)), image(), layout=LAST)


def test_a_pretrained_resnet_keeps_its_logits_and_no_batch_norm(device):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    except OSError as error:
        pytest.skip(f"microsoft/resnet-50 cannot be fetched: {error}")
    model = model.to(device)
    size = 224 if device == "cuda" else 96
    images = F.interpolate(torch.randn(2, 3, 7, 7, device=device), size=size, mode="bicubic")

    optimized = convtune.optimize(model, {"pixel_values": images}, layout=LAST)

    assert model(images).logits.std() > 0.5
    assert_same(optimized, model, pixel_values=images, tolerance=1e-3)
    others = {"max_pool2d": 1, "adaptive_avg_pool2d": 1, "reshape": 1, "linear": 1}
    # The code calls these two by their Python names, not through torch.ops.
    direct_calls = Counter(re.findall(r"= \w+(?:\._C\._nn)?\.(reshape|linear)\(", optimized.code))
    assert operations(optimized) + direct_calls == {FUSED: 53} | others


def test_a_model_whose_weights_are_buffers_refuses_to_move_too():
    class Blur(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.ones(1, 1, 3, 3) / 9)

        def forward(self, x):
            return torch.nn.functional.conv2d(x, self.weight)

    fast = convtune.optimize(Blur().eval(), torch.randn(1, 1, 8, 8), layout="channels_first")

    assert fast.float().cpu() is fast
    with pytest.raises(convtune.CannotOptimize, match=r"cannot move to torch\.float16"):
        fast.half()
