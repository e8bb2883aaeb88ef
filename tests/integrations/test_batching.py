"""Small operations share a launch, unless one needs what another makes or overwrites."""

import pytest
import torch
from torch import nn
from training_support import WIDTH, assert_trains_exactly, batches, conv, under_autocast

from convtune.core import torch_internals
from convtune.integrations.torch.graph import batching, inductor

pytestmark = pytest.mark.usefixtures("exact_float32")


@pytest.fixture
def batched(monkeypatch):
    """For each graph, the sizes of its batches of writes, and those of its other batches."""
    batch, found = inductor.batch_small_operations, []

    def noting(graph):
        batch(graph)
        kinds = (torch_internals.FOREACH_COPY, torch_internals.FOREACH_MUL)
        calls = (graph.find_nodes(op="call_function", target=kind) for kind in kinds)
        found.append([[len(call.args[0]) for call in each] for each in calls])

    monkeypatch.setattr(inductor, "batch_small_operations", noting)
    return found


class WithState(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change
        self.layers = nn.Sequential(conv(2), nn.BatchNorm2d(WIDTH), nn.SiLU(), conv(2))
        self.register_buffer("u", torch.rand(5000))
        self.register_buffer("v", torch.rand(5000))

    def forward(self, x):
        return self.layers(x) + self.change(self.u, self.v)[: x.shape[-1]]


def apart(u, v):
    u.mul_(0.5), v.add_(1)
    return torch.zeros_like(u)


def read_before(u, v):
    total = u + v
    u.add_(1), v.add_(2)
    return total


def one_from_the_other(u, v):
    v.mul_(0.9).add_(0.1 * u), u.add_(1)
    return torch.zeros_like(u)


def mirrored(u, v):
    u.copy_(u.flip(0) * 0.5), v.copy_((v.view(50, 100).T + 1).flatten())
    return torch.zeros_like(u)


@pytest.mark.parametrize(
    ("change", "writes"), [(apart, 2), (read_before, 0), (one_from_the_other, 0), (mirrored, 0)]
)
def test_which_buffers_are_written_together(change, writes, device, compile_for, batched):
    model = WithState(change)

    assert_trains_exactly(model, compile_for(model, device), batches(2, 2, device=device))

    assert batched[0][0] == [3 + writes]  # Three are the norm's.


def test_casts_of_filters_and_of_gradients_are_batched(compile_for, batched):
    model = nn.Sequential(conv(2, bias=False), nn.GroupNorm(2, WIDTH), conv(2, bias=False))

    under_autocast(compile_for(model), torch.float16)(*batches(2, 1)).sum().backward()

    (_, forward), (_, backward) = batched
    assert forward[0] >= 2 and backward[0] >= 2


def test_a_long_batch_is_cut(compile_for, batched, monkeypatch):
    monkeypatch.setattr(batching, "_MOST_IN_A_KERNEL", 2)
    model = WithState(apart)

    assert_trains_exactly(model, compile_for(model), batches(2, 2))

    assert batched[0][0] == [2, 2, 1]


def test_results_with_a_common_step_or_an_odd_dtype_stay_apart(compile_for, batched):
    def function(x):
        common = model.u.sin()
        odd = model.u.to(torch.float8_e4m3fn), model.v.to(torch.complex64)
        return model.layers(x), common * 2, common + 1, *odd

    model = WithState(None)
    compile_for(model.layers)(*batches(2, 1))
    compile_for(function)(*batches(2, 1))

    assert batched[0] == batched[-1]
