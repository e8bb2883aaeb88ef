"""The ways in which people write a convolution's values, in a file or on the command line.

Each function raises ValueError with the rule that the text breaks.
"""

import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

_DTYPES = {
    "float16": "fp16 f16 half",
    "bfloat16": "bf16",
    "float32": "fp32 f32 float single",
    "float64": "fp64 f64 double",
}
_LAYOUTS = {
    "channels_first": "ncw ncl nchw ncdhw contiguous contiguous_format",
    "channels_last": "nwc nlc nhwc ndhwc channels_last_3d",
}
_DIRECTIONS = {
    "forward": "fwd fprop",
    "backward_input": "backward_data bwd_input bwd_data dgrad",
    "backward_filter": "backward_weight backward_weights bwd_filter bwd_weight wgrad",
}
_BOOLEANS = {"true": "1 1.0 1.00 1,0 1,00 yes y t", "false": "0 0.0 0.00 0,0 0,00 no n f"}

_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_MOST_DIGITS = 18  # What a tensor's size can hold.
_PLAIN_SIZES = re.compile(rf"\d{{1,{_MOST_DIGITS}}}(?:x\d{{1,{_MOST_DIGITS}}})*")


def squeezed(text: str) -> str:
    """A word without the case and the joints that people vary: Channels-Last, channelsLast."""
    text = unicodedata.normalize("NFKC", text)  # Full-width letters.
    return text.lower().replace(" ", "").replace("_", "").replace("-", "").removesuffix(".")


def _by_spelling(words: Mapping[str, str]) -> dict[str, str]:
    return {squeezed(s): word for word, others in words.items() for s in (word, *others.split())}


class _Vocabulary:
    def __init__(self, words: Mapping[str, str]) -> None:
        self._words = _by_spelling(words)
        self._rule = f"one of {', '.join(words)}"

    def __call__(self, text: str) -> str:
        if word := self._words.get(squeezed(text).removeprefix("torch.")):
            return word
        raise ValueError(self._rule)


dtype = _Vocabulary(_DTYPES)
dtype_or_int8 = _Vocabulary(_DTYPES | {"int8": "i8 s8"})
layout = _Vocabulary(_LAYOUTS)
direction = _Vocabulary(_DIRECTIONS)
_truth = _Vocabulary(_BOOLEANS)


def boolean(text: str) -> bool:
    return _truth(text) == "true"


def whole_number(text: str) -> int:
    """Also as spreadsheets format it: 3.0, 3,0, 1,024 and 1.024E+03."""
    text = text.strip().removeprefix("+")
    if len(text) <= _MOST_DIGITS and text.isdecimal():
        return int(text)
    if scientific := re.fullmatch(r"(\d)(?:[.,](\d*))?[eE]\+?(\d{1,2})", text):
        decimals, exponent = scientific[2] or "", int(scientific[3])
        if len(decimals) < exponent:
            raise ValueError("written in full, since a spreadsheet may have rounded it")
        if not decimals[exponent:].strip("0"):
            text = scientific[1] + decimals[:exponent]
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        raise ValueError(f"written without a separator, as {text[:-4]} or {text[:-4]}000")
    grouped = re.fullmatch(r"([1-9]\d{0,2}([.,' _])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", text)
    if match := grouped or re.fullmatch(r"(\d+)(?:[.,]0*)?", text):
        digits = re.sub(r"\D", "", match[1])
        if len(digits) <= _MOST_DIGITS:
            return int(digits)
    raise ValueError(f"a whole number of 0 or more, with at most {_MOST_DIGITS} digits")


def sizes(text: str) -> tuple[int, ...]:
    """3x3, 3,3, (3, 3), [3 3] or 3."""
    if _PLAIN_SIZES.fullmatch(text):
        return tuple(map(int, text.split("x")))
    try:
        return tuple(map(whole_number, _items(text)))
    except ValueError:
        raise ValueError("whole numbers of 0 or more, joined by x (3x3)") from None


