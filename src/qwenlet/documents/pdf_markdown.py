"""Writes a PDF page's text as Markdown, and notes where each word of it stands."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from operator import attrgetter

from qwenlet.documents.pages import marked_script
from qwenlet.documents.pdf_direction import in_reading_order
from qwenlet.documents.pdf_geometry import Box
from qwenlet.documents.pdf_layout import Block
from qwenlet.documents.pdf_phrases import BULLET, MARKER, Line, Phrase
from qwenlet.documents.pdf_side_by_side import PROSE_CHARACTERS
from qwenlet.documents.pdf_signs import is_sign_with_number
from qwenlet.documents.pdf_tables import Cell, Table
from qwenlet.documents.pdf_words import Word

HEADING_SIZES = {"# ": 1.45, "## ": 1.15}  # the least, as a multiple of the text's size
MOST_HEADING_CHARACTERS = 120
_UNSPACED = re.compile("[\u3000-\u9fff\uff00-\uffef]+")
_AMOUNT = re.compile(r"\d[.,]\d\d\b(?![./])|[$€£¥₹%]|:\s*\S*\d")


class MarkdownWriter:
    """Collects a page's Markdown. With `places`, `spans` has the start, the end and the box of each word."""

    def __init__(self, places: bool) -> None:
        self.spans: list[tuple[int, int, Box]] = []
        self._places = places
        self._pieces: list[str] = []
        self._length = 0
        self._baseline = 0.0  # of the last word
        self._is_right_to_left = False
        self._vocabulary: set[str] = set()

    @property
    def markdown(self) -> str:
        return "".join(self._pieces)

    def write(self, text: str) -> None:
        self._pieces.append(text)
        self._length += len(text)

    def begin_block(self) -> None:
        if self._length:
            self.write("\n\n")

    def write_at(self, text: str, box: Box) -> None:
        """Writes words that share a box, as those of a form field do."""
        if self._places:
            self.spans += [(self._length + m.start(), self._length + m.end(), box) for m in re.finditer(r"\S+", text)]
        self.write(text)

    def write_as_drawn(self, words: list[Word]) -> None:
        """Writes words in the order of the file, with no regard to the layout."""
        for before, word in zip([None, *words], words):
            if before and abs(word.baseline - before.baseline) > word.size / 2:
                self.write("\n")
            elif before and word.follows_space:
                self.write(" ")
            self._write_word(word.text, [word])

    def write_blocks(self, blocks: list[Block], is_right_to_left: bool) -> None:
        self._is_right_to_left = is_right_to_left
        lines = [line for block in blocks if not isinstance(block, Table) for line in block]
        if any(line[-1].text.endswith("-") for line in lines):
            self._vocabulary = set(re.findall(r"[\w-]+", " ".join(p.text for line in lines for p in line).lower()))
        text_size = _text_size(blocks)
        is_bold_rare = sum(line[0].is_bold for line in lines) < max(0.6 * len(lines), 4)
        for block in blocks:
            if isinstance(block, Table):
                self.begin_block()
                self._write_table(block)
                continue
            for paragraph in _paragraphs(block):
                self.begin_block()
                is_last = block is blocks[-1] and paragraph[-1] is block[-1] and self._length > 0
                self._write_paragraph(paragraph, "" if is_last else _heading_mark(paragraph, text_size, is_bold_rare))

    def _write_table(self, table: Table) -> None:
        """A table without a head gets an empty one, so that its first row is not taken for it."""
        head = table.carried_head or ([] if table.num_head_rows else [[[] for _ in table.columns]])
        for number, row in enumerate([*head, *table.rows]):
            num_spans = len(self.spans)
            self.write("\n|" if number else "|")
            for cell in row:
                self._write_cell(cell)
                self.write("|")
            if number < len(head):  # it stands on another page
                del self.spans[num_spans:]
            if number == 0:
                self.write("\n|" + "---|" * len(row))

    def _write_cell(self, cell: Cell) -> None:
        for before, phrase in zip([None, *cell], cell):
            if before and before.text[-1].isdigit() and phrase.text[0].isdigit():
                self.write("<br>")  # a space might be taken for one within a number
            elif before and not is_sign_with_number(before, phrase):
                self.write(_between(before, phrase))
            self._write_words(self._ordered(phrase), is_in_table=True)

    def _write_paragraph(self, lines: list[Line], heading_mark: str) -> None:
        self.write(heading_mark)
        right = max(line[-1].right for line in lines)
        is_prose = sum(_wraps(*pair, right) and _begins_small(pair[1]) for pair in pairwise(lines)) > 1
        is_new_line = not heading_mark
        for line, following in zip(lines, [*lines[1:], None]):
            wraps = bool(following and heading_mark)
            if following and _wraps(line, following, right):
                wraps |= is_prose or (len(line[-1].text) > 2 * PROSE_CHARACTERS and _begins_small(following))
            ending = "" if not following else _between(line[-1], following[0]) if wraps else "\n"
            for before, phrase in zip([None, *line], line):
                words = self._ordered(phrase)
                if before:
                    self.write(" " if _is_only_space(before, phrase) else "   ")
                elif is_new_line and BULLET.fullmatch(words[0].text) and len(words) > 1:
                    self.write("- ")
                    words = words[1:]
                elif is_new_line and re.match(r"#+( |$)|[|>]", phrase.text):
                    self.write("\\")
                if wraps and following and phrase is line[-1] and self._is_one_word(words[-1].text, following[0].text):
                    words = [*words[:-1], replace(words[-1], text=words[-1].text[:-1])]
                self._write_words(words)
            self.write(ending)
            is_new_line = not wraps

    def _is_one_word(self, ending: str, following: str) -> bool:
        """Whether a hyphen only breaks a word at a line's end, going by the other words of the page."""
        if not re.search(r"[^\W\d]-$", ending):
            return False
        start = ending[:-1].lower()
        rest = re.split(r"\W", following)[0]
        if start + rest in self._vocabulary:
            return True
        is_compound = f"{start}-{rest}" in self._vocabulary or (len(start) > 3 and start in self._vocabulary)
        return rest.islower() and ending[-2].islower() and "-" not in start and not is_compound

    def _ordered(self, phrase: Phrase) -> list[Word]:
        return in_reading_order(phrase.words, self._is_right_to_left)

    def _write_words(self, words: list[Word], is_in_table: bool = False) -> None:
        runs = [list(run) for _, run in groupby(words, attrgetter("is_struck", "rise"))]
        for before, run, after in zip([None, *runs], runs, [*runs[1:], None]):
            first = run[0]
            if before and first.follows_space:
                self.write(" ")
            if first.is_struck and not (before and before[0].is_struck):
                self.write("~~")
            if first.rise or not self._places:
                text = _joined(run)
                if first.rise:
                    following = " " * after[0].follows_space + _joined(after) if after else ""
                    text = marked_script(text, first.rise > 0, following)
                self._write_word(text.replace("|", "\\|") if is_in_table else text, run)
            else:
                for word in run:
                    if word is not first and word.follows_space:
                        self.write(" ")
                    self._write_word(word.text.replace("|", "\\|") if is_in_table else word.text, [word])
            if first.is_struck and not (after and after[0].is_struck):
                self.write("~~")

    def _write_word(self, text: str, parts: Sequence[Word]) -> None:
        if self._places:
            start = self._length
            corners = [corner for part in parts for corner in part.box.corners]
            if (
                self.spans
                and self.spans[-1][1] == start
                and abs(parts[0].baseline - self._baseline) < parts[0].size / 10
            ):
                start, _, box = self.spans.pop()  # of the first part of this word
                corners += box.corners
            self._baseline = parts[0].baseline
            self.spans.append((start, self._length + len(text), Box.around(corners)))
        self.write(text)


