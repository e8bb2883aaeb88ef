"""The models of models.py, at the sizes of the `models` workload. This file imports no PyTorch."""

from typing import Literal, NamedTuple


class Network(NamedTuple):
    """`small` is an input that suits a CPU. Without `classes`, the target is a signal."""

    factory: str
    input: tuple[int, ...]
    small: tuple[int, ...]
    classes: int | None
    optimizer: Literal["SGD", "AdamW"] = "SGD"
    arguments: tuple[tuple[str, object], ...] = ()


def _classifier(name: str, optimizer: str = "SGD", **arguments: object) -> Network:
    shapes = (128, 3, 224, 224), (2, 3, 64, 64)
    return Network(f"torchvision.models:{name}", *shapes, 1000, optimizer, (*arguments.items(),))


NETWORKS = {
    "mednext3d": Network(
        "networks.mednext:MedNeXt", (2, 1, 96, 96, 96), (1, 1, 32, 16, 16), 3, "AdamW"
    ),
    "hifigan": Network("networks.hifigan:Generator", (16, 80, 32), (1, 80, 2), None, "AdamW"),
    "convnext_tiny": _classifier("convnext_tiny", "AdamW"),
    "regnety_032": _classifier("regnet_y_3_2gf"),
    "mobilenetv2_100": _classifier("mobilenet_v2"),
    "efficientnet_b0": _classifier("efficientnet_b0"),
    # Rounding grows by orders of magnitude a step through a fresh network's residual branches.
    "resnext50_32x4d": _classifier("resnext50_32x4d", zero_init_residual=True),
    "resnet50": _classifier("resnet50", zero_init_residual=True),
    "unet3d": Network("networks.unet:UNet", (2, 4, 128, 128, 128), (1, 4, 64, 32, 32), 3),
    "toy": Network("networks.toy:Toy", (8, 8, 32, 32), (2, 8, 8, 8), 8),
}
REAL = [name for name in NETWORKS if name != "toy"]


class Generative(NamedTuple):
    """Built by the function of its name in generative.py. `targets` are keyed like the ratios."""

    module: str  # Slow to import, so the fork server loads it.
    inputs: list[tuple[int, ...]]
    small: list[tuple[int, ...]]
    targets: dict[str, float]


_VAES = "diffusers.models.autoencoders"
GENERATIVE = {
    "kl_decoder": Generative(
        _VAES, [(1, 16, 128, 128)], [(1, 16, 8, 8)], {"over_peer": 1.5, "memory": 0.75}
    ),
    "wan_decode": Generative(
        _VAES,
        [(1, 16, 4, 60, 104)],
        [(1, 16, 3, 4, 6)],
        {"over_peer": 1.25, "over_eager": 1.8, "memory": 0.75},
    ),
    "unet_condition": Generative(
        "diffusers.models.unets",
        [(8, 4, 64, 64), (8, 77, 768)],
        [(2, 4, 8, 8), (2, 3, 768)],
        {"over_peer": 1.1},
    ),
    "dac_decoder": Generative(
        "transformers.models.dac.modeling_dac", [(8, 1024, 861)], [(2, 16, 20)], {"over_peer": 1.3}
    ),
    "oobleck_decoder": Generative(_VAES, [(1, 64, 1024)], [(1, 64, 20)], {"over_peer": 1}),
    "hunyuan_decoder": Generative(
        _VAES, [(1, 16, 3, 32, 32)], [(1, 16, 2, 2, 2)], {"over_peer": 1}
    ),
}
MAIN_GENERATIVE = ["kl_decoder", "wan_decode", "unet_condition", "dac_decoder"]
