"""The tuner's trial captures, beside threads that wait for the device."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import convtune
from convtune.launch import capturing, driver
from convtune.launch.program import Call, Program, Slot

WAITS = {
    "_cuda_synchronize": lambda: torch._C._cuda_synchronize(),
    "_accelerator_synchronizeDevice": lambda: torch.accelerator.synchronize(0),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_for_the_device_starts_only_after_the_capture(name, monkeypatch):
    started = threading.Event()

    def wait(*_):
        started.set()

    monkeypatch.setattr(torch._C, name, wait, raising=False)
    with ThreadPoolExecutor(1) as other:
        with capturing.device_waits_held_back() as is_safe:
            waiting = other.submit(WAITS[name])
            assert is_safe
            assert not started.wait(0.2)
        waiting.result()
    assert started.is_set()
    assert getattr(torch._C, name) is wait


def test_a_capture_is_unsafe_while_a_wait_is_under_way(monkeypatch):
    device = queue.SimpleQueue()  # Like the real wait, its get() has no Python frame.
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", device.get)
    other = threading.Thread(target=torch.accelerator.synchronize, args=(1,), daemon=True)
    other.start()
    other.join(0.5)
    with capturing.device_waits_held_back() as is_safe:
        device.put("idle")
    other.join()
    with capturing.device_waits_held_back() as is_safe_afterwards:
        assert (is_safe, is_safe_afterwards) == (False, True)


@pytest.mark.gpu
def test_a_program_that_waits_for_its_stream_cannot_be_captured():
    waits = Program([Call(driver.library().cuStreamSynchronize, [Slot.STREAM])])
    assert "cuStreamEndCapture failed" in capturing.capture_failure(waits, 0, [0] * 5, [])
    assert capturing.capture_failure(Program([]), 0, [0] * 5, []) is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    "disturb", [torch.cuda.synchronize, torch.accelerator.synchronize, torch.cuda.empty_cache]
)
def test_tuning_beside_a_thread_that_waits_for_the_device(disturb):
    problem = convtune.Problem((4, 32, 20, 20), (48, 32, 3, 3), dtype="float16", device="cuda")
    tuned = threading.Event()

    def serve():
        while not tuned.wait(1e-4):
            torch.ones(4, device="cuda")
            disturb()

    with ThreadPoolExecutor(1) as other:
        serving = other.submit(serve)
        try:
            trials = convtune.tune(problem, effort="quick").trials
        finally:
            tuned.set()
        serving.result()
    assert not [trial.failure for trial in trials if "captured" in (trial.failure or "")]
    assert any(trial.ok and trial.algorithm == "cudnn" for trial in trials)
