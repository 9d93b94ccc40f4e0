"""Finds what anydoc passes over, such as headers, comments and hidden rows, so that it is added or said."""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

import anydoc

from qwenlet.documents.office_package import PRESENTATION, Package, local

OLD_FORMATS = {
    "doc": "Headers, footers, comments and text boxes, if it has any, are left out. Save it as .docx to include them.",
    "ppt": "Its slides are not numbered, and its charts and comments are left out. Save it as .pptx to include them.",
    "xlsx": "Hidden cells, comments and charts, if it has any, are left out. Save it as .xlsx to be told of them.",
}
CHART = "A chart is given only as its numbers. Export the file as a PDF to show its picture."
SHAPES = "A diagram is given only as its text. Export the file as a PDF to show its shapes and arrows."
HIDDEN = "Hidden sheets, rows or columns are left out. Unhide them to include them."
UNSAVED = "A formula has no saved value, so its cell is empty. Open the file in a spreadsheet program, and save it."
DELETED = "It has tracked changes, and is read as if they were accepted."
MEDIA = "Sound or video in it is left out."
_WORDS = re.compile(r"\w+")
# Elements whose text is not part of their paragraph's, or is given in another form.
_UNSHOWN = ("annotation", "tracked-changes", "note", "Fallback", "del", "moveFrom", "instrText", "fld", "rPh", "oMath")
_HEADER_CODES = re.compile(r'&"[^"]*"|&K\w{6}|&\d+|&[A-Z]')  # fonts, colours, sizes and fields in Excel's headers


@dataclass
class Remainder:
    """What belongs on a page, and is not among anydoc's blocks."""

    sections: list[str] = field(default_factory=list)
    pictures: list[bytes] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def add(self, label: str, paragraphs: Iterable[str]) -> None:
        """Adds a line for each distinct paragraph."""
        section = "\n".join(f"[{label}] {text}" for text in dict.fromkeys(paragraphs))
        if section and section not in self.sections[-8:]:  # each sheet may have the same header
            self.sections.append(section)


class _Given:
    """The words that anydoc gave, against which a part's text is checked."""

    def __init__(self, text: str) -> None:
        self._words = set(_WORDS.findall(text.casefold()))
        self._letters = "".join(_WORDS.findall(text.casefold()))

    def lacking(self, paragraphs: Iterable[str]) -> Iterator[str]:
        """The paragraphs that have a word that was not given, however the words are divided."""
        for text in paragraphs:
            doubtful = (word for word in _WORDS.findall(text.casefold()) if word not in self._words)
            if any(word not in self._letters for word in doubtful):
                yield text


def remainder_of(data: bytes, package: Package | None, given_text: str, num_pages: int) -> list[Remainder]:
    """One for each slide, or one for the whole of any other file."""
    remainders = [Remainder() for _ in range(num_pages)]
    given = _Given(given_text)
    if not package:
        _check_unzipped(data, remainders[0])
    elif PRESENTATION in package.names:
        for part, remainder in zip(package.slides(), remainders):
            _check_slide(package, part, given, remainder)
    elif "content.xml" in package.names:
        _check_open_document(package, given, remainders)
    elif any(part.startswith("xl/") for part in package.names):
        _check_workbook(package, remainders[0])
    elif any(part.startswith("word/") for part in package.names):
        _check_word(package, given, remainders[0])
    return remainders


def _text(element: Element) -> str:
    """The text that an element shows, without that of the paragraphs within it."""
    pieces = [element.text or ""]
    for child in element:
        name = local(child.tag)
        if name in ("tab", "br", "s", "line-break"):
            pieces.append(" ")
        elif name not in (*_UNSHOWN, "p", "drawing", "pict", "frame"):
            pieces.append(_text(child))
        pieces.append(child.tail or "")
    return "".join(pieces)


def _paragraphs(root: Element, tags: tuple[str, ...] = ("p", "h")) -> Iterator[str]:
    for child in root:
        name = local(child.tag)
        if name in tags and (text := " ".join(_text(child).split())):
            yield text
        if name not in _UNSHOWN:
            yield from _paragraphs(child, tags)


def _parts(names: Iterable[str], pattern: str) -> list[str]:
    return [part for part in names if re.fullmatch(pattern, part)]


def _has(root: Element, *names: str) -> bool:
    return any(local(element.tag) in names for element in root.iter())


def _check_unzipped(data: bytes, remainder: Remainder) -> None:
    kind = anydoc.format_from_bytes(data) or "rtf"
    if kind in OLD_FORMATS:
        remainder.notices.append(OLD_FORMATS[kind])
    elif re.search(rb"\{\\(header[lrf]?|footer[lrf]?|\*\\annotation)\b", data):
        remainder.notices.append("Its headers, footers and comments are left out. Save it as .docx to include them.")


def _check_word(package: Package, given: _Given, remainder: Remainder) -> None:
    for part in _parts(package.names, r"word/document\d*\.xml"):
        body = package.xml(part)
        remainder.add("Other text", given.lacking(_paragraphs(body)))
        if _has(body, "del", "ins"):
            remainder.notices.append(DELETED)
        if _has(body, "altChunk"):
            remainder.notices.append("A file that was pasted into it whole is left out. Open it in Word, and save it.")
        if _has(body, "cNvCnPr", "wgp", "relIds"):  # a connector, a group of shapes, SmartArt
            remainder.notices.append(SHAPES)
    for label, pattern in (("Header", r"header\d*"), ("Footer", r"footer\d*"), ("Comment", "comments")):
        parts = _parts(package.names, rf"word/{pattern}\.xml")
        remainder.add(label, (text for part in parts for text in _paragraphs(package.xml(part))))
        for part in parts:
            remainder.pictures += map(package.read, _parts(package.related(part).values(), ".*/media/.*"))
    if _parts(package.names, r"word/charts/[^/]*\.xml"):
        remainder.notices.append(CHART)


