"""Removes files from the store, for `store_limit`, `cache prune` and `cache clear`.

`cache_dir` may hold the user's files too, so a file goes only if its place, its name and its
content are convtune's. Pins, denials and crash notes never go for their size, and do not count.
"""

import contextlib
import hashlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from convtune.core import notices
from convtune.store import crashes, listing, record
from convtune.store.listing import Crash, StoreEntry

_HASH = "[0-9a-f]{24}"
_PLACES = {  # A glob for the folders, and patterns for the folder and for the files in it.
    "decision": ("decisions/*/*/", rf"decisions/v\d+/{_HASH}", rf"{_HASH}\.json"),
    "verdict": ("verdicts/*/*/", rf"verdicts/v\d+/{_HASH}", rf"{_HASH}\.json"),
    "layout": ("layouts/*/*/", rf"layouts/v\d+/{_HASH}", rf"{_HASH}\.json"),
    "index": ("sizes/*/*/", rf"sizes/v\d+/{_HASH}", rf"{_HASH}\.txt"),
    "rule": ("rules/*/", r"rules/v\d+", rf"{_HASH}\.json"),
    "note": ("crashes/*/", r"crashes/v\d+", r"\w*-\d+-[0-9a-f]{32}(\.heeded\d*)*\.note"),
    "kernel": ("kernels/", "kernels", r"[0-9a-f]{32}\.bin"),
    "library": ("", r"\.", r"(launcher|handler)-[0-9a-f]{16}\.so"),
}
# How each kind of text starts, with 0 for every number and hash.
_RECORD = '{"format": 0, "environment": '
_STARTS = {
    "decision": _RECORD,
    "verdict": _RECORD,
    "layout": _RECORD,
    "index": "0\n",
    "rule": '{"format": 0, "kind": "',
    "note": _RECORD,
}
_HEAD_BYTES = 64
_LARGEST_BINARY = 256 << 20  # Far above any kernel or library. A larger file is not even read.
_ABANDONED_SECONDS = 3600  # A younger draft may have a live writer.

# Lowest first, and by age within one rank. A library takes up to a minute to build again.
_EVICTION_RANK = {"draft": 0, "library": 2} | dict.fromkeys(
    ("decision", "verdict", "layout", "index", "kernel"), 1
)
_TRIMMED_TO = 0.8
# Measuring lists every file, so it is done once in as many writes as the limit has MiB.
_MOST_WRITES_UNMEASURED = 256

_calls: Counter[Path] = Counter()


@dataclass(frozen=True)
class File:
    """`kind` is a key of _PLACES, or "draft". `reason` says why it was removed."""

    path: Path
    kind: str
    size: int
    modified: float
    reason: str = ""

    @property
    def is_abandoned(self) -> bool:
        return time.time() - self.modified > _ABANDONED_SECONDS

    @property
    def is_evictable(self) -> bool:
        return self.kind in _EVICTION_RANK and (self.kind != "draft" or self.is_abandoned)


@dataclass
class Eviction:
    """The files that this process removed, and why each of the `failures` could not be.

    Folders stay: a writer may be between making one and writing into it.
    """

    dry_run: bool = False
    removed: list[File] = field(default_factory=list)
    failures: dict[Path, str] = field(default_factory=dict)

    def remove(self, file: File, reason: str = "") -> bool:
        """Whether the file is gone."""
        try:
            if file.path.lstat().st_mtime != file.modified:  # It has just been written anew.
                return False
            if not self.dry_run:
                file.path.unlink()
            self.removed.append(replace(file, reason=reason))
        except FileNotFoundError:  # Another process is evicting too, and tells of this one.
            pass
        except OSError as error:
            self.failures[file.path] = str(error.strerror)
            return False
        return True

    def shrink(self, files: Sequence[File], most_bytes: int) -> None:
        """Removes the oldest until the rest fit."""
        excess = sum(file.size for file in files) - most_bytes
        for file in sorted(files, key=lambda file: (_EVICTION_RANK[file.kind], file.modified)):
            if excess <= 0:
                break
            if self.remove(file, f"the oldest beyond {most_bytes} bytes"):
                excess -= file.size


def keep_within(cache_dir: Path, most_bytes: int) -> None:
    """To be called after each write. No fault of the disk stops the program."""
    earlier = _calls[cache_dir]
    _calls[cache_dir] += 1
    if earlier % min(max(most_bytes >> 20, 1), _MOST_WRITES_UNMEASURED):
        return
    files = [file for file in files_by_name(cache_dir) if file.is_evictable]
    if sum(file.size for file in files) > most_bytes:  # Only then is any file read.
        files = [file for file in files if is_own(file)]
    if (total := sum(file.size for file in files)) <= most_bytes:
        return
    eviction = Eviction()
    eviction.shrink(files, int(_TRIMMED_TO * most_bytes))
    over = f"the store {cache_dir} held {total} bytes, and store_limit is {most_bytes}"
    if eviction.removed:
        notices.warn_once(f"trim {cache_dir} {earlier}", f"{over}: {_summary(eviction.removed)}")
    elif eviction.failures:
        notices.warn_once(f"full {cache_dir}", f"{over}, but its files cannot be removed")


