"""Compiles the first calls' kernels in the background, while Inductor is at work."""

import contextlib
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from convtune.core import reentrancy
from convtune.integrations.torch import dispatch, operators
from convtune.integrations.torch.channelwise import ChannelwiseCall
from convtune.integrations.torch.graph import nodes
from convtune.runtime.autotuner import Autotuner


def start_compiling(graph: Graph) -> None:
    """For a graph that calls convtune's operators. Its order is that of the first calls."""
    with reentrancy.apart():
        for node in graph.nodes:
            with contextlib.suppress(Exception):  # The call will meet it again, and report it.
                _announce(_call_of(node))


def _announce(call: Any) -> None:
    settings = dispatch.settings_in_force()
    if isinstance(call, ChannelwiseCall):
        Autotuner.of(call.inputs[0].device, settings).expect_kernels(call.sources())
    elif hasattr(call, "info") and (info := call.info()).algorithm is None:
        for task in filter(None, info.tasks):
            Autotuner.of(task.problem.device, settings).expect(task.problem)


def _call_of(node: Node) -> Any:
    """With tensors that have no data. None if a size is symbolic."""
    kind = operators.CALL_CLASSES.get(node.target)
    if kind is None or not all(_is_static(each.meta["val"]) for each in node.all_input_nodes):
        return None
    arguments, keywords = map_arg((node.args, node.kwargs), lambda each: _value(each.meta["val"]))
    return kind(*arguments, **keywords)


def _is_static(fake: Any) -> bool:
    if isinstance(fake, torch.Tensor):
        return nodes.is_static([*fake.shape, *fake.stride(), fake.storage_offset()])
    return isinstance(fake, int | torch.SymInt) and nodes.is_static([fake])


class _WithoutData(torch.Tensor):
    """Unlike a fake tensor it has an address, which is as far from aligned as the real one's."""

    device: Any = None
    offset_bytes = 0

    def data_ptr(self) -> int:
        return self.offset_bytes


def _value(fake: Any) -> Any:
    if not isinstance(fake, torch.Tensor):
        return int(fake)
    shape, strides = [*map(int, fake.shape)], [*map(int, fake.stride())]
    meta = torch.empty_strided(shape, strides, dtype=fake.dtype, device="meta")
    tensor = meta.as_subclass(_WithoutData)
    tensor.device = fake.device
    tensor.offset_bytes = int(fake.storage_offset()) * fake.dtype.itemsize
    return tensor
