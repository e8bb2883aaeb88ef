"""The six ways to cast lhs, rhs and the result as a Problem's input, weight and output."""

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from convtune.problem import Direction

Array = Literal["lhs", "rhs", "out"]
ARRAYS: tuple[Array, ...] = ("lhs", "rhs", "out")


class Roles(NamedTuple):
    input: Array
    weight: Array
    output: Array

    @property
    def direction(self) -> "Direction":
        if self.output == "out":
            return "forward"
        return "backward_input" if self.input == "out" else "backward_filter"


FORWARD = Roles("lhs", "rhs", "out")
BACKWARD_INPUT = Roles("out", "rhs", "lhs")
BACKWARD_FILTER = Roles("lhs", "out", "rhs")

USUAL_ROLES: dict[str, Roles] = {
    roles.direction: roles for roles in (FORWARD, BACKWARD_INPUT, BACKWARD_FILTER)
}
ALL_ROLES = (
    *USUAL_ROLES.values(),
    Roles("rhs", "out", "lhs"),  # The filter gradient of a transposed convolution.
    Roles("out", "lhs", "rhs"),  # Arises in second derivatives.
    Roles("rhs", "lhs", "out"),
)
