"""The one reader of Excel's workbooks, for documents and for tables. It gives a sheet a row at a time.

The cells of an .xlsx are taken from its XML, since openpyxl's streaming mode tells nothing of merged cells, hidden rows
or unsaved formulas.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import xlrd
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils import column_index_from_string, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_ISO8601
from openpyxl.utils.escape import unescape

from qwenlet.core.report import counted, listed
from qwenlet.documents.number_formats import cell_text, date_text, formatted_look
from qwenlet.documents.office_package import OfficePackage, local, reference
from qwenlet.documents.seen.drawingml import edit_drawing, theme_colors
from qwenlet.documents.seen.looks import Look, RunMarker, with_marks
from qwenlet.documents.seen.xlsx import CellLooks, xls_look

EAST_ASIAN_DATES = [*range(27, 37), *range(50, 59)]
# The formats that a file need not define. openpyxl's number 44 lacks its semicolons.
IMPLIED_FORMATS = BUILTIN_FORMATS | dict.fromkeys(EAST_ASIAN_DATES, "yyyy-mm-dd") | {44: '"$"#,##0.00'}
TRUE = ("1", "true")
HIDDEN_LINES = "Hidden rows or columns are left out, as are rows that a filter hides. Unhide them to include them."

# A row's number, from 1, and the text of its cells, from column A.
SheetRow = tuple[int, list[str]]
RichText = str | list[tuple[str, Element | None]]  # or its runs, each with its font
PLAIN = Look()


class CellRange(NamedTuple):
    """A range of cells, counted from 1, ends included."""

    left: int
    top: int
    right: int
    bottom: int

    def holds(self, column: int, row: int) -> bool:
        return self.left <= column <= self.right and self.top <= row <= self.bottom


@dataclass
class SheetLayout:
    """What a sheet has besides its cells. Rows and columns are counted from 1."""

    merged: list[CellRange] = field(default_factory=list)
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: list[range] = field(default_factory=list)
    unsaved_formulas: list[str] = field(default_factory=list)  # the cells' names
    margins: list[tuple[str, str]] = field(default_factory=list)  # Header or Footer, and its text with Excel's codes
    recolored: list[CellRange] = field(default_factory=list)  # by a condition or by a table's style
    has_drawings: bool = False

    def is_hidden_column(self, column: int) -> bool:
        return any(column in hidden for hidden in self.hidden_columns)

    def notices(self, reads_hidden: bool = False) -> list[str]:
        """Says which cells are hidden, and which have no value to read."""
        notices = [HIDDEN_LINES] if (self.hidden_rows or self.hidden_columns) and not reads_hidden else []
        if not self.unsaved_formulas:
            return notices
        return [
            *notices,
            f"It has a formula with no saved value in {counted(len(self.unsaved_formulas), 'cell')}, read as empty "
            f"({listed(self.unsaved_formulas, 5)}). Open the file in a spreadsheet program, and save it.",
        ]


@dataclass(frozen=True)
class Sheet:
    """A sheet. Nothing of it is read until it is asked for."""

    name: str
    is_hidden: bool
    # A merged range has its value in its first cell only. With a marker, text is given as it is seen.
    stored_rows: Callable[[RunMarker | None], Iterator[SheetRow]]
    layout: Callable[[], SheetLayout]  # it takes a pass over the whole sheet
    part: str = ""  # of an .xlsx file

    def visible_rows(self, marker: RunMarker, spreads_merged: bool = True) -> Iterator[SheetRow]:
        """Yields the rows as a reader sees them. The cells of hidden columns are empty."""
        layout = self.layout()
        for number, cells in self.rows(layout.merged if spreads_merged else (), marker):
            for hidden in layout.hidden_columns:
                for column in range(hidden.start, min(hidden.stop, len(cells) + 1)):
                    cells[column - 1] = ""
            if number not in layout.hidden_rows and any(cells):
                yield number, cells

    def rows(self, merged: Sequence[CellRange], marker: RunMarker | None = None) -> Iterator[SheetRow]:
        """Yields the rows that have text. Every cell of a merged range gets the range's value."""
        ahead = sorted(merged, key=lambda span: span.top, reverse=True)
        spanning: dict[CellRange, str] = {}
        for number, cells in self.stored_rows(marker):
            while ahead and ahead[-1].top <= number:
                begun = ahead.pop()
                if begun.top == number and begun.left <= len(cells) and cells[begun.left - 1]:
                    spanning[begun] = cells[begun.left - 1]
            spanning = {span: value for span, value in spanning.items() if span.bottom >= number}
            if any(cells):  # otherwise it may be the lower part of one tall row
                _fill(cells, spanning)
                yield number, cells


