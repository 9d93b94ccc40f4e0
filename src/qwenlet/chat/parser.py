"""Splits generated text into reasoning, content and tool calls as it streams.

The grammar is written as generators that pause when they need more text. Text that could still become markup is
held back, so the result does not depend on how the input is split.
"""

import json
import uuid
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import regex

from qwenlet.chat.messages import Tools, read_tools
from qwenlet.chat.reply import Event, Reply, ToolCall
from qwenlet.chat.values import allowed_types, typed
from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.json import Json

T = TypeVar("T")
Steps = Generator[None, None, T]

END = "\ud800"  # appended when the text is over; no valid text has it
NAME = r"[^<>\n\ud800]{1,256}"
GAP = r"\s{0,16}"
AT_END = r"(?P<end>\ud800)"
STRING = frozenset({"string"})

# In every pattern, parsing goes on from the group `next` if it took part, and else from the end of the match.
IN_CALL = regex.compile(rf"<parameter=(?P<key>{NAME})>|</function>|</tool_call>|(?P<next><tool_call>|\ud800)")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class _Trimmed:
    """Passes text on without the line breaks before it or the white space after it."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit, self._held, self.started = emit, "", False

    def __call__(self, text: str) -> None:
        text = self._held + text
        if body := text.rstrip():
            self._emit(body if self.started else regex.sub(r"^\s*\n", "", body))
            self.started = True
        self._held = text[len(body) :]


class ReplyParser:
    def __init__(self, tools: Sequence[Json], thinking: bool, may_open_thought: bool = True) -> None:
        self.reply, self.in_reasoning, self.in_call = Reply(), thinking, False
        self._tools = tools
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        self._text, self._at, self._cut_short = "\n", 1, False  # one character stays behind, for `^` to see
        self._events: list[Event] = []
        self._held_thought = ""  # reasoning from a call onwards, until it is known whether the call is meant
        self._thought, self._answer = _Trimmed(self._add_reasoning), _Trimmed(self._add_content)
        declared = "|".join(map(regex.escape, self._schemas))
        call = rf"<tool_call>{GAP}<function=(?P<name>{NAME})>|^<function=(?P<name>{declared})>|" if tools else ""
        self._in_answer = regex.compile(call + AT_END, regex.MULTILINE)
        self._in_thought = regex.compile(f"{call}</think>|{AT_END}", regex.MULTILINE)
        self._steps = self._parse(may_open_thought)

    def feed(self, text: str) -> list[Event]:
        self._text, self._at = self._text[self._at - 1 :] + text, 1
        next(self._steps, None)
        events, self._events = self._events, []
        return events

    def finish(self, reason: str) -> list[Event]:
        self._cut_short = reason != "stop"
        events = self.feed(END)
        self.reply.finish_reason = "tool_calls" if self.reply.tool_calls and reason == "stop" else reason
        return events

    def _until(self, pattern: "regex.Pattern[str]", take: Callable[[str], object]) -> "Steps[regex.Match[str]]":
        """Gives `take` the text before the next match. Every pattern matches END."""
        while True:
            match = pattern.search(self._text, self._at, partial=True)
            start = match.start() if match else len(self._text)
            if start > self._at:
                take(self._text[self._at : start])
            self._at = start
            if match and not match.partial:
                groups = match.groupdict()
                self._at = next((match.start(name) for name in ("next", "end") if groups.get(name)), match.end())
                return match
            yield

    def _skip(self, literal: str, after_space: bool = False) -> Steps[bool]:
        pattern = regex.compile((GAP if after_space else "") + regex.escape(literal))
        while (match := pattern.match(self._text, self._at, partial=True)) and match.partial:
            yield
        self._at = match.end() if match else self._at
        return bool(match)

    def _parse(self, may_open_thought: bool) -> Steps[None]:
        if may_open_thought and (yield from self._skip("<think>", after_space=True)):
            self.in_reasoning = True
        if self.in_reasoning:
            match = yield from self._until(self._in_thought, self._thought)
            if match.groupdict().get("name"):
                self._held_thought = match[0]
                yield from self._until(regex.compile(f"</think>|{AT_END}"), self._hold)
            self.in_reasoning = False
        while not (match := (yield from self._until(self._in_answer, self._answer)))["end"]:
            self._release_thought()
            yield from self._call(match["name"].strip())
        self._release_thought(calls_count=not self._cut_short)

    def _hold(self, text: str) -> None:
        self._held_thought += text

    def _release_thought(self, calls_count: bool = False) -> None:
        """A whole call in the reasoning counts if the turn has nothing else to show."""
        held, self._held_thought = self._held_thought, ""
        if held and calls_count:
            inner = ReplyParser(self._tools, thinking=False, may_open_thought=False)
            events = inner.feed(held) + inner.finish("length")
            if calls := inner.reply.tool_calls:
                self._thought(f"\n\n{inner.reply.content}")
                self._events += [event for event in events if any(event.call is call for call in calls)]
                self.reply.tool_calls += calls
                return
        self._thought(held)

    def _add_reasoning(self, text: str) -> None:
        self.reply.reasoning += text
        self._events.append(Event("reasoning", text))

    def _add_content(self, text: str) -> None:
        self._release_thought()
        self.reply.content += text
        self._events.append(Event("content", text))

    def _call(self, name: str) -> Steps[None]:
        call, schema = ToolCall(f"call_{uuid.uuid4().hex[:24]}", name), self._schemas.get(name, {})
        self.in_call = True
        self._events.append(Event("tool_call", call=call))

        def send(text: str) -> None:
            self._events.append(Event("arguments", text, call))

        send("{")
        while (match := (yield from self._until(IN_CALL, len)))["key"]:
            send(f"{', ' if call.arguments else ''}{_json(match['key'].strip())}: ")
            yield from self._value(call, match["key"].strip(), schema, send)
        if match["next"] == END and self._cut_short:
            return  # half a call must not be run
        send("}")
        self.reply.tool_calls.append(call)
        if match[0] == "</function>":
            yield from self._skip("</tool_call>", after_space=True)
        self.in_call = False

    def _value(self, call: ToolCall, key: str, schema: Json, send: Callable[[str], None]) -> Steps[None]:
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        open_ended = schema.get("additionalProperties") or not properties
        types = allowed_types(properties.get(key, schema.get("additionalProperties")), schema)
        types = types if key in properties or open_ended else STRING
        # A closing tag is markup only if markup follows it. Without one, the next tag at a line's start ends the value.
        unseen = "|".join(regex.escape(name) for name in properties if name != key and name not in call.arguments)
        ending = regex.compile(
            rf"\n?</parameter>{GAP}(?P<next><parameter=|</function>|</tool_call>|\ud800)"
            rf"|\n?(?P<next>^</function>{GAP}(?:</tool_call>|\ud800){f'|^<parameter=(?:{unseen})>' if unseen else ''})"
            rf"|{AT_END}",
            regex.MULTILINE,
        )
        pieces: list[str] = []

        def take(text: str) -> None:
            pieces.append(text)
            if types == STRING:
                send(_json(text)[1:-1])

        if types == STRING:
            send('"')
        yield from self._skip("\n")
        match = yield from self._until(ending, take)
        call.arguments[key] = "".join(pieces) if types == STRING else typed("".join(pieces), types)
        if not (match["end"] and self._cut_short):
            send('"' if types == STRING else _json(call.arguments[key]))


def parse_reply(
    raw_text: str, tools: Tools | None = None, thinking: bool = False, finish_reason: str = "stop"
) -> Reply:
    """A reply from a model's raw output. `thinking` says that the prompt ended inside a think block."""
    parser = ReplyParser(read_tools(tools), thinking)
    parser.feed(valid_text(raw_text))
    parser.finish(finish_reason)
    return parser.reply
