"""Machines other than the one that convtune was measured on, as stand-ins."""

import ctypes
import itertools
import json
from types import SimpleNamespace

import pytest
import stand_in_gpu
import torch
from stand_in_gpu import PRIMARY_CONTEXT
from support import run_python, tuner

import convtune
from convtune import Problem
from convtune.backends import cublas, platforms, registry
from convtune.backends.base import Limits
from convtune.backends.cudnn import errata
from convtune.backends.cudnn import library as cudnn
from convtune.backends.program_plan import ProgramPlan
from convtune.backends.pytorch import StockPlan
from convtune.cli import doctor
from convtune.core.decision import Decision, Trial
from convtune.core.errors import LibraryError
from convtune.core.hardware import hardware_of
from convtune.core.settings import Settings
from convtune.distributed import messages
from convtune.integrations.torch.aten import why_not_modelled
from convtune.launch import driver, nvrtc
from convtune.launch.program import Call
from convtune.runtime import seeds
from convtune.runtime.autotuner import Autotuner
from convtune.store import exchange, record
from convtune.store.folder import Store
from convtune.store.key import Key, Machine, environment_of
from convtune.tuning.case import Case
from convtune.tuning.search import reason_to_skip

GPU = torch.device("cuda", 0)
# 26 MB, which fit in the cache of every card here.
DEPTHWISE = Problem(
    (32, 256, 28, 28),
    (256, 1, 3, 3),
    padding=1,
    groups=256,
    dtype="float16",
    layout="channels_last",
    device=GPU,
)
NVRTC_12_8 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]
BREAKAGES = {
    "ROCm": "built for ROCm 7.1",
    "Windows": "needs Linux, and this is win32",
    "cuda": "libcuda.so.1 cannot be loaded",
    "cudnn": "libcudnn.so.9 cannot be loaded",
    "cublasLt": "libcublasLt.so.13 cannot be loaded",
    "nvrtc": "libnvrtc.so.13 cannot be loaded",
    "nvrtc-builtins": "libnvrtc-builtins.so.",
    "compiler": "nvrtcCompileProgram failed",
    "errata": "nowhere.json cannot be read",
}


@pytest.fixture
def machine(monkeypatch):
    with stand_in_gpu.installed(monkeypatch) as machine:
        yield machine


@pytest.fixture(params=BREAKAGES)
def broken(request, machine, monkeypatch, tmp_path):
    """Words of the reason why the machine cannot tune on its GPU."""
    with monkeypatch.context() as patch:
        match request.param:
            case "ROCm":
                patch.setattr(torch.version, "cuda", None)
                patch.setattr(torch.version, "hip", "7.1")
            case "Windows":
                platforms.sys.platform = "win32"
                machine.missing = ("cuda", "cudnn", "cublasLt", "nvrtc")
            case "compiler":
                patch.setattr(nvrtc, "target_for", lambda _: "sm_999")
            case "errata":
                patch.setenv(errata.VARIABLE, str(tmp_path / "nowhere.json"))
            case library:
                machine.missing = (library,)
        yield BREAKAGES[request.param]


def key_of(problem):
    return Key.of(problem, Limits(), registry.BUILT_IN)


def decision_for(problem):
    winner = Trial("pytorch", seconds=1e-5)
    return Decision(problem, winner, winner, (winner,), "normal", 0.1)


@pytest.mark.parametrize("card", ["RTX 4090", "L4", "L40S"])
def test_a_time_at_the_speed_of_memory_does_not_end_a_search_that_runs_from_cache(card, machine):
    machine.cards = [card]
    best = hardware_of(GPU).roofline(DEPTHWISE)

    assert best == DEPTHWISE.bytes_touched / hardware_of(GPU).bandwidth
    assert reason_to_skip(registry.named("depthwise"), DEPTHWISE, Limits(), best) is None


@pytest.mark.parametrize("card", ["RTX 4090", "L4", "L40S"])
@pytest.mark.parametrize("name", ["depthwise", "channels_last"])
def test_an_estimate_from_the_speed_of_memory_skips_nothing_that_runs_from_cache(
    name, card, machine
):
    machine.cards = [card]
    problem = DEPTHWISE.replace(layout="channels_first")
    best = {"depthwise": 0.4, "channels_last": 2}[name] * hardware_of(GPU).roofline(problem)

    assert reason_to_skip(registry.named(name), problem, Limits(), best) is None


def test_no_measured_winner_beats_the_floor(machine):
    winners = seeds.shipped_table("sm_90.jsonl").items()
    ratios = [
        winner.seconds / hardware_of(GPU).floor(record.problem_of(json.loads(fields)))
        for fields, winner in winners
    ]

    assert len(ratios) > 100
    assert 0.99 < min(ratios) < 1.1  # The times are rounded. Within 1.1, a search stops early.


