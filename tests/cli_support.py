"""What the tests of workers, ranks and `check` share: planted algorithms, and real processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import SOURCE

from convtune.cli import main

# {fault} runs on the problems whose length is in {lengths}. Each call leaves a line in "calls".
PLANT = """\
import ctypes, os, pathlib, resource, signal, sys, time, warnings
import torch
import convtune

HERE = pathlib.Path(__file__).parent

@convtune.register("planted")
def planted(problem, a, b, out):
    length = problem.input[2]
    with open(HERE / "calls", "a") as file:
        print(length, os.getpid(), os.environ.get("RANK", "-"), file=file)
    out.copy_(torch.conv1d(a, b))
    if length in {lengths}:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        {fault}

if __name__ == "__main__":
    raise SystemExit("it was run as a program")
"""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def plant(folder, fault="pass", lengths=(9,)):
    (path := folder / "plant.py").write_text(PLANT.format(fault=fault, lengths=tuple(lengths)))
    return path


def calls(folder):
    """(length, process, rank) for each call of the planted algorithm."""
    lines = (folder / "calls").read_text().splitlines() if (folder / "calls").exists() else []
    return [(int(length), int(process), rank) for length, process, rank in map(str.split, lines)]


def workload(folder, lengths):
    """The arguments that tune one small problem of each length."""
    rows = "".join(f"1x2x{length},2x2x3,forward\n" for length in lengths)
    (path := folder / "workload.csv").write_text(f"input,weight,direction\n{rows}")
    return ["tune", str(path), "--device=cpu", "--effort=quick", "--json"]


def run_here(capsys, *arguments):
    code, (out, err) = main(list(map(str, arguments))), capsys.readouterr()
    return code, json.loads(out) if "--json" in arguments and out else out, err


@contextlib.contextmanager
def running(*arguments, **variables):
    """Python, in a process group of its own."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(SOURCE)} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job hands on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False
