"""warpgroup_gemm's reading warps, which take the statistics of its result."""

import dataclasses

import emulator
import pytest
import torch
from kernel_cases import SMALL_GPU, plant_fault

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
SIDE = Epilogue(side_scale="one")
TRANSPOSED = {"direction": "backward_input", "stride": 2}
NAMES = ("points_left", "warpgroups", "repeats", "width", "shifts", "row_bytes", "resident")


def layer(input, weight, **changes):
    given = {"padding": 1, "dtype": "bfloat16", "layout": "channels_last", "bias": True}
    given |= {"device": "cpu", "reductions": Reductions("sample")}
    return Problem(input, weight, **given | changes)


def config(*values):
    return dict(zip(NAMES, values, strict=True)) | {"depth": 2}


RAGGED = {
    "halos, and tiles that straddle samples": (
        layer((3, 8, 13, 14), (40, 8, 3, 3), epilogue=SIDE),
        config(1, 1, 1, 40, 3, 32, 1),
    ),
    "many samples a tile, and a ragged slab": (
        layer((23, 8, 5), (72, 8, 3), dtype="float16"),
        config(0, 1, 1, 32, 1, 32, 2),
    ),
    "phases of different sizes": (
        layer((2, 20, 17, 19), (8, 20, 4, 4), **TRANSPOSED),
        config(1, 1, 1, 24, 1, 32, 1),
    ),
    "the whole batch in 3-D": (
        layer((2, 4, 4, 6, 7), (6, 4, 1, 2, 3), dtype="float32", reductions=Reductions("channel")),
        config(1, 2, 1, 8, 3, 32, 1),
    ),
}
TYPICAL = {
    "128 channels": (
        layer((1, 128, 512, 512), (128, 128, 3, 3), epilogue=SIDE),
        config(1, 2, 2, 128, 3, 64, 1),
    ),
    "a batch": (layer((8, 640, 32, 32), (640, 640, 3, 3)), config(0, 1, 1, 224, 3, 64, 2)),
    "transposed": (
        layer((1, 256, 256, 256), (256, 256, 4, 4), **TRANSPOSED),
        config(1, 2, 1, 256, 1, 128, 1),
    ),
}


def emulated(problem, chosen):
    kernel = FAMILY.configure(problem.replace(device="cuda", tf32=True), SMALL_HOPPER, chosen)
    assert not isinstance(kernel, Declined), kernel

    def run(operands):
        emulator.run(kernel.schedule(), operands, False)
        return operands

    return kernel, run


def failure_of(problem, run):
    """The tuner's checks against float64: on noise, and at a mean of 4,096 deviations."""
    case = Case(problem, seed=0)
    case.tolerance = max(case.tolerance, 5e-3)  # A CPU's problem knows nothing of TF32.
    case.poison_results()
    return case.check(run(case.operands))[1] or case.cancels(run)


@pytest.mark.parametrize("name", RAGGED)
def test_matches_float64_in_the_emulator(name):
    problem, chosen = RAGGED[name]

    assert failure_of(problem, emulated(problem, chosen)[1]) is None


def test_the_emulator_notices_a_tile_that_is_read_before_it_is_stored(monkeypatch):
    problem, chosen = RAGGED["many samples a tile, and a ragged slab"]
    kernel, run = emulated(problem, chosen)
    plant_fault(kernel, "    stored.wait(parity);\n", "", monkeypatch)

    with pytest.raises(AssertionError, match=r"deadlock|is off"):
        assert failure_of(problem, run) is None


def test_typical_layers_keep_their_tiles_and_registers():
    for problem, chosen in TYPICAL.values():
        kernel = FAMILY.configure(problem, H200, chosen)
        plain = FAMILY.configure(problem.replace(reductions=Reductions()), H200, chosen)

        assert (kernel.stages, kernel.registers) == (plain.stages, 168)
        assert plain.estimate() < kernel.estimate() < 1.15 * plain.estimate()
    assert nvrtc.compile_cubin(kernel.launch().source(), (9, 0)).startswith(b"\x7fELF")


def test_few_are_offered_where_the_split_plans_pass_is_short():
    counts = [len(FAMILY.offer(each, H200, Limits())) for each, _ in list(TYPICAL.values())[:2]]

    assert counts == [8, 3]


def test_it_declines_channels_first():
    problem = layer((2, 16, 9, 9), (16, 16, 3, 3), layout="channels_first")

    assert "only in channels_last" in FAMILY.offer(problem, H200, Limits()).reason


@pytest.mark.gpu
def test_matches_float64_and_repeats_its_bits_on_a_gpu(cache):
    if hardware_of(torch.device("cuda", 0)).capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    limits = Limits(kernel_dir=cache.mkdir("kernels"))
    # Two blocks share a multiprocessor only if there are enough tiles.
    cases = [(problem, chosen | {"resident": 1}) for problem, chosen in RAGGED.values()]
    cases = [(p.replace(device="cuda", tf32=True), c) for p, c in (*cases, *TYPICAL.values())]

    plans = parallel_map(lambda case: FAMILY.prepare(*case, limits), cases)

    for (problem, _), plan in zip(cases, plans, strict=True):
        assert not isinstance(plan, Declined), plan
        assert failure_of(problem, plan.run) is None, problem
        assert not varies(problem, Case(problem).operands, plan.run), problem
