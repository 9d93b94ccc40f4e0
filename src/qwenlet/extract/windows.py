"""Reads a row's documents in windows: parts that a model can take at once, which know where their text stands."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from propcache import cached_property

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.documents.pages import Figure, Page, Place, ReadOptions, notices_of
from qwenlet.documents.reader import pages_of
from qwenlet.media.sizing import default_image_pixels
from qwenlet.media.sources import OWN_MESSAGES, Attachment, file_name, opened

PICTURE_CHARACTERS = 4000  # of text that take about as many tokens
BETWEEN_PAGES = "\n\n"


@dataclass(frozen=True)
class Piece:
    """Some whole lines of a page. Its first piece has the page's pictures."""

    page: Page
    start: int
    end: int

    @property
    def figures(self) -> list[Figure]:
        """The pictures that go with it."""
        return [] if self.start else self.page.figures

    @property
    def size(self) -> int:
        """About how much of a window it takes, in characters."""
        return self.end - self.start + PICTURE_CHARACTERS * len(self.figures)


@dataclass(frozen=True)
class Window:
    """Pieces that follow each other. No text is in two windows."""

    pieces: Sequence[Piece]

    @cached_property
    def text(self) -> str:
        """What the model is given to copy from."""
        return BETWEEN_PAGES.join(piece.page.markdown[piece.start : piece.end] for piece in self.pieces)

    @property
    def table_head(self) -> str:
        """The head of the table that the window begins within, if it does."""
        first = self.pieces[0]
        above = first.page.markdown[: first.start].rpartition("\n\n")[2].lstrip("\n")
        if not (above.startswith("|") and self.text.startswith("|")):
            return ""
        return "".join(above.splitlines(keepends=True)[:2])

    @property
    def pictured(self) -> list[Piece]:
        """The pieces that have pictures."""
        return [piece for piece in self.pieces if piece.figures]

    def place(self, start: int, end: int) -> Place:
        """Says where `text[start:end]` stands."""
        piece, offset = self._piece_at(start)
        return piece.page.place(start + offset, min(end + offset, piece.end))

    def part(self, start: int, end: int) -> "Window":
        """Returns the window of `text[start:end]`, which lies within one piece."""
        piece, offset = self._piece_at(start)
        return Window([Piece(piece.page, start + offset, min(end + offset, piece.end))])

    def halves(self) -> list["Window"]:
        """Returns smaller windows with the same text, or none if it has only one line."""
        half = sum(piece.size for piece in self.pieces) // 2
        pieces = [part for piece in self.pieces for part in _split(piece, half)]
        return list(_packed(pieces, half)) if len(pieces) > 1 else []

    def _piece_at(self, place: int) -> tuple[Piece, int]:
        """Returns the piece that has a character of `text`, and how much further on that stands in its page."""
        start = 0
        for piece in self.pieces:
            offset = piece.start - start
            if place + offset <= piece.end:
                break
            start += piece.end - piece.start + len(BETWEEN_PAGES)
        return piece, offset


@dataclass
class Documents:
    """The text and the files of one row's message."""

    content: str | list[Json]
    options: Options
    sees: bool  # whether the model can be given pictures
    attachment: str | None = None  # to read alone, of a mail or an archive
    notices: list[str] = field(default_factory=list)  # of what is left out, once they are read

    def windows(self, size: int) -> Iterator[Window]:
        """Yields windows of about this many characters, and holds only one at a time."""
        pages = (Piece(page, 0, len(page.markdown)) for page in self._pages())
        yield from _packed((part for piece in pages if piece.size for part in _split(piece, size)), size)

    def _pages(self) -> Iterator[Page]:
        self.notices = []
        for part in [self.content] if isinstance(self.content, str) else self.content:
            if isinstance(part, str) or part["type"] == "text":
                yield Page([part if isinstance(part, str) else part["text"]])
            elif part["type"] in ("file", "image"):
                yield from self._pages_of(Attachment("file", part[part["type"]], part.get("pages")))
            else:
                raise RequestError("extract reads documents and pictures, and no video. Use batch for that.")

    def _pages_of(self, source: Attachment) -> Iterator[Page]:
        options = self.options
        mode = options.document_mode if self.sees else "text"
        pixels = default_image_pixels(options.image_tokens)
        name = file_name(source)
        reading = ReadOptions(
            name, source.pages, mode, options.encoding, pixels, places=True, attachment=self.attachment
        )
        noticed = []
        with opened(source, OWN_MESSAGES) as file:
            for page in pages_of(file.content, reading):
                if page.notices:
                    noticed.append(Page([], page.number, page.notices, attachment=page.attachment))
                yield page
        self.notices += notices_of(name, noticed)


def _split(piece: Piece, size: int) -> Iterator[Piece]:
    """Cuts a piece between its lines, or within a line that is too long, between words."""
    text = piece.page.markdown
    start = piece.start
    while piece.end - start > size > 0:
        end = text.rfind("\n", start, start + size) + 1 or text.rfind(" ", start, start + size) + 1 or start + size
        yield Piece(piece.page, start, end)
        start = end
    yield Piece(piece.page, start, piece.end)


def _packed(pieces: Iterable[Piece], size: int) -> Iterator[Window]:
    held: list[Piece] = []
    for piece in pieces:
        if held and sum(earlier.size for earlier in held) + piece.size > size:
            yield Window(held)
            held = []
        held.append(piece)
    if held:
        yield Window(held)
