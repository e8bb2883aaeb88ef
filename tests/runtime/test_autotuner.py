"""Changing sizes, tuning that is put off, and tuning beside a full device."""

import dataclasses
import gc
import json
import random
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from launch_support import Callbacks
from support import exact, favouring, results, run_python, tuner
from torch import nn

import convtune
from convtune import Problem
from convtune.backends import registry, stock
from convtune.backends.base import Operands
from convtune.backends.portable.direct import Direct
from convtune.backends.portable.im2col import Im2col
from convtune.core import reentrancy
from convtune.core.decision import PlanSpec, Trial
from convtune.core.fusion import Epilogue
from convtune.core.lru import LRUCache
from convtune.core.settings import Settings
from convtune.integrations.torch import aten, dispatch, dynamic_shapes
from convtune.runtime import autotuner, executable, history, seeds, state
from convtune.runtime import search as runtime_search
from convtune.runtime.autotuner import Autotuner
from convtune.store import record
from convtune.store.folder import Store
from convtune.store.rules import Rule
from convtune.tuning import precompile, search, timing, watch

WEIGHT = torch.randn(4, 4, 3)


class Time:
    now = 1000.0

    def monotonic(self):
        return self.now


@pytest.fixture
def mine(monkeypatch):
    """PyTorch and a winner, on a clock that prefers whatever ran last. Lists the winner's sizes."""

    class Clock(timing.CpuTimer):
        def first_run(self, run):
            return run(), 0.0

        def sample(self, run, repeats, host_guess):
            before = len(lengths)
            run()
            return timing.Sample(1e-3 if len(lengths) > before else 2e-3, 0.0)

    lengths = []
    monkeypatch.setattr(search, "timer_for", lambda device: Clock())
    monkeypatch.setattr(registry, "BUILT_IN", (registry.DEFAULT,))

    @convtune.register("mine")
    def winner(problem, a, b, out):
        lengths.append(a.shape[-1])
        out.copy_(exact(problem, a, b)[0])
        if a.shape[-1] == 113:
            out[..., 50] = 0

    return lengths


@pytest.fixture
def counts():
    """Tuned, borrowed and pending, since the test began."""
    before = convtune.stats()

    def since():
        now = convtune.stats()
        borrowed = now.problems_borrowed - before.problems_borrowed
        return now.problems_tuned - before.problems_tuned, borrowed, now.problems_pending

    return since


def convolve(length, weight=WEIGHT, conv=F.conv1d):
    x = torch.randn(2, weight.shape[1], length)
    got = conv(x, weight)
    with reentrancy.inside_convtune():
        torch.testing.assert_close(got, F.conv1d(x, weight), rtol=1e-4, atol=1e-4)


def is_served_by(lengths, length, **options):
    lengths.clear()
    convolve(length, **options)
    return lengths == [length]


@pytest.mark.parametrize("conv", [F.conv1d, convtune.conv, convtune.fused_conv])
def test_a_near_size_borrows_and_is_tuned_once_it_recurs(mine, counts, launcher, conv):
    with convtune.enabled():
        convolve(100, conv=conv)
        convolve(120, conv=conv)
        assert counts() == (1, 1, 0)
        assert is_served_by(mine, 120, conv=conv)
        for _ in range(10):
            convolve(120, conv=conv)
        assert counts() == (2, 1, 0)


def test_a_borrowed_winner_is_checked_on_the_new_size(mine, counts):
    with convtune.enabled():
        convolve(100)
        convolve(113)
        assert not is_served_by(mine, 113)
    assert counts() == (1, 1, 0)


def test_a_size_that_an_earlier_process_tuned_lends_too(mine, counts):
    convtune.tune(Problem((2, 4, 100), WEIGHT.shape, device="cpu"))
    autotuner.forget()

    with convtune.enabled():
        convolve(120)
    assert counts() == (1, 1, 0)
    autotuner.forget()
    with convtune.enabled(mode="strict"):
        convolve(120)
        assert is_served_by(mine, 120)


