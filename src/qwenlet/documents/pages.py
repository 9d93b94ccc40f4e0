"""What the reader gives: a document's pages, each of text and figures. And ranges of them, such as 1-3,7,10-."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise, takewhile
from typing import TYPE_CHECKING, Literal

from propcache import cached_property

from qwenlet.core.errors import RequestError
from qwenlet.core.report import listed

if TYPE_CHECKING:
    from PIL.Image import Image

    from qwenlet.core.tensors import Bytes

Mode = Literal["auto", "text", "pictures", "both"]
PageBox = tuple[int, int, int, int]  # left, top, right and bottom, from 0 to 1000 of the upright page

PICTURE_LEFT_OUT = "A scan, picture or drawing is left out, since only text is taken."
SMALL_PICTURE_LEFT_OUT = "A small picture or drawing, such as a logo, is left out. --as both includes it."
HIDDEN_TEXT = "[Text that a scanner recognised on this page, which may have errors:]"
INVISIBLE_LEFT_OUT = "Text that a reader cannot see, such as hidden, blacked-out or white text, is left out."
UNREADABLE = "[It could not be read.]"
UNSEEN_PICTURE = "[A picture here is not shown.]"
MAX_RANGES = 2000
ORDINAL_ENDINGS = ("st", "nd", "rd", "th", "er", "ère", "ème", "º", "ª")
FRONT_MATTER = re.compile(r"\A---\n.*?\n---$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Figure:
    """A picture for the model: a rendered page, or an image within a document."""

    width: int  # before it is fitted to the token limit
    height: int
    pixels: "Bytes | None" = None  # [height, width, 3] once it is fitted and drawn
    whole_page: bool = False

    def image(self) -> "Image":
        """The drawn figure, as a Pillow image."""
        from PIL.Image import fromarray

        assert self.pixels is not None
        return fromarray(self.pixels)


@dataclass(frozen=True, slots=True)
class Anchor:
    """Ties some characters of a page's Markdown to where a reader finds them."""

    start: int
    end: int
    box: PageBox | None = None
    sheet: str | None = None
    cell: str | None = None  # such as B7


@dataclass(frozen=True)
class Heading:
    """A heading in a page's Markdown."""

    end: int
    level: int
    title: str


@dataclass(frozen=True)
class Place:
    """Where a span of a document's text stands. What the format does not have is None."""

    page: int | None = None  # or slide
    box: PageBox | None = None
    sheet: str | None = None
    cell: str | None = None  # the first
    headings: Sequence[str] = ()  # above it on its page, the outermost first
    attachment: str | None = None


@dataclass(frozen=True)
class Page:
    """A page, a slide, or the whole of a file that has no pages."""

    content: Sequence[str | Figure]  # in reading order
    number: int | None = None
    notices: Sequence[str] = ()  # what was left out or guessed
    needs_picture: bool = False  # it shows something that its text does not carry
    attachment: str | None = None  # the name of the file within a mail or an archive that it belongs to
    anchors: Sequence[Anchor] = ()  # in order, if it was read with `places`
    is_plain_text: bool = False  # and no Markdown, so that no line is a heading

    @property
    def markdown(self) -> str:
        return "\n\n".join(part for part in self.content if isinstance(part, str))

    @property
    def figures(self) -> list[Figure]:
        return [part for part in self.content if isinstance(part, Figure)]

    @property
    def pictures(self) -> "list[Image]":
        return [figure.image() for figure in self.figures]

    def place(self, start: int, end: int) -> Place:
        """Says where `markdown[start:end]` stands."""
        anchors = [anchor for anchor in self.anchors if anchor.start < end and start < anchor.end]
        box = None
        if boxes := [anchor.box for anchor in anchors if anchor.box]:
            lefts, tops, rights, bottoms = zip(*boxes)
            box = (min(lefts), min(tops), max(rights), max(bottoms))
        path: list[Heading] = []
        for heading in takewhile(lambda heading: heading.end <= start, self.headings):
            path = [*(outer for outer in path if outer.level < heading.level), heading]
        first = anchors[0] if anchors else Anchor(start, end)
        titles = [first.sheet] if first.sheet else [heading.title for heading in path]
        return Place(self.number, box, first.sheet, first.cell, titles, self.attachment)

    @cached_property
    def headings(self) -> list[Heading]:
        """The headings of its Markdown, in order."""
        return [] if self.is_plain_text else _headings(self.markdown)


