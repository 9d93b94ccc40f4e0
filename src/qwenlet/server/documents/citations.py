"""What the page is told of a quote, and finding that quote again on its page."""

from qwenlet.core.json import Json
from qwenlet.documents.pages import ReadOptions
from qwenlet.documents.reader import pages_of
from qwenlet.media.sources import OWN_MESSAGES, Attachment, opened
from qwenlet.protocols.bodies import Body
from qwenlet.quotes import QuotedText
from qwenlet.retrieval.support import Quote

BEFORE_CHARACTERS = 80


class CitedWords(Body):
    """A quote, as the page has kept it."""

    quote: str
    before: str = ""  # the words that lead up to it, which tell it from the same ones elsewhere
    page: int | None = None
    attachment: str | None = None  # within a mail


def citation_of(quote: Quote, number: int) -> Json:
    """`number` is that by which the answer cites the quote's passage."""
    source = quote.source
    before = source.text[max(quote.start - BEFORE_CHARACTERS, 0) : quote.start]
    words = CitedWords(quote=quote.text, before=before, page=source.page, attachment=source.attachment)
    return words.model_dump() | {"number": number, "name": source.name, "place": source.place(short=True)}


def locate(document: Attachment, cited: CitedWords) -> Json | None:
    """Returns a quote as the viewer takes it, in the page's own characters and with its box, or None if it is gone."""
    pages = str(cited.page) if cited.page and not cited.attachment else None
    reading = ReadOptions(document.name, pages, "text", places=True)
    with opened(document, OWN_MESSAGES) as file:
        for page in pages_of(file.content, reading):
            if (page.number, page.attachment) != (cited.page, cited.attachment):
                continue
            text = page.markdown
            if span := _span_in(text, cited):
                start, end = span
                return {"quote": text[start:end], "page": page.number, "box": page.place(start, end).box}
    return None


def _span_in(text: str, cited: CitedWords) -> tuple[int, int] | None:
    for before in (cited.before, ""):
        if (start := text.find(before + cited.quote)) >= 0:
            return start + len(before), start + len(before) + len(cited.quote)
    return next(iter(QuotedText(text).find(cited.quote)), None)
