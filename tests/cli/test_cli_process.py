"""What only a process of its own shows: imports, pipes, and `run` beside plain python."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import convtune

PROGRAM = """\
import atexit, pickle, sys
import torch

class Mine: pass

pickle.dumps(Mine())
print(__name__, __file__, sys.argv, sys.path[0])
y = torch.nn.functional.conv1d(torch.ones(1, 2, 5), torch.ones(1, 2, 3))
atexit.register(print, y.round().tolist())
sys.exit(7)
"""


@pytest.fixture
def python(tmp_path):
    paths = [
        str(Path(convtune.__file__).parents[1]),
        *os.getenv("PYTHONPATH", "").split(os.pathsep),
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "CONVTUNE_CACHE_DIR": str(tmp_path / "store"),
    }

    def run(*arguments, stdout=subprocess.PIPE, interrupt_after=None):
        with subprocess.Popen(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            # A shell's background job hands on an ignored SIGINT.
            preexec_fn=interrupt_after and (lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)),
        ) as process:
            try:
                if interrupt_after and any(interrupt_after in line for line in process.stderr):
                    process.send_signal(signal.SIGINT)
                out, err = process.communicate(timeout=120)
            finally:
                process.kill()
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    return run


@pytest.mark.parametrize("command", [[], ["tune"]])
def test_help_imports_nothing_heavy(python, command):
    result = python("-X", "importtime", "-m", "convtune", *command, "--help")
    imported = {line.split()[-1].partition(".")[0] for line in result.stderr.splitlines()}

    assert result.returncode == 0
    assert "usage: convtune" in result.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "rich", "google", "onnx", "jax"}


def test_a_real_ctrl_c_keeps_what_is_done(python, tmp_path):
    rows = "".join(f"1x2x{size},2x2x3,forward\n" for size in range(5, 500))
    (tmp_path / "many.csv").write_text(f"input,weight,direction\n{rows}")
    tune = ("-m", "convtune", "tune", "many.csv", "--device=cpu", "--effort=quick", "--json")
    stopped = python(*tune, interrupt_after="[2/")
    resumed = python(*tune, "--name=many.0,many.1")

    assert (stopped.returncode, json.loads(stopped.stdout)["interrupted"]) == (130, True)
    assert "Traceback" not in stopped.stderr
    assert json.loads(resumed.stdout)["summary"]["stored"] == 2


def test_a_closed_pipe_is_quiet(python):
    reader, writer = os.pipe()
    os.close(reader)
    result = python("-m", "convtune", "shapes", "small", stdout=writer)
    os.close(writer)

    assert (result.returncode, result.stderr) == (141, "")


def test_run_tunes_once_and_behaves_as_python(python, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "train.py").write_text(PROGRAM)
    own = ["--effort", "x", "--", "-m", "--help"]

    for program, summary in [
        (["app/train.py", *own], "convtune: 1 problem tuned in"),
        (["-m", "app.train", *own], "convtune: 0 problems tuned in 0.0 s, 1 found in the store"),
    ]:
        plain = python(*program)
        tuned = python("-m", "convtune", "run", "--effort", "quick", *program)

        assert (tuned.returncode, tuned.stdout) == (7, plain.stdout)
        assert tuned.stdout.endswith("[[[6.0, 6.0, 6.0]]]\n")
        assert tuned.stderr.splitlines()[-4].startswith(summary)
        assert "device time of 1 problem" in tuned.stderr.splitlines()[-3]
        assert "convtune compare" in tuned.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "source",
    ["import convtune\ndef f():\n    raise convtune.InvalidProblem('mine')\nf()\n", "def f(:\n"],
    ids=["exception", "syntax"],
)
def test_run_keeps_the_traceback(python, tmp_path, source):
    (tmp_path / "broken.py").write_text(source)
    plain, tuned = python("broken.py"), python("-m", "convtune", "run", "broken.py")

    assert tuned.returncode == plain.returncode == 1
    assert tuned.stderr.splitlines()[:-1] == plain.stderr.splitlines()


def test_run_refuses_a_missing_module(python):
    result = python("-m", "convtune", "run", "-m", "nowhere")

    assert (result.returncode, result.stderr) == (2, "convtune: No module named nowhere\n")
