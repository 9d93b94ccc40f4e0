"""How a run of text looks to a reader: unseen, raised, lowered or struck. Every format but PDF is judged here.

A format's libraries pass text on without its look. So a run is put between noncharacters, which Unicode reserves for a
program's own use, and `with_marks` turns those into Markdown once the text around them is known.
"""

import re
from dataclasses import dataclass
from typing import Literal

from propcache import cached_property

from qwenlet.documents.pages import INVISIBLE_LEFT_OUT, marked_script

Color = tuple[int, int, int]
Script = Literal["raised", "lowered"]

BLACK = (0, 0, 0)
WHITE = (255, 255, 255)
MOST_UNSEEN_DIFFERENCE = 24  # between text and its ground, in each of red, green and blue
LEAST_POINTS = 2.0
RAISED = "\ufdd1\ufdd2"  # before and after
LOWERED = "\ufdd3\ufdd4"
STRUCK = "\ufdd5\ufdd6"
BLOT = "\ufdd7"
PLAIN = "\ufdd8"  # before what would be taken for Markdown at the start of a line
BLACKED_OUT = "[blacked out]"
FORMATTING_UNKNOWN = (
    "Its formatting cannot be read, so hidden text may be given, and a raised digit may join a number. Save it again."
)
_ANY_MARK = re.compile("[\ufdd1-\ufdd8]")
_MARKUP = re.compile(r"^ *(?=#{1,6}(?:\s|$)|```|~~~)|(?<=\n) *(?=[-=]+ *$)", re.MULTILINE)
_SCRIPT = re.compile(f"([{RAISED[0]}{LOWERED[0]}])([^\ufdd1-\ufdd4\n]*)[{RAISED[1]}{LOWERED[1]}]")


@dataclass(frozen=True)
class Look:
    """A run's formatting, with all that it inherits."""

    is_hidden: bool = False
    color: Color | None = None  # None if it is unknown, or adapts to its ground
    ground: Color | None = WHITE  # None if it is unknown, as over a picture
    points: float | None = None
    script: Script | None = None
    is_struck: bool = False

    @cached_property
    def blends_in(self) -> bool:
        """Whether it has the colour of its ground."""
        if self.color is None or self.ground is None:
            return False
        return max(abs(own - behind) for own, behind in zip(self.color, self.ground)) <= MOST_UNSEEN_DIFFERENCE

    @property
    def is_invisible(self) -> bool:
        return self.is_hidden or self.blends_in or (self.points is not None and self.points < LEAST_POINTS)

    @cached_property
    def is_plain(self) -> bool:
        return not (self.script or self.is_struck or self.is_invisible)

    @property
    def gap(self) -> str:
        """What stands in the place of invisible text: nothing, a space or a dark bar."""
        if self.is_hidden or not self.blends_in:
            return ""
        return BLOT if self.ground and max(self.ground) < 96 else " "

    @property
    def marks(self) -> tuple[str, str]:
        """What goes before and after visible text."""
        pair = {"raised": RAISED, "lowered": LOWERED, None: ""}[self.script]
        before, after = pair[:1], pair[1:]
        return (STRUCK[0] + before, after + STRUCK[1]) if self.is_struck else (before, after)


@dataclass
class RunMarker:
    """Gives runs as a reader sees them, and remembers whether any text was left out."""

    has_left_out: bool = False
    is_unsure: bool = False  # the formatting of some text could not be followed

    @property
    def notices(self) -> list[str]:
        return [
            text
            for text, holds in ((INVISIBLE_LEFT_OUT, self.has_left_out), (FORMATTING_UNKNOWN, self.is_unsure))
            if holds
        ]

    def shown(self, text: str, look: Look) -> str:
        """The text between its marks, or what stands in its place."""
        if look.is_plain or not text.strip():
            return "" if look.is_hidden else text
        if look.is_invisible:
            self.leave_out(text)
            return look.gap
        return between(text, *look.marks)

    def leave_out(self, text: str) -> None:
        """Notes that this is not given. Mere spacing, such as fills the preview of a mail, is no text."""
        self.has_left_out = self.has_left_out or any(map(str.isalnum, text))


def between(text: str, before: str, after: str) -> str:
    """Puts marks around each line, within its white space."""
    return re.sub(r"\S(?:.*\S)?", lambda line: before + line[0] + after, text)


def struck(text: str) -> str:
    """Marks text as struck, of which some may be marked so already."""
    return between(re.sub(f"[{STRUCK}]", "", text), STRUCK[0], STRUCK[1])


def as_plain_text(text: str) -> str:
    """Keeps a paragraph's lines from making a heading, as `# of seats` would, or from hiding those after it as code."""
    return _MARKUP.sub(rf"\g<0>{PLAIN}", text)


def hex_color(text: str | None) -> Color | None:
    """The colour of RRGGBB, #RRGGBB or AARRGGBB."""
    match = re.fullmatch(r"(?:#|[\da-f]{2})?([\da-f]{6})", text or "", re.IGNORECASE)
    if not match:
        return None
    red, green, blue = bytes.fromhex(match[1])
    return red, green, blue


def without_marks(text: str) -> str:
    """The bare text of marked runs."""
    return _ANY_MARK.sub("", text)


def with_marks(text: str) -> str:
    """Turns the noncharacters into Markdown. Runs that look alike and touch become one."""
    if not _ANY_MARK.search(text):
        return text
    text = re.sub(f"{STRUCK[1]}( *){STRUCK[0]}", r"\1", text)
    text = text.replace(RAISED[::-1], "").replace(LOWERED[::-1], "")
    text = re.sub(f"[{STRUCK}]", "~~", text)
    text = re.sub(f"{BLOT}(?: *{BLOT})*", BLACKED_OUT, text)
    text = re.sub(f"(?m)^([ >]*){PLAIN}", r"\1\\", text).replace(PLAIN, "")

    def script(run: re.Match[str]) -> str:
        return marked_script(run[2], run[1] == RAISED[0], run.string[run.end() : run.end() + 2])

    return without_marks(_SCRIPT.sub(script, text))
