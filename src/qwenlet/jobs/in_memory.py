"""What `Model.batch` and `Model.classify` do."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qwenlet.chat.messages import Messages, read_messages
from qwenlet.chat.options import Options
from qwenlet.chat.reply import Reply, Usage
from qwenlet.core.errors import ClosedError, Error, RequestError
from qwenlet.core.parallel import in_parallel
from qwenlet.core.report import progress_bar
from qwenlet.jobs.answering.local import LocalAnswerer, checked_labels, score_labels
from qwenlet.jobs.prompts.chats import with_system
from qwenlet.jobs.prompts.format import RowFormat, columns_in
from qwenlet.jobs.prompts.questions import QuestionReader
from qwenlet.jobs.tasks import AnswerCheck
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.tables.objects import object_row
from qwenlet.tables.rows import Row, Table


@dataclass
class RowReply(Reply):
    """The reply to one row of `Model.batch`."""

    error: str | None = None  # why the row failed; its finish reason is `error` if it got no reply at all
    probabilities: dict[str, float] = field(default_factory=dict)  # of each label, with `choices`


def answer_rows(
    model: LoadedModel,
    rows: Any,
    prompt: str | None,
    options: Options,
    system: str | None = None,
    media: str | Sequence[str] = (),
    show_schema: bool | None = None,
    progress: bool | None = None,
) -> list[RowReply]:
    """Returns a reply for each row, in order. What would fail every row is raised."""
    if not (isinstance(prompt, str | None) and isinstance(system, str | None)):
        raise RequestError("prompt and system must be strings, with {column} where a row's value goes.")
    read = _read_rows(rows, prompt)
    if not read:
        return []
    table = Table("The data", Path(), lambda: iter(read))
    if not table.sample:
        return [RowReply(finish_reason="error", error=row.error) for row in read]
    if options.choices is not None:
        checked_labels(options.choices)
    named = [media] if isinstance(media, str) else list(media)
    reader = QuestionReader(table, RowFormat(prompt, system, named, (), options, show_schema))
    reader.report_unused()
    check = AnswerCheck(options)
    replies: dict[int, RowReply] = {}
    with (
        closing(LocalAnswerer(model)) as local,
        progress_bar("Answering", len(read), counted=True, shown=progress) as show,
    ):
        local.check(options)

        def answer(index: int) -> RowReply:
            return _answer(local, reader, check, read[index], options)

        for index, reply in in_parallel(answer, range(len(read)), local.width):
            replies[index] = reply
            show(len(replies))
    return [replies[index] for index in range(len(read))]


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


def _read_rows(rows: Any, prompt: str | None) -> list[Row]:
    """Returns the rows of a data frame or an iterable. A string stands for the only column that the prompt has."""
    if hasattr(rows, "collect_schema") and hasattr(rows, "collect"):  # polars' lazy frame
        rows = rows.collect()
    if hasattr(rows, "to_dicts"):  # polars
        rows = rows.to_dicts()
    elif hasattr(rows, "itertuples"):  # pandas
        rows = rows.to_dict("records")
    elif hasattr(rows, "to_pylist"):  # Arrow
        rows = rows.to_pylist()
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise RequestError("rows must be a list of dicts, or a pandas or polars data frame.")
    columns = list(dict.fromkeys(columns_in(prompt or "{prompt}")))
    read = []
    for index, row in enumerate(rows):
        if isinstance(row, str) and len(columns) == 1:
            row = {columns[0]: row}
        read.append(object_row(f"row {index}", row))
    return read


def _answer(local: LocalAnswerer, reader: QuestionReader, check: AnswerCheck, row: Row, options: Options) -> RowReply:
    try:
        task = reader.read(reader.cleaned(row))
        if options.choices is not None:
            scored = score_labels(local.model, task.prompt, options.choices, task.options)
            usage = Usage(scored.prompt_tokens, scored.completion_tokens)
            return RowReply(scored.content, usage=usage, probabilities=scored.probabilities)
        reply = local.reply(task)
    except ClosedError:
        raise
    except Error as error:
        return RowReply(finish_reason="error", error=str(error))
    answered = RowReply(**{field.name: getattr(reply, field.name) for field in dataclasses.fields(reply)})
    answered.parsed = reply.parsed
    answered.error = reply.schema_error
    if not answered.error and reply.parsed is None:
        answered.error = check.why_not(local.described(reply))
    return answered
