"""Turns the rows of a batch job's input into tasks."""

import itertools
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.documents.pages import page_numbers
from qwenlet.documents.reader import attachment_names, count_pages
from qwenlet.jobs.batch.ledger import RowIdentity
from qwenlet.jobs.batch.records import FileVersion
from qwenlet.jobs.keys import content_digest, key_of, task_key
from qwenlet.jobs.prompts.files import exists, files_in, locate
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.prompts.questions import PAGE_COLUMN, QuestionReader
from qwenlet.jobs.tasks import ApiRequest, Task
from qwenlet.tables.folders import DATA_URL, FILE_COLUMN
from qwenlet.tables.results import ATTACHMENT_COLUMN, FOLDER_COLUMN, files_folder
from qwenlet.tables.rows import Row, Table, is_among, is_filled

SOURCE_COLUMN = "source"

Splitting = Literal["page", "attachment"]  # of which each is a row of its own


def holds_requests(tables: Sequence[Table], given: RowFormat, per_page: bool) -> bool:
    """Whether the input is OpenAI Batch files."""
    found = [table.has("custom_id") and table.has("body") for table in tables]
    if given.prompt is not None or not any(found):
        return False
    if not all(found):
        raise RequestError("Only some of the inputs are OpenAI Batch files. Run those apart from the others.")
    if given.system or given.media or given.options.choices or per_page:
        raise RequestError(
            "The lines of an OpenAI Batch file carry their messages. "
            "Leave out --system, --media, --choices and --per-page."
        )
    return True


class TableTasks:
    """Makes the tasks for one table's rows."""

    def __init__(
        self,
        table: Table,
        given: RowFormat,
        splitting: Splitting | None,
        of_requests: bool = False,
        confidence: bool = False,
    ) -> None:
        """With `confidence`, each task asks for what that is reckoned from."""
        table.require(given.expected)
        self.table = _with_empty_column(table, splitting) if splitting else table
        self.reader = None if of_requests else QuestionReader(self.table, given)
        self._options = given.options
        self._splitting = splitting
        self._confidence = confidence

    def rows(self) -> Iterator[Row]:
        """Yields the table's rows, or one for each page or attachment of their documents."""
        for row in self.table.rows():
            if not self.reader:
                yield row
            elif self._splitting:
                yield from _split_rows(self.reader, self.reader.cleaned(row), self._splitting)
            else:
                yield self.reader.cleaned(row)

    def task(self, row: Row) -> Task:
        """Returns a row's task, whose row has an error if it cannot be asked. Its key has no number yet."""
        try:
            task = self._question(self.reader, row) if self.reader else self._request(row)
        except RequestError as error:
            task = Task([], row=replace(row, error=str(error)))
        inner = row.get(ATTACHMENT_COLUMN) if self._splitting == "attachment" else None
        task = replace(task, attachment=inner)
        task = replace(task, key=task_key(task))
        if self.reader:
            return task
        return replace(task, row=replace(task.row, values={"custom_id": row.get("custom_id")}))

    def _question(self, reader: QuestionReader, row: Row) -> Task:
        task = reader.read(row)
        if self._confidence and task.options.choices is None:
            return replace(task, options=task.options.model_copy(update={"logprobs": 0}))
        return task

    def _request(self, row: Row) -> Task:
        body = row.get("body")
        if row.error or not isinstance(body, dict):
            raise RequestError(row.error or "It has no body. Give it the request as an object.")
        if self._confidence and "messages" in body:
            body = body | {"logprobs": True}
        return Task([], self._options, ApiRequest(str(row.get("url") or "/v1/chat/completions"), body), row)


