import re
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from extract.conftest import script  # noqa: F401
from helpers import wait_for
from server.review.invoices import invoice_text, read_invoice
from server.web.conftest import browser  # noqa: F401

from qwenlet.server.review.app import ReviewApp
from qwenlet.server.review.serving import kept_in_step, web_server
from qwenlet.server.review.session import ReviewSession
from qwenlet.server.sockets import listen, url_of


@pytest.fixture
def inbox(script, tmp_path):  # noqa: F811
    """Three invoices as text, of which the second is misread."""
    script(read_invoice)
    folder = tmp_path / "inbox"
    folder.mkdir()
    for number, name in enumerate("abc"):
        (folder / f"{name}.txt").write_text(invoice_text(number, "200.00" if name == "b" else None))
    return folder


@contextmanager
def _serving_here(out):
    session = ReviewSession(out)
    app = ReviewApp(session)
    server = web_server(app)
    with listen("127.0.0.1", 0) as listener, kept_in_step(session):
        thread = threading.Thread(target=server.run, args=[[listener]])
        with httpx.Client(base_url=url_of(listener), headers={"x-api-key": app.key}, timeout=120) as client:
            client.app = app
            client.link = f"{url_of(listener)}/#key={app.key}"
            thread.start()
            try:
                yield client
            finally:
                server.should_exit = True
                thread.join()


@pytest.fixture
def serve():
    """Returns a function that reviews an output in this process. That gives an httpx client, with the page's `link`."""
    with ExitStack() as stack:
        yield lambda out: stack.enter_context(_serving_here(out))


@pytest.fixture
def start(tmp_path):
    """Returns a function that runs the real command. That gives the process, with the `link` that it printed."""
    with ExitStack() as stack:

        def started(out):
            log = tmp_path / "log"
            command = [sys.executable, "-m", "qwenlet", "review", str(out), "--no-browser"]
            process = stack.enter_context(subprocess.Popen(command, stderr=stack.enter_context(log.open("w"))))
            stack.callback(process.kill)
            wait_for(lambda: "Ctrl-C" in log.read_text() or process.poll() is not None)
            process.link = re.findall(r"http://127\.0\.0\.1:\S+|$", log.read_text())[0]
            assert process.link, log.read_text()
            return process

        yield started
