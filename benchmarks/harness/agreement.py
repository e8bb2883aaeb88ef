"""How far two contenders' results are apart."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np


def worst_difference(got: Iterable[object], wanted: Iterable[object]) -> float:
    """The largest |got - wanted| / |wanted| over pairs of numbers or arrays. NaN is infinite."""
    worst = 0.0
    for pair in zip(got, wanted, strict=True):
        own, other = (np.asarray(each, np.float64) for each in pair)
        # Not linalg.norm, whose threads would spin beside the next contender.
        apart = math.sqrt(np.square(own - other).sum() / max(np.square(other).sum(), 1e-300))
        worst = max(worst, math.inf if math.isnan(apart) else apart)
    return worst


def mean_difference(got: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> float:
    """Every pair counts alike, however small its values. Infinite if the shapes differ."""
    if [each.shape for each in got] != [each.shape for each in wanted]:
        return math.inf
    return statistics.fmean(worst_difference([a], [b]) for a, b in zip(got, wanted, strict=True))
