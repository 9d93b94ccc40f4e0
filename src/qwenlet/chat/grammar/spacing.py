r"""The white space that JSON may have, in llguidance's Lark dialect.

A model that is denied its own way to lay out JSON writes nonsense in its place, and a small one that may add white
space freely does so for ever. So after a bracket, comma or colon, and before a closing bracket, there may be a space,
two line breaks and an indent. That is of spaces or of tabs, since a mix lets a model spend a token on each.

The listed keys of one object all keep to the style of the first, so that the text from one value to the next leaves no
choice. The style is the parameter of the object's rules. What ends a value is never restricted, since a model that
cannot end a number in its own way adds digits.

llguidance's lexer takes the longest match and never goes back. So white space is always part of a terminal of
punctuation, and alternatives that begin alike end at the same place.
"""

import json
from typing import NamedTuple

MAX_SPACES = 48
MAX_TABS = 12
COMMON_INDENTS = ("  ", " " * 4, " " * 6, " " * 8, " " * 12, "\t")  # each costs a parser item for each object
STYLE_BITS = 4  # the lowest of a rule's parameter

COMMA = "COMMA"  # with any white space
COLON = "COLON"
STYLED_COMMA = "comma::_"  # in the style that the rule's parameter names


class Style(NamedTuple):
    """The terminals for an object's punctuation."""

    opening: str
    comma: str
    colon: str


COMMON_STYLES = [
    Style('"{"', '","', '":"'),
    Style('"{" " "?', '", "', '": "'),
    *(Style(json.dumps("{\n" + indent), json.dumps(",\n" + indent), '": "') for indent in COMMON_INDENTS),
]
ANY_OTHER_STYLE = Style(f"OPEN_OBJECT & ~({' | '.join(style.opening for style in COMMON_STYLES)})", COMMA, COLON)
STYLES = [*COMMON_STYLES, ANY_OTHER_STYLE]


def in_any_style(members: str) -> str:
    """The alternatives for an object, given the name of the rule with a parameter for all that follows its opening."""
    return " | ".join(f"O{index} {members}::{index}" for index in range(len(STYLES)))


def after_colon(rest: str) -> str:
    """The alternatives for a colon in the object's style, and then all the rest of the object.

    The first two styles open alike, and part only here. They cannot share a rule for the colon, since llguidance goes
    on with all that wait for a rule, whatever their parameter.
    """
    return f'":" {rest} %if eq([0:{STYLE_BITS}], 0) | colon::_ {rest} %if ne([0:{STYLE_BITS}], 0)'


def _by_style(marks: list[str]) -> str:
    return "\n | ".join(f"{mark} %if eq([0:{STYLE_BITS}], {index})" for index, mark in enumerate(marks))


_OPENINGS = "\n".join(f"O{index}: {style.opening}" for index, style in enumerate(STYLES))
SPACING_RULES = rf"""
SPACE: / ?(?:(?:\r?\n){{1,2}}(?: {{0,{MAX_SPACES}}}|\t{{1,{MAX_TABS}}}))?/
OPEN_OBJECT: "{{" SPACE
CLOSE_OBJECT: SPACE "}}"
OPEN_LIST: "[" SPACE
CLOSE_LIST: SPACE "]"
{COMMA}: "," SPACE
{COLON}: " "? ":" SPACE
{STYLED_COMMA}: {_by_style([style.comma for style in STYLES])}
colon::_: {_by_style([style.colon for style in STYLES])}
{_OPENINGS}
"""
