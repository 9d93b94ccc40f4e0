"""Finds a running server for a coding agent, or starts one that lasts as long as the agent does."""

import os
import re
import secrets
import subprocess
import sys
import time
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import httpx
from pydantic import BaseModel, Field, ValidationError

from qwenlet.agent.coding_agents import CODE_SAMPLING, KEY_VARIABLE, USUAL_URL, AgentModel, is_loopback
from qwenlet.core.errors import Error
from qwenlet.core.files import home, writing_to
from qwenlet.core.network import http_client
from qwenlet.core.report import listed, notice
from qwenlet.hub.catalog import find_local
from qwenlet.hub.locate import named_preset
from qwenlet.hub.presets import find_preset

NO_KEY = "none"  # agents insist on a key
ASK_SECONDS = 10
POLL_SECONDS = 0.05
STOP_SECONDS = 60  # for the server to finish writing its saved prefixes
OPENINGS_SIZE = "4GB"
SERVING = re.compile(r"^Serving .* (http://\S+)$")


class ModelUnavailable(Error):
    """There is no qwenlet server at an address, or it does not serve the model."""


class NoServer(ModelUnavailable):
    """Nothing that listens at an address is a qwenlet server."""


class ListedModel(BaseModel):
    """An entry of /v1/models."""

    id: str
    owned_by: Literal["qwenlet"]
    max_model_len: int = Field(gt=0)
    features: list[str] = []


class ModelList(BaseModel):
    data: list[ListedModel]


@contextmanager
def server_for_agent(
    url: str | None, api_key: str | None, model: str | None, flags: Sequence[str]
) -> Iterator[AgentModel]:
    """Yields the model at `url`, or else at the usual server, or else at a new one. Flags of `serve` ask for that."""
    if url:
        yield _find(url, api_key, model)
    elif not flags and (usual := _at_usual_server(api_key, model)):
        yield usual
    else:
        with _started(model, flags) as started:
            yield started


def _at_usual_server(api_key: str | None, model: str | None) -> AgentModel | None:
    try:
        return _find(USUAL_URL, api_key, model)
    except NoServer:
        return None
    except ModelUnavailable:
        notice("The server at %s lacks the model or needs an --api-key, so launch starts another.", USUAL_URL)
        return None


def _find(url: str, api_key: str | None, model: str | None) -> AgentModel:
    """Asks the server at this URL about a model, or about its first. Raises ModelUnavailable."""
    url = url.rstrip("/").removesuffix("/v1")
    key = api_key or NO_KEY
    served = _list_models(url, key)
    chat_models = [entry for entry in served if "completion" in entry.features or not entry.features]
    matching = [entry for entry in chat_models if model is None or entry.id.casefold() in _spellings(model)]
    if not matching:
        names = listed([entry.id for entry in chat_models]) or "no chat model"
        raise ModelUnavailable(
            f"The server at {url} serves {names}. Name a model that it serves with -m, or leave out --url."
        )
    found = matching[0]
    if not found.id.isprintable() or re.search(r'[{}"%&|<>^]', found.id):  # agents and cmd.exe would expand these
        raise Error(f"An agent cannot be given the model name {found.id!r:.80}. Rename the model's file or folder.")
    abilities = found.features
    sampling = _code_sampling(found.id) if is_loopback(url) else CODE_SAMPLING
    return AgentModel(url, key, found.id, found.max_model_len, "vision" in abilities, "thinking" in abilities, sampling)


def _code_sampling(model: str) -> dict[str, float]:
    """The sampling for code, without what a preset or the settings after a model's name have chosen."""
    name, _, settings = model.partition(",")
    preset = find_preset(name)
    chosen = {*re.findall(r"(\w+)=", settings.replace("-", "_")), *(preset.options if preset else ())}
    return {option: value for option, value in CODE_SAMPLING.items() if option not in chosen}


def _spellings(model: str) -> set[str]:
    """The names under which a server may list this model."""
    if preset := named_preset(model):
        return {preset.name.casefold(), model.casefold()}
    if Path(model).exists():
        return {Path(model).resolve().name.removesuffix(".gguf").casefold()}
    local = find_local(model)
    names = [model, local.name, *local.aliases] if local else [model]
    return {name.casefold() for name in names}


