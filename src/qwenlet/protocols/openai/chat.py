"""OpenAI's chat completions, whole or as a stream."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from qwenlet.chat.functions import FREE_TEXT
from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Event, Reply, TokenChance, ToolCall, Usage
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.bodies import Many, Unsupported, at_most
from qwenlet.protocols.exchange import ServedModel, TranslatedChat
from qwenlet.protocols.limits import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from qwenlet.protocols.openai.common import ChoicesExchange, ConversationBody
from qwenlet.protocols.openai.tools import OpenAiToolChoice, OpenAiToolset, free_text
from qwenlet.protocols.options import first_given
from qwenlet.protocols.tools import Toolset
from qwenlet.protocols.wire import arguments_text, logprob_entries, remarks, server_sent


class ChatCompletionBody(ConversationBody):
    NO_EFFECT = ConversationBody.NO_EFFECT | {"metadata", "prediction", "store"}
    UNSUPPORTED = {
        **ConversationBody.UNSUPPORTED,
        "audio": Unsupported("The model writes only text."),
        "modalities": Unsupported('The model writes only text, so ask for ["text"].', off=(["text"],)),
    }

    messages: Annotated[Many[Json], at_most(MAX_MESSAGES)]  # `chat.messages` validates each, as it does for Python
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    functions: Annotated[Many[Json], at_most(MAX_TOOLS)] = []  # what `tools` replaced
    function_call: OpenAiToolChoice | None = None  # what `tool_choice` replaced
    web_search_options: Json | None = None
    continue_final_message: bool | None = None
    return_progress: bool = False

    @property
    def uses_functions(self) -> bool:
        """Whether the client speaks the older dialect, in which a reply has one `function_call`."""
        return bool(self.functions) and not self.tools


def translate(served: ServedModel, body: ChatCompletionBody) -> TranslatedChat:
    """What the model is asked."""
    if body.web_search_options is not None:
        raise RequestError("web_search_options is not supported. Give the model a search tool of your own.")
    tools = OpenAiToolset()
    for declaration in [*body.tools, *body.functions]:
        tools.declare(declaration)
    tools.offer_all()
    messages = [_message(index, message) for index, message in enumerate(body.messages)]
    return TranslatedChat(messages, _options(served, body, tools), tools, tools.notices())


def _options(served: ServedModel, body: ChatCompletionBody, tools: Toolset) -> Options:
    given = body.shared_options()
    choice = body.tool_choice or body.function_call
    if choice:
        given |= choice.options(tools)
    if body.uses_functions:
        given["parallel_tool_calls"] = False
    max_tokens = first_given(body.max_completion_tokens, body.max_tokens)
    return served.options(
        **given,
        tools=tools.definitions(),
        max_tokens=None if max_tokens == -1 else max_tokens,
        logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
        continue_reply=body.continue_final_message,
    )


def _message(index: int, given: Json) -> Json:
    """Rewrites the older dialect, refusals and custom calls into what `chat.messages` reads."""
    for key in ("content", "tool_calls"):
        if isinstance(given.get(key), list) and len(given[key]) > MAX_PARTS:
            raise RequestError(f"messages[{index}].{key} has more than {MAX_PARTS:,} items. Send fewer.")
    if given.get("audio"):
        raise RequestError(f"messages[{index}] has audio, which the model cannot hear. Send its transcript.")
    message = dict(given)
    if given.get("role") == "function":
        message["role"] = "tool"
    if given.get("refusal") and not given.get("content"):
        message["content"] = given["refusal"]
    if isinstance(given.get("tool_calls"), list):
        message["tool_calls"] = [_call(call) for call in given["tool_calls"]]
    if given.get("function_call") and not given.get("tool_calls"):
        message["tool_calls"] = [{"function": given["function_call"]}]
    return message


def _call(call: object) -> object:
    if not isinstance(call, dict) or not isinstance(call.get("custom"), dict):
        return call
    custom = call["custom"]
    function = {"name": custom.get("name"), "arguments": {FREE_TEXT: custom.get("input") or ""}}
    return {"id": call.get("id"), "function": function}


class ChatCompletionExchange(ChoicesExchange):
    """POST /v1/chat/completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body_type = ChatCompletionBody
    body: ChatCompletionBody

    def __init__(self, served: ServedModel, body: Json) -> None:
        super().__init__(served, body)
        self._chat = translate(served, self.body)
        self.notices += self._chat.notices
        self._calls: list[list[ToolCall]] = [[] for _ in range(self.body.n)]  # those begun so far, for each choice
        self._started = time.perf_counter()

    @property
    def events(self) -> frozenset[str]:
        if self.stream and self.body.return_progress:
            return super().events | {"progress"}
        return super().events

    def prepare(self) -> list[PreparedRequest]:
        prepared = self.served.model.prepare_chat(self._chat.messages, self._chat.options)
        return [prepared.for_choice(index) for index in range(self.body.n)]

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            choice = {"index": index, "message": self._message(reply), "logprobs": self._logprobs(reply.logprobs)}
            choices.append(choice | self._ending(reply))
        return self._answer(choices, replies)

    def _message(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message |= _reasoning(reply.reasoning)
        if not reply.tool_calls:
            return message
        message["content"] = reply.content or None
        calls = [self._call(call) for call in reply.tool_calls]
        if self.body.uses_functions:
            return message | {"function_call": calls[0]["function"]}
        return message | {"tool_calls": calls}

    def _call(self, call: ToolCall) -> Json:
        if self._is_custom(call):
            return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": free_text(call)}}
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_text(call)}}

    def _ending(self, reply: Reply) -> Json:
        if reply.finish_reason == "tool_calls" and self.body.uses_functions:
            return {"finish_reason": "function_call"} | remarks(reply)
        return {"finish_reason": reply.finish_reason} | remarks(reply)

    def opening(self, requests: Sequence[PreparedRequest]) -> Iterator[str]:
        self._started = time.perf_counter()
        for index in range(len(requests)):
            yield server_sent(self._chunk(index, {"role": "assistant", "content": ""}))

    def chunks(self, index: int, event: Event) -> Iterator[str]:
        if event.reply:
            yield from self._last_chunks(index, event.reply, event.logprobs)
        elif event.call:
            yield from self._call_chunks(index, event, event.call)
        elif event.kind == "reasoning":
            yield server_sent(self._chunk(index, _reasoning(event.text)))
        elif event.kind == "content":
            yield server_sent(self._chunk(index, {"content": event.text}, logprobs=self._logprobs(event.logprobs)))
        elif event.usage:
            yield server_sent(self._chunk(index, {}) | {"prompt_progress": self._progress(event.num_read, event.usage)})

    def _call_chunks(self, index: int, event: Event, call: ToolCall) -> Iterator[str]:
        """A function's arguments stream. A custom tool's input is sent with the last chunks, once it is known."""
        begins = event.kind == "tool_call"
        if begins:
            self._calls[index].append(call)
        function = {"name": call.name, "arguments": ""} if begins else {"arguments": event.text}
        entry: Json = {"index": len(self._calls[index]) - 1}
        if self.body.uses_functions:
            yield server_sent(self._chunk(index, {"function_call": function}))
        elif not self._is_custom(call):
            if begins:
                entry |= {"id": call.id, "type": "function"}
            yield server_sent(self._chunk(index, {"tool_calls": [entry | {"function": function}]}))
        elif begins:
            entry |= {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": ""}}
            yield server_sent(self._chunk(index, {"tool_calls": [entry]}))

    def _last_chunks(self, index: int, reply: Reply, unsent: Sequence[TokenChance]) -> Iterator[str]:
        for place, call in enumerate(self._calls[index]):
            if self._is_custom(call):
                entry = {"index": place, "custom": {"input": free_text(call)}}
                yield server_sent(self._chunk(index, {"tool_calls": [entry]}))
        ending = self._ending(reply)
        if unsent:
            ending["logprobs"] = self._logprobs(unsent)
        yield server_sent(self._chunk(index, {}, **ending) | self._notices_field([reply]))

    def _chunk(self, index: int, delta: Json, **more: Any) -> Json:
        return self._envelope([{"index": index, "delta": delta, "finish_reason": None} | more])

    def _progress(self, num_prefilled: int, usage: Usage) -> Json:
        """How far the prefill is, under llama.cpp's names."""
        return {
            "total": usage.prompt_tokens,
            "cache": usage.cached_tokens,
            "processed": num_prefilled,
            "time_ms": round(1000 * (time.perf_counter() - self._started)),
        }

    def _is_custom(self, call: ToolCall) -> bool:
        return self._chat.tools.called(call.name).kind == "custom" and not self.body.uses_functions

    def _logprobs(self, chances: Sequence[TokenChance]) -> Json | None:
        if self._chat.options.logprobs is None:
            return None
        return {"content": logprob_entries(self.served.model.tokenizer, chances), "refusal": None}


def _reasoning(text: str) -> Json:
    """Clients look for the reasoning under either name."""
    return {"reasoning_content": text, "reasoning": text}
