"""Sorts a profile's kernels into four kinds, by their names and their operators'."""

import re
from collections import Counter

KINDS = ["convolution", "products", "pointwise", "copies"]
_TOP = 25
# The first match in "kernel @ operator" decides. Inductor names a kernel after all the operators
# around it, convolutions included, so its copies count as pointwise.
_RULES = [
    (r"^convtune_(pointwise|channelwise|max_pool|statistics|prologue|finish)", "pointwise"),
    (r"^convtune_rearrange", "copies"),
    (r"^convtune_", "convolution"),
    (r"^triton_tem", "products"),
    (r"^triton_", "pointwise"),
    (r"copy|memcpy|memset|fill|nchwtonhwc|nhwctonchw|transpose.*@|padding|_pad|upsample", "copies"),
    # cuDNN has norms too, and the softmax of a loss is no attention.
    (r"elementwise|reduce_kernel|@.*(norm|log_softmax)", "pointwise"),
    (r"attention|sdpa|flash|fmha|softmax", "products"),
    (r"conv(?!ert)|fprop|dgrad|wgrad|cudnn", "convolution"),
    (r"gemm|nvjet|cutlass|cublas|aten::\w*mm$", "products"),
    (r"", "pointwise"),
]


def kind_of(kernel: str, operator: str) -> str:
    # A library's template arguments mention copies and padding, whatever the kernel does.
    name = kernel if "at::native" in kernel else kernel.partition("<")[0]
    text = f"{name} @ {operator}".lower()
    return next(kind for pattern, kind in _RULES if re.search(pattern, text))


def summarize(rows: list[dict]) -> dict[str, object]:
    """Milliseconds by kind, and the kernels that took longest, from the rows of kernel_times."""
    kinds, times, calls = dict.fromkeys(KINDS, 0.0), Counter(), Counter()
    for row in rows:
        key = row["kernel"], kind_of(row["kernel"], row["operator"])
        kinds[key[1]] += row["microseconds"] / 1e3
        times[key] += row["microseconds"] / 1e3
        calls[key] += row["calls"]
    top = [
        {"name": name[:240], "kind": kind, "ms": ms, "calls": calls[name, kind]}
        for (name, kind), ms in times.most_common(_TOP)
    ]
    return {"device_ms": kinds, "kernels": top}
