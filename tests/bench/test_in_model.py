"""Timing a call as it runs inside a model. The clock is simulated, except on a GPU."""

import functools
import json
import weakref
from types import SimpleNamespace

import pytest
import torch
from support import awkward_problems
from torch.utils._python_dispatch import TorchDispatchMode

import convtune
from convtune import ConvtuneError, Problem
from convtune.bench import session, timers
from convtune.bench.contender import Contender, torch_call
from convtune.cli import main
from convtune.core.layouts import alignment_of
from convtune.runtime import state
from convtune.tuning.case import Case

MIB = 1 << 20
PROBLEM = Problem((2, 4, 9, 9), (4, 4, 3, 3), device="cpu", bias=True)


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """Six copies of PROBLEM fill it three times."""
    monkeypatch.setattr(timers, "_CPU_CACHE_BYTES", 2 * PROBLEM.bytes_touched)
    monkeypatch.setattr(timers, "_SPIN_SECONDS", 0)


class Simulation(TorchDispatchMode):
    """A clock on which a separator takes 3 us, a call `cost`, and the filler's read a second."""

    def __init__(self, monkeypatch, cost):
        super().__init__()
        self.now, self.cost, self.log, self.results = 0.0, cost, [], []
        clock = SimpleNamespace(perf_counter=lambda: self.now, sleep=lambda _: None)
        monkeypatch.setattr(timers, "time", clock)

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        name = operator.overloadpacket.__name__
        result = operator(*arguments, **keywords or {})
        if name == "convolution":
            alive = sum(each() is not None for each in self.results)
            self.log.append((tuple(each.data_ptr() for each in arguments[:3]), alive))
            self.results.append(weakref.ref(result.untyped_storage()))
        elif name in ("add_", "sum"):
            self.log.append(name)
        self.now += {"convolution": self.cost, "add_": 3e-6, "sum": 1.0}.get(name, 0)
        return result


def timer_of(problem, case):
    return timers.InModelTimer(problem, case.operands, functools.partial(torch_call, problem))


@pytest.mark.parametrize(("most", "copies"), [(128, 6), (4, 4)])
def test_calls_rotate_behind_separators_whose_time_is_subtracted(monkeypatch, most, copies):
    monkeypatch.setattr(timers, "_MOST_COPIES", most)
    case = Case(PROBLEM, seed=0)
    with Simulation(monkeypatch, cost=20e-6) as simulation:
        timer = timer_of(PROBLEM, case)
        simulation.log.clear()
        seconds = timer.device_seconds()

    assert (seconds, timer.separator_seconds) == pytest.approx((20e-6, 3e-6))
    log = simulation.log
    assert log.count("sum") == (copies < 6)  # The filler makes up for the missing copies.
    log = [each for each in log if each != "sum"]
    assert set(log[::2]) == {"add_"}
    addresses, alive = zip(*log[1::2], strict=True)
    assert len({address for each in addresses[:copies] for address in each}) == 3 * copies
    assert addresses[copies:] == addresses[:-copies]
    assert max(alive) == alive[-1] == copies - 1


def test_a_call_that_adds_no_time_is_an_error(monkeypatch):
    case = Case(PROBLEM, seed=0)
    with Simulation(monkeypatch, cost=1e-6) as simulation:
        timer = timer_of(PROBLEM, case)
        simulation.cost = -1e-6
        with pytest.raises(ConvtuneError, match=r"2\.00 us together and that kernel 3\.00 us"):
            timer.device_seconds()


@pytest.mark.parametrize("batch", [1, 64, 2**12, 2**20])
@pytest.mark.parametrize("stride", [1, 16])
def test_a_rotation_fills_the_cache_three_times_in_bounded_memory(batch, stride):
    problem = Problem((batch, 16, 32, 32), (16, 16, 1, 1), stride=stride, device="cpu")

    copies, missing = timers.rotation_size(problem, 60 * MIB)

    assert copies * problem.bytes_touched + missing >= 180 * MIB
    assert (copies - 1) * problem.bytes_touched + missing < 180 * MIB
    assert copies == 1 or copies * problem.bytes_moved <= 1024 * MIB
    assert 1 <= copies <= 128


def test_a_copy_is_the_same_problem():
    misaligned = PROBLEM.replace(alignment=(4, 8))
    for problem in [misaligned, *awkward_problems("cpu", 10, seed=5)]:
        given = Case(problem, seed=0).operands
        copied = timers.copy_inputs(given)

        for old, new in ((given.a, copied.a), (given.b, copied.b)):
            assert (new.stride(), alignment_of(new)) == (old.stride(), alignment_of(old))
            assert torch.equal(new, old) and new.data_ptr() != old.data_ptr()


@pytest.fixture
def in_this_process(monkeypatch):
    """Lists the contenders, which take turns in this process."""
    contenders = []

    def start(role, settings, *_):
        contenders.append(contender := Contender(role, settings))
        answers = []

        def ask(method, *arguments, timeout=None):
            return getattr(contender, method)(*arguments)

        def send(*call):
            answers.append(ask(*call))

        return SimpleNamespace(ask=ask, send=send, receive=answers.pop, stop=lambda: None)

    monkeypatch.setattr(state, "observers", [])
    monkeypatch.setattr(session, "start_contender", start)
    monkeypatch.setattr(timers.InModelTimer, "device_seconds", lambda _: 0.25)
    return contenders


def test_the_flag_holds_for_every_side_and_never_resumes_from_the_other_method(
    in_this_process, tmp_path, capsys
):
    lines = tmp_path / "lines"
    command = f"bench --input 2x4x9x9 --weight 4x4x3x3 --device cpu --effort quick --output {lines}"
    for flag in ("", "--in-model", "", "--in-model"):
        assert main(f"{command} --direction forward {flag}".split()) == 0

    warm, cold = map(json.loads, lines.read_text().splitlines())
    assert cold.keys() == warm.keys() and "in_model" not in warm["setup"]
    assert cold["setup"] == warm["setup"] | {"in_model": True}
    for role in ("default", "benchmark", "convtune"):
        assert cold[role]["device_seconds"] == 0.25 != warm[role]["device_seconds"]
    assert capsys.readouterr().out.count("As inside a model") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 256])
def test_a_rotation_is_captured_and_tunes_nothing_more(batch):
    problem = Problem((batch, 64, 56, 56), (64, 64, 1, 1), dtype="bfloat16", device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()), convtune.enabled(background=False, effort="quick"):
        case = Case(problem, seed=0)
        torch_call(problem, case.operands)()
        trials = convtune.stats().trials

        timer = timer_of(problem, case)

        assert timer.device_seconds() > 0 and timer.separator_seconds > 0
        assert convtune.stats().trials == trials
