"""PowerPoint's slides (ECMA-376, part 1, 19.3)."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple
from xml.etree.ElementTree import Element

from qwenlet.documents.office_package import OfficePackage, local
from qwenlet.documents.seen.drawingml import (
    USUAL_MAP,
    Palette,
    color_in,
    edit_drawing,
    edit_text,
    fill_among,
    is_hidden_shape,
    number,
    solid_color,
    theme_colors,
)
from qwenlet.documents.seen.looks import WHITE, Color, Look, RunMarker
from qwenlet.documents.seen.shapes import Box, Shape, ground_of, is_out_of_sight

EMU_PER_POINT = 12_700
SOLID_BACKGROUND = "1001"  # the first of a theme's background styles

Transform = Callable[[Box], Box | None]  # from the coordinates of a group to those of the slide


class _Placed(NamedTuple):
    parent: Element
    element: Element
    shape: Shape


def edit_slides(package: OfficePackage) -> list[RunMarker | None]:
    """Changes each slide and its notes. Returns what was done to each, or None for a hidden one."""
    size = package.xml(package.main_part).find("{*}sldSz")
    bounds = None if size is None else Box(0, 0, *(number(size.get(side)) / EMU_PER_POINT for side in ("cx", "cy")))
    shared = cache(package.xml)  # layouts, masters and themes
    markers: list[RunMarker | None] = []
    for part in package.slides():
        slide = package.xml(part)
        if slide.get("show") in ("0", "false"):
            markers.append(None)
            continue
        markers.append(marker := RunMarker())
        layout = package.related_of_kind(part, "slideLayout")
        master = package.related_of_kind(layout, "slideMaster")
        editor = _SlideEditor(slide, [shared(layout), shared(master)], shared(package.related_of_kind(master, "theme")))
        editor.edit(bounds, marker)
        if part:
            package.replace(part, slide)
        if notes_part := package.related_of_kind(part, "notesSlide"):
            edit_drawing(notes := package.xml(notes_part), {}, marker)
            package.replace(notes_part, notes)
    return markers


class _SlideEditor:
    """A slide, on its layout and its master."""

    def __init__(self, slide: Element, templates: list[Element], theme: Element) -> None:
        self._slide = slide
        self._templates = templates
        maps = (root.find(path) for root in [slide, *templates] for path in ("*/{*}overrideClrMapping", "{*}clrMap"))
        self._palette: Palette = theme_colors(
            theme, next((each.attrib for each in maps if each is not None), USUAL_MAP)
        )
        self._animated = {target.get("spid") for target in slide.iterfind("{*}timing//{*}spTgt")}

    def edit(self, bounds: Box | None, marker: RunMarker) -> None:
        below = [
            placed.shape
            for template in reversed(self._templates)
            for placed in self._placed(template.find("{*}cSld/{*}spTree"), lambda box: box, RunMarker())
            if _placeholder(placed.element) is None
        ]
        own = list(self._placed(self._slide.find("{*}cSld/{*}spTree"), lambda box: box, marker))
        shapes = [placed.shape for placed in own]
        page = self._background()
        for index, (parent, element, shape) in enumerate(own):
            if is_out_of_sight(shape, shapes[index + 1 :], bounds):
                _leave_out(parent, element, marker)
                continue
            for body in element.iterfind("{*}txBody"):
                ground = ground_of(shape, below + shapes[:index], page)
                edit_text(body, Look(color=self._text_color(element), ground=ground), self._palette, marker)
            for cell in element.iterfind(".//{*}tc"):
                ground = solid_color(fill_among([cell.find("{*}tcPr")]), self._palette)
                for body in cell.iterfind("{*}txBody"):
                    edit_text(body, Look(ground=ground), self._palette, marker)

    def _background(self) -> Color | None:
        for root in [self._slide, *self._templates]:
            for background in root.iterfind("{*}cSld/{*}bg/*"):
                if local(background.tag) == "bgRef":
                    return color_in(background, self._palette) if background.get("idx") == SOLID_BACKGROUND else None
                return solid_color(fill_among([background]), self._palette)
        return self._palette.get("bg1", WHITE)

    def _text_color(self, element: Element) -> Color | None:
        """That of text with none of its own. What a placeholder inherits is not followed."""
        if _placeholder(element) is not None:
            return None
        font = element.find("{*}style/{*}fontRef")
        return self._palette.get("tx1") if font is None else color_in(font, self._palette)

    def _placed(self, group: Element | None, transform: Transform, marker: RunMarker) -> Iterator[_Placed]:
        """Yields a group's shapes from the lowest up, and takes out those that are hidden."""
        for element in [] if group is None else list(group):
            assert group is not None
            name = local(element.tag)
            is_still = all(entry.get("id") not in self._animated for entry in element.iterfind("*/{*}cNvPr"))
            own = transform if is_still else lambda _: None
            if is_hidden_shape(element):
                _leave_out(group, element, marker)
            elif name == "grpSp":
                yield from self._placed(element, _within(element.find("{*}grpSpPr/{*}xfrm"), own), marker)
            elif name in ("AlternateContent", "Choice", "Fallback"):  # one shape twice, which must not cover itself
                yield from self._placed(element, lambda _: None, marker)
            elif name in ("sp", "pic", "graphicFrame"):
                yield _Placed(group, element, self._shape(element, own))

    def _shape(self, element: Element, transform: Transform) -> Shape:
        levels = [element, *self._inherited(element)]
        frames = (level.find(path) for level in levels for path in ("{*}spPr/{*}xfrm", "{*}xfrm"))
        box = _box(next((frame for frame in frames if frame is not None), None))
        box = box and transform(box)
        if local(element.tag) != "sp":
            return Shape(box, is_painted=True)
        fill = fill_among(level.find("{*}spPr") for level in levels)
        styles = [style for level in levels for style in level.iterfind("{*}style/{*}fillRef")]
        if fill is None and styles:  # a theme's styles after the first are gradients
            is_painted = styles[0].get("idx") != "0"
            color = color_in(styles[0], self._palette) if styles[0].get("idx") == "1" else None
        else:
            is_painted = fill is not None and local(fill.tag) != "noFill"
            color = solid_color(fill, self._palette)
        is_rectangle = element.find("{*}spPr/{*}prstGeom[@prst='rect']") is not None
        return Shape(box, is_painted, color, is_rectangle, bool(_text(element).strip()))

    def _inherited(self, element: Element) -> Iterator[Element]:
        """A placeholder's counterparts: on the layout by its index, and on the master by its type."""
        wanted = _placeholder(element)
        for template, key, default in zip(self._templates, ("idx", "type"), ("0", "body")):
            for shape in template.iterfind("{*}cSld/{*}spTree/{*}sp") if wanted is not None else ():
                found = _placeholder(shape)
                if found is not None and wanted is not None and found.get(key, default) == wanted.get(key, default):
                    wanted = found
                    yield shape
                    break


