"""Reads a batch file or a command line of oneDNN's benchdnn, and the files that it includes.

Its words are options and descriptors. An option holds until it is given again, or until --reset.
A descriptor, such as g32mb1_ic32ih112oc32oh112kh3ph1n"conv2*4", is read as str2desc reads it.
"""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from convtune.core.errors import Unsupported
from convtune.formats.benchdnn_log import PAIR, batch_lines
from convtune.formats.collector import LayerCollector, held_dtype
from convtune.formats.layer import ConvLayer, SpatialAxis, fitted_layer, weight_channels
from convtune.formats.table import plain_text

_OTHER_DRIVERS = re.compile(
    "binary|[bgl]norm|brgemm|concat|eltwise|graph|ip|lrn|matmul|pool|prelu|reduction|reorder|"
    "resampling|rnn|self|shuffle|softmax|sum|zeropad"
)
_LISTS = ("dir", "dt", "stag", "mb", "bia-dt")
_EPILOGUES = ("attr", "attr-post-ops", "attr-scales", "attr-oscale", "attr-zero-points")
_READ = [f"--{name}" for name in (*_LISTS, "cfg", "match", "batch", "reset", "conv", "deconv")]
# These say how benchdnn runs a problem, or state what a layer has no field for.
_IGNORED = re.compile(
    r"v\d*|verbose|mode(-modifier)?|engine|alg|[wd]tag|canonical|start|cold-cache|"
    "allow-(enum-tags-only|unimpl)|attr-(same-pd-check|scratchpad|fpmath)|cpu-isa-hints|"
    "ctx-(init|exe)|fast-ref(-gpu)?|(fix-times|max-ms)-per-prb|perf-template|mem-check|"
    "(sycl-)?memory-kind|summary|attr-(acc-mode|deterministic)|stream-kind|repeats-per-prb|"
    "num-streams|execution-mode|(global-)?(skip-)?impl|check-ref-impl"
)
_MOST_LAYERS = 100_000
_MOST_INCLUDED_BYTES = 64 << 20
_MOST_INCLUSIONS = 10_000
_MOST_DEPTH = 32

_Lists = Mapping[str, tuple[str, ...]]

_DIRECTIONS = {
    "FWD_B": [("forward", True)],
    "FWD_D": [("forward", False)],
    "FWD_I": [("forward", False)],
    "BWD_D": [("backward_input", False)],
    "BWD_W": [("backward_filter", False)],
    "BWD_WB": [("backward_filter", True)],
    "BWD_DW": [("backward_input", False), ("backward_filter", False)],
}
_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
_DTYPES |= {"s8": "int8", "u8": "uint8"}
LAYOUTS = {
    **dict.fromkeys(("abx", "abc", "abcd", "abcde", "ncw", "nchw", "ncdhw"), "channels_first"),
    **dict.fromkeys(("axb", "acb", "acdb", "acdeb", "nwc", "nhwc", "ndhwc"), "channels_last"),
}

_UNUSED = {"i": 0, "o": 0, "k": 0, "s": 1, "p": 0, "d": 0}
_DEFAULT_BATCH = 2


class _State(NamedTuple):
    """What the options so far have set."""

    lists: _Lists = MappingProxyType({})
    layers_each: int = 1
    match: str = ""
    epilogues: frozenset[str] = frozenset()


class _Descriptor(NamedTuple):
    word: str
    place: tuple[str, str]
    transposed: bool
    state: _State


def read_benchdnn(text: str, collector: LayerCollector) -> None:
    # All are counted before any is expanded, so that a file beyond the limit is refused at once.
    (batch := _Batch(collector)).read(text, [Path(collector.source)])
    for descriptor in batch.descriptors:
        _expand(descriptor, collector)


def _expand(descriptor: _Descriptor, collector: LayerCollector) -> None:
    word, place, transposed, state = descriptor
    for chosen in _combinations(state.lists):
        with collector.at(*place):
            for fields in _layer_fields(chosen):
                collector.add(read_descriptor(word, transposed=transposed, **fields))
            if (tag := chosen.get("stag", "any")) not in (*LAYOUTS, "any", "undef"):
                collector.remark(f"--stag={tag:.40} is neither abx nor axb, so it sets no layout")
            for name in sorted(state.epilogues):
                collector.remark(f"the convolution is tuned without its --{name}")


