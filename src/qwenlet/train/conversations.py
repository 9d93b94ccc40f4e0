"""A row's question and right answer as a conversation to learn."""

import json
from dataclasses import dataclass, field
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.jobs.labelled import LabelledRow
from qwenlet.jobs.prompts.choices import normal, right_letter
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.tasks import Answer, AnswerCheck
from qwenlet.jobs.typed import TypedFields
from qwenlet.tables.rows import as_text, structured

REASONING_COLUMNS = ("reasoning", "reasoning_content", "thinking")


@dataclass(frozen=True)
class Conversation:
    """Messages in OpenAI's shape. A reply with a `weight` of 0 is only context."""

    place: str
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)


class ReplyWriter:
    """Writes each row's right answer as the model should."""

    def __init__(self, given: RowFormat) -> None:
        self._given = given
        self._check = AnswerCheck(given.options)
        self._typed = TypedFields(given)
        self._labels = {normal(label): label for label in given.options.choices or ()}

    def conversation(self, read: LabelledRow) -> Conversation:
        """Returns a row's question with its reply. The reply in its own chat counts unless `--expected` is given."""
        task = self._typed.asked(read.task)
        replies = task.replies
        if read.expected is not None and (self._given.expected or not replies):
            replies = self._replies(read)
        elif self._given.expected:
            raise RequestError("It has no answer to learn. Fill that in, or remove the row.")
        return Conversation(task.row.place, [*task.messages, *replies], task.tools)

    def _replies(self, read: LabelledRow) -> list[Json]:
        expected = read.expected
        if _is_list_of(expected, "role"):  # trl's completion
            return list(expected)
        reply: Json = {"role": "assistant", "content": ""}
        if read.task.tools and (calls := _calls(expected)):
            reply["tool_calls"] = calls
        else:
            reply["content"] = self._text(read)
        if reasoning := read.task.row.first_filled(REASONING_COLUMNS):
            reply["reasoning_content"] = as_text(read.task.row.get(reasoning))
        return [reply]

    def _text(self, read: LabelledRow) -> str:
        expected = read.expected
        if read.task.choices:
            return right_letter(expected, read.task.choices) or as_text(expected)
        text = as_text(expected)
        if self._given.options.answer_schema is not None:
            text = json.dumps(expected, ensure_ascii=False)
        elif text not in self._labels.values():
            text = self._labels.get(normal(text), text)
        if reason := self._check.why_not(Answer(text)):
            raise RequestError(f"The model could never give its answer, {text!r:.80}. {reason} Correct the row.")
        if self._typed.has_any:
            return json.dumps(self._typed.written(read.task, expected), ensure_ascii=False)
        return text


def _is_list_of(value: Any, key: str) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and key in item for item in value)


def _calls(expected: Any) -> list[Json]:
    """Returns the calls that a right answer is, if it is any."""
    try:
        value = structured(expected, "answer")
    except RequestError:
        return []
    calls = value if isinstance(value, list) else [value]
    return calls if _is_list_of(calls, "name") or _is_list_of(calls, "function") else []
