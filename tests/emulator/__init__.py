"""Runs the CUDA kernels' own source on the CPU, thread by thread, so that CI can check them."""

import atexit
import ctypes
import functools
import hashlib
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from convtune.backends.kernels.launches import read
from convtune.backends.program_plan import slot_words
from convtune.launch.program import Call, Pointer, Program

HERE = Path(__file__).parent
PRELUDES = ("hopper", "queue", "functions")
FAULTS = {1: "out of bounds", 2: "misaligned", 3: "deadlock", 4: "shared memory overrun"}
FLAGS = (
    *("-std=c++20", "-shared", "-fPIC", "-fwrapv", "-w", "-pipe"),
    *("-fvisibility-inlines-hidden", "-fno-gnu-unique", "-Wl,-Bsymbolic"),
)
# Building takes longer than running. The libraries that a kernel needs come with the runtime.
KERNEL_FLAGS = ("-O0", "-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables")


@functools.cache
def _folder():
    folder = tempfile.mkdtemp(prefix="convtune-emulator-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@functools.cache
def _build(source, *flags):
    path = _folder() / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
    command = ["g++", *FLAGS, *flags, "-x", "c++", "-", "-o", path]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:3000]
    return path


@functools.cache
def _runtime():
    return ctypes.CDLL(_build((HERE / "runtime.cpp").read_text(), "-O2"), ctypes.RTLD_GLOBAL)


def _library(launch):
    checks = [
        f'static_assert(__builtin_offsetof(Arguments, {name}) == {offset}, "{name}");'
        for name, offset, _ in launch.layout()
    ]
    checks.append(f"static_assert(sizeof(Arguments) <= {8 * len(launch.words())});")
    kinds = ["Arguments", *["TensorMap"] * len(launch.maps)]
    parameters = ", ".join(f"*(const {kind}*)given[{i}]" for i, kind in enumerate(kinds))
    body = f"run_thread([&] {{ {launch.entry}({parameters}); }});"
    entry = f'extern "C" void entry(const void* const* given) {{ {body} }}'
    twins = [f"{name}.h" for name in PRELUDES if read(f"{name}.cuh") in launch.prelude]
    headers = ["intrinsics.h", *twins]
    intrinsics = "".join((HERE / name).read_text() for name in headers)
    source = "\n".join([launch.source(intrinsics), *checks, entry])
    _runtime()
    return ctypes.CDLL(_build(source, *KERNEL_FLAGS))


def _entry(library):
    return ctypes.cast(library.entry, ctypes.c_void_p).value


def _assert_waited(launch, library):
    counters = [ctypes.c_int.in_dll(library, name) for name in ("early_accesses", "early_ends")]
    accesses, ends = (counter.value for counter in counters)
    for counter in counters:
        counter.value = 0
    if "SideBySide" not in launch.source():  # Such copies have nothing to wait for.
        assert not accesses, f"{launch.file}: touched memory before its wait"
        assert not ends, f"{launch.file}: ended before its wait"


def _parameters(launch):
    pointers = [Pointer(launch.words())]
    for each in launch.maps:
        numbers = [len(each.sizes), each.rows, each.row_bytes]
        for values, room in ((each.sizes, 5), (each.lower, 3), (each.upper, 3), (each.strides, 4)):
            numbers += [*values, *[0] * (room - len(values))]
        pointers.append(
            Pointer([each.address, *struct.unpack("<9q", struct.pack("<18i", *numbers))])
        )
    return Pointer(pointers)


def _call(launch, library):
    grid = launch.blocks, launch.threads, launch.shared_bytes
    return Call(_runtime().emulator_launch, [_entry(library), *grid, _parameters(launch)])


def unguarded(launch):
    """A call for a plan, whose addresses are not known here: all of memory is in bounds."""
    _runtime().emulator_set_buffers((ctypes.c_int64 * 3)(1, 1 << 62, True), 1)
    return _call(launch, _library(launch))


def run(schedule, operands, sums_bias, workspace=None):
    """On CPU tensors. The arguments travel through a Program, as they do on a GPU."""
    runtime = _runtime()
    if workspace is None:
        workspace = torch.full([schedule.workspace_bytes], 255, dtype=torch.uint8)
    written = [operands.out, workspace, *[operands.bias] * sums_bias]
    written += map(operands.extras.get, ("mean", "variance"))
    tensors = [t for t in (*operands.values, workspace) if torch.is_tensor(t)]
    buffers = [(t.data_ptr(), t.nbytes, any(t is each for each in written)) for t in tensors]
    words = [word for buffer in buffers for word in buffer]
    runtime.emulator_set_buffers((ctypes.c_int64 * len(words))(*words), len(tensors))
    addresses, extras = slot_words(operands, workspace)
    loaded = [(launch, _library(launch)) for launch in schedule.launches]
    calls = [_call(launch, library) for launch, library in loaded]
    index, status = Program(calls).interpret([*addresses, 0, *extras])
    assert not status, f"{schedule.launches[index].file}: {FAULTS[status]}"
    for launch, library in loaded:
        _assert_waited(launch, library)
