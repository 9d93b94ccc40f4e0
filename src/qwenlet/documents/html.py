"""HTML to Markdown. Nothing that a page refers to is fetched."""

import codecs
import io
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote

import html_to_markdown

from qwenlet.core.errors import RequestError
from qwenlet.documents.figures import PageBuilder
from qwenlet.documents.pages import Page, ReadOptions
from qwenlet.documents.seen.html import html_as_seen
from qwenlet.documents.seen.looks import RunMarker
from qwenlet.documents.text import checked_encoding, read_text
from qwenlet.media.sources import inline_bytes

_DECLARED = re.compile(rb"<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*[\"']?([\w-]+)", re.IGNORECASE)
_IMAGE = re.compile(
    r"!\[((?:[^\[\]\\]|\\.|\[[^\[\]]*\])*)\]\((?:<([^<>]*)>|((?:[^\s()]|\([^\s()]*\))*))(?: \"[^\n]*?\")?\)"
)
_LINKED_DATA = re.compile(r"\]\(<?data:[^)]*\)")
_TITLE = re.compile(r"\A---\n(.*?)\n---\n", re.DOTALL)


def read_html(data: bytes, reading: ReadOptions) -> Page:
    """Reads an HTML file."""
    builder = PageBuilder(reading)
    declared = _DECLARED.search(data[:4096])
    text = declared_text(data, declared[1].decode() if declared else None, builder)
    return builder.page(html_markdown(text, builder, {}))


def declared_encoding(label: str | None, data: bytes) -> str | None:
    """The encoding that browsers take a label to mean. None if it says nothing, or a byte order mark overrules it."""
    try:
        encoding = checked_encoding(label or "ascii")
    except RequestError:
        return None
    if encoding in ("ascii", "utf-16") or data.startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE)):
        return None
    return {"iso8859-1": "cp1252", "gb2312": "gb18030", "shift_jis": "cp932"}.get(encoding, encoding)


def declared_text(data: bytes, label: str | None, builder: PageBuilder) -> str:
    """Decodes text whose format names its encoding, which --encoding overrules."""
    encoding = builder.reading.encoding or declared_encoding(label, data)
    return read_text(io.BytesIO(data), "Its text", encoding, builder.notices.append)


def html_markdown(text: str, builder: PageBuilder, related: Mapping[str, bytes]) -> str:
    """Converts HTML. `related` holds the images that came with it in a mail, by their addresses."""
    options = html_to_markdown.ConversionOptions(
        compact_tables=True,
        preprocessing=html_to_markdown.PreprocessingOptions(enabled=False),  # it would drop forms and navigation
    )
    marker = RunMarker()
    try:
        result = html_to_markdown.convert(html_as_seen(text, marker), options)
    except Exception as error:
        raise RequestError(f"{builder.reading.subject} cannot be read as HTML: {error}. Save it as a PDF.") from error
    builder.notices += marker.notices
    builder.notices += [f"Some of its HTML is left out: {warning.message.rstrip('.')}." for warning in result.warnings]

    def picture(match: re.Match[str]) -> str:
        address = match[2] or match[3] or ""
        data = related.get(unquote(address), related.get(address))
        if address.startswith("data:"):
            data = b""
            with suppress(RequestError):
                data = inline_bytes(address, "It")
        return builder.picture(data, match[1])

    markdown = _IMAGE.sub(picture, _TITLE.sub(_title_only, result.content or ""))
    if not markdown.strip() and "<script" in text.lower():
        builder.notices.append("It has no text but what its scripts would make. Print it to a PDF in a browser.")
    return _LINKED_DATA.sub("]", markdown)


def _title_only(front_matter: re.Match[str]) -> str:
    """The library begins with all of the page's metadata, of which a reader sees only the title."""
    title = re.search(r"^title: (.*)$", front_matter[1], re.MULTILINE)
    return f"Title: {title[1]}\n" if title else ""
