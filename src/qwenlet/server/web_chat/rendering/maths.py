"""Finds LaTeX in Markdown as models write it."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from qwenlet.server.web_chat.rendering.literal_rules import in_path

MAX_BLOCK_LINES = 100

BLOCK_START = re.compile(r"\$\$|\\\[|\\begin\{([a-zA-Z]+\*?)\}")
DOUBLE_DOLLARS = re.compile(r"\$\$((?:\\.|[^$\\`]){1,2000})\$\$", re.DOTALL)
DOLLARS = re.compile(r"\$((?:\\.|[^$\\`\n]){1,1000})\$")
PARENTHESES = re.compile(r"\\\(((?:\\[^()]|[^\\`]){1,1000})\\\)")
BRACKETS = re.compile(r"\\\[((?:\\[^\[\]]|[^\\`]){1,2000})\\\]")
SIGN = re.compile(r"[\\=^_+<>(/*-]")
ASCII_WORD = re.compile(r"[A-Za-z0-9]")
SCRIPT_OR_SYMBOL = re.compile(r"(?:[_^](?:\{[^$]+\}|\\[a-zA-Z]+|[\w+*-]{1,3}))+|\\[a-z]\S*|\\[A-Z][a-z]+")
WORD_ENDING = re.compile(r"(?:th|st|nd|rd|s)\b")
PROSE = re.compile(r"^[^\\=^_\n]*[^\W\d]{3}[^\\=^_\n]*$|(?<!\\)\$|`", re.MULTILINE)
UNCLOSED = "unclosed_maths"  # in the parser's environment: the lines that open a formula which more text may close


def find_maths(parser: MarkdownIt) -> None:
    """Adds the tokens `maths_block`, `maths_display` and `maths_inline`, whose content is LaTeX.

    Prices and shell variables are left alone.
    """
    parser.block.ruler.before("fence", "maths", _block, {"alt": ["paragraph", "blockquote", "list"]})
    parser.inline.ruler.before("escape", "maths", _inline)


def _block(state: StateBlock, first_line: int, end_line: int, silent: bool) -> bool:
    """A formula on lines of its own, any of which might otherwise be taken for a list or a heading's underline."""
    start = BLOCK_START.match(_line(state, first_line))
    if not start or state.is_code_block(first_line):
        return False
    environment = start[1]
    closer = rf"\end{{{environment}}}" if environment else {"$$": "$$", r"\[": r"\]"}[start[0]]
    lines = []
    for number in range(first_line, min(end_line, first_line + MAX_BLOCK_LINES)):
        lines.append(_line(state, number))
        if closer in lines[-1].removeprefix(start[0] if number == first_line else ""):
            break
    source = "\n".join(lines)
    inside, closed, rest = source[start.end() :].partition(closer)
    if not closed and len(lines) < MAX_BLOCK_LINES:
        state.env.setdefault(UNCLOSED, []).append(first_line)
    if not closed or rest or not inside.strip():
        return False
    if "" in lines and PROSE.search(inside):  # these are the end of one formula and the start of another
        return False
    if not silent:
        state.line = first_line + len(lines)
        token = state.push("maths_block", "", 0)
        token.content = source if environment else inside.strip()
        token.map = [first_line, state.line]
    return True


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def _inline(state: StateInline, silent: bool) -> bool:
    if state.src[state.pos] not in "$\\":
        return False
    found = inline_maths_at(state.src, state.pos, state.posMax)
    if not found:
        return False
    kind, match = found
    if not silent:
        state.push(kind, "", 0).content = match[1].strip()
    state.pos = match.end()
    return True


def inline_maths_at(text: str, start: int, end: int) -> tuple[str, re.Match[str]] | None:
    """Returns the kind of token and the match of a formula that starts there, if one does."""
    for kind, pattern, is_maths in (
        ("maths_display", DOUBLE_DOLLARS, _not_in_word),
        ("maths_inline", DOLLARS, _not_money),
        ("maths_inline", PARENTHESES, _not_in_path),
        ("maths_display", BRACKETS, _not_escaped_brackets),
    ):
        match = pattern.match(text, start, end)
        if match and match[1].strip() and is_maths(match):
            return kind, match
    return None


def _not_in_word(match: re.Match[str]) -> bool:
    before = match.string[match.start() - 1 : match.start()]
    return not ASCII_WORD.match(before)


def _not_money(match: re.Match[str]) -> bool:
    """Pandoc's rule, widened for `$ x = 1 $`, which Qwen writes, and narrowed for `$HOME/$USER`."""
    inside = match[1]
    after = match.string[match.end() : match.end() + 1]
    if SCRIPT_OR_SYMBOL.fullmatch(inside):  # as in CO$_2$ and 5$\times$3
        return True
    if not _not_in_word(match) or after.isdigit() or after in ("{", "$"):
        return False
    if ASCII_WORD.match(after) and len(inside) > 1 and not WORD_ENDING.match(match.string, match.end()):
        return False
    if inside[0].isspace() != inside[-1].isspace():
        return False
    if inside[0].isspace():
        return bool(SIGN.search(inside)) or len(inside.split()) == 1
    return not inside.endswith(("(", "/", '"'))


def _not_in_path(match: re.Match[str]) -> bool:
    return not in_path(match.string, match.start(), look_ahead=False)


def _not_escaped_brackets(match: re.Match[str]) -> bool:
    r"""Markdown writes a citation as `\[1\]`."""
    return _not_in_path(match) and (match[1][0].isspace() or bool(SIGN.search(match[1])))
