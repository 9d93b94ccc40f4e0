"""OpenAI's plain completions: text or token ids, continued as they are."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Self

from pydantic import BeforeValidator, Discriminator, StrictInt, Tag, model_validator

from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.prompt import Prompt
from qwenlet.chat.reply import Event, Reply, TokenChance
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.core.validation import Between, Must
from qwenlet.protocols.bodies import Many, at_most
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.fill import ending_with_the_middle, fill_prompt
from qwenlet.protocols.limits import MAX_COMPLETIONS, MAX_PROMPT_LOGPROBS, MAX_PROMPT_TOKENS
from qwenlet.protocols.openai.common import ChoicesExchange, OpenAiBody
from qwenlet.protocols.wire import finite, remarks, server_sent, spelled


def _as_prompts(value: object) -> object:
    """Puts a lone prompt into a list."""
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    return value if is_batch else [value]


def _kind_of_prompt(value: object) -> str:
    return "text" if isinstance(value, str) else "ids"


OnePrompt = Annotated[
    Annotated[str, Tag("text")] | Annotated[Many[StrictInt], Tag("ids")],
    Discriminator(_kind_of_prompt),
    Must("text or a list of token ids"),
]


class CompletionBody(OpenAiBody):
    prompt: Annotated[Many[OnePrompt], at_most(MAX_COMPLETIONS), BeforeValidator(_as_prompts)]
    max_tokens: Annotated[int, Between(0)] = 16
    echo: bool = False
    logprobs: int | None = None
    suffix: str = ""
    best_of: int = 1

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if len(self.prompt) * self.n > MAX_COMPLETIONS:
            raise RequestError(f"One request may ask for {MAX_COMPLETIONS} completions at most. Split it.")
        if self.best_of > self.n:
            raise RequestError("best_of is not supported. Ask for n choices with logprobs, and pick the best.")
        if self.suffix and not all(isinstance(prompt, str) for prompt in self.prompt):
            raise RequestError("suffix needs a prompt that is text. Send text, or leave out suffix.")
        return self

    @property
    def scores_prompts(self) -> bool:
        """Whether the logprobs begin with those of the prompt."""
        return self.echo and self.logprobs is not None


class CompletionExchange(ChoicesExchange):
    """POST /v1/completions."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    body_type = CompletionBody
    body: CompletionBody

    def __init__(self, served: ServedModel, body: Json) -> None:
        super().__init__(served, body)
        self._prompts: list[Prompt] = []
        self._offsets: dict[int, int] = {}  # characters sent, for each choice that has begun

    def prepare(self) -> list[PreparedRequest]:
        body = self.body
        model = self.served.model
        options = self.served.options(**body.shared_options(), max_tokens=body.max_tokens or 1, logprobs=body.logprobs)
        length_only = Options(max_tokens=options.max_tokens)
        first: PreparedRequest | None = None  # its grammar and sampling serve every prompt
        requests: list[PreparedRequest] = []
        for prompt in self._tokenized():
            fitted = model.prepare_completion(prompt, length_only if first else options)
            first = first or fitted
            max_tokens = min(fitted.max_tokens, body.max_tokens)
            prepared = replace(first, prompt=prompt, max_tokens=max_tokens, score_prompt=body.scores_prompts)
            if body.suffix:
                prepared = ending_with_the_middle(model, prepared)
            requests += [prepared.for_choice(index) for index in range(body.n)]
            self._prompts.append(prompt)
        return requests

    def _tokenized(self) -> Iterator[Prompt]:
        """The prompts, until they are too long together."""
        body = self.body
        num_tokens = 0
        for given in body.prompt:
            raise_if_cancelled()
            prompt = self._prompt(given)
            num_tokens += len(prompt.ids)
            if num_tokens * (body.n if body.echo else 1) > MAX_PROMPT_TOKENS:
                raise RequestError(f"The prompts have more than {MAX_PROMPT_TOKENS:,} tokens together. Split them.")
            if body.scores_prompts and num_tokens * body.n * (body.logprobs or 1) > MAX_PROMPT_LOGPROBS:
                raise RequestError(
                    f"echo would report more than {MAX_PROMPT_LOGPROBS:,} logprobs. Send fewer tokens at once."
                )
            yield prompt

    def _prompt(self, given: str | list[int]) -> Prompt:
        model = self.served.model
        if not isinstance(given, str):
            return Prompt(given, raw=True)
        if self.body.suffix:
            return fill_prompt(model, given, self.body.suffix)
        return Prompt(model.encode(given), raw=True)

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(index, reply.content, reply.logprobs) | _ending(reply) for index, reply in enumerate(replies)
        ]
        return self._answer(choices, replies)

    def chunks(self, index: int, event: Event) -> Iterator[str]:
        choice = self._choice(index, event.text, event.logprobs)
        if event.reply:
            yield server_sent(self._envelope([choice | _ending(event.reply)]) | self._notices_field([event.reply]))
        else:
            yield server_sent(self._envelope([choice]))

    def _choice(self, index: int, text: str, chances: Sequence[TokenChance]) -> Json:
        """More of a choice's text. With `echo`, its first piece begins with the prompt."""
        echoed: list[int] = []
        if self.body.echo and index not in self._offsets:
            echoed = self._prompts[index // self.body.n].ids
        text = self.served.model.tokenizer.decode(echoed) + text
        start = self._offsets.get(index, 0)
        self._offsets[index] = start + len(text)
        logprobs = None if self.body.logprobs is None else self._logprobs(echoed[:1], chances, start)
        return {"index": index, "text": text, "finish_reason": None, "logprobs": logprobs}

    def _logprobs(self, unscored: list[int], chances: Sequence[TokenChance], start: int) -> Json:
        """`unscored` is the prompt's first token, if it is echoed: nothing comes before it, so it has no logprob."""
        decode = self.served.model.tokenizer.decode
        tokens = [decode([token]) for token in unscored]
        logprobs: list[float | None] = [None for _ in unscored]
        alternatives: list[Json | None] = [None for _ in unscored]
        for chance in chances:
            tokens.append(spelled(self.served.model.tokenizer, chance).decode(errors="replace"))
            logprobs.append(finite(chance.logprob))
            likeliest = [*chance.top, (chance.token, chance.logprob)]
            alternatives.append({decode([token]): finite(logprob) for token, logprob in likeliest})
        offsets = list(itertools.accumulate(map(len, tokens), initial=start))[:-1]
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": alternatives, "text_offset": offsets}


def _ending(reply: Reply) -> Json:
    return {"finish_reason": reply.finish_reason} | remarks(reply)
