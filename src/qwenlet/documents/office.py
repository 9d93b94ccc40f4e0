"""Word, PowerPoint, Excel, OpenDocument, RTF and EPUB files. anydoc parses all but .xlsx and .xls workbooks."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO

import anydoc

from qwenlet.core.errors import RequestError
from qwenlet.core.report import listed
from qwenlet.documents import rtf
from qwenlet.documents.figures import PageBuilder
from qwenlet.documents.looks import RunMarker
from qwenlet.documents.number_formats import cell_text
from qwenlet.documents.office_extras import OfficeExtras, extras_of
from qwenlet.documents.office_markdown import MarkdownWriter, sheet_table
from qwenlet.documents.office_package import DIVIDER, ODF, OfficePackage
from qwenlet.documents.pages import INVISIBLE_LEFT_OUT, LazyPage, Page, ReadOptions, page_numbers, unpaged
from qwenlet.documents.workbook import Sheet, xls_sheets, xlsx_sheets
from qwenlet.media.formats import BEFORE_TEXT, OLE, ZIP, media_type

KINDS = "a Word, PowerPoint, Excel, OpenDocument, RTF or EPUB file"
ODF_VALUE = f"{{{ODF}:office:1.0}}value"
MARGIN_CODES = re.compile(r'&"[^"]*"|&K\w{6}|&\d+|&[A-Z]')  # fonts, colours, sizes and fields in Excel's headers


def open_office(file: BinaryIO, reading: ReadOptions) -> Iterable[LazyPage]:
    """The chosen slides of a presentation, or any other such file as one page."""
    data = file.read()
    package = OfficePackage(io.BytesIO(data), reading.subject) if media_type(data) == ZIP else None
    if package:
        package.require_small()
    with _errors(data, reading.subject):
        sheets = xlsx_sheets(package) if package else None
        if media_type(data) == OLE and anydoc.format_from_bytes(data) == "xlsx":  # its name for .xls too
            sheets = xls_sheets(data)
        if sheets is not None:
            (extras,) = extras_of(data, package, "", 1)
            return unpaged([partial(_workbook_page, data, sheets, extras, reading)], reading)
        divided = package.with_slide_dividers() if package else None
        changed = divided or (package and _with_exact_numbers(package))
        # Only `to_document` is called, which has no way to the library's hosted OCR.
        document = anydoc.to_document(changed or data.lstrip(BEFORE_TEXT))
    writer = partial(MarkdownWriter, document.notes, document.assets)
    slides = _slides(document.blocks) if divided else [document.blocks]
    whole_text = writer(None).blocks(document.blocks) + writer(None).all_notes()
    extras_by_page = extras_of(data, package, whole_text, len(slides))

    def page(index: int, number: int | None) -> Page:
        builder = PageBuilder(reading)
        markdown = writer(builder)
        sections = [markdown.blocks(slides[index]), markdown.used_notes() if number else markdown.all_notes()]
        return _page(builder, sections, extras_by_page[index], number)

    if not divided:
        return unpaged([partial(page, 0, None)], reading)
    return [partial(page, number - 1, number) for number in page_numbers(reading.pages, len(slides), reading.subject)]


def rtf_markdown(data: bytes, builder: PageBuilder) -> str:
    """The text of a mail's body in RTF."""
    marker = RunMarker()
    with _errors(data, builder.reading.subject):
        document = anydoc.to_document(rtf.as_seen(data, marker), "rtf")
    if marker.has_left_out:
        builder.notices.append(INVISIBLE_LEFT_OUT)
    return MarkdownWriter(document.notes, document.assets, builder).blocks(document.blocks)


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


def _workbook_page(data: bytes, sheets: list[Sheet], extras: OfficeExtras, reading: ReadOptions) -> Page:
    builder = PageBuilder(reading)
    if hidden := [f"{sheet.name!r:.40}" for sheet in sheets if sheet.is_hidden]:
        builder.notices.append(f"Hidden sheets are left out: {listed(hidden)}. Unhide them to include them.")
    visible = [sheet for sheet in sheets if not sheet.is_hidden]
    sections = []
    for sheet in visible:
        with _errors(data, reading.subject):
            table = sheet_table(sheet)
            layout = sheet.layout()
        if table and len(visible) > 1:
            sections.append(f"## {sheet.name}")
        sections.append(table)
        builder.notices += layout.notices()
        if layout.hidden_rows or layout.hidden_columns:
            builder.notices.append("Hidden rows or columns are left out. Unhide them to include them.")
        for label, text in layout.margins:
            words = MARGIN_CODES.sub(" ", text).split()
            if words not in ([], ["Page"]):
                extras.add(label, [" ".join(words)])
    return _page(builder, sections, extras, None)


def _with_exact_numbers(package: OfficePackage) -> bytes | None:
    """A copy of an OpenDocument sheet whose cells give their number, too, where they hide its sign or some digits."""
    if "mimetype" not in package.names or b"spreadsheet" not in package.read("mimetype") or package.is_encrypted():
        return None
    content = package.xml("content.xml")
    for cell in content.iterfind(f".//{{*}}table-cell[@{ODF_VALUE}]"):
        paragraph = cell.find("{*}p")
        if paragraph is None:
            continue
        is_percent = cell.get(f"{ODF_VALUE}-type") == "percentage"
        exact = cell_text(float(cell.attrib[ODF_VALUE]), "0%" if is_percent else "General")
        shown = "".join(paragraph.itertext())
        hides_digits = re.sub(r"\D", "", exact).strip("0") not in re.sub(r"\D", "", shown)
        hides_sign = exact.startswith("-") and not re.search("[-−]", shown)
        if hides_digits or hides_sign:
            paragraph.clear()
            paragraph.text = f"{exact} (shown as {shown})"
    return package.with_parts({"content.xml": content})


def _page(builder: PageBuilder, body: list[str], extras: OfficeExtras, number: int | None) -> Page:
    sections = [*body, *extras.sections]
    sections += [builder.picture(data, "") for data in extras.pictures if not builder.has_seen(data)]
    builder.notices += extras.notices
    return builder.page("\n\n".join(filter(None, sections)), number)
