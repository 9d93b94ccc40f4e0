"""The model copies, and code converts: a field that is a date or a number is asked for as text, and parsed here.

A grammar that forces 2025-11-28 on a model that has begun to write 28/11/2025 gets 2811-10-25.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from qwenlet.chat.options import Options
from qwenlet.chat.reply import Reply
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.documents.reader import read_pages
from qwenlet.jobs.prompts.files import named_file, parts_in
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.tasks import UNKNOWN_SPELLING, Answer, Task
from qwenlet.schema.normal import BARE_NUMBERS_KEYWORD
from qwenlet.schema.reading import read_schema
from qwenlet.schema.shapes import Field
from qwenlet.tables.printed import (
    Kind,
    find_printed,
    is_nothing,
    only_printed,
    parse_printed,
    same_printed,
    spelling_in,
)
from qwenlet.tables.spelling import Spelling

MAX_CHARACTERS = 40  # of a date or a number
NOT_IN_TEXT = "is not in the text, so the model worked it out or made it up."
NESTING = ("properties", "$defs", "definitions", "items", "prefixItems", "anyOf", "oneOf", "allOf")

Change = Callable[[str, Any, Field], Any]  # given a value's path, the value and its field


def kind_of_field(field: Field) -> Kind | None:
    """Returns what a field's text is parsed as, if anything."""
    if field.values or not field.types - {"null"}:
        return None
    if field.is_date:
        return "date"
    if field.types <= {"number", "integer", "null"}:
        return "number" if "number" in field.types else "integer"
    return None


def map_values(change: Change, value: Any, field: Field, path: str = "") -> Any:
    """Returns a copy of a value with each of its leaves changed. A path is like `lines[2].amount`."""
    if isinstance(value, dict) and field.members:
        members = ((name, item, field.members.get(name, Field())) for name, item in value.items())
        return {name: map_values(change, item, own, f"{path}.{name}" if path else name) for name, item, own in members}
    if isinstance(value, list) and field.item:
        return [map_values(change, item, field.item, f"{path}[{index}]") for index, item in enumerate(value)]
    return change(path, value, field)


def typed_values(value: Any, field: Field) -> list[tuple[str, Any, Kind]]:
    """Returns each date and number in a value, between its path and its kind."""
    leaves: list[tuple[str, Any, Field]] = []
    map_values(lambda *leaf: leaves.append(leaf), value, field)
    return [(path, leaf, kind) for path, leaf, own in leaves if (kind := kind_of_field(own))]


def agreed_spelling(values: Iterable[tuple[Any, Kind]]) -> Spelling:
    """Returns how some dates and numbers are written, as far as they all agree."""
    printed = (only_printed(value, kind) for value, kind in values if isinstance(value, str))
    return Spelling.agreed(one.readings for one in printed if one)


def as_text_schema(node: Any, is_field: bool = False) -> Any:
    """Returns a schema whose fields take their dates and numbers as any short text, or as null."""
    if isinstance(node, list):
        return [as_text_schema(item, is_field) for item in node]
    if not isinstance(node, dict):
        return node
    types = set(node["type"] if isinstance(node.get("type"), list) else [node.get("type")]) - {"null"}
    is_scale = "minimum" in node and "maximum" in node  # such as a rating, which is not copied from anywhere
    is_number = bool(types) and types <= {"number", "integer"} and not is_scale
    if is_field and (is_number or node.get("format") == "date") and not node.keys() & {"enum", "const"}:
        how = f"The {'number' if is_number else 'date'} exactly as it is written, or null if there is none."
        description = f"{node.get('description', '')} {how}".strip()
        return {"type": ["string", "null"], "maxLength": MAX_CHARACTERS, "description": description}
    changed = dict(node)
    for key in node.keys() & NESTING:
        if key in NESTING[:3]:
            changed[key] = {name: as_text_schema(inner, True) for name, inner in node[key].items()}
        else:
            changed[key] = as_text_schema(node[key], is_field)
    return changed


def with_bare_numbers(schema: Json, fields: Field) -> Json:
    """Lets a model leave out the quotes around its numbers. One that is denied that writes null instead."""
    kinds: dict[str, set[bool]] = {}

    def visit(field: Field) -> None:
        for name, inner in (field.item or field).members.items():
            kinds.setdefault(name, set()).add(kind_of_field(inner) in ("number", "integer") and not inner.is_scale)
            visit(inner)

    visit(fields)
    keys = [name for name, are_numbers in kinds.items() if all(are_numbers)]
    return schema | {BARE_NUMBERS_KEYWORD: keys} if keys else schema


