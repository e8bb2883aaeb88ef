"""Forms: their copy kernel in the emulator, their nesting, and their chains."""

import math

import emulator
import pytest
import stand_in_gpu
import torch
from kernel_cases import FORMS, rewrites
from support import assert_exact_enough, exact, favouring, inner, tuner

import convtune
from convtune import Problem
from convtune.backends import program_plan, registry
from convtune.backends.base import Declined, Limits, Operands, Solved, finish_bias
from convtune.backends.forms import copying
from convtune.backends.forms.channels import ChannelsLast
from convtune.backends.forms.form import _compose
from convtune.backends.forms.space import SpaceToDepth
from convtune.backends.forms.split import Split
from convtune.backends.kernels import loading
from convtune.backends.kernels.launches import Schedule
from convtune.backends.program_plan import ProgramPlan
from convtune.backends.pytorch import stock_plan
from convtune.core.decision import PlanSpec
from convtune.core.problem import DIRECTIONS
from convtune.core.settings import Settings
from convtune.launch import driver, nvrtc
from convtune.launch.program import Call, Offset, Pointer, Result, Slot, relocated
from convtune.runtime import autotuner
from convtune.runtime.autotuner import Autotuner
from convtune.tuning.case import Case

each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)


@each_form
def test_the_copy_kernel_gives_the_outer_result(form):
    for _, rewrite in rewrites(form, 10):
        problem, inner = rewrite.outer, rewrite.inner
        case = Case(problem, seed=0)
        case.poison_results()
        workspace = torch.full([sum(rewrite.buffer_bytes)], 255, dtype=torch.uint8)
        copies, inside = rewrite.copies(), []
        for copy, outer, shape in zip(copies, case.operands, inner.shapes, strict=False):
            memory = workspace[copy.inner.bytes :].view(problem.dtype) if copy else outer
            inside.append(memory.as_strided(shape, inner.empty(shape).stride()))

        gathers = Schedule([copy.launch() for copy in copies[:2] if copy])
        emulator.run(gathers, case.operands, False, workspace)
        inside[2].copy_(stock_plan(inner).run(Operands(*inside)).out)
        if not rewrite.views[2].covers:
            case.operands.out.zero_()
        emulator.run(
            Schedule([copies[2].launch()] if copies[2] else []), case.operands, False, workspace
        )

        bias = case.operands.bias if rewrite.adds_bias else None
        expected = exact(problem, *case.operands[:2], bias)
        assert_exact_enough(problem.replace(bias=False), case.operands, expected)


