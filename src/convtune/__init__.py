"""Finds, checks and remembers the fastest way to run each convolution on this device."""

import importlib
from typing import TYPE_CHECKING, Any

from convtune.core import import_hooks
from convtune.core.errors import (
    CannotOptimize,
    ConvtuneError,
    ConvtuneWarning,
    InvalidProblem,
    InvalidSetting,
    InvalidWorkload,
    NoAlgorithmWorked,
    NotTuned,
    Unsupported,
)
from convtune.version import __version__

if TYPE_CHECKING:
    from convtune.api import (
        algorithms,
        finish_tuning,
        profile,
        register,
        stats,
        tune,
        unregister,
    )
    from convtune.comparison.function import compare
    from convtune.core.decision import Decision, Trial
    from convtune.core.fusion import Epilogue, Prologue, Reductions
    from convtune.core.problem import Problem
    from convtune.functional import conv, conv_transpose, fused_conv
    from convtune.integrations.torch.freezing.module import optimize
    from convtune.integrations.torch.hooks import disable, enable, enabled, is_enabled
    from convtune.log.reader import read_log
    from convtune.log.values import InvalidLog, LogRecord, LogResult
    from convtune.tensorflow_style import fused_conv2d_bias_activation

# Imported on first use, so that the command line can answer without loading PyTorch.
_HOMES = {
    "comparison.function": ("compare",),
    "core.decision": ("Decision", "Trial"),
    "core.fusion": ("Epilogue", "Prologue", "Reductions"),
    "functional": ("conv", "conv_transpose", "fused_conv"),
    "integrations.torch.freezing.module": ("optimize",),
    "integrations.torch.hooks": ("disable", "enable", "enabled", "is_enabled"),
    "log.reader": ("read_log",),
    "log.values": ("InvalidLog", "LogRecord", "LogResult"),
    "core.problem": ("Problem",),
    "api": (
        "algorithms",
        "finish_tuning",
        "profile",
        "register",
        "stats",
        "tune",
        "unregister",
    ),
    "tensorflow_style": ("fused_conv2d_bias_activation",),
}

__all__ = [
    "CannotOptimize",
    "ConvtuneError",
    "ConvtuneWarning",
    "Decision",
    "Epilogue",
    "InvalidLog",
    "InvalidProblem",
    "InvalidSetting",
    "InvalidWorkload",
    "LogRecord",
    "LogResult",
    "NoAlgorithmWorked",
    "NotTuned",
    "Problem",
    "Prologue",
    "Reductions",
    "Trial",
    "Unsupported",
    "__version__",
    "algorithms",
    "compare",
    "conv",
    "conv_transpose",
    "disable",
    "enable",
    "enabled",
    "finish_tuning",
    "fused_conv",
    "fused_conv2d_bias_activation",
    "is_enabled",
    "optimize",
    "profile",
    "read_log",
    "register",
    "stats",
    "tune",
    "unregister",
]


def __getattr__(name: str) -> Any:
    if name in ("jax", "rewriter"):  # Not in __all__, so that import * needs no JAX.
        return importlib.import_module(f"convtune.{name}")
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"convtune.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'convtune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# An exported graph names convtune's operators, so they must exist by the time that one is read.
import_hooks.import_before_archives_load("convtune.integrations.torch.operators")
