"""An optimized model stands in for the original: its arguments, state, attributes and weights."""

import copy
import gc
import io
import signal as signals
import sys
import threading
import types
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convtune
from convtune import CannotOptimize
from convtune.integrations.torch.freezing import variants
from convtune.integrations.torch.freezing.guards import Guards

pytestmark = pytest.mark.filterwarnings("error:.*far from the original")

THIS = sys.modules[__name__]
GAIN, ACTIVATION, TABLE, ARRAY = 1.0, F.relu, {"gains": [1.0]}, np.ones(1)
TENSOR, OPTIONS, SEEN = torch.ones(4, 1), types.SimpleNamespace(gain=1.0), []


@pytest.fixture(autouse=True)
def untuned(store, monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "cached")


@pytest.fixture
def freezes(monkeypatch):
    """One item for each time that a model has been exported."""
    made, freeze = [], variants.freeze
    monkeypatch.setattr(variants, "freeze", lambda *given: made.append(None) or freeze(*given))
    return made


class Net(nn.Module):
    """Runs function(self, *inputs)."""

    factor = 1.0

    def __init__(self, function=None):
        super().__init__()
        self.function, self.conv, self.norm = function, nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)
        self.config = {"gain": 1.0}
        self.eval()

    @property
    def dtype(self):
        return next(self.parameters()).dtype

    def set_gain(self, gain):
        self.config["gain"] = gain

    def forward(self, x, *args, **kwargs):
        if self.function:
            return self.function(self, x, *args, **kwargs)
        return self.norm(self.conv(x)) * self.config["gain"]


def signal():
    return torch.randn(2, 4, 7)


def optimize(model, *arguments):
    return convtune.optimize(model, (signal(), *arguments), layout="channels_last")


def assert_agree(fast, model):
    x = signal()
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))


def causal(m, x, cache, index):
    """Two layers in a stream, each with its own slot."""
    for _ in range(2):
        past = cache[index[0]]
        joined = torch.cat([x[..., :2] * 0 if past is None else past, x], -1)
        cache[index[0]] = x[..., -2:].clone()
        index[0] += 1
        x = m.conv(joined)
    return x


def test_a_stream_fills_its_cache(freezes):
    model = Net(causal)
    fast, ours, theirs = optimize(model, [None, None], [0]), [None, None], [None, None]

    for x in [signal() for _ in range(4)]:
        index = [0]
        torch.testing.assert_close(fast(x, ours, index=index), model(x, theirs, [0]))
        torch.testing.assert_close(ours, theirs)
        assert index == [2]
    assert len(freezes) == 3  # The example, an empty cache by keyword, and a full one.


