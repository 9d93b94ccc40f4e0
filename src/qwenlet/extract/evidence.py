"""Looks up each value that a model gave in the window that it read, and merges what the windows give."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from qwenlet.documents.pages import PageBox
from qwenlet.extract.lines import Lines
from qwenlet.extract.windows import Window
from qwenlet.jobs.typed import kind_of_field
from qwenlet.quotes import QuotedText, Span
from qwenlet.schema.shapes import Field
from qwenlet.tables.printed import Kind, Printed, find_printed, is_nothing, only_printed, same_printed

Status = Literal["found", "seen", "inferred", "absent", "doubtful", "corrected"]

TRUST: list[Status] = ["absent", "doubtful", "inferred", "seen", "found"]  # the least first
FEWEST_SUMMARY_WORDS = 8  # a shorter text that is not in the document is taken to be made up
SUMMARY = re.compile(r"summar|abstract|reason|explan|explain|overview|topic|purpose", re.IGNORECASE)
LABEL_CHARACTERS = 40  # before a value, in which its label is looked for


@dataclass(frozen=True)
class Evidence:
    """Why a value can be believed, or not. docs/extract.md explains each status."""

    status: Status
    quote: str | None = None
    page: int | None = None
    box: PageBox | None = None


@dataclass(frozen=True)
class Reading:
    """One value as the document or the model writes it, before any date or number is parsed."""

    text: Any
    evidence: Evidence
    problem: str | None = None  # a clause
    is_labelled: bool = False  # its field's name stands just before it

    def doubted(self, problem: str) -> "Reading":
        """Returns the same, as doubtful."""
        return replace(self, evidence=replace(self.evidence, status="doubtful"), problem=self.problem or problem)


ABSENT = Reading(None, Evidence("absent"))

Readings = Any  # a Reading, or a dict or a list of Readings, in the shape of the schema


def leaves(readings: Readings, path: str = "") -> Iterator[tuple[str, Reading]]:
    """Yields each reading with its path, such as `lines[2].amount`."""
    if isinstance(readings, Reading):
        yield path, readings
    elif isinstance(readings, dict):
        for name, inner in readings.items():
            yield from leaves(inner, f"{path}.{name}" if path else name)
    else:
        for index, inner in enumerate(readings):
            yield from leaves(inner, f"{path}[{index}]")


@dataclass(frozen=True)
class Entry:
    """One item of a list."""

    readings: Readings
    line: int | None  # that has the most of its values
    places: dict[str, int]  # where each of its fields was found

    @property
    def is_sound(self) -> bool:
        """Whether none of its values is in doubt."""
        return not any(reading.problem for _, reading in leaves(self.readings))


class WindowReader:
    """Finds values in one window."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._quoted = QuotedText(window.text)
        self._lines = Lines(window.text, window.table_head)
        self._printed = cache(lambda kind: find_printed(window.text, kind))

    def read(self, value: Any, field: Field, name: str = "", line: int | None = None) -> Readings:
        """Returns the readings for a model's value. Within a list's item, those nearest to its `line` are taken."""
        if field.members:
            given = value if isinstance(value, dict) else {}
            return {key: self.read(given.get(key), inner, key, line) for key, inner in field.members.items()}
        if field.item:
            return [entry.readings for entry in self._list(value if isinstance(value, list) else [], field, name)]
        if value is None or (is_nothing(value) and value not in field.values):
            return ABSENT
        spans = self._spans(value, field)
        if not spans:
            return self._unquoted(value, field, name)
        if line is None:
            start, end = next((span for span in spans if self._is_labelled(span, name)), spans[0])
        else:
            start, end = self._nearest(spans, line)
        place = self._window.place(start, end)
        quote = self._window.text[start:end]
        if is_judged(field):
            return Reading(value, Evidence("inferred", quote, place.page, place.box))
        evidence = Evidence("found", quote, place.page, place.box)
        return Reading(" ".join(quote.split()), evidence, is_labelled=self._is_labelled((start, end), name))

    def _unquoted(self, value: Any, field: Field, name: str) -> Reading:
        pictured = self._window.pictured
        text = str(value)
        is_summary = SUMMARY.search(f"{name} {field.description}") or len(text.split()) >= FEWEST_SUMMARY_WORDS
        if is_judged(field) or (is_summary and not kind_of_field(field) and not self._has_new_digits(text)):
            return Reading(value, Evidence("inferred"))
        if pictured:
            return Reading(value, Evidence("seen", page=pictured[0].page.number if len(pictured) == 1 else None))
        return Reading(value, Evidence("doubtful"), f"{text!r:.80} is not in the document")

    def _has_new_digits(self, text: str) -> bool:
        return not set(re.findall(r"\d+", text)) <= set(re.findall(r"\d+", self._window.text))

    def _spans(self, value: Any, field: Field) -> list[Span]:
        if value is None or isinstance(value, bool | dict | list) or field.is_scale or is_nothing(value):
            return []
        kind: Kind | None = kind_of_field(field)
        if not kind:
            return self._quoted.find(str(value))
        printed: list[Printed] = same_printed(str(value), kind, self._printed("date" if kind == "date" else "number"))
        return [(one.start, one.end) for one in printed]

    def _list(self, values: list[Any], field: Field, name: str) -> list[Entry]:
        assert field.item
        return self._entries(values, field.item, name)

    def _entries(self, values: list[Any], field: Field, name: str, last_line: int = -1) -> list[Entry]:
        """Gives each item the line that has the most of its values. One that only repeats an earlier one is dropped."""
        entries = []
        taken = Counter[tuple[int, str]]()
        for value in values:
            given = value if isinstance(value, dict) else {}
            parts = {key: self._spans(given.get(key), inner) for key, inner in field.members.items()}
            per_line = [Counter(map(self._line_of, spans)) for spans in parts.values() or [self._spans(value, field)]]
            scores = Counter(line for counts in per_line for line in counts)
            same = repr(value)
            best = [line for line, score in scores.items() if score == max(scores.values())]
            room = {line: 1 if parts else per_line[0][line] for line in best}
            free = [line for line in best if taken[line, same] < room[line]]
            if (best and not free) or (not best and taken[-1, same]):
                continue
            line = min(free, key=lambda line: (line <= last_line, abs(line - last_line)), default=-1)
            taken[line, same] += 1
            last_line = line if free else last_line
            item = self.read(value, field, name, max(last_line, 0))
            places = {key: self._nearest(spans, last_line)[0] for key, spans in parts.items() if spans}
            if any(reading is not ABSENT for _, reading in leaves(item)):
                entries.append(Entry(item, line if free else None, places))
        return entries

    def _nearest(self, spans: list[Span], line: int) -> Span:
        return min(spans, key=lambda span: abs(self._line_of(span) - line - 0.25))

    def _line_of(self, span: Span) -> int:
        return self._lines.at(span[0])

    def _is_labelled(self, span: Span, name: str) -> bool:
        before = self._window.text[max(span[0] - LABEL_CHARACTERS, 0) : span[0]].casefold()
        return any(word in before for word in re.findall(r"[^\W\d_]{3,}", name.casefold()))


