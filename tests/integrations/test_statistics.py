"""The operators that return each sample's and channel's mean and variance."""

import ctypes
import dataclasses

import emulator
import pytest
import torch
import torch.nn.functional as F
from kernel_cases import SMALL_GPU
from torch.fx.experimental.proxy_tensor import make_fx

from convtune.backends.program_plan import ProgramPlan, operand_slot
from convtune.core.errors import InvalidProblem
from convtune.core.layouts import in_layout
from convtune.integrations.torch import operators, statistics, untuned
from convtune.launch import native
from convtune.launch.program import Call, Slot
from convtune.runtime.autotuner import Autotuner
from convtune.runtime.executable import Executable
from convtune.tuning import reference

WINDOW = ([1, 1], [1, 1], [1, 1], [1, 1], 1)
NO_PROLOGUE = (None, None, "none", 0.0)
EXTENTS = pytest.mark.parametrize("extent", ["channel", "sample"])
VIEWS = {
    "channels-first": lambda x: x,
    "channels-last": lambda x: in_layout(x, "channels_last"),
    "neither": lambda x: x[:, :, ::2],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


def assert_statistics_of(x, results, extent="sample"):
    for got, wanted in zip(results, reference.statistics(x, extent == "sample"), strict=True):
        assert got.dtype == torch.promote_types(x.dtype, torch.float32)
        assert got.is_contiguous()
        torch.testing.assert_close(got.double(), wanted, rtol=1e-4, atol=1e-5)


def calls(device, dtype=torch.float32, extent="sample"):
    """Each convolving operator's name, its arguments and its first result."""
    shapes = (2, 16, 12, 12), (16, 16, 3, 3), (16,), (16, 16, 4, 4)
    x, w, bias, up = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    x, w, up = (in_layout(each, "channels_last") for each in (x, w / 12, up / 8))
    fused = (x, w, bias, x, 1.0, None, 1.0, None, *WINDOW, "none", 0.0, True, None, False)
    forward = (x, w, bias, "forward", [2, 16, 12, 12], *WINDOW, True, None, False)
    back = (x, up, bias, "backward_input", [2, 16, 24, 24], [2, 2], *WINDOW[1:], True, None, False)
    return [
        ("fused_conv_statistics", (*fused, extent), F.conv2d(x, w, bias, padding=1) + x),
        ("convolve_statistics", (*forward, *NO_PROLOGUE, extent), F.conv2d(x, w, bias, padding=1)),
        (
            "convolve_statistics",
            (*back, *NO_PROLOGUE, extent),
            F.conv_transpose2d(x, up, bias, 2, 1),
        ),
    ]


@pytest.fixture
def emulated(monkeypatch):
    """A CPU tensor takes a GPU tensor's way, to the emulator."""

    def prepare(call, settings):
        x = call.input
        layout = "channels_last" if x.stride(1) == 1 else "channels_first"
        problem = statistics._problem(tuple(x.shape), x.dtype, layout, x.device, call.statistics)
        is_trusted = statistics.is_trusted(problem, settings)
        return statistics.entry_for(problem, x, settings) if is_trusted else None

    hardware = dataclasses.replace(SMALL_GPU, processors=4)
    monkeypatch.setattr(statistics.StatisticsCall, "prepare", prepare)
    monkeypatch.setattr(statistics, "hardware_of", lambda _: hardware)
    monkeypatch.setattr(untuned, "_passed", {})
    monkeypatch.setattr(statistics.loading, "calls", lambda each, *_: [emulator.unguarded(each)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@EXTENTS
def test_statistics_match_float64(dtype, extent, device):
    for shape in [(2, 24, 50), (3, 128, 40, 36), (1, 8, 4, 6, 10), (2, 8, 1, 1)]:
        for view in VIEWS.values():
            x = view(torch.randn(shape, device=device).add(5).to(dtype))
            for _ in range(2):
                assert_statistics_of(x, operators.call_statistics(x, extent), extent)
    assert all(untuned._passed.values())


@EXTENTS
def test_the_kernel_serves_every_view_from_either_launcher(extent, emulated, launcher):
    for view in VIEWS.values():
        x = view(torch.randn(2, 8, 40, 16).add(5).bfloat16())
        for run in (operators.statistics, operators.statistics, operators.call_statistics):
            assert_statistics_of(x, run(x, extent), extent)
        if launcher == "native":
            assert_statistics_of(x, native.shortcuts["statistics"]((x, extent)), extent)
    assert list(untuned._passed.values()) == [True, True]


def test_a_kernel_that_fails_its_check_never_serves(emulated, monkeypatch):
    monkeypatch.setattr(statistics.loading, "calls", lambda *_: [])
    x = torch.randn(2, 8, 30)

    with pytest.warns(match="mean is off"):
        assert_statistics_of(x, operators.statistics(x, "sample"))


def test_empty_and_bad_inputs():
    assert operators.statistics(torch.empty(0, 3, 4), "sample")[0].shape == (0, 3)
    assert operators.statistics(torch.empty(2, 3, 0), "sample")[1].isnan().all()
    for x in (torch.ones(3, 4), torch.ones(2, 3, 4, dtype=torch.int32)):
        with pytest.raises(InvalidProblem, match="3 to 5 axes"):
            operators.statistics(x, "sample")


@EXTENTS
def test_a_convolution_returns_the_statistics_of_its_result(extent, monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "cached")
    for name, arguments, wanted in calls("cpu", extent=extent):
        for run in (getattr(operators, name), getattr(operators, f"call_{name}")):
            out, *results = run(*arguments)
            torch.testing.assert_close(out, wanted, rtol=1e-4, atol=1e-4)
            assert_statistics_of(out, results, extent)


def test_the_launcher_returns_three_results_in_order(monkeypatch):
    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3)
    def number(*addresses):
        for index, address in enumerate(addresses):
            ctypes.c_float.from_address(address).value = index
        return 0

    def serve(tuner, problem, may_defer):
        slots = [Slot.OUT, operand_slot("mean"), operand_slot("variance")]
        return Executable(problem, ProgramPlan(problem, [Call(number, slots)], 0, True))

    monkeypatch.setenv("CONVTUNE_LAUNCHER", "native")
    monkeypatch.setattr(Autotuner, "serve", serve)
    for name, arguments, _ in calls("cpu"):
        missed, known = (getattr(operators, name)(*arguments) for _ in range(2))
        for results in (missed, known, native.shortcuts[name](arguments)):
            assert [each[(0,) * each.dim()].item() for each in results] == [0, 1, 2]


def test_fake_results_keep_sizes_symbolic():
    def both(x, w):
        fused = (x, w, None, None, 1.0, None, 1.0, None, *WINDOW, "none", 0.0, True)
        plain = (x, w, None, "forward", x.shape, *WINDOW, True, None, False)
        return (
            *operators.statistics(x, "sample"),
            *operators.fused_conv_statistics(*fused, None, False, "sample"),
            *operators.convolve_statistics(*plain, *NO_PROLOGUE, "sample"),
        )

    graph = make_fx(both, tracing_mode="symbolic")(torch.ones(2, 4, 9, 7), torch.ones(4, 4, 3, 3))

    results = [node.meta["val"] for node in graph.graph.output_node().args[0]]
    assert [each.dim() for each in results] == [2, 2, 4, 2, 2, 4, 2, 2]
    assert all(each.shape[0].node.expr.free_symbols for each in results)


@pytest.mark.gpu
def test_a_cuda_graph_holds_them_after_one_call():
    x = in_layout(torch.randn(2, 128, 64, 64, device="cuda").bfloat16(), "channels_last")
    name, arguments, wanted = calls("cuda", torch.bfloat16)[0]
    if torch.cuda.get_device_capability() == (9, 0):  # Spares a whole search.
        arguments = (*arguments[:-3], "warpgroup_gemm", *arguments[-2:])

    def run():
        return operators.call_statistics(x, "sample"), getattr(operators, f"call_{name}")(
            *arguments
        )

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        alone, (out, *fused) = run()
    x.add_(3)
    graph.replay()

    assert native.shortcuts["statistics"]((x, "sample")) is not None
    assert_statistics_of(x, alone)
    assert_statistics_of(out, fused)
    torch.testing.assert_close(out, wanted, rtol=0.03, atol=0.05)
