"""The `--schema` flag."""

import os
import re
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.documents.text import read_file

LIKE_A_PATH = re.compile(r"[^,|]*(\.[A-Za-z]{2,6}|[/\\][^,|]*)")


def schema_from_flag(given: str) -> Json:
    """The JSON Schema for a flag that holds JSON, fields such as `supplier, total float`, or a file with either."""
    from qwenlet.schema import read_schema

    if given.lstrip().startswith(("{", "[")):
        return read_schema(given).json
    # Unlike Path's, these take any text, however long.
    path = os.path.expanduser(given.removeprefix("@"))  # noqa: PTH111
    if os.path.exists(path) and not os.path.isdir(path):  # noqa: PTH110, PTH112
        return read_schema(read_file(Path(path))).json
    if given.startswith("@") or LIKE_A_PATH.fullmatch(given):
        raise RequestError(f"There is no file {path} with a schema. Check the path.")
    return read_schema(given).json
