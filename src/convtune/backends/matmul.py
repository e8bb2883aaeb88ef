"""A pointwise convolution as one cuBLAS product, on the library that PyTorch loads."""

import ctypes
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch

from convtune.backends.base import Algorithm, Declined, Limits, Plan, not_on_nvidia
from convtune.backends.kernels.bias import plan_with_bias
from convtune.decision import Config
from convtune.errors import LibraryError
from convtune.launch import driver
from convtune.launch.libraries import load_library
from convtune.launch.program import Argument, Call, Pointer, Slot, float_word
from convtune.layouts import MAX_ALIGNMENT
from convtune.problem import Problem, by_direction

# The numbers of library_types.h and cublas_api.h.
_DATA_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_NO_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1

_WORKSPACE_MIB = (32, 0)  # The first is what NVIDIA recommends for Hopper.

_handle_lock = threading.Lock()
_handles: dict[int, int] = {}


class _Matrix(NamedTuple):
    """Stored row by row, with `batch_step` elements from one to the next."""

    slot: Slot
    rows: int
    columns: int
    batch_step: int = 0
    transposed: bool = False

    @property
    def t(self) -> "_Matrix":
        return self._replace(transposed=True)


class Matmul(Algorithm):
    name = "matmul"

    def configs(self, problem: Problem, limits: Limits) -> Sequence[Config] | Declined:
        if declined := not_on_nvidia(problem):
            return declined
        is_pointwise = (
            math.prod(problem.weight[2:]) == 1 and problem.input[2:] == problem.output[2:]
        )
        is_plain = max(problem.stride) == 1 and not any(map(any, problem.padding))
        by_image = not problem.channels_innermost
        rules = {
            "needs one group of 1x1 filters, without stride or padding": (
                is_pointwise and is_plain and problem.groups == 1
            ),
            "needs channels-last, or one image, for the filter's gradient": (
                problem.direction != "backward_filter" or not by_image or problem.input[0] == 1
            ),
            "needs aligned tensors of under 2^31 elements": (
                min(problem.alignment) == MAX_ALIGNMENT
                and max(map(math.prod, problem.shapes)) < 2**31
            ),
        }
        broken = next((rule for rule, holds in rules.items() if not holds), None)
        return Declined(broken) if broken else [{"workspace_mib": size} for size in _WORKSPACE_MIB]

    def prepare(self, problem: Problem, config: Config, limits: Limits) -> Plan | Declined:
        if isinstance(configs := self.configs(problem, limits), Declined):
            return configs
        if config not in configs:
            return Declined(f"the configuration must be one of {configs}, got {dict(config)}")
        library, workspace = _library(), config["workspace_mib"] << 20
        handle = _handle(problem.device)
        calls = [
            Call(library.cublasSetStream_v2, [handle, Slot.STREAM]),
            Call(library.cublasSetWorkspace_v2, [handle, Slot.WORKSPACE, workspace]),
            Call(library.cublasGemmStridedBatchedEx, [handle, *_product(problem)]),
        ]
        return plan_with_bias(problem, calls, workspace, limits)


def _product(problem: Problem) -> list[Argument]:
    """cuBLAS stores by columns, so it is asked for the transposed product, right factor first."""
    filters, channels = problem.weight[:2]
    images, points = problem.input[0], math.prod(problem.input[2:])
    x_slot, w_slot, y_slot = by_direction(problem.direction, Slot.A, Slot.B, Slot.OUT)
    w = _Matrix(w_slot, filters, channels)
    if not problem.channels_innermost:
        x = _Matrix(x_slot, channels, points, channels * points)
        y = _Matrix(y_slot, filters, points, filters * points)
        products = {
            "forward": (w, x, y),
            "backward_input": (w.t, y, x),
            "backward_filter": (y, x.t, w),
        }
    else:
        x, y = _Matrix(x_slot, images * points, channels), _Matrix(y_slot, images * points, filters)
        products = {
            "forward": (x, w.t, y),
            "backward_input": (y, w, x),
            "backward_filter": (y.t, x, w),
        }
        images = 1
    left, right, out = products[problem.direction]
    dtype, double = _DATA_TYPES[problem.dtype], problem.dtype == torch.float64

    def described(matrix: _Matrix) -> list[Argument]:
        return [matrix.slot, dtype, matrix.columns, matrix.batch_step]

    summed = left.rows if left.transposed else left.columns
    compute = _COMPUTE_64F if double else _COMPUTE_TF32 if problem.tf32 else _COMPUTE_32F
    return [
        *(int(right.transposed), int(left.transposed), out.columns, out.rows, summed),
        *(Pointer([float_word(1.0, double)]), *described(right), *described(left)),
        *(Pointer([float_word(0.0, double)]), *described(out), images, compute, _DEFAULT_ALGORITHM),
    ]


def _library() -> ctypes.CDLL:
    return load_library("cublas", str(torch.version.cuda).partition(".")[0])


def _handle(device: torch.device) -> int:
    with _handle_lock:
        if device.index not in _handles:
            created = ctypes.c_void_p()
            with torch.cuda.device(device):
                driver.bind_context(device.index)
                status = _library().cublasCreate_v2(ctypes.byref(created))
                status = status or _library().cublasSetMathMode(
                    created, _NO_REDUCED_PRECISION_REDUCTION
                )
            if status:
                raise LibraryError(f"cuBLAS cannot be started: status {status}")
            _handles[device.index] = created.value or 0
        return _handles[device.index]
