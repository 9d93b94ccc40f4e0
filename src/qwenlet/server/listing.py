"""The routes that list, describe, download and delete models. None of them loads one."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

from starlette.responses import Response

from qwenlet.core.errors import Error
from qwenlet.core.json import Json
from qwenlet.core.parallel import Cancelled, raise_if_cancelled
from qwenlet.core.report import notice
from qwenlet.core.writer import OPEN_FILES_ARE_LOCKED
from qwenlet.hub import catalog
from qwenlet.hub.names import name_key, read_name
from qwenlet.hub.presets import find_preset, preset_file
from qwenlet.hub.repo import FileProgress
from qwenlet.protocols.catalog import ollama_process, ollama_progress, ollama_show, ollama_tag, openai_model
from qwenlet.protocols.errors import HttpError
from qwenlet.protocols.wire import json_line
from qwenlet.runtime.cards import ModelCard, card_of
from qwenlet.runtime.library import AvailableModel, ModelKind
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.server.call import HttpCall
from qwenlet.server.host import ModelHost, hiding_paths, model_name

PROGRESS_SECONDS = 0.2  # between two lines about one file


def _true_card(host: ModelHost, model: AvailableModel) -> ModelCard:
    """Once a model is loaded, it is known whether its cache holds less than its context."""
    card = card_of(model)
    for resident in host.models.residents():
        if isinstance(resident.model, LoadedModel) and resident.is_of(host.library.loader(model)):
            return replace(card, context=min(card.context, resident.model.facts.context))
    return card


def _described(host: ModelHost, models: list[AvailableModel]) -> Iterator[tuple[AvailableModel, ModelCard]]:
    """A damaged model must not hide the others, so it is left out with a notice."""
    for model in models:
        try:
            yield model, _true_card(host, model)
        except (Error, OSError) as error:
            notice("%s is left out of the list of models. %s", model.name, error)


def _card_of(host: ModelHost, name: str) -> tuple[AvailableModel, ModelCard]:
    model = host.library.find(name) or host.library.choose(name, ModelKind.CHAT)
    with hiding_paths([model.path, *model.preset.paths]):
        try:
            return model, _true_card(host, model)
        except (Error, OSError):
            if model.path.exists():
                raise
            raise host.library.not_found(name) from None


def _openai_entry(host: ModelHost, model: AvailableModel, card: ModelCard) -> Json:
    return openai_model(model, card, model.defaults(host.defaults).think)


def openai_models(host: ModelHost) -> Json:
    entries = [_openai_entry(host, *pair) for pair in _described(host, host.library.available())]
    ends = {"first_id": entries[0]["id"], "last_id": entries[-1]["id"]} if entries else {}
    return {"object": "list", "data": entries, "has_more": False, **ends}


def one_openai_model(host: ModelHost, name: str) -> Json:
    return _openai_entry(host, *_card_of(host, name))


def tags(host: ModelHost) -> Json:
    return {"models": [ollama_tag(*pair) for pair in _described(host, host.library.available())]}


def processes(host: ModelHost) -> Json:
    """Each set of loaded weights once, under the name by which it was last asked for."""
    available = host.library.available()
    available.sort(key=lambda model: host.last_asked.get((model.path, model.variant)) != model.name)
    entries = []
    for resident in host.models.residents():
        names = [model for model in available if resident.is_of(host.library.loader(model))]
        for model, card in _described(host, names[:1]):
            entries.append(ollama_process(model, card, resident, host.models.on_gpu and model.kind is ModelKind.CHAT))
    return {"models": entries}


def show(host: ModelHost, body: Json) -> Json:
    """`ollama run` pulls a model if this says that it is missing."""
    return ollama_show(*_card_of(host, model_name(body)))


async def delete(host: ModelHost, call: HttpCall) -> None:
    async with call.body() as body:
        await call.in_thread(_delete, host, model_name(body))
    await call.respond(Response())


def _delete(host: ModelHost, name: str) -> None:
    """Takes effect at once. A reply in progress goes on to its end, from the weights in memory."""
    host.require_on_demand("/api/delete", "qwenlet rm")
    is_preset = preset_file(name).exists()
    model = None if is_preset else host.library.find(name)
    for named in host.library.named:
        if name_key(name) in named.aliases or (model and model.path == named.path):
            raise HttpError(
                409, f"The server was started with -m {named.name}. Start it without, and then delete the model."
            )
    with hiding_paths([]):
        if is_preset:
            catalog.remove_preset(name)
        elif model and (downloaded := catalog.download_for(model.preset, host.library.source)):
            with host.models.withdrawn(model.path) if OPEN_FILES_ARE_LOCKED else nullcontext():
                catalog.remove_model(downloaded)
            host.models.unload(model.path)  # also one that is still loading
        else:
            raise host.library.not_found(name)
    host.unload_unused()


def _name_to_pull(host: ModelHost, name: str) -> str | None:
    """What to ask a hub for, or None for a model that is here and stays as it is."""
    model = host.library.find(name)
    if not host.library.on_demand and model:
        return None
    host.require_on_demand("/api/pull", "qwenlet pull")
    is_own_name = model and any(model.name == named.name for named in host.library.named) and not read_name(name)
    preset = model.preset if model and is_own_name else find_preset(name)
    if not preset:
        return name
    if preset.own_path and not model:
        raise host.library.not_found(name)
    return None if preset.own_path else preset.model


async def pull(host: ModelHost, call: HttpCall) -> None:
    """Downloads a model, and streams the progress unless the body says not to."""
    async with call.body() as body:
        name = model_name(body)
        streams = body.get("stream") is not False
    if not name:
        raise HttpError(400, "Name the model to pull, in `model`.")
    wanted = await call.in_thread(_name_to_pull, host, name)
    lines = asyncio.Queue[Json | None]()
    loop = asyncio.get_running_loop()
    next_time = 0.0

    def relay(progress: FileProgress) -> None:
        """Passes the progress from the download's thread to the event loop, a few times a second."""
        nonlocal next_time
        raise_if_cancelled()
        if progress.done_bytes == progress.total_bytes or time.monotonic() >= next_time:
            next_time = time.monotonic() + PROGRESS_SECONDS
            loop.call_soon_threadsafe(lines.put_nowait, ollama_progress(progress))

    def download() -> Json:
        if wanted:
            with hiding_paths([], as_request_error=True):
                catalog.pull(wanted, relay, host.library.source)
            host.unload_unused()
        return {"status": "success"}

    if not streams:
        await call.respond_in_thread(download)
        return
    await call.start_stream("application/x-ndjson")
    await call.write([json_line({"status": "pulling manifest"})])
    downloading = asyncio.create_task(call.in_thread(download))
    downloading.add_done_callback(lambda _: lines.put_nowait(None))
    while line := await lines.get():
        await call.write([json_line(line)])
    try:
        last = downloading.result()
    except (Exception, Cancelled) as error:
        _, last = call.failure(error)
    await call.write([json_line(last)])
    await call.end_stream()
