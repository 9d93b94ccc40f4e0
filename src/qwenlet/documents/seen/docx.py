"""Word's files (ECMA-376, part 1, 17.3 and 17.7)."""

from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

from qwenlet.documents.office_package import OfficePackage, attribute, local
from qwenlet.documents.seen.drawingml import USUAL_MAP, Palette, color_in, theme_colors
from qwenlet.documents.seen.looks import BLACK, WHITE, Color, Look, RunMarker, Script, hex_color

OFF = ("0", "false", "off")
HIGHLIGHTS = {"black": "000000", "blue": "0000FF", "cyan": "00FFFF", "green": "00FF00", "magenta": "FF00FF"}
HIGHLIGHTS |= {"red": "FF0000", "yellow": "FFFF00", "white": "FFFFFF", "darkBlue": "000080", "darkCyan": "008080"}
HIGHLIGHTS |= {"darkGreen": "008000", "darkMagenta": "800080", "darkRed": "800000", "darkYellow": "808000"}
HIGHLIGHTS |= {"darkGray": "808080", "lightGray": "C0C0C0"}
SCRIPTS: dict[str, Script] = {"superscript": "raised", "subscript": "lowered"}
THEME_NAMES = USUAL_MAP | {"background1": "lt1", "text1": "dk1", "background2": "lt2", "text2": "dk2"}
THEME_NAMES |= {"light1": "lt1", "dark1": "dk1", "light2": "lt2", "dark2": "dk2"}
LEAST_SHIFT = 4  # half points; less is a nudge
BACKDROP_EMU = 3_600_000  # 10 cm: a drawing in a header that is this tall reaches under the body
STRUCTURE = ("rPr", "t", "fldChar", "instrText")  # what a hidden run keeps

Properties = dict[str, Element]  # by their names


class _Styles:
    """The document's styles, each with what it is based on."""

    def __init__(self, root: Element) -> None:
        self._styles = {attribute(style, "styleId"): style for style in root.iterfind("{*}style")}
        self._resolved: dict[tuple[str, str], Properties] = {}
        self.defaults = _properties(root.find("{*}docDefaults/{*}rPrDefault/{*}rPr"))
        defaults = (key for key, style in self._styles.items() if attribute(style, "default") in ("1", "true", "on"))
        self.normal = next((key for key in defaults if attribute(self._styles[key], "type") == "paragraph"), "")

    def chain(self, key: str) -> list[Element]:
        """A style, after those that it is based on."""
        chain: list[Element] = []
        while key in self._styles and self._styles[key] not in chain:
            chain.insert(0, self._styles[key])
            key = _value(chain[0].find("{*}basedOn"))
        return chain

    def properties(self, key: str, kind: str) -> Properties:
        if (key, kind) not in self._resolved:
            levels = (_properties(style.find(f"{{*}}{kind}")) for style in self.chain(key))
            self._resolved[key, kind] = {name: value for level in levels for name, value in level.items()}
        return self._resolved[key, kind]


@dataclass(frozen=True)
class _Surroundings:
    """What a run takes from the paragraph, cell and box around it."""

    grounds: tuple[Color | None, ...] = ()  # the innermost last
    paragraph_style: str = ""
    has_table_colors: bool = False  # its table's style colours some of the text


def edit_document(package: OfficePackage, marker: RunMarker) -> None:
    """Changes a document's body, notes, headers, footers and comments."""
    main = package.main_part
    related = [part for part in package.related(main).values() if part.endswith(".xml")]
    roots = {part: package.xml(part) for part in [main, *related] if not part.startswith("customXml")}
    styles = _Styles(next((root for root in roots.values() if local(root.tag) == "styles"), Element("styles")))
    page = hex_color(attribute(roots[main].find("{*}background"), "color")) or WHITE
    headers = [root for root in roots.values() if local(root.tag) in ("hdr", "ftr")]
    has_backdrop = roots[main].find("{*}background/*") is not None or any(map(_has_backdrop, headers))
    palette = theme_colors(roots.get(package.related_of_kind(main, "theme"), Element("theme")), THEME_NAMES)
    editor = _Editor(styles, palette, marker, None if has_backdrop else page)
    for part, root in roots.items():
        if local(root.tag) in ("document", "hdr", "ftr", "footnotes", "endnotes", "comments"):
            editor.edit_part(root)
            package.replace(part, root)


