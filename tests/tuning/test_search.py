"""The tuner's rules, on a clock that says what each test tells it to."""

import itertools
from unittest import mock

import pytest
import torch
from support import run_python

from convtune import NoAlgorithmWorked, Problem
from convtune.backends.base import Algorithm, Declined, Limits, TensorPlan
from convtune.tuning import search
from convtune.tuning.timing import Sample

PROBLEM = Problem((1, 2, 8), (2, 2, 3), device="cpu")
MS = 1e-3


class Clock:
    """Notes who ran, and reports the time that they claim."""

    sample_seconds = MS

    def __init__(self):
        self.runs = []
        self.claimed = None
        self.is_probing = False

    def first_run(self, run):
        return run(), self.claimed

    def sample(self, run, repeats, host_guess):
        run()
        return Sample(self.claimed, 0.0)


class Fake(Algorithm):
    """`times` are for successive runs, other than probes; the last one repeats."""

    def __init__(self, clock, name, *times, workspace=0, **overrides):
        self.name, self._clock, self._workspace = name, clock, workspace
        self._times = itertools.chain(times, itertools.repeat(times[-1]))
        vars(self).update(overrides)

    def configs(self, problem, limits):
        return [{}]

    def prepare(self, problem, config, limits):
        return TensorPlan(problem, self.fill, self._workspace)

    def fill(self, a, b, out):
        if not self._clock.is_probing:
            self._clock.runs.append(self.name)
            self._clock.claimed = next(self._times)
            if self._clock.claimed is None:
                raise RuntimeError("worn out")
        out.copy_(torch.conv1d(a, b))


@pytest.fixture
def clock(monkeypatch):
    clock, probe = Clock(), search.Profiler.probe

    def probing(*arguments, **keywords):
        with mock.patch.object(clock, "is_probing", True):
            probe(*arguments, **keywords)

    monkeypatch.setattr(search.Profiler, "probe", probing)
    monkeypatch.setattr(search, "timer_for", lambda device: clock)
    return clock


def tune(*algorithms, **limits):
    return search.search(PROBLEM, algorithms, Limits(**limits))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("seconds", "winner"), [(1.005 * MS, "lean"), (1.05 * MS, "greedy")])
def test_only_a_near_tie_goes_to_less_workspace(clock, seconds, winner, order):
    field = [Fake(clock, "greedy", MS, workspace=200), Fake(clock, "lean", seconds, workspace=100)]

    assert tune(*field[::order]).best.algorithm == winner


def test_a_clear_loser_runs_once(clock):
    decision = tune(
        Fake(clock, "best", MS), Fake(clock, "near", 2 * MS), Fake(clock, "far", 9 * MS)
    )

    assert (clock.runs.count("far"), clock.runs.count("near")) == (1, 2)
    assert [trial.seconds for trial in decision.trials] == [MS, 2 * MS, 9 * MS]


@pytest.mark.parametrize("effort", search.BUDGETS)
def test_finalists_take_turns(clock, effort):
    field = [Fake(clock, "a", MS), Fake(clock, "b", 1.1 * MS), Fake(clock, "c", 1.5 * MS)]

    tune(*field, effort=effort)

    second_look, *finals = clock.runs[clock.runs.index("c") + 2 :]
    assert second_look == "a"
    assert finals == ["a", "b"] * search.BUDGETS[effort].final_rounds


def test_a_lucky_first_look_does_not_win(clock):
    best = tune(Fake(clock, "steady", MS), Fake(clock, "lucky", MS / 2, MS / 2, 2 * MS)).best

    assert (best.algorithm, best.seconds) == ("steady", MS)


def test_one_disturbed_sample_does_not_lose(clock):
    unlucky = Fake(clock, "unlucky", 0.95 * MS, 0.95 * MS, 50 * MS, 0.95 * MS)

    assert tune(Fake(clock, "steady", MS), unlucky).best.algorithm == "unlucky"


def test_a_disturbed_first_look_at_the_default_does_not_decide(clock):
    default = Fake(clock, "default", MS, MS, 9 * MS, MS)

    assert tune(default, Fake(clock, "slow", 3 * MS)).best.algorithm == "default"


def test_a_leader_that_fails_in_the_finals_is_out(clock):
    decision = tune(Fake(clock, "steady", MS), Fake(clock, "frail", MS / 2, MS / 2, None))

    assert decision.best.algorithm == "steady"
    assert decision.trials[1].failure == "RuntimeError: worn out"


