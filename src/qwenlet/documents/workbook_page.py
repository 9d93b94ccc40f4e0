"""A workbook as one page: a Markdown table for each visible sheet, and where each cell stands in it."""

import re
from collections.abc import Sequence

from openpyxl.utils import get_column_letter

from qwenlet.core.report import listed
from qwenlet.documents.office_markdown import in_cell
from qwenlet.documents.pages import Anchor
from qwenlet.documents.seen.looks import RunMarker
from qwenlet.documents.workbook import Sheet

MARGIN_CODES = re.compile(r'&"[^"]*"|&K\w{6}|&\d+|&[A-Z]')  # fonts, colours, sizes and fields in Excel's headers


class WorkbookText:
    """The tables of a workbook, with what belongs beside them."""

    def __init__(self, sheets: Sequence[Sheet], with_anchors: bool) -> None:
        self.notices: list[str] = []
        self.anchors: list[Anchor] = []
        self.margins: list[tuple[str, str]] = []  # Header or Footer, and its words
        self._with_anchors = with_anchors
        self._lines: list[str] = []
        self._length = 0  # of the lines so far, each with its end
        if hidden := [f"{sheet.name!r:.40}" for sheet in sheets if sheet.is_hidden]:
            self.notices.append(f"Hidden sheets are left out: {listed(hidden)}. Unhide them to include them.")
        visible = [sheet for sheet in sheets if not sheet.is_hidden]
        for sheet in visible:
            self._add_sheet(sheet, is_named=len(visible) > 1)

    @property
    def markdown(self) -> str:
        return "\n".join(self._lines).rstrip("\n")

    def _add_lines(self, *lines: str) -> None:
        self._lines += lines
        self._length += sum(map(len, lines)) + len(lines)

    def _add_sheet(self, sheet: Sheet, is_named: bool) -> None:
        marker = RunMarker()
        rows, columns = _filled(sheet, marker)
        layout = sheet.layout()
        self.notices += layout.notices() + marker.notices
        margins = ((label, MARGIN_CODES.sub(" ", text).split()) for label, text in layout.margins)
        self.margins += [(label, " ".join(words)) for label, words in margins if words not in ([], ["Page"])]
        if not rows:
            return
        if is_named:
            self._add_lines(f"## {sheet.name}", "")
        for index, (number, row) in enumerate(rows):
            by_column = dict(enumerate(row.split("\n"), 1))
            cells = [by_column.get(column, "") for column in columns]
            if self._with_anchors:
                self._add_anchors(sheet.name, number, dict(zip(columns, cells)))
            self._add_lines(f"| {' | '.join(cells)} |")
            if not index:
                self._add_lines("|" + " --- |" * len(columns))
        self._add_lines("")

    def _add_anchors(self, sheet: str, number: int, cells: dict[int, str]) -> None:
        start = self._length + len("| ")
        for column, text in cells.items():
            if text:
                self.anchors.append(
                    Anchor(start, start + len(text), None, sheet, f"{get_column_letter(column)}{number}")
                )
            start += len(text) + len(" | ")


def _filled(sheet: Sheet, marker: RunMarker) -> tuple[list[tuple[int, str]], list[int]]:
    """A sheet's visible rows with their numbers, and the columns that are not empty. Empty rows in a run become one."""
    hidden_rows = sheet.layout().hidden_rows
    rows: list[tuple[int, str]] = []  # each row is one string, which takes a fraction of the memory of its cells
    columns: set[int] = set()
    for number, cells in sheet.visible_rows(marker):
        if rows and not hidden_rows.issuperset(range(rows[-1][0] + 1, number)):
            rows.append((number - 1, ""))
        columns.update(column for column, text in enumerate(cells, 1) if text)
        rows.append((number, "\n".join(map(in_cell, cells))))
    return rows, sorted(columns)
