"""The commands, called in this process on tiny CPU problems."""

import contextlib
import csv
import io
import json
import math
import re
import sys
from importlib import resources

import pytest
import torch

import convtune
from convtune.bench.session import Comparison, Measurement
from convtune.cli import main, memory
from convtune.cli.output import json_text, print_table
from convtune.formats.selection import Selection
from convtune.formats.workloads import parse_workload, read_workload
from convtune.report import words

TINY = """name,input,weight,stride,padding,transposed,count,direction
[bold]one[/x],1x8x6x6,8x8x3x3,1,1,0,3,forward
up,1x2x5,2x3x2,2,0,1,1,forward
"""


@pytest.fixture
def tiny(tmp_path):
    (path := tmp_path / "tiny.csv").write_text(TINY)
    return path


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command; returns its exit code, standard output and standard error."""
    monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(tmp_path / "store"))
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(variable, raising=False)

    def run(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture
def tune(cli, tiny):
    return lambda *flags: cli("tune", tiny, "--device", "cpu", "--effort", "quick", *flags)


def pretend_terminal(monkeypatch, columns):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(columns)}.items():
        monkeypatch.setenv(name, value)


def raise_on(monkeypatch, direction, error):
    real = convtune.tune

    def tune(problem, **settings):
        if problem.direction == direction:
            raise error
        return real(problem, **settings)

    monkeypatch.setattr(convtune, "tune", tune)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fly", "invalid choice"),
        ("tune --colour", "unrecognized arguments: --colour"),
        ("tune nothing.csv", "nothing.csv: there is no such file"),
        ("tune --dtype int8", "one of float16, bfloat16, float32, float64, got 'int8'"),
        ("tune --sample 0", "1 or more"),
        ("tune --device tpu", "device must be cpu, cuda or cuda:N"),
        ("tune --device cuda:99", "cuda:99 does not exist"),
        ("tune --workspace-limit lots", "workspace_limit must be a size"),
        ("bench --output .", "cannot be written"),
        ("shapes", "required: WORKLOAD"),
        ("shapes suite --family dense", "have inception, thin, dense2d"),
        ("shapes resnet50 --name x", "resnet50.19 and 3 more"),
        ("run", "needs a script"),
        ("run nothing.py", "nothing.py: there is no such script"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(cli, arguments, message):
    code, out, err = cli(*arguments.split())

    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("command", ["bench", "explain", "tune", "report", "shapes"])
@pytest.mark.parametrize(
    "arguments",
    [
        "train.py",
        "train.py --epochs 3",
        "train.py --batch large --device gpu --output",
        "train.py --help",
        "--json python train.py data.csv",
        "absent/train.py",
        "train -v",
    ],
)
def test_a_script_gets_a_pointer_to_compare(cli, tmp_path, monkeypatch, command, arguments):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "train"):
        (tmp_path / name).write_text("#!/usr/bin/env python3\nraise SystemExit(convolution(9))\n")
    script = next(word for word in arguments.split() if "train" in word)

    code, out, err = cli(command, *arguments.split())

    assert (code, out, err.count("\n")) == (2, "", 1)
    assert f"`convtune compare {script} [ARGS...]`" in err


def test_a_script_that_states_convolutions_is_a_workload(cli, tmp_path):
    command = "MIOpenDriver conv -n 8 -c 4 -H 9 -W 9 -k 2 -y 3 -x 3"
    (script := tmp_path / "repro.py").write_text(f'COMMANDS = """\n{command}\n"""\n')

    code, out, _ = cli("shapes", script)

    assert (code, "8x4x9x9,2x4x3x3" in out) == (0, True)


def test_a_bad_variable_is_named(cli, monkeypatch):
    monkeypatch.setenv("CONVTUNE_EFFORT", "heroic")
    code, _, err = cli("doctor")

    assert code == 2
    assert "CONVTUNE_EFFORT must be" in err


def test_shapes_prints_the_models_file_first(cli):
    source = (resources.files("convtune.formats") / "data" / "models.csv").read_text()
    code, out, err = cli("shapes", "models")

    assert (code, err) == (0, "")
    assert [line.rpartition(",")[0] for line in out.splitlines()] == source.splitlines()


@pytest.mark.parametrize(
    ("flags", "selection"),
    [
        ("", Selection()),
        ("--dtype half,bf16 --bias", Selection(dtype=("float16", "bfloat16"), bias=True)),
        (
            "--family thin --family x --sample 9 --seed 4",
            Selection((), ("thin",), sample=9, seed=4),
        ),
    ],
)
def test_shapes_reads_back_as_the_same_problems(cli, flags, selection):
    names = ("inception", "suite", "hifigan")
    layers = [layer for name in names for layer in read_workload(name)]
    _, out, _ = cli("shapes", *names, *flags.split())

    read_back = Selection().entries(parse_workload(out.encode(), "out"), "cpu")
    assert read_back == selection.entries(layers, "cpu")


def test_shapes_from_standard_input(cli, monkeypatch):
    data = b"n;c;h;w;k;r;s;stride;padding\n1;3;8;9;4;3;3;2;SAME\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    (row,) = csv.DictReader(cli("shapes", "-")[1].splitlines())

    assert (row["weight"], row["padding"], row["family"]) == ("4x3x3x3", "0:1x1", "thin")


def test_shapes_as_json(cli, tiny):
    first, second = json.loads(cli("shapes", tiny, "--json")[1])

    assert (first["padding"], first["count"], second["transposed"]) == ([[1, 1], [1, 1]], 3, True)


def test_tune_stores_and_then_finds(tune, tmp_path):
    code, out, err = tune("--json")
    first, second = json.loads(out), json.loads(tune("--json")[1])

    assert code == 0
    assert re.findall(r"\[(\d)/2\]", err) == ["1", "2"]
    assert first["cache_dir"] == str(tmp_path / "store")
    assert [(r["summary"]["tuned"], r["summary"]["stored"]) for r in (first, second)] == [
        (2, 0),
        (0, 2),
    ]
    assert [r["best"] for r in first["results"]] == [r["best"] for r in second["results"]]
    plain, up = first["results"]
    assert (up["direction"], up["problem"]["direction"]) == ("forward", "backward_input")
    assert plain["gain"] == pytest.approx(plain["pytorch_seconds"] / plain["best"]["seconds"])
    assert first["summary"]["gain"] == pytest.approx(math.sqrt(plain["gain"] * up["gain"]))
    total = 3 * plain["best"]["seconds"] + up["best"]["seconds"]
    assert first["summary"]["seconds"] == pytest.approx(total)


def test_tune_passes_its_settings_on(tune, tmp_path):
    out = tune("--workspace-limit", "0", "--cache-dir", tmp_path / "other", "--json")[1]

    assert [r["best"]["workspace_bytes"] for r in json.loads(out)["results"]] == [0, 0]
    assert any((tmp_path / "other").rglob("*.json"))
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("terminal", [False, True])
def test_tune_prints_names_as_they_are(tune, tmp_path, monkeypatch, terminal):
    if terminal:
        pretend_terminal(monkeypatch, 100)
    code, out, err = tune()

    assert code == 0
    assert re.search(r"^\[bold\]one\[/x\] +\w+ +[\d.]+ [mu]s .* \d+\.\d\dx ", out, re.MULTILINE)
    assert "[bold]one[/x]" in err
    assert ("\x1b[" in err) == terminal
    assert "2 problems: 2 tuned" in out
    assert str(tmp_path / "store") in out


@pytest.mark.parametrize(
    "error", [convtune.NoAlgorithmWorked("it broke"), torch.OutOfMemoryError("it broke")]
)
def test_tune_goes_on_after_a_failure(tune, monkeypatch, error):
    raise_on(monkeypatch, "forward", error)
    code, out, _ = tune()

    assert code == 1
    assert "1 problem: 1 tuned" in out
    assert re.search(r"Failed: \[bold\]one.* it broke", out)


@pytest.mark.filterwarnings("ignore::convtune.ConvtuneWarning")
def test_a_line_above_the_progress_bar_stays_whole(tune, monkeypatch):
    pretend_terminal(monkeypatch, 40)
    convtune.register("mine")(lambda *_: print("word " * 30 + "end", file=sys.stderr))

    assert "word " * 30 + "end" in tune()[2]


def test_ctrl_c_keeps_what_is_done(tune, monkeypatch):
    with monkeypatch.context() as patch:
        raise_on(patch, "backward_input", KeyboardInterrupt())
        code, out, _ = tune("--json")

    assert (code, json.loads(out)["interrupted"], len(json.loads(out)["results"])) == (130, True, 1)
    assert [r["stored"] for r in json.loads(tune("--json")[1])["results"]] == [True, False]


def test_bench_end_to_end(cli, tiny, tmp_path):
    (journal := tmp_path / "bench.jsonl").write_text('{"name": "earlier"}\n')
    code, out, _ = cli(
        "bench", tiny, "--device=cpu", "--effort=quick", "--output", journal, "--json"
    )
    report = json.loads(out)
    lines = [json.loads(line) for line in journal.read_text().splitlines()]

    assert code == 0
    assert lines == [{"name": "earlier"}, *report["results"]]
    assert [group["family"] for group in report["by_family"]] == ["dense2d", "thin"]
    speedups = [result["speedup"] for result in report["results"]]
    assert report["summary"]["speedup"] == pytest.approx(math.sqrt(math.prod(speedups)))
    assert all(result["tuning_seconds"] > 0 for result in report["results"])
    assert not (tmp_path / "store").exists()


@pytest.fixture
def fake_bench(monkeypatch):
    """Lists the problems that it measures, and raises `.error` for those in 1-D."""

    class FakeBench(contextlib.nullcontext):
        error = None
        measured = []  # noqa: RUF012

        def __init__(self, settings, timeout, in_model):
            super().__init__(self)

        def measure(self, problem):
            if problem.rank == 1 and self.error:
                raise self.error
            self.measured.append(problem)
            peer = 80e-6 if problem.layout == "channels_last" else 20e-6
            default, benchmark, ours = (Measurement(s, 12e-6, 1.0) for s in (0.123456, peer, 10e-6))
            return Comparison(problem, default, benchmark, ours, 5e-6, 0.25, "fft", 0.0, False)

    monkeypatch.setattr("convtune.cli.bench.Bench", FakeBench)
    return FakeBench


def test_bench_tables_and_failures(cli, tiny, tmp_path, fake_bench):
    fake_bench.error = convtune.ConvtuneError("wrong result")
    journal = tmp_path / "bench.jsonl"
    code, out, _ = cli("bench", tiny, "--device=cpu", "--layout=nchw,nhwc", "--output", journal)
    rows = [" ".join(line.split()) for line in out.splitlines()]

    assert code == 1
    assert "[bold]one[/x] last fft 123456 80.0 10.0 5.00 8.00x 12.0 12.0 0.25 s" in rows
    assert "dense2d first 1 2.00x 2.00x 12345.60x 2.00x 1.00x 0.25 s" in rows
    assert "dense2d all 2 4.00x 2.00x 12345.60x 2.00x 1.00x 0.25 s" in rows
    assert "Failed: up forward float32 channels_last: wrong result" in rows
    assert journal.read_text().count('"failure": "wrong result"') == 2


@pytest.mark.parametrize(
    ("error", "first_code"), [(KeyboardInterrupt(), 130), (convtune.ConvtuneError("lost"), 1)]
)
def test_bench_resumes_from_its_output(cli, tiny, tmp_path, fake_bench, error, first_code):
    journal = tmp_path / "bench.jsonl"
    command = ("bench", tiny, "--device=cpu", "--output", journal)
    fake_bench.error = error
    code, out, _ = cli(*command, "--json")
    fake_bench.error = None
    again = json.loads(cli(*command, "--json")[1])

    assert code == first_code
    assert [problem.rank for problem in fake_bench.measured] == [2, 1]
    assert (again["resumed"], again["summary"]["problems"]) == (1, 2)
    assert again["results"][:1] == json.loads(out)["results"]
    assert "2 results came from an earlier run" in cli(*command)[1]
    assert json.loads(cli(*command, "--effort=thorough", "--json")[1])["resumed"] == 0


def test_bench_does_not_append_to_its_workload(cli, tiny, fake_bench):
    code, _, err = cli("bench", tiny, "--device=cpu", "--output", tiny)

    assert (code, tiny.read_text()) == (2, TINY)
    assert "would overwrite an input" in err


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:-40],
        lambda line: line.replace(b"1e-05", b"0"),
        lambda line: line.replace(b'"floor_seconds"', b'"floor"'),
        lambda line: b"\xff\xfe[\n3\nnull\n",
    ],
)
def test_bench_measures_again_what_its_output_has_lost(cli, tiny, tmp_path, fake_bench, damage):
    journal = tmp_path / "bench.jsonl"
    command = ("bench", tiny, "--device=cpu", "--output", journal, "--json")
    cli(*command)
    first, second = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(first + damage(second))

    assert [json.loads(cli(*command)[1])["resumed"] for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_a_problem_too_large_for_the_device_fails_alone(cli, tiny, fake_bench, command):
    tiny.write_text(TINY.replace("1x8x6x6", "65536x8x16384x16384"))
    code, out, _ = cli(command, tiny, "--device=cpu", "--effort=quick", "--json")
    report = json.loads(out)

    assert (code, [result["name"] for result in report["results"]]) == (1, ["up"])
    assert "too large for cpu: its tensors take 1024 TiB" in report["failures"][0]["failure"]


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_bounds_the_cpus_memory(tmp_path, monkeypatch, membership, file):
    files = {"cgroup": membership, "job/step/memory.max": "max", file: "4096"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)

    assert memory.capacity_of(torch.device("cpu")) == 4096


@pytest.mark.parametrize("command", ["tune", "bench", "shapes"])
@pytest.mark.parametrize("flags", [(), ("--json",), ("--name=other",)])
def test_no_name_reaches_the_terminal_as_a_command(cli, tiny, fake_bench, command, flags):
    name = "\x1b]0;x\x07\x9b2J\u202e[/]"
    tiny.write_text(
        f"name,family,input,weight,direction\n{name},{name},1x1x4,1x1x3,fwd\n"
        f"{name},{name},99999x1x99999999999,1x1x3,fwd\n",
        encoding="utf-8",
    )
    settings = () if command == "shapes" else ("--device=cpu", "--effort=quick")
    _, out, err = cli(command, tiny, *settings, *flags)

    assert "2J" in out + err
    assert (out + err).replace("\n", "").isprintable()


def test_doctor(cli):
    code, out, _ = cli("doctor", "--json")
    findings, (_, table, _) = json.loads(out), cli("doctor")

    assert code == 0
    assert any(torch.__version__ in finding["detail"] for finding in findings)
    assert all(finding["topic"] in table for finding in findings)


@pytest.mark.parametrize("columns", [20, 50, 80])
def test_a_narrow_terminal_folds_words_and_never_numbers(capsys, monkeypatch, columns):
    pretend_terminal(monkeypatch, columns)
    print_table({"name": ["q" * 90 + "\x1b[2J"]}, {"a": ["123456.789 ms"], "b": ["9876543210"]})
    out = capsys.readouterr().out
    lines = re.sub(r"\x1b\[\d*m", "", out).splitlines()

    assert "123456.789 ms  9876543210" in out
    assert out.count("q") == 90
    assert "\x1b[2J" not in out
    assert max(map(len, lines)) <= max(columns, 39)


def test_numbers_as_text():
    durations = [words.duration(seconds) for seconds in (2.5e-6, 0.012345, 1234.5)]

    assert durations == ["2.50 us", "12.3 ms", "1234 s"]
    assert [words.size(n) for n in (0, 100, 1536, 3 << 30)] == [
        "0",
        "100 B",
        "1.50 KiB",
        "3.00 GiB",
    ]
    assert json_text({"a": [math.inf, math.nan, 1.0]}) == '{"a": [null, null, 1.0]}'
