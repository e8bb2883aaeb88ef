"""A Fusion as kernels take it: the epilogue inside any of them, and each part as its own pass."""

import math
import struct

from convtune.backends.kernels.launches import (
    NULL,
    Constants,
    Fields,
    Launch,
    Schedule,
    Struct,
    divisor,
)
from convtune.backends.program_plan import operand_slot
from convtune.core.arithmetic import ceil_div, round_up
from convtune.core.fusion import ACTIVATIONS, FACTORS, Epilogue, Prologue
from convtune.core.hardware import Hardware
from convtune.core.layouts import MAX_ALIGNMENT
from convtune.core.problem import Problem
from convtune.launch.program import Slot

FIELDS: Fields = {
    "bias": Slot.BIAS,
    "side": Slot.SIDE,
    "scale": Slot.SCALE,
    "side_scale": Slot.SIDE_SCALE,
}

_THREADS = 128
_STEPS = 4
_BLOCKS_A_PROCESSOR = 2  # With fewer, a thread takes a single chunk.
# For statistics.cu:
_WIDE_BLOCK = 256
_AT_ONCE = 8  # Loads that a thread has in flight.
_MOST_LANES = 16
_WAVES = 4  # Blocks for each multiprocessor.
_MOMENTS_BYTES = 12


def _activation(part: Prologue | Epilogue) -> dict[str, object]:
    (slope_bits,) = struct.unpack("<i", struct.pack("<f", part.negative_slope))
    return {"Activation": Struct(ACTIVATIONS[part.activation].cuda), "SLOPE_BITS": slope_bits}


def constants(problem: Problem) -> Constants:
    epilogue = problem.epilogue
    own = {
        "HAS_BIAS": problem.bias,
        "SCALE": FACTORS.index(epilogue.scale),
        "SIDE_SCALE": FACTORS.index(epilogue.side_scale),
    }
    return {"Fused": own | _activation(epilogue)}


def started_constants(problem: Problem) -> Constants:
    """For start() and rest(). Sums that start from the bias need no second binary without one."""
    may_start = problem.epilogue.scale == "one"
    return {"Fused": constants(problem)["Fused"] | {"HAS_BIAS": problem.bias or may_start}}


def started_fields(problem: Problem) -> Fields:
    return FIELDS if problem.bias else {**FIELDS, "bias": NULL}


def finish_launch(problem: Problem, hardware: Hardware) -> Launch:
    """Sizes are arguments, so that a model's layers share a few compiled kernels."""
    chunk, channels = MAX_ALIGNMENT // problem.dtype.itemsize, problem.bias_size
    result = problem.shapes[2]
    chunks, leftovers = divmod(math.prod(result), chunk)
    plane = 1 if problem.channels_innermost else math.prod(result[2:])
    is_short = plane < chunk
    period = math.lcm(channels * plane, chunk) // chunk if is_short else 1
    stride = round_up(_THREADS, period)
    if chunks >= _STEPS * max(stride, _BLOCKS_A_PROCESSOR * hardware.processors * _THREADS):
        steps = _STEPS
    else:
        steps, stride = 1, _THREADS
    blocks = max(ceil_div(ceil_div(chunks, steps * stride) * stride, _THREADS), 1)
    compiled = {
        **constants(problem),
        "THREADS": _THREADS,
        "STEPS": steps,
        "SHORT_PLANES": is_short,
        # For a bias alone the choice between two planes costs less than another binary.
        "RAGGED": not is_short and (plane % chunk != 0 or not problem.is_fused),
    }
    arguments = {
        "out": Slot.OUT,
        "epilogue": FIELDS,
        "plane": divisor(plane),
        "channels": divisor(channels),
        "stride": divisor(stride),
        "blocks": blocks,
        "chunks": chunks,
        "leftovers": leftovers,
    }
    return Launch("finish.cu", problem.dtype, compiled, blocks, _THREADS, 0, arguments)


