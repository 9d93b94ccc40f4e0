"""Holds a job's rows on disk, so that the input is read once and memory does not grow with it."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator

from qwenlet.jobs.batch.work import Work


class Spool:
    """A list of work in a temporary file that has no name and that only this user can read."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (`close` closes it)
        self._count = 0

    def close(self) -> None:
        """Deletes the file."""
        self._file.close()

    def fill(self, works: Iterable[Work]) -> None:
        """Stores the work, before any of it is read."""
        for work in works:
            pickle.dump(work, self._file)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Work]:
        position = 0
        for _ in range(self._count):
            self._file.seek(position)
            work = pickle.load(self._file)
            position = self._file.tell()
            yield work
