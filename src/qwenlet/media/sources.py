"""Gets an attachment's bytes, from the places that are allowed, and writes data URLs."""

import base64
import hashlib
import io
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from qwenlet.core.errors import RequestError
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.media.formats import media_type

MAX_DOWNLOAD_BYTES = 256 << 20
DOWNLOAD_SECONDS = 120
MAX_HASHED_BYTES = 64 << 20  # hashing an hour of video would take longer than sampling it
MAX_NAME_CHARACTERS = 200
URL_SCHEMES = ("http://", "https://")


@dataclass(frozen=True)
class Attachment:
    """An image, a video or a file in a message, before it is read."""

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


@dataclass(frozen=True)
class OpenFile:
    """An attachment's bytes."""

    content: BinaryIO
    subject: str  # what an error's message calls it
    size_bytes: int
    identity: object  # differs whenever the bytes do


def printable_name(path: str) -> str:
    """The last part of a path, on one line and without control codes, for a prompt or a terminal."""
    name = re.split(r"[/\\]", path.rstrip("/"))[-1][-MAX_NAME_CHARACTERS:]
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", "\ufffd", name)


def file_name(attachment: Attachment) -> str | None:
    """The name that the model is told, without its folder. Inline data has one only if it was given one."""
    if attachment.name:
        return printable_name(attachment.name)
    if not isinstance(attachment.source, str | os.PathLike):
        return None
    source = os.fspath(attachment.source)
    if source.startswith("data:"):
        return None
    if source[:8].lower().startswith((*URL_SCHEMES, "file:")):
        source = unquote(re.split("[?#]", source)[0])
    return printable_name(source) or None


@contextmanager
def opened(attachment: Attachment, access: MediaAccess) -> Iterator[OpenFile]:
    """Opens, decodes or downloads an attachment, if `access` allows it."""
    source = attachment.source
    subject = file_name(attachment) or f"The {attachment.kind}"
    if isinstance(source, str) and source.startswith("data:"):
        source = inline_bytes(source, subject)
    elif isinstance(source, str) and source[:8].lower().startswith(URL_SCHEMES):
        if not access.urls:
            fix = access.fix or "Send the data inline, or start the server with --allow-media-urls."
            raise RequestError(f"URLs are not fetched. {fix}")
        source = _download(source)
    if isinstance(source, bytes):
        if not source:
            raise RequestError(f"{subject} is empty. Send it again.")
        yield OpenFile(io.BytesIO(source), subject, len(source), hashlib.sha256(source).digest())
        return
    if not isinstance(source, str | os.PathLike):
        raise RequestError(f"{subject} must be given as a data URL, a URL, a path or bytes.")
    with _open_path(os.fspath(source), access) as file:
        stat = os.fstat(file.fileno())
        if not stat.st_size:
            raise RequestError(f"{subject} is empty. Check the file.")
        identity: object = (file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        if stat.st_size < MAX_HASHED_BYTES:
            identity = hashlib.file_digest(file, "sha256").digest()
            file.seek(0)
        yield OpenFile(file, subject, stat.st_size, identity)


def data_url(data: bytes, kind: str | None = None) -> str:
    """A URL that holds some bytes. Its media type is `kind`, or else the one that they show."""
    return f"data:{kind or media_type(data) or 'application/octet-stream'};base64,{base64.b64encode(data).decode()}"


def png_url(picture: Any) -> str:
    """A data URL that holds a Pillow image, upright."""
    from PIL import ImageOps

    upright = ImageOps.exif_transpose(picture)
    if upright.mode not in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"):
        upright = upright.convert("RGB")
    saved = io.BytesIO()
    upright.save(saved, "PNG")
    return data_url(saved.getvalue())


def inline_bytes(url: str, name: str) -> bytes:
    """The content of a data URL."""
    header, _, data = url.partition(",")
    if not header.endswith("base64"):
        return _unquoted(data)
    try:
        return base64.b64decode(data + "==", altchars=b"-_")
    except ValueError:
        raise RequestError(f"{name} is not valid base64. Encode it again.") from None


def _unquoted(data: str) -> bytes:
    """Undoes percent escapes in pieces, since urllib makes several objects for each."""
    pieces = re.finditer(r"(?:%?[^%]{1,64}|%){1,1024}", data)  # none ends within an escape
    return b"".join(unquote_to_bytes(piece[0].encode(errors="replace")) for piece in pieces)


def _open_path(given: str, access: MediaAccess) -> io.BufferedReader:
    fix = access.fix or "Send the data inline, or start the server with --allow-media-dir."
    refusal = RequestError(f"That path may not be read. {fix}")
    if not (access.any_path or access.folders):
        raise refusal
    try:
        if given.startswith("file:"):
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
        reason = getattr(error, "strerror", "it is no path")
        raise RequestError(f"Cannot read {given!r:.200}: {reason}. Check the path.") from error


def _download(url: str) -> bytes:
    import httpx

    from qwenlet.core.network import RetryPolicy, http_client, send

    data = io.BytesIO()
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    policy = RetryPolicy(attempts=3, connection_attempts=2, longest_wait_seconds=10)  # a client is waiting
    try:
        with http_client(follow_redirects=True, timeout=30) as client:
            request = client.build_request("GET", url, headers={"Accept-Encoding": "identity"})
            with closing(send(client, request, policy=policy, stream=True)) as response:
                for piece in response.raise_for_status().iter_raw():
                    raise_if_cancelled()
                    data.write(piece)
                    if data.tell() > MAX_DOWNLOAD_BYTES or time.monotonic() > deadline:
                        limits = f"{MAX_DOWNLOAD_BYTES >> 20} MiB or {DOWNLOAD_SECONDS} seconds"
                        raise httpx.HTTPError(f"it takes over {limits}")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        reason = str(error).partition("\n")[0]
        raise RequestError(f"Cannot fetch {url!r:.200}: {reason:.200}. Download it and send the file.") from error
    return data.getvalue()
