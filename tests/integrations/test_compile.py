"""torch.compile reaches convtune: as its backend, and under enable() whatever its options."""

import copy
import tomllib

import pytest
import torch
import torch.nn.functional as F
from graph_support import Block, assert_right, distance
from support import SOURCE
from torch._inductor import config

import convtune
from convtune.integrations.torch.graph.inductor import backend

pytestmark = pytest.mark.usefixtures("exact_float32")


@pytest.fixture(autouse=True)
def quick(store, monkeypatch):
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")


def residual(m, x):
    return F.relu(m.a(x) + x)


def small(function, device):
    return Block(function).to(device), torch.randn(2, 16, 6, 8, device=device)


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((SOURCE.parent / "pyproject.toml").read_text())["project"]

    named = project["entry-points"]["torch_dynamo_backends"]["convtune"]

    assert named == f"{backend.__module__}:{backend.__name__}"


@pytest.mark.parametrize("option", ["freezing", "max_autotune", "cpp_wrapper"])
def test_no_option_of_inductor_bypasses_it(option, device, lowered, monkeypatch):
    model, x = small(lambda m, x: F.conv2d(x, m.a.weight[..., :1, :1].clone()).relu(), device)
    monkeypatch.setattr("convtune.runtime.state.observers", [(served := []).append])
    # The wrapper is built only once, so precompiling its headers would not pay.
    sooner = {"cpp_cache_precompile_headers": False} if option == "cpp_wrapper" else {}

    with convtune.enabled(), config.patch({option: True} | sooner):
        assert_right(torch.compile(model), model, x)

    assert [layer.activation for layer in lowered] == ["relu"]
    assert "relu" in {decision.problem.epilogue.activation for decision in served}


def test_the_users_own_pass_runs_too(lowered):
    (model, x), seen = small(residual, "cpu"), []
    convtune.enable()

    with config.patch(joint_custom_pre_pass=seen.append, post_grad_custom_pre_pass=seen.append):
        assert_right(torch.compile(model), model, x)

    assert (len(seen), len(lowered)) == (2, 1)


def test_compiled_code_follows_enable_and_disable(lowered):
    model, x = small(lambda m, x: m.a(x), "cpu")
    compiled = torch.compile(model)

    def operators():
        with torch.profiler.profile() as profile:
            assert_right(compiled, model, x)
        return {event.name for event in profile.events() if "convtune::fused" in event.name}

    for _ in range(2):
        with convtune.enabled():
            assert operators()
        assert not operators()
    assert len(lowered) == 1


def test_symbolic_sizes_and_graph_breaks(device, lowered):
    def broken(m, x):
        y = residual(m, x)
        torch._dynamo.graph_break()
        return m.b(F.silu(m.norm(m.a(y))))

    model, x = small(broken, device)
    compiled = torch.compile(model, backend=backend, dynamic=True)

    for shape in (x.shape, (3, 16, 9, 5), (5, 16, 4, 7)):
        assert_right(compiled, model, torch.randn(shape, device=device))
    assert len(lowered) == 3


def test_training_gives_the_gradients_of_float64(device, lowered):
    model, x = small(lambda m, x: m.up(m.b(F.pad(residual(m, x), (1, 0)))), device)
    exact = copy.deepcopy(model.requires_grad_()).double()
    inputs = x.requires_grad_(), x.detach().double().requires_grad_()

    torch.compile(model, backend=backend)(inputs[0]).square().sum().backward()
    exact(inputs[1]).square().sum().backward()

    pairs = zip([x, *model.parameters()], [inputs[1], *exact.parameters()], strict=True)
    errors = [distance(got.grad, wanted.grad) for got, wanted in pairs if wanted.grad is not None]
    assert len(errors) == 7 and max(errors) < 1e-5
    assert len(lowered) == 9
