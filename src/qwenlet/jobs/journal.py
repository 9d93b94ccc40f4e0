"""Keeps each answer as it comes, so that a job goes on after a kill. docs/batch.md gives the format."""

import dataclasses
import json
import sqlite3
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from pydantic import TypeAdapter

from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.report import notice

FORMAT_VERSION = 2
TABLES = "CREATE TABLE IF NOT EXISTS records (run TEXT, key TEXT, value TEXT, checksum TEXT, PRIMARY KEY (run, key));"
ROOM_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN")

Kind = TypeVar("Kind")


def journal_path(output: Path) -> Path:
    """Returns where the progress towards an output is kept."""
    return output.with_name(f"{output.name}.progress")


class Journal:
    """Holds typed records by run and key. One that is damaged counts as missing, so its work is done again."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.num_damaged = 0
        self._database = database

    def get(self, run: str, key: str, kind: type[Kind]) -> Kind | None:
        """Returns a record, which is a dataclass."""
        query = "SELECT value, checksum FROM records WHERE run = ? AND key = ?"
        found = self._database.execute(query, [run, key]).fetchone()
        return self._read(found[0], found[1], kind) if found else None

    def put(self, run: str, key: str, record: Any) -> None:
        """Stores a dataclass."""
        value = json.dumps(dataclasses.asdict(record))
        row = [run, key, value, xxhash.xxh3_64_hexdigest(value.encode())]
        self._database.execute("REPLACE INTO records VALUES (?, ?, ?, ?)", row)

    def records(self, run: str, kind: type[Kind]) -> Generator[Kind, None, None]:
        """Yields a run's records, in the order in which they were stored."""
        query = "SELECT value, checksum FROM records WHERE run = ? ORDER BY rowid"
        for value, checksum in self._database.execute(query, [run]):
            if record := self._read(value, checksum, kind):
                yield record

    def forget(self, run: str) -> None:
        """Deletes a run's records."""
        self._database.execute("DELETE FROM records WHERE run = ?", [run])

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Stores all that the block puts, or nothing."""
        self._database.execute("BEGIN")
        with self._database:
            yield

    @property
    def began_as_version_1(self) -> bool:
        """Whether release 0.1.0 made the file."""
        return bool(self._database.execute("SELECT 1 FROM sqlite_master WHERE name = 'rows'").fetchone())

    def version_1_settings(self, run: str) -> dict[str, Any] | None:
        """Returns the settings that release 0.1.0 stored for a run."""
        if not self.began_as_version_1:
            return None
        found = self._database.execute("SELECT value FROM settings WHERE run = ?", [run]).fetchone()
        return self._parsed(found[0], dict[str, Any]) if found else None

    def version_1_records(self, run: str, kind: type[Kind]) -> Generator[tuple[int, str, Kind], None, None]:
        """Yields the positions, keys and records that release 0.1.0 stored for a run."""
        if not self.began_as_version_1:
            return
        query = "SELECT position, key, value FROM rows WHERE run = ? AND typeof(position) = 'integer' ORDER BY position"
        for position, key, value in self._database.execute(query, [run]):
            if record := self._parsed(value, kind):
                yield position, key, record

    def drop_version_1(self) -> None:
        """Deletes all that release 0.1.0 stored."""
        self._database.execute("DROP TABLE IF EXISTS rows")
        self._database.execute("DROP TABLE IF EXISTS settings")

    def _read(self, value: object, checksum: object, kind: type[Kind]) -> Kind | None:
        if isinstance(value, str) and xxhash.xxh3_64_hexdigest(value.encode()) == checksum:
            return self._parsed(value, kind)
        self.num_damaged += 1
        return None

    def _parsed(self, value: Any, kind: type[Kind]) -> Kind | None:
        try:
            record: Kind = _adapter(kind).validate_python(json.loads(value))  # type: ignore[arg-type]
        except (ValueError, TypeError, RecursionError):
            self.num_damaged += 1
            return None
        return record


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@contextmanager
def open_journal(path: Path, dry_run: bool = False) -> Iterator[Journal]:
    """Opens or makes a journal, which only one process can hold. A dry run works on a copy that is thrown away."""
    try:
        with closing(_copy_of(path) if dry_run else _connect(path)) as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise RequestError(f"{path} was written by a later qwenlet. Upgrade, or choose another -o.")
            database.executescript(f"{TABLES} PRAGMA user_version = {FORMAT_VERSION}")
            journal = Journal(database)
            yield journal
    except sqlite3.Error as error:
        name = getattr(error, "sqlite_errorname", "")
        if name == "SQLITE_BUSY":
            raise RequestError(f"Another job is using {path}. Wait for it, or choose another -o.") from error
        if name.startswith(ROOM_ERRORS):
            raise ResourceError(f"Cannot keep progress in {path}: {error}. Free some disk space.") from error
        raise _damaged(path) from error
    if journal.num_damaged:
        notice("%s had damaged records, which were not used.", path)


def _damaged(path: Path) -> ResourceError:
    return ResourceError(f"{path} is damaged. Delete it, and start again with --restart or another -o.")


def _connect(path: Path) -> sqlite3.Connection:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError as error:
        raise ResourceError(f"Cannot write {path}: {error.strerror}. Choose another -o.") from error
    database = sqlite3.connect(path, timeout=1, isolation_level=None)
    try:
        database.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"
        )
    except UnicodeDecodeError as error:  # SQLite's message quotes the damaged bytes
        database.close()
        raise _damaged(path) from error
    except sqlite3.Error:
        database.close()
        raise
    return database


def _copy_of(path: Path) -> sqlite3.Connection:
    copy = sqlite3.connect("", isolation_level=None)
    if path.exists():
        with closing(_connect(path)) as original:
            original.backup(copy)
    return copy
