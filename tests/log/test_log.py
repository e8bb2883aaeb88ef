"""The autotuning log: its schema, its framing, and what happens when either is let down."""

import dataclasses
import hashlib
import json
import math
import os
import pickle
import subprocess
import sys
import warnings
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
from google.protobuf import (
    any_pb2,
    descriptor_pb2,
    descriptor_pool,
    duration_pb2,
    message_factory,
    text_format,
)
from support import SOURCE, run_python

import convtune
from convtune import ConvtuneWarning, InvalidLog, Problem, Trial, read_log
from convtune.backends.cudnn import classic
from convtune.cli import main
from convtune.core.decision import Decision, Failure
from convtune.log import framing, schema, writer
from convtune.log.writer import encode
from convtune.store.key import Key

# Written once from `sample_payloads`. Never write it again: it stands for the logs that users hold.
SAMPLE = Path(__file__).parents[1] / "data" / "log_v1.pb"
TIME = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)

# Shares nothing with convtune.log.schema.
INDEPENDENT = """
name: "autotuning.proto" package: "tensorflow" syntax: "proto3"
dependency: ["google/protobuf/any.proto", "google/protobuf/duration.proto"]
message_type { name: "Logs"
  field { name: "logs" number: 1 label: LABEL_REPEATED type_name: "AutotuningLog" } }
message_type { name: "AutotuningLog"
  field { name: "instr" number: 1 type_name: ".google.protobuf.Any" }
  field { name: "results" number: 2 label: LABEL_REPEATED type_name: "AutotuneResult" }
  field { name: "cudnn_version" number: 3 type_name: "CudnnVersion" }
  field { name: "compute_capability" number: 4 type_name: "ComputeCapability" } }
message_type { name: "AutotuneResult"
  oneof_decl [{ name: "result" }, { name: "key" }, { name: "checker_failure" }]
  field { name: "success" number: 3 type_name: "SuccessResult" oneof_index: 0 }
  field { name: "error_string" number: 4 type: TYPE_STRING oneof_index: 0 }
  field { name: "conv" number: 5 type_name: "ConvKey" oneof_index: 1 }
  field { name: "reference_conv" number: 6 type_name: "ConvKey" oneof_index: 2 } }
message_type { name: "SuccessResult"
  field { name: "scratch_bytes" number: 1 type: TYPE_INT64 }
  field { name: "run_time" number: 2 type_name: ".google.protobuf.Duration" } }
message_type { name: "ConvKey"
  field { name: "algorithm" number: 1 type: TYPE_INT64 }
  field { name: "tensor_ops_enabled" number: 2 type: TYPE_BOOL } }
message_type { name: "CudnnVersion"
  field { name: "major" number: 1 type: TYPE_INT32 }
  field { name: "minor" number: 2 type: TYPE_INT32 }
  field { name: "patch" number: 3 type: TYPE_INT32 } }
message_type { name: "ComputeCapability"
  field { name: "major" number: 1 type: TYPE_INT32 }
  field { name: "minor" number: 2 type: TYPE_INT32 } }
"""

pytestmark = pytest.mark.filterwarnings("error::convtune.ConvtuneWarning")


