"""The input's gradient at stride 1 is a forward convolution with the filter turned around."""

from collections.abc import Sequence

from convtune.backends.base import Declined
from convtune.backends.forms.form import Form, Rewrite, inner_problem
from convtune.backends.forms.views import View, along, unchanged
from convtune.decision import Config
from convtune.problem import Problem


class AsForward(Form):
    name = "as_forward"
    deepest = 1  # After space_to_depth, it makes a sub-pixel convolution.

    def options(self, problem: Problem) -> Sequence[Config] | Declined:
        if problem.direction != "backward_input" or max(problem.stride) > 1:
            return Declined(
                f"needs backward_input at stride 1, got {problem.direction} at {problem.stride}"
            )
        if not problem.channels_innermost:
            return Declined("needs channels-last; it follows the form channels_last for the others")
        if any(max(axis.low, axis.high) >= axis.reach for axis in problem.axes):
            return Declined(f"needs padding narrower than the filter, got {problem.padding}")
        return [{}]

    def rewrite(self, problem: Problem, config: Config) -> Rewrite:
        per_group, axes = problem.weight[0] // problem.groups, problem.axes
        filters = [along(0, problem.groups, per_group), along(1, problem.weight[1])]
        taps = [[along(index, axis.taps, -1)] for index, axis in enumerate(axes, 2)]
        shifts = {index: axis.taps - 1 for index, axis in enumerate(axes, 2)}
        weight = View(problem.weight, [filters, [along(0, per_group)], *taps], shifts)
        padding = [(axis.reach - 1 - axis.low, axis.reach - 1 - axis.high) for axis in axes]
        inner = inner_problem(
            problem, input=problem.output, weight=weight.shape, padding=padding, direction="forward"
        )
        return Rewrite(
            problem, inner, (unchanged(problem.output), weight, unchanged(problem.input))
        )
