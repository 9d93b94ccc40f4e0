"""The output of `qwenlet extract`. What a person has checked stays as it is, whatever the job does later."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from qwenlet.chat.options import Options
from qwenlet.core.json import Json
from qwenlet.extract.evidence import Evidence
from qwenlet.extract.items import leaf_origins
from qwenlet.extract.results import Extraction, Form
from qwenlet.jobs.batch.plan import JOB_RUN
from qwenlet.jobs.batch.records import OutputRow
from qwenlet.jobs.batch.writing import OutputFile
from qwenlet.jobs.journal import Journal, journal_path, open_journal
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.tasks import given_options
from qwenlet.tables.read import TableSource
from qwenlet.tables.results import CHECKED_COLUMN, NUMBER_COLUMN, is_marked
from qwenlet.tables.rows import Row, Table, as_text
from qwenlet.tables.write import MAIN_SHEET, SheetStyle, item_sheet_name, write_records

FORM_KEY = "extract"
ACCEPTED_RUN = "accepted"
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
    media: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class AcceptedProblems:
    """What was wrong with a row when it was accepted, and is again if that is undone."""

    problems: list[str]


def save_form(journal: Journal, form: Form) -> None:
    """Stores what a job asks."""
    given = form.format
    options = given_options(given.options) | {"schema": form.schema.json}
    stored = StoredForm(options, given.prompt, given.system, given.date_order, list(form.rules), list(given.media))
    journal.put(JOB_RUN, FORM_KEY, stored)


def saved_form(journal: Journal) -> Form | None:
    """Returns what a job last asked, if it is one of `extract`."""
    stored = journal.get(JOB_RUN, FORM_KEY, StoredForm)
    if not stored:
        return None
    given = RowFormat(stored.prompt, stored.system, options=Options.of(stored.options), date_order=stored.date_order)
    return Form(replace(given, media=stored.media), stored.rules)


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
        for stored in self.rows():
            row = self.corrected(stored, edits.cells.get(stored.key, {}))
            if (record := edits.applied(row)) is not None:
                yield row, record

    def corrected(self, stored: OutputRow, cells: Json) -> OutputRow:
        """Returns a stored row as it is with these corrections, and no others."""
        return self._revised(replace(stored, corrections=cells), stored) if cells or stored.corrections else stored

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
        changed = {name: cell for name, cell in cells.items() if name in self.form.fields.members}
        record = row.record | {"evidence": self._evidence_for(changed, row) | picked}
        is_accepted = bool(cells.get(CHECKED_COLUMN))
        if CHECKED_COLUMN in cells and not is_accepted:
            record["problems"] = self._problems_before_check(row)
            record["needs_review"] = bool(record["problems"])
        saved = replace(row, record=record, corrections=row.corrections | cells)
        with self._journal.transaction():
            if is_accepted and row.record["problems"]:
                self._journal.put(ACCEPTED_RUN, key, AcceptedProblems(row.record["problems"]))
            self._journal.put(self.version.run, key, replace(saved, unchecked=[]) if CHECKED_COLUMN in cells else saved)
            self.patch(key, cells)

    def _problems_before_check(self, row: OutputRow) -> list[str]:
        """Of a row that was marked in a spreadsheet, only the evidence tells."""
        accepted = self._journal.get(ACCEPTED_RUN, row.key, AcceptedProblems)
        doubted = [path for path, one in row.record["evidence"].items() if one["status"] == "doubtful"]
        earlier = accepted.problems if accepted else [f"{path}: it was in doubt." for path in doubted]
        return list(row.record["problems"] or earlier)

    def revised(self, row: OutputRow) -> OutputRow:
        """Returns a row with the values that were checked, and with evidence and problems that allow for its edits."""
        return self._revised(row, self.row(row.key) or row)

    def _revised(self, row: OutputRow, earlier: OutputRow) -> OutputRow:
        """`earlier` is the row as it is stored, whose evidence is that of its values with their corrections."""
        if not (row.corrections or earlier.corrections):
            return row
        names = list(self.form.fields.members)
        is_checked = is_marked(Row("", row.corrections))
        known = [name for name in names if name in earlier.record]
        kept = [name for name in known if name in row.corrections or (is_checked and name not in earlier.unchecked)]
        record = row.record | {name: earlier.record[name] for name in kept}
        carried = known if row.record == earlier.record else kept
        own = self._evidence_for({name: row.corrections.get(name, record[name]) for name in carried}, earlier)
        evidence = {path: one for path, one in row.record["evidence"].items() if field_of_path(path) not in carried}
        record["evidence"] = evidence | {path: one for path, one in own.items() if field_of_path(path) in carried}
        unchecked = [name for name in names if name not in kept] if is_checked else []
        if is_checked:
            record["problems"] = [f"{name} was added after this row was checked." for name in unchecked]
        record["needs_review"] = bool(record["problems"])
        return replace(row, record=record, unchecked=unchecked)

    def _evidence_for(self, values: Json, stored: OutputRow) -> Json:
        """Returns a row's evidence once some fields have these values. An item that has moved keeps its own."""
        old: Json = stored.record["evidence"]
        evidence = old
        for name, value in values.items():
            before = stored.corrections.get(name, stored.record.get(name))
            if value != before:
                origins = leaf_origins(before, value, self.form.fields.members[name], name, name)
                evidence = {path: one for path, one in evidence.items() if field_of_path(path) != name}
                evidence |= {path: old.get(origin or "", CORRECTED) for path, origin in origins}
        return evidence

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
        lists = [name for name, own in self.form.fields.members.items() if own.item and own.item.members]
        lists = [name for name in lists if name in written[0].record]
        if not (self._is_workbook and lists):
            return super().read_file(written)
        table = TableSource([self.path], [MAIN_SHEET]).open(list(written[0].record))[0]
        rows = list(table.rows())
        for name in lists:
            has_items = any(entry.record[name] or entry.corrections.get(name) for entry in written)
            items = self._items(name) if has_items else {}
            nulls = {as_text(entry.record.get(NUMBER_COLUMN)) for entry in written if entry.record[name] is None}
            for row in rows:
                number = as_text(row.get(NUMBER_COLUMN))
                row.values[name] = items.get(number, None if number in nulls else [])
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
