"""The fused operators' entries, in both launchers. On a CPU, a callback stands in for a kernel."""

import ctypes
import math
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from launch_support import call
from support import exact_fused, favouring
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import convtune
from convtune.backends import registry
from convtune.backends.base import Algorithm, Operands
from convtune.backends.program_plan import ProgramPlan
from convtune.core import torch_internals
from convtune.core.layouts import dense_strides
from convtune.integrations.torch import operators
from convtune.integrations.torch.fused import FusedCall
from convtune.launch.program import Slot
from convtune.runtime import autotuner

WAYS = ["fused_conv", "fused_conv_inference", "call_fused_conv", "call_fused_conv_inference"]


class Kernel(Algorithm):
    """Sees only words, and fails unless each address is aligned."""

    name = "kernel"
    built_in = False

    def supports(self, fusion):
        return True

    def __init__(self):
        self.status = self.runs = self.in_python = 0

    def configs(self, problem, limits):
        return [{}]

    def prepare(self, problem, config, limits):
        def at(address, shape):
            memory = (ctypes.c_float * math.prod(shape)).from_address(address)
            flat = torch.frombuffer(memory, dtype=torch.float32)
            return flat.as_strided(shape, dense_strides(shape, problem.layout))

        def vector(address):
            return at(address, [problem.bias_size]) if address else None

        def factor(kind, word):
            if kind == "scalar":
                return struct.unpack("<f", struct.pack("<Q", word)[:4])[0]
            return vector(word) if kind == "channel" else 1.0

        def run(*words):
            self.runs += 1
            bias, side, scale, side_scale = words[3:]
            extras = (
                at(side, problem.output) if problem.epilogue.has_side_input else None,
                factor(problem.epilogue.scale, scale),
                factor(problem.epilogue.side_scale, side_scale),
            )
            operands = Operands.of([*map(at, words, problem.shapes), vector(bias), *extras])
            operands.out.copy_(exact_fused(problem, operands)[0])
            return self.status or any(address % 16 for address in words[:5])

        slots = (Slot.A, Slot.B, Slot.OUT, Slot.BIAS, Slot.SIDE, Slot.SCALE, Slot.SIDE_SCALE)
        return ProgramPlan(problem, [call(run, *slots)], fuses_bias=True)


@pytest.fixture
def kernel(launcher, monkeypatch):
    """Wins every problem. `.in_python` counts the calls that reach the operators' Python kernel."""
    kernel, answer = Kernel(), operators.answer

    def counted(fused_call):
        kernel.in_python += 1
        return answer(fused_call)

    monkeypatch.setattr(operators, "answer", counted)
    autotuner.forget()
    registry.add(kernel)
    with favouring("kernel"):
        yield kernel


def arguments(rank=2, **changes):
    x, w = torch.randn(2, 4, *[5] * rank), torch.randn(6, 4, *[3] * rank)
    operands = (x, w, torch.randn(6), torch.randn(2, 6, *[5] * rank))
    window = (*[[1] * rank] * 4, 1)
    whole = FusedCall(*operands, 0.5, None, -2.0, None, *window, "leaky_relu", 0.1, False)
    return whole._replace(**changes)


def check(given, way="call_fused_conv"):
    got = getattr(operators, way)(*given[:16])
    scale = given.scale if given.scales is None else given.scales
    side_scale = given.side_scale if given.side_scales is None else given.side_scales
    with torch.no_grad():
        extras = (given.side, scale, side_scale)
        operands = Operands.of([given.input, given.weight, got, given.bias, *extras])
        wanted = exact_fused(given.problem(), operands)[0].float()
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    assert got.stride() == dense_strides(got.shape, given.layout) and got._base is None
    return got


def learn(kernel, given):
    """The first call of a process installs the launcher's kernels, and the next leaves an entry."""
    check(given)
    check(given)
    kernel.runs = kernel.in_python = 0


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("enabled", [False, True])
def test_a_known_call_takes_new_tensors_and_scales(kernel, launcher, way, enabled):
    if enabled:
        convtune.enable()
    learn(kernel, arguments())

    check(arguments(scale=0.3, side_scale=1e-3), way)

    assert (kernel.runs, kernel.in_python) == (1, launcher == "python")


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_operands_are_copied_as_the_kernel_needs_them(kernel, launcher, rank):
    def awkward():
        given = arguments(rank, channels_last=True)
        shifted = torch.randn(given.side.numel() + 1)[1:].view(given.side.movedim(1, -1).shape)
        vectors = {"scales": torch.randn(6).half(), "side_scales": torch.randn(()).expand(6)}
        return given._replace(bias=torch.randn(7)[1:], side=shifted.movedim(-1, 1), **vectors)

    learn(kernel, awkward())
    check(awkward())

    assert (kernel.runs, kernel.in_python) == (1, launcher == "python")


def test_calls_that_differ_never_share_an_entry(kernel):
    learn(kernel, arguments(scale=1.0, side_scale=1.0))
    changes = [
        {"scale": 2.0},
        {"side_scale": 2.0},
        {"scales": torch.randn(6)},
        {"side_scales": torch.randn(6)},
        {"side": None},
        {"bias": None},
        {"activation": "relu"},
        {"negative_slope": 0.3},
        {"low": [2, 1], "high": [0, 1]},
        {"channels_last": True},
    ]
    for change in changes:
        check(arguments(scale=1.0, side_scale=1.0)._replace(**change))

    assert kernel.in_python == len(changes)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("rank", [1, 2])
