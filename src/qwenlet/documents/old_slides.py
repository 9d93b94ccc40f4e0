"""The text of PowerPoint's files from before 2007 (MS-PPT), slide by slide.

anydoc runs their slides together, and tells nothing of what is hidden or raised.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import olefile

from qwenlet.documents.seen.looks import Look, RunMarker, Script, as_plain_text

# The types of records.
NOTES_ATOM = 0x03F1
SLIDE_ENTRY = 0x03F3
SHOW_SETTINGS = 0x03F9
DRAWING = 0x040C
OUTLINE_REFERENCE = 0x0F9E
TEXT_HEADER = 0x0F9F
WIDE_TEXT = 0x0FA0
TEXT_STYLES = 0x0FA1
NARROW_TEXT = 0x0FA8
SLIDE_LIST = 0x0FF0
USER_EDIT = 0x0FF5
DRAWING_CONTAINER = 0xF002
SHAPE_GROUP = 0xF003
SHAPE = 0xF004
TEXT_BOX = 0xF00D
CONTAINERS = (DRAWING, DRAWING_CONTAINER, SHAPE_GROUP, SHAPE, TEXT_BOX)
SHAPE_OPTIONS = (0xF00B, 0xF122)

SLIDES = 0  # the instances of a list
NOTES = 2
TITLES = (0, 6)  # the kinds of text
BODIES = (1, 7, 8)
HIDDEN_SLIDE = 0x4
GROUP_FLAGS = 0x03BF
HIDDEN_SHAPE = 0x20002  # the flag, and the one that says that it is set
ENCRYPTED = 0xF3D1C4DF
# The fields of a run's formatting, in order: the bits that say that each is there, and its bytes.
TAB_STOPS = 0x100000
PARAGRAPH_FIELDS = [(0xF, 2), (0x80, 2), (0x10, 2), (0x40, 2), (0x20, 4), (0x800, 2), (0x1000, 2), (0x2000, 2)]
PARAGRAPH_FIELDS += [(0x4000, 2), (0x100, 2), (0x400, 2), (0x8000, 2), (TAB_STOPS, 2), (0x10000, 2), (0xE0000, 2)]
PARAGRAPH_FIELDS += [(0x200000, 2)]
SIZE = 0x20000
POSITION = 0x80000
CHARACTER_FIELDS = [(0xFFFF, 2), (0x10000, 2), (0x200000, 2), (0x400000, 2), (0x800000, 2), (SIZE, 2), (0x40000, 4)]
CHARACTER_FIELDS += [(POSITION, 2)]


class _Record(NamedTuple):
    kind: int
    instance: int
    body: memoryview


@dataclass
class _Text:
    kind: int
    characters: str = ""  # with a surrogate for each half of a wide one, since runs count those
    styles: bytes = b""


@dataclass
class _Entry:
    """A slide or its notes, as the document lists them."""

    id: int
    body: memoryview
    outline: list[_Text] = field(default_factory=list)  # its placeholders' texts, if they are not within it


@dataclass(frozen=True)
class OldSlide:
    """A slide that is not hidden."""

    markdown: str
    marker: RunMarker


def old_slides(data: bytes) -> list[OldSlide | None] | None:
    """Each slide, or None for a hidden one. None in place of all if the file's directory cannot be followed."""
    try:
        ole = olefile.OleFileIO(io.BytesIO(data))
        token, latest_edit = struct.unpack_from("<II", ole.openstream("Current User").read(), 12)
        if token == ENCRYPTED:
            return None
        document, objects = _objects(memoryview(ole.openstream("PowerPoint Document").read()), latest_edit)
        lists = {record.instance: record.body for record in _records(document) if record.kind == SLIDE_LIST}
        notes = {_slide_id_of(entry): entry for entry in _entries(lists.get(NOTES, memoryview(b"")), objects)}
        return [_slide(entry, notes) for entry in _entries(lists[SLIDES], objects)] or None
    except (OSError, LookupError, ValueError, struct.error, RecursionError):
        return None


def _records(data: memoryview) -> Iterator[_Record]:
    while len(data) >= 8:
        version_and_instance, kind, size = struct.unpack_from("<HHI", data)
        yield _Record(kind, version_and_instance >> 4, data[8 : 8 + size])
        data = data[8 + size :]


def _record_at(stream: memoryview, offset: int) -> _Record:
    for record in _records(stream[offset:]):
        return record
    raise ValueError("a record is missing")


def _objects(stream: memoryview, latest_edit_at: int) -> tuple[memoryview, dict[int, memoryview]]:
    """The document, and the latest version of each object by its id."""
    offsets: dict[int, int] = {}
    document_ids = {}
    edit_at = latest_edit_at
    while edit_at and edit_at not in document_ids:
        edit = _record_at(stream, edit_at)
        if edit.kind != USER_EDIT:
            raise ValueError("the list of edits is broken")
        previous, directory_at, document_ids[edit_at] = struct.unpack_from("<III", edit.body, 8)
        directory = _record_at(stream, directory_at).body
        while directory:
            (head,) = struct.unpack_from("<I", directory)
            for key, offset in enumerate(struct.unpack_from(f"<{head >> 20}I", directory, 4), head & 0xFFFFF):
                offsets.setdefault(key, offset)
            directory = directory[4 + 4 * (head >> 20) :]
        edit_at = previous
    objects = {key: _record_at(stream, offset).body for key, offset in offsets.items() if offset + 8 <= len(stream)}
    return objects[document_ids[latest_edit_at]], objects


