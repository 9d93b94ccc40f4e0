"""What surrounds the choices of a chat completion or a plain one."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import ClassVar

from qwenlet.chat.reply import Reply
from qwenlet.core.json import Json
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.protocols.openai_common.bodies import OpenAiBody
from qwenlet.protocols.wire import server_sent, timings


class ChoicesExchange(Exchange):
    """An exchange whose answer is a list of choices. A subclass sets `body` before it calls this constructor."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: OpenAiBody

    def __init__(self, served: ServedModel, body: Json) -> None:
        super().__init__(served, body)
        self.stream = self.body.stream
        self.notices += self.body.notices()
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": self.body.model or served.name,
            "object": self.chunk_object if self.stream else self.whole_object,
        }

    def closing(self, replies: Sequence[Reply]) -> Iterator[str]:
        if self.body.stream_options.include_usage:
            yield server_sent(self._envelope([]) | self._totals(replies))
        yield "data: [DONE]\n\n"

    def _envelope(self, choices: list[Json]) -> Json:
        return self._header | {"choices": choices}

    def _answer(self, choices: list[Json], replies: Sequence[Reply]) -> Json:
        """A whole answer."""
        return self._envelope(choices) | self._totals(replies) | self._notices_field(replies)

    def _totals(self, replies: Sequence[Reply]) -> Json:
        """The usage, in which the choices of one prompt count it once, and llama.cpp's timings."""
        usages = [reply.usage for reply in replies]
        first_choices = usages[:: self.body.n]
        prompt_tokens = sum(usage.prompt_tokens for usage in first_choices)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        totals = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in first_choices)},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)},
        }
        return {"usage": totals, "timings": timings(usages[-1])}
