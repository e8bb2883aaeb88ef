"""The generated kernel gives PyTorch's results: for each operation, and for awkward tensors."""

import math

import pytest
import torch
import torch.nn.functional as F
from graph_support import pretend_kernels
from torch.fx.experimental.proxy_tensor import make_fx

from convtune import ConvtuneWarning
from convtune.backends.kernels import loading, pointwise
from convtune.core.fusion import ACTIVATIONS
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.regions import fuse_regions
from convtune.launch import nvrtc

pytestmark = pytest.mark.filterwarnings("error::convtune.ConvtuneWarning")


def as_regions(function, *inputs):
    module = make_fx(function, tracing_mode="fake", pre_dispatch=True)(*inputs)
    fuse_regions(module.graph)
    module.recompile()
    regions = [nodes.constant(node) for node in module.graph.nodes if nodes.is_constant(node)]
    return lambda *given: module(*regions, *given)


def assert_like_float64(function, *inputs):
    got = as_regions(function, *inputs)(*inputs)
    exact = function(*(x.double() for x in inputs))
    for ours, theirs, wanted in zip(got, function(*inputs), exact, strict=True):
        assert ours.dtype == theirs.dtype
        tolerance = max(torch.finfo(ours.dtype).eps, 1e-5)
        torch.testing.assert_close(
            ours, wanted.to(ours.dtype), rtol=tolerance, atol=tolerance / 16, equal_nan=True
        )


def arithmetic(x):
    y = x * 1.5
    sums = torch.add(y, x, alpha=2), torch.sub(y, x, alpha=3), 2 - y, -y, y / 3, y.abs()
    powers = y.sqrt(), y.rsqrt(), y.reciprocal(), y**2, y**3, y**-0.5
    return *sums, *powers, y.clamp(-1, 2), y.clamp(max=0), y.clamp_min(1), F.hardtanh(y, -2, 3)


def functions(x):
    y = x + 0
    rows = (row.tensor(y, 0.25, False) for name, row in ACTIVATIONS.items() if name != "gelu")
    return y.exp(), y.log(), y.sin(), y.cos(), y.tanh(), y.sigmoid(), F.elu(y, 0.5), *rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("function", [arithmetic, functions])
def test_each_operation(function, dtype, device, launched):
    special = [0, 1e-6, -1e-3, 30, -700, 3e3, 1e7, math.inf, math.nan]
    x = torch.cat([torch.tensor(special), torch.randn(23) * 3]).to(device, dtype)

    assert_like_float64(function, x)
    assert len(launched) == 1


@pytest.mark.parametrize("length", [7, 96, 2056])
def test_sums_of_any_length_and_their_results(length, device, launched):
    def norms(x, weight):
        total = x.sum(-1, keepdim=True)
        return (
            F.layer_norm(x + total * 0, [length], weight, weight),
            (total + 1) * 2,
            (x + total * 0).softmax(-1),
            F.rms_norm(x + total * 0, [length], None, 1e-3),
        )

    x, weight = torch.randn(3, 5, length, device=device), torch.randn(length, device=device)

    assert_like_float64(norms, x.half(), weight.half())
    assert len(launched) == 1


AWKWARD = {
    "misaligned": lambda x: x.flatten()[1:-95].view(4, 33, 24),
    "with gaps": lambda x: x[:, :, ::2],
    "transposed": lambda x: x.mT,
    "repeated": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_operands(name, device, launched, monkeypatch):
    monkeypatch.setattr(pointwise, "_FEW_THREADS", 0)
    x = AWKWARD[name](torch.randn(4, 34, 24, device=device).bfloat16())
    other, by_row = torch.randn(x.shape, device=device), torch.randn(4, 1, 1, device=device)

    assert_like_float64(lambda x, y, z: [F.gelu(y * z + x)], x, other, by_row)
    assert [each.constants["ITEMS"] for each in launched] == [4]


def test_a_product_minus_itself_is_zero(device, launched):
    x = torch.randn(64, device=device)

    assert not as_regions(lambda x, y: x * x - y, x, x * x)(x, x * x).any()


def test_a_wrong_kernel_does_not_serve(device, launched, monkeypatch):
    launch = pointwise.launch
    monkeypatch.setattr(
        pointwise, "launch", lambda text, *rest: launch(text.replace("+", "-"), *rest)
    )
    x = torch.randn(4, 8, device=device)
    function = as_regions(lambda x: x * 2 + 1, x)

    with pytest.warns(ConvtuneWarning, match="differs from float64"):
        assert torch.equal(function(x), x * 2 + 1)
    assert torch.equal(function(-x), -x * 2 + 1)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_the_kernel_compiles(capability, monkeypatch):
    launched = pretend_kernels(monkeypatch)
    monkeypatch.setattr(loading, "program", lambda launches, *_: launched.extend(launches) or 1 / 0)
    x = torch.randn(4, 96).bfloat16()

    with pytest.raises(ZeroDivisionError):
        as_regions(lambda x: functions(x / x.var(-1, keepdim=True)), x)(x)

    assert nvrtc.compile_cubin(launched[0].source(), capability)


def test_a_negated_view_is_not_taken_for_the_plain_one(device, launched):
    z = torch.randn(8, dtype=torch.complex64, device=device)
    function = as_regions(lambda x: x * 2 + 1, z.imag)

    for x in (z.imag, z.conj().imag):
        assert torch.equal(function(x), x * 2 + 1)