def _headings(markdown: str) -> list[Heading]:
    """Those that are not within code, a list, a quotation or the metadata at the top."""
    from markdown_it import MarkdownIt

    body = FRONT_MATTER.sub(lambda match: re.sub(".", " ", match[0]), markdown)
    tokens = MarkdownIt("commonmark", {"html": False}).disable("inline").parse(body)
    ends = list(accumulate(len(line) + 1 for line in body.split("\n")))
    headings = []
    for opening, inline in pairwise(tokens):
        if opening.type == "heading_open" and not opening.level and opening.map and "\n" not in inline.content:
            headings.append(Heading(ends[min(opening.map[1], len(ends)) - 1], int(opening.tag[1]), inline.content))
    return headings


@dataclass(frozen=True)
class Document:
    """What the model is given for a file."""

    name: str | None
    pages: Sequence[Page] = field(repr=False)

    @property
    def markdown(self) -> str:
        """All of the text, with the file's name and the page numbers."""
        return "".join(part for part in self.content() if isinstance(part, str))

    @property
    def pictures(self) -> "list[Image]":
        """The pictures in order, as Pillow images of the size that the model sees."""
        return [picture for page in self.pages for picture in page.pictures]

    @property
    def notices(self) -> list[str]:
        """Sentences that say what was left out or guessed."""
        return notices_of(self.name, self.pages)

    def parts(self) -> "list[str | Image]":
        """The text and the pictures, in the order of the prompt."""
        return [part if isinstance(part, str) else part.image() for part in self.content()]

    def content(self) -> list[str | Figure]:
        """The text and the figures, in the order of the prompt."""
        pairs = zip(self.pages, [None, *self.pages])
        return [part for page, previous in pairs for part in page_in_prompt(page, previous, self.name)]


def marked_script(text: str, is_raised: bool, following: str) -> str:
    """Marks a run of raised or lowered characters: `10^5`, `H_2O`, and `2^{n+1}` where its end would be unclear.

    `following` is the text after the run, of which two characters count. Signs that mean the same on the line, such
    as a dagger or the ending of 1st, get no mark.
    """
    run = text.strip()
    if re.fullmatch(r"[*†‡§¶®™©℠°]*|\[[^\]]*\]", run) or (is_raised and run in ORDINAL_ENDINGS):
        return text
    before, _, after = text.partition(run)
    following = (after + following)[:2]
    is_number = re.fullmatch(r"[-−+]?\d+", run) and not re.match(r"[.,'’]?\d", following)
    is_word = run.isalpha() and not following[:1].isalnum()
    mark = "^" if is_raised else "_"
    return f"{before}{mark}{run}{after}" if is_number or is_word else f"{before}{mark}{{{run}}}{after}"


def page_in_prompt(page: Page, previous: Page | None, name: str | None) -> list[str | Figure]:
    """A page's content, after the lines that say where it is from."""
    opening = "\n\n" if previous else ""
    is_lone_image = not (page.number or page.markdown) and any(figure.whole_page for figure in page.figures)
    if name and not previous and not is_lone_image:
        opening += f"[File: {name}]\n"
    if page.attachment and page.attachment != (previous.attachment if previous else None):
        opening += f"[Attachment: {page.attachment}]\n"
    if page.number:
        opening += f"[Page {page.number}]\n"
    parts: list[str | Figure] = [opening] if opening else []
    content = list(page.content)
    if PICTURE_LEFT_OUT in page.notices:
        content.append(UNSEEN_PICTURE)
    for index, part in enumerate(content):
        if index:
            parts.append("\n\n")
        parts.append(part)
    return parts