def _joined(words: list[Word]) -> str:
    return "".join([f" {word.text}" if word.follows_space else word.text for word in words]).lstrip()


def _is_only_space(before: Phrase, phrase: Phrase) -> bool:
    """Whether a gap in a line is only a wide space: after a label, a list's marker or a sentence."""
    ends_sentence = before.text[-1] in ".!?" and phrase.left - before.right < 1.5 * phrase.size
    return before.text.endswith(":") or ends_sentence or bool(MARKER.fullmatch(before.text))


def _between(line: Phrase, following: Phrase) -> str:
    """What stands where a text wraps: a space, but not after a hyphen or in Chinese and Japanese."""
    is_unspaced = _UNSPACED.fullmatch(line.text[-1] + following.text[0]) or re.search(r"\w-$", line.text)
    return "" if is_unspaced else " "


def _begins_small(line: Line) -> bool:
    return line[0].text[0].isalpha() and not line[0].text[0].isupper()


def _text_size(blocks: list[Block]) -> float:
    """The size of a page's ordinary text. Small print in tables and notes does not make the rest headings."""
    lengths = Counter[float]()
    num_lines = Counter[float]()
    for block in blocks:
        for line in [cell for row in block.rows for cell in row] if isinstance(block, Table) else block:
            for phrase in line:
                lengths[round(phrase.size, 1)] += len(phrase.text)
            if line and not isinstance(block, Table) and not line[0].is_bold:
                num_lines[round(line[0].size, 1)] += 1
    commonest = [size for size, _ in lengths.most_common(1)]
    return max([*commonest, *(size for size, count in num_lines.items() if count > 2)], default=1)


