"""Page ranges, such as 1-3,7,10-."""

import os
import re
from collections.abc import Iterable

from qwenlet.core.errors import RequestError

MAX_RANGES = 2000


def split_pages(given: str) -> tuple[str, str | None]:
    """Splits contract.pdf#1-3 into its path and its ranges, unless a file has that very name."""
    match = re.fullmatch(r"(.+)#([\d, \u2013-]+)", given)
    if not match or os.path.exists(given):  # noqa: PTH110  (pathlib raises for a name that is too long)
        return given, None
    return match[1], match[2]


def page_numbers(ranges: str | None, count: int, name: str) -> list[int]:
    """The pages that ranges name, from 1, in their order and each once. A range may end past the last page."""
    if not ranges:
        return list(range(1, count + 1))
    parts = ranges.replace("\u2013", "-").split(",", MAX_RANGES)
    numbers: dict[int, None] = {}
    for part in parts:
        chosen = _range(part, count)
        if not chosen:
            raise RequestError(
                f"{name} has {count} pages, so {part!r:.40} is no range of them. Write ranges as 1-3,7,10-."
            )
        numbers.update(dict.fromkeys(chosen))
    return list(numbers)


def _range(text: str, count: int) -> range | None:
    match = re.fullmatch(r"(\d{1,9})(?: *(-) *(\d{0,9}))?", text.strip())
    if not match:
        return None
    first = int(match[1])
    last = min(int(match[3] or count), count) if match[2] else first
    return range(first, last + 1) if 1 <= first <= last <= count else None


def written_ranges(numbers: Iterable[int]) -> str:
    """Writes page numbers as ranges."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
