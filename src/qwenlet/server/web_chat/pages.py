"""Serves the own files of the web chat's page, and of the review's."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from starlette.responses import Response

WEB = Path(__file__).parent.parent / "web"
MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",  # the libraries' licences
    ".woff2": "font/woff2",
}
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


def pages(index_name: str = "index.html") -> dict[str, Callable[[], Response]]:
    """Maps the path of each packaged file to a function that answers with it. The named one is at the root.

    The scripts and styles are under a digest of them all. So a browser fetches the many modules once, and never mixes
    those of two versions.
    """
    contents = read_files(WEB)
    index = contents[index_name]
    contents = {name: content for name, content in contents.items() if not name.endswith(".html")}
    digest = hashlib.sha256(repr(sorted(contents.items())).encode()).hexdigest()
    folder = f"web/{digest[:12]}/"
    found: dict[str, Callable[[], Response]] = {
        "/": partial(_response, index_name, index.replace(b'"web/', f'"{folder}'.encode()), "no-cache")
    }
    for name, content in contents.items():
        found[f"/{folder}{name}"] = partial(_response, name, content, KEEP)
    return found


def read_files(folder: Path) -> dict[str, bytes]:
    """The files of a folder that a browser can use, by their paths within it."""
    files = [path for path in sorted(folder.rglob("*")) if path.suffix in MEDIA_TYPES]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _response(name: str, content: bytes, caching: str) -> Response:
    headers = HEADERS | {"Cache-Control": caching}
    return Response(content, headers=headers, media_type=MEDIA_TYPES[Path(name).suffix])