@pytest.mark.parametrize(
    "name", ["space_to_depth", "folded_taps", "merged_groups", "space_to_batch"]
)
def test_a_gpus_calls_keep_added_zeros_from_a_nan(name, monkeypatch):
    """The plan's own list of launches in the emulator, with tensor operations in the middle."""
    form = registry.named(name)
    monkeypatch.setattr(loading, "calls", lambda launch, *_: [launch])
    monkeypatch.setattr(copying, "relocated", lambda *_: ["inner"])
    monkeypatch.setattr(driver, "zero_call", lambda *_: "clear")
    monkeypatch.setattr(program_plan, "Program", lambda *_: None)
    limits = Limits(
        solve=lambda problem, _: Solved(program_plan.ProgramPlan(problem, []), PlanSpec(""))
    )
    with_zeros = [each for each in rewrites(form, 30) if each[1].adds_zeros]
    assert with_zeros
    for config, rewrite in with_zeros[:4]:
        problem, inner = rewrite.outer, rewrite.inner
        with stand_in_gpu.installed(monkeypatch):
            plan = form.prepare(problem.replace(device="cuda:0", tf32=False), config, limits)

        def run(operands, plan=plan, rewrite=rewrite, problem=problem, inner=inner):
            workspace, inside = torch.empty(plan.workspace_bytes, dtype=torch.uint8), []
            for copy, outer, shape in zip(rewrite.copies(), operands, inner.shapes, strict=False):
                memory = workspace[copy.inner.bytes :].view(problem.dtype) if copy else outer
                inside.append(memory.as_strided(shape, inner.empty(shape).stride()))
            for call in plan.calls:
                if call == "inner":
                    direct(inner).run(Operands(*inside))
                elif call == "clear":
                    operands.out.zero_()
                else:
                    is_filter = problem.direction == "backward_filter"
                    emulator.run(Schedule([call]), operands, is_filter, workspace)
            if not plan.fuses_bias:
                finish_bias(problem, operands)
            return operands

        case = Case(problem, seed=0)
        assert case.probe(run, direct(problem).run) == (None, False), problem
        case.operands.a[(0, 0, *(size // 2 for size in problem.shapes[0][2:]))] = math.nan
        got, wanted = (each(case.operands).out.clone() for each in (run, direct(problem).run))
        torch.testing.assert_close(got, wanted, equal_nan=True, atol=0.05, rtol=0.05)


def direct(problem):
    return registry.named("direct").prepare(problem, {}, Limits())


@each_form
def test_a_form_around_tuned_winners_matches_float64(form, device, store):
    limits = tuner(device).limits
    with favouring("cudnn", "im2col"):
        for config, rewrite in rewrites(form, 8, device):
            problem, case = rewrite.outer, Case(rewrite.outer, seed=0)
            plan = form.prepare(problem, config, limits)
            case.poison_results()
            expected = exact(problem, *case.operands[:2], case.operands.bias)
            assert_exact_enough(problem, plan.run(case.operands), expected, plan.children)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
def test_the_copy_kernel_compiles(capability):
    for _, rewrite in rewrites(SpaceToDepth(), 3):
        for copy in filter(None, rewrite.copies()):
            assert nvrtc.compile_cubin(copy.launch().source(), capability).startswith(b"\x7fELF")


def test_a_transpose_moves_16_bytes_each_way():
    problem = Problem((8, 64, 56, 56), (64, 64, 1, 1), dtype="float16")

    gather, weight, scatter = ChannelsLast().rewrite(problem, {}).copies()

    assert weight is None
    for copy in (gather, scatter):
        assert (copy.launch().constants["LINES"], copy.launch().constants["RUN"]) == (8, 8)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_filter_as_large_as_the_input_is_one_product_without_copies(direction):
    problem = Problem((9, 3, 2, 16, 16), (32, 3, 2, 16, 16), (2, 16, 16), direction=direction)

    rewrite = SpaceToDepth().rewrite(problem, {})

    assert rewrite.inner.weight == (32, 1536, 1, 1, 1)
    assert rewrite.copies() == [None] * 3


def test_a_transposed_convolution_runs_as_a_sub_pixel_forward_one_and_is_stored(device):
    problem = Problem((2, 4, 16, 16), (8, 4, 4, 4), 2, 1, direction="backward_input", device=device)
    before = convtune.stats()
    with favouring("space_to_depth", "as_forward", "im2col"):
        decision = convtune.tune(problem)
    autotuner.forget()

    assert decision.best.chain == "space_to_depth, then as_forward, then im2col"
    with favouring("pytorch"):  # Which would show in the chain, had anything been tuned again.
        assert convtune.tune(problem).best == decision.best
        assert convtune.profile(problem, "space_to_depth").chain == decision.best.chain
    assert convtune.stats().problems_tuned == before.problems_tuned + 1


def test_nesting_is_bounded():
    problem = Problem(
        (2, 3, 16, 16), (8, 3, 4, 4), direction="backward_input", layout="channels_last"
    )

    def applying(nesting):
        limits = Limits(effort="thorough", nesting=nesting)
        nested = [each for each in registry.BUILT_IN if each.nests]
        return {
            each.name for each in nested if not isinstance(each.configs(problem, limits), Declined)
        }

    assert applying(0) == {"as_forward", "padded_channels", "split"}
    assert applying(1) == {"as_forward"}
    assert applying(2) == set()


def test_copies_count_against_the_workspace_limit():
    problem = Problem((2, 8, 16, 16), (8, 8, 3, 3), device="cpu")

    failure = convtune.profile(problem, "channels_last", workspace_limit=1000).failure

    assert "and the limit is 1000" in failure


@pytest.mark.parametrize(
    ("input", "limit", "config"),
    [
        ((64, 32, 1024, 1100), 64 << 30, {"axis": 0, "pieces": 3}),
        ((1, 32, 9000, 9000), 64 << 30, {"axis": 2, "pieces": 3}),
        ((16, 32, 64, 64), 4 << 20, {"axis": 0, "pieces": 3}),
    ],
)
def test_splitting_is_offered_for_huge_tensors_and_tight_limits(input, limit, config):
    problem = Problem(input, (32, 32, 3, 3), padding=1, dtype="float16")

    assert Split().configs(problem, Limits(workspace_bytes=limit)) == [config]


def test_relocating_keeps_a_result_tied_to_its_pointer():
    cell = Pointer([0])
    calls = [
        Call(None, [cell, 2, Slot.A]),
        Call(None, [Result(cell), Pointer([Offset(Slot.A, 8)])]),
    ]

    first, second = relocated(calls, {Slot.A: Offset(Slot.WORKSPACE, 512)})

    assert first.arguments[1:] == [2, Offset(Slot.WORKSPACE, 512)]
    assert second.arguments[0].of is first.arguments[0]
    assert second.arguments[1].to == [Offset(Slot.WORKSPACE, 520)]


def test_a_result_that_needs_no_copy_is_not_zeroed(monkeypatch):
    problem = Problem((4, 16, 1, 1), (8, 16, 1, 1), 2, direction="backward_input", device="cpu")
    rewrite = SpaceToDepth().rewrite(problem, {})
    inner = ProgramPlan(rewrite.inner, [])
    monkeypatch.setattr(driver, "zero_call", lambda *_: pytest.fail("it would erase the result"))

    assert not rewrite.views[2].covers
    assert _compose(rewrite, inner, Limits()).calls == ()


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_a_stored_form_keeps_the_chain_that_it_was_checked_with(fate, store):
    problem = Problem((2, 4, 16, 16), (8, 4, 4, 4), 2, device="cpu")
    with favouring("space_to_depth", "im2col"):
        convtune.tune(problem)
    (inner,) = [path for path in store.rglob("*.json") if "nesting" in path.read_text()]
    if fate == "deleted":
        inner.unlink()
    else:
        inner.write_text(inner.read_text().replace("im2col", "direct"))
    autotuner.forget()

    served = Autotuner.of(problem.device, Settings.of(mode="strict")).serve(problem)

    assert served.plan.children == (PlanSpec("im2col"),)
    assert inner.exists() == (fate == "replaced")


def test_pieces_share_their_workspace(device):
    size, kibibytes = (64, 4096) if device == "cuda" else (16, 256)  # As much as the input takes.
    shapes = (16, 32, size, size), (32, 32, 3, 3)
    problem = Problem(*shapes, padding=1, dtype="bfloat16", device=device)

    with favouring("cudnn", "im2col"):
        trial = convtune.profile(problem, "split", workspace_limit=f"{kibibytes}KiB")

    assert trial.ok
    assert trial.workspace_bytes <= kibibytes << 10


@pytest.mark.parametrize(
    ("name", "adds_zeros"), [("merged_groups", True), ("channels_last", False)]
)
def test_zeros_that_no_kernel_can_undo_need_fast_math(name, adds_zeros, monkeypatch):
    form, limits = registry.named(name), Limits(solve=inner("im2col"))
    with stand_in_gpu.installed(monkeypatch):
        problem = Problem((2, 8, 9, 9), (8, 4, 3, 3), groups=2, dtype="float64", device="cuda")
        plan = form.prepare(problem, form.configs(problem, limits)[0], limits)

    assert plan.needs_fast_math == adds_zeros
