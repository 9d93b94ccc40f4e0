"""The checked rows of an output of `qwenlet extract`, as a test set and as examples to learn from."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice
from qwenlet.extract.evidence import Reading, WindowReader, leaves
from qwenlet.extract.extractor import documents_of, window_task, windows_for
from qwenlet.extract.job import document_format
from qwenlet.extract.output import DERIVED_COLUMNS, ExtractOutput, form_of_output
from qwenlet.extract.results import Form
from qwenlet.jobs.journal import journal_path, open_journal
from qwenlet.jobs.labelled import LabelledRow, labelled_rows
from qwenlet.jobs.prompts.files import NO_MEDIA
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.tasks import Task
from qwenlet.jobs.typed import kind_of_field, map_values, printed_form
from qwenlet.schema.shapes import Field
from qwenlet.tables.read import TableSource
from qwenlet.tables.results import ATTACHMENT_COLUMN, NUMBER_COLUMN, is_marked
from qwenlet.tables.rows import Row, Table

Item = TypeVar("Item")


def form_of(source: TableSource, given: RowFormat) -> Form | None:
    """Returns the form of the job that wrote the input, if that is `extract`. Flags go before what it has stored."""
    forms = [form_of_output(path) for path in source.paths]
    if not any(forms):
        return None
    form = forms[0]
    if not (form and all(other and other.schema.json == form.schema.json for other in forms)):
        raise RequestError("Outputs of extract go together only if they have the same fields. Give one at a time.")
    own = form.format
    flagged = replace(own, prompt=given.prompt or own.prompt, system=given.system or own.system)
    flagged = replace(flagged, options=given.options.over(own.options), date_order=given.date_order or own.date_order)
    return Form(replace(flagged, dates=given.dates, decimal_mark=given.decimal_mark), form.rules)


def read_checked(
    source: TableSource, form: Form, make: Callable[[LabelledRow], Item], skip_bad_rows: bool, needs_files: bool = True
) -> list[Item]:
    """Returns what `make` gives for each row that a person has checked or corrected. Its task is just its document."""
    tables = [_checked_table(path, form) for path in source.paths]
    given = RowFormat(media=[NO_MEDIA], needs_question=False)
    if needs_files:
        given = document_format(form.format, tables[0])
    own = form.format
    given = replace(given, options=own.options, show_schema=False, dates=own.dates, decimal_mark=own.decimal_mark)

    def completed(row: LabelledRow) -> Item:
        inner = None if ATTACHMENT_COLUMN in form.fields.members else row.task.row.get(ATTACHMENT_COLUMN)
        wishes = {"role": "system", "content": f"{own.system}\n{own.prompt}"}  # not sent, but part of the task's key
        return make(replace(row, task=replace(row.task, messages=[wishes, *row.task.messages], attachment=inner)))

    return labelled_rows(tables, given, completed, skip_bad_rows)


def _checked_table(path: Path, form: Form) -> Table:
    rows = []
    num_rows = 0
    with open_journal(journal_path(path), dry_run=True) as journal:
        for num_rows, (row, record) in enumerate(ExtractOutput(path, journal, form).current(), 1):  # noqa: B007
            cells = {name: cell for name, cell in (row.record | record).items() if name not in DERIVED_COLUMNS}
            read = Row(f"row {record.get(NUMBER_COLUMN)}", cells)
            if (is_marked(read) or row.corrections.keys() & form.fields.members) and not row.unchecked:
                rows.append(read)
    if not rows:
        raise RequestError(
            f"Nobody has checked a row of {path}, so its answers would be graded against themselves, or learned as "
            f"they are. Run qwenlet review {path}, or mark the right rows in the column checked."
        )
    if len(rows) < num_rows:
        notice("%s: only the %d of %d rows that are checked or corrected are used.", path, len(rows), num_rows)
    return Table(f"{path}, checked rows", path.parent, lambda: iter(rows))


def lessons(form: Form, row: LabelledRow, sees: bool) -> Iterator[tuple[Task, str]]:
    """Yields what `extract` would ask of each window of a row's document, with the right answer."""
    windows = list(windows_for(form.fields, documents_of(form, row.task, sees)))
    for window in windows:

        def printed(_: str, value: Any, field: Field, text: str = window.text) -> Any:
            kind = kind_of_field(field)
            return printed_form(value, kind, text) if kind else None if value == "" else value

        value = map_values(printed, dict.fromkeys(form.fields.members) | row.expected, form.fields)
        if len(windows) > 1:
            value = _found(WindowReader(window).read(value, form.fields))
        yield window_task(form, row.task, window), json.dumps(value, ensure_ascii=False)


def _found(readings: Any) -> Any:
    """Returns the values that are in a window, and the items that are there whole."""
    if isinstance(readings, Reading):
        return None if readings.problem else readings.text
    if isinstance(readings, dict):
        return {name: _found(inner) for name, inner in readings.items()}
    return [_found(item) for item in readings if not any(reading.problem for _, reading in leaves(item))]
