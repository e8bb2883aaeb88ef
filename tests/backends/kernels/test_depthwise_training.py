"""depthwise with a prologue and with statistics, as between the norms of a training step."""

import dataclasses
import math

import emulator
import pytest
from kernel_cases import SMALL_GPU, expected_of, plant_fault
from support import assert_exact_enough

from convtune import Epilogue, Problem, Prologue, Reductions
from convtune.backends.base import Declined, Limits
from convtune.backends.kernels.depthwise import Depthwise
from convtune.core.threads import parallel_map
from convtune.launch import nvrtc
from convtune.tuning.case import Case, varies

FAMILY = Depthwise()
H200 = dataclasses.replace(SMALL_GPU, capability=(9, 0), processors=132, bandwidth=4.3e12)
RELU6, SILU = Prologue("relu6", "channel"), Prologue("silu", "channel")
BATCH, SAMPLE = {"reductions": Reductions("channel")}, {"reductions": Reductions("sample")}
FILTER = {"direction": "backward_filter"}


def layer(input, taps, prologue=RELU6, multiplier=1, **changes):
    weight = (input[1] * multiplier, 1, *taps)
    given = {"padding": 1, "dtype": "bfloat16", "layout": "channels_last", "device": "cpu"}
    return Problem(input, weight, groups=input[1], prologue=prologue, **given | changes)


def tile(rows, columns, vector, **changes):
    rest = {"row_spacing": 1, "column_spacing": 1, "images_as_rows": 0, "depth": 2}
    return {"rows": rows, "columns": columns, "vector": vector, **rest, **changes}


CASES = {
    "ragged tiles and a ragged slab": (layer((3, 74, 9, 11), (3, 3), **BATCH), tile(4, 4, 2)),
    "stride, bias and epilogue": (
        layer((2, 16, 19, 14), (5, 5), SILU, stride=2, dtype="float16", bias=True, **BATCH).replace(
            epilogue=Epilogue("relu", side_scale="one")
        ),
        tile(2, 2, 8, depth=1),
    ),
    "by sample in 3-D": (
        layer((3, 12, 4, 7, 9), (3, 3, 3), Prologue("leaky_relu", "sample", 0.2), **SAMPLE),
        tile(7, 2, 4),
    ),
    "tiles without a result": (
        layer((2, 3, 9, 9), (3, 3), Prologue(), 2, dilation=2, padding=2, bias=True, **SAMPLE),
        tile(4, 2, 1, row_spacing=2, column_spacing=2),
    ),
    "channels-first": (
        layer((2, 3, 6, 24), (3, 3), Prologue("gelu", "sample"), 2, layout="channels_first"),
        tile(4, 8, 1),
    ),
    "transposed, in 1-D": (
        layer((5, 4, 21), (4,), Prologue("hardswish"), 2, stride=2, dtype="float32").replace(
            direction="backward_input", **BATCH
        ),
        tile(2, 4, 1, images_as_rows=1),
    ),
    "filter": (layer((3, 10, 9, 11), (3, 3), **FILTER), tile(4, 4, 2)),
    "filter, strided in 3-D": (
        layer((2, 8, 5, 9, 12), (3, 5, 2), Prologue("silu", "sample"), stride=2, **FILTER).replace(
            dtype="float16", padding=((1, 0), (2, 3), (0, 3))
        ),
        tile(4, 2, 4),
    ),
    "filter, channels-first": (
        layer((2, 3, 7, 24), (3, 3), Prologue("mish", "channel"), dilation=2, **FILTER).replace(
            layout="channels_first"
        ),
        tile(2, 8, 1, row_spacing=2, depth=0),
    ),
    "filter, with a bias and a multiplier": (
        layer((3, 5, 9, 11), (3, 3), RELU6, 2, bias=True, **FILTER),
        tile(4, 4, 1),
    ),
}
TYPICAL = [
    layer((32, 144, 56, 56), (3, 3), **BATCH),
    layer((32, 144, 56, 56), (5, 5), SILU, stride=2, padding=2, **FILTER),
]


def emulated(problem, config):
    kernel = FAMILY.configure(problem.replace(device="cuda"), SMALL_GPU, config)
    assert not isinstance(kernel, Declined), kernel

    def run(operands):
        emulator.run(kernel.schedule(), operands, problem.direction == "backward_filter")
        return operands

    return kernel, run


