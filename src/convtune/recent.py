"""A table that stays small in a program whose shapes never repeat."""

import contextlib
from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """Drops what was used longest ago. Threads may share it."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._items: OrderedDict[Key, Value] = OrderedDict()

    def get(self, key: Key) -> Value | None:
        if (value := self._items.get(key)) is not None:
            with contextlib.suppress(KeyError):  # Another thread has just dropped it.
                self._items.move_to_end(key)
        return value

    def put(self, key: Key, value: Value) -> Value:
        self._items[key] = value
        with contextlib.suppress(KeyError):
            while len(self._items) > self.most:
                self._items.popitem(last=False)
        return value

    def drop(self, key: Key) -> None:
        self._items.pop(key, None)

    def items(self) -> list[tuple[Key, Value]]:
        return list(self._items.items())

    def clear(self) -> None:
        self._items.clear()

    def __len__(self) -> int:
        return len(self._items)
