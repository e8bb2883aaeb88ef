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
from convtune.launch.program import Offset, Slot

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
_MERGED_AT_ONCE = (4, 8, 16)
_RESIDENT = 3  # Blocks on each multiprocessor. There is one wave of them.
MOMENTS_BYTES = 12  # In shared memory.
PART_BYTES = 16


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


def prologue_constants(problem: Problem) -> Constants:
    own = {"EXISTS": problem.has_prologue, "IS_AFFINE": problem.prologue.affine != "none"}
    return {"Prologue": own | _activation(problem.prologue)}


def prologue_fields(problem: Problem) -> Fields:
    """The struct AffineTable."""
    affine = problem.prologue.affine
    return {
        "scale": NULL if affine == "none" else operand_slot("source_scale"),
        "shift": NULL if affine == "none" else operand_slot("source_shift"),
        "image_step": problem.shapes[0][1] * (affine == "sample"),
    }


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


def statistics_sets(problem: Problem) -> int:
    """How many means each channel has."""
    return problem.input[0] if problem.reductions.statistics == "sample" else 1


def statistics_schedule(problem: Problem, hardware: Hardware, workspace_bytes: int) -> Schedule:
    """It splits a channel among fewer blocks if their parts would not fit in so much workspace."""
    result, width = problem.shapes[2], statistics_width(problem)
    sets, channels = statistics_sets(problem), result[1]
    plane = 1 if problem.channels_innermost else math.prod(result[2:])
    columns = channels // width if plane == 1 else channels
    items = math.prod(result) // (sets * columns * width)
    if plane == 1:
        lanes = ceil_div(columns, ceil_div(columns, _MOST_LANES))
        lanes += lanes % 2 * (lanes < columns)  # So that slabs share no 32-byte sector.
        walkers = _WIDE_BLOCK // lanes
    else:
        walkers = min(round_up(ceil_div(items, _AT_ONCE), 32), _WIDE_BLOCK)
        lanes = min(columns, _WIDE_BLOCK // walkers)
    bytes_a_split = PART_BYTES * sets * channels
    filling = _RESIDENT * hardware.processors // (sets * ceil_div(columns, lanes))
    splits = max(min(workspace_bytes // bytes_a_split, filling, items // (_AT_ONCE * walkers)), 1)
    compiled = {"AT_ONCE": _AT_ONCE, "MERGES": False, "COUNT": width, "CHANNELS_LAST": plane == 1}
    first = _statistics_launch(
        problem,
        compiled,
        (columns, items),
        (lanes, walkers, splits),
        {"items_a_plane": divisor(max(plane // width, 1))},
    )
    if splits == 1:
        return Schedule([first])
    return Schedule([first, merging_launch(problem, splits, splits)], splits * bytes_a_split)


def merging_launch(
    problem: Problem,
    parts: int,
    parts_a_tile: int,
    set_points: int = 1,
    tile_points: int = 1,
    workspace_offset: int = 0,
) -> Launch:
    """Each channel of each set has room for `parts`, which its tiles fill as far as they reach."""
    channels = problem.shapes[2][1]
    # Each further round of loads would be another trip to the L2 cache, with the GPU mostly idle.
    at_once = next((n for n in _MERGED_AT_ONCE if n * _WIDE_BLOCK >= parts), _MERGED_AT_ONCE[-1])
    walkers = min(ceil_div(parts, _MERGED_AT_ONCE[0]), _WIDE_BLOCK)
    compiled = {"AT_ONCE": at_once, "MERGES": True, "COUNT": 1, "CHANNELS_LAST": False}
    changed = {
        "parts": Offset(Slot.WORKSPACE, workspace_offset),
        "tile_points": divisor(tile_points),
        "set_points": set_points,
        "parts_a_tile": parts_a_tile,
    }
    threads = (min(channels, _WIDE_BLOCK // walkers), walkers, 1)
    return _statistics_launch(problem, compiled, (channels, parts), threads, changed)


def _statistics_launch(
    problem: Problem,
    compiled: Constants,
    work: tuple[int, int],
    threads: tuple[int, int, int],
    changed: Fields,
) -> Launch:
    (columns, items), (lanes, walkers, splits) = work, threads
    slabs = ceil_div(columns, lanes)
    arguments = {
        "source": Slot.OUT,
        "parts": Slot.WORKSPACE,
        "mean": operand_slot("mean"),
        "variance": operand_slot("variance"),
        "lanes": divisor(lanes),
        "walkers": divisor(walkers),
        "slabs": divisor(slabs),
        "splits": divisor(splits),
        "items_a_plane": divisor(1),
        "columns": columns,
        "items": items,
        "tile_points": divisor(1),
        "set_points": 1,
        "parts_a_tile": 1,
        **changed,
    }
    compiled = {"THREADS": _WIDE_BLOCK, "MIN_BLOCKS": _RESIDENT, **compiled}
    channels_a_thread = compiled["COUNT"] if compiled["CHANNELS_LAST"] else 1
    blocks = statistics_sets(problem) * splits * slabs
    grid = blocks, lanes * walkers, MOMENTS_BYTES * _WIDE_BLOCK * channels_a_thread
    return Launch("statistics.cu", problem.dtype, compiled, *grid, arguments, starts_early=True)


def passes_seconds(problem: Problem, hardware: Hardware) -> float:
    """At best, if each part of the fusion reads and writes its tensors in a pass of its own."""
    source, _, result = (math.prod(shape) * problem.dtype.itemsize for shape in problem.shapes)
    moved = (
        2 * source * problem.has_prologue,
        (2 + problem.epilogue.has_side_input) * result * problem.has_epilogue,
        result * (problem.reductions.statistics != "none"),
    )
    return sum(max(n / hardware.bandwidth, hardware.launch_seconds / 2) for n in moved if n)