def is_judged(field: Field) -> bool:
    return bool(field.values) or field.is_scale or field.is_bool


def is_same(one: Reading, other: Reading, field: Field) -> bool:
    """Whether two readings give the same value, however each is written."""
    kind = kind_of_field(field)
    printed = only_printed(str(other.text), kind) if kind else None
    if kind and printed:
        return bool(same_printed(str(one.text), kind, [printed]))
    return str(one.text).casefold() == str(other.text).casefold()


def merged(earlier: Readings, later: Readings, field: Field) -> Readings:
    """Returns what two windows give together. Lists are joined, and two values that are as good conflict."""
    if field.members:
        return {name: merged(earlier[name], later[name], inner) for name, inner in field.members.items()}
    if field.item:
        return earlier + later if field.item.members else earlier + _not_among(later, earlier, field.item)
    ranks = [TRUST.index("found" if _conflicts(one) else one.evidence.status) for one in (earlier, later)]
    if ranks[0] != ranks[1]:
        return earlier if ranks[0] > ranks[1] else later
    is_prose = earlier.evidence.status == "inferred" and not is_judged(field)
    if is_prose or is_same(earlier, later, field):
        return earlier
    where = f" on page {later.evidence.page}" if later.evidence.page else ""
    return earlier.doubted(f"{earlier.text!r:.80} conflicts with {later.text!r:.80}{where}")


def _conflicts(reading: Reading) -> bool:
    return reading.evidence.status == "doubtful" and reading.evidence.quote is not None


def _not_among(later: list[Readings], earlier: list[Readings], field: Field) -> list[Readings]:
    """Returns the items of a plain list that are new. Amounts and dates may well come again."""
    if kind_of_field(field) or field.item:
        return later
    known = {str(reading.text).casefold() for reading in earlier}
    return [reading for reading in later if str(reading.text).casefold() not in known]
