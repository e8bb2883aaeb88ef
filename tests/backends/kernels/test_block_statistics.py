"""What all kernels that take statistics share: their parts, and the launch that merges those."""

import dataclasses
import math

import emulator
import pytest
import torch
from kernel_cases import SMALL_GPU, expected_of

from convtune import Problem, Prologue, Reductions
from convtune.backends.base import Limits
from convtune.backends.kernels.dense import ImplicitGemm
from convtune.backends.kernels.depthwise import Depthwise
from convtune.backends.kernels.fusion import merging_launch
from convtune.backends.kernels.grouped import Grouped, GroupedRolling
from convtune.backends.kernels.launches import Schedule
from convtune.backends.kernels.warpgroups import WarpgroupGemm
from convtune.tuning.case import Case
from convtune.tuning.reference import statistics

SMALL_HOPPER = dataclasses.replace(SMALL_GPU, capability=(9, 0), shared_memory=227 << 10)
NORM = Prologue("leaky_relu", "sample", 0.2)


def layer(weight, input=(3, 8, 7, 9), extent="sample", **changes):
    given = {"padding": weight[-1] // 2, "dtype": "float16", "layout": "channels_last"}
    given |= {"device": "cpu", "reductions": Reductions(extent)}
    return Problem(input, weight, **given | changes)


# Each runs the best configuration that has the given values.
CASES = {
    "depthwise": (Depthwise(), layer((8, 1, 3, 3), groups=8, prologue=NORM), {"rows": 4}),
    "implicit_gemm": (ImplicitGemm(), layer((10, 8, 1, 1), prologue=NORM), {}),
    "warpgroup_gemm": (WarpgroupGemm(), layer((8, 8, 3, 3), (3, 8, 7, 70)), {"planes": 3}),
}


@pytest.mark.parametrize("name", CASES)
def test_nan_and_infinity_reach_their_own_windows_and_their_own_statistics(name):
    family, problem, values = CASES[name]
    ranked = family.ranked(problem.replace(device="cuda"), SMALL_HOPPER)
    kernel = next(each for each in ranked if values.items() <= each.config.items())
    operands = Case(problem, seed=0).operands
    # On both sides of the second sample, which tiles and halos reach into.
    operands.a[0, 1, -1, -1], operands.a[2, 2, 0, 0] = math.inf, math.nan

    emulator.run(kernel.schedule(), operands, False)

    assert torch.equal(operands.out.isfinite(), expected_of(problem, operands)[0].isfinite())
    for entry, exact in zip(("mean", "variance"), statistics(operands.out, True), strict=True):
        found, is_finite = operands.extras[entry].double(), exact.isfinite()
        assert is_finite.all(1).tolist() == [False, True, False]
        assert torch.equal(found.isfinite(), is_finite)
        torch.testing.assert_close(found[is_finite], exact[is_finite], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("parts", "rounds"), [(1024, 1), (1025, 1), (3696, 1), (4100, 2)])
def test_many_parts_are_merged_in_one_round_and_keep_their_variance(parts, rounds):
    problem = layer((2, 8, 1, 1), extent="channel")
    operands, launch = Case(problem, seed=0).operands, merging_launch(problem, parts, parts)
    values = 1000 + torch.randn(2, parts, 4, generator=torch.Generator().manual_seed(0))
    variance, mean = torch.var_mean(values, 2, correction=0)
    moments = torch.stack([torch.full_like(mean, 4), mean, 4 * variance, 0 * mean], 2)

    emulator.run(Schedule([launch]), operands, False, moments.view(-1).view(torch.uint8))

    assert math.ceil(parts / (launch.threads * launch.constants["AT_ONCE"])) == rounds
    found = [operands.extras[name].double() for name in ("variance", "mean")]
    exact = torch.var_mean(values.double(), (1, 2), correction=0)
    torch.testing.assert_close(found[0], exact[0], rtol=1e-4, atol=0)
    torch.testing.assert_close(found[1], exact[1], rtol=1e-6, atol=0)


@pytest.mark.parametrize("family", [ImplicitGemm(), GroupedRolling(), WarpgroupGemm()])
def test_nothing_is_compiled_for_statistics_that_have_no_workspace(family):
    problem = layer((8, 8, 3, 3), extent="channel")

    assert "the limit is 0" in family.offer(problem, SMALL_HOPPER, Limits(workspace_bytes=0)).reason


def test_grouped_takes_no_statistics_where_a_thread_would_store_single_channels():
    problem = layer((10, 4, 3, 3), groups=2)

    assert Grouped().ranked(problem.replace(reductions=Reductions()), SMALL_GPU)
    assert not Grouped().ranked(problem, SMALL_GPU)
