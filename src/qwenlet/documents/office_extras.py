"""Finds what anydoc passes over, such as headers, comments and text boxes, so that it is added or said."""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

import anydoc

from qwenlet.documents.office_package import DIVIDER, OfficePackage, local

OLD_FORMATS = {
    "doc": "Headers, footers, comments and text boxes, if it has any, are left out. Save it as .docx to include them.",
    "ppt": "Pictures, charts and comments, if it has any, are left out, and text that is covered or has the colour of "
    "its ground is given as if it were seen. Save it as .pptx to mend both.",
    "xlsx": "Comments, pictures and charts, if it has any, are left out. Save it as .xlsx to include them.",
}
BINARY_WORKBOOK = (
    "Its numbers are given as displayed, so they may be rounded, or lack a sign that is only a colour. "
    "Hidden cells, comments and charts, if it has any, are left out. "
    "White text is given, and raised text is not marked. Save it as .xlsx to mend all of these."
)
CHART = "A chart is given only as its numbers. Export the file as a PDF to show its picture."
SHAPES = "A diagram is given only as its text. Export the file as a PDF to show its shapes and arrows."
DELETED = "It has tracked changes, and is read as if they were accepted."
MEDIA = "Sound or video in it is left out."
_WORDS = re.compile(r"\w+")
# Elements whose text is not part of their paragraph's, or is given in another form.
_UNSHOWN = ("annotation", "tracked-changes", "note", "Fallback", "del", "moveFrom", "instrText", "fld", "rPh", "oMath")


@dataclass
class OfficeExtras:
    """What belongs on a page, and is not among anydoc's blocks."""

    sections: list[str] = field(default_factory=list)
    pictures: list[bytes] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def add(self, label: str, paragraphs: Iterable[str]) -> None:
        """Adds a line for each distinct paragraph."""
        section = "\n".join(f"[{label}] {text}" for text in dict.fromkeys(paragraphs))
        if section and section not in self.sections[-8:]:  # each sheet may have the same header
            self.sections.append(section)


class _ParsedWords:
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


def extras_of(data: bytes, package: OfficePackage | None, given_text: str, num_pages: int) -> list[OfficeExtras]:
    """One for each slide, or one for the whole of any other file."""
    extras_by_page = [OfficeExtras() for _ in range(num_pages)]
    given = _ParsedWords(given_text)
    if not package:
        _check_unzipped(data, extras_by_page[0])
    elif package.kind == "pptx":
        for part, extras in zip(package.slides(), extras_by_page):
            _check_slide(package, part, given, extras)
    elif "content.xml" in package.names:
        _check_open_document(package, given, extras_by_page)
    elif any(part.startswith("xl/") for part in package.names):
        _check_workbook(package, extras_by_page[0])
    elif any(part.startswith("word/") for part in package.names):
        _check_word(package, given, extras_by_page[0])
    return extras_by_page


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


def _used_by(package: OfficePackage, part: str) -> list[str]:
    """The parts that a part still refers to, now that what is hidden is out of it."""
    values = {value for element in package.xml(part).iter() for value in element.attrib.values()}
    return [target for key, target in package.related(part).items() if key in values]


def _has(root: Element, *names: str) -> bool:
    return any(local(element.tag) in names for element in root.iter())


def _check_unzipped(data: bytes, extras: OfficeExtras) -> None:
    kind = anydoc.format_from_bytes(data) or "rtf"
    if kind in OLD_FORMATS:
        extras.notices.append(OLD_FORMATS[kind])
    elif re.search(rb"\{\\(header[lrf]?|footer[lrf]?|\*\\annotation)\b", data):
        extras.notices.append("Its headers, footers and comments are left out. Save it as .docx to include them.")


def _check_word(package: OfficePackage, given: _ParsedWords, extras: OfficeExtras) -> None:
    for part in package.matching(r"word/document\d*\.xml"):
        body = package.xml(part)
        extras.add("Other text", given.lacking(_paragraphs(body)))
        if _has(body, "del", "ins"):
            extras.notices.append(DELETED)
        if _has(body, "altChunk"):
            extras.notices.append("A file that was pasted into it whole is left out. Open it in Word, and save it.")
        if _has(body, "cNvCnPr", "wgp", "relIds"):  # a connector, a group of shapes, SmartArt
            extras.notices.append(SHAPES)
    for label, pattern in (("Header", r"header\d*"), ("Footer", r"footer\d*"), ("Comment", "comments")):
        parts = package.matching(rf"word/{pattern}\.xml")
        extras.add(label, (text for part in parts for text in _paragraphs(package.xml(part))))
        for part in parts:
            extras.pictures += map(package.read, _parts(_used_by(package, part), ".*/media/.*"))
    if package.matching(r"word/charts/[^/]*\.xml"):
        extras.notices.append(CHART)


