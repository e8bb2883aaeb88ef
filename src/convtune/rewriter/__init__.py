"""Reads XLA's general convolution as a forward, backward-input or backward-filter Problem.

Pure Python: only Reading.problem() loads PyTorch, and nothing loads JAX.
"""

import dataclasses

from convtune.rewriter.choices import readings, shortlist
from convtune.rewriter.convolution import GeneralConvolution
from convtune.rewriter.dimensions import DimensionNumbers
from convtune.rewriter.reading import Canonical, GeneralOnly, Reading, Zeros
from convtune.rewriter.steps import Pad, Reshape, Reverse, Slice, Step, Transpose

__all__ = [
    "Canonical",
    "DimensionNumbers",
    "GeneralConvolution",
    "GeneralOnly",
    "Pad",
    "Reading",
    "Reshape",
    "Reverse",
    "Slice",
    "Step",
    "Transpose",
    "Zeros",
    "readings",
    "rewrite",
    "shortlist",
]


def rewrite(convolution: GeneralConvolution) -> Reading:
    """XLA's reading, with the other valid ones as its `alternatives`."""
    first, *others = readings(convolution)
    return dataclasses.replace(first, alternatives=tuple(others))
