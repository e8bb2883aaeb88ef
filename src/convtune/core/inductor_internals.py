"""The private names of torch.compile. They are apart, as they are slow to import."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch._inductor.compile_fx
import torch._inductor.config
import torch._inductor.custom_graph_pass
import torch._inductor.decomposition
import torch._inductor.exc
import torch._inductor.inductor_prims
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

CustomGraphPass = torch._inductor.custom_graph_pass.CustomGraphPass
hash_of_files = torch._inductor.custom_graph_pass.get_hash_for_files
POOL_WITH_OFFSETS = torch.ops.prims._low_memory_max_pool_with_offsets.default
OFFSETS_TO_INDICES = torch.ops.prims._low_memory_max_pool_offsets_to_indices.default

# At an unknown operator, PyTorch 2.11 spells out its operands for a log, and all that they depend
# on back to Inductor's own kernels. Along a chain of convtune's calls, that takes exponential time.
for _message in (
    torch._inductor.exc.MissingOperatorWithDecomp,
    torch._inductor.exc.MissingOperatorWithoutDecomp,
):
    _message.operator_str = staticmethod(lambda target, *_: f"  target: {target}")  # type: ignore[method-assign, assignment]


def config_for(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    config: dict[str, Any] = torch._TorchCompileInductorWrapper(mode, options, None).config
    return config


def setting(config: Mapping[str, Any], name: str) -> Any:
    return config.get(name, getattr(torch._inductor.config, name))


def compile(model: GraphModule, inputs: Sequence[Any], config: dict[str, Any]) -> Any:
    return torch._inductor.compile_fx.compile_fx(model, inputs, config_patches=config)


def require_strides(node: Node) -> None:
    """Or Inductor would take itself to be free to choose those of the operator's arguments."""
    node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