def _check_slide(package: OfficePackage, part: str, given: _ParsedWords, extras: OfficeExtras) -> None:
    if not part:
        extras.notices.append("The slide is missing from the file. Save the file again.")
        return
    slide = package.xml(part)
    related = _used_by(package, part)
    extras.add("Other text", given.lacking(_paragraphs(slide)))
    for comments in _parts(package.related(part).values(), r"ppt/comments/.*\.xml"):
        extras.add("Comment", _paragraphs(package.xml(comments), ("p", "text")))
    for medium in _parts(related, "ppt/media/.*"):
        if re.search(r"\.(mp[34]|m4[av]|mov|wav|wm[av]|avi)$", medium):
            extras.notices.append(MEDIA)
        elif not medium.endswith((".svg", ".wdp")):  # each of these comes with a PNG of the same picture
            extras.pictures.append(package.read(medium))
    if _parts(related, r"ppt/charts/.*\.xml"):
        extras.notices.append(CHART)
    if _has(slide, "cxnSp", "grpSp", "relIds"):
        extras.notices.append(SHAPES)


def _check_workbook(package: OfficePackage, extras: OfficeExtras) -> None:
    if "xl/workbook.bin" in package.names:
        extras.notices.append(BINARY_WORKBOOK)
    for part in package.matching(r"xl/drawings/[^/]*\.vml"):
        if b'"Checkbox"' in (drawing := package.read(part)):
            extras.add("Check box", _check_boxes(drawing.decode(errors="replace")))
    for part in package.matching(r"xl/comments[^.]*\.xml"):
        for comment in package.xml(part).iterfind("{*}commentList/{*}comment"):
            extras.add(f"Comment on {comment.get('ref')}", _paragraphs(comment, ("text",)))
    hidden_parts: set[str] = set()
    for part in package.matching(r"xl/drawings/[^/]*\.xml"):
        extras.add("Text box", _paragraphs(package.xml(part)))
        hidden_parts |= set(package.related(part).values()) - set(_used_by(package, part))
    extras.pictures += [package.read(part) for part in package.matching("xl/media/.+") if part not in hidden_parts]
    if package.matching(r"xl/charts/[^/]*\.xml"):
        extras.notices.append(CHART)


def _check_boxes(drawing: str) -> Iterator[str]:
    """A sheet's check boxes, each with its caption and its row. Excel's VML is not always well-formed XML."""
    for shape in drawing.split("<v:shape "):
        anchor = re.search(r'"Checkbox".*?<x:Anchor>\s*\d+,\s*\d+,\s*(\d+)', shape, re.DOTALL)
        if anchor and "visibility:hidden" not in shape:
            caption = re.sub("<[^>]*>", " ", shape.partition(">")[2].partition("<x:ClientData")[0])
            mark = "[x]" if "<x:Checked>1" in shape else "[ ]"
            yield " ".join([mark, *html.unescape(caption).split(), f"(row {int(anchor[1]) + 1})"])


def _check_open_document(package: OfficePackage, given: _ParsedWords, extras_by_page: list[OfficeExtras]) -> None:
    content = package.xml("content.xml")
    pages = content.iterfind("{*}body/{*}presentation/{*}page")
    slides = [page for page in pages if page.findtext("*/*/{*}p") != DIVIDER]
    is_sheet = content.find("{*}body/{*}spreadsheet") is not None
    for root, extras in zip(slides or [content], extras_by_page):
        extras.add("Other text", given.lacking(_paragraphs(root)))
        for comment in root.iterfind(".//{*}annotation"):
            extras.add("Comment", _paragraphs(comment))
        for image in root.iterfind(".//{*}frame/{*}image[1]"):
            address = image.get("{http://www.w3.org/1999/xlink}href", "")
            is_preview = address.startswith(("ObjectReplacements", "Pictures/TablePreview"))
            if address in package.names and not is_preview:
                extras.pictures.append(package.read(address))
        if _has(root, "deletion", "insertion"):
            extras.notices.append(DELETED)
        if _has(root, "connector", "g"):
            extras.notices.append(SHAPES)
        for embedded in root.iterfind(".//{*}frame/{*}object"):
            folder = embedded.get("{http://www.w3.org/1999/xlink}href", "").removeprefix("./").rstrip("/")
            chart = package.xml(f"{folder}/content.xml").find("{*}body/{*}chart")
            if chart is not None:
                extras.add("Chart", _chart_lines(chart))
                extras.notices.append(CHART)
    for area in package.xml("styles.xml").iterfind(".//{*}master-page/*"):
        label = local(area.tag).partition("-")[0]  # header, header-left, header-first, ...
        is_shown = "false" not in area.attrib.values()
        is_template = is_sheet and _has(area, "sheet-name", "page-number")  # every spreadsheet has these
        if label in ("header", "footer") and is_shown and not is_template:
            extras_by_page[0].add(label.capitalize(), _paragraphs(area))


def _chart_lines(chart: Element) -> Iterator[str]:
    """An OpenDocument chart's titles, and the table that it is drawn from."""
    for title in chart.iterfind(".//{*}title"):
        yield from _paragraphs(title)
    for row in chart.iterfind(".//{*}table-row"):
        yield " | ".join(" ".join(_paragraphs(cell)) for cell in row)
