"""Programs of C calls, in both executors. On the CPU, callbacks stand in for cuDNN."""

import ctypes
import dataclasses
import struct

import pytest
import torch
import torch.nn.functional as F
from launch_support import Callbacks, call
from support import favouring, results, run_python

import convtune
from convtune.backends import registry
from convtune.core.errors import LibraryError
from convtune.core.problem import DIRECTIONS
from convtune.core.settings import Settings
from convtune.integrations.torch import dynamic_shapes, operators
from convtune.launch import native
from convtune.launch.libraries import find_or_build
from convtune.launch.program import (
    Call,
    Offset,
    Pointer,
    Program,
    Result,
    Slot,
    execute_on,
    float_word,
)
from convtune.runtime import autotuner

BASES = [1000, 2000, 3000, 4000, 5000, 6000]  # a, b, out, bias, workspace and stream.


def words(address, count):
    return (ctypes.c_int64 * count).from_address(address)


@pytest.fixture
def execute(launcher, monkeypatch):
    library = native.load(Settings.of()) if launcher == "native" else None
    monkeypatch.setattr(native, "loaded", lambda: library)
    return lambda program, bases=BASES: execute_on(program, 0, bases)


def test_holes_are_filled_anew_on_each_run(execute):
    seen = []
    slots = [Slot.A, Slot.B, Slot.OUT, Slot.BIAS, Slot.WORKSPACE, Slot.STREAM]
    constants = [-1, 2**62, *range(7)]
    record = call(
        lambda *given: seen.append(list(given)) or 0, *slots, Offset(Slot.B, 24), *constants
    )
    program = Program([record])

    execute(program)
    execute(program, [1, 2, 3, 4, 5, 6])

    assert seen == [[*BASES, 2024, *constants], [1, 2, 3, 4, 5, 6, 26, *constants]]


def test_any_later_operand_has_a_slot(execute):
    seen = []
    later = Slot.at(40)
    program = Program([call(lambda *given: seen.extend(given) or 0, later, Offset(later, 8))])

    execute(program, [*BASES, *range(104, 141)])
    execute(program)

    assert [Slot.at(i) for i in (0, 3, 4)] == [Slot.A, Slot.BIAS, Slot.SIDE]
    assert seen == [140, 148, 0, 8]


def test_closing_calls_follow_a_failure_too(execute):
    seen = []
    first, failing, skipped, closing = (
        call(lambda word: seen.append(word) or word % 2 * word, number) for number in (2, 3, 4, 5)
    )

    with pytest.raises(LibraryError, match="status 3"):
        execute(Program([first, failing, skipped], [closing]))

    assert seen == [2, 3, 5]


def test_pointers_nest_and_results_last_for_one_run(execute):
    seen = []
    counter = Pointer([40])

    def count(address):
        words(address, 1)[0] += 2
        return 0

    def read(result, address):
        first, inner = words(address, 2)
        single, double = struct.unpack("<f4xd", ctypes.string_at(inner, 16))
        seen.append((result, first, single, double))
        return 0

    floats = Pointer([float_word(-1.5, False), float_word(-0.1, True)])
    program = Program(
        [call(count, counter), call(read, Result(counter), Pointer([Slot.OUT, floats]))]
    )
    execute(program)
    execute(program)

    assert seen == [(42, 3000, -1.5, -0.1)] * 2


def test_a_failing_status_ends_the_run(execute):
    seen = []
    failing = Call(ctypes.CDLL(None).abs, [-7])
    program = Program(
        [call(lambda: seen.append(1) or 0), failing, call(lambda: seen.append(2) or 0)]
    )

    with pytest.raises(LibraryError, match=r"^abs failed with status 7$"):
        execute(program)
    assert seen == [1]


def test_a_malformed_program_is_refused():
    with pytest.raises(ValueError, match="at most 24 arguments, got 25"):
        Program([call(print, *range(25))])
    with pytest.raises(TypeError, match="a call's own argument"):
        Program([call(print, Pointer([Result(Pointer([0]))]))])


@pytest.fixture
def library(launcher, monkeypatch):
    """The winner wherever it applies. `.in_python` counts the calls that reach Python's kernels."""
    library = Callbacks()
    library.in_python = 0
    find_entry = dynamic_shapes.find_entry

    def counted(*arguments):
        library.in_python += not dynamic_shapes.reentrancy.is_inside_convtune()
        return find_entry(*arguments)

    monkeypatch.setattr(dynamic_shapes, "find_entry", counted)
    autotuner.forget()
    registry.add(library)
    with favouring("callbacks"):
        yield library


def operands(rank=2):
    """Mixed layouts and a sliced bias, so that entries have operands to copy."""
    x = torch.randn(2, *[6] * rank, 4).movedim(-1, 1)
    return x, torch.randn(4, 4, *[3] * rank), torch.randn(8)[::2]


def second_step(library, function, rank=2):
    """Checks a step on fresh data, once the calls are known. Returns the directions that ran."""
    tensors = operands(rank)
    wanted = results(function, *tensors)
    with convtune.enabled():
        results(function, *operands(rank))
        library.runs.clear()
        library.in_python = 0
        got = results(function, *tensors)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4, check_stride=True)
    return sorted(library.runs)


