"""Gathers the operations between the layers into regions, each of which is one pass over memory.

A region has operations of one shape, sums along one of its axes, and at its end perhaps a *join*:
a concatenation or a padding, into whose result it writes directly.
"""

import itertools
import operator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from convtune.backends.kernels import pointwise
from convtune.integrations.torch.graph import formulas, nodes
from convtune.integrations.torch.graph.builder import like
from convtune.integrations.torch.graph.joins import JOINS
from convtune.integrations.torch.graph.nodes import aten
from convtune.integrations.torch.graph.region import Region, run_region

_MOST_OPERATIONS = 48
_MOST_PARTS = 8
_SLICES = (aten.slice.Tensor, aten.select.int, aten.unsqueeze.default)
_VIEWS = (*_SLICES, aten.reshape.default, aten.permute.default, aten.transpose.int)


@dataclass(eq=False)
class _Group:
    shape: Any
    axis: int | None = None
    members: list[Node] = field(default_factory=list)
    is_open: bool = True  # Until something else uses one of its values.


def fuse_regions(graph: Graph) -> None:
    """No region reaches across a layer, which would keep its operands in memory for longer."""
    _reorder(graph)
    shared: dict[str, Region] = {}
    for _, stretch in itertools.groupby(list(graph.nodes), lambda node: "layer" in node.meta):
        between = list(stretch)
        for group in _groups(between):
            members = sorted(group.members, key=between.index)
            if len(members) > 1 or group.axis is not None or _is_join(members[0]):
                _replace(members, group.axis, set(between), shared)
    nodes.prune(graph)


def _groups(stretch: list[Node]) -> list[_Group]:
    groups: dict[Node, _Group] = {}
    for node in stretch:
        earlier = list(dict.fromkeys(groups[x] for x in node.all_input_nodes if x in groups))
        if (group := _group_for(node, [each for each in earlier if each.is_open])) is not None:
            group.members.append(node)
            groups |= dict.fromkeys(group.members, group)
        for each in earlier:
            each.is_open &= each is group and not _is_join(node)
    return list(dict.fromkeys(groups.values()))


def _reorder(graph: Graph) -> None:
    """Views move down to their first use and joins up, or they would end a region early."""
    moved: set[Node] = set()

    def gather(user: Node) -> None:
        for view in user.all_input_nodes:
            if nodes.calls(view, *_VIEWS) and view not in moved:
                moved.add(view)
                user.prepend(view)
                gather(view)

    for node in list(graph.nodes):
        if not nodes.calls(node, *_VIEWS):
            gather(node)
    for node in list(filter(_is_join, graph.nodes)):
        last = node.prev
        while node not in last.users:
            last = last.prev
        if _is_operation(last):
            last.append(node)


def _is_usable(node: Any) -> bool:
    fake = nodes.traced(node)
    return fake is not None and pointwise.can_run(fake.device, fake.dtype) and fake.dim() <= 6


def _is_join(node: Node) -> bool:
    if not nodes.calls(node, *JOINS) or not _is_usable(node):
        return False
    given, out = nodes.arguments_of(node), like(node)
    if node.target is aten.pad.default:
        is_known = all(isinstance(each, int) and each >= 0 for each in given["pad"])
        return is_known and given["mode"] != "constant" and _is_usable(given["self"])
    parts = given["tensors"]
    if len(parts) > _MOST_PARTS or not all(map(_is_usable, parts)):
        return False
    return all((like(x).dtype, like(x).dim()) == (out.dtype, out.dim()) for x in parts)


def _group_for(node: Node, candidates: list[_Group]) -> _Group | None:
    """The group that takes the node: a new one, or the open ones of its operands, merged."""
    if _is_join(node):
        for group in reversed(candidates):
            own = [each for each in node.all_input_nodes if each in group.members]
            if len(own) == 1 and nodes.same(like(own[0]).shape, group.shape):
                return group
        return _Group(None, is_open=False)
    if not _is_operation(node):
        return None
    axis = formulas.summed_axis(node)
    group = _Group(like(node if axis is None else node.args[0]).shape, axis)
    for other in candidates if axis is None else ():
        if _is_sum_of(group.shape, other) and len(other.members) < _MOST_OPERATIONS:
            return other
    for other in candidates:
        fits = nodes.same(other.shape, group.shape) and len({other.axis, group.axis} - {None}) < 2
        if fits and len(other.members) + len(group.members) < _MOST_OPERATIONS:
            group.members += other.members
            group.axis = other.axis if group.axis is None else group.axis
    # Only a region knows its shape from its other operands.
    is_lone_view = nodes.calls(node, *formulas.EXPANSIONS) and not group.members
    return None if is_lone_view else group


def _is_operation(node: Node) -> bool:
    if node.op != "call_function" or not _is_usable(node) or not like(node).dim():
        return False
    sizes = node.args[1] if nodes.calls(node, aten.expand.default) else ()
    operands = [each for each in node.all_input_nodes if each not in sizes]  # type: ignore[operator]
    is_near = all(_is_usable(x) and like(x).device == like(node).device for x in operands)
    return is_near and formulas.template_of(node) is not None


def _is_sum_of(shape: Any, group: _Group) -> bool:
    if group.axis is None:
        return False
    summed = list(group.shape)
    summed[group.axis] = 1
    return nodes.same(shape, summed)


def _replace(
    members: list[Node], axis: int | None, near: set[Node], shared: dict[str, Region]
) -> None:
    inside, last = set(members), members[-1]
    read = dict.fromkeys(x for each in members for x in each.all_input_nodes if x not in inside)
    inputs = sorted(read, key=lambda node: nodes.traced(node) is None)
    outputs = [each for each in members if not inside.issuperset(each.users)]
    own, copies = Graph(), dict[Node, Node]()
    for index, node in enumerate([*inputs, *members]):
        args, kwargs = map_arg((node.args, node.kwargs), copies.get)
        how: Any = (
            (node.op, node.target, args, kwargs) if node in inside else ("placeholder", f"v{index}")
        )
        copies[node] = own.create_node(*how, name=f"v{index}")  # type: ignore[misc]
        copies[node].meta["val"] = like(node)
    own.output(tuple(copies[each] for each in outputs))
    others = (user for x in outputs if last in x.users for user in x.users if user not in inside)
    region = Region(own, axis, shares_part=all(_only_copies(user, near) for user in others))
    constant = nodes.add_constant(last.graph, shared.setdefault(region.key, region), "region")
    fakes = tuple(map(like, outputs))
    call = nodes.add_call(last.next, run_region, constant, *inputs, like=fakes)
    for index, output in enumerate(outputs):
        result = nodes.add_call(call.next, operator.getitem, call, index, like=fakes[index])
        output.replace_all_uses_with(result, lambda user: user not in inside)
    for member in reversed(members):
        last.graph.erase_node(member)


def _only_copies(user: Node, near: set[Node]) -> bool:
    """Whether this use is soon over, and the same if its operand is a part of a larger tensor."""
    if nodes.calls(user, *_SLICES):
        return all(_only_copies(each, near) for each in user.users)
    return user in near and nodes.calls(user, aten.clone.default, aten.cat.default)
