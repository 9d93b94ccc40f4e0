"""Reads numbers and dates as people write them, and says when one could mean two things."""

import datetime
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Self, TypeVar

from qwenlet.core.errors import RequestError
from qwenlet.documents.amounts import CURRENCY, DASH

AMOUNT = re.compile(
    rf"(?P<before>[-+]?) ?{CURRENCY}? ?(?P<inside>-?) ?(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?)(?P<power>e[-+]?\d{{1,3}})?"
    rf" ?(?P<after>-?) ?(?:{CURRENCY}|%)? ?(?P<last>-?)",
    re.IGNORECASE | re.ASCII,
)
MAX_NUMBER_CHARACTERS = 100
TRUTHS = dict.fromkeys(("true", "yes", "y", "1", "wahr", "vrai", "verdadero"), True)
TRUTHS |= dict.fromkeys(("false", "no", "n", "0", "falsch", "faux", "falso"), False)
NUMERIC_DATE = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?: 0?0:00(?::00)?)?", re.ASCII)
_MONTH = r"[^\W\d_]{3,12}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|er|º)?"
DATE = re.compile(
    r"\d{4}(?:[./-]\d\d?){2}|\d{4}(?:\. \d\d?){2}|\d\d? ?[./-] ?\d\d? ?[./-] ?(?:\d{4}|\d\d)"
    r"|\d{4} ?[年년] ?\d\d? ?[月월] ?\d\d? ?[日일]"
    rf"|{_DAY}(?:\.? ?| (?:day )?of | de |[-/]){_MONTH}(?:,? ?| del? | ['’]|[-/])(?:\d{{4}}|\d\d)"
    rf"|(?<![^\W\d_]){_MONTH} ?{_DAY} ?(?:, ?| )\d{{4}}|\d{{4}}[- ]{_MONTH}[- ]\d\d?",
    re.IGNORECASE,
)
WHOLE_DATE = re.compile(rf"(?:[^\W\d_]+, )?({DATE.pattern})(?:[ T]0?0:00(?::00)?)?", DATE.flags)
DATE_ORDERS = ("dmy", "mdy", "ymd")
CENTURY_PIVOT = 69  # a year of two digits from this one on is in the 1900s, as in POSIX
LANGUAGES = "de fr es it pt nl sv da nb fi pl cs sk hu ro tr el ru uk id ms"  # whose months are known, beside English

Reading = TypeVar("Reading")


