"""This module has the caches that save work. Each has a bound, and one call empties them all."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_all: "weakref.WeakSet[Recent[Any]]" = weakref.WeakSet()


class Recent(Generic[T]):
    """A Recent keeps the most recently used values. Several threads may use it at once."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.RLock()
        self._values: dict[Hashable, T] = {}  # the least recently used first
        _all.add(self)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            found = [self._values.pop(key)] if key in self._values else []
        value = found[0] if found else make()
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._most:
                del self._values[next(iter(self._values))]
        return value

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._values.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            self._values.clear()


def clear_all() -> None:
    for each in list(_all):
        each.clear()
