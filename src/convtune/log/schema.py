"""The log's messages, in a pool of their own: TensorFlow puts the same names in the default one.

Fields may be added to convtune's messages. None is ever renumbered, retyped or reused.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import any_pb2, descriptor_pool, duration_pb2, message_factory, timestamp_pb2
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)

FORMAT = 1  # Rises only for a change that an older reader would misread.


class _Field(NamedTuple):
    number: int
    name: str
    type: str  # A scalar type, or a message's full name.
    oneof: str | None = None
    repeated: bool = False


_TENSORFLOW = {
    "CudnnVersion": [
        _Field(1, "major", "int32"),
        _Field(2, "minor", "int32"),
        _Field(3, "patch", "int32"),
    ],
    "ComputeCapability": [_Field(1, "major", "int32"), _Field(2, "minor", "int32")],
    "AutotuneResult": [
        _Field(3, "success", "tensorflow.AutotuneResult.SuccessResult", oneof="result"),
        _Field(4, "error_string", "string", oneof="result"),
        _Field(5, "conv", "tensorflow.AutotuneResult.ConvKey", oneof="key"),
        _Field(6, "reference_conv", "tensorflow.AutotuneResult.ConvKey", oneof="checker_failure"),
    ],
    "AutotuneResult.SuccessResult": [
        _Field(1, "scratch_bytes", "int64"),
        _Field(2, "run_time", "google.protobuf.Duration"),
    ],
    "AutotuneResult.ConvKey": [
        _Field(1, "algorithm", "int64"),
        _Field(2, "tensor_ops_enabled", "bool"),
    ],
    "AutotuningLog": [
        _Field(1, "instr", "google.protobuf.Any"),
        _Field(2, "results", "tensorflow.AutotuneResult", repeated=True),
        _Field(3, "cudnn_version", "tensorflow.CudnnVersion"),
        _Field(4, "compute_capability", "tensorflow.ComputeCapability"),
    ],
}

# What gains keys from release to release is JSON, spelled as in the store.
_CONVTUNE = {
    "Tuning": [
        _Field(1, "format", "int32"),
        _Field(2, "time", "google.protobuf.Timestamp"),
        _Field(3, "problem_json", "string"),
        _Field(4, "environment_json", "string"),
        _Field(5, "limits_json", "string"),
        _Field(6, "effort", "string"),
        _Field(7, "tuning_seconds", "double"),
        _Field(8, "trials", "convtune.Trial", repeated=True),
        _Field(9, "best", "int32", oneof="has_best"),
        _Field(10, "best_no_workspace", "int32", oneof="has_best_no_workspace"),
    ],
    "Trial": [
        _Field(1, "algorithm", "string"),
        _Field(2, "config_json", "string"),
        _Field(3, "host_seconds", "double"),
        _Field(4, "workspace_bytes", "int64"),
        _Field(5, "error", "double", oneof="has_error"),
        _Field(6, "failure_kind", "string"),
    ],
}


class Messages(NamedTuple):
    AutotuningLog: Any
    Tuning: Any


@functools.cache
def messages() -> Messages:
    pool = descriptor_pool.DescriptorPool()
    imports = [module.DESCRIPTOR for module in (any_pb2, duration_pb2, timestamp_pb2)]
    for file in imports:
        pool.Add(FileDescriptorProto.FromString(file.serialized_pb))
    for package, table in (("tensorflow", _TENSORFLOW), ("convtune", _CONVTUNE)):
        pool.Add(_file(package, table, [file.name for file in imports]))
    factories: Any = message_factory
    # GetMessageClass came with protobuf 4.22, and GetPrototype went with 6.
    build = (
        getattr(factories, "GetMessageClass", None) or factories.MessageFactory(pool).GetPrototype
    )
    names = ("tensorflow.AutotuningLog", "convtune.Tuning")
    return Messages(*(build(pool.FindMessageTypeByName(name)) for name in names))


def _file(
    package: str, table: Mapping[str, Sequence[_Field]], imports: Sequence[str]
) -> FileDescriptorProto:
    file = FileDescriptorProto(
        name=f"{package}/log.proto", package=package, syntax="proto3", dependency=imports
    )
    added: dict[str, DescriptorProto] = {}
    for path, fields in table.items():
        outer, _, name = path.rpartition(".")
        added[path] = (added[outer].nested_type if outer else file.message_type).add(name=name)
        for field in fields:
            _add_field(added[path], field)
    return file


def _add_field(message: DescriptorProto, field: _Field) -> None:
    added = message.field.add(name=field.name, number=field.number)
    added.label = added.LABEL_REPEATED if field.repeated else added.LABEL_OPTIONAL
    if "." in field.type:
        added.type, added.type_name = added.TYPE_MESSAGE, f".{field.type}"
    else:
        added.type = FieldDescriptorProto.Type.Value(f"TYPE_{field.type.upper()}")
    if field.oneof is not None:
        if field.oneof not in (oneof.name for oneof in message.oneof_decl):
            message.oneof_decl.add(name=field.oneof)
        added.oneof_index = [oneof.name for oneof in message.oneof_decl].index(field.oneof)
