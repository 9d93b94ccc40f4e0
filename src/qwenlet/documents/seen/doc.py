"""Word's files from before 2007 (MS-DOC).

Such a file can only be changed in place. So invisible characters become optional hyphens, which are not read. And since
anydoc tells only bold, italic and struck text, and the first two are not given, raised text is made the only bold text
and lowered text the only italic.
"""

import io
import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import olefile

from qwenlet.documents.seen.looks import BLACK, WHITE, Color, Look, RunMarker, hex_color

PAGE_BYTES = 512
FIELD_PIECES = re.compile("[\x13-\x15]|[^\x13-\x15]+")  # a field's start, its result and its end, or text
NO_STYLE = 0xFFF
LEAST_SHIFT = 4  # half points; less is a nudge
# Where the file's header has the place and the size of each structure.
STYLES_AT = 0xA2
CHARACTER_PAGES_AT = 0xFA
PARAGRAPH_PAGES_AT = 0x102
PIECES_AT = 0x1A2
SHAPES_AT = 0x1DA
DRAWINGS_AT = 0x22A
# Properties (sprms) of characters.
DELETED = 0x0800
BOLD = 0x0835
ITALIC = 0x0836
STRUCK = 0x0837
HIDDEN = 0x083C
HIGHLIGHT = 0x2A0C
OLD_COLOR = 0x2A42
SCRIPT = 0x2A48
DOUBLY_STRUCK = 0x2A53
SHIFT = 0x4845
STYLE = 0x4A30
SIZE = 0x4A43
COLOR = 0x6870
SHADINGS = (0xCA71, 0x4866)  # the newer form, and the older
# And of paragraphs.
IN_TABLE = 0x2416
ROW_END = 0x2417
STORED_ELSEWHERE = 0x6646
CELL_SHADINGS = {0xD612: 10, 0xD616: 10, 0xD60C: 10, 0xD609: 2}  # with the bytes for each cell
PARAGRAPH_SHADINGS = (0xC64D, 0x442D)
OPERAND_BYTES = {0: 1, 1: 1, 2: 2, 3: 4, 4: 2, 5: 2, 7: 3}  # by a property's top three bits; the others say their size
TABLE_DEFINITION = 0xD608
OLD_COLOR_CODES = "auto 000000 0000FF 00FFFF 00FF00 FF00FF FF0000 FFFF00 FFFFFF 000080 008080 008000 800080 800000"
OLD_COLOR_CODES += " 808000 808080 C0C0C0"
OLD_COLORS = list(map(hex_color, OLD_COLOR_CODES.split()))

Properties = dict[int, bytes]


class _Run(NamedTuple):
    start: int  # in the stream's bytes
    end: int
    properties: Properties
    style: int = NO_STYLE


class _Style(NamedTuple):
    base: int
    properties: Properties  # of characters and of paragraphs


def as_seen(data: bytes, marker: RunMarker) -> bytes | None:
    """The changed copy, or None if the file's formatting cannot be followed."""
    copy = io.BytesIO(data)
    try:
        ole = olefile.OleFileIO(copy, write_mode=True)
        text = bytearray(ole.openstream("WordDocument").read())
        _, version, flags = struct.unpack_from("<HH6xH", text)
        if version < 0xC0 or flags & 0x104:  # before Word 97, encrypted, or saved as a list of changes
            return None
        table_name = "1Table" if flags & 0x200 else "0Table"
        table = bytearray(ole.openstream(table_name).read())
        _Editor(text, table).edit(marker)
        ole.write_stream("WordDocument", bytes(text))
        ole.write_stream(table_name, bytes(table))
    except (OSError, ValueError, IndexError, struct.error):
        return None
    return copy.getvalue()


