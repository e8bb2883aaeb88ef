"""A model that trains through the backend is still the user's model.

On a CPU most tests give the pass Inductor's graph and then run that as it is, with the steps that
are meant for a GPU forced on. On a GPU they use the backend itself, and its layers are tuned.
"""

import copy
import functools
import os
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from graph_support import distance, operations, pretend_kernels
from support import SOURCE, run_python
from torch import nn
from torch.fx.traceback import annotate
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from training_support import (
    LAYERS,
    NORMS,
    WIDTH,
    Apply,
    all_gradients,
    assert_trains_exactly,
    batches,
    block,
    conv,
    train,
    train_exactly,
    under_autocast,
    with_layout,
)

from convtune.integrations.torch.graph.inductor import backend
from convtune.runtime import state

pytestmark = [
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("error::convtune.ConvtuneWarning"),
]


def in_pairs(names, count):
    """Every name, and then some again, in a seeded order."""
    order = random.Random(0).sample(list(names), len(names)) * 2
    return [order[2 * index : 2 * index + 2] for index in range(count)]


BLOCKS = list(enumerate(zip(in_pairs(LAYERS, 9), in_pairs(NORMS, 9), strict=True)))


@pytest.mark.parametrize(("seed", "parts"), BLOCKS, ids=[str(parts) for _, parts in BLOCKS])
def test_two_steps_accumulate_the_gradients_and_buffers_of_float64(
    seed, parts, device, compile_for
):
    rank, layout = 1 + seed % 3, ("channels_first", "channels_last")[seed % 2]
    model = with_layout(block(rank, *parts, seed), layout)
    # A cumulative average reads its count on the host, which breaks the graph.
    compiled = compile_for(model, device, fullgraph="cumulative batch" not in parts[1])

    assert_trains_exactly(model, compiled, batches(rank, 2, layout, device))


def test_with_inductors_own_kernels(device, lowered, monkeypatch):
    if device == "cpu":
        pretend_kernels(monkeypatch)
        monkeypatch.setenv("CONVTUNE_MODE", "cached")
    first, second = block(2, ["dense", "zero-padded"], ["group", "batch"], seed=1)
    model = nn.Sequential(checkpointed(first), second).to(device)

    assert_trains_exactly(model, torch.compile(model, backend=backend), batches(2, device=device))
    assert len(lowered) == 6


def test_the_branches_of_a_cond_get_the_strides_that_they_expect(device, lowered, monkeypatch):
    def function(x, a, b, c):
        return c(torch.cond(x.sum() > 0, lambda y: b(y), lambda y: -b(y), (a(x),)))

    monkeypatch.setenv("CONVTUNE_MODE", "cached")
    model = Apply(function, *(conv(2, bias=False) for _ in range(3))).to(device)
    compiled = torch.compile(model, backend=backend, fullgraph=True)

    assert_trains_exactly(model, compiled, batches(2, 1, device=device))


def test_symbolic_sizes(device, compile_for, lowered):
    model = block(1, ["dense", "pointwise"], ["group", "no"])
    inputs = [torch.randn(shape, device=device) for shape in ((3, WIDTH, 20), (5, WIDTH, 33))]

    assert_trains_exactly(model, compile_for(model, device, dynamic=True), inputs)
    assert len(lowered) == 6


def test_buffers_stand_still_once_a_norm_is_in_eval_mode(device, compile_for):
    model = nn.Sequential(conv(1), NORMS["batch"](1))
    compiled, inputs = compile_for(model, device), batches(1, 3, device=device)
    train(model, inputs, compiled)
    before = copy.deepcopy(model.state_dict())

    model.eval().zero_grad()
    assert_trains_exactly(model, compiled, inputs)

    assert model[1].num_batches_tracked == 3
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def checkpointed(module, saving=None):
    """`saving` makes it selective: those operators' results are kept."""
    options = {"use_reentrant": False}
    if saving:
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, saving)
    return Apply(lambda x, inner: checkpoint(inner, x, **options), module)


def normalised():
    return nn.Sequential(nn.GroupNorm(4, WIDTH), nn.SiLU())


