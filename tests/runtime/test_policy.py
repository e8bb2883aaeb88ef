"""The policy as a table. Its rows follow "When a convolution is tuned" in docs/running.md."""

import dataclasses
import itertools
import typing

import pytest

from convtune import Decision, Problem, Trial
from convtune.core.decision import QUALITIES, Caveat, worst_caveat
from convtune.runtime import policy
from convtune.runtime.policy import State, Step

SEARCH = "SEARCH"
SHIPPED = "CONFIRM_SHIPPED"
RECURS = {"calls": policy.RECURRING_CALLS}
CHANGING = {"changing": "input", "neighbour": "near"}

TABLE = {
    "a layer's first size, on a GPU": ({"can_defer": True}, "HEURISTICS_AND_DEFER SEARCH"),
    "the same, where nothing can be deferred": ({}, f"{SHIPPED} SEARCH"),
    "a deferred size, in the first pass": ({"deferred": "waiting", "calls": 2}, ""),
    "a deferred size, in a later pass": ({"deferred": "due", "calls": 2}, "CONFIRM_SHIPPED SEARCH"),
    "far from the layer's other sizes": (
        {"neighbour": "far"},
        f"{SHIPPED} BORROW_AND_DEFER SEARCH",
    ),
    "near another size": ({"neighbour": "near"}, f"{SHIPPED} BORROW_AND_STORE SEARCH"),
    "the same, where tuning can wait": (
        {"neighbour": "near", "can_defer": True},
        "BORROW_AND_STORE HEURISTICS_AND_DEFER SEARCH",
    ),
    "near another size, with a stored loan": ({"has_provisional": True}, ""),
    "a borrowed size at its eighth call": (RECURS, "SEARCH_ON_BUDGET"),
    "the same, without credit": (RECURS | {"credit": "none"}, ""),
    "a changing layer's new size": (CHANGING, "BORROW_ON_BUDGET"),
    "the same, with little credit": (CHANGING | {"credit": "some"}, ""),
    "the same, at its second call": (CHANGING | {"credit": "some", "calls": 2}, "BORROW_ON_BUDGET"),
    "a changing filter's new size": ({"changing": "filter", "credit": "none"}, ""),
    "a new size that is slow in PyTorch": (
        CHANGING | {"pays": "borrowing", "credit": "none"},
        "BORROW_WITHOUT_DEFAULT",
    ),
    "the same, with nothing to borrow": (
        CHANGING | {"pays": "searching", "credit": "none"},
        SEARCH,
    ),
    "any size, with tuning_share=1": (CHANGING | {"tunes_every_size": True}, f"{SHIPPED} SEARCH"),
    "pinned": (CHANGING | {"has_override": True, "credit": "none"}, SEARCH),
    "under a checkpoint": (
        {"may_be_recomputed": True, "can_defer": True, "neighbour": "near"},
        "CONFIRM_SHIPPED SEARCH",
    ),
    "a changing layer under a checkpoint": (
        CHANGING | {"may_be_recomputed": True},
        "BORROW_ON_BUDGET",
    ),
    "under PyTorch's deterministic flags": ({"determinism": "flags"}, "PREDICT"),
    "with deterministic=True": ({"determinism": "asked", "can_defer": True}, SEARCH),
    "the same, in a changing layer": (
        CHANGING | {"determinism": "asked"},
        "BORROW_AND_STORE SEARCH",
    ),
    "in mode cached": ({"is_cached_mode": True, "credit": "none"}, "BORROW_ON_BUDGET"),
    "the same, when deterministic": ({"is_cached_mode": True, "determinism": "asked"}, ""),
    "short of memory": ({"is_paused": True, "has_override": True}, ""),
}


@pytest.mark.parametrize(("fields", "steps"), TABLE.values(), ids=TABLE)
def test_what_a_call_gets(fields, steps):
    assert [step.name for step in policy.steps(State(**fields))] == steps.split()


def every_state(**fixed):
    kinds = typing.get_type_hints(State)
    choices = {bool: (False, True), int: (1, 2, policy.RECURRING_CALLS)}
    free = [field.name for field in dataclasses.fields(State) if field.name not in fixed]
    for values in itertools.product(
        *(choices.get(kinds[n]) or typing.get_args(kinds[n]) for n in free)
    ):
        yield State(**dict(zip(free, values, strict=True)), **fixed)


@pytest.mark.parametrize(
    ("fixed", "allowed"),
    [
        ({"is_cached_mode": True, "determinism": "no"}, {Step.BORROW_ON_BUDGET}),
        ({"is_cached_mode": False, "determinism": "flags"}, {Step.PREDICT}),
        ({"is_cached_mode": False, "determinism": "asked"}, {Step.BORROW_AND_STORE, Step.SEARCH}),
    ],
    ids=["cached never searches", "no clock under the flags", "deterministic choices are stored"],
)
def test_what_holds_in_every_state(fixed, allowed):
    states = every_state(is_paused=False, **fixed)

    assert {step for state in states for step in policy.steps(state)} == allowed


@pytest.mark.parametrize(
    ("determinism", "is_new", "final"),
    [
        ("no", False, "shipped upgraded"),
        ("no", True, "shipped upgraded disturbed suspect"),
        ("asked", False, "shipped upgraded disturbed suspect borrowed memory"),
    ],
)
def test_which_caveats_end_the_tuning(determinism, is_new, final):
    problem, best = Problem((1, 1, 4), (1, 1, 2), device="cpu"), Trial("pytorch")
    decisions = [Decision(problem, best, best, (best,), "normal", 0.0, each) for each in QUALITIES]

    ended = {d.caveat for d in decisions if policy.is_final(d, "normal", determinism, is_new)}

    assert ended == {None, *final.split()}
    assert not any(policy.is_final(d, "thorough", determinism, is_new) for d in decisions)


def test_every_caveat_has_a_quality_and_lack_of_memory_outweighs_them_all():
    assert set(QUALITIES) == {None, *typing.get_args(Caveat)}
    assert {worst_caveat(each, "memory") for each in QUALITIES} == {"memory"}
