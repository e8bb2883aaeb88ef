"""Moves between two ways of laying the same indices out as axes.

An arrangement lists, for each axis, the indices merged into it, outermost first.
"""

import math
from collections.abc import Mapping, Sequence

from convtune.rewriter.convolution import Shape
from convtune.rewriter.steps import Reshape, Step, Steps, Transpose

Arrangement = Sequence[tuple[str, ...]]
Sizes = Mapping[str, int]


def shape_of(arrangement: Arrangement, sizes: Sizes) -> Shape:
    return tuple(math.prod(sizes[index] for index in axis) for axis in arrangement)


def memory_order(arrangement: Arrangement, sizes: Sizes) -> list[str]:
    """Arrangements for which this is equal are views of one another."""
    return [index for axis in arrangement for index in axis if sizes[index] > 1]


def rearrange(source: Arrangement, target: Arrangement, sizes: Sizes) -> Steps:
    have, want = ([memory_order([axis], sizes) for axis in each] for each in (source, target))
    if have == want:
        return ()
    if sorted(have) == sorted(want):
        unused = list(range(len(have)))
        order = []
        for axis in want:
            order.append(next(position for position in unused if have[position] == axis))
            unused.remove(order[-1])
        return (Transpose(tuple(order)),)

    before, after = memory_order(source, sizes), memory_order(target, sizes)
    steps: list[Step] = []
    shape = shape_of(source, sizes)
    if before != after:
        if (split := tuple(sizes[index] for index in before)) != shape:
            steps.append(Reshape(split))
        steps.append(Transpose(tuple(map(before.index, after))))
        shape = tuple(sizes[index] for index in after)
    if (merged := shape_of(target, sizes)) != shape:
        steps.append(Reshape(merged))
    return tuple(steps)
