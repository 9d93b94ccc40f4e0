"""Splits generated text into reasoning, content and tool calls as it streams."""

from collections.abc import Callable, Mapping

import regex

from qwenlet.chat.call_parser import FUNCTION, GAP, NAME, CallParser, json_call, read_json_body, unquoted
from qwenlet.chat.messages import Tools, read_tools
from qwenlet.chat.reply import Event, Reply
from qwenlet.chat.scanner import AT_END, END, Scanner, Steps, compiled
from qwenlet.chat.signatures import Signature, read_parameters, signature_of
from qwenlet.checkpoint.tokenizer import valid_text

THOUGHT_OPENING = regex.compile(f"{GAP}<think>")
CLOSED_AGAIN = regex.compile(f"{GAP}</think>")  # as SmolLM3 writes after a tool's result
THOUGHT_END = regex.compile(f"</think>|{AT_END}")
TEXT_END = regex.compile(AT_END)
LEADING_LINES = regex.compile(r"^\s*\n")


def _any_start_of(tag: str) -> str:
    return "|".join(tag[:length] for length in range(1, len(tag) + 1))


CALL_OPENING = (
    rf"<tool_call>{GAP}{FUNCTION}(?P<name>{NAME})>"
    rf"|^{FUNCTION}(?P<bare_name>{NAME})>"
    rf"|<tool_call>{GAP}(?P<json>(?P<next>\{{))"
)
# The start of a call, with which the text ends.
BROKEN_OPENING = (
    rf"(?P<broken>(?:<tool_call>{GAP}|^)(?:{FUNCTION}[^<>\n\ud800]{{0,256}}|{_any_start_of('<function')})"
    rf"|<tool_call>{GAP}|^(?:{_any_start_of('<tool_call')})){AT_END}"
)
CLOSING_TAG = f"{GAP}(?:</tool_call>|</function>|</parameter>)"
BROKEN_CLOSING = rf"{GAP}(?:{_any_start_of('</tool_call')}){AT_END}"


class _Trimmed:
    """Passes text on without the line breaks before it or the white space after it."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self.held = ""
        self._emit = emit
        self._started = False

    def __call__(self, text: str) -> None:
        text = self.held + text
        body = text.rstrip()
        if body:
            self._emit(body if self._started else LEADING_LINES.sub("", body))
            self._started = True
        self.held = text[len(body) :]


class PlainTextParser:
    """Takes a parser's place where the text is a plain continuation, with no markup."""

    in_reasoning = False
    in_call = False
    num_held = 0

    def __init__(self) -> None:
        self.reply = Reply()

    def feed(self, text: str) -> list[Event]:
        self.reply.content += text
        return [Event("content", text)]

    def finish(self, reason: str) -> list[Event]:
        self.reply.finish_reason = reason
        return []


