"""The graph pass tells the autotuner of each problem before its first call."""

import pytest
import torch
from graph_support import pretend_kernels, without_code_generation
from torch import nn

from convtune.integrations.torch.graph import prologues
from convtune.runtime.autotuner import Autotuner


@pytest.fixture
def problems(monkeypatch):
    """Those that are announced, and those that are called. PyTorch runs them."""
    expected, served = [], []

    def expect(tuner, problem):
        expected.append(problem)
        raise RuntimeError("which must not reach the program")

    def serve(tuner, problem, may_defer=False):
        served.append(problem)
        return tuner.default(problem)

    monkeypatch.setattr(Autotuner, "expect", expect)
    monkeypatch.setattr(Autotuner, "serve", serve)
    torch.compiler.reset()
    return expected, served


def test_a_training_graph_announces_the_problems_that_it_calls(problems):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.ConvTranspose1d(4, 2, 2, 2))
    compiled = torch.compile(model, backend=without_code_generation([], trains=True))

    compiled(torch.randn(2, 2, 9)).sum().backward()

    expected, served = problems
    assert len(served) == 5 and expected == served


def test_so_are_its_prologues_and_the_kernels_of_its_formulas(problems, monkeypatch):
    launched, sources = pretend_kernels(monkeypatch), []
    monkeypatch.setattr(Autotuner, "expect_kernels", lambda _, given: sources.extend(given))
    monkeypatch.setattr(prologues, "LEAST_BYTES", 0)
    depthwise = nn.Conv1d(16, 16, 3, groups=16)
    model = nn.Sequential(nn.Conv1d(16, 16, 1), nn.BatchNorm1d(16), nn.ReLU(), depthwise).half()
    compiled = torch.compile(model, backend=without_code_generation([], trains=True))

    compiled(torch.randn(2, 16, 600).half()).sum().backward()

    expected, served = problems
    assert set(expected) == set(served) and sum(each.has_prologue for each in served) == 2
    assert sources and set(sources) <= {each.source() for each in launched}


def test_an_operand_off_the_usual_alignment_is_announced_so(problems):
    layer = nn.ConvTranspose1d(3, 2, 2).requires_grad_(False)
    compiled = torch.compile(lambda x: layer(x[1:]), backend=without_code_generation([]))

    compiled(torch.randn(3, 3, 5))

    expected, served = problems
    assert expected == served and served[0].alignment[0] == 4


def test_a_symbolic_size_announces_nothing_and_gets_no_guard(problems):
    graphs, layer = [], nn.Conv1d(2, 4, 3).requires_grad_(False)
    compiled = torch.compile(lambda x: layer(x), backend=without_code_generation(graphs))
    first = torch.randn(2, 2, 9)
    torch._dynamo.mark_dynamic(first, 2)

    compiled(first), compiled(torch.randn(2, 2, 14))

    expected, served = problems
    assert (expected, len(served), len(graphs)) == ([], 2, 1)
