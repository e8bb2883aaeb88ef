"""Which of cuDNN's and cuBLAS's candidates may run, and what their plans are marked with."""

import itertools
import json
from types import SimpleNamespace

import pytest
import stand_in_gpu

from convtune import Epilogue, Problem
from convtune.backends import registry
from convtune.backends.base import Declined, Limits
from convtune.backends.cudnn import classic, engines, errata
from convtune.backends.cudnn.engines import Engines, FallbackEngines
from convtune.backends.cudnn.graph import Choice, Engine, Note
from convtune.backends.matmul import Matmul
from convtune.core.decision import PlanSpec
from convtune.core.layouts import LAYOUTS
from convtune.core.problem import DIRECTIONS
from convtune.runtime import executable
from convtune.tuning.search import run_trials

DENSE = Problem((2, 16, 8, 8), (16, 16, 3, 3), padding=1, dtype="float16", device="cuda:0")
VOLUME = Problem((2, 16, 8, 8, 8), (16, 16, 3, 3, 3), dtype="float16", device="cuda:0")
TRANSFORMS = [Note.FFT, Note.WINOGRAD, Note.WINOGRAD_TILE_4, Note.WINOGRAD_TILE_13]
ENGINES = {1, 5, 23, 58, 63}


@pytest.fixture
def machine(monkeypatch):
    with stand_in_gpu.installed(monkeypatch) as machine:
        yield machine


@pytest.fixture
def notes(machine, monkeypatch):
    """The numerical notes of a cuDNN that suggests every engine in this dictionary."""
    notes = dict.fromkeys(sorted(ENGINES), ())
    graph = SimpleNamespace(
        suggestions=lambda _: [Choice(index, ((2, 1),)) for index in notes],
        engine=lambda index: Engine(None, frozenset(notes[index]), compiles=False),
        plan=lambda _: SimpleNamespace(number=lambda _: 0),
        calls=lambda _: [],
        complaint="",
    )
    described = SimpleNamespace(workspace_bytes=lambda _: 0, calls=lambda *_: [])
    monkeypatch.setattr(engines, "_graph", lambda *_: graph)
    monkeypatch.setattr(classic, "_describe", lambda _: described)
    return notes


@pytest.fixture
def errata_file(notes, tmp_path, monkeypatch):
    monkeypatch.setenv(errata.VARIABLE, str(path := tmp_path / "errata.json"))
    return path


def refused(problem, algorithm=Engines):
    """The engines that are not offered. Exactly these must be declined if asked for."""
    offered = {config["engine"] for config in algorithm().configs(problem, Limits())}
    plans = {e: algorithm().prepare(problem, {"engine": e, "k2": 1}, Limits()) for e in ENGINES}
    assert {e for e, plan in plans.items() if isinstance(plan, Declined)} == ENGINES - offered
    return ENGINES - offered


def classic_plans(problem):
    plans = {name: classic.Classic(name).prepare(problem, {}, Limits()) for name in classic.NAMES}
    return {name: plan for name, plan in plans.items() if not isinstance(plan, Declined)}


@pytest.mark.parametrize("note", TRANSFORMS)
def test_fft_and_winograd_engines_are_offered_and_need_fast_math(note, notes):
    notes.clear()
    notes |= {0: [Note.TENSOR_CORE], 1: [Note.TENSOR_CORE, note]}

    configs = Engines().configs(DENSE, Limits())
    plans = [Engines().prepare(DENSE, config, Limits()) for config in configs]

    assert [plan.needs_fast_math for plan in plans] == [False, True]
    assert Engines().configs(DENSE, Limits(contain_nan=True)) == configs[:1]
    assert isinstance(Engines().prepare(DENSE, configs[1], Limits(contain_nan=True)), Declined)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_classic_fft_and_winograd_need_fast_math(direction, notes):
    plans = classic_plans(DENSE.replace(direction=direction))

    marked = {name for name, plan in plans.items() if plan.needs_fast_math}
    assert marked == {"FFT", "FFT_TILING", "WINOGRAD", "WINOGRAD_NONFUSED"} < plans.keys()


@pytest.mark.parametrize(
    ("card", "cudnn", "cublas", "problem", "by_direction"),
    [
        ("RTX 5090", 92300, 130600, DENSE, [{58}, {63}, {63}]),
        ("RTX 5090", 92500, 120804, VOLUME, [{58}, {23, 63}, {63}]),
        ("RTX 5090", 92300, 130601, DENSE, [set(), set(), set()]),
        ("RTX 5090", 92299, 130100, DENSE, [set(), set(), set()]),
        ("H200", 92300, 130100, DENSE, [set(), set(), set()]),
        ("H200", 92301, 130100, DENSE, [{5}, set(), set()]),
        ("H200", 92400, 130100, DENSE, [set(), set(), set()]),
        ("H200", 90701, 130100, VOLUME, [set(), {23}, set()]),
        ("H200", 90800, 130100, VOLUME, [{23}, {23}, set()]),
        ("H200", 91401, 130100, VOLUME, [{23}, {23}, set()]),
        ("H200", 91401, 130100, DENSE, [set(), set(), set()]),
        ("H200", 91500, 130100, VOLUME, [set(), {23}, set()]),
    ],
)
@pytest.mark.parametrize("algorithm", [Engines, FallbackEngines])
def test_what_pytorch_refuses(
    algorithm, card, cudnn, cublas, problem, by_direction, machine, notes
):
    machine.cards, machine.cudnn, machine.cublas = [card], cudnn, cublas

    assert [refused(problem.replace(direction=d), algorithm) for d in DIRECTIONS] == by_direction


