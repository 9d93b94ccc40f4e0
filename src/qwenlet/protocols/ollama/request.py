"""Translates Ollama's bodies to messages and options."""

from collections.abc import Sequence

from qwenlet.chat.options import Options
from qwenlet.core.json import Json
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.ollama.body import GenerateBody, Message, OllamaBody
from qwenlet.protocols.ollama.context import Turn, read_context
from qwenlet.protocols.options import budget_for, thinks_at
from qwenlet.protocols.parts import inline
from qwenlet.runtime.loaded import LoadedModel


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


def chat_message(message: Message) -> Json:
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


def generate_turns(model: LoadedModel, body: GenerateBody) -> list[Turn]:
    """The conversation of /api/generate: its context, and then its prompt. `system` replaces the context's."""
    turns = read_context(model, body.context)
    if body.system:
        turns = [Turn("system", body.system), *(turn for turn in turns if turn.role != "system")]
    return [*turns, Turn("user", body.prompt)]


def generate_messages(turns: Sequence[Turn], images: list[str]) -> list[Json]:
    """Those turns as messages, with the request's images in the last."""
    *earlier, last = turns
    messages: list[Json] = [{"role": turn.role, "content": turn.text} for turn in earlier]
    return [*messages, chat_message(Message(role=last.role, content=last.text, images=images))]
