"""Catches the lines of a list that a model has skipped or mixed up, and asks it for those alone."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qwenlet.extract.evidence import ABSENT, Entry, Evidence, Reading, WindowReader, is_judged, leaves
from qwenlet.extract.lines import Lines, Shape
from qwenlet.extract.windows import Window
from qwenlet.quotes import Span
from qwenlet.schema.shapes import Field

MOST_LINES_AGAIN = 6  # of a list, that the model is shown at once for a second look

LookAgain = Callable[[Window, str], list[Any]]  # gives the model's items of the named list, for a few lines


class ListShapes:
    """What the lines of each list look like in one document, so that a window whose list comes back empty is caught."""

    def __init__(self) -> None:
        self._listed = defaultdict[str, set[Shape]](set)
        self._passed_over = defaultdict[str, set[Shape]](set)

    @property
    def were_learned_late(self) -> bool:
        """Whether a window gave no items for lines like those that a later window listed."""
        return any(shapes & self._listed[name] for name, shapes in self._passed_over.items())

    def learn(self, name: str, shapes: set[Shape]) -> None:
        self._listed[name] |= shapes

    def missed(self, name: str, lines: Lines) -> set[int]:
        """Returns the lines of a window with no items that look like those which other windows listed."""
        rows = lines.rows()
        self._passed_over[name] |= rows.keys() - self._listed[name]
        return {line for shape in rows.keys() & self._listed[name] for line in rows[shape]}


class SecondLookReader(WindowReader):
    """Finds values in one window, and holds each list of objects against the lines that it was copied from."""

    def __init__(
        self, window: Window, fields: Field, look_again: LookAgain, shapes: ListShapes, is_selective: bool
    ) -> None:
        """`is_selective` says that the user may have asked for only some of a list's lines."""
        super().__init__(window)
        self.num_lasting_problems = 0  # of the lines that have had their second look
        self._fields = fields
        self._look_again = look_again
        self._shapes = shapes
        self._is_selective = is_selective

    def _list(self, values: list[Any], field: Field, name: str) -> list[Entry]:
        """A line that is left out twice gives a blank item, which is doubtful."""
        entries = super()._list(values, field, name)
        item = field.item
        if not (item and item.members and self._fields.members.get(name) is field):
            return entries
        is_selective = bool(self._is_selective or field.description)
        if _is_line_by_line(entries, self._lines):
            listed = {entry.line for entry in entries if entry.line is not None}
            self._shapes.learn(name, self._lines.shapes_of(listed))
            entries = [self._audited(entry, item, listed) for entry in entries]
            faulty = {entry.line for entry in entries if entry.line is not None and not entry.is_sound}
            faulty.update(self._lines.left_out(listed))
        elif entries:
            return entries
        else:
            listed = faulty = self._shapes.missed(name, self._lines)
        for run in _runs(sorted(faulty)):
            again = self._again(run, item, name, listed)
            for line in run:
                earlier = [len(entry.places) for entry in entries if entry.line == line]
                if line in again and len(again[line].places) >= max(earlier, default=0):
                    entries = _with_entry(entries, again[line], line)
                elif not (earlier or is_selective):
                    entries = _with_entry(entries, self._blank(line, item), line)
        lasting = [entry.readings for entry in entries if entry.line in faulty]
        self.num_lasting_problems += sum(bool(reading.problem) for _, reading in leaves(lasting))
        return entries

    def _again(self, run: list[int], field: Field, name: str, listed: set[int]) -> dict[int | None, Entry]:
        """Returns by their lines the sound items that the model gives when it sees nothing else."""
        part = self._window.part(self._span_of(run[0])[0], self._span_of(run[-1])[1])
        entries = self._entries(self._look_again(part, name), field, name, run[0] - 1)
        audited = (self._audited(entry, field, listed) for entry in entries)
        return {entry.line: entry for entry in audited if entry.is_sound}

    def _audited(self, entry: Entry, field: Field, listed: set[int]) -> Entry:
        """Returns an item in which a value that is another line's is doubtful."""
        readings = dict(entry.readings)
        for key, place in entry.places.items():
            reading = readings[key]
            is_copied = not is_judged(field.members[key])
            if is_copied and entry.line is not None and self._lines.is_borrowed(place, entry.line, listed):
                readings[key] = reading.doubted(f"{reading.text!r:.80} stands in another line than the rest")
        return replace(entry, readings=readings)

    def _blank(self, line: int, field: Field) -> Entry:
        """Returns the item for a line that the model left out, whose values point to the line."""
        place = self._window.place(*self._span_of(line))
        quote = self._lines.texts[line]
        blank = Reading(None, Evidence("doubtful", quote, place.page, place.box))
        readings = self.read(None, field, line=line)
        first, *others = (key for key, reading in readings.items() if reading is ABSENT)
        readings |= dict.fromkeys(others, blank) | {first: blank.doubted(f"the model left out the line {quote!r:.80}")}
        return Entry(readings, line, {})

    def _span_of(self, line: int) -> Span:
        return self._lines.starts[line], self._lines.starts[line + 1] - 1


def _is_line_by_line(entries: list[Entry], lines: Lines) -> bool:
    """Whether most items have several of their values in one line, unlike those of a form."""
    in_line = [sum(lines.at(place) == entry.line for place in entry.places.values()) > 1 for entry in entries]
    return any(in_line) and 2 * sum(in_line) >= len(entries)


def _runs(lines: list[int]) -> list[list[int]]:
    """Returns the lines in short groups that follow each other."""
    runs: list[list[int]] = []
    for line in lines:
        if runs and runs[-1][-1] == line - 1 and len(runs[-1]) < MOST_LINES_AGAIN:
            runs[-1].append(line)
        else:
            runs.append([line])
    return runs


def _with_entry(entries: list[Entry], new: Entry, line: int) -> list[Entry]:
    """Returns the items with a new one in the place of those of its line."""
    others = [entry for entry in entries if entry.line != line]
    later = (index for index, entry in enumerate(others) if entry.line is not None and entry.line > line)
    index = next(later, len(others))
    return [*others[:index], new, *others[index:]]
