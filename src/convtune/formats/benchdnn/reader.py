"""Reads a batch file or a command line: options, descriptors, and the files that it includes."""

import re
from collections.abc import Iterator
from pathlib import Path

from convtune.errors import Unsupported
from convtune.formats.benchdnn.descriptor import PAIR, read_descriptor
from convtune.formats.benchdnn.options import combinations, layer_fields
from convtune.formats.findings import Findings
from convtune.formats.layer import Layer
from convtune.formats.request import Request
from convtune.formats.text import decode

_SIGN = re.compile(rf"(?<!\S)(?:(?:{PAIR}){{3}}|--batch=|--(?:de)?conv(?!\S))")
_OTHER_DRIVERS = re.compile(
    "binary|[bgl]norm|brgemm|concat|eltwise|graph|ip|lrn|matmul|pool|prelu|reduction|reorder|"
    "resampling|rnn|self|shuffle|softmax|sum|zeropad"
)
_EPILOGUES = ("attr-post-ops", "attr-scales", "attr-oscale", "attr-zero-points")
_MOST_INCLUDED_BYTES = 64 << 20
_MOST_DEPTH = 32


def is_benchdnn(text: str) -> bool:
    return _SIGN.search(text) is not None


def read_benchdnn(text: str, source: str, request: Request) -> list[Layer]:
    findings = Findings(source, request)
    _Batch(findings).read(text, [Path(source)])
    return findings.layers()


class _Batch:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._driver = "conv"
        self._options: dict[str, str] = {}
        self._bytes_left = _MOST_INCLUDED_BYTES

    def read(self, text: str, files: list[Path]) -> None:
        """`files` ends with this one, after those that included it."""
        for line, word in _words(text):
            place = (f"line {line}", str(files[-1]))
            if word.endswith(("benchdnn", "benchdnn.exe", "__REPRO:")):  # A new command starts.
                self._driver, self._options = "conv", {}
            elif word.startswith("-"):
                with self._findings.at(*place):
                    self._option(word, files)
            else:
                for chosen in combinations(self._options):
                    with self._findings.at(*place):
                        self._descriptor(word, chosen)

    def _option(self, word: str, files: list[Path]) -> None:
        name, has_value, value = word.lstrip("-").partition("=")
        if name == "batch":
            self._include(value, files)
        elif name == "reset":
            self._options = {}
        elif name in ("conv", "deconv") or (not has_value and _OTHER_DRIVERS.fullmatch(name)):
            self._driver = name
        else:
            self._options["dt" if name == "cfg" else name] = value.strip("'\"")

    def _include(self, name: str, files: list[Path]) -> None:
        folders = [*(file.parent for file in reversed(files)), Path()]
        try:
            path = next((f / name for f in folders if (f / name).is_file()), None)
            if path is None:
                raise ValueError(f"--batch={name} is not beside this file, nor in this folder")
            if len(files) > _MOST_DEPTH or path.resolve() in map(Path.resolve, files):
                raise ValueError(
                    f"--batch={name} includes itself, or nests over {_MOST_DEPTH} deep"
                )
            with path.open("rb") as file:
                data = file.read(self._bytes_left + 1)
        except OSError as error:
            raise ValueError(f"--batch={name} cannot be read: {error.strerror}") from None
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise ValueError(f"included files can have at most {_MOST_INCLUDED_BYTES >> 20} MiB")
        self.read(decode(data, str(path)), [*files, path])

    def _descriptor(self, word: str, chosen: dict[str, str]) -> None:
        if self._driver not in ("conv", "deconv"):
            raise Unsupported(f"--{self._driver} is not a convolution")
        if pattern := self._options.get("match"):
            try:
                if not re.search(pattern, word):
                    return
            except re.error as error:
                raise ValueError(f"--match={pattern} is no regular expression: {error}") from None
        for fields in layer_fields(chosen):
            self._findings.add(read_descriptor(word, transposed=self._driver == "deconv", **fields))
        for name in _EPILOGUES:
            if self._options.get(name):
                self._findings.remark(f"the convolution is tuned without its --{name}")


def _words(text: str) -> Iterator[tuple[int, str]]:
    start = ""
    for number, line in enumerate(text.split("\n"), 1):
        if "__REPRO:" in line:  # benchdnn's own output: a verdict, then the command.
            line = line[line.index("__REPRO:") :]
        for word in line.split():
            if word.startswith(("#", "```")):
                break
            if word.endswith("\\"):
                start += word[:-1]
            elif word != "$":
                yield number, start + word
                start = ""
    if start:
        yield number, start
