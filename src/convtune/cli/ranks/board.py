"""The job's key-value store, with a deadline on every call.

A TCPStore waits for ever on a host that has vanished, so a thread of its own makes the calls.
"""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed

from convtune.cli.ranks.launch import Launch
from convtune.errors import summary

_PREFIX = "convtune/tune/v1/"
_PART_BYTES = 4 << 20  # The server refuses a value of over 8 MiB.
_MOST_PARTS = 64

T = TypeVar("T")


class BoardLost(Exception):
    """The store cannot be reached, or no longer."""


class Board:
    """Values are bytes, and an absent key reads as empty."""

    def __init__(self, launch: Launch, timeout: float) -> None:
        self._timeout = timeout
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        self._failure: str | None = None
        self._store: Any = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        if not torch.distributed.is_available():
            raise BoardLost("this PyTorch has no torch.distributed")
        self.is_host = launch.rank == 0 and not launch.has_agent and not _listens(launch, timeout)
        deadline = time.monotonic() + timeout
        # PyTorch's own retries would fill standard error.
        while not (self.is_host or _listens(launch, timeout)):
            if time.monotonic() > deadline:
                raise BoardLost(f"nothing listens there after {timeout:g} s")
            time.sleep(0.1)
        self._thread.start()
        self._call(lambda: self._connect(launch))

    def get(self, key: str) -> bytes:
        return self.swap(key, b"", b"")

    def get_all(self, keys: Sequence[str]) -> list[bytes]:
        names = [_PREFIX + key for key in keys]
        if self._call(lambda: self._store.check(names)):
            return list(map(bytes, self._call(lambda: self._store.multi_get(names))))
        return list(map(self.get, keys))  # This also creates them, for the next time.

    def set(self, key: str, value: bytes) -> None:
        self._call(lambda: self._store.set(_PREFIX + key, value))

    def append(self, key: str, value: bytes) -> None:
        self._call(lambda: self._store.append(_PREFIX + key, value))

    def add(self, key: str, amount: int = 1) -> int:
        return int(self._call(lambda: self._store.add(_PREFIX + key, amount)))

    def swap(self, key: str, expected: bytes, value: bytes) -> bytes:
        """Sets the key if it has the expected value, in one step. Returns what it has then."""
        return bytes(self._call(lambda: self._store.compare_set(_PREFIX + key, expected, value)))

    def set_long(self, key: str, value: bytes) -> None:
        for part, start in enumerate(range(0, len(value) + 1, _PART_BYTES)):
            self.set(f"{key}/{part}", value[start : start + _PART_BYTES])

    def get_long(self, key: str) -> bytes:
        parts = [self.get(f"{key}/0")]
        while len(parts[-1]) == _PART_BYTES and len(parts) < _MOST_PARTS:
            parts.append(self.get(f"{key}/{len(parts)}"))
        return b"".join(parts)

    def close(self) -> None:
        self._calls.put(None)
        if self._failure is None:
            self._failure = "it was closed"
            self._thread.join(self._timeout)

    def _connect(self, launch: Launch) -> None:
        self._store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
            launch.host,
            launch.port,
            is_master=self.is_host,
            timeout=timedelta(seconds=self._timeout),
            wait_for_workers=False,
        )

    def _call(self, function: Callable[[], T]) -> T:
        if self._failure is None:
            future: Future[T] = Future()
            self._calls.put((function, future))
            try:
                return future.result(self._timeout)
            except TimeoutError:
                self._failure = f"no answer in {self._timeout:g} s"
            except (RuntimeError, ValueError) as error:
                self._failure = self._failure or summary(error)
        raise BoardLost(self._failure)

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
        self._store = None


def _listens(launch: Launch, timeout: float) -> bool:
    with (
        contextlib.suppress(OSError, UnicodeError),
        socket.create_connection((launch.host, launch.port), min(timeout, 5.0)) as connection,
    ):
        # A connection to a free port of one's own machine can end up connected to itself.
        return bool(connection.getsockname() != connection.getpeername())
    return False
