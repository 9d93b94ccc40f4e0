"""Translates a response's input items to messages, tools and options."""

from collections.abc import Sequence
from dataclasses import dataclass

from qwenlet.chat.functions import FREE_TEXT
from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.bodies import listed
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.openai_common.tools import SEARCH_TOOL, OpenAiToolset
from qwenlet.protocols.openai_responses.body import Item, ResponsesBody
from qwenlet.protocols.options import first_given
from qwenlet.protocols.parts import Part
from qwenlet.protocols.tools import Toolset


@dataclass(frozen=True)
class ResponsesRequest:
    messages: list[Json]
    options: Options
    tools: Toolset
    notices: list[str]


def translate(served: ServedModel, body: ResponsesBody, items: Sequence[Item]) -> ResponsesRequest:
    """What the model is asked."""
    tools = OpenAiToolset()
    for declaration in body.tools:
        tools.declare(declaration)
    conversation = _Conversation(tools)
    for item in items:
        conversation.add(item)
    tools.offer_unsearchable()
    if body.tool_choice:
        tools.offer(body.tool_choice.chosen(tools))
    system = [{"role": "system", "content": text} for text in (tools.about_namespaces(), body.instructions) if text]
    notices = body.notices() + tools.notices() + conversation.notices()
    return ResponsesRequest(system + conversation.messages, _options(served, body, tools), tools, notices)


def _options(served: ServedModel, body: ResponsesBody, tools: Toolset) -> Options:
    given = body.shared_options()
    given["schema"] = first_given(body.text.format.answer_schema(), given["schema"])
    if body.tool_choice:
        given |= body.tool_choice.options(tools)
    return served.options(
        **given, tools=tools.definitions(), max_tokens=body.max_output_tokens, logprobs=body.num_top_logprobs
    )


class _Conversation:
    """Collects items into messages, and the tools that items declare into the toolset."""

    def __init__(self, tools: OpenAiToolset) -> None:
        self.messages: list[Json] = []
        self._tools = tools
        self._left_out: list[str] = []

    def add(self, item: Item) -> None:
        match item.type:
            case "message" if item.role == "assistant":
                self._assistant_without("content", "tool_calls")["content"] = item.content
            case "message":
                self.messages.append({"role": item.role, "content": item.content})
            case "reasoning":
                self._assistant_without("reasoning", "content", "tool_calls")["reasoning"] = _reasoning(item)
            case "function_call":
                self._add_call(item, item.name, item.arguments)
            case "custom_tool_call":
                self._add_call(item, item.name, {FREE_TEXT: item.input})
            case "tool_search_call":
                self._add_call(item, SEARCH_TOOL, item.arguments)
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item, item.output)
            case "tool_search_output":
                self._add_result(item, [self._load_found_tools(item)])
            case "additional_tools":
                for declaration in item.tools:
                    self._tools.declare(declaration)
            case hosted if hosted.endswith("_call"):
                self._left_out.append(hosted)
            case _:
                raise RequestError(
                    f"An input item of the type {item.type[:40]!r} cannot be read. Send its content itself."
                )

    def notices(self) -> list[str]:
        if not self._left_out:
            return []
        return [f"The calls of built-in tools were left out of the input: {listed(self._left_out)}."]

    def _assistant_without(self, *keys: str) -> Json:
        """The assistant's turn that an item belongs to. A turn arrives as reasoning, then text, then calls."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or any(key in last for key in keys):
            self.messages.append({"role": "assistant"})
        return self.messages[-1]

    def _add_call(self, item: Item, name: str, arguments: object) -> None:
        model_name = self._tools.model_name(name, item.namespace)
        self._tools.offer([model_name])
        call = {"id": item.call_id, "function": {"name": model_name, "arguments": arguments}}
        self._assistant_without().setdefault("tool_calls", []).append(call)

    def _add_result(self, item: Item, content: Sequence[Part]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})

    def _load_found_tools(self, item: Item) -> str:
        names = [name for declaration in item.tools for name in self._tools.declare(declaration, deferred=True)]
        return "\n".join(self._tools.load(name) for name in names) or "No tool was found."


def _reasoning(item: Item) -> str:
    texts = [part.get("text") for part in item.content or item.summary]
    return "".join(text for text in texts if isinstance(text, str))
