"""Small versions of real decoders, through each of the three ways in."""

import copy

import pytest
import torch
from graph_support import distance, operations, pretend_kernels
from torch import nn

import convtune
from convtune.integrations.torch.graph.inductor import backend

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

pytestmark = [
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("error::convtune.ConvtuneWarning"),
]


class Calling(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, *inputs):
        return self.function(self.inner, *inputs)


def image_decoder():
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    vae = diffusers.AutoencoderKL(
        **blocks, block_out_channels=(16, 32), layers_per_block=0, norm_num_groups=4
    )
    return vae.decoder, [torch.randn(1, 4, 16, 18)]


def video_decoder():
    vae = diffusers.AutoencoderKLWan(
        base_dim=16, dim_mult=[1, 1], num_res_blocks=0, temperal_downsample=[True]
    )
    return Calling(vae, lambda m, z: m.decode(z).sample), [torch.randn(1, 16, 2, 16, 18)]


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 16),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=8,
        norm_num_groups=4,
    )
    inputs = [torch.randn(2, 4, 24, 24), torch.tensor([5.0, 9.0]), torch.randn(2, 3, 8)]
    return Calling(model, lambda m, *given: m(*given).sample), inputs


def audio_decoder():
    config = transformers.DacConfig(
        decoder_hidden_size=32, downsampling_ratios=[2], encoder_hidden_size=8
    )
    model = transformers.DacModel(config).decoder
    for layer in model.modules():
        getattr(layer, "reset_parameters", lambda: None)()
    return model, [torch.randn(2, config.hidden_size, 30)]


def prepared(build, device):
    model, inputs = build()
    model = model.eval().requires_grad_(False)
    exact = copy.deepcopy(model).double()(*(x.double() for x in inputs))
    return model.to(device), [x.to(device) for x in inputs], exact.to(device)


@pytest.fixture(autouse=True)
def untuned(store, monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "cached")
    torch.compiler.reset()
    with torch.no_grad():
        yield


MODELS = [image_decoder, video_decoder, unet, audio_decoder]
NOT_LEFT = {"conv1d", "conv2d", "conv3d", "convolution", "group_norm", "sin", "pad", "var_mean"}


@pytest.mark.parametrize("build", MODELS)
def test_optimize(build, device, monkeypatch):
    if device == "cpu":
        pretend_kernels(monkeypatch)
    model, inputs, exact = prepared(build, device)

    optimized = convtune.optimize(model, inputs, layout="channels_last")

    assert distance(optimized(*inputs), exact) < 1e-4
    left = operations(optimized.code)
    assert left.keys() & NOT_LEFT <= ({"sin"} if build is unet else set())
    assert not any("upsample" in name for name in left)


@pytest.mark.parametrize("build", MODELS)
def test_the_backend_and_plain_torch_compile(build, device, lowered, monkeypatch):
    if device == "cpu":
        pretend_kernels(monkeypatch)
    model, inputs, exact = prepared(build, device)
    options = {"cpp.simdlen": 1}  # Scalar code compiles sooner.

    by_backend = torch.compile(model, backend=backend, options=options)(*inputs)
    count = len(lowered)
    with convtune.enabled():
        by_enable = torch.compile(model, options=options)(*inputs)

    assert max(distance(by_backend, exact), distance(by_enable, exact)) < 1e-4
    assert lowered[:count] == lowered[count:]
    assert "backward_input" in {layer.direction for layer in lowered}  # Upsampling, or transposed.
