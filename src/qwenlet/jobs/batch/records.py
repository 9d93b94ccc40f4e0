"""Lays a row and its answer out as one record of a batch job's output."""

import json
from contextlib import suppress
from dataclasses import dataclass, field

from qwenlet.core.json import Json
from qwenlet.jobs.keys import key_of
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.tasks import Answer, Task
from qwenlet.tables.results import ANSWER_COLUMN, FIELD_PREFIX, INPUT_PREFIX, NUMBER_COLUMN, TOKEN_COLUMNS

PROBABILITY_PREFIX = "probability_"
PROBABILITY_DIGITS = 6


@dataclass(frozen=True)
class FileVersion:
    """The file that a row is about, in a job over files."""

    path: str  # from the output's folder
    digest: str | None = None
    archived: bool = False  # it was seen to be gone, so a later file of its name is another one


@dataclass(frozen=True)
class OutputRow:
    """A record of the output, as the model's answer gave it."""

    key: str  # of its task
    record: Json
    inputs: list[str]  # the columns that came from the input
    file: FileVersion | None = None
    corrections: Json = field(default_factory=dict)  # the user's cells, as they were last read
    derived: list[str] = field(default_factory=list)  # the columns that follow from others, and are never edits
    unchecked: list[str] = field(default_factory=list)  # the fields that were added after a person checked it

    @property
    def input_digest(self) -> str:
        """A hash of the cells that came from the input."""
        return key_of([self.record.get(name) for name in self.inputs])


@dataclass(frozen=True)
class RecordLayout:
    """The columns that a job's flags call for."""

    format: RowFormat
    has_confidence: bool = False
    escalates: bool = False
    as_responses: bool = False  # in the shape of OpenAI's output lines

    def row(self, number: int, task: Task, answer: Answer, more: Json | None = None) -> OutputRow:
        """Returns the record for the row with this number, counted from 1. `more` columns follow the fields."""
        values = task.row.values
        if self.as_responses:
            return OutputRow(task.key, _openai_line(number, values, answer) | self._marks(answer), ["custom_id"])
        about: Json = {}
        if answer.tool_calls:
            about["tool_calls"] = answer.tool_calls
        about |= self._marks(answer)
        about["finish_reason"] = answer.finish_reason
        about |= {name: getattr(answer, name) for name in TOKEN_COLUMNS}
        about["error"] = answer.error or " ".join(answer.problems) or None
        if answer.notices:
            about["notices"] = " ".join(answer.notices)
        fields = {}
        for name, value in self._fields(answer).items():
            fields[FIELD_PREFIX + name if name in (NUMBER_COLUMN, *about) else name] = value
        fields |= more or {}
        fields.setdefault(ANSWER_COLUMN, answer.content)
        inputs = {}
        for name, value in values.items():
            if name in (NUMBER_COLUMN, *about, *fields):
                name = INPUT_PREFIX + name
                while name in values or name in fields:
                    name = INPUT_PREFIX + name
            inputs[name] = value
        return OutputRow(task.key, {NUMBER_COLUMN: number} | inputs | fields | about, list(inputs))

    def _marks(self, answer: Answer) -> Json:
        """Returns the columns about how sure the local model was."""
        marks: Json = {}
        probabilities = (answer.local or answer).probabilities
        for label in self.format.options.choices or ():
            share = probabilities.get(label)
            marks[PROBABILITY_PREFIX + label] = None if share is None else round(share, PROBABILITY_DIGITS)
        if self.has_confidence or self.format.options.choices:
            marks["confidence"] = answer.confidence
        if self.escalates:
            marks["escalated"] = answer.local is not None
        return marks

    def _fields(self, answer: Answer) -> Json:
        """Returns the schema's fields with their values, which are empty if the row failed."""
        fields = dict.fromkeys(self.format.answer.members)
        if self.format.options.answer_schema is not None and not answer.error:
            with suppress(ValueError):
                value = json.loads(answer.content)
                fields |= value if isinstance(value, dict) else {}
        return fields


def _openai_line(number: int, values: Json, answer: Answer) -> Json:
    line = {"id": f"batch_req_{number}", "custom_id": values.get("custom_id"), "response": None, "error": None}
    if answer.error:
        line["error"] = {"code": "invalid_request_error", "message": answer.error}
    else:
        line["response"] = {"status_code": 200, "request_id": f"req_{number}", "body": answer.response}
    return line
