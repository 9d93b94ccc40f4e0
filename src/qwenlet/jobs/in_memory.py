"""What `Model.batch` and `Model.classify` do."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from qwenlet.chat.messages import Messages, read_messages
from qwenlet.chat.options import Options
from qwenlet.chat.reply import Reply, ToolCall, Usage
from qwenlet.core.errors import ClosedError, Error, RequestError
from qwenlet.core.json import Json
from qwenlet.core.parallel import in_parallel
from qwenlet.core.report import progress_bar
from qwenlet.jobs.answering.local import LocalAnswerer, checked_labels, score_labels
from qwenlet.jobs.batch.inputs import TableTasks
from qwenlet.jobs.batch.job import BatchJob, open_job
from qwenlet.jobs.batch.plan import BatchPlan
from qwenlet.jobs.batch.records import RecordLayout
from qwenlet.jobs.journal import is_job_output
from qwenlet.jobs.prompts.chats import with_system
from qwenlet.jobs.prompts.format import RowFormat, columns_in
from qwenlet.jobs.tasks import Answer, AnswerCheck, Task
from qwenlet.jobs.typed import TypedFields
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings
from qwenlet.schema.reading import read_schema
from qwenlet.tables.objects import object_row
from qwenlet.tables.read import TableSource
from qwenlet.tables.rows import Table
from qwenlet.tables.spelling import DATE_ORDERS

Result = TypeVar("Result")


@dataclass
class RowReply(Reply):
    """The reply to one row of `Model.batch`."""

    error: str | None = None  # why the row failed; its finish reason is `error` if it got no reply at all
    probabilities: dict[str, float] = field(default_factory=dict)  # of each label, with `choices`


class Results(list[Result]):
    """A result for each row, in order."""

    def __init__(self, results: Iterable[Result], records: list[Json]) -> None:
        super().__init__(results)
        self._records = records

    def to_frame(self) -> Any:
        """Returns a pandas data frame, with a column for each field."""
        if not find_spec("pandas"):
            raise Error("to_frame needs pandas. Run: pip install pandas")
        import pandas

        return pandas.DataFrame(self._records)


def plan_for(rows: Any, given: RowFormat, settings: Settings, output: Any, bare_paths: bool) -> BatchPlan:
    """Returns the job for a path, a list of paths, a data frame or an iterable of rows.

    A string among the rows stands for the prompt's only column. If it has none, `bare_paths` makes it a path.
    """
    if not (isinstance(given.prompt, str | None) and isinstance(given.system, str | None)):
        raise RequestError("prompt and system must be strings, with {column} where a row's value goes.")
    if given.date_order not in (None, *DATE_ORDERS):
        raise RequestError(f"date_order must be {' or '.join(DATE_ORDERS)}, not {given.date_order!r:.40}.")
    return BatchPlan(_source(rows, given, bare_paths), Path(output or "").expanduser(), given, settings)


def _source(rows: Any, given: RowFormat, bare_paths: bool) -> TableSource | Table:
    encoding = given.options.encoding
    columns = list(dict.fromkeys(columns_in(given.prompt or "")))
    if isinstance(rows, str | os.PathLike):
        return TableSource([Path(rows).expanduser()], encoding=encoding)
    rows = _as_list(rows)
    if (
        rows
        and not columns
        and all(isinstance(row, os.PathLike) or (bare_paths and isinstance(row, str)) for row in rows)
    ):
        return TableSource([Path(row).expanduser() for row in rows], encoding=encoding)
    columns = columns or ["prompt"]
    is_cell = [isinstance(row, str | Path) and len(columns) == 1 for row in rows]
    objects = ({columns[0]: row} if bare else row for row, bare in zip(rows, is_cell))
    read = [object_row(f"row {index}", row) for index, row in enumerate(objects)]
    return Table("The data", Path(), lambda: iter(read))


def answer_rows(model: LoadedModel, plan: BatchPlan, keeps_output: bool, progress: bool | None) -> Results[RowReply]:
    """Returns a reply for each row, in order. What would fail every row is raised."""
    given = plan.format
    if given.options.choices is not None:
        checked_labels(given.options.choices)
    if keeps_output:
        with open_job(plan, BatchJob, model=model) as job:
            job.run()
            keys = set(job.input_keys())
            records = [row.record for row in job.output.rows() if row.key in keys]
            return Results((_completed(given, RowReply(), answer) for answer in job.answers()), records)
    source = plan.source
    tables = [source] if isinstance(source, Table) else source.open(BatchJob.likely_columns(plan), is_job_output)
    typed = TypedFields(given)
    tasks = [typed.asked(task) for table in tables for task in _tasks(table, given)]
    replies = [RowReply() for _ in tasks]
    answers = [Answer()] * len(tasks)
    with closing(LocalAnswerer(model)) as local, progress_bar("Answering", len(tasks), True, progress) as show:
        local.check(given.options)
        done = in_parallel(lambda index: _answer(local, typed, tasks[index]), range(len(tasks)), local.width)
        for num_done, (index, pair) in enumerate(done, 1):
            replies[index], answers[index] = pair
            show(num_done)
    shared = typed.shared_spelling(answers)
    answers = [typed.parsed(answer, shared) for answer in answers]
    records = [RecordLayout(given).row(number, *pair).record for number, pair in enumerate(zip(tasks, answers), 1)]
    return Results(map(partial(_completed, given), replies, answers), records)


def _tasks(table: Table, given: RowFormat) -> list[Task]:
    if not table.sample:
        return [Task([], row=row) for row in table.rows()]
    maker = TableTasks(table, given, None)
    assert maker.reader
    maker.reader.report_unused()
    return list(map(maker.task, maker.rows()))


def _answer(local: LocalAnswerer, typed: TypedFields, task: Task) -> tuple[RowReply, Answer]:
    """Returns what only a whole reply has, such as its log probabilities, and the answer."""
    if task.row.error or task.options.choices is not None:
        return RowReply(), Answer(error=task.row.error) if task.row.error else local.answer(task)
    try:
        reply = local.reply(task)
    except ClosedError:
        raise
    except Error as error:
        return RowReply(), Answer(error=str(error))
    answer = local.described(reply)
    answer = replace(answer, error=reply.schema_error or AnswerCheck(task.options).why_not(answer))
    whole = RowReply(**{field.name: getattr(reply, field.name) for field in dataclasses.fields(reply)})
    return whole, typed.with_source(task, answer)


def _completed(given: RowFormat, reply: RowReply, answer: Answer) -> RowReply:
    """Fills a reply in from its answer."""
    if reply == RowReply():
        reply.reasoning = answer.reasoning
        reply.tool_calls = [ToolCall(id=f"call_{index}", **call) for index, call in enumerate(answer.tool_calls)]
        reply.usage = Usage(answer.prompt_tokens, answer.completion_tokens, cached_tokens=answer.cached_tokens)
    reply.notices = answer.notices
    reply.content = answer.content
    reply.finish_reason = answer.finish_reason or "error"
    reply.probabilities = answer.probabilities
    reply.error = answer.error or " ".join(answer.problems) or None
    if given.options.answer_schema is not None and not (reply.error or reply.tool_calls):
        try:
            reply.parsed = read_schema(given.options.answer_schema).parse(answer.content)
        except ValueError as error:
            reply.error = str(error)
    return reply


def classify(
    model: LoadedModel, messages: Messages, labels: Iterable[str], options: Options, show_labels: bool = True
) -> dict[str, float]:
    """Returns each label's probability of being the whole answer, likeliest first."""
    choices = checked_labels(labels)
    if options.constrained:
        raise RequestError("The labels are the form of the answer. Leave out schema, regex and choices.")
    read_messages(messages)
    chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(map(dict, messages))
    guidance = RowFormat(options=Options(choices=choices), show_schema=show_labels).guidance
    probabilities = score_labels(model, with_system(chat, "", guidance), choices, options).probabilities
    return dict(sorted(probabilities.items(), key=lambda pair: pair[1], reverse=True))


def _as_list(rows: Any) -> list[Any]:
    if hasattr(rows, "collect_schema") and hasattr(rows, "collect"):  # polars' lazy frame
        rows = rows.collect()
    if hasattr(rows, "to_dicts"):  # polars
        rows = rows.to_dicts()
    elif hasattr(rows, "itertuples"):  # pandas
        rows = rows.to_dict("records")
    elif hasattr(rows, "to_pylist"):  # Arrow
        rows = rows.to_pylist()
    if isinstance(rows, bytes | Mapping) or not isinstance(rows, Iterable):
        raise RequestError("rows must be a path, a list of dicts, or a pandas or polars data frame.")
    return list(rows)
