"""Word, PowerPoint, Excel, OpenDocument, RTF and EPUB files. anydoc parses all but most workbooks and .ppt slides."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import BinaryIO, TypeVar

import anydoc

from qwenlet.core.errors import RequestError
from qwenlet.documents.figures import PageBuilder
from qwenlet.documents.ods import ods_sheets
from qwenlet.documents.office_extras import OLD_FORMATS, OfficeExtras, extras_of
from qwenlet.documents.office_markdown import MarkdownWriter
from qwenlet.documents.office_package import DIVIDER, OfficePackage
from qwenlet.documents.old_slides import OldSlide, old_slides
from qwenlet.documents.pages import LazyPage, Page, ReadOptions, page_numbers, unpaged
from qwenlet.documents.seen import doc, docx, html, odf, pptx, rtf
from qwenlet.documents.seen.looks import RunMarker
from qwenlet.documents.workbook import Sheet, leave_out_hidden_extras, xls_sheets, xlsx_sheets
from qwenlet.documents.workbook_page import WorkbookText
from qwenlet.media.formats import BEFORE_TEXT, OLE, ZIP, media_type

KINDS = "a Word, PowerPoint, Excel, OpenDocument, RTF or EPUB file"
HIDDEN_SLIDE = "A hidden slide is left out. Unhide it to include it."

Slide = TypeVar("Slide")


def open_office(file: BinaryIO, reading: ReadOptions) -> Iterable[LazyPage]:
    """The chosen slides of a presentation, or any other such file as one page."""
    data = file.read().lstrip(BEFORE_TEXT)
    package = OfficePackage(io.BytesIO(data), reading.subject) if media_type(data) == ZIP else None
    if package:
        package.require_small()
    with _errors(data, reading.subject):
        if package and package.kind in ("pptx", "odp"):
            return _open_slides(data, package, reading)
        if not package and anydoc.format_from_bytes(data) == "ppt" and (slides := old_slides(data)):
            return _chosen(slides, partial(_old_slide_page, reading), reading)
        sheets = _sheets(data, package)
        if sheets is not None:
            return unpaged([partial(_workbook_page, data, package, sheets, reading)], reading)
        return unpaged([_open_text(data, package, reading)], reading)


def _chosen(slides: Sequence[Slide | None], page: Callable[[Slide, int], Page], reading: ReadOptions) -> list[LazyPage]:
    """The pages of the slides that are asked for. A hidden one keeps its number, and gives only a notice."""
    pages: list[LazyPage] = []
    for number in page_numbers(reading.pages, len(slides), reading.subject):
        slide = slides[number - 1]
        pages.append(partial(Page, [], number, [HIDDEN_SLIDE]) if slide is None else partial(page, slide, number))
    return pages


def _open_slides(data: bytes, package: OfficePackage, reading: ReadOptions) -> list[LazyPage]:
    markers = pptx.edit_slides(package) if package.kind == "pptx" else odf.edit_slides(package)
    if not markers:
        return [partial(Page, [], notices=["It has no slides."])]
    package.divide_slides()
    document = _parsed(package.saved())
    slides = _slides(document.blocks)
    if len(slides) != len(markers):
        raise ValueError("its slides cannot be told apart")
    shown = [block for blocks, marker in zip(slides, markers) if marker for block in blocks]
    extras_by_page = extras_of(data, package, MarkdownWriter(document, None).blocks(shown), len(slides))

    def page(marker: RunMarker, number: int) -> Page:
        builder = PageBuilder(reading, marker.notices)
        writer = MarkdownWriter(document, builder)
        sections = [writer.blocks(slides[number - 1]), writer.used_notes()]
        return _page(builder, sections, extras_by_page[number - 1], number)

    return _chosen(markers, page, reading)


def _old_slide_page(reading: ReadOptions, slide: OldSlide, number: int) -> Page:
    return PageBuilder(reading, [*slide.marker.notices, OLD_FORMATS["ppt"]]).page(slide.markdown, number)


def _open_text(data: bytes, package: OfficePackage | None, reading: ReadOptions) -> LazyPage:
    marker = RunMarker()
    changed = _package_as_seen(package, marker) if package else _unzipped_as_seen(data, marker)
    document = _parsed(changed or data)
    emphasis_is_script = bool(changed) and media_type(data) == OLE

    def sections(builder: PageBuilder | None) -> list[str]:
        writer = MarkdownWriter(document, builder, emphasis_is_script)
        return [writer.blocks(document.blocks), writer.all_notes()]

    (extras,) = extras_of(data, package, "\n".join(sections(None)), 1)

    def page() -> Page:
        builder = PageBuilder(reading, marker.notices)
        return _page(builder, sections(builder), extras, None)

    return page


def _package_as_seen(package: OfficePackage, marker: RunMarker) -> bytes | None:
    match package.kind:
        case "docx":
            docx.edit_document(package, marker)
        case "odt":
            odf.edit_text_document(package, marker)
        case "epub":
            html.edit_book(package, marker)
        case _:
            return None
    return package.saved()


def _unzipped_as_seen(data: bytes, marker: RunMarker) -> bytes | None:
    if media_type(data) != OLE:
        return rtf.as_seen(data, marker)
    changed = doc.as_seen(data, marker)
    marker.is_unsure = not changed
    return changed


def _parsed(data: bytes) -> anydoc.Document:
    """Only `to_document` is called, which has no way to the library's hosted OCR."""
    return anydoc.to_document(data)


