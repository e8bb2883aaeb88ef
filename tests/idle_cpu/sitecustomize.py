"""conftest.py has the tests' subprocesses start with this, so that their CPU seems idle too."""

import gc
import sys
from types import ModuleType

IDLE = ModuleType("convtune.tuning.cpu_waits")
IDLE.read = lambda all_threads: None
IDLE.seconds_between = lambda before, after: 0.0


def freeze_once_torch_is_imported(*_):
    """Or a quarter of a short program's time goes to taking PyTorch's modules apart at its exit."""
    spec = getattr(sys.modules.get("torch"), "__spec__", None)
    if spec and not getattr(spec, "_initializing", False):
        gc.callbacks.remove(freeze_once_torch_is_imported)
        gc.freeze()


if __name__ == "sitecustomize":
    gc.callbacks.append(freeze_once_torch_is_imported)
    sys.modules[IDLE.__name__] = IDLE
