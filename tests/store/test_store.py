"""Decisions on disk. Whatever is in the folder, the program goes on."""

import json
import math
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import favouring

import convtune
from convtune import ConvtuneWarning, Decision, Problem, Trial
from convtune.backends import registry
from convtune.backends.base import Limits
from convtune.core.decision import Failure
from convtune.runtime import autotuner
from convtune.store import key as keys
from convtune.store import record
from convtune.store.folder import Store
from convtune.store.key import Key
from convtune.tuning import search

PROBLEM = Problem((2, 4, 9), (4, 4, 3), device="cpu")


def tunes(problem=PROBLEM, **settings):
    """Whether a new process would have to tune."""
    autotuner.forget()
    before = convtune.stats().problems_tuned
    convtune.tune(problem, **settings)
    return convtune.stats().problems_tuned > before


@pytest.fixture
def stored(store):
    with favouring("im2col"):
        convtune.tune(PROBLEM)
    (path,) = store.rglob("*.json")
    return path


def test_round_trip(store, device, monkeypatch):
    monkeypatch.setattr(search._Search, "_doubtful", lambda *_: [])  # A GPU may be busy too.
    problem = PROBLEM.replace(device=device)
    made = convtune.tune(problem, effort="quick")
    autotuner.forget()
    read = convtune.tune(problem, effort="quick")

    assert read == made
    assert read is not made
    assert [t.failure.kind for t in read.trials if not t.ok] == [
        t.failure.kind for t in made.trials if not t.ok
    ]
    records = [path for path in store.glob("*/**/*") if path.is_file()]  # Not the launcher.
    assert sorted(path.suffix for path in records) == [".json", ".txt"]


def test_a_format_1_record_keeps_decoding(tmp_path):
    """If this fails, the format has changed: raise record.FORMAT, and leave the file as it is."""
    text = (Path(__file__).parents[1] / "data" / "decision_v1.json").read_text()
    content = json.loads(text)
    problem = Problem(
        (8, 64, 56, 56), (64, 64, 3, 3), padding=1, dtype="float16", device="cuda:0", bias=True
    )
    key = Key(content["environment"], content["limits"], problem.to_json())
    path = tmp_path / "decisions" / "v1" / key.path
    path.parent.mkdir(parents=True)
    path.write_text(text)
    best = Trial("cudnn", {"engine": 7, "k2": 3}, 2e-5, 0.0, 4096, 4e-4)
    lean = Trial("pytorch", {}, 3e-5, 1e-6, 0, 5e-4)
    wrong = Trial("FFT", failure=Failure("wrong result: NaN", "wrong"))

    decision = Store(tmp_path).load(key, problem)

    assert decision == Decision(problem, best, lean, (lean, wrong, best), "normal", 0.25)
    assert decision.trials[1].failure.kind == "wrong"
    assert record.encode(key, decision) == content


def changed(**fields):
    return lambda content: json.dumps(content | fields).encode()


