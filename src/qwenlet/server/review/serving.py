"""Runs a review on loopback until a signal, and leaves the file up to date."""

import logging
import signal
import socket
import sys
import threading
import time
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import uvicorn
import xxhash

from qwenlet.core.errors import Error, ResourceError
from qwenlet.core.report import notice
from qwenlet.server.log import LOGGER
from qwenlet.server.review.app import ReviewApp
from qwenlet.server.review.session import JournalBusy, ReviewSession
from qwenlet.server.sockets import listen, url_of

LOOPBACK = "127.0.0.1"
OWN_PORTS = range(20_000, 30_000)  # below those that systems hand out by themselves
LOOK_SECONDS = 0.5  # between looks at the file
LAST_SECONDS = 5  # for the requests in progress at a signal


def run_review(path: Path, port: int | None, opens_browser: bool) -> None:
    """Serves the page for an output of `extract` until Ctrl-C."""
    session = _open_when_free(path)
    app = ReviewApp(session)
    LOGGER.setLevel(logging.ERROR)  # a tab from before a restart is refused every second, and says so itself
    with _listen(port, app.job) as listener, kept_in_step(session):
        notice("Reviewing %s at %s/#key=%s", path, url_of(listener), app.key)
        notice("Corrections are saved as you make them. Ctrl-C stops.")
        if opens_browser:  # other users can read a browser's command line, so that gets a ticket and not the key
            address = f"{url_of(listener)}/#ticket={app.ticket}"
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        for name in ("SIGTERM", "SIGHUP"):  # uvicorn finishes its requests, and then passes the signal on
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: sys.exit(0))
        with suppress(KeyboardInterrupt):
            web_server(app).run([listener])


def web_server(app: ReviewApp) -> uvicorn.Server:
    """Returns a server for the application."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        ws="none",
        interface="asgi3",
        server_header=False,
        timeout_graceful_shutdown=LAST_SECONDS,
    )
    return uvicorn.Server(config)


def _open_when_free(path: Path) -> ReviewSession:
    try:
        return ReviewSession(path)
    except JournalBusy as busy:
        notice("%s Waiting until it has written its rows.", busy)
    while True:
        with suppress(JournalBusy):
            return ReviewSession(path)
        time.sleep(LOOK_SECONDS)


def _listen(port: int | None, job: str) -> socket.socket:
    """Each output has a port of its own, so that after a restart a browser still has what it could not send."""
    if port is not None:
        return listen(LOOPBACK, port)
    with suppress(Error):
        return listen(LOOPBACK, OWN_PORTS[xxhash.xxh32_intdigest(job.encode()) % len(OWN_PORTS)])
    return listen(LOOPBACK, 0)


@contextmanager
def kept_in_step(session: ReviewSession) -> Iterator[None]:
    """Reads the file when it changes and writes it when it is behind, and does so once more at the end."""
    stop = threading.Event()

    def keep() -> None:
        while not stop.wait(LOOK_SECONDS):
            session.refresh()
            session.write_if_due()

    keeper = threading.Thread(target=keep, name="qwenlet-review")
    keeper.start()
    try:
        yield
    finally:
        stop.set()
        keeper.join()
        _write_last(session)


def _write_last(session: ReviewSession) -> None:
    if not session.is_file_behind:
        return
    try:
        session.write()
    except (Error, OSError) as error:
        raise ResourceError(
            f"{error} Your corrections are kept in its progress file, and the next review or extract writes them."
        ) from error
