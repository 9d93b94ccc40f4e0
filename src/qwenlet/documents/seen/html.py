"""HTML, and the chapters of an EPUB file."""

import posixpath
import re
from html import escape
from html.entities import html5
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from selectolax.lexbor import LexborHTMLParser, LexborNode

from qwenlet.documents.office_package import OfficePackage, local
from qwenlet.documents.seen.css import element_looks
from qwenlet.documents.seen.looks import Look, RunMarker

NO_TEXT = ("script", "style", "title", "noscript", "template", "iframe")
PICTURES = ("img", "svg", "image", "video", "object")
CELLS = ("td", "th")  # which hold their columns even when they are hidden
PLACE = "data-place"


def html_as_seen(text: str, marker: RunMarker) -> str:
    """A page without what is invisible, with marks in its text, and with what its inputs show as text."""
    page = LexborHTMLParser(text)
    for node, look in reversed(list(element_looks(page))):  # what an element holds comes before it
        if node.tag in NO_TEXT:
            continue
        if node.tag == "input":
            node.replace_with(marker.shown(_shown_value(node), look))
            continue
        for child in list(node.iter(include_text=True)) if not look.is_plain else ():
            if child.is_text_node:
                child.replace_with(marker.shown(child.text_content or "", look))
        # The converter would judge these again, and without the cascade.
        for attribute in {"style", "hidden", *(("href", "title") if look.is_hidden else ())} & set(node.attributes):
            del node.attrs[attribute]
        if look.is_hidden and node.tag not in CELLS and not node.text().strip():
            node.decompose()
    page.unwrap_tags(["s", "del", "strike"])
    return page.html or ""


def _shown_value(node: LexborNode) -> str:
    attributes = node.attributes
    kind = (attributes.get("type") or "text").lower()
    if kind in ("checkbox", "radio"):
        return " [x] " if "checked" in attributes else " [ ] "
    if kind in ("hidden", "password"):
        return ""
    return f" {attributes.get('value') or ''} "


def edit_book(package: OfficePackage, marker: RunMarker) -> None:
    """Changes each chapter of an EPUB file."""
    for part in package.matching(r".*\.(xhtml|html?)"):
        try:
            chapter = ElementTree.fromstring(re.sub(rb"&(\w+;)", _numeric_entity, package.read(part)))
        except ElementTree.ParseError:
            marker.is_unsure = True
            continue
        links = (link.get("href", "") for link in chapter.iterfind(".//{*}link"))
        sheets = (posixpath.normpath(posixpath.join(posixpath.dirname(part), unquote(link))) for link in links)
        _edit_chapter(
            chapter,
            [package.read(sheet).decode(errors="replace") for sheet in sheets if sheet in package.names],
            marker,
        )
        package.replace(part, chapter)


def _numeric_entity(entity: re.Match[bytes]) -> bytes:
    """XHTML's named characters are defined in a file that is not fetched."""
    characters = html5.get(entity[1].decode())
    return b"".join(b"&#%d;" % ord(character) for character in characters) if characters else entity[0]


def _edit_chapter(chapter: Element, sheets: list[str], marker: RunMarker) -> None:
    elements = list(chapter.iter())
    page = LexborHTMLParser(_as_html(chapter, {element: index for index, element in enumerate(elements)}))
    looks = {node.attributes.get(PLACE): look for node, look in element_looks(page, sheets)}
    for index, element in enumerate(elements):
        look = looks.get(str(index), Look())
        name = local(element.tag)
        element.attrib.pop("style", None)  # anydoc would judge styles again, and knows few selectors
        if name in ("style", "link"):
            element.clear()
        if name in NO_TEXT or look.is_plain:
            continue
        element.text = marker.shown(element.text or "", look)
        for child in element:
            child.tail = marker.shown(child.tail or "", look)
        if look.is_hidden and name in (*PICTURES, "a"):
            element.tag = element.tag.removesuffix(name) + "span"


def _as_html(element: Element, places: dict[Element, int]) -> str:
    """The elements of XHTML, each with its place among them, and no text but that of style sheets."""
    name = local(element.tag)
    attributes = "".join(f' {local(key)}="{escape(value)}"' for key, value in element.items())
    inner = element.text if name == "style" else "".join(_as_html(child, places) for child in element)
    return f'<{name} {PLACE}="{places[element]}"{attributes}>{inner or ""}</{name}>'