def test_the_best_without_workspace_is_kept(clock):
    greedy = Fake(clock, "greedy", MS, workspace=1)

    decision = tune(greedy, Fake(clock, "slower", 9 * MS), Fake(clock, "slow", 5 * MS))

    assert (decision.best.algorithm, decision.best_no_workspace.algorithm) == ("greedy", "slow")
    assert tune(greedy).best_no_workspace is None


def test_a_hopeless_algorithm_runs_only_to_supply_a_fallback(clock):
    hopeless = Fake(clock, "hopeless", 9 * MS, fastest_possible=lambda problem: 8 * MS)

    assert tune(Fake(clock, "lean", MS), hopeless).trials[1].failure.kind == "skipped"
    assert "hopeless" not in clock.runs
    fallback = tune(Fake(clock, "greedy", MS, workspace=1), hopeless).best_no_workspace
    assert fallback.algorithm == "hopeless"


def test_a_fallback_that_would_take_seconds_to_probe_is_given_up(clock):
    crawling = Fake(clock, "crawling", 600 * MS, fastest_possible=lambda problem: 8 * MS)

    decision = tune(Fake(clock, "greedy", MS, workspace=1), crawling)

    assert decision.best_no_workspace is None
    assert decision.trials[-1].failure == "not probed: one run takes 600 ms"


@pytest.mark.parametrize(("limit", "winner"), [(100, "greedy"), (99, "lean"), (0, "lean")])
def test_the_workspace_limit_is_applied_before_a_run(clock, limit, winner):
    field = Fake(clock, "lean", 2 * MS), Fake(clock, "greedy", MS, workspace=100)

    assert tune(*field, workspace_bytes=limit).best.algorithm == winner
    assert ("greedy" in clock.runs) == (winner == "greedy")


@pytest.mark.parametrize(("effort", "winner"), [("quick", "library"), ("normal", "compiled")])
def test_quick_effort_compiles_nothing(clock, effort, winner):
    field = Fake(clock, "library", 2 * MS), Fake(clock, "compiled", MS, compiles=True)

    assert tune(*field, effort=effort).best.algorithm == winner


def test_no_algorithm_worked_gives_each_reason(clock):
    field = [
        Fake(clock, "picky", MS, configs=lambda *_: Declined("needs 3 axes")),
        Fake(clock, "broken", MS, prepare=lambda *_: 1 / 0),
        Fake(clock, "greedy", MS, workspace=11),
        Fake(clock, "frail", None),
        Fake(clock, "idle", MS, fill=lambda a, b, out: a.zero_()),
    ]

    with pytest.raises(NoAlgorithmWorked) as raised:
        tune(*field, workspace_bytes=10)

    assert str(raised.value).splitlines() == [
        "No algorithm worked for forward 1x2x8 * 2x2x3, float32, channels_first:",
        "  picky: needs 3 axes",
        "  broken: ZeroDivisionError: division by zero",
        "  greedy: needs 11 bytes of workspace, and the limit is 10",
        "  frail: RuntimeError: worn out",
        "  idle: wrong result: it changed its inputs",
    ]


def test_an_estimate_that_raises_costs_only_its_algorithm(clock):
    broken = Fake(clock, "broken", MS / 2, fastest_possible=lambda problem: 1 / 0)

    decision = tune(Fake(clock, "steady", MS), broken)

    assert decision.best.algorithm == "steady"
    assert "ZeroDivisionError" in decision.trials[1].failure


def test_tuning_works_after_the_main_thread_has_returned():
    script = """
import threading, convtune
from convtune.backends.portable.direct import Direct
Direct.compiles = True
problem, tune = convtune.Problem((1, 2, 8), (2, 2, 3), device="cpu"), convtune.tune
def later():
    threading.main_thread().join()
    trials = tune(problem, effort="thorough").trials
    print([trial.ok for trial in trials if trial.algorithm == "direct"])
threading.Thread(target=later).start()
"""
    assert run_python(script).stdout == "[True]\n"


def test_a_hopeless_candidate_ends_its_list(clock):
    listed = Fake(clock, "listed", 50 * MS, configs=lambda *_: [{"i": i} for i in range(5)])

    tune(Fake(clock, "best", MS), listed)

    assert clock.runs.count("listed") == 1


