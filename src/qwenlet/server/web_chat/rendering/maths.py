"""Typesets LaTeX as MathML with latex2mathml, in the part of MathML that every browser draws."""

import html
import re
import unicodedata
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element

from qwenlet.server.web_chat.rendering.tree import Element, Node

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
