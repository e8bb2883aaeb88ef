"""convtune::channelwise gives float64's results: for each function, size and kind of operand."""

import json
import math
import random
import weakref

import pytest
import torch
from graph_support import pretend_kernels

from convtune import ConvtuneWarning, InvalidProblem
from convtune.backends.kernels import channelwise as kernel
from convtune.backends.kernels import loading
from convtune.core.formula import FUNCTIONS, Formula, Result
from convtune.core.layouts import in_layout, is_dense
from convtune.integrations.torch import operators, untuned
from convtune.launch import nvrtc

pytestmark = pytest.mark.filterwarnings("error::convtune.ConvtuneWarning")


def gated(dtype="bfloat16", by_sample=False):
    """y = relu(x * scale + 0.5) * other, with its sum and the mean of x."""
    inputs = [("input", index) for index in range(3)]
    steps = (*inputs, ("mul", 0, 1), ("constant", 0.5), ("add", 3, 4), ("relu", 5), ("mul", 6, 2))
    results = Result(7, dtype), Result(7, "float32", "sum"), Result(0, "float32", "mean")
    return str(Formula(steps, results, by_sample))


def assert_gated(x, scale, other, by_sample=False):
    formula = gated(str(x.dtype).removeprefix("torch."), by_sample)
    y, total, mean = operators.run_formula([x, scale, other], formula)

    exact = (x.double() * scale.double() + 0.5).relu() * other.double()
    axes = [*[0] * (not by_sample), *range(2, x.dim())]
    assert y.dtype == x.dtype and is_dense(y.shape, y.stride(), "channels_last")
    torch.testing.assert_close(y, exact.to(x.dtype), rtol=2 * torch.finfo(x.dtype).eps, atol=1e-6)
    assert ((total - exact.sum(axes)).abs() <= 1e-6 * exact.abs().sum(axes) + 1e-6).all()
    torch.testing.assert_close(mean.double(), x.double().mean(axes), rtol=1e-5, atol=1e-6)


def image(*shape, device, dtype=torch.bfloat16):
    return in_layout(torch.randn(shape, device=device).to(dtype), "channels_last")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_function(dtype, device, launched):
    special = [0, 1e-6, -1e-3, 30, -700, 3e3, 1e7, math.inf, -math.inf, math.nan]
    x = torch.cat([torch.tensor(special), torch.randn(22) * 3]).view(1, 8, 4)
    inputs = [each.to(getattr(torch, dtype)) for each in (x, x.flip(2), x.roll(1))]
    steps = [("input", index) for index in range(3)]
    steps += [(name, *range(count)) for name, count in FUNCTIONS.items()]
    formula = Formula(tuple(steps), tuple(Result(i, dtype) for i in range(3, len(steps))))

    got = operators.run_formula([each.to(device) for each in inputs], str(formula))

    assert launched
    for ours, (name, count) in zip(got, FUNCTIONS.items(), strict=True):
        given = [each.double() for each in inputs[:count]]
        wanted = getattr(torch, name)(given[0] != 0 if name == "where" else given[0], *given[1:])
        tolerance = max(torch.finfo(ours.dtype).eps, 1e-5)
        close = {"rtol": tolerance, "atol": tolerance / 16, "equal_nan": True, "msg": name}
        torch.testing.assert_close(ours.cpu(), wanted.to(ours.dtype), **close)


@pytest.mark.parametrize("by_sample", [False, True])
def test_seeded_sizes(by_sample, device, launched):
    rng = random.Random(by_sample)
    sizes = [(1, 8, 1, 2), (2, 280, 3, 3), (3, 1048, 5, 1), (1, 24, 37, 41)]
    sizes += [(rng.randint(1, 5), 8 * rng.randint(1, 9), rng.randint(2, 30), 7) for _ in range(6)]
    if device == "cuda":
        sizes += [(33, 144, 56, 56), (130, 1152, 7, 7), (2, 32, 1031, 1024)]

    for shape in sizes:
        scale = torch.randn(1, shape[1], 1, 1, device=device)
        assert_gated(image(*shape, device=device), scale, image(*shape, device=device), by_sample)

    assert len({each.source() for each in launched}) == 2  # The formula's, and the one for parts.


@pytest.mark.parametrize(
    ("channels", "dtype"), [(6, torch.float16), (5, torch.bfloat16), (12, torch.float32)], ids=str
)
def test_narrow_vectors_and_other_ranks(channels, dtype, device, launched):
    for space in [(301,), (3, 4, 5)]:
        x = image(2, channels, *space, device=device, dtype=dtype)
        assert_gated(x, torch.randn(2, channels, *[1] * len(space), device=device), x.float())
    assert_gated(x, x[:1] > 0, x < 1)