@pytest.mark.parametrize(
    ("default", "rival", "winner"),
    [
        ((60, 25), (50, 60), "rival"),
        ((60, 25), (50, 120), "default"),
        ((60, 150), (50, 120), "rival"),
        ((60, 150), (50, 240), "default"),
        ((20, 25), (20.3, 5), "rival"),
        ((20, 25), (20.7, 5), "default"),
        ((1000, 25), (1002, 5), "default"),
    ],
    ids=[
        "an ordinary launch",
        "a slow launch",
        "the same on a slow host",
        "slow even there",
        "a light launch wins a near tie",
        "but never costs 3 percent",
        "and hardly counts beside a long kernel",
    ],
)
def test_what_a_launch_counts_for(clock, monkeypatch, default, rival, winner):
    """Each is (device, host) microseconds."""

    class Launched(TensorPlan):
        launch_seconds = rival[1] * 1e-6

    def sample(run, *_):
        run()
        return Sample(clock.claimed, {"default": default, "rival": rival}[clock.runs[-1]][1] * 1e-6)

    monkeypatch.setattr(clock, "sample", sample)
    monkeypatch.setattr(TensorPlan, "needs_python", False)
    field = [Fake(clock, "default", default[0] * 1e-6), Fake(clock, "rival", rival[0] * 1e-6)]
    field[1].prepare = lambda problem, *_: Launched(problem, field[1].fill, 0)

    assert search.search(PROBLEM, field, Limits()).best.algorithm == winner


@pytest.fixture
def shared_device(monkeypatch):
    monkeypatch.setattr(search, "STEADY_DEVICES", ("cpu",))


@pytest.mark.usefixtures("shared_device")
def test_scattered_finals_give_everyone_another_look(clock):
    """The disturbance covers the true winner's brief look, and most of the first finals."""
    default = Fake(clock, "default", *[MS] * 5, *[2 * MS] * 3, MS)
    unlucky = Fake(clock, "unlucky", MS / 2, 2 * MS, MS / 2)

    decision = tune(default, unlucky)

    assert (decision.best.algorithm, decision.caveat) == ("unlucky", None)


@pytest.mark.usefixtures("shared_device")
def test_times_that_never_settle_make_no_final_decision(clock):
    restless = Fake(clock, "restless", *[MS, 2 * MS, 3 * MS] * 20)

    assert tune(restless).caveat == "disturbed"


def test_beside_other_work_a_time_counts_once_it_is_confirmed(clock, monkeypatch):
    def held_up(run, repeats, host_guess):
        run()
        return Sample(clock.claimed, 0.0, was_held_up=True)

    monkeypatch.setattr(clock, "sample", held_up)
    monkeypatch.setattr(search.Profiler, "repeats", lambda *_, **__: 1)
    unlucky = Fake(clock, "unlucky", 5 * MS, MS / 2, MS / 20)

    assert tune(Fake(clock, "default", MS / 10), unlucky).best.algorithm == "unlucky"


@pytest.mark.parametrize(("busy_samples", "caveat"), [(4, None), (1000, "disturbed")])
def test_times_from_a_busy_cpu_are_taken_again_and_never_final(
    clock, monkeypatch, busy_samples, caveat
):
    """While it is busy, the default seems a hundred times slower than it is."""
    taken = itertools.count()

    def sample(run, repeats, host_guess):
        run()
        is_busy = clock.runs[-1] == "default" and next(taken) < busy_samples
        return Sample(clock.claimed * (100 if is_busy else 1), 0.0, is_busy)

    monkeypatch.setattr(clock, "sample", sample)

    decision = tune(Fake(clock, "default", MS), Fake(clock, "rival", 2 * MS))

    assert decision.caveat == caveat
    assert caveat or decision.best.algorithm == "default"


def test_on_a_cpu_python_must_gain_more_than_the_way_there_costs(clock, monkeypatch):
    class Native(TensorPlan):
        needs_python = False

    def winner(seconds):
        default = Fake(clock, "default", seconds)
        default.prepare = lambda problem, *_: Native(problem, default.fill, 0)
        return tune(default, Fake(clock, "rival", seconds / 2)).best.algorithm

    assert (winner(MS / 20), winner(MS)) == ("default", "rival")


def test_on_a_cpu_only_thorough_effort_may_take_much_memory(clock):
    field = Fake(clock, "default", MS), Fake(clock, "greedy", MS / 2, workspace=1 << 30)

    assert tune(*field).trials[1].failure.kind == "skipped"
    assert tune(*field, effort="thorough").best.algorithm == "greedy"
