"""The layer that a general convolution computes, or is a gradient of."""

from convtune.errors import Unsupported
from convtune.formats.layer import Layer
from convtune.rewriter import Canonical, GeneralConvolution, shortlist


def layer_of(name: str, conv: GeneralConvolution) -> Layer:
    reading = shortlist(conv.before_reverse())[0]
    if not isinstance(core := reading.core, Canonical):
        raise Unsupported(core.reason)
    return Layer.of(
        name,
        core.input,
        core.weight,
        stride=core.stride,
        padding=core.padding,
        dilation=core.dilation,
        groups=core.groups,
        dtype=conv.dtype,
        layout=reading.layout,
        direction=reading.direction,
        bias=False,
    )
