"""Seeded random blocks of the kinds that trained networks are made of, and a step of training."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn

from convtune.core.layouts import in_layout

WIDTH = 16  # The fewest channels for which the pass chooses channels-last.
SIZES = {1: (140,), 2: (10, 14), 3: (4, 6, 6)}  # In a batch of 2, enough to fold an upsampling.
ACTIVATIONS = [nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish, nn.Mish]


def module(name, rank, *arguments, **options):
    return getattr(nn, f"{name}{rank}d")(*arguments, **options)


def conv(rank, taps=3, inputs=WIDTH, **options):
    return module("Conv", rank, inputs, WIDTH, taps, **{"padding": taps // 2} | options)


NORMS = {
    "batch": lambda rank: module("BatchNorm", rank, WIDTH),
    "cumulative batch": lambda rank: module("BatchNorm", rank, WIDTH, momentum=None),
    "eval-mode batch": lambda rank: module("BatchNorm", rank, WIDTH).eval(),
    "frozen batch": lambda rank: module("BatchNorm", rank, WIDTH).eval().requires_grad_(False),
    "instance": lambda rank: module("InstanceNorm", rank, WIDTH),
    "affine instance": lambda rank: module("InstanceNorm", rank, WIDTH, affine=True),
    "tracked instance": lambda rank: module(
        "InstanceNorm", rank, WIDTH, affine=True, track_running_stats=True
    ),
    "lone synchronised batch": lambda rank: nn.SyncBatchNorm(WIDTH),
    "group": lambda rank: nn.GroupNorm(4, WIDTH),
    "no": lambda rank: nn.Identity(),
}


class Apply(nn.Module):
    """Runs function(x, *parts)."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def _padded(rank, mode):
    return Apply(lambda x, a: a(F.pad(x, (2, 0) * rank, mode)), conv(rank, padding=0))


def _strided(rank):
    return conv(rank, stride=2)


# Each keeps the shape.
LAYERS = {
    "dense": conv,
    "pointwise": lambda rank: conv(rank, 1, bias=False),
    "grouped": lambda rank: conv(rank, groups=4),
    "depthwise": lambda rank: conv(rank, groups=WIDTH, bias=False),
    "dilated": lambda rank: conv(rank, dilation=2, padding=2),
    "frozen": lambda rank: conv(rank).requires_grad_(False),
    "zero-padded": lambda rank: _padded(rank, "constant"),
    "reflected": lambda rank: _padded(rank, "reflect"),
    "trimmed": lambda rank: Apply(
        lambda x, a: a(x)[..., :-2], conv(rank, padding=(1, 1, 2)[-rank:])
    ),
    "concatenated": lambda rank: Apply(
        lambda x, a, b: b(torch.cat([a(x), x], 1)), conv(rank), conv(rank, 1, 2 * WIDTH)
    ),
    "upsampled": lambda rank: Apply(
        lambda x, a, b: b(a(F.interpolate(x, scale_factor=2.0))), conv(rank), _strided(rank)
    ),
    "transposed": lambda rank: nn.Sequential(
        _strided(rank), module("ConvTranspose", rank, WIDTH, WIDTH, 3, 2, 1, 1)
    ),
}


def _plain(x, layer, norm, activation):
    return activation(norm(layer(x)))


def _residual(x, layer, norm, activation):
    return activation(norm(layer(x)) + x)


def _normalised_first(x, layer, norm, activation):
    return x + layer(activation(norm(x)))


def block(rank, layers, norms, seed=0):
    """A stage for each layer and norm. The seed chooses activations, residuals and values."""
    rng, stages = random.Random(seed), []
    torch.manual_seed(seed)
    for layer, norm in zip(layers, norms, strict=True):
        parts = LAYERS[layer](rank), NORMS[norm](rank), rng.choice(ACTIVATIONS)()
        for name, tensor in parts[1].state_dict().items():  # Ones and zeros would hide mistakes.
            if name != "num_batches_tracked":
                tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-1, 1)))
        stages.append(Apply(rng.choice([_plain, _plain, _residual, _normalised_first]), *parts))
    return nn.Sequential(*stages)


def with_layout(model, layout):
    for each in model.parameters():
        each.data = in_layout(each.data, layout)
    return model


def batches(rank, count=2, layout="channels_first", device="cpu", size=2):
    shape = (size, WIDTH, *SIZES[rank])
    return [in_layout(torch.randn(shape).to(device), layout) for _ in range(count)]


def loss_of(out):
    """A sum of squares would hardly depend on what lies before a norm."""
    weights = torch.arange(out.numel(), device=out.device).view(out.shape) % 7 - 2.5
    return ((out + weights).square()).mean()


def train(model, inputs, run=None):
    """What a program can see after a backward pass for each input. The gradients accumulate."""
    seen, dtype = {}, next(model.parameters()).dtype
    for index, given in enumerate(inputs):
        x = given.to(dtype, copy=True).requires_grad_()
        out = (model if run is None else run)(x)
        (loss := loss_of(out)).backward()
        each = {"result": out, "loss": loss, "input's gradient": x.grad}
        seen |= {f"{name} {index}": value.detach().clone() for name, value in each.items()}
    seen |= {f"{name}'s gradient": each.grad for name, each in model.named_parameters()}
    return seen | dict(model.named_buffers())


def train_exactly(model, inputs):
    return train(copy.deepcopy(model).double(), inputs)


def assert_close(got, exact, share=2e-5):
    """Tensor by tensor. A gradient that is zero in exact arithmetic is as noisy as the others."""
    assert got.keys() == exact.keys()
    gradients = [each for name, each in exact.items() if "gradient" in name and each is not None]
    noise = share * max((each.norm() for each in gradients), default=0)
    for name, wanted in exact.items():
        if wanted is None:
            assert got[name] is None, name
        elif wanted.is_floating_point():
            allowed = share * wanted.norm() + ("gradient" in name) * noise / 10
            assert (got[name] - wanted).norm() <= allowed, name
        else:
            assert torch.equal(got[name], wanted), name


def assert_trains_exactly(model, compiled, inputs):
    exact = train_exactly(model, inputs)
    assert_close(train(model, inputs, compiled), exact)


def under_autocast(model, dtype):
    def run(x):
        with torch.autocast(x.device.type, dtype):
            return model(x)

    return run


def all_gradients(seen):
    return torch.cat([each.flatten() for name, each in seen.items() if "gradient" in name])