def test_a_quick_decision_is_not_final_because_a_near_size_could_lend(mine, counts):
    for length in (100, 120):
        convtune.tune(Problem((2, 4, length), WEIGHT.shape, device="cpu"), effort="quick")
    autotuner.forget()

    with convtune.enabled():
        for _ in range(10):
            convolve(120)
    assert counts()[0] == 3


def test_tune_replaces_a_borrowed_decision(mine):
    with convtune.enabled():
        convolve(100)
        convolve(120)

    assert convtune.tune(Problem((2, 4, 120), WEIGHT.shape, device="cpu")).caveat is None


def test_a_far_size_is_tuned_by_the_time_the_block_ends(mine, counts):
    with convtune.enabled():
        convolve(100)
        convolve(1000)
        assert counts() == (1, 1, 1)
    assert counts() == (2, 1, 0)


def test_a_share_of_one_tunes_every_size_at_first_sight(mine, counts):
    with convtune.enabled(tuning_share=1):
        for length in range(100, 112):
            convolve(length)
    assert counts() == (12, 0, 0)


def keep_loan(problem, chain, settings):
    keeper = Autotuner.of(problem.device, settings)
    loan = keeper.seeds(problem).borrow([PlanSpec.parse(chain)], Counter())
    lent = replace(loan, best=loan.trials[-1], best_no_workspace=None)
    return keeper.cache.put(lent, keeper.limits).decision


def test_a_fused_tuning_leaves_a_deterministic_loan_of_its_plain_problem_as_it_is():
    plain, settings = Problem((2, 4, 30), (4, 4, 3), device="cpu"), Settings.of(deterministic=True)
    kept = keep_loan(plain, "direct", settings)

    with favouring("unfused", "im2col"):
        convtune.tune(plain.replace(epilogue=Epilogue("relu")), deterministic=True)

    autotuner.forget()
    assert Autotuner.of(plain.device, settings).find(plain).best == kept.best


def test_a_deterministic_fused_loan_outlasts_another_winner_for_its_plain_problem():
    plain, settings = Problem((2, 4, 30), (4, 4, 3), device="cpu"), Settings.of(deterministic=True)
    fused = plain.replace(epilogue=Epilogue("relu"))
    kept = keep_loan(fused, "unfused, then direct", settings)

    keep_loan(plain, "pytorch", settings)

    autotuner.forget()
    assert Autotuner.of(fused.device, settings).find(fused).best == kept.best


def test_a_form_is_borrowed_with_its_whole_chain_and_tunes_no_inner_problem(device, store):
    problem = Problem((2, 3, 20, 20), (8, 3, 4, 4), stride=2, device=device, tf32=True)
    with favouring("cudnn", "im2col"):
        trial = convtune.profile(problem, "space_to_depth", effort="thorough")
    stored, other = Store(store).count(), problem.replace(input=(3, 3, 20, 20))

    decision = tuner(device, effort="thorough").seeds(other).borrow([trial.spec], Counter())

    assert [(each.chain, each.ok) for each in decision.trials][1:] == [(trial.chain, True)]
    assert Store(store).count() == stored


@pytest.mark.parametrize("share", [0, 0.05, 0.25])
def test_a_stream_spends_its_share_on_the_sizes_that_recur(mine, counts, monkeypatch, share):
    monkeypatch.setenv("CONVTUNE_LAUNCHER", "python")  # The native one has its own clock.
    clock, spent, tuned = Time(), [], []
    for module in (history, autotuner, executable):
        monkeypatch.setattr(module, "time", clock)

    def costing(real, seconds, noted):
        def run(problem, *rest):
            clock.now += seconds
            spent.append(seconds)
            noted.append(problem.input[-1])
            return real(problem, *rest)

        return run

    monkeypatch.setattr(runtime_search, "search", costing(runtime_search.search, 1.0, tuned))
    monkeypatch.setattr(seeds, "quick_search", costing(seeds.quick_search, 0.2, []))
    rng, common = random.Random(0), [150, 151, 152]
    with convtune.enabled(tuning_share=share):
        for length in range(120, 129):
            convolve(length)
        spent.clear()
        started = clock.now
        for length in range(200, 600):
            convolve(rng.choice(common) if length % 3 == 0 else length)
            clock.now += 0.4

    assert sum(spent) <= share * (clock.now - started + 10) + bool(share)
    assert tuned == [120] if share == 0 else sorted(tuned) == [120, *common]


