"""The one reader of Excel's workbooks, for documents and for tables. It gives a sheet a row at a time.

The cells of an .xlsx are taken from its XML, since openpyxl's streaming mode tells nothing of merged cells, hidden rows
or unsaved formulas.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import xlrd
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils import column_index_from_string, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_ISO8601
from openpyxl.utils.escape import unescape

from qwenlet.core.report import counted, listed
from qwenlet.documents.number_formats import cell_text, date_text
from qwenlet.documents.office_package import OfficePackage, local, reference

EAST_ASIAN_DATES = [*range(27, 37), *range(50, 59)]
# The formats that a file need not define. openpyxl's number 44 lacks its semicolons.
IMPLIED_FORMATS = BUILTIN_FORMATS | dict.fromkeys(EAST_ASIAN_DATES, "yyyy-mm-dd") | {44: '"$"#,##0.00'}
TRUE = ("1", "true")

# A row's number, from 1, and the text of its cells, from column A.
SheetRow = tuple[int, list[str]]


class MergedRange(NamedTuple):
    """A range of merged cells, counted from 1, ends included."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass
class SheetLayout:
    """What a sheet has besides its cells. Rows and columns are counted from 1."""

    merged: list[MergedRange] = field(default_factory=list)
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: list[range] = field(default_factory=list)
    unsaved_formulas: list[str] = field(default_factory=list)  # the cells' names
    margins: list[tuple[str, str]] = field(default_factory=list)  # Header or Footer, and its text with Excel's codes
    has_drawings: bool = False

    def notices(self) -> list[str]:
        """Says which cells have no value to read."""
        if not self.unsaved_formulas:
            return []
        return [
            f"It has a formula with no saved value in {counted(len(self.unsaved_formulas), 'cell')}, read as empty "
            f"({listed(self.unsaved_formulas, 5)}). Open the file in a spreadsheet program, and save it."
        ]


@dataclass(frozen=True)
class Sheet:
    """A sheet. Nothing of it is read until it is asked for."""

    name: str
    is_hidden: bool
    stored_rows: Callable[[], Iterator[SheetRow]]  # a merged range has its value in its first cell only
    layout: Callable[[], SheetLayout]  # it takes a pass over the whole sheet

    def rows(self, merged: Sequence[MergedRange]) -> Iterator[SheetRow]:
        """Yields the rows that have text. Every cell of a merged range gets the range's value."""
        ahead = sorted(merged, key=lambda span: span.top, reverse=True)
        spanning: dict[MergedRange, str] = {}
        for number, cells in self.stored_rows():
            while ahead and ahead[-1].top <= number:
                begun = ahead.pop()
                if begun.top == number and begun.left <= len(cells) and cells[begun.left - 1]:
                    spanning[begun] = cells[begun.left - 1]
            spanning = {span: value for span, value in spanning.items() if span.bottom >= number}
            if any(cells):  # otherwise it may be the lower part of one tall row
                _fill(cells, spanning)
                yield number, cells


def _fill(cells: list[str], spanning: dict[MergedRange, str]) -> None:
    """Gives a row's merged cells their value. A title that is merged across the table stays one cell."""
    stands_alone = sum(map(bool, cells)) == 1
    for span, value in spanning.items():
        right = span.left if stands_alone and span.top == span.bottom else span.right
        cells += [""] * (right - len(cells))
        cells[span.left - 1 : right] = [value] * (right - span.left + 1)


def xlsx_sheets(package: OfficePackage) -> list[Sheet] | None:
    """The sheets of an .xlsx or .xlsm file, or None for another kind of archive."""
    parts = package.matching(r"(xl/)?workbook\d*\.xml")
    return _Xlsx(package, parts[0]).sheets if parts else None


