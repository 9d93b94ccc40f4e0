"""The job behind `qwenlet batch`: read the rows, answer those that are new, and write the output."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from propcache import cached_property

from qwenlet.core.errors import RequestError
from qwenlet.core.report import listed, notice
from qwenlet.core.writer import require_replaceable
from qwenlet.documents.folders import PROGRESS_ENDINGS, list_folder
from qwenlet.jobs import migrations
from qwenlet.jobs.answering.cluster import answer_on_ray
from qwenlet.jobs.answering.endpoint import Escalation
from qwenlet.jobs.answering.local import OWN_FILES, LocalAnswerer, load_local
from qwenlet.jobs.answering.preview import DryRunReport, preview_tasks
from qwenlet.jobs.batch.inputs import TableTasks, TaskSpool, holds_requests
from qwenlet.jobs.batch.ledger import Ledger, RowIdentity
from qwenlet.jobs.batch.plan import ANSWERS_RUN, JOB_RUN, BatchPlan
from qwenlet.jobs.batch.records import OutputRow, RecordLayout
from qwenlet.jobs.batch.writing import OutputFile, OutputVersion
from qwenlet.jobs.journal import Journal, SavedAnswers, is_job_output, journal_path, open_journal
from qwenlet.jobs.keys import KeyCounter
from qwenlet.jobs.prompts.questions import likely_columns
from qwenlet.jobs.tasks import UNKNOWN_SPELLING, Answer, AnswerCheck, Answerer, Task, Wrapper, answer_all
from qwenlet.jobs.typed import NOT_IN_TEXT, TypedFields
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.loaded import LoadedModel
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
    needs_review: int = 0  # rows with a value that is in doubt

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
    """A plan whose input is read, with its journal. Use `open_job`."""

    kind = ""  # under which its journal says how it was started

    def __init__(self, plan: BatchPlan, journal: Journal, tables: Sequence[Table], model: LoadedModel | None) -> None:
        """Without a `model` that is loaded already, the plan's is loaded if a row needs it."""
        self._plan = plan
        self._journal = journal
        self._tables = tables
        self._model = model
        self._tasks = TaskSpool()
        self.output = self._open_output()
        self._of_requests = holds_requests(tables, plan.format, bool(plan.splitting))
        as_responses = self._of_requests and plan.output.suffix.lower() == ".jsonl"
        self._layout = RecordLayout(plan.format, plan.min_confidence is not None, bool(plan.endpoint), as_responses)
        self._shared = UNKNOWN_SPELLING  # of all the rows
        self._staying: dict[str | None, list[RowIdentity]] = {}
        self._access = OWN_FILES
        if self._of_requests:
            folders = [table.folder for table in tables]
            self._access = MediaAccess(folders, fix="Put the data inline, or beside the file.")

    @classmethod
    def likely_columns(cls, plan: BatchPlan) -> list[str]:
        """Returns the columns by which a table's header is recognized."""
        return likely_columns(plan.format, with_answers=False)

    def close(self) -> None:
        """Drops the tasks."""
        self._tasks.close()

    def read_input(self, dry_run: bool) -> None:
        """Takes up the progress file, and makes a task of each row."""
        plan = self._plan
        if self._journal.keys(JOB_RUN) not in ([], [self.kind]) and not plan.restart:
            raise RequestError(f"{plan.output} belongs to another command. Choose another -o, or add --restart.")
        run, makers = self._take_up(dry_run)
        self._run = run
        self._answers = SavedAnswers(self._journal, run, self._tasks)
        for maker in makers:
            if maker.reader:
                maker.reader.report_unused()
        self._tasks.fill(makers, plan.limit, plan.output.parent)
        ledger = Ledger(self.output.rows(), plan.output.parent, is_trial=plan.limit is not None)
        self._tasks.keys = ledger.keys_for(self._tasks.identities)
        self._staying = ledger.staying(self._tasks.identities, self._tasks.keys)
        if not (self._tasks.keys or self._staying):
            raise RequestError("The input has no rows. Check the path.")
        check_output(plan.output, len(self._tasks.keys) + self._num_staying)

    def run(self) -> Totals:
        """Answers the rows that have no answer yet, and writes the output."""
        self.output.edits()  # an output that cannot be kept is refused before hours of work
        totals = Totals(kept=self._num_answered(), archived=self._num_staying)
        self._answers.complete(self._answering, "Answering rows")
        self._compare_rows()
        for _, answer in self.rows():
            totals.add(answer)
            if answer.error and totals.failed <= MOST_SHOWN_ERRORS:
                notice("Row %d failed. %s", totals.rows, answer.error)
        totals.edited = self.output.write(lambda: (row for row, _ in self.rows()))
        totals.new = totals.rows - totals.kept - totals.failed
        totals.needs_review = sum(map(_is_in_doubt, self.output.rows()))
        return totals

    def preview(self) -> DryRunReport:
        """Says what `run` would do. It loads the model, and sends nothing to an endpoint."""
        preview = DryRunReport(Path(self._plan.settings.model).name, kept=self._num_answered())

        def asked() -> Iterator[Task]:
            for task in self._answers.pending():
                try:
                    yield from self._first_tasks(task)
                except RequestError as error:
                    preview.add_error(f"{task.row.place}: {error}")

        for task in self._tasks:
            if task.row.error:
                preview.add_error(task.row.error)
        with self._local() as local:
            preview_tasks(local, asked(), preview)
        return preview

    def rows(self) -> Iterator[tuple[OutputRow, Answer]]:
        """Yields the output's rows: the input's, and between them those that stay from earlier runs."""
        numbers = itertools.count(1)
        yield from self._staying_after(None, numbers)
        for task, entry in zip(self._tasks, self._tasks.identities):
            answer = self._answers.of(task)
            yield replace(self._row(next(numbers), task, answer), file=entry.file), answer
            yield from self._staying_after(task.key, numbers)

    def answers(self) -> Iterator[Answer]:
        """Yields the answer to each row of the input, in its schema's types."""
        return (self._typed.parsed(self._answers.of(task), self._shared) for task in self._tasks)

    def input_keys(self) -> list[str]:
        """Returns the key of each row of the input."""
        return self._tasks.keys

    def _open_output(self) -> OutputFile:
        return OutputFile(self._plan.output, self._journal)

    def _take_up(self, dry_run: bool) -> tuple[str, list[TableTasks]]:
        """Begins the job or goes on with it. Returns the run of its answers, and what makes each table's tasks."""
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
                self.output.remember(self._version_1_rows(makers[0]), OutputVersion(complete=False))
            migrations.drop_version_1(self._journal)
            self._journal.put(JOB_RUN, self.kind, started or plan.start())
        return ANSWERS_RUN, makers

    @cached_property
    def _typed(self) -> TypedFields:
        return TypedFields(self._plan.format)

    def _asked(self, task: Task) -> Task:
        """Returns a row's task as its answerer gets it."""
        return self._typed.asked(task)

    def _first_tasks(self, task: Task) -> Iterator[Task]:
        """Yields what the model is asked for a row, if all goes well."""
        yield self._asked(task)

    def _wrapper(self) -> Wrapper:
        """Returns what makes the job's answerer of a model's."""
        return _unwrapped

    def _settled(self, answered: Iterator[tuple[Task, Answer]]) -> Iterator[tuple[Task, Answer]]:
        """Yields each task with the answer to keep."""
        escalation = Escalation(AnswerCheck(self._typed.options), self._plan.endpoint, self._plan.min_confidence)
        return ((task, self._typed.with_source(task, answer)) for task, answer in escalation.settled(answered))

    def _compare_rows(self) -> None:
        """Learns what the rows tell about each other."""
        self._shared = self._typed.shared_spelling(map(self._answers.of, self._tasks))

    def _row(self, number: int, task: Task, answer: Answer) -> OutputRow:
        return self._layout.row(number, task, self._typed.parsed(answer, self._shared))

    @property
    def _num_staying(self) -> int:
        return sum(map(len, self._staying.values()))

    def _makers(self) -> list[TableTasks]:
        plan = self._plan
        confidence = plan.min_confidence is not None
        return [TableTasks(table, plan.format, plan.splitting, self._of_requests, confidence) for table in self._tables]

    def _begin(self, dry_run: bool) -> None:
        if dry_run:
            self.output.remember((), OutputVersion())
        elif self._plan.restart or migrations.has_version_1(self._journal):
            self.output.give_up()
        for run in (JOB_RUN, ANSWERS_RUN, "extract-*"):
            self._journal.forget(run)

    def _version_1_rows(self, maker: TableTasks) -> Iterator[OutputRow]:
        """Saves the answers that still hold, and yields the rows that the output had."""
        counter = KeyCounter()
        check = AnswerCheck(self._plan.options)
        stored = migrations.version_1_batch(self._journal, lambda values: maker.task(Row("", values)))
        for number, (task, answer, holds) in enumerate(stored, 1):
            task = replace(task, key=counter.numbered(task.key))
            if holds and not check.why_not(answer):
                self._journal.put(ANSWERS_RUN, task.key, answer)
            yield self._layout.row(number, task, answer)

    def _num_answered(self) -> int:
        return sum(not answer.error for _, answer in self.rows())

    def _staying_after(self, key: str | None, numbers: Iterator[int]) -> Iterator[tuple[OutputRow, Answer]]:
        for entry in self._staying.get(key, ()):
            if row := self.output.row(entry.key):
                number = next(numbers)
                record = row.record | {NUMBER_COLUMN: number} if NUMBER_COLUMN in row.record else row.record
                answer = self._journal.get(self._run, row.key, Answer) or Answer(error=row.record.get("error"))
                yield replace(row, record=record, file=entry.file), answer

    def _answering(self, tasks: Iterator[Task]) -> Generator[tuple[Task, Answer], None, None]:
        plan = self._plan
        asked = map(self._asked, tasks)
        if plan.cluster:
            with closing(answer_on_ray(asked, plan.settings, self._access, plan.cluster, self._wrapper())) as answers:
                yield from self._settled(answers)
        else:
            with self._local() as local:
                local.check(plan.options)
                yield from self._settled(answer_all(self._wrapper()(local), asked))

    def _local(self) -> AbstractContextManager[LocalAnswerer]:
        if self._model:
            return closing(LocalAnswerer(self._model, max_streams=self._plan.settings.max_streams))
        return load_local(self._plan.settings, self._access)