WRITES = {
    "append": (list, lambda state, y: state.append(y)),
    "pop": (list, lambda state, y: state.pop(0)),
    "reverse": (list, lambda state, y: state.reverse()),
    "nest": (list, lambda state, y: state.append({"y": (y, "text", None)})),
    "window": (lambda items: deque(items, maxlen=2), lambda state, y: state.append(y)),
    "new key": (lambda items: dict(enumerate(items)), lambda state, y: state.update(y=y)),
    "order": (lambda items: OrderedDict(enumerate(items)), lambda state, y: state.move_to_end(0)),
    "inner": (lambda items: ({"a": items},), lambda state, y: state[0]["a"].append(y)),
    "in place": (list, lambda state, y: state.append(state[0].add_(1))),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_reach_the_callers_containers(name):
    make, write = WRITES[name]

    def function(m, x, state):
        write(state, y := m.conv(x))
        return y

    model, x = Net(function), signal()
    example, ours, theirs = (make([torch.zeros(1), torch.ones(2)]) for _ in range(3))

    fast = optimize(model, example)

    assert repr(example) == repr(ours)
    with torch.no_grad():
        torch.testing.assert_close(fast(x, ours), model(x, theirs))
    (got, structure), (wanted, wanted_structure) = map(
        torch.utils._pytree.tree_flatten, (ours, theirs)
    )
    assert structure == wanted_structure
    for one, other in zip(got, wanted, strict=True):
        assert torch.allclose(one, other, atol=1e-5) if torch.is_tensor(one) else one == other


def test_containers_and_untouched_tensors_keep_their_identity():
    def function(m, x, outer):
        outer.reverse()
        return m.conv(x), outer

    inner, kept = [1], torch.ones(1)
    outer = [inner, kept]

    _, returned = optimize(Net(function), outer)(signal(), outer)

    assert returned is outer and outer[0] is kept and outer[1] is inner


def test_a_written_list_may_not_be_passed_twice():
    fast, twice = optimize(Net(lambda m, x, a, b: a.append(x) or x * len(b)), [], []), []

    with pytest.raises(CannotOptimize, match="list that is passed twice"):
        fast(signal(), twice, twice)
    assert twice == []


@dataclass
class State:
    last: torch.Tensor


torch.export.register_dataclass(State, serialized_type_name="test_optimize_state.State")


def test_a_write_to_another_kind_of_argument_is_refused():
    reading = Net(lambda m, x, state: x + state.last)
    writing = Net(lambda m, x, state: setattr(state, "last", x) or x)
    x = signal()

    assert torch.equal(optimize(reading, State(x))(x, State(x)), 2 * x)
    with pytest.raises(CannotOptimize, match="argument of type State"):
        optimize(writing, State(x))


def helper(y):
    return y * GAIN


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 1.0


class Defaults:
    gain = 1.0


class Registry(dict):
    def get(self, key):
        return self[key]


SLOTTED, DEFAULTS, REGISTRY = Slotted(), Defaults(), Registry(gain=1.0)
LOCAL, CONTEXT = threading.local(), ContextVar("gain", default=1.0)
READS = {
    "global": (lambda m, y: y * GAIN, lambda p: p.setattr(THIS, "GAIN", 2.0)),
    "in a helper": (lambda m, y: helper(y), lambda p: p.setattr(THIS, "GAIN", 2.0)),
    "of a module": (lambda m, y: y * THIS.GAIN, lambda p: p.setattr(THIS, "GAIN", 2.0)),
    "function": (lambda m, y: ACTIVATION(y), lambda p: p.setattr(THIS, "ACTIVATION", F.silu)),
    "item": (lambda m, y: y * TABLE["gains"][0], lambda p: TABLE["gains"].insert(0, 2.0)),
    "attribute": (lambda m, y: y * OPTIONS.gain, lambda p: p.setattr(OPTIONS, "gain", 2.0)),
    "slot": (lambda m, y: y * SLOTTED.gain, lambda p: p.setattr(SLOTTED, "gain", 2.0)),
    "of the class": (lambda m, y: y * m.factor, lambda p: p.setattr(Net, "factor", 2.0)),
    "new attribute": (lambda m, y: y * DEFAULTS.gain, lambda p: p.setattr(DEFAULTS, "gain", 2.0)),
    "dict subclass": (lambda m, y: y * REGISTRY.get("gain"), lambda p: REGISTRY.update(gain=2.0)),
    "of the thread": (lambda m, y: y * vars(LOCAL).get("k", 1), lambda p: setattr(LOCAL, "k", 2)),
    "of the context": (lambda m, y: y * CONTEXT.get(), lambda p: CONTEXT.set(2.0)),
    "tensor": (lambda m, y: y * TENSOR, lambda p: TENSOR.add_(1)),
    "other tensor": (lambda m, y: y * TENSOR, lambda p: p.setattr(THIS, "TENSOR", TENSOR * 2)),
    "array": (lambda m, y: y * float(ARRAY[0]), lambda p: ARRAY.__iadd__(1)),
}


@pytest.mark.parametrize("name", READS)
def test_a_changed_global_is_read_again(name, monkeypatch, freezes):
    read, change = READS[name]
    model = Net(lambda m, x: read(m, m.conv(x)))
    fast = optimize(model)
    assert_agree(fast, model)

    change(monkeypatch)

    assert_agree(fast, model)
    assert_agree(fast, model)
    assert len(freezes) == 2


def test_so_is_a_closures_variable_and_at_every_size():
    gain, short = 1.0, signal()[:1]
    model = Net(lambda m, x: m.conv(x) * gain)
    fast = optimize(model)
    fast(short)

    gain = 3.0

    assert_agree(fast, model)
    torch.testing.assert_close(fast(short), model(short))


def test_what_the_model_does_not_read_starts_no_export(monkeypatch, freezes):
    def function(m, x):
        m.length = x.shape[-1]
        return m.conv(x) * GAIN

    fast = optimize(Net(function))
    monkeypatch.setattr(OPTIONS, "gain", 2.0)
    monkeypatch.setattr(THIS, "GAIN", float("1"))

    for length in (5, 7, 5, 7):
        fast(signal()[..., :length].contiguous())

    assert len(freezes) == 1


def test_a_hook_that_changes_results_is_part_of_the_graph():
    model = Net()
    model.conv.register_forward_hook(lambda module, inputs, y: y * 2)
    model.register_forward_pre_hook(lambda module, inputs: (inputs[0].abs(),))

    assert_agree(optimize(model), model)


def test_a_hook_that_records_is_refused():
    outputs = {}
    for hook, name in (
        (lambda module, inputs, y: outputs.update(y=y), "the variable outputs.y"),
        (lambda module, inputs, y: SEEN.append(1), "the global SEEN"),
    ):
        model = Net()
        model.conv.register_forward_hook(hook)
        with pytest.raises(CannotOptimize, match=f"a hook changes {name} when it runs"):
            optimize(model)


def test_a_hook_on_the_optimized_model_itself_runs_on_every_call():
    fast, outputs = optimize(Net()), []
    fast.register_forward_hook(lambda module, inputs, y: outputs.append(y))

    assert [id(fast(signal())) for _ in range(2)] == list(map(id, outputs))


def streaming(m, x):
    past, m.past = getattr(m, "past", x * 0), x
    return m.conv(x + past)


def counting(m, x):
    m.norm.calls = getattr(m.norm, "calls", 0) + 1
    return m.conv(x) * (m.norm.calls // 100 + 1)


def delayed(m, x):
    oldest, *rest = getattr(m, "line", [x * 0] * 6)
    m.line = [*rest, x]
    return m.conv(x + oldest)


def delayed_once_full(m, x, length=3):
    oldest, *rest = getattr(m, "line", [None] * length)
    m.line = [*rest, x]
    return m.conv(x if oldest is None else x + oldest)


def against_the_first(m, x):
    if not hasattr(m, "first"):
        m.first = x
    return m.conv(x - m.first)


def averaging(m, x):
    m.mean = 0.9 * getattr(m, "mean", 0) + x.mean()
    return m.conv(x)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (streaming, "past"),
        (counting, "norm.calls"),
        (delayed, "line"),
        (delayed_once_full, "line"),
        (lambda m, x: delayed_once_full(m, x, length=20), "line"),
        (against_the_first, "first"),
        (averaging, "mean"),
    ],
)
@pytest.mark.parametrize("example", [torch.randn, torch.zeros])
def test_state_in_an_attribute_is_refused(function, name, example):
    with pytest.raises(CannotOptimize, match=f"changes its own {name} when"):
        convtune.optimize(Net(function), example(2, 4, 7))


