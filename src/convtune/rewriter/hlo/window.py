"""Reads window={size=3x3 stride=2x2 pad=0_1x0_1 lhs_dilate=1x1 rhs_dilate=1x1 rhs_reversal=0x0}."""

from typing import Any

from convtune.rewriter.hlo.tokens import Token, integer, spelled

# HLO's name for each field, and GeneralConvolution's.
FIELDS = {
    "size": "size",
    "stride": "strides",
    "pad": "padding",
    "lhs_dilate": "lhs_dilation",
    "rhs_dilate": "rhs_dilation",
    "rhs_reversal": "reversal",
}


def read_window(window: Token) -> dict[str, tuple[Any, ...]]:
    """The fields that it gives, under GeneralConvolution's names."""
    if window.text != "{":
        raise window.error(f"window must look like {{size=3x3 pad=1_1x1_1}}, got {window.text!r}")
    fields: dict[str, tuple[Any, ...]] = {}
    for at in range(0, len(window.inside), 3):
        key, *rest = window.inside[at : at + 3]
        if key.text not in FIELDS or len(rest) != 2 or rest[0].text != "=":
            raise key.error(
                f"a window holds name=value for {', '.join(FIELDS)}, separated by spaces: "
                f"got {spelled([key, *rest])!r}"
            )
        if FIELDS[key.text] in fields:
            raise key.error(f"the window's {key.text} is given twice")
        fields[FIELDS[key.text]] = tuple(_entry(key, each) for each in rest[1].text.split("x"))
    return fields


def _entry(key: Token, text: str) -> int | tuple[int, ...]:
    what = f"each entry of the window's {key.text}"
    if key.text == "pad":
        if text.count("_") != 1:
            raise key.error(f"{what} must be low_high, such as 0_1, got {text!r}")
        return tuple(integer(amount, what, key) for amount in text.split("_"))
    if key.text == "rhs_reversal" and text not in ("0", "1"):
        raise key.error(f"{what} must be 0 or 1, got {text!r}")
    return integer(text, what, key)
