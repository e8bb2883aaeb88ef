"""Export and import: one JSON file with a store's decisions, verdicts, layouts, pins and denials.

An import is untrusted. No text from it reaches a path or a kernel's source: file names are hashes,
and parameters are whole numbers. A file that tries is refused all the same.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from convtune.core.decision import Decision, Quality, Trial
from convtune.core.errors import ConvtuneError
from convtune.core.files import replacing
from convtune.core.settings import reaches
from convtune.store import layouts, record, rules, verdicts
from convtune.store.folder import Store
from convtune.store.key import Key
from convtune.store.layouts import StoredLayout
from convtune.store.listing import StoreEntry
from convtune.store.rules import Rule
from convtune.store.verdicts import Verdict, Verdicts

MOST_BYTES = 256 << 20
_MOST_VALUES = 20_000_000  # Parsed, a value takes many times its bytes.
_DEEPEST = 10
_LONGEST_TEXT = 10_000
_MOST_DIGITS = 19

_NAME = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)
_WORD = re.compile(r"[\w.+!-]{0,100}", re.ASCII)
_NAME_OF_GRAPH = re.compile(r"[0-9a-f]{24}")
_PATH = re.compile(r"^[/~]|\\|\.\./|/\.\.")  # A slash alone is fine: "w/ Radeon Graphics".

FORMAT = 1
_MARK = "convtune_export"
_SECTIONS = ("rules", "decisions", "verdicts")
_LONGEST_REASON = 300

Action = Literal["added", "same", "kept", "replaced"]
_Entry = Decision | Verdict | StoredLayout


class InvalidExport(ConvtuneError, ValueError):
    """A file cannot be imported."""


@dataclass
class Contents:
    rules: list[Rule] = field(default_factory=list)
    decisions: list[tuple[Key, Decision]] = field(default_factory=list)
    verdicts: list[tuple[Key, Verdict]] = field(default_factory=list)
    layouts: list[tuple[Key, StoredLayout]] = field(default_factory=list)


def contents_of(entries: Iterable[StoreEntry], stored_rules: Iterable[Rule]) -> Contents:
    contents = Contents(list(stored_rules))
    for entry in entries:
        if entry.key and entry.decision:
            contents.decisions.append((entry.key, entry.decision))
        elif entry.key and entry.verdict:
            contents.verdicts.append((entry.key, entry.verdict))
        elif entry.key and entry.layout:
            contents.layouts.append((entry.key, entry.layout))
    in_use = {key.path.parent for key, _ in contents.decisions}
    contents.layouts = [pair for pair in contents.layouts if pair[0].path.parent in in_use]
    return contents


def text_of(contents: Contents) -> str:
    """A line for each rule, field and trial, and no date, so that two exports diff well."""
    sections = {
        "rules": [json.dumps(rules.encode(rule)) for rule in contents.rules],
        "decisions": [_spread(fields) for fields in _decisions_with_layouts(contents)],
        "verdicts": [_spread(verdicts.encode(*pair)) for pair in contents.verdicts],
    }
    lists = [f'"{name}": {_block("[]", items)}' for name, items in sections.items()]
    return _block("{}", [f'"{_MARK}": {FORMAT}', *lists]) + "\n"


def _decisions_with_layouts(contents: Contents) -> Iterator[dict[str, Any]]:
    """An environment's layouts go into its first decision.

    Every reader of format 1 passes over an unknown field there, but refuses an unknown section.
    """
    waiting: dict[Path, list[dict[str, Any]]] = {}
    for key, stored in contents.layouts:
        waiting.setdefault(key.path.parent, []).append(layouts.encode(key, stored))
    for key, decision in contents.decisions:
        attached = waiting.pop(key.path.parent, None)
        yield record.encode(key, decision) | ({"layouts": attached} if attached else {})


def _spread(fields: dict[str, Any]) -> str:
    def text(value: object) -> str:
        if isinstance(value, list | tuple):
            return _block("[]", map(json.dumps, value))
        return json.dumps(value)

    return _block("{}", (f'"{name}": {text(value)}' for name, value in fields.items()))


def _block(brackets: str, items: Iterable[str]) -> str:
    inside = ",\n".join(items).replace("\n", "\n  ")
    return f"{brackets[0]}\n  {inside}\n{brackets[1]}" if inside else brackets


def may_replace(path: Path) -> bool:
    """Whether a file is empty, or an earlier export."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(64)
    return not start or f'"{_MARK}"'.encode() in start


def read(path: Path) -> Contents:
    """Raises InvalidExport unless every part of the file is sound."""
    try:
        with path.open("rb") as file:
            return parse(file.read(MOST_BYTES + 1))
    except OSError as error:
        raise InvalidExport(f"cannot import {path}: {error.strerror}") from None
    except InvalidExport as error:
        raise InvalidExport(f"cannot import {path}: {error}") from None


