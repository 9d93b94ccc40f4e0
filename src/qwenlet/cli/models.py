"""`qwenlet pull`, `list` and `rm`."""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from qwenlet.cli.info import Name
from qwenlet.cli.options import AsJson, Quant, Source
from qwenlet.cli.output import print_table
from qwenlet.core.errors import Error, RequestError
from qwenlet.core.report import human_bytes, printable

if TYPE_CHECKING:
    from qwenlet.hub.catalog import RemovedItem


@dataclass(frozen=True)
class Entry:
    """One line of `qwenlet list`."""

    name: str
    size_bytes: int
    path: str
    kind: str  # model, embedder, reranker, copy or index
    aliases: tuple[str, ...] = ()
    indexed: str | None = None  # the folder or file that an index is of


def pull(
    name: Name = "4b",
    quant: Quant = None,
    source: Source = None,
    vision: Annotated[bool, Option("--vision", help="Fetch its vision file now too.")] = False,
) -> None:
    """Download or update a model or an embedder, quantize it if it needs that, and print where it is."""
    from qwenlet.backends.native import NativeBackend
    from qwenlet.checkpoint.embedder import holds_embedder
    from qwenlet.checkpoint.vision import open_vision
    from qwenlet.hub.locate import DownloadOptions, locate
    from qwenlet.runtime.room import MemoryBudget
    from qwenlet.runtime.settings import Settings
    from qwenlet.runtime.weights import runnable_checkpoint

    settings = Settings.of({"model": name, "quant": quant})
    room = MemoryBudget(settings, NativeBackend(1))
    fetching = DownloadOptions(update=True, encoders=True, before_download=room.warn_for)
    path = locate(settings.model, settings.quant, source, fetching)
    if holds_embedder(path):
        if quant or vision:
            raise RequestError(f"{settings.model} is here now. It is an embedder, so leave out --quant and --vision.")
    else:
        checkpoint = runnable_checkpoint(path, settings)
        if vision:
            open_vision(path, None, checkpoint.config.hidden_size)
    print(printable(str(path)))


def list_models(as_json: AsJson = False) -> None:
    """List the models, embedders, quantized copies and search indexes on this machine."""
    entries = _entries()
    if as_json:
        print(json.dumps([asdict(entry) for entry in entries]))
    elif entries:
        rows = [("Name", "Also", "Kind", "Size", "Path")]
        for entry in entries:
            also = entry.indexed or ", ".join(entry.aliases[:1])
            rows.append((entry.name, also, entry.kind, human_bytes(entry.size_bytes), entry.path))
        print_table([[printable(cell) for cell in row] for row in rows])
    else:
        print("No models are downloaded. Try: qwenlet pull 4b")


def _entries() -> list[Entry]:
    from qwenlet.checkpoint.embedder import holds_reranker
    from qwenlet.hub.catalog import COPY_LABEL, local_models
    from qwenlet.hub.copies import quantized_copies
    from qwenlet.search.catalog import list_indexes

    entries = []
    for model in local_models():
        kind = "model"
        if model.is_embedder:
            kind = "reranker" if holds_reranker(model.path) else "embedder"
        entries.append(Entry(model.name, model.size_bytes, str(model.path), kind, model.aliases))
    for copy in quantized_copies():
        entries.append(Entry(COPY_LABEL + copy.name, copy.size_bytes, str(copy.path), "copy"))
    for index in list_indexes():
        entries.append(Entry(index.name, index.size_bytes, str(index.path), "index", indexed=index.source))
    return entries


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
            for removed in _remove(name, source):
                print(printable(f"Deleted {removed.name} ({human_bytes(removed.size_bytes)})"))
        except Error as error:
            failures.append(str(error))
    if failures:
        raise Error("\n".join(failures))


def _remove(name: str, source: str | None) -> list["RemovedItem"]:
    from qwenlet.hub import catalog
    from qwenlet.hub.locate import existing_path
    from qwenlet.search.catalog import list_indexes, remove_index

    path = existing_path(name)
    if not path and not name.startswith("index:"):
        try:
            return catalog.remove(name, source)
        except catalog.NotDownloaded:
            pass  # it may be an indexed folder that has since been deleted
    removed = catalog.remove_at(path) if path else []
    before = list_indexes()
    if remove_index(next((index.name for index in before if index.path == path), name)):
        removed += [catalog.RemovedItem(index.name, index.size_bytes) for index in before if not index.path.exists()]
    if removed:
        return removed
    if path:
        raise RequestError(f"{name} is your own, and qwenlet keeps no copy or index of it. Delete it yourself.")
    raise RequestError(f"No downloaded model or index is called {name!r}. `qwenlet list` shows their names.")
