"""Finds the dates and numbers in running text, and gives the value of one as a document or a model writes it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any, Literal

from qwenlet.documents.amounts import CURRENCY, DASH
from qwenlet.tables.spelling import DATE, Spelling, WrittenFloat, alternatives, date_readings, number_readings

Kind = Literal["date", "number", "integer"]

DATE_IN_TEXT = re.compile(rf"(?<![\d.,/])(?=({DATE.pattern})(?![\d/]|[.,]\d))", DATE.flags)
TIME = re.compile(r"(?<!\d)\d\d?:\d\d(:\d\d)?(?!\d)")
SIGN = rf"(?<![\w)]){DASH}(?!-)|\({DASH}\) ?"
# A dash with a space is a sign where it begins or ends a table's cell. Elsewhere it may only part two things.
SPACED_SIGN = rf"(?:(?<=\|)|(?<=\| ))(?:{CURRENCY} )?{DASH} (?=(?:{CURRENCY} ?)?[\d.,'’ ]+(?:{CURRENCY}|%)? ?\|)"
SIGNED = rf"(?:{SIGN}|{SPACED_SIGN}|\( ?)(?:{CURRENCY} ?)?|(?<!\w){CURRENCY}{DASH}"
BEFORE = rf"(?:{SIGNED}|(?<=[A-Za-z]\.)|(?<![\w.,^])(?:{CURRENCY})?)"
CLOSING = rf"(?: ?{CURRENCY})?(?: \|)? ?\)"  # tables in company filings give it a cell of its own
AFTER = rf"(?![.,]?\d)(?:[-−](?![\w-])|(?: ?{CURRENCY})? ?{DASH}(?= ?\||$)|{CLOSING})?"
# The second reads 1 200.50 as one number, where the first reads two.
NUMBERS = (
    re.compile(rf"{BEFORE}(?:\d+(?:[.,'’]\d+)*|\.\d+)(?:[eE][-+]?\d\d?)?{AFTER}"),
    re.compile(rf"{BEFORE}\d{{1,3}}(?:[ \u00a0\u202f]\d{{3}})+(?:[.,]\d+)?{AFTER}"),
)
# These change what the digits beside them mean: scales, parts of a currency's unit, bounds, and a letter among digits.
SCALE = re.compile(
    r"(?<![a-z])(k|mn?|bn|mio|mrd|mld|mill?|tsd|[tkm](eur|usd|chf|gbp)|(m|b|tr)illions?|(hundred|thousand|dozen|lakh|crore)s?"
    r"|cents?|pence|cr|dr)\b|(?<=\d)p\b|[万億亿千½¼¾^¢<>≤≥]|\d(?!m[23]\b|e\d)[a-z]\d",
    re.IGNORECASE,
)
FIRST_DAY = re.compile(r"(?<![\d:])\d\d?(st|nd|rd|th|\.)? ?([-–&]|to|and) ?$")  # before the date that ends a span
NOTHING = ("", "-", "null", "none", "n/a", "na", "unknown")  # what models write for a value that is not there


@dataclass(frozen=True)
class Printed:
    """A date or a number in a text."""

    start: int
    end: int
    text: str
    readings: Mapping[str, date | Decimal]  # by the order of its parts, or by its decimal mark


def find_printed(text: str, kind: Kind) -> list[Printed]:
    """Returns a text's dates, or else its numbers, of which none is a piece of a date or a time."""
    dates: list[Printed] = []
    for match in DATE_IN_TEXT.finditer(text):
        if not (dates and match.start() < dates[-1].end) and (readings := date_readings(match[1])):
            dates.append(Printed(*match.span(1), match[1], readings))
    if kind == "date":
        return dates
    characters = list(text)
    for start, end in [*((one.start, one.end) for one in dates), *(time.span() for time in TIME.finditer(text))]:
        characters[start:end] = "\0" * (end - start)
    return sorted(_numbers("".join(characters)), key=lambda number: number.start)


def _numbers(text: str) -> Iterator[Printed]:
    for match in (match for pattern in NUMBERS for match in pattern.finditer(text)):
        start, end = match.span()
        opening = re.match(rf"\((?!{DASH}\)) ?", match[0])
        closing = re.search(f"{CLOSING}$", match[0])
        if not (opening and closing) or _is_in_sentence(text, start, end):
            start += len(opening[0]) if opening else 0
            end -= len(closing[0]) if closing else 0
        spelled = text[start:end]
        if readings := number_readings(spelled.replace("|", "")):
            yield Printed(start, end, spelled, readings)


def _is_in_sentence(text: str, start: int, end: int) -> bool:
    """Whether brackets stand in running text, where they are no minus: thirty (30) days."""
    before = text[max(start - 5, 0) : start]
    follows_word = re.search(r"[^\W\d_] $", before) and not re.search(rf"\b{CURRENCY} $", before)
    return bool(follows_word and re.match(r"[.,;]| [a-z]", text[end : end + 2]))


def spelling_in(text: str) -> Spelling:
    """Returns how a text writes dates and numbers, as far as those that have only one reading agree."""
    return Spelling.agreed(one.readings for kind in ("date", "number") for one in find_printed(text, kind))


def only_printed(text: str, kind: Kind) -> Printed | None:
    """Returns the one date or number in a short text, which may have a unit, a weekday or a time beside it."""
    text = re.sub(rf"^(\D*{DASH}) +", r"\1", text)  # on its own, a dash before a number is its sign
    found = find_printed(text, kind)
    longest = max(found, key=lambda one: one.end - one.start, default=None)
    if not longest or any(one.start < longest.start or one.end > longest.end for one in found):
        return None
    means_more = FIRST_DAY.search(text[: longest.start]) if kind == "date" else SCALE.search(text)
    return None if means_more else longest


def is_nothing(value: Any) -> bool:
    """Whether a model's value says that there is none."""
    return value is None or (isinstance(value, str) and value.strip().lower() in NOTHING)


def parse_printed(text: str, kind: Kind, spelling: Spelling) -> Any:
    """Returns the JSON value of a date or a number. Raises ValueError, with a clause, unless there is just one."""
    printed = only_printed(text, kind)
    readings = dict(printed.readings) if printed else {}
    if kind == "integer":
        readings = {mark: one for mark, one in readings.items() if isinstance(one, Decimal) and one == int(one)}
    if not readings:
        raise ValueError(f"{text!r:.80} cannot be read as {'a whole number' if kind == 'integer' else f'a {kind}'}")
    value = spelling.chosen(readings)
    if value is None:
        fix = ", which --date-order would settle" if kind == "date" else ""
        raise ValueError(f"{text!r:.80} could be {alternatives(readings)}{fix}")
    if isinstance(value, date):
        return value.isoformat()
    return int(value) if kind == "integer" else WrittenFloat(f"{value:f}")


def same_printed(text: str, kind: Kind, among: list[Printed]) -> list[Printed]:
    """Returns those that a model may have copied, or rewritten, as this text. If some are exact copies, only those."""
    wanted = only_printed(text, kind)
    if not wanted:
        return []
    exact = [one for one in among if one.text.casefold() == wanted.text.casefold() or one.readings == wanted.readings]
    if exact or kind != "date":
        return exact or [one for one in among if set(one.readings.values()) & set(wanted.readings.values())]
    return [one for one in among if _parts(one) & _parts(wanted)]


def _parts(printed: Printed) -> set[tuple[int, frozenset[int]]]:
    """Returns a date's readings as a year with a day and a month, which a model may have taken for each other."""
    return {(one.year, frozenset((one.month, one.day))) for one in printed.readings.values() if isinstance(one, date)}
