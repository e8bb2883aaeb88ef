"""A real model, really tuned."""

import contextlib
import functools

import pytest
import torch
from support import favouring

import convtune

MODEL = "microsoft/resnet-50"

pytestmark = pytest.mark.usefixtures("exact_float32")


@functools.cache
def download():
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification.from_pretrained(MODEL)


@pytest.mark.parametrize("winners", [None, ("winograd", "im2col")], ids=["tuned", "not_pytorch"])
def test_resnet_50_gives_the_same_logits(winners, device):
    pytest.importorskip("transformers")
    try:
        model = download().to(device)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be fetched: {error}")
    coarse = torch.randn(2, 3, 7, 7, device=device)
    size = 224 if device == "cuda" else 96  # Its last stage still has an odd size.
    images = torch.nn.functional.interpolate(coarse, size=size, mode="bicubic")
    before = convtune.stats().problems_tuned

    with torch.inference_mode():
        wanted = model(images).logits
        with (
            favouring(*winners) if winners else contextlib.nullcontext(),
            convtune.enabled(effort="quick"),
        ):
            got = model(images).logits

    assert convtune.stats().problems_tuned - before == 23  # Its different convolutions.
    assert wanted.std() > 0.5
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3)