class WrittenFloat(float):
    """A number from JSON that remembers how it was written, since 12500.00 is more precise than 12500.0."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def read_number(text: str, decimal_mark: str) -> Decimal | None:
    """Returns the number that a whole text is, if its decimal mark is this one. The other mark may group digits."""
    text = re.sub(rf"\({DASH}\)|{DASH}", "-", unicodedata.normalize("NFKC", text)).replace("’", "'").strip()
    in_brackets = text.startswith("(") and text.endswith(")")  # an accountant's minus
    if len(text) > MAX_NUMBER_CHARACTERS:
        return None
    match = AMOUNT.fullmatch(text[1:-1].strip() if in_brackets else text)
    if not match:
        return None
    whole, _, fraction = match["digits"].partition(decimal_mark)
    grouped = re.fullmatch(r"\d*|[1-9]\d{0,2}([.,' ])(?:\d{3}\1)*\d{3}|[1-9]\d?(?:,\d\d)+,\d{3}", whole)
    if not grouped or not re.fullmatch(r"\d*", fraction):
        return None
    digits = re.sub(r"\D", "", whole) or "0"
    sign = match["before"] + match["inside"] + match["after"] + match["last"]
    if len(sign) > 1:
        return None
    return Decimal(f"{'-' if in_brackets else sign}{digits}.{fraction}{match['power'] or ''}")


@cache
def _months(languages: str) -> dict[str, int]:
    """Returns the months by their names and abbreviations, without those that mean two."""
    from babel.dates import get_month_names

    numbers = defaultdict(set)
    forms = itertools.product(languages.split(), ("wide", "abbreviated"), ("format", "stand-alone"))
    for language, width, context in forms:
        for number, name in get_month_names(width, context, language).items():  # type: ignore[arg-type]
            numbers[name.casefold().rstrip(".")].add(number)
    return {name: min(found) for name, found in numbers.items() if len(found) == 1}


def month_number(name: str) -> int | None:
    """Returns the number of a month that is named in English, or else in one of `LANGUAGES`."""
    return _months("en").get(name.casefold()) or _months(LANGUAGES).get(name.casefold())


def date_readings(text: str) -> dict[str, datetime.date]:
    """Returns the dates that a whole text can be, by the order of their parts, or under "" if it shows the order."""
    match = WHOLE_DATE.fullmatch(text)
    if not match:
        return {}
    bare = re.sub(r"(?i)(?<=\d)(st|nd|rd|th|er)\b|\b(day|del)\b", " ", match[1])
    parts = re.findall(r"\d+|[^\W\d_]{3,}", bare)
    if len(parts) != len("dmy"):
        return {}
    if len(parts[0]) == 4 and parts[0].isdecimal():
        orders = {"": "ymd"}
    elif not (parts[0].isdecimal() and parts[1].isdecimal()):
        orders = {"": "dmy" if parts[0].isdecimal() else "mdy"}
    elif "." not in match[1]:
        orders = {order: order for order in DATE_ORDERS if order != "ymd" or len(parts[2]) == 2}
    elif len("".join(parts)) > 5:  # a shorter one is a version, such as 1.2.10
        orders = {"dmy": "dmy"} if int(parts[1]) <= 12 else {"mdy": "mdy"}
    else:
        return {}
    readings = {}
    for name, order in orders.items():
        year, month, day = (parts[order.index(letter)] for letter in "ymd")
        century = 0 if len(year) > 2 else 1900 if int(year) >= CENTURY_PIVOT else 2000
        with suppress(ValueError):
            number = int(month) if month.isdecimal() else month_number(month) or 0
            readings[name] = datetime.date(century + int(year), number, int(day))
    return readings


def _likely(readings: Mapping[str, Reading]) -> Mapping[str, Reading]:
    """A year of two digits comes first only where nothing else fits, or where that is known."""
    return {name: value for name, value in readings.items() if name != "ymd"} or readings


@dataclass(frozen=True)
class Spelling:
    """How a table or a document writes numbers and dates. None means that it does not tell."""

    decimal_mark: str | None = "."
    date_order: str | None = None

    @classmethod
    def agreed(cls, readings: Iterable[Mapping[str, object]]) -> "Spelling":
        """Learns from the numbers and dates that can be read in only one way, if they agree."""
        return cls._of_names({name for likely in map(_likely, readings) if len(likely) == 1 for name in likely})

    @classmethod
    def common(cls, parts: Iterable["Spelling"]) -> "Spelling":
        """Returns what the parts of one text tell, if they agree."""
        return cls._of_names({name for part in parts for name in (part.decimal_mark, part.date_order) if name})

    @classmethod
    def _of_names(cls, sure: set[str]) -> "Spelling":
        marks = sure & {".", ","}
        orders = sure & {*DATE_ORDERS}
        return cls(marks.pop() if len(marks) == 1 else None, orders.pop() if len(orders) == 1 else None)

    @classmethod
    def of(cls, cells: Iterable[str], separator: str) -> "Spelling":
        """Learns from a table's cells. If no number tells, the mark is a point, unless semicolons hint at commas."""
        readings = [found for cell in cells for found in (number_readings(cell), date_readings(cell)) if found]
        has_marks = any(found.keys() in ({"."}, {","}) for found in readings)
        return cls.agreed(readings).over(cls(None if has_marks or separator == ";" else "."))

    def over(self, other: "Spelling") -> "Spelling":
        """Returns this spelling, with the other's where it does not tell."""
        return Spelling(self.decimal_mark or other.decimal_mark, self.date_order or other.date_order)

    def chosen(self, readings: Mapping[str, Reading]) -> Reading | None:
        """Returns the reading that is meant, or None if that is not certain."""
        for name in (self.decimal_mark, self.date_order):
            if name and name in readings:
                return readings[name]
        values = set(_likely(readings).values())
        return values.pop() if len(values) == 1 else None

    def number(self, text: str) -> Decimal | None:
        """Returns the number that a cell is, and raises if it could be two."""
        return self._only(text, number_readings(text), "--decimal point or --decimal comma")

    def date(self, text: str) -> datetime.date | None:
        """Returns the date that a cell is, and raises if it could be two."""
        return self._only(text, date_readings(text), "--dates dmy or --dates mdy")

    def _only(self, text: str, readings: Mapping[str, Reading], flags: str) -> Reading | None:
        value = self.chosen(readings)
        if readings and value is None:
            raise RequestError(f"{text!r} could be {alternatives(readings)}. Say which with {flags}.")
        return value


def alternatives(readings: Mapping[str, object]) -> str:
    """Returns the likely readings, for a sentence."""
    return " or ".join(map(str, _likely(readings).values()))


def number_readings(text: str) -> dict[str, Decimal]:
    """Returns the numbers that a whole text can be, by their decimal marks."""
    return {mark: number for mark in ".," if (number := read_number(text, mark)) is not None}