def steps(text: str) -> tuple[int, ...]:
    """Sizes that cannot be 0, so that 2,0 can only have a decimal comma."""
    return (whole_number(text),) if has_decimal_comma(text) else sizes(text)


def has_decimal_comma(text: str) -> bool:
    return bool(re.fullmatch(r"\d+,00?", text))


def padding(text: str) -> str | tuple[tuple[int, ...], ...]:
    """A word, or per axis a number or low:high. Python's ((0, 1), (0, 1)) is read too."""
    if (word := squeezed(text).strip("'\"")) in ("same", "valid"):
        return word
    text = re.sub(r"\s*:\s*", ":", text)
    text = re.sub(r"(?!^)[(\[]\s*(\d+)\s*,\s*(\d+)\s*[)\]]", r"\1:\2", text)
    try:
        axes = [tuple(map(whole_number, item.split(":"))) for item in _items(text)]
    except ValueError:
        raise ValueError(
            "same, valid, or whole numbers of 0 or more, joined by x (1x1; 0:1x0:1 if uneven)"
        ) from None
    return tuple(axis * 2 if len(axis) == 1 else axis for axis in axes)


def fusion_part(kind: Any, text: str) -> Any:
    """A Prologue, an Epilogue or Reductions, as in: leaky_relu side_scale=one negative_slope=0.2.

    A value without a name is the first field's.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    rule = f"pairs of name=value, each name once, from {', '.join(defaults)}"
    text = re.sub(r"\s*=\s*", "=", text.translate(_FULL_WIDTH).lower())
    values: dict[str, Any] = {}
    for item in re.findall(r"(?:[^\s,;]|,(?=\d))+", text):  # A comma before a digit is decimal.
        name, _, value = item.rpartition("=")
        name = name or next(iter(defaults))
        if name not in defaults or name in values:
            raise ValueError(rule)
        values[name] = value
        if isinstance(defaults[name], float):
            with contextlib.suppress(ValueError):  # `kind` then says what it needs.
                values[name] = float(value.replace(",", "."))
    try:
        part = kind(**values)
    except ValueError as cause:
        raise ValueError(f"valid ({cause})") from None
    return None if part == kind() else part


def fusion_text(part: Any) -> str:
    """As fusion_part reads it."""
    (first, value), *others = dataclasses.asdict(part).items()
    usual = type(part)(value)  # The default slope depends on the activation.
    changed = [f"{name}={each}" for name, each in others if each != getattr(usual, name)]
    return " ".join(changed if value == getattr(type(part)(), first) else [value, *changed])


def _items(text: str) -> list[str]:
    text = text.translate(_FULL_WIDTH).removeprefix("torch.Size")
    while text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1].strip().removesuffix(",")
    by_times = re.split(r"[xX*\N{MULTIPLICATION SIGN}]", text)
    return by_times if len(by_times) > 1 else re.split(r"\s*[,;]\s*|\s+", text)


_SUMMARY = r"(?i:(?:grand |sub)?(?:totals?|sum|average):?)$"
# A spreadsheet would run a cell that starts with = + - or @ as a formula, in full width too. The
# reader would take the others for a comment, the start of a list, or a row of sums.
_ACTIVE = re.compile(
    rf"'*(?:[=+\-@\uff1d\uff0b\uff0d\uff20#]|(?:torch\.Size)?[(\[][\d.:()\[\] ,]+$|{_SUMMARY})"
)
# Not all that is unprintable: emoji and Persian need their joiners.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")
is_summary = re.compile(_SUMMARY).match


def guarded(name: str) -> str:
    """A name for a CSV cell: one line that neither a spreadsheet nor a terminal obeys.

    The apostrophe is the spreadsheets' own mark for plain text.
    """
    name = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], " ".join(name.split()))
    return f"'{name}" if _ACTIVE.match(name) else name


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and _ACTIVE.match(text) else text
