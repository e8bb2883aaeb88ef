"""Under enable() and while recording, plain torch.compile runs the graph pass too."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from convtune.core import torch_internals
from convtune.runtime import state


@functools.cache
def install(is_enabled: Callable[[], bool]) -> None:
    """For good: code that was compiled with convtune off must not serve once it is on again."""

    def has_pass() -> bool:
        return is_enabled() or bool(state.call_observers)

    def compile(original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
        had_pass = has_pass()
        torch_internals.guard_compiled_code(lambda: has_pass() == had_pass, "convtune.enable")
        if had_pass:
            from convtune.integrations.torch.graph import inductor  # It takes seconds to import.

            backend = copy.copy(backend)
            backend.config = inductor.with_pass(backend.config, always=False)
        return original(backend, *args, **kwargs)

    torch_internals.wrap_inductor_backend(compile)
