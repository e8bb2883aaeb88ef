"""The part of XLA's present autotuning messages that convtune reads. It never writes them.

Small messages of other packages are restated here, and a map as the list that it is on the wire.
"""

import functools
from typing import Any, NamedTuple

from convtune.log.descriptors import Enum, Field, Table, build

_XLA: Table = {
    "FailureKind": Enum(("UNKNOWN", "REDZONE_MODIFIED", "WRONG_RESULT", "DISQUALIFIED")),
    "MathType": Enum(("DEFAULT_MATH", "TENSOR_OP_MATH")),
    "Unread": [],
    "Size": [Field(1, "value", "uint64")],
    "Knob": [Field(1, "key", "int64"), Field(2, "value", "int64")],
    "ConvKey": [Field(1, "algorithm", "int64"), Field(2, "tensor_ops_enabled", "bool")],
    "GemmKey": [Field(1, "algorithm", "int64"), Field(2, "autotune_workspace_size", "int64")],
    "CudaConvPlanKey": [Field(1, "exec_plan_id", "string")],
    "BackendConfigKey": [Field(1, "name", "string")],
    "AlgorithmProto": [
        Field(1, "algo_id", "int64"),
        Field(2, "math_type", "xla.MathType"),
        Field(4, "tuning_knobs", "xla.Knob", repeated=True),
        Field(6, "workspace_size", "xla.Size"),
    ],
    "FailureResult": [
        Field(1, "kind", "xla.FailureKind"),
        Field(2, "msg", "string"),
        Field(11, "reference_conv", "xla.ConvKey", oneof="key"),
        Field(12, "reference_gemm", "xla.GemmKey", oneof="key"),
        Field(15, "reference_algorithm", "xla.AlgorithmProto", oneof="key"),
    ],
    "AutotuneResult": [
        Field(5, "conv", "xla.ConvKey", oneof="key"),
        Field(6, "gemm", "xla.GemmKey", oneof="key"),
        Field(15, "cuda_conv_plan", "xla.CudaConvPlanKey", oneof="key"),
        Field(16, "algorithm", "xla.AlgorithmProto", oneof="key"),
        Field(17, "triton", "xla.Unread", oneof="key"),
        Field(18, "custom_kernel_fusion", "xla.Unread", oneof="key"),
        Field(19, "other", "xla.BackendConfigKey", oneof="key"),
        Field(7, "failure", "xla.FailureResult"),
        Field(8, "scratch_bytes", "int64"),
        Field(9, "run_time", "google.protobuf.Duration"),
    ],
    "CudnnVersion": [
        Field(1, "major", "int32"),
        Field(2, "minor", "int32"),
        Field(3, "patch", "int32"),
        Field(4, "major_version", "int32"),
        Field(5, "minor_version", "int32"),
        Field(6, "patch_version", "int32"),
    ],
    "ComputeCapability": [
        Field(1, "major", "int32"),
        Field(2, "minor", "int32"),
        Field(3, "major_version", "int32"),
        Field(4, "minor_version", "int32"),
    ],
    "AutotuningLog": [
        Field(1, "instr", "google.protobuf.Any"),
        Field(2, "results", "xla.AutotuneResult", repeated=True),
        Field(3, "cudnn_version", "xla.CudnnVersion"),
        Field(4, "compute_capability", "xla.ComputeCapability"),
        Field(5, "device_pci_bus_id", "string"),
        Field(6, "blas_version", "string"),
        Field(7, "fusion_name", "string"),
        Field(8, "fusion_count", "int64"),
        Field(9, "selected_backend", "string"),
    ],
    "AutotuningLogs": [Field(1, "logs", "xla.AutotuningLog", repeated=True)],
    "Entry": [
        Field(1, "device", "string"),
        Field(2, "hlo", "string"),
        Field(3, "result", "xla.AutotuneResult"),
    ],
    "AutotuneResults": [
        Field(1, "version", "int32"),
        Field(4, "results", "xla.Entry", repeated=True),
    ],
}


class Messages(NamedTuple):
    AutotuningLog: Any
    AutotuningLogs: Any
    AutotuneResults: Any


@functools.cache
def messages() -> Messages:
    find = build({"xla": _XLA})
    return Messages(*(find(f"xla.{name}") for name in Messages._fields))