def test_without_credit_a_stream_stays_out_of_python(mine, monkeypatch, launcher):
    entered, real = [], dynamic_shapes.find_entry

    def counted(*arguments):
        entered.append(not reentrancy.is_inside_convtune())
        return real(*arguments)

    def step(length):
        torch.manual_seed(length)
        return results(F.conv1d, torch.randn(2, 4, length), WEIGHT)

    with convtune.enabled(tuning_share=0):
        for length in range(120, 140):
            step(length)
        monkeypatch.setattr(aten.AtenCall, "info", None)
        monkeypatch.setattr(dynamic_shapes, "find_entry", counted)
        got = [step(300) for _ in range(3)]

    assert sum(entered) == (0 if launcher == "native" else 6)
    torch.testing.assert_close(got, [step(300)] * 3, rtol=0, atol=0)


def test_any_number_of_stored_sizes_is_served_from_its_first_call(mine, counts):
    for length in range(120, 140):
        convtune.tune(Problem((2, 4, length), WEIGHT.shape, device="cpu"))

    with convtune.enabled(tuning_share=0):
        for length in range(120, 140):
            convolve(length)
            assert is_served_by(mine, length)


def test_a_stream_of_filter_sizes_keeps_to_the_budget_too(mine, counts, compiling):
    """As in a second derivative, where an activation takes the filter's place."""
    with convtune.enabled(tuning_share=0):
        for length in range(120, 160):
            convolve(length, torch.randn(4, 4, length - 2))
    assert counts() == (16, 0, 0)


@pytest.fixture
def slow_default(monkeypatch):
    """PyTorch takes a second over every call. Lists the lengths that it ran."""
    monkeypatch.setenv("CONVTUNE_LAUNCHER", "python")
    clock, lengths = Time(), []

    def slowly(real, position):
        def run(*arguments, **options):
            is_ours = not reentrancy.is_inside_convtune() or watch.current() is not watch._IDLE
            if is_ours and arguments[0].dtype == torch.float32:  # Exact results are in float64.
                lengths.append(arguments[position].shape[-1])
            clock.now += not reentrancy.is_inside_convtune()
            return real(*arguments, **options)

        return run

    for module in (dynamic_shapes, autotuner):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(dynamic_shapes, "PREDICTABLE_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(stock, "convolution", slowly(stock.convolution, 0))
    monkeypatch.setattr(stock, "convolution_backward", slowly(stock.convolution_backward, 1))
    return lengths


@pytest.mark.usefixtures("exact_float32")
@pytest.mark.parametrize(
    ("function", "arrange"),
    [
        (lambda *t: F.conv1d(*t, stride=2, padding=1), lambda x: x[:, :, 0].contiguous()),
        (lambda *t: F.conv2d(*t, dilation=2), lambda x: x.to(memory_format=torch.channels_last)),
        (lambda *t: F.conv_transpose2d(*t, stride=2, output_padding=1), lambda x: x),
    ],
    ids=["1-D", "channels-last", "transposed"],
)
def test_where_new_sizes_cost_pytorch_more_than_a_loan_it_sees_none(
    slow_default, monkeypatch, device, function, arrange
):
    lenders = [registry.named(name) for name in ("pytorch", "im2col", "direct")]
    monkeypatch.setattr(registry, "BUILT_IN", tuple(lenders))
    for each in lenders:
        monkeypatch.setattr(each, "fastest_possible", lambda problem: 0.0)

    def tensors(length):
        torch.manual_seed(length)
        x = arrange(torch.randn(2, 8, 6, length, device=device))
        w = arrange(torch.randn(8, 8, 3, 3, device=device))
        return x, w, torch.randn(8, device=device)

    with convtune.enabled(tuning_share=0, background=False):
        for length in range(20, 36):
            results(function, *tensors(length))
        slow_default.clear()
        got = results(function, *tensors(41))
        assert slow_default == []
        x, w, bias = tensors(42)
        for bad in [(arrange(torch.randn(2, 7, 6, 42).to(x)), w, bias), (x, w, bias[1:])]:
            with pytest.raises(RuntimeError, match="Given"):
                function(*bad)

    wanted = results(function, *tensors(41))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-3, check_stride=True)


