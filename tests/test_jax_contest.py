"""The contest with XLA, its stored verdict, and the handler that runs the winner."""

import ctypes
import json
import re
import time

import numpy as np
import pytest
import torch
from jax_support import (
    arrays,
    assert_close,
    contest_won_by,
    conv,
    jax,
    on,
    plans_in,
    run_rerouted,
    walkover,
)
from support import SOURCE, run_python

import convtune
from convtune.backends.program_plan import ProgramPlan
from convtune.decision import Decision, Trial
from convtune.errors import LibraryError
from convtune.integrations.jax import choices, handler, plans
from convtune.integrations.jax.stopwatch import Stopwatch
from convtune.jax import tuned
from convtune.launch import native
from convtune.launch.program import Call, Program, Slot
from convtune.runtime import decisions
from convtune.settings import Settings
from convtune.tuning.trial import Candidate

X, W = (2, 6, 5, 8), (3, 3, 8, 8)
CPU = torch.device("cpu")
PATH = f"{SOURCE}:{SOURCE.parent / 'tests'}"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")
    with on("cpu"):
        yield


def lower_anew(**settings):
    """As another process would."""
    choices._chosen.clear()
    decisions.forget()
    return jax.jit(tuned(lambda x, w: conv(x, w), **settings)).lower(*arrays(X, W))


def verdicts(store):
    return sorted(store.glob("verdicts/v1/*/*.json"))


def test_a_winner_is_checked_timed_and_stored(device, store):
    def function(x, w):
        return jax.vjp(conv, x, w)[1](x)

    with on(device), contest_won_by("convtune"):
        operands = arrays(X, W)
        assert_close(run_rerouted(tuned(function), *operands), jax.jit(function)(*operands))

    records = [json.loads(path.read_text()) for path in verdicts(store)]
    assert len(records) == 2
    for record in records:
        assert record["environment"]["jax"] == jax.__version__
        assert record["own_seconds"] > 0 and record["entries"][record["winner"]]["seconds"] > 0


def test_where_xla_wins_the_program_is_left_alone_and_nothing_is_timed_again(device, monkeypatch):
    with on(device):
        plain = jax.jit(lambda x, w: conv(x, w)).lower(*arrays(X, W)).as_text()
        with contest_won_by("xla"):
            assert lower_anew().as_text() == plain
        monkeypatch.delattr(choices, "hold_contest")
        hits = convtune.stats().cache_hits

        assert lower_anew(mode="strict").as_text() == plain
        assert convtune.stats().cache_hits == hits + 1


def test_modes_and_efforts(store):
    assert plans_in(lower_anew(mode="off")) == plans_in(lower_anew(mode="cached")) == []
    with pytest.raises(convtune.NotTuned, match="no verdict on the float32 convolution 2x6x5x8"):
        lower_anew(mode="strict")
    assert verdicts(store) == []

    with walkover():
        (plan,) = plans_in(lower_anew())
    assert plans_in(lower_anew(mode="off")) == []
    assert plans_in(lower_anew(mode="cached")) == plans_in(lower_anew(mode="strict")) == [plan]
    with walkover(lambda count: None):
        assert plans_in(lower_anew()) == [plan]
        assert plans_in(lower_anew(effort="normal")) == []


@pytest.mark.parametrize(
    "damage",
    [{"format": 2}, {"winner": 7}, {"entries": []}, {"own_seconds": -1}, {"limits": {}}, None],
)
def test_a_damaged_verdict_is_replaced(store, damage):
    with walkover():
        lower_anew()
        (path,) = verdicts(store)
        good = path.read_text()
        path.write_text(json.dumps(json.loads(good) | damage) if damage else good[:50])
        with pytest.warns(convtune.ConvtuneWarning, match="ignoring the stored verdict"):
            assert plans_in(lower_anew())

    assert path.read_text() == good


def test_a_result_that_differs_from_xlas_cannot_win(store, monkeypatch):
    right = plans.Installed.__call__
    monkeypatch.setattr(plans.Installed, "__call__", lambda self, a, b: right(self, a, b[::-1]))

    with contest_won_by("convtune"), pytest.warns(convtune.ConvtuneWarning, match="differs"):
        assert plans_in(lower_anew()) == []


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (decisions, "search", torch.OutOfMemoryError("out of memory")),
        (Stopwatch, "result", jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")),
        (handler, "load", LibraryError("it needs a C++ compiler")),
    ],
)
def test_a_contest_that_cannot_be_held_is_not_final(store, monkeypatch, owner, name, error):
    def fail(*arguments):
        raise error

    with contest_won_by("convtune"), monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        with pytest.warns(convtune.ConvtuneWarning, match="XLA runs .* untuned"):
            assert plans_in(lower_anew()) == []

    assert verdicts(store) == []


def test_a_gpu_gets_the_best_trial_that_is_a_list_of_c_calls(monkeypatch):
    problem = convtune.Problem((1, 1, 4), (1, 1, 2), device="cpu")
    by_name = {"pytorch": object(), "gone": None} | {
        name: ProgramPlan(problem, [], workspace_bytes=64) for name in ("good", "slow")
    }
    times = {"slow": 4.0, "pytorch": 1.0, "good": 3.0, "gone": 2.0}
    trials = tuple(Trial(name, seconds=seconds) for name, seconds in times.items())
    devices, added = [torch.device("cuda", index) for index in (0, 1)], []
    monkeypatch.setattr(decisions, "rebuild", lambda p, t, *_: Candidate(t, by_name[t.algorithm]))
    monkeypatch.setattr(handler, "add_program", lambda name, device, _: added.append(device))
    decision = Decision(problem.replace(device=devices[0]), trials[1], None, trials, "quick", 0.0)

    installed = plans.install(decision, Settings(), devices)

    assert (installed.trial.algorithm, installed.workspace_bytes, added) == ("good", 64, devices)


