"""The one bounded cache for what anygpu keeps in memory."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class LruCache(Generic[_K, _V]):
    """Drops the entry that was used longest ago. Threads may share it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._entries, self._lock = limit, dict[_K, _V](), threading.RLock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: _K, make: Callable[[], _V]) -> _V:
        with self._lock:
            value = self._entries[key] if key in self._entries else make()
            self.put(key, value)
            return value

    def put(self, key: _K, value: _V) -> None:
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = value
            if len(self._entries) > self._limit:
                del self._entries[next(iter(self._entries))]

    def discard(self, key: _K) -> None:
        with self._lock:
            self._entries.pop(key, None)
