"""Ollama's routes that make presets. A client names models and files that it has sent, and never a path."""

import asyncio
from pathlib import Path

from starlette.requests import ClientDisconnect
from starlette.responses import Response

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.hub import catalog
from qwenlet.hub.modelfile import Modelfile, preset_of_files
from qwenlet.hub.names import name_key, read_name
from qwenlet.hub.presets import Preset, all_presets, check_name, find_preset, presets_folder
from qwenlet.hub.uploads import blob_path, discard_uploads, receiving_blob, uploaded_folder
from qwenlet.protocols.bodies import Body
from qwenlet.protocols.errors import HttpError
from qwenlet.protocols.wire import json_line
from qwenlet.runtime.presets import check_preset
from qwenlet.server.call import BODY_SECONDS, HttpCall
from qwenlet.server.host import ModelHost, hiding_paths, model_name

UNSUPPORTED = {
    "draft_files": "DRAFT",
    "draft_quantize": "DRAFT",
    "remote_host": "remote_host",
    "modelfile": "modelfile",
}


class CreateBody(Modelfile, Body):
    stream: bool = True
    files: dict[str, str] = {}  # the digest of each, by its name
    adapters: dict[str, str] = {}


class CopyBody(Body):
    source: str
    destination: str


async def create(host: ModelHost, call: HttpCall) -> None:
    host.require_on_demand("/api/create", "qwenlet create")
    async with call.body() as body:
        await call.in_thread(_create, host, body)
    media_type = "application/json" if body.get("stream") is False else "application/x-ndjson"
    await call.respond(Response(json_line({"status": "success"}), media_type=media_type))


async def copy(host: ModelHost, call: HttpCall) -> None:
    host.require_on_demand("/api/copy", "qwenlet create")
    async with call.body() as body:
        await call.in_thread(_copy, host, CopyBody.read(body))
    await call.respond(Response())


async def has_blob(host: ModelHost, call: HttpCall) -> None:
    host.require_on_demand("/api/blobs", "qwenlet create")
    await call.respond(Response(status_code=200 if blob_path(call.request.path_params["digest"]).exists() else 404))


async def add_blob(host: ModelHost, call: HttpCall) -> None:
    """Takes a file of any size, a piece at a time."""
    host.require_on_demand("/api/blobs", "qwenlet create")
    pieces = call.request.stream()
    with hiding_paths([presets_folder()]), receiving_blob(call.request.path_params["digest"]) as add:
        try:
            while piece := await asyncio.wait_for(anext(pieces, b""), BODY_SECONDS):
                await call.in_thread(add, piece)
        except (TimeoutError, ClientDisconnect):
            raise HttpError(408, "The file did not arrive. Send it again.") from None
    await call.respond(Response(status_code=201))


def _create(host: ModelHost, body: Json) -> None:
    name = _free_name(host, model_name(body))
    for key, directive in UNSUPPORTED.items():
        if body.get(key):
            raise RequestError(f"qwenlet cannot honour {directive}. Leave that out.")
    asked = CreateBody.read({"quantize": body.get("quantization")} | body)
    asked.require_supported()
    if bool(asked.base) == bool(asked.files):
        raise RequestError("Name the model in `from`, or send its `files`.")
    if asked.base and read_name(asked.base) and not (host.library.find(asked.base) or find_preset(asked.base)):
        catalog.pull(asked.base, None, host.library.source)
    with hiding_paths([presets_folder()], as_request_error=True):
        folder = uploaded_folder(asked.files) if asked.files else None
        adapter = {"adapter": str(uploaded_folder(asked.adapters))} if asked.adapters else {}
        try:
            base = _uploaded_model(name, folder, asked) if folder else _base(host, asked.base)
            _store(host, asked.applied_to(base, name).changed({}, adapter))
        finally:  # only what the preset now uses stays
            discard_uploads(Preset(name=name, model=str(folder or ""), settings=adapter), all_presets())


def _copy(host: ModelHost, asked: CopyBody) -> None:
    name = _free_name(host, asked.destination)
    _store(host, _base(host, asked.source).model_copy(update={"name": name}))


def _free_name(host: ModelHost, name: str) -> str:
    check_name(name)
    if any(name_key(name) in model.aliases for model in host.library.named):
        raise HttpError(409, f"The server was started with -m {name}. Give the preset another name.")
    return name


def _base(host: ModelHost, name: str) -> Preset:
    model = host.library.find(name)
    if not model:
        raise host.library.not_found(name)
    return model.preset


def _uploaded_model(name: str, folder: Path, asked: CreateBody) -> Preset:
    if "config.json" in asked.files:
        return Preset(name=name, model=str(folder))
    return preset_of_files(name, [folder / file for file in asked.files if not file.endswith((".json", ".jinja"))])


def _store(host: ModelHost, preset: Preset) -> None:
    with hiding_paths(preset.paths, as_request_error=True):
        model = host.library.of_preset(preset)
    if not model:
        raise host.library.not_found(preset.name)
    with hiding_paths([model.path, *preset.paths], as_request_error=True):
        check_preset(preset, model.path)
        catalog.store_preset(preset)
    host.unload_unused()