def _unwrapped(answerer: Answerer) -> Answerer:
    return answerer


def _is_in_doubt(row: OutputRow) -> bool:
    if row.derived:
        return bool(row.record["needs_review"])
    is_unread = bool(row.record.get("error")) and row.record.get("finish_reason") == "stop"
    return is_unread or NOT_IN_TEXT in str(row.record.get("notices"))


Job = TypeVar("Job", bound=BatchJob)


@contextmanager
def open_job(
    plan: BatchPlan,
    kind: type[Job],
    dry_run: bool = False,
    model: LoadedModel | None = None,
    only: Callable[[Path], bool] | None = None,
) -> Iterator[Job]:
    """Reads a plan's input, or `only` some of its folders' files, and takes up its progress file.

    A dry run changes no file.
    """
    progress_file = journal_path(plan.output)
    is_begun = progress_file.exists()
    tables = _open_input(plan, kind.likely_columns(plan), is_begun, only)
    if not dry_run:
        check_output(plan.output)
        if not (is_begun or plan.restart):
            require_replaceable(plan.output, fix="choose another -o, or add --restart to replace it and keep a copy")
    with open_journal(progress_file, dry_run) as journal, closing(kind(plan, journal, tables, model)) as job:
        job.read_input(dry_run)
        yield job


def _open_input(
    plan: BatchPlan, columns: list[str], is_begun: bool, only: Callable[[Path], bool] | None
) -> list[Table]:
    """Opens the input without any job's own files. A job that has begun may find its folders emptied."""
    if isinstance(plan.source, Table):
        return [plan.source]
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

    def skip(path: Path) -> bool:
        return is_output(path) or bool(only and not only(path) and not path.is_dir())

    if only or (is_begun and not plan.restart):
        paths = [path for path in paths if not path.is_dir() or list_folder(path, skip=skip).files]
    tables = replace(plan.source, paths=paths).open(columns, skip)
    if others := [path for path in outputs if not path.name.startswith(plan.output.stem + ".")]:
        notice("The outputs of other jobs are no input: %s. To read one, name it.", listed(others))
    return tables
