"""Reads lengths of time as people and Ollama's clients write them."""

import math
import re

from qwenlet.core.errors import RequestError

UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
NUMBER = r"\d{1,20}(?:\.\d{1,20})?"
PART = re.compile(rf"({NUMBER})({'|'.join(UNIT_SECONDS)})")


def parse_duration(given: object, what: str) -> float:
    """Returns the seconds in a number, or in a text such as 90s or 1h30m. Less than zero, or `never`, is infinity."""
    if isinstance(given, int | float) and not isinstance(given, bool):
        return math.inf if not 0 <= given < 1e18 else float(given)
    text = given.strip().lower() if isinstance(given, str) else ""
    if text == "never":
        return math.inf
    unsigned = text.removeprefix("-")
    if re.fullmatch(NUMBER, unsigned):
        seconds = float(unsigned)
    elif len(unsigned) < 100 and re.fullmatch(f"(?:{PART.pattern})+", unsigned):
        seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in PART.findall(unsigned))
    else:
        raise RequestError(f"{what} must be a number of seconds or a time such as 30m or 1h30m, or -1 for never.")
    return math.inf if seconds and unsigned != text else seconds