def test_a_stream_that_costs_pytorch_dearly_gets_one_tuning_to_lend_from(
    slow_default, mine, counts, compiling, monkeypatch
):
    monkeypatch.setattr(registry, "BUILT_IN", (registry.DEFAULT, Direct()))
    with convtune.enabled(tuning_share=0):
        for length in range(200, 230):
            convolve(length)
        slow_default.clear()

        convolve(300)
        assert mine[-1] == 300
        assert (slow_default, counts()[0]) == ([], 1)


def test_plans_in_memory_are_bounded_but_outlive_the_tables_while_in_use(launcher, monkeypatch):
    library, plans = Callbacks(), []
    prepare = library.prepare
    library.prepare = lambda *a: plans.append(weakref.ref(plan := prepare(*a))) or plan
    registry.add(library)
    autotuner.forget()
    memory = autotuner._memories[torch.device("cpu")]
    for table in (memory.plans, memory.decisions, dispatch.table):
        table.clear()
        monkeypatch.setattr(table, "most", 2)

    def alive():
        gc.collect()
        return sum(plan() is not None for plan in plans)

    with favouring("callbacks"), convtune.enabled():
        for length in range(10, 16):
            convolve(length)
        assert alive() == (6 if launcher == "native" else 2)
        convolve(10)
    assert alive() == 2


@pytest.fixture
def compiling(monkeypatch):
    """The CPU as a device whose kernels take until `.is_ready` to compile."""

    class Order:
        is_ready = False

    monkeypatch.setattr(autotuner, "COMPILING_DEVICES", ("cpu",))
    monkeypatch.setattr(precompile, "for_search", lambda *_: Order)
    return Order


def network():
    """Four layers, two of them repeated. Eleven problems in training."""
    block = [nn.Conv1d(6, 6, 3, padding=1), nn.Conv1d(6, 6, 1)]
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.Conv1d(4, 6, 3), *block, *block)


def step(model):
    model(torch.randn(2, 2, 20)).sum().backward()


@pytest.mark.parametrize(("is_ready", "tuned"), [(True, [0, 11, 11]), (False, [0, 0, 11])])
def test_a_model_is_tuned_in_its_second_pass_or_else_its_third(
    mine, counts, compiling, launcher, is_ready, tuned
):
    model, seen = network(), []
    compiling.is_ready = is_ready
    with convtune.enabled():
        for _ in range(3):
            step(model)
            seen.append(counts())
        mine.clear()
        step(model)

    assert seen == [(count, 0, 11 - count) for count in tuned]
    assert len(mine) == 17


@pytest.mark.parametrize("earlier", [0, 10], ids=["a first size", "in a stream"])
@pytest.mark.parametrize(("kind", "name"), [("pin", "mine"), ("deny", "pytorch")])
def test_a_rule_holds_from_the_first_call(mine, compiling, store, earlier, kind, name):
    Rule(kind, name, Problem((2, 4, 300), WEIGHT.shape, device="cpu").to_json()).save(store)

    with convtune.enabled(tuning_share=0):
        for length in range(120, 120 + earlier):
            convolve(length)
        convolve(300)
        assert 300 in mine
        assert is_served_by(mine, 300)


def test_a_single_layer_is_tuned_at_its_second_call(mine, counts, compiling):
    with convtune.enabled():
        convolve(100)
        convolve(100)
        assert counts() == (1, 0, 0)


def test_a_first_model_that_never_returns_does_not_hold_up_the_next(mine, counts, compiling):
    with convtune.enabled():
        step(network())
        for _ in range(30):
            convolve(100, torch.ones(5, 5, 5))
        assert is_served_by(mine, 100, weight=torch.ones(5, 5, 5))


