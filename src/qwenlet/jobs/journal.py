"""The one journal, which keeps each answer so that a job goes on after a kill. docs/batch.md has the format."""

import dataclasses
import json
import re
import sqlite3
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.report import notice, progress
from qwenlet.core.writer import fitting_name
from qwenlet.jobs.keys import checksum
from qwenlet.jobs.migrations import upgrade_from_version_2
from qwenlet.jobs.tasks import Answer, Task

FORMAT_VERSION = 3
TABLE = "CREATE TABLE IF NOT EXISTS records (run TEXT, key TEXT, value TEXT, checksum TEXT, PRIMARY KEY (run, key))"
UPSERT = """INSERT INTO records VALUES (?, ?, ?, ?) ON CONFLICT (run, key)
    DO UPDATE SET value = excluded.value, checksum = excluded.checksum"""
ROOM_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN")

Kind = TypeVar("Kind")
Answering = Callable[[Iterator[Task]], Generator[tuple[Task, Answer], None, None]]


def journal_path(output: Path) -> Path:
    """Returns where the progress towards an output is kept."""
    return output.with_name(fitting_name(output.name, ".progress"))


def is_job_output(path: Path) -> bool:
    """Whether `batch` or `eval` wrote a file, or kept it as a copy. A progress file beside it tells."""
    original = path.with_name(re.sub(r"\.edited-\d+(?=\.\w+$)", "", path.name))
    if original.suffix == ".json":  # the data of a report
        original = original.with_suffix(".html")
    return journal_path(original).exists()


class Journal:
    """Holds typed records by run and key. One that is damaged counts as missing, so its work is done again."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.num_damaged = 0
        self.database = database

    def get(self, run: str, key: str, kind: type[Kind]) -> Kind | None:
        """Returns a record, which is a dataclass."""
        query = "SELECT value, checksum FROM records WHERE run = ? AND key = ?"
        found = self.database.execute(query, [run, key]).fetchone()
        return self._read(found[0], found[1], kind) if found else None

    def put(self, run: str, key: str, record: Any) -> None:
        """Stores a dataclass. One that takes the place of another keeps its place in the order."""
        value = json.dumps(dataclasses.asdict(record))
        self.database.execute(UPSERT, [run, key, value, checksum(value)])

    def records(self, run: str, kind: type[Kind]) -> Generator[Kind, None, None]:
        """Yields a run's records, in the order in which they were stored."""
        query = "SELECT value, checksum FROM records WHERE run = ? ORDER BY rowid"
        for value, stored_checksum in self.database.execute(query, [run]):
            if record := self._read(value, stored_checksum, kind):
                yield record

    def keys(self, run: str) -> list[str]:
        """Returns the keys of a run's records."""
        return [key for (key,) in self.database.execute("SELECT key FROM records WHERE run = ?", [run])]

    def forget(self, run: str) -> None:
        """Deletes a run's records. A * in its name stands for anything."""
        self.database.execute("DELETE FROM records WHERE run GLOB ?", [run])

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Stores all that the block puts, or nothing. Unlike a single record, that outlasts a power cut."""
        if self.database.in_transaction:
            yield
            return
        self.database.execute("PRAGMA synchronous = FULL")
        self.database.execute("BEGIN")
        with self.database:
            yield
        self.database.execute("PRAGMA synchronous = NORMAL")

    def parsed(self, value: Any, kind: type[Kind]) -> Kind | None:
        """Returns the record in some JSON, or counts it as damaged."""
        try:
            record: Kind = _adapter(kind).validate_python(json.loads(value))  # type: ignore[arg-type]
        except (ValueError, TypeError, RecursionError):
            self.num_damaged += 1
            return None
        return record

    def _read(self, value: object, stored_checksum: object, kind: type[Kind]) -> Kind | None:
        if isinstance(value, str) and checksum(value) == stored_checksum:
            return self.parsed(value, kind)
        self.num_damaged += 1
        return None


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


class SavedAnswers:
    """One model's answers to some tasks, which have their keys. Only those that the journal lacks are asked for."""

    def __init__(self, journal: Journal, run: str, tasks: Iterable[Task]) -> None:
        """The tasks are gone through more than once."""
        self._journal = journal
        self._run = run
        self._tasks = tasks

    def of(self, task: Task) -> Answer:
        """Returns a task's answer, which has an error if there is none."""
        if task.row.error:
            return Answer(error=task.row.error)
        missing = "Its answer is missing from the progress file. Run the command again."
        return self._journal.get(self._run, task.key, Answer) or Answer(error=missing)

    def save(self, task: Task, answer: Answer) -> None:
        """Stores a task's answer."""
        self._journal.put(self._run, task.key, answer)

    def pending(self) -> Iterator[Task]:
        """Yields the tasks that can be asked and have no answer, or one that failed."""
        return (task for task in self._tasks if not task.row.error and self.of(task).error)

    def complete(self, answering: Answering, label: str) -> None:
        """Gets and stores the answers that are missing. If none is, `answering` is not called, and loads no model."""
        num_pending = sum(1 for _ in self.pending())
        if not num_pending:
            return
        last = time.perf_counter()

        def timed_tasks() -> Iterator[Task]:
            nonlocal last
            last = time.perf_counter()  # the model has been loaded
            yield from self.pending()

        with progress(label, num_pending, counted=True) as show, closing(answering(timed_tasks())) as answers:
            for num_done, (task, answer) in enumerate(answers, 1):
                now = time.perf_counter()
                self.save(task, dataclasses.replace(answer, seconds=now - last))
                last = now
                show(num_done)


@contextmanager
def open_journal(path: Path, dry_run: bool = False) -> Iterator[Journal]:
    """Opens or makes a journal, which only one process can hold. A dry run works on a copy that is thrown away."""
    try:
        with closing(_copy_of(path) if dry_run else _connect(path)) as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise RequestError(f"{path} was written by a later qwenlet. Upgrade, or choose another -o.")
            journal = Journal(database)
            if version < FORMAT_VERSION:
                with journal.transaction():
                    database.execute(TABLE)
                    upgrade_from_version_2(database)
                    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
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
