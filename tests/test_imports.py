"""Imports point one way, and the first one is light."""

import ast
import graphlib

from support import SOURCE, run_python

import convtune

# Each may import from those after it.
LAYERS = [
    "__main__",
    "cli",
    "bench",
    "__init__",
    "comparison",
    "report",
    "jax",
    "tensorflow_style",
    "functional",
    "integrations",
    "formats",
    "rewriter",
    "api",
    "runtime",
    "distributed",
    "log",
    "store",
    "tuning",
    "backends",
    "launch",
    "core",
    "version",
]

MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (SOURCE / "convtune").rglob("*.py")
}


def imports_of(module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield from [each for each in (name, node.module) if each in MODULES][:1]


def depth(module):
    layer = [*module.split("."), "__init__"][1]
    assert layer in LAYERS, f"{layer} needs a place in LAYERS"
    return LAYERS.index(layer)


def test_imports_point_one_way():
    edges = [(module, other) for module in MODULES for other in imports_of(module)]

    assert ("convtune.runtime.search", "convtune.tuning.search") in edges
    assert [(module, other) for module, other in edges if depth(module) > depth(other)] == []


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({module: set(imports_of(module)) for module in MODULES}).prepare()


def test_importing_starts_neither_jax_nor_cuda(tmp_path):
    (tmp_path / "jax.py").write_text("raise SystemExit('JAX was imported')")
    run_python(f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import convtune
assert "torch" not in sys.modules
import torch
torch.cuda._lazy_init = torch.cuda.init = lambda: sys.exit("CUDA was started")
from convtune import *
assert not torch.cuda.is_initialized() and "torch._dynamo" not in sys.modules
""")


def test_after_pytorch_the_import_defines_the_operators():
    """For the other order, see the exported graph in test_deployment.py."""
    run_python("""
import sys, torch, convtune
assert torch.ops.convtune.fused_conv_inference and "torch._dynamo" not in sys.modules
""")


def test_submodules_load_on_first_use_and_a_missing_extra_is_named():
    done = run_python("""
import sys
import convtune
assert convtune.rewriter.rewrite and not {"jax", "torch"} & sys.modules.keys()
sys.modules["jax"] = None
try:
    convtune.jax
except ImportError as error:
    print(error)
""")

    assert "pip install '.[jax]'" in done.stdout


def test_every_public_name_exists():
    assert [name for name in convtune.__all__ if not hasattr(convtune, name)] == []
    assert not hasattr(convtune, "convolve")
