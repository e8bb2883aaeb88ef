"""enable() and recording, for calls that enter PyTorch below aten::convolution."""

import contextlib
import io
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import favouring, results
from torch import nn

import convtune
from convtune.backends import stock
from convtune.formats.request import Request
from convtune.integrations.torch import aten, dynamic_shapes
from convtune.integrations.torch.recording import Recording
from convtune.runtime import state

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*deprecated"),
    pytest.mark.usefixtures("exact_float32"),
]


@pytest.fixture
def served(monkeypatch):
    """The directions that convtune has a decision for. im2col wins, as it compiles nothing."""
    directions = set()
    monkeypatch.setattr(state, "observers", [lambda d: directions.add(d.problem.direction)])
    with favouring("im2col"):
        yield directions


@pytest.fixture
def cudnn(device):
    """A device that has cuDNN's operators. A CPU gets stand-ins with channels-last results."""
    if device == "cuda":
        yield device
        return

    def transposed(x, w, padding, extra, stride, dilation, groups, *flags, transposed=True):
        if len(stride) != 2:
            raise RuntimeError("Not enough stride values")
        out = stock.convolution(x, w, None, stride, padding, dilation, transposed, extra, groups)
        return out.contiguous(memory_format=torch.channels_last)

    def plain(x, w, padding, *rest):
        return transposed(x, w, padding, [0, 0], *rest, transposed=False)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_convolution", plain, "CPU")
        library.impl("cudnn_convolution_transpose", transposed, "CPU")
        yield device


def operands(device, width=4):
    return torch.randn(2, 4, 7, 7, device=device), torch.randn(4, width, 3, 3, device=device)


def traced(x, w, deterministic=False, cudnn_enabled=True, allow_tf32=False):
    window = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    return torch._convolution(x, w, None, *window, False, deterministic, cudnn_enabled, allow_tf32)


def direct(x, w, deterministic=False, allow_tf32=False, stride=(1, 1)):
    window = ([1, 1], stride, [1, 1], x.shape[1] // w.shape[1])
    return torch.cudnn_convolution(x, w, *window, False, deterministic, allow_tf32)


def direct_transposed(x, w):
    window = ([1, 1], [1, 0], [2, 2], [1, 1], 1)
    return torch.cudnn_convolution_transpose(x, w, *window, False, False, False)


def assert_unchanged(run):
    wanted = run()
    with convtune.enabled():
        got = [run() for _ in range(2)]  # The first call makes the entry, and the second takes it.
    torch.testing.assert_close(got, [wanted] * 2, rtol=1e-4, atol=1e-4, check_stride=True)


def test_a_traced_module_is_tuned_also_loaded_or_frozen(device, launcher, served):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ConvTranspose2d(4, 2, 2, 2)).to(device).eval()
    x, file = operands(device)[0], io.BytesIO()
    with convtune.enabled():
        module = torch.jit.trace(model, x, check_trace=False)
    assert not served
    assert str(module.inlined_graph).count("aten::_convolution") == 2
    torch.jit.save(module, file)

    for each in (module, torch.jit.load(io.BytesIO(file.getvalue())), torch.jit.freeze(module)):
        served.clear()
        with torch.inference_mode():
            assert_unchanged(lambda each=each: each(x))
        assert served == {"forward", "backward_input"}
    assert_unchanged(lambda: results(module, x))


@pytest.mark.parametrize(
    ("function", "width", "direction"),
    [(direct, 4, "forward"), (direct, 1, "forward"), (direct_transposed, 4, "backward_input")],
)
def test_cudnns_operators_are_tuned_with_their_own_strides(
    function, width, direction, cudnn, served
):
    x, w = operands(cudnn, width)
    x = x.contiguous(memory_format=torch.channels_last) if cudnn == "cuda" else x

    assert_unchanged(lambda: function(x, w))
    assert served == {direction}
    assert_unchanged(lambda: results(function, x, w))
    assert len(served) == 3


def test_cudnns_operator_shares_no_entry_and_keeps_its_errors(cudnn, served):
    x, w = operands(cudnn)

    assert_unchanged(lambda: (F.conv2d(x, w, padding=1), direct(x, w)))
    with convtune.enabled(), pytest.raises(RuntimeError, match="stride"):
        direct(x, w, stride=(1, 1, 1))


@pytest.mark.parametrize("flag", ["deterministic", "allow_tf32", "cudnn_enabled"])
def test_a_call_whose_flags_differ_is_left_to_pytorch(flag, cudnn, launcher, served):
    x, w = operands(cudnn)
    flags = {flag: flag != "cudnn_enabled"}

    assert_unchanged(lambda: traced(x, w, **flags))
    if flag != "cudnn_enabled":
        assert_unchanged(lambda: direct(x, w, **flags))
    assert bool(served) == (cudnn == "cpu" and flag != "deterministic")


def test_calls_that_pytorch_won_come_to_python_no_more_than_they_must(cudnn, launcher):
    x, w = operands(cudnn)
    functions = [F.conv2d, traced, direct, convtune.conv]
    with favouring("pytorch"), convtune.enabled(), contextlib.ExitStack() as patches:
        for function in functions:
            function(x, w)
        spies = [
            patches.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name)))
            for owner, name in ((dynamic_shapes, "find_entry"), (aten, "is_served"))
        ]
        for function in functions:
            function(x, w)

    assert [spy.call_count for spy in spies] == ([2, 1] if launcher == "python" else [0, 0])


def test_disable_takes_every_hook_away(launcher):
    names = ("_convolution", "cudnn_convolution", "cudnn_convolution_transpose")

    def kernels():
        return [torch._C._dispatch_dump(f"aten::{name}") for name in names]

    with mock.patch("sys._current_frames", lambda: [0]):
        convtune.disable()
        before = kernels()
        with convtune.enabled():
            assert kernels() != before
    assert kernels() == before


def test_each_call_is_recorded_once(cudnn):
    x, w = operands(cudnn)
    with mock.patch("sys._current_frames", lambda: [0]):
        convtune.disable()
    recording = Recording()
    recording.start()
    try:
        F.conv2d(x, w, padding=1), traced(x, w), direct(x, w), direct_transposed(x, w)
        traced(x, w, deterministic=True), direct(x, w, deterministic=True)
        torch.jit.trace(lambda x: F.conv2d(x, w), x, check_trace=False)
    finally:
        recording.stop()
    layers = recording.layers("program", Request())

    assert sum(layer.count for layer in layers if not layer.transposed) == 3
    assert [(x.count, x.output_padding) for x in layers if x.transposed] == [(1, (1, 0))]
    assert {layer.tf32 for layer in layers} == {False if cudnn == "cuda" else None}


def test_torch_compile_is_recorded_with_the_pass_that_enable_adds(monkeypatch):
    """Or the workload would lack the fused problems that mode strict then asks for."""
    passes = []

    def compile_fx(model, inputs, config_patches, **_):
        passes.append("joint_custom_pre_pass" in config_patches)
        return model

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    compiled, given = torch.compile(lambda x, w: F.conv2d(x, w).relu()), operands("cpu")
    with mock.patch("sys._current_frames", lambda: [0]):
        convtune.disable()
    (recording := Recording()).start()
    try:
        compiled(*given)
    finally:
        recording.stop()
    compiled(*given)

    assert passes == [True, False]
