"""Checks and times each direction on more than 2^31 elements, and on half as many.

Needs a GPU with 60 GiB.

    python benchmarks/huge.py
"""

import math
import tempfile

import torch

import convtune
from convtune.bench.contender import TUNED_AT_ONCE, torch_call
from convtune.problem import DIRECTIONS
from convtune.tuning.case import Case

RUNS = 5


def seconds_and_winner(problem: convtune.Problem) -> tuple[float, str]:
    winner = convtune.tune(problem).best.chain
    case = Case(problem)
    call = torch_call(problem, case.operands)
    if failure := case.check(call())[1]:
        raise SystemExit(f"{problem}: {failure}")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(RUNS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / RUNS, winner


def main() -> None:
    for direction in DIRECTIONS:
        whole = convtune.Problem(
            (256, 64, 384, 384), (64, 64, 3, 3), padding=1, direction=direction, dtype="bfloat16"
        )
        half = whole.replace(input=(128, *whole.input[1:]))
        (large, winner), (small, _) = seconds_and_winner(whole), seconds_and_winner(half)
        print(
            f"{direction}: {math.prod(whole.input)} elements are right, in {large * 1e3:.2f} ms: "
            f"{2 * small / large:.0%} of the throughput at half the size ({winner})"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store, convtune.enabled(cache_dir=store, **TUNED_AT_ONCE):
        main()
