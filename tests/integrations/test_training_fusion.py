"""What the pass makes of a training graph: which kernels, what is saved, and that it is right."""

import copy

import pytest
import torch
import torch.nn.functional as F
from graph_support import distance, operations
from torch import nn
from torch._inductor import ir
from torch.utils.checkpoint import checkpoint
from training_support import (
    ACTIVATIONS,
    NORMS,
    WIDTH,
    Apply,
    all_gradients,
    assert_trains_exactly,
    batches,
    conv,
    train,
    train_exactly,
    under_autocast,
    with_layout,
)

from convtune.formats.request import Request
from convtune.integrations.torch.graph import concatenation, inductor, prologues
from convtune.integrations.torch.recording import Recording

pytestmark = [
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("error::convtune.ConvtuneWarning"),
]


def norm(kind="batch", rank=2):
    made = NORMS[kind](rank)
    for name, each in made.named_parameters():  # Ones and zeros would hide mistakes.
        nn.init.uniform_(each, *((0.5, 1.5) if name == "weight" else (-1, 1)))
    return made


def stage(kind="batch", activation=nn.ReLU, rank=2):
    return nn.Sequential(conv(rank, bias=False), norm(kind, rank), activation())


def bottleneck():
    return Apply(
        lambda x, a, b: F.relu(b(a(x)) + x, inplace=True), stage(), stage(activation=nn.Identity)
    )


def excited():
    def function(x, a, gate, last):
        y = a(x)
        return last(y * gate(F.adaptive_avg_pool2d(y, 1)).sigmoid())

    return Apply(function, stage(activation=nn.SiLU), conv(2, 1), conv(2))


def timed():
    def function(x, a, normalise, last):
        embedding = x[:, :, :1, :1] * 3
        return last(F.silu(normalise(a(x) + embedding)))

    return Apply(function, conv(2), norm("group"), conv(2))


def leaky():
    return nn.LeakyReLU(inplace=True)


def skipping():
    def function(x, a, down, up, last):
        skip = a(x)
        return last(torch.cat([up(down(skip)), skip], 1))

    down = nn.Sequential(conv(2, stride=2), norm("affine instance"), leaky())
    up = nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2)
    return Apply(function, stage("affine instance", leaky), down, up, conv(2, 1, 2 * WIDTH))


