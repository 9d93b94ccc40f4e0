"""Decides which of a table's columns are attached as files."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice
from qwenlet.jobs.prompts.files import URL, exists, file_part, looks_like_file
from qwenlet.jobs.prompts.format import Piece
from qwenlet.tables.folders import FILE_COLUMN, kind_of
from qwenlet.tables.results import files_folder
from qwenlet.tables.rows import SAMPLE_ROWS, Row, Table, as_text, is_among, is_filled, structured

MEDIA_COLUMNS = ("images", "image", "videos", "video", "files", FILE_COLUMN)
NO_MEDIA = "none"


def entries(cell: Any) -> list[Any]:
    """Returns what a cell lists, or else the cell alone, or nothing if it is empty."""
    if isinstance(cell, str) and cell.startswith('["'):
        with suppress(RequestError):
            cell = structured(cell, "files")
    if isinstance(cell, list):
        return [entry for entry in cell if is_filled(entry)]
    return [cell] if is_filled(cell) else []


class FileColumns:
    """The columns that `--media` names, or else those of the candidates that are seen to hold files."""

    def __init__(self, table: Table, named: Sequence[str], candidates: Sequence[str]) -> None:
        self._table = table
        self._guessed = not (named or table.lists_files)
        self._reported: set[str] = set()
        self.names: list[str]
        if list(named) == [NO_MEDIA]:
            self.names = []
        elif table.lists_files:
            self.names = [FILE_COLUMN]
        elif named:
            table.require(named)
            self.names = list(named)
        else:
            self.names = [name for name in dict.fromkeys(candidates) if self._holds_files(name)]

    def pieces(self, row: Row, column: str) -> list[Piece]:
        """Returns a cell as it goes into a message: as its files, or as text."""
        cell = row.get(column)
        folder = files_folder(self._table, row)
        listed = entries(cell)
        if not is_among(column, self.names):
            self._report_if_file(row, column, listed)
            return [as_text(cell)]
        if self._guessed and not all(kind_of(entry) or exists(folder, entry) for entry in listed):
            self._report(row, column, "is no file that can be read")
            return [as_text(cell)]
        return [file_part(folder, as_text(entry)) for entry in listed]

    def _holds_files(self, column: str) -> bool:
        """Whether most of a column's first cells are paths, or any is a picture or a PDF that exists."""
        table = self._table
        cells = ((files_folder(table, row), entry) for row in table.rows() for entry in entries(row.get(column)))
        sample = list(itertools.islice(cells, SAMPLE_ROWS))
        paths = [(folder, cell) for folder, cell in sample if looks_like_file(folder, cell)]
        existing = [cell for folder, cell in paths if exists(folder, cell)]
        if any(kind_of(cell) != "file" or ".pdf" in cell.lower() for cell in existing):
            return True
        if 2 * len(paths) <= len(sample):
            return False
        if not existing:
            folder, cell = paths[0]
            raise RequestError(
                f"The column {column} of {table.name} names files such as {cell!r:.200}, which are not in "
                f"{folder.absolute()}. Correct the paths, or add --media none to send the names as text."
            )
        return True

    def _report_if_file(self, row: Row, column: str, listed: Sequence[Any]) -> None:
        if not (self._guessed and listed and kind_of(listed[0])):
            return
        if URL.match(listed[0]):
            self._report(row, column, "is a URL, which is not fetched")
        elif looks_like_file(files_folder(self._table, row), listed[0]):
            self._report(row, column, "looks like a file, unlike most of its column")

    def _report(self, row: Row, column: str, remark: str) -> None:
        if column not in self._reported:
            self._reported.add(column)
            notice(
                "%s, %s: %.80r %s, and is sent as text. `--media %s` attaches the column's files.",
                *(self._table.name, row.place, row.get(column), remark, column),
            )
