"""Appends tunings to a log. No fault of the log stops the program."""

import os
from datetime import UTC, datetime
from pathlib import Path

from convtune import notices
from convtune.decision import Decision
from convtune.errors import summary
from convtune.hardware import hardware_of
from convtune.log import framing
from convtune.log.failed import FailedSearch
from convtune.log.values import InvalidLog
from convtune.store.key import Key


def log_tuning(path: Path, key: Key, decision: Decision | FailedSearch) -> None:
    try:
        from convtune.log.encode import encode  # Only those who keep a log load protobuf.

        capability = hardware_of(decision.problem.device).capability
        append(path, encode(key, decision, capability, datetime.now(UTC)))
    except Exception as error:  # A broken protobuf installation raises more than ImportError.
        notices.warn_once(f"log {path}", f"cannot write to the log {path} ({summary(error)})")


def append(path: Path, payload: bytes) -> None:
    """One unbuffered write in append mode, so that records from several processes never mix."""
    _refuse_other_files(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    record = framing.frame(payload)
    with open(path, "ab", buffering=0, opener=_without_waiting) as file:
        # The rest of a short write is dropped, as it could land after another process's record.
        if (written := file.write(record)) != len(record):
            raise OSError(f"only {written or 0} of a record's {len(record)} bytes were written")


def _refuse_other_files(path: Path) -> None:
    """A slip such as `--log train.py` must not damage that file."""
    if path.is_file():
        with path.open("rb") as file:
            if not framing.starts_like_a_log(file.read(len(framing.MARKER))):
                raise InvalidLog("it holds something other than a log, and is left as it is")


def _without_waiting(path: str, flags: int) -> int:
    """A pipe that nobody reads would hang the program."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0), 0o666)