def _has_backdrop(header: Element) -> bool:
    extents = header.iterfind(".//{*}anchor/{*}extent")
    return any(_number(extent.get("cy", "")) > BACKDROP_EMU for extent in extents)


class _Editor:
    """Goes through the parts of one document, its body first."""

    def __init__(self, styles: _Styles, palette: Palette, marker: RunMarker, page: Color | None) -> None:
        self._styles = styles
        self._palette = palette
        self._marker = marker
        self._page = page
        self._has_backdrop = False  # a drawing on this page, over which text may lie
        self._num_drawings = 0  # in this part
        self._hidden_notes: set[tuple[str, str]] = set()  # each by its kind and its id

    def edit_part(self, root: Element) -> None:
        self._has_backdrop = False
        self._num_drawings = len(root.findall(".//{*}drawing"))
        for note in list(root):
            if (local(note.tag), attribute(note, "id")) in self._hidden_notes:
                self._leave_out(root, note)
        self._edit(root, _Surroundings())

    def _edit(self, parent: Element, around: _Surroundings) -> None:
        for element in list(parent):
            match local(element.tag):
                case "r":
                    self._edit_run(element, around)
                case "p":
                    self._edit_paragraph(element, around)
                case "tbl":
                    self._edit(element, self._in_table(element, around))
                case "tr" if _is_on(element.find("{*}trPr/{*}hidden")):
                    self._leave_out(parent, element)
                case "tr":
                    self._edit(element, _shaded(around, element.find("{*}tblPrEx/{*}shd")))
                case "tc":
                    self._edit(element, _shaded(around, element.find("{*}tcPr/{*}shd")))
                case "drawing" | "pict" if _is_hidden_drawing(element):
                    self._leave_out(parent, element)
                case "txbxContent":
                    self._edit(element, _Surroundings(around.grounds[-1:]))
                case "drawing" | "pict":
                    self._edit(element, _Surroundings((self._box_ground(element, around),)))
                case _ if len(element):
                    self._edit(element, around)

    def _leave_out(self, parent: Element, element: Element) -> None:
        self._marker.leave_out("".join(element.itertext()))
        parent.remove(element)

    def _in_table(self, table: Element, around: _Surroundings) -> _Surroundings:
        """Which cells a style shades is not worked out, so their ground is unknown."""
        chain = self._styles.chain(_value(table.find("{*}tblPr/{*}tblStyle")))
        fills = (_fill(shading) for style in chain for shading in style.iterfind(".//{*}shd"))
        around = _shaded(around, table.find("{*}tblPr/{*}shd"))
        if any(fill not in ((), (WHITE,)) for fill in fills):
            around = replace(around, grounds=(None,))
        return replace(around, has_table_colors=any(style.find(".//{*}color") is not None for style in chain))

    def _box_ground(self, drawing: Element, around: _Surroundings) -> Color | None:
        """What is behind the text of a drawing, if it is one plain box."""
        shapes = drawing.findall(".//{*}spPr")
        if len(shapes) != 1:
            return None
        if shapes[0].find("{*}noFill") is not None:
            return self._page if self._num_drawings == 1 and not around.grounds else None
        return color_in(shapes[0].find("{*}solidFill"), self._palette)

    def _edit_paragraph(self, paragraph: Element, around: _Surroundings) -> None:
        if paragraph.find("{*}r/{*}lastRenderedPageBreak") is not None:
            self._has_backdrop = False
        floating = paragraph.findall(".//{*}anchor/{*}wrapNone") or [
            shape for shape in paragraph.iterfind("{*}r/{*}pict/*") if "absolute" in shape.get("style", "")
        ]
        self._has_backdrop = self._has_backdrop or bool(floating)
        own = _properties(paragraph.find("{*}pPr"))
        style = _value(own.get("pStyle")) or self._styles.normal
        shading = (self._styles.properties(style, "pPr") | own).get("shd")
        self._edit(paragraph, _shaded(replace(around, paragraph_style=style), shading))
        if not floating and any(attribute(each, "type") == "page" for each in paragraph.iterfind("{*}r/{*}br")):
            self._has_backdrop = False

    def _edit_run(self, run: Element, around: _Surroundings) -> None:
        look = self._look(_properties(run.find("{*}rPr")), around)
        if run.tag.endswith("math}r"):  # a formula has its own way to raise
            look = Look(look.is_hidden)
        for child in list(run):
            name = local(child.tag)
            if name == "t" and not look.is_plain:
                child.text = self._marker.shown(child.text or "", look)
                child.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
            elif look.is_hidden and name not in STRUCTURE:
                self._hidden_notes.add((name.removesuffix("Reference"), attribute(child, "id")))
                self._leave_out(run, child)
        if any(local(child.tag) not in STRUCTURE for child in run):
            self._edit(run, around)

    def _look(self, own: Properties, around: _Surroundings) -> Look:
        of_paragraph = self._styles.properties(around.paragraph_style, "rPr")
        of_run = self._styles.properties(_value(own.get("rStyle")), "rPr")
        given = self._styles.defaults | of_paragraph | of_run | own

        def is_on(name: str) -> bool:
            """Two styles that both set one of these cancel each other."""
            cancels = name not in own and _is_on(of_paragraph.get(name)) and _is_on(of_run.get(name))
            return _is_on(given.get(name)) and not cancels

        highlight = hex_color(HIGHLIGHTS.get(_value(given.get("highlight"))))
        own_grounds = (highlight,) if highlight else _fill(given.get("shd"))
        ground = (None if self._has_backdrop else self._page, *around.grounds, *own_grounds)[-1]
        color = self._color(given.get("color"))
        is_clear = (
            "textFill" in given and given["textFill"].find("{*}noFill") is not None and "textOutline" not in given
        )
        if around.has_table_colors and "color" not in own | of_run:
            color = None
        if color is None and own_grounds:  # automatic text turns white on a dark cell, but a bar over a run hides it
            color = BLACK
        shift = _number(_value(given.get("position")))
        script = SCRIPTS.get(_value(given.get("vertAlign")))
        if not script and abs(shift) >= LEAST_SHIFT:
            script = "raised" if shift > 0 else "lowered"
        points = _number(_value(given.get("sz"))) / 2 or None
        return Look(is_on("vanish") or is_clear, color, ground, points, script, is_on("strike") or is_on("dstrike"))

    def _color(self, element: Element | None) -> Color | None:
        """A theme's colour overrules the value beside it, which is only taken for a tint or a shade of one."""
        is_changed = attribute(element, "themeTint") or attribute(element, "themeShade")
        of_theme = None if is_changed else self._palette.get(attribute(element, "themeColor"))
        return of_theme or hex_color(_value(element))


def _is_hidden_drawing(drawing: Element) -> bool:
    is_hidden = any(each.get("hidden") in ("1", "true") for each in drawing.iterfind("*/{*}docPr"))
    return is_hidden or any("visibility:hidden" in shape.get("style", "") for shape in drawing)


def _shaded(around: _Surroundings, shading: Element | None) -> _Surroundings:
    return replace(around, grounds=around.grounds + _fill(shading))


def _fill(shading: Element | None) -> tuple[Color | None, ...]:
    """The ground that a shading adds: none, a colour, or None for a pattern."""
    pattern = _value(shading)
    if pattern == "solid":
        return (hex_color(attribute(shading, "color")) or BLACK,)
    if pattern not in ("", "clear", "nil"):
        return (None,)
    fill = hex_color(attribute(shading, "fill"))
    return (fill,) if fill and pattern != "nil" else ()


def _properties(element: Element | None) -> Properties:
    return {} if element is None else {local(child.tag): child for child in element}


def _value(element: Element | None) -> str:
    return attribute(element, "val")


def _is_on(element: Element | None) -> bool:
    return element is not None and _value(element) not in OFF


def _number(text: str) -> int:
    return int(text) if text.removeprefix("-").isdecimal() else 0
