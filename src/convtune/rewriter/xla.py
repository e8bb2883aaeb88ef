"""Which direction XLA's convolution rewriter gives a convolution.

These are its heuristics and its limits, not conditions for a reading to be right. One departure:
a filter also counts as reversed through the window's own reversal, which XLA does not look into,
and whatever happens to its axes of size 1.
"""

from convtune.rewriter import spatial
from convtune.rewriter.convolution import GeneralConvolution
from convtune.rewriter.roles import BACKWARD_FILTER, BACKWARD_INPUT, FORWARD, USUAL_ROLES, Roles


def xla_roles(conv: GeneralConvolution) -> Roles:
    if conv.kind is not None:
        return USUAL_ROLES[conv.kind]
    if conv.feature_group_count == 1 and all(stride == 1 for stride in conv.strides):
        if _is_backward_input(conv.before_reverse()):
            return BACKWARD_INPUT
        if _is_backward_filter(conv):
            return BACKWARD_FILTER
    return FORWARD


def _is_backward_input(conv: GeneralConvolution) -> bool:
    axes = conv.axes
    if conv.batch_group_count > 1 or any(axis.rhs_dilation > 1 for axis in axes):
        return False
    is_reversed = any(conv.reversal) and all(axis.reversal or axis.taps == 1 for axis in axes)
    reverses_for_free = conv.rhs_constant or all(axis.taps == 1 for axis in axes)
    is_strided = any(axis.lhs_dilation > 1 for axis in axes)
    if not (is_reversed or (reverses_for_free and is_strided)):
        return False
    return _needs_no_crop(conv, BACKWARD_INPUT)


def _is_backward_filter(conv: GeneralConvolution) -> bool:
    axes = conv.axes
    if any(axis.lhs_dilation > 1 or axis.reversal for axis in axes):
        return False
    # A filter is smaller than the result; a gradient in its place is larger.
    small = sum(axis.taps <= axis.outputs for axis in axes)
    if small == len(axes) and conv.batch_group_count == 1:
        return False
    is_large = bool(axes) and small <= (1 if conv.rhs_from_1d else 0)
    is_strided = any(axis.rhs_dilation > 1 for axis in axes)
    return (is_large or is_strided) and _needs_no_crop(conv, BACKWARD_FILTER)


def _needs_no_crop(conv: GeneralConvolution, roles: Roles) -> bool:
    fits = [spatial.fit(axis, roles) for axis in conv.axes]
    return all((fit.start, fit.stop) == (0, fit.extent) for fit in fits)
