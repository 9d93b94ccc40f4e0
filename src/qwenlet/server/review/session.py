"""A job's rows while a person reviews them. Its journal is held only for a moment, since `extract` may want it too."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from qwenlet.core.errors import Error, RequestError
from qwenlet.core.json import Json
from qwenlet.core.writer import FileInUse
from qwenlet.extract.evidence import Evidence
from qwenlet.extract.output import ExtractOutput, saved_form
from qwenlet.extract.results import Form
from qwenlet.jobs.batch.edits import differing
from qwenlet.jobs.batch.records import OutputRow
from qwenlet.jobs.batch.writing import OutputVersion
from qwenlet.jobs.journal import journal_path, open_journal
from qwenlet.server.review.changes import Change, Refusal, changed, path_of
from qwenlet.server.review.rows import details, summary, values_of
from qwenlet.tables.results import CHECKED_COLUMN

QUIET_SECONDS = 2  # from the last change until the file is written
QUIET_PER_WRITE = 5  # or this many times as long as a write takes, since saves wait for one
RETRY_SECONDS = 5
ROW_IS_GONE = "This row is no longer in the table."


class JournalBusy(RequestError):
    """Another process holds the journal."""


@dataclass
class Snapshot:
    """The rows with their corrections, as they were when the file and the journal were last read."""

    form: Form
    rows: dict[str, OutputRow]
    version: OutputVersion | None
    stamp: tuple[int, ...]  # of the file
    revision: str = field(default_factory=secrets.token_hex)  # which changes with any row


class ReviewSession:
    """Shows rows from memory, saves each change in the journal, and writes the file soon after. For any thread."""

    def __init__(self, path: Path) -> None:
        """Raises JournalBusy if the job is running."""
        self.path = path
        self.is_file_behind = False
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._read_fault = ""
        self._unreadable_stamp: tuple[int, ...] = ()
        self._write_fault = ""
        self._write_at = 0.0
        self._write_seconds = 0.0
        with self._output():
            pass

    @property
    def snapshot(self) -> Snapshot:
        """The rows as they are known now."""
        assert self._snapshot
        return self._snapshot

    def overview(self, known_revision: object) -> Json:
        """Returns the state of the file, and the list of rows unless the page has it."""
        snapshot = self.snapshot
        state: Json = {"revision": snapshot.revision, "name": self.path.name, "isFileBehind": self.is_file_behind}
        state["fault"] = self._read_fault or self._write_fault
        if known_revision != state["revision"]:
            state["rows"] = [summary(row, snapshot.form) for row in snapshot.rows.values()]
        return state

    def row(self, key: object) -> OutputRow:
        """Returns one of the job's rows."""
        row = self.snapshot.rows.get(key) if isinstance(key, str) else None
        if not row:
            raise RequestError(ROW_IS_GONE)
        return row

    def save(self, change: Change) -> Json:
        """Keeps a change, and returns its row. Raises Refusal, or an Error if it may work later."""
        self._cells(change)  # a slip is refused even while the journal is busy
        with self._lock, self._output() as output:
            snapshot = self.snapshot
            self._take_up(output, change.key)
            cells, evidence = self._cells(change)
            output.save_review(change.key, cells, evidence)
            self._take_up(output, change.key)
            self.is_file_behind = True
            self._write_at = time.monotonic() + max(QUIET_SECONDS, QUIET_PER_WRITE * self._write_seconds)
            return details(self.row(change.key), snapshot.form)

    def refresh(self) -> None:
        """Takes up the rows and the edits that have come into the file."""
        stamp = _stamp(self.path)
        if stamp == (self._unreadable_stamp if self._read_fault else self.snapshot.stamp):
            return
        try:
            with suppress(JournalBusy), self._lock, self._output():
                pass
        except (Error, OSError) as error:
            self._read_fault = str(error)
            self._unreadable_stamp = stamp

    def write_if_due(self) -> None:
        """Writes the file if the reviewer has paused. A failure is kept for the page."""
        if self.is_file_behind and time.monotonic() >= self._write_at:
            try:
                self.write()
            except (Error, OSError) as error:
                self._write_fault = "" if isinstance(error, JournalBusy) else str(error)
                self._write_at = time.monotonic() + max(RETRY_SECONDS, QUIET_PER_WRITE * self._write_seconds)

    def write(self) -> None:
        """Brings the file up to date."""
        in_use = f"{self.path.name} is open in another program, or read-only. It gets your corrections once it is free."
        if lock := _spreadsheet_lock(self.path):  # a save from there would bring the old values back
            raise FileInUse(f"{in_use} If no program has it open, delete {lock.name} beside it.")
        with self._lock, self._output() as output:
            started = time.monotonic()
            try:
                output.flush()
            except FileInUse as error:
                raise FileInUse(in_use) from error
            finally:
                self._write_seconds = time.monotonic() - started
            self._read(output)

    def _cells(self, change: Change) -> tuple[Json, dict[str, Evidence]]:
        form = self.snapshot.form
        row = self.snapshot.rows.get(change.key)
        if not row:
            raise Refusal(ROW_IS_GONE)
        if change.action in ("accept", "reopen"):
            return {CHECKED_COLUMN: change.action == "accept"}, {}
        value, steps = changed(values_of(row, form), change, form.fields, form.format.date_order)
        picked = change.picked
        evidence = {path_of(steps): Evidence("corrected", picked.quote, picked.page, picked.box)} if picked else {}
        return {str(change.steps[0]): value}, evidence

    def _take_up(self, output: ExtractOutput, key: str) -> None:
        """Reads one row again, with what any process has saved for it."""
        snapshot = self.snapshot
        stored = output.row(key)
        if stored and key in snapshot.rows:
            corrections = snapshot.rows[key].corrections | output.patched(key)
            snapshot.rows[key] = output.corrected(stored, differing(corrections, stored.record))
            snapshot.revision = secrets.token_hex()

    @contextmanager
    def _output(self) -> Iterator[ExtractOutput]:
        """Holds the journal, with the snapshot brought up to date."""
        progress_file = journal_path(self.path)
        if not self.path.is_file():
            raise RequestError(f"There is no file {self.path}. Put it back, or let qwenlet extract write it.")
        if not progress_file.is_file():
            raise RequestError(f"There is no {progress_file}. Name a file that qwenlet extract wrote beside that one.")
        try:
            with open_journal(progress_file) as journal:
                form = saved_form(journal)
                if not form:
                    raise RequestError(f"{self.path} was not written by qwenlet extract, so it has nothing to review.")
                output = ExtractOutput(self.path, journal, form)
                if not output.version:
                    raise RequestError(f"The job has not written {self.path} yet. Run qwenlet extract again to finish.")
                known = self._snapshot
                if not known or (known.version, known.stamp) != (output.version, _stamp(self.path)):
                    self._read(output)
                self._read_fault = ""
                yield output
        except RequestError as error:
            if getattr(error.__cause__, "sqlite_errorname", "") == "SQLITE_BUSY":
                raise JournalBusy(f"qwenlet extract is working on {self.path.name}.") from error
            raise

    def _read(self, output: ExtractOutput) -> None:
        stamp = _stamp(self.path)
        self._snapshot = Snapshot(output.form, {row.key: row for row, _ in output.current()}, output.version, stamp)
        self.is_file_behind = output.has_patches()
        if not self.is_file_behind:
            self._write_fault = ""


def _stamp(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()


def _spreadsheet_lock(path: Path) -> Path | None:
    """Returns the file by which Excel or LibreOffice says that it has this one open."""
    locks = (path.with_name(f"~${path.name}"), path.with_name(f".~lock.{path.name}#"))
    return next((lock for lock in locks if lock.exists()), None)
