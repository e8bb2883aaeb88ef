"""Builds protobuf messages from tables, in a private pool, so that no name can clash."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import any_pb2, descriptor_pool, duration_pb2, message_factory, timestamp_pb2
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)


class Field(NamedTuple):
    number: int
    name: str
    type: str  # A scalar type, or a message's or an enum's full name.
    oneof: str | None = None
    repeated: bool = False


class Enum(NamedTuple):
    names: tuple[str, ...]  # Numbered from 0.


Table = Mapping[str, Sequence[Field] | Enum]


def build(packages: Mapping[str, Table]) -> Callable[[str], Any]:
    """Returns a function from a message's full name to its class."""
    pool = descriptor_pool.DescriptorPool()
    imports = [module.DESCRIPTOR for module in (any_pb2, duration_pb2, timestamp_pb2)]
    for file in imports:
        pool.Add(FileDescriptorProto.FromString(file.serialized_pb))
    for package, table in packages.items():
        pool.Add(_file(package, table, [file.name for file in imports]))
    factories: Any = message_factory
    # GetMessageClass came with protobuf 4.22, and GetPrototype went with 6.
    make = (
        getattr(factories, "GetMessageClass", None) or factories.MessageFactory(pool).GetPrototype
    )
    return lambda name: make(pool.FindMessageTypeByName(name))


def _file(package: str, table: Table, imports: Sequence[str]) -> FileDescriptorProto:
    file = FileDescriptorProto(
        name=f"{package}/log.proto", package=package, syntax="proto3", dependency=imports
    )
    added: dict[str, DescriptorProto] = {}
    for path, fields in table.items():
        outer, _, name = path.rpartition(".")
        if isinstance(fields, Enum):
            enum = file.enum_type.add(name=name)
            for number, value in enumerate(fields.names):
                enum.value.add(name=value, number=number)
            continue
        added[path] = (added[outer].nested_type if outer else file.message_type).add(name=name)
        for field in fields:
            is_enum = isinstance(table.get(field.type.removeprefix(f"{package}.")), Enum)
            _add_field(added[path], field, is_enum)
    return file


def _add_field(message: DescriptorProto, field: Field, is_enum: bool) -> None:
    added = message.field.add(name=field.name, number=field.number)
    added.label = added.LABEL_REPEATED if field.repeated else added.LABEL_OPTIONAL
    if "." in field.type:
        added.type = added.TYPE_ENUM if is_enum else added.TYPE_MESSAGE
        added.type_name = f".{field.type}"
    else:
        added.type = FieldDescriptorProto.Type.Value(f"TYPE_{field.type.upper()}")
    if field.oneof is not None:
        if field.oneof not in (oneof.name for oneof in message.oneof_decl):
            message.oneof_decl.add(name=field.oneof)
        added.oneof_index = [oneof.name for oneof in message.oneof_decl].index(field.oneof)
