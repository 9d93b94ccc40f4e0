"""A least-recently-used cache with a limit in bytes."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class LruCache(Generic[Key, Value]):
    """Maps keys to values, and forgets those that were used longest ago. Safe from many threads.

    The newest entry stays, whatever its size.
    """

    def __init__(self, limit_bytes: int, limit_entries: int = 4096) -> None:
        self._limit_bytes = limit_bytes
        self._limit_entries = limit_entries
        self._size_bytes = 0
        self._entries = OrderedDict[Key, tuple[Value, int]]()  # each value with its size, oldest first
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        """Returns the value, which now counts as the newest, or None."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            value, _ = self._entries[key]
            return value

    def put(self, key: Key, value: Value, size_bytes: int) -> None:
        """Stores a value, and forgets the oldest until the rest fit the limits."""
        with self._lock:
            self._forget(key)
            self._entries[key] = value, size_bytes
            self._size_bytes += size_bytes
            while len(self._entries) > 1 and self._over_limit():
                self._forget(next(iter(self._entries)))

    def pop(self, key: Key) -> None:
        """Forgets a key, if it is there."""
        with self._lock:
            self._forget(key)

    def _over_limit(self) -> bool:
        return self._size_bytes > self._limit_bytes or len(self._entries) > self._limit_entries

    def _forget(self, key: Key) -> None:
        _, size_bytes = self._entries.pop(key, (None, 0))
        self._size_bytes -= size_bytes
