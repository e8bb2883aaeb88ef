"""Descriptors of cuDNN's backend interface. The numbers are those of cudnn_graph.h."""

import ctypes
import enum
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convtune.backends.cudnn.library import checked, library
from convtune.launch import device_waits


class Kind(enum.IntEnum):
    POINTWISE = 0
    CONVOLUTION = 1
    ENGINE = 2
    ENGINE_CONFIG = 3
    HEURISTICS = 4
    PLAN = 5
    KNOB_CHOICE = 7
    KNOB_INFO = 8
    FORWARD = 10
    BACKWARD_FILTER = 11
    BACKWARD_DATA = 12
    STEP = 13  # A pointwise operation.
    GRAPH = 15
    VARIANT_PACK = 16
    TENSOR = 17


class Type(enum.IntEnum):
    HANDLE = 0
    DATA_TYPE = 1
    BOOLEAN = 2
    INT64 = 3
    FLOAT = 4
    DOUBLE = 5
    POINTER = 6
    CONVOLUTION_MODE = 7
    HEURISTIC_MODE = 8
    KNOB_TYPE = 9
    NAN_PROPAGATION = 10
    NUMERICAL_NOTE = 11
    POINTWISE_MODE = 14
    DESCRIPTOR = 15
    BEHAVIOR_NOTE = 19


_C_TYPES: Mapping[Type, Any] = {
    Type.HANDLE: ctypes.c_void_p,
    Type.BOOLEAN: ctypes.c_bool,
    Type.INT64: ctypes.c_int64,
    Type.FLOAT: ctypes.c_float,
    Type.DOUBLE: ctypes.c_double,
    Type.POINTER: ctypes.c_void_p,
    Type.DESCRIPTOR: ctypes.c_void_p,
}  # The others are C enums.


class Attribute(NamedTuple):
    number: int
    type: Type


POINTWISE_MODE = Attribute(0, Type.POINTWISE_MODE)
POINTWISE_MATH = Attribute(1, Type.DATA_TYPE)
POINTWISE_NAN = Attribute(2, Type.NAN_PROPAGATION)
POINTWISE_LOWER_SLOPE = Attribute(5, Type.DOUBLE)
POINTWISE_SWISH_BETA = Attribute(8, Type.DOUBLE)
CONVOLUTION_COMPUTE_TYPE = Attribute(100, Type.DATA_TYPE)
CONVOLUTION_MODE = Attribute(101, Type.CONVOLUTION_MODE)
CONVOLUTION_DILATIONS = Attribute(102, Type.INT64)
CONVOLUTION_STRIDES = Attribute(103, Type.INT64)
CONVOLUTION_HIGH_PADDING = Attribute(104, Type.INT64)
CONVOLUTION_LOW_PADDING = Attribute(105, Type.INT64)
CONVOLUTION_RANK = Attribute(106, Type.INT64)
HEURISTICS_MODE = Attribute(200, Type.HEURISTIC_MODE)
HEURISTICS_GRAPH = Attribute(201, Type.DESCRIPTOR)
HEURISTICS_RESULTS = Attribute(202, Type.DESCRIPTOR)
CONFIG_ENGINE = Attribute(300, Type.DESCRIPTOR)
CONFIG_KNOBS = Attribute(302, Type.DESCRIPTOR)
PLAN_HANDLE = Attribute(400, Type.HANDLE)
PLAN_CONFIG = Attribute(401, Type.DESCRIPTOR)
PLAN_WORKSPACE = Attribute(402, Type.INT64)
CHOICE_KNOB = Attribute(600, Type.KNOB_TYPE)
CHOICE_VALUE = Attribute(601, Type.INT64)
STEP_POINTWISE = Attribute(750, Type.DESCRIPTOR)
STEP_X = Attribute(751, Type.DESCRIPTOR)
STEP_OPERAND = Attribute(752, Type.DESCRIPTOR)
STEP_Y = Attribute(753, Type.DESCRIPTOR)
STEP_X_FACTOR, STEP_OPERAND_FACTOR = 754, 755  # Their type follows the problem's.
GRAPH_HANDLE = Attribute(800, Type.HANDLE)
GRAPH_OPERATIONS = Attribute(801, Type.DESCRIPTOR)
TENSOR_ALIGNMENT = Attribute(900, Type.INT64)
TENSOR_DATA_TYPE = Attribute(901, Type.DATA_TYPE)
TENSOR_SIZES = Attribute(902, Type.INT64)
TENSOR_STRIDES = Attribute(903, Type.INT64)
TENSOR_ID = Attribute(906, Type.INT64)
TENSOR_IS_VIRTUAL = Attribute(907, Type.BOOLEAN)
TENSOR_IS_BY_VALUE = Attribute(908, Type.BOOLEAN)
PACK_IDS = Attribute(1000, Type.INT64)
PACK_ADDRESSES = Attribute(1001, Type.POINTER)
PACK_WORKSPACE = Attribute(1003, Type.POINTER)
INFO_KNOB = Attribute(1200, Type.KNOB_TYPE)
INFO_MAXIMUM = Attribute(1201, Type.INT64)
INFO_MINIMUM = Attribute(1202, Type.INT64)
INFO_STEP = Attribute(1203, Type.INT64)
ENGINE_GRAPH = Attribute(1300, Type.DESCRIPTOR)
ENGINE_INDEX = Attribute(1301, Type.INT64)
ENGINE_KNOBS = Attribute(1302, Type.DESCRIPTOR)
ENGINE_NUMERICAL_NOTES = Attribute(1303, Type.NUMERICAL_NOTE)
ENGINE_BEHAVIOR_NOTES = Attribute(1305, Type.BEHAVIOR_NOTE)


