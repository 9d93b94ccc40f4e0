"""Rewrites a reply, whole or streamed, so that its calls of built-in tools are in the API's own terms."""

from collections.abc import Iterator
from dataclasses import replace

from qwenlet.chat.reply import Event, Reply, ToolCall
from qwenlet.protocols.tools import Toolset
from qwenlet.protocols.wire import arguments_text


def translated_reply(tools: Toolset, reply: Reply) -> Reply:
    """The reply with each built-in call replaced by what it becomes. A reply that fails its schema keeps none."""
    result = replace(reply, tool_calls=[], notices=list(reply.notices))
    for call in reply.tool_calls:
        translate = tools.called(call.name).translate
        if not translate:
            result.tool_calls.append(call)
        elif not reply.schema_error:
            translation = translate(call.arguments)
            for number, fields in enumerate(translation.calls):
                result.tool_calls.append(ToolCall(numbered_id(call.id, number), call.name, fields))
            if translation.text and translation.text != result.content:
                result.content += f"\n\n{translation.text}" if result.content else translation.text
            result.notices += translation.notices
    if result.finish_reason == "tool_calls" and not result.tool_calls:
        result.finish_reason = "stop"
    return result


def numbered_id(call_id: str, number: int) -> str:
    """The id of one of the calls that a call of the model becomes, counted from 0."""
    return f"{call_id}_{number}" if number else call_id


def translated_events(tools: Toolset, event: Event) -> Iterator[Event]:
    """The events to stream for one of the engine's.

    A call can be translated only when it is whole. So where any may need that, all wait for the reply's end, which
    keeps them in order.
    """
    if not tools.translates_calls:
        yield event
    elif event.reply:
        reply = translated_reply(tools, event.reply)
        if more_text := reply.content.removeprefix(event.reply.content):
            yield Event("content", more_text)
        for call in reply.tool_calls:
            yield Event("tool_call", call=call)
            yield Event("arguments", arguments_text(call), call)
        yield replace(event, reply=reply)
    elif not event.call:
        yield event