class _Batch:
    def __init__(self, collector: LayerCollector) -> None:
        self.descriptors: list[_Descriptor] = []
        self._collector = collector
        self._driver = "conv"
        self._state = _State()
        self._layers = self._inclusions = 0
        self._bytes_left = _MOST_INCLUDED_BYTES

    def read(self, text: str, files: list[Path]) -> None:
        """`files` ends with this one, after those that included it."""
        for line, word in _words(batch_lines(text, self._collector, str(files[-1]))):
            with self._collector.at(*(place := (f"line {line}", str(files[-1])))):
                if word.endswith(("benchdnn", "benchdnn.exe")):  # A new command starts.
                    self._driver, self._state = "conv", _State()
                elif word.startswith("-"):
                    self._option(word, files)
                else:
                    self._descriptor(word.strip("'"), place)

    def _option(self, word: str, files: list[Path]) -> None:
        written, has_value, value = word.partition("=")
        name, state = written.lstrip("-").replace("_", "-"), self._state
        value = value.strip("'\"")
        if name == "batch":
            self._include(value, files)
        elif name == "reset":
            self._state = _State()
        elif name in ("conv", "deconv") or (not has_value and _OTHER_DRIVERS.fullmatch(name)):
            self._driver = name
        elif name == "match":
            self._state = state._replace(match=value)
        elif name in _EPILOGUES:
            names = state.epilogues | {name} if value else state.epilogues - {name}
            self._state = state._replace(epilogues=names)
        elif (name := "dt" if name == "cfg" else name) in _LISTS:
            if not has_value:
                raise ValueError(f"{written} needs its value after an =, with no space")
            lists = {other: values for other, values in state.lists.items() if other != name}
            lists |= {name: tuple(dict.fromkeys(value.split(",")))} if value else {}
            each = math.prod(_factors(lists).values())
            self._state = state._replace(lists=lists, layers_each=each)
        elif self._driver in ("conv", "deconv") and not _IGNORED.fullmatch(name):
            self._collector.unknown(written, _READ)

    def _include(self, name: str, files: list[Path]) -> None:
        self._inclusions += 1
        if self._inclusions > _MOST_INCLUSIONS:
            raise ValueError(
                f"--batch can read at most {_MOST_INCLUSIONS:,} files in all, counting repeats, "
                f"and {name} is number {self._inclusions:,}"
            )
        name = os.path.expanduser(name)  # noqa: PTH111  Path's raises for an unknown user.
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
        self.read(plain_text(data, str(path)), [*files, path])

    def _descriptor(self, word: str, place: tuple[str, str]) -> None:
        if self._driver not in ("conv", "deconv"):
            raise Unsupported(f"--{self._driver} is not a convolution")
        state = self._state
        try:
            if not re.search(state.match, word):
                return
        except re.error as error:
            raise ValueError(f"--match={state.match} is no regular expression: {error}") from None
        self._layers += state.layers_each
        if self._layers > _MOST_LAYERS:
            counts = (f"{n:,} of --{name}" for name, n in _factors(state.lists).items())
            why = f" ({' x '.join(counts)})" if state.layers_each > 1 else ""
            raise ValueError(
                f"a batch can give at most {_MOST_LAYERS:,} layers, but gives {self._layers:,} up "
                f"to this descriptor, which has {state.layers_each:,}{why}; "
                "shorten the lists, or split the file"
            )
        self.descriptors.append(_Descriptor(word, place, self._driver == "deconv", state))


def _words(lines: list[str]) -> Iterator[tuple[int, str]]:
    start = ""
    for number, line in enumerate(lines, 1):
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


def _combinations(lists: _Lists) -> Iterator[dict[str, str]]:
    """An option may hold a list, and benchdnn runs every combination."""
    names = [name for name in _LISTS if name in lists]
    for values in itertools.product(*(lists[name] for name in names)):
        yield dict(zip(names, values, strict=True))


def _factors(lists: _Lists) -> dict[str, int]:
    """By how much each list multiplies a descriptor. BWD_DW is two directions."""
    counts = {name: len(values) for name, values in lists.items()}
    if "dir" in lists:
        counts["dir"] += sum(value.upper() == "BWD_DW" for value in lists["dir"])
    return {name: count for name, count in counts.items() if count > 1}


