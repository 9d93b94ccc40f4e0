"""Makes a site's page: the web chat's own files, with a service worker, a web manifest and icons."""

import base64
import hashlib
import io
import json
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path

from PIL import Image, ImageDraw

from qwenlet.server.web_chat.pages import POLICY, WEB, read_files

ADDITIONS = Path(__file__).parent / "web" / "page"
FOLDER = "page/"
SERVER_ONLY = ("review/*", "server/*", "documents/*.js", "pages/*.js")
WORKER = "service-worker.js"
ICON_SIZES = (192, 512)
COLOUR = "#5b4fd6"


def page_files(name: str, scripts: Mapping[str, bytes]) -> dict[str, bytes]:
    """The page's files by their paths in a site. The service worker keeps them, and these scripts, for use offline."""
    chat = {path: content for path, content in read_files(WEB).items() if not _is_server_only(path)}
    chat |= read_files(ADDITIONS)
    index = chat.pop("index.html")
    worker = chat.pop(WORKER)
    chat |= {f"icon-{size}.png": _icon(size) for size in ICON_SIZES}
    files = {FOLDER + path: content for path, content in chat.items()}
    files |= {"index.html": _index(index.decode()).encode(), "app.webmanifest": _web_manifest(name)}
    return files | {WORKER: _release({**scripts, **files}) + worker}


def _is_server_only(path: str) -> bool:
    return any(fnmatch(path, pattern) for pattern in SERVER_ONLY)


def _index(served: str) -> str:
    """The served chat's page, which here must state its own policy, since a file host sets no headers."""
    policy = "; ".join(rule for rule in POLICY if not rule.startswith("frame-ancestors"))  # only a header can have that
    before_title = f"""<meta http-equiv="Content-Security-Policy" content="{policy}">
  <meta name="referrer" content="same-origin">
  <link rel="manifest" href="app.webmanifest" crossorigin="use-credentials">
  <link rel="apple-touch-icon" href="{FOLDER}icon-{ICON_SIZES[0]}.png">
  """
    return (
        served.replace('"web/', f'"{FOLDER}')
        .replace("<html ", "<html data-site ")
        .replace("<title>", f"{before_title}<title>")
        .replace("<script ", f'<link rel="stylesheet" href="{FOLDER}site.css">\n  <script ')
    )


def _web_manifest(name: str) -> bytes:
    icons = [
        {"src": f"{FOLDER}icon-{size}.png", "sizes": f"{size}x{size}", "type": "image/png", "purpose": purpose}
        for size in ICON_SIZES
        for purpose in ("any", "maskable")
    ]
    manifest = {"name": name, "start_url": "./", "display": "standalone", "background_color": COLOUR, "icons": icons}
    return json.dumps(manifest, indent=2).encode()


def _icon(size: int) -> bytes:
    """The letter of icon.svg on a full square, since each system cuts its own shape out of that."""
    unit = 64  # pixels in one of the picture's 32 steps
    image = Image.new("RGB", (32 * unit, 32 * unit), COLOUR)
    draw = ImageDraw.Draw(image)
    draw.ellipse((8 * unit, 6.5 * unit, 22 * unit, 20.5 * unit), outline="white", width=3 * unit)
    draw.rounded_rectangle((19 * unit, 6.5 * unit, 22 * unit, 26.5 * unit), radius=1.5 * unit, fill="white")
    file = io.BytesIO()
    image.resize((size, size), Image.Resampling.LANCZOS).save(file, "PNG")
    return file.getvalue()


def _release(files: Mapping[str, bytes]) -> bytes:
    """The service worker's first statement. Any changed file changes it, and so makes browsers take the new version."""
    hashes = {path: _integrity(content) for path, content in sorted(files.items())}
    version = hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:16]
    release = {"version": version, "files": hashes | {"index.html": ""}}  # hosts add to pages
    return f"const RELEASE = {json.dumps(release, indent=2)};\n\n".encode()


def _integrity(content: bytes) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(content).digest()).decode()