@pytest.mark.parametrize("card", stand_in_gpu.CARDS)
def test_the_cache_counts_for_less_as_a_problem_outgrows_it(card, machine):
    machine.cards = [card]
    gpu = hardware_of(GPU)
    problems = [DEPTHWISE.replace(input=(n, 256, 28, 28)) for n in (32, 256, 512, 8192)]

    shares = [gpu.floor(problem) / gpu.roofline(problem) for problem in problems]

    assert all(a < b for a, b in itertools.pairwise(shares))
    assert shares[0] < 0.3 and 0.98 < shares[-1] < 1
    assert all(gpu.floor(p) <= gpu.warm(p).roofline(p) <= gpu.roofline(p) for p in problems)


def test_estimates_gain_from_the_cache_except_on_the_gpu_that_they_were_fitted_on(machine):
    machine.cards = ["H200", "RTX 4090"]
    fitted, other = (hardware_of(torch.device("cuda", index)) for index in range(2))

    assert fitted.warm(DEPTHWISE) == fitted
    assert other.warm(DEPTHWISE).bandwidth == pytest.approx(5.16e12, rel=0.01)


def test_a_gpu_has_its_own_clocks_whichever_is_current(machine):
    machine.cards = ["H200", "L4"]

    gpu = hardware_of(torch.device("cuda", 1))

    assert gpu.scalar_rate == pytest.approx(30.3e12, rel=0.01)
    assert gpu.bandwidth == pytest.approx(0.9 * 300e9, rel=0.01)
    assert machine.current == 0


def test_listing_the_store_makes_no_context_on_any_gpu(machine):
    machine.cards = ["H200", "L4"]

    assert Machine().why_stale(key_of(DEPTHWISE.replace(device="cuda:1")).environment) is None
    assert machine.visited == set()


def test_a_cudnn_older_than_pytorchs_serves(machine, monkeypatch):
    def mismatch():
        raise RuntimeError("cuDNN version incompatibility")

    monkeypatch.setattr(torch.backends.cudnn, "version", mismatch)
    machine.cudnn = 91002

    assert environment_of(GPU)["cudnn"] == 91002
    assert cudnn.unavailable(DEPTHWISE) is None
    assert doctor.Finding("cuDNN", True, "91002, CUDA 13.0") in doctor._gpus()


def test_another_cublas_has_other_decisions(machine):
    before = key_of(DEPTHWISE)
    machine.cublas = 130601
    stand_in_gpu.forget()

    assert key_of(DEPTHWISE).path != before.path
    assert Machine().why_stale(before.environment) == "made with cublas 130100 (now 130601)"
    assert environment_of(torch.device("cpu")).keys().isdisjoint({"cublas", "incomplete"})


@pytest.mark.parametrize("left_out", [None, "cublas"])
def test_exports_open_with_and_without_the_cublas_version(left_out, machine):
    key = key_of(DEPTHWISE)
    key.environment.pop(left_out, None)
    contents = exchange.Contents(decisions=[(key, decision_for(DEPTHWISE))])

    assert exchange.parse(exchange.text_of(contents).encode()).decisions == contents.decisions


@pytest.mark.parametrize(
    ("capability", "target"),
    [
        ((8, 7), "sm_87"),
        ((8, 8), "sm_86"),
        ((9, 0), "sm_90a"),
        ((10, 3), "sm_100"),
        ((12, 1), "sm_120"),
        ((11, 0), "compute_100"),
        ((13, 0), "compute_120"),
    ],
)
def test_nvrtc_compiles_for_the_nearest_target_that_the_gpu_runs(capability, target, monkeypatch):
    monkeypatch.setattr(nvrtc, "_architectures", lambda: [divmod(n, 10) for n in NVRTC_12_8])

    assert nvrtc.target_for(capability) == target


def test_gpus_that_nvrtc_does_not_know():
    source = 'extern "C" __global__ void one(int* x) { *x = 1; }'

    assert nvrtc.compile_cubin(source, (9, 9)).startswith(b"\x7fELF")
    ptx = nvrtc.compile_cubin(source, (99, 0))
    assert b".entry one(" in ptx and ptx.endswith(b"\0")
    with pytest.raises(LibraryError, match=r"needs capability .*, got \(3, 5\)"):
        nvrtc.compile_cubin(source, (3, 5))


@pytest.mark.parametrize("status", [0, 9])
def test_a_plan_runs_in_the_primary_context_and_restores_the_callers(status, machine):
    machine.cards, machine.contexts[-1], seen = ["H200", "L4"], 77, []
    note = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: seen.append(machine.contexts[-1]) or status)
    plan = ProgramPlan(DEPTHWISE.replace(device="cuda:1"), [Call(note, [])])

    assert plan.program.interpret([])[1] == status
    assert (seen, machine.contexts) == ([PRIMARY_CONTEXT + 1], [77])


