"""Gives a spreadsheet's cell as text, with the unit that its number format adds (ECMA-376, part 1, 18.8.31).

It differs from what Excel displays where that loses something: no digit is rounded away, a sign that is only a colour
or brackets becomes a minus, and dates are in ISO's form. That is why no library for displaying cells is used.
"""

import datetime
import operator
import re
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import WINDOWS_EPOCH, from_excel

from qwenlet.documents.seen.looks import BLACK, WHITE, Look

SECTION = re.compile(r'(?:^|;)((?:"[^"]*"|[\\_*].|\[[^\]]*\]|[^;])*)', re.DOTALL)
PIECE = re.compile(
    r"""
    "(?P<quoted>[^"]*)" | \\(?P<escaped>.) | \[\$(?P<currency>[^\]-]*)[^\]]*\]
    | \[(?P<comparison><>|[<>]=?|=)\ *(?P<bound>[-+]?\d*\.?\d+(?:e[-+]?\d+)?)\]
    | \[(?P<color>black|blue|cyan|green|magenta|red|white|yellow|color\ ?\d+)\]
    | [_*]. | \[[^\]]*\]  # padding, or a language
    | (?P<place>General | [0\#?.,@] | (?<=[0\#?])(?:e[-+] | /[1-9]\d* | /(?=[\#?])))
    | (?P<other>.)
    """,
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
COMPARISONS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, "<>": operator.ne}
COMPARISONS |= {">": operator.gt, ">=": operator.ge}
LABEL = re.compile(r"[^\s()+\-−$¢-¥₠-⃀]+")  # a word or an arrow, but no sign and no currency's symbol
FORMAT_COLORS = {"white": WHITE, "color2": WHITE, "black": BLACK, "color1": BLACK}  # the others are taken to show
PLACE = "\0"
LEAST_POSITIVE = 5e-324
MAX_EXPONENT = 20  # a number beyond it, either way, is not written out in zeros


class Section(NamedTuple):
    """The part of a format that is for some of the values, such as the negative ones."""

    condition: tuple[str, float] | None
    prefix: str
    places: str  # such as `#,##0.00`
    mask: str  # the same with PLACE for each, and with the text among them, as in a telephone number
    suffix: str
    is_percent: bool
    color: str | None  # such as red


def cell_text(value: str | float, number_format: str, epoch: datetime.datetime = WINDOWS_EPOCH) -> str:
    """Returns a cell's value as text. Dates are counted from the `epoch`."""
    if isinstance(value, str):
        section = _text_section(number_format)
        return (section.prefix + value + section.suffix) if section and value else value
    if number_format == "General" and isinstance(value, int) and abs(value) < 10**MAX_EXPONENT:
        return str(value)
    if not _is_date(number_format):
        return _signed(value, _number_sections(number_format))
    with suppress(OverflowError, ValueError):
        return date_text(from_excel(value, epoch, timedelta=is_timedelta_format(number_format)))
    return cell_text(value, "General")


def formatted_look(value: str | float, number_format: str, look: Look) -> Look:
    """The look that a format gives a value: one such as `;;;` hides it, and `[White]` colours it.

    A zero that is not shown, as is the custom in accounts, is no secret, and stays.
    """
    if not re.search(r'[;\["]', number_format):
        return look
    if isinstance(value, str):
        codes = SECTION.findall(number_format)
        section = _section(codes[3]) if len(codes) > 3 else _text_section(number_format)
    else:
        sections = _number_sections(number_format)
        section = _section_for(value, sections)
        if value == 0 and _is_blank(section):
            section = sections[0]
    if section and _is_blank(section):
        return replace(look, is_hidden=True)
    return replace(look, color=FORMAT_COLORS.get(section.color)) if section and section.color else look


def _is_blank(section: Section) -> bool:
    return not (section.places or section.prefix.strip())


def date_text(value: datetime.date | datetime.time | datetime.timedelta) -> str:
    """A date without its midnight, a time of day, or a duration in hours, minutes and seconds."""
    if isinstance(value, datetime.timedelta):
        hours, rest = divmod(abs(value), datetime.timedelta(hours=1))
        sign = "-" if value.days < 0 else ""
        return f"{sign}{hours}{str(rest).removeprefix('0')}"
    return str(value).removesuffix(" 00:00:00")


@lru_cache(256)
def _is_date(number_format: str) -> bool:
    """Places for digits outweigh a unit that is not quoted, as in `0.00 USD`, but not those of a second."""
    has_digits = re.search(r"#|(?<![.0])0", _number_sections(number_format)[0].places)
    return is_date_format(number_format) and not has_digits


