"""HLO's names for element types and directions."""

from collections.abc import Sequence

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_INTEGER_BITS = (1, 2, 4, 8, 16, 32, 64)

# Narrowest first.
DTYPES = {
    "pred": "bool",
    **{f"{s}{n}": f"{word}{n}" for n in _INTEGER_BITS for s, word in (("u", "uint"), ("s", "int"))},
    "f4e2m1fn": "float4_e2m1fn",
    **{f"f8{name}": f"float8_{name}" for name in _FLOAT8},
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "c64": "complex64",
    "c128": "complex128",
}

KINDS = {"fprop": "forward", "dgrad": "backward_input", "wgrad": "backward_filter"}


def common_dtype(dtypes: Sequence[str]) -> str:
    """The type to compute in, where operands and result differ."""
    widest = max(dtypes, key=list(DTYPES.values()).index)
    # Neither 16-bit float holds the other's values.
    return "float32" if widest == "bfloat16" and "float16" in dtypes else widest
