"""Replaces the attachments in messages by text and pictures."""

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import BinaryIO

from qwenlet.chat.messages import Message
from qwenlet.chat.options import Options
from qwenlet.core.errors import ContextError
from qwenlet.core.recent import Recent
from qwenlet.core.vision import Picture, VisionCheckpoint
from qwenlet.media.sizing import Limits
from qwenlet.media.sources import Attachment, MediaAccess, opened
from qwenlet.media.text import read_text

KEPT_BYTES = 128 << 20  # of decoded attachments, since a chat sends them again with every turn
MOST_CHARACTERS_PER_TOKEN = 16  # over a whole prompt; prose has about 4

Parts = list[str | Picture]


def require_plausible(parts: Sequence[object], context: int) -> None:
    """Refuses what is far past the context without the minutes that counting its tokens could take."""
    least = sum(len(part) for part in parts if isinstance(part, str)) // MOST_CHARACTERS_PER_TOKEN
    least += sum(part.num_tokens for part in parts if isinstance(part, Picture))
    if least > max(context, 65536):
        raise ContextError(least, context, at_least=True)


class Attachments:
    def __init__(self, open_tower: Callable[[], VisionCheckpoint], context: int, access: MediaAccess) -> None:
        """The tower, which says how large pictures are made, is opened at the first of them."""
        self._access = access
        self._open_tower, self._context = open_tower, context
        self._decoding = threading.Semaphore(2)  # a decoder can take 500 MB
        self._decoded = Recent[object, Parts](KEPT_BYTES)

    def resolve(self, messages: Sequence[Message], options: Options) -> list[Message]:
        resolved, everything = [], list[object]()
        for message in messages:
            parts: Parts = []
            for index, part in enumerate(message.parts or [message.content]):
                new = self._read(part, options) if isinstance(part, Attachment) else [part]
                if isinstance(part, Attachment):
                    require_plausible([*everything, *parts, *new], self._context)
                if isinstance(part, Attachment) and any(isinstance(item, str) for item in new):
                    new = ["\n\n" * (index > 0 and parts[-1:] != ["\n\n"]), *new, "\n\n"]  # a document stands apart
                parts += new
            everything += parts
            resolved.append(replace(message, parts=parts, content="".join(p for p in parts if isinstance(p, str))))
        require_plausible(everything, self._context)
        return resolved

    def _read(self, attachment: Attachment, options: Options) -> Parts:
        chosen = options.image_tokens, options.video_tokens, options.video_fps

        def limits() -> Limits:
            return Limits.of(self._open_tower(), *chosen)

        if hasattr(attachment.source, "getexif"):  # a Pillow image
            from qwenlet.media.images import read_image

            return [read_image(attachment.source, "The image", limits())]
        with opened(attachment, self._access) as (file, name, identity):
            key = identity, attachment.kind, attachment.pages, chosen
            if (parts := self._decoded.get(key)) is None:
                parts = []
                with self._decoding, closing(_decode(attachment, file, name, limits)) as decoded:
                    for part in decoded:
                        parts.append(part)
                        require_plausible(parts, self._context)
                self._decoded.put(key, parts, sum(len(p) if isinstance(p, str) else p.pixels.nbytes for p in parts))
            return parts


def _decode(
    attachment: Attachment, file: BinaryIO, name: str, limits: Callable[[], Limits]
) -> Generator[str | Picture, None, None]:
    start, kind = file.read(1024), attachment.kind
    file.seek(0)
    if kind == "file" and start.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")):
        kind = "image"
    # Ollama's API calls everything an image, and OpenAI's calls a video a file.
    still = start[8:12] in (b"avif", b"avis", b"heic", b"heix", b"mif1", b"msf1")
    if start[4:8] == b"ftyp" or start.startswith(b"\x1aE\xdf\xa3"):
        kind = "image" if still else "video"
    if start.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"%PDF-"):
        from qwenlet.media.pdf import read_pdf

        yield from read_pdf(file, name, attachment.pages, limits)
    elif kind == "image":
        from qwenlet.media.images import read_image

        yield read_image(file, name, limits())
    elif kind == "video":
        from qwenlet.media.video import read_video

        yield from read_video(file, name, limits())
    else:
        yield read_text(file, name)
