"""Goes through RTF's control words (RTF 1.9.1), for the look of its text and for the HTML that Outlook wraps in it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from qwenlet.documents.seen.looks import BLACK, WHITE, Color, Look, RunMarker, Script

_TOKEN = re.compile(rb"\\([a-zA-Z]+)(-?\d{1,10})? ?|\\'[\da-fA-F]{2}|\\.|[{}]|[\r\n]+|[^\\{}\r\n]+|\\", re.DOTALL)
# Groups whose text is not the document's. So is any that starts with \*, unless it is among the next.
NO_TEXT = {"fonttbl", "colortbl", "stylesheet", "info", "pict", "fldinst", "objdata", "xe", "tc", "sn", "sv", "mmath"}
STARRED_TEXT = {"shpinst", "footnote", "shppict", "do", "nesttableprops"}
CHARACTERS = {"emdash": "—", "endash": "–", "bullet": "•", "lquote": "‘", "rquote": "’", "ldblquote": "“"}
CHARACTERS |= {"rdblquote": "”"}
# The code pages of the values of \fcharset.
CHARSETS = {128: 932, 129: 949, 134: 936, 136: 950, 161: 1253, 162: 1254, 163: 1258, 177: 1255, 178: 1256, 186: 1257}
CHARSETS |= {204: 1251, 222: 874, 238: 1250}


class _Token(NamedTuple):
    raw: bytes
    word: str = ""
    number: int | None = None

    @property
    def is_text(self) -> bool:
        if self.word:
            return self.word == "u" or self.word in CHARACTERS
        return self.raw[:1] not in b"{}\r\n" and self.raw[:2] not in (b"\\*", b"\\\r", b"\\\n")


def _tokens(data: bytes) -> Iterator[_Token]:
    position = 0
    while match := _TOKEN.match(data, position):
        word = (match[1] or b"").decode()
        number = int(match[2]) if match[2] else None
        position = match.end() + (max(number or 0, 0) if word == "bin" else 0)
        yield _Token(data[match.start() : position], word, number)


@dataclass
class _Format:
    """What holds within a group. Colours are places in the colour table, where 0 is automatic."""

    is_skipped: bool = False
    is_floating: bool = False  # in a text box or a nested table, whose ground is not followed
    is_in_table: bool = False
    paragraph_shading: int = 0
    character: dict[str, int] = field(default_factory=dict)  # by control word


class _Formatting:
    """Follows the control words, to know the look of the text after them."""

    def __init__(self, data: bytes) -> None:
        table = re.search(rb"\\colortbl([^}]*)", data)
        self._colors = [_color(entry) for entry in table[1].split(b";")] if table else []
        has_backdrop = re.search(rb"\\background\b|\\shpfblwtxt1", data)
        self._page_ground = None if has_backdrop else WHITE
        self._groups = [_Format()]
        self._is_starred = False
        self._cell_shadings: list[int] = []
        self._next_shading = 0
        self._cell = 0

    def follow(self, token: _Token) -> None:
        current = self._groups[-1]
        number = 1 if token.number is None else token.number
        if token.word in NO_TEXT or (self._is_starred and token.word and token.word not in STARRED_TEXT):
            current.is_skipped = True
        self._is_starred = token.raw == b"\\*"
        match token.word or token.raw:
            case b"{":
                self._groups.append(replace(current, character=dict(current.character)))
            case b"}" if len(self._groups) > 1:
                self._groups.pop()
            case _ if current.is_skipped:
                pass
            case "plain":
                current.character.clear()
            case "v" | "deleted" | "cf" | "fs" | "highlight":
                current.character[token.word] = number
            case "cb" | "chcbpat":
                current.character["shading"] = number
            case "super" | "up" | "sub" | "dn" | "nosupersub":
                direction = {"super": 1, "up": 1, "nosupersub": 0}.get(token.word, -1)
                is_nudge = token.word in ("up", "dn") and token.number is not None and abs(number) < 4
                current.character["offset" if token.word in ("up", "dn") else "script"] = (
                    0 if is_nudge else direction * number
                )
            case "pard":
                current.paragraph_shading = 0
                current.is_in_table = False
            case "cbpat":
                current.paragraph_shading = number
            case "intbl":
                current.is_in_table = True
            case "shptxt" | "dptxbxtext":
                current.is_floating = True
            case "itap" if number > 1:
                current.is_floating = True
            case _:
                self._follow_table(token.word, number)

    def _follow_table(self, word: str, number: int) -> None:
        match word:
            case "trowd":
                self._cell_shadings = []
            case "clcbpat":
                self._next_shading = number
            case "cellx":
                self._cell_shadings.append(self._next_shading)
                self._next_shading = 0
            case "cell":
                self._cell += 1
            case "row":
                self._cell = 0

    def look(self) -> Look:
        current = self._groups[-1]
        if current.is_skipped:
            return Look()
        character = current.character
        own_ground = self._color(character.get("highlight", 0)) or self._color(character.get("shading", 0))
        color = self._color(character.get("cf", 0)) or (BLACK if own_ground else None)
        shift = character.get("script") or character.get("offset", 0)
        script: Script | None = "raised" if shift > 0 else "lowered" if shift else None
        points = character["fs"] / 2 if character.get("fs") else None
        is_hidden = bool(character.get("v") or character.get("deleted"))
        return Look(is_hidden, color, own_ground or self._ground(current), points, script)

    def _ground(self, current: _Format) -> Color | None:
        if shading := self._color(current.paragraph_shading):
            return shading
        if current.is_floating or (current.is_in_table and self._cell >= len(self._cell_shadings)):
            return None
        return (self._color(self._cell_shadings[self._cell]) if current.is_in_table else None) or self._page_ground

    def _color(self, index: int) -> Color | None:
        return self._colors[index] if 0 < index < len(self._colors) else None


def _color(entry: bytes) -> Color | None:
    match = re.search(rb"\\red(\d{1,3})\s*\\green(\d{1,3})\s*\\blue(\d{1,3})", entry)
    return (int(match[1]), int(match[2]), int(match[3])) if match else None


def as_seen(data: bytes, marker: RunMarker) -> bytes:
    """A copy without the text that is invisible, and with marks around what is raised or lowered."""
    formatting = _Formatting(data)
    named = re.findall(rb"\\s(\d{1,9})\b[^;{}]{0,999}? heading ([1-6]);", data, re.IGNORECASE)
    levels = {int(style): int(level) - 1 for style, level in named}  # anydoc knows a heading only by its level
    copy = bytearray()
    for is_text, group in groupby(_tokens(data), _TextRuns().continues):
        if not is_text:
            for token in group:
                formatting.follow(token)
                copy += token.raw
                if token.word == "s" and token.number in levels:
                    copy += b"\\outlinelevel%d " % levels[token.number]
            continue
        raw = b"".join(token.raw for token in group)
        look = formatting.look()
        if look.is_plain or not raw.strip():
            copy += raw
        elif look.is_invisible:
            marker.leave_out(raw.decode("latin-1"))
            copy += _escaped(look.gap)
        else:
            before, after = look.marks
            copy += _escaped(before) + raw + _escaped(after)
    return bytes(copy)


class _TextRuns:
    """Tells text from control words. The end of a source's line belongs to what it follows."""

    def __init__(self) -> None:
        self._is_text = False

    def continues(self, token: _Token) -> bool:
        if token.raw[:1] not in b"\r\n":
            self._is_text = token.is_text
        return self._is_text