@pytest.mark.parametrize("settings", [{"background": False}, {"deterministic": True}])
def test_some_settings_put_nothing_off(mine, counts, compiling, settings):
    with convtune.enabled(**settings):
        step(network())
        assert counts() == (11, 0, 0)


class Timed(timing.CpuTimer):
    """Every run takes a millisecond."""

    def first_run(self, run):
        return run(), 0.0

    def sample(self, run, repeats, host_guess):
        return timing.Sample(1e-3, 0.0)


@pytest.mark.parametrize(
    ("guess", "caveat"),
    [
        (Trial("im2col", seconds=1e-3), "shipped"),
        (Trial("im2col", seconds=0.5e-3), None),
        (Trial("im2col", {"tile": 5}, seconds=1e-3), None),
        (Trial("no such algorithm", seconds=1e-3), None),
    ],
    ids=["holds", "is slower here", "does not apply", "is unknown"],
)
def test_a_shipped_winner_spares_the_search_only_if_it_holds(
    compiling, counts, monkeypatch, guess, caveat
):
    served = []
    monkeypatch.setattr(search, "timer_for", lambda device: Timed())
    monkeypatch.setattr(seeds, "shipped_winner", lambda problem: guess)
    monkeypatch.setattr(state, "observers", [served.append])

    for _ in range(2):  # The second time, as a later process would.
        with convtune.enabled():
            for _ in range(12):
                convolve(100)
        autotuner.forget()

    assert (counts()[0], served[-1].caveat) == (1, caveat)
    assert (len(served[-1].trials) == 2) == (caveat == "shipped")
    assert convtune.tune(served[-1].problem).caveat is None


def test_denying_a_stored_shipped_winner_starts_a_search(compiling, monkeypatch, store):
    served = []
    monkeypatch.setattr(search, "timer_for", lambda device: Timed())
    monkeypatch.setattr(seeds, "shipped_winner", lambda problem: Trial("im2col", seconds=1e-3))
    monkeypatch.setattr(state, "observers", [served.append])

    def last_served():
        autotuner.forget()
        with convtune.enabled():
            for _ in range(12):
                convolve(100)
        return served[-1]

    assert last_served().caveat == "shipped"
    Rule("deny", "im2col").save(store)
    searched = last_served()

    assert searched.caveat is None and searched.best.algorithm != "im2col"
    assert "direct" in {trial.algorithm for trial in searched.trials}


def test_an_engine_that_cudnn_compiles_is_confirmed_but_never_borrowed(monkeypatch):
    monkeypatch.setattr(search, "timer_for", lambda device: Timed())
    monkeypatch.setattr(seeds.CompiledEngines, "name", "im2col")
    monkeypatch.setattr(registry, "BUILT_IN", (registry.DEFAULT, Im2col()))
    for_problem = tuner().seeds(Problem((2, 4, 100), WEIGHT.shape, device="cpu"))

    assert for_problem.confirm(Trial("im2col", seconds=1e-3)).best.algorithm == "im2col"
    assert for_problem.borrow([PlanSpec("im2col")], Counter()).best.algorithm == "pytorch"


def test_a_shipped_winner_is_timed_over_several_runs(monkeypatch):
    class WithOverhead(Timed):
        def sample(self, run, repeats, host_guess):
            return timing.Sample(2e-4 + 1e-4 / repeats, 0.0)

    monkeypatch.setattr(search, "timer_for", lambda device: WithOverhead())
    monkeypatch.setattr("convtune.tuning.trial._WAY_TO_PYTHON_SECONDS", 0.0)
    problem = Problem((2, 4, 100), WEIGHT.shape, device="cpu")

    assert tuner().seeds(problem).confirm(Trial("im2col", seconds=2.2e-4)) is not None