def _paragraphs(lines: list[Line]) -> Iterator[list[Line]]:
    """Parts lines at white space, and where their style changes."""
    steps = [(below[0].baseline - above[0].baseline) / below[0].size for above, below in pairwise(lines)]
    usual = min(max(sorted(steps)[len(steps) // 4], 1.15), 2.1) if len(steps) > 3 else 1.4
    paragraph = lines[:1]
    for (above, line), step in zip(pairwise(lines), steps):
        is_restyled = abs(line[0].size - above[0].size) > 0.1 * line[0].size
        ends_bold = len(paragraph) <= 2 and above[0].is_bold and not line[0].is_bold and step > 1.35
        if step > 1.25 * usual or is_restyled or (ends_bold and len(above) == 1):
            yield paragraph
            paragraph = []
        paragraph.append(line)
    yield paragraph


def _wraps(line: Line, following: Line, right: float) -> bool:
    """Whether a line ends only because the next word had no room."""
    last = line[-1]
    first = following[0]
    if len(last.text) < PROSE_CHARACTERS or len(following) > 1 or (last.text[-1].isdigit() and first.text[0].isdigit()):
        return False
    if MARKER.fullmatch(first.text.split()[0]) or (last.text[-1] in ".:;!?" and not first.text[0].islower()):
        return False
    is_full = last.right + first.words[0].right - first.words[0].left + 2 * last.size > right
    return is_full and not first.is_number


def _heading_mark(lines: list[Line], text_size: float, is_bold_rare: bool) -> str:
    """A heading is short, larger or bolder than the text, and neither a sentence nor a label with its value."""
    phrases = [phrase for line in lines for phrase in line]
    if len(lines) > 2 or any(
        len(line) > 1 + bool(MARKER.fullmatch(line[0].text) or line[0].is_number) for line in lines
    ):
        return ""
    text = " ".join(phrase.text for phrase in phrases)
    is_sentence = text[-1] in ",;:" or (text[-1] == "." and len(text.split()) > 4)
    if (
        len(text) > MOST_HEADING_CHARACTERS
        or sum(map(str.isalpha, text)) < max(2, sum(map(str.isdigit, text)) / 2)
        or is_sentence
        or BULLET.match(text)
    ):
        return ""
    if _AMOUNT.search(text, len(text.split()[0])) or phrases[-1].is_number:
        return ""
    size = phrases[-1].size / text_size
    is_short = len(lines) == 1 and len(text) < MOST_HEADING_CHARACTERS / 2 and not re.fullmatch(r"\S*\d\S*", text)
    is_bold = is_bold_rare and is_short and size > 0.97 and all(phrase.is_bold for phrase in phrases)
    return next((mark for mark, least in HEADING_SIZES.items() if size >= least), "### " if is_bold else "")