class _Xlsx:
    """A workbook's sheets, and the strings and formats that they share."""

    def __init__(self, package: OfficePackage, part: str) -> None:
        self._package = package
        book = package.xml(part)
        is_from_1904 = any(entry.get("date1904") in TRUE for entry in book.iterfind("{*}workbookPr"))
        self._epoch = MAC_EPOCH if is_from_1904 else WINDOWS_EPOCH
        self._strings: list[str] = []
        for strings in package.matching(r"(xl/)?sharedStrings\d*\.xml"):
            self._strings += map(_string, package.stream(strings, "si"))
        self._formats: dict[str, str] = {}
        for styles in package.matching(r"(xl/)?styles\d*\.xml"):
            self._formats = _formats_by_style(package.xml(styles))
        parts = package.related(part)
        self.sheets = [self._sheet(entry, parts) for entry in book.iterfind("{*}sheets/{*}sheet")]

    def _sheet(self, entry: Element, parts: dict[str, str]) -> Sheet:
        name = entry.get("name", "")
        part = parts.get(reference(entry))
        if not part:
            raise ValueError(f"its sheet {name!r:.40} is missing")
        is_hidden = entry.get("state", "visible") != "visible"
        return Sheet(name, is_hidden, partial(self._rows, part), cache(partial(self._layout, part)))

    def _rows(self, part: str) -> Iterator[SheetRow]:
        number = 0
        for row in self._package.stream(part, "row"):
            number = _row_number(row, number)
            cells: list[str] = []
            column = 0
            for cell in row:
                letters = cell.get("r", "").rstrip("0123456789")
                column = column_index_from_string(letters) if letters else column + 1
                if text := self._text(cell):
                    cells += [""] * (column - len(cells))
                    cells[column - 1] = text
            yield number, cells

    def _text(self, cell: Element) -> str:
        stored = _stored(cell)
        if not stored:
            return ""
        number_format = self._formats.get(cell.get("s", "0"), "General")
        match cell.get("t", "n"):
            case "n":
                number = int(stored) if stored.removeprefix("-").isdecimal() else float(stored)
                return cell_text(number, number_format, self._epoch)
            case "s":
                if int(stored) >= len(self._strings):
                    raise ValueError(f"the text of the cell {cell.get('r')} is missing")
                return cell_text(self._strings[int(stored)], number_format)
            case "b":
                return str(stored in TRUE)
            case "d":
                return date_text(from_ISO8601(stored))
            case "e":
                return stored
            case _:
                return cell_text(stored, number_format)

    def _layout(self, part: str) -> SheetLayout:
        layout = SheetLayout()
        number = 0
        for element in self._package.stream(part, "row", "col", "mergeCell", "drawing", "headerFooter"):
            is_hidden = element.get("hidden") in TRUE
            match local(element.tag):
                case "row":
                    number = _row_number(element, number)
                    if is_hidden:
                        layout.hidden_rows.add(number)
                    layout.unsaved_formulas += [cell.get("r", "?") for cell in element if _is_unsaved(cell)]
                case "col" if is_hidden:
                    layout.hidden_columns.append(range(int(element.get("min", 1)), int(element.get("max", 0)) + 1))
                case "mergeCell" if all(edges := range_boundaries(element.get("ref", "A1"))):
                    layout.merged.append(MergedRange(*edges))
                case "drawing":
                    layout.has_drawings = True
                case "headerFooter":  # of oddHeader, firstFooter and the like
                    layout.margins += [(margin.tag[-len("Header") :], margin.text or "") for margin in element]
        return layout


def _formats_by_style(styles: Element) -> dict[str, str]:
    own = {int(entry.get("numFmtId", 0)): entry.get("formatCode") for entry in styles.iterfind("{*}numFmts/{*}numFmt")}
    codes = IMPLIED_FORMATS | own
    used = (int(style.get("numFmtId", 0)) for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(index): codes.get(number) or "General" for index, number in enumerate(used)}


def _row_number(row: Element, previous: int) -> int:
    return int(float(row.get("r", previous + 1)))


def _string(item: Element) -> str:
    """A string's text, or that of its runs, without their phonetic guides."""
    pieces = [piece for child in item if local(child.tag) != "rPh" for piece in child.iter()]
    return str(unescape("".join(piece.text or "" for piece in pieces if local(piece.tag) == "t")))


def _stored(cell: Element) -> str:
    """A cell's value as the file has it."""
    for child in cell:
        if local(child.tag) == "v" and child.text:
            return child.text
        if local(child.tag) == "is":
            return _string(child)
    return ""


def _is_unsaved(cell: Element) -> bool:
    """Whether a cell has a formula and no value. A formula that gives text may give none."""
    return len(cell) > 0 and local(cell[0].tag) == "f" and cell.get("t") != "str" and not _stored(cell)


def xls_sheets(data: bytes) -> list[Sheet]:
    """The sheets of a workbook from before Excel 2007, which is read whole."""
    book = xlrd.open_workbook(
        file_contents=data,
        logfile=io.StringIO(),
        formatting_info=True,
        ragged_rows=True,
        ignore_workbook_corruption=True,
    )
    return [
        Sheet(sheet.name, bool(sheet.visibility), partial(_xls_rows, sheet), partial(_xls_layout, sheet))
        for sheet in book.sheets()
    ]


def _xls_rows(sheet: Any) -> Iterator[SheetRow]:
    for index in range(sheet.nrows):
        yield index + 1, [_xls_text(cell, sheet.book) for cell in sheet.row(index)]


def _xls_text(cell: Any, book: Any) -> str:
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return str(bool(cell.value))
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return str(xlrd.error_text_from_code.get(cell.value, "#N/A"))
    key = book.xf_list[cell.xf_index].format_key
    number_format = book.format_map[key].format_str or IMPLIED_FORMATS.get(key, "General")
    return cell_text(cell.value, number_format, MAC_EPOCH if book.datemode else WINDOWS_EPOCH)


def _xls_layout(sheet: Any) -> SheetLayout:
    return SheetLayout(
        merged=[MergedRange(left + 1, top + 1, right, bottom) for top, bottom, left, right in sheet.merged_cells],
        hidden_rows={index + 1 for index, row in sheet.rowinfo_map.items() if row.hidden},
        hidden_columns=[range(index + 1, index + 2) for index, column in sheet.colinfo_map.items() if column.hidden],
    )
