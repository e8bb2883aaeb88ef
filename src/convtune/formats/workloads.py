"""Finds a workload by name or path, and hands it to the reader of its format."""

import sys
from pathlib import Path

from convtune.errors import InvalidWorkload
from convtune.formats.builtin import builtin_layers, builtin_names
from convtune.formats.csv_reader import read_csv
from convtune.formats.layer import Layer
from convtune.formats.text import decode

_MOST_BYTES = 64 << 20


def read_workload(workload: str | Path) -> list[Layer]:
    """A built-in name, a file's path, or - for standard input. A name outranks a file."""
    if workload == "-":
        return parse_workload(sys.stdin.buffer.read(_MOST_BYTES + 1), "stdin")
    if isinstance(workload, str) and (layers := builtin_layers(workload.lower())):
        return layers
    return parse_workload(_read_file(workload), str(workload))


def parse_workload(data: bytes, source: str) -> list[Layer]:
    """Formats are told apart here, by content. `source` names the data in messages."""
    if len(data) > _MOST_BYTES:
        raise InvalidWorkload(f"{source}: a workload can have at most {_MOST_BYTES >> 20} MiB")
    return read_csv(decode(data, source), source)


def _read_file(path: str | Path) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_MOST_BYTES + 1)
    except FileNotFoundError:
        raise InvalidWorkload(
            f"{path}: there is no such file or built-in workload; "
            f"the built-in ones are {', '.join(builtin_names())}"
        ) from None
    except OSError as error:
        raise InvalidWorkload(f"{path}: cannot be read: {error.strerror}") from None