@pytest.fixture
def libc(launcher, monkeypatch):
    library = native.load(Settings.of()) if launcher == "native" else None
    monkeypatch.setattr(native, "loaded", lambda: library)
    handler.load(Settings.of())
    return ctypes.CDLL(None)


def call(name, *operands):
    return jax.jit(lambda a, b: handler.call(name, a, b, (8,), 32))(*operands).block_until_ready()


def test_c_calls_run_on_xlas_own_buffers(libc):
    seen = []
    note = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 4)(lambda *x: seen.extend(x) or 0)
    # Plain C functions that combine memory and return 0. A set of signals has 128 bytes.
    calls = [
        Call(libc.sigorset, [Slot.WORKSPACE, Slot.A, Slot.B]),
        Call(libc.sigandset, [Slot.OUT, Slot.WORKSPACE, Slot.WORKSPACE]),
        Call(note, [Slot.A, Slot.B, Slot.OUT, Slot.WORKSPACE]),
    ]
    handler.add_program("or", CPU, Program(calls))
    a, b = (jax.device_put(np.full(32, bits, np.int32)) for bits in (5, 24))

    out = jax.jit(lambda a, b: handler.call("or", a, b, (32,), 128))(a, b)

    assert out[:2].tolist() == [29, 29]
    assert seen[:3] == [each.unsafe_buffer_pointer() for each in (a, b, out)]
    assert seen[3] % 256 == 0


def test_a_failing_call_and_an_unknown_plan_are_errors(libc):
    operands = arrays((8,), (8,))
    handler.add_program("failing", CPU, Program([Call(libc.abs, [0]), Call(libc.abs, [3])]))

    with pytest.raises(jax.errors.JaxRuntimeError, match='of "failing" failed with status'):
        call("failing", *operands)
    with pytest.raises(jax.errors.JaxRuntimeError, match='has no plan "unheard of"'):
        call("unheard of", *operands)


def test_the_stopwatch_times_each_run_and_copies_nothing_between_them():
    handler.load(Settings.of())
    runs = []
    handler.add_function("wait", CPU, lambda bases: runs.append(time.sleep(0.004)))
    stopwatch = Stopwatch(
        lambda a, b: handler.call("wait", a, b, (8,), 0), arrays((8,), (8,)), CPU, 1e-6
    )

    assert 0.004 <= stopwatch.seconds() < 0.004 * 8 and len(runs) == 8
    timed = re.search(r'plan = "start".*plan = "stop"', stopwatch._compiled.as_text(), re.S)
    assert " copy(" not in timed[0]


@pytest.mark.gpu
def test_the_stopwatch_agrees_with_the_tuners_clock():
    with on("cuda"), walkover():
        operands = arrays((32, 56, 56, 64), (3, 3, 64, 64), dtype="bfloat16")
        tuned(conv)(*operands)
        rerouted = list(choices._chosen.values())[-1]
        stopwatch = Stopwatch(rerouted, operands, rerouted.plan.problem.device, 5e-6)
    stopwatch.result()

    assert 0.7 < min(stopwatch.seconds() for _ in range(5)) / rerouted.plan.trial.seconds < 1.6


def test_another_process_runs_the_cached_executable_and_times_nothing(tmp_path):
    with walkover():
        (plan,) = plans_in(lower_anew())
    script = f"""
from jax_support import *
import convtune, torch
torch.set_num_threads({torch.get_num_threads()})
del choices.hold_contest
operands = arrays({X}, {W})
function = jax.jit(convtune.jax.tuned(lambda x, w: conv(x, w)))
assert_close(function(*operands), conv(*operands))
print(*plans_in(function.lower(*operands)), convtune.stats().problems_tuned)
function(*operands)  # Nobody waits for this one.
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "xla"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    files = []
    for _ in range(2):
        done = run_python(script, PYTHONPATH=PATH, JAX_PLATFORMS="cpu", **cache)
        assert done.stdout.strip() == f"{plan} 0"
        files.append(set((tmp_path / "xla").iterdir()))

    assert files[0] == files[1] != set()


@pytest.mark.gpu
def test_it_tunes_beside_the_default_preallocation_and_beside_pytorch_threads():
    script = """
from jax_support import *
import threading, warnings
import convtune, torch
warnings.simplefilter("error", convtune.ConvtuneWarning)
operands = arrays((16, 28, 28, 64), (3, 3, 64, 64), dtype="bfloat16")
function = jax.jit(convtune.jax.tuned(conv))
with contest_won_by("convtune"):
    assert plans_in(function.lower(*operands))
assert torch.cuda.memory_reserved() < 128 << 20

x, w = torch.ones(4, 8, 9, 9, device="cuda"), torch.ones(8, 8, 3, 3, device="cuda")
convtune.conv(x, w, algorithm="cudnn")
outs = []
def pytorch():
    outs.extend(convtune.conv(x, w, algorithm="cudnn") for _ in range(500))
(thread := threading.Thread(target=pytorch)).start()
results = [function(*operands) for _ in range(200)]
thread.join()
assert_close(results[::40], [conv(*operands)] * 5, 2e-2)
print(bool((torch.stack(outs) == 72).all()))
"""

    done = run_python(script, PYTHONPATH=PATH, XLA_PYTHON_CLIENT_PREALLOCATE="true")

    assert done.stdout.strip() == "True"
