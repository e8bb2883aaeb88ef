"""The models of models.py, and what they are held to. This file imports no PyTorch."""

from typing import Literal, NamedTuple

Shapes = list[tuple[int, ...]]


class Network(NamedTuple):
    """`small` has inputs that suit a CPU. `targets` are keyed like the ratios in targets.py."""

    factory: str
    inputs: Shapes
    small: Shapes
    targets: dict[str, float]
    module: str | None = None  # Slow to import, so the fork server loads it.
    loss: Literal["cross_entropy", "l1_loss", "mse_loss"] = "cross_entropy"
    optimizer: Literal["SGD", "AdamW"] = "SGD"


def _classifier(name: str, optimizer: str = "SGD", batch: int = 128, **targets: float) -> Network:
    shapes = [(batch, 3, 224, 224)], [(2, 3, 64, 64)]
    module = "torchvision.models"
    return Network(f"{module}:{name}", *shapes, targets, module, optimizer=optimizer)


_VOLUMES = [(2, 4, 128, 128, 128)], [(1, 4, 64, 32, 32)]
# The `models` workload has these networks' layers, at these sizes.
_OF_THE_WORKLOAD = {
    "mednext3d": Network(
        "networks.mednext:MedNeXt",
        [(2, 1, 96, 96, 96)],
        [(1, 1, 32, 16, 16)],
        {},
        optimizer="AdamW",
    ),
    "hifigan": Network(
        "networks.hifigan:Generator", [(16, 80, 32)], [(1, 80, 2)], {}, None, "l1_loss", "AdamW"
    ),
    "convnext_tiny": _classifier("convnext_tiny", "AdamW", over_peer=1.2),
    "regnety_032": _classifier("regnet_y_3_2gf", over_peer=1.35),
    "mobilenetv2_100": _classifier("mobilenet_v2", over_peer=1.35),
    "efficientnet_b0": _classifier("efficientnet_b0", over_peer=1.35),
    "resnext50_32x4d": _classifier("resnext50_32x4d"),
    "resnet50": _classifier("resnet50", over_peer=1.25, memory=0.85),
    "unet3d": Network("networks.unet:UNet", *_VOLUMES, {"over_peer": 1.6}),
}
DEFAULT = list(_OF_THE_WORKLOAD)
_TRAINED = _OF_THE_WORKLOAD | {
    "resnet50_batch400": _classifier(
        "resnet50", batch=400, over_peer=1.25, memory=0.85, per_second=7000
    ),
    "dynunet": Network("networks.unet:dynunet", *_VOLUMES, {"over_peer": 1.6, "memory": 0.85}),
    "unet2d": Network(
        "networks.generative:unet2d",
        [(32, 3, 128, 128)],
        [(2, 3, 16, 16)],
        {"over_peer": 1.2},
        "diffusers.models.unets",
        "mse_loss",
        "AdamW",
    ),
    "toy": Network("networks.toy:Toy", [(8, 8, 32, 32)], [(2, 8, 8, 8)], {}),
}

_VAES = "diffusers.models.autoencoders"
# These only run inference. Their factories take `small`.
GENERATIVE = {
    name: Network(f"networks.generative:{name}", *fields)
    for name, fields in {
        "kl_decoder": (
            [(1, 16, 128, 128)],
            [(1, 16, 8, 8)],
            {"over_peer": 1.5, "memory": 0.75},
            _VAES,
        ),
        "wan_decode": (
            [(1, 16, 4, 60, 104)],
            [(1, 16, 3, 4, 6)],
            {"over_peer": 1.25, "over_eager": 1.8, "memory": 0.75},
            _VAES,
        ),
        "unet_condition": (
            [(8, 4, 64, 64), (8, 77, 768)],
            [(2, 4, 8, 8), (2, 3, 768)],
            {"over_peer": 1.1},
            "diffusers.models.unets",
        ),
        "dac_decoder": (
            [(8, 1024, 861)],
            [(2, 16, 20)],
            {"over_peer": 1.3},
            "transformers.models.dac.modeling_dac",
        ),
        "oobleck_decoder": ([(1, 64, 1024)], [(1, 64, 20)], {"over_peer": 1}, _VAES),
        "hunyuan_decoder": ([(1, 16, 3, 32, 32)], [(1, 16, 2, 2, 2)], {"over_peer": 1}, _VAES),
    }.items()
}
MAIN_GENERATIVE = ["kl_decoder", "wan_decode", "unet_condition", "dac_decoder"]
NETWORKS = _TRAINED | GENERATIVE
