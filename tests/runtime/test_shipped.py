"""Shipped winners where tuning cannot wait, and the kernels that compile ahead of a first call."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import stand_in_gpu
import torch
from support import tuner

import convtune
from convtune import Problem
from convtune.backends import registry
from convtune.backends.kernels import loading
from convtune.backends.split_plan import plain_problem
from convtune.core.decision import Decision, PlanSpec, Trial
from convtune.core.fusion import Epilogue, Reductions
from convtune.core.settings import Settings
from convtune.launch import driver, nvrtc
from convtune.runtime import autotuner, executable, seeds, state
from convtune.runtime.autotuner import Autotuner
from convtune.store.rules import Rule
from convtune.tuning import precompile, search, timing

PLAIN = Problem((2, 4, 30), (4, 4, 3), device="cpu")
RELU = PLAIN.replace(epilogue=Epilogue("relu"))
STATISTICS = Reductions("channel")
FUSED = {"epilogue": RELU, "both": RELU.replace(reductions=STATISTICS)}
GPU = torch.device("cuda", 0)


@pytest.fixture
def shipped(monkeypatch):
    """PLAIN has a shipped winner, and every run takes a millisecond."""

    class Timed(timing.CpuTimer):
        def first_run(self, run):
            return run(), 0.0

        def sample(self, run, repeats, host_guess):
            return timing.Sample(1e-3, 0.0)

    few = tuple(map(registry.named, ("pytorch", "unfused", "im2col", "direct")))
    winners = {PLAIN: Trial("im2col", seconds=1e-3)}
    monkeypatch.setattr(registry, "BUILT_IN", few)
    monkeypatch.setattr(search, "timer_for", lambda device: Timed())
    monkeypatch.setattr(seeds, "shipped_winner", winners.get)
    return winners


def plain_after_serving(problem, **settings):
    tuner(**settings).serve(problem)
    autotuner.forget()
    return tuner(**settings).find(PLAIN)


def was_searched(decision):
    return decision.caveat is None and "direct" in {trial.algorithm for trial in decision.trials}


@pytest.mark.parametrize("problem", [PLAIN, *FUSED.values()], ids=["plain", *FUSED])
def test_a_first_call_confirms_the_shipped_winner_and_tune_still_searches(shipped, problem):
    before = convtune.stats().problems_tuned

    assert plain_after_serving(problem).caveat == "shipped"
    assert plain_after_serving(problem).caveat == "shipped"
    assert convtune.stats().problems_tuned == before + 1

    for _ in range(2):
        assert was_searched(convtune.tune(problem))
    assert was_searched(tuner().find(PLAIN))
    assert convtune.stats().problems_tuned == before + 2


def test_tune_takes_no_shipped_winner_for_an_inner_problem(shipped):
    convtune.tune(FUSED["both"])

    assert was_searched(tuner().find(PLAIN))


@pytest.mark.parametrize("problem", [PLAIN, RELU], ids=["plain", "inner"])
@pytest.mark.parametrize("why", ["deterministic", "thorough", "pin", "deny", "slow"])
def test_what_needs_a_search_gets_one(shipped, store, problem, why):
    settings = {"deterministic": {"deterministic": True}, "thorough": {"effort": "thorough"}}
    if why in ("pin", "deny"):
        Rule(why, "direct" if why == "pin" else "im2col", PLAIN.to_json()).save(store)
    if why == "slow":
        shipped[PLAIN] = Trial("im2col", seconds=1e-4)

    assert was_searched(plain_after_serving(problem, **settings.get(why, {})))


@pytest.mark.parametrize("problem", [PLAIN, RELU], ids=["plain", "inner"])
def test_a_shipped_winner_replaces_the_result_of_a_quick_search(shipped, problem):
    convtune.tune(PLAIN, effort="quick")

    assert plain_after_serving(problem).caveat == "shipped"


@pytest.fixture
def gpu(monkeypatch):
    """A stand-in H200 whose compiler lists its sources, and ends only once `may_end` is set."""
    compiler = SimpleNamespace(sources=[], has_begun=threading.Event(), may_end=threading.Event())

    def compile_cubin(source, capability):
        compiler.sources.append(source)
        compiler.has_begun.set()
        assert compiler.may_end.wait(60)
        return b"binary"

    with stand_in_gpu.installed(monkeypatch), monkeypatch.context() as patch:
        patch.setattr(autotuner.platforms, "why_not", lambda device: None)
        patch.setattr(nvrtc, "version", lambda: (13, 0))
        patch.setattr(nvrtc, "compile_cubin", compile_cubin)
        patch.setattr(driver, "load_function", lambda *_: 1)
        patch.setattr(driver, "launch_call", lambda *_: None)
        patch.setattr(loading, "_functions", {})
        patch.setattr(precompile, "compiler_count", lambda: 2)
        precompile.cancel()
        compiler.may_end.set()
        yield compiler
        compiler.may_end.set()
        precompile._pool().shutdown()
        precompile.cancel()
        autotuner.forget()


def on_gpu(**settings):
    return Autotuner.of(GPU, Settings.of(**settings))


def depthwise():
    shapes = (32, 256, 28, 28), (256, 1, 3, 3)
    options = {"dtype": "bfloat16", "layout": "channels_first", "device": GPU}
    return Problem(*shapes, padding=1, groups=256, **options)


def configs(problem):
    return registry.named("depthwise").configs(problem, on_gpu().limits)


def build(problem, config):
    with loading.without_compiling(loads=False) as shortage:
        executable.build(problem, PlanSpec("depthwise", config), on_gpu().limits)
    return set(shortage.sources)


def test_a_search_finds_its_kernels_compiled(gpu):
    problem = depthwise()
    assert all(build(problem, config) for config in configs(problem))

    on_gpu().expect(problem).wait()

    assert not any(build(problem, config) for config in configs(problem))
    assert len(gpu.sources) == len(set(gpu.sources))


@pytest.mark.parametrize("reductions", [Reductions(), STATISTICS], ids=["plain", "inner"])
def test_only_the_shipped_winner_compiles(gpu, monkeypatch, reductions):
    problem = depthwise().replace(reductions=reductions)
    plain = plain_problem(problem)
    winner, *others = configs(plain)
    monkeypatch.setattr(seeds, "shipped_winner", {plain: Trial("depthwise", winner)}.get)
    wanted = build(plain, winner)
    unwanted = set().union(*(build(plain, config) for config in others)) - wanted

    on_gpu().expect(problem).wait()

    assert wanted and wanted <= set(gpu.sources)
    assert unwanted and unwanted.isdisjoint(gpu.sources)


@pytest.mark.parametrize(
    "settings",
    [{"mode": "cached"}, {"mode": "off"}, {"background": False}, {"effort": "quick"}, {}],
    ids=["cached", "off", "no background", "quick", "stored"],
)
def test_nothing_compiles_that_no_tuning_will_use(gpu, settings):
    problem, ours = depthwise(), on_gpu(**settings)
    if not settings:
        best = Trial("depthwise", configs(problem)[0], seconds=1e-5)
        ours.cache.store.save(
            ours.key_of(problem), Decision(problem, best, best, (best,), "normal", 1.0)
        )

    assert not ours.expect(problem).futures


def test_a_search_waits_for_a_compilation_that_has_begun(gpu):
    problem, ours = depthwise(), on_gpu()
    gpu.may_end.clear()
    compilation = ours.expect(problem)
    assert gpu.has_begun.wait(60)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(loading.compile_into, ours.limits.kernel_dir, gpu.sources[0], (9, 0))
        gpu.may_end.set()
    compilation.wait()

    assert gpu.sources.count(gpu.sources[0]) == 1


def test_problems_that_share_a_kernel_share_its_job(gpu):
    gpu.may_end.clear()

    plain = on_gpu().expect(depthwise())
    around = on_gpu().expect(depthwise().replace(reductions=STATISTICS))

    assert not set(plain.futures).isdisjoint(around.futures)


def test_the_end_of_other_tuning_cancels_nothing_that_a_first_call_needs(gpu):
    gpu.may_end.clear()
    compilation = on_gpu().expect(depthwise())
    state.set_pending(1)

    convtune.finish_tuning()

    assert len(compilation.futures) > 1
    assert not any(future.cancelled() for future in compilation.futures)