def test_a_gpu_with_slower_memory_is_allowed_more_time(monkeypatch):
    fields, measured = next(
        (fields, guess)
        for fields, guess in seeds.shipped_table("sm_90.jsonl").items()
        if guess.algorithm == "depthwise"
    )
    problem, allowed = record.problem_of(json.loads(fields)), []
    for share in (2, 1, 0.1):
        gpu = dataclasses.replace(seeds._SHIPPED_FROM, bandwidth=share * 4.33e12)
        monkeypatch.setattr(seeds, "hardware_of", lambda device, gpu=gpu: gpu)
        allowed.append(seeds.shipped_winner(problem).seconds / measured.seconds)

    assert allowed == pytest.approx([1, 1, 10])


def test_after_shipped_winners_have_failed_the_rest_compile_ahead(compiling, counts, monkeypatch):
    ordered = []
    monkeypatch.setattr(seeds, "shipped_winner", lambda problem: Trial("gone", seconds=1e-3))

    def for_search(problem, limits, best, likely_winner):
        ordered.extend([] if likely_winner(problem) else [problem])
        return compiling

    monkeypatch.setattr(precompile, "for_search", for_search)
    model = network()

    with convtune.enabled():
        for _ in range(3):
            step(model)

    assert counts()[0] == 11
    assert len(set(ordered)) == len(ordered) == 11 - autotuner._FAILED_SHIPPED_WINNERS


def test_a_shipped_winner_that_is_wrong_here_does_not_serve(monkeypatch):
    monkeypatch.setattr(search, "timer_for", lambda device: Timed())
    convtune.register("off")(lambda problem, a, b, out: out.zero_())
    problem = Problem((2, 4, 100), WEIGHT.shape, device="cpu")

    assert tuner().seeds(problem).confirm(Trial("off", seconds=1e-3)) is None


def test_shipped_winners_name_real_problems_and_algorithms():
    table, names = seeds.shipped_table("sm_90.jsonl"), {each.name for each in registry.BUILT_IN}

    assert table
    for fields, guess in table.items():
        assert record.problem_of(json.loads(fields)).device.type == "cuda"
        assert {node.algorithm for node in guess.spec.walk()} <= names
        assert guess.seconds > 0


def test_finish_tuning_ends_the_wait(mine, counts, compiling):
    with convtune.enabled():
        step(network())
        convtune.finish_tuning()
        assert counts() == (11, 0, 0)


@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        lambda function: lambda x: torch.jit.trace(function, x, check_trace=False),
        lambda function: torch.compile(function, backend="eager"),
    ],
    ids=["vmap", "trace", "compile"],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_block_that_ends_inside_a_transform_leaves_the_tuning_for_later(
    mine, counts, compiling, transform
):
    def block(x):
        with convtune.enabled():
            return x + 1

    with pytest.raises(ZeroDivisionError), convtune.enabled():
        convolve(100), 1 / 0
    transform(block)(torch.ones(2))
    assert counts() == (0, 0, 1)
    convtune.finish_tuning()
    assert counts() == (1, 0, 0)


@pytest.mark.parametrize(("ending", "stored"), [("pass", 2), ("sys.last_value = KeyError()", 0)])
def test_a_program_of_one_pass_finishes_at_exit_unless_it_failed(ending, stored, store, device):
    run_python(f"""
import sys, torch, convtune
from convtune.runtime import autotuner
autotuner.COMPILING_DEVICES = ("cpu", "cuda")
convtune.enable()
x = torch.ones(1, 2, 9, device="{device}")
torch.nn.Sequential(torch.nn.Conv1d(2, 4, 3), torch.nn.Conv1d(4, 4, 3)).to(x.device)(x)
assert convtune.stats().problems_pending == 2
{ending}
""")

    records = [json.loads(path.read_text()) for path in store.glob("decisions/*/*/*.json")]
    assert sum("nesting" not in record["limits"] for record in records) == stored


