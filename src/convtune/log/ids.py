"""The numbers in `ConvKey.algorithm`. They are part of the format, and never change."""

import hashlib
import json
from collections.abc import Mapping

CHECKER = 1 << 47
_FIRST_HASHED = 1 << 48  # Clear of cuDNN's numbers, and still exact as a JSON number.

# cuDNN's enums. Kept apart from the back end's table, which may change as cuDNN drops them.
_WINOGRAD = ("WINOGRAD", "WINOGRAD_NONFUSED")
_GEMM = ("IMPLICIT_GEMM", "IMPLICIT_PRECOMP_GEMM", "GEMM")
_CLASSIC = {
    "forward": (*_GEMM, "DIRECT", "FFT", "FFT_TILING", *_WINOGRAD),
    "backward_input": ("ALGO_0", "ALGO_1", "FFT", "FFT_TILING", *_WINOGRAD),
    "backward_filter": ("ALGO_0", "ALGO_1", "FFT", "ALGO_3", *_WINOGRAD, "FFT_TILING"),
}


def algorithm_id(name: str, config: Mapping[str, int], direction: str) -> int:
    """A hash needs no table to keep, and so serves a user's algorithms too."""
    if name in _CLASSIC[direction] and not config:
        return _CLASSIC[direction].index(name)
    text = json.dumps([name, dict(config)], sort_keys=True, separators=(",", ":"))
    return _FIRST_HASHED + int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "big")
