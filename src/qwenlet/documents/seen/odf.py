"""OpenDocument's texts, slides and cells (ODF 1.3, part 3, 16 and 20)."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from xml.etree.ElementTree import Element

from qwenlet.documents.office_package import ODF, OfficePackage, attribute, local
from qwenlet.documents.seen.looks import BLACK, WHITE, Color, Look, RunMarker, Script, hex_color
from qwenlet.documents.seen.shapes import Box, Shape, ground_of, is_out_of_sight

FAMILIES = {"p": "paragraph", "h": "paragraph", "span": "text", "a": "text", "section": "section", "table": "table"}
FAMILIES |= {"table-row": "table-row", "table-cell": "table-cell"}
SHAPES = ("frame", "custom-shape", "rect", "ellipse", "circle", "polygon", "path", "regular-polygon", "caption")
POINTS_BY_UNIT = {"pt": 1.0, "pc": 12.0, "in": 72.0, "cm": 72 / 2.54, "mm": 72 / 25.4, "px": 0.75}
LEAST_SHIFT_PERCENT = 8

Style = dict[str, str]  # by the kind of properties and the name, such as `text color`


class Styles:
    """Styles, each with what it inherits. Of two with one name, the later counts."""

    def __init__(self, *holders: Element | None) -> None:
        styles = [style for holder in holders if holder is not None for style in holder]
        self._styles = {
            (attribute(style, "family") or local(style.tag), attribute(style, "name")): style for style in styles
        }
        self._resolved: dict[tuple[str, str], Style] = {}

    def get(self, family: str, name: str) -> Style:
        """A style's properties. The default of a family has no name."""
        if (family, name) not in self._resolved:
            self._resolved[family, name] = {}  # ends a circle of parents
            style = self._styles.get((family, name), Element("absent"))
            inherited = self.get(family, attribute(style, "parent-style-name")) if name else {}
            own = {
                f"{local(group.tag).removesuffix('-properties')} {local(key)}": value
                for group in style
                for key, value in group.items()
            }
            if "text color" in own:
                own.setdefault("text use-window-font-color", "false")
                own.setdefault("text opacity", "100%")
            if any(attribute(image, "href") or len(image) for image in style.iterfind("*/{*}background-image")):
                own["picture"] = "true"
            self._resolved[family, name] = inherited | own
        return self._resolved[family, name]

    def of_shape(self, shape: Element) -> Style:
        if name := shape.get(f"{{{ODF}:presentation:1.0}}style-name"):
            return self.get("presentation", name)
        return self.get("graphic", attribute(shape, "style-name"))


def styled(look: Look, style: Style) -> Look:
    """The look of text in a style, within text of another look."""
    if not style:
        return look
    color = hex_color(style.get("text color")) or look.color
    is_automatic = style.get("text use-window-font-color") == "true"
    if is_automatic:
        color = None
    is_clear = style.get("text opacity") == "0%" and not is_automatic  # LibreOffice gives automatic text none either
    ground = _ground(style, look.ground)
    if own_ground := hex_color(style.get("text background-color")):
        ground = own_ground
        color = color or BLACK
    is_hidden = is_clear or style.get("text display", "none" if look.is_hidden else "true") == "none"
    points = _points(style["text font-size"]) if "text font-size" in style else look.points
    script = _script(style["text text-position"]) if "text text-position" in style else look.script
    is_struck = style.get("text text-line-through-style", "solid" if look.is_struck else "none") != "none"
    return Look(is_hidden, color, ground, points, script, is_struck)


def _ground(style: Style, behind: Color | None) -> Color | None:
    if "picture" in style:
        return None
    for kind in ("paragraph", "table-cell", "table-row", "table", "section", "graphic", "drawing-page", "page-layout"):
        fill = style.get(f"{kind} fill", "none")
        if fill != "none":
            is_plain = fill == "solid" and style.get(f"{kind} opacity", "100%") == "100%"
            return hex_color(style.get(f"{kind} fill-color")) if is_plain else None
        if color := hex_color(style.get(f"{kind} background-color")):
            return color
    return behind


