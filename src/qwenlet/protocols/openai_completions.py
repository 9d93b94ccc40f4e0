"""OpenAI's plain completions: text or token ids, continued as they are."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pydantic import Field, StrictInt

from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.prompt import Prompt
from qwenlet.chat.reply import Event, Reply, TokenChance
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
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
        self._requests: list[PreparedRequest] = []
        self._offsets: dict[int, int] = {}  # characters sent, for each choice that has begun

    def prepare(self) -> list[PreparedRequest]:
        body, model = self.body, self.served.model
        given: list[str | list[int]] = [body.prompt]  # type: ignore[list-item]
        if isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int):
            given = body.prompt  # type: ignore[assignment]
        if len(given) * body.n > MAX_COMPLETIONS:
            raise RequestError(f"One request may ask for {MAX_COMPLETIONS} completions at most. Split it.")
        options = self.served.options(**body.shared(), max_tokens=body.max_tokens or 1, logprobs=body.logprobs)
        for prompt in given:
            ids = model.encode(with_suffix(self.served, prompt, body.suffix)) if isinstance(prompt, str) else prompt
            prepared = model.prepare_completion(Prompt(ids, raw=True), options)
            max_tokens = min(prepared.max_tokens, body.max_tokens)
            prepared = replace(prepared, max_tokens=max_tokens, score_prompt=body.echo and body.logprobs is not None)
            self._requests += map(prepared.for_choice, range(body.n))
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
        request, decode = self._requests[index], self.served.model.tokenizer.decode
        known: list[TokenChance | None] = [*chances]
        if self.body.echo and index not in self._offsets:
            text, known = decode(request.prompt.ids) + text, [None, *chances]
        start = self._offsets.get(index, 0)
        self._offsets[index] = start + len(text)
        tokens = [decode([chance.token if chance else request.prompt.ids[0]]) for chance in known]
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
    if suffix and "<|fim_middle|>" not in served.model.tokenizer.added:
        raise RequestError("This model cannot fill in the middle. Leave out suffix.")
    return f"<|fim_prefix|>{prompt}<|fim_suffix|>{suffix}<|fim_middle|>" if suffix else prompt
