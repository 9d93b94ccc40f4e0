"""The look of each element of an HTML page, from its attributes and its style sheets. Nothing is laid out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import tinycss2
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError
from tinycss2.color4 import parse_color

from qwenlet.documents.seen.looks import BLACK, WHITE, Color, Look, Script

SCREEN_PIXELS = 1280  # the width for which media queries are answered
FAR_POINTS = 700  # a box that is moved this far up or left is off the screen
DEFAULT_POINTS = 12.0
POINTS_BY_UNIT = {"px": 0.75, "": 0.75, "pt": 1.0, "pc": 12.0, "in": 72.0, "cm": 28.35, "mm": 2.835}
SCRIPTS: dict[str, Script] = {"super": "raised", "sub": "lowered"}
PROPERTIES = re.compile(
    r"display|visibility|opacity|color|background(-color|-image|-clip)?|font(-size)?|(max-)?(height|width)|position"
    r"|overflow(-[xy])?|left|top|margin-(left|top)|text-(indent|shadow|decoration(-line)?)|clip(-path)?|transform"
    r"|animation(-name)?|vertical-align|-webkit-(background-clip|text-stroke)|--.*"
)
BY_TAG = {"sup": "vertical-align:super", "sub": "vertical-align:sub", "a": "color:#00e", "mark": "background:#ff0"}
BY_TAG |= dict.fromkeys(("s", "del", "strike"), "text-decoration:line-through")
BY_TAG |= dict.fromkeys(("button", "input", "select", "textarea"), "color:#000;background:#eee;font-size:10pt")
BY_ATTRIBUTE = {"bgcolor": "background-color", "color": "color", "text": "color", "background": "background-image"}

Style = dict[str, str]


class _Declaration(NamedTuple):
    is_important: bool
    specificity: tuple[int, ...]
    name: str
    value: str


class _Inherited(NamedTuple):
    look: Look
    variables: Style
    is_removed: bool = False  # with all that it holds
    is_clipped: bool = False  # with all that it holds, but for boxes that are fixed to the screen
    is_unseen: bool = False  # by `visibility`, which what it holds may overrule


def element_looks(
    page: LexborHTMLParser, linked_sheets: Sequence[str] | None = None
) -> Iterator[tuple[LexborNode, Look]]:
    """Yields each element with its look. `linked_sheets` is None if those that the page links to are missing."""
    own_sheets = [node.text() for node in page.css("style") if _applies(node.attributes.get("media") or "")]
    declared = _matched(page, [*(linked_sheets or ()), *own_sheets])
    lacks_sheets = linked_sheets is None and page.css_first("link[rel~=stylesheet i]") is not None
    may_be_dark = any(re.search(r"color-scheme\s*:\s*(only )?dark|@import", sheet) for sheet in own_sheets)
    start = Look(color=None, ground=None) if lacks_sheets or may_be_dark else Look(color=BLACK, ground=WHITE)
    pending = [(page.root, _Inherited(start, {}))] if page.root else []
    while pending:
        node, outer = pending.pop()
        style = _style(node, declared.get(node.mem_id, []), outer.variables)
        if node.tag in ("html", "body"):  # a page is hidden whole only until its scripts have run
            style = {name: value for name, value in style.items() if name not in ("display", "visibility", "opacity")}
        own = _inherit(style, outer) if style else outer
        if lacks_sheets and "class" in node.attributes:  # the missing sheet may give it any colours
            color = own.look.color if "color" in style else None
            ground = own.look.ground if _background(style) else None
            own = own._replace(look=replace(own.look, color=color, ground=ground))
        yield node, own.look
        pending += [(child, own) for child in node.iter() if child.is_element_node]


def _matched(page: LexborHTMLParser, sheets: Sequence[str]) -> dict[int, list[_Declaration]]:
    declared: dict[int, list[_Declaration]] = defaultdict(list)
    for sheet in sheets:
        for rule in _rules(tinycss2.parse_stylesheet(sheet, skip_comments=True, skip_whitespace=True)):
            declarations = _declarations(rule.content)
            for selector in _selectors(rule.prelude) if declarations else ():
                try:
                    nodes = page.css(selector)
                except SelectolaxError:  # browsers skip a selector that they do not know, too
                    continue
                ranked = [each._replace(specificity=_specificity(selector)) for each in declarations] if nodes else []
                for node in nodes:
                    declared[node.mem_id] += ranked
    return declared


def _rules(rules: Iterable[Any]) -> Iterator[Any]:
    for rule in rules:
        if rule.type == "qualified-rule":
            yield rule
        elif rule.type == "at-rule" and rule.content:
            is_media = rule.lower_at_keyword == "media" and _applies(tinycss2.serialize(rule.prelude))
            if is_media or rule.lower_at_keyword == "layer":
                yield from _rules(tinycss2.parse_rule_list(rule.content))


def _applies(queries: str) -> bool:
    """Whether media queries hold for a desktop's screen."""

    def holds(term: str) -> bool:
        width = re.fullmatch(r"\(\s*(min|max)(?:-device)?-width\s*:(.*)\)", term)
        points = _points(width[2].strip(), DEFAULT_POINTS) if width else None
        if width and points is not None:
            return (points <= SCREEN_PIXELS * POINTS_BY_UNIT["px"]) == (width[1] == "min")
        return term.removeprefix("only ") in ("", "all", "screen", "not print")

    return any(all(holds(term.strip()) for term in re.split(r"\band\b", query)) for query in queries.lower().split(","))


