"""Finds the structure in a page's Markdown: its sections under their headings, and its tables' column names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from qwenlet.documents.pages import Heading, Page

MAX_HEADING_CHARACTERS = 200  # a longer one is a paragraph
MAX_HEAD_CHARACTERS = 4000
MAX_TITLE_ROWS = 10  # above a table's column names
UNMARKED = 7  # the level of a heading that only looks like one

# A short line with no stop, between the end of a paragraph and a sentence.
_UNMARKED = re.compile(
    r"(?:\A|(?<=[\n.]\n)|(?<=[\n.]\r\n))(?P<title>(?:\d[\d.]* )?[^\W\d][^\n.,:;!?|。]{1,58}[\w)])\r?\n"
    r"(?=(?P<gap>\r?\n)?(?P<next>[^\W\d][^\n|]{29,200}))(?=\r?\n?(?:[^\n.。]{1,400}\n){0,3}[^\n.。]{0,400}[.。])"
)
_TABLE = re.compile(r"^\|.*\n(?P<rule>\|[ :|-]+\r?\n)(?:\|.*\n?)*+", re.MULTILINE)
_RULE = re.compile(r"^(?:\| *:?---+:? *)+\|(?:\r?\n|\Z)", re.MULTILINE)
_EMPTY_ROW = re.compile(r"^\|[ |]*(?:\r?\n|\Z)", re.MULTILINE)
_LINE = re.compile(r".+\n?")
_FILLED = re.compile(r"[^|\s]")
_BAR = re.compile(r"(?<!\\)\|")
_FIGURE = re.compile(r"(?!(?:19|20)\d\d$)\W*\d[\W\d]*")  # a year may name a column


@dataclass(frozen=True)
class Section:
    """The text between two headings, and the path down to it."""

    start: int
    end: int
    headings: Sequence[Heading]


def sections_of(page: Page, above: Sequence[Heading] = ()) -> Iterator[Section]:
    """Yields a page's sections. `above` is the path that it begins under. A heading with nothing under it is text."""
    text = page.markdown
    section = Section(0, len(text), above)
    own_start = None  # of the section's heading
    for start, heading in list(_marked_headings(page)) or _unmarked_headings(text):
        has_text = bool(text[section.start : start].strip())
        if has_text:
            yield replace(section, end=start)
        elif own_start is not None and heading.level <= section.headings[-1].level:
            yield replace(section, start=own_start, end=start)
        outer = [other for other in section.headings if other.level < heading.level]
        section = Section(heading.end, len(text), [*outer, heading])
        own_start = start
    if own_start is not None and not text[section.start :].strip():
        section = replace(section, start=own_start)
    yield section


def _marked_headings(page: Page) -> Iterator[tuple[int, Heading]]:
    """Yields each heading with the start of its line, or of the line above its underline."""
    text = page.markdown
    for heading in page.headings:
        start = text.rfind("\n", 0, heading.end - 1) + 1
        if heading.title not in text[start : heading.end]:
            start = text.rfind("\n", 0, max(start - 1, 0)) + 1
        if 0 < len(heading.title) <= MAX_HEADING_CHARACTERS and heading.title in text[start : heading.end]:
            yield start, heading


def _unmarked_headings(text: str) -> Iterator[tuple[int, Heading]]:
    """Headings as plain text has them. They are guesses, so each stays in its section's text."""
    for match in _UNMARKED.finditer(text):
        title = match["title"]
        stands_out = match["gap"] or len(match["next"]) > 1.6 * len(title)  # and is no wrapped line
        if stands_out and not title[0].islower() and not match["next"][0].islower():
            yield match.start(), Heading(match.start(), UNMARKED, title)


@dataclass(frozen=True)
class Table:
    """Rows that share their column names. The rows of titles and names lie between `start` and `rows_start`."""

    start: int
    rows_start: int
    end: int
    head: str  # the lines to put before any of its rows
    title: str = ""
    stands_apart: bool = False  # its head is not the one that the Markdown marks, so it shares no passage

    def rows(self, text: str) -> str:
        """A passage's text as it follows the head: without empty rows, or the rule of a table that goes on."""
        if self.start == self.rows_start:
            text = _RULE.sub("", text)
        return _EMPTY_ROW.sub("", text).strip("\r\n").rstrip()


@dataclass(frozen=True)
class _Row:
    start: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell]

    @property
    def has_figures(self) -> bool:
        return any(map(_FIGURE.fullmatch, self.cells))

    @property
    def words(self) -> list[str]:
        """Its cells' texts, each once, since a merged cell repeats."""
        return list(dict.fromkeys(filter(None, self.cells)))