def independently_decoded(path):
    pool = descriptor_pool.DescriptorPool()
    for module in (any_pb2, duration_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    text = INDEPENDENT.replace("type_name:", "type: TYPE_MESSAGE type_name:")  # For protobuf 4.
    pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    descriptor = pool.FindMessageTypeByName("tensorflow.Logs")
    if hasattr(message_factory, "GetMessageClass"):
        logs = message_factory.GetMessageClass(descriptor)
    else:
        logs = message_factory.MessageFactory(pool).GetPrototype(descriptor)
    return logs.FromString(path.read_bytes()).logs


def tiny(length=8, **changes):
    return Problem(**{"input": (1, 2, length), "weight": (2, 2, 3), "device": "cpu"} | changes)


def sample_payloads(cudnn=91002):
    """A GPU's tuning and a CPU's, with made-up figures."""
    on_gpu = Problem((8, 4, 9, 9), (4, 4, 3, 3), padding=1, dtype="float16", device="cpu")
    object.__setattr__(on_gpu, "device", torch.device("cuda", 0))  # This machine may have none.
    trials = (
        Trial("IMPLICIT_GEMM", seconds=1.5, error=1e-4),
        Trial("cudnn", {"k2": 1, "engine": 7}, 12.5e-6, 2e-6, 5 << 30, 2e-4),
        Trial("FFT", workspace_bytes=9 << 30, failure=Failure("too much", "workspace")),
        Trial("mine", error=math.inf, failure=Failure("wrong result: NaN", "wrong")),
    )
    gpu = Decision(on_gpu, trials[1], trials[0], trials, "normal", 0.25)
    only = Trial("pytorch", seconds=3e-5, workspace_bytes=64)
    cpu = Decision(tiny(direction="backward_filter"), only, None, (only,), "quick", 0.5)
    places = [
        (gpu, {"device": "a GPU", "cuda": "13.0", "cudnn": cudnn}, (9, 0)),
        (cpu, {"device": "a CPU"}, (0, 0)),
    ]
    limits = {"workspace_bytes": 8 << 30, "registered": {"mine": "abc"}}
    return [
        encode(Key(environment, limits, decision.problem.to_json()), decision, capability, TIME)
        for decision, environment, capability in places
    ]


def edited(payload, edit):
    log, tuning = (
        schema.message("tensorflow.AutotuningLog").FromString(payload),
        schema.message("convtune.Tuning")(),
    )
    log.instr.Unpack(tuning)
    edit(log, tuning)
    log.instr.value = tuning.SerializeToString()
    return framing.frame(log.SerializeToString())


@pytest.fixture
def log(tmp_path):
    return tmp_path / "tunings.pb"


def test_each_tuning_is_logged_and_no_cache_hit(tmp_path, device):
    log = tmp_path / "new folder" / "log"
    problems = [tiny(device=device), tiny(9, direction="backward_input", device=device)]
    decisions = [convtune.tune(problem, log=log, effort="quick") for problem in problems * 2]

    for record, decision in zip(read_log(log), decisions[:2], strict=True):
        assert Problem(**record.problem) == decision.problem
        assert record.environment["convtune"] == convtune.__version__
        assert (record.compute_capability is None) == (device == "cpu")
        assert record.best == record.results[decision.trials.index(decision.best)]
        for result, trial in zip(record.results, decision.trials, strict=True):
            for name in ("algorithm", "config", "ok", "failure", "workspace_bytes", "error"):
                assert getattr(result, name) == getattr(trial, name)
            assert result.seconds == pytest.approx(trial.seconds, abs=1e-9)


def test_the_variable_logs_pytorchs_convolutions(log, monkeypatch):
    monkeypatch.setenv("CONVTUNE_LOG", str(log))
    with convtune.enabled(effort="quick"):
        torch.nn.functional.conv1d(torch.ones(1, 2, 8), torch.ones(2, 2, 3))
    assert [record.problem["input"] for record in read_log(log)] == [(1, 2, 8)]


def test_tune_and_run_take_the_flag(log, tmp_path):
    (workload := tmp_path / "w.csv").write_text("input,weight,direction\n1x2x8,2x2x3,forward\n")
    (script := tmp_path / "s.py").write_text(
        "import torch\ntorch.conv1d(torch.ones(1, 2, 9), torch.ones(4, 2, 3))"
    )
    flags = ["--effort", "quick", "--log", str(log)]
    assert main(["tune", str(workload), "--device", "cpu", *flags]) == 0
    run_python(f"from convtune.cli import main; main({['run', *flags, str(script)]})")
    assert [record.problem["input"] for record in read_log(log)] == [(1, 2, 8), (1, 2, 9)]


def test_only_a_checker_failure_has_a_reference(log):
    @convtune.register("wrong")
    def wrong(problem, a, b, out):
        out.fill_(7)

    @convtune.register("raises")
    def raises(problem, a, b, out):
        raise RuntimeError("no file \udcff")

    convtune.tune(tiny(), log=log, effort="quick")
    *others, rejected, raised = independently_decoded(log)[0].results
    assert rejected.reference_conv.algorithm == writer.CHECKER
    assert rejected.error_string.startswith("wrong result")
    assert raised.error_string == r"RuntimeError: no file \udcff"
    assert not any(result.HasField("reference_conv") for result in (*others, raised))


def test_a_success_with_a_reference_reads_as_a_failure(log):
    def reject(log, tuning):
        log.results[0].reference_conv.algorithm = 0

    log.write_bytes(edited(sample_payloads()[0], reject))
    result = read_log(log)[0].results[0]
    assert (result.ok, result.seconds, result.reference_id) == (False, 1.5, 0)


@pytest.mark.parametrize(("number", "version"), [(91002, (9, 10, 2)), (8907, (8, 9, 7))])
def test_an_independent_descriptor_decodes_every_field(log, number, version):
    for payload in sample_payloads(cudnn=number):
        writer.append(log, payload)
    gpu, cpu = independently_decoded(log)

    assert gpu.instr.type_url == "type.googleapis.com/convtune.Tuning"
    assert (gpu.cudnn_version.major, gpu.cudnn_version.minor, gpu.cudnn_version.patch) == version
    assert (gpu.compute_capability.major, gpu.compute_capability.minor) == (9, 0)
    slow, fast, large, wrong = gpu.results
    assert slow.HasField("conv") and slow.conv.algorithm == 0 and slow.conv.tensor_ops_enabled
    assert (slow.success.run_time.seconds, slow.success.run_time.nanos) == (1, 500_000_000)
    assert (fast.success.scratch_bytes, fast.success.run_time.nanos) == (5 << 30, 12_500)
    assert (large.conv.algorithm, large.error_string) == (4, "too much")
    assert wrong.reference_conv.algorithm == 2**47
    assert not cpu.HasField("cudnn_version") and not cpu.HasField("compute_capability")
    assert not cpu.results[0].conv.tensor_ops_enabled
    size = gpu.ByteSize()
    gpu.DiscardUnknownFields()
    assert gpu.ByteSize() == size


def test_a_format_1_log_opens():
    gpu, cpu = records = read_log(SAMPLE)

    assert (gpu.time, gpu.effort, gpu.tuning_seconds) == (TIME, "normal", 0.25)
    assert (gpu.cudnn_version, gpu.compute_capability) == ((9, 10, 2), (9, 0))
    assert (gpu.problem["padding"], gpu.problem["device"]) == (((1, 1), (1, 1)), "cuda")
    assert gpu.environment == {"device": "a GPU", "cuda": "13.0", "cudnn": 91002}
    assert gpu.limits == {"workspace_bytes": 8 << 30, "registered": {"mine": "abc"}}
    assert [(r.algorithm, r.config, r.algorithm_id, r.failure_kind) for r in gpu.results] == [
        ("IMPLICIT_GEMM", {}, 0, None),
        (
            "cudnn",
            {"engine": 7, "k2": 1},
            writer.algorithm_id("cudnn", gpu.best.config, "forward"),
            None,
        ),
        ("FFT", {}, 4, "workspace"),
        ("mine", {}, writer.algorithm_id("mine", {}, "forward"), "wrong"),
    ]
    best, wrong = gpu.best, gpu.results[3]
    assert (best.seconds, best.host_seconds, best.workspace_bytes) == (12.5e-6, 2e-6, 5 << 30)
    assert (wrong.failure, wrong.error, wrong.reference_id) == (
        "wrong result: NaN",
        math.inf,
        2**47,
    )
    assert gpu.best_no_workspace == gpu.results[0]
    assert Problem(**cpu.problem) == tiny(direction="backward_filter")
    assert (cpu.best.algorithm, cpu.best_no_workspace, cpu.cudnn_version) == ("pytorch", None, None)
    assert set(pickle.loads(pickle.dumps(records))) == set(records)
    with pytest.raises(dataclasses.FrozenInstanceError):
        gpu.effort = "quick"
    with pytest.raises(TypeError):
        gpu.limits["registered"]["mine"] = ""


def test_ids_are_cudnns_numbers_or_the_documented_hash():
    for direction, interface in classic._INTERFACES.items():
        for number, name in enumerate(interface.algorithms):
            assert writer.algorithm_id(name, {}, direction) == number
    digest = hashlib.sha256(b'["fft",{"a":1,"b":2}]').hexdigest()
    assert writer.algorithm_id("fft", {"b": 2, "a": 1}, "forward") == 2**48 + int(digest[:12], 16)
    assert writer.algorithm_id("ALGO_0", {}, "forward") >= 2**48


def test_a_cut_or_a_flipped_byte_anywhere_loses_one_record():
    gpu, cpu = sample_payloads()
    whole, victim = framing.frame(gpu), framing.frame(cpu)
    for i in range(len(victim)):
        cut, flipped = victim[:i], victim[:i] + bytes([victim[i] ^ 1]) + victim[i + 1 :]
        assert framing.starts_like_a_log(cut + whole)
        for bad in (cut, flipped):
            data = bad + whole + bad + bad + whole + bad
            assert framing.unframe(data) == ([gpu, gpu], 4 * len(bad))


@pytest.mark.parametrize("kept", [1, 5, 14, 200])
def test_a_log_goes_on_after_a_cut(log, kept):
    gpu, cpu = sample_payloads()
    log.write_bytes(framing.frame(gpu)[:kept])
    with pytest.warns(ConvtuneWarning, match=f"skipped {kept} bytes"):
        assert read_log(log) == ()
    writer.append(log, cpu)
    with pytest.warns(ConvtuneWarning, match=f"skipped {kept} bytes"):
        assert [record.effort for record in read_log(log)] == ["quick"]


def test_processes_append_at_once(log):
    # Records far larger than a stream's buffer, and PyTorch stubbed out, for a quick start.
    script = """
import sys
from pathlib import Path
from unittest import mock
for name in ("core.decision", "core.hardware", "core.problem", "store.key"):
    sys.modules[f"convtune.{name}"] = mock.MagicMock()
from convtune.log.writer import append
print(flush=True)
sys.stdin.read()
for i in range(100):
    append(Path(sys.argv[1]), f"{sys.argv[2]} {i:03};".encode() * 5000)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": str(SOURCE)}
    children = [
        subprocess.Popen([sys.executable, "-c", script, log, name], env=environment, **pipes)
        for name in "abcd"
    ]
    for child in children:
        with child.stdout:
            child.stdout.readline()
    for child in children:
        child.stdin.close()
    assert [child.wait(60) for child in children] == [0] * 4

    payloads, lost_bytes = framing.unframe(log.read_bytes())
    assert lost_bytes == 0
    assert sorted(payloads) == [f"{n} {i:03};".encode() * 5000 for n in "abcd" for i in range(100)]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda log, tuning: setattr(tuning, "format", 2), "its format is 2"),
        (lambda log, tuning: setattr(log.instr, "type_url", "x/y.Z"), "must hold a convtune"),
        (lambda log, tuning: setattr(tuning, "best", 4), "winner is result 4"),
        (lambda log, tuning: setattr(tuning, "problem_json", "[]"), "must be a JSON object"),
        (lambda log, tuning: setattr(tuning, "limits_json", "{"), "JSONDecodeError"),
        (lambda log, tuning: setattr(tuning.time, "seconds", 2**62), "Error"),
        (lambda log, tuning: log.results.add(), "5 results, but names 4"),
    ],
)
def test_a_record_that_cannot_be_read_is_skipped_with_its_reason(log, edit, reason):
    log.write_bytes(edited(sample_payloads()[0], edit))
    with pytest.raises(InvalidLog, match=reason):
        read_log(log)
    log.write_bytes(log.read_bytes() + SAMPLE.read_bytes())
    with pytest.warns(ConvtuneWarning, match=f"skipped 1 of 3 records.*{reason}"):
        assert read_log(log) == read_log(SAMPLE)


def test_fields_and_keys_of_a_later_release_do_no_harm(log):
    def extend(log, tuning):
        tuning.MergeFromString(b"\xf8\x01\x01")  # Field 31.
        tuning.problem_json = json.dumps({"activation": "relu"})

    log.write_bytes(edited(sample_payloads()[0], extend))
    assert read_log(log)[0].problem == {"activation": "relu"}


@pytest.mark.parametrize("content", [b"import torch\n", bytes(64), b"\x12\x04\x2a\x02\x08\x01"])
def test_another_file_is_neither_read_nor_written(log, content):
    log.write_bytes(content)
    with pytest.raises(InvalidLog, match=r"tunings\.pb is not a convtune autotuning log"):
        read_log(log)
    with pytest.warns(ConvtuneWarning, match="something other than a log"):
        convtune.tune(tiny(), log=log, effort="quick")
    assert log.read_bytes() == content


def test_a_missing_log_raises_and_an_empty_one_is_empty(log):
    with pytest.raises(FileNotFoundError):
        read_log(log)
    log.touch()
    assert read_log(log) == ()


@pytest.mark.parametrize("fault", ["folder", "pipe", "no protobuf"])
def test_an_unwritable_log_warns_once(log, fault, monkeypatch):
    if fault == "folder":
        log.mkdir()
    elif fault == "no protobuf":
        monkeypatch.setitem(sys.modules, "convtune.log.schema", None)
    elif hasattr(os, "mkfifo"):
        os.mkfifo(log)
    else:
        pytest.skip("needs named pipes")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(convtune.tune(tiny(n), log=log, effort="quick").best.ok for n in (8, 9))
    (message,) = [str(each.message) for each in caught if each.category is ConvtuneWarning]
    assert message.startswith(f"cannot write to the log {log}")


def test_protobuf_is_loaded_only_for_a_log():
    run_python("""
import sys, convtune
convtune.tune(convtune.Problem((1, 2, 8), (2, 2, 3), device="cpu"), effort="quick")
assert convtune.read_log and "google.protobuf" not in sys.modules
""")


@pytest.mark.parametrize("order", ["theirs(); ours()", "ours(); theirs()"])
def test_it_reads_without_pytorch_and_beside_tensorflows_descriptors(order):
    run_python(f"""
import sys, convtune
from google.protobuf import descriptor_pb2, descriptor_pool

def theirs():
    file = descriptor_pb2.FileDescriptorProto(name="autotuning.proto", package="tensorflow")
    file.message_type.add(name="AutotuningLog")
    descriptor_pool.Default().AddSerializedFile(file.SerializeToString())

def ours():
    assert len(convtune.read_log({str(SAMPLE)!r})) == 2

{order}
assert "torch" not in sys.modules
""")