def residual():
    return Apply(
        lambda x, inner: x + inner(x), nn.Sequential(normalised(), conv(2), normalised(), conv(2))
    )


def tapped():
    """Its result is both the next block's input and that of a norm of its own."""
    return Apply(lambda x, a, norm: (y := a(x), norm(y)), conv(2), normalised())


def _two_results(x, first, second):
    y, z = first(x)
    return second(y) + z


# The model; how many tensors of the image's size it saves; how many layers it computes again.
# PyTorch's own partition of each has the same two numbers.
CHECKPOINTS = {
    "whole blocks": (lambda: nn.Sequential(*(checkpointed(residual()) for _ in range(2))), 2, 2),
    "a result with two readers": (
        lambda: Apply(_two_results, checkpointed(tapped()), checkpointed(conv(2))),
        2,
        0,
    ),
    "the norm alone": (lambda: nn.Sequential(conv(2), checkpointed(normalised()), conv(2)), 2, 0),
    "the activation alone": (
        lambda: nn.Sequential(conv(2), checkpointed(nn.Sequential(nn.ReLU(), conv(2)))),
        2,
        0,
    ),
    "saving the layers": (
        lambda: checkpointed(
            nn.Sequential(nn.SiLU(), conv(2), normalised(), conv(2), nn.ReLU(), conv(2)),
            saving=[torch.ops.aten.convolution.default],
        ),
        3,
        0,
    ),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_saves_and_repeats_what_it_was_told_to(name, device, compile_for, monkeypatch):
    make, saved, repeated = CHECKPOINTS[name]
    model, (x,) = make(), batches(2, 1, device=device)
    compiled = compile_for(model, device)
    monkeypatch.setenv("CONVTUNE_LAUNCHER", "python")  # Or an observer would miss calls.
    assert_trains_exactly(model, compiled, [x])

    out = compiled(x.requires_grad_())
    assert sum(each.numel() >= x.numel() for each in out.grad_fn.saved_tensors) == saved
    monkeypatch.setattr(state, "call_observers", [(calls := []).append])
    out.sum().backward()
    directions = Counter(task.problem.direction for call in calls for task in call.tasks)
    assert directions["backward_filter"] and directions["forward"] == repeated


def test_a_checkpoint_does_not_stop_fusion_inside_it(compile_for, graphs):
    model = checkpointed(residual())

    compile_for(model)(*batches(2, 1))

    found = operations(*graphs)
    assert (found["fused_conv_statistics"], found["fused_conv_inference"]) == (1, 1)


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"),
    reason="needs a later PyTorch",
)
def test_a_memory_budget_covers_the_new_nodes(device, compile_for):
    def frugal(x, inner):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return inner(x)

    model, (x,) = nn.Sequential(conv(2), normalised(), conv(2)), batches(2, 1, device=device)

    out = compile_for(Apply(frugal, model), device)(x)

    assert sum(each.numel() >= x.numel() for each in out.grad_fn.saved_tensors) == 1


