"""`qwenlet pull`, `create`, `list` and `rm`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from qwenlet.cli.inputs import text_or_file
from qwenlet.cli.options import (
    MODEL_HELP,
    AdapterFolder,
    AsJson,
    Context,
    KvCache,
    Mmproj,
    Quant,
    Source,
    Stop,
    System,
    length_flags,
    sampling_flags,
    thinking_flags,
    with_flags,
)
from qwenlet.cli.output import print_table
from qwenlet.core.errors import Error, RequestError
from qwenlet.core.report import human_bytes, notice, printable

if TYPE_CHECKING:
    from qwenlet.runtime.presets import BroughtModel


def pull(
    name: Annotated[str | None, Argument(help=f"{MODEL_HELP} Default: 4b.")] = None,
    quant: Quant = None,
    source: Source = None,
    vision: Annotated[bool, Option("--vision", help="Fetch its vision file now too.")] = False,
    from_ollama: Annotated[
        bool, Option("--from-ollama", help="Make every model in Ollama's store known by its name.")
    ] = False,
) -> None:
    """Download or update a model, or make your own files known by name, and print where it is.

    A file or a folder is neither copied nor changed. Every model under a folder gets a name.
    """
    from qwenlet.hub.locate import existing_path, named_preset
    from qwenlet.runtime.presets import bring_from_ollama, bring_path
    from qwenlet.runtime.weights import pull_model

    if from_ollama and (name or quant or source or vision):
        raise RequestError("--from-ollama takes every model as it is. Leave out the name and the other flags.")
    path = existing_path(name) if name and not named_preset(name) else None
    if not (path or from_ollama):
        print(printable(str(pull_model(name, quant, source, vision))))
        return
    brought = list(bring_path(path, quant) if path else bring_from_ollama())
    for model in brought:
        if model.path and (quant or vision):
            pull_model(str(model.path), quant, source, vision)
    _report_brought(brought, is_one_path=bool(path) and len(brought) == 1)


def _report_brought(brought: "list[BroughtModel]", is_one_path: bool) -> None:
    if is_one_path and brought[0].path:
        notice("It is known as %s.", brought[0].name)
        print(printable(str(brought[0].path)))
        return
    for model in brought:
        print(printable(f"{'Added' if model.path else 'Left out'} {model.name}  {model.remark}".rstrip()))
    if not any(model.path for model in brought):
        raise Error("None of the models can be run by qwenlet.")
    notice("The files stay where they are, so keep them.")


def _preset_flags(
    quant: Quant = None,
    context: Context = None,
    kv_cache: KvCache = None,
    adapter: AdapterFolder = None,
    mmproj: Mmproj = None,
    source: Source = None,
) -> None:
    """Model"""


def _stop_flag(stop: Stop = None) -> None:
    """Reply"""


@with_flags(settings=[_preset_flags], options=[thinking_flags, length_flags, _stop_flag, sampling_flags])
def create(
    settings: dict[str, Any],
    options: dict[str, Any],
    name: Annotated[str, Argument(help="The preset's name, such as mario or team/mario:v2.", show_default=False)],
    model: Annotated[
        str | None, Option("--model", "-m", help=f"{MODEL_HELP} Default: 4b, or the adapter's base.")
    ] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", help="A Modelfile, as Ollama reads it. The other flags go before it.")
    ] = None,
    system: System = None,
) -> None:
    """Make a preset: a name for a model with its system text and settings."""
    from qwenlet.documents.text import read_file
    from qwenlet.hub.presets import check_name
    from qwenlet.runtime.presets import create_preset, preset_for, read_modelfile, storable
    from qwenlet.runtime.settings import Settings

    check_name(name)
    if file and model:
        raise RequestError("The Modelfile names the model, after FROM. Leave out either -m or -f.")
    if file:
        preset = read_modelfile(name, read_file(file.expanduser()), file.expanduser().parent)
    else:
        preset = preset_for(Settings.of(settings | {"model": model}), name)
    text = preset.system if system is None else text_or_file(system)
    create_preset(preset.changed(options, storable(settings), system=text))
    print(printable(f"Created {name}"))


def list_models(as_json: AsJson = False) -> None:
    """List the models, embedders, presets, quantized copies and search indexes on this machine."""
    from qwenlet.hub.catalog import stored_models
    from qwenlet.retrieval.catalog import list_indexes

    items = [*stored_models(), *list_indexes()]
    if as_json:
        print(json.dumps([asdict(item) for item in items]))
    elif items:
        rows = [("Name", "Also", "Kind", "Size", "Path")]
        for item in items:
            also = item.indexed or item.base or ", ".join(item.aliases[:1])
            rows.append((item.name, also, item.kind, human_bytes(item.size_bytes), item.path))
        print_table(rows)
    else:
        print("No models are downloaded. Try: qwenlet pull 4b")


def rm(
    names: Annotated[list[str], Argument(metavar="NAME...", help="As `list` shows it, or as -m takes it.")],
    source: Source = None,
) -> None:
    """Delete a downloaded model with its quantized copies, a preset, or a search index.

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
    from qwenlet.hub.presets import preset_file
    from qwenlet.retrieval.catalog import remove_indexes

    is_preset = preset_file(name).exists()
    removed = remove_name_or_path(name, source)
    if (existing_path(name) and not is_preset) or not removed:
        removed += remove_indexes(name)
    if existing_path(name) and not removed:
        raise RequestError(f"{name} is your own, and qwenlet keeps no copy or index of it. Delete it yourself.")
    if not removed:
        raise RequestError(f"No model, preset or index is called {name!r}. `qwenlet list` shows their names.")
    for item in removed:
        print(printable(f"Deleted {item.name} ({human_bytes(item.size_bytes)})"))
