"""The two operators in Python: every call that the native launcher does not answer itself.

On first sight PyTorch's own kernel runs. It rejects bad arguments in its own words, and shows
which strides the results must have, so convtune needs no copy of either set of rules.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from convtune import torch_flags
from convtune.backends import stock
from convtune.integrations.torch import problems
from convtune.integrations.torch.problems import Task, Window
from convtune.integrations.torch.routes import Route, Sketch, Tensors, describe
from convtune.layouts import channel_sums
from convtune.runtime import decisions, state

_MOST_ROUTES = 1 << 14
_routes: dict[tuple[object, ...], Route] = {}
state.on_change(_routes.clear)


def convolution(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: Any
) -> tuple[torch.Tensor, Route | None]:
    """The result, and the route if it holds for later calls too."""
    operands, window = (input, weight, bias), Window(*geometry)

    def by_pytorch() -> tuple[torch.Tensor]:
        return (stock.convolution(*operands, *window),)

    tasks = [problems.forward_task(window, bias is not None)]
    route, answer = _find_route(operands, window, (), tasks, by_pytorch)
    if route is None or (job := route.jobs[0]) is None:
        return (answer or by_pytorch())[0], route
    arranged = route.arrange(operands)
    return job.run(arranged, arranged[2]).out, route


def convolution_backward(
    grad_output: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias_sizes: Sequence[int] | None,
    *rest: Any,
) -> tuple[Tensors, Route | None]:
    operands, window, wanted = (grad_output, input, weight), Window(*rest[:-1]), rest[-1]

    def by_pytorch(gradient: torch.Tensor = grad_output, mask: Sequence[bool] = wanted) -> Tensors:
        return stock.convolution_backward(gradient, input, weight, bias_sizes, *window, mask)

    tasks = problems.backward_tasks(window, wanted)
    extras = (*wanted, *(bias_sizes or ()))
    route, answer = _find_route(operands, window, extras, tasks, by_pytorch)
    if route is None or not any(route.jobs):
        return answer or by_pytorch(), route

    arranged = route.arrange(operands)
    for_input, for_weight = route.jobs
    left = [wanted[0] and not for_input, wanted[1] and not for_weight, wanted[2] and not for_weight]
    results = list(by_pytorch(arranged[0], left)) if any(left) else [None, None, None]
    if for_input:
        results[0] = for_input.run(arranged, None).out
    if for_weight:
        sums = grad_output.new_empty(grad_output.shape[1]) if for_weight.task.bias else None
        results[1:] = for_weight.run(arranged, sums)[2:4]
        if wanted[2] and sums is None:
            results[2] = channel_sums(arranged[0])
    return results, route


def _find_route(
    operands: Tensors,
    window: Window,
    extras: tuple[object, ...],
    tasks: Sequence[Task | None],
    by_pytorch: Callable[[], Tensors],
) -> tuple[Route | None, Tensors]:
    """The route, and PyTorch's results if they had to be computed and can serve as the answer."""
    settings = state.enabled_settings()
    if settings is None or settings.mode == "off" or decisions.is_inside_convtune():
        return None, ()
    if torch._C._is_tracing():  # A trace would record the winner's steps, for these shapes only.
        return None, ()
    signature = (
        *map(describe, operands),
        *(tuple(part) if isinstance(part, list) else part for part in window),
        *torch_flags.snapshot(),
        extras,
    )
    if (route := _routes.get(signature)) is not None:
        return route, ()
    results = by_pytorch()
    if torch_flags.is_capturing(operands[0].device):
        return None, results
    sketch = Sketch.of(operands, window, tasks, results)
    if sketch.parts:
        results = ()  # Tuning needs the memory.
    route = sketch.route(settings)
    if settings is not state.enabled_settings():  # Another thread changed them meanwhile.
        return None, results
    if len(_routes) >= _MOST_ROUTES:
        _routes.clear()
    _routes[signature] = route
    return route, results
