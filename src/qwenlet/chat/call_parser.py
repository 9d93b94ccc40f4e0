"""Reads one tool call, in Qwen3.5's format or in the forms that the models slip into."""

import json
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import regex

from qwenlet.chat.reply import Event, ToolCall
from qwenlet.chat.scanner import AT_END, END, Scanner, Steps, compiled
from qwenlet.chat.signatures import Signature, sendable
from qwenlet.core.json import Json

NAME = r"[^<>\n\ud800]{1,256}"
GAP = r"\s{0,16}"
FUNCTION = r"<function(?:=| name=)"
PARAMETER = r"<parameter(?:=| name=)"

IN_CALL = rf"{PARAMETER}(?P<key>{NAME})>|</function>|</tool_call>|(?P<next><tool_call>|\ud800)"
# A closing tag is markup only if markup follows it. Without one, the next tag at a line's start ends the value.
VALUE_END = (
    rf"\n?</parameter>{GAP}(?P<next>{PARAMETER}|</function>|</tool_call>|\ud800)"
    rf"|\n?(?P<next>^</function>{GAP}(?:</tool_call>|\ud800)|^{PARAMETER}(?P<key>{NAME})>)"
    rf"|{AT_END}"
)
JSON_END = rf"</tool_call>|(?P<next><tool_call>)|{AT_END}"
JSON_STRING = r'"(?s:[^"\\]++|\\.)*+"'


def unquoted(name: str) -> str:
    """Models sometimes quote a name as if it were an XML attribute."""
    name = name.strip()
    is_quoted = len(name) > 2 and name[0] == name[-1] and name[0] in "\"'"
    return name[1:-1] if is_quoted else name


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json_object(text: str) -> Json | None:
    """The object that the text begins with."""
    try:
        value = sendable(json.JSONDecoder(strict=False).raw_decode(text.strip())[0])
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


class CallParser:
    """Reads a call from after its name, and sends its events."""

    def __init__(self, name: str, signatures: Mapping[str, Signature], send: Callable[[Event], object]) -> None:
        self.call = ToolCall(f"call_{uuid.uuid4().hex[:24]}", name)
        self._signature = signatures.get(name, Signature())
        self._send = send
        send(Event("tool_call", call=self.call))
        self._send_json("{")

    def read_tags(self, scanner: Scanner, is_cut_short: Callable[[], bool]) -> Steps[bool]:
        """Reads the parameters, and returns whether the call is whole: half a call must not be run."""
        between: list[str] = []
        match = yield from scanner.until(compiled(IN_CALL), between.append)
        if not match["key"]:
            self._add_all(_json_object("".join(between)) or {})
        while match["key"]:
            yield from self._value(scanner, unquoted(match["key"]), is_cut_short)
            match = yield from scanner.until(compiled(IN_CALL), len)
        if match["next"] == END and is_cut_short():
            return False
        self._send_json("}")
        return True

    def take_json(self, arguments: Json) -> None:
        """Takes all the arguments at once."""
        self._add_all(arguments)
        self._send_json("}")

    def _add_all(self, arguments: Json) -> None:
        for key, value in arguments.items():
            parameter = self._signature[key]
            if not isinstance(value, str) or "string" in parameter.types:
                self._add(key, value)
            elif not parameter.is_left_out(value):
                self._add(key, parameter.read(value))

    def _value(self, scanner: Scanner, key: str, is_cut_short: Callable[[], bool]) -> Steps[None]:
        parameter = self._signature[key]
        pieces: list[str] = []

        def take(text: str) -> None:
            pieces.append(text)
            if parameter.is_text:
                self._send_json(_json(text)[1:-1])

        def is_markup(match: "regex.Match[str]") -> bool:
            """An opening tag ends the value only if it is that of a parameter that is still to come."""
            if not match["key"]:
                return True
            following = unquoted(match["key"])
            return following in self._signature.listed and following != key and following not in self.call.arguments

        if parameter.is_text:
            self._send_json(f'{self._opening(key)}"')
        yield from scanner.skip(compiled("\n"))
        match = yield from scanner.until(compiled(VALUE_END), take, is_markup)
        text = "".join(pieces)
        if match["end"] and is_cut_short():
            return
        if parameter.is_text:
            self.call.arguments[key] = text
            self._send_json('"')
        elif not parameter.is_left_out(text):
            self._add(key, parameter.read(text))

    def _add(self, key: str, value: Any) -> None:
        self._send_json(self._opening(key) + _json(value))
        self.call.arguments[key] = value

    def _opening(self, key: str) -> str:
        comma = ", " if self.call.arguments else ""
        return f"{comma}{_json(key)}: "

    def _send_json(self, text: str) -> None:
        self._send(Event("arguments", text, self.call))


def read_json_body(scanner: Scanner) -> Steps[tuple[str, str]]:
    """Reads what should be a call in JSON, as earlier Qwen releases wrote them. Returns it and its closing tag."""
    pieces: list[str] = []

    def is_outside_strings(match: "regex.Match[str]") -> bool:
        return bool(match["end"]) or '"' not in compiled(JSON_STRING).sub("", "".join(pieces))

    match = yield from scanner.until(compiled(JSON_END), pieces.append, is_outside_strings)
    return "".join(pieces), match[0] if match[0] == "</tool_call>" else ""


def json_call(body: str) -> tuple[str, Json] | None:
    """The name and the arguments, if the text is a call."""
    call = _json_object(body) or {}
    arguments = call.get("arguments", call.get("parameters"))
    if arguments is None:
        arguments = {key: value for key, value in call.items() if key not in ("name", "arguments", "parameters")}
    elif isinstance(arguments, str):
        arguments = _json_object(arguments)
    if isinstance(call.get("name"), str) and isinstance(arguments, dict):
        return call["name"], arguments
    return None