def test_a_result_that_the_model_only_keeps_does_not_go_stale():
    def keeping(m, x):
        m.features = m.conv(x), None
        return m.features[0].relu()

    model = Net(keeping)
    fast = optimize(model)

    assert_agree(fast, model)
    assert fast.features == (None, None)


@pytest.mark.parametrize("kind", [dict, list])
def test_features_that_the_models_own_hooks_collect_are_returned(kind):
    class Extractor(Net):
        def __init__(self):
            super().__init__()
            self.features = kind()
            self.conv.register_forward_hook(self.keep)

        def keep(self, module, inputs, y):
            self.features.append(y) if kind is list else self.features.update({0: y})

        def forward(self, x):
            self.features.clear()
            return self.norm(self.conv(x)) + self.features[0]

    model = Extractor()
    fast = optimize(model)

    assert_agree(fast, model)
    torch.testing.assert_close(fast(short := signal()[:1]), model(short))


def test_a_table_that_the_first_pass_sets_up_is_no_state():
    def function(m, x):
        if getattr(m, "table", None) is None or m.table.shape[-1] != x.shape[-1]:
            m.table = torch.arange(x.shape[-1])
        return m.conv(x + m.table)

    model = Net(function)
    fast = optimize(model)

    torch.testing.assert_close(fast(short := signal()[..., :5]), model(short))
    assert_agree(fast, model)


