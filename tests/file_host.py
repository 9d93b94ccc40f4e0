"""A plain file host on loopback, whose answers a test can spoil."""

import http.server
import mimetypes
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

ISOLATION = {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}
TYPES = {".js": "text/javascript", ".webmanifest": "application/manifest+json"}


@dataclass
class Answer:
    path: str  # in the folder
    status: int
    body: bytes
    start: int = 0  # of the range that was asked for
    cut_at: int | None = None  # the connection breaks after this much of the body
    held_until: threading.Event | None = None  # and until then it stays open


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        host = self.server
        path = re.sub(r"/$", "/index.html", unquote(urlsplit(self.path).path)).lstrip("/")
        file = host.folder / path
        body = host.more_files.get(path) or (file.read_bytes() if file.is_file() else None)
        answer = Answer(path, 404, b"Not found") if body is None else Answer(path, 200, body)
        headers = {"Content-Type": TYPES.get(file.suffix) or mimetypes.guess_type(file)[0] or "text/plain"}
        wanted = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        if wanted and host.takes_ranges and answer.status == 200:
            size = len(answer.body)
            answer = Answer(path, 206, answer.body[int(wanted[1]) :], int(wanted[1]))
            headers["Content-Range"] = f"bytes {answer.start}-{size - 1}/{size}"
        host.requests.append(path)
        host.interfere(answer)
        with suppress(ConnectionError):
            self.send_response(answer.status)
            for name, value in (headers | host.headers | {"Content-Length": len(answer.body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.body[: answer.cut_at])
        if answer.held_until:
            answer.held_until.wait(60)

    def log_message(self, *_):
        pass


class FileHost(http.server.ThreadingHTTPServer):
    """`folder` may be changed, `requests` has the paths that were asked for, and `interfere` may change an Answer."""

    request_queue_size = 64

    def __init__(self, folder, isolated):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.folder = folder
        self.headers = ISOLATION if isolated else {}
        self.more_files = {}  # their content by their paths, served as if they were in the folder
        self.requests = []
        self.takes_ranges = True
        self.interfere = lambda answer: None

    def stop(self):
        self.shutdown()
        self.server_close()


@contextmanager
def serve(folder, isolated=False):
    """Serves a folder with no special headers, or if `isolated` with the two that allow threads."""
    host = FileHost(folder, isolated)
    threading.Thread(target=host.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield host
    finally:
        host.stop()