@pytest.mark.parametrize("fuses_bias", [False, True])
@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d", "conv_transpose2d"])
def test_an_entry_runs_its_programs(library, launcher, name, fuses_bias):
    library.fuses_bias = fuses_bias

    assert second_step(library, getattr(F, name), int(name[-2])) == sorted(DIRECTIONS)
    assert library.in_python == (0 if launcher == "native" else 2)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("function", [F.conv2d, F.conv_transpose2d], ids=["plain", "transposed"])
def test_the_other_results_are_left_to_pytorch(library, launcher, function, direction):
    library.directions = [direction]

    assert second_step(library, function) == [direction]
    assert library.in_python == (0 if launcher == "native" else 2)


@pytest.mark.parametrize("fuses_bias", [False, True])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_a_known_call_of_conv_runs_its_programs(library, launcher, name, fuses_bias, monkeypatch):
    library.fuses_bias, ours, entered = fuses_bias, getattr(convtune, name), []
    answer = operators.answer
    monkeypatch.setattr(operators, "answer", lambda call: entered.append(1) or answer(call))
    for _ in range(2):  # The first call of a process installs the launcher's kernels.
        results(ours, *operands())
    library.runs.clear()
    entered.clear()
    tensors = operands()

    got = results(ours, *tensors)

    torch.testing.assert_close(
        got, results(getattr(F, f"{name}2d"), *tensors), rtol=1e-4, atol=1e-4
    )
    assert sorted(library.runs) == sorted(DIRECTIONS)
    assert len(entered) == (0 if launcher == "native" else 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out_shape": [2, 4, 6]}, r"must have the shapes .*\(2, 4, 7\)\), got .*\(2, 4, 6\)"),
        ({"b": torch.ones(4, 4, 3).half()}, "b must be torch.float32"),
        ({"bias": torch.ones(3)}, r"there are 4, but bias has shape \(3,\)"),
    ],
)
def test_no_program_is_given_a_tensor_that_does_not_fit(changes, message):
    window = ([1], [0], [0], [1], 1, False, None, True)
    tensors = (torch.ones(2, 4, 9), torch.ones(4, 4, 3), None)
    given = operators.ConvolveCall(*tensors, "forward", [2, 4, 7], *window)

    with pytest.raises(convtune.InvalidProblem, match=message):
        operators.convolve(*given._replace(**changes)[:13])


def test_when_a_program_fails_pytorch_stands_in(library):
    tensors = operands()
    wanted = results(F.conv2d, *tensors)
    with convtune.enabled():
        results(F.conv2d, *tensors)
        library.status = 3
        with pytest.warns(convtune.ConvtuneWarning, match="failed with status 3") as caught:
            got = [results(F.conv2d, *tensors) for _ in range(2)]

    torch.testing.assert_close(got, [wanted] * 2, rtol=1e-4, atol=1e-4, check_stride=True)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:.*deprecated", "error::torch.jit.TracerWarning")
def test_a_trace_does_not_take_a_known_entry(library):
    tensors, others = operands(), operands()
    with convtune.enabled():
        F.conv2d(*tensors)
        traced = torch.jit.trace(lambda *t: F.conv2d(*t), tensors, check_trace=False)

    torch.testing.assert_close(traced(*others), F.conv2d(*others))


@pytest.mark.parametrize(
    ("compiler", "reason"), [("", "needs a C++ compiler"), ("/bin/false", "exit status 1")]
)
def test_without_a_compiler_python_launches_after_one_warning(compiler, reason, tmp_path):
    script = """
import warnings, torch, convtune
from unittest import mock
warnings.simplefilter("always")
# Only where there is a GPU does enable() wait for the launcher.
with mock.patch("torch.version.cuda", "13.0"), mock.patch("torch.cuda.device_count", lambda: 1):
    convtune.enable()
    convtune.enable(effort="quick")
print(torch.conv1d(torch.ones(1, 2, 4), torch.ones(1, 2, 3)).round().tolist())
assert convtune.stats().problems_tuned == 1
try:
    convtune.enable(launcher="native")
except convtune.ConvtuneError as error:
    print(error)
"""
    nowhere = str(tmp_path / "empty")
    done = run_python(script, PATH=nowhere, CXX=compiler, TORCH_EXTENSIONS_DIR=nowhere)

    result, refusal = done.stdout.splitlines()
    assert result == "[[[6.0, 6.0]]]"
    assert reason in refusal
    assert done.stderr.count("ConvtuneWarning: convtune's native launcher is not available") == 1
    assert ("compiling the launcher" in done.stderr) == bool(compiler)
    assert not list(tmp_path.rglob("*launcher*"))


ALLOCATOR_PROBE = """
#include "{entry}"
extern "C" __attribute__((visibility("default"))) void* allocator() {{
  return convtune::allocator_for(c10::kCUDA);
}}
"""


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of PyTorch")
def test_the_launcher_follows_an_allocator_that_is_plugged_in(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    spec = dataclasses.replace(native._build_spec(), source=tmp_path / "probe.cpp")
    spec.source.write_text(ALLOCATOR_PROBE.format(entry=native._HEADERS / "entry.h"))

    run_python(f"""
import ctypes, torch
from torch.cuda import memory

memory.change_current_allocator(memory.CUDAPluggableAllocator("libc.so.6", "malloc", "free"))
ours = ctypes.CDLL("{find_or_build(spec, Settings.of())}").allocator
pytorchs = ctypes.CDLL("libtorch_cuda.so")._ZN2at4cuda22getCUDADeviceAllocatorEv
ours.restype = pytorchs.restype = ctypes.c_void_p
assert ours() == pytorchs()
""")
