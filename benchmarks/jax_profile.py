"""Where a JAX program's time goes, from jax.profiler's trace. It needs no TensorBoard."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

SHOWN, NAME_WIDTH = 22, 90


def print_kernels(title: str, run: Callable[[], object], steps: int) -> None:
    """`run` does `steps` steps, and waits for them."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        (path,) = Path(folder).rglob("*.xplane.pb")
        events = list(kernels_in(jax.profiler.ProfileData.from_file(str(path))))
    if not events:
        print(f"\n{title}: the trace has no kernels. On a GPU, the profiler needs CUPTI.")
        return

    nanoseconds, calls = Counter[str](), Counter[str]()
    for name, _, duration in events:
        nanoseconds[name] += duration
        calls[name] += 1
    span = max(start + duration for _, start, duration in events) - min(e[1] for e in events)
    print(
        f"\n{title}, a step: {len(events) / steps:.0f} kernels take "
        f"{nanoseconds.total() / steps / 1e6:.2f} ms of {span / steps / 1e6:.2f} ms"
    )
    print(f"{'us':>8} {'calls':>5}  kernel")
    longest = nanoseconds.most_common(SHOWN)
    for name, duration in longest:
        print(f"{duration / steps / 1e3:8.1f} {calls[name] / steps:5.0f}  {name[:NAME_WIDTH]}")
    rest = nanoseconds.total() - sum(duration for _, duration in longest)
    print(f"{rest / steps / 1e3:8.1f} {'':5}  all others", flush=True)


def kernels_in(profile: Any) -> Iterator[tuple[str, int, int]]:
    """Name, start and nanoseconds. On the CPU, XLA's operations stand in for kernels."""
    on_gpu = jax.default_backend() == "gpu"
    for plane in profile.planes:
        if plane.name.startswith("/device:GPU") != on_gpu:
            continue
        for line in plane.lines:
            # A GPU's other lines repeat its streams' kernels, grouped by operation or module.
            if on_gpu and not line.name.startswith("Stream"):
                continue
            for event in line.events:
                if on_gpu or "hlo_op" in dict(event.stats):
                    yield without_numbers(event.name), int(event.start_ns), int(event.duration_ns)


def without_numbers(name: str) -> str:
    """XLA numbers its fusions differently in each program, so only their kinds compare."""
    return name.rstrip("0123456789._") if "fusion" in name or "." in name else name
