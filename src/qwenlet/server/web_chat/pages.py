"""Serves the page's own files."""

import hashlib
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
}
KEEP = "max-age=31536000, immutable"


def pages() -> dict[str, Callable[[], Response]]:
    """Maps the path of each packaged file to a function that answers with it.

    The scripts and styles are under a digest of them all. So a browser fetches the many modules once, and never mixes
    those of two versions.
    """
    contents = _read_all(files("qwenlet.server") / "web")
    index = contents.pop("index.html")
    digest = hashlib.sha256(repr(sorted(contents.items())).encode()).hexdigest()
    folder = f"web/{digest[:12]}/"
    found: dict[str, Callable[[], Response]] = {
        "/": partial(_response, "index.html", index.replace(b'"web/', f'"{folder}'.encode()), "no-cache")
    }
    for name, content in contents.items():
        found[f"/{folder}{name}"] = partial(_response, name, content, KEEP)
    return found


def _read_all(folder: Traversable, prefix: str = "") -> dict[str, bytes]:
    contents = {}
    for entry in folder.iterdir():
        if entry.is_dir():
            contents.update(_read_all(entry, f"{prefix}{entry.name}/"))
        elif PurePath(entry.name).suffix in MEDIA_TYPES:
            contents[prefix + entry.name] = entry.read_bytes()
    return contents


def _response(name: str, content: bytes, caching: str) -> Response:
    headers = HEADERS | {"Cache-Control": caching}
    return Response(content, headers=headers, media_type=MEDIA_TYPES[PurePath(name).suffix])
