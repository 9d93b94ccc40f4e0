"""`qwenlet serve`."""

import signal
import socket
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from qwenlet.cli.options import default_flags, engine_flags, model_flags, stream_flags, with_flags
from qwenlet.core.errors import Error
from qwenlet.core.report import notice


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, UnicodeError, TypeError) as error:
        raise Error(f"Cannot listen on {host} port {port}: {error}. Choose another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token must not wait for the next one
    return listener


@with_flags(settings=[*model_flags, engine_flags, stream_flags], defaults=[default_flags])
def serve(
    settings: dict[str, Any],
    defaults: dict[str, Any],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    api_key: Annotated[str | None, Option(envvar="QWENLET_API_KEY", help="A key that clients must send.")] = None,
    allow_host: Annotated[list[str] | None, Option(help="A host name that clients may use. Repeatable.")] = None,
    allow_origin: Annotated[list[str] | None, Option(help="A web origin that may call the APIs. Repeatable.")] = None,
    allow_media_dir: Annotated[
        list[Path] | None, Option(help="A folder whose files requests may name. Repeatable.")
    ] = None,
    allow_media_urls: Annotated[bool, Option("--allow-media-urls", help="Fetch the URLs that requests name.")] = False,
    max_queue: Annotated[int, Option(min=1, help="Requests in progress or waiting.")] = 256,
    drain_seconds: Annotated[int, Option(min=0, help="How long replies may go on after SIGTERM.")] = 60,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs and a web chat."""
    import uvicorn

    from qwenlet.chat.options import Options
    from qwenlet.media.sources import MediaAccess
    from qwenlet.protocols.exchange import Served
    from qwenlet.runtime.loaded import LoadedModel
    from qwenlet.runtime.settings import Settings
    from qwenlet.server.app import create_app
    from qwenlet.server.guard import Access

    default_options = Options.of(defaults)
    listener, model = _listen(host, port), settings["model"]  # a busy port must not wait for a download
    name = Path(model).resolve().name.removesuffix(".gguf") if Path(model).exists() else model
    loaded = LoadedModel(Settings.of(settings), MediaAccess(allow_media_dir or [], allow_media_urls))
    access = Access(api_key, [host, *(allow_host or [])], [origin.rstrip("/") for origin in allow_origin or []])
    app = create_app(Served(name, loaded, default_options), access, max_queue)
    address, port = listener.getsockname()[:2]
    if not (api_key or address.startswith("127.") or address == "::1"):
        notice("Anyone who can reach this machine can use the model. Set --api-key to prevent that.")
    notice("Serving %s at http://%s:%d", name, f"[{address}]" if ":" in address else address, port)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn drains, and then passes the signal on
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        ws="none",
        interface="asgi3",
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=drain_seconds,
    )
    with loaded:
        uvicorn.Server(config).run([listener])
