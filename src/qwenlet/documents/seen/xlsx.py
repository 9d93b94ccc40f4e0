"""The looks of the cells of Excel's workbooks (ECMA-376, part 1, 18.8)."""

from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element

from openpyxl.styles.colors import COLOR_INDEX

from qwenlet.documents.office_package import local
from qwenlet.documents.seen.drawingml import Palette, lightened, number
from qwenlet.documents.seen.looks import BLACK, WHITE, Color, Look, Script, hex_color

THEME_ORDER = ["lt1", "dk1", "lt2", "dk2", *(f"accent{index}" for index in range(1, 7)), "hlink", "folHlink"]
SCRIPTS: dict[object, Script] = {"superscript": "raised", "subscript": "lowered", 1: "raised", 2: "lowered"}
SOLID = 1  # among the patterns of an .xls file


class CellLooks:
    """The looks of an .xlsx file's styles and runs."""

    def __init__(self, styles: Element, palette: Palette) -> None:
        self._palette = {"lt1": WHITE, "dk1": BLACK, **palette}
        own = [entry.get("rgb") for entry in styles.iterfind("{*}colors/{*}indexedColors/*")]
        self._indexed = dict(enumerate(map(hex_color, own or COLOR_INDEX[:64]))) | {64: BLACK, 65: WHITE}
        fonts = dict(enumerate(styles.iterfind("{*}fonts/{*}font")))
        grounds = dict(enumerate(map(self._ground, styles.iterfind("{*}fills/{*}fill"))))
        self.by_style = {
            str(index): self.of_font(
                fonts.get(int(style.get("fontId", 0))), grounds.get(int(style.get("fillId", 0)), WHITE)
            )
            for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        }

    def of_font(self, font: Element | None, ground: Color | None) -> Look:
        """The look of a cell's font, or of a run's, which takes nothing from its cell's."""
        given = {} if font is None else {local(entry.tag): entry for entry in font}
        values = {name: entry.get("val", "1") for name, entry in given.items()}
        return Look(
            color=self._color(given["color"]) if "color" in given else BLACK,
            ground=ground,
            points=number(values.get("sz")) or None,
            script=SCRIPTS.get(values.get("vertAlign")),
            is_struck=values.get("strike") in ("1", "true"),
        )

    def _ground(self, fill: Element) -> Color | None:
        pattern = fill.find("{*}patternFill")
        if pattern is None:
            return None if len(fill) else WHITE
        kind = pattern.get("patternType", "none")
        color = pattern.find("{*}fgColor")
        if kind == "solid":
            return BLACK if color is None else self._color(color)
        return WHITE if kind == "none" else None

    def _color(self, given: Element) -> Color | None:
        if "theme" in given.attrib:
            color = self._palette.get(dict(enumerate(THEME_ORDER)).get(int(given.attrib["theme"]), ""))
        elif "indexed" in given.attrib:
            color = self._indexed.get(int(given.attrib["indexed"]))
        else:
            color = hex_color(given.get("rgb"))
        tint = number(given.get("tint"))
        return lightened(color, 1 - abs(tint), max(tint, 0)) if color and tint else color


def xls_look(book: Any, style: Any, font_index: int) -> Look:
    """The look of a font in a cell of xlrd's."""
    pattern = style.background.fill_pattern
    ground = book.colour_map.get(style.background.pattern_colour_index) if pattern == SOLID else None
    look = Look(ground=ground if pattern else WHITE)
    if font_index >= len(book.font_list):
        return look
    font = book.font_list[font_index]
    color = book.colour_map.get(font.colour_index) or BLACK
    script = SCRIPTS.get(font.escapement)
    return replace(look, color=color, points=font.height / 20 or None, script=script, is_struck=bool(font.struck_out))