def assert_matches_float64(problem, run):
    """Every element, and the statistics on noise and at a mean of 4,096 deviations."""
    case = Case(problem, seed=0)
    case.poison_results()
    done = run(case.operands)
    assert_exact_enough(problem, done, expected_of(problem, case.operands))
    assert (case.check(done)[1] or case.cancels(run)) is None


def assert_keeps_infinity(problem, run):
    """A zero that fills a tile would make NaN of it. Without padding, there are no other zeros."""
    operands = Case(problem, seed=0).operands
    operands.a.fill_(math.inf)
    operands.b.fill_(1)
    operands.extras["source_scale"].fill_(1)
    assert (run(operands).out == math.inf).all()


@pytest.mark.parametrize("name", CASES)
def test_matches_float64_in_the_emulator(name):
    problem, config = CASES[name]

    assert_matches_float64(problem, emulated(problem, config)[1])


@pytest.mark.parametrize("name", ["ragged tiles and a ragged slab", "filter"])
def test_passes_the_probes_with_nan_and_exact_zeros(name):
    problem, config = CASES[name]
    problem = problem.replace(input=(2, 2, 9, 11), weight=(2, 1, 3, 3), groups=2, prologue=SILU)

    def exact(operands):
        return operands._replace(out=operands.out.copy_(expected_of(problem, operands)[0]))

    assert Case(problem, seed=0).probe(emulated(problem, config)[1], exact) == (None, False)


@pytest.mark.parametrize("bias", [False, True])
def test_a_filter_gradient_multiplies_no_zeros_that_fill_a_tile(bias):
    problem = layer((2, 2, 9, 11), (3, 3), SILU, padding=0, bias=bias, **FILTER)
    kernel, run = emulated(problem, tile(4, 4, 2))

    assert kernel.constants()["MIRRORED"] != bias
    assert_keeps_infinity(problem, run)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("IS_AFFINE && exists", "IS_AFFINE"), ("is_stored[run++] = exists", "is_stored[run++] = 1")],
    ids=["shifted padding", "results beyond the edge"],
)
def test_the_check_notices(right, wrong, monkeypatch):
    problem, config = CASES["ragged tiles and a ragged slab"]
    kernel, run = emulated(problem, config)
    plant_fault(kernel, right, wrong, monkeypatch)

    with pytest.raises(AssertionError):
        assert_matches_float64(problem, run)


def test_statistics_stay_within_the_workspace_limit():
    problem = TYPICAL[0]

    def needs(limit):
        offered = FAMILY.offer(problem, H200, Limits(workspace_bytes=limit))
        return [FAMILY.configure(problem, H200, c).schedule().workspace_bytes for c in offered]

    limit = min(needs(1 << 30)) // 2
    assert 0 < max(needs(limit)) <= limit
    assert "the limit is 0" in FAMILY.offer(problem, H200, Limits(workspace_bytes=0)).reason


def test_it_declines_statistics_in_channels_first():
    problem = TYPICAL[0].replace(layout="channels_first")

    assert "only in channels_last" in FAMILY.offer(problem, H200, Limits()).reason


def test_the_estimate_grows_with_the_fusion_and_the_kernels_compile():
    for problem, capability in zip(TYPICAL, [(9, 0), (8, 0)], strict=True):
        plain = problem.replace(prologue=Prologue(), reductions=Reductions())
        kernel = FAMILY.ranked(problem, H200)[0]

        assert kernel.estimate() > FAMILY.ranked(plain, H200)[0].estimate()
        assert nvrtc.compile_cubin(kernel.launch().source(), capability).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_matches_float64_and_repeats_its_bits_on_a_gpu(cache):
    limits = Limits(kernel_dir=cache.mkdir("kernels"))
    cases = [(problem.replace(device="cuda"), config) for problem, config in CASES.values()]
    unpadded = layer((2, 2, 9, 11), (3, 3), SILU, padding=0, device="cuda", **FILTER)
    cases.append((unpadded, tile(4, 4, 2)))

    plans = parallel_map(lambda case: FAMILY.prepare(*case, limits), cases)

    for (problem, _), plan in zip(cases, plans, strict=True):
        assert not isinstance(plan, Declined), plan
        assert_matches_float64(problem, plan.run)
        assert not varies(problem, Case(problem).operands, plan.run), problem
    assert_keeps_infinity(unpadded, plans[-1].run)
