"""The output of `qwenlet extract`. What a person has checked stays as it is, whatever the job does later."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from qwenlet.chat.options import Options
from qwenlet.core.json import Json
from qwenlet.extract.evidence import Evidence
from qwenlet.extract.results import Extraction, Form
from qwenlet.jobs.batch.plan import JOB_RUN
from qwenlet.jobs.batch.records import OutputRow
from qwenlet.jobs.batch.writing import OutputFile
from qwenlet.jobs.journal import Journal, journal_path, open_journal
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.tasks import given_options
from qwenlet.jobs.typed import map_values
from qwenlet.tables.read import TableSource
from qwenlet.tables.resaved import comparable
from qwenlet.tables.results import CHECKED_COLUMN, NUMBER_COLUMN, is_marked
from qwenlet.tables.rows import Row, Table, as_text
from qwenlet.tables.write import MAIN_SHEET, SheetStyle, item_sheet_name, write_records

FORM_KEY = "extract"
DERIVED_COLUMNS = ["needs_review", "problems", "evidence"]  # which follow from the others, and are never edits
CORRECTED = asdict(Evidence("corrected"))


@dataclass(frozen=True)
class StoredForm:
    """A form as a journal keeps it, so that `review`, `eval` and `finetune` need no flags."""

    options: Json  # with the schema
    prompt: str | None
    system: str | None
    date_order: str | None
    rules: list[str]


def save_form(journal: Journal, form: Form) -> None:
    """Stores what a job asks."""
    given = form.format
    options = given_options(given.options) | {"schema": form.schema.json}
    journal.put(JOB_RUN, FORM_KEY, StoredForm(options, given.prompt, given.system, given.date_order, list(form.rules)))


def saved_form(journal: Journal) -> Form | None:
    """Returns what a job last asked, if it is one of `extract`."""
    stored = journal.get(JOB_RUN, FORM_KEY, StoredForm)
    if not stored:
        return None
    given = RowFormat(stored.prompt, stored.system, options=Options.of(stored.options), date_order=stored.date_order)
    return Form(given, stored.rules)


def form_of_output(output: Path) -> Form | None:
    """Returns the form of the job that wrote a file, if `extract` did and its progress file is there."""
    if not journal_path(output).is_file():
        return None
    with open_journal(journal_path(output), dry_run=True) as journal:
        return saved_form(journal)


def field_of_path(path: str) -> str:
    """Returns the field that a path such as `lines[2].amount` is in."""
    return path.replace("[", ".").partition(".")[0]


class ExtractOutput(OutputFile):
    """Also keeps each checked row's values, and says which rows still need a look."""

    def __init__(self, path: Path, journal: Journal, form: Form) -> None:
        self.form = form
        self._is_workbook = path.suffix.lower() == ".xlsx"
        super().__init__(path, journal)

    def current(self) -> Iterator[tuple[OutputRow, Json]]:
        """Yields each row that its user has not deleted, with its record as the file would now be written."""
        edits = self.edits()
        for row in self.rows():
            row = self.revised(replace(row, corrections=edits.cells.get(row.key, {})))
            if (record := edits.applied(row)) is not None:
                yield row, record

    def extraction(self, row: OutputRow, record: Json) -> Extraction:
        """Returns one of those as Python's callers get it."""
        values = {name: record.get(name) for name in self.form.fields.members}
        evidence = {path: Evidence(**stored) for path, stored in row.record["evidence"].items()}
        evidence = {path: replace(one, box=one.box and (*one.box,)) for path, one in evidence.items()}
        file = str((self.path.parent / row.file.path).resolve()) if row.file else None
        notices = [record["notices"]] if record.get("notices") else []
        return Extraction(values, evidence, row.record["problems"], file, is_marked(Row("", record)), notices)

    def save_review(self, key: str, cells: Json, evidence: dict[str, Evidence]) -> None:
        """Keeps a reviewer's cells at once, with where corrected values were picked from. `flush` writes the file."""
        row = self.row(key)
        assert row and self.version
        picked = {path: asdict(one) for path, one in evidence.items()}
        record = row.record | {"evidence": row.record["evidence"] | picked}
        unchecked = [] if cells.get(CHECKED_COLUMN) else row.unchecked
        with self._journal.transaction():
            self._journal.put(self.version.run, key, replace(row, record=record, unchecked=unchecked))
            self.patch(key, cells)

    def revised(self, row: OutputRow) -> OutputRow:
        """Returns a row with the values that were checked, and with evidence and problems that allow for its edits."""
        names = list(self.form.fields.members)
        earlier = self.row(row.key) or row
        is_checked = is_marked(Row("", row.corrections))
        known = [name for name in names if name in earlier.record]
        kept = [name for name in known if name in row.corrections or (is_checked and name not in earlier.unchecked)]
        record = row.record | {name: earlier.record[name] for name in kept}
        evidence = {path: one for path, one in row.record["evidence"].items() if field_of_path(path) not in kept}
        evidence |= {path: one for path, one in earlier.record["evidence"].items() if field_of_path(path) in kept}
        record["evidence"] = self._with_corrections(evidence, record, row.corrections)
        unchecked = [name for name in names if name not in kept] if is_checked else []
        if is_checked:
            record["problems"] = [f"{name} was added after this row was checked." for name in unchecked]
        record["needs_review"] = bool(record["problems"])
        return replace(row, record=record, unchecked=unchecked)

    def _with_corrections(self, evidence: Json, record: Json, corrections: Json) -> Json:
        for name in corrections.keys() & self.form.fields.members:
            before = self._leaves(name, record.get(name))
            own = {path: evidence.pop(path) for path in list(evidence) if field_of_path(path) == name}
            for path, value in self._leaves(name, corrections[name]).items():
                is_kept = path in own and (own[path]["status"] == "corrected" or before.get(path) == value)
                evidence[path] = own[path] if is_kept else CORRECTED
        return evidence

    def _leaves(self, name: str, value: Any) -> dict[str, str]:
        leaves: dict[str, str] = {}
        field = self.form.fields.members[name]
        map_values(lambda path, leaf, _: leaves.update({path: comparable(leaf)}), value, field, name)
        return leaves

    def write_file(self, temporary: Path, records: Callable[[], Iterator[Json]]) -> None:
        """Writes the records. A flat format has the problems as one text."""

        def flat() -> Iterator[Json]:
            for record in records():
                problems = record.get("problems")
                yield record | {"problems": " ".join(problems)} if isinstance(problems, list) else record

        style = SheetStyle(self.form.fields, self._link, _doubtful_paths)
        write_records(temporary, records if self.path.suffix.lower() == ".jsonl" else flat, style)

    def read_file(self, written: list[OutputRow]) -> Table:
        """Returns the file's rows. In a workbook, each gets its items back from their own sheets."""
        lists = [name for name, field in self.form.fields.members.items() if field.item and field.item.members]
        lists = [name for name in lists if name in written[0].record]
        if not (self._is_workbook and lists):
            return super().read_file(written)
        table = TableSource([self.path], [MAIN_SHEET]).open(list(written[0].record))[0]
        rows = list(table.rows())
        for name in lists:
            items = self._items(name) if any(entry.record[name] for entry in written) else {}
            for row in rows:
                row.values[name] = items.get(as_text(row.get(NUMBER_COLUMN)), [])
        return replace(table, rows=lambda: iter(rows))

    def _items(self, name: str) -> dict[str, list[Json]]:
        items: dict[str, list[Json]] = {}
        for row in TableSource([self.path], [item_sheet_name(name)]).open([NUMBER_COLUMN])[0].rows():
            item = {column: cell or None for column, cell in row.values.items() if column != NUMBER_COLUMN}
            items.setdefault(as_text(row.get(NUMBER_COLUMN)), []).append(item)
        return items

    @staticmethod
    def _link(record: Json) -> str | None:
        name = record.get("file")
        return f"{record.get('files_folder') or '.'}/{name.partition('#')[0]}" if isinstance(name, str) else None


def _doubtful_paths(record: Json) -> set[str]:
    evidence = record.get("evidence")
    if not (record.get("needs_review") is True and isinstance(evidence, dict)):
        return set()
    return {path for path, one in evidence.items() if one["status"] == "doubtful"}
