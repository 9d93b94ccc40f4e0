"""Keeps each answer as it comes, so that a job goes on after a kill. docs/batch.md gives the format."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.json import Json

FORMAT_VERSION = 1
TABLES = """
CREATE TABLE IF NOT EXISTS settings (run TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS rows (run TEXT, position INTEGER, key TEXT, value TEXT, PRIMARY KEY (run, position));
"""


def key_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, default=str).encode())


def journal_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.progress")


class Journal:
    """A record belongs to a run, a position and a key. With another key, that position is still to do."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def settings(self, run: str) -> Json | None:
        found = self._database.execute("SELECT value FROM settings WHERE run = ?", [run]).fetchone()
        return json.loads(found[0]) if found else None

    def begin(self, run: str, settings: Json) -> None:
        """Forgets the run's records."""
        self._database.execute("DELETE FROM rows WHERE run = ?", [run])
        self._database.execute("REPLACE INTO settings VALUES (?, ?)", [run, json.dumps(settings)])

    def get(self, run: str, position: int, key: str) -> Json | None:
        query = "SELECT value FROM rows WHERE run = ? AND position = ? AND key = ?"
        found = self._database.execute(query, [run, position, key]).fetchone()
        return json.loads(found[0]) if found else None

    def put(self, run: str, position: int, key: str, record: Json) -> None:
        self._database.execute("REPLACE INTO rows VALUES (?, ?, ?, ?)", [run, position, key, json.dumps(record)])

    def records(self, run: str, count: int) -> Iterator[Json]:
        query = "SELECT value FROM rows WHERE run = ? AND position < ? ORDER BY position"
        return (json.loads(value) for (value,) in self._database.execute(query, [run, count]))


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Only one process can hold it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        database = sqlite3.connect(path, timeout=1, isolation_level=None)
    except (OSError, sqlite3.Error) as error:
        raise ResourceError(f"Cannot write {path}: {getattr(error, 'strerror', error)}. Choose another -o.") from error
    try:
        database.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"
        )
        if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
            raise RequestError(f"{path} was written by a later qwenlet. Upgrade, or choose another -o.")
        database.executescript(f"{TABLES} PRAGMA user_version = {FORMAT_VERSION}")
        yield Journal(database)
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise RequestError(f"Another job is using {path}. Wait for it, or choose another -o.") from error
        fix = "Free some disk space" if isinstance(error, sqlite3.OperationalError) else "Delete it to start again"
        raise ResourceError(f"Cannot keep progress in {path}: {error}. {fix}.") from error
    finally:
        database.close()
