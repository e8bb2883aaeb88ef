"""The two operators in Python: every call that the native launcher does not answer itself.

On first sight PyTorch's own kernel runs. It rejects bad arguments in its own words, and shows
which strides the results must have, so convtune needs no copy of either set of rules.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from convtune import torch_flags
from convtune.backends import stock
from convtune.integrations.torch import problems
from convtune.integrations.torch.problems import Task, Window
from convtune.integrations.torch.routes import MOST_ROUTES, Route, Sketch, Tensors, describe
from convtune.layouts import channel_sums
from convtune.recent import Recent
from convtune.runtime import decisions, state
from convtune.runtime.budget import Budget
from convtune.tuning.trial import is_out_of_memory

_routes = Recent[tuple[object, ...], Route](MOST_ROUTES)
# For layers whose sizes keep changing: their budget, and the hashes of calls seen once.
_changing = Recent[tuple[object, ...], Budget](MOST_ROUTES)
_seen_once = Recent[int, bool](4 * MOST_ROUTES)
for table in (_routes, _changing, _seen_once):
    state.on_change(table.clear)


def convolution(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: Any
) -> tuple[torch.Tensor, Route | None]:
    """The result, and the route if it holds for later calls too."""
    operands, window = (input, weight, bias), Window(*geometry)

    def by_pytorch() -> tuple[torch.Tensor]:
        with _as_deterministic_as_asked():
            return (stock.convolution(*operands, *window),)

    tasks = [problems.forward_task(window, bias is not None)]
    route, answer = _find_route(operands, weight, window, (), tasks, by_pytorch)
    if route is None or (job := route.jobs[0]) is None:
        return (answer or by_pytorch())[0], route

    def by_route() -> Tensors:
        arranged = route.arrange(operands)
        return (job.run(arranged, arranged[2]).out,)

    return _within_memory(by_route, by_pytorch)[0], route


def convolution_backward(
    grad_output: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias_sizes: Sequence[int] | None,
    *rest: Any,
) -> tuple[Tensors, Route | None]:
    operands, window, wanted = (grad_output, input, weight), Window(*rest[:-1]), rest[-1]

    def by_pytorch(gradient: torch.Tensor = grad_output, mask: Sequence[bool] = wanted) -> Tensors:
        with _as_deterministic_as_asked():
            return stock.convolution_backward(gradient, input, weight, bias_sizes, *window, mask)

    tasks = problems.backward_tasks(window, wanted)
    extras = (*wanted, *(bias_sizes or ()))
    route, answer = _find_route(operands, weight, window, extras, tasks, by_pytorch)
    if route is None or not any(route.jobs):
        return answer or by_pytorch(), route

    def by_route() -> Tensors:
        arranged = route.arrange(operands)
        for_input, for_weight = route.jobs
        left = [wanted[0] and not for_input, *(each and not for_weight for each in wanted[1:])]
        results = list(by_pytorch(arranged[0], left)) if any(left) else [None, None, None]
        if for_input:
            results[0] = for_input.run(arranged, None).out
        if for_weight:
            sums = grad_output.new_empty(grad_output.shape[1]) if for_weight.task.bias else None
            results[1:] = for_weight.run(arranged, sums)[2:4]
            if wanted[2] and sums is None:
                results[2] = channel_sums(arranged[0])
        return results

    return _within_memory(by_route, by_pytorch), route


def _within_memory(by_route: Callable[[], Tensors], by_pytorch: Callable[[], Tensors]) -> Tensors:
    """PyTorch's own call, with none of the route's tensors left, may still fit."""
    try:
        return by_route()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return by_pytorch()


def _as_deterministic_as_asked() -> contextlib.AbstractContextManager[None]:
    settings = state.enabled_settings()
    is_asked = settings is not None and settings.deterministic and settings.mode != "off"
    return torch_flags.deterministic_cudnn() if is_asked else contextlib.nullcontext()


def _find_route(
    operands: Tensors,
    weight: torch.Tensor,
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
    layer = (
        describe(weight),
        *(tuple(part) if isinstance(part, list) else part for part in window),
        *torch_flags.snapshot(),
        extras,
    )
    signature = (layer, *map(describe, operands))
    route = _routes.get(signature)
    if route is not None and route.is_current:
        return route, ()
    results: Tensors = ()
    sketch = route.sketch if route else None
    if sketch is None:
        results = by_pytorch()
        if _is_passed_over(layer, signature) or torch_flags.is_capturing(operands[0].device):
            return None, results
        sketch = Sketch.of(operands, window, tasks, results)
        if sketch.parts:
            results = ()  # Tuning needs the memory.
    route = sketch.route(settings)
    if settings is not state.enabled_settings():  # Another thread changed them meanwhile.
        return None, results
    if budget := next((each.budget for each in route.served if each.budget), None):
        _changing.put(layer, budget)
    return _routes.put(signature, route), results


def _is_passed_over(layer: tuple[object, ...], signature: tuple[object, ...]) -> bool:
    """In a stream of new sizes, even making a Problem of each would show in the run time."""
    budget = _changing.get(layer)
    if budget is None or budget.has_plenty or _seen_once.get(mark := hash(signature)):
        return False
    return _seen_once.put(mark, True)