def _script(position: str) -> Script | None:
    shift = position.partition(" ")[0]
    percent = re.fullmatch(r"(-?\d*\.?\d+)%", shift)
    if shift == "super" or (percent and float(percent[1]) >= LEAST_SHIFT_PERCENT):
        return "raised"
    return "lowered" if shift == "sub" or (percent and float(percent[1]) <= -LEAST_SHIFT_PERCENT) else None


def _points(length: str) -> float | None:
    match = re.fullmatch(r"(-?\d*\.?\d+)(pt|pc|in|cm|mm|px)", length)
    return float(match[1]) * POINTS_BY_UNIT[match[2]] if match else None


class TextEditor:
    """Changes paragraphs, and whatever holds them."""

    def __init__(self, styles: Styles, marker: RunMarker) -> None:
        self._styles = styles
        self._marker = marker

    def edit(self, element: Element, look: Look, is_text: bool = False) -> None:
        """`look` is the element's own, and `is_text` says whether it lies within a paragraph."""
        if is_text and element.text:
            element.text = self._marker.shown(element.text, look)
        for child in element:
            if is_text and child.tail:
                child.tail = self._marker.shown(child.tail, look)
            self._edit_child(child, look, is_text)

    def _edit_child(self, element: Element, around: Look, is_text: bool) -> None:
        name = local(element.tag)
        look = around
        if name in FAMILIES and attribute(element, "style-name"):
            look = styled(around, self._styles.get(FAMILIES[name], attribute(element, "style-name")))
        if name == "table" and attribute(element, "template-name"):
            look = replace(look, color=None, ground=None)
        if is_hidden(element) or (look.is_hidden and name not in ("p", "h", "span")):  # those may hold shown text
            self.leave_out(element)
        elif name in SHAPES or name == "g":
            self.edit(element, Look(ground=_ground(self._styles.of_shape(element), None)))
        elif name in ("note", "annotation"):
            self.edit(element, Look(ground=None))
        else:
            self.edit(element, look, is_text or name in ("p", "h"))

    def leave_out(self, element: Element) -> None:
        """Empties an element. It stays, since text may follow it and a cell holds its column."""
        is_picture = element.find(".//{*}image") is not None
        self._marker.leave_out("picture" if is_picture else "".join(element.itertext()))
        element.text = None
        element[:] = []
        if local(element.tag) in ("a", "note", "hidden-text"):
            element.tag = f"{{{ODF}:text:1.0}}span"


def is_hidden(element: Element) -> bool:
    """Whether an element's own attributes hide it."""
    name = local(element.tag)
    if name in ("p", "h"):
        return any(attribute(field, "is-hidden") == "true" for field in element.iterfind("{*}hidden-paragraph"))
    if name in ("section", "hidden-text") and attribute(element, "is-hidden") == "true":
        return True
    return name in ("section", "g", *SHAPES) and attribute(element, "display") in ("none", "printer")


def _styles(common: Element, own: Element) -> Styles:
    return Styles(common.find("{*}styles"), own.find("{*}automatic-styles"))


def edit_text_document(package: OfficePackage, marker: RunMarker) -> None:
    """Changes a text's body, headers and footers."""
    common = package.xml("styles.xml")
    page_styles = _styles(common, common)
    pages = [
        page_styles.get(family, attribute(page, key))
        for page in common.iterfind("{*}master-styles/{*}master-page")
        for family, key in (("page-layout", "page-layout-name"), ("drawing-page", "style-name"))
    ]
    is_white = all(_ground(page, WHITE) == WHITE for page in pages)
    content = package.xml("content.xml")
    for part, root, path in (("content.xml", content, "{*}body"), ("styles.xml", common, "{*}master-styles")):
        styles = _styles(common, root)
        for body in root.findall(path):
            shapes = (shape for shape in body.iter() if local(shape.tag) in SHAPES)
            has_backdrop = any(styles.of_shape(shape).get("graphic wrap") == "run-through" for shape in shapes)
            is_plain_page = is_white and not has_backdrop and root is content
            TextEditor(styles, marker).edit(body, Look(ground=WHITE if is_plain_page else None))
            package.replace(part, root)


