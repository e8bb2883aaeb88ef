"""The table of operations, and the split plan: prologues and reductions, in every direction."""

import ctypes
import dataclasses
import itertools
import json
import math
import random

import emulator
import pytest
import torch
from kernel_cases import SMALL_GPU, emulate
from support import assert_exact_enough, by_pytorch, exact, exact_fused, favouring, random_problem

import convtune
from convtune import Epilogue, Problem, Prologue, Reductions
from convtune.backends import registry
from convtune.backends.base import Declined, Limits, Operands, Solved, TensorPlan, not_meant_for
from convtune.backends.forms import unfused
from convtune.backends.forms.unfused import Unfused
from convtune.backends.kernels.fusion import finish_launch, prologue_launch, statistics_schedule
from convtune.backends.kernels.launches import Schedule
from convtune.backends.program_plan import ProgramPlan, operand_slot
from convtune.backends.pytorch import stock_plan
from convtune.backends.split_plan import plain_problem
from convtune.core import fusion
from convtune.core.decision import PlanSpec
from convtune.core.errors import LibraryError
from convtune.core.fusion import ACTIVATIONS, EXTENTS, FACTORS, Fusion
from convtune.core.layouts import memory_of
from convtune.core.problem import DIRECTIONS
from convtune.core.settings import Settings
from convtune.launch import nvrtc
from convtune.launch.program import Call, Slot
from convtune.runtime.autotuner import Autotuner
from convtune.tuning import reference
from convtune.tuning.case import Case

FIRST, LAST = "channels_first", "channels_last"
NORM = Prologue("silu", "sample")
WHOLE = Fusion(NORM, Epilogue("relu", side_scale="one"), Reductions("channel"))
SPECIAL = [-math.inf, -3e38, -100, -30, -6, -3, -2.5, -1, -1e-3, 0, 1e-3, 1, 2.5, 3, 6, 7, 30, 100]
SPECIAL += [3e38, math.inf, math.nan]


def small(fused=WHOLE, **changes):
    given = {"padding": 1, "bias": True, "device": "cpu"} | fused._asdict() | changes
    return Problem(**{"input": (2, 8, 9, 9), "weight": (16, 8, 3, 3)} | given)


def pointwise(shape, **fields):
    """A problem whose source and result both have this shape."""
    return Problem(
        shape, (shape[1], 1, *[1] * len(shape[2:])), groups=shape[1], device="cpu", **fields
    )


