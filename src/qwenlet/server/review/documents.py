"""Finds the document that a row was read from. Only what the job recorded counts, and no cell that was edited since."""

from collections.abc import Iterable
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.documents.pages import split_pages
from qwenlet.extract.job import document_format
from qwenlet.extract.results import Form
from qwenlet.jobs.batch.records import FileVersion, OutputRow
from qwenlet.jobs.keys import content_digest
from qwenlet.jobs.prompts.files import FileColumns
from qwenlet.jobs.prompts.format import columns_in
from qwenlet.media.sources import Attachment
from qwenlet.server.review.page_views import ViewedDocument
from qwenlet.tables.folders import FILE_COLUMN
from qwenlet.tables.results import ATTACHMENT_COLUMN, input_column
from qwenlet.tables.rows import Row, Table, as_text


def document_of(row: OutputRow, rows: Iterable[OutputRow], form: Form, folder: Path) -> ViewedDocument:
    """Returns a row's document, or raises RequestError if it is gone. `rows` are all, and `folder` is the output's."""
    cells = _input(row)
    parts = [_file(row.file, cells, folder)] if row.file else _from_columns(cells, list(rows), form, folder)
    attachment = cells.values.get(input_column(cells, ATTACHMENT_COLUMN))
    return ViewedDocument(parts, form.format.options.encoding, attachment if isinstance(attachment, str) else None)


def _input(row: OutputRow) -> Row:
    return Row("", {name: row.record.get(name) for name in row.inputs})


def _file(file: FileVersion, cells: Row, folder: Path) -> Attachment:
    path = folder / file.path
    if not path.is_file():
        raise RequestError(f"{file.path} was moved or deleted after it was read. Put it back to see its pages.")
    if file.digest and content_digest(path.absolute()) != file.digest:
        raise RequestError(f"{file.path} is no longer the file that these values were read from, so it is not shown.")
    cell = as_text(cells.get(input_column(cells, FILE_COLUMN)))
    pages = None if cell.endswith(path.name) else split_pages(cell)[1]
    return Attachment("file", str(path.absolute()), pages)


def _from_columns(cells: Row, rows: list[OutputRow], form: Form, folder: Path) -> list[str | Attachment]:
    """Whether a column holds files or text is decided from all the rows, as the job did."""
    table = Table("the input", folder, lambda: map(_input, rows))
    names = [input_column(cells, name) for name in columns_in(document_format(form.format, table).prompt or "")]
    files = FileColumns(table, form.format.media, names)
    pieces = [piece for name in names for piece in files.pieces(cells, name)]
    return [one if isinstance(one, str) else Attachment("file", one[one["type"]], one.get("pages")) for one in pieces]
