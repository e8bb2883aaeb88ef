import json
import os
import select
import sys
from pathlib import Path

import pytest

from convtune.cli import compare, main
from convtune.cli.compared import Run
from convtune.comparison.side import Side
from convtune.comparison.steps import Marker
from convtune.core.errors import ConvtuneError

START = """
import itertools, sys, torch
model = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 3), torch.nn.ReLU())
x = torch.randn(1, 2, 8)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))

    def write(text):
        Path("program.py").write_text(START + text)
        return "program.py"

    return write


def first_run(name):
    return compare._start(Run([name], False, {"effort": "quick"}, 2, Side(), "tune"))


def test_an_endless_program_is_measured_and_stopped_before_it_saves(script, capfd):
    name = script("""
import convtune
convtune.enable(mode="tune")
assert sys.argv[1:] == ["--steps", "own"]
print(convtune.is_enabled(), file=open("sides", "a"), flush=True)
try:
    while True:
        print(model(torch.nn.Identity()(torch.nn.Identity()(x))))
finally:
    open("checkpoint", "w")
""")
    flags = ["--json", "--html", "page.html", "--steps", "2", "--effort", "quick"]

    assert main(["compare", *flags, name, "--steps", "own"]) == 0

    printed = capfd.readouterr()
    found = json.loads(printed.out)
    assert "whatever it writes or sends" in printed.err
    assert "one call of Sequential to the next. The program ran 7 times" in found["method"]
    assert [(each["names"], each["count"]) for each in found["layers"]] == [(["0"], 1)]
    assert found["problems_tuned"] == 1 and len(found["after"]["rounds"]) == 3
    assert Path("sides").read_text().split() == [
        "True",
        "False",
        "True",
        "True",
        "False",
        "False",
        "True",
    ]
    assert found["method"] in Path("page.html").read_text() and not Path("checkpoint").exists()


def test_an_optimizers_step_outranks_the_models_calls(script):
    found = first_run(
        script("""
optimizer = torch.optim.SGD(model.parameters())
for validation in range(20):
    model(x)
for step in range(12):
    model(x).sum().backward()
    if step % 3 == 2:
        optimizer.step()
""")
    )

    assert (found.marker, found.marks) == (Marker(True, "SGD", 0), 4)
    assert (found.warm_up, found.steps, found.side.tuned) == (3, 1, 2)


def test_a_compiled_model_marks_its_steps_and_stays_one_graph(script):
    found = first_run(
        script("""
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = model
    def forward(self, x):
        return self.body(x) + 1
graphs = []
compiled = torch.compile(Net(), backend=lambda graph, _: graphs.append(graph) or graph)
while True:
    compiled(x)
    assert len(graphs) == 1
""")
    )

    assert (found.marker, found.steps) == (Marker(False, "Net", 0), 2)


@pytest.mark.gpu
def test_a_call_that_a_cuda_graph_captures_is_no_step(script):
    found = first_run(
        script("""
model, x, graph = model.cuda().requires_grad_(False), x.cuda(), torch.cuda.CUDAGraph()
for warm_up in range(4):
    model(x)
with torch.cuda.graph(graph):
    model(x)
graph.replay()
""")
    )

    assert found.marks == 4


def test_a_program_without_steps_is_one_step(script):
    found = first_run(script("model(x); sys.exit(0)"))
    assert (found.marker, found.steps, found.side.tuned) == (None, 1, 1)

    found.windows = [("timing", 1)]
    assert len(compare._start(found).side.samples) == 1


@pytest.mark.parametrize(
    ("marks", "last_runs"),
    [
        (12, [["timing", "profiling", "surveying"], ["timing", "profiling"]]),
        (8, [["timing"], ["timing"], ["profiling"], ["profiling", "surveying"]]),
        (0, [["timing"], ["timing"], ["profiling"], ["profiling"], ["surveying"]]),
    ],
)
def test_what_does_not_fit_in_the_timed_runs_gets_runs_of_its_own(marks, last_runs):
    found = Run([], False, {}, 5 if marks else 1, Side(), "tune", marks=marks)
    found.warm_up = 3 if marks else 0

    plan = compare._plan(found, runs=3)

    assert [[activity for activity, _ in windows] for _, windows in plan[4:]] == last_runs


def test_a_programs_failure_is_shown(script, capfd):
    assert main(["compare", script("raise ValueError('its own words')")]) == 1

    error = capfd.readouterr().err
    assert "ValueError: its own words" in error and "failed with exit code 1" in error


def test_an_interrupted_program_saves_nothing_and_leaves_no_process(script):
    os.mkfifo("pipe")
    pipe = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    name = script(f"""
import os, signal, subprocess, time
assert os.getpgrp() != {os.getpgrp()}, "a terminal's Ctrl-C would reach the program"
subprocess.Popen(["sleep", "120"], stdout=open("pipe", "w"))
try:
    os.kill({os.getpid()}, signal.SIGTERM)
    time.sleep(120)
finally:
    open("checkpoint", "w")
""")

    assert main(["compare", name]) == 130

    assert select.select([pipe], [], [], 60)[0] and os.read(pipe, 1) == b""  # No writer is left.
    assert not Path("checkpoint").exists()
    os.close(pipe)


def test_a_program_with_a_profiler_is_refused_without_its_clean_up(script, capfd):
    name = script("""
try:
    with torch.profiler.profile():
        model(x)
finally:
    open("checkpoint", "w")
""")

    assert main(["compare", "--effort", "quick", name]) == 1

    assert "turn off your own" in capfd.readouterr().err and not Path("checkpoint").exists()


def test_a_run_that_ends_early_is_no_measurement(script):
    run = Run([script("model(x)")], False, {}, 2, Side(), "off", Marker(False, "Sequential", 0))
    run.windows, run.is_complete = [("timing", 2)], True

    with pytest.raises(ConvtuneError, match="ended before it could be measured"):
        compare._start(run)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "needs a script"),
        (["missing.py"], "no such script"),
        (["--runs", "2", "program.py"], "at least 3"),
        (["--steps", "0", "program.py"], "at least 1"),
        (["--html", "program.py", "program.py"], "takes the page to write"),
        (["--html", "program.py/page.html", "program.py"], "cannot be written"),
    ],
)
def test_bad_flags_run_nothing(script, flags, words, capsys):
    script("open('ran', 'w')")

    assert main(["compare", *flags]) == 2
    assert words in capsys.readouterr().err and not Path("ran").exists()