class ReplyParser:
    """Builds a reply from pieces of text. The result does not depend on where they are cut."""

    def __init__(self, signatures: Mapping[str, Signature], thinking: bool, may_open_thought: bool = True) -> None:
        """`thinking` says that the prompt ended inside a think block. With no signatures, no markup is a call."""
        self.reply = Reply()
        self.in_reasoning = thinking
        self.in_call = False
        self._signatures = signatures
        self._scanner = Scanner()
        self._cut_short = False
        self._events: list[Event] = []
        self._held_thought = ""  # reasoning from a call onwards, until it is known whether the call is meant
        self._thought = _Trimmed(self._add_reasoning)
        self._answer = _Trimmed(self._add_content)
        self._steps = self._parse(may_open_thought)

    def feed(self, text: str) -> list[Event]:
        """Takes more text, and returns the events that it settles."""
        self._scanner.feed(text)
        next(self._steps, None)
        events = self._events.copy()
        self._events.clear()
        return events

    def finish(self, reason: str) -> list[Event]:
        """Ends the text, and returns the last events."""
        self._cut_short = reason != "stop"
        events = self.feed(END)
        self.reply.finish_reason = "tool_calls" if self.reply.tool_calls and reason == "stop" else reason
        return events

    @property
    def num_held(self) -> int:
        """How many of the last characters are in no event so far, since they may be markup or trailing space."""
        return self._scanner.num_held + len(self._answer.held)

    def _parse(self, may_open_thought: bool) -> Steps[None]:
        if may_open_thought and (yield from self._scanner.skip(THOUGHT_OPENING)):
            self.in_reasoning = True
        if self.in_reasoning:
            yield from self._reasoning()
            self.in_reasoning = False
            yield from self._scanner.skip(CLOSED_AGAIN)
        if self._signatures:
            yield from self._answer_and_calls()
        else:
            yield from self._scanner.until(TEXT_END, self._answer)
        self._release_thought(calls_count=not self._cut_short)

    def _reasoning(self) -> Steps[None]:
        if not self._signatures:
            yield from self._scanner.until(THOUGHT_END, self._thought)
            return
        pattern = compiled(CALL_OPENING, THOUGHT_END.pattern)
        match = yield from self._scanner.until(pattern, self._thought, self._is_markup)
        if match["name"] or match["bare_name"] or match["json"]:
            self._held_thought = match[0].removesuffix("{")
            yield from self._scanner.until(THOUGHT_END, self._hold)

    def _answer_and_calls(self) -> Steps[None]:
        pattern = compiled(CALL_OPENING, BROKEN_OPENING, AT_END)
        while True:
            match = yield from self._scanner.until(pattern, self._answer, self._is_markup)
            if match["end"]:
                return
            self.in_call = True
            if match["json"]:
                yield from self._call_in_json(opening=match[0].removesuffix("{"))
            else:
                yield from self._call_in_tags(unquoted(match["name"] or match["bare_name"]))
            self.in_call = False

    def _is_markup(self, match: "regex.Match[str]") -> bool:
        """Prose that only mentions a tag is no call, whole or broken."""
        if match["bare_name"]:
            return unquoted(match["bare_name"]) in self._signatures
        if match.groupdict().get("broken") and not self._cut_short:
            starts_a_line = match.string[match.start() - 1] == "\n"
            return starts_a_line and match[0].startswith("<tool_call>")
        return True

    def _call_in_tags(self, name: str) -> Steps[None]:
        self._release_thought()
        parser = CallParser(name, self._signatures, self._events.append)
        if (yield from parser.read_tags(self._scanner, lambda: self._cut_short)):
            self.reply.tool_calls.append(parser.call)
            yield from self._skip_closing_tags()

    def _call_in_json(self, opening: str) -> Steps[None]:
        body, closing = yield from read_json_body(self._scanner)
        call = json_call(body)
        if call and call[0] in self._signatures:
            name, arguments = call
            self._release_thought()
            parser = CallParser(name, self._signatures, self._events.append)
            parser.take_json(arguments)
            self.reply.tool_calls.append(parser.call)
            yield from self._skip_closing_tags()
        elif closing or not self._cut_short:
            self._answer(opening + body + closing)

    def _skip_closing_tags(self) -> Steps[None]:
        while (yield from self._scanner.skip(compiled(CLOSING_TAG))):
            pass
        yield from self._scanner.skip(compiled(BROKEN_CLOSING))

    def _hold(self, text: str) -> None:
        self._held_thought += text

    def _release_thought(self, calls_count: bool = False) -> None:
        """Passes on the reasoning that was held. A whole call in it counts if the turn has nothing else to show."""
        held = self._held_thought
        self._held_thought = ""
        if held and calls_count:
            inner = ReplyParser(self._signatures, thinking=False, may_open_thought=False)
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


def signatures_of(tools: Tools | None) -> dict[str, Signature]:
    """How to read the calls of each tool, by name."""
    functions = [tool["function"] for tool in read_tools(tools)]
    return {function["name"]: signature_of(read_parameters(function | {"strict": False})) for function in functions}


def parse_reply(
    raw_text: str, tools: Tools | None = None, thinking: bool = False, finish_reason: str = "stop"
) -> Reply:
    """Makes a reply from a model's raw output. `thinking` says that the prompt ended inside a think block."""
    parser = ReplyParser(signatures_of(tools), thinking)
    parser.feed(valid_text(raw_text))
    parser.finish(finish_reason)
    return parser.reply