class TaskSpool:
    """Holds a job's tasks in a private file with no name, so that the input is read once and memory stays small."""

    def __init__(self) -> None:
        self.identities: list[RowIdentity] = []
        self.keys: list[str] = []  # that the tasks are given as they are read back
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (`close` closes it)

    def close(self) -> None:
        """Deletes the file."""
        self._file.close()

    def fill(self, makers: Sequence[TableTasks], limit: int | None, output_folder: Path) -> None:
        """Stores the task of each row, up to the limit, with the cells that go into the output."""
        rows = ((maker, row) for maker in makers for row in maker.rows())
        for maker, row in itertools.islice(rows, limit):
            table = maker.table
            task = maker.task(row)
            shown = _in_table(task.row, table) if len(makers) > 1 else task.row
            if shown.error:
                is_numbered = shown.place.startswith(("line ", "row ", "item "))
                shown = replace(
                    shown, error=f"{shown.place.capitalize() if is_numbered else shown.place}: {shown.error}"
                )
            elif files_in(task.messages):
                shown = _with_folder(shown, _seen_from(output_folder, files_folder(table, row)))
            file = _file_of(table, row, output_folder) if table.lists_files else None
            self.identities.append(RowIdentity(task.key, key_of(list(shown.values.values())), file))
            pickle.dump(replace(task, row=shown), self._file)

    def __iter__(self) -> Iterator[Task]:
        position = 0
        for key in self.keys:
            self._file.seek(position)
            task = pickle.load(self._file)
            position = self._file.tell()
            yield replace(task, key=key)


def _in_table(row: Row, table: Table) -> Row:
    """Says which of several inputs a row is from."""
    name = SOURCE_COLUMN
    while name in row.values:
        name += "_table"
    return replace(row, place=f"{table.name}, {row.place}", values={name: table.name} | row.values)


def _seen_from(output_folder: Path, folder: Path) -> Path:
    with suppress(ValueError):  # they are on different drives
        return Path(os.path.relpath(folder.resolve(), output_folder.resolve()))
    return folder.resolve()


def _with_folder(row: Row, folder: Path) -> Row:
    """Says where the row's files are, so that the output can be read as input."""
    values = {name: value for name, value in row.values.items() if name != FOLDER_COLUMN}
    if folder != Path():
        values[FOLDER_COLUMN] = folder.as_posix()
    return replace(row, values=values)


def _file_of(table: Table, row: Row, output_folder: Path) -> FileVersion:
    path, _ = locate(table.folder, row.get(FILE_COLUMN))
    return FileVersion((_seen_from(output_folder, path.parent) / path.name).as_posix(), content_digest(path.absolute()))


def _with_empty_column(table: Table, name: str) -> Table:
    """Returns the table with a column for the page or the attachment, so that a prompt may place it."""

    def rows() -> Iterator[Row]:
        for row in table.rows():
            values = dict(row.values)
            if is_filled(values.get(name)):
                values[f"{name}_in_input"] = values[name]
            yield replace(row, values=values | {name: None})

    return replace(table, rows=rows)


def _split_rows(reader: QuestionReader, row: Row, splitting: Splitting) -> Iterator[Row]:
    """Yields the row once for each page, with a cell such as `a.pdf#2`, or for each attachment, if it has any."""
    columns = [name for name in row.values if is_among(name, reader.files.names)]
    if not row.error and len(reader.files.names) != 1:
        raise RequestError(f"--per-{splitting} needs exactly one column of files. Name it with --media.")
    cell = row.get(columns[0]) if columns else None
    folder = files_folder(reader.table, row)
    if row.error or not isinstance(cell, str) or DATA_URL.match(cell) or not exists(folder, cell):
        yield row
        return
    path, pages = locate(folder, cell)
    name = cell.rpartition("#")[0] if pages else cell
    parts: list[Json]
    try:
        if splitting == "attachment":
            parts = [{ATTACHMENT_COLUMN: inner} for inner in attachment_names(path)]
        else:
            count = count_pages(path)
            numbers = page_numbers(pages, count, path.name) if count else []
            parts = [{columns[0]: f"{name}#{number}", PAGE_COLUMN: number} for number in numbers]
    except RequestError as error:
        yield replace(row, error=str(error))
        return
    if not parts:
        yield row
    for part in parts:
        yield Row(f"{row.place}, {splitting} {part[splitting]}", row.values | part)