def _check_slide(package: Package, part: str, given: _Given, remainder: Remainder) -> None:
    if not part:
        remainder.notices.append("The slide is missing from the file. Save the file again.")
        return
    slide = package.xml(part)
    related = package.related(part).values()
    remainder.add("Other text", given.lacking(_paragraphs(slide)))
    for comments in _parts(related, r"ppt/comments/.*\.xml"):
        remainder.add("Comment", _paragraphs(package.xml(comments), ("p", "text")))
    for medium in _parts(related, "ppt/media/.*"):
        if re.search(r"\.(mp[34]|m4[av]|mov|wav|wm[av]|avi)$", medium):
            remainder.notices.append(MEDIA)
        elif not medium.endswith((".svg", ".wdp")):  # each of these comes with a PNG of the same picture
            remainder.pictures.append(package.read(medium))
    if _parts(related, r"ppt/charts/.*\.xml"):
        remainder.notices.append(CHART)
    if _has(slide, "cxnSp", "grpSp", "relIds"):
        remainder.notices.append(SHAPES)


def _check_workbook(package: Package, remainder: Remainder) -> None:
    if "xl/workbook.bin" in package.names:
        remainder.notices.append(OLD_FORMATS["xlsx"])
    sheets = package.xml("xl/workbook.xml").iterfind("{*}sheets/{*}sheet")
    if hidden := [f"{sheet.get('name')!r:.40}" for sheet in sheets if sheet.get("state", "visible") != "visible"]:
        remainder.notices.append(f"Hidden sheets are left out: {', '.join(hidden)}. Unhide them to include them.")
    for part in _parts(package.names, r"xl/worksheets/[^/]*\.xml"):
        sheet = package.read(part)  # it may be large, so it is searched and not parsed
        if re.search(rb"<(\w+:)?(row|col) [^>]*\bhidden=[\"'](1|true)", sheet):
            remainder.notices.append(HIDDEN)
        if re.search(rb"<c (?![^>]*t=\"str\")[^>]*><f[^>]*(/>|>[^<]*</f>)(<v ?/>|<v></v>)?</c>", sheet):
            remainder.notices.append(UNSAVED)
        for label, text in re.findall(rb"<(?:odd|even|first)(Header|Footer)>([^<]*)", sheet):
            words = _HEADER_CODES.sub(" ", html.unescape(text.decode(errors="replace"))).split()
            if words not in ([], ["Page"]):
                remainder.add(label.decode(), [" ".join(words)])
    for part in _parts(package.names, r"xl/comments[^.]*\.xml"):
        for comment in package.xml(part).iterfind("{*}commentList/{*}comment"):
            remainder.add(f"Comment on {comment.get('ref')}", _paragraphs(comment, ("text",)))
    for part in _parts(package.names, r"xl/drawings/[^/]*\.xml"):
        remainder.add("Text box", _paragraphs(package.xml(part)))
    remainder.pictures += map(package.read, _parts(package.names, "xl/media/.+"))
    if _parts(package.names, r"xl/charts/[^/]*\.xml"):
        remainder.notices.append(CHART)


def _check_open_document(package: Package, given: _Given, remainders: list[Remainder]) -> None:
    content = package.xml("content.xml")
    slides = content.findall("{*}body/{*}presentation/{*}page")
    is_sheet = content.find("{*}body/{*}spreadsheet") is not None
    for root, remainder in zip(slides or [content], remainders):
        remainder.add("Other text", given.lacking(_paragraphs(root)))
        for comment in root.iterfind(".//{*}annotation"):
            remainder.add("Comment", _paragraphs(comment))
        for image in root.iterfind(".//{*}frame/{*}image[1]"):
            address = image.get("{http://www.w3.org/1999/xlink}href", "")
            is_preview = address.startswith(("ObjectReplacements", "Pictures/TablePreview"))
            if address in package.names and not is_preview:
                remainder.pictures.append(package.read(address))
        if _has(root, "deletion", "insertion"):
            remainder.notices.append(DELETED)
        if _has(root, "connector", "g"):
            remainder.notices.append(SHAPES)
        for embedded in root.iterfind(".//{*}frame/{*}object"):
            folder = embedded.get("{http://www.w3.org/1999/xlink}href", "").removeprefix("./").rstrip("/")
            chart = package.xml(f"{folder}/content.xml").find("{*}body/{*}chart")
            if chart is not None:
                remainder.add("Chart", _chart_lines(chart))
                remainder.notices.append(CHART)
    for area in package.xml("styles.xml").iterfind(".//{*}master-page/*"):
        label = local(area.tag).partition("-")[0]  # header, header-left, header-first, ...
        is_shown = "false" not in area.attrib.values()
        is_template = is_sheet and _has(area, "sheet-name", "page-number")  # every spreadsheet has these
        if label in ("header", "footer") and is_shown and not is_template:
            remainders[0].add(label.capitalize(), _paragraphs(area))


def _chart_lines(chart: Element) -> Iterator[str]:
    """An OpenDocument chart's titles, and the table that it is drawn from."""
    for title in chart.iterfind(".//{*}title"):
        yield from _paragraphs(title)
    for row in chart.iterfind(".//{*}table-row"):
        yield " | ".join(" ".join(_paragraphs(cell)) for cell in row)
