"""A PDF page's text. PDFium says what is there, and pdf-inspector puts it in reading order, with its tables."""

import io
import re
import unicodedata
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pdf_inspector
import pypdfium2 as pdfium

from qwenlet.documents.pdf_graphics import Box
from qwenlet.documents.pdf_rows import (
    PROSE_CHARACTERS,
    Row,
    TextRows,
    has_columns_of_prose,
    read_lines,
    rows_as_markdown,
    rows_of_tables,
)

GARBLED_SHARE = 0.2  # of a page's characters, past which its text is useless
DOUBTFUL_SHARE = 0.02  # past which the page is also pictured
FEW_BROKEN = 0.05  # of a page's table rows; a heading of two lines, say, may be joined rightly
MANY_BROKEN = 0.25  # among columns of prose, where formulas and references can pass for a table's rows
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNREADABLE = re.compile(r"[\ufffd\ue000-\uefff\uf100-\uf8ff]")  # U+F000 to U+F0FF are the Symbol font's bullets
_MARKUP = re.compile(r"</?(?:u|s|sup|sub)>")


@dataclass(frozen=True)
class TextLayer:
    """The text that a page holds, in the order in which it is drawn."""

    text: str
    lines: TextRows
    boxes: list[Box]  # of its runs
    is_garbled: bool  # most of it cannot be read
    is_doubtful: bool  # some of it cannot be read, or is only guessed from a font's codes


def read_text_layer(page: Any) -> TextLayer:
    """Extracts a page's text, and judges how far it can be trusted."""
    with closing(page.get_textpage()) as layer:
        raw = layer.get_text_range(errors="replace")
        boxes = [Box(*layer.get_rect(index)) for index in range(layer.count_rects())]
        lines = read_lines(layer.raw)
        has_map_error = pdfium.raw.FPDFText_HasUnicodeMapError
        num_unmapped = sum(has_map_error(layer.raw, index) == 1 for index in range(layer.count_chars()))
    text = _CONTROL.sub("\ufffd", raw.replace("\r\n", "\n").replace("\ufffe", "-\n")).strip()
    num_characters = len("".join(text.split()))
    num_unreadable = len(_UNREADABLE.findall(text))
    is_garbled = num_unreadable > GARBLED_SHARE * num_characters
    is_doubtful = max(num_unreadable, num_unmapped) > DOUBTFUL_SHARE * num_characters
    return TextLayer(text, lines, boxes, is_garbled, is_doubtful)


@dataclass(frozen=True)
class PageLayout:
    """A page's text as Markdown."""

    markdown: str
    loses_table: bool = False  # which value is in which row or column can be told only from the picture


def laid_out(document: Any, number: int, layer: TextLayer, has_one_style: bool) -> PageLayout:
    """The library's layout of a page if it keeps the text and the tables whole, and otherwise a plainer one."""
    markdown = _markdown(document, number, layer.lines.quarter_turns)
    if has_one_style and "#" not in layer.text:  # the library takes any short line that stands alone for a heading
        markdown = re.sub(r"^#+ ", "", markdown, flags=re.MULTILINE)
    table_rows = rows_of_tables(layer.lines.rows)
    broken_share = _count_broken(table_rows, markdown) / max(len(table_rows), 1)
    if broken_share > FEW_BROKEN and not has_columns_of_prose(layer.lines.rows):
        by_rows = "\n\n".join(filter(None, [rows_as_markdown(layer.lines.rows), "\n".join(layer.lines.sideways)]))
        may_be_headings = len(layer.lines.sideways) > 1
        return PageLayout(_CONTROL.sub("\ufffd", by_rows), loses_table=may_be_headings)
    return PageLayout(_completed(markdown, layer) or layer.text, loses_table=broken_share > MANY_BROKEN)


def _count_broken(table_rows: list[Row], markdown: str) -> int:
    """Counts the rows whose cells the Markdown does not give apart, in one row of a table."""
    lines = [line for line in _MARKUP.sub("", markdown).splitlines() if line.startswith("|")]
    written_rows = [[_letters(cell) for cell in line.split("|")] for line in lines]
    num_broken = 0
    for row in table_rows:
        cells = [letters for cell in row if len(cell.text) <= PROSE_CHARACTERS and (letters := _letters(cell.text))]
        num_broken += not any(_holds(written, cells) for written in written_rows)
    return num_broken


def _holds(written: list[str], cells: list[str]) -> bool:
    """Whether each cell is in a later column than the last. A number must be alone in its column."""
    columns = iter(written)

    def is_in_a_later_column(cell: str) -> bool:
        return any(cell == column or (cell in column and not cell.isdigit()) for column in columns)

    return all(map(is_in_a_later_column, cells))


def _completed(markdown: str, layer: TextLayer) -> str | None:
    """Adds what the library drops as page numbers, running heads or stamps. None if it has misread the page."""
    letters = _letters(_MARKUP.sub("", markdown))
    wanted = Counter(_letters(layer.text))
    given = Counter(letters)
    missing = wanted - given
    if not markdown or (given - wanted).total() > wanted.total() / 2 or missing.total() > wanted.total() / 4:
        return None
    cells = [cell.text for row in layer.lines.rows for cell in row] + layer.lines.sideways
    dropped = set()
    for index in sorted(range(len(cells)), key=lambda index: -len(cells[index])):
        if not missing:
            break
        own = Counter(_letters(cells[index]))
        absent = Counter("".join(word for word in map(_letters, cells[index].split()) if word not in letters))
        if own and (own <= missing or absent & missing):
            dropped.add(index)
            missing -= own
    if missing:
        return None
    if not dropped:
        return markdown
    return markdown + "\n\n" + _CONTROL.sub("\ufffd", "\n".join(cells[index] for index in sorted(dropped)))


def _letters(text: str) -> str:
    """The letters and digits alone, without the differences of form that two extractors may have."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text))).casefold()


def _markdown(document: Any, number: int, quarter_turns: int) -> str:
    """The library loads a whole file, so it is given a copy that has only this page."""
    copy = io.BytesIO()
    try:
        with closing(pdfium.PdfDocument.new()) as single:
            single.import_pages(document, [number - 1])
            if quarter_turns == 2:  # the library sets a sideways page upright by itself
                _turn_over(single)
            single.save(copy)
        (page,) = pdf_inspector.extract_pages_markdown_bytes(copy.getvalue()).pages
    except BaseException:  # a panic in Rust is no Exception
        return ""
    return _CONTROL.sub("", page.markdown).strip()


def _turn_over(document: Any) -> None:
    """Turns what a document's first page draws by half a turn, about its middle."""
    with closing(document[0]) as page:
        box = Box(*page.get_bbox())
        half_turn = pdfium.raw.FS_MATRIX(-1, 0, 0, -1, box.left + box.right, box.bottom + box.top)
        pdfium.raw.FPDFPage_TransFormWithClip(page.raw, half_turn, None)
        page.set_rotation(0)
