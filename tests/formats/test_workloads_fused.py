"""Fused problems in a workload: recorded, written, read and tuned."""

import io
import random

import pytest
import torch
from formats_support import assert_tunes
from support import in_vectors, random_problem, with_random_epilogue

import convtune
from convtune.cli import main
from convtune.core.errors import InvalidWorkload
from convtune.core.fusion import Epilogue, Prologue, Reductions
from convtune.formats.csv_file import read_csv, write_csv
from convtune.formats.layer import ConvLayer
from convtune.formats.request import Request
from convtune.formats.selection import Selection
from convtune.formats.workloads import read_workload
from convtune.integrations.torch.recording import Recording


def as_text(layers):
    write_csv(layers, file := io.StringIO())
    return file.getvalue()


def row(**cells):
    return f"input,weight,{','.join(cells)}\n1x4x8,4x4x3,{','.join(cells.values())}\n"


def test_any_problem_survives_the_file():
    rng, problems = random.Random(0), []
    for _ in range(100):
        problems.append(problem := random_problem(rng, "cpu"))
        problems.append(problem.replace(prologue=Prologue("leaky_relu", "sample", rng.random())))
        if problem.direction != "backward_filter":
            problems.append(with_random_epilogue(problem, rng))
            problems.append(problem.replace(reductions=Reductions("sample")))
            problems.append(problem.replace(epilogue=Epilogue("leaky_relu", negative_slope=0)))
        if problem.direction == "forward":
            problems.append(in_vectors(with_random_epilogue(problem, rng, int8=True)))
    layers = read_csv(as_text([ConvLayer.of_problem("a", each, 1) for each in problems]), "w.csv")

    assert [entry.problem for entry in Selection().entries(layers, "cpu")] == problems


@pytest.mark.parametrize(
    "cell", ["leaky_relu negative_slope=0.2", '"Negative_Slope = 0,2; activation=LEAKY_RELU"']
)
def test_a_fused_row_is_forward_unless_it_says_otherwise(cell):
    (entry,) = Selection().entries(read_csv(row(epilogue=cell), "w.csv"), "cpu")

    assert entry.problem.direction == "forward"
    assert entry.problem.epilogue == Epilogue("leaky_relu", negative_slope=0.2)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"epilogue": "tanh"}, "activation must be one of .*relu.*tanh"),
        ({"epilogue": "relu gelu"}, "each name once"),
        ({"epilogue": "slope=1"}, "from activation, scale, side_scale, negative_slope"),
        ({"epilogue": "leaky_relu negative_slope=inf"}, "a finite number"),
        ({"epilogue": "leaky_relu negative_slope=low"}, "a finite number"),
        ({"reductions": "all"}, "statistics must be one of"),
        ({"epilogue": "relu", "direction": "backward_filter"}, "needs direction forward or"),
        ({"dtype": "int8", "direction": "backward_input"}, "int8 needs direction forward"),
        ({"alignment": "3x16"}, "two powers of two from 4 to 16"),
        ({"vectored": "1"}, "vectored needs int8"),
    ],
)
def test_a_bad_value_is_refused_with_its_rule(cells, message):
    with pytest.raises(InvalidWorkload, match=rf"w.csv, line \d: .*{message}"):
        read_csv(row(**cells), "w.csv")


def test_bench_does_not_time_a_fused_row_as_a_plain_one(tmp_path, capsys):
    (path := tmp_path / "w.csv").write_text(row(epilogue="relu"))

    assert main(["bench", str(path), "--device", "cpu"]) == 1
    assert "there is none with relu" in capsys.readouterr().out


def test_what_is_recorded_and_tuned_is_found_in_strict_mode(tmp_path, capsys, monkeypatch):
    x, w, b = torch.randn(1, 4, 8), torch.randn(4, 4, 3, requires_grad=True), torch.randn(4)
    model = torch.nn.Sequential(torch.nn.Conv1d(4, 2, 1), torch.nn.ReLU()).eval()

    def program():
        for _ in range(2):
            convtune.fused_conv(
                x, w, b, padding=1, side_input=x, activation="relu"
            ).sum().backward()
        convtune.conv_transpose(x, w, b, stride=2, output_padding=1)
        convtune.conv(x, w, algorithm="pytorch")
        convtune.fused_conv(x.to(torch.int8), w.detach().to(torch.int8))
        convtune.optimize(model, x, layout="channels_first")(x)

    monkeypatch.setenv("CONVTUNE_MODE", "off")
    (recording := Recording()).start()
    try:
        program()
    finally:
        recording.stop()
    layers = recording.layers("program", Request())
    (path := tmp_path / "w.csv").write_text(as_text(layers))
    monkeypatch.delenv("CONVTUNE_MODE")

    assert [layer.count for layer in layers[:4]] == [2, 2, 1, 1]
    assert [str(layer.epilogue) for layer in layers if layer.epilogue] == [
        "side input, relu",
        "scalar scale",
        "relu",
    ]
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # Part of a CPU's keys.
    assert_tunes(capsys, path)
    with convtune.enabled(mode="strict", effort="quick"):
        program()


def test_other_columns_that_resemble_the_fused_ones_are_still_passed_over(tmp_path):
    (path := tmp_path / "old.csv").write_text("input,weight,reduction,vector\n1x4x8,4x4x3,12,8\n")

    (layer,) = read_workload(str(path), Request())

    assert not layer.problem("cpu").is_fused
