"""When a problem is tuned, and what serves it until then. Pure functions of a small state."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from convtune.core.decision import Decision, Quality
from convtune.core.settings import Effort, reaches
from convtune.runtime.state import Determinism

RECURRING_CALLS = 8  # More than the repeated blocks of one pass usually make.
UNSEEN_SHAPE_COST_FACTOR = 2  # Time spent on a size that may never return counts this many times.

Credit = Literal["none", "some", "plenty"]
# What takes less time than PyTorch's first calls on a layer's new sizes do.
Pays = Literal["nothing", "borrowing", "searching"]


class Step(Enum):
    """A way to a decision. All but SEARCH try a few seeds, and take milliseconds."""

    SEARCH = auto()
    SEARCH_ON_BUDGET = auto()
    CONFIRM_SHIPPED = auto()
    PREDICT = auto()  # By the cost model.
    HEURISTICS_AND_DEFER = auto()  # cuDNN's suggestions serve until the next pass.
    BORROW_AND_DEFER = auto()  # A neighbouring size's winner does.
    BORROW_AND_STORE = auto()
    BORROW_ON_BUDGET = auto()
    BORROW_WITHOUT_DEFAULT = auto()  # So that PyTorch's kernel never sees this size.


@dataclass(frozen=True)
class State:
    """One call of a problem that has no final decision."""

    is_cached_mode: bool = False
    determinism: Determinism = "no"
    tunes_every_size: bool = False  # tuning_share=1.
    has_override: bool = False  # A pin, or a denial of the default. It needs a full search.
    may_be_recomputed: bool = False  # As under a checkpoint. Then the winner must not change.
    is_paused: bool = False  # For lack of memory.
    calls: int = 1
    has_provisional: bool = False
    deferred: Literal["no", "waiting", "due"] = "no"
    can_defer: bool = False  # Whether kernels could compile in the background meanwhile.
    # Which of the layer's sizes keep changing, if any.
    changing: Literal["nothing", "input", "filter"] = "nothing"
    neighbour: Literal["none", "near", "far"] = "none"
    credit: Credit = "plenty"
    pays: Pays = "nothing"


def steps(state: State) -> tuple[Step, ...]:
    """To try in this order, until one gives a decision. With none, what serves now stays."""
    is_steady = state.changing == "nothing" or state.tunes_every_size
    if state.is_paused:
        return ()
    if state.is_cached_mode:
        may_borrow = state.determinism == "no" and (is_steady or state.credit == "plenty")
        return (Step.BORROW_ON_BUDGET,) if may_borrow else ()
    if state.determinism == "flags":
        return (Step.PREDICT,)
    if state.has_override:
        return (Step.SEARCH,)
    if state.determinism == "asked":
        may_borrow = state.changing == "input" and not state.tunes_every_size
        return (Step.BORROW_AND_STORE, Step.SEARCH) if may_borrow else (Step.SEARCH,)
    if state.deferred == "due" or (state.may_be_recomputed and is_steady):
        return (Step.CONFIRM_SHIPPED, Step.SEARCH)
    if state.deferred == "waiting":
        return ()
    if state.calls == 1 and is_steady:
        # A deferred search has its own turn for the shipped winner, once that is compiled.
        first = () if state.can_defer else (Step.CONFIRM_SHIPPED,)
        search = (Step.HEURISTICS_AND_DEFER, Step.SEARCH) if state.can_defer else (Step.SEARCH,)
        if state.tunes_every_size:
            return (*first, *search)
        if state.has_provisional:
            return ()
        borrow = {"near": (Step.BORROW_AND_STORE,), "far": (Step.BORROW_AND_DEFER,)}
        return (*first, *borrow.get(state.neighbour, ()), *search)
    if state.pays == "searching":
        return (Step.SEARCH,)
    if state.pays == "borrowing" and state.calls == 1:
        return (Step.BORROW_WITHOUT_DEFAULT,)
    if state.credit == "none" or (state.credit == "some" and state.calls == 1):
        return ()
    return (Step.SEARCH_ON_BUDGET,) if state.calls >= RECURRING_CALLS else (Step.BORROW_ON_BUDGET,)


def is_charged(pays: Pays, calls: int) -> bool:
    """For a changing layer: whether the budget pays for a call, even for a look into the store.

    It does not where the work spares PyTorch more time than it takes.
    """
    return not (pays == "searching" or (pays == "borrowing" and calls == 1))


def is_worth_describing(pays: Iterable[Pays], credit: Credit, was_seen: bool) -> bool:
    """For a changing layer's size. If it never returns, even its Problem shows in the run time."""
    return was_seen or credit == "plenty" or "searching" in pays


def is_final(decision: Decision, effort: Effort, determinism: Determinism, is_new: bool) -> bool:
    """Whether enable() is done with the problem. `is_new` means that this job made the decision."""
    if determinism == "flags":
        return True
    if not reaches(decision.effort, effort):
        return False
    if determinism == "asked" and decision.caveat in ("borrowed", "memory"):
        return True  # It has served, and its bits must not change.
    return decision.quality == Quality.CONFIRMED or is_searched(decision, determinism, is_new)


def is_searched(decision: Decision, determinism: Determinism, is_new: bool) -> bool:
    """Whether another search is pointless. A later process repeats one that was doubtful."""
    if decision.quality == Quality.DOUBTFUL and decision.caveat != "memory":
        return is_new or determinism != "no"
    return decision.quality == Quality.FINAL
