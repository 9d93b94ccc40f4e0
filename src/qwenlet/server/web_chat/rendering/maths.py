"""Finds LaTeX in Markdown as models write it, and typesets it in the part of MathML that every browser draws."""

import html
import re
import unicodedata
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from qwenlet.server.web_chat.rendering.literal_rules import in_path
from qwenlet.server.web_chat.rendering.tree import Element, Node

MAX_BLOCK_LINES = 100

BLOCK_START = re.compile(r"\$\$|\\\[|\\begin\{([a-zA-Z]+\*?)\}")
DOUBLE_DOLLARS = re.compile(r"\$\$((?:\\.|[^$\\`]){1,2000})\$\$", re.DOTALL)
DOLLARS = re.compile(r"\$((?:\\.|[^$\\`\n]){1,1000})\$")
PARENTHESES = re.compile(r"\\\(((?:\\[^()]|[^\\`]){1,1000})\\\)")
BRACKETS = re.compile(r"\\\[((?:\\[^\[\]]|[^\\`]){1,2000})\\\]")
SIGN = re.compile(r"[\\=^_+<>(/*-]")
ASCII_WORD = re.compile(r"[A-Za-z0-9]")
MAX_CHARACTERS = 8_000
MAX_DEPTH = 60

TAGS = {
    *("math", "mrow", "mstyle", "mpadded", "mphantom", "mspace", "mi", "mn", "mo", "mtext", "mfrac", "msqrt", "mroot"),
    *("msub", "msup", "msubsup", "munder", "mover", "munderover", "mtable", "mtr", "mtd"),
}
ATTRIBUTES = {
    *("display", "displaystyle", "scriptlevel", "mathvariant", "accent", "accentunder", "linethickness", "width"),
    *("stretchy", "fence", "form", "largeop", "movablelimits", "minsize", "maxsize", "lspace", "rspace"),
    *("columnalign", "columnspacing", "notation"),  # browsers ignore these, so the style sheet reads them
}
NUM_CHILDREN = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "munder": 2, "mover": 2, "msubsup": 3, "munderover": 3}

MACRO = re.compile(r"\\(?:(?:re)?new(?:command|environment)|providecommand|[gex]?def|let|DeclareMathOperator)\b")
ALIGNED = re.compile(r"\\(begin|end)\{(?:align|aligned|alignat|eqnarray|split)\*?\}")
GATHERED = re.compile(r"\\(begin|end)\{(?:gather|gathered|multline)\*?\}")
BARE_PERCENT = re.compile(r"(?<!\\)%")
FUNCTION = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|lg|exp|det|dim|gcd|deg|arg|ker")
OPERATORS = set("±∓×÷·")  # latex2mathml takes some of these for variables, which get no space around them
THIN_SPACE = "0.167em"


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
        if state.isEmpty(number):
            return False
        lines.append(_line(state, number))
        if closer in lines[-1].removeprefix(start[0] if number == first_line else ""):
            break
    source = "\n".join(lines)
    inside, closed, rest = source[start.end() :].partition(closer)
    if not closed or rest or not inside.strip():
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
    for kind, pattern, is_maths in (
        ("maths_display", DOUBLE_DOLLARS, _not_in_word),
        ("maths_inline", DOLLARS, _not_money),
        ("maths_inline", PARENTHESES, _not_in_path),
        ("maths_display", BRACKETS, _not_escaped_brackets),
    ):
        match = pattern.match(state.src, state.pos, state.posMax)
        if match and match[1].strip() and is_maths(match):
            if not silent:
                state.push(kind, "", 0).content = match[1].strip()
            state.pos = match.end()
            return True
    return False


def _not_in_word(match: re.Match[str]) -> bool:
    before = match.string[match.start() - 1 : match.start()]
    return not ASCII_WORD.match(before)


def _not_money(match: re.Match[str]) -> bool:
    """Pandoc's rule, widened for `$ x = 1 $`, which Qwen writes, and narrowed for `$HOME/$USER`."""
    inside = match[1]
    after = match.string[match.end() : match.end() + 1]
    if not _not_in_word(match) or after.isdigit() or after in ("{", "$"):
        return False
    if ASCII_WORD.match(after) and len(inside) > 1:  # but "the $n$th" is maths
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


def maths(latex: str, display: bool) -> Element:
    """The formula, or its source as code if it cannot be typeset."""
    source = Element("code", [latex], {"class": "latex"})
    if len(latex) > MAX_CHARACTERS or MACRO.search(latex):  # a few macros can expand without end
        return source
    try:
        formula = _element(convert_to_element(_supported(latex), display="block" if display else "inline"), 0)
    except Exception:  # latex2mathml's errors have no common base, and include IndexError and StopIteration
        return source
    formula.attributes["data-latex"] = latex
    return formula


def _supported(latex: str) -> str:
    """Spells a formula in the way that latex2mathml reads rightly."""
    latex = BARE_PERCENT.sub(r"\\%", latex)  # a model means per cent, not a comment
    latex = ALIGNED.sub(r"\\\1{align*}", latex)
    latex = GATHERED.sub(r"\\\1{matrix}", latex)
    if r"\\" in latex and r"\begin" not in latex and r"\substack" not in latex:  # browsers break lines only in tables
        return rf"\begin{{align*}}{latex}\end{{align*}}"
    return latex


def _element(source: ElementTree.Element, depth: int) -> Element:
    """Copies what is allowed, and raises ValueError for what a browser could not draw."""
    if depth > MAX_DEPTH or len(source) != NUM_CHILDREN.get(source.tag, len(source)):
        raise ValueError("The formula is incomplete or nested too deeply.")
    tag = source.tag if source.tag in TAGS else "mrow"
    attributes = {name: value for name, value in source.attrib.items() if name in ATTRIBUTES}
    text = html.unescape(source.text or "")
    if tag == "mi" and text in OPERATORS:
        return Element("mo", [text])
    if tag == "mi" and FUNCTION.fullmatch(text):  # as an operator, it stands apart from its argument
        return Element("mo", [text], {"lspace": THIN_SPACE, "rspace": THIN_SPACE})
    if attributes.get("mathvariant") == "double-struck":
        text = "".join(map(_double_struck, text))
    children: list[Node] = [text] if text else []
    children += [_element(child, depth + 1) for child in source]
    return Element(tag, children, attributes)


def _double_struck(letter: str) -> str:
    """Browsers draw this variant only from its own characters, which Unicode keeps in two blocks."""
    name = unicodedata.name(letter, "").removeprefix("LATIN ").replace("LETTER ", "")
    for prefix in ("MATHEMATICAL DOUBLE-STRUCK", "DOUBLE-STRUCK"):
        try:
            return unicodedata.lookup(f"{prefix} {name}")
        except KeyError:
            continue
    return letter
