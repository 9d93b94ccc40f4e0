"""Tells a user's correction of a cell from what a spreadsheet does to a CSV file on saving it, such as 00417 to 417."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import ROUND_DOWN, ROUND_HALF_UP, Context, Decimal
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.tables.rows import as_text, is_filled
from qwenlet.tables.spelling import NUMERIC_DATE, TRUTHS, Spelling, date_readings, month_number, read_number

KEPT_DIGITS = 15  # of a number in Excel; the rest become zeros
SHOWN_DIGITS = 9  # at least, of a long fraction
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
TIME = re.compile(r"(?P<date>.*?)[ T]?(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d))?")
WITH_MONTH_NAME = re.compile(r"(\d{1,2}[-. ]+)?[A-Za-z]{3}([- ]\d\d)?")  # as in 4-Mar, which 3/4 becomes


@dataclass(frozen=True)
class Resaving:
    """How the program that last saved a table writes values."""

    separator: str  # none for a format that keeps its cells' types, and so changes no value
    date_order: str | None = None

    @classmethod
    def of(cls, separator: str, pairs: Iterable[tuple[Any, Any]]) -> "Resaving":
        """Learns the order of dates from pairs of a value as it was written and its cell now."""
        votes = Counter[str]()
        for written, cell in pairs:
            if isinstance(cell, str) and NUMERIC_DATE.fullmatch(cell) and ISO_DATE.fullmatch(as_text(written)):
                readings = date_readings(cell)
                votes.update([order for order, date in readings.items() if str(date) == written] or list(readings))
        if votes["dmy"] == votes["mdy"]:
            return cls(separator)
        return cls(separator, "dmy" if votes["dmy"] > votes["mdy"] else "mdy")

    def restored(self, written: Any, cell: Any) -> Any:
        """Returns the written value if a cell is only that, saved again, and else the correction, in the same type."""
        if comparable(cell) == comparable(written):
            return written
        if isinstance(written, dict | list) and isinstance(cell, str):
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        if isinstance(written, list) and isinstance(cell, list) and written:
            return [self.restored(written[min(index, len(written) - 1)], item) for index, item in enumerate(cell)]
        if isinstance(written, dict) and isinstance(cell, dict):
            return {name: self.restored(written.get(name), item) for name, item in cell.items()}
        if not isinstance(cell, str):
            return cell
        if self.separator and self._is_resaved(comparable(written), cell):
            return written
        if not (is_filled(cell) or isinstance(written, str)):
            return None
        if isinstance(written, bool):
            return TRUTHS.get(cell.lower(), cell)
        with suppress(RequestError):  # it could mean two things, so it stays as it was typed
            if isinstance(written, int | float):
                return self._number(written, cell)
            if self.separator and ISO_DATE.fullmatch(as_text(written)):
                return str(Spelling(None, self.date_order).date(cell) or cell)
        return cell

    def _number(self, written: float, cell: str) -> Any:
        number = Spelling(None if self.separator == ";" else ".").number(cell)
        if number is None or not re.fullmatch(r"-?(0|[1-9]\d*)([.,]\d+)?", cell):
            return cell
        if float(number) == written:
            return written
        return int(number) if cell.lstrip("-").isdecimal() else float(number)

    def _is_resaved(self, text: str, cell: str) -> bool:
        if text.lower() in ("true", "false"):
            return cell.isupper() and TRUTHS.get(cell.lower()) is TRUTHS[text.lower()]
        if len(text) == len(cell) and all(a == b or (b == "?" and not a.isascii()) for a, b in zip(text, cell)):
            return True  # in an encoding that lacks those letters
        if any(_is_same_number(text, cell, mark) for mark in (".," if self.separator == ";" else ".")):
            return True
        before = TIME.fullmatch(text)
        after = TIME.fullmatch(cell)
        if not (before and after):
            return self._is_same_date(text, cell)
        if (int(before["hour"]), before["minute"]) != (int(after["hour"]), after["minute"]):
            return False
        is_same_day = before["date"] == after["date"] or self._is_same_date(before["date"], after["date"])
        return is_same_day and after["second"] in (None, before["second"] or "00")

    def _is_same_date(self, text: str, cell: str) -> bool:
        if NUMERIC_DATE.fullmatch(text) and NUMERIC_DATE.fullmatch(cell):
            return _date_parts(text) == _date_parts(cell)
        if dates := set(date_readings(text).values()):
            readings = date_readings(cell)
            meant = [readings[self.date_order]] if self.date_order in readings else readings.values()
            return not ISO_DATE.fullmatch(cell) and not dates.isdisjoint(meant)
        if not (WITH_MONTH_NAME.fullmatch(cell) and len(_date_parts(cell)) > 1):
            return False
        return not WITH_MONTH_NAME.fullmatch(text) and sorted(_date_parts(text)) == sorted(_date_parts(cell))


def comparable(value: Any) -> str:
    """Returns a cell as any format gives it back."""
    return as_text(value).replace("\r\n", "\n").replace("\r", "\n").strip()


def _date_parts(text: str) -> list[int]:
    """Returns a short date's numbers, with a month's name as its number and a year without its century."""
    parts = re.findall(r"[0-9]{1,4}|[^\W\d]+", text)
    return [int(part) % 100 if part.isdecimal() else month_number(part) or -1 for part in parts]


def _is_same_number(text: str, cell: str, mark: str) -> bool:
    """Whether a cell is a number as a spreadsheet writes it back: without its zeros, or with fewer digits."""
    is_scientific = bool(re.fullmatch(r"-?\d([.,]\d+)?E[-+]\d+", cell))
    before = read_number(text, mark)
    after = read_number(cell.replace(",", "."), ".") if is_scientific else read_number(cell, mark)
    if before is None or after is None:
        return False
    num_digits = len(after.as_tuple().digits)
    if is_scientific:
        return _rounded(before, num_digits, ROUND_HALF_UP) == after
    symbols, symbols_after = (set(re.sub(rf"[\d\s()+\-eE{mark}]", "", one)) for one in (text, cell))
    is_padded = re.match(r"-?0\d", cell) or (not symbols and mark in cell and cell.endswith("0"))
    if symbols != symbols_after or is_padded:
        return False
    if mark in cell and num_digits >= SHOWN_DIGITS:
        return _rounded(before, num_digits, ROUND_HALF_UP) == after
    return after in (before, _rounded(before, KEPT_DIGITS, ROUND_DOWN), _rounded(before, KEPT_DIGITS, ROUND_HALF_UP))


def _rounded(number: Decimal, num_digits: int, rounding: str) -> Decimal:
    return Context(num_digits, rounding).create_decimal(number)
