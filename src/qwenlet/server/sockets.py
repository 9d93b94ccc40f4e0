"""Listens on a port, serves until a signal, and lets replies finish."""

import asyncio
import ipaddress
import signal
import socket
import sys

import uvicorn

from qwenlet.core.errors import Error
from qwenlet.core.report import notice
from qwenlet.runtime.settings import Settings
from qwenlet.server.app import create_app
from qwenlet.server.dispatcher import RequestDispatcher
from qwenlet.server.documents.routes import DocumentRoutes
from qwenlet.server.guard import AccessPolicy
from qwenlet.server.host import ModelHost

LAST_WORDS_SECONDS = 5  # after the drain time, for sending each client its error


def listen(host: str, port: int) -> socket.socket:
    """Opens the listening socket, which is done before any download so that a busy port fails at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, UnicodeError, TypeError) as error:
        raise Error(f"Cannot listen on {host} port {port}: {error}. Choose another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token must not wait for the next one
    return listener


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def run_server(
    host: ModelHost,
    listener: socket.socket,
    access: AccessPolicy,
    max_queue: int,
    drain_seconds: int,
    documents: DocumentRoutes,
) -> None:
    """Serves until a signal. The first model loads before that, so that a mistake shows at the start."""
    for first in host.library.named[:1]:
        with host.models.using(host.library.loader(first)):
            pass
    server = Server(host, access, max_queue, drain_seconds, documents)
    if not (access.api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
        reach = "use the model and read the documents" if documents.has_folder else "use the model"
        notice("Anyone who can reach this machine can %s. Set --api-key to prevent that.", reach)
    names = [named.name for named in host.library.named]
    if host.library.on_demand:
        names.append("every downloaded model")
    notice("Serving %s at %s", ", ".join(names), url_of(listener))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn drains, and then passes the signal on
    documents.start()
    server.run([listener])


class Server(uvicorn.Server):
    """After SIGTERM or Ctrl-C it takes no new request, and ends those that outlast `drain_seconds` with an error."""

    def __init__(
        self,
        host: ModelHost,
        access: AccessPolicy,
        max_queue: int,
        drain_seconds: int,
        documents: DocumentRoutes | None = None,
    ) -> None:
        self._dispatcher = RequestDispatcher(access, max_queue)
        self._drain_seconds = drain_seconds
        config = uvicorn.Config(
            create_app(host, self._dispatcher, access, documents or DocumentRoutes(host, Settings.of({}))),
            log_level="warning",
            lifespan="off",
            ws="none",
            interface="asgi3",
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=drain_seconds + LAST_WORDS_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._dispatcher.cancel_all)
        await super().shutdown(sockets)
        self._dispatcher.cancel_all()  # a second Ctrl-C ends the wait early