def _entries(listing: memoryview, objects: dict[int, memoryview]) -> list[_Entry]:
    entries = []
    for record in _records(listing):
        if record.kind == SLIDE_ENTRY:
            key, slide_id = struct.unpack_from("<I8xI", record.body)
            entries.append(_Entry(slide_id, objects.get(key, memoryview(b""))))
        elif entries:
            _add_text(record, entries[-1].outline)
    return entries


def _slide_id_of(notes: _Entry) -> int:
    atoms = (record.body for record in _records(notes.body) if record.kind == NOTES_ATOM)
    return int.from_bytes(next(atoms, b"")[:4], "little")


def _add_text(record: _Record, texts: list[_Text]) -> None:
    if record.kind == TEXT_HEADER:
        texts.append(_Text(record.body[0]))
    elif texts and record.kind == NARROW_TEXT:
        texts[-1].characters = bytes(record.body).decode("latin-1")
    elif texts and record.kind == WIDE_TEXT:
        texts[-1].characters = "".join(chr(code) for (code,) in struct.iter_unpack("<H", record.body))
    elif texts and record.kind == TEXT_STYLES:
        texts[-1].styles = bytes(record.body)


def _slide(entry: _Entry, notes: dict[int, _Entry]) -> OldSlide | None:
    own = {record.kind: record.body for record in _records(entry.body)}
    if SHOW_SETTINGS in own and struct.unpack_from("<H", own[SHOW_SETTINGS], 10)[0] & HIDDEN_SLIDE:
        return None
    marker = RunMarker()
    sections = _sections(entry, marker)
    if entry.id in notes:
        lines = "\n".join(_sections(notes[entry.id], marker)).splitlines()
        sections.append("\n".join(f"> {line}" for line in lines))
    return OldSlide("\n\n".join(filter(None, sections)), marker)


def _sections(entry: _Entry, marker: RunMarker) -> list[str]:
    outline = dict(enumerate(entry.outline))
    texts = list(_texts(entry.body, outline, False))
    for text, is_hidden in texts:
        if is_hidden:
            marker.leave_out(text.characters)
    shown = [*outline.values(), *(text for text, is_hidden in texts if not is_hidden)]
    return [markdown for text in shown if (markdown := _markdown(text, marker))]


def _texts(container: memoryview, outline: dict[int, _Text], is_hidden: bool) -> Iterator[tuple[_Text, bool]]:
    """Yields the texts of shapes, each with whether it is hidden. Those of the outline are taken out of it."""
    own: list[_Text] = []
    for record in _records(container):
        _add_text(record, own)
        if record.kind == OUTLINE_REFERENCE and record.body[0] in outline:
            own.append(outline.pop(record.body[0]))
        elif record.kind in CONTAINERS:
            shape = _record_at(record.body, 0).body if record.kind == SHAPE_GROUP else record.body
            yield from _texts(record.body, outline, is_hidden or _is_hidden(shape))
    yield from ((text, is_hidden) for text in own)


def _is_hidden(shape: memoryview) -> bool:
    tables = (record.body[: 6 * record.instance] for record in _records(shape) if record.kind in SHAPE_OPTIONS)
    options = (option for table in tables for option in struct.iter_unpack("<HI", table))
    return any(key == GROUP_FLAGS and value & HIDDEN_SHAPE == HIDDEN_SHAPE for key, value in options)


def _markdown(text: _Text, marker: RunMarker) -> str:
    if text.characters == "*":  # stands for a field, such as the slide's number
        return ""
    styles = io.BytesIO(text.styles)
    length = len(text.characters)
    paragraphs = list(_runs(styles, length, "<IHI", PARAGRAPH_FIELDS))
    runs = list(_runs(styles, length, "<II", CHARACTER_FIELDS))
    lines = []
    start = 0
    for characters in text.characters.split("\r"):
        end = start + len(characters)
        pieces = (
            marker.shown(text.characters[max(start, run.start) : min(end, run.end)], _look(run.fields))
            for run in runs
            if run.start < end and start < run.end
        )
        line = "".join(pieces).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        if line := line.replace("\v", " " if text.kind in TITLES else "\n").strip():
            paragraph = next(run for run in paragraphs if start < run.end)
            lines.append(_line_start(text.kind, paragraph) + as_plain_text(line))
        start = end + 1
    return f"## {' '.join(lines)}" if text.kind in TITLES and lines else "\n".join(lines)


class _Run(NamedTuple):
    start: int
    end: int
    level: int
    mask: int
    fields: dict[int, int]


def _runs(styles: io.BytesIO, length: int, layout: str, fields: list[tuple[int, int]]) -> Iterator[_Run]:
    """Reads the runs of one kind, which cover the text and the mark at its end."""
    start = 0
    while start <= length and len(head := styles.read(struct.calcsize(layout))) == struct.calcsize(layout):
        count, *levels, mask = struct.unpack(layout, head)
        values = {}
        for bits, size in fields:
            if mask & bits:
                values[bits] = int.from_bytes(styles.read(size), "little", signed=True)
                styles.read(4 * max(values[bits], 0) if bits == TAB_STOPS else 0)
        yield _Run(start, start + count, min(sum(levels), 4), mask, values)
        start += count
    yield _Run(start, length + 1, 0, 0, {})


def _look(fields: dict[int, int]) -> Look:
    position = fields.get(POSITION, 0)
    script: Script | None = "raised" if position > 0 else "lowered" if position else None
    return Look(points=fields.get(SIZE) or None, script=script)


def _line_start(kind: int, paragraph: _Run) -> str:
    has_bullet = bool(paragraph.fields[0xF] & 1) if paragraph.mask & 1 else kind in BODIES
    return "  " * paragraph.level + "- " if has_bullet and kind not in TITLES else ""
