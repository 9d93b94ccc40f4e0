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

from qwenlet.media.documents.pdf_graphics import Box

GARBLED_SHARE = 0.2  # of a page's characters, past which its text is useless
DOUBTFUL_SHARE = 0.02  # past which the page is also pictured
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNREADABLE = re.compile(r"[\ufffd\ue000-\uefff\uf100-\uf8ff]")  # U+F000 to U+F0FF are the Symbol font's bullets
_MARKUP = re.compile(r"</?(?:u|s|sup|sub)>")


@dataclass(frozen=True)
class TextLayer:
    """The text that a page holds, in the order in which it is drawn."""

    text: str
    boxes: list[Box]  # of its runs
    is_garbled: bool  # most of it cannot be read
    is_doubtful: bool  # some of it cannot be read, or is only guessed from a font's codes


def read_text_layer(page: Any) -> TextLayer:
    """Extracts a page's text, and judges how far it can be trusted."""
    with closing(page.get_textpage()) as layer:
        raw = layer.get_text_range(errors="replace")
        boxes = [Box(*layer.get_rect(index)) for index in range(layer.count_rects())]
        has_map_error = pdfium.raw.FPDFText_HasUnicodeMapError
        num_unmapped = sum(has_map_error(layer.raw, index) == 1 for index in range(layer.count_chars()))
    text = _CONTROL.sub("\ufffd", raw.replace("\r\n", "\n").replace("\ufffe", "-\n")).strip()
    num_characters = len("".join(text.split()))
    num_unreadable = len(_UNREADABLE.findall(text))
    is_garbled = num_unreadable > GARBLED_SHARE * num_characters
    is_doubtful = max(num_unreadable, num_unmapped) > DOUBTFUL_SHARE * num_characters
    return TextLayer(text, boxes, is_garbled, is_doubtful)


def laid_out(document: Any, number: int, plain: str, has_one_style: bool) -> str:
    """The page as Markdown. What the layout drops of the plain text is added, or else the plain text is returned."""
    markdown = _markdown(document, number)
    if has_one_style and "#" not in plain:  # the library takes any short line that stands alone for a heading
        markdown = re.sub(r"^#+ ", "", markdown, flags=re.MULTILINE)
    wanted = Counter(_letters(plain))
    given = Counter(_letters(_MARKUP.sub("", markdown)))
    is_misread = (given - wanted).total() > wanted.total() / 2 or (wanted - given).total() > wanted.total() / 4
    if is_misread or not markdown:
        return plain
    missing = wanted - given
    if not missing:
        return markdown
    # The library drops what it takes for page numbers, running heads and stamps.
    letters = _letters(_MARKUP.sub("", markdown))
    dropped = []
    for line in plain.splitlines():
        own = Counter(_letters(line))
        absent = Counter("".join(word for word in map(_letters, line.split()) if word not in letters))
        if own and (own <= missing or absent & missing):
            dropped.append(line)
            missing -= own
    if missing:
        return plain
    return markdown + "\n\n" + "\n".join(dropped)


def _letters(text: str) -> str:
    """The letters and digits alone, without the differences of form that two extractors may have."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text))).casefold()


def _markdown(document: Any, number: int) -> str:
    """The library loads a whole file, so it is given a copy that has only this page."""
    copy = io.BytesIO()
    try:
        with closing(pdfium.PdfDocument.new()) as single:
            single.import_pages(document, [number - 1])
            single.save(copy)
        (page,) = pdf_inspector.extract_pages_markdown_bytes(copy.getvalue()).pages
    except BaseException:  # a panic in Rust is no Exception
        return ""
    return _CONTROL.sub("", page.markdown).strip()
