"""The statistics that thin, implicit_gemm, grouped and grouped_rolling take, and their prologue."""

import dataclasses
import math

import emulator
import pytest
import torch
from kernel_cases import SMALL_GPU, emulate, plant_fault

from convtune import Epilogue, Problem, Prologue, Reductions
from convtune.backends.base import Declined, Limits
from convtune.backends.kernels.dense import ImplicitGemm, Thin
from convtune.backends.kernels.grouped import Grouped, GroupedRolling
from convtune.core.hardware import hardware_of
from convtune.core.threads import parallel_map
from convtune.launch import nvrtc
from convtune.tuning.case import Case, varies
from convtune.tuning.reference import statistics

THIN, DENSE, GROUPED, ROLLING = Thin(), ImplicitGemm(), Grouped(), GroupedRolling()
ONE_PROCESSOR = dataclasses.replace(SMALL_GPU, processors=1)
H200 = dataclasses.replace(
    SMALL_GPU, capability=(9, 0), processors=132, tensor_rate=8e14, bandwidth=4.3e12
)
BY_SAMPLE = {"reductions": Reductions("sample")}
SIDE = Epilogue("relu", side_scale="one")


def layer(input, weight, **changes):
    given = {"padding": 1, "dtype": "bfloat16", "layout": "channels_last", "bias": True}
    given |= {"device": "cpu", "reductions": Reductions("channel")}
    return Problem(input, weight, **given | changes)


# Each runs the best configuration that has the given values.
RAGGED = {
    "a stem in 3-D, by sample": (
        THIN,
        layer((2, 3, 5, 9, 19), (24, 3, 3, 3, 3), **BY_SAMPLE),
        {"rows": 3},
    ),
    "ragged slabs, and no bias": (
        DENSE,
        layer((3, 8, 13, 21), (74, 8, 1, 1), padding=0, dtype="float16", bias=False),
        {"rows": 7, "bundles": 1, "results": 40},
    ),
    "several images in a tile, and a side input": (
        DENSE,
        layer((37, 8, 5, 5), (10, 8, 3, 3), dtype="float32", epilogue=SIDE),
        {"images": 2},
    ),
    "transposed, by sample": (
        DENSE,
        layer((3, 8, 21, 23), (8, 8, 2, 2), direction="backward_input", stride=2, **BY_SAMPLE),
        {"rows": 4},
    ),
    "a prologue by sample, on padded channels": (
        DENSE,
        layer((3, 20, 13, 21), (24, 20, 1, 1), padding=0, prologue=Prologue("relu6", "sample")),
        {"rows": 5},
    ),
    "groups that share a product": (
        GROUPED,
        layer((3, 12, 19, 21), (12, 2, 3, 3), groups=6, dtype="float16"),
        {"rows": 5},
    ),
    "rolling, in groups that share a product": (
        ROLLING,
        layer((11, 56, 6, 5), (56, 4, 3, 3), groups=14, dtype="float16"),
        {"bundles": 4, "spans": 1, "strip": 2},
    ),
    "rolling, with shares, spans and a stride": (
        ROLLING,
        layer((5, 16, 23, 17), (32, 8, 3, 3), groups=2, stride=2, epilogue=SIDE),
        {"shares": 2, "spans": 2, "strip": 1},
    ),
}
SHARING = [name for name in RAGGED if "share a product" in name]
GRADIENT = {"direction": "backward_filter", "padding": 0, "reductions": Reductions()}
GRADIENTS = [
    layer((3, 76, 8, 16), (24, 76, 1, 1), prologue=Prologue("silu", "channel"), **GRADIENT),
    layer((5, 9, 2, 4, 4), (10, 9, 1, 1, 1), prologue=Prologue("relu", "sample"), **GRADIENT),
]
TYPICAL = [
    (
        DENSE,
        layer((32, 96, 56, 56), (24, 96, 1, 1), padding=0, prologue=Prologue("relu6", "channel")),
    ),
    (THIN, layer((128, 3, 224, 224), (32, 3, 3, 3), stride=2, bias=False)),
    (THIN, layer((2, 4, 64, 64, 64), (32, 4, 3, 3, 3), **BY_SAMPLE)),
    (DENSE, layer((32, 16, 112, 112), (96, 16, 1, 1), padding=0, bias=False)),
    (ROLLING, layer((128, 216, 28, 28), (216, 24, 3, 3), groups=9, bias=False)),
]


def chosen(name, hardware=ONE_PROCESSOR):
    family, problem, values = RAGGED[name]
    ranked = family.ranked(problem.replace(device="cuda", tf32=True), hardware)
    return next(kernel for kernel in ranked if values.items() <= kernel.config.items())


def emulated(kernel):
    def run(operands):
        emulator.run(kernel.schedule(), operands, False)
        return operands

    return run


