"""`qwenlet pull`, `list` and `rm`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from qwenlet.cli.info import Name
from qwenlet.cli.options import AsJson, Quant, Source
from qwenlet.cli.output import print_table
from qwenlet.core.errors import Error, RequestError
from qwenlet.core.report import human_bytes, printable


def pull(
    name: Name = "4b",
    quant: Quant = None,
    source: Source = None,
    vision: Annotated[bool, Option("--vision", help="Fetch its vision file now too.")] = False,
) -> None:
    """Download or update a model or an embedder, quantize it if it needs that, and print where it is."""
    from qwenlet.runtime.weights import pull_model

    print(printable(str(pull_model(name, quant, source, vision))))


def list_models(as_json: AsJson = False) -> None:
    """List the models, embedders, quantized copies and search indexes on this machine."""
    from qwenlet.hub.catalog import stored_models
    from qwenlet.retrieval.catalog import list_indexes

    items = [*stored_models(), *list_indexes()]
    if as_json:
        print(json.dumps([asdict(item) for item in items]))
    elif items:
        rows = [("Name", "Also", "Kind", "Size", "Path")]
        for item in items:
            also = item.indexed or ", ".join(item.aliases[:1])
            rows.append((item.name, also, item.kind, human_bytes(item.size_bytes), item.path))
        print_table(rows)
    else:
        print("No models are downloaded. Try: qwenlet pull 4b")


def rm(
    names: Annotated[list[str], Argument(metavar="NAME...", help="As `list` shows it, or as -m takes it.")],
    source: Source = None,
) -> None:
    """Delete a downloaded model with its quantized copies, or a search index.

    A folder of your own is never touched: naming it deletes the quantized copies and the indexes made from it.
    """
    failures = []
    for name in names:
        try:
            _remove(name, source)
        except Error as error:
            failures.append(str(error))
    if failures:
        raise Error("\n".join(failures))


def _remove(name: str, source: str | None) -> None:
    from qwenlet.hub.catalog import remove_name_or_path
    from qwenlet.hub.locate import existing_path
    from qwenlet.retrieval.catalog import remove_indexes

    removed = remove_name_or_path(name, source)
    if existing_path(name) or not removed:
        removed += remove_indexes(name)
    if existing_path(name) and not removed:
        raise RequestError(f"{name} is your own, and qwenlet keeps no copy or index of it. Delete it yourself.")
    if not removed:
        raise RequestError(f"No downloaded model or index is called {name!r}. `qwenlet list` shows their names.")
    for item in removed:
        print(printable(f"Deleted {item.name} ({human_bytes(item.size_bytes)})"))
