import contextlib
import gc
import os
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from support import favouring

import convtune
from convtune.backends import registry
from convtune.core import notices
from convtune.core.settings import Settings
from convtune.launch import native
from convtune.tuning import timing

IDLE_CPU = Path(__file__).with_name("idle_cpu")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # The workers of pytest-xdist share the cores.
        torch.set_num_threads(1)
    if not torch.cuda.is_available():
        # Inductor's own loops are not under test. Scalar ones need no trial builds and few headers.
        os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    # Or the default hooks would depend on when a build in the background happens to end.
    with contextlib.suppress(convtune.ConvtuneError):
        native.load(Settings(mode="cached"))  # Mode tune would copy it into the real store.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test modules import lasts to the end, so the garbage collector can pass over it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """An empty store and default settings for each test, and nothing left behind."""
    for name in [name for name in os.environ if name.startswith(("CONVTUNE_", "TF_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(tmp_path / "store"))
    monkeypatch.setattr(notices, "_warned", set())
    yield tmp_path / "store"
    convtune.disable()
    for algorithm in registry.all_algorithms():
        if not algorithm.built_in:
            convtune.unregister(algorithm.name)


@pytest.fixture(autouse=True, scope="session")
def idle_cpu():
    """No timing counts as held up, here or in a subprocess, whatever else the machine is doing."""
    start = subprocess.Popen.__init__

    def with_idle_cpu(environment):
        paths = filter(None, [environment.get("PYTHONPATH"), str(IDLE_CPU)])
        return os.pathsep.join(paths)

    def start_idle(self, *arguments, env=None, **options):
        start(self, *arguments, env=env and {**env, "PYTHONPATH": with_idle_cpu(env)}, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", with_idle_cpu(os.environ))
        patch.setattr(subprocess.Popen, "__init__", start_idle)
        patch.setattr(timing, "cpu_waits", runpy.run_path(IDLE_CPU / "sitecustomize.py")["IDLE"])
        yield


@pytest.fixture(autouse=True)
def warnings_can_be_errors(monkeypatch):
    """convtune only prints those, but a test that asks for errors wants to fail on them."""

    def fail(warning):
        raise warning

    monkeypatch.setattr(notices, "_show", fail)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def lowered(monkeypatch):
    """The layers that the graph pass lowers inside torch.compile, whose caches would skip it."""
    from convtune.integrations.torch.graph import inductor

    layers, lower = [], inductor.lower_in_place

    def note(graph, layouts):
        layers.extend(node.meta["layer"] for node in layouts)
        lower(graph, layouts)

    torch.compiler.reset()
    monkeypatch.setattr(inductor, "lower_in_place", note)
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield layers


@pytest.fixture
def launched(device, monkeypatch):
    """The launches of the operators that have nothing to tune. On a CPU they are emulated."""
    from graph_support import pretend_kernels

    from convtune.backends.kernels import loading
    from convtune.integrations.torch import untuned

    monkeypatch.setattr(untuned, "_passed", {})
    untuned.table.clear()
    if device == "cpu":
        return pretend_kernels(monkeypatch)
    seen, program = [], loading.program
    monkeypatch.setattr(loading, "program", lambda *given: seen.extend(given[0]) or program(*given))
    return seen


@pytest.fixture
def graphs():
    """The code of each joint graph after the pass. It stays empty on a GPU."""
    return []


@pytest.fixture
def compile_for(store, lowered, graphs, monkeypatch):
    """Compiles a model for training. On a CPU, the pass's graph then runs as it is."""
    from graph_support import pretend_kernels, without_code_generation

    from convtune.integrations.torch.graph.inductor import backend

    def compile_for(model, device="cpu", **options):
        options.setdefault("fullgraph", True)
        if device == "cuda":
            return torch.compile(model.cuda(), backend=backend, **options)
        pretend_kernels(monkeypatch)
        monkeypatch.setenv("CONVTUNE_MODE", "cached")
        stand_in = without_code_generation(graphs, trains=True)
        return torch.compile(model, backend=stand_in, **options)

    yield compile_for
    assert lowered, "the pass did not run"


@pytest.fixture
def rigged():
    """Somebody other than PyTorch wins, or these tests would compare PyTorch with itself."""
    with favouring("cudnn", "im2col"):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["python", "native"])
def launcher(request, monkeypatch):
    monkeypatch.setenv("CONVTUNE_LAUNCHER", request.param)
    return request.param
