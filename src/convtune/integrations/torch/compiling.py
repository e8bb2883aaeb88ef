"""Under enable(), plain torch.compile runs the graph pass too."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from convtune.core import torch_internals

is_enabled = False  # Compiled code is guarded by it.


def follow(enabled: bool) -> None:
    global is_enabled
    is_enabled = enabled
    if enabled:
        _install()


@functools.cache
def _install() -> None:
    torch_internals.wrap_inductor_backend(_compile)


def _compile(original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
    # Not before, as they take seconds to import.
    from convtune.core import inductor_internals
    from convtune.integrations.torch.graph import inductor

    inductor_internals.recompile_on_change(__name__, "is_enabled")
    if is_enabled:
        backend = copy.copy(backend)
        backend.config = inductor.with_pass(backend.config, always=False)
    return original(backend, *args, **kwargs)
