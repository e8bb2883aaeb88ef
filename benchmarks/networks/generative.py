"""Decoders and U-Nets from diffusers and transformers."""

import inspect
import math
import re
import textwrap

import torch
from torch import nn

_GAIN = 0.6  # Keeps the signal alive without norms, and the outputs off their clamp or tanh.


class _Decode(nn.Module):
    def __init__(self, vae: nn.Module) -> None:
        super().__init__()
        del vae.encoder
        self.vae = vae

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        return self.vae.decode(latents).sample


class _Denoise(nn.Module):
    def __init__(self, unet: nn.Module) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, latents: torch.Tensor, *text: torch.Tensor) -> torch.Tensor:
        timesteps = 100 * torch.arange(1, len(latents) + 1, device=latents.device) % 1000
        return self.unet(latents, timesteps, *text).sample


def kl_decoder(small: bool) -> nn.Module:
    from diffusers import AutoencoderKL

    widths = (8, 16) if small else (128, 256, 512, 512)
    return AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        block_out_channels=widths,
        layers_per_block=1 if small else 2,
        norm_num_groups=4 if small else 32,
        latent_channels=16,
    ).decoder


def wan_decode(small: bool) -> nn.Module:
    from diffusers import AutoencoderKLWan

    tiny = {"base_dim": 8, "dim_mult": [1, 2], "num_res_blocks": 1, "temperal_downsample": [True]}
    _without_graph_breaks()
    return _Decode(AutoencoderKLWan(**(tiny if small else {})))


def _without_graph_breaks() -> None:
    """Wan compares tensors with a string. In torch 2.11 that would leave much of it eager."""
    from diffusers.models.autoencoders import autoencoder_kl_wan as wan

    source = textwrap.dedent(inspect.getsource(wan.WanResample.forward))
    source = re.sub(r'(\S+) ([=!]=) "Rep"', r"isinstance(\1, str) \2 True", source)
    exec(compile(source, __file__, "exec"), vars(wan), defined := {})
    wan.WanResample.forward = defined["forward"]


def unet_condition(small: bool) -> nn.Module:
    from diffusers import UNet2DConditionModel

    tiny = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "block_out_channels": (16, 16),
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }
    return _Denoise(UNet2DConditionModel(cross_attention_dim=768, **(tiny if small else {})))


def unet2d() -> nn.Module:
    """For training on pixels, with attention at the lowest resolution."""
    from diffusers import UNet2DModel

    unet = UNet2DModel(
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        block_out_channels=(128, 128, 256),
        layers_per_block=1,
    )
    return _Denoise(unet)


def dac_decoder(small: bool) -> nn.Module:
    from transformers.models.dac.modeling_dac import DacConfig, DacDecoder

    tiny = {"encoder_hidden_size": 8, "decoder_hidden_size": 16, "downsampling_ratios": [2]}
    return DacDecoder(DacConfig(**(tiny if small else {})))


def oobleck_decoder(small: bool) -> nn.Module:
    from diffusers import AutoencoderOobleck

    tiny = {"decoder_channels": 8, "downsampling_ratios": [2], "channel_multiples": [2]}
    decoder = AutoencoderOobleck(**(tiny if small else {})).decoder
    for module in decoder.modules():
        if hasattr(module, "weight_g"):
            nn.utils.remove_weight_norm(module)
    return decoder


def hunyuan_decoder(small: bool) -> nn.Module:
    from diffusers import AutoencoderKLHunyuanVideo

    tiny = {"block_out_channels": (8,) * 4, "layers_per_block": 1, "norm_num_groups": 4}
    return AutoencoderKLHunyuanVideo(**(tiny if small else {})).decoder


@torch.no_grad()
def randomize(model: nn.Module) -> None:
    """Also moves each norm's scale and Snake's alpha off its default, which would hide a fault."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name == "bias":
                parameter.normal_(0, 0.1)
            elif name == "weight" and parameter.dim() > 1:
                terms = parameter[0].numel()
                if getattr(module, "transposed", False):
                    terms = parameter[:, 0].numel() / math.prod(module.stride)
                parameter.normal_(0, _GAIN / math.sqrt(terms))
            else:
                parameter.add_(torch.rand_like(parameter) - 0.5)
