"""Gets an attachment's bytes, from the places that are allowed."""

import base64
import binascii
import hashlib
import io
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote_to_bytes, urlsplit

from qwenlet.core.errors import RequestError

MAX_DOWNLOAD_BYTES, DOWNLOAD_SECONDS = 256 << 20, 120


@dataclass(frozen=True)
class Attachment:
    kind: str  # image, video or file
    source: Any  # a data URL, a URL, a path, bytes or a Pillow image
    pages: str | None = None
    name: str | None = None  # the file's name, if the source does not show it


@dataclass(frozen=True)
class MediaAccess:
    """Says which paths and URLs a message may name. By default none; data inside a message is always allowed."""

    folders: Sequence[Path] = ()
    urls: bool = False
    any_path: bool = False
    fix: str | None = None  # for a refusal, in place of the server's flags


OWN_MESSAGES = MediaAccess(urls=True, any_path=True)  # for messages that the machine's user wrote


@contextmanager
def opened(attachment: Attachment, access: MediaAccess) -> Iterator[tuple[BinaryIO, str, object]]:
    """Yields the bytes, a name for messages, and something that differs whenever the bytes do."""
    source, name = attachment.source, f"The {attachment.kind}"
    if isinstance(source, str) and source.startswith("data:"):
        source = _inline(source, name)
    elif isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        if not access.urls:
            fix = access.fix or "Send the data inline, or start the server with --allow-media-urls."
            raise RequestError(f"URLs are not fetched. {fix}")
        source = _download(source)
    if isinstance(source, bytes):
        if not source:
            raise RequestError(f"{name} is empty. Send it again.")
        yield io.BytesIO(source), name, hashlib.sha256(source).digest()
        return
    if not isinstance(source, str | os.PathLike):
        raise RequestError(f"{name} must be given as a data URL, a URL, a path or bytes.")
    with _open_path(os.fspath(source), access) as file:
        stat = os.fstat(file.fileno())
        if not stat.st_size:
            raise RequestError(f"{source} is empty. Check the file.")
        small = stat.st_size < 64 << 20  # hashing an hour of video would take longer than sampling it
        identity = (
            hashlib.sha256(file.read()).digest()
            if small
            else (file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        )
        file.seek(0)
        yield file, str(source), identity


def _inline(url: str, name: str) -> bytes:
    header, _, data = url.partition(",")
    try:
        return base64.b64decode(data + "==", altchars=b"-_") if header.endswith("base64") else unquote_to_bytes(data)
    except (binascii.Error, ValueError):
        raise RequestError(f"{name} is not valid base64. Encode it again.") from None


def _open_path(given: str, access: MediaAccess) -> BinaryIO:
    fix = access.fix or "Send the data inline, or start the server with --allow-media-dir."
    refusal = RequestError(f"That path may not be read. {fix}")
    if not (access.any_path or access.folders):
        raise refusal
    try:
        if given.startswith("file:"):
            from urllib.request import url2pathname

            given = url2pathname(urlsplit(given).path)
        path = Path(given).expanduser().resolve()
        if not access.any_path and not any(path.is_relative_to(folder.resolve()) for folder in access.folders):
            raise refusal
        if path.exists() and not path.is_file():
            raise OSError(0, "it is not a plain file")
        return path.open("rb")
    except RequestError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(
            f"Cannot read {given!r:.200}: {getattr(error, 'strerror', 'it is no path')}. Check the path."
        ) from error


def _download(url: str) -> bytes:
    import httpx

    data, deadline = bytearray(), time.monotonic() + DOWNLOAD_SECONDS
    try:
        with httpx.stream(
            "GET", url, follow_redirects=True, timeout=30, headers={"Accept-Encoding": "identity"}
        ) as response:
            for piece in response.raise_for_status().iter_raw():
                data += piece
                if len(data) > MAX_DOWNLOAD_BYTES or time.monotonic() > deadline:
                    raise httpx.HTTPError(f"it takes over {MAX_DOWNLOAD_BYTES >> 20} MiB or {DOWNLOAD_SECONDS} seconds")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise RequestError(
            f"Cannot fetch {url!r:.200}: {str(error).partition(chr(10))[0]:.200}. Download it and send the file."
        ) from error
    return bytes(data)
