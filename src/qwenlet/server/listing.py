"""The routes that list, describe, download and delete models. None of them loads one."""

import asyncio
import time
from collections.abc import Iterator

from starlette.responses import Response

from qwenlet.core.errors import Error
from qwenlet.core.json import Json
from qwenlet.core.parallel import Cancelled, raise_if_cancelled
from qwenlet.core.report import notice
from qwenlet.hub import catalog
from qwenlet.hub.names import read_name
from qwenlet.hub.repo import FileProgress
from qwenlet.protocols.catalog import ollama_process, ollama_progress, ollama_show, ollama_tag, openai_model
from qwenlet.protocols.errors import HttpError
from qwenlet.protocols.wire import json_line
from qwenlet.runtime.cards import ModelCard, card_of
from qwenlet.runtime.library import AvailableModel, ModelKind
from qwenlet.server.call import HttpCall
from qwenlet.server.host import ModelHost, model_name

PROGRESS_SECONDS = 0.2  # between two lines about one file


def _described(models: list[AvailableModel]) -> Iterator[tuple[AvailableModel, ModelCard]]:
    """A damaged model must not hide the others, so it is left out with a notice."""
    for model in models:
        try:
            yield model, card_of(model)
        except (Error, OSError) as error:
            notice("%s is left out of the list of models. %s", model.name, error)


def _any_kind(host: ModelHost, name: str) -> AvailableModel:
    if model := host.library.find(name):
        return model
    if host.library.named:
        return next((model for model in host.library.named if model.kind is ModelKind.CHAT), host.library.named[0])
    return host.library.choose(name, ModelKind.CHAT)


def openai_models(host: ModelHost) -> Json:
    entries = [openai_model(*pair, host.defaults.think) for pair in _described(host.library.available())]
    return {"object": "list", "data": entries, "has_more": False}


def one_openai_model(host: ModelHost, name: str) -> Json:
    model = _any_kind(host, name)
    return openai_model(model, card_of(model), host.defaults.think)


def tags(host: ModelHost) -> Json:
    return {"models": [ollama_tag(*pair) for pair in _described(host.library.available())]}


def processes(host: ModelHost) -> Json:
    residents = {resident.path: resident for resident in host.models.residents()}
    entries = []
    for model, card in _described([model for model in host.library.available() if model.path in residents]):
        on_gpu = host.models.on_gpu and model.kind is ModelKind.CHAT
        entries.append(ollama_process(model, card, residents[model.path], on_gpu))
    return {"models": entries}


def show(host: ModelHost, body: Json) -> Json:
    """`ollama run` pulls a model if this says that it is missing."""
    name = model_name(body)
    if host.library.on_demand and read_name(name) and not host.library.find(name):
        raise HttpError(404, f"The model {name!r} is not found. Pull it first.")
    return ollama_show(card_of(_any_kind(host, name)))


async def delete(host: ModelHost, call: HttpCall) -> None:
    async with call.body() as body:
        await call.in_thread(_delete, host, model_name(body))
    await call.respond(Response())


def _delete(host: ModelHost, name: str) -> None:
    _require_on_demand(host, "/api/delete", "qwenlet rm")
    model = host.library.find(name)
    if not model:
        raise HttpError(404, f"The model {name!r} is not found. /api/tags lists the models.")
    if model in host.library.named:
        raise HttpError(
            409, f"The server was started with -m {model.name}. Start it without, and then delete the model."
        )
    if not host.models.unload(model.path):
        raise HttpError(409, f"{model.name} is answering a request. Delete it when that is done.")
    host.library.forget(model.path)
    catalog.remove(model.name, host.library.source)


def _require_on_demand(host: ModelHost, route: str, command: str) -> None:
    if not host.library.on_demand:
        raise HttpError(403, f"{route} needs a server that was started with --on-demand. Or run `{command}` there.")


async def pull(host: ModelHost, call: HttpCall) -> None:
    """Downloads a model, and streams the progress unless the body says not to."""
    async with call.body() as body:
        name = model_name(body)
        streams = body.get("stream") is not False
    if not name:
        raise HttpError(400, "Name the model to pull, in `model`.")
    is_named = await call.in_thread(lambda: host.library.find(name) in host.library.named)
    if not is_named:
        _require_on_demand(host, "/api/pull", "qwenlet pull")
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
        if not is_named:  # a model that the operator named is here already, and stays as it is
            host.models.unload(catalog.pull(name, relay, host.library.source).resolve())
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