def parse(text: bytes) -> Contents:
    contents, place = Contents(), ""
    try:
        _check_outline(data := _parse_json(text))
        for section in _SECTIONS:
            for index, item in enumerate(record.field(data, section, list)):
                place = f"{section}[{index}]: "
                _add(contents, section, item)
            place = ""
    except ValueError as error:
        raise InvalidExport(f"{place}{str(error)[:_LONGEST_REASON]}") from None
    return contents


def _check_outline(data: object) -> None:
    if not isinstance(data, dict) or _MARK not in data:
        raise ValueError(f"it has no {_MARK!r} field, so convtune cache export did not write it")
    if (version := record.field(data, _MARK, int)) != FORMAT:
        raise ValueError(f"its format is {version}, and this release reads format {FORMAT}")
    if unknown := sorted(data.keys() - {_MARK, *_SECTIONS}):
        raise ValueError(f"an export holds only {', '.join(_SECTIONS)}, got {unknown[0]!r}")


def _add(contents: Contents, section: str, item: object) -> None:
    if section == "rules":
        rule = rules.decode(item)
        _check_text("algorithm", rule.algorithm)
        contents.rules.append(rule)
        return
    record.check_format(item, record.FORMAT if section == "decisions" else verdicts.FORMAT)
    _check_key(key := record.key_of(item))
    if section == "decisions":
        decision = record.decode(item, key, record.problem_of(key.problem))
        _check_trials(decision.trials, key)
        contents.decisions.append((key, decision))
        for attached in record.optional(item, "layouts", list) or ():
            _check_key(key := record.key_of(attached))
            _check(_NAME_OF_GRAPH, "a layout's graph", key.problem.get("graph"))
            contents.layouts.append((key, layouts.decode(attached, key)))
    else:
        contents.verdicts.append((key, verdicts.decode(item, key)))


def _parse_json(data: bytes) -> Any:
    if len(data) > MOST_BYTES:
        raise ValueError(f"an export may have at most {MOST_BYTES} bytes, and it has more")
    if (count := sum(map(data.count, (b",", b"[", b"{")))) > _MOST_VALUES:
        raise ValueError(f"an export may hold at most {_MOST_VALUES} values, got about {count}")
    try:
        value = json.loads(
            data,
            object_pairs_hook=_object,
            parse_int=_whole,
            parse_float=_finite,
            parse_constant=_finite,
        )
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    _check_bounds(value, 1)
    return value


def _check_key(key: Key) -> None:
    for name in ("device", "convtune", "torch", "algorithms"):
        record.field(key.environment, name, str)
    record.amount(key.limits, "workspace_bytes", int)
    for name, value in [*key.environment.items(), *key.limits.items()]:
        _check(_NAME, "a key's field", name)
        if name == "device":
            _check_text(name, value)
        elif name == "registered":
            for algorithm, version in record.field(key.limits, name, dict).items():
                _check_text("a registered algorithm", algorithm)
                _check(_WORD, "a registered algorithm's version", version)
        elif name != "xla" and not isinstance(value, int | None):  # XLA's flags do hold paths.
            _check(_WORD, name, value)


def _check_trials(trials: Iterable[Trial], key: Key) -> None:
    registered = record.field(key.limits, "registered", dict)
    for node in (node for trial in trials for node in trial.spec.walk()):
        if node.algorithm not in registered:
            _check(_NAME, "an algorithm", node.algorithm)
        for name in node.config:
            _check(_NAME, "a parameter's name", name)


def _check_text(what: str, text: object) -> None:
    if not (isinstance(text, str) and text and text.isprintable()) or _PATH.search(text):
        raise ValueError(f"{what} must be a printable name, and no path, got {text!r:.60}")