def test_a_layer_stays_on_its_stream(monkeypatch, lowered):
    def function(x, a):
        with annotate({"stream": 1}):
            y = a(x)
        return y.relu()

    def note(graph):
        streams.extend(
            (node.target.__name__, node.meta.get("custom", {}).get("stream"))
            for node in graph.nodes
            if node.op == "call_function"
        )
        raise InterruptedError  # A CPU has no streams to run it on.

    model, streams = Apply(function, conv(2)), []
    compiled = torch.compile(model, backend=backend, options={"joint_custom_post_pass": note})
    with pytest.raises(Exception, match="InterruptedError"), torch.no_grad():
        compiled(*batches(2, 1))

    assert streams == [("fused_conv_inference.default", 1), ("relu.default", None)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_is_as_near_to_float64_as_eager_is(dtype, device, compile_for):
    parts = conv(2), normalised(), conv(2), NORMS["batch"](2), nn.GELU(), conv(2)
    model, inputs = nn.Sequential(*parts).to(device), batches(2, device=device)
    exact, twin = train_exactly(model, inputs), copy.deepcopy(model)

    eager = train(twin, inputs, under_autocast(twin, dtype))
    got = train(model, inputs, under_autocast(compile_for(model, device), dtype))

    assert {name: x.dtype for name, x in got.items()} == {n: x.dtype for n, x in eager.items()}
    for part in (all_gradients, lambda seen: seen["result 1"]):
        assert distance(part(got), part(exact)) <= 1.2 * distance(part(eager), part(exact))
    for name in ("3.running_mean", "3.running_var"):
        assert distance(got[name], exact[name]) <= torch.finfo(dtype).eps


def test_the_scaler_sees_an_overflow_inside_a_layer(device, compile_for):
    layers = conv(2, bias=False), nn.ReLU(), conv(2, bias=False)
    model, (x,) = nn.Sequential(*layers).to(device), batches(2, 1, device=device)
    run = under_autocast(compile_for(model, device), torch.float16)

    def step(scale):
        """Each element of the result's gradient is `scale`, which float16 can hold."""
        scaler, before = torch.amp.GradScaler(device, scale), copy.deepcopy(model)
        model.zero_grad()
        scaler.scale(run(x).float().sum()).backward()
        scaler.step(torch.optim.SGD(model.parameters(), 1e-3))
        scaler.update()
        pairs = zip(model.parameters(), before.parameters(), strict=True)
        return scaler.get_scale(), [not torch.equal(*pair) for pair in pairs]

    assert step(2.0**14) == (2.0**13, [False, False])
    assert step(2.0) == (2.0, [True, True])


@pytest.mark.parametrize("norm", ["batch", "tracked instance", "group"])
def test_variance_is_exact_at_a_mean_of_1000_deviations(norm, device, compile_for):
    layer, inputs = conv(2, 1), batches(2, 1, device=device)
    nn.init.dirac_(layer.weight), nn.init.constant_(layer.bias, 1000)
    model = nn.Sequential(layer, NORMS[norm](2)).to(device)
    exact = train_exactly(model, inputs)

    got = train(model, inputs, compile_for(model, device))

    # Float32 holds these values to 3e-5 deviations. A mean of squares would be off by 6e-2.
    for name in {"result 0", "input's gradient 0", "1.running_var"} & exact.keys():
        assert distance(got[name], exact[name]) < 1e-4, name


def test_a_step_gives_the_same_bits_again(device, compile_for, monkeypatch):
    model = block(2, ["dense", "transposed"], ["group", "batch"])
    compiled, inputs = compile_for(model, device), batches(2, 1, device=device)
    monkeypatch.setenv("CONVTUNE_MODE", "tune")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    start = copy.deepcopy(model.state_dict())

    def step():
        model.load_state_dict(start)
        model.zero_grad()
        return copy.deepcopy(train(model, inputs, compiled))

    first = step()
    for _ in range(4):
        torch.testing.assert_close(step(), first, rtol=0, atol=0)


def test_a_second_derivative_is_refused_as_by_inductor(device, lowered, monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "cached")
    model, (x,) = conv(1, bias=False).to(device), batches(1, 1, device=device)

    for each in ("inductor", backend):
        out = torch.compile(model, backend=each)(x.requires_grad_())
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="does not currently support double backward"):
            slope.square().sum().backward()
    assert len(lowered) == 3


def test_two_gloo_ranks_average_their_gradients_bucket_by_bucket(device, tmp_path):
    script = f"import training_ranks; training_ranks.main({device!r}, {str(tmp_path)!r})"
    paths = os.pathsep.join(map(str, [SOURCE, Path(__file__).parents[1]]))

    done = run_python(script, PYTHONPATH=paths, GLOO_SOCKET_IFNAME="lo", CONVTUNE_MODE="cached")

    assert done.stdout.split() == ["passed", "passed"]


@pytest.mark.gpu
def test_cuda_graphs_replay_whole_steps(compile_for):
    model = block(2, ["dense", "depthwise"], ["group", "batch"])
    compiled = compile_for(model, "cuda", mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()

    for x in batches(2, 6, device="cuda"):
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        with torch.profiler.profile() as profile:
            assert_trains_exactly(model, compiled, [x])

    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) >= 2
