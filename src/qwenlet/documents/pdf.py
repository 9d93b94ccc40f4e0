"""A PDF's pages as Markdown, each with its picture if it shows something that its text does not carry."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pypdfium2 as pdfium

from qwenlet.core.errors import RequestError
from qwenlet.core.report import listed
from qwenlet.documents.pages import (
    HIDDEN_TEXT,
    INVISIBLE_LEFT_OUT,
    PICTURE_LEFT_OUT,
    SMALL_PICTURE_LEFT_OUT,
    Anchor,
    Figure,
    LazyPage,
    Page,
    ReadOptions,
    page_numbers,
)
from qwenlet.documents.pdf_annotations import Annotations, read_annotations
from qwenlet.documents.pdf_attachments import Invoice, read_attachments
from qwenlet.documents.pdf_characters import DOUBTFUL_SHARE, GARBLED_SHARE, Characters, guessed_share, read_characters
from qwenlet.documents.pdf_geometry import Box, upright_box
from qwenlet.documents.pdf_graphics import PageGraphics, is_red, survey_graphics
from qwenlet.documents.pdf_heads import TableHead, goes_through, head_of, last_tables, may_go_on, with_head
from qwenlet.documents.pdf_layout import Block, Layout, lay_out
from qwenlet.documents.pdf_markdown import MarkdownWriter
from qwenlet.documents.pdf_rules import edges_of_shades
from qwenlet.documents.pdf_signs import is_signed_by_looks
from qwenlet.documents.pdf_tables import Table
from qwenlet.documents.pdf_visibility import judge_visibility
from qwenlet.documents.pdf_words import Word, words_by_frame
from qwenlet.media.images import resized
from qwenlet.media.sizing import fitted

MOST_DOTS_PER_POINT = 200 / 72
OVERSAMPLING = 1.5  # thin strokes survive better when a larger rendering is scaled down
PAGES_PER_OPENING = 16  # PDFium keeps what it has parsed, images included, until the document is closed
MOST_PAGES_BACK = 100  # that are read to find the head of a table, when the pages before were not asked for
UNSURE_TABLE = "The rows and columns of a table may be mixed up in its text. Its picture shows them."
GARBLED_FONT = "Its font does not say which letters it draws, so its text can be read only from its picture."


@dataclass(frozen=True)
class _Content:
    """What was found on a page."""

    layout: Layout
    scanned_words: list[Word]  # of a scanner's hidden layer, which is not laid out
    annotations: Annotations
    notices: list[str]
    shows_more: bool  # than its text carries
    has_small_picture: bool
    crop: Box
    rotation: int


class _Pdf:
    """An open PDF, which is opened afresh now and then to keep its memory flat."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._num_pages_read = 0
        self._heads: dict[int, list[TableHead]] = {}  # of the tables that end the page read last
        self.document = self._open()

    def _open(self) -> Any:
        # A file with no pages is given PDFium's last error. This failure replaces that of any earlier file.
        pdfium.raw.FPDF_LoadMemDocument64(b" ", 1, None)
        try:
            document = pdfium.PdfDocument(self._file)
        except pdfium.PdfiumError as error:
            if "password" in str(error).lower() or "security" in str(error).lower():
                raise RequestError(f"{self._name} is encrypted. Save a copy without its password.") from error
            raise RequestError(f"{self._name} cannot be read as a PDF. Export it again.") from error
        document.init_forms()
        return document

    def page(self, number: int) -> Any:
        return self.document[number - 1]

    def refresh(self) -> None:
        """Call it before each page, while none is open."""
        self._num_pages_read += 1
        if self._num_pages_read % PAGES_PER_OPENING == 0:
            self.document.close()
            self.document = self._open()

    def content(self, number: int) -> _Content:
        """What a page holds, with the head of a table that began on an earlier one."""
        content = self._own_content(number)
        earlier = self._pages_before(number) if may_go_on(content.layout.blocks) else []
        heads = self._heads.get(number - len(earlier) - 1, [])
        for blocks in [*earlier, content.layout.blocks]:
            blocks = with_head(blocks, heads) if may_go_on(blocks) else blocks
            heads = [head for table in last_tables(blocks) if (head := head_of(table))]
        self._heads = {number: heads}
        return replace(content, layout=replace(content.layout, blocks=blocks))

    def _pages_before(self, number: int) -> list[list[Block]]:
        """The blocks of the pages before one, back to where their table began or to the page that was read last."""
        pages: list[list[Block]] = []
        for earlier in range(number - 1, max(number - 1 - MOST_PAGES_BACK, 0), -1):
            if earlier in self._heads:
                break
            try:
                pages.append(self._own_content(earlier).layout.blocks)
            except pdfium.PdfiumError:
                break
            if not goes_through(pages[-1]):
                break
        return pages[::-1]

    def _own_content(self, number: int) -> _Content:
        self.refresh()
        with closing(self.page(number)) as page:
            return _content(self.document, page)


def open_pdf(file: BinaryIO, reading: ReadOptions) -> list[LazyPage]:
    """The chosen pages of a PDF. Only a decoding child may call this, since PDFium is not thread-safe.

    An e-invoice's XML is given at the end of the last page.
    """
    pdf = _Pdf(file, reading.subject)
    numbers = page_numbers(reading.pages, len(pdf.document), reading.subject)
    invoices, left_out = read_attachments(pdf.document)
    if reading.mode == "pictures" or len(pdf.document) not in numbers:
        left_out += [invoice.name for invoice in invoices]
        invoices = []
    notices = []
    if left_out:
        names = listed([repr(name) for name in left_out])
        notices.append(f"The files attached to the PDF are left out ({names}). Save them, and give them separately.")
    if pdf.document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
        notices.append("It is an XFA form, whose content is left out. Print it to a PDF in Adobe Reader.")
    pages: dict[int, LazyPage] = {number: partial(_read_page, pdf, number, reading, []) for number in numbers}
    pages[numbers[0]] = partial(_read_page, pdf, numbers[0], reading, notices)
    if invoices:
        pages[len(pdf.document)] = partial(_with_invoices, pages[len(pdf.document)], invoices)
    return list(pages.values())