def _list_models(url: str, key: str) -> list[ListedModel]:
    if not key.isascii() or not key.isprintable():
        raise Error("The API key has characters that a header cannot carry. Use letters, digits and punctuation.")
    try:
        with http_client(timeout=ASK_SECONDS, trust_env=not is_loopback(url)) as client:
            response = client.get(f"{url}/v1/models", headers={"Authorization": f"Bearer {key}"})
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise NoServer(
            f"No server answers at {url}: {error!s:.200}. Check --url, or leave it out to start one."
        ) from None
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise ModelUnavailable(f"The server at {url} needs its API key. Give it with --api-key.")
    if response.status_code == httpx.codes.FORBIDDEN:
        raise ModelUnavailable(f"The server at {url} refuses this host name. Start it with --allow-host.")
    try:
        return ModelList.model_validate_json(response.content).data
    except ValidationError:
        raise NoServer(
            f"What answers at {url} is not qwenlet. Check --url, or leave it out to start a server."
        ) from None


@contextmanager
def _started(model: str | None, flags: Sequence[str]) -> Iterator[AgentModel]:
    """Runs `qwenlet serve` on a free loopback port with a new key, and yields its first model."""
    key = secrets.token_hex(16)
    folder = home() / "logs"
    log_path = folder / f"launch-{os.getpid()}.log"
    command = [sys.executable, "-P", "-m", "qwenlet", "serve", "--host", "127.0.0.1", "--port", "0"]
    sampling = _unconfigured(_code_sampling(model or ""))
    command += as_flags(sampling | {"model": model} if model else sampling)
    saving = _unconfigured({"cache_dir": home() / "openings", "cache_dir_size": OPENINGS_SIZE, "cache_openings": True})
    if "cache_dir" in saving and not any(flag.startswith("--cache-dir=") for flag in flags):
        command += as_flags(saving)
    with writing_to(folder):
        log = log_path.open("wb")
    with log:
        server = subprocess.Popen(
            [*command, "--drain-seconds", "0", *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {KEY_VARIABLE: key},
            # Ctrl-C is the agent's, and must not reach the server.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    keep_log = False
    try:
        url = _wait_until_serving(server, log_path)
        notice("Started a server, whose log is %s.", log_path)
        served = _find(url, key, None)
        can_think = served.can_think and "--no-think" not in flags  # or the agent would ask for it in every request
        yield replace(served, can_think=can_think, sampling=sampling)
        keep_log = server.poll() is not None  # it ended by itself, and the log says why
    finally:
        _stop(server)
        if not keep_log:
            log_path.unlink(missing_ok=True)


def _unconfigured(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user's file for the server leaves open. The server reports a file that cannot be read."""
    configured = set()
    with suppress(KeyError, OSError, ValueError, RecursionError):
        text = Path(os.environ["QWENLET_CONFIG"]).expanduser().read_text("utf-8-sig")
        configured = {key.replace("-", "_") for key in tomllib.loads(text)}
    return {name: value for name, value in settings.items() if name not in configured}


def as_flags(settings: Mapping[str, object]) -> list[str]:
    """Spells settings as flags of `serve`."""
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag}={value}")
    return flags


def _wait_until_serving(server: subprocess.Popen[bytes], log_path: Path) -> str:
    """Shows what the server says while it downloads and loads the model, and returns its URL."""
    with log_path.open(encoding="utf-8", errors="replace") as log:
        line = ""
        while True:
            has_ended = server.poll() is not None
            line += log.readline()
            if line.endswith("\n"):
                if serving := SERVING.match(line):
                    return serving[1]
                if line.startswith("Error: "):
                    raise Error(line.removeprefix("Error: ").strip())
                notice(line.rstrip())
                line = ""
            elif has_ended:
                raise Error(f"The server ended with status {server.returncode} before it was ready. Try qwenlet serve.")
            else:
                time.sleep(POLL_SECONDS)


def _stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        server.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