def with_winner(**fields):
    def change(content):
        content["trials"][content["best"]].update(fields)
        return json.dumps(content).encode()

    return change


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: json.dumps(content).encode()[:200],
    "binary": lambda content: bytes(range(128, 256)),
    "a_list": lambda content: b"[]",
    "deeply_nested": lambda content: b"[" * 100_000,
    "a_later_format": changed(format=2),
    "another_problem": changed(problem=PROBLEM.replace(stride=2).to_json()),
    "another_machine": changed(environment={"device": "abacus"}),
    "unknown_effort": changed(effort="heroic"),
    "no_trials": changed(trials=[]),
    "negative_index": changed(best=-1),
    "a_failed_winner": with_winner(failure={"kind": "wrong", "message": "no"}),
    "unknown_failure": with_winner(failure={"kind": [], "message": "no"}),
    "nan_seconds": with_winner(seconds=math.nan),
    "negative_workspace": with_winner(workspace_bytes=-1),
    "text_in_a_config": with_winner(config={"tile": "4; }"}),
    "a_config_out_of_range": with_winner(config={"tile": 10**9}),
    "a_winner_that_is_gone": with_winner(algorithm="retired"),
    "a_winner_that_declines": with_winner(algorithm="cudnn"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_reported_once_and_replaced(stored, damage):
    stored.write_bytes(DAMAGE[damage](json.loads(stored.read_text())))

    with pytest.warns(ConvtuneWarning, match="ignoring the stored decision") as caught:
        assert tunes()
        assert not tunes()
    assert len(caught) == 1


def test_foreign_files_are_left_alone(stored):
    strangers = [stored.with_name("notes.txt"), stored.with_name(f".{stored.name}.0.draft")]
    for path in strangers:
        path.write_text("{")

    with warnings.catch_warnings(action="error"):
        assert not tunes()
        assert tunes(PROBLEM.replace(stride=2))
    assert [path.read_text() for path in strangers] == ["{", "{"]


def test_an_unwritable_folder_warns_once_and_decisions_stay_in_memory(store):
    store.mkdir()
    (store / "decisions").touch()  # Permissions would not stop root.

    with pytest.warns(ConvtuneWarning, match="decisions last only for this process") as caught:
        first = convtune.tune(PROBLEM)
        convtune.tune(PROBLEM.replace(stride=2))

    assert len(caught) == 1
    assert convtune.tune(PROBLEM) is first


def test_a_registered_winner_that_has_gone_wrong_is_dropped():
    helper = {"convolve": torch.conv1d}
    convtune.register("mine")(lambda problem, a, b, out: out.copy_(helper["convolve"](a, b)))
    with favouring("mine"):
        assert convtune.tune(PROBLEM).best.algorithm == "mine"
    assert not tunes()

    helper["convolve"] = lambda a, b: -torch.conv1d(a, b)
    with pytest.warns(ConvtuneWarning, match="mine no longer works: wrong result"):
        assert tunes()
    assert convtune.tune(PROBLEM).best.algorithm != "mine"


def test_a_decision_serves_its_own_effort_and_lower_ones():
    efforts = ["quick", "quick", "normal", "quick", "thorough", "normal"]
    with favouring("im2col"):
        assert [tunes(effort=e) for e in efforts] == [True, False, True, False, True, False]


@pytest.mark.usefixtures("stored")
def test_other_limits_versions_and_candidates_get_their_own_decision(monkeypatch):
    assert tunes(workspace_limit=0)
    assert tunes(deterministic=True)
    with monkeypatch.context() as patch:
        patch.setattr(type(registry.named("im2col")), "version", "rewritten")
        assert tunes()
    convtune.register("mine")(lambda problem, a, b, out: None)
    assert tunes()
    convtune.unregister("mine")
    assert not tunes()


@pytest.mark.usefixtures("stored")
def test_readers_never_see_half_a_file(store):
    decision, key = convtune.tune(PROBLEM), Key.of(PROBLEM, Limits(), registry.all_algorithms())

    def write_and_read(_):
        Store(store).save(key, decision)
        return Store(store).load(key, PROBLEM)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write_and_read, range(200))) == [decision] * 200


def misses(store, problem):
    key = Key.of(problem, Limits(), registry.all_algorithms())
    return Store(store).load(key, problem) is None and not Store(store).other_versions(key)


@pytest.mark.usefixtures("stored")
def test_only_the_first_miss_lists_the_other_environments(store, monkeypatch):
    monkeypatch.setattr(keys, "__version__", "99")
    assert misses(store, PROBLEM.replace(stride=2))
    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, lambda path: pytest.fail(f"listed {path}"))

    assert misses(store, PROBLEM.replace(stride=3))
    assert not misses(store, PROBLEM)


def test_a_miss_names_a_later_format_even_behind_a_damaged_file(store):
    name = Key.of(PROBLEM, Limits(), registry.all_algorithms()).path.name
    for version, text in {"v1": "{", "v2": '{"format": 2}'}.items():
        (folder := store / "decisions" / version / ("0" * 24)).mkdir(parents=True)
        (folder / name).write_text(text)

    with pytest.warns(ConvtuneWarning, match="its format is 2"):
        assert misses(store, PROBLEM)
