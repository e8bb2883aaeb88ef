"""The decisions that a saved model takes along, as the text of an export.

They come back as seeds: one is used only where the store has none, and only after its check.
"""

import weakref
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from convtune.core import notices
from convtune.core.decision import Decision, Quality, Trial
from convtune.core.lru import LRUCache
from convtune.core.problem import Shape
from convtune.store import exchange
from convtune.store.key import Key

Entry = tuple[Key, Decision]
OperandShapes = tuple[Shape | None, Shape]  # Of a and b. None if data decides it.

# By store and key. Rough ones are kept apart, so that a stream of new sizes drops no tuned one.
_tuned, _rough = (LRUCache[tuple[Path, Path], Entry](1 << 13) for _ in range(2))
_loaded: "weakref.WeakValueDictionary[int, CarriedDecisions]" = weakref.WeakValueDictionary()


class CarriedDecisions:
    """Of one model. Operators do not know their model, so its layers go by their shapes."""

    def __init__(self, saved: str | None = None) -> None:
        self.stores: set[Path] = set()  # Those that it has run with.
        self.loaded: dict[str, list[Entry]] = {}  # By the hash of their problem and limits.
        if saved is None:
            return
        try:
            entries = exchange.parse(str(saved).encode(errors="replace")).decisions
        except exchange.InvalidExport as error:
            notices.warn_once("carried", f"ignoring the decisions in a saved model: {error}")
            return
        for key, decision in entries:
            self.loaded.setdefault(key.path.stem, []).append((key, decision))
        _loaded[id(self)] = self

    def to_text(self, own: Container[OperandShapes]) -> str:
        """Those that it was loaded with too, which may be for other sizes or other machines."""
        entries = {key.path: (key, old) for same in self.loaded.values() for key, old in same}
        for (store, path), (key, decision) in (*_rough.items(), *_tuned.items()):
            a, b, _ = decision.problem.shapes
            if store in self.stores and ((a, b) in own or (None, b) in own):
                entries[path] = key, decision
        return exchange.text_of(exchange.Contents(decisions=[*entries.values()]))


def note_served(store: Path, key: Key, decision: Decision) -> None:
    """As it serves, after pins and denials, so that those hold wherever the model goes."""
    tables = (_tuned, _rough) if decision.quality > Quality.ROUGH else (_rough, _tuned)
    tables[0].put((store, key.path), (key, _shortened(decision)))
    tables[1].drop((store, key.path))


def find(store: Path, key: Key) -> list[Entry]:
    """For this problem and these limits, in any environment, from the models that use the store."""
    models = filter(None, (reference() for reference in _loaded.valuerefs()))
    return [
        entry
        for model in models
        if store in model.stores
        for entry in model.loaded.get(key.path.stem, ())
    ]


def _shortened(decision: Decision) -> Decision:
    """Keeps the winners, and each algorithm's best trial for a pin or a denial to bring up."""
    leaders: dict[str, Trial] = {}
    for trial in sorted(decision.trials, key=lambda trial: (not trial.may_win, trial.cost)):
        if trial.ok:
            leaders.setdefault(trial.algorithm, trial)
    return replace(decision, trials=tuple(dict.fromkeys([*decision.winners, *leaders.values()])))