def test_code_that_interrupts_the_model_is_not_taken_for_its_own(freezes):
    def count(*_):
        SEEN.append(None)

    def interrupted(m, x):
        signals.raise_signal(signals.SIGUSR1)
        _ = [[] for _ in range(2000)]  # Enough to start a collection.
        return m.conv(x)

    before = signals.signal(signals.SIGUSR1, lambda *_: count())
    gc.callbacks.append(count)
    try:
        optimize(Net(interrupted))(signal())
    finally:
        gc.callbacks.remove(count)
        signals.signal(signals.SIGUSR1, before)

    assert SEEN and len(freezes) == 1 and gc.isenabled()


def test_indices_are_kept_valid():
    model = Net(lambda m, x, at: m.conv(x)[at[:, 0], :, at[:, 1]])
    x, at = signal(), torch.tensor([[0, 4], [1, 3]])

    torch.testing.assert_close(optimize(model, at)(x, at), model(x, at))


def test_exporting_again_and_again_gets_a_warning(monkeypatch):
    fast = optimize(Net(lambda m, x: m.conv(x) * GAIN))

    with pytest.warns(convtune.ConvtuneWarning, match="each time that the global GAIN changes"):
        for gain in range(2, 6):
            monkeypatch.setattr(THIS, "GAIN", gain)
            fast(signal())


def test_a_call_beside_another_threads_export_is_an_ordinary_one(monkeypatch):
    model, x = Net(), signal()
    fast, results = optimize(model), []
    monkeypatch.setattr(fast._variants.model.__class__, "forward", None)  # It must not run.
    fast._variants.guards = Guards(nn.Module(), {})

    class Waiting(nn.Module):
        def forward(self, y):
            with ThreadPoolExecutor(1) as other:
                results.append(other.submit(fast, x).result())
            return y + 1

    torch.export.export(Waiting(), (signal(),), strict=False)

    monkeypatch.undo()
    torch.testing.assert_close(results, [model(x)])


def test_an_offset_that_the_model_would_read_is_refused():
    fast = optimize(Net(lambda m, x: m.conv(x) + x.storage_offset()))
    shifted = torch.randn(3, 4, 7)[1:]

    with pytest.raises(CannotOptimize, match=r"storage_offset.*input 0 has 28"):
        fast(shifted)
    assert optimize(Net())(shifted).shape == (2, 4, 5)


def test_attributes_and_methods_stay():
    model = Net()
    fast = optimize(model)

    assert (fast.config, fast.dtype, fast.conv.in_channels) == (model.config, torch.float32, 4)
    with pytest.raises(AttributeError, match="no attribute 'missing'"):
        _ = fast.missing


def twice(weight):
    with torch.no_grad():
        weight.mul_(2)


