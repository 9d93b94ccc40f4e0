"""Gives each page of a row's document a row of its own."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.documents import count_pages
from qwenlet.documents.ranges import page_numbers
from qwenlet.jobs.prompts.files import exists, locate
from qwenlet.jobs.prompts.questions import PAGE_COLUMN, QuestionReader
from qwenlet.tables.folders import DATA_URL
from qwenlet.tables.results import files_folder
from qwenlet.tables.rows import Row, Table, is_among, is_filled


def with_page_column(table: Table) -> Table:
    """Returns the table with an empty column for the page, so that a prompt may place it."""

    def rows() -> Iterator[Row]:
        for row in table.rows():
            values = dict(row.values)
            if is_filled(values.get(PAGE_COLUMN)):
                values[f"{PAGE_COLUMN}_in_input"] = values[PAGE_COLUMN]
            yield replace(row, values=values | {PAGE_COLUMN: None})

    return replace(table, rows=rows)


def page_rows(reader: QuestionReader, row: Row) -> Iterator[Row]:
    """Yields the row once for each page, with a cell such as `a.pdf#2`. A file that has no pages stays whole."""
    columns = [name for name in row.values if is_among(name, reader.files.names)]
    if not row.error and len(reader.files.names) != 1:
        raise RequestError("--per-page needs exactly one column of files. Name it with --media.")
    cell = row.get(columns[0]) if columns else None
    folder = files_folder(reader.table, row)
    if row.error or not isinstance(cell, str) or DATA_URL.match(cell) or not exists(folder, cell):
        yield row
        return
    path, pages = locate(folder, cell)
    try:
        numbers = _page_numbers(path, pages)
    except RequestError as error:
        yield replace(row, error=str(error))
        return
    if not numbers:
        yield row
    name = cell.rpartition("#")[0] if pages else cell
    for number in numbers:
        yield Row(f"{row.place}, page {number}", row.values | {columns[0]: f"{name}#{number}", PAGE_COLUMN: number})


def _page_numbers(path: Path, pages: str | None) -> list[int]:
    count = count_pages(path)
    return page_numbers(pages, count, path.name) if count else []
