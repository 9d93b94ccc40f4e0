"""Ollama's /api/chat and /api/generate, whole or as a stream of lines. `catalog` lists its models."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self

from pydantic import StrictInt, model_validator

from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.prompt import Prompt
from qwenlet.chat.reply import Event, Reply, TokenChance
from qwenlet.core.errors import ContextError, RequestError
from qwenlet.core.json import Json
from qwenlet.core.validation import Must
from qwenlet.hub.modelfile import PLAIN_TEMPLATE
from qwenlet.protocols.bodies import Body, ExchangeBody, Many, Unsupported, at_most, inline
from qwenlet.protocols.catalog import timestamp
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.protocols.fill import ending_with_the_middle, fill_prompt
from qwenlet.protocols.limits import MAX_IMAGES, MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from qwenlet.protocols.options import SharedOptions, budget_for, thinks_at
from qwenlet.protocols.wire import json_line, logprob_entries, remarks
from qwenlet.runtime.loaded import LoadedModel

TEXT_ONLY = Unsupported("The model writes text, and draws no images.")
TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
ROLES = ("system", "user", "assistant")
FOREIGN_CONTEXT = (
    "context is not one that this model returned. Send back the last reply's context unchanged, or use /api/chat."
)


Images = Annotated[Many[str], at_most(MAX_PARTS)]


class OllamaOptions(SharedOptions):
    # How the model is loaded is for the server's flags to say, and a prompt is never cut.
    NO_EFFECT = SharedOptions.NO_EFFECT | {
        "embedding_only",
        "f16_kv",
        "logits_all",
        "low_vram",
        "main_gpu",
        "num_batch",
        "num_ctx",
        "num_gpu",
        "num_keep",
        "num_thread",
        "numa",
        "use_mlock",
        "use_mmap",
        "vocab_only",
    }

    num_predict: int = -1


class OllamaBody(ExchangeBody):
    NO_EFFECT = frozenset({"keep_alive"})  # the server reads it, when it picks the model

    stream: bool = True
    think: Annotated[bool | str, Must("true, false or an effort")] | None = None
    format: Annotated[Literal["", "json"] | Json, Must('"json" or a JSON Schema')] = ""
    options: OllamaOptions = OllamaOptions()
    logprobs: bool = False
    top_logprobs: int = 0


class OllamaMessage(Body):
    role: str
    content: object = ""  # `chat.messages` validates it, and the calls
    tool_calls: Annotated[Many[Json], at_most(MAX_PARTS)] = []
    tool_call_id: str | None = None
    thinking: str | None = None
    reasoning_content: str | None = None
    images: Images = []


class OllamaChatBody(OllamaBody):
    messages: Annotated[Many[OllamaMessage], at_most(MAX_MESSAGES)] = []
    tools: Annotated[Many[Json], at_most(MAX_TOOLS)] | None = None

    @model_validator(mode="after")
    def _limit_images(self) -> Self:
        if sum(len(message.images) for message in self.messages) > MAX_IMAGES:
            raise RequestError(f"The messages have more than {MAX_IMAGES:,} images. Send fewer.")
        return self


class OllamaGenerateBody(OllamaBody):
    UNSUPPORTED = {"width": TEXT_ONLY, "height": TEXT_ONLY, "steps": TEXT_ONLY}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: Images = []
    context: Many[StrictInt] = []

    @property
    def is_raw(self) -> bool:
        """Whether the prompt is to be continued as it is, with no chat format around it."""
        return self.raw or self.template.strip() == PLAIN_TEMPLATE


def options_of(served: ServedModel, body: OllamaBody, tools: Sequence[Json] | None = None) -> Options:
    """The options of either route."""
    effort = body.think if isinstance(body.think, str) else None
    num_predict = body.options.num_predict
    return served.options(
        **body.options.shared_options(),
        think=thinks_at(body.think) if isinstance(body.think, str) else body.think,
        think_budget=budget_for(effort),
        tools=tools,
        max_tokens=num_predict if num_predict > 0 else None,
        schema={"type": "object"} if body.format == "json" else body.format or None,
        logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
        continue_reply=True,
    )


def chat_message(message: OllamaMessage) -> Json:
    """One message of /api/chat. Its images go before its text."""
    content = message.content
    if message.images:
        content = [*(inline("image", image) for image in message.images), content]
    return {
        "role": message.role,
        "content": content,
        "reasoning": message.thinking or message.reasoning_content,
        "tool_calls": message.tool_calls,
        "tool_call_id": message.tool_call_id,
    }


def generate_turns(model: LoadedModel, body: OllamaGenerateBody) -> list[OllamaMessage]:
    """The conversation of /api/generate: its context, and then its prompt. `system` replaces the context's."""
    turns = read_context(model, body.context)
    if body.system:
        turns = [OllamaMessage(role="system", content=body.system), *(turn for turn in turns if turn.role != "system")]
    return [*turns, OllamaMessage(role="user", content=body.prompt, images=body.images)]