class _Editor:
    """The two streams of a document."""

    def __init__(self, text: bytearray, table: bytearray) -> None:
        self._text = text
        self._table = table
        self._styles = dict(self._read_styles())
        has_fills = re.search(rb"\x81\x01(?!\xff\xff\xff)...\0", self._structure(DRAWINGS_AT), re.DOTALL)
        self._page = None if has_fills or self._structure(SHAPES_AT) else WHITE

    def _structure(self, at: int) -> memoryview:
        start, size = struct.unpack_from("<II", self._text, at)
        return memoryview(self._table)[start : start + size]

    def edit(self, marker: RunMarker) -> None:
        runs = sorted(self._character_runs(), key=lambda run: run.start)
        paragraphs = sorted(self._paragraph_runs(), key=lambda run: run.start)
        row_ends = [run for run in paragraphs if {ROW_END, STORED_ELSEWHERE} & run.properties.keys()]
        is_instruction = False  # of a field, such as an entry for the index, which is hidden and is no text
        for piece_start, piece_end, width in self._pieces():
            for run, start, end in _overlapping(runs, piece_start, piece_end):
                for paragraph, first, last in _overlapping(paragraphs, start, end):
                    look = self._look(run, paragraph, self._behind(paragraph, row_ends))
                    characters = self._text[first:last].decode("latin-1" if width == 1 else "utf-16-le", "replace")
                    for piece in FIELD_PIECES.findall(characters):
                        is_instruction = {"\x13": True, "\x14": False, "\x15": False}.get(piece, is_instruction)
                        if look.is_invisible and not is_instruction:
                            marker.leave_out(piece)
                    if look.is_invisible:
                        self._blank(range(first, last, width), look)

    def _blank(self, places: range, look: Look) -> None:
        """Overwrites some characters, but not those that end paragraphs and cells or make fields."""
        filler = 0x20 if look.gap else 0x1F
        for at in places:
            if int.from_bytes(self._text[at : at + places.step], "little") >= 0x20:
                self._text[at : at + places.step] = filler.to_bytes(places.step, "little")
                filler = 0x1F

    def _pieces(self) -> Iterator[tuple[int, int, int]]:
        """Where each piece of the text starts and ends, and the bytes of one of its characters."""
        pieces = self._structure(PIECES_AT)
        while pieces[0] == 1:
            pieces = pieces[3 + struct.unpack_from("<H", pieces, 1)[0] :]
        count = (struct.unpack_from("<I", pieces, 1)[0] - 4) // 12
        positions = struct.unpack_from(f"<{count + 1}I", pieces, 5)
        for index in range(count):
            (place,) = struct.unpack_from("<I", pieces, 5 + 4 * (count + 1) + 8 * index + 2)
            start, width = ((place & 0x3FFFFFFF) // 2, 1) if place & 0x40000000 else (place, 2)
            yield start, min(start + width * (positions[index + 1] - positions[index]), len(self._text)), width

    def _formatted(self, at: int, entry_bytes: int) -> Iterator[tuple[int, int, int]]:
        """The start and the end of each run in some pages of formatting, and where its properties are, or 0."""
        index = self._structure(at)
        count = (len(index) - 4) // 8
        for number in struct.unpack_from(f"<{count}I", index, 4 * (count + 1)):
            page = (number & 0x3FFFFF) * PAGE_BYTES
            num_runs = self._text[page + PAGE_BYTES - 1]
            edges = struct.unpack_from(f"<{num_runs + 1}I", self._text, page)
            for run in range(num_runs):
                offset = 2 * self._text[page + 4 * (num_runs + 1) + entry_bytes * run]
                yield edges[run], edges[run + 1], page + offset if offset else 0

    def _character_runs(self) -> Iterator[_Run]:
        found: dict[int, Properties] = {0: {}}
        for start, end, at in self._formatted(CHARACTER_PAGES_AT, 1):
            if at not in found:
                found[at] = _properties(self._text[at + 1 : at + 1 + self._text[at]])
                changed = _with_scripts_as_emphasis(found[at])
                self._text[at : at + 1 + len(changed)] = bytes([len(changed)]) + changed
            yield _Run(start, end, found[at])

    def _paragraph_runs(self) -> Iterator[_Run]:
        for start, end, at in self._formatted(PARAGRAPH_PAGES_AT, 13):
            first, size = (at + 1, 2 * self._text[at] - 1) if self._text[at] else (at + 2, 2 * self._text[at + 1])
            entry = self._text[first : first + size] if at else bytearray()
            yield _Run(start, end, _properties(entry[2:]), int.from_bytes(entry[:2], "little"))

    def _read_styles(self) -> Iterator[tuple[int, _Style]]:
        sheet = self._structure(STYLES_AT)
        header_bytes, count, fixed_bytes = struct.unpack_from("<HHH", sheet)
        at = 2 + header_bytes
        for number in range(count):
            (size,) = struct.unpack_from("<H", sheet, at)
            if size:
                yield number, _style(sheet[at + 2 : at + 2 + size], fixed_bytes)
            at += 2 + size + size % 2

    def _inherited(self, number: int) -> Properties:
        chain: dict[int, Properties] = {}
        while number in self._styles and number not in chain:
            chain[number] = self._styles[number].properties
            number = self._styles[number].base
        return {key: value for level in reversed(chain.values()) for key, value in level.items()}

    def _behind(self, paragraph: _Run, row_ends: list[_Run]) -> Color | None:
        """The page's colour, unless a paragraph is in a row of which some cell is shaded."""
        if not _number(paragraph.properties.get(IN_TABLE)):
            return self._page
        index = bisect_right(row_ends, paragraph.start, key=lambda run: run.end)
        if index == len(row_ends) or STORED_ELSEWHERE in row_ends[index].properties:
            return None
        for key, size in CELL_SHADINGS.items():
            cells = row_ends[index].properties.get(key, b"")[1:]
            if any(_shading(cells[at : at + size]) not in ([], [WHITE]) for at in range(0, len(cells), size)):
                return None
        return self._page

    def _look(self, run: _Run, paragraph: _Run, behind: Color | None) -> Look:
        styled = self._inherited(paragraph.style)
        if STYLE in run.properties:
            styled |= self._inherited(_number(run.properties[STYLE]))
        given = styled | paragraph.properties | run.properties
        # 0x80 is as the style has it, and 0x81 is the opposite.
        is_hidden = _number(styled.get(HIDDEN)) in (1, 0x81)
        own = _number(run.properties.get(HIDDEN, b"\x80"))
        is_hidden = is_hidden != (own == 0x81) if own >= 0x80 else bool(own)
        highlight = _old_color(_number(given.get(HIGHLIGHT)))
        own_grounds = [highlight] if highlight else _shading(_first(given, SHADINGS))
        ground = [behind, *_shading(_first(given, PARAGRAPH_SHADINGS)), *own_grounds][-1]
        latest = next(level for level in (run.properties, given) if level is given or {COLOR, OLD_COLOR} & set(level))
        color = _color(latest[COLOR]) if COLOR in latest else _old_color(_number(latest.get(OLD_COLOR)))
        is_deleted = _number(given.get(DELETED)) in (1, 0x81)
        points = _number(given.get(SIZE)) / 2 or None
        return Look(is_hidden or is_deleted, color or (BLACK if own_grounds else None), ground, points)


def _style(entry: memoryview, fixed_bytes: int) -> _Style:
    """Reads a style, and changes its characters' properties, which are the last that it has."""
    (kind_and_base,) = struct.unpack_from("<H", entry, 2)
    kind = kind_and_base & 0xF
    at = fixed_bytes + 4 + 2 * struct.unpack_from("<H", entry, fixed_bytes)[0]
    properties = {}
    if kind == 1:  # of paragraphs
        (size,) = struct.unpack_from("<H", entry, at)
        properties = _properties(entry[at + 4 : at + 2 + size])
        at += 2 + size + size % 2
    if kind in (1, 2) and at < len(entry):
        (size,) = struct.unpack_from("<H", entry, at)
        of_characters = _properties(entry[at + 2 : at + 2 + size])
        changed = _with_scripts_as_emphasis(of_characters)
        entry[at : at + 2 + len(changed)] = struct.pack("<H", len(changed)) + changed
        properties |= of_characters
    return _Style(kind_and_base >> 4, properties)


def _overlapping(runs: list[_Run], start: int, end: int) -> Iterator[tuple[_Run, int, int]]:
    for index in range(bisect_right(runs, start, key=lambda run: run.end), len(runs)):
        if runs[index].start >= end:
            return
        yield runs[index], max(start, runs[index].start), min(end, runs[index].end)


def _properties(data: bytearray | memoryview) -> Properties:
    properties = {}
    at = 0
    while at + 2 < len(data):
        key = _number(bytes(data[at : at + 2]))
        at += 2
        size = OPERAND_BYTES.get(key >> 13) or 1 + _number(bytes(data[at : at + (2 if key == TABLE_DEFINITION else 1)]))
        properties[key] = bytes(data[at : at + size])
        at += size
    return properties


def _with_scripts_as_emphasis(properties: Properties) -> bytes:
    """Writes properties again, in no more bytes."""
    kept = {key: value for key, value in properties.items() if key not in (BOLD, ITALIC, SCRIPT, SHIFT, DOUBLY_STRUCK)}
    shift = int.from_bytes(properties.get(SHIFT, b""), "little", signed=True)
    script = _number(properties.get(SCRIPT))
    if script == 1 or (not script and shift >= LEAST_SHIFT):
        kept[BOLD] = b"\1"
    elif script == 2 or shift <= -LEAST_SHIFT:
        kept[ITALIC] = b"\1"
    elif SCRIPT in properties:
        kept[BOLD] = b"\0"
    if _number(properties.get(DOUBLY_STRUCK)):
        kept[STRUCK] = b"\1"
    return b"".join(struct.pack("<H", key) + value for key, value in kept.items())


def _first(properties: Properties, keys: tuple[int, ...]) -> bytes:
    return next((properties[key] for key in keys if key in properties), b"")


def _shading(data: bytes) -> list[Color | None]:
    """The ground that a shading adds: none, a colour, or None for a pattern."""
    if len(data) >= 10:
        front, back, pattern = _color(data[-10:-6]), _color(data[-6:-2]), _number(data[-2:])
    else:
        packed = _number(data)
        front, back, pattern = _old_color(packed & 0x1F), _old_color(packed >> 5 & 0x1F), packed >> 10
    if pattern in (0, 0x3F, 0xFFFF):  # clear, or none at all
        return [back] if back and not pattern else []
    return [(front or BLACK) if pattern == 1 else None]


def _color(data: bytes) -> Color | None:
    red, green, blue, is_automatic = data
    return None if is_automatic else (red, green, blue)


def _old_color(index: int) -> Color | None:
    return OLD_COLORS[index] if index < len(OLD_COLORS) else None


def _number(data: bytes | None) -> int:
    return int.from_bytes(data or b"", "little")
