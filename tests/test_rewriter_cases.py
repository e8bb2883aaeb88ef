"""XLA's own test cases, read from the shared folder, which is no part of the repository."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from rewriter_support import assert_same, by_jax, by_reading, one_thread, operands  # noqa: F401

from convtune import Unsupported
from convtune.rewriter import parse, readings, rewrite

# Read at import: the store fixture clears these variables for each test.
SHARED = Path(os.environ.get("CONVTUNE_TEST_SHARED") or Path(__file__).parents[2] / "shared")
FILE = SHARED / "outside" / "rewriter_cases.json"
CASES = json.loads(FILE.read_text())["cases"] if FILE.exists() else []
ABSENT = pytest.mark.skip(reason=f"needs {FILE}; CONVTUNE_TEST_SHARED names another folder")

every_case = pytest.mark.parametrize(
    "case", [pytest.param(c, id=c["name"]) for c in CASES] or [pytest.param(None, marks=ABSENT)]
)


def text_of(case, dtype="f32"):
    def array(shape):
        return f"{dtype}[{','.join(map(str, shape))}]"

    source, shape = case["rhs_source"], case["rhs_shape"]
    if source.startswith("reshape"):
        shape = [size for size in shape if size != 1]
    lines = [
        f"w = {array(shape)} " + ("constant({...})" if source == "constant" else "parameter(1)")
    ]
    if case["rhs_fed_by_reverse"]:
        axes = ",".join(map(str, case["reverse_dimensions"]))
        lines.append(f"r = {array(shape)} reverse(w), dimensions={{{axes}}}")
    if source.startswith("reshape"):
        lines.append(f"s = {array(case['rhs_shape'])} reshape({lines[-1][0]})")
    window = dict(case["window"])
    window["pad"] = map("{}_{}".format, window.pop("pad_low"), window.pop("pad_high"))
    window["rhs_reversal"] = map(int, window["rhs_reversal"])
    fields = " ".join(f"{name}={'x'.join(map(str, values))}" for name, values in window.items())
    names = ("dim_labels", "feature_group_count", "batch_group_count")
    lines.append(
        f"c = {array(case['out_shape'])} convolution({array(case['lhs_shape'])} x, {lines[-1][0]})"
        f", window={{{fields}}}, {', '.join(f'{name}={case[name]}' for name in names)}"
        + ", convolution_kind=fprop"
        * (case.get("outcome_today") == "unchanged")
    )
    return "\n".join(lines)


@every_case
def test_it_is_classified_as_xla_classifies_it(case):
    first = rewrite(text_of(case))
    offered = [each.direction for each in (first, *first.alternatives) if each.a == "lhs"]

    assert first.direction == (case["expected_today"] or "forward")
    assert case["expected_2018"] in (None, *offered)
    low, high = zip(*first.core.padding, strict=True)
    window = {"stride": first.core.stride, "pad_low": low, "pad_high": high}
    for name, wanted in (case["asserted_call_window"] or {}).items():
        assert all(w in (None, got) for w, got in zip(wanted, window[name], strict=True)), name
    for dtype in case.get("rejected_dtypes", ()):
        with pytest.raises(Unsupported):
            rewrite(text_of(case, dtype))


def affordable(conv):
    """At most 2, 3 and 4 of the three kinds of channel, and no axis of 256, which takes minutes."""
    lhs, rhs = np.array(conv.lhs_shape), np.array(conv.rhs_shape)
    (batch, features, *lhs_axes), (filters, width, *rhs_axes), _ = conv.dimensions
    lhs[batch], rhs[filters] = min(lhs[batch], 2), min(rhs[filters], 4)
    lhs[features] = rhs[width] = min(rhs[width], 3)
    if min(rhs[rhs_axes]) >= 256:
        lhs[lhs_axes] -= 240
        rhs[rhs_axes] -= 240
    return conv.replace(lhs_shape=lhs, rhs_shape=rhs)


@every_case
def test_every_reading_computes_what_jax_computes(case):
    conv = affordable(parse(text_of(case)))
    lhs, rhs = operands(conv)
    wanted = by_jax(conv, lhs, rhs)

    assert len(readings(conv)) == 6
    for reading in readings(conv):
        assert_same(by_reading(reading, lhs, rhs), wanted, reading)
