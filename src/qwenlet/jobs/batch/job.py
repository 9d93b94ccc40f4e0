"""The job behind `qwenlet batch`: read the rows, answer those that are new, and write the output."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.core.report import listed, notice
from qwenlet.core.writer import require_replaceable
from qwenlet.documents.folders import PROGRESS_ENDINGS, list_folder
from qwenlet.jobs import migrations
from qwenlet.jobs.answering.cluster import answer_on_ray
from qwenlet.jobs.answering.endpoint import Escalation
from qwenlet.jobs.answering.local import OWN_FILES, load_local
from qwenlet.jobs.answering.preview import DryRunReport, preview_tasks
from qwenlet.jobs.batch.inputs import TableTasks, TaskSpool, holds_requests
from qwenlet.jobs.batch.ledger import Ledger, RowIdentity
from qwenlet.jobs.batch.plan import ANSWERS_RUN, JOB_RUN, BatchPlan
from qwenlet.jobs.batch.records import OutputRow, RecordLayout
from qwenlet.jobs.batch.writing import OutputFile, OutputVersion
from qwenlet.jobs.journal import Journal, SavedAnswers, is_job_output, journal_path, open_journal
from qwenlet.jobs.keys import KeyCounter
from qwenlet.jobs.prompts.questions import likely_columns
from qwenlet.jobs.tasks import Answer, AnswerCheck, Task, answer_all
from qwenlet.media.sources import MediaAccess
from qwenlet.tables.results import NUMBER_COLUMN
from qwenlet.tables.rows import Row, Table
from qwenlet.tables.write import check_output

MOST_SHOWN_ERRORS = 3


@dataclass
class Totals:
    """What an output holds. The fields are the keys of `qwenlet batch --json`."""

    rows: int = 0
    failed: int = 0
    escalated: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    new: int = 0  # rows that this run answered
    kept: int = 0  # rows that an earlier run answered
    edited: int = 0  # rows in which the user has changed a cell
    cut_off: int = 0  # answers that the model did not finish
    archived: int = 0  # rows that this run's input lacks

    def add(self, answer: Answer) -> None:
        """Counts a row."""
        self.rows += 1
        self.failed += bool(answer.error)
        self.cut_off += answer.is_cut_off
        self.escalated += answer.local is not None
        self.prompt_tokens += answer.prompt_tokens
        self.cached_tokens += answer.cached_tokens
        self.completion_tokens += answer.completion_tokens
        self.reasoning_tokens += answer.reasoning_tokens


class BatchJob:
    """A plan whose input is read, with its journal."""

    def __init__(self, plan: BatchPlan, journal: Journal, tasks: TaskSpool, tables: Sequence[Table]) -> None:
        self._plan = plan
        self._journal = journal
        self._tasks = tasks
        self._tables = tables
        self._answers = SavedAnswers(journal, ANSWERS_RUN, tasks)
        self._output = OutputFile(plan.output, journal)
        self._of_requests = holds_requests(tables, plan.format, plan.per_page)
        as_responses = self._of_requests and plan.output.suffix.lower() == ".jsonl"
        self._layout = RecordLayout(plan.format, plan.min_confidence is not None, bool(plan.endpoint), as_responses)
        self._staying: dict[str | None, list[RowIdentity]] = {}
        self._access = OWN_FILES
        if self._of_requests:
            folders = [table.folder for table in tables]
            self._access = MediaAccess(folders, fix="Put the data inline, or beside the file.")

    def read_input(self, dry_run: bool) -> None:
        """Takes up the progress file, and makes a task of each row."""
        plan = self._plan
        can_doubt = self._of_requests or plan.options.answer_schema is not None or plan.min_confidence is not None
        if plan.endpoint and not can_doubt:
            raise RequestError("No row could be escalated. Add --schema or --min-confidence.")
        makers = self._makers()  # these refuse a missing column before any download
        started = plan.earlier_start(self._journal)
        if started:
            self._plan = plan.resumed(started)
            if self._plan.format != plan.format:
                makers = self._makers()
        with self._journal.transaction():
            if not started:
                self._begin(dry_run)
            elif migrations.has_version_1(self._journal):
                self._output.remember(self._version_1_rows(makers[0]), OutputVersion(complete=False))
            migrations.drop_version_1(self._journal)
            self._journal.put(JOB_RUN, "", started or plan.start())
        for maker in makers:
            if maker.reader:
                maker.reader.report_unused()
        self._tasks.fill(makers, plan.limit, plan.output.parent)
        ledger = Ledger(self._output.rows(), plan.output.parent, is_trial=plan.limit is not None)
        self._tasks.keys = ledger.keys_for(self._tasks.identities)
        self._staying = ledger.staying(self._tasks.identities, self._tasks.keys)
        if not (self._tasks.keys or self._staying):
            raise RequestError("The input has no rows. Check the path.")
        check_output(plan.output, len(self._tasks.keys) + self._num_staying)

    @property
    def _num_staying(self) -> int:
        return sum(map(len, self._staying.values()))

    def run(self) -> Totals:
        """Answers the rows that have no answer yet, and writes the output."""
        self._output.edits()  # an output that cannot be kept is refused before hours of work
        totals = Totals(kept=self._num_answered(), archived=self._num_staying)
        self._answers.complete(self._answering, "Answering rows")
        for _, answer in self._rows():
            totals.add(answer)
            if answer.error and totals.failed <= MOST_SHOWN_ERRORS:
                notice("Row %d failed. %s", totals.rows, answer.error)
        totals.edited = self._output.write(lambda: (row for row, _ in self._rows()))
        totals.new = totals.rows - totals.kept - totals.failed
        return totals

    def preview(self) -> DryRunReport:
        """Says what `run` would do. It loads the model, and sends nothing to an endpoint."""
        preview = DryRunReport(Path(self._plan.settings.model).name, kept=self._num_answered())
        for task in self._tasks:
            if task.row.error:
                preview.add_error(task.row.error)
        with load_local(self._plan.settings, self._access) as local:
            preview_tasks(local, self._answers.pending(), preview)
        return preview

    def _makers(self) -> list[TableTasks]:
        plan = self._plan
        confidence = plan.min_confidence is not None
        return [TableTasks(table, plan.format, self._of_requests, plan.per_page, confidence) for table in self._tables]

    def _begin(self, dry_run: bool) -> None:
        if dry_run:
            self._output.remember((), OutputVersion())
        elif self._plan.restart or migrations.has_version_1(self._journal):
            self._output.give_up()
        self._journal.forget(ANSWERS_RUN)

    def _version_1_rows(self, maker: TableTasks) -> Iterator[OutputRow]:
        """Saves the answers that still hold, and yields the rows that the output had."""
        counter = KeyCounter()
        check = AnswerCheck(self._plan.options)
        stored = migrations.version_1_batch(self._journal, lambda values: maker.task(Row("", values)))
        for number, (task, answer, holds) in enumerate(stored, 1):
            task = replace(task, key=counter.numbered(task.key))
            if holds and not check.why_not(answer):
                self._answers.save(task, answer)
            yield self._layout.row(number, task, answer)

    def _num_answered(self) -> int:
        return sum(not answer.error for _, answer in self._rows())

    def _rows(self) -> Iterator[tuple[OutputRow, Answer]]:
        """Yields the output's rows: the input's, and between them those that stay from earlier runs."""
        numbers = itertools.count(1)
        yield from self._staying_after(None, numbers)
        for task, entry in zip(self._tasks, self._tasks.identities):
            answer = self._answers.of(task)
            yield replace(self._layout.row(next(numbers), task, answer), file=entry.file), answer
            yield from self._staying_after(task.key, numbers)

    def _staying_after(self, key: str | None, numbers: Iterator[int]) -> Iterator[tuple[OutputRow, Answer]]:
        for entry in self._staying.get(key, ()):
            if row := self._output.row(entry.key):
                number = next(numbers)
                record = row.record | {NUMBER_COLUMN: number} if NUMBER_COLUMN in row.record else row.record
                answer = self._journal.get(ANSWERS_RUN, row.key, Answer) or Answer(error=row.record.get("error"))
                yield replace(row, record=record, file=entry.file), answer

    def _answering(self, tasks: Iterator[Task]) -> Generator[tuple[Task, Answer], None, None]:
        plan = self._plan
        escalation = Escalation(AnswerCheck(plan.options), plan.endpoint, plan.min_confidence)
        if plan.cluster:
            with closing(answer_on_ray(tasks, plan.settings, self._access, plan.cluster)) as answers:
                yield from escalation.settled(answers)
        else:
            with load_local(plan.settings, self._access) as local:
                local.check(plan.options)
                yield from escalation.settled(answer_all(local, tasks))


@contextmanager
def open_job(plan: BatchPlan, dry_run: bool = False) -> Iterator[BatchJob]:
    """Reads a plan's input, and takes up its progress file. A dry run changes no file."""
    progress_file = journal_path(plan.output)
    is_begun = progress_file.exists()
    tables = _open_input(plan, is_begun)
    if not dry_run:
        check_output(plan.output)
        if not (is_begun or plan.restart):
            require_replaceable(plan.output, fix="choose another -o, or add --restart to replace it and keep a copy")
    with open_journal(progress_file, dry_run) as journal, closing(TaskSpool()) as tasks:
        job = BatchJob(plan, journal, tasks, tables)
        job.read_input(dry_run)
        yield job


def _open_input(plan: BatchPlan, is_begun: bool) -> list[Table]:
    """Opens the input without any job's own files. A job that has begun may find its folders emptied."""
    outputs: dict[Path, None] = {}

    def is_output(path: Path) -> bool:
        if is_job_output(path):
            outputs[path] = None
        return path in outputs or (path.name == plan.output.name and path.resolve() == plan.output.resolve())

    paths = list(plan.source.paths)
    if any(path.name.endswith(PROGRESS_ENDINGS) for path in paths):  # the shell has listed a whole folder
        paths = [path for path in paths if not (path.name.endswith(PROGRESS_ENDINGS) or is_output(path))]
    if plan.output.resolve() in [path.resolve() for path in paths]:
        raise RequestError("The output would replace the input. Choose another -o.")
    if is_begun and not plan.restart:
        paths = [path for path in paths if not path.is_dir() or list_folder(path, skip=is_output).files]
    tables = replace(plan.source, paths=paths).open(likely_columns(plan.format, with_answers=False), is_output)
    if others := [path for path in outputs if not path.name.startswith(plan.output.stem + ".")]:
        notice("The outputs of other jobs are no input: %s. To read one, name it.", listed(others))
    return tables
