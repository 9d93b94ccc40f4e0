"""Writes a batch job's output together with its journal, and keeps what its user has edited in it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import counted, notice
from qwenlet.core.writer import OutputChanged, file_digest, keep_copy, writing_output
from qwenlet.jobs.batch.edits import Edits, differing, find_edits
from qwenlet.jobs.batch.records import OutputRow
from qwenlet.jobs.journal import Journal
from qwenlet.jobs.keys import key_of
from qwenlet.tables.read import TableSource
from qwenlet.tables.results import NUMBER_COLUMN
from qwenlet.tables.rows import Table
from qwenlet.tables.write import write_records

OUTPUT_RUN = "output"
STAGED_RUN = "staged"  # a version that is about to take the output's place
PATCH_RUN = "patches"  # cells that a user has given, and that the file does not have yet
ROW_RUNS = ("written", "written-2")  # which take turns
NUM_RETRIES = 3  # of a write during which the user saved the file

Rows = Callable[[], Iterator[OutputRow]]


@dataclass(frozen=True)
class OutputVersion:
    """What was written at one time."""

    file: str = ""  # a hash of its bytes
    records: str = ""  # a hash of the model's records, without any edits
    has_edits: bool = False
    complete: bool = True  # whether a record that is not in the file must have been deleted from it
    run: str = ROW_RUNS[0]  # that holds its rows
    rows_have_edits: bool = False  # their corrections are all the edits in those bytes, which need not be read then


@dataclass(frozen=True)
class Patch:
    """Some cells of one row."""

    key: str
    cells: Json


class OutputFile:
    """The output, and the journal's memory of what was written to it."""

    def __init__(self, path: Path, journal: Journal) -> None:
        self.path = path
        self._journal = journal
        self.version = journal.get(OUTPUT_RUN, "", OutputVersion)
        if staged := journal.get(STAGED_RUN, "", OutputVersion):
            self._recover(staged)

    def rows(self) -> Iterator[OutputRow]:
        """Yields the rows that were last written."""
        if self.version:
            yield from self._journal.records(self.version.run, OutputRow)

    def row(self, key: str) -> OutputRow | None:
        """Returns one of those."""
        return self._journal.get(self.version.run, key, OutputRow) if self.version else None

    def remember(self, rows: Iterable[OutputRow], version: OutputVersion) -> None:
        """Stores what the file is compared with from now on."""
        self._stage(rows, version)
        self._adopt(version)

    def give_up(self) -> None:
        """Lets the file be replaced, as `--restart` asks. If it holds what no run could give again, a copy is kept."""
        self.flush()
        digest = self._digest()
        has_archived = any(row.file and not (self.path.parent / row.file.path).exists() for row in self.rows())
        if digest and (has_archived or not self._is_as_answered(self.version, digest)):
            notice("%s has more than this job can give again, so it is kept as %s.", self.path, keep_copy(self.path))
        self.remember((), OutputVersion(digest or ""))

    def edits(self) -> Edits:
        """Returns the user's edits, or raises if the file holds something that could not be kept."""
        edits = self._edits_since(self.version)
        for patch in self._journal.records(PATCH_RUN, Patch):
            record = row.record if (row := self.row(patch.key)) else {}
            if changed := differing(edits.cells.pop(patch.key, {}) | patch.cells, record):
                edits.cells[patch.key] = changed
        return edits

    def patch(self, key: str, cells: Json) -> None:
        """Keeps an edit at once. The file gets it at its next write."""
        self._journal.put(PATCH_RUN, key, Patch(key, self.patched(key) | cells))

    def patched(self, key: str) -> Json:
        """Returns the cells of a row that the file does not have yet."""
        patch = self._journal.get(PATCH_RUN, key, Patch)
        return patch.cells if patch else {}

    def has_patches(self) -> bool:
        """Whether any row has such cells."""
        return bool(self._journal.keys(PATCH_RUN))

    def flush(self) -> None:
        """Writes the file again if it lacks some patches."""
        if self.version and self.has_patches():
            self.write(self.rows, self.version.records)

    def revised(self, row: OutputRow) -> OutputRow:
        """Returns a row as it is written, given its corrections."""
        return row

    def write_file(self, temporary: Path, records: Callable[[], Iterator[Json]]) -> None:
        """Writes the records in the output's format."""
        write_records(temporary, records)

    def read_file(self, written: list[OutputRow]) -> Table:
        """Returns the file's rows."""
        return TableSource([self.path]).open(list(written[0].record))[0]

    def write(self, rows: Rows, records_digest: str | None = None) -> int:
        """Writes the rows with the user's edits, unless they are those of last time. Returns how many are edited."""
        for _ in range(NUM_RETRIES):
            with suppress(OutputChanged):
                return self._write(rows, records_digest)
        return self._write(rows, records_digest)

    def _write(self, rows: Rows, records_digest: str | None) -> int:
        digest = self._digest()
        edits = self.edits()
        last = self.version or OutputVersion()
        records = xxhash.xxh3_128()
        keys = set()
        for row in rows():
            if not records_digest:
                records.update(key_of(row.record).encode())
            keys.add(row.key)

        def corrected() -> Iterator[OutputRow]:
            return (self.revised(replace(row, corrections=edits.cells.get(row.key, {}))) for row in rows())

        records_digest = records_digest or records.hexdigest()
        version = OutputVersion(last.file, records_digest, bool(edits), run=ROW_RUNS[last.run == ROW_RUNS[0]])
        if digest and last.records == version.records and not self.has_patches():
            is_known = last.rows_have_edits and digest == last.file
            with self._journal.transaction():
                self.remember(corrected(), replace(version, has_edits=last.has_edits, rows_have_edits=is_known))
            return len(edits.cells)
        num_gone = len(edits.cells.keys() - keys)
        copy = None

        def stage(new_digest: str) -> None:
            nonlocal version, copy
            version = replace(version, file=new_digest, rows_have_edits=edits.are_only_cells)
            with self._journal.transaction():
                self._stage(corrected(), version)
            if digest and digest == self._digest() and (num_gone or digest != last.file):
                copy = keep_copy(self.path)

        with writing_output(self.path, [digest] if digest else (), record=stage) as temporary:
            self.write_file(temporary, lambda: _edited(corrected(), edits))
        if copy:
            self._report(edits, num_gone, copy)
        with self._journal.transaction():
            self._adopt(version)
            self._journal.forget(PATCH_RUN)
        return len(edits.cells) - num_gone

    def _digest(self) -> str | None:
        return file_digest(self.path) if self.path.exists() else None

    @staticmethod
    def _is_as_answered(version: OutputVersion | None, digest: str) -> bool:
        return version is not None and version.file == digest and not version.has_edits

    def _edits_since(self, version: OutputVersion | None) -> Edits:
        digest = self._digest()
        if not digest or self._is_as_answered(version, digest):
            return Edits()
        if version and version.file == digest and version.rows_have_edits:
            rows = self._journal.records(version.run, OutputRow)
            return Edits({row.key: cells for row in rows if (cells := differing(row.corrections, row.record))})
        return self.compared_with(version)

    def compared_with(self, version: OutputVersion | None) -> Edits:
        """Returns the edits since a version, with the origin of each row even if the file is untouched."""
        written = list(self._journal.records(version.run, OutputRow)) if version else []
        if not (version and written):
            raise RequestError(f"{self.path} is not what this job wrote. Move it away, and run the command again.")
        try:
            edits = find_edits(self.read_file(written), written)
        except RequestError as error:
            raise RequestError(
                f"{self.path} was edited, and the edits cannot be kept ({error}). Fix it or move it away, "
                "and run the command again. The answers so far are kept."
            ) from error
        if not version.complete:  # the file may be older than the answers, and a row that failed then is no edit
            cells = {key: changed for key, changed in edits.cells.items() if not changed.get("error")}
            return Edits(cells, added_rows=edits.added_rows, origins=edits.origins)
        return edits

    def _stage(self, rows: Iterable[OutputRow], version: OutputVersion) -> None:
        self._journal.forget(version.run)
        for row in rows:
            self._journal.put(version.run, row.key, row)
        self._journal.put(STAGED_RUN, "", version)

    def _adopt(self, version: OutputVersion) -> None:
        self._journal.put(OUTPUT_RUN, "", version)
        self._journal.forget(STAGED_RUN)
        self._journal.forget(ROW_RUNS[version.run == ROW_RUNS[0]])
        self.version = version

    def _recover(self, staged: OutputVersion) -> None:
        """After a write that was cut short, the file is the version that it differs from least."""
        digest = self._digest()
        distances = {}
        for version in [self.version, staged] if digest and self.version else [staged]:
            with suppress(RequestError):
                distances[version] = -1 if version.file == digest else len(self._edits_since(version))
        if distances:
            with self._journal.transaction():
                self._adopt(min(distances, key=distances.__getitem__))

    def _report(self, edits: Edits, num_gone: int, copy: Path) -> None:
        notice(
            "Your edits of %s are carried over: %d changed, %d added and %d deleted rows. The file as you left it, "
            "with its order, formulas and formatting, is kept as %s.",
            *(self.path, len(edits.cells) - num_gone, len(edits.added_rows), len(edits.deleted_rows), copy),
        )
        if num_gone:
            gone = counted(num_gone, "row")
            notice("Your corrections of %s whose input has left or changed are now only in %s.", gone, copy)


def _edited(rows: Iterator[OutputRow], edits: Edits) -> Iterator[Json]:
    for row in rows:
        record = edits.applied(row)
        if record is not None:
            yield record
    for added in edits.added_rows:
        yield added | {NUMBER_COLUMN: None} if NUMBER_COLUMN in added else added  # its number may be another's by now
