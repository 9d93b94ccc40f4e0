"""Ties a job's outputs to its journal, which knows what was written, and so what may be replaced."""

import itertools
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from qwenlet.core.report import notice
from qwenlet.core.writer import OTHER_OUTPUT, file_digest, fitting_name, require_replaceable, writing_output
from qwenlet.jobs.journal import Journal, journal_path

FILES_RUN = "files"
COPY_MARK = re.compile(r"\.edited-\d+(?=\.\w+$)")


@dataclass(frozen=True)
class Receipt:
    """A file that a job wrote."""

    name: str
    digests: list[str]  # the newest first, and then the one before, which a kill may have left in place


class OutputFiles:
    """The files that one job writes into one folder."""

    def __init__(self, journal: Journal, fix: str = OTHER_OUTPUT) -> None:
        self._journal = journal
        self._fix = fix

    def names(self) -> list[str]:
        """Returns the names of all that were ever written."""
        return [receipt.name for receipt in self._journal.records(FILES_RUN, Receipt)]

    def digests(self, path: Path) -> list[str]:
        """Returns the contents that a file may have, if nobody else has written it."""
        receipt = self._journal.get(FILES_RUN, ascii(path.name), Receipt)
        return receipt.digests if receipt else []

    def is_unchanged(self, path: Path) -> bool:
        """Whether a file is there as the job wrote it."""
        return path.is_file() and file_digest(path) in self.digests(path)

    def require_replaceable(self, path: Path) -> None:
        """Raises unless `writing` may replace whatever is at a path."""
        require_replaceable(path, self.digests(path), self._fix)

    def claim(self, path: Path) -> None:
        """Lets a file be replaced. Unless it is as the job wrote it, a copy is kept."""
        if path.is_file() and not self.is_unchanged(path):
            digest = file_digest(path)
            notice("%s may have edits of yours, so it is kept as %s.", path, keep_copy(path))
            self.record(path, digest)

    def record(self, path: Path, digest: str) -> None:
        """Notes a content that a file is about to have."""
        before = [file_digest(path)] if self.is_unchanged(path) else []
        with self._journal.transaction():
            self._journal.put(FILES_RUN, ascii(path.name), Receipt(path.name, [digest, *before]))

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yields a path to write to, as `writing_output` does."""
        known = self.digests(path)
        with writing_output(path, known, fix=self._fix, record=lambda digest: self.record(path, digest)) as temporary:
            yield temporary


def keep_copy(path: Path) -> Path:
    """Copies a file to `NAME.edited-1`, or to the next number that is free, and returns the copy."""
    names = (fitting_name(path.stem, f".edited-{number}{path.suffix}") for number in itertools.count(1))
    copy = next(candidate for candidate in map(path.with_name, names) if not candidate.exists())
    with writing_output(copy) as temporary:
        shutil.copy2(path, temporary)
    return copy


def is_job_output(path: Path) -> bool:
    """Whether `batch` or `eval` wrote a file, or kept it as a copy. A progress file beside it tells."""
    original = path.with_name(COPY_MARK.sub("", path.name))
    if original.suffix == ".json":  # the data of a report
        original = original.with_suffix(".html")
    return journal_path(original).exists()
