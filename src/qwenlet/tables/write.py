"""Writes flat records as JSON Lines, CSV, TSV or Parquet, whole or not at all."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.files import replacing
from qwenlet.core.json import Json
from qwenlet.tables.prompts import as_text

SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
NUMBER = re.compile(r"-\d+(\.\d+)?")


def check_output(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise RequestError(f"The output must be a file that ends in {', '.join(SUFFIXES)}. Change -o {path}.")


def inert(value: Any) -> str:
    """A spreadsheet shows a cell that starts with an apostrophe as text."""
    text = valid_text(as_text(value))
    return f"'{text}" if isinstance(value, str) and FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def write_records(path: Path, records: Callable[[], Iterator[Json]]) -> None:
    """Tables take two passes: the first finds the columns and their types."""
    suffix = path.suffix.lower()
    try:
        with replacing(path) as temporary:
            if suffix == ".jsonl":
                with temporary.open("w", encoding="utf-8", newline="") as file:
                    file.writelines(valid_text(json.dumps(record, ensure_ascii=False)) + "\n" for record in records())
            elif suffix == ".parquet":
                _write_parquet(temporary, _columns(records()), records())
            else:
                with temporary.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM
                    writer, names = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ","), _columns(records())
                    writer.writerow(map(inert, names))
                    writer.writerows([inert(record.get(name)) for name in names] for record in records())
    except OSError as error:
        raise ResourceError(
            f"Cannot write {path}: {error.strerror}. Close it or free some space, and run the command again."
        ) from error


def _columns(records: Iterable[Json]) -> dict[str, set[type]]:
    names: list[str] = []
    types: dict[str, set[type]] = {}
    for record in records:
        for previous, (name, value) in zip([None, *record], record.items()):
            if name not in types:
                names.insert(names.index(previous) + 1 if previous is not None else 0, name)
                types[name] = set()
            if value is not None:
                types[name].add(str if isinstance(value, int) and abs(value) >= 1 << 63 else type(value))
    return {name: types[name] for name in names}


def _write_parquet(path: Path, columns: dict[str, set[type]], records: Iterator[Json]) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    known: list[Any] = [({bool}, pa.bool_(), bool), ({int}, pa.int64(), int), ({int, float}, pa.float64(), float)]
    text = pa.string(), lambda value: valid_text(as_text(value))
    kinds: dict[str, Any] = {
        name: next((kind[1:] for kind in known if types and types <= kind[0]), text) for name, types in columns.items()
    }
    schema = pa.schema([(valid_text(name), kind) for name, (kind, _) in kinds.items()])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := list(itertools.islice(records, 4096)):
            arrays = [
                [None if r.get(name) is None else cast(r[name]) for r in batch] for name, (_, cast) in kinds.items()
            ]
            writer.write_table(pa.table(arrays, schema))
