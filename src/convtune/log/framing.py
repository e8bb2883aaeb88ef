"""Records in a file that many processes append to, and any may be killed while writing.

    record = MARKER, 1D, CRC-32 of the payload, 0A, the payload's length as a varint, payload

These are protobuf fields 2, 3 and 1, so an undamaged file is also one valid message. After damage,
the next marker finds the next record. There is no file header for two writers to race for.
"""

import re
import zlib

MARKER = b"\x12\x09\xffconvtune"  # FF is not UTF-8, so no string in a payload holds a marker.

_HEADER = re.compile(rb"\x1d(.{4})\x0a([\x80-\xff]{0,4}[\x00-\x7f])", re.DOTALL)


def frame(payload: bytes) -> bytes:
    return b"".join([MARKER, b"\x1d", _checksum(payload), b"\x0a", _varint(len(payload)), payload])


def unframe(data: bytes) -> tuple[list[bytes], int]:
    """The whole payloads, and the number of bytes that belong to none."""
    pieces = data.split(MARKER)[1:]
    payloads = [payload for payload in map(_payload, pieces) if payload is not None]
    return payloads, len(data) - sum(len(frame(payload)) for payload in payloads)


def starts_like_a_log(data: bytes) -> bool:
    """True also of an empty file, and of one whose first records were cut inside the marker."""
    before, *starts = data[: len(MARKER)].split(MARKER[:1])
    return not before and all(MARKER[1:].startswith(start) for start in starts)


def _payload(piece: bytes) -> bytes | None:
    if (header := _HEADER.match(piece)) is None:
        return None
    length = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(header[2]))
    payload = piece[header.end() : header.end() + length]
    return payload if len(payload) == length and _checksum(payload) == header[1] else None


def _checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(4, "little")


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 0x80)
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])