def edit_slides(package: OfficePackage) -> list[RunMarker | None]:
    """Changes each slide. Returns what was done to each, or None for a hidden one."""
    common = package.xml("styles.xml")
    content = package.xml("content.xml")
    styles = _styles(common, content)
    master_styles = _styles(common, common)
    masters = {attribute(master, "name"): master for master in common.iterfind("{*}master-styles/{*}master-page")}
    markers: list[RunMarker | None] = []
    for slide in content.iterfind("{*}body/{*}presentation/{*}page"):
        style = styles.get("drawing-page", attribute(slide, "style-name"))
        if style.get("drawing-page visibility") == "hidden":
            markers.append(None)
            continue
        markers.append(marker := RunMarker())
        master = masters.get(attribute(slide, "master-page-name"), Element("absent"))
        page = _ground(style, _ground(master_styles.get("drawing-page", attribute(master, "style-name")), WHITE))
        layout = master_styles.get("page-layout", attribute(master, "page-layout-name"))
        width, height = (_points(layout.get(f"page-layout page-{side}", "")) for side in ("width", "height"))
        fixed = [each for each in _shapes_in(master) if not attribute(each, "class")]
        below = [_shape(each, master_styles, ()) for each in fixed]
        _edit_slide(slide, styles, below, page, Box(0, 0, width, height) if width and height else None, marker)
    package.replace("content.xml", content)
    return markers


def _edit_slide(
    slide: Element, styles: Styles, below: list[Shape], page: Color | None, bounds: Box | None, marker: RunMarker
) -> None:
    editor = TextEditor(styles, marker)
    for hidden in [element for element in slide.iter() if is_hidden(element)]:
        editor.leave_out(hidden)
    animated = [target for element in slide.iter() if (target := attribute(element, "targetElement"))]
    elements = list(_shapes_in(slide))
    shapes = [_shape(element, styles, animated) for element in elements]
    for index, (element, shape) in enumerate(zip(elements, shapes)):
        if is_out_of_sight(shape, shapes[index + 1 :], bounds):
            editor.leave_out(element)
        else:
            look = styled(Look(), styles.of_shape(element))
            editor.edit(element, replace(look, ground=ground_of(shape, below + shapes[:index], page)))
    for notes in slide.iterfind("{*}notes"):
        editor.edit(notes, Look(ground=None))


def _shapes_in(group: Element) -> Iterator[Element]:
    for element in group:
        if local(element.tag) in ("g", "a"):
            yield from _shapes_in(element)
        elif local(element.tag) in SHAPES and not is_hidden(element):
            yield element


def _shape(element: Element, styles: Styles, animated: Sequence[str]) -> Shape:
    lengths = [_points(attribute(element, name)) for name in ("x", "y", "width", "height")]
    known = [length for length in lengths if length is not None]
    box = Box(*known) if len(known) == len(lengths) and attribute(element, "id") not in animated else None
    if any(local(child.tag) in ("image", "object", "table") for child in element):
        return Shape(box, is_painted=True)
    style = styles.of_shape(element)
    is_painted = style.get("graphic fill", "none" if local(element.tag) == "frame" else "solid") != "none"
    geometry = attribute(element.find("{*}enhanced-geometry"), "type")
    is_rectangle = local(element.tag) in ("rect", "frame") or geometry in ("rectangle", "ooxml-rect")
    has_text = any("".join(paragraph.itertext()).strip() for paragraph in element.iterfind(".//{*}p"))
    return Shape(box, is_painted, _ground(style, None) if is_painted else None, is_rectangle, has_text)
