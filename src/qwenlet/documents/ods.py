"""The sheets of an OpenDocument workbook, which is read a row at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import lru_cache, partial
from xml.etree.ElementTree import Element

from qwenlet.documents.number_formats import cell_text, date_text
from qwenlet.documents.office_package import ODF, OfficePackage, attribute, local
from qwenlet.documents.seen.looks import Look, RunMarker, with_marks
from qwenlet.documents.seen.odf import Styles, TextEditor, styled
from qwenlet.documents.workbook import CellRange, Sheet, SheetLayout, SheetRow

TABLE = f"{{{ODF}:table:1.0}}"
OFFICE = f"{{{ODF}:office:1.0}}"
PARAGRAPH = f"{{{ODF}:text:1.0}}p"
DURATION = re.compile(
    r"-?P(?:(?P<days>\d{1,6})D)?(?:T(?:(?P<hours>\d{1,6})H)?(?:(?P<minutes>\d{1,6})M)?"
    r"(?:(?P<seconds>\d{1,9}(?:\.\d+)?)S)?)?"
)
MAX_COLUMNS = 16_384
MAX_ROWS = 1 << 20
MAX_HIDDEN_RUN = 10_000  # of empty rows that are noted as hidden; a sheet's unused rest often is


@dataclass
class _Table:
    """A sheet while it is read."""

    name: str
    is_hidden: bool
    layout: SheetLayout = field(default_factory=SheetLayout)
    marker: RunMarker = field(default_factory=RunMarker)
    rows: list[tuple[range, str]] = field(default_factory=list)  # one string takes far less memory than its cells
    column_styles: list[str] = field(default_factory=list)
    num_rows: int = 0


def ods_sheets(package: OfficePackage) -> list[Sheet]:
    """Reads the sheets as they are seen. The package is left with only their comments and drawings."""
    return _Reader(package).sheets()


class _Reader:
    def __init__(self, package: OfficePackage) -> None:
        self._package = package
        self._common = package.xml("styles.xml").find("{*}styles")
        self._styles = Styles(self._common)
        self._look = lru_cache(None)(self._cell_look)
        self._drawings = Element("spreadsheet")
        self._tables: list[_Table] = []

    def sheets(self) -> list[Sheet]:
        depth = 0  # of tables, which a drawing within a cell may hold too
        for event, element in self._package.events("content.xml", "start", "end"):
            if element.tag == f"{TABLE}table":
                depth += 1 if event == "start" else -1
                if event == "start" and depth == 1:
                    self._start_table(element)
            elif event == "start":
                continue
            elif element.tag == f"{OFFICE}automatic-styles":
                self._styles = Styles(self._common, element)
            elif depth == 1 and element.tag.startswith(TABLE):
                self._read(element, self._tables[-1])
        content = Element("document-content")
        content.append(body := Element("body"))
        body.append(self._drawings)
        self._package.replace("content.xml", content)
        return [
            Sheet(table.name, table.is_hidden, partial(_stored_rows, table), partial(getattr, table, "layout"))
            for table in self._tables
        ]

    def _start_table(self, element: Element) -> None:
        style = self._styles.get("table", attribute(element, "style-name"))
        self._tables.append(_Table(attribute(element, "name"), style.get("table display") == "false"))

    def _read(self, element: Element, table: _Table) -> None:
        is_hidden = element.get(f"{TABLE}visibility", "visible") != "visible"
        match local(element.tag):
            case "table-column":
                first = len(table.column_styles) + 1
                count = min(_count(element, "columns-repeated"), MAX_COLUMNS + 1 - first)
                table.column_styles += [element.get(f"{TABLE}default-cell-style-name", "Default")] * count
                if is_hidden:
                    table.layout.hidden_columns.append(range(first, first + count))
            case "table-row":
                first = table.num_rows + 1
                table.num_rows = min(table.num_rows + _count(element, "rows-repeated"), MAX_ROWS)
                numbers = range(first, table.num_rows + 1)
                cells = [] if table.is_hidden else self._cells(element, table, first, is_hidden)
                if cells:
                    table.rows.append((numbers, "\0".join(cells)))
                if is_hidden:
                    table.layout.hidden_rows.update(numbers if cells else numbers[:MAX_HIDDEN_RUN])
                element.clear()
            case "shapes" if not table.is_hidden:
                self._keep(element, table)

    def _keep(self, drawing: Element, table: _Table) -> None:
        holder = Element("holder")
        holder.append(drawing)
        TextEditor(self._styles, table.marker).edit(holder, Look(ground=None))
        self._drawings.append(drawing)

    def _cells(self, row: Element, table: _Table, number: int, is_hidden: bool) -> list[str]:
        cells: list[str] = []
        column = 1
        for cell in row:
            count = min(_count(cell, "columns-repeated"), MAX_COLUMNS + 1 - column)
            if count and cell.tag == f"{TABLE}table-cell" and (len(cell) or f"{OFFICE}value-type" in cell.attrib):
                default = row.get(f"{TABLE}default-cell-style-name") or "".join(
                    table.column_styles[column - 1 : column]
                )
                text = self._text(cell, self._look(cell.get(f"{TABLE}style-name", default)), table.marker)
                cells += [""] * (column - 1 - len(cells)) + [text] * count
                right = min(column + _count(cell, "columns-spanned") - 1, MAX_COLUMNS)
                bottom = number + _count(cell, "rows-spanned") - 1
                if (right, bottom) != (column, number):
                    table.layout.merged.append(CellRange(column, number, right, bottom))
                for drawing in cell:
                    if drawing.tag != PARAGRAPH and not (is_hidden or table.layout.is_hidden_column(column)):
                        self._keep(drawing, table)
            column += count
        return cells

    def _cell_look(self, name: str) -> Look:
        style = self._styles.get("table-cell", name)
        look = styled(Look(), style)
        if "map condition" in style:  # a condition may give it other colours
            return replace(look, ground=None)
        return look

    def _text(self, cell: Element, look: Look, marker: RunMarker) -> str:
        paragraphs = [child for child in cell if child.tag == PARAGRAPH]
        value = _value(cell)
        if not paragraphs:
            return with_marks(marker.shown(value, look))
        shown = "\n".join(map(_paragraph_text, paragraphs))
        if not shown.strip():  # its number format shows nothing
            marker.leave_out(value if value.strip("0%") else "")
            return ""
        if cell.get(f"{OFFICE}value-type") == "date":
            return with_marks(marker.shown(value or shown, look))
        if f"{OFFICE}value" in cell.attrib:
            return with_marks(marker.shown(_with_number(value, shown), look))
        for paragraph in paragraphs if len(paragraphs[0]) or len(paragraphs) > 1 or not look.is_plain else ():
            TextEditor(self._styles, marker).edit(paragraph, look, is_text=True)
        return with_marks("\n".join(map(_paragraph_text, paragraphs)))


def _stored_rows(table: _Table, marker: RunMarker | None) -> Iterator[SheetRow]:
    if marker and table.marker.has_left_out:
        marker.has_left_out = True
    for numbers, cells in table.rows:
        for number in numbers:
            yield number, cells.split("\0")


def _count(element: Element, name: str) -> int:
    return max(int(element.get(f"{TABLE}number-{name}", 1)), 1)


def _paragraph_text(element: Element) -> str:
    if not len(element):
        return {"s": " ", "tab": " ", "line-break": "\n"}.get(local(element.tag), element.text or "")
    return (element.text or "") + "".join(_paragraph_text(child) + (child.tail or "") for child in element)


def _value(cell: Element) -> str:
    """A cell's value, whatever it displays."""
    kind = cell.get(f"{OFFICE}value-type")
    if number := cell.get(f"{OFFICE}value"):
        return cell_text(float(number), "0%" if kind == "percentage" else "General")
    value = cell.get(f"{OFFICE}{kind}-value", "")
    if kind == "time" and (match := DURATION.fullmatch(value)):
        amounts = {unit: float(amount) for unit, amount in match.groupdict("0").items()}
        return date_text(timedelta(**amounts) * (-1 if value.startswith("-") else 1))
    return value.replace("T", " ").removesuffix(" 00:00:00") if kind == "date" else value


def _with_number(exact: str, shown: str) -> str:
    """What a cell displays, after its number if that hides the sign or some digits."""
    if exact == shown:
        return shown
    hides_digits = re.sub(r"\D", "", exact).strip("0") not in re.sub(r"\D", "", shown)
    hides_sign = exact.startswith("-") and not re.search("[-−]", shown)
    return f"{exact} (shown as {shown})" if hides_digits or hides_sign else shown
