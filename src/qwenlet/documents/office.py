"""Word, PowerPoint, Excel, OpenDocument, RTF and EPUB files, which anydoc parses."""

from functools import partial
from typing import BinaryIO

import anydoc

from qwenlet.core.errors import RequestError
from qwenlet.documents.embedded import PageBuilder
from qwenlet.documents.office_markdown import MarkdownWriter
from qwenlet.documents.office_package import DIVIDER, Package
from qwenlet.documents.office_remainder import Remainder, remainder_of
from qwenlet.documents.pages import LazyPage, Page, ReadOptions, unpaged
from qwenlet.documents.ranges import page_numbers
from qwenlet.media.formats import OLE_SIGNATURE

KINDS = "a Word, PowerPoint, Excel, OpenDocument, RTF or EPUB file"


def open_office(file: BinaryIO, reading: ReadOptions) -> list[LazyPage]:
    """The chosen slides of a presentation, or any other such file as one page."""
    data = file.read()
    package = Package(data, reading.subject) if data.startswith(b"PK") else None
    divided = package.with_slide_dividers() if package else None
    document = _parse(divided or data, reading.subject)
    writer = partial(MarkdownWriter, document.notes, document.assets)
    slides = _slides(document.blocks) if divided else [document.blocks]
    whole_text = writer(None).blocks(document.blocks) + writer(None).all_notes()
    remainders = remainder_of(data, package, whole_text, len(slides))

    def page(index: int, number: int | None) -> Page:
        builder = PageBuilder(reading)
        return _page(writer(builder), builder, slides[index], remainders[index], number)

    if not divided:
        return unpaged([partial(page, 0, None)], reading)
    return [partial(page, number - 1, number) for number in page_numbers(reading.pages, len(slides), reading.subject)]


def _parse(data: bytes, name: str) -> anydoc.Document:
    """Only `to_document` is called, which has no way to the library's hosted OCR."""
    if data.startswith(OLE_SIGNATURE) and "EncryptedPackage".encode("utf-16-le") in data:
        raise RequestError(f"{name} is encrypted. Save a copy without its password.")
    try:
        return anydoc.to_document(data.lstrip(b"\xef\xbb\xbf \t\r\n"))
    except anydoc.EncryptedError as error:
        raise RequestError(f"{name} is encrypted. Save a copy without its password.") from error
    except anydoc.ResourceLimitError as error:
        raise RequestError(
            f"{name} is too large once it is unpacked ({error.limit}). Split it, or save a sheet as CSV."
        ) from error
    except anydoc.UnsupportedError as error:
        if data.startswith(OLE_SIGNATURE):
            raise RequestError(f"{name} is not {KINDS}. If it is from Outlook, save it as .eml or as a PDF.") from error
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


def _page(
    writer: MarkdownWriter, builder: PageBuilder, blocks: list[anydoc.Block], remainder: Remainder, number: int | None
) -> Page:
    sections = [writer.blocks(blocks), writer.used_notes() if number else writer.all_notes(), *remainder.sections]
    sections += [builder.picture(data, "") for data in remainder.pictures if not builder.has_seen(data)]
    builder.notices += remainder.notices
    return builder.page("\n\n".join(filter(None, sections)), number)
