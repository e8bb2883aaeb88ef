"""The stretch of a program whose convolutions are convtune's, and the settings that hold in it.

JAX includes the scope in the keys of its caches, so a jitted function is traced once inside and
once outside, and neither trace is ever taken for the other.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from convtune.settings import Settings

P = ParamSpec("P")
T = TypeVar("T")

scope = jax.make_user_context(default_value=None)  # Its value is Settings, or None outside.


def scoped(settings: Settings | None, function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def inside(*arguments: P.args, **keywords: P.kwargs) -> T:
        with scope(settings):
            return function(*arguments, **keywords)

    return inside


def carry_into_rules(custom: Any, *rules: str) -> None:
    """JAX calls a custom derivative's rules later, when the function may have left the scope."""
    original = custom.__call__

    @functools.wraps(original)
    def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (settings := scope.value) is not None:
            fields, self = vars(self), object.__new__(type(self))  # The user's stays as it is.
            vars(self).update(fields)
            for name in rules:
                if (rule := getattr(self, name)) is not None:
                    setattr(self, name, scoped(settings, rule))
        return original(self, *arguments, **keywords)

    custom.__call__ = call