def test_a_plain_call_that_pytorch_won_needs_no_python(kernel, launcher, rank, channels_last):
    given = arguments(rank, side=None, scale=1.0, activation="none", channels_last=channels_last)
    with favouring("pytorch"):
        convtune.unregister("kernel")
        learn(kernel, given)
    with torch.autocast("cpu"):  # The operators take the dtypes that they are given.
        check(given)

    assert kernel.in_python == (launcher == "python")


def test_the_environment_holds_from_call_to_call(kernel, monkeypatch, tmp_path):
    learn(kernel, arguments())

    monkeypatch.setenv("CONVTUNE_MODE", "off")
    check(arguments())
    monkeypatch.setenv("CONVTUNE_MODE", "cached")
    monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(tmp_path / "empty"))
    check(arguments())
    monkeypatch.setenv("CONVTUNE_MODE", "strict")
    with pytest.raises(convtune.NotTuned):
        check(arguments())

    assert kernel.runs == 0


def test_enabled_settings_hold_until_their_block_ends(kernel):
    learn(kernel, arguments())
    with convtune.enabled(mode="off"):
        check(arguments())
    assert kernel.runs == 0

    check(arguments())
    assert kernel.runs == 1


def test_a_capture_tunes_nothing_and_leaves_no_entry(kernel, monkeypatch):
    learn(kernel, arguments(rank=1))
    with monkeypatch.context() as capturing:
        capturing.setattr(torch_internals, "is_capturing", lambda device: True)
        check(arguments())
        assert kernel.runs == 0
        check(arguments(rank=1))
        assert kernel.runs == 1

    learn(kernel, arguments())
    check(arguments())
    assert kernel.runs == 1


@pytest.mark.parametrize("way", ["fused_conv_inference", "call_fused_conv"])
def test_when_the_program_fails_pytorch_stands_in(kernel, way):
    learn(kernel, arguments())
    kernel.status = 3

    with pytest.warns(convtune.ConvtuneWarning, match="failed with status 3"):
        check(arguments(), way)


def test_without_memory_for_the_plan_pytorch_stands_in(kernel, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("out of memory")

    learn(kernel, arguments())
    kernel.status = 3  # Sends the launcher back to Python, as a failed allocation does.
    monkeypatch.setattr(ProgramPlan, "run", exhausted)

    check(arguments())

    assert kernel.in_python == 1


def test_threads_share_an_entry(kernel):
    calls = [arguments(scale=2.0 + i) for i in range(16)]
    before = convtune.stats().problems_tuned
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, calls))

    assert convtune.stats().problems_tuned == before + 1


def test_a_known_call_still_records_its_gradient(kernel, monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "cached")
    given = arguments()
    convtune.tune(given.problem(), mode="tune")
    learn(kernel, given)
    bias = torch.nn.Parameter(given.bias)

    out = check(given._replace(bias=bias))
    out.sum().backward()
    with torch.no_grad():
        assert not check(given._replace(bias=bias)).requires_grad

    torch.testing.assert_close(bias.grad, torch.where(out > 0, 1, 0.1).sum([0, 2, 3]))
    assert kernel.runs == 2


def test_modes_subclasses_and_the_profiler_see_a_known_call(kernel):
    seen = []

    def note(_, op, types, args=(), kwargs=None):
        seen.append(op)
        with torch._C.DisableTorchFunctionSubclass():
            return op(*args, **kwargs or {})

    given = arguments()
    learn(kernel, given)
    for base, hook in [(TorchFunctionMode, "function"), (TorchDispatchMode, "dispatch")]:
        with type("Mode", (base,), {f"__torch_{hook}__": note})():
            operators.call_fused_conv(*given[:16])
    subclass = type("Subclass", (torch.Tensor,), {"__torch_function__": classmethod(note)})
    operators.call_fused_conv(given.input.as_subclass(subclass), *given[1:16])
    with torch.autograd.profiler.profile() as profile:
        operators.call_fused_conv(*given[:16])

    assert seen.count(operators.fused_conv) == 3
    assert "convtune::fused_conv" in [event.name for event in profile.function_events]


def test_a_lazily_negated_tensor_is_not_read_raw(kernel):
    given = arguments()
    learn(kernel, given)

    got = operators.call_fused_conv(*given._replace(input=given.input._neg_view())[:16])

    torch.testing.assert_close(got, check(given._replace(input=-given.input)))


def test_a_known_call_keeps_no_references(kernel):
    given = arguments(stride=[1, 1])
    learn(kernel, given)
    watched = (given.input, given.stride, torch.Tensor, given.activation)
    before = [*map(sys.getrefcount, watched), given.input._use_count()]

    for _ in range(10):
        operators.call_fused_conv(*given[:16])
    out = operators.call_fused_conv(*given[:16])

    assert (sys.getrefcount(out), out._use_count()) == (2, 1)
    del out
    assert [*map(sys.getrefcount, watched), given.input._use_count()] == before


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"stride": [1]}, convtune.InvalidProblem),
        ({"low": [-1, 1]}, convtune.InvalidProblem),
        ({"side": torch.ones(2, 6, 5, 4)}, convtune.InvalidProblem),
        ({"scales": torch.ones(5)}, convtune.InvalidProblem),
        ({"stride": [1, "1"]}, RuntimeError),
        ({"groups": 2**70}, RuntimeError),
        ({"activation": None}, RuntimeError),
    ],
)
def test_bad_arguments_raise_beside_a_known_call(kernel, changes, error):
    learn(kernel, arguments())

    with pytest.raises(error):
        operators.call_fused_conv(*arguments(**changes)[:16])
    assert kernel.runs == 0
