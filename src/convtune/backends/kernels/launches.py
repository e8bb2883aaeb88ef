"""A kernel launch as a value: its source text, its grid and its arguments. No GPU is involved."""

import functools
import hashlib
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from convtune.core.arithmetic import round_up
from convtune.launch.program import Argument, Offset, Slot
from convtune.launch.tensor_maps import TensorMap

_SOURCES = Path(__file__).with_name("cuda")
_COMMENTS = {
    ".py": re.compile(rb'(?m)^ *"""(?s:.*?)"""|(^| )#( .*)?$'),
    **dict.fromkeys((".cu", ".cuh"), re.compile(rb"//.*|/\*(?s:.*?)\*/")),
}

NULL = Offset(Slot.CONSTANT, 0)

# A number, a table of numbers, a Struct, a Macro, or a mapping, which becomes a struct of those.
Constants = Mapping[str, Any]
# An int, an address, or a mapping or list, which stands for a struct or array of such fields.
Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Struct:
    """Names a struct of the kernel's source."""

    name: str


@dataclass(frozen=True)
class Macro:
    """One line of C++ that convtune itself has written."""

    text: str


@dataclass(frozen=True)
class Launch:
    """`constants` are compiled in. `arguments` fill the kernel's struct Arguments, in its order.

    `maps` are its further parameters, and `prelude` its further intrinsics. A kernel that
    `starts_early` may do so, on Hopper and later, while the one before it is still running.
    """

    file: str
    dtype: torch.dtype
    constants: Constants
    blocks: int
    threads: int
    shared_bytes: int
    arguments: Fields
    maps: Sequence[TensorMap] = ()
    prelude: str = ""
    starts_early: bool = False

    @property
    def entry(self) -> str:
        """The kernel's name, as a profiler shows it."""
        return f"convtune_{Path(self.file).stem}"

    def source(self, intrinsics: str | None = None) -> str:
        kind = {
            "IS_FLOAT32": self.dtype == torch.float32,
            "IS_BFLOAT16": self.dtype == torch.bfloat16,
            "IS_INT8": self.dtype == torch.int8,
            "STARTS_EARLY": self.starts_early,
        }
        parts = [
            f"#define ENTRY {self.entry}",
            *_declarations(kind),
            intrinsics or read("intrinsics.cuh") + self.prelude,
            *_declarations(self.constants),
            read("common.cuh"),
            read(self.file),
        ]
        return "\n".join(parts)

    def layout(self) -> list[tuple[str, int, int | Offset]]:
        """Each field's name, byte offset and value, as a C compiler would lay them out."""
        fields: list[tuple[str, int, int | Offset]] = []
        _lay_out(self.arguments, "", 0, fields)
        return fields

    def words(self) -> list[Argument]:
        fields = self.layout()
        packed = bytearray(round_up(fields[-1][1] + 4, 8))
        for name, offset, value in fields:
            if isinstance(value, int):  # A number that overflows its field raises.
                struct.pack_into(
                    "<I" if name.endswith("multiplier") else "<i", packed, offset, value
                )
        words: list[Argument] = [word for (word,) in struct.iter_unpack("<q", packed)]
        for _, offset, value in fields:
            if isinstance(value, Offset):
                words[offset // 8] = value
        return words


@dataclass(frozen=True)
class Schedule:
    launches: Sequence[Launch]
    workspace_bytes: int = 0


def side_by_side(copies: Sequence[Launch]) -> list[Launch]:
    """For independent copies: the first waits for earlier work, and so the others need not."""
    ordered = sorted(copies, key=lambda launch: launch.blocks)  # The next waits for its last block.
    return [replace(launch, starts_early=index > 0) for index, launch in enumerate(ordered)]


def divisor(value: int) -> Fields:
    """n / value == (umulhi(n, multiplier) + n) >> shift for every n below 2^31."""
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    return {"value": value, "multiplier": multiplier, "shift": shift}


def tiling(images: int, depths: int, rows: int, columns: int, channels: int = 1) -> Fields:
    counts = {"columns": columns, "rows": rows, "depths": depths, "channels": channels}
    total = images * depths * rows * columns * channels
    return {name: divisor(count) for name, count in counts.items()} | {"count": total}


@functools.cache
def fingerprint() -> str:
    """Of everything that decides what a configuration means. Comments and spacing do not."""
    folders = (_SOURCES, _SOURCES.parent, _SOURCES.parent.with_name("forms"))
    files = sorted(file for folder in folders for file in folder.iterdir())
    code = (_COMMENTS[f.suffix].sub(b"", f.read_bytes()) for f in files if f.suffix in _COMMENTS)
    lines = (line.rstrip() for text in code for line in text.splitlines())
    return hashlib.sha256(b"\n".join(filter(None, lines))).hexdigest()[:16]


@functools.cache
def read(name: str) -> str:
    text = (_SOURCES / name).read_text()
    return re.sub(r'#include "(.+)"', lambda match: read(match[1]), text)


def _declarations(constants: Constants, prefix: str = "") -> Iterator[str]:
    # Of a stored configuration only numbers reach the source, whatever it holds.
    for name, value in constants.items():
        if isinstance(value, Mapping):
            yield f"struct {name} {{ {' '.join(_declarations(value, 'static '))} }};"
        elif isinstance(value, Macro):
            yield f"#define {name} {value.text}"
        elif isinstance(value, Struct):
            yield f"using {name} = struct {value.name};"
        elif isinstance(value, Sequence):
            yield f"TABLE int {name}[] = {{{', '.join(str(int(v)) for v in value or [0])}}};"
        else:
            kind = "bool" if isinstance(value, bool) else "int"
            yield f"{prefix}constexpr {kind} {name} = {int(value)};"


def _members(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {f"[{index}]": inner for index, inner in enumerate(value)}
    return {f".{key}": inner for key, inner in value.items()} if isinstance(value, Mapping) else {}


def _alignment(value: Any) -> int:
    if members := _members(value):
        return max(map(_alignment, members.values()))
    return 8 if isinstance(value, Slot | Offset) else 4


def _lay_out(value: Any, name: str, offset: int, fields: list[Any]) -> int:
    """Returns the offset behind the value."""
    alignment = _alignment(value)
    offset = round_up(offset, alignment)
    if not (members := _members(value)):
        fields.append((name, offset, Offset(value, 0) if isinstance(value, Slot) else value))
        return offset + alignment
    for key, inner in members.items():
        offset = _lay_out(inner, f"{name}{key}".lstrip("."), offset, fields)
    return round_up(offset, alignment)
