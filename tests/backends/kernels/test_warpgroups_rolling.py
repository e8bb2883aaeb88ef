"""Blocks of warpgroup_gemm that keep their filters in shared memory, and roll along planes."""

import dataclasses

import emulator
import pytest
import torch
from kernel_cases import SMALL_GPU, emulate, expected_of, plant_fault

from convtune import Epilogue, Problem, Reductions
from convtune.backends.base import Declined, Limits
from convtune.backends.kernels.warpgroups import WarpgroupGemm
from convtune.core.hardware import hardware_of
from convtune.core.threads import parallel_map
from convtune.launch import nvrtc
from convtune.tuning.case import Case, varies

FAMILY = WarpgroupGemm()
SMALL_HOPPER = dataclasses.replace(SMALL_GPU, capability=(9, 0), shared_memory=227 << 10)
H200 = dataclasses.replace(SMALL_HOPPER, processors=132, bandwidth=4.3e12)
BACKWARD = {"direction": "backward_input"}
BY_SAMPLE = {"reductions": Reductions("sample"), "bias": True}
NAMES = ("warpgroups", "repeats", "width", "shifts", "row_bytes", "planes")


def layer(input, weight, **changes):
    given = {"padding": 1, "dtype": "bfloat16", "layout": "channels_last", "device": "cuda"}
    return Problem(input, weight, **given | changes)


def config(*values, **more):
    own = dict(zip(NAMES, values, strict=True))
    return {"points_left": 1, "resident": 1, "depth": 2} | own | more


RAGGED = {
    "a short last segment, and two passes": (
        layer((1, 40, 11, 5, 7), (24, 40, 3, 3, 3), bias=True),
        config(2, 1, 24, 3, 64, 3),
    ),
    "backward, in two slabs, with uneven padding": (
        layer((2, 24, 5, 9, 9), (8, 24, 2, 3, 2), padding=((2, 0), (0, 1), (1, 1)), **BACKWARD),
        config(1, 1, 16, 2, 32, 2),
    ),
    "rows as planes, with a side input": (
        layer((3, 12, 6, 301), (5, 12, 4, 3), stride=(1, 2), epilogue=Epilogue(side_scale="one")),
        config(1, 2, 8, 1, 32, 4),
    ),
    "statistics by sample": (
        layer((3, 8, 7, 10, 12), (16, 8, 3, 1, 3), dtype="float16", **BY_SAMPLE),
        config(2, 1, 16, 3, 32, 3),
    ),
    "phases without taps": (
        layer((5, 16, 34, 35), (24, 16, 3, 1), stride=2, padding=0, **BACKWARD),
        config(3, 1, 16, 1, 64, 1),
    ),
    "more readers": (
        layer((7, 8, 9, 11), (48, 8, 1, 1), padding=0, reductions=Reductions("channel")),
        config(2, 1, 24, 1, 32, 1, more_readers=4),
    ),
}
TYPICAL = (
    layer((2, 32, 128, 128, 128), (32, 32, 3, 3, 3), **BY_SAMPLE),
    layer((1, 48, 40, 96, 80), (16, 48, 3, 3, 3), **BACKWARD),
    layer((4, 16, 300, 250), (24, 16, 5, 5), padding=2),
)


def kernel_of(problem, chosen):
    kernel = FAMILY.configure(problem, SMALL_HOPPER, chosen)
    assert not isinstance(kernel, Declined), kernel
    return kernel


def failure_of(problem, run):
    case = Case(problem, seed=0)
    case.poison_results()
    return case.check(run(case.operands))[1]


@pytest.mark.parametrize("name", RAGGED)
def test_matches_float64_in_the_emulator(name):
    kernel = kernel_of(*RAGGED[name])

    def run(operands):
        emulator.run(kernel.schedule(), operands, False)
        return operands

    assert failure_of(kernel.problem.replace(device="cpu"), run) is None


def test_the_first_case_has_a_short_last_segment():
    kernel = kernel_of(*RAGGED["a short last segment, and two passes"])

    assert (kernel.segments, kernel.phases) == (2, 6)


def test_a_nan_reaches_only_the_windows_that_hold_it():
    kernel = kernel_of(*RAGGED["a short last segment, and two passes"])
    case = Case(kernel.problem.replace(device="cpu"), seed=0)
    case.operands.a[0, 3, 4, 0, 6] = case.operands.a[0, 39, 10, 4, 0] = torch.nan
    emulator.run(kernel.schedule(), case.operands, False)

    expected = expected_of(kernel.problem, case.operands)[0].isnan()
    assert expected.sum() == 24 * (3 + 2) * 2 * 2
    assert torch.equal(case.operands.out.isnan(), expected)


def test_the_emulator_notices_a_wait_for_a_phase_without_taps(monkeypatch):
    kernel = kernel_of(*RAGGED["phases without taps"])
    plant_fault(kernel, " && count > 0)", ")", monkeypatch)

    with pytest.raises(AssertionError, match="deadlock"):
        emulate(kernel)


@pytest.mark.parametrize("problem", TYPICAL)
def test_narrow_layers_are_offered_rolling_first_and_plain_tiles_too(problem):
    offered = FAMILY.offer(problem, H200, Limits())

    assert offered[0]["planes"] == problem.weight[2]
    assert any("planes" not in each for each in offered)


def test_compiles():
    kernel = FAMILY.ranked(TYPICAL[0], H200)[0]

    assert nvrtc.compile_cubin(kernel.launch().source(), (9, 0)).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_matches_float64_and_repeats_its_bits_on_a_gpu(cache):
    hardware = hardware_of(torch.device("cuda", 0))
    if hardware.capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    limits = Limits(kernel_dir=cache.mkdir("kernels"))
    # A block keeps its filters only if it has several tiles.
    cases = [(p.replace(input=(201 * p.input[0], *p.input[1:])), c) for p, c in RAGGED.values()]
    cases += [(problem, FAMILY.offer(problem, hardware, limits)[0]) for problem in TYPICAL[1:]]

    plans = parallel_map(lambda case: FAMILY.prepare(*case, limits), cases)

    for (problem, _), plan in zip(cases, plans, strict=True):
        assert not isinstance(plan, Declined), plan
        assert failure_of(problem, plan.run) is None, problem
        assert not varies(problem, Case(problem).operands, plan.run), problem
