"""Keeps attached files in memory, so that the page sends each of them once and not with every turn."""

import base64
import hashlib
from typing import Literal

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.recent import LruCache
from qwenlet.protocols.bodies import Body, Many
from qwenlet.protocols.errors import HttpError

KEPT_BYTES = 256 << 20


class UploadBody(Body):
    data: str  # base64


class DigestsBody(Body):
    digests: Many[str]


class UploadedFile(Body):
    """How the page names a file that it has uploaded."""

    digest: str
    name: str
    kind: Literal["image", "video", "file"] = "file"


class PageMessage(Body):
    role: str
    content: str
    files: Many[UploadedFile] = []


class ConversationBody(Body):
    messages: Many[PageMessage]


class Uploads:
    """Files by their SHA-256, so that only someone who has a file can name it. The least recently used are dropped."""

    def __init__(self, limit_bytes: int = KEPT_BYTES) -> None:
        self._files = LruCache[str, bytes](limit_bytes)

    def add(self, body: Json) -> Json:
        """Keeps a file, and answers with its digest."""
        encoded = UploadBody.read(body).data
        try:
            data = base64.b64decode(encoded, validate=True)
        except ValueError:
            raise RequestError("The file is not valid base64. Attach it again.") from None
        digest = hashlib.sha256(data).hexdigest()
        self._files.put(digest, data, len(data))
        return {"digest": digest}

    def missing(self, body: Json) -> Json:
        """Says which of some files must be uploaded again. The others now count as recently used."""
        digests = DigestsBody.read(body).digests
        return {"missing": [digest for digest in digests if self._files.get(digest) is None]}

    def part(self, file: UploadedFile) -> Json:
        """The file as a part of a message."""
        data = self._files.get(file.digest)
        if data is None:
            raise HttpError(
                410,
                f"The server no longer holds {file.name:.200}. It keeps {KEPT_BYTES >> 20} MiB of files in all. "
                "Try again, or leave some files out.",
            )
        return {"type": file.kind, file.kind: data, "filename": file.name}

    def filled_in(self, body: Json) -> Json:
        """A chat completion's body, with the files that its messages name put into their content."""
        messages = ConversationBody.read(body).messages
        return body | {"messages": [self._message(message) for message in messages]}

    def _message(self, message: PageMessage) -> Json:
        if not message.files:
            return {"role": message.role, "content": message.content}
        parts = [self.part(file) for file in message.files]
        return {"role": message.role, "content": [*parts, {"type": "text", "text": message.content}]}