def notices_of(name: str | None, pages: Iterable[Page]) -> list[str]:
    """Gives each notice once, with the file and the pages that it is about."""
    numbers_by_notice: dict[tuple[str | None, str], list[int]] = {}
    for page in pages:
        for text in page.notices:
            numbers = numbers_by_notice.setdefault((page.attachment, text), [])
            if page.number:
                numbers.append(page.number)
    attachments_by_notice: dict[tuple[bool, str], list[str]] = {}
    for (attachment, text), numbers in numbers_by_notice.items():
        word = "page" if len(set(numbers)) == 1 else "pages"
        ending = f", {word} {written_ranges(numbers)}: {text}" if numbers else f": {text}"
        attachments_by_notice.setdefault((bool(attachment), ending), []).append(attachment or "")
    notices = []
    for (is_attached, ending), attachments in attachments_by_notice.items():
        word = "attachment" if len(attachments) == 1 else "attachments"
        place = f", {word} {listed(attachments)}" if is_attached else ""
        notices.append(f"{name or 'The file'}{place}{ending}")
    return notices


@dataclass(frozen=True)
class ReadOptions:
    """How a file is to be read."""

    name: str | None
    pages: str | None = None  # ranges, such as 1-3,7
    mode: Mode = "auto"
    encoding: str | None = None
    pixels: tuple[int, int] | None = None  # the least and the most for a figure; None measures them, and draws none
    depth: int = 0  # of mails and archives within each other
    places: bool = False  # whether pages get their anchors
    attachment: str | None = None  # the only inner file to read, by its `Page.attachment`; "" is a mail's own body

    @property
    def subject(self) -> str:
        """The file, for the start of an error's message."""
        return self.name or "The file"


# Each format opens a file as a series of these, so that only the pages that are wanted cost anything.
LazyPage = Callable[[], Page]


@dataclass(frozen=True)
class InnerFile:
    """A file within a mail or an archive."""

    name: str
    read: Callable[[], bytes]
    encoding: str | None = None  # if the mail declares one


Entry = LazyPage | InnerFile  # what a container holds: the bodies of mails, and files


def unpaged(pages: Iterable[LazyPage], reading: ReadOptions) -> Iterator[LazyPage]:
    """Says so if page ranges or rendered pages were asked of a format that has none."""
    notices = []
    if reading.pages:
        notices.append("It has no fixed pages, so all of it is read.")
    if reading.mode == "pictures":
        notices.append("It has no fixed pages to picture, so its text is given.")

    def with_notices(first: LazyPage) -> Page:
        page = first()
        return replace(page, notices=[*notices, *page.notices])

    for index, page in enumerate(pages):
        yield page if index else partial(with_notices, page)


def split_pages(given: str) -> tuple[str, str | None]:
    """Splits contract.pdf#1-3 into its path and its ranges, unless a file has that very name."""
    match = re.fullmatch(r"(.+)#([\d, \u2013-]+)", given)
    if not match or os.path.exists(given):  # noqa: PTH110  (pathlib raises for a name that is too long)
        return given, None
    return match[1], match[2]


def page_numbers(ranges: str | None, count: int, name: str) -> list[int]:
    """The pages that ranges name, from 1, in their order and each once. A range may end past the last page."""
    if not ranges:
        return list(range(1, count + 1))
    parts = ranges.replace("\u2013", "-").split(",", MAX_RANGES)
    numbers: dict[int, None] = {}
    for part in parts:
        chosen = _range(part, count)
        if not chosen:
            raise RequestError(
                f"{name} has {count} pages, so {part!r:.40} is no range of them. Write ranges as 1-3,7,10-."
            )
        numbers.update(dict.fromkeys(chosen))
    return list(numbers)


def _range(text: str, count: int) -> range | None:
    match = re.fullmatch(r"(\d{1,9})(?: *(-) *(\d{0,9}))?", text.strip())
    if not match:
        return None
    first = int(match[1])
    last = min(int(match[3] or count), count) if match[2] else first
    return range(first, last + 1) if 1 <= first <= last <= count else None


def written_ranges(numbers: Iterable[int]) -> str:
    """Writes page numbers as ranges."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
