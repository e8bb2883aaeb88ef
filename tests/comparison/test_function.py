import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convtune
from convtune.comparison import function
from convtune.comparison.side import Side
from convtune.integrations.torch import compiling
from convtune.runtime import state


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(function, "_ROUND_SECONDS", 1e-9)
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)

    def forward(self, x):
        return self.norm(self.conv(x)).relu()


def model_and_input(device):
    model = nn.Sequential(Block(), Block(), nn.ConvTranspose2d(16, 4, 2, 2))
    return model.to(device), torch.randn(2, 16, 6, 6, device=device)


def layers_of(comparison):
    return {each.names: (each.shape, each.count) for each in comparison.layers}


LAYERS = {
    ("0.conv", "1.conv"): ("2x16x6x6 * 16x16x3x3", 2),
    ("2",): ("2x16x6x6 * 16x4x2x2, stride 2, transposed", 1),
}


def test_a_training_step_runs_on_both_sides_and_its_layers_are_named(device, rigged, capsys):
    (model, x), sides = model_and_input(device), []

    def step():
        sides.append(convtune.is_enabled())
        model(x).sum().backward()

    found = convtune.compare(step, rounds=3)

    assert layers_of(found) == LAYERS
    assert all(each.before > 0 and each.after > 0 for each in found.layers)
    assert found.problems_tuned == 6 and found.tuning_seconds > 0
    assert len(found.before.rounds) == len(found.after.rounds) == 3
    assert sum(found.shares.values()) == pytest.approx(1)
    assert 0 < found.convolution_share < 1 and found.shares["norm"] > 0
    assert set(sides) == {False, True} and not convtune.is_enabled() and not found.bypassed
    printed = capsys.readouterr()
    assert printed.out == f"{found}\n" and f"It ran {len(sides)} times" in printed.out
    assert "runs the step many times" in printed.err


def test_a_step_without_convolutions_has_no_gain(device):
    x = torch.randn(64, 64, device=device)

    found = convtune.compare(lambda: (x @ x).relu(), rounds=3)

    assert (found.speedup, found.convolution_share, found.layers) == (1, 0, [])
    assert found.repaid_after is None and "no convolution" in str(found)


def test_what_bypasses_convtune_is_listed_with_its_reason():
    whole, x = torch.ones(1, 1, 4, 4, dtype=torch.int64), torch.randn(6, 1, 2)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        traced = torch.jit.trace(nn.Conv1d(1, 2, 2), x)

    def step():
        F.conv2d(whole, whole)
        torch.conv_tbc(x, torch.ones(3, 2, 2), torch.ones(2))
        with torch.no_grad():
            traced(x)

    found = convtune.compare(step, rounds=3)

    assert {each.what: each.why for each in found.bypassed} == {
        "(no module)": "convtune does not tune torch.int64",
        "aten::conv_tbc": "convtune does not take this operator",
        "6x1x2 * 2x1x2": "it carries cuDNN flags of its own, which differ from the global ones",
    }


@pytest.mark.parametrize("way", ["enable", "functions", "optimize", "backend"])
def test_a_step_that_uses_convtune_itself_still_gets_a_side_without(device, way):
    model, x = model_and_input(device)
    model.eval()
    expected = model(x)
    if way == "enable":
        fast = convtune.enabled(mode="tune")(model)
    elif way == "functions":

        def fast(x):
            return convtune.conv_transpose(model[:2](x), model[2].weight, model[2].bias, stride=2)

    elif way == "optimize":
        fast = convtune.optimize(model, x, layout="channels_last")
    else:
        fast = torch.compile(model, backend="convtune")
    served = []

    def step():
        state.observers.append(note := lambda _: served.append(state.is_baseline))
        with torch.no_grad():
            torch.testing.assert_close(fast(x), expected, atol=5e-3, rtol=5e-3)
        state.observers.remove(note)

    found = convtune.compare(step, rounds=3)

    assert set(served) == {False} and "neither side" not in str(found)
    assert sorted(layers_of(found).values()) == sorted(LAYERS.values())
    assert all(each.after for each in found.layers) and ("0.conv", "1.conv") in layers_of(found)


def test_plain_compile_gets_the_graph_pass_in_a_process_that_never_enabled_convtune(monkeypatch):
    passes = []

    def inductor(self, graph, inputs, **_):
        passes.append("joint_custom_pre_pass" in self.config)
        return graph

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", inductor)
    monkeypatch.setattr(compiling, "install", functools.cache(compiling.install.__wrapped__))

    convtune.compare(torch.compile(lambda: torch.ones(2) + 1), rounds=3)

    assert passes == [False, True]


def test_a_callers_profiler_is_refused_and_keeps_its_events():
    with torch.profiler.profile() as profiler:
        torch.ones(1)
        with pytest.raises(convtune.ConvtuneError, match="turn off your own"):
            convtune.compare(pytest.fail)

    assert "aten::ones" in [event.name for event in profiler.events()]


def test_a_step_that_starts_a_profiler_gets_no_false_shares():
    with (
        pytest.raises(convtune.ConvtuneError, match="turn off your own"),
        Side().profiling(1),
        torch.profiler.profile(),
    ):
        F.conv1d(torch.ones(1, 1, 2), torch.ones(1, 1, 1))


def test_changing_sizes_share_a_row():
    layer, lengths = nn.Conv1d(2, 2, 3), iter(range(8, 1000))

    found = convtune.compare(lambda: layer(torch.randn(1, 2, next(lengths))), rounds=3)

    assert layers_of(found) == {("Conv1d",): ("changing * 2x2x3", 1)}


@pytest.mark.parametrize("fails_at", [1, 6, 12, 21, 24])
def test_a_steps_error_reaches_the_caller_and_leaves_convtune_as_it_was(fails_at):
    convtune.enable(contain_nan=True)
    settings, calls = state.enabled_settings(), iter(range(1, fails_at))

    with pytest.raises(KeyError):
        convtune.compare(lambda: {True: 0}[bool(next(calls, 0))], rounds=3)

    assert state.enabled_settings() == settings and convtune.is_enabled()
    assert not (state.is_baseline or state.observers or state.call_observers)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"step": torch.ones(1)}, TypeError, "got Tensor"),
        ({"rounds": 2}, convtune.InvalidSetting, "from 3, got 2"),
        ({"mode": "off"}, convtune.InvalidSetting, "mode is 'off'"),
        ({"efort": "quick"}, convtune.InvalidSetting, "no setting 'efort'"),
    ],
)
def test_bad_arguments_are_refused_before_the_step_runs(arguments, error, words):
    with pytest.raises(error, match=words):
        convtune.compare(**{"step": pytest.fail} | arguments)