def _with_invoices(last: LazyPage, invoices: list[Invoice]) -> Page:
    page = last()
    content = [*page.content, *(invoice.markdown for invoice in invoices)]
    return replace(page, content=content, notices=[*page.notices, *(text for one in invoices for text in one.notices)])


def _read_page(pdf: _Pdf, number: int, reading: ReadOptions, notices: list[str]) -> Page:
    try:
        return _page(pdf, number, reading, list(notices))
    except pdfium.PdfiumError as error:
        if len(pdf.document) == 1:
            raise RequestError(f"{reading.subject} cannot be read as a PDF. Export it again.") from error
        return Page([], number, [*notices, "It is damaged, and left out. Export the file again."])


def _page(pdf: _Pdf, number: int, reading: ReadOptions, notices: list[str]) -> Page:
    if reading.mode == "pictures":
        pdf.refresh()
        return Page([_figure(pdf, number, reading)], number, notices, needs_picture=True)
    content = pdf.content(number)
    texts, anchors = _texts(content, reading.places)
    notices += content.notices
    needs_picture = content.shows_more or content.layout.is_unsure
    if reading.mode == "both" or (reading.mode == "auto" and needs_picture):
        return Page([*texts, _figure(pdf, number, reading)], number, notices, needs_picture, anchors=anchors)
    if content.layout.is_unsure:
        notices.append(UNSURE_TABLE)
    if content.shows_more:
        notices.append(PICTURE_LEFT_OUT)
    elif content.has_small_picture:
        notices.append(SMALL_PICTURE_LEFT_OUT)
    return Page(texts, number, notices, needs_picture, anchors=anchors)


def _content(document: Any, page: Any) -> _Content:
    graphics = survey_graphics(page)
    annotations = read_annotations(document, page)
    with closing(page.get_textpage()) as layer:
        characters = read_characters(layer)
        visibility = judge_visibility(page, layer, characters, graphics, annotations.covers)
        characters = characters[visibility.are_kept].without_copies()
        is_doubtful = max(characters.unreadable_share, guessed_share(layer, characters)) > DOUBTFUL_SHARE
    notices = annotations.notices + [INVISIBLE_LEFT_OUT] * visibility.hides_text
    words = []
    if characters.unreadable_share > GARBLED_SHARE:
        notices.append(GARBLED_FONT)
    else:
        words = words_by_frame(characters, [*graphics.strokes, *annotations.strikes])
    scanned_words = []
    if visibility.is_scan:
        scanned_words = sorted((word for frame in words for word in frame), key=lambda word: word.order)
        words = []
    layout = lay_out(words, [*graphics.strokes, *edges_of_shades(graphics.paints)])
    has_drawing = graphics.has_large(characters.middles) or (graphics.has_any and not len(characters))
    has_drawing |= _has_values_signed_by_looks(layout, graphics, characters)
    shows_more = has_drawing or annotations.are_drawn or is_doubtful or visibility.is_scan
    return _Content(
        layout, scanned_words, annotations, notices, shows_more, graphics.has_small, graphics.box, page.get_rotation()
    )


def _has_values_signed_by_looks(layout: Layout, graphics: PageGraphics, characters: Characters) -> bool:
    red_objects = np.array([address for address, text in graphics.texts.items() if is_red(text.colour)], np.uintp)
    red = set(characters.indices[np.isin(characters.objects, red_objects)].tolist())
    return any(is_signed_by_looks(block, red, graphics.shapes) for block in layout.blocks if isinstance(block, Table))


def _texts(content: _Content, places: bool) -> tuple[list[str], list[Anchor]]:
    """The page's own text and that of its annotations, with their anchors if `places` asks for them."""
    writer = MarkdownWriter(places)
    if content.scanned_words:
        writer.write(f"{HIDDEN_TEXT}\n")
        writer.write_as_drawn(content.scanned_words)
    writer.write_blocks(content.layout.blocks, content.layout.is_right_to_left)
    own_length = len(writer.markdown)
    for index, (line, box) in enumerate(zip(content.annotations.lines, content.annotations.boxes)):
        if index:
            writer.write("\n")
        else:
            writer.begin_block()
        writer.write_at(line, box)
    texts = [writer.markdown[:own_length], writer.markdown[own_length:].lstrip("\n")]
    anchors = [Anchor(start, end, upright_box(box, content.crop, content.rotation)) for start, end, box in writer.spans]
    return [text for text in texts if text], anchors


def _figure(pdf: _Pdf, number: int, reading: ReadOptions) -> Figure:
    points_wide, points_high = (max(side, 1.0) for side in pdf.document.get_page_size(number - 1))
    width = math.ceil(points_wide * MOST_DOTS_PER_POINT)
    height = math.ceil(points_high * MOST_DOTS_PER_POINT)
    if not reading.pixels:
        return Figure(width, height, whole_page=True)
    size = fitted(width, height, reading.pixels)
    scale = OVERSAMPLING * min(size[0] / points_wide, size[1] / points_high)
    with closing(pdf.page(number)) as page, closing(page.render(scale=scale)) as bitmap:
        return Figure(width, height, resized(bitmap.to_pil(), size), whole_page=True)
