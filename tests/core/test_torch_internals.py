"""PyTorch's private names are in two modules, and PyTorch still has each of them."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch
from support import SOURCE

from convtune.core import inductor_internals, torch_internals

INTERNALS = [Path(module.__file__) for module in (torch_internals, inductor_internals)]
# Private names that are reached through an object, where no import shows whose they are.
ON_OBJECTS = {"_schema", "_destroy", "_opoverload", "_overloadname", "_cdata", "_version", "_base"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """Each as a dotted path from `torch`, or as the bare attribute if its owner is not known."""
    nodes = list(ast.walk(ast.parse(source)))
    known, paths = {"aten": "torch.ops.aten"}, set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                known[alias.asname or alias.name] = prefix + alias.name
                paths.add(prefix + alias.name)
    for node in nodes:
        text = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Call) else ""
        text = re.sub(r"^(?:get|has|set)attr\(([\w.]+), '(\w+)'.*", r"\1.\2", text)
        if re.fullmatch(r"\w+(\.\w+)+", text):
            root, rest = text.split(".", 1)
            paths.add(f"{known.get(root, root)}.{rest}")
    found = {p for p in paths if p.startswith("torch.") and any(map(is_private, p.split(".")))}
    return found | ({node.attr for node in nodes if isinstance(node, ast.Attribute)} & ON_OBJECTS)


@pytest.mark.parametrize(
    "source",
    [
        "torch._C._is_tracing()",
        "from torch.utils._pytree import tree_leaves",
        "from torch.library import _del_library",
        "import torch.distributed as dist; dist.distributed_c10d._get_default_store()",
        "from torch.autograd import forward_ad; forward_ad._current_level",
        "getattr(torch.cuda, '_sleep', None)",
        "aten._to_copy.default",
        "node.target._schema",
    ],
)
def test_each_way_to_a_private_name_is_noticed(source):
    assert private_names(source)


def test_no_other_module_uses_a_private_name():
    others = [path for path in (SOURCE / "convtune").rglob("*.py") if path not in INTERNALS]

    assert {str(p): names for p in others if (names := private_names(p.read_text()))} == {}


def test_pytorch_has_every_private_name():
    names = private_names("".join(path.read_text() for path in INTERNALS)) - ON_OBJECTS
    names |= {"torch._C._cuda_synchronize", "torch._C._accelerator_synchronizeDevice"}
    # A build without CUDA lacks its functions, but still declares them.
    declared = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()

    def exists(name):
        if name.startswith("torch._C._cuda_") and torch.version.cuda is None:
            return f"def {name.removeprefix('torch._C.')}(" in declared
        parts = name.split(".")[1:]
        return functools.reduce(lambda at, part: getattr(at, part, None), parts, torch) is not None

    assert "torch._C._ForceDispatchKeyGuard" in names and not exists("torch._C._no_such_name")
    assert [name for name in sorted(names) if not exists(name)] == []
    assert torch_internals.schema_of(torch.ops.aten.relu.default).name == "aten::relu"