class TypedFields:
    """Asks for one schema's dates and numbers as text, and parses them. With none, it changes nothing."""

    def __init__(self, given: RowFormat) -> None:
        self._given = given
        self._schema = None if given.options.answer_schema is None else read_schema(given.options.answer_schema)
        self.options = given.options
        if self._schema and (asked := as_text_schema(self._schema.json)) != self._schema.json:
            self.options = Options(schema=with_bare_numbers(asked, given.answer)).over(given.options)
        self.has_any = self.options is not given.options
        self._guidance = (given.guidance, replace(given, options=self.options).guidance)

    def asked(self, task: Task) -> Task:
        """Returns a task as the model gets it. Its key stays."""
        if not self.has_any or task.request or not task.messages:
            return task
        first, *others = task.messages
        if first.get("role") == "system" and isinstance(first.get("content"), str) and self._guidance[0]:
            first = first | {"content": first["content"].replace(*self._guidance)}
        options = task.options.model_copy(update={"answer_schema": self.options.answer_schema})
        return replace(task, messages=[first, *others], options=options)

    def with_source(self, task: Task, answer: Answer) -> Answer:
        """Returns an answer with each date as its task's text has it, and with how that text writes such values.

        A value that the text lacks gets a notice. It is kept, since the task may be to work it out.
        """
        if not self.has_any or task.request or answer.error or not _is_json(answer.content):
            return answer
        text, is_all_text = _text_of(task)
        notices = list(answer.notices)

        def as_in_source(path: str, value: Any, field: Field) -> Any:
            kind = kind_of_field(field)
            if not (kind and isinstance(value, str) and only_printed(value, kind)):
                return value
            if same := same_printed(value, kind, find_printed(text, kind)):
                return same[0].text if kind == "date" else value
            if not is_all_text:
                return value
            notices.append(f"{path}: {value} {NOT_IN_TEXT}")
            with suppress(ValueError):
                if kind != "date":  # what was worked out is written as in JSON
                    return parse_printed(value, kind, Spelling("."))
            return value

        content = json.dumps(self._mapped(as_in_source, answer.content), ensure_ascii=False)
        return replace(answer, content=content, spelling=spelling_in(text), notices=notices)

    def converted(self, messages: list[Json], reply: Reply) -> Reply:
        """Returns the reply to a conversation in the schema's types. What cannot be read is its `schema_error`."""
        if not self.has_any or reply.parsed is None:
            return reply
        answer = self.with_source(Task(messages, self.options), Answer(reply.content))
        answer = self.parsed(answer, UNKNOWN_SPELLING)
        reply = replace(reply, content=answer.content, notices=[*reply.notices, *answer.notices])
        if answer.problems:
            return replace(reply, finish_reason="invalid", schema_error=" ".join(answer.problems))
        reply.parsed = json.loads(answer.content)
        return reply

    def written(self, task: Task, value: Any) -> Any:
        """Returns a right answer as the model should give it: its dates and numbers as the task's text has them."""
        if not self.has_any:
            return value
        text, _ = _text_of(task)

        def as_printed(_: str, item: Any, field: Field) -> Any:
            kind = kind_of_field(field)
            return printed_form(item, kind, text) if kind and not field.is_scale else item

        return map_values(as_printed, value, self._given.answer)

    def shared_spelling(self, answers: Iterable[Answer]) -> Spelling:
        """Returns how a job's answers write their dates and numbers, as far as they all agree."""
        contents = (answer.content for answer in answers if self.has_any and _is_json(answer.content))
        values = (pair for content in contents for pair in typed_values(json.loads(content), self._given.answer))
        return agreed_spelling((value, kind) for _, value, kind in values)

    def parsed(self, answer: Answer, shared: Spelling, keep_text: bool = False) -> Answer:
        """Returns an answer in the schema's types. What cannot be read for certain is null, or with `keep_text` text.

        Each such value is among the answer's `problems`.
        """
        if not (self.has_any and self._schema) or answer.response or answer.error or not _is_json(answer.content):
            return answer
        spelling = Spelling(None, self._given.date_order).over(answer.spelling).over(shared)
        problems = []

        def parse(path: str, value: Any, field: Field) -> Any:
            kind = kind_of_field(field)
            if kind and is_nothing(value):
                if "null" not in field.types:
                    problems.append(f"{path}: the model found none.")
                return None
            try:
                return parse_printed(value, kind, spelling) if kind and isinstance(value, str) else value
            except ValueError as error:
                problems.append(f"{path}: {error}.")
                return value if keep_text else None

        value = self._mapped(parse, answer.content)
        if not problems and (reason := self._schema.why_not(value)):
            problems.append(reason)
        return replace(answer, content=json.dumps(value, ensure_ascii=False), problems=problems)

    def _mapped(self, change: Change, content: str) -> Any:
        return map_values(change, json.loads(content), self._given.answer)


def printed_form(value: Any, kind: Kind, text: str) -> str | None:
    """Returns a date or a number as a text has it, or else as JSON does."""
    if is_nothing(value):
        return None
    spelled = getattr(value, "text", str(value))
    wanted = only_printed(spelled, kind)
    for one in find_printed(text, kind) if wanted else ():
        if wanted and wanted.readings.get(".", wanted.readings.get("")) in one.readings.values():
            return one.text
    return spelled


def _is_json(content: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(content), dict | list)
    return False


def _text_of(task: Task) -> tuple[str, bool]:
    """Returns the text of a task's questions and files, and whether the model is given nothing else."""
    asked: list[Json] = [message for message in task.messages if message.get("role") != "system"]
    texts = [message["content"] for message in asked if isinstance(message.get("content"), str)]
    is_all_text = True
    for part in parts_in(asked):
        path = named_file(part)
        if isinstance(part, str) or part.get("type") == "text":
            texts.append(part if isinstance(part, str) else part["text"])
        elif path and part["type"] == "file":
            with suppress(RequestError):  # it was read for the model, and has changed since
                for page in read_pages(path, part.get("pages"), "text", encoding=task.options.encoding):
                    texts.append(page.markdown)
                    is_all_text = is_all_text and not page.needs_picture
        else:
            is_all_text = False
    return "\n".join(texts), is_all_text
