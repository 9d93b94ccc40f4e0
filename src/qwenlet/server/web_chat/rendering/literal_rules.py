"""Keeps the characters that CommonMark would take out of arithmetic, patterns, paths and names."""

import re
import unicodedata

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis

LONGEST_WORD = 260  # Windows's longest path

OPERAND = r"0-9A-Za-z\u0370-\u03ff"  # not every letter: Chinese has no spaces around its emphasis
ENDS_OPERAND = re.compile(rf"[{OPERAND})\]}}²³%!']")
STARTS_OPERAND = re.compile(rf"[{OPERAND}(\[{{√$]|[-+.][{OPERAND}(]")
TERM = r"(?:\d|(?<![^\W_])[A-Za-z](?![^\W_]))"  # a digit, or a letter by itself
TERM_BEFORE = re.compile(rf"(?:{TERM}|\)) $")
LOPSIDED_PRODUCT = re.compile(rf"(\*+)(?:{TERM}|\()[^*\n]{{0,200}}(?:{TERM}|\))\1 (?:{TERM}|\()")  # 2 *3 + 4* 5
STAR_ALONE = re.compile(r"""\(\*\)|\[\*\]|\{\*\}|"\*"|'\*'|[(,=:]\*[,);]""")  # COUNT(*)
POINTER_TYPE = re.compile(r"\b(?:int|char|void|float|double|const|\w+_t) $")
FILE_ENDING = re.compile(r"\.\w")
DUNDER = re.compile(r"__[a-z][a-z0-9_]{0,60}__")
PATH_START = re.compile(r"(?:^|\W)(?:[A-Za-z]:|\.{1,2}|~|%\w+%|\\)$|\\[\w.]|[A-Za-z]:\\")
PATH_REST = re.compile(r"\S*\\[A-Za-z0-9.]")
LINE_START = re.compile(r"(?:^|\n)\d{0,9}$")
MARKUP = "*_`[]#|$<>~&"  # a backslash before any other character stays
LINE_MARKUP = "-+.)"  # and these are markup only where a list could start


def keep_literals(parser: MarkdownIt) -> None:
    """Replaces the rules for emphasis and backslashes by ones that lose nothing."""
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.inline.ruler.before("escape", "backslash", _backslash)


def _emphasis(state: StateInline, silent: bool) -> bool:
    """The usual rule, after which the marks in `2*3`, `x**2`, `src/*/a` and `__init__` are made plain text."""
    start = state.pos
    dunder = DUNDER.match(state.src, start, state.posMax)
    if dunder and not silent:
        state.pending += dunder[0]
        state.pos = dunder.end()
        return True
    num_earlier = len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    before = state.src[start - 1 : start]
    after = state.src[state.pos : state.pos + 2]
    is_star = state.src[start] == "*"
    is_between_operands = ENDS_OPERAND.match(before) and STARTS_OPERAND.match(after)
    for delimiter in state.delimiters[num_earlier:]:
        if is_star and (is_between_operands or STAR_ALONE.match(state.src, max(start - 1, 0))):
            delimiter.open = False
            delimiter.close = False
        elif is_star and _is_operator(state.src, start, state.pos):
            delimiter.open = False
        elif before in ("/", "\\"):
            delimiter.open = False
            delimiter.close = delimiter.close and not FILE_ENDING.match(after)
        elif is_star and (_is_wide(before) or _is_wide(after)):  # in Chinese, no space follows "**Note:**"
            delimiter.open = bool(after[:1].strip())
            delimiter.close = bool(before.strip())
    return True


def _is_operator(text: str, start: int, end: int) -> bool:
    """Whether stars that could open emphasis are those of `.*foo`, `int *p` or `2 *3 + 4* 5`."""
    before = text[max(start - 20, 0) : start]
    if end - start == 1 and (before.endswith(".") or POINTER_TYPE.search(before)):
        return True
    return bool(TERM_BEFORE.search(before) and LOPSIDED_PRODUCT.match(text, start))


def _is_wide(text: str) -> bool:
    return bool(text) and unicodedata.east_asian_width(text[0]) in "WF"


def _backslash(state: StateInline, silent: bool) -> bool:
    """Keeps a backslash, unless it is needed to escape markup."""
    if state.src[state.pos] != "\\" or _escapes(state.src, state.pos):
        return False
    kept = "\\\\" if state.src.startswith("\\\\", state.pos, state.posMax) else "\\"
    if not silent:
        state.pending += kept
    state.pos += len(kept)
    return True


def _escapes(text: str, position: int) -> bool:
    following = text[position + 1 : position + 2]
    if not following or in_path(text, position):
        return False
    if following in LINE_MARKUP:
        return bool(LINE_START.search(text[max(position - 11, 0) : position]))
    return following in MARKUP


def in_path(text: str, position: int, look_ahead: bool = True) -> bool:
    """Whether the backslash at this position is part of a Windows path."""
    word_so_far = re.split(r"\s", text[max(position - LONGEST_WORD, 0) : position])[-1]
    if not look_ahead:  # maths may follow a full stop or other maths, so only a drive counts
        return bool(re.search(r"\b[A-Za-z]:\\", word_so_far + "\\"))
    return bool(PATH_START.search(word_so_far) or PATH_REST.match(text, position + 1, position + LONGEST_WORD))
