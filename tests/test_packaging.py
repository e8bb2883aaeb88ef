"""What is built holds every file, and runs away from the checkout. Nothing is downloaded."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from convtune.core import errors

ROOT = Path(__file__).parent.parent
PIP = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation")
# The environment's own convtune must not stand in for the one under test.
TUNE = """
import runpy, sys, convtune
target = sys.argv.pop(1)
assert convtune.__file__.startswith(target), convtune.__file__
runpy.run_path(f"{target}/bin/convtune", run_name="__main__")
"""
COMPILE = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Conv1d(2, 4, 3), torch.nn.ReLU()).requires_grad_(False)
x = torch.randn(1, 2, 9)
assert "convtune" not in sys.modules
torch.testing.assert_close(torch.compile(model, backend="convtune")(x), model(x))
convtune = sys.modules["convtune"]
assert convtune.__file__.startswith(sys.argv[1]), convtune.__file__
assert convtune.stats().problems_tuned == 1
"""


def run(*command, cwd, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def contents(package):
    files = (p for p in package.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return {path.relative_to(package).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, so that .gitignore has its say."""
    clone = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "src", clone / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    return clone


def wheel(clone, out):
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", out, cwd=clone)
    return next(out.glob("*.whl"))


def sdist(clone, out):
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", out, cwd=clone)
    return next(out.glob("*.tar.gz"))


def git_url(clone, out):
    if not shutil.which("git"):
        pytest.skip("needs git")
    plain = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for step in (["init"], ["add", "."], [*author, "commit", "--message", "All"]):
        run("git", *step, cwd=clone, **plain)
    return f"git+{clone.as_uri()}"


@pytest.mark.parametrize("make", [wheel, sdist, git_url])
def test_an_installation_is_whole_and_tunes(make, clone, tmp_path):
    target = tmp_path / "site"
    source = make(clone, tmp_path / "dist")
    run(*PIP, "--no-cache-dir", "--no-compile", "--target", target, source, cwd=tmp_path)
    installed, written = contents(target / "convtune"), contents(clone / "src" / "convtune")

    assert installed.keys() == written.keys()
    assert [name for name in written if installed[name] != written[name]] == []
    assert {".cu", ".cuh", ".cpp", ".h", ".csv", ".typed"} <= {Path(n).suffix for n in installed}

    tune = ("tune", "small", "--name=stem_7x7", "--device=cpu", "--effort=quick", "--json")
    out = run(sys.executable, "-c", TUNE, target, *tune, cwd=tmp_path, PYTHONPATH=str(target))
    assert json.loads(out)["summary"]["tuned"] == 1

    if make is wheel:  # PyTorch finds the backend by the wheel's entry point.
        (entry_points,) = target.glob("convtune-*.dist-info/entry_points.txt")
        assert "[torch_dynamo_backends]" in entry_points.read_text()
        quick = {"PYTHONPATH": str(target), "CONVTUNE_EFFORT": "quick"}
        run(sys.executable, "-c", COMPILE, target, cwd=tmp_path, **quick)


def test_messages_name_the_extras_that_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["optional-dependencies"]
    del declared["dev"]

    assert declared == {name: [requirement] for name, requirement in errors.EXTRAS.items()}


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("onnx.helper", "pip install 'onnx' (in a clone of convtune: pip install '.[onnx]')"),
        ("torchvision", "pip install torchvision"),
    ],
)
def test_a_missing_package_names_its_install_command(monkeypatch, module, command):
    for name in (module, module.partition(".")[0]):
        monkeypatch.setitem(sys.modules, name, None)

    with pytest.raises(ImportError, match=rf"^reading it needs \w+: {re.escape(command)}$"):
        errors.require(module, "reading it")
