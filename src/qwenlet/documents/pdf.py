"""A PDF's pages as Markdown, each with its picture if it shows something that its text does not carry."""

import math
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO

import pypdfium2 as pdfium

from qwenlet.core.errors import RequestError
from qwenlet.core.report import listed
from qwenlet.documents.pages import (
    HIDDEN_TEXT,
    PICTURE_LEFT_OUT,
    SMALL_PICTURE_LEFT_OUT,
    Figure,
    LazyPage,
    Page,
    ReadOptions,
    page_numbers,
)
from qwenlet.documents.pdf_annotations import read_annotations
from qwenlet.documents.pdf_graphics import survey_graphics
from qwenlet.documents.pdf_places import anchors_of
from qwenlet.documents.pdf_text import laid_out, read_text_layer
from qwenlet.media.images import resized
from qwenlet.media.sizing import fitted

MOST_DOTS_PER_POINT = 200 / 72
OVERSAMPLING = 1.5  # thin strokes survive better when a larger rendering is scaled down
PAGES_PER_OPENING = 16  # PDFium keeps what it has parsed, images included, until the document is closed


class _Pdf:
    """An open PDF, which is opened afresh now and then to keep its memory flat."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._num_pages_read = 0
        self.document = self._open()

    def _open(self) -> Any:
        try:
            document = pdfium.PdfDocument(self._file)
        except pdfium.PdfiumError as error:
            if "password" in str(error).lower() or "security" in str(error).lower():
                raise RequestError(f"{self._name} is encrypted. Save a copy without its password.") from error
            raise RequestError(f"{self._name} cannot be read as a PDF. Export it again.") from error
        document.init_forms()
        return document

    def page(self, number: int) -> Any:
        self._num_pages_read += 1
        if self._num_pages_read % PAGES_PER_OPENING == 0:
            self.document.close()
            self.document = self._open()
        return self.document[number - 1]


def open_pdf(file: BinaryIO, reading: ReadOptions) -> list[LazyPage]:
    """The chosen pages of a PDF. Only a decoding child may call this, since PDFium is not thread-safe."""
    pdf = _Pdf(file, reading.subject)
    first, *rest = page_numbers(reading.pages, len(pdf.document), reading.subject)
    pages: list[LazyPage] = [partial(_read_page, pdf, first, reading, _file_notices(pdf.document))]
    return pages + [partial(_read_page, pdf, number, reading, []) for number in rest]


def _file_notices(document: Any) -> list[str]:
    notices = []
    if count := document.count_attachments():
        names = listed([f"{document.get_attachment(index).get_name()!r:.80}" for index in range(count)])
        notices.append(f"The files attached to the PDF are left out ({names}). Save them, and give them separately.")
    if document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
        notices.append("It is an XFA form, whose content is left out. Print it to a PDF in Adobe Reader.")
    return notices


def _read_page(pdf: _Pdf, number: int, reading: ReadOptions, notices: list[str]) -> Page:
    try:
        with closing(pdf.page(number)) as page:
            return _page(pdf.document, page, number, reading, list(notices))
    except pdfium.PdfiumError as error:
        if len(pdf.document) == 1:
            raise RequestError(f"{reading.subject} cannot be read as a PDF. Export it again.") from error
        return Page([], number, [*notices, "It is damaged, and left out. Export the file again."])


def _page(document: Any, page: Any, number: int, reading: ReadOptions, notices: list[str]) -> Page:
    if reading.mode == "pictures":
        return Page([_figure(page, reading)], number, notices, needs_picture=True)
    layer = read_text_layer(page)
    graphics = survey_graphics(page, layer.boxes)
    annotations = read_annotations(document, page)
    notices += annotations.notices

    texts = []
    loses_table = False
    if layer.is_garbled:
        notices.append("Its font does not say which letters it draws, so its text can be read only from its picture.")
    elif layer.text and graphics.text_is_hidden:
        texts.append(f"{HIDDEN_TEXT}\n{layer.text}")
    elif layer.text:
        layout = laid_out(document, number, layer, graphics.has_one_style)
        texts.append(layout.markdown)
        loses_table = layout.loses_table
    if annotations.lines:
        texts.append("\n".join(annotations.lines))

    annotated = list(zip(annotations.lines, annotations.boxes))
    anchors = anchors_of("\n\n".join(texts), page, annotated) if reading.places else []

    text_is_unsure = layer.is_doubtful or graphics.text_is_hidden or loses_table
    shows_more = graphics.has_large or annotations.are_drawn or (graphics.has_any and not layer.text)
    needs_picture = text_is_unsure or shows_more
    if reading.mode == "both" or (reading.mode == "auto" and needs_picture):
        return Page([*texts, _figure(page, reading)], number, notices, needs_picture, anchors=anchors)
    if loses_table:
        notices.append("The rows and columns of a table may be mixed up in its text. Its picture shows them.")
    if shows_more or layer.is_doubtful or graphics.text_is_hidden:
        notices.append(PICTURE_LEFT_OUT)
    elif graphics.has_small:
        notices.append(SMALL_PICTURE_LEFT_OUT)
    return Page(texts, number, notices, needs_picture, anchors=anchors)


def _figure(page: Any, reading: ReadOptions) -> Figure:
    points_wide, points_high = (max(side, 1.0) for side in page.get_size())
    width = math.ceil(points_wide * MOST_DOTS_PER_POINT)
    height = math.ceil(points_high * MOST_DOTS_PER_POINT)
    if not reading.pixels:
        return Figure(width, height, whole_page=True)
    size = fitted(width, height, reading.pixels)
    scale = OVERSAMPLING * min(size[0] / points_wide, size[1] / points_high)
    with closing(page.render(scale=scale)) as bitmap:
        return Figure(width, height, resized(bitmap.to_pil(), size), whole_page=True)