def _check(pattern: re.Pattern[str], what: str, value: object) -> None:
    if not isinstance(value, str) or not pattern.fullmatch(value):
        raise ValueError(f"{what} must match {pattern.pattern}, got {value!r:.60}")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of two fields with one name, a reviewer would read one and the parser the other."""
    if len(fields := dict(pairs)) != len(pairs):
        raise ValueError(f"a field appears twice among {[name for name, _ in pairs]}")
    return fields


def _whole(text: str) -> int:
    if len(text) > _MOST_DIGITS + 1 or abs(number := int(text)) >= 2**63:
        raise ValueError(f"a whole number must fit 64 bits, got {text:.40}")
    return number


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"a number must be finite, got {text:.40}")
    return number


def _check_bounds(value: object, depth: int) -> None:
    if isinstance(value, str) and len(value) > _LONGEST_TEXT:
        raise ValueError(f"a text may have at most {_LONGEST_TEXT} characters, got {len(value)}")
    if isinstance(value, dict | list):
        if depth > _DEEPEST:
            raise _too_deep()
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_bounds(item, depth + 1)


def _too_deep() -> ValueError:
    return ValueError(f"an export nests at most {_DEEPEST} deep, and it nests deeper")


@dataclass(frozen=True)
class MergeOutcome:
    kind: str
    path: Path
    action: Action
    reason: str = ""


@dataclass
class Merge:
    """Merges imports into a store. Everything is decided before anything is written.

    A final decision wins over a provisional one, and then the higher effort. In a tie the
    store's own does, as it was measured where it is used, and times from two machines do not
    compare. With `overwrite`, the import always wins.
    """

    cache_dir: Path
    overwrite: bool = False
    outcomes: list[MergeOutcome] = field(default_factory=list)
    _pending: dict[Path, str] = field(default_factory=dict)
    _to_index: list[Key] = field(default_factory=list)

    def add(self, contents: Contents) -> None:
        for rule in contents.rules:
            self._add_rule(rule)
        # Inner problems go first, so that no reader finds a form without its inner decision.
        for key, decision in sorted(contents.decisions, key=lambda pair: not pair[0].is_inner):
            self._add_decision(key, decision)
        for key, verdict in contents.verdicts:
            self._add_entry("verdict", verdicts, Verdicts(self.cache_dir).folder, key, verdict)
        for key, stored in contents.layouts:
            self._add_entry("layout", layouts, layouts.folder(self.cache_dir), key, stored)

    def write(self) -> None:
        for path, text in self._pending.items():
            with replacing(path) as draft:
                draft.write_text(text)
        for key in self._to_index:  # So that other sizes can borrow their winners.
            Store(self.cache_dir).add_to_index(key)

    def _add_rule(self, rule: Rule) -> None:
        path = rule.path(self.cache_dir)
        try:
            own = rules.decode(self._read(path))
        except (OSError, ValueError, RecursionError) as error:
            action, reason = _when_unreadable(error)
        else:
            action, reason = "kept", f"the store pins {own.algorithm}, the import {rule.algorithm}"
            action = "same" if own == rule else "replaced" if self.overwrite else action
        self._queue(MergeOutcome(rule.kind, path, action, reason), rules.encode(rule))

    def _add_decision(self, key: Key, decision: Decision) -> None:
        path = Store(self.cache_dir).folder / key.path
        try:
            own = record.decode(self._read(path), key, decision.problem)
        except (OSError, ValueError, RecursionError) as error:
            action, reason = _when_unreadable(error)
        else:
            action, reason = self._choose(own, decision)
        if action in ("added", "replaced") and not (key.is_inner or decision.is_a_guess):
            self._to_index.append(key)
        self._queue(MergeOutcome("decision", path, action, reason), record.encode(key, decision))

    def _add_entry(self, kind: str, codec: ModuleType, folder: Path, key: Key, new: _Entry) -> None:
        path = folder / key.path
        try:
            action, reason = self._choose(codec.decode(self._read(path), key), new)
        except (OSError, ValueError, RecursionError) as error:
            action, reason = _when_unreadable(error)
        self._queue(MergeOutcome(kind, path, action, reason), codec.encode(key, new))

    def _choose(self, own: _Entry, other: _Entry) -> tuple[Action, str]:
        if own == other:
            return "same", ""
        if self.overwrite:
            return "replaced", "overwritten on request"
        (ours, our_words), (theirs, their_words) = _quality(own), _quality(other)
        if ours != theirs:
            reason = f"the store's is {our_words}, the import's {their_words}"
            return "replaced" if theirs > ours else "kept", reason
        if own.effort == other.effort:
            return "kept", f"both have effort {own.effort}, and the store's own wins a tie"
        reason = f"the store's has effort {own.effort}, the import's {other.effort}"
        is_higher = not reaches(own.effort, other.effort)
        return "replaced" if is_higher else "kept", reason

    def _read(self, path: Path) -> object:
        """An earlier file of the same import counts as the store's."""
        return json.loads(self._pending.get(path) or path.read_bytes())

    def _queue(self, outcome: MergeOutcome, encoded: dict[str, Any]) -> None:
        self.outcomes.append(replace(outcome, reason="") if outcome.action == "same" else outcome)
        if outcome.action not in ("same", "kept"):
            self._pending[outcome.path] = json.dumps(encoded) + "\n"


def _quality(entry: _Entry) -> tuple[int, str]:
    if not isinstance(entry, Decision) or entry.caveat is None:
        return Quality.FINAL, "final"
    return entry.quality, f"provisional ({entry.caveat})"


def _when_unreadable(error: Exception) -> tuple[Action, str]:
    """The import takes the place of a file that is missing or damaged."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "added", ""
    return "replaced", f"the store's cannot be read: {error!s:.200}"
