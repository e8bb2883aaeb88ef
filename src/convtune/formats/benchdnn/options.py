"""The options of a batch file. Each holds until it is given again, or until --reset."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from convtune.errors import Unsupported
from convtune.formats.findings import held_dtype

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
_LAYOUTS = {
    **dict.fromkeys(("abx", "abc", "abcd", "abcde", "ncw", "nchw", "ncdhw"), "channels_first"),
    **dict.fromkeys(("axb", "acb", "acdb", "acdeb", "nwc", "nhwc", "ndhwc"), "channels_last"),
}


def combinations(options: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """An option may hold a list, and benchdnn runs every combination."""
    names = [name for name in ("dir", "dt", "stag", "mb", "bia-dt") if options.get(name)]
    lists = [dict.fromkeys(options[name].split(",")) for name in names]
    for values in itertools.product(*lists):
        yield dict(zip(names, values, strict=True))


def layer_fields(chosen: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """What no option states is left open."""
    batch = chosen.get("mb", "0")
    if not re.fullmatch("[0-9]{1,18}", batch):
        raise ValueError(f"--mb must be a whole number, got {batch!r}")
    if "dir" in chosen and chosen["dir"].upper() not in _DIRECTIONS:
        raise ValueError(f"--dir must be one of {', '.join(_DIRECTIONS)}, got {chosen['dir']!r}")
    fields = {
        "batch": int(batch),
        "dtype": _dtype(chosen["dt"]) if "dt" in chosen else None,
        "layout": _LAYOUTS.get(chosen.get("stag", "")),
    }
    for direction, bias in _DIRECTIONS.get(chosen.get("dir", "").upper(), [(None, None)]):
        has_bias = chosen["bia-dt"] != "undef" if "bia-dt" in chosen else bias
        yield {**fields, "direction": direction, "bias": has_bias}


def _dtype(text: str) -> str:
    """--dt joins the types of source, weights and destination with colons; --cfg with nothing."""
    types = re.findall(r"bf16|f(?:16|32|64)|[su]8|[^:]+", text.removesuffix("_full"))
    if not types:
        raise ValueError(f"--dt needs a type, such as f32 or bf16:bf16:f32, got {text!r}")
    dtypes = [held_dtype(_DTYPES.get(each, each)) for each in types]
    if len(set(dtypes)) > 1:
        raise Unsupported(f"a layer's tensors have one dtype, got {text}")
    return dtypes[0]
