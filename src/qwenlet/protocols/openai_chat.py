"""OpenAI's chat completions, and what its other routes share."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Event, Reply, TokenChance
from qwenlet.core.json import Json
from qwenlet.protocols.exchange import Body, Exchange, SamplingFields, Served, extras, server_sent, thinking_for

MAX_CHOICES = 64


class WithSchema(Body):
    schema_: Json | None = Field(default=None, alias="schema")


class Format(WithSchema):
    """`response_format`, or the flat form that the Responses API and Anthropic's have."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: WithSchema | None = None

    def wanted(self) -> Json | None:
        inner = (self.json_schema or self).schema_
        return None if self.type == "text" else {"type": "object"} if inner is None else inner


class Named(Body):
    type: str = "function"
    name: str | None = None
    function: "Named | None" = None

    def choice(self) -> str:
        return (self.function or self).name or "auto"


class Reasoning(Body):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None


class TemplateArguments(Body):
    enable_thinking: bool | None = None
    thinking_budget: int | None = None


class Structured(Body):
    json_: Json | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None


class StreamOptions(Body):
    include_usage: bool = False


class OpenAiBody(SamplingFields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    response_format: Format = Format()
    json_schema: Json | None = None
    guided_json: Json | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    structured_outputs: Structured = Structured()

    def shared(self) -> Json:
        structured = self.structured_outputs
        schemas = self.response_format.wanted(), self.json_schema, self.guided_json, structured.json_
        return self.sampling() | {
            "schema": next((schema for schema in schemas if schema is not None), None),
            "regex": self.guided_regex or structured.regex,
            "choices": self.guided_choice or structured.choice,
        }


class ToolsAndThinking(OpenAiBody):
    tools: list[Json] | None = None
    tool_choice: str | Named | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: TemplateArguments = TemplateArguments()
    enable_thinking: bool | None = None
    thinking_budget: int | None = None
    thinking_token_budget: int | None = None

    def shared(self) -> Json:
        effort, template = thinking_for(self.reasoning_effort or self.reasoning.effort), self.chat_template_kwargs
        switches = template.enable_thinking, self.enable_thinking, self.reasoning.enabled, effort["think"]
        budgets = self.thinking_budget, self.thinking_token_budget, template.thinking_budget, self.reasoning.max_tokens
        return super().shared() | {
            "think": next((switch for switch in switches if switch is not None), None),
            "think_budget": next((budget for budget in budgets if budget is not None), effort.get("think_budget")),
            "tool_choice": self.tool_choice.choice() if isinstance(self.tool_choice, Named) else self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


class ChatBody(ToolsAndThinking):
    messages: list[Json]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    continue_final_message: bool | None = None

    def options(self, served: Served) -> Options:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return served.options(
            **self.shared(),
            tools=[tool for tool in self.tools or [] if tool.get("type", "function") == "function"],
            max_tokens=None if limit == -1 else limit,
            logprobs=self.top_logprobs if self.logprobs else None,
            continue_reply=self.continue_final_message,
        )


def models(served: Served) -> Json:
    entry = {"id": served.name, "object": "model", "created": 0, "owned_by": "qwenlet"}
    return {"object": "list", "data": [entry | {"max_model_len": served.model.facts.context}]}


def finish_reason(reply: Reply) -> str:
    return "length" if reply.finish_reason == "cancelled" else reply.finish_reason


class OpenAiExchange(Exchange):
    """The envelope of chat and plain completions."""

    body: OpenAiBody
    prefix: str
    objects: tuple[str, str]  # of a whole answer and of a chunk

    def __init__(self, served: Served, body: Json) -> None:
        super().__init__(served, body)
        self.stream = self.body.stream
        self._header = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": self.body.model or served.name,
        }

    def envelope(self, choices: list[Json], **more: Any) -> Json:
        return self._header | {"object": self.objects[self.stream], "choices": choices} | more

    def totals(self, replies: Sequence[Reply]) -> Json:
        """The choices of one prompt count it once. `timings` is llama.cpp's extra."""
        usages, last = [reply.usage for reply in replies], replies[-1].usage
        prompt, completion = (
            sum(u.prompt_tokens for u in usages[:: self.body.n]),
            sum(u.completion_tokens for u in usages),
        )
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in usages[:: self.body.n])},
            "completion_tokens_details": {"reasoning_tokens": sum(u.reasoning_tokens for u in usages)},
        }
        rate = (last.completion_tokens - 1) / last.completion_seconds if last.completion_seconds else 0
        return {"usage": usage, "timings": {"prompt_ms": 1000 * last.prompt_seconds, "predicted_per_second": rate}}

    def closing(self, replies: Sequence[Reply]) -> Iterator[str]:
        if self.body.stream_options.include_usage:
            yield server_sent(self.envelope([], **self.totals(replies)))
        yield "data: [DONE]\n\n"


class ChatCompletion(OpenAiExchange):
    body: ChatBody
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, served: Served, body: Json) -> None:
        self.body = ChatBody.model_validate(body)
        super().__init__(served, body)
        self._num_calls = [0] * self.body.n

    def prepare(self) -> list[PreparedRequest]:
        prepared = self.served.model.prepare_chat(self.body.messages, self.body.options(self.served))
        return [prepared.for_choice(index) for index in range(self.body.n)]

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            message: Json = reply.message() | ({"reasoning": reply.reasoning} if reply.reasoning else {})
            for call in message.get("tool_calls", []):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            message["content"] = reply.content or (None if reply.tool_calls else "")
            ending = {"finish_reason": finish_reason(reply), "logprobs": self._logprobs(reply.logprobs)}
            choices.append({"index": index, "message": message} | ending | extras(reply))
        return self.envelope(choices, **self.totals(replies))

    def opening(self, requests: Sequence[PreparedRequest]) -> Iterable[str]:
        return [self._chunk(index, {"role": "assistant", "content": ""}) for index in range(len(requests))]

    def chunks(self, index: int, event: Event) -> Iterable[str]:
        if event.reply:
            return [self._chunk(index, {}, finish_reason=finish_reason(event.reply), **extras(event.reply))]
        if event.kind == "reasoning":
            return [self._chunk(index, {"reasoning_content": event.text, "reasoning": event.text})]
        if not event.call:
            return [self._chunk(index, {"content": event.text}, logprobs=self._logprobs(event.logprobs))]
        call: Json = {"function": {"arguments": event.text}}
        if event.kind == "tool_call":
            self._num_calls[index] += 1
            call = {"id": event.call.id, "type": "function", "function": {"name": event.call.name, "arguments": ""}}
        return [self._chunk(index, {"tool_calls": [{"index": self._num_calls[index] - 1} | call]})]

    def _chunk(self, index: int, delta: Json, **more: Any) -> str:
        return server_sent(self.envelope([{"index": index, "delta": delta, "finish_reason": None} | more]))

    def _logprobs(self, chances: Sequence[TokenChance]) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            spelling = self.served.model.tokenizer.token_bytes(token)
            return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}

        entries = [entry(c.token, c.logprob) | {"top_logprobs": [entry(*pair) for pair in c.top]} for c in chances]
        return {"content": entries, "refusal": None} if self.body.logprobs else None
