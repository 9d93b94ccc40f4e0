"""Asks a model for a form's fields, window by window, and once more if the result is in doubt."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rapidfuzz import fuzz

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.extract.evidence import Reading, Readings, is_same, merged
from qwenlet.extract.lines import Lines
from qwenlet.extract.results import Form, stored_readings
from qwenlet.extract.second_look import ListShapes, SecondLookReader
from qwenlet.extract.windows import Documents, Window
from qwenlet.jobs.answering.endpoint import LOCAL_OPTIONS
from qwenlet.jobs.prompts.format import without_placeholders
from qwenlet.jobs.tasks import Answer, AnswerCheck, Answerer, Task, given_options
from qwenlet.jobs.typed import MAX_CHARACTERS, kind_of_field, with_bare_numbers
from qwenlet.media.sources import png_url
from qwenlet.schema.shapes import Field
from qwenlet.tables.printed import spelling_in
from qwenlet.tables.results import TOKEN_COLUMNS
from qwenlet.tables.spelling import Spelling

WINDOW_CHARACTERS = 12_000
LIST_WINDOW_CHARACTERS = 3_000  # the answer is then longer than the text, and a small model loses its place in it
MOST_LIST_LINES = 24  # in a window; with 68, SmolLM2-1.7B did not come to an end
FEWEST_CHARACTERS = 200  # of a window that is halved
MAX_TOKENS = 4096
CAREFUL_THINK_TOKENS = 1024
MOST_NAMED_PROBLEMS = 8
LEAST_LIKENESS = 70  # of 100, between a value that was miscopied and the right one
KIND_NAMES = {"date": "a date", "number": "a number", "integer": "a whole number"}

INSTRUCTION = "Copy these fields from the document, exactly as they are written in it. Use null if one is not there."
AGAIN = "An earlier reading had these problems. Read the document again, carefully."


class _Failed(Exception):
    """A window got no answer."""


class Extractor:
    """Implements Answerer on top of another. An answer's content is its readings, as `stored_readings` gives them."""

    def __init__(self, form: Form, sees: bool, answerer: Answerer, is_local: bool = True) -> None:
        """`sees` says whether the model can be given pictures. An endpoint is left to reason as it likes."""
        self._is_local = is_local
        self.width = answerer.width
        self._form = form
        self._sees = sees
        self._answerer = answerer

    def answer(self, task: Task) -> Answer:
        """Returns a row's readings. Its `problems` are those that another reading might mend."""
        documents = documents_of(self._form, task, self._sees)
        used: list[Answer] = []
        shapes = ListShapes()
        try:
            readings, spelling, num_lasting = self._read(task, documents, (), shapes, used)
            if shapes.were_learned_late:
                readings, spelling, num_lasting = self._read(task, documents, (), shapes, used)
            first = self._form.filled(readings, None)
            problems = first.problems
            if len(problems) > num_lasting:
                again, _, _ = self._read(task, documents, problems, shapes, used)
                again = self._compared(readings, again, self._form.fields, "")
                if len(fewer := self._form.filled(again, None).problems) < len(problems):
                    readings, problems = again, fewer
            result = Answer(json.dumps(stored_readings(readings, self._form.fields)), finish_reason="stop")
            result = replace(result, spelling=spelling, problems=problems, notices=documents.notices)
        except (RequestError, _Failed) as error:
            result = Answer(error=str(error), finish_reason=used[-1].finish_reason if used else None)
        counts: Json = {name: sum(getattr(answer, name) for answer in used) for name in TOKEN_COLUMNS}
        return replace(result, **counts)

    def _read(
        self, task: Task, documents: Documents, problems: Sequence[str], shapes: ListShapes, used: list[Answer]
    ) -> tuple[Readings, Spelling, int]:
        """Returns the readings, the document's spelling, and how many problems have had their careful try."""
        fields = self._form.fields
        is_selective = bool(without_placeholders(self._form.format.prompt or "") or self._form.format.system)

        def look_again(part: Window, name: str) -> list[Any]:
            with suppress(_Failed):  # the lines then stay in doubt
                return [item for _, value in self._values(task, part, (), used) for item in value[name]]
            return []

        readings = None
        spellings = set()
        num_lasting = 0
        for whole in windows_for(fields, documents):
            spellings.add(spelling_in(whole.text))
            for window, value in self._values(task, whole, problems, used):
                reader = SecondLookReader(window, fields, look_again, shapes, is_selective)
                read = reader.read(value, fields)
                num_lasting += reader.num_lasting_problems
                readings = read if readings is None else merged(readings, read, fields)
        if readings is None:
            reason = "It has no text." if self._sees else "It has no text, and this model cannot see pictures."
            raise RequestError(" ".join([reason, *documents.notices]))
        return readings, Spelling.common(spellings), num_lasting

    def _values(
        self, task: Task, window: Window, problems: Sequence[str], used: list[Answer]
    ) -> Iterator[tuple[Window, Any]]:
        """Yields a window with the model's value, or its parts with theirs if the prompt or the answer is too long."""
        asked = window_task(self._form, task, window, problems, self._is_local)
        answer = self._answerer.answer(asked)
        used.append(replace(answer, content="", reasoning=""))
        fault = answer.error or AnswerCheck(asked.options).why_not(answer)
        if not fault:
            yield window, json.loads(answer.content)
            return
        is_too_long = answer.is_cut_off or "context" in fault
        halves = window.halves() if is_too_long and len(window.text) > FEWEST_CHARACTERS else []
        if not halves:
            raise _Failed(fault)
        for half in halves:
            yield from self._values(task, half, problems, used)

    def _compared(self, first: Readings, second: Readings, field: Field, name: str) -> Readings:
        """Returns the second reading, in which a number that has merely been picked for want of one stays doubtful."""
        if field.members:
            return {key: self._compared(first[key], second[key], inner, key) for key, inner in field.members.items()}
        if not isinstance(second, Reading) or is_same(first, second, field):
            return second
        is_checked = any(name in check.names and not check.is_unique for check in self._form.checks)
        if first.evidence.status in ("found", "seen", "inferred") and not is_checked:
            return first
        is_like = fuzz.ratio(str(first.text), str(second.text)) >= LEAST_LIKENESS
        is_number = kind_of_field(field) in ("number", "integer")
        if second.text is None or not is_number or is_checked or is_like or second.is_labelled:
            return second
        return second.doubted(f"only a second reading gave {second.text!r:.80}")