def _selectors(prelude: Sequence[Any]) -> list[str]:
    selectors = [""]
    for token in prelude:
        if token == ",":
            selectors.append("")
        else:
            selectors[-1] += token.serialize()
    return [text.strip() for text in selectors if text.strip() and not re.search("::|:(before|after|first-l)", text)]


def _specificity(selector: str) -> tuple[int, ...]:
    bare = re.sub(r"\[[^\]]*\]", ".a", selector)
    return 0, bare.count("#"), len(re.findall("[.:]", bare)), len(re.findall(r"(?:^|[\s>+~(])[a-zA-Z]", bare))


def _declarations(content: Any) -> list[_Declaration]:
    """Those that bear on a look, with the specificity of a `style` attribute."""
    parsed = (each for each in tinycss2.parse_blocks_contents(content) if each.type == "declaration")
    return [
        _Declaration(each.important, (1,), each.lower_name, _value(each.value))
        for each in parsed
        if PROPERTIES.fullmatch(each.lower_name)
    ]


def _value(tokens: Sequence[Any]) -> str:
    return str(tinycss2.serialize(token for token in tokens if token.type != "comment")).strip().lower()


_inline_declarations = lru_cache(1024)(_declarations)


def _style(node: LexborNode, matched: list[_Declaration], variables: Style) -> Style:
    """The values that win the cascade for an element."""
    attributes = node.attributes
    style = {each.name: each.value for each in _inline_declarations(BY_TAG.get(node.tag or "", ""))}
    for attribute, name in BY_ATTRIBUTE.items():
        if value := (attributes.get(attribute) or "").strip().lower():
            style[name] = f"#{value}" if re.fullmatch(r"[\da-f]{6}", value) else value
    is_closed = node.tag == "dialog" and "open" not in attributes
    if is_closed or ("hidden" in attributes and attributes["hidden"] != "until-found"):
        style["display"] = "none"
    for each in sorted([*matched, *_inline_declarations(attributes.get("style") or "")], key=lambda each: each[:2]):
        if each.name == "background":
            style.pop("background-color", None)
            style.pop("background-image", None)
        if each.name == "font":
            size = re.search(r"(?:^|\s)(0(?![\d.])|[\d.]+(?:[a-z]+|%))", each.value)
            style["font-size"] = size[1] if size else "medium"
        style[each.name] = each.value

    def variable(use: re.Match[str]) -> str:
        return style.get(use[1]) or variables.get(use[1]) or use[0]

    return {name: re.sub(r"var\(\s*(--[\w-]+)[^()]*\)", variable, value) for name, value in style.items()}


