"""Reads a graph's pointwise nodes as a Formula on images.

What is the same at every pixel, such as a norm's factor, becomes a part of the formula too. That
spares a launch, as the kernel computes it only once for each channel.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from convtune.backends.kernels import pointwise
from convtune.core.arguments import dtype_name
from convtune.core.formula import FUNCTIONS, Step
from convtune.integrations.torch.graph import nodes
from convtune.integrations.torch.graph.builder import is_number, like
from convtune.integrations.torch.graph.nodes import aten, prims

_SPELLINGS = {"clamp_min": "maximum", "clamp_max": "minimum"} | {
    f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "not")
}
_TESTS = ("gt", "ge", "lt", "le")
_COPIES = (aten.clone.default, aten.expand.default, prims.convert_element_type.default)
_VIEWS = (
    *(aten.reshape.default, aten.unsqueeze.default, aten.clone.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)


class Extents(NamedTuple):
    """Along which of an image's axes an operand varies."""

    batch: bool
    channels: bool
    space: bool


class Use(NamedTuple):
    """A node, and how its elements are spread over the image. None is for a whole image."""

    node: Node
    extents: Extents | None = None


def operation_of(node: Node) -> tuple[str, list[Any]] | None:
    """A formula's function and its operands. The name is empty if the node changes no value."""
    called, fake = nodes.operator_of(node), nodes.traced(node)
    if called is None or fake is None:
        return None
    name, operands = called.overloadpacket.__name__, list(node.args)
    if node.target in _COPIES:
        name, operands = "", operands[:1]
    elif node.target is aten.pow.Tensor_Scalar and node.args[1] == 2:
        name, operands = "mul", operands[:1] * 2
    else:
        name = _SPELLINGS.get(name, name)
        is_known = called.namespace == "aten" and FUNCTIONS.get(name) == len(operands)
        if not is_known or not nodes.is_pointwise(node) or node.kwargs:
            return None
    truths = [torch.is_tensor(like(x)) and like(x).dtype == torch.bool for x in operands]
    if name in _TESTS or name.startswith("logical"):
        is_plain = fake.dtype == torch.bool and (not any(truths) if name in _TESTS else all(truths))
    else:
        is_plain = pointwise.can_run(fake.device, fake.dtype)
    return (name, operands) if is_plain else None


def number_of(value: Any) -> float | None:
    """A number, or what a tensor is filled with."""
    if nodes.calls(value, aten.full.default, aten.scalar_tensor.default):
        filling, dtype = value.args[value.target is aten.full.default], like(value).dtype
        if is_number(filling) and dtype.is_floating_point:
            return _rounded(float(filling).hex(), dtype)
    return float(value) if is_number(value) else None


@functools.lru_cache(maxsize=256)
def _rounded(number: str, dtype: torch.dtype) -> float:
    """The number is text, as 0.0 and -0.0 would be one key."""
    return torch.tensor(float.fromhex(number), dtype=torch.float64, device="cpu").to(dtype).item()


def use_of(operand: Node, image: torch.Tensor) -> Use | None:
    """None if it is broadcast in a way that the kernel does not know."""
    if isinstance(like(operand), torch.SymInt | torch.SymFloat):
        return Use(operand, Extents(False, False, False))
    if (fake := nodes.traced(operand)) is None or fake.device != image.device:
        return None
    shape = [*[1] * (image.dim() - fake.dim()), *fake.shape]
    if nodes.same(shape, image.shape):
        return Use(operand)
    parts = [(shape[at], image.shape[at]) for at in map(slice, (0, 1, 2), (1, 2, None))]
    varies = [not all(nodes.same(size, 1) for size in own) for own, _ in parts]
    fits = all(nodes.same(*part) for part, is_long in zip(parts, varies, strict=True) if is_long)
    return Use(operand, Extents(*varies)) if fits else None


def is_loadable(node: Node) -> bool:
    if (fake := nodes.traced(node)) is None:
        return isinstance(like(node), torch.SymInt | torch.SymFloat)
    return pointwise.can_run(fake.device, torch.float32 if fake.dtype == torch.bool else fake.dtype)


