"""OpenAI's plain completions: text or token ids, continued as they are."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from pydantic import Field, StrictInt

from qwenlet.chat.generation import Generation, Sink
from qwenlet.chat.reply import Event, Reply, TokenChance
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.engine.request import Request
from qwenlet.protocols.exchange import Served, server_sent
from qwenlet.protocols.openai_chat import OpenAiBody, OpenAiExchange, finish_reason

MAX_COMPLETIONS = 256


class CompletionBody(OpenAiBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = None
    suffix: str = ""


class Completion(OpenAiExchange):
    body: CompletionBody
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, served: Served, body: Json) -> None:
        self.body = CompletionBody.model_validate(body)
        super().__init__(served, body)
        self._requests: list[Request] = []
        self._offsets: dict[int, int] = {}  # characters sent, for each choice that has begun

    def requests(self, sink_for: Callable[[int], Sink]) -> list[Request]:
        body, service = self.body, self.served.service
        given: list[str | list[int]] = [body.prompt]  # type: ignore[list-item]
        if isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int):
            given = body.prompt  # type: ignore[assignment]
        if len(given) * body.n > MAX_COMPLETIONS:
            raise RequestError(f"One request may ask for {MAX_COMPLETIONS} completions at most. Split it.")
        for prompt in given:
            if isinstance(prompt, str):
                prompt = service.encode(with_suffix(self.served, prompt, body.suffix))
            for choice in range(body.n):
                options = self.served.options(
                    **body.shared(choice), max_tokens=body.max_tokens or 1, logprobs=body.logprobs
                )
                request = service.complete(prompt, options, sink_for(len(self._requests)))
                request.max_tokens = min(request.max_tokens, body.max_tokens)
                request.score = body.echo and body.logprobs is not None
                self._requests.append(request)
        return self._requests

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(i, reply.content, reply.logprobs, finish_reason(reply)) for i, reply in enumerate(replies)
        ]
        return self.envelope(choices, **self.totals(replies))

    def chunks(self, index: int, event: Event) -> Iterable[str]:
        reason = finish_reason(event.reply) if event.reply else None
        return [server_sent(self.envelope([self._choice(index, event.text, event.logprobs, reason)]))]

    def _choice(self, index: int, text: str, chances: Sequence[TokenChance], reason: str | None) -> Json:
        request, decode = self._requests[index], self.served.service.tokenizer.decode
        known: list[TokenChance | None] = [*chances]
        if self.body.echo and index not in self._offsets:
            assert isinstance(request.listener, Generation)
            text, known = decode(request.prompt) + text, [None, *request.listener.prompt_logprobs, *chances]
        start = self._offsets.get(index, 0)
        self._offsets[index] = start + len(text)
        tokens = [decode([chance.token if chance else request.prompt[0]]) for chance in known]
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [chance and chance.logprob for chance in known],
            "top_logprobs": [c and {decode([t]): p for t, p in [*c.top, (c.token, c.logprob)]} for c in known],
            "text_offset": list(itertools.accumulate(map(len, tokens), initial=start))[:-1],
        }
        return {
            "index": index,
            "text": text,
            "finish_reason": reason,
            "logprobs": None if self.body.logprobs is None else logprobs,
        }


def with_suffix(served: Served, prompt: str, suffix: str) -> str:
    """Asks for the text between the two."""
    if suffix and "<|fim_middle|>" not in served.service.tokenizer.added:
        raise RequestError("This model cannot fill in the middle. Leave out suffix.")
    return f"<|fim_prefix|>{prompt}<|fim_suffix|>{suffix}<|fim_middle|>" if suffix else prompt