@lru_cache(256)
def _text_section(number_format: str) -> Section | None:
    return next((section for section in map(_section, SECTION.findall(number_format)) if "@" in section.places), None)


@lru_cache(256)
def _number_sections(number_format: str) -> list[Section]:
    """The sections for numbers. Unless they say otherwise, they are for positive ones, negative ones and zero."""
    sections = [section for section in map(_section, SECTION.findall(number_format)[:3]) if "@" not in section.places]
    implied = [(">" if len(sections) == 3 else ">=", 0.0), ("<", 0.0)]
    for index, section in enumerate(sections[:-1]):
        sections[index] = section._replace(condition=section.condition or implied[index])
    return [*sections, _section("General")]


@lru_cache(256)
def _section(code: str) -> Section:
    condition = None
    color = None
    places = ""
    text = ""
    is_percent = False
    for piece in PIECE.finditer(code):
        if piece["comparison"]:
            condition = piece["comparison"], float(piece["bound"])
        elif piece["color"]:
            color = piece["color"].lower().replace(" ", "")
        elif piece["place"]:
            places += piece["place"]
            text += PLACE
        else:
            is_percent = is_percent or piece["other"] == "%"
            text += piece["quoted"] or piece["escaped"] or piece["currency"] or piece["other"] or ""
    start = text.find(PLACE) if places else len(text)
    end = text.rfind(PLACE) + 1 if places else len(text)
    return Section(condition, text[:start].lstrip(), places, text[start:end], text[end:].rstrip(), is_percent, color)


def _section_for(value: float, sections: list[Section]) -> Section:
    for section in sections:
        if not section.condition or COMPARISONS[section.condition[0]](value, section.condition[1]):
            break
    return section


def _signed(value: float, sections: list[Section]) -> str:
    """A negative number gets a minus, unless a section that is only for such numbers has a label for it, as DR is."""
    section = _section_for(value, sections)
    if value == 0 and "0" not in section.places and not LABEL.search(section.prefix):  # a dash, or nothing
        section = sections[0]
    if not section.places:
        plain = cell_text(value, "General")
        return f"{section.prefix.strip()} ({plain})" if LABEL.search(section.prefix) else plain
    positive = _section_for(abs(value), sections)
    if section is positive or section is _section_for(LEAST_POSITIVE, sections):
        sign = "-" if value < 0 else ""
        return sign + _unsigned(value, section).removeprefix("-")
    if _labels(section) - _labels(positive):
        return _unsigned(value, section)
    prefix = re.sub(r"[(\-−]", "", section.prefix).lstrip()
    suffix = section.suffix.replace(")", "", section.prefix.count("("))
    return "-" + _unsigned(value, section._replace(prefix=prefix, suffix=re.sub(r"^[-−]| *[-−]$", "", suffix)))


def _labels(section: Section) -> set[str]:
    return set(LABEL.findall(f"{section.prefix} {section.suffix}".casefold().replace("%", " ")))


def _unsigned(value: float, section: Section) -> str:
    """A number with all the 15 digits that Excel keeps, and with as many zeros as its format asks for."""
    number = abs(Decimal(value if isinstance(value, int) else f"{value:.15g}"))
    if section.is_percent:
        number = number.scaleb(2)
    if LABEL.search(section.suffix):  # thousands or millions are given as such only if something says so
        number = number.scaleb(-3 * len("".join(re.findall(r",+(?=\.|$)", section.places))))
    if not number.is_finite() or abs(number.adjusted()) > MAX_EXPONENT:
        return f"{section.prefix}{number.normalize():g}{section.suffix}"
    whole, _, decimals = f"{number.normalize():f}".partition(".")
    if not re.search("[e/]", section.places, re.IGNORECASE):  # General, a power of ten or a fraction
        whole_places, point, decimal_places = section.places.partition(".")
        whole = whole.zfill(whole_places.count("0"))
        decimals = decimals.ljust(decimal_places.count("0"), "0")
        if section.mask.strip(PLACE) and not (point or decimals):
            whole = _in_mask(whole, section.mask)
        elif "," in whole_places.rstrip(",") and (section.prefix or section.suffix):  # a bare number stays parsable
            whole = f"{int(whole):,}"
    return section.prefix + whole + (f".{decimals}" if decimals else "") + section.suffix


def _in_mask(whole: str, mask: str) -> str:
    """Fills a mask, such as that of `000-00-0000`, from the right."""
    digits = list(whole)
    filled = [(digits.pop() if digits else "") if char == PLACE else char for char in reversed(mask)]
    return ("".join(digits) + "".join(reversed(filled))).strip()