def has_context(model: LoadedModel) -> bool:
    """Whether the model's vocabulary can spell a context."""
    return TURN_START in model.tokenizer.added and TURN_END in model.tokenizer.added


def write_context(model: LoadedModel, turns: Sequence[OllamaMessage]) -> list[int]:
    """Ollama's `context`: the conversation as token ids, which a script sends back with its next prompt.

    The ids spell the turns in ChatML, as Ollama's do for the same models. They are read back into messages, so that
    the next prompt is the one that the chat format gives for the whole conversation.
    """
    marks = model.tokenizer.added
    ids = []
    for turn in turns:
        text = model.encode_text(f"{turn.role}\n{turn.content}")
        ids += [marks[TURN_START], *text, marks[TURN_END], *model.encode_text("\n")]
    return ids


def read_context(model: LoadedModel, ids: Sequence[int]) -> list[OllamaMessage]:
    """The turns that these token ids spell."""
    if not ids:
        return []
    tokenizer = model.tokenizer
    if len(ids) > model.facts.context:
        raise ContextError(len(ids), model.facts.context, at_least=True)
    if not has_context(model) or min(ids) < 0 or max(ids) >= tokenizer.num_tokens:
        raise RequestError(FOREIGN_CONTEXT)
    starts = [index for index, token in enumerate(ids) if token == tokenizer.added[TURN_START]]
    if starts[:1] != [0] or len(starts) > MAX_MESSAGES:
        raise RequestError(FOREIGN_CONTEXT)
    turns = []
    for start, stop in itertools.pairwise([*starts, len(ids)]):
        spelled = itertools.takewhile(lambda token: token != tokenizer.added[TURN_END], ids[start + 1 : stop])
        role, _, text = tokenizer.decode(list(spelled)).partition("\n")
        if role not in ROLES:
            raise RequestError(FOREIGN_CONTEXT)
        turns.append(OllamaMessage(role=role, content=text))
    return turns


