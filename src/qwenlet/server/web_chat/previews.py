"""Reads one uploaded file as a model would: to check it when it is attached, and to show what the model is given."""

import base64
import io
from dataclasses import dataclass

from qwenlet.chat.messages import read_part
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.vision import Picture
from qwenlet.media.sources import Attachment
from qwenlet.protocols.bodies import Body
from qwenlet.protocols.exchange import ServedModel
from qwenlet.server.web_chat.uploads import UploadedFile, Uploads

JPEG_QUALITY = 85


class PreviewBody(Body):
    file: UploadedFile
    document_mode: str | None = None


@dataclass(frozen=True)
class Preview:
    parts: list[str | Picture]
    notices: list[str]  # what was left out
    num_tokens: int


class Previews:
    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads

    def check(self, served: ServedModel, body: Json) -> Json:
        """Says how much of the context a file takes, and raises if the model cannot read it or has no room for it."""
        preview = self._read(served, body)
        context = served.model.facts.context
        if preview.num_tokens >= context:
            raise RequestError(
                f"The file has {preview.num_tokens:,} tokens, and the context holds {context:,}. "
                "Attach a part of it, raise --context, or use qwenlet ask."
            )
        return {"tokens": preview.num_tokens, "notices": preview.notices}

    def view(self, served: ServedModel, body: Json) -> Json:
        """Gives a file's text and pictures, in the order and at the size in which the model gets them."""
        preview = self._read(served, body)
        parts = []
        for part in preview.parts:
            parts += _shown(part)
        return {"tokens": preview.num_tokens, "notices": preview.notices, "parts": parts}

    def _read(self, served: ServedModel, body: Json) -> Preview:
        request = PreviewBody.read(body)
        attachment = read_part("The file", self._uploads.part(request.file))
        assert isinstance(attachment, Attachment)
        options = served.options(document_mode=request.document_mode)
        read = served.model.read_attachment(attachment, options)
        text = "".join(part for part in read.parts if isinstance(part, str))
        num_tokens = len(served.model.encode(text))
        num_tokens += sum(part.num_tokens for part in read.parts if isinstance(part, Picture))
        return Preview(list(read.parts), list(read.notices), num_tokens)


def _shown(part: str | Picture) -> list[Json]:
    """A text, or each frame of a picture as a data URL."""
    if isinstance(part, str):
        return [{"text": part}]
    from PIL import Image

    frames = []
    for pixels in part.pixels:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=JPEG_QUALITY)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        frames.append({"picture": url, "seconds": part.seconds})
    return frames