def documents_of(form: Form, task: Task, sees: bool) -> Documents:
    """Returns what a task's message holds."""
    return Documents(task.messages[-1]["content"], form.format.options, sees, task.attachment)


def first_tasks(form: Form, task: Task, sees: bool) -> Iterator[Task]:
    """Yields the task of each window, at the first try."""
    return (window_task(form, task, window) for window in windows_for(form.fields, documents_of(form, task, sees)))


def windows_for(fields: Field, documents: Documents) -> Iterator[Window]:
    """Yields as much of the documents as the model is given at once."""
    if not any(inner.item and inner.item.members for inner in fields.members.values()):
        return documents.windows(WINDOW_CHARACTERS)
    return (part for window in documents.windows(LIST_WINDOW_CHARACTERS) for part in _with_few_lines(window))


def _with_few_lines(window: Window) -> list[Window]:
    halves = window.halves() if Lines(window.text).most_alike() > MOST_LIST_LINES else []
    return [part for half in halves for part in _with_few_lines(half)] or [window]


def window_task(form: Form, task: Task, window: Window, problems: Sequence[str] = (), is_local: bool = True) -> Task:
    """Returns the task that asks for a form's fields in one window. With problems, it is the careful try."""
    given = form.format
    request = [without_placeholders(given.prompt or ""), "\n".join([INSTRUCTION, *_field_lines(form.fields)])]
    if problems:
        request.append("\n- ".join([AGAIN, *problems[:MOST_NAMED_PROBLEMS]]))
    text = "\n\n".join(filter(None, [f"<document>\n{window.table_head}{window.text.strip()}\n</document>", *request]))
    urls = [png_url(figure.image()) for piece in window.pictured for figure in piece.figures]
    content = [*({"type": "image", "image": url} for url in urls), {"type": "text", "text": text}] if urls else text
    messages = [{"role": "system", "content": given.system}] if given.system else []
    options = task.options.over(given.options)
    if is_local:
        thinking = Options(think=True, think_budget=CAREFUL_THINK_TOKENS) if problems else Options(think=False)
        options = options.over(thinking).over(Options(max_tokens=MAX_TOKENS))
    else:
        options = Options.of(
            {name: value for name, value in given_options(options).items() if name not in LOCAL_OPTIONS}
        )
    options = Options(schema=with_bare_numbers(_asked_schema(form.fields), form.fields)).over(options)
    return Task([*messages, {"role": "user", "content": content}], options, row=task.row)


def _field_lines(field: Field, indent: str = "") -> Iterator[str]:
    for name, inner in field.members.items():
        own = inner.item or inner
        notes = ["a list, with an entry for each"] if inner.item else []
        if own.values:
            notes.append(f"one of {', '.join(str(value) for value in own.values if value is not None)}")
        elif kind := kind_of_field(own):
            notes.append(KIND_NAMES[kind])
        elif own.is_bool:
            notes.append("true or false")
        line = f"{indent}- {name} ({'; '.join(notes)})" if notes else f"{indent}- {name}"
        yield f"{line}: {inner.description}" if inner.description else line
        yield from _field_lines(own, f"{indent}  ")


def _asked_schema(field: Field) -> Json:
    """Every value may be null, so that the model is never forced to make one up."""
    if field.members:
        properties = {name: _asked_schema(inner) for name, inner in field.members.items()}
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    if field.item:
        return {"type": "array", "items": _asked_schema(field.item)}
    if field.values:
        return {"enum": [*(value for value in field.values if value is not None), None]}
    if field.is_bool:
        return {"type": ["boolean", "null"]}
    return {"type": ["string", "null"]} | ({"maxLength": MAX_CHARACTERS} if kind_of_field(field) else {})