def prologue_launch(problem: Problem) -> Launch:
    """From a into the start of the workspace."""
    source, affine = problem.shapes[0], problem.prologue.affine
    count = math.prod(source)
    plane = 1 if problem.channels_innermost else math.prod(source[2:])
    run = count if affine == "none" else source[1] if plane == 1 else plane
    width = math.gcd(problem.alignment[0] // problem.dtype.itemsize, run)
    compiled = {
        "Prologue": _activation(problem.prologue),
        "THREADS": _THREADS,
        "STEPS": _STEPS,
        "COUNT": width,
        "IS_AFFINE": affine != "none",
        "CHANNELS_LAST": plane == 1,
    }
    arguments = {
        "source": Slot.A,
        "copy": Slot.WORKSPACE,
        "scale": operand_slot("source_scale"),
        "shift": operand_slot("source_shift"),
        "plane": divisor(plane),
        "channels": divisor(source[1]),
        "sample": divisor(count // source[0] if affine == "sample" else count),
        "vectors": count // width,
    }
    blocks = ceil_div(count // width, _STEPS * _THREADS)
    return Launch("prologue.cu", problem.dtype, compiled, blocks, _THREADS, 0, arguments)


def statistics_width(problem: Problem) -> int:
    """The elements in one load."""
    result = problem.shapes[2]
    plane = 1 if problem.channels_innermost else math.prod(result[2:])
    return math.gcd(MAX_ALIGNMENT // problem.dtype.itemsize, result[1] if plane == 1 else plane)


def statistics_schedule(problem: Problem, hardware: Hardware, workspace_bytes: int) -> Schedule:
    """It splits a channel among fewer blocks if their parts would not fit in so much workspace."""
    result = problem.shapes[2]
    sets, channels = result[0] if problem.reductions.statistics == "sample" else 1, result[1]
    plane = 1 if problem.channels_innermost else math.prod(result[2:])
    width = statistics_width(problem)
    columns = channels // width if plane == 1 else channels
    items = math.prod(result) // (sets * columns * width)

    def launch(columns: int, items: int, splits: int, merges: bool) -> Launch:
        is_last = plane == 1 and not merges
        walkers = min(round_up(ceil_div(items, _AT_ONCE), 32), _WIDE_BLOCK)
        lanes = min(columns, _MOST_LANES if is_last else _WIDE_BLOCK // walkers)
        walkers, slabs = _WIDE_BLOCK // lanes if is_last else walkers, ceil_div(columns, lanes)
        filling = _WAVES * hardware.processors // (sets * slabs)
        splits = max(min(splits, filling, items // (_AT_ONCE * walkers)), 1)
        compiled = {"THREADS": _WIDE_BLOCK, "AT_ONCE": _AT_ONCE, "MERGES": merges}
        compiled |= {"COUNT": 1 if merges else width, "CHANNELS_LAST": is_last}
        arguments = {
            "source": Slot.OUT,
            "parts": Slot.WORKSPACE,
            "mean": operand_slot("mean"),
            "variance": operand_slot("variance"),
            "lanes": divisor(lanes),
            "walkers": divisor(walkers),
            "slabs": divisor(slabs),
            "splits": divisor(splits),
            "items_a_plane": divisor(max(plane // width, 1)),
            "columns": columns,
            "items": items,
        }
        shared_bytes = _MOMENTS_BYTES * _WIDE_BLOCK * (width if is_last else 1)
        grid = sets * splits * slabs, lanes * walkers, shared_bytes
        return Launch("statistics.cu", problem.dtype, compiled, *grid, arguments)

    bytes_a_split = _MOMENTS_BYTES * sets * channels
    first = launch(columns, items, workspace_bytes // bytes_a_split, merges=False)
    if (splits := first.arguments["splits"]["value"]) == 1:
        return Schedule([first])
    return Schedule([first, launch(channels, splits, 1, merges=True)], splits * bytes_a_split)


def passes_seconds(problem: Problem, hardware: Hardware) -> float:
    """At best, if each part of the fusion reads and writes its tensors in a pass of its own."""
    source, _, result = (math.prod(shape) * problem.dtype.itemsize for shape in problem.shapes)
    moved = (
        2 * source * problem.has_prologue,
        (2 + problem.epilogue.has_side_input) * result * problem.has_epilogue,
        result * (problem.reductions.statistics != "none"),
    )
    return sum(max(n / hardware.bandwidth, hardware.launch_seconds / 2) for n in moved if n)
