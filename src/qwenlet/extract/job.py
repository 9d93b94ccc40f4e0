"""The job behind `qwenlet extract`: a batch job with its own prompt, parser and checks."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from time import sleep

from propcache import cached_property

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.json import Json
from qwenlet.core.report import listed, notice
from qwenlet.documents.folders import list_folder
from qwenlet.extract.evidence import Readings
from qwenlet.extract.extractor import Extractor, first_tasks
from qwenlet.extract.output import DERIVED_COLUMNS, FORM_KEY, ExtractOutput, save_form
from qwenlet.extract.results import Extraction, Form, loaded_readings
from qwenlet.hub.locate import has_vision, locate
from qwenlet.jobs.answering.endpoint import Escalation, not_escalated
from qwenlet.jobs.answering.local import OWN_FILES
from qwenlet.jobs.batch.inputs import TableTasks
from qwenlet.jobs.batch.job import BatchJob, Totals, open_job
from qwenlet.jobs.batch.plan import BatchPlan
from qwenlet.jobs.batch.records import OutputRow
from qwenlet.jobs.journal import Journal, is_job_output
from qwenlet.jobs.keys import key_of
from qwenlet.jobs.prompts.files import MEDIA_COLUMNS
from qwenlet.jobs.prompts.format import RowFormat, columns_in
from qwenlet.jobs.prompts.questions import QUESTION_COLUMNS
from qwenlet.jobs.tasks import Answer, AnswerCheck, Task, Wrapper
from qwenlet.jobs.typed import agreed_spelling, typed_values
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings
from qwenlet.tables.results import CHECKED_COLUMN
from qwenlet.tables.rows import Table
from qwenlet.tables.spelling import Spelling

DOCUMENT_COLUMNS = (*MEDIA_COLUMNS, "document", *QUESTION_COLUMNS)
WATCH_SECONDS = 2  # between looks; a file is taken once it is the same at two of them
PARTIAL_ENDINGS = (".part", ".partial", ".crdownload", ".download", ".tmp")


def can_see(settings: Settings) -> bool:
    """Whether a local model can be given pictures."""
    return has_vision(locate(settings.model, settings.quant, settings.source), settings.mmproj)


def document_format(given: RowFormat, table: Table) -> RowFormat:
    """Returns the format whose message is just a row's document: the columns in the prompt, or else the likeliest."""
    columns = columns_in(given.prompt or "") or list(given.media) or list(filter(table.has, DOCUMENT_COLUMNS))[:1]
    if not columns:
        raise RequestError(
            f"No column of {table.name} is known to hold the documents. {table.listing()} "
            f'Name one, as in --prompt "{{{table.columns[0]}}}".'
        )
    template = "\n\n".join(f"{{{name}}}" for name in dict.fromkeys(columns))
    return RowFormat(template, media=given.media, options=Options(), row_tools=False)


def shared_spelling(form: Form, answers: Iterator[Answer]) -> Spelling:
    """Returns how a job's rows write their dates and numbers, as far as they all agree."""
    every = (_readings(form, answer) for answer in answers if answer.content)
    values = (found for readings in every for found in typed_values(readings, form.fields))
    return agreed_spelling((reading.text, kind) for _, reading, kind in values if not reading.problem)


def extraction_of(form: Form, answer: Answer, shared: Spelling) -> Extraction:
    """Returns what an extractor's answer comes to."""
    if not answer.content:
        return Extraction(dict.fromkeys(form.fields.members), problems=[answer.error or "It has no answer."])
    result = form.filled(_readings(form, answer), answer.spelling.over(shared))
    result.notices = answer.notices
    if answer.error:
        result.problems.append(answer.error)
    return result


def _readings(form: Form, answer: Answer) -> Readings:
    return loaded_readings(json.loads(answer.content), form.fields)


@dataclass(frozen=True)
class _Escalation(Escalation):
    """Has the endpoint read again the rows that the careful try has left in doubt."""

    form: Form

    def settle(self, task: Task, local: Answer) -> Answer:
        """Returns the local answer, or the endpoint's."""
        could_be_asked = local.finish_reason is not None
        if not (self.endpoint and could_be_asked and (local.problems or local.error)):
            return local
        second = Extractor(self.form, True, self.endpoint, is_local=False).answer(task)
        return not_escalated(local, second.error) if second.error else replace(second, local=local)


