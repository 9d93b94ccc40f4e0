"""A table's rows, whatever file they came from."""

import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from propcache import cached_property

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json

SAMPLE_ROWS = 50  # that show which columns a table has
MOST_NAMED_COLUMNS = 100


@lru_cache(4096)
def column_key(name: str) -> str:
    """Returns a name without letter case, spacing and Unicode form, which do not tell columns apart."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\-\u200b\ufeff]+", " ", folded).strip()


def is_among(name: str, names: Iterable[str]) -> bool:
    """Whether one of `names` names the same column."""
    return column_key(name) in map(column_key, names)


def as_text(value: Any) -> str:
    """Returns a cell as text: nothing for an empty one, and JSON for any other that is no string."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    return json.dumps(value, ensure_ascii=False)


def is_filled(value: Any) -> bool:
    """Whether a cell holds more than spaces."""
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None


def structured(value: Any, what: str) -> Any:
    """Returns the JSON in a cell, which a CSV file holds as text and JSON Lines as it is."""
    if not (isinstance(value, str) and value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"There is no valid JSON for its {what}: {getattr(error, 'msg', error)}. Fix it.") from error


@dataclass
class Row:
    """One row's cells by their columns' names, or why it could not be read."""

    place: str  # for messages, such as `line 7`
    values: Json = field(default_factory=dict)
    error: str | None = None

    def get(self, name: str) -> Any:
        """Returns the cell in a column, or None."""
        if name in self.values:
            return self.values[name]
        return next((value for column, value in self.values.items() if column_key(column) == column_key(name)), None)

    def has(self, name: str) -> bool:
        """Whether the row has this column, even if the cell is empty."""
        return is_among(name, self.values)

    def first_filled(self, names: Iterable[str]) -> str | None:
        """Returns the first of these columns whose cell is not empty."""
        return next((name for name in names if is_filled(self.get(name))), None)


@dataclass(frozen=True)
class Table:
    """Rows that can be read any number of times."""

    name: str  # for messages
    folder: Path  # what the paths in its cells start from
    rows: Callable[[], Iterator[Row]]  # from the top, each time that it is called
    lists_files: bool = False  # it was made from a folder, and its column `file` names the files
    separator: str = ""  # between the cells of a text file
    null_padded: bool = False  # every object in a column has the keys of all the others, as in Arrow

    @cached_property
    def sample(self) -> list[Row]:
        """The readable ones among the first rows."""
        return [row for row in itertools.islice(self.rows(), SAMPLE_ROWS) if not row.error]

    @cached_property
    def columns(self) -> list[str]:
        """The columns that the first rows have."""
        return list(dict.fromkeys(name for row in self.sample for name in row.values))

    def has(self, name: str) -> bool:
        """Whether one of the first rows has this column."""
        return is_among(name, self.columns)

    def require(self, columns: Sequence[str]) -> None:
        """Raises unless each column is in some row. JSON objects differ in their keys, so any row will do."""
        for name in columns:
            if not (self.has(name) or any(row.has(name) for row in self.rows())):
                raise RequestError(f"{self.name} has no column {name!r}. {self.listing()} Use one of those.")

    def listing(self) -> str:
        """A sentence that lists the columns."""
        return f"It has: {', '.join(self.columns[:MOST_NAMED_COLUMNS]) or 'none':.400}."
