"""Ollama's API."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal

from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.prompt import Prompt
from qwenlet.chat.reply import Event, Reply
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.exchange import Body, Exchange, SamplingFields, Served, extras, inline, thinking_for
from qwenlet.protocols.openai_completions import with_suffix

API_VERSION = "0.12.0"  # clients decide by it which features to use


class ModelOptions(SamplingFields):
    num_predict: int = -1


class OllamaBody(Body):
    model: str | None = None
    messages: list[Json] = []
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: list[str] = []
    tools: list[Json] | None = None
    stream: bool = True
    think: bool | str | None = None
    format: Literal["", "json"] | Json = ""
    options: ModelOptions = ModelOptions()

    def chat_options(self, served: Served) -> Options:
        return served.options(
            **self.options.sampling(),
            **thinking_for(self.think),
            tools=self.tools,
            max_tokens=self.options.num_predict if self.options.num_predict > 0 else None,
            schema={"type": "object"} if self.format == "json" else self.format or None,
            continue_reply=True,
        )


class Images(Body):
    images: list[str] = []


def _message(message: Json) -> Json:
    images = [inline("image", image) for image in Images.model_validate(message).images]
    return (
        message
        | {"reasoning": message.get("thinking")}
        | ({"content": [*images, message.get("content") or ""]} if images else {})
    )


def _now() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


def _details(served: Served) -> Json:
    config = served.model.facts.config
    parameters = sum(map(math.prod, config.tensor_shapes().values()))
    family = {"family": config.architecture, "families": [config.architecture]}
    return {
        "parent_model": "",
        "format": "gguf",
        "parameter_size": f"{parameters / 1e9:.1f}B",
        "quantization_level": "",
    } | family


def version(served: Served) -> Json:
    return {"version": API_VERSION}


def tags(served: Served) -> Json:
    """The one model, which is always loaded."""
    facts = served.model.facts
    entry = {
        "name": served.name,
        "model": served.name,
        "digest": hashlib.sha256(ascii(served.name).encode()).hexdigest(),
        "size": facts.weight_bytes,
        "size_vram": 0,
        "details": _details(served),
        "modified_at": _now(),
        "expires_at": "2999-01-01T00:00:00Z",
        "context_length": facts.context,
    }
    return {"models": [entry]}


def show(served: Served, body: Json) -> Json:
    config = served.model.facts.config
    sizes = {"context_length": config.context, "embedding_length": config.hidden_size, "block_count": config.num_layers}
    facts = {"general.architecture": config.architecture} | {f"{config.architecture}.{k}": v for k, v in sizes.items()}
    capabilities = [
        "completion",
        "tools",
        *["thinking"] * served.model.facts.can_think,
        *["vision"] * (config.architecture == "qwen35"),
    ]
    return {
        "modelfile": "",
        "parameters": "",
        "template": "{{ .Prompt }}",
        "details": _details(served),
        "model_info": facts,
        "capabilities": capabilities,
        "modified_at": _now(),
    }


class Chat(Exchange):
    """A request with nothing to answer asks only that the model be loaded."""

    media_type = "application/x-ndjson"

    def __init__(self, served: Served, body: Json) -> None:
        super().__init__(served, body)
        self.body = OllamaBody.model_validate(body)
        self.stream = self.body.stream

    def prepare(self) -> list[PreparedRequest]:
        messages = list(map(_message, self.body.messages))
        return [self.served.model.prepare_chat(messages, self.body.chat_options(self.served))] if messages else []

    def whole(self, replies: Sequence[Reply]) -> Json:
        return self._object(replies[0] if replies else Reply()) | self._ending(replies)

    def chunks(self, index: int, event: Event) -> Iterator[str]:
        if event.kind in ("reasoning", "content"):
            yield self._line(Reply(reasoning=event.text) if event.kind == "reasoning" else Reply(event.text))
        elif event.reply and event.reply.tool_calls:  # this API sends calls whole
            yield self._line(Reply(tool_calls=event.reply.tool_calls))

    def closing(self, replies: Sequence[Reply]) -> Iterable[str]:
        return [json.dumps(self._object(Reply()) | self._ending(replies)) + "\n"]

    def keep_alive(self) -> str:
        return self._line(Reply())

    def broken(self, error: Json) -> str:
        return json.dumps(error) + "\n"

    def _line(self, reply: Reply) -> str:
        return json.dumps(self._object(reply)) + "\n"

    def _object(self, reply: Reply) -> Json:
        return {"model": self.body.model or self.served.name, "created_at": _now(), "done": False} | self._text(reply)

    def _text(self, reply: Reply) -> Json:
        calls = [
            {"id": c.id, "function": {"index": i, "name": c.name, "arguments": c.arguments}}
            for i, c in enumerate(reply.tool_calls)
        ]
        optional = {key: value for key, value in (("thinking", reply.reasoning), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": reply.content} | optional}

    def _ending(self, replies: Sequence[Reply]) -> Json:
        if not replies:
            return {"done": True, "done_reason": "load"}
        usage = replies[0].usage
        reading, writing = int(usage.prompt_seconds * 1e9), int(usage.completion_seconds * 1e9)
        return extras(replies[0]) | {
            "done": True,
            "done_reason": "stop" if replies[0].finish_reason in ("stop", "tool_calls") else "length",
            "total_duration": reading + writing,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": reading,
            "eval_count": usage.completion_tokens,
            "eval_duration": max(writing, 1),
        }


class Generate(Chat):
    def prepare(self) -> list[PreparedRequest]:
        body, model = self.body, self.served.model
        if not (body.prompt or body.images):
            return []
        if body.raw or body.suffix:
            if body.images:
                raise RequestError("Images need the chat format. Leave out raw and suffix.")
            ids = model.encode(with_suffix(self.served, body.prompt, body.suffix))
            return [model.prepare_completion(Prompt(ids, raw=True), body.chat_options(self.served))]
        body.messages = [{"role": "system", "content": body.system}] * bool(body.system) + [
            {"role": "user", "content": body.prompt, "images": body.images}
        ]
        return super().prepare()

    def _text(self, reply: Reply) -> Json:
        return {"response": reply.content} | ({"thinking": reply.reasoning} if reply.reasoning else {})
