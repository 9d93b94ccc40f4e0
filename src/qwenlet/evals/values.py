"""Compares a value that a model gave with the right one."""

import datetime
import math
import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.evals.matching import answered_number, parsed
from qwenlet.jobs.prompts.choices import normal
from qwenlet.tables.rows import as_text
from qwenlet.tables.spelling import TRUTHS, Spelling, WrittenFloat, date_readings

FEWEST_DECIMALS = 2  # of a float, since whatever wrote it may have dropped its trailing zeros
EXCEL_EPOCH = datetime.date(1899, 12, 30)  # from which a spreadsheet counts days
LONGEST_DATE = 40  # characters


@dataclass(frozen=True)
class ValueComparison:
    """The rules for one table's values."""

    tolerance: float | None = None  # how far off a number may be, as a share
    spelling: Spelling = field(default_factory=Spelling)

    def expected_number(self, expected: Any) -> Decimal | None:
        """Returns a right answer as a number, with the decimals that it was written with."""
        if isinstance(expected, str):
            return self.spelling.number(expected)
        number = _as_decimal(expected)
        if number is not None and isinstance(expected, float) and _num_decimals(number) < FEWEST_DECIMALS:
            return Decimal(f"{number:.{FEWEST_DECIMALS}f}")
        return number

    def same_number(self, given: Decimal | None, expected: Decimal | None) -> bool:
        """Whether a number rounds to the expected one, at its decimals. A whole number must be met exactly."""
        if given is None or expected is None:
            return False
        if self.tolerance is not None:
            return abs(given - expected) <= Decimal(str(self.tolerance)) * max(abs(given), abs(expected))
        num_decimals = _num_decimals(expected)
        if num_decimals <= 0:
            return given == expected
        half = Decimal(5).scaleb(-num_decimals - 1)
        if abs(given - expected) == half:  # a half rounds away from zero
            return abs(given) < abs(expected)
        return abs(given - expected) < half

    def same_text(self, given: Any, expected: Any) -> bool:
        """Whether two texts differ only in case, spacing and ending, or in how they spell a date."""
        if normal(given) == normal(expected):
            return True
        if not (isinstance(given, str) and isinstance(expected, str)):
            return False
        return self._same_date(given.strip(' \n".'), expected)

    def _same_date(self, given: str, expected: str) -> bool:
        """Raises where a date that cannot be read for certain might be the same, since that is not a wrong answer."""
        answered = set(date_readings(given).values())
        right = set(date_readings(expected).values())
        if answered & right:
            return self.spelling.date(expected) == self.spelling.date(given)
        numbers = set(map(int, re.findall("[0-9]{1,5}", expected))) if len(expected) <= LONGEST_DATE else set()
        for date in () if right else answered:
            if {date.day, date.year} <= numbers or expected == str((date - EXCEL_EPOCH).days):
                raise RequestError(f"Its answer, {expected!r}, cannot be read as a date. Write it as in 2026-03-31.")
        return False

    def same(self, given: Any, expected: Any, more_fields: bool) -> bool:
        """Whether JSON values agree. With `more_fields`, the given objects may have fields that are not expected."""
        if isinstance(expected, str) and isinstance(given, dict | list) and expected.startswith(("{", "[")):
            expected = parsed(expected)
        if isinstance(expected, dict):
            if not isinstance(given, dict) or not (more_fields or set(given) == set(expected)):
                return False
            return all(name in given and self.same(given[name], item, more_fields) for name, item in expected.items())
        if isinstance(expected, list):
            if not isinstance(given, list) or len(given) != len(expected):
                return False
            return all(self.same(one, other, more_fields) for one, other in zip(given, expected))
        if isinstance(given, bool) and isinstance(expected, str):
            return TRUTHS.get(expected.lower()) is given
        if isinstance(expected, str | int) and self.same_text(given, as_text(expected)):
            return True
        number = None if is_code(expected) else self.expected_number(expected)
        if number is None:
            return self.same_text(given, expected)
        if isinstance(given, str):
            return self.same_number(answered_number(given, self.spelling.decimal_mark), number)
        return self.same_number(_as_decimal(given), number)


def is_code(expected: Any) -> bool:
    """Whether digits are a name, such as 007, as opposed to a number."""
    return isinstance(expected, str) and bool(re.match(r"0\d|\+\d+ ", expected))


def _as_decimal(value: Any) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    if isinstance(value, int):
        return Decimal(value)
    if not math.isfinite(value):
        return None
    if not value:
        return Decimal(0)
    return Decimal(value.text if isinstance(value, WrittenFloat) else repr(float(value)))


def _num_decimals(number: Decimal) -> int:
    return -int(number.as_tuple().exponent)