class OllamaExchange(Exchange):
    """What the two routes share.

    A request with nothing to answer prepares nothing: it asks only that the model be loaded.
    """

    media_type = "application/x-ndjson"
    body: OllamaBody
    _unsent: Sequence[TokenChance] = ()  # logprobs for the last line

    def whole(self, replies: Sequence[Reply]) -> Json:
        return self._object(replies[0] if replies else Reply()) | self._ending(replies)

    def chunks(self, index: int, event: Event) -> Iterator[str]:
        if event.kind == "reasoning":
            yield json_line(self._object(Reply(reasoning=event.text)))
        elif event.kind == "content":
            yield json_line(self._object(Reply(event.text, logprobs=event.logprobs)))
        elif event.reply:
            self._unsent = event.logprobs
            if event.reply.tool_calls:  # this API sends calls whole
                yield json_line(self._object(Reply(tool_calls=event.reply.tool_calls)))

    def closing(self, replies: Sequence[Reply]) -> Iterator[str]:
        yield json_line(self._object(Reply(logprobs=list(self._unsent))) | self._ending(replies))

    def keep_alive(self) -> str:
        return json_line(self._object(Reply()))

    def broken(self, error: Json) -> str:
        return json_line(error)

    def _object(self, piece: Reply) -> Json:
        """A reply or a piece of one."""
        fields: Json = {"model": self.model_name, "created_at": timestamp(time.time()), "done": False}
        if piece.logprobs:
            fields["logprobs"] = logprob_entries(self.served.model.tokenizer, piece.logprobs)
        return fields | self._text(piece)

    def _text(self, piece: Reply) -> Json:
        """The fields that hold what the model wrote."""
        raise NotImplementedError

    def _ending(self, replies: Sequence[Reply]) -> Json:
        if not replies:
            return {"done": True, "done_reason": "load"}
        reply = replies[0]
        prefill_nanoseconds = int(reply.usage.prompt_seconds * 1e9)
        decode_nanoseconds = int(reply.usage.completion_seconds * 1e9)
        ending = {
            "done": True,
            "done_reason": "stop" if reply.finish_reason == "tool_calls" else reply.finish_reason,
            "total_duration": prefill_nanoseconds + decode_nanoseconds,
            "load_duration": 0,
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_duration": prefill_nanoseconds,
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": max(decode_nanoseconds, 1),  # clients divide by it
        }
        return ending | remarks(reply) | self._notices_field(replies)


class OllamaChatExchange(OllamaExchange):
    """POST /api/chat."""

    body_type = OllamaChatBody
    body: OllamaChatBody

    def prepare(self) -> list[PreparedRequest]:
        if not self.body.messages:
            return []
        messages = [chat_message(message) for message in self.body.messages]
        return [self.served.model.prepare_chat(messages, options_of(self.served, self.body, self.body.tools))]

    def _text(self, piece: Reply) -> Json:
        message: Json = {"role": "assistant", "content": piece.content}
        if piece.reasoning:
            message["thinking"] = piece.reasoning
        if piece.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
                for index, call in enumerate(piece.tool_calls)
            ]
        return {"message": message}


class OllamaGenerateExchange(OllamaExchange):
    """POST /api/generate."""

    body_type = OllamaGenerateBody
    body: OllamaGenerateBody
    _context: list[int] | None = None  # without the reply

    def prepare(self) -> list[PreparedRequest]:
        body = self.body
        if body.template and not body.is_raw:
            raise RequestError("template is not supported. Apply it in the client, and send the result with raw.")
        if not (body.prompt or body.images or body.suffix):
            return []
        if body.is_raw or body.suffix:
            return [self._prepare_completion()]
        model = self.served.model
        turns = generate_turns(model, body)
        prepared = model.prepare_chat(list(map(chat_message, turns)), options_of(self.served, body))
        if has_context(model):
            self._context = write_context(model, turns)
        return [prepared]

    def _prepare_completion(self) -> PreparedRequest:
        body = self.body
        model = self.served.model
        if body.images:
            raise RequestError("Images need the chat format. Leave out raw and suffix.")
        if body.system or body.context:
            self.notices.append("system and context need the chat format, so they were not used with raw or suffix.")
        options = options_of(self.served, body)
        if body.suffix:
            prompt = fill_prompt(model, body.prompt, body.suffix)
            return ending_with_the_middle(model, model.prepare_completion(prompt, options))
        return model.prepare_completion(Prompt(model.encode(body.prompt), raw=True), options)

    def _text(self, piece: Reply) -> Json:
        if piece.reasoning:
            return {"response": piece.content, "thinking": piece.reasoning}
        return {"response": piece.content}

    def _ending(self, replies: Sequence[Reply]) -> Json:
        ending = super()._ending(replies)
        if self._context is not None:
            answer = write_context(self.served.model, [OllamaMessage(role="assistant", content=replies[0].content)])
            ending["context"] = self._context + answer
        return ending
