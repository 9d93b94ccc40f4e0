"""Keeps attached files in memory, so that the page sends each of them once, and reads them as a model would."""

import base64
import hashlib
import io
from typing import Literal

from PIL import Image

from qwenlet.chat.content import AttachmentContent
from qwenlet.chat.messages import read_part
from qwenlet.core.errors import ContextError, RequestError
from qwenlet.core.json import Json
from qwenlet.core.lru_cache import LruCache
from qwenlet.core.vision import Picture
from qwenlet.media.sources import Attachment, data_url
from qwenlet.protocols.bodies import Body, Many
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.openai.chat import ChatCompletionExchange
from qwenlet.server.log import PrivateHttpError

KEPT_BYTES = 256 << 20
JPEG_QUALITY = 85


class UploadBody(Body):
    data: str  # base64


class DigestsBody(Body):
    digests: Many[str]


class UploadedFile(Body):
    """How the page names a file that it has uploaded."""

    digest: str
    name: str
    kind: Literal["image", "video", "file"] = "file"


class WebChatMessage(Body):
    role: str
    content: str
    files: Many[UploadedFile] = []


class WebChatBody(Body):
    messages: Many[WebChatMessage]


class PreviewBody(Body):
    file: UploadedFile
    document_mode: str | None = None


class UploadStore:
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

    def data(self, file: UploadedFile) -> bytes:
        data = self._files.get(file.digest)
        if data is None:
            raise PrivateHttpError(
                410,
                f"The server no longer holds {file.name:.200}. It keeps {KEPT_BYTES >> 20} MiB of files in all. "
                "Try again, or leave some files out.",
                cause="The server no longer holds an attached file.",
            )
        return data

    def part(self, file: UploadedFile) -> Json:
        """The file as a part of a message."""
        return {"type": file.kind, file.kind: self.data(file), "filename": file.name}

    def exchange(self, served: ServedModel, body: Json) -> ChatCompletionExchange:
        """A chat completion, with the files that its messages name put into their content."""
        messages = [self._message(message) for message in WebChatBody.read(body).messages]
        return ChatCompletionExchange(served, body | {"messages": messages})

    def _message(self, message: WebChatMessage) -> Json:
        if not message.files:
            return {"role": message.role, "content": message.content}
        parts = [self.part(file) for file in message.files]
        return {"role": message.role, "content": [*parts, {"type": "text", "text": message.content}]}

    def check(self, served: ServedModel, body: Json) -> Json:
        """Says how many tokens a file has, and raises if the model cannot take it. A long document can be searched."""
        is_document = PreviewBody.read(body).file.kind == "file"
        context = served.model.facts.context
        try:
            content, num_tokens = self._read(served, body)
        except ContextError:  # it is too long even to be counted
            if not is_document:
                raise
            return {"tokens": context, "notices": []}
        if num_tokens >= context and not is_document:
            raise RequestError(
                f"The file has {num_tokens:,} tokens, and the context holds {context:,}. "
                "Attach a part of it, or raise --context."
            )
        return {"tokens": num_tokens, "notices": content.notices}

    def view(self, served: ServedModel, body: Json) -> Json:
        """Gives a file's text and pictures, in the order and at the size in which the model gets them."""
        content, num_tokens = self._read(served, body)
        parts = [shown for part in content.parts for shown in _shown(part)]
        return {"tokens": num_tokens, "notices": content.notices, "parts": parts}

    def _read(self, served: ServedModel, body: Json) -> tuple[AttachmentContent, int]:
        """What a file puts in a prompt, and how many tokens that is."""
        request = PreviewBody.read(body)
        attachment = read_part("The file", self.part(request.file))
        assert isinstance(attachment, Attachment)
        content = served.model.read_attachment(attachment, served.options(document_mode=request.document_mode))
        text = "".join(part for part in content.parts if isinstance(part, str))
        num_picture_tokens = sum(part.num_tokens for part in content.parts if isinstance(part, Picture))
        return content, len(served.model.encode(text)) + num_picture_tokens


def _shown(part: str | Picture) -> list[Json]:
    """A text, or each frame of a picture as a data URL."""
    if isinstance(part, str):
        return [{"text": part}]
    frames = []
    for pixels in part.pixels:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=JPEG_QUALITY)
        url = data_url(file.getvalue())
        frames.append({"picture": url, "seconds": part.seconds})
    return frames