CHANGES = {
    "method": lambda m: m.set_gain(2.0),
    "attribute": lambda m: setattr(m, "config", {"gain": 2.0}),
    "of a layer": lambda m: setattr(m.norm, "eps", 1.0),
    "submodule": lambda m: setattr(m, "norm", nn.Tanh().eval()),
    "hook": lambda m: m.conv.register_forward_hook(lambda module, inputs, y: -y),
    "weight": lambda m: twice(m.conv.weight),
    "through data": lambda m: m.conv.weight.data.mul_(2),
    "assigned data": lambda m: setattr(m.conv.weight, "data", m.conv.weight * 2),
    "buffer": lambda m: m.norm.running_var.add_(1),
    "buffer's data": lambda m: m.norm.running_var.data.add_(1),
    "new weight": lambda m: setattr(m.conv, "weight", nn.Parameter(m.conv.weight.detach() * 2)),
    "state_dict": lambda m: m.load_state_dict({k: 2 * v for k, v in m.state_dict().items()}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_optimized_model_takes_effect_and_leaves_the_original(name):
    model, x = Net(), signal()
    fast, changed, before = optimize(model), copy.deepcopy(model), model(x)

    for each in (fast, changed):
        CHANGES[name](each)

    assert_agree(torch.export.export(nn.Sequential(fast), (x,)).module(), changed)
    assert_agree(fast, changed)
    assert not torch.allclose(changed(x), before)
    assert torch.equal(model(x), before)


@pytest.mark.parametrize(
    "make", [Net, lambda: nn.Conv1d(4, 4, 3).eval()], ids=["nested", "a layer"]
)
def test_a_parent_saves_and_loads_the_weights(make):
    model, other = nn.Sequential(make()), nn.Sequential(make())
    parent = nn.Sequential(optimize(model[0]))

    torch.testing.assert_close(parent.state_dict(), model.state_dict(), rtol=0, atol=0)
    parent.load_state_dict(other.state_dict())
    assert_agree(parent, other)


def test_it_stays_frozen_inside_a_model_that_trains(freezes):
    model = Net()
    fast = optimize(model)

    nn.Sequential(fast).train()

    assert_agree(fast, model)
    assert len(freezes) == 1
    fast.norm.train()
    with pytest.raises(CannotOptimize, match="submodule norm is in training mode"):
        fast(signal())
    assert_agree(fast.eval(), model)


def halve_gain(module, keys):
    module.set_gain(module.config["gain"] / 2)


def test_the_models_hooks_run_after_loading():
    model = Net()
    model.register_load_state_dict_post_hook(halve_gain)
    fast = optimize(model)

    for each in (fast, nn.Sequential(fast), model, model):
        each.load_state_dict(each.state_dict())

    assert fast.config == {"gain": 0.25}
    assert_agree(fast, model)


def test_buffers_can_be_added():
    fast = optimize(Net())

    fast.register_buffer("extra", torch.ones(1))

    assert fast.state_dict()["extra"] == fast.extra == 1


def test_copies_have_their_own_weights():
    model = Net()
    fast = optimize(model)
    torch.save(fast, file := io.BytesIO())
    file.seek(0)

    for other in (copy.deepcopy(fast), torch.load(file, weights_only=False)):
        assert_agree(other, model)
        other.conv.bias.data.add_(1)
        torch.testing.assert_close(other(x := signal()), model(x) + 1, rtol=0, atol=1e-4)
    assert_agree(fast, model)


def test_an_exported_model_is_optimized():
    model = Net()

    fast = optimize(torch.export.export(model, (signal(),)).module())

    assert "fused_conv_inference" in fast.code
    assert_agree(fast, model)


def test_export_takes_the_fused_graph_where_there_is_one_and_else_the_original():
    model, x = Net(), signal()
    fast = optimize(model)

    def exported(**options):
        program = torch.export.export(fast, (x,), **options)
        assert_agree(program.module(), model)
        return "fused_conv_inference" in str(program)

    assert exported()
    assert not exported(dynamic_shapes=(({0: torch.export.Dim("batch")},),))
    for each in (fast, model):
        twice(each.conv.weight)
    assert not exported()
