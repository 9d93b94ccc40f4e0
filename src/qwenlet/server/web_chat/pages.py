"""Serves the page's own files."""

from collections.abc import Callable
from functools import partial
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePath

from starlette.responses import Response

MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'self'",
    "img-src 'self' data: blob:",
    "media-src blob:",
    "frame-ancestors 'none'",
    "base-uri 'none'",
    "form-action 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any string as HTML
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def pages() -> dict[str, Callable[[], Response]]:
    """Maps the path of each packaged file to a function that answers with it."""
    folder = files("qwenlet.server") / "web"
    found = _files_in(folder, "/web")
    found["/"] = found.pop("/web/index.html")
    return {path: partial(_response, file) for path, file in found.items()}


def _files_in(folder: Traversable, path: str) -> dict[str, Traversable]:
    found = {}
    for entry in folder.iterdir():
        if entry.is_dir():
            found.update(_files_in(entry, f"{path}/{entry.name}"))
        elif PurePath(entry.name).suffix in MEDIA_TYPES:
            found[f"{path}/{entry.name}"] = entry
    return found


def _response(file: Traversable) -> Response:
    return Response(file.read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[PurePath(file.name).suffix])
