"""Has a module imported in time for torch.export.load, without importing PyTorch for it."""

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

# torch.export.load and aoti_load_package import it when they are called. The import of torch itself
# would be too early: one of convtune's own modules may be in the middle of it, half defined.
_ARCHIVES = "torch.export.pt2_archive"


def import_before_archives_load(module: str) -> None:
    """At once if PyTorch is loaded, and otherwise when PyTorch imports its reader of .pt2 files."""
    if sys.modules.get("torch"):
        importlib.import_module(module)
    else:
        sys.meta_path.insert(0, _ArchivesFinder(module))


@dataclass(frozen=True)
class _ArchivesFinder:
    module: str

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _ARCHIVES else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            # Not here: a finder holds the lock that every other thread's import needs.
            def execute_and_import(archives: ModuleType) -> None:
                execute(archives)
                importlib.import_module(self.module)

            spec.loader.exec_module = execute_and_import  # type: ignore[method-assign, assignment]
        return spec