def failure_of(problem, run):
    """The tuner's checks against float64: on noise, and at a mean of 4,096 deviations."""
    case = Case(problem, seed=0)
    case.tolerance = max(case.tolerance, 5e-3)  # A CPU's problem knows nothing of TF32.
    case.poison_results()
    return case.check(run(case.operands))[1] or case.cancels(run)


def assert_infinity_stays_in_its_group(problem, run):
    operands = Case(problem, seed=0).operands
    operands.a[0, 0, 0, 0] = operands.a[-1, 0, -1, -2] = math.inf
    reached = problem.weight[0] // problem.groups

    run(operands)

    for name, exact in zip(("mean", "variance"), statistics(operands.out, False), strict=True):
        found = operands.extras[name].double()
        assert not found[:reached].isfinite().any()
        torch.testing.assert_close(found[reached:], exact[reached:], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", RAGGED)
def test_matches_float64_in_the_emulator(name):
    kernel = chosen(name)

    assert kernel.parts > 1
    if kernel.file == "rolling.cu":
        assert kernel.problem.input[0] % kernel.runs.across, "its last row of images is not short"
    else:
        assert kernel.set_tiles > kernel.parts, "no block takes a second tile"
    assert failure_of(RAGGED[name][1], emulated(kernel)) is None


@pytest.mark.parametrize("problem", GRADIENTS, ids=str)
def test_a_filter_gradient_repeats_the_prologue(problem):
    ranked = DENSE.ranked(problem.replace(device="cuda"), SMALL_GPU)

    emulate(min(ranked, key=lambda kernel: kernel.config["sources"]))


def test_a_filter_gradient_with_a_prologue_has_no_tile_whose_nan_would_be_computed_again():
    problem = GRADIENTS[0].replace(input=(3, 76, 7, 7))

    assert DENSE.ranked(problem.replace(prologue=Prologue()), SMALL_GPU)
    assert not DENSE.ranked(problem, SMALL_GPU)


def test_the_emulator_notices_statistics_that_keep_a_false_nan(monkeypatch):
    name = "rolling, in groups that share a product"
    kernel = chosen(name)
    plant_fault(kernel, "statistics.read_again(args.result, slab, run, task);", ";", monkeypatch)

    with pytest.raises(AssertionError, match="not close"):
        assert_infinity_stays_in_its_group(RAGGED[name][1], emulated(kernel))


@pytest.mark.parametrize("name", SHARING)
def test_results_that_are_computed_again_count_with_their_new_values(name):
    assert_infinity_stays_in_its_group(RAGGED[name][1], emulated(chosen(name)))


def test_typical_layers_have_few_parts_and_few_configurations():
    for family, problem in TYPICAL:
        offered = family.offer(problem, H200, Limits())
        kernel = family.configure(problem, H200, offered[0])

        assert len(offered) <= 4
        assert kernel.sets * kernel.parts <= 8 * H200.processors


@pytest.mark.parametrize("name", SHARING)
def test_compiles(name):
    source = chosen(name).launch().source()

    assert nvrtc.compile_cubin(source, (8, 0)).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        (DENSE, {"layout": "channels_first"}, "only in channels_last"),
        (DENSE, {"weight": (9, 16, 3, 3)}, "even number of channels, got 9"),
        (DENSE, {"prologue": Prologue("relu")}, "only with one tap"),
        (DENSE, {"prologue": Prologue("relu"), "reductions": Reductions()}, "with statistics"),
        (ROLLING, BY_SAMPLE, "got sample statistics"),
        (ROLLING, {"direction": "backward_input"}, "backward_input"),
    ],
)
def test_declines(family, changes, reason):
    problem = layer((2, 16, 9, 9), (16, 16, 3, 3)).replace(**changes)

    assert reason in family.offer(problem, H200, Limits()).reason


@pytest.mark.gpu
def test_matches_float64_and_repeats_its_bits_on_a_gpu(cache):
    limits, hardware = (
        Limits(kernel_dir=cache.mkdir("kernels")),
        hardware_of(torch.device("cuda", 0)),
    )
    kernels = [(RAGGED[name][0], chosen(name, hardware)) for name in RAGGED]
    best = [*TYPICAL, *((DENSE, problem) for problem in GRADIENTS)]
    kernels += [(f, f.ranked(p.replace(device="cuda"), hardware)[0]) for f, p in best]

    plans = parallel_map(lambda p: p[0].prepare(p[1].problem, p[1].config, limits), kernels)

    for (_, kernel), plan in zip(kernels, plans, strict=True):
        problem = kernel.problem
        assert not isinstance(plan, Declined), plan
        assert failure_of(problem, plan.run) is None, problem
        assert not varies(problem, Case(problem).operands, plan.run), problem
        if problem.groups > 1 and not problem.has_epilogue:
            assert_infinity_stays_in_its_group(problem, plan.run)
