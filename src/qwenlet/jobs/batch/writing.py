"""Writes a batch job's output whole or not at all, and keeps what its user has edited in it."""

import itertools
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.core.writer import file_digest, replacing
from qwenlet.jobs.batch.edits import Edits, Written, find_edits
from qwenlet.jobs.journal import Journal
from qwenlet.jobs.keys import key_of
from qwenlet.tables.results import NUMBER_COLUMN
from qwenlet.tables.write import write_records

WRITTEN_RUN = "written"
OUTPUT_RUN = "output"


@dataclass(frozen=True)
class LastOutput:
    """Hashes of the output as it was last written."""

    file: str = ""  # of its bytes
    records: str = ""  # of the model's records, without any edits
    has_edits: bool = False
    complete: bool = True  # whether a record that is not in the file must have been deleted from it


def is_own_file(output: Path, path: Path) -> bool:
    """Whether a file is a job's output, its progress file or a copy of its edits, none of which is input."""
    own = rf"{re.escape(output.name)}(\.progress.*|\.\w+\.tmp)?|{re.escape(output.stem)}\.edited-\d+\.\w+"
    return bool(re.fullmatch(own, path.name)) and path.parent.resolve() == output.parent.resolve()


class OutputFile:
    """The output, and the journal's memory of what was written to it."""

    def __init__(self, path: Path, journal: Journal) -> None:
        self._path = path
        self._journal = journal

    def remember(self, written: Iterator[Written], last: LastOutput) -> None:
        """Stores what the file is compared with from now on."""
        self._journal.forget(WRITTEN_RUN)
        for entry in written:
            self._journal.put(WRITTEN_RUN, entry.key, entry)
        self._journal.put(OUTPUT_RUN, "", last)

    def give_up(self) -> None:
        """Lets the file be replaced, as `--restart` asks. If it is not just what the job wrote, a copy is kept."""
        last = self._last()
        if not self._path.exists():
            return
        digest = file_digest(self._path)
        if last and (last.has_edits or last.file != digest):
            notice("%s may have edits of yours, so it is kept as %s.", self._path, self._copy())
        self.remember(iter(()), LastOutput(digest))

    def edits(self) -> Edits | None:
        """Returns the user's edits, or raises if the file holds something that could not be kept."""
        if not self._path.exists():
            return None
        last = self._last()
        if last and not last.has_edits and last.file == file_digest(self._path):
            return None
        written = list(self._journal.records(WRITTEN_RUN, Written))
        if not (last and written):
            raise RequestError(f"{self._path} is not what this job wrote. Move it away, and run the command again.")
        try:
            edits = find_edits(self._path, written)
        except RequestError as error:
            raise RequestError(
                f"{self._path} was edited, and the edits cannot be kept ({error}). Fix it or move it away, "
                "and run the command again. The answers so far are kept."
            ) from error
        if not last.complete:
            return _only_certain(edits, written)
        return edits

    def write(self, records: Callable[[], Iterator[Written]]) -> int:
        """Writes the records with the user's edits, unless they are those of last time. Returns the rows edited."""
        digest = xxhash.xxh3_128()
        for entry in records():
            digest.update(key_of(entry.record).encode())
        edits = self.edits()
        last = self._last()
        num_edited = len(edits.cells) if edits else 0
        if last and last.records == digest.hexdigest() and self._path.exists():
            return num_edited
        if edits == Edits() and last and not last.complete:
            edits = None
        try:
            if edits:
                self._report(edits, {entry.key for entry in records()}, self._copy())
            with self._journal.transaction(), replacing(self._path) as temporary:
                write_records(temporary, self._path.suffix.lower(), lambda: _edited(records(), edits))
                self.remember(records(), LastOutput(file_digest(temporary), digest.hexdigest(), bool(edits)))
        except OSError as error:
            raise ResourceError(
                f"Cannot write {self._path}: {error.strerror}. Close it or free some space, and run the command again."
            ) from error
        return num_edited

    def _last(self) -> LastOutput | None:
        return self._journal.get(OUTPUT_RUN, "", LastOutput)

    def _copy(self) -> Path:
        names = (f"{self._path.stem}.edited-{number}{self._path.suffix}" for number in itertools.count(1))
        copy = next(path for path in map(self._path.with_name, names) if not path.exists())
        with replacing(copy) as temporary:
            shutil.copy2(self._path, temporary)
        return copy

    def _report(self, edits: Edits, keys: set[str], copy: Path) -> None:
        notice(
            "Your edits of %s are carried over: %d changed, %d added and %d deleted rows. The file as you left it, "
            "with its order, formulas and formatting, is kept as %s.",
            *(self._path, len(edits.cells.keys() & keys), len(edits.added_rows), len(edits.deleted_rows), copy),
        )
        if num_gone := len(edits.cells.keys() - keys):
            notice("%d rows that you edited have left the input or changed in it, and are only in %s.", num_gone, copy)


def _only_certain(edits: Edits, written: list[Written]) -> Edits:
    """Release 0.1.0 kept no record of its output, which may be older than its answers."""
    edits.deleted_rows.clear()
    edits.deleted_columns.clear()
    for entry in written:
        cells = edits.cells.get(entry.key, {})
        if cells.get("error"):  # the row failed then, and has been answered since
            del edits.cells[entry.key]
    return edits


def _edited(records: Iterator[Written], edits: Edits | None) -> Iterator[Json]:
    for entry in records:
        record = edits.applied(entry) if edits else entry.record
        if record is not None:
            yield record
    for added in edits.added_rows if edits else ():
        yield added | {NUMBER_COLUMN: None} if NUMBER_COLUMN in added else added  # its number may be another's by now
