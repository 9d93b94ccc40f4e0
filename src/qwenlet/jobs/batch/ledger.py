"""Matches the input's rows with those that the output has, and decides which of those stay without their input.

Over files, an output is a ledger: a row stays when its file is archived. Over a table, it follows the table.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from qwenlet.jobs.batch.records import FileVersion, OutputRow
from qwenlet.jobs.keys import KeyCounter


@dataclass(frozen=True)
class RowIdentity:
    """As much of a row as tells it from the others."""

    key: str  # of its task, which in the input has no number yet
    cells: str  # a hash of the input's cells
    file: FileVersion | None = None

    @property
    def origin(self) -> tuple[str, str]:
        """What is asked, and of which file or with which cells."""
        return self.key.partition("-")[0], self.file.path if self.file else self.cells


class Ledger:
    """The rows of the last output, in their order."""

    def __init__(self, rows: Iterable[OutputRow], folder: Path, is_trial: bool) -> None:
        """`folder` is the output's. A trial reads only some of the input, so it drops no row."""
        self._rows = [RowIdentity(row.key, row.input_digest, row.file) for row in rows]
        self._folder = folder
        self._is_trial = is_trial

    def keys_for(self, inputs: list[RowIdentity]) -> list[str]:
        """Returns each input row's key: that of its own earlier row, of one that asked the same, or else a new one."""
        by_origin = defaultdict[tuple[str, str], deque[str]](deque)
        for row in self._rows:
            by_origin[row.origin].append(row.key)
        own = [same.popleft() if (same := by_origin.get(row.origin)) else None for row in inputs]
        taken = set(own)
        moved = defaultdict[str, deque[str]](deque)
        for row in self._rows:
            if row.key not in taken and not (self._is_trial and row.file and self._exists(row.file)):
                moved[row.origin[0]].append(row.key)
        counter = KeyCounter(row.key for row in self._rows)
        keys = []
        for row, key in zip(inputs, own):
            same = moved.get(row.key)
            keys.append(key or (same.popleft() if same else counter.numbered(row.key)))
        return keys

    def staying(self, inputs: list[RowIdentity], keys: list[str]) -> dict[str | None, list[RowIdentity]]:
        """Returns the rows that stay though the input lacks them, under the key of the row that each run follows."""
        present = set(keys)
        digests = {row.file.path: row.file.digest for row in inputs if row.file}
        places = {row.file.path: key for row, key in zip(inputs, keys) if row.file}
        is_over_files = bool(digests) or not inputs
        staying = defaultdict(list)
        previous = None
        for row in self._rows:
            file = row.file
            if row.key in present:
                previous = row.key
            elif file and not file.archived and digests.get(file.path, file.digest) != file.digest:
                previous = places[file.path]  # the file has changed, and its new row takes this one's place
            elif file and is_over_files:
                archived = file.archived or not self._exists(file)
                staying[previous].append(replace(row, file=replace(file, archived=archived)))
            elif self._is_trial:
                staying[previous].append(row)
        return staying

    def _exists(self, file: FileVersion) -> bool:
        return (self._folder / file.path).is_file()
