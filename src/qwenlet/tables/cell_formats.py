"""Gives an Excel cell as text, with the currency, unit or leading zeros that its number format adds."""

import datetime
import re
from functools import lru_cache
from typing import Any, NamedTuple

# One piece of a format: quoted or escaped text, a currency, padding, a colour or condition, or one character.
PIECE = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]|(General|.)', re.DOTALL | re.IGNORECASE)
DIGITS = "0#?"


class NumberFormat(NamedTuple):
    """What a format shows for a positive number."""

    prefix: str
    digits: str  # from its first digit's place to its last, such as `#,##0.00`
    suffix: str
    is_percent: bool


def shown(value: Any, number_format: str) -> str | None:
    """Returns a cell as text. Dates are in ISO's form, and no digit of a number is rounded away."""
    if value is None:
        return None
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _number(value, _read_format(number_format))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


@lru_cache(256)
def _read_format(number_format: str) -> NumberFormat:
    texts: list[str] = []
    places: list[int] = []  # of the digits among the texts
    is_percent = False
    for match in PIECE.finditer(number_format):
        code = match[4]
        if code == ";":
            break
        if code is None:
            texts.append(match[1] or match[2] or match[3] or "")
            continue
        if code in DIGITS or code.lower() == "general":
            places.append(len(texts))
        is_percent = is_percent or code == "%"
        texts.append(code)
    if not places:
        return NumberFormat("", "", "", False)
    start = places[0]
    end = places[-1] + 1
    suffix = "".join(texts[end:])
    if suffix.startswith(","):  # it shows thousands or millions, and its unit is true only of those
        return NumberFormat("".join(texts[:start]).lstrip(), "", "", is_percent)
    return NumberFormat("".join(texts[:start]).lstrip(), "".join(texts[start:end]), suffix.rstrip(), is_percent)


def _number(value: float, form: NumberFormat) -> str:
    if form.is_percent:
        return f"{100 * value:.12g}%"
    if re.fullmatch(r"0[0 ()./-]*0", form.digits) and not re.fullmatch(r"0+\.0+", form.digits) and _is_count(value):
        return form.prefix + _in_places(int(value), form.digits) + form.suffix
    has_unit = bool(form.prefix or form.suffix)
    text = str(abs(value)) if isinstance(value, int) else f"{abs(value):.15g}"
    fixed = re.fullmatch(r"([#,0]*0)(?:\.(0+))?", form.digits)
    if fixed and (has_unit or fixed[1] == "0"):
        num_decimals = len(fixed[2] or "")
        grouping = "," if "," in fixed[1] else ""
        if float(text) == round(float(text), num_decimals) and abs(value) < 1e15:
            text = f"{abs(value):{grouping}.{num_decimals}f}"
    sign = "-" if value < 0 else ""
    return sign + form.prefix + text + form.suffix


def _is_count(value: float) -> bool:
    return value >= 0 and float(value).is_integer()


def _in_places(value: int, pattern: str) -> str:
    """Fills a pattern such as `000-00-0000` from the right."""
    digits = list(str(value).zfill(pattern.count("0")))
    filled = [digits.pop() if char == "0" else char for char in reversed(pattern)]
    return "".join(digits) + "".join(reversed(filled))
