"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from support import awkward_problems

import convtune
from convtune.backends import registry

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def run_examples(page):
    """In order. One that imports convtune must stand alone; any other continues the one before."""
    names = {"convtune": convtune}
    for number, code in enumerate(examples_in(page), 1):
        if re.search(r"^import convtune", code, re.M):
            convtune.disable()
            names = {}
        exec(compile(code, f"example {number} of {page}", "exec"), names)
    return names


def write_onnx_model():
    onnx = pytest.importorskip("onnx")
    onnx.save(
        onnx.parser.parse_model("""
            <ir_version: 8, opset_import: ["" : 18]>
            model (float[N, 1, H, W] x) => (float[N, 1, H, W] y) <float[1, 1, 1, 1] w = {1}> {
                y = Conv(x, w)
            }
        """),
        "model.onnx",
    )


def write_log():
    convtune.tune(convtune.Problem((1, 2, 5, 5), (2, 2, 3, 3)), effort="quick", log="tunings.pb")


# For pages whose examples read a file of the user's.
WRITES_FILES = {"formats.md": write_onnx_model, "log.md": write_log}


@pytest.mark.parametrize("page", [page for page in PAGES if examples_in(page)])
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page in WRITES_FILES:
        WRITES_FILES[page]()

    assert run_examples(page)


def test_no_example_is_missed_for_its_fence():
    fences = {
        name: re.findall(r"^\s*(?:```|~~~) *py", page.read_text(), re.I | re.M)
        for name, page in PAGES.items()
    }

    assert fences["README.md"]
    assert {name: len(found) for name, found in fences.items()} == {
        name: len(examples_in(name)) for name in PAGES
    }


def test_the_example_of_a_built_in_algorithm_passes_the_check_or_declines(monkeypatch):
    pointwise = run_examples("architecture.md")["Pointwise"]()
    monkeypatch.setattr(registry, "BUILT_IN", (*registry.BUILT_IN, pointwise))

    trials = [convtune.profile(problem, "pointwise") for problem in awkward_problems("cpu", 45)]

    assert {trial.failure and trial.failure.kind for trial in trials} == {None, "declined"}


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text()
            headings = re.findall(r"^#+ (.*)", text, re.M)
            assert not anchor or anchor in map(anchor_of, headings), (page, anchor)
