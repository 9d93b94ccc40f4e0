"""Replaces the attachments in messages by text and pictures."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from qwenlet.chat.content import AttachmentBudget, AttachmentContent, FileDecoder, Part
from qwenlet.chat.messages import DetailedImage, Message
from qwenlet.chat.options import Options
from qwenlet.core.lru_cache import LruCache
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.core.report import notice
from qwenlet.core.semaphore import FairSemaphore
from qwenlet.core.vision import VisionCheckpoint
from qwenlet.documents.pages import ReadOptions
from qwenlet.documents.text import checked_encoding
from qwenlet.media.sizing import PictureLimits, tokens_for_detail
from qwenlet.media.sources import Attachment, MediaAccess, file_name, opened

KEPT_BYTES = 128 << 20  # of decoded attachments, since a chat sends them again with every turn
IMAGES_AT_ONCE = 2
GAP = "\n\n"


class AttachmentDecoder:
    """Decodes the attachments of one model's requests, and keeps the latest. Safe from any thread."""

    def __init__(self, open_tower: Callable[[], VisionCheckpoint], context: int, access: MediaAccess) -> None:
        """The tower, which says how large pictures are made, is opened at the first of them."""
        self._open_tower = open_tower
        self._context = context
        self._access = access
        self._image_turns = FairSemaphore(IMAGES_AT_ONCE)
        self._decoded = LruCache[object, AttachmentContent](KEPT_BYTES)

    def resolve(self, messages: Sequence[Message], options: Options) -> list[Message]:
        """Returns the messages with each attachment's content in its place, and its notices."""
        budget = self._budget()
        return [self._resolve(message, options, budget) for message in messages]

    def read(self, attachment: Attachment, options: Options) -> AttachmentContent:
        """What one attachment puts in the prompt."""
        return self._read(attachment, options, self._budget())

    def _budget(self) -> AttachmentBudget:
        return AttachmentBudget(self._context, is_own=self._access.any_path)

    def _resolve(self, message: Message, options: Options, budget: AttachmentBudget) -> Message:
        parts: list[Part] = []
        notices: list[str] = []
        for part in message.parts or [message.content]:
            if not isinstance(part, Attachment):
                budget.add_parts([part])
                parts.append(part)
                continue
            content = self._read(part, options, replace(budget))
            budget.add_parts(content.parts)
            budget.require_memory("The request")
            notices += content.notices
            is_document = any(isinstance(item, str) for item in content.parts)  # it stands apart from other text
            if is_document and parts and parts[-1] != GAP:
                parts.append(GAP)
            parts += content.parts
            if is_document:
                parts.append(GAP)
        text = "".join(part for part in parts if isinstance(part, str))
        return replace(message, parts=parts, content=text, notices=notices)

    def _read(self, attachment: Attachment, options: Options, budget: AttachmentBudget) -> AttachmentContent:
        raise_if_cancelled()
        image_tokens = options.image_tokens
        if isinstance(attachment, DetailedImage):
            image_tokens = tokens_for_detail(attachment.detail, image_tokens, self._context)
        sizes = (image_tokens, options.video_tokens, options.video_fps)

        def limits() -> PictureLimits:
            return PictureLimits.of(self._open_tower(), *sizes)

        if hasattr(attachment.source, "getexif"):  # a Pillow image
            from qwenlet.media.images import read_image

            return AttachmentContent([read_image(attachment.source, "The image", limits())])
        if options.encoding:
            checked_encoding(options.encoding)
        reading = ReadOptions(file_name(attachment), attachment.pages, options.document_mode, options.encoding)
        with opened(attachment, self._access) as file:
            key = (file.identity, attachment.kind, reading, sizes)
            content = self._decoded.get(key)
            if content is None:
                content = FileDecoder(file, reading, limits, budget, self._image_turns).content(attachment.kind)
                self._decoded.put(key, content, content.size_bytes)
                for text in content.notices:
                    notice("%s", text)
            return content
