"""Makes tools' results fit a model: what it cannot read is named, and what its context cannot hold is cut."""

from collections.abc import Mapping, Sequence
from typing import Any

from qwenlet.agent.loop import ToolResult
from qwenlet.chat.options import Options
from qwenlet.core.errors import ContextError, DownloadError, ModelError, RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import counted
from qwenlet.media.sources import Attachment
from qwenlet.runtime.loaded import LoadedModel

CUT_MARK = "\n[The rest of this result is cut off, because it does not fit the context. Ask for less at a time.]"
MOST_REPLY_TOKENS = 16_384  # that are kept free for a reply
SHARE_AFTER_CUT = 2 / 3  # of the room for results. The next ones then fit, and leave the cached prefix as it is.
PICTURE_CHARACTERS = 4096  # what a picture counts as, beside text


class ResultFitter:
    """Fits results to one model. What is `given` are the options of a request, with its tools."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    def readable(self, result: ToolResult, given: Mapping[str, Any]) -> tuple[ToolResult, list[str]]:
        """Returns a result with a remark in place of each picture or file that cannot be read, and the reasons."""
        if isinstance(result, str):
            return result, []
        parts = []
        reasons = []
        for part in result:
            try:
                parts.append(self._read(part, Options.of(given)))
            except (RequestError, ModelError, DownloadError) as error:
                reasons.append(str(error))
                parts.append(text_part(f"[The result's {part['type']} is left out, because it cannot be read.]\n"))
        return parts, reasons

    def _read(self, part: Json, options: Options) -> Json:
        """Returns a document that is only text as that text, which can be cut."""
        kind = part["type"]
        if kind == "text":
            return part
        content = self._model.read_attachment(Attachment(kind, part[kind]), options)
        if content.notices or not all(isinstance(piece, str) for piece in content.parts):
            return part
        return text_part("".join(map(str, content.parts)) + "\n\n")

    def make_room(self, messages: list[Any], given: Mapping[str, Any]) -> str | None:
        """If a conversation leaves no room for a reply, replaces its longest results by their starts, and says so."""
        longest = max((_size(message["content"]) for message in messages if _is_result(message)), default=0)
        if not longest:
            return None
        options = Options.of(given)
        context = self._model.facts.context
        reply_tokens = min(options.max_tokens or context, context // 4, MOST_REPLY_TOKENS)
        num_tokens = self._count(messages, options)
        if num_tokens + reply_tokens <= context:
            return None
        least_tokens = self._count(_cut_all(messages, 0), options)
        free_tokens = context - least_tokens
        room = free_tokens - min(reply_tokens, free_tokens // 2)
        if free_tokens <= 0 or num_tokens - least_tokens <= room:  # the results are not what is too long
            return None
        wanted = int(room * SHARE_AFTER_CUT)
        while longest and num_tokens - least_tokens > wanted:
            longest = int(longest * min(wanted / (num_tokens - least_tokens), 0.95))
            num_tokens = self._count(_cut_all(messages, longest), options)
        cut = _cut_all(messages, longest)
        num_cut = sum(before is not after for before, after in zip(messages, cut))
        messages[:] = cut
        return (
            f"The model is given only the first {longest:,} characters of {counted(num_cut, 'tool result')}, "
            f"since the context holds {context:,} tokens. Raise --context, or let the tools return less."
        )

    def _count(self, messages: Sequence[Any], options: Options) -> int:
        """Returns the prompt's tokens, or for one that is far too long, how many it has at least."""
        try:
            return len(self._model.prompt(messages, options).ids)
        except ContextError as error:
            return max(error.num_tokens, error.limit)


def text_part(text: str) -> Json:
    """Returns a text as a part of a result."""
    return {"type": "text", "text": text}


def _is_result(message: Any) -> bool:
    if not isinstance(message, Mapping) or message.get("role") != "tool":
        return False
    return isinstance(message.get("content"), str | list)


def _text_of(part: Any) -> str | None:
    text = part.get("text") if isinstance(part, Mapping) else part
    return text if isinstance(text, str) else None


def _size(result: ToolResult) -> int:
    texts = [result] if isinstance(result, str) else map(_text_of, result)
    return sum(PICTURE_CHARACTERS if text is None else len(text) for text in texts)


def _cut_all(messages: Sequence[Any], num_characters: int) -> list[Any]:
    """Returns the messages, with a shorter copy of each result that is longer than this."""
    cut = list(messages)
    for index, message in enumerate(messages):
        if _is_result(message) and _size(message["content"]) > num_characters + len(CUT_MARK):
            cut[index] = {**message, "content": _start_of(message["content"], num_characters)}
    return cut


def _start_of(result: ToolResult, num_characters: int) -> ToolResult:
    if isinstance(result, str):
        return result[:num_characters] + CUT_MARK
    parts: list[Json] = []
    for part in result:
        if _size([part]) > num_characters:
            return [*parts, text_part((_text_of(part) or "")[:num_characters] + CUT_MARK)]
        parts.append(part)
        num_characters -= _size([part])
    return parts
