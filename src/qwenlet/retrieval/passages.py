"""Splits a file's pages into passages, each of which knows its headings, its sheet and its column names."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.documents.pages import Anchor, Heading, Page
from qwenlet.retrieval.outline import Section, Table, delimited_table, sections_of, tables_in

PASSAGE_TOKENS = 200
PASSAGE_CHARACTERS = 2000  # some tokenizers make one token of any run of spaces, or of any unknown word
OVERLAP_TOKENS = 16  # repeated after a cut within a sentence
WINDOW_CHARACTERS = 40_000  # tokenized at a time, so that a long text takes no more memory

DELIMITED = (".csv", ".tsv")
SLIDES = (".pptx", ".pptm", ".ppsx", ".ppt", ".odp")
NOTES = ("", ".txt", ".text", ".rst")  # plain text in which people mark headings as Markdown does

# Best first: between paragraphs, between a table's rows, after a sentence, and after a line.
BREAKS = [re.compile(pattern) for pattern in (r"\n\s*\n", r"\n(?=\|)", r"[.!?।؟][\"'”)]?\s|[。!?]", r"\n")]
ROW_BREAKS = [re.compile(r"\n")]
_SPACE = re.compile(r"\s")

TokenStarts = Callable[[str], list[int]]


@dataclass(frozen=True)
class Passage:
    """A piece of a document, and where it stands there. What its format does not have is None."""

    text: str
    headings: tuple[str, ...] = ()  # the path down to it, which in a workbook starts with its sheet
    page: int | None = None  # or slide
    attachment: str | None = None  # its name, within a mail
    sheet: str | None = None
    cell: str | None = None  # the first of its rows

    @property
    def with_headings(self) -> str:
        """The text that it is found by."""
        return f"{' > '.join(self.headings)}\n{self.text}" if self.headings else self.text


class Splitter:
    """Splits the pages of one file, in their order."""

    def __init__(self, token_starts: TokenStarts, room: int, name: str = "") -> None:
        """`room` is the most tokens that the model takes. A third is kept for headings and a table's head."""
        self._token_starts = token_starts
        self._room = room
        self._size = max(min(PASSAGE_TOKENS, room * 2 // 3), 1)
        self._name = name
        self._above: Sequence[Heading] = ()  # the headings that the last page ended under
        self._last_head = ""  # of the last page's last table
        self._attachment: str | None = None

    def split(self, page: Page) -> Iterator[tuple[Passage, str]]:
        """Yields passages that cover a page, each with the text to embed. None spans two sections."""
        text = valid_text(page.markdown)
        attachment = valid_text(page.attachment) if page.attachment else None
        ending = PurePosixPath(attachment or self._name).suffix.lower()
        if attachment != self._attachment or (page.number or 1) == 1 or ending in SLIDES:
            self._above = ()
            self._last_head = ""
        self._attachment = attachment
        outlined = Page([text], is_plain_text=page.is_plain_text and ending not in NOTES)
        breaks = ROW_BREAKS if ending in DELIMITED else BREAKS
        for section in sections_of(outlined, self._above):
            self._above = section.headings
            if ending in DELIMITED:
                tables = delimited_table(text)
            else:
                tables = list(tables_in(text, section.start, section.end, "" if section.start else self._last_head))
            self._last_head = tables[-1].head if tables else ""
            for start, end, table in self._spans(text, section, tables, breaks):
                anchor = _first_anchor(page.anchors, start, end)
                headings = [heading.title for heading in section.headings]
                if anchor.sheet and headings[:1] != [anchor.sheet.strip()]:
                    headings.insert(0, anchor.sheet)
                if table and table.title:
                    headings.append(table.title)
                head = table.head if table else ""
                body = table.rows(text[start:end]) if table else text[start:end].strip()
                if body:
                    passage = Passage(head + body, tuple(headings), page.number, attachment, anchor.sheet, anchor.cell)
                    yield passage, self._fitted(passage.with_headings.removesuffix(body)) + body

    def _fitted(self, context: str) -> str:
        """As much of a passage's headings and head as leaves room for its text."""
        most = max(self._room - self._size - OVERLAP_TOKENS, 0)
        starts = self._token_starts(context) if context else []
        return context[: starts[most]] + "\n" if len(starts) > most else context

    def _spans(
        self, text: str, section: Section, tables: Sequence[Table], breaks: Sequence[re.Pattern[str]]
    ) -> Iterator[tuple[int, int, Table | None]]:
        """Yields where each of a section's passages starts and ends, and the table whose head it needs."""
        for first, last in _pieces(section, tables):
            for start, end in self._ranges(text[first:last], breaks):
                start += first
                end += first
                place = bisect_right(tables, start, key=lambda table: table.start)
                table = tables[place - 1] if place else None
                if table and start < table.end:
                    yield max(start, table.rows_start), end, table
                else:
                    yield start, end, None

    def _ranges(self, text: str, breaks: Sequence[re.Pattern[str]]) -> Iterator[tuple[int, int]]:
        start = 0
        while start < len(text):
            window_end = start + WINDOW_CHARACTERS
            starts = [start + offset for offset in self._token_starts(text[start:window_end])]
            while start < min(len(text), window_end - 2 * PASSAGE_CHARACTERS):
                end, following = self._cut(text, start, starts, breaks)
                yield start, end
                start = following

    def _cut(self, text: str, start: int, starts: list[int], breaks: Sequence[re.Pattern[str]]) -> tuple[int, int]:
        """Returns where the passage that begins at `start` ends, and where the next one begins."""
        limit = min(len(text), start + PASSAGE_CHARACTERS)
        past = bisect_left(starts, start) + self._size
        if past < len(starts):
            limit = min(limit, max(starts[past], start + 1))
        if limit == len(text):
            return limit, limit
        earliest = start + (limit - start) // 3
        for pattern in breaks:
            if ends := [match.end() for match in pattern.finditer(text, earliest, limit)]:
                return ends[-1], ends[-1]
        spaces = [match.end() for match in _SPACE.finditer(text, earliest, limit)]
        end = spaces[-1] if spaces else limit
        overlap = starts[max(bisect_left(starts, end) - OVERLAP_TOKENS, 0)] if starts else end
        if not earliest < overlap < end:
            return end, end
        return end, next((space for space in spaces if space >= overlap), overlap)


def _pieces(section: Section, tables: Iterable[Table]) -> Iterator[tuple[int, int]]:
    """Cuts a section around the rows of each table that stands apart."""
    start = section.start
    for table in tables:
        if table.stands_apart:
            yield start, table.start
            yield table.rows_start, table.end
            start = table.end
    yield start, section.end


def _first_anchor(anchors: Sequence[Anchor], start: int, end: int) -> Anchor:
    """Unlike `Page.place`, it does not go through a whole workbook for each passage."""
    place = bisect_right(anchors, start, key=lambda anchor: anchor.end)
    return anchors[place] if place < len(anchors) and anchors[place].start < end else Anchor(start, end)
