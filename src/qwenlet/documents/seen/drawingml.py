"""Colours and text in DrawingML (ECMA-376, part 1, 20.1 and 21.1), which slides and a workbook's drawings share."""

import colorsys
from collections.abc import Iterable, Mapping
from xml.etree.ElementTree import Element

from qwenlet.documents.office_package import local
from qwenlet.documents.seen.looks import BLACK, WHITE, Color, Look, RunMarker, Script, hex_color

FILLS = ("noFill", "solidFill", "gradFill", "blipFill", "pattFill", "grpFill")
WHOLE = 100_000  # 100%
USUAL_MAP = {"bg1": "lt1", "tx1": "dk1", "bg2": "lt2", "tx2": "dk2"}

Palette = Mapping[str, Color | None]  # by a theme's names, such as accent1


def theme_colors(theme: Element, names: Mapping[str, str] = USUAL_MAP) -> Palette:
    """A theme's colours, also under the `names` that a slide has for them."""
    own = {local(entry.tag): color_in(entry, {}) for entry in theme.iterfind("{*}themeElements/{*}clrScheme/*")}
    return own | {name: own.get(target) for name, target in names.items()}


def color_in(holder: Element | None, palette: Palette) -> Color | None:
    """The opaque colour that an element such as `solidFill` holds."""
    if holder is None or not len(holder):
        return None
    given = holder[0]
    value = given.get("lastClr") or given.get("val", "")
    color = palette.get(value) or hex_color(value) or {"white": WHITE, "black": BLACK}.get(value)
    changes = {local(change.tag): number(change.get("val")) / WHOLE for change in given}
    if color is None or changes.pop("alpha", 1) < 1 or changes.keys() - {"lumMod", "lumOff"}:
        return None
    return lightened(color, changes.get("lumMod", 1), changes.get("lumOff", 0))


def lightened(color: Color, factor: float, offset: float) -> Color:
    """A colour with its lightness multiplied, and then added to."""
    hue, lightness, saturation = colorsys.rgb_to_hls(*(level / 255 for level in color))
    changed = colorsys.hls_to_rgb(hue, min(max(lightness * factor + offset, 0), 1), saturation)
    red, green, blue = (round(level * 255) for level in changed)
    return red, green, blue


def number(text: str | None) -> float:
    """An integer, or a percentage in thousandths as integers give it. Anything else is 0."""
    try:
        return float(text[:-1]) * 1000 if text and text.endswith("%") else float(text or 0)
    except ValueError:
        return 0


def fill_among(holders: Iterable[Element | None]) -> Element | None:
    """The first fill that one of some elements has."""
    children = (child for holder in holders if holder is not None for child in holder)
    return next((child for child in children if local(child.tag) in FILLS), None)


def solid_color(fill: Element | None, palette: Palette) -> Color | None:
    """A fill's colour, if it has just one."""
    return color_in(fill, palette) if fill is not None and local(fill.tag) == "solidFill" else None


def is_hidden_shape(shape: Element) -> bool:
    """Whether a shape was hidden in the selection pane."""
    return any(entry.get("hidden") in ("1", "true") for entry in shape.iterfind("*/{*}cNvPr"))


def edit_text(body: Element, base: Look, palette: Palette, marker: RunMarker) -> None:
    """Changes the runs of a text. `base` is the look of one that has no formatting."""
    for paragraph in body.iterfind("{*}p"):
        level = max((int(number(entry.get("lvl"))) for entry in paragraph.iterfind("{*}pPr")), default=0)
        of_level = body.findall(f"{{*}}lstStyle/{{*}}lvl{level + 1}pPr/{{*}}defRPr")
        for run in paragraph:
            for text in run.iterfind("{*}t"):
                look = _run_look([*run.findall("{*}rPr"), *of_level], base, palette)
                text.text = marker.shown(text.text or "", look)


def _run_look(levels: list[Element], base: Look, palette: Palette) -> Look:
    given = {name: value for level in reversed(levels) for name, value in level.items()}
    fill = fill_among(levels)
    color = base.color if fill is None else solid_color(fill, palette)
    ground = base.ground
    if highlights := [highlight for level in levels for highlight in level.iterfind("{*}highlight")]:
        ground = color_in(highlights[0], palette)
        color = color or palette.get("tx1")
    is_clear = fill is not None and (
        local(fill.tag) == "noFill" or any(not number(alpha.get("val")) for alpha in fill.iterfind("*/{*}alpha"))
    )
    is_outlined = any(
        level.find(path) is not None for level in levels for path in ("{*}ln/{*}solidFill", "{*}effectLst/*")
    )
    if is_outlined:
        color = None
    if any(level.find("{*}hlinkClick") is not None for level in levels):
        color = palette.get("hlink")
    shift = number(given.get("baseline"))
    script: Script | None = "raised" if shift > 0 else "lowered" if shift else None
    points = number(given.get("sz")) / 100 or None
    return Look(
        is_clear and not is_outlined, color, ground, points, script, given.get("strike", "noStrike") != "noStrike"
    )


def edit_drawing(drawing: Element, palette: Palette, marker: RunMarker) -> None:
    """Changes the shapes that float over a sheet, where only their own fill is known."""
    for parent in list(drawing.iter()):
        for shape in list(parent):
            if is_hidden_shape(shape):
                marker.leave_out("".join(text.text or "" for text in shape.iterfind(".//{*}t")))
                parent.remove(shape)
            elif (body := shape.find("{*}txBody")) is not None:
                edit_text(body, Look(ground=solid_color(fill_among([shape.find("{*}spPr")]), palette)), palette, marker)
