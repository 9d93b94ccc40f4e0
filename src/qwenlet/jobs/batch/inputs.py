"""Turns the rows of a batch job's input into work."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.jobs.answering.tasks import ApiRequest, Task
from qwenlet.jobs.batch.pages import page_rows, with_page_column
from qwenlet.jobs.batch.plan import Plan
from qwenlet.jobs.batch.work import Work
from qwenlet.jobs.keys import Repeats, key_of, task_key
from qwenlet.jobs.prompts.files import files_in
from qwenlet.jobs.prompts.questions import QuestionReader
from qwenlet.tables.results import FOLDER_COLUMN, files_folder
from qwenlet.tables.rows import Row, Table

SOURCE_COLUMN = "source"


def holds_requests(plan: Plan, tables: Sequence[Table]) -> bool:
    """Whether the input is OpenAI Batch files."""
    found = [table.has("custom_id") and table.has("body") for table in tables]
    if plan.format.prompt is not None or not any(found):
        return False
    if not all(found):
        raise RequestError("Only some of the inputs are OpenAI Batch files. Run those apart from the others.")
    if plan.format.system or plan.format.media or plan.options.choices or plan.per_page:
        raise RequestError(
            "The lines of an OpenAI Batch file carry their messages. "
            "Leave out --system, --media, --choices and --per-page."
        )
    return True


class TableTasks:
    """Makes the tasks for one table's rows."""

    def __init__(self, plan: Plan, table: Table, of_requests: bool) -> None:
        table.require(plan.format.expected)
        if plan.per_page:
            table = with_page_column(table)
        self.table = table
        self.reader = None if of_requests else QuestionReader(table, plan.format)
        self._plan = plan

    def report_unused(self) -> None:
        """Names the columns that look meant for the model, and that it does not get."""
        if self.reader:
            self.reader.report_unused()

    def rows(self) -> Iterator[Row]:
        """Yields the table's rows, or one for each page of their documents."""
        for row in self.table.rows():
            if not self.reader:
                yield row
            elif self._plan.per_page:
                yield from page_rows(self.reader, self.reader.cleaned(row))
            else:
                yield self.reader.cleaned(row)

    def task(self, row: Row) -> Task:
        """Returns a row's task, or raises RequestError with what is wrong with the row."""
        wants_confidence = self._plan.min_confidence is not None
        options = self._plan.options
        if self.reader:
            if wants_confidence and options.choices is None:
                options = options.model_copy(update={"logprobs": 0})
            return Task.of(self.reader.read(row), options)
        body = row.get("body")
        if row.error or not isinstance(body, dict):
            raise RequestError(row.error or "It has no body. Give it the request as an object.")
        if wants_confidence and "messages" in body:
            body = body | {"logprobs": True}
        return Task([], options, ApiRequest(str(row.get("url") or "/v1/chat/completions"), body))


def read_work(plan: Plan, makers: Sequence[TableTasks]) -> Iterator[Work]:
    """Yields the work for each row of the input, up to the plan's limit."""
    repeats = Repeats()
    rows = ((maker, row) for maker in makers for row in maker.rows())
    for maker, row in itertools.islice(rows, plan.limit):
        place = f"{maker.table.name}, {row.place}" if len(makers) > 1 else row.place
        values = row.values
        if len(makers) > 1:
            values = _with_source(values, maker.table)
        try:
            task = maker.task(row)
        except RequestError as error:
            key = repeats.numbered(key_of([row.values, str(error)]))
            sentence = place.capitalize() if place.startswith(("line ", "row ", "item ")) else place
            yield Work(key, place, values, Task([]), f"{sentence}: {error}")
            continue
        work = Work(repeats.numbered(task_key(task)), place, values, task)
        if files_in(task.messages):
            work = _with_folder(work, files_folder(maker.table, row), plan.output.parent)
        yield work


def _with_source(values: Json, table: Table) -> Json:
    name = SOURCE_COLUMN
    while name in values:
        name += "_table"
    return {name: table.name} | values


def _with_folder(work: Work, folder: Path, output_folder: Path) -> Work:
    """Says where the row's files are, so that the output can be read as input."""
    seen_from_output = folder.resolve()
    with suppress(ValueError):  # they are on different drives
        seen_from_output = Path(os.path.relpath(seen_from_output, output_folder.resolve()))
    values = {name: value for name, value in work.values.items() if name != FOLDER_COLUMN}
    if seen_from_output != Path():
        values[FOLDER_COLUMN] = seen_from_output.as_posix()
    return replace(work, values=values)
