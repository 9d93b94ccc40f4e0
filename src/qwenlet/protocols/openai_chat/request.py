"""Translates the body of a chat completion to messages and options."""

from dataclasses import dataclass

from qwenlet.chat.functions import FREE_TEXT
from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.limits import MAX_PARTS
from qwenlet.protocols.openai_chat.body import ChatBody
from qwenlet.protocols.openai_common.tools import OpenAiToolset
from qwenlet.protocols.options import first_given
from qwenlet.protocols.tools import Toolset


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Json]
    options: Options
    tools: Toolset


def translate(served: ServedModel, body: ChatBody) -> ChatRequest:
    """What the model is asked."""
    if body.web_search_options is not None:
        raise RequestError("web_search_options is not supported. Give the model a search tool of your own.")
    tools = OpenAiToolset()
    for declaration in [*body.tools, *body.functions]:
        tools.declare(declaration)
    tools.offer_all()
    messages = [_message(index, message) for index, message in enumerate(body.messages)]
    return ChatRequest(messages, _options(served, body, tools), tools)


def _options(served: ServedModel, body: ChatBody, tools: Toolset) -> Options:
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
