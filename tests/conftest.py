import os

import pytest
import torch
from support import favouring

import convtune
from convtune import notices
from convtune.backends import registry


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # The workers of pytest-xdist share the cores.
        torch.set_num_threads(1)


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


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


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