def _placeholder(element: Element) -> Element | None:
    return element.find("*/{*}nvPr/{*}ph")


def _text(element: Element) -> str:
    return "".join(text.text or "" for text in element.iterfind(".//{*}t"))


def _leave_out(parent: Element, element: Element, marker: RunMarker) -> None:
    marker.leave_out(_text(element) or ("picture" if element.find(".//{*}blip") is not None else ""))
    parent.remove(element)


def _box(frame: Element | None, corner_name: str = "off", size_name: str = "ext") -> Box | None:
    if frame is None or number(frame.get("rot")):
        return None
    corner = frame.find(f"{{*}}{corner_name}")
    size = frame.find(f"{{*}}{size_name}")
    if corner is None or size is None:
        return None
    lengths = (corner.get("x"), corner.get("y"), size.get("cx"), size.get("cy"))
    return Box(*(number(length) / EMU_PER_POINT for length in lengths))


def _within(frame: Element | None, outer: Transform) -> Transform:
    placed = _box(frame)
    own = _box(frame, "chOff", "chExt")
    is_flipped = frame is not None and bool({frame.get("flipH"), frame.get("flipV")} & {"1", "true"})

    def transform(box: Box) -> Box | None:
        if is_flipped or not (placed and own and own.width and own.height):
            return None
        across = placed.width / own.width
        down = placed.height / own.height
        left = placed.left + (box.left - own.left) * across
        top = placed.top + (box.top - own.top) * down
        return outer(Box(left, top, box.width * across, box.height * down))

    return transform
