"""Reads the log that ONEDNN_VERBOSE=1 writes, and that of its forerunners DNNL and MKL-DNN.

Releases have added columns in front of the primitive's kind and behind its memory descriptors, so
cells are found by what they hold. The problem is a benchdnn descriptor with every key written out.
"""

import re
from collections import Counter
from typing import Any

from convtune.core.errors import Unsupported
from convtune.formats import benchdnn
from convtune.formats.collector import LayerCollector

SIGN = re.compile(r"(?:onednn|dnnl|mkldnn)_verbose\"? ?[,;\t|]")
CONVOLUTION = re.compile(rf"{SIGN.pattern}.{{0,120}}?\b(?:de)?convolution\b")
_SEPARATOR = re.compile(r'"? ?[,;\t|] ?"?')
_KINDS = ("convolution", "deconvolution")
_CREATED = re.compile(r"create(:\w*cache\w*)?")
_DIRECTIONS = {
    "forward_training": "forward",
    "forward_inference": "forward",
    "backward_data": "backward_input",
    "backward_weights": "backward_filter",
}
# benchdnn would deduce what a line that was cut short lacks, so every key must be there.
_DESCRIPTOR = re.compile(r"(?:(?:g|mb|[io]c)\d+_?){3,4}(?:i([dhw])\d+(?:[oksdp]\1\d+){5}_?){1,3}")
_MEMORY = re.compile(r"\b(src|wei|bia|dst)[_:]([a-z]+\d\w*|undef):(\w*):(\w*):(\w*)")
_MEMORY_BEFORE_1_0 = re.compile(r"\bf(src|wei|bia|dst):(\w+)")
_EPILOGUE = re.compile(r"post[-_]ops|scale|zero[-_]points")


def read_onednn_verbose(text: str, collector: LayerCollector) -> None:
    """Creating a primitive also creates nested ones, so those lines count only where none runs."""
    runs: Counter[tuple[str, ...]] = Counter()
    created: Counter[tuple[str, ...]] = Counter()
    lines: dict[tuple[str, ...], int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        # Processes that share a terminal can print into one line.
        for record in SIGN.split(line)[1:] if "convolution" in line else ():
            cells = _SEPARATOR.split(record.strip())
            at = next((i for i, cell in enumerate(cells) if cell in _KINDS), 0)
            if "graph" in cells[:at]:  # A partition's primitives have lines of their own.
                continue
            is_run = "exec" in cells[:at]
            if is_run or any(map(_CREATED.fullmatch, cells[:at])):
                end = next((i for i, c in enumerate(cells[:-1]) if _DESCRIPTOR.fullmatch(c)), at)
                primitive = tuple(cells[at : end + 1])
                (runs if is_run else created)[primitive] += 1
                lines.setdefault(primitive, number)
    for primitive, count in (runs or dict.fromkeys(created, 1)).items():
        with collector.at(f"line {lines[primitive]}"):
            if len(primitive) < 5 or "_iw" not in primitive[-1]:
                raise Unsupported("the line is cut short, or has no whole problem descriptor")
            _add(primitive, count, collector)


def _add(primitive: tuple[str, ...], count: int, collector: LayerCollector) -> None:
    kind, implementation, propagation, memory, *attributes, descriptor = primitive
    if propagation not in _DIRECTIONS:
        raise ValueError(
            f"prop_kind must be one of {', '.join(_DIRECTIONS)}, got {propagation[:40]!r}"
        )
    layer = benchdnn.read_descriptor(
        f"{descriptor}n*{count}",
        transposed=kind == "deconvolution",
        direction=_DIRECTIONS[propagation],
        **_memory_fields(memory, implementation),
    )
    collector.add(layer)
    if any(map(_EPILOGUE.search, attributes)):
        collector.remark("the convolution is tuned without its post-ops, scales and zero points")


def _memory_fields(memory: str, implementation: str) -> dict[str, Any]:
    """The layout stays open where oneDNN chose it, which a blocked tag or the flag `a` shows."""
    if tags := dict(_MEMORY_BEFORE_1_0.findall(memory)):  # These lines state no type.
        if re.search(r"int8|[sux]8s8|x8", implementation):
            raise Unsupported(f"{implementation[:40]} computes in 8-bit integers")
        layout = benchdnn.LAYOUTS.get(tags.get("src", ""))
        return {"layout": layout, "bias": tags.get("bia", "undef") != "undef"}
    # A fused depthwise layer's tensors come after the convolution's own.
    tensors = {name: rest for name, *rest in reversed(_MEMORY.findall(memory))}
    if missing := [name for name in ("src", "wei", "dst") if name not in tensors]:
        raise ValueError(
            f"the memory descriptors need {missing[0]}, such as {missing[0]}:f32::blocked:abcd, "
            f"got {memory[:80]!r}"
        )
    _, flags, _, tag = tensors["src"]
    return {
        "dtype": benchdnn.read_dtype(":".join(tensors[name][0] for name in ("src", "wei", "dst"))),
        "layout": None if "a" in flags else benchdnn.LAYOUTS.get(tag),
        "bias": tensors.get("bia", ["undef"])[0] != "undef",
    }