def _inherit(style: Style, outer: _Inherited) -> _Inherited:
    look = outer.look
    is_removed = outer.is_removed or _is_removed(style)
    is_unseen = {"hidden": True, "collapse": True, "visible": False}.get(style.get("visibility", ""), outer.is_unseen)
    is_clipped = _is_clipped(style) or (outer.is_clipped and style.get("position") != "fixed")
    ground = _ground(style, look.ground)
    color = look.color
    if style.get("color", "inherit") not in ("inherit", "currentcolor", "unset"):
        color = _painted(style["color"], ground)
    is_outlined = style.get("text-shadow", "none") != "none" or "-webkit-text-stroke" in style
    if is_outlined or "text" in (style.get("background-clip"), style.get("-webkit-background-clip")):
        color = None
    points = look.points
    if "font-size" in style:
        points = _points(style["font-size"], DEFAULT_POINTS if points is None else points)
    script = SCRIPTS.get(style.get("vertical-align", ""), look.script)
    if not script and style.get("position") == "relative" and "font-size" in style and style.get("top", "")[:1] == "-":
        script = "raised"
    decoration = style.get("text-decoration-line") or style.get("text-decoration", "")
    is_struck = look.is_struck or "line-through" in decoration
    look = Look(is_removed or is_clipped or is_unseen, color, ground, points, script, is_struck)
    own_variables = {name: value for name, value in style.items() if name.startswith("--")}
    variables = outer.variables | own_variables if own_variables else outer.variables
    return _Inherited(look, variables, is_removed, is_clipped, is_unseen)


def _lengths(style: Style, *names: str) -> list[float]:
    given = (_points(style[name], DEFAULT_POINTS) for name in names if name in style)
    return [points for points in given if points is not None]


def _is_clipped(style: Style) -> bool:
    is_clipping = any(style.get(name) in ("hidden", "clip") for name in ("overflow", "overflow-x", "overflow-y"))
    return is_clipping and any(points < 1 for points in _lengths(style, "height", "max-height", "width", "max-width"))


def _is_removed(style: Style) -> bool:
    is_clear = re.fullmatch(r"0*\.?0+%?|0?\.0[0-4]\d*", style.get("opacity", ""))
    fades_in = style.get("animation-name", style.get("animation", "none")) != "none"
    if style.get("display") == "none" or (is_clear and not fades_in):
        return True
    is_moved = style.get("position", "static") != "static"
    offsets = _lengths(style, "text-indent", "margin-left", "margin-top", *(("left", "top") if is_moved else ()))
    return (
        any(points <= -FAR_POINTS for points in offsets)
        or bool(is_moved and re.fullmatch(r"rect\(([01](px)?[ ,]*){4}\)", style.get("clip", "")))
        or bool(re.fullmatch(r"inset\((50|100)%\)|circle\(0\w*\)", style.get("clip-path", "")))
        or bool(re.search(r"scale[xy]?\(0[,)]", style.get("transform", "")))
    )


def _background(style: Style) -> str:
    return style.get("background-color") or style.get("background", "")


def _ground(style: Style, behind: Color | None) -> Color | None:
    if style.get("background-image", "none") != "none" or re.search(r"url\(|gradient\(", style.get("background", "")):
        return None
    if style.get("position") in ("absolute", "fixed"):  # it may lie over anything
        behind = None
    background = _background(style)
    if background in ("", "none", "inherit", "initial", "unset"):
        return behind
    return _painted(background, behind)


@lru_cache(1024)
def _painted(value: str, behind: Color | None) -> Color | None:
    """The colour that a value gives over a ground."""
    parsed = next(filter(None, map(parse_color, tinycss2.parse_component_value_list(value))), None)
    if parsed is None or isinstance(parsed, str) or parsed.space not in ("srgb", "hsl", "hwb"):
        return None
    if parsed.alpha < 1 and behind is None:
        return None
    mixed = zip(parsed.to("srgb").coordinates, behind or WHITE)
    red, green, blue = (round(255 * (own or 0) * parsed.alpha + under * (1 - parsed.alpha)) for own, under in mixed)
    return red, green, blue


def _points(length: str, font_points: float) -> float | None:
    match = re.fullmatch(r"(-?\d*\.?\d+)([a-z%]*)", length)
    if not match:
        return None
    if not float(match[1]):
        return 0
    unit = (POINTS_BY_UNIT | {"em": font_points, "%": font_points / 100}).get(match[2])
    return None if unit is None else float(match[1]) * unit
