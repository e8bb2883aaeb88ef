"""ResNet-50's layers with bias, side input and ReLU, channels-last, at batch 128.

convtune runs in bfloat16 beside eager PyTorch, in float16 beside torch.cudnn_convolution_add_relu,
and on the 3x3 layers in int8 beside its own bfloat16. PyTorch has cudnn.benchmark on. Device time
is the median replay of a CUDA graph, the rivals taking turns. Every convtune result is checked.

    python benchmarks/fused.py [--cache-dir FOLDER] [--only-3x3]
    python benchmarks/fused.py --device cpu --workload FILE    # Without cuDNN's rival.
"""

import os
import statistics
import tempfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from harness.output import Output, parser_for

import convtune
from convtune.backends.base import Operands
from convtune.bench.contender import TUNED_AT_ONCE
from convtune.bench.session import in_turns
from convtune.bench.timers import CallTimer
from convtune.formats.selection import Selection
from convtune.formats.workloads import read_workload
from convtune.tuning.case import Case

ROUNDS = 5
EPILOGUE = convtune.Epilogue("relu", side_scale="one")

Call = Callable[[], torch.Tensor]


def problems(options: Namespace) -> dict[str, convtune.Problem]:
    chosen = Selection(dtype=("bfloat16",), layout=("channels_last",), direction=("forward",))
    entries = chosen.entries(read_workload(options.workload), options.device)
    return {e.layer.name: e.problem.replace(bias=True, epilogue=EPILOGUE) for e in entries}


def window(problem: convtune.Problem) -> tuple[object, ...]:
    return problem.stride, [low for low, _ in problem.padding], problem.dilation, problem.groups


def checked(case: Case, call: Call) -> Call:
    if failure := case.check(case.operands._replace(out=call()))[1]:
        raise SystemExit(f"{case.problem}: {failure}")
    return call


def inputs(operands: Operands) -> tuple[Any, ...]:
    x, w, _, bias, extras = operands
    return x, w, bias, extras["side"], extras.get("scale", 1.0), extras.get("side_scale", 1.0)


def ours(case: Case) -> Call:
    x, w, bias, side, scale, side_scale = inputs(case.operands)
    fused = {"scale": scale, "side_input": side, "side_scale": side_scale, "activation": "relu"}
    return checked(case, lambda: convtune.fused_conv(x, w, bias, *window(case.problem), **fused))


def ours_in_vectors(case: Case) -> Call:
    """TensorFlow's own int8 formats."""
    x, w, bias, side, scale, side_scale = inputs(case.operands)
    x, w, side = (t.view(len(t), -1, *t.shape[2:], 4) for t in (x, w, side))
    given = (x, w, bias, (1, 1, *case.problem.stride), "SAME", scale, side_scale, side, "Relu")
    formats, shape = ("NCHW_VECT_C", "OIHW_VECT_I"), case.problem.output
    return checked(
        case, lambda: convtune.fused_conv2d_bias_activation(*given, *formats).view(shape)
    )


def eager(problem: convtune.Problem, operands: Operands) -> Call:
    x, w, bias, side, _, _ = inputs(operands)
    return lambda: F.conv2d(x, w, bias, *window(problem)).add_(side).relu_()


def cudnn_fused(problem: convtune.Problem, operands: Operands) -> Call:
    x, w, bias, side, _, _ = inputs(operands)
    return lambda: torch.cudnn_convolution_add_relu(x, w, side, 1.0, bias, *window(problem))


def microseconds(calls: dict[str, Call], on_gpu: bool) -> dict[str, float]:
    for call in calls.values():
        call()
    samplers = [CallTimer(call, on_gpu).device_seconds for call in calls.values()]
    return {name: s * 1e6 for name, s in zip(calls, in_turns(samplers, ROUNDS), strict=True)}


def main(options: Namespace) -> None:
    output = Output(options)
    torch.backends.cudnn.benchmark = True
    if on_gpu := options.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # The default one cannot be captured.
    pairs = [("bfloat16", "eager"), ("float16", "add_relu")]
    pairs += [("int8", "bfloat16"), ("int8 NCHW_VECT_C", "bfloat16")]
    ratios = defaultdict(list)
    for name, problem in problems(options).items():
        variants = {"bfloat16": problem, "float16": problem.replace(dtype="float16")}
        if problem.weight[2:] == (3, 3):
            variants["int8"] = problem.replace(dtype="int8")
            vectors = {"layout": "channels_first", "vectored": True, "padding": "same"}
            variants["int8 NCHW_VECT_C"] = variants["int8"].replace(**vectors)
        elif options.only_3x3:
            continue
        cases = {key: Case(each, seed=1) for key, each in variants.items()}
        calls = {
            key: (ours_in_vectors if case.problem.vectored else ours)(case)
            for key, case in cases.items()
        }
        calls["eager"] = eager(problem, cases["bfloat16"].operands)
        if on_gpu:
            calls["add_relu"] = cudnn_fused(problem, cases["float16"].operands)
        times = microseconds(calls, on_gpu)
        for own, rival in pairs:
            if own in times and rival in times:
                ratios[own, rival].append(times[rival] / times[own])
        winners = {
            dtype: convtune.tune(case.problem).best.algorithm for dtype, case in cases.items()
        }
        figures = (
            f"{key} {time:.1f} {winners.get(key, '')}".strip() for key, time in times.items()
        )
        output.emit("layer", f"{name:12} {', '.join(figures)}", name=name, microseconds=times)
    for (own, rival), values in ratios.items():
        mean = statistics.geometric_mean(values)
        text = f"{own} over {rival}: {mean:.2f}x on {len(values)} layers, worst {min(values):.2f}x"
        output.emit("summary", text, own=own, rival=rival, speedup=mean)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--workload", default="resnet50")
    parser.add_argument("--cache-dir", help="convtune's store; default: an empty one")
    parser.add_argument("--only-3x3", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["CONVTUNE_CACHE_DIR"] = options.cache_dir or empty
        # Not enable(), which would also take over the rivals' convolutions.
        os.environ |= {f"CONVTUNE_{name.upper()}": str(v) for name, v in TUNED_AT_ONCE.items()}
        main(options)