def _fill(cells: list[str], spanning: dict[CellRange, str]) -> None:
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
        self._strings: list[RichText] = []
        for strings in package.matching(r"(xl/)?sharedStrings\d*\.xml"):
            self._strings += map(_string, package.stream(strings, "si"))
        styles = package.xml(next(iter(package.matching(r"(xl/)?styles\d*\.xml")), ""))
        self._formats = _formats_by_style(styles)
        self._looks = CellLooks(styles, theme_colors(package.xml(package.related_of_kind(part, "theme"))))
        parts = package.related(part)
        self.sheets = [self._sheet(entry, parts) for entry in book.iterfind("{*}sheets/{*}sheet")]

    def _sheet(self, entry: Element, parts: dict[str, str]) -> Sheet:
        name = entry.get("name", "")
        part = parts.get(reference(entry))
        if not part:
            raise ValueError(f"its sheet {name!r:.40} is missing")
        is_hidden = entry.get("state", "visible") != "visible"
        layout = cache(partial(self._layout, part))
        return Sheet(name, is_hidden, partial(self._rows, part, layout), layout, part)

    def _rows(self, part: str, layout: Callable[[], SheetLayout], marker: RunMarker | None) -> Iterator[SheetRow]:
        number = 0
        for row in self._package.stream(part, "row"):
            number = _row_number(row, number)
            cells: list[str] = []
            column = 0
            for cell in row:
                letters = cell.get("r", "").rstrip("0123456789")
                column = column_index_from_string(letters) if letters else column + 1
                value = self._value(cell)
                if value == "":
                    continue
                style = cell.get("s", "0")
                look = self._looks.by_style.get(style, PLAIN)
                may_blend_in = look.blends_in or isinstance(value, list)
                if marker and may_blend_in and any(each.holds(column, number) for each in layout().recolored):
                    look = replace(look, ground=None)
                if text := self._text(value, self._formats.get(style, "General"), look, marker):
                    cells += [""] * (column - len(cells))
                    cells[column - 1] = text
            yield number, cells

    def _value(self, cell: Element) -> RichText | float:
        stored = _stored(cell)
        if not (stored and isinstance(stored, str)):
            return stored
        match cell.get("t", "n"):
            case "n":
                return int(stored) if stored.removeprefix("-").isdecimal() else float(stored)
            case "s":
                if int(stored) >= len(self._strings):
                    raise ValueError(f"the text of the cell {cell.get('r')} is missing")
                return self._strings[int(stored)]
            case "b":
                return str(stored in TRUE)
            case "d":
                return date_text(from_ISO8601(stored))
            case _:
                return stored

    def _text(self, value: RichText | float, number_format: str, look: Look, marker: RunMarker | None) -> str:
        if not isinstance(value, list):
            return _seen(value, number_format, self._epoch, look, marker)
        if not marker:
            return cell_text("".join(text for text, _ in value), number_format)
        runs = ((text, look if font is None else self._looks.of_font(font, look.ground)) for text, font in value)
        return _seen_runs(runs, number_format, marker)

    def _layout(self, part: str) -> SheetLayout:
        layout = SheetLayout()
        number = 0
        for element in self._package.stream(
            part, "row", "col", "mergeCell", "drawing", "headerFooter", "conditionalFormatting"
        ):
            is_hidden = element.get("hidden") in TRUE or float(element.get("ht") or element.get("width") or 1) == 0
            match local(element.tag):
                case "row":
                    number = _row_number(element, number)
                    if is_hidden:
                        layout.hidden_rows.add(number)
                    layout.unsaved_formulas += [cell.get("r", "?") for cell in element if _is_unsaved(cell)]
                case "col" if is_hidden:
                    layout.hidden_columns.append(range(int(element.get("min", 1)), int(element.get("max", 0)) + 1))
                case "mergeCell":
                    layout.merged += _ranges(element.get("ref", ""))
                case "conditionalFormatting":
                    layout.recolored += _ranges(element.get("sqref") or element.findtext("{*}sqref") or "")
                case "drawing":
                    layout.has_drawings = True
                case "headerFooter":  # of oddHeader, firstFooter and the like
                    layout.margins += [(margin.tag[-len("Header") :], margin.text or "") for margin in element]
        for table in self._package.related(part).values():
            if "/tables/" in table:
                layout.recolored += _ranges(self._package.xml(table).get("ref", ""))
        return layout


def _ranges(references: str) -> list[CellRange]:
    return [CellRange(*edges) for edges in map(range_boundaries, references.split()) if all(edges)]