class ExtractJob(BatchJob):
    """A row is known by its document alone, so it keeps its corrections when the fields or the model change."""

    kind = FORM_KEY
    output: ExtractOutput

    def __init__(self, plan: BatchPlan, journal: Journal, tables: Sequence[Table], model: LoadedModel | None) -> None:
        self.form = Form(plan.format, plan.rules)
        self._repeats = Counter[tuple[str, str]]()
        super().__init__(plan, journal, tables, model)

    @classmethod
    def likely_columns(cls, plan: BatchPlan) -> list[str]:
        """Returns the columns by which a table's header is recognized."""
        return columns_in(plan.format.prompt or "") or [*plan.format.media, *DOCUMENT_COLUMNS]

    def _open_output(self) -> ExtractOutput:
        return ExtractOutput(self._plan.output, self._journal, self.form)

    def _take_up(self, dry_run: bool) -> tuple[str, list[TableTasks]]:
        plan = self._plan
        makers = [TableTasks(table, document_format(plan.format, table), plan.splitting) for table in self._tables]
        run = f"{FORM_KEY}-{key_of(plan.start().flags)}"
        with self._journal.transaction():
            if plan.restart:
                self._begin(dry_run)
            save_form(self._journal, self.form)
        return run, makers

    @cached_property
    def _sees(self) -> bool:
        return can_see(self._plan.settings)

    def _asked(self, task: Task) -> Task:
        return task

    def _first_tasks(self, task: Task) -> Iterator[Task]:
        return first_tasks(self.form, task, self._sees)

    def _wrapper(self) -> Wrapper:
        return partial(Extractor, self.form, self._sees)

    def _settled(self, answered: Iterator[tuple[Task, Answer]]) -> Iterator[tuple[Task, Answer]]:
        return _Escalation(AnswerCheck(Options()), self._plan.endpoint, None, self.form).settled(answered)

    def _compare_rows(self) -> None:
        self._shared = shared_spelling(self.form, map(self._answers.of, self._tasks))
        if any(check.is_unique for check in self.form.checks):
            corrections = self.output.edits().cells
            records = [self._identities(row.record | corrections.get(row.key, {})) for row, _ in self.rows()]
            self._repeats = Counter(identity for identities in records for identity in identities)

    def _identities(self, values: Json) -> list[tuple[str, str]]:
        unique = (check for check in self.form.checks if check.is_unique)
        return [(check.text, identity) for check in unique if (identity := check.identity(values)) is not None]

    def _row(self, number: int, task: Task, answer: Answer) -> OutputRow:
        result = extraction_of(self.form, answer, self._shared)
        for check in self.form.checks:
            identity = check.identity(result.value) if check.is_unique else None
            if identity and self._repeats[check.text, identity] > 1:
                result.doubt(check.names, f"The check {check.text} fails: another row has {identity:.80} too.")
        review = {"needs_review": result.needs_review, "problems": result.problems, CHECKED_COLUMN: False}
        parsed = replace(answer, content=json.dumps(result.value, ensure_ascii=False), problems=[])
        evidence = json.loads(json.dumps({path: asdict(one) for path, one in result.evidence.items()}))
        row = self._layout.row(number, task, replace(parsed, error=None), review | {"evidence": None})
        record = {name: cell for name, cell in row.record.items() if name != "evidence"}
        return replace(row, record=record | {"error": answer.error, "evidence": evidence}, derived=DERIVED_COLUMNS)


def watch_folders(plan: BatchPlan) -> Iterator[Totals]:
    """Runs the job whenever its folders' files have changed and come to rest, and yields its totals each time."""
    folders = [] if isinstance(plan.source, Table) else plan.source.paths
    if not all(path.is_dir() for path in folders):
        raise RequestError("--watch follows folders. Give it one, and no file.")
    with LoadedModel(plan.settings, OWN_FILES) as model:
        notice("Watching %s. Ctrl-C stops.", listed(folders))
        yield from _watch(plan, folders, model)


def _watch(plan: BatchPlan, folders: Sequence[Path], model: LoadedModel) -> Iterator[Totals]:
    seen: dict[str, str] = {}
    done: dict[str, str] = {}
    complaint = None
    while True:
        files = [file for folder in folders for file in list_folder(folder, skip=_is_no_input).files]
        ready = {file.path: file.stamp for file in files if seen.get(file.path) == file.stamp and file.size_bytes}
        seen = {file.path: file.stamp for file in files}
        try:
            if ready != done and (ready or done):
                paths = set(map(Path, ready))
                with open_job(plan, ExtractJob, model=model, only=paths.__contains__) as job:
                    totals = job.run()
                yield totals
                plan = replace(plan, restart=False)
                done = ready
                complaint = None
        except (RequestError, ResourceError) as error:
            if not done:
                raise
            if str(error) != complaint:  # such as an output that a spreadsheet has open
                notice("%s Trying again until it works.", error)
            complaint = str(error)
        sleep(WATCH_SECONDS)


def _is_no_input(path: Path) -> bool:
    return path.name.lower().endswith(PARTIAL_ENDINGS) or is_job_output(path)