def _escaped(text: str) -> bytes:
    return b"{\\uc0%s}" % b"".join(b"\\u%d " % ord(character) for character in text)


@dataclass
class _HtmlGroup:
    is_skipped: bool = False
    is_only_rtf: bool = False
    num_fallbacks: int = 1  # the characters after \u that stand for it in older programs
    code_page: int = 1252


def encapsulated_html(data: bytes) -> str:
    """The HTML that Outlook has wrapped in RTF (MS-OXRTFEX)."""
    declared = re.search(rb"\\ansicpg(\d{3,5})", data)
    default = int(declared[1]) if declared else 1252
    fonts = re.findall(rb"\\f(\d{1,9})[^;{}]{0,40}\\fcharset(\d{1,3})", data)
    code_pages = {int(font): CHARSETS.get(int(charset), default) for font, charset in fonts}
    groups = [_HtmlGroup(code_page=default)]
    pieces: list[tuple[str, bytes]] = []  # each with its encoding
    num_to_skip = 0
    is_starred = False
    for token in _tokens(data):
        current = groups[-1]
        if token.word in NO_TEXT or (is_starred and token.word != "htmltag"):
            current.is_skipped = True
        is_starred = token.raw == b"\\*"
        match token.word or token.raw:
            case b"{":
                groups.append(replace(current))
            case b"}" if len(groups) > 1:
                groups.pop()
            case "htmltag":
                current.is_only_rtf = False
                current.code_page = default
            case "htmlrtf":
                current.is_only_rtf = token.number != 0
            case "uc":
                current.num_fallbacks = token.number or 0
            case "f":
                current.code_page = code_pages.get(token.number or 0, default)
            case _ if current.is_skipped or current.is_only_rtf:
                pass
            case "u":
                pieces.append(("utf-16-le", ((token.number or 0) % 0x10000).to_bytes(2, "little")))
                num_to_skip = current.num_fallbacks
            case "par" | "line" | "tab":
                pieces.append(("utf-8", b"\t" if token.word == "tab" else b"\n"))
            case word if word in CHARACTERS:
                pieces.append(("utf-8", CHARACTERS[token.word].encode()))
            case _ if token.is_text:
                text = _text_bytes(token.raw)
                pieces.append((f"cp{current.code_page}", text[num_to_skip:]))
                num_to_skip = max(0, num_to_skip - len(text))
    runs = groupby((piece for piece in pieces if piece[1]), lambda piece: piece[0])
    return "".join(b"".join(text for _, text in run).decode(encoding, "replace") for encoding, run in runs)


def _text_bytes(raw: bytes) -> bytes:
    if raw.startswith(b"\\'"):
        return bytes.fromhex(raw[2:].decode())
    return {b"\\~": b" ", b"\\_": b"-", b"\\-": b""}.get(raw, raw.removeprefix(b"\\"))