def _seen(value: str | float, number_format: str, epoch: datetime, look: Look, marker: RunMarker | None) -> str:
    """A cell's text, and with a marker as it is seen."""
    text = cell_text(value, number_format, epoch)
    if not marker:
        return text
    look = formatted_look(value, number_format, look)
    return text if look.is_plain else with_marks(marker.shown(text, look)).strip()


def _seen_runs(runs: Iterable[tuple[str, Look]], number_format: str, marker: RunMarker) -> str:
    text = "".join(marker.shown(text, formatted_look(text, number_format, look)) for text, look in runs)
    return cell_text(with_marks(text).strip(), number_format)


def leave_out_hidden_extras(package: OfficePackage, sheets: Sequence[Sheet], marker: RunMarker) -> None:
    """Takes the comments and drawings of what is hidden out of an .xlsx file, and the shapes that are hidden."""

    def parts_of(are_hidden: bool) -> set[str]:
        own = [sheet.part for sheet in sheets if sheet.part and sheet.is_hidden == are_hidden]
        direct = {target for part in own for target in package.related(part).values()}
        return direct | {target for part in direct for target in package.related(part).values()}

    package.forget(parts_of(True) - parts_of(False))
    for sheet in sheets:
        if not sheet.part or sheet.is_hidden:
            continue
        if part := package.related_of_kind(sheet.part, "comments"):
            package.replace(part, root := package.xml(part))
            for comments in root.iterfind("{*}commentList"):
                comments[:] = [each for each in comments if not _is_hidden(each.get("ref", ""), sheet.layout())]
        if part := package.related_of_kind(sheet.part, "drawing"):
            package.replace(part, root := package.xml(part))
            edit_drawing(root, {}, marker)


def _is_hidden(reference: str, layout: SheetLayout) -> bool:
    return any(cell.top in layout.hidden_rows or layout.is_hidden_column(cell.left) for cell in _ranges(reference))


def _formats_by_style(styles: Element) -> dict[str, str]:
    own = {int(entry.get("numFmtId", 0)): entry.get("formatCode") for entry in styles.iterfind("{*}numFmts/{*}numFmt")}
    codes = IMPLIED_FORMATS | own
    used = (int(style.get("numFmtId", 0)) for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(index): codes.get(number) or "General" for index, number in enumerate(used)}


def _row_number(row: Element, previous: int) -> int:
    return int(float(row.get("r", previous + 1)))


def _string(item: Element) -> RichText:
    """A string's text, or its runs, without their phonetic guides."""
    if len(item) == 1 and not len(item[0]):
        return str(unescape(item[0].text or ""))
    holders = [item, *item.iterfind("{*}r")]
    return [(str(unescape(holder.findtext("{*}t") or "")), holder.find("{*}rPr")) for holder in holders]


def _stored(cell: Element) -> RichText:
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


def _xls_rows(sheet: Any, marker: RunMarker | None) -> Iterator[SheetRow]:
    look = cache(lambda style, font: xls_look(sheet.book, sheet.book.xf_list[style], font))
    for index in range(sheet.nrows):
        runs = (sheet.rich_text_runlist_map.get((index, column)) for column in range(sheet.row_len(index)))
        yield index + 1, [_xls_text(cell, sheet.book, own, look, marker) for cell, own in zip(sheet.row(index), runs)]


def _xls_text(
    cell: Any, book: Any, runs: list[tuple[int, int]] | None, look: Callable[[int, int], Look], marker: RunMarker | None
) -> str:
    """`runs` has where each run starts, with its font."""
    value = cell.value
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        value = str(bool(value))
    elif cell.ctype == xlrd.XL_CELL_ERROR:
        value = str(xlrd.error_text_from_code.get(value, "#N/A"))
    style = book.xf_list[cell.xf_index]
    number_format = book.format_map[style.format_key].format_str or IMPLIED_FORMATS.get(style.format_key, "General")
    if runs and marker:
        edges = pairwise([(0, style.font_index), *runs, (len(value), 0)])
        pieces = ((value[start:end], look(cell.xf_index, font)) for (start, font), (end, _) in edges)
        return _seen_runs(pieces, number_format, marker)
    epoch = MAC_EPOCH if book.datemode else WINDOWS_EPOCH
    return _seen(value, number_format, epoch, look(cell.xf_index, style.font_index), marker)


def _xls_layout(sheet: Any) -> SheetLayout:
    return SheetLayout(
        merged=[CellRange(left + 1, top + 1, right, bottom) for top, bottom, left, right in sheet.merged_cells],
        hidden_rows={index + 1 for index, row in sheet.rowinfo_map.items() if row.hidden},
        hidden_columns=[range(index + 1, index + 2) for index, column in sheet.colinfo_map.items() if column.hidden],
    )