@pytest.mark.parametrize("ends", [(2, 0), (0, 2)], ids=str)
def test_engines_that_uneven_padding_breaks(ends, notes):
    problem = DENSE.replace(padding=(ends, (1, 1)))

    assert [refused(problem.replace(direction=d)) for d in DIRECTIONS] == [set(), set(), {1}]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_no_engine_is_wrong_with_uneven_padding(direction, dtype):
    paddings = [((2, 0),), ((0, 2),), ((1, 1), (2, 1)), ((0, 1), (0, 1)), ((2, 0), (1, 1), (1, 2))]
    wrong = []
    for padding, layout in itertools.product(paddings, LAYOUTS):
        shapes = (2, 16, *(6, 8, 10)[: len(padding)]), (16, 16, *[3] * len(padding))
        problem = Problem(*shapes, 1, padding, 1, 1, direction, dtype, layout, "cuda:0")
        trials = run_trials(problem, [Engines(), FallbackEngines()], Limits(), registry.DEFAULT)
        failed = (each for each in trials if each.failure and each.failure.kind == "wrong")
        wrong += [f"{problem}: {each.label}: {each.failure}" for each in failed]

    assert not wrong, "\n".join(wrong)


def test_a_stored_shipped_or_inner_winner_with_a_refused_engine_has_no_plan(machine, notes):
    machine.cards, machine.cudnn = ["RTX 5090"], 92400

    winner = executable.build(DENSE, PlanSpec("cudnn", {"engine": 58, "k2": 1}), Limits())

    assert winner.plan is None
    assert "PyTorch refuses engine 58" in winner.trial.failure
    assert winner.plan is None
    assert executable.build(DENSE, PlanSpec.parse("cudnn(engine=1 k2=1)"), Limits()).plan


def test_no_classic_algorithm_runs_that_may_stand_for_a_refused_engine(notes):
    flat, deep = (classic_plans(p.replace(direction="backward_input")) for p in (DENSE, VOLUME))

    assert flat.keys() - deep.keys() == {"ALGO_1"}


@pytest.mark.parametrize(
    ("card", "cublas", "is_out"),
    [("RTX 5090", 130600, True), ("RTX 5090", 130601, False), ("RTX 4090", 130100, False)],
)
def test_cublas_suggests_nothing_where_one_of_its_kernels_faults(card, cublas, is_out, machine):
    machine.cards, machine.cublas = [card], cublas
    problem = DENSE.replace(weight=(16, 16, 1, 1), padding=0)

    assert isinstance(Matmul().configs(problem, Limits()), Declined) == is_out
    if is_out:
        assert "illegal memory" in Matmul().prepare(problem, {"workspace_mib": 0}, Limits()).reason


@pytest.mark.parametrize(
    ("more", "is_out"),
    [
        ({}, True),
        ({"cudnn_version_start": 91900, "cudnn_version_end": -1}, True),
        ({"cudnn_version_start": 91901}, False),
        ({"cudnn_version_end": 91900}, False),
        ({"knob": []}, True),
        ({"knob": ["k2=1"]}, True),
        ({"knob": "k2=1"}, True),
        ({"knob": ["k2=1", "k3=0"]}, False),
        ({"input_shape": [1, 1, 1, 1], "shape_format": "NCHW", "arch": "sm_75"}, True),
        ({"operation": "ConvBwdData"}, False),
        ({"operation": "ConvFwd_Add_Add"}, False),
    ],
)
def test_a_rule_of_the_errata_file(more, is_out, errata_file):
    rule = {"rule_id": "mine", "operation": "ConvFwd", "engine": 1} | more
    errata_file.write_text(json.dumps({"version": 1, "rules": [rule]}), encoding="utf-8-sig")

    assert refused(DENSE) == ({1} if is_out else set())
    assert refused(VOLUME.replace(direction="backward_input")) >= {23}
    assert not (is_out and classic_plans(DENSE))


def test_a_rule_for_a_fused_graph_holds_for_fused_graphs(errata_file):
    errata_file.write_text('{"rules": [{"operation": "ConvFwd_Add_Add", "engine": 1}]}')
    biased = DENSE.replace(bias=True)

    assert refused(biased.replace(epilogue=Epilogue("relu"))) == {1}
    with_bias = [c["engine"] for c in Engines().configs(biased, Limits()) if "bias" in c]
    assert with_bias == [5, 23]
    assert isinstance(Engines().prepare(biased, {"engine": 1, "bias": 1}, Limits()), Declined)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "it is not JSON"),
        ('{"rules": [{"operation": "ConvFwd", "engine": 1},]}', "line 1 column"),
        ('{"rule": []}', 'a list of "rules"'),
        ('{"rules": [3]}', 'in rule 1, there must be an "operation"'),
        ('{"rules": [{"engine": 1}]}', '"operation" must be a name'),
        ('{"rules": [{"operation": "ConvFwd", "engine": "eng1"}]}', "whole number, got 'eng1'"),
        ('{"rules": [{"operation": "ConvFwd", "engine": 1, "knob": [2]}]}', '"knob" must be'),
    ],
)
def test_with_an_errata_file_that_cannot_be_read_no_engine_runs(text, message, errata_file):
    if text is not None:
        errata_file.write_text(text)

    answers = [
        Engines().configs(DENSE, Limits()),
        Engines().prepare(DENSE, {"engine": 5}, Limits()),
        classic.Classic("GEMM").prepare(DENSE, {}, Limits()),
    ]

    assert all(str(errata_file) in each.reason and message in each.reason for each in answers)