def prune(cache_dir: Path, other_devices: bool, most_bytes: int | None, dry_run: bool) -> Eviction:
    """Removes what is stale or damaged, and then the oldest files beyond `most_bytes`."""
    found = [*listing.entries(cache_dir), *listing.verdict_entries(cache_dir)]
    entries = {entry.path: entry for entry in found}
    notes = {crash.death.path: crash for crash in listing.crash_entries(cache_dir, found)}
    eviction, kept = Eviction(dry_run), []
    in_use = set()  # The environments that keep a decision. Decisions come first among the files.
    for file in own_files(cache_dir):
        if file.kind == "note":
            reason = _why_note_is_useless(file, notes.get(file.path), other_devices)
        elif file.kind in ("index", "layout"):
            reason = None if file.path.parent.name in in_use else "its decisions are gone"
        else:
            reason = _why_useless(file, entries.get(file.path), other_devices)
        if file.kind == "decision" and not reason:
            in_use.add(file.path.parent.name)
        if reason:
            eviction.remove(file, reason)
        elif file.is_evictable:
            kept.append(file)
    if most_bytes is not None:
        eviction.shrink(kept, most_bytes)
    return eviction


def clear(cache_dir: Path, rules_too: bool, dry_run: bool) -> Eviction:
    eviction = Eviction(dry_run)
    for file in own_files(cache_dir):
        if rules_too or file.kind != "rule":
            eviction.remove(file)
    return eviction


def _why_useless(file: File, entry: StoreEntry | None, other_devices: bool) -> str | None:
    if file.kind == "draft":
        return "left by a writer that was killed" if file.is_abandoned else None
    # Another format's folder is another release's business.
    if entry is None or file.path.parts[-3] != f"v{record.FORMAT}":
        return None
    if entry.unreadable:
        return f"damaged: {entry.unreadable}" if os.access(file.path, os.R_OK) else None
    return entry.stale if other_devices or not entry.other_device else None


def _why_note_is_useless(file: File, crash: Crash | None, other_devices: bool) -> str | None:
    if file.path.parent.name != f"v{crashes.FORMAT}":
        return None
    if crash is None:
        is_litter = crashes.is_litter(file.path)
        return "names no candidate, and its process is gone" if is_litter else None
    return crash.stale if other_devices or not crash.other_device else None


def _summary(gone: Sequence[File]) -> str:
    kinds = ", ".join(f"{kind}: {n}" for kind, n in Counter(file.kind for file in gone).items())
    newest = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(file.modified for file in gone)))
    return (
        f"removed the oldest files ({kinds}; {sum(file.size for file in gone)} bytes, written up "
        f"to {newest}). What is needed again will be tuned or compiled again"
    )


def own_files(cache_dir: Path) -> Iterator[File]:
    return filter(is_own, files_by_name(cache_dir))


def files_by_name(cache_dir: Path) -> Iterator[File]:
    """Those whose place and name are convtune's. A folder that cannot be read counts as empty."""
    for kind, (folders, folder_pattern, name) in _PLACES.items():
        pattern = re.compile(rf"{name}|(?P<draft>\.{name}\.[0-9a-f]{{32}}\.draft)")
        with contextlib.suppress(OSError):
            for folder in sorted(cache_dir.glob(folders)) if folders else [cache_dir]:
                if re.fullmatch(folder_pattern, folder.relative_to(cache_dir).as_posix()):
                    yield from _files_in(folder, kind, pattern)


def is_own(file: File) -> bool:
    """Whether its content is convtune's too. Other programs name files by their hashes as well."""
    try:
        if file.kind in _STARTS:
            with file.path.open("rb") as opened:
                return _starts_as(file.kind, opened.read(_HEAD_BYTES))
        if file.kind == "draft":  # It may hold any part of a file, and its name is unmistakable.
            return True
        data = file.path.read_bytes() if file.size <= _LARGEST_BINARY else b""
    except OSError:
        return False
    if file.kind == "kernel":
        return data[:32] == hashlib.sha256(data[32:]).digest()
    return data.startswith(b"\x7fELF") and b"convtune_" in data  # Its exported functions.


def _starts_as(kind: str, head: bytes) -> bool:
    """A power cut may leave a file short or full of zeros, and a note may be blank."""
    text = head.decode("latin-1").replace("\r", "").rstrip("\0 ")
    start = re.sub(_HASH if kind == "index" else r"\d+", "0", text)
    return start.startswith(_STARTS[kind]) or (kind != "rule" and _STARTS[kind].startswith(start))


def _files_in(folder: Path, kind: str, pattern: re.Pattern[str]) -> list[File]:
    """convtune makes no symbolic links, so one is the user's, whatever it points to."""
    files = []
    with contextlib.suppress(OSError), os.scandir(folder) as found:
        for each in sorted(found, key=lambda each: each.name):
            with contextlib.suppress(FileNotFoundError):
                if (match := pattern.fullmatch(each.name)) and each.is_file(follow_symlinks=False):
                    status = each.stat(follow_symlinks=False)
                    own_kind = "draft" if match["draft"] else kind
                    files.append(File(Path(each), own_kind, status.st_size, status.st_mtime))
    return files
