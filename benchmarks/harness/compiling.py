"""torch.compile in two parts: compiling, which many processes can do at once, and running."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import torch


class _Compiled(Exception):
    """Ends a call between the compiler and the first kernel."""


def compile_ahead(
    model: torch.nn.Module,
    call: Callable[[Callable], object],
    cache: Path,
    threads: int,
    compiler: str | Callable = "inductor",
) -> Callable:
    """Compiles forward and backward for `call(model)`, but runs neither.

    A run would time Triton's configurations, and fix cuDNN's plans, beside the other processes.
    Sides can share `cache`: convtune works beneath the compiled code, which is the same without it.
    """
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    inductor_config.compile_threads = threads
    autograd_config.force_non_lazy_backward_lowering = True
    inductor, held = torch._dynamo.lookup_backend(compiler), True

    def backend(graph: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Callable:
        code = inductor(graph, examples)

        def run(*arguments: torch.Tensor) -> object:
            if held:
                raise _Compiled
            return code(*arguments)

        return run

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with contextlib.suppress(_Compiled):
        call(compiled)
    held = False
    return compiled