# The model, and how many images it saves, in units of its input, which is one of them.
MODELS = {
    "batch norms": (lambda: nn.Sequential(stage(), stage(activation=nn.GELU), conv(2)), 3),
    "instance norms": (lambda: nn.Sequential(stage("affine instance", leaky), conv(2)), 2),
    "residual blocks": (lambda: nn.Sequential(bottleneck(), bottleneck(), conv(2)), 7),
    "squeeze and excitation": (excited, 2),
    "a time embedding": (timed, 2),
    "a skip connection": (skipping, 4),
    "pooling": (lambda: nn.Sequential(stage(), nn.MaxPool2d(3, 2, 1), conv(2)), 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_no_normalised_image_is_saved(name, device, compile_for, graphs):
    make, saved = MODELS[name]
    model = with_layout(make(), "channels_last")
    compiled, (x,) = compile_for(model, device), batches(2, 1, "channels_last", device)

    assert_trains_exactly(model, compiled, [x])

    result = compiled(x.requires_grad_())
    tensors = result.grad_fn.saved_tensors
    images = [each for each in tensors if each.dim() == 4 and each.shape[2:] == x.shape[2:]]
    assert sum(each.numel() // x.numel() for each in images) == saved
    for found in map(operations, graphs):
        assert found["channelwise"] and not found["var_mean"] and not found["statistics"]


def test_inductor_spells_out_no_chain_of_calls(store, lowered, monkeypatch):
    """With residuals, the text would double at each layer."""
    monkeypatch.setenv("CONVTUNE_MODE", "cached")
    spelled = []
    monkeypatch.setattr(
        ir.ExternKernel, "__str__", lambda kernel: spelled.append(type(kernel)) or ""
    )
    unknown = torch.library.custom_op(
        "tests::unknown", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    unknown.register_fake(torch.empty_like)
    layers = with_layout(nn.Sequential(conv(2), conv(2)), "channels_last")
    (x,) = batches(2, 1, "channels_last")

    with torch.no_grad():
        torch.compile(lambda x: unknown(layers(x)), backend=inductor.backend)(x)

    assert lowered and not spelled


def test_a_norm_takes_one_pass_forward_and_two_backward(compile_for, graphs):
    model = nn.Sequential(conv(2), norm(), nn.SiLU(), conv(2, bias=False))

    compile_for(model)(*batches(2, 1))

    found = operations(*graphs)
    assert found["channelwise"] == 3 and not found["sum"]  # The bias's gradient is in the last.


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_skip_connection_is_not_copied(dynamic, device, compile_for, graphs, monkeypatch):
    monkeypatch.setattr(concatenation, "LEAST_TRAINED_BYTES", 0)
    model = nn.Sequential(skipping(), norm())

    assert_trains_exactly(
        model, compile_for(model, device, dynamic=dynamic), batches(2, 1, device=device)
    )

    for found in map(operations, graphs):
        assert found["cat"] == 1 and found["slice"] == 2  # Those of the filter.


def test_a_joined_buffer_is_read_before_it_changes(compile_for, monkeypatch):
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", batches(2, 1)[0])
            self.layer = conv(2, 1, 2 * WIDTH)

        def forward(self, x):
            y = self.layer(torch.cat([x, self.last], 1))
            self.last.copy_(y.detach())
            return y

    monkeypatch.setattr(concatenation, "LEAST_TRAINED_BYTES", 0)
    model = nn.Sequential(conv(2), Remembering())

    assert_trains_exactly(model, compile_for(model), batches(2, 2))


@pytest.mark.parametrize("ends_in_a_pool", [False, True])
def test_a_checkpoint_saves_one_of_a_kernels_results(ends_in_a_pool, compile_for):
    def first(x, a):
        y = a(x)
        return (F.max_pool2d(y, 3, 1, 1), x) if ends_in_a_pool else (y, y.mean((2, 3), True) ** 2)

    def function(x, a, b):
        y, other = checkpoint(first, x, a, use_reentrant=False)
        return checkpoint(b, y, use_reentrant=False) + other

    model = Apply(function, stage("group", nn.SiLU), stage("group"))

    assert_trains_exactly(model, compile_for(model), batches(2, 1))


UNUSUAL = {
    "dropout": lambda y, x: F.dropout(y, 1e-9),
    "a maximum of the stored values": lambda y, x: y * y.amax((2, 3), keepdim=True),
    "a mask that others read": lambda y, x: y * (y > 0.3).sum(1, keepdim=True),
    "a gate for each pixel": lambda y, x: y * x[:, :1].sigmoid(),
    "a mask behind a view": lambda y, x: y * x.mean(1).unsqueeze(1),
    "a cosine": lambda y, x: y + F.cosine_similarity(y, x)[:, None],
    "a gate for each row": lambda y, x: y * x.mean(3, keepdim=True),
    "a factor for each sample": lambda y, x: y * x[:, :1, :1, :1] + x,
    "a sum with a factor": lambda y, x: torch.add(y, x, alpha=0.3) - torch.full_like(y, 0.1),
    "a mean over the batch": lambda y, x: y - y.mean((0, 2, 3), keepdim=True) * y.mean(0),
    "nothing but sums": lambda y, x: y.sum((2, 3), keepdim=True).expand_as(y) / 99,
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_neighbours(name, device, compile_for):
    def function(x, a, b):
        return b(UNUSUAL[name](a(x), x))

    model = Apply(function, stage(activation=nn.Tanh), stage(activation=nn.ELU))

    assert_trains_exactly(model, compile_for(model, device), batches(2, 1, device=device))


def attending(x, a, rows, b):
    y = a(x)
    return b(y * rows(y.mean(3, keepdim=True)).sigmoid())


def with_template(x, a, first, second, third, b):
    return b(a(x) * F.silu(first(x[:1]) + second(x[:1]) + third(x[:1])))


@pytest.mark.parametrize("function", [attending, with_template])
def test_an_image_that_is_broadcast_over_another(function, compile_for):
    stages = (stage(activation=nn.Identity) for _ in range(function.__code__.co_argcount - 1))
    model = Apply(function, *stages)

    assert_as_near_as_pytorch(model, compile_for(model), batches(2, 1, size=8))


def test_a_mask_is_not_taken_for_channels_where_the_batch_has_as_many(compile_for):
    model = Apply(lambda x, a, b: b(a(x) * x.mean(1).unsqueeze(1)), stage(), stage())

    assert_trains_exactly(model, compile_for(model), [torch.randn(WIDTH, WIDTH, 4, 5)])


def test_a_table_without_a_batch_axis_and_symbolic_sizes(compile_for):
    model = Apply(lambda x, a, b: b(a(x) + x[0].flip(1)), stage(), stage())

    assert_trains_exactly(model, compile_for(model, dynamic=True), [torch.randn(1, WIDTH, 6, 7)])


def recurrent(x, gates, update):
    state = x.tanh()
    for _ in range(2):
        keep, reset = gates(torch.cat([state, x], 1)).sigmoid().chunk(2, 1)
        state = keep * state + (1 - keep) * update(torch.cat([reset * state, x], 1)).tanh()
    return state


def doubling(channels=WIDTH):
    return nn.Conv2d(channels, 2 * WIDTH, 1)


# In each, a formula could make PyTorch save an image that it would otherwise compute again.
THRIFTY = {
    "dropout": lambda: nn.Sequential(stage("group", nn.SiLU), nn.Dropout(1e-9), conv(2)),
    "a ReLU's mask": lambda: nn.Sequential(conv(2), nn.ReLU(), nn.AvgPool2d(1, 2), conv(2)),
    "gates": lambda: Apply(recurrent, doubling(2 * WIDTH), conv(2, 1, 2 * WIDTH)),
    "a gated unit": lambda: nn.Sequential(
        doubling(), nn.BatchNorm2d(2 * WIDTH), nn.GLU(1), conv(2)
    ),
}


@pytest.mark.parametrize("name", THRIFTY)
def test_formulas_save_no_more_than_inductor_does(name, compile_for, graphs, monkeypatch):
    model, (x,) = with_layout(THRIFTY[name](), "channels_last"), batches(2, 1, "channels_last")

    def saved_bytes():
        torch.compiler.reset()
        result = compile_for(model)(x.requires_grad_())
        return sum(each.nbytes for each in result.grad_fn.saved_tensors if each.dim() == 4)

    assert_trains_exactly(model, compile_for(model), [x])
    with_formulas = saved_bytes()
    monkeypatch.setattr(inductor, "schedule", lambda _: None)

    assert operations(graphs[0])["channelwise"]
    assert with_formulas <= saved_bytes() + x.nbytes // 8  # A norm's vectors may differ.


def test_a_buffer_that_changes_is_read_before_it_does(device, compile_for):
    class Renormalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.rand(1, WIDTH, 1, 1) + 0.5)

        def forward(self, x):
            y = F.silu(x * self.level.rsqrt())
            self.level.add_(x.detach().square().mean((0, 2, 3), keepdim=True))
            return y

    model = nn.Sequential(conv(2), Renormalised(), conv(2))

    assert_trains_exactly(model, compile_for(model, device), batches(2, 2, device=device))


def assert_as_near_as_pytorch(model, compiled, inputs):
    """On a CPU, PyTorch's compiler rounds a norm's saved statistics, and so is the measure."""
    exact, twin = train_exactly(model, inputs), copy.deepcopy(model)
    run = twin if inputs[0].is_cuda else torch.compile(twin, backend="aot_eager_decomp_partition")
    eager = train(twin, inputs, under_autocast(run, torch.float16))
    got = train(model, inputs, under_autocast(compiled, torch.float16))
    for part in (all_gradients, lambda seen: seen["result 0"]):
        assert distance(part(got), part(exact)) <= 1.2 * distance(part(eager), part(exact))


def depthwise(**options):
    return nn.Sequential(conv(2, groups=WIDTH, **options), norm(), conv(2, 1))


@pytest.mark.parametrize(
    ("kind", "activation"),
    [("batch", nn.ReLU6), ("group", nn.SiLU), ("affine instance", leaky), ("batch", nn.Identity)],
)
def test_a_depthwise_layer_normalises_its_input(
    kind, activation, device, compile_for, graphs, monkeypatch
):
    monkeypatch.setattr(prologues, "LEAST_BYTES", 0)
    model = nn.Sequential(stage(kind, activation), depthwise(stride=2, bias=kind == "group"))

    assert_as_near_as_pytorch(
        model, compile_for(model, device), batches(2, 1, device=device, size=8)
    )

    for found in map(operations, graphs):
        assert (found["convolve_statistics"], found["convolve_prologue"]) == (1, 1)


def test_a_recording_has_the_prologues_that_will_run(device, compile_for, monkeypatch):
    monkeypatch.setattr(prologues, "LEAST_BYTES", 0)
    model, inputs = nn.Sequential(stage(), depthwise()), batches(2, 1, device=device, size=8)

    def recorded(mode):
        torch.compiler.reset()
        compiled = compile_for(model, device)
        monkeypatch.setenv("CONVTUNE_MODE", mode)
        (recording := Recording()).start()
        try:
            train(model, inputs, under_autocast(compiled, torch.float16))
        finally:
            recording.stop()
        return {layer.problem("cpu") for layer in recording.layers("program", Request())}

    problems = recorded("off")  # As `run --record` sets it.

    assert problems == recorded("cached")
    scaled = {each.direction for each in problems if each.prologue.affine == "channel"}
    assert scaled == {"forward", "backward_filter"}


@pytest.mark.parametrize(("filters", "prologues_taken"), [(WIDTH // 2, 1), (WIDTH, 0)])
def test_a_narrow_projection_normalises_its_input(
    filters, prologues_taken, device, compile_for, graphs, monkeypatch
):
    monkeypatch.setattr(prologues, "LEAST_BYTES", 0)
    projection = nn.Conv2d(WIDTH, filters, 1, bias=False), nn.BatchNorm2d(filters)
    model = nn.Sequential(stage(activation=nn.ReLU6), *projection, nn.Conv2d(filters, WIDTH, 1))
    inputs = batches(2, 1, device=device, size=8)

    assert_as_near_as_pytorch(model, compile_for(model, device), inputs)

    for found in map(operations, graphs):
        assert found["convolve_statistics"] == found["convolve_prologue"] == prologues_taken


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_can_be_a_prologue(activation, compile_for, graphs, monkeypatch):
    monkeypatch.setattr(prologues, "LEAST_BYTES", 0)
    model = nn.Sequential(stage("batch", activation, 1), conv(1, groups=WIDTH)).half()

    def stop(*_, **__):
        raise InterruptedError

    monkeypatch.setattr("graph_support.min_cut_rematerialization_partition", stop)
    with pytest.raises(Exception, match="InterruptedError"):
        compile_for(model)(batches(1, 1)[0].half())

    assert operations(*graphs)["convolve_prologue"] == 2


def test_a_prologue_with_symbolic_sizes(device, compile_for, graphs, monkeypatch):
    monkeypatch.setattr(prologues, "LEAST_BYTES", 0)
    model = nn.Sequential(stage("batch", nn.SiLU, 1), conv(1, 5, groups=WIDTH, stride=2))
    inputs = [torch.randn(shape, device=device) for shape in ((3, WIDTH, 90), (5, WIDTH, 133))]

    assert_as_near_as_pytorch(model, compile_for(model, device, dynamic=True), inputs)

    assert [operations(each)["convolve_prologue"] for each in graphs] in ([], [2])


@pytest.mark.parametrize("adds_first", [False, True])
def test_only_a_norms_factor_is_moved_before_a_term(adds_first, compile_for, graphs, monkeypatch):
    monkeypatch.setattr(prologues, "LEAST_BYTES", 0)
    factor = torch.rand(WIDTH, 1, 1).half()

    def function(x, layer):
        return layer(F.relu((x - 3) * factor if adds_first else x * factor - 3))

    compile_for(Apply(function, depthwise()).half())(batches(2, 1, size=8)[0].half())

    assert operations(*graphs)["convolve_prologue"] == (0 if adds_first else 1)


def test_an_image_with_another_reader_is_no_prologue(compile_for, graphs, monkeypatch):
    monkeypatch.setattr(prologues, "LEAST_BYTES", 0)
    model = Apply(lambda x, a, b: b(y := a(x)) + y, stage(), depthwise())

    assert_as_near_as_pytorch(model, compile_for(model), batches(2, 1, size=8))

    assert not operations(*graphs)["convolve_prologue"]
