"""`qwenlet serve`."""

import math
import tomllib
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from qwenlet.cli.options import (
    MODEL_HELP,
    default_flags,
    engine_flags,
    length_flags,
    loading_flags,
    sampling_flags,
    stream_flags,
    with_flags,
)
from qwenlet.core.errors import RequestError
from qwenlet.core.validation import parse_duration

ON_DEMAND_IDLE_SECONDS = 30 * 60  # unloading drops the prefix cache, which a CPU is slow to fill again
MODEL = "Model"
MODELS_HELP = f"{MODEL_HELP} Settings may follow, as in 4b,think=off. Repeatable. Default: 4b."
ACCESS = "Who may ask for what"


def _load_config(ctx: typer.Context, path: Path | None) -> Path | None:
    """Makes a TOML file's values the defaults of the flags that its keys name, so that a flag still wins."""
    if path is None or ctx.resilient_parsing:
        return path
    flags = {
        spelling.removeprefix("--"): parameter
        for parameter in ctx.command.params
        for spelling in parameter.opts
        if spelling.startswith("--") and spelling != "--config"
    }
    defaults = {}
    for key, value in _read_config(path).items():
        parameter = flags.get(key.replace("_", "-"))
        if parameter is None:
            raise RequestError(f"{path} sets {key!r}, which is no flag of this command. These are: {', '.join(flags)}.")
        defaults[str(parameter.name)] = _as_typed(path, key, value, parameter.multiple)
    ctx.default_map = defaults
    return path


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is not UTF-8, which TOML must be. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RequestError(f'{path} is not valid TOML: {error}. Write lines such as model = "4b".') from error


def _as_typed(path: Path, key: str, value: object, repeatable: bool) -> str | list[str]:
    """The value as it would be typed after its flag, so that the flag's own checks apply to it."""
    values = value if isinstance(value, list) and repeatable else [value]
    if not all(isinstance(item, str | int | float) for item in values):
        wanted = "a value or a list of values" if repeatable else "one value"
        raise RequestError(f"In {path}, {key} must be {wanted}. Change it.")
    return list(map(str, values)) if repeatable else str(value)


@with_flags(
    settings=[loading_flags, engine_flags, stream_flags], defaults=[default_flags, length_flags, sampling_flags]
)
def serve(
    settings: dict[str, Any],
    defaults: dict[str, Any],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    max_queue: Annotated[int, Option(min=1, help="Requests in progress or waiting.")] = 256,
    drain_seconds: Annotated[int, Option(min=0, help="How long replies may go on after SIGTERM.")] = 60,
    log_level: Annotated[str, Option(help="debug, info (a line for each request), warning or error.")] = "info",
    config: Annotated[
        Path | None,
        Option(callback=_load_config, is_eager=True, envvar="QWENLET_CONFIG", help="A TOML file of these flags."),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            "-m",
            help=MODELS_HELP,
            rich_help_panel=MODEL,
        ),
    ] = None,
    on_demand: Annotated[
        bool,
        Option("--on-demand", help="Serve every download and preset, and let clients add more.", rich_help_panel=MODEL),
    ] = False,
    idle_unload: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="Unload a model that is idle for this long. Default: never, or 30m with --on-demand.",
            rich_help_panel=MODEL,
        ),
    ] = None,
    api_key: Annotated[
        str | None, Option(envvar="QWENLET_API_KEY", help="A key that clients must send.", rich_help_panel=ACCESS)
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="A host name that clients may use. Repeatable.", rich_help_panel=ACCESS)
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(help="A web origin that may call the APIs; * stands for anything. Repeatable.", rich_help_panel=ACCESS),
    ] = None,
    documents: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="A folder or a file that the web chat answers from, with quotes.",
            rich_help_panel=ACCESS,
        ),
    ] = None,
    allow_media_dir: Annotated[
        list[Path] | None, Option(help="A folder whose files requests may name. Repeatable.", rich_help_panel=ACCESS)
    ] = None,
    allow_media_urls: Annotated[
        bool, Option("--allow-media-urls", help="Fetch the URLs that requests name.", rich_help_panel=ACCESS)
    ] = False,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs and a web chat.

    The flags for replies, sampling and media are defaults, which a request may change. --max-tokens is also a ceiling.
    """
    from qwenlet.backends.devices import open_backend
    from qwenlet.chat.options import Options
    from qwenlet.hub.names import DEFAULT_MODEL
    from qwenlet.media.sources import MediaAccess
    from qwenlet.retrieval.sources import Source
    from qwenlet.runtime.library import ModelLibrary
    from qwenlet.runtime.models import ModelSet
    from qwenlet.runtime.settings import Settings
    from qwenlet.server.documents.routes import DocumentRoutes
    from qwenlet.server.guard import AccessPolicy
    from qwenlet.server.host import ModelHost
    from qwenlet.server.log import start_log
    from qwenlet.server.sockets import listen, run_server

    start_log(log_level)
    default_options = Options.of(defaults)
    checked = Settings.of(settings | {"model": DEFAULT_MODEL if model else None})  # `-m` is read by the library
    idle_seconds = _idle_seconds(idle_unload, on_demand)
    names = model or ([] if on_demand and not checked.adapter else [checked.model])
    media_access = MediaAccess([folder.expanduser() for folder in allow_media_dir or []], allow_media_urls)
    access = AccessPolicy(api_key, [host, *(allow_host or [])], allow_origin or [])
    source = Source(documents) if documents else None
    listener = listen(host, port)
    backend = open_backend(checked.device, checked.threads)
    library = ModelLibrary(names, checked, media_access, backend, on_demand)
    with ModelSet(backend, idle_seconds) as models:
        model_host = ModelHost(library, models, default_options)
        with closing(DocumentRoutes(model_host, checked, source)) as routes:
            run_server(model_host, listener, access, max_queue, drain_seconds, routes)


def _idle_seconds(given: str | None, on_demand: bool) -> float:
    if given is not None:
        return parse_duration(given, "--idle-unload")
    return ON_DEMAND_IDLE_SECONDS if on_demand else math.inf
