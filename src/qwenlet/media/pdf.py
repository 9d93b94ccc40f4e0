"""A PDF to text, and to pictures for the pages that are scans."""

import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, BinaryIO

import pypdfium2 as pdfium

from qwenlet.core.errors import RequestError
from qwenlet.core.vision import Picture
from qwenlet.media.images import resized
from qwenlet.media.sizing import Limits, fitted

MAX_PAGES = 2000
STAMP_CHARACTERS = 80  # a scan often carries this much real text: a page number, a scanner's name
_ONE_AT_A_TIME = threading.Lock()  # PDFium is not safe for two threads


def page_numbers(ranges: str | None, count: int, name: str) -> list[int]:
    numbers: list[int] = []
    for part in (ranges or "1-").split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:\s*(-)\s*(\d{0,9}))?\s*", part)
        first, last = (
            (int(match[1]), min(int(match[3] or count), count) if match[2] else int(match[1])) if match else (0, 0)
        )
        if not 1 <= first <= last <= count:
            raise RequestError(
                f"{name} has {count} pages, so {part!r:.40} is no range of them. Write ranges as 1-3,7,10-."
            )
        if len(numbers) + last - first >= MAX_PAGES:
            raise RequestError(f"Over {MAX_PAGES:,} pages of {name} are asked for. Give a page range.")
        numbers += range(first, last + 1)
    return numbers


def read_pdf(source: BinaryIO, name: str, ranges: str | None, limits: Callable[[], Limits]) -> Iterator[str | Picture]:
    """`limits` is called only if there is a scan. Close the iterator when done."""
    try:
        with _ONE_AT_A_TIME, closing(pdfium.PdfDocument(source)) as document:
            for index, number in enumerate(page_numbers(ranges, len(document), name)):
                with closing(document[number - 1]) as page:
                    yield "\n\n" * bool(index) + f"[Page {number}]\n"
                    yield _page(page, limits)
    except pdfium.PdfiumError as error:
        if "password" in str(error).lower():
            raise RequestError(f"{name} is encrypted. Save a copy without its password.") from error
        raise RequestError(f"{name} cannot be read as a PDF. Export it again.") from error


def _page(page: Any, limits: Callable[[], Limits]) -> str | Picture:
    with closing(page.get_textpage()) as layer:
        text: str = layer.get_text_range().replace("\r\n", "\n").replace("\ufffe", "-").strip()
    kinds = [pdfium.raw.FPDF_PAGEOBJ_IMAGE] if text else [pdfium.raw.FPDF_PAGEOBJ_IMAGE, pdfium.raw.FPDF_PAGEOBJ_PATH]
    if len(text) > STAMP_CHARACTERS or next(page.get_objects(kinds), None) is None:
        return text
    width, height = (max(side, 1.0) for side in page.get_size())
    size = fitted(math.ceil(width * 200 / 72), math.ceil(height * 200 / 72), limits().image_pixels)  # at most 200 dpi
    with closing(page.render(scale=min(1.5 * size[0] / width, 1.5 * size[1] / height))) as bitmap:
        return Picture(resized(bitmap.to_pil(), size)[None])
