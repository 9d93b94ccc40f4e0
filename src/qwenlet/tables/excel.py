"""Reads the sheets of an Excel workbook, a row at a time."""

import functools
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.parsers import expat

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice
from qwenlet.tables.cell_formats import shown
from qwenlet.tables.header import Grid, Header, find_header, report_rows_above, rows_under
from qwenlet.tables.rows import Row, Table, is_among

EVERY_SHEET = "all"


class Merged(NamedTuple):
    """A range of merged cells, counted from 1, ends included."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass
class _Survey:
    """What a sheet's XML has and openpyxl's streaming reader leaves out."""

    merged: list[Merged] = field(default_factory=list)
    unsaved_formulas: list[str] = field(default_factory=list)  # the cells' names
    has_drawings: bool = False
    _cell: dict[str, str] = field(default_factory=dict)
    _awaits_value: bool = False
    _in_value: bool = False

    def start(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(":")[2]
        self._in_value = tag == "v"
        if tag == "c":
            self._cell = attributes
        elif tag == "f":
            self._awaits_value = self._cell.get("t") != "str"  # such a formula's value may be empty text
        elif tag == "drawing":
            self.has_drawings = True
        elif tag == "mergeCell":
            from openpyxl.utils import range_boundaries

            self.merged.append(Merged(*range_boundaries(attributes["ref"])))

    def text(self, _: str) -> None:
        if self._in_value:
            self._awaits_value = False

    def end(self, name: str) -> None:
        if name.rpartition(":")[2] == "c" and self._awaits_value:
            self.unsaved_formulas.append(self._cell.get("r", "?"))
            self._awaits_value = False


def open_workbook(path: Path, likely_columns: Collection[str], wanted: Sequence[str]) -> list[Table]:
    """Returns the wanted sheets, or else the visible one whose header fits best, and names those left out."""
    with _workbook(path) as book:
        visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        found = {sheet.title: find_header(_grid(sheet, ()), likely_columns) for sheet in book.worksheets}
        headers = {name: header for name, header in found.items() if header}
        candidates = [name for name in visible if name in headers]
        if wanted:
            chosen = _named_sheets(path, wanted, list(headers), candidates)
        else:
            chosen = sorted(candidates, key=lambda name: headers[name].fit, reverse=True)[:1]
            _report_other_sheets(path, chosen, list(headers))
        return [_sheet_table(path, book[name], headers[name], len(chosen) > 1) for name in chosen]


def _named_sheets(path: Path, wanted: Sequence[str], filled: list[str], visible: list[str]) -> list[str]:
    chosen = []
    for asked in wanted:
        matching = [name for name in filled if is_among(name, [asked])]
        if not matching and asked.lower() == EVERY_SHEET:
            matching = visible
        if not matching:
            raise RequestError(
                f"{path} has no sheet {asked!r} with cells in it. It has: {', '.join(filled):.400}. "
                f"Give --sheet one of those, or {EVERY_SHEET}."
            )
        chosen += matching
    return list(dict.fromkeys(chosen))


def _report_other_sheets(path: Path, chosen: list[str], filled: list[str]) -> None:
    others = ", ".join(name for name in filled if name not in chosen)
    if chosen and others:
        notice(
            "%s: only the sheet %s is read, and not %.400s. Name others with --sheet, or give --sheet %s.",
            *(path, chosen[0], others, EVERY_SHEET),
        )


def _sheet_table(path: Path, sheet: Any, header: Header, among_others: bool) -> Table:
    name = f"{path}, sheet {sheet.title}" if among_others else str(path)
    survey = _survey(sheet)
    report_rows_above(_grid(sheet, ()), header, name)
    if survey.unsaved_formulas:
        notice(
            "%s: %d cells have a formula with no saved value, and are read as empty (%s). "
            "Open the file in a spreadsheet program, and save it.",
            *(name, len(survey.unsaved_formulas), ", ".join(survey.unsaved_formulas[:5])),
        )
    if survey.has_drawings:
        notice("%s: its pictures and charts are left out. Save them as files, and name those in a column.", name)
    rows = functools.partial(_rows, path, sheet.title, header, survey.merged, among_others)
    return Table(name, path.parent, rows)


def _survey(sheet: Any) -> _Survey:
    survey = _Survey()
    parser = expat.ParserCreate()
    parser.StartElementHandler = survey.start
    parser.CharacterDataHandler = survey.text
    parser.EndElementHandler = survey.end
    with sheet._get_source() as xml:  # openpyxl has no public way to a sheet's XML
        parser.ParseFile(xml)
    return survey


def _rows(path: Path, title: str, header: Header, merged: Sequence[Merged], names_sheet: bool) -> Iterator[Row]:
    with _workbook(path) as book:
        for row in rows_under(_grid(book[title], merged), header):
            if names_sheet and not row.has("sheet"):
                row.values = {"sheet": title} | row.values
            yield row


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which hold no data
    with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        yield book


def _grid(sheet: Any, merged: Sequence[Merged]) -> Grid:
    """Yields a sheet's rows as text. Every cell of a merged range gets the range's value."""
    sheet.reset_dimensions()  # some writers state them wrongly
    ahead = sorted(merged, key=lambda cells: cells.top, reverse=True)
    spanning: dict[Merged, str | None] = {}
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [shown(cell.value, cell.number_format or "") for cell in row]
        while ahead and ahead[-1].top <= number:
            begun = ahead.pop()
            spanning[begun] = cells[begun.left - 1] if begun.left <= len(cells) else None
        spanning = {span: value for span, value in spanning.items() if span.bottom >= number}
        if any(cells):  # otherwise it is the lower part of one tall row
            _fill(cells, spanning)
        yield number, cells


def _fill(cells: list[str | None], spanning: dict[Merged, str | None]) -> None:
    """Gives a row's merged cells their value. A title that is merged across the table stays one cell."""
    stands_alone = sum(map(bool, cells)) == 1
    for span, value in spanning.items():
        right = span.left if stands_alone and span.top == span.bottom else span.right
        cells += [None] * (right - len(cells))
        cells[span.left - 1 : right] = [value] * (right - span.left + 1)
