"""Typesets LaTeX with math-core, in the part of MathML that every browser draws."""

import html
import re
from xml.etree import ElementTree

from math_core import LatexError, LatexToMathML

from qwenlet.server.web_chat.rendering.tree import Element, Node

MAX_CHARACTERS = 8_000
MAX_DEPTH = 60

TAGS = {
    *("math", "mrow", "mstyle", "mpadded", "mphantom", "mspace", "mi", "mn", "mo", "mtext", "mfrac", "msqrt", "mroot"),
    *(
        "msub",
        "msup",
        "msubsup",
        "munder",
        "mover",
        "munderover",
        "mmultiscripts",
        "mprescripts",
        "mtable",
        "mtr",
        "mtd",
    ),
}
TEXT_TAGS = {"b": "strong", "i": "em", "code": "code"}
ATTRIBUTES = {
    *("display", "displaystyle", "scriptlevel", "mathvariant", "accent", "accentunder", "linethickness", "width"),
    *("stretchy", "fence", "form", "largeop", "movablelimits", "minsize", "maxsize", "lspace", "rspace", "symmetric"),
    "notation",  # browsers ignore it, so the style sheet reads it
}

# What models write and math-core lacks.
MACROS = {
    "substack": r"\begin{subarray}{c}#1\end{subarray}",
    "mbox": r"\text{#1}",
    "textnormal": r"\text{#1}",
    **{name: rf"\operatorname{{{name}}}" for name in ("sgn", "lcm", "arccot", "sech")},
}
RESPELLINGS = (
    (r"(?<!\\)%", r"\\%"),  # a model means per cent, not a comment
    (r"(?<!\\)(\\[%&$#_]) ", r"\1{} "),  # or the space is lost
    (r"\\\\\*?\[-?[\d.]+ ?(?:pt|em|ex|mm|cm|in)\]", r"\\\\"),  # or the gap between two rows is shown as words
    (r"\\label\{[^{}]*\}", ""),
    (r"\\(begin|end)\{split\}", r"\\\1{aligned}"),
    (r"\\(begin|end)\{(align|equation|gather|multline)\}", r"\\\1{\2*}"),  # only a tag gives a number
)
DEFINES_MACRO = re.compile(r"\\(?:(?:re)?new(?:command|environment)|providecommand|[gex]?def|let)\b")
WHOLE_ENVIRONMENT = re.compile(r"\\begin\{(?:align|equation|gather|multline)\*\}")
INNER_ENVIRONMENT = re.compile(r"\\begin\{(\w+)\}.*?\\end\{\1\}", re.DOTALL)
NAMED_ENTITY = re.compile(r"&(?!lt;|gt;|amp;|quot;)\w+;")


def maths(latex: str, display: bool) -> Element:
    """The formula, or its source as code if it cannot be typeset."""
    source = Element("code", [latex], {"class": "latex"})
    if len(latex) > MAX_CHARACTERS or DEFINES_MACRO.search(latex):
        return source
    converter = LatexToMathML(macros=MACROS, allow_unreliable_rendering=True, fancy_error=False)
    try:
        markup = converter.convert_with_local_state(_respelled(latex), displaystyle=display)
        formula = _element(ElementTree.fromstring(NAMED_ENTITY.sub(lambda name: html.unescape(name[0]), markup)), 0)
    except (LatexError, ElementTree.ParseError, ValueError):
        return source
    formula.attributes |= {"display": "block" if display else "inline", "data-latex": latex}
    return formula


def _respelled(latex: str) -> str:
    """Spells a formula in the way that math-core reads rightly. Tags and rows need an environment."""
    for pattern, replacement in RESPELLINGS:
        latex = re.sub(pattern, replacement, latex)
    outside = INNER_ENVIRONMENT.sub("", latex)
    if WHOLE_ENVIRONMENT.search(latex) or not re.search(r"\\\\|\\tag\b|(?<!\\)&", outside):
        return latex
    environment = "align*" if re.search(r"(?<!\\)&", outside) else "gather*"
    return rf"\begin{{{environment}}}{latex}\end{{{environment}}}"


def _element(source: ElementTree.Element, depth: int) -> Element:
    """Copies what is allowed. The page's policy forbids styles in attributes, so its style sheet reads `data-style`."""
    if depth > MAX_DEPTH:
        raise ValueError("The formula is nested too deeply.")
    attributes = {name: value for name, value in source.attrib.items() if name in ATTRIBUTES}
    if "style" in source.attrib:
        attributes["data-style"] = source.attrib["style"]
    children: list[Node] = [source.text or ""]
    for child in source:
        children += [_element(child, depth + 1), child.tail or ""]
    if source.tag in TAGS:
        tag = source.tag
    else:
        tag = "mrow" if source.tag == "menclose" else TEXT_TAGS.get(source.tag, "span")
    return Element(tag, [child for child in children if child], attributes)
