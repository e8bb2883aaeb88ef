"""The check for memory before trials, on stand-ins for the host and for a GPU."""

import math
import platform
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import convtune
from convtune.tuning import memory

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def host(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (path := tmp_path / "host" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    monkeypatch.setattr(memory, "_ROOT", tmp_path / "host")
    return write


def meminfo(available):
    return {"proc/meminfo": f"MemFree:  1024 kB\nMemAvailable:   {available >> 10} kB"}


def rlimits(address_space="unlimited", data="unlimited"):
    return {
        "proc/self/limits": f"Max data size     {data}    unlimited   bytes\n"
        f"Max stack size    8388608    unlimited   bytes\n"
        f"Max address space   {address_space}    unlimited   bytes",
        "proc/self/status": f"VmSize:\t {3 * MIB} kB\nVmData:\t {MIB} kB",
    }


UNIFIED = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/memory.max": 8 * GIB,
    "sys/fs/cgroup/job/memory.current": 7 * GIB,
    "sys/fs/cgroup/job/memory.stat": f"file {4 * GIB}\ninactive_file {2 * GIB}\nactive_file {GIB}",
}
LEGACY = {
    "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc",
    "sys/fs/cgroup/memory/other/memory.limit_in_bytes": MIB,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
}
HOSTS = {
    "no_limits": (rlimits(), 16 * GIB),
    "a_parent_cgroup": (UNIFIED, 4 * GIB),
    "a_throttled_cgroup": (UNIFIED | {"sys/fs/cgroup/job/memory.high": 5 * GIB}, GIB),
    "a_version_1_container": (LEGACY, 2 * GIB),
    "address_space": (rlimits(address_space=4 * GIB), GIB),
    "data_size": (rlimits(data=4 * GIB), 3 * GIB),
}


@pytest.mark.parametrize("name", HOSTS)
def test_the_tightest_limit_holds_and_the_page_cache_is_free(name, host):
    files, available = HOSTS[name]
    host(meminfo(16 * GIB) | files)

    assert memory.host_available() == available


@pytest.mark.usefixtures("host")
def test_a_system_that_does_not_say_sets_no_limit():
    assert memory.host_available() == math.inf


def test_without_room_on_the_cpu_pytorch_runs_and_tuning_waits(host, store):
    x, w = torch.randn(1, 4, 128, 128), torch.randn(4, 4, 1, 1)
    wanted, before = F.conv2d(x, w), convtune.stats()
    host(meminfo(65 * MIB))

    with convtune.enabled():
        with pytest.warns(convtune.ConvtuneWarning, match="need 2 MiB, and 1 MiB can be spared"):
            assert torch.equal(F.conv2d(x, w), wanted)
        assert convtune.stats().trials == before.trials
        assert not list(store.rglob("decisions/**/*.json"))

        host(meminfo(GIB))
        for _ in range(8):
            F.conv2d(x, w)
    assert convtune.stats().problems_tuned == before.problems_tuned + 1


def pretend_gpu(monkeypatch, free, counters, fraction=1.0, is_integrated=False):
    stand_in = {
        "get_allocator_backend": lambda: "native",
        "get_device_properties": lambda device: SimpleNamespace(is_integrated=is_integrated),
        "get_per_process_memory_fraction": lambda device: fraction,
        "mem_get_info": lambda device: (free, 32 * GIB),
        "memory_stats_as_nested_dict": lambda device: counters,
    }
    for name, function in stand_in.items():
        monkeypatch.setattr(torch.cuda, name, function)


@pytest.mark.parametrize(
    ("is_integrated", "on_host", "fits"), [(1, 20 * GIB, True), (1, MIB, False), (0, GIB, False)]
)
def test_an_integrated_gpu_can_have_the_page_cache(is_integrated, on_host, fits, host, monkeypatch):
    host(meminfo(on_host))
    pretend_gpu(monkeypatch, 100 * MIB, {}, is_integrated=is_integrated)
    problem = convtune.Problem((1, 8, 9), (8, 8, 3), device="cuda:0")

    if fits:
        with memory.for_trials(problem) as space:
            assert 19 * GIB < space.spare < 20 * GIB
    else:
        with (
            pytest.raises(torch.OutOfMemoryError, match="can be spared"),
            memory.for_trials(problem),
        ):
            pass


@pytest.mark.parametrize(
    ("fraction", "free", "made", "freed", "is_released"),
    [
        (1, 4, 1, 0, True),
        (1, 20, 1, 0, False),
        (1, 4, 0, 0, False),
        (0.25, 20, 1, 0, True),  # The process's own limit is near.
        (0.25, 20, 1, 1, True),  # The program's cached blocks had to make room.
        (0.25, 20, 1, 2, True),
        (2e8, 20, 1, 0, False),  # cudaMallocAsync without a limit.
    ],
)
def test_a_tight_gpu_keeps_none_of_the_trials_blocks(
    fraction, free, made, freed, is_released, monkeypatch
):
    reserved, released = {"current": 7.5 * GIB, "allocated": 7.5 * GIB}, []
    pretend_gpu(monkeypatch, free * GIB, {"reserved_bytes": {"all": reserved}}, fraction)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: released.append(True))

    with memory.for_trials(convtune.Problem((1, 8, 9), (8, 8, 3), device="cuda:0")):
        reserved["allocated"] += made * 256 * MIB
        reserved["current"] += (made - freed) * 256 * MIB

    assert released == [True] * is_released


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps freed memory")
def test_an_unused_result_gives_back_its_own_pages_only():
    problem = convtune.Problem((1, 16, 256, 256), (16, 16, 1, 1), device="cpu")
    whole = torch.ones(math.prod(problem.output) + 200)

    memory.release_unused(problem, whole[100:-100])

    assert whole[:100].all() and whole[-100:].all()
    assert whole.sum() < 0.1 * len(whole)
