"""Small blocks of the kinds that decoders are made of, and ways to run the graph pass on a CPU."""

import copy
import re
from collections import Counter

import emulator
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from kernel_cases import SMALL_GPU
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

from convtune.backends.kernels import loading, pointwise
from convtune.integrations.torch import channelwise
from convtune.integrations.torch.graph import inductor
from convtune.launch.program import Program


def pretend_kernels(monkeypatch):
    """The pass treats the CPU as a GPU, and the regions' kernels run in the emulator."""
    launched = []

    def program(launches, device, folder):
        launched.extend(launches)
        return Program(list(map(emulator.unguarded, launches)))

    monkeypatch.setattr(pointwise, "can_run", lambda _, dtype: dtype in pointwise._DTYPES)
    monkeypatch.setattr(loading, "program", program)
    monkeypatch.setattr(channelwise, "hardware_of", lambda _: SMALL_GPU)
    return launched


def without_code_generation(graphs, trains=False):
    """A backend that gives the pass the graph which Inductor would, and then just runs that."""

    def rewrite(module):
        inductor.with_pass({}, always=True)["joint_custom_pre_pass"](module.graph)
        module.graph.lint()
        module.recompile()
        graphs.append(module.code)

    def compiler(module, _):
        if not trains:
            rewrite(module)
        inductor.with_pass({}, always=True)["post_grad_custom_post_pass"](module.graph)
        module.graph.lint()
        module.recompile()
        return make_boxed_func(module.forward)

    def partition(joint, *args, **kwargs):
        rewrite(joint)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    return aot_autograd(
        fw_compiler=compiler,
        partition_fn=partition,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,  # Running statistics are then written in the graph.
    )


def operations(code):
    return Counter(re.findall(r"(?:torch\.ops\.\w+\.|_call_|_run_(?=region))(\w+)", code))


class Block(nn.Module):
    """Runs function(self, *inputs), with a few layers of `width` channels to use."""

    def __init__(self, function, rank=2, width=16):
        super().__init__()
        self.function = function
        conv = getattr(nn, f"Conv{rank}d")
        self.a, self.b = (conv(width, width, 3, padding=1) for _ in range(2))
        self.valid, self.wide = conv(width, width, 3), conv(2 * width, width, 1)
        self.up = getattr(nn, f"ConvTranspose{rank}d")(width, width, 4, 2)
        self.norm = nn.GroupNorm(4, width)
        self.norm.weight.data.uniform_(0.5, 1.5), self.norm.bias.data.normal_()
        self.k = nn.Parameter(torch.rand(1, width, *[1] * rank) + 0.5)
        self.eval().requires_grad_(False)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def distance(got, wanted):
    return ((got.double() - wanted).norm() / wanted.norm()).item()


def assert_right(fast, model, *inputs):
    """About as near to float64 as the model itself is, and with the model's dtype and strides."""
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(*(x.double() for x in inputs))
        got, eager = fast(*inputs), model(*inputs)
    assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
    assert all(
        n == 1 or a == b for n, a, b in zip(got.shape, got.stride(), eager.stride(), strict=True)
    )
    assert distance(got, exact) <= 2 * distance(eager, exact) + 1e-5


def snake(x, alpha):
    return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)


def group_norm_by_hand(x):
    groups = x.reshape(len(x), 4, -1)
    centred = groups - groups.mean(-1, keepdim=True)
    return (centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()).reshape(x.shape)


def layer_norm_by_hand(x):
    return (x - x.mean(1, keepdim=True)) * torch.rsqrt(x.var(1, keepdim=True) + 1e-5)


def with_cache(m, x):
    y = F.silu(F.normalize(m.a(x), dim=1) * m.k)
    cache = y[:, :, -2:].clone()
    padded = F.pad(torch.cat([x[:, :, :2], y], 2), (1, 1, 1, 1))
    return m.valid(padded) + cache.sum(2, keepdim=True)


def with_skip(m, x):
    skip = m.a(x)
    both = torch.cat([m.b(skip), skip], 1)
    return m.wide(F.silu(F.group_norm(both, 4)))


def padded(mode):
    return lambda m, x: m.valid(F.pad(F.gelu(m.a(x) + x.flip(-1)) * m.k, (2, 1, 1, 2), mode))