def test_preparing_restores_the_callers_context_even_if_it_fails(machine):
    machine.contexts[-1] = 77

    with pytest.raises(LibraryError, match=str(PRIMARY_CONTEXT)), driver.on_device(0):
        raise LibraryError(f"failed in context {machine.contexts[-1]}")

    assert machine.contexts == [77]


def test_a_whole_machine_tunes_and_says_nothing(machine, recwarn):
    assert platforms.can_tune(GPU)
    assert not key_of(DEPTHWISE).is_incomplete
    assert all(finding.ok for finding in doctor._gpus())
    assert not recwarn


def test_a_gpu_that_cannot_be_tuned_is_named_once_and_in_doctor(broken):
    with pytest.warns(convtune.ConvtuneWarning, match=broken) as warnings:
        answers = [platforms.can_tune(device) for device in (GPU, GPU, torch.device("cpu"))]

    assert (answers, len(warnings)) == ([False, False, True], 1)
    finding, *_ = doctor._gpus()
    assert (finding.topic, finding.ok, broken in finding.detail) == ("GPU 0", False, True)


def test_there_pytorch_runs_and_what_is_tuned_on_request_is_not_stored(broken, store):
    tensor = SimpleNamespace(dtype=torch.float16, is_cuda=True, device=GPU)

    with pytest.warns(convtune.ConvtuneWarning, match=broken) as warnings:
        assert "convtune doctor" in why_not_modelled([tensor])
        assert isinstance(tuner(GPU).serve(DEPTHWISE, may_defer=True).plan, StockPlan)
        assert tuner(GPU).cache.put(decision_for(DEPTHWISE), tuner(GPU).limits).decision.best.ok

    assert (len(warnings), Store(store).count()) == (1, 0)


def test_ranks_store_nothing_that_was_tuned_with_candidates_missing(broken, store):
    key, decision = key_of(DEPTHWISE), decision_for(DEPTHWISE)
    message = messages.encode(messages.Solution(key, decision, decision))

    assert messages.save(messages.decode(message, key), Settings.of()).decision == decision
    assert Store(store).count() == 0


def test_doctor_names_the_faulty_cublas(machine):
    machine.cards = ["RTX 5090"]

    assert [each.topic for each in doctor._gpus() if not each.ok] == ["cuBLAS on GPU 0"]


def test_without_what_windows_lacks_convtune_loads_and_tunes_on_the_cpu():
    done = run_python("""
import os, signal, sys, torch, torch.distributed, torch.nn.functional as F
import asyncio, mmap, multiprocessing.connection, subprocess, uuid, torch._dynamo
for name in ("fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[name] = None
for name in '''fork register_at_fork getuid geteuid sched_getaffinity sysconf getloadavg uname
        setpriority PRIO_PROCESS WNOHANG RTLD_NOLOAD killpg setsid pread pwrite statvfs
        O_NOFOLLOW O_NONBLOCK O_CLOEXEC'''.split():
    delattr(os, name)
for name in "SIGKILL SIGHUP SIGQUIT SIGBUS SIGALRM SIGCHLD pthread_sigmask setitimer".split():
    delattr(signal, name)
sys.platform = "win32"
import convtune, convtune.cli, convtune.cli.tune, convtune.cli.doctor
x, w = torch.randn(2, 4, 9, 9), torch.randn(4, 4, 3, 3)
expected = F.conv2d(x, w)
convtune.enable(effort="quick")
torch.testing.assert_close(F.conv2d(x, w), expected, atol=1e-4, rtol=1e-4)
convtune.disable()
print(convtune.stats().problems_tuned)
""")

    assert (done.stdout, "Warning" in done.stderr) == ("1\n", False)


@pytest.mark.gpu
def test_the_real_machine_lacks_nothing():
    device = torch.device("cuda", torch.cuda.current_device())

    assert platforms.why_not(device) is None
    assert cudnn.version() == torch.backends.cudnn.version()
    assert cublas.version() // 10000 == int(torch.version.cuda.partition(".")[0])
    assert hardware_of(device).cache_bytes > 1 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cudnn", "depthwise"])
def test_a_context_of_the_programs_own_is_current_again_after_a_launch(name):
    problem = DEPTHWISE.replace(input=(2, 256, 14, 14))
    plan, operands = (
        Autotuner.of(problem.device, Settings.of()).serve_named(problem, name).plan,
        Case(problem).operands,
    )
    own, current = ctypes.c_void_p(), ctypes.c_void_p()
    plan.run(operands)  # So that PyTorch has any workspace at hand.
    torch.cuda.synchronize()
    driver.checked("cuCtxCreate_v2", ctypes.byref(own), 0, 0)
    try:
        plan.run(operands)
        driver.checked("cuCtxGetCurrent", ctypes.byref(current))
    finally:
        driver.checked("cuCtxDestroy_v2", own)
    torch.cuda.synchronize()

    assert current.value == own.value