class Expression:
    """The steps that compute some images, back to the nodes for which `is_input` holds.

    Those that are `is_rounded` get their own dtype's precision, as they have where they are stored.
    """

    def __init__(self, is_input: Callable[[Use], bool], is_rounded: Callable[[Node], bool]) -> None:
        self._is_input, self._is_rounded = is_input, is_rounded
        self._places: dict[Step, int] = {}
        self.steps: list[Step] = []
        self.inputs: list[Use] = []
        self.values: dict[Use, int] = {}

    def add(self, node: Node) -> int:
        """Returns the image's step."""
        for use, operands in walk([Use(node)], self._is_input, self.values):
            if operands is None:
                self.values[use] = self._step("input", len(self.inputs))
                self.inputs.append(use)
            else:
                self.values[use] = self._computed(use, operands)
        return self.values[Use(node)]

    def _computed(self, use: Use, operands: list[Use | float]) -> int:
        given = [self.values[x] if isinstance(x, Use) else self._constant(x) for x in operands]
        name, _ = operation_of(use.node) or ("", None)
        place = self._function(name, *given) if name else given[0]
        dtype = like(use.node).dtype
        is_narrowed = use.extents is not None and nodes.cast_source(use.node) is not None
        if dtype.itemsize == 2 and (is_narrowed or self._is_rounded(use.node)):
            return self._step(dtype_name(dtype), place)
        return place

    def _function(self, name: str, *given: int) -> int:
        """Inductor spells a sigmoid out, which takes several times the instructions."""
        if name in ("div", "reciprocal") and self.steps[given[-1]][0] == "add":
            power, one = (self.steps[each] for each in self.steps[given[-1]][1:])
            if power[0] == "exp" and one == ("constant", 1.0):
                gate = self._step("sigmoid", self._step("neg", power[1]))
                return self._step("mul", given[0], gate) if name == "div" else gate
        return self._step(name, *given)

    def _constant(self, number: float) -> int:
        if not number:  # 0.0 and -0.0 are one key.
            self._places.pop(("constant", number), None)
        return self._step("constant", number)

    def _step(self, *step: Any) -> int:
        if step not in self._places:
            self._places[step] = len(self.steps)
            self.steps.append(step)
        return self._places[step]


def walk(
    roots: Iterable[Use], is_input: Callable[[Use], bool], known: Iterable[Use] = ()
) -> Iterable[tuple[Use, list[Use | float] | None]]:
    """Each use that is not known yet, after its operands. An input has None for them."""
    seen, pending = set(known), [(each, False) for each in roots]
    operands: dict[Use, list[Use | float] | None] = {}
    while pending:
        use, is_due = pending.pop()
        if is_due:
            yield use, operands[use]
        elif use not in seen:
            seen.add(use)
            operands[use] = None if is_input(use) else _operands(use)
            pending.append((use, True))
            pending += [(x, False) for x in reversed(operands[use] or []) if isinstance(x, Use)]


def _operands(use: Use) -> list[Use | float] | None:
    """None if the value has to be loaded."""
    node, extents = use
    if extents is not None and extents.space:
        return None
    if extents is not None and nodes.calls(node, *_VIEWS):  # The order of the elements stays.
        return [Use(node.all_input_nodes[0], extents)]
    if (operation := operation_of(node)) is None:
        return None
    found: list[Any] = []
    for operand in operation[1]:
        if (number := number_of(operand)) is not None:
            found.append(number)
        elif not isinstance(operand, Node):
            return None
        elif extents is None:
            found.append(use_of(operand, like(node)))
        else:
            found.append(_part_of(use, operand))
    return None if None in found else found


def _part_of(use: Use, operand: Node) -> Use | None:
    """An operand of something that is not a whole image."""
    fake, whole = nodes.traced(operand), like(use.node)
    if fake is None or fake.device != whole.device or not is_loadable(operand):
        return None
    if nodes.same(fake.numel(), 1):
        return Use(operand, Extents(False, False, False))
    return Use(operand, use.extents) if nodes.same(fake.shape, whole.shape) else None
