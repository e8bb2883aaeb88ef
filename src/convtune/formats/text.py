"""Turns a file's bytes into text, whichever program saved it."""

import codecs

from convtune.errors import InvalidWorkload

# UTF-32 comes first, as its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DOS_END_OF_FILE = "\x1a"


def decode(data: bytes, source: str) -> str:
    """The text, without byte-order marks and with every line ended by a newline alone."""
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        text = text.replace("\ufeff", "").rstrip(_DOS_END_OF_FILE)
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        if (zero := text.find("\0")) < 0:
            return text
        # Zeros may stand where a crash lost rows, so they are not passed over.
        if line := text.count("\n", 0, zero):
            raise InvalidWorkload(
                f"{source}, line {line + 1}: a NUL byte, so this is not a text file, or it is "
                "damaged; save it as CSV"
            )
    raise InvalidWorkload(f"{source}: this is not a text file, or it is damaged; save it as CSV")


def _likely_encodings(data: bytes) -> list[str]:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return [encoding]
    # Unmarked UTF-16 shows as a zero in every other byte.
    for offset, encoding in enumerate(("utf-16-be", "utf-16-le")):
        halves = data[offset:4096:2]
        if halves.count(0) > len(halves) / 2:
            return [encoding]
    return ["utf-8", "cp1252", "latin-1"]