def assert_statistics(problem, done):
    axes = [*[0] * (problem.reductions.statistics == "channel"), *range(2, done.out.dim())]
    variance, mean = torch.var_mean(done.out.double(), axes, correction=0)
    torch.testing.assert_close(done.extras["mean"].double(), mean, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(done.extras["variance"].double(), variance, rtol=1e-3, atol=1e-6)


def assert_passes(problem, run, seed=0):
    """Both the tuner's check and PyTorch's own operations in float64."""
    case = Case(problem, seed)
    case.poison_results()
    done = run(case.operands)
    assert_exact_enough(problem, done, exact_fused(problem, case.operands))
    if problem.reductions.statistics != "none":
        assert_statistics(problem, done)
    assert (case.check(done)[1] or case.loses_nan(run) or case.cancels(run)) is None, problem


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_form_of_an_activation_is_pytorchs(name):
    row, part = ACTIVATIONS[name], Prologue(name, negative_slope=0.2)
    x = torch.tensor(SPECIAL, dtype=torch.float64)
    wanted = by_pytorch(x, part)
    problem = pointwise((1, 1, len(x)), prologue=part)
    operands, in_kernel = Operands(x.float(), x, x), torch.empty(len(x))
    emulator.run(Schedule([prologue_launch(problem)]), operands, False, in_kernel)

    forms = [row.tensor(x.clone(), 0.2, inplace) for inplace in (False, True)]
    for got in (*forms, reference.activated(x, part), in_kernel.double()):
        torch.testing.assert_close(got, wanted, rtol=2e-6, atol=1e-7, equal_nan=True)
    assert row.keeps_zero == (wanted[SPECIAL.index(0)] == 0)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("with_graph", [False, True])
def test_each_derivative_is_pytorchs(name, with_graph):
    row, gradient = ACTIVATIONS[name], torch.randn(len(SPECIAL), dtype=torch.float64)
    x = torch.tensor(SPECIAL, dtype=torch.float64, requires_grad=True)
    out = by_pytorch(x, Prologue(name, negative_slope=0.2))
    (wanted,) = torch.autograd.grad(out, x, gradient)

    with torch.set_grad_enabled(with_graph):
        for given in (x, out)[: 1 + row.derives_from_result]:
            torch.testing.assert_close(row.derivative(gradient, given, 0.2), wanted, equal_nan=True)


def test_an_activation_that_is_only_in_the_table_is_an_error_everywhere(monkeypatch):
    row = dataclasses.replace(ACTIVATIONS["gelu"], cuda="Tanh", cudnn=None)
    monkeypatch.setitem(ACTIVATIONS, "tanh", row)
    after, before = small(Fusion(epilogue=Epilogue("tanh"))), small(Fusion(Prologue("tanh")))

    for problem, launch in (
        (after, finish_launch(after, SMALL_GPU)),
        (before, prologue_launch(before)),
    ):
        with pytest.raises(NotImplementedError, match="no formula for 'tanh'"):
            Case(problem)
        with pytest.raises(LibraryError, match="incomplete type"):
            nvrtc.compile_cubin(launch.source(), (8, 0))
    assert isinstance(not_meant_for(registry.named("cudnn_compiled"), after), Declined)


def test_a_new_field_is_declined_until_an_algorithm_lists_it_and_cannot_pass_the_check(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Later(Epilogue):
        shuffle: int = 1

    monkeypatch.setattr(fusion, "PLAIN", Fusion(epilogue=Later()))
    problem = small(Fusion(epilogue=Later("relu", shuffle=2)))

    willing = [each.name for each in registry.BUILT_IN if each.supports(problem.fusion)]
    assert willing == ["pytorch", "unfused"]
    with pytest.raises(NotImplementedError, match=r"no formula for epilogue\.shuffle"):
        Case(problem)


def test_who_supports_a_prologue_or_a_reduction():
    def willing(fused):
        return {each.name for each in registry.BUILT_IN if each.supports(fused)}

    both = {"pytorch", "unfused", "depthwise", "thin", "implicit_gemm"}
    assert willing(Fusion(NORM)) == both
    with_statistics = willing(WHOLE._replace(prologue=Prologue()))
    assert with_statistics == both | {"grouped", "grouped_rolling", "warpgroup_gemm"}


def test_statistics_follow_the_winner_of_the_same_problem_without_them():
    problem = small(WHOLE._replace(prologue=Prologue()))
    with favouring("pytorch"):
        convtune.tune(problem.replace(reductions=Reductions()))
    before = convtune.stats().trials
    with favouring("unfused"):
        decision = convtune.tune(problem)

    assert decision.best.chain == "unfused, then pytorch"
    assert convtune.stats().trials - before == len(decision.trials)


def around(plan_for):
    """A solver that leaves fused problems to the split plan."""

    def solve(problem, limits):
        if problem.is_fused:
            return Solved(Unfused().prepare(problem, {}, limits), PlanSpec("unfused"))
        return Solved(plan_for(problem, limits), PlanSpec("inner"))

    return solve


def test_fused_kernels_decline_a_transposed_convolution():
    problem = small(Fusion(epilogue=Epilogue("relu")), direction="backward_input", dtype="float16")

    assert (
        "got backward_input" in registry.named("implicit_gemm").refusal(problem, SMALL_GPU).reason
    )


def test_a_key_has_only_the_fields_in_use():
    fields = json.loads(json.dumps(small(Fusion(Prologue("relu"))).to_json()))

    assert fields["prologue"] == {"activation": "relu"}
    assert not {"epilogue", "reductions"} & fields.keys()
    assert Problem(**json.loads(json.dumps(small().to_json()))) == small()


def random_fusions(device, direction, count):
    rng = random.Random(direction)
    while count:
        activation = rng.choice(list(ACTIVATIONS))
        fused = Fusion(Prologue(rng.choice(list(ACTIVATIONS)), rng.choice(EXTENTS), 0.2))
        if direction != "backward_filter":
            epilogue = Epilogue(activation, rng.choice(FACTORS[1:]), rng.choice(FACTORS))
            epilogue = rng.choice([epilogue, epilogue, Epilogue()])
            fused = Fusion(fused.prologue, epilogue, Reductions(rng.choice(EXTENTS)))
        problem = random_problem(rng, device, direction=direction, tf32=True)
        if fused.features:
            count -= 1
            yield problem.replace(**fused._asdict())


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_split_plan_runs_every_fusion(direction, device):
    solve = around(lambda problem, limits: registry.named("im2col").prepare(problem, {}, limits))

    for seed, problem in enumerate(random_fusions(device, direction, 40)):
        assert_passes(problem, Unfused().prepare(problem, {}, Limits(solve=solve)).run, seed)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_so_does_pytorchs_choice(direction):
    for seed, problem in enumerate(random_fusions("cpu", direction, 40)):
        # oneDNN's filter gradient in bfloat16 is wrong on some of these shapes.
        problem = problem.replace(dtype="float32") if direction == "backward_filter" else problem
        assert_passes(problem, stock_plan(problem).run, seed)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_tuner_checks_and_probes_it(direction, device):
    fused = Fusion(NORM) if direction == "backward_filter" else WHOLE
    with favouring("unfused", "im2col"):
        best = convtune.tune(small(fused, direction=direction, device=device)).best

    steps = 1 if direction == "backward_filter" else 2  # The statistics are one by themselves.
    assert (best.chain, best.deviation) == ("unfused, then " * steps + "im2col", None)


def test_the_probes_demand_exact_counts_behind_any_prologue():
    problem = small(Fusion(NORM))
    case, plan = Case(problem, seed=0), stock_plan(problem)

    def slightly_off(operands):
        done = plan.run(operands)
        return done._replace(out=done.out.mul_(1 + 1e-6))

    assert "whole numbers" in case.probe(slightly_off, plan.run).deviation


def test_the_tuner_serves_it(device):
    problem = small(device=device)
    with favouring("unfused", "im2col"):
        assert_passes(problem, Autotuner.of(problem.device, Settings.of()).serve(problem).run)


def test_the_check_notices_padding_that_went_through_the_prologue():
    problem = small(Fusion(Prologue("none", "channel")))
    case, wrong = Case(problem, seed=0), problem.replace(input=(2, 8, 11, 11), padding=0)
    padded = torch.nn.functional.pad(case.operands.a, [1] * 4)

    assert case.check(stock_plan(wrong).run(case.operands._replace(a=padded)))[1].kind == "wrong"


@pytest.mark.parametrize("fault", [Prologue("none", "sample"), Prologue("silu")], ids=str)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_check_notices_a_part_of_the_prologue_left_out(direction, fault):
    problem = small(Fusion(NORM), direction=direction, dtype="bfloat16")
    case = Case(problem, seed=0)

    assert case.check(stock_plan(problem.replace(prologue=fault)).run(case.operands))[1]


@pytest.mark.parametrize("bias", [True, False])
def test_the_check_notices_wrong_statistics(bias):
    problem = small(Fusion(reductions=Reductions("channel")), bias=bias, padding=0)
    case, plan = Case(problem, seed=0), stock_plan(problem)

    def with_variance(formula):
        def run(operands):
            done = plan.run(operands)
            done.extras["variance"].copy_(formula(done.out.transpose(0, 1).flatten(1)))
            return done

        return run

    unbiased = with_variance(lambda x: x.var(1))
    from_raw_squares = with_variance(lambda x: x.square().mean(1) - x.mean(1).square())

    assert "variance is off" in case.check(unbiased(case.operands))[1]
    assert case.check(from_raw_squares(case.operands))[1] is None
    assert "variance is off" in case.cancels(from_raw_squares)
    assert case.cancels(plan.run) is None


TENSORS = {
    "whole vectors of channels": ((3, 24, 13, 11), "bfloat16", LAST),
    "many slabs of odd channels": ((2, 37, 301), "float32", LAST),
    "whole vectors of planes": ((3, 3, 80, 72), "float16", FIRST),
    "odd planes": ((5, 11, 7, 7), "bfloat16", FIRST),
    "no space": ((70, 6, 1), "float32", FIRST),
    "one channel": ((2, 1, 9, 50, 10), "float32", FIRST),
}


@pytest.mark.parametrize(("name", "affine"), list(zip(TENSORS, itertools.cycle(EXTENTS[::-1]))))
@pytest.mark.parametrize("alignment", [16, 4])
def test_the_prologues_kernel_matches_the_definition(name, affine, alignment):
    shape, dtype, layout = TENSORS[name]
    fields = {"dtype": dtype, "layout": layout, "alignment": (alignment, 16)}
    problem = pointwise(shape, prologue=Prologue("silu", affine), **fields)

    def run(operands):
        copy = problem.empty(shape).fill_(math.nan)
        emulator.run(Schedule([prologue_launch(problem)]), operands, False, memory_of(copy))
        return operands._replace(out=operands.out.copy_(exact(problem, copy, operands.b)[0]))

    assert_passes(problem, run)


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize("extent", EXTENTS[1:])
@pytest.mark.parametrize("workspace", [0, 1 << 20])
def test_the_statistics_kernel_matches_the_definition(name, extent, workspace):
    shape, dtype, layout = TENSORS[name]
    problem = pointwise(shape, reductions=Reductions(extent), dtype=dtype, layout=layout, bias=True)
    schedule = statistics_schedule(problem, dataclasses.replace(SMALL_GPU, processors=6), workspace)

    def run(operands):
        operands.out.copy_(exact(problem, operands.a, operands.b, operands.bias)[0])
        emulator.run(schedule, operands, False)
        return operands

    assert schedule.workspace_bytes <= workspace
    assert_passes(problem, run)


@pytest.mark.parametrize("name", list(TENSORS)[:3])
def test_a_variance_keeps_four_digits_at_a_mean_of_1000_deviations(name):
    shape, _, layout = TENSORS[name]
    problem = pointwise((8, *shape[1:]), reductions=Reductions("channel"), layout=layout)
    operands, schedule = (
        Case(problem, seed=0).operands,
        statistics_schedule(problem, SMALL_GPU, 1 << 20),
    )
    operands.out.normal_(1000, 1, generator=torch.Generator().manual_seed(0))

    emulator.run(schedule, operands, False)

    wanted = operands.out.double().var([0, *range(2, len(shape))], correction=0)
    assert len(schedule.launches) == 2
    torch.testing.assert_close(operands.extras["variance"].double(), wanted, rtol=1e-4, atol=0)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_the_passes_compile(layout, capability):
    problem = small(input=(8, 8, 64, 64), dtype="bfloat16", layout=layout)
    launches = [
        prologue_launch(problem),
        *statistics_schedule(problem, SMALL_GPU, 1 << 20).launches,
    ]

    for launch in launches:
        assert nvrtc.compile_cubin(launch.source(), capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("is_program", [True, False], ids=["program", "python"])
def test_the_passes_surround_either_kind_of_plan(is_program, direction, monkeypatch):
    """The plan that a GPU would get, with emulated kernels, around a convolution on addresses."""
    fused = Fusion(NORM) if direction == "backward_filter" else WHOLE
    problem = small(fused, input=(2, 8, 40, 40), weight=(8, 8, 3, 3), direction=direction)
    plain = plain_problem(problem)

    def convolve(a, b, out):
        out.copy_(exact(plain, a, b)[0])

    def at(address, shape):
        memory = (ctypes.c_float * math.prod(shape)).from_address(address)
        return torch.frombuffer(memory, dtype=torch.float32).view(shape)

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 4)
    def on_addresses(a, b, out, workspace):
        at(workspace, [128]).fill_(math.nan)
        convolve(*map(at, (a, b, out), plain.shapes))
        return 0

    calls = [Call(on_addresses, [Slot.A, Slot.B, Slot.OUT, Slot.WORKSPACE])]
    inner = ProgramPlan(plain, calls, 512) if is_program else TensorPlan(plain, convolve, 512)
    monkeypatch.setattr(unfused, "hardware_of", lambda _: SMALL_GPU)
    monkeypatch.setattr(unfused.loading, "calls", lambda launch, *_: [emulator.unguarded(launch)])
    plan = Unfused().prepare(problem, {}, Limits(solve=around(lambda *_: inner)))

    # A bias that the inner program leaves to PyTorch needs Python.
    assert plan.needs_python == (not is_program or plain.bias)
    assert plan.workspace_bytes == 4 * math.prod(problem.shapes[0]) + 512
    assert_passes(problem, plan.run)


def test_every_operand_reaches_its_slot(launcher):
    problem = small(WHOLE._replace(epilogue=Epilogue("none", "channel", "channel")))
    operands, seen = Case(problem).operands, []
    note = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)(lambda word: seen.append(word) or 0)
    names = fusion.OPERAND_NAMES[4:]

    ProgramPlan(problem, [Call(note, [operand_slot(name)]) for name in names], 0, True).run(
        operands
    )

    assert seen == [operands.extras[name].data_ptr() for name in names]


def test_under_a_tight_limit_the_copy_takes_the_inner_plans_workspace():
    problem, asked = small(Fusion(NORM), input=(2, 8, 8, 8)), []

    def solve(plain, limits):
        asked.append(limits.workspace_bytes)
        plan = TensorPlan(plain, print, min(limits.workspace_bytes, 1000))
        return Solved(plan, PlanSpec("inner"), plan.workspace_bytes)

    plan = Unfused().prepare(problem, {}, Limits(workspace_bytes=4100, solve=solve))

    assert (asked, plan.workspace_bytes) == ([4100, 0], 4096)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_on_a_gpu_every_pass_joins_cudnns_calls(layout, direction):
    fused = Fusion(NORM) if direction == "backward_filter" else WHOLE
    fields = {"dtype": "bfloat16", "layout": layout, "direction": direction, "bias": False}
    problem = small(fused, input=(16, 8, 49, 49), device="cuda", **fields)
    with favouring("unfused", "cudnn"):
        served = Autotuner.of(problem.device, Settings.of()).serve(problem)

    assert isinstance(served.plan, ProgramPlan)
    assert_passes(problem, served.run)


@pytest.mark.parametrize("name", ["hardswish", "mish"])
def test_fused_conv_keeps_nan_and_infinity_as_pytorch_does(name, device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16  # TF32 would round the input.
    given = [value for value in SPECIAL if abs(value) != 3e38]
    x = torch.tensor([[given]], dtype=dtype, device=device, requires_grad=True)
    one = x.new_ones(1, 1, 1)

    got = convtune.fused_conv(x, one, activation=name)
    wanted = getattr(torch.nn.functional, name)(x)

    torch.testing.assert_close(got, wanted, equal_nan=True)
    gradients = (torch.autograd.grad(out, x, torch.ones_like(x))[0] for out in (got, wanted))
    torch.testing.assert_close(*gradients, equal_nan=True)


@pytest.mark.parametrize("name", ["hardswish", "mish"])
def test_a_convolution_kernel_has_it_in_its_epilogue(name):
    fields = {"dtype": "float16", "layout": LAST, "bias": True, "epilogue": Epilogue(name)}
    kernel = registry.named("depthwise").ranked(pointwise((2, 8, 9, 9), **fields), SMALL_GPU)[0]

    emulate(kernel)
    for capability in ((8, 0), (9, 0)):
        assert nvrtc.compile_cubin(kernel.launch().source(), capability).startswith(b"\x7fELF")