def rtf_markdown(data: bytes, builder: PageBuilder) -> str:
    """The text of a mail's body in RTF."""
    marker = RunMarker()
    with _errors(data, builder.reading.subject):
        document = _parsed(rtf.as_seen(data, marker))
    builder.notices += marker.notices
    return MarkdownWriter(document, builder).blocks(document.blocks)


@contextmanager
def _errors(data: bytes, name: str) -> Iterator[None]:
    """Explains what goes wrong while a file is parsed."""
    encrypted = RequestError(f"{name} is encrypted. Save a copy without its password.")
    if media_type(data) == OLE and "EncryptedPackage".encode("utf-16-le") in data:
        raise encrypted
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except anydoc.EncryptedError as error:
        raise encrypted from error
    except anydoc.ResourceLimitError as error:
        raise RequestError(
            f"{name} is too large once it is unpacked ({error.limit}). Split it, or save a sheet as CSV."
        ) from error
    except anydoc.UnsupportedError as error:
        if media_type(data) == OLE:
            raise RequestError(f"{name} is not {KINDS}. Export it as a PDF.") from error
        raise RequestError(f"{name} is an archive, and not {KINDS}. Unpack it, or export it as a PDF.") from error
    except BaseException as error:  # a panic in Rust is no Exception
        raise RequestError(f"{name} cannot be read as {KINDS}: {error!s:.200}. Save it again.") from error


def _slides(blocks: list[anydoc.Block]) -> list[list[anydoc.Block]]:
    slides: list[list[anydoc.Block]] = []
    for block in blocks:
        inlines = block.content or []
        if any(inline.text == DIVIDER for inline in inlines):
            slides.append([])
        elif slides:
            slides[-1].append(block)
    return slides or [blocks]


def _sheets(data: bytes, package: OfficePackage | None) -> list[Sheet] | None:
    if package:
        return ods_sheets(package) if package.kind == "ods" else xlsx_sheets(package)
    return xls_sheets(data) if anydoc.format_from_bytes(data) == "xlsx" else None  # its name for .xls too


def _workbook_page(data: bytes, package: OfficePackage | None, sheets: list[Sheet], reading: ReadOptions) -> Page:
    marker = RunMarker()
    with _errors(data, reading.subject):
        text = WorkbookText(sheets, reading.places)
        if package:
            leave_out_hidden_extras(package, sheets, marker)
        (extras,) = extras_of(data, package, "", 1)
    for label, words in text.margins:
        extras.add(label, [words])
    page = _page(PageBuilder(reading, text.notices + marker.notices), [text.markdown], extras, None)
    return replace(page, anchors=text.anchors)


def _page(builder: PageBuilder, body: list[str], extras: OfficeExtras, number: int | None) -> Page:
    sections = [*body, *extras.sections]
    sections += [builder.picture(data, "") for data in extras.pictures if not builder.has_seen(data)]
    builder.notices += extras.notices
    return builder.page("\n\n".join(filter(None, sections)), number)
