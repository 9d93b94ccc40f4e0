"""Reads numbers and dates as people write them, and says when one could mean two things."""

import datetime
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from qwenlet.core.errors import RequestError

CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺]|EUR|USD|GBP|CHF|JPY|CNY|CAD|AUD|INR|PLN|SEK|NOK|DKK|CZK|BRL|MXN|zł|kr|Kč)"
AMOUNT = re.compile(
    rf"(?P<before>[-+]?) ?{CURRENCY}? ?(?P<inside>-?)(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?)(?P<power>e[-+]?\d{{1,3}})?"
    rf"(?P<after>-?) ?(?:{CURRENCY}|%)?",
    re.IGNORECASE | re.ASCII,
)
MAX_NUMBER_CHARACTERS = 100
TRUTHS = dict.fromkeys(("true", "yes", "y", "1", "wahr", "vrai", "verdadero"), True)
TRUTHS |= dict.fromkeys(("false", "no", "n", "0", "falsch", "faux", "falso"), False)
NUMERIC_DATE = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?: 0?0:00(?::00)?)?", re.ASCII)
DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d 00:00:00", "%Y-%m-%dT00:00:00"),
    *("%d %B %Y", "%d %b %Y", "%B %d, %Y", "%b %d, %Y", "%d-%b-%Y", "%d-%b-%y"),
    *("%B %d %Y", "%b %d %Y", "%d. %B %Y", "%d %b %y", "%A, %B %d, %Y", "%A, %d %B %Y"),
)


class WrittenFloat(float):
    """A number from JSON that remembers how it was written, since 12500.00 is more precise than 12500.0."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def read_number(text: str, decimal_mark: str) -> Decimal | None:
    """Returns the number that a whole text is, if its decimal mark is this one. The other mark may group digits."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'").strip()
    in_brackets = text.startswith("(") and text.endswith(")")  # an accountant's minus
    match = AMOUNT.fullmatch(text[1:-1] if in_brackets else text) if len(text) <= MAX_NUMBER_CHARACTERS else None
    if not match:
        return None
    whole, _, fraction = match["digits"].partition(decimal_mark)
    grouped = re.fullmatch(r"\d*|[1-9]\d{0,2}([.,' ])(?:\d{3}\1)*\d{3}|[1-9]\d?(?:,\d\d)+,\d{3}", whole)
    if not grouped or not re.fullmatch(r"\d*", fraction):
        return None
    digits = re.sub(r"\D", "", whole) or "0"
    sign = match["before"] + match["inside"] + match["after"]
    if len(sign) > 1:
        return None
    return Decimal(f"{'-' if in_brackets else sign}{digits}.{fraction}{match['power'] or ''}")


def read_date(text: str, day_first: bool) -> datetime.date | None:
    """Returns the date that a whole text is. `day_first` decides for one that is all digits and ends in its year."""
    if not (6 <= len(text) <= 30 and re.search(r"\d\d", text)):
        return None
    text = re.sub(r"(?<=\d)(st|nd|rd|th)( of)?\b", "", text)
    formats: Iterable[str] = DATE_FORMATS
    if match := NUMERIC_DATE.fullmatch(text):
        first, separator, second, year = match.groups()
        if separator == "." and len(year) == 2 and len(first + second) < 4:  # a version, such as 1.2.10
            return None
        text = f"{first} {second} {year}"
        order = "%d %m" if day_first or separator == "." else "%m %d"
        formats = [f"{order} %Y" if len(year) == 4 else f"{order} %y"]
    for form in formats:
        with suppress(ValueError):
            return datetime.datetime.strptime(text, form).date()
    return None


@dataclass(frozen=True)
class Spelling:
    """How one table writes numbers and dates. None means that its cells do not tell."""

    decimal_mark: str | None = "."
    day_first: bool | None = None

    @classmethod
    def of(cls, cells: Iterable[str], separator: str) -> "Spelling":
        """Learns from the cells that can be read in only one way. Semicolons hint at decimal commas, and no more."""
        marks = set()
        orders = set()
        for cell in cells:
            fitting_marks = [mark for mark in ".," if read_number(cell, mark) is not None]
            if len(fitting_marks) == 1:
                marks.add(fitting_marks[0])
            if NUMERIC_DATE.fullmatch(cell):
                fitting_orders = [order for order in (True, False) if read_date(cell, order)]
                if len(fitting_orders) == 1:
                    orders.add(fitting_orders[0])
        if not marks and separator != ";":
            marks.add(".")
        return cls(marks.pop() if len(marks) == 1 else None, orders.pop() if len(orders) == 1 else None)

    def number(self, text: str) -> Decimal | None:
        """Returns the number that a cell is, and raises if it could be two."""
        with_point = read_number(text, ".")
        with_comma = read_number(text, ",")
        if with_point is None or with_comma is None or with_point == with_comma:
            return with_comma if with_point is None else with_point
        if self.decimal_mark is None:
            raise RequestError(
                f"{text!r} could be {with_point} or {with_comma}. Say which with --decimal point or --decimal comma."
            )
        return with_point if self.decimal_mark == "." else with_comma

    def date(self, text: str) -> datetime.date | None:
        """Returns the date that a cell is, and raises if it could be two."""
        day_first = read_date(text, True)
        month_first = read_date(text, False)
        if day_first is None or month_first is None or day_first == month_first:
            return day_first or month_first
        if self.day_first is None:
            raise RequestError(
                f"{text!r} could be {day_first} or {month_first}. Say which with --dates dmy or --dates mdy."
            )
        return day_first if self.day_first else month_first
