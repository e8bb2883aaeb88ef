"""PyTorch's global switches that change what a convolution may do."""

import contextlib
from collections.abc import Iterator

import torch


def conv_allows_tf32() -> bool:
    # The older allow_tf32 getter raises once a program has used the newer switches.
    return bool(torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32")


def wants_determinism() -> bool:
    return torch._C._get_cudnn_deterministic() or torch.are_deterministic_algorithms_enabled()


def matmul_precision(device: torch.device) -> str:
    """How torch.matmul treats float32 operands here: "ieee", "tf32" or "bf16"."""
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    return str(torch._C._get_fp32_precision_getter(backend, "matmul")).replace("none", "ieee")


def cpu_conv_is_exact() -> bool:
    """False once the user has let oneDNN round float32 operands."""
    return torch._C._get_fp32_precision_getter("mkldnn", "conv") in ("none", "ieee")


def snapshot() -> tuple[object, ...]:
    """Everything that, once changed, calls for another decision or other result strides."""
    return (
        conv_allows_tf32(),
        cpu_conv_is_exact(),
        wants_determinism(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_mkldnn_enabled(),
    )


@contextlib.contextmanager
def deterministic_cudnn() -> Iterator[None]:
    before = torch._C._get_cudnn_deterministic()
    torch._C._set_cudnn_deterministic(True)
    try:
        yield
    finally:
        if not before:  # Of two threads, the second must not leave it on.
            torch._C._set_cudnn_deterministic(False)


def is_warming_up_for_a_graph() -> bool:
    """In torch.compile's one run before a capture, for which it clears this flag."""
    is_set = getattr(torch._C, "_cuda_get_conv_benchmark_empty_cache", None)
    return is_set is not None and not is_set()


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