class Descriptor:
    """Finalised at once if it has attributes; without, it is a blank for cuDNN to fill in."""

    def __init__(self, kind: Kind, attributes: Mapping[Attribute, Any] | None = None) -> None:
        self.pointer = ctypes.c_void_p()
        checked("cudnnBackendCreateDescriptor", kind, ctypes.byref(self.pointer))
        # At exit the driver may be gone before the descriptor.
        release = weakref.finalize(self, library().cudnnBackendDestroyDescriptor, self.pointer)
        release.atexit = False
        self._attributes = attributes  # cuDNN may keep pointers into these.
        if attributes is None:
            return
        for attribute, value in attributes.items():
            values = value if isinstance(value, Sequence) else [value]
            if values:
                count, array = ctypes.c_int64(len(values)), _array(attribute, values)
                checked("cudnnBackendSetAttribute", self.pointer, *attribute, count, array)
        with device_waits.held_back():  # cuDNN captures a stream of its own for some engines.
            checked("cudnnBackendFinalize", self.pointer)

    def number(self, attribute: Attribute) -> int:
        return self.numbers(attribute, 1)[0]

    def numbers(self, attribute: Attribute, most: int) -> list[int]:
        array = _array(attribute, [0] * most)
        count = self._get(attribute, most, array)
        return list(array[:count])

    def children(self, attribute: Attribute, kind: Kind, most: int) -> list["Descriptor"]:
        return self.fill(attribute, [Descriptor(kind) for _ in range(most)]) if most else []

    def fill(self, attribute: Attribute, blanks: list["Descriptor"]) -> list["Descriptor"]:
        return blanks[: self._get(attribute, len(blanks), _array(attribute, blanks))]

    def count(self, attribute: Attribute) -> int:
        return self._get(attribute, 0, None)

    def _get(self, attribute: Attribute, most: int, array: Any) -> int:
        count = ctypes.c_int64()
        arguments = (ctypes.c_int64(most), ctypes.byref(count), array)
        checked("cudnnBackendGetAttribute", self.pointer, *attribute, *arguments)
        return count.value


def _array(attribute: Attribute, values: Sequence[Any]) -> Any:
    if attribute.type == Type.DESCRIPTOR:
        values = [descriptor.pointer for descriptor in values]
    return (_C_TYPES.get(attribute.type, ctypes.c_int) * len(values))(*values)