@pytest.mark.gpu
def test_a_gpu_model_compiles_ahead_and_is_tuned_by_its_third_pass(counts, launcher, store):
    layers = [nn.Conv2d(8, 32, 1), nn.Conv2d(32, 32, 5, padding=2, groups=32)]
    model = nn.Sequential(*layers, nn.Conv2d(32, 16, 2, 2)).cuda().half()
    x = torch.randn(8, 8, 48, 48, device="cuda", dtype=torch.float16)
    wanted = results(model, x)
    with convtune.enabled():
        for pending in (6, None, 0):
            torch.testing.assert_close(results(model, x), wanted, rtol=2e-2, atol=2e-2)
            assert pending in (None, counts()[2])
    assert counts() == (6, 0, 0)


@pytest.mark.gpu
def test_a_captured_plan_outlives_every_table(launcher):
    x = torch.randn(4, 32, 20, 20, device="cuda", dtype=torch.float16)
    w, graph = torch.randn(48, 32, 3, 3).to(x), torch.cuda.CUDAGraph()
    autotuner.forget()
    with favouring("cudnn"), convtune.enabled():
        F.conv2d(x, w), F.conv2d(x[:2], w)
        with torch.cuda.graph(graph):
            F.conv2d(x, w)
    plans = [weakref.ref(plan) for _, plan in tuner("cuda").cache._memory.plans.items()]
    autotuner.forget()
    gc.collect()

    assert [plan() is not None for plan in plans] == [True, False]


@pytest.mark.filterwarnings("ignore::convtune.ConvtuneWarning")
def test_what_was_measured_short_of_memory_is_neither_stored_nor_final(mine, counts, store):
    is_short = [True]

    @convtune.register("greedy")
    def greedy(problem, a, b, out):
        raise torch.OutOfMemoryError("planted") if is_short else convtune.Unsupported("planted")

    with convtune.enabled():
        convolve(100)
        assert is_served_by(mine, 100)
        assert Store(store).count() == 0
        is_short.clear()
        for _ in range(10):
            convolve(100)

    assert (counts()[0], Store(store).count()) == (2, 1)


def test_without_memory_for_trials_the_default_runs_until_there_is(mine, store, monkeypatch):
    def refuse(problem):
        raise torch.OutOfMemoryError("planted")

    with convtune.enabled():
        with monkeypatch.context() as patch:
            patch.setattr(search, "Case", refuse)
            with pytest.warns(convtune.ConvtuneWarning, match="put off until memory is free"):
                assert not is_served_by(mine, 100)
        for _ in range(10):
            convolve(100)
        assert is_served_by(mine, 100)


def test_when_even_the_entrys_own_tensors_do_not_fit_pytorch_runs(mine, monkeypatch):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError("planted")

    with convtune.enabled():
        convolve(100)
        monkeypatch.setattr(Operands, "__new__", refuse)
        assert not is_served_by(mine, 100)


@pytest.mark.gpu
@pytest.mark.parametrize("ballast", [0.95, 1.0], ids=["95% full", "as full as PyTorch allows"])
def test_training_goes_on_in_a_nearly_full_gpu(ballast):
    """In a process of its own, under a cap, so that other tests can share the GPU."""
    done = run_python(f"""
import torch, convtune
from torch import nn
cap = 6 << 30
torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
model = nn.Sequential(
    nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 64, 5, padding=2, groups=64), nn.Conv2d(64, 64, 3)
).cuda().half()
x = torch.randn(32, 3, 224, 224, device="cuda", dtype=torch.float16)
def step():
    model.zero_grad()
    (loss := model(x).float().square().mean()).backward()
    return loss.item()
wanted = step()
spare = cap - torch.cuda.max_memory_reserved()
size = spare - int((1 - {ballast}) * cap) - (8 << 20)
ballast = torch.empty(size, dtype=torch.uint8, device="cuda")
step()
with convtune.enabled():
    print(max(abs(step() / wanted - 1) for _ in range(4)))
""")

    assert float(done.stdout) < 1e-2


def test_threads_may_list_a_table_that_others_use():
    class Key:
        """Hashing in Python lets other threads run, as a Path's does."""

        def __hash__(self):
            time.sleep(1e-5)
            return id(self)

    def use(_):
        for _ in range(50):
            table.put(Key(), True)
            table.items()

    table = LRUCache(8)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(use, range(2)))
    assert len(table) == 8