def delimited_table(text: str) -> list[Table]:
    """The table that a CSV or TSV file is."""
    head = _LINE.search(text)
    if not head or len(head[0]) > MAX_HEAD_CHARACTERS or not _FILLED.search(text, head.end()):
        return []
    return [Table(0, head.end(), len(text), head[0])]


def tables_in(text: str, start: int, end: int, last_head: str = "") -> Iterator[Table]:
    """Yields the tables in a part of a text. The first may go on from the last page, under `last_head`."""
    for match in _TABLE.finditer(text, start, end):
        if last_head and _continues(match, last_head):
            tables = [Table(match.start(), match.start(), match.end(), last_head, stands_apart=True)]
        else:
            tables = _divided(text, match)
        for table in tables:
            if len(table.head) <= MAX_HEAD_CHARACTERS and _FILLED.search(text, table.rows_start, table.end):
                yield table
        last_head = ""


def _continues(match: re.Match[str], last_head: str) -> bool:
    """Whether a table has an earlier one's columns, and figures or nothing in the place of their names."""
    first, names = (_Row(0, 0, _cells(table.partition("\n")[0])) for table in (match[0], last_head))
    return len(first.cells) == len(names.cells) and not names.has_figures and (first.has_figures or not first.filled)


def _divided(text: str, match: re.Match[str]) -> list[Table]:
    """The tables within one of Markdown's. A sheet may hold several, under titles and with empty rows between."""
    rule = match["rule"]
    tables = [Table(match.start(), match.end("rule"), match.end(), text[match.start() : match.end("rule")])]
    names = None
    for number, block in enumerate(_block_beginnings(text, match)):
        titles, head = _titles_and_head(block, names, match.start())
        names = head[-1] if head else names
        is_marked = [row.start for row in head] == [match.start()]
        if is_marked or not names or not (titles or head):
            continue
        lines = [text[row.start : row.end] for row in head]
        head_text = "".join([lines[0], rule, *lines[1:]]) if head else tables[-1].head
        if len(head_text) > MAX_HEAD_CHARACTERS:
            continue
        start = block[0].start if number else match.start()
        title = ", ".join(word for row in titles for word in row.words)
        if len(title) > MAX_HEADING_CHARACTERS:
            start = titles[-1].end
            title = ""
        before = tables.pop()
        if before.rows_start < start:
            tables.append(replace(before, end=start))
        rows_start = block[len(titles) + len(head)].start
        tables.append(Table(start, rows_start, match.end(), head_text, title, stands_apart=True))
    return tables


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in _BAR.split(line.strip().removeprefix("|").removesuffix("|"))]


def _block_beginnings(text: str, table: re.Match[str]) -> Iterator[list[_Row]]:
    """Yields the first rows of each run between empty rows. Titles that stand alone go with the run after them."""
    block: list[_Row] = []
    for line in _LINE.finditer(text, *table.span()):
        if line.start() == table.start("rule"):
            continue
        if line[0].strip("| \r\n"):
            if len(block) < MAX_TITLE_ROWS + 3:
                block.append(_Row(*line.span(), _cells(line[0])))
        elif len(block) > MAX_TITLE_ROWS or any(len(row.words) > 1 for row in block):
            yield block
            block = []
    if block:
        yield block


def _titles_and_head(block: list[_Row], names: _Row | None, table_start: int) -> tuple[list[_Row], list[_Row]]:
    """The titles that a block begins with, and its rows of column names: none if it goes on under earlier `names`."""
    width = max(len(row.filled) for row in block)
    titles = []
    for row in block[:MAX_TITLE_ROWS]:
        is_short = len(row.words) == 1 or 2 * len(row.filled) <= width
        if not is_short or width < 2 or (width == 2 and not row.cells[0]):
            break
        titles.append(row)
    rest = block[len(titles) :]
    if len(rest) < 2:
        return [], []
    first, second = rest[:2]
    if first.start != table_start and not _is_head(first, second, names, bool(titles)):
        return (titles if all(len(row.words) == 1 for row in titles) else []), []
    spans_columns = len(first.words) < len(first.filled) or len(first.filled) < len(second.filled) - 1
    if spans_columns and rest[2:] and not second.has_figures and rest[2].has_figures:
        return titles, [first, second]
    return titles, [first]


def _is_head(first: _Row, second: _Row, names: _Row | None, has_title: bool) -> bool:
    """Whether a block's first row names its columns. After earlier `names`, it must differ from a row under them."""
    if first.has_figures:
        return False
    if names is None or second.has_figures:
        return True
    return first.filled != names.filled if has_title else not set(first.filled) <= set(names.filled)
