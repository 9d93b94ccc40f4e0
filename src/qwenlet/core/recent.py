"""A mapping that forgets what was used longest ago."""

import threading
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """The newest entry stays whatever its size. Safe from many threads."""

    def __init__(self, limit_bytes: int, limit_entries: int = 4096) -> None:
        self._limit_bytes, self._limit_entries, self._size_bytes = limit_bytes, limit_entries, 0
        self._entries: dict[Key, tuple[Value, int]] = {}  # oldest first
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries[key] = self._entries.pop(key)
            return self._entries[key][0]

    def put(self, key: Key, value: Value, size_bytes: int) -> None:
        with self._lock:
            self._size_bytes += size_bytes - self._entries.pop(key, (value, 0))[1]
            self._entries[key] = value, size_bytes
            while len(self._entries) > (1 if self._size_bytes > self._limit_bytes else self._limit_entries):
                self._size_bytes -= self._entries.pop(next(iter(self._entries)))[1]
