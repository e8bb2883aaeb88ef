"""Compiling apart from running, since many processes can compile at once."""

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
    compiler: Callable | None = None,
) -> Callable:
    """Compiles forward and backward for `call(model)`, but runs neither.

    A run would time Triton's configurations, and fix cuDNN's plans, beside the other processes.
    Sides can share `cache`, as convtune's pass is part of its keys.
    """
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    inductor_config.compile_threads = threads
    autograd_config.force_non_lazy_backward_lowering = True
    # Plain torch.compile calls this wrapper, and that is where enable() adds its pass.
    inductor, held = compiler or torch._TorchCompileInductorWrapper(None, None, None), True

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


def compile_kernels(problem: object, settings: object, may_be_shipped: bool) -> object:
    """Starts on those that tuning the problem will need. The result has a `wait` method."""
    from convtune.runtime.autotuner import Autotuner
    from convtune.tuning import precompile

    autotuner = Autotuner.of(problem.device, settings)
    if may_be_shipped:
        return autotuner.expect(problem)
    return precompile.for_search(problem, autotuner.limits)