OTHERS = {
    "channels-first": lambda x: x.contiguous(),
    "some channels of a wider image": lambda x: torch.cat([x, x], 1)[:, 16:],
    "misaligned channels": lambda x: torch.cat([x, x], 1)[:, 3:19],
    "with gaps between its rows": lambda x: torch.cat([x, x], 3)[..., :9],
    "one sample for all": lambda x: x[:1],
    "one number for each pixel": lambda x: x[:, :1],
    "one number for each sample": lambda x: x[:, :1, :1, :1],
    "expanded": lambda x: x[:, :, :1].expand_as(x),
    "a mask": lambda x: x > 0,
    "a mask for each pixel": lambda x: x[:, :1] > 0,
    "a mask for each channel": lambda x: x[:1, :, :1, :1] > 0,
    "negated": lambda x: torch.complex(x.float(), x.float()).conj().imag,
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_view_from_either_launcher(name, device, launched, launcher):
    x, other = (image(3, 16, 11, 9, device=device) for _ in range(2))
    scale = torch.randn(17, device=device)[1:].view(1, 16, 1, 1)

    for _ in range(2):
        assert_gated(x, scale, OTHERS[name](other))
    assert launched


def test_a_known_call_stays_out_of_python(device, launched, monkeypatch):
    monkeypatch.setenv("CONVTUNE_LAUNCHER", "native")
    x, scale = image(2, 8, 5, 5, device=device), torch.randn(1, 8, 1, 1, device=device)
    for _ in range(2):
        assert_gated(x, scale, x)

    monkeypatch.setattr(untuned.Entry, "run", None)
    assert_gated(x + 1, scale, x)


def test_sums_keep_their_bits_and_a_nan_stays_in_its_channel(device, launched):
    x, scale = image(4, 16, 30, 30, device=device), torch.ones(1, 16, 1, 1, device=device)
    first = operators.run_formula([x, scale, x], gated())[1]
    x[3, 5, 7, 7] = math.nan

    second = operators.run_formula([x, scale, x], gated())[1]

    assert second.isnan().nonzero().tolist() == [[5]]
    assert torch.equal(first[second.isfinite()], second[second.isfinite()])


def test_a_wrong_kernel_never_serves(device, launched, monkeypatch):
    code = kernel._code

    def wrong(formula, has_pixels):
        steps = tuple(("sub", *step[1:]) if step[0] == "add" else step for step in formula.steps)
        return code(Formula(steps, formula.results, formula.by_sample), has_pixels)

    monkeypatch.setattr(kernel, "_code", wrong)
    x, scale = image(2, 8, 5, 5, device=device), torch.randn(1, 8, 1, 1, device=device)

    with pytest.warns(ConvtuneWarning, match="differs from float64"):
        assert_gated(x, scale, x)
    assert_gated(-x, scale, x)


def test_tensor_operations_serve_where_no_kernel_can(device, launched, monkeypatch):
    x, scale = image(2, 8, 5, 5, device=device), torch.randn(1, 8, 1, 1, device=device)

    assert_gated(x, scale, x.half())
    empty, total, _ = operators.run_formula([x[:0], scale, x[:0]], gated())
    monkeypatch.setenv("CONVTUNE_MODE", "off")
    assert_gated(x, scale, x)

    assert empty.shape == (0, 8, 5, 5) and not total.any() and not launched


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_the_kernel_compiles(capability, monkeypatch):
    launched = []
    pretend_kernels(monkeypatch)
    monkeypatch.setattr(untuned, "_passed", {})
    monkeypatch.setattr(loading, "program", lambda each, *_: launched.extend(each) or 1 / 0)
    steps = [("input", 0), *((name, *[0] * count) for name, count in FUNCTIONS.items())]
    results = [Result(index, "bfloat16") for index in range(len(steps))]
    formula = Formula(tuple(steps), (*results, Result(1, "float32", "sum")))
    monkeypatch.setattr(kernel, "_LOADS", 1)

    with pytest.raises(ZeroDivisionError):
        operators.run_formula([image(2, 2, 50, device="cpu")], str(formula))

    assert all(nvrtc.compile_cubin(each.source(), capability) for each in launched)


STEPS, RESULTS = [["input", 0], ["neg", 0]], [[1, "float32", ""]]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("neg(x)", "is no formula"),
        ([[["input", 0], ["system", 0]], RESULTS], "known function"),
        ([[["input", 0], ["neg", 1]], RESULTS], "what comes before"),
        ([[["input", 0], ["neg", "0); f("]], RESULTS], "what comes before"),
        ([[["input", 0], ["constant", "1"]], RESULTS], "is no formula"),
        ([STEPS, [[2, "float32", ""]]], "a step and a dtype"),
        ([STEPS, [[1, "bfloat16", "sum"]]], "a step and a dtype"),
        ([STEPS, []], "inputs and results"),
    ],
)
def test_a_bad_formula_is_refused(formula, message):
    text = formula if isinstance(formula, str) else json.dumps([*formula, False])

    with pytest.raises(InvalidProblem, match=message):
        operators.run_formula([torch.ones(2, 3, 4)], text)


def test_tensor_operations_keep_only_the_steps_still_to_be_read(monkeypatch):
    steps = [("input", 0), *(("neg", index) for index in range(9)), ("add", 1, 9)]
    formula = Formula(tuple(steps), (Result(10, "float32"), Result(4, "float32")))
    made, alive = [], []

    def neg(x):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref(y := -x))
        return y

    monkeypatch.setattr(torch, "neg", neg)
    total, fourth = formula.evaluate([x := torch.randn(2, 3, 4)], torch.float32)

    assert torch.equal(total, -2 * x) and torch.equal(fourth, x)
    assert max(alive) == 3  # The first, the fourth and the latest.


def test_bad_inputs_are_refused():
    x = torch.ones(2, 8, 4, 4)

    for inputs, message in [
        ([x, x], "needs 3 inputs"),
        ([x, x, x[0]], "the same 3 to 5 axes"),
        ([x, x, x[:, :, :1]], "all its space"),
        ([x, x, x[:, :4]], r"got torch.float32 \[2, 4, 4, 4\]"),
        ([x, x, x.double()], "got torch.float64"),
    ]:
        with pytest.raises(InvalidProblem, match=message):
            operators.run_formula(inputs, gated())
