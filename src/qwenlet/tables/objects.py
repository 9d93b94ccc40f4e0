"""Reads rows that are objects already: JSON Lines, JSON, Parquet, dicts and data frames."""

import datetime
import decimal
import json
import math
import numbers
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.json import require_shallow
from qwenlet.media.formats import PDF, media_type
from qwenlet.media.sources import data_url, png_url
from qwenlet.tables.rows import Row
from qwenlet.tables.spelling import WrittenFloat

PARQUET_BATCH_ROWS = 64
AS_WRITTEN = datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID
BETWEEN_VALUES = re.compile(r"[\s,]*")


def json_lines(lines: Iterable[str]) -> Iterator[Row]:
    """Yields a row for each line that is not empty."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line.strip().removesuffix(","), strict=False, parse_float=WrittenFloat)
        except (ValueError, RecursionError) as error:
            yield Row(f"line {number}", error=f"It is not valid JSON: {getattr(error, 'msg', error)}. Fix the line.")
        else:
            yield object_row(f"line {number}", value)


def json_values(text: str) -> Iterator[Row]:
    """Yields the rows of one array, or of objects that were saved with indentation."""
    decoder = json.JSONDecoder(strict=False, parse_float=WrittenFloat)
    text = text.strip()
    items = []
    position = 0
    while position < len(text):
        value, position = decoder.raw_decode(text, position)
        items += value if isinstance(value, list) else [value]
        gap = BETWEEN_VALUES.match(text, position)
        position = gap.end() if gap else position
    for number, item in enumerate(items, 1):
        yield object_row(f"item {number}", item)


def parquet_rows(path: Path) -> Iterator[Row]:
    """Yields the rows of a Parquet file."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20) as file:
        rows = (row for batch in file.iter_batches(PARQUET_BATCH_ROWS) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Row(f"row {number}", {name: plain(value) for name, value in row.items()})


def object_row(place: str, value: Any) -> Row:
    """Returns the row for an object, or for anything else a row with an error."""
    if not isinstance(value, Mapping):
        return Row(place, error="It is not an object. Give each row as {column: value, ...}.")
    try:
        require_shallow(dict(value), "It")
        return Row(place, {str(name): plain(cell) for name, cell in value.items()})
    except RequestError as error:
        return Row(place, error=str(error))


def plain(value: Any) -> Any:
    """Returns a value as JSON data. A picture or a file that is held in the value becomes a data URL."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, Mapping):
        if set(value) == {"bytes", "path"}:  # how Hugging Face's datasets store a file
            return data_url(value["bytes"]) if isinstance(value["bytes"], bytes) else plain(value["path"])
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return _from_bytes(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if isinstance(value, AS_WRITTEN):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return plain(value.tolist())
    if isinstance(value, numbers.Real):
        return value if isinstance(value, int) or math.isfinite(value) else None
    if hasattr(value, "getexif"):  # a Pillow image
        return png_url(value)
    return str(value)


def _from_bytes(data: bytes) -> str:
    """Returns text as it is, and any other file as a data URL."""
    if media_type(data) != PDF and b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return data.decode()
    return data_url(data)
