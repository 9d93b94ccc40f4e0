"""Lays a row and its answer out as one record of a batch job's output."""

import json
from contextlib import suppress

from qwenlet.core.json import Json
from qwenlet.jobs.answering.tasks import Answer
from qwenlet.jobs.batch.edits import Written
from qwenlet.jobs.batch.plan import Plan
from qwenlet.jobs.batch.work import Outcome
from qwenlet.jobs.prompts.expected import properties_of
from qwenlet.tables.results import ANSWER_COLUMN, FIELD_PREFIX, INPUT_PREFIX, NUMBER_COLUMN, TOKEN_COLUMNS

PROBABILITY_PREFIX = "probability_"
PROBABILITY_DIGITS = 6


def written_record(plan: Plan, number: int, key: str, values: Json, outcome: Outcome, of_requests: bool) -> Written:
    """Returns the record for the row with this number, counted from 1."""
    if not of_requests:
        return _flat(plan, number, key, values, outcome)
    if plan.output.suffix.lower() == ".jsonl":
        return Written(key, _openai_line(number, values, outcome.answer) | _marks(plan, outcome), ["custom_id"])
    return _flat(plan, number, key, {"custom_id": values.get("custom_id")}, outcome)


def _openai_line(number: int, values: Json, answer: Answer) -> Json:
    line = {"id": f"batch_req_{number}", "custom_id": values.get("custom_id"), "response": None, "error": None}
    if answer.error:
        line["error"] = {"code": "invalid_request_error", "message": answer.error}
    else:
        line["response"] = {"status_code": 200, "request_id": f"req_{number}", "body": answer.response}
    return line


def _marks(plan: Plan, outcome: Outcome) -> Json:
    """Returns the columns about how sure the local model was."""
    marks: Json = {}
    probabilities = (outcome.local or outcome.answer).probabilities
    for label in plan.options.choices or ():
        share = probabilities.get(label)
        marks[PROBABILITY_PREFIX + label] = None if share is None else round(share, PROBABILITY_DIGITS)
    if plan.min_confidence is not None or plan.options.choices:
        marks["confidence"] = outcome.answer.confidence
    if plan.endpoint:
        marks["escalated"] = outcome.local is not None
    return marks


def _flat(plan: Plan, number: int, key: str, values: Json, outcome: Outcome) -> Written:
    answer = outcome.answer
    about: Json = {}
    if answer.tool_calls:
        about["tool_calls"] = answer.tool_calls
    about |= _marks(plan, outcome)
    about["finish_reason"] = answer.finish_reason
    about |= {name: getattr(answer, name) for name in TOKEN_COLUMNS}
    about["error"] = answer.error
    if answer.notices:
        about["notices"] = " ".join(answer.notices)
    fields = {}
    for name, value in _fields(plan, answer).items():
        fields[FIELD_PREFIX + name if name in (NUMBER_COLUMN, *about) else name] = value
    fields.setdefault(ANSWER_COLUMN, answer.content)
    inputs = {}
    for name, value in values.items():
        if name in (NUMBER_COLUMN, *about, *fields):
            name = INPUT_PREFIX + name
            while name in values or name in fields:
                name = INPUT_PREFIX + name
        inputs[name] = value
    return Written(key, {NUMBER_COLUMN: number} | inputs | fields | about, list(inputs))


def _fields(plan: Plan, answer: Answer) -> Json:
    """Returns the schema's fields with their values, which are empty if the row failed."""
    schema = plan.options.answer_schema
    if not isinstance(schema, dict):
        return {}
    fields = dict.fromkeys(properties_of(schema))
    if not answer.error:
        with suppress(ValueError):
            value = json.loads(answer.content)
            fields |= value if isinstance(value, dict) else {}
    return fields