def _layer_fields(chosen: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """What no option states is left open."""
    batch = chosen.get("mb", "0")
    if not re.fullmatch("[0-9]{1,18}", batch):
        raise ValueError(f"--mb must be a whole number, got {batch!r}")
    if "dir" in chosen and chosen["dir"].upper() not in _DIRECTIONS:
        raise ValueError(f"--dir must be one of {', '.join(_DIRECTIONS)}, got {chosen['dir']!r}")
    if not re.fullmatch(r"undef|[a-z]{1,2}[0-9]\w*", chosen.get("bia-dt", "undef")):
        raise ValueError(f"--bia-dt must be undef or a type such as f32, got {chosen['bia-dt']!r}")
    fields = {
        "batch": int(batch),
        "dtype": read_dtype(chosen["dt"]) if "dt" in chosen else None,
        "layout": LAYOUTS.get(chosen.get("stag", "")),
    }
    for direction, bias in _DIRECTIONS.get(chosen.get("dir", "").upper(), [(None, None)]):
        has_bias = chosen["bia-dt"] != "undef" if "bia-dt" in chosen else bias
        yield {**fields, "direction": direction, "bias": has_bias}


def read_dtype(text: str) -> str:
    """--dt joins the types of source, weights and destination with colons; --cfg with nothing."""
    types = re.findall(r"bf16|f(?:16|32|64)|[su]8|[^:]+", text.removesuffix("_full"))
    if not types:
        raise ValueError(f"--dt needs a type, such as f32 or bf16:bf16:f32, got {text!r}")
    dtypes = [held_dtype(_DTYPES.get(each, each)) for each in types]
    if len(set(dtypes)) > 1:
        raise Unsupported(f"a layer's tensors have one dtype, got {text}")
    return dtypes[0]


def read_descriptor(word: str, *, transposed: bool, batch: int = 0, **fields: Any) -> ConvLayer:
    """A `batch` of 0 leaves the descriptor's own."""
    values, name = _pairs(word.strip('"'))
    if missing := [key for key in ("ic", "oc") if not values.get(key)]:
        raise ValueError(f"a descriptor needs {' and '.join(missing)} above 0, got {word[:80]!r}")
    axes = [_axis(values, letter, transposed) for letter in _letters(values)]
    if not (batch := batch or values.get("mb", _DEFAULT_BATCH)):
        raise Unsupported("mb0 leaves nothing to compute")
    groups = values.get("g", 1)
    weight = weight_channels(values["ic"], values["oc"], groups, transposed)
    repeated = re.fullmatch(r"(.*)\*([1-9][0-9]{0,8})", name)
    name, count = (repeated[1], int(repeated[2])) if repeated else (name, 1)
    fields |= {"transposed": transposed, "groups": groups, "count": count}
    return fitted_layer(name, (batch, values["ic"]), weight, axes, **fields)


def _pairs(word: str) -> tuple[dict[str, int], str]:
    values, at = {}, 0
    while pair := PAIR.match(word, at):
        values[pair[1]], at = int(pair[2]), pair.end()
    if not at or word[at : at + 1] not in ("", "n"):
        raise ValueError(
            "a descriptor is keys with numbers of 0 or more, such as mb2ic3ih8oc4kh3, "
            f"but {word[:80]!r} has {word[at : at + 20]!r}"
        )
    return values, word[at + 1 :].strip('"')


def _letters(values: dict[str, int]) -> str:
    """Whose keys give each spatial axis: h alone is a square, and d alone a cube."""
    used = "".join(
        letter
        for letter in "dhw"
        if any(values.get(key + letter, unused) != unused for key, unused in _UNUSED.items())
    )
    if used not in ("w", "h", "hw", "d", "dhw"):
        raise ValueError(
            f"a descriptor gives the axes w, h, h and w, d, or all three, got {used or 'none'}"
        )
    return {"h": "hh", "d": "ddd"}.get(used, used)


def _axis(values: dict[str, int], letter: str, transposed: bool) -> SpatialAxis:
    size, outputs, taps, stride, low, gap = (values.get(k + letter, v) for k, v in _UNUSED.items())
    if not (size and taps and stride):
        raise ValueError(
            f"i{letter}, k{letter} and s{letter} must be above 0, got {size}, {taps} and {stride}"
        )
    reach = (taps - 1) * (gap + 1) + 1
    if not outputs and transposed:
        outputs = (size - 1) * stride + reach - 2 * low
    elif not outputs:
        outputs = _divide(size - reach + 2 * low, stride) + 1
    elif f"p{letter}" not in values:
        wide, narrow = (outputs, size) if transposed else (size, outputs)
        low = _divide((narrow - 1) * stride - wide + reach, 2)
    return SpatialAxis(size, taps, stride, gap + 1, low, outputs)


def _divide(number: int, by: int) -> int:
    """Towards zero, as C does."""
    return number // by if number >= 0 else -(-number // by)
