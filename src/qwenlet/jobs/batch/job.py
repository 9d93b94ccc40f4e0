"""The job behind `qwenlet batch`: read the rows, answer those that are new, and write the output."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.core.parallel import in_parallel
from qwenlet.core.report import notice, progress
from qwenlet.jobs.answering.checks import AnswerCheck
from qwenlet.jobs.answering.local import OWN_FILES, load_local
from qwenlet.jobs.answering.preview import DryRunReport, preview_tasks
from qwenlet.jobs.answering.tasks import Answer
from qwenlet.jobs.batch.edits import Written
from qwenlet.jobs.batch.escalation import settle
from qwenlet.jobs.batch.inputs import TableTasks, holds_requests, read_work
from qwenlet.jobs.batch.output import written_record
from qwenlet.jobs.batch.plan import Plan
from qwenlet.jobs.batch.resuming import RUN, resume
from qwenlet.jobs.batch.spool import Spool
from qwenlet.jobs.batch.work import Outcome, Work
from qwenlet.jobs.batch.writing import OutputFile, is_own_file
from qwenlet.jobs.journal import Journal, journal_path, open_journal
from qwenlet.jobs.prompts.questions import likely_columns
from qwenlet.media.sources import MediaAccess
from qwenlet.tables.rows import Table
from qwenlet.tables.write import check_output

MOST_SHOWN_ERRORS = 3
LOST = Outcome(Answer(error="Its answer is missing from the progress file. Run the command again."))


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

    def add(self, outcome: Outcome) -> None:
        """Counts a row."""
        self.rows += 1
        self.failed += bool(outcome.answer.error)
        self.escalated += outcome.local is not None
        self.prompt_tokens += outcome.answer.prompt_tokens
        self.cached_tokens += outcome.answer.cached_tokens
        self.completion_tokens += outcome.answer.completion_tokens
        self.reasoning_tokens += outcome.answer.reasoning_tokens


class Job:
    """A plan whose input is read, with its journal."""

    def __init__(self, plan: Plan, journal: Journal, works: Spool, tables: Sequence[Table], of_requests: bool) -> None:
        self._plan = plan
        self._journal = journal
        self._works = works
        self._of_requests = of_requests
        self._access = OWN_FILES
        if of_requests:
            folders = [table.folder for table in tables]
            self._access = MediaAccess(folders, fix="Put the data inline, or beside the file.")

    def run(self) -> Totals:
        """Answers the rows that have no answer yet, and writes the output."""
        output = OutputFile(self._plan.output, self._journal)
        output.edits()  # an output that cannot be kept is refused before hours of work
        num_kept = sum(map(self._is_answered, self._works))
        num_pending = sum(1 for _ in self._pending())
        if num_pending:
            with progress(f"Answering {num_pending:,} rows", num_pending, counted=True) as show:
                for num_done, (work, outcome) in enumerate(self._outcomes(), 1):
                    self._journal.put(RUN, work.key, outcome)
                    show(num_done)
        totals = Totals(kept=num_kept, edited=output.write(self._records))
        for outcome in map(self._outcome, self._works):
            totals.add(outcome)
            if outcome.answer.error and totals.failed <= MOST_SHOWN_ERRORS:
                notice("Row %d failed. %s", totals.rows, outcome.answer.error)
        totals.new = totals.rows - totals.kept - totals.failed
        return totals

    def preview(self) -> DryRunReport:
        """Says what `run` would do. It loads the model, and sends nothing to an endpoint."""
        preview = DryRunReport(Path(self._plan.settings.model).name, kept=sum(map(self._is_answered, self._works)))
        for work in self._works:
            if work.error:
                preview.add_error(work.error)
        with load_local(self._plan.settings, self._access) as local:
            preview_tasks(local, ((work.place, work.task) for work in self._pending()), preview)
        return preview

    def _outcome(self, work: Work) -> Outcome:
        if work.error:
            return Outcome(Answer(error=work.error))
        return self._journal.get(RUN, work.key, Outcome) or LOST

    def _is_answered(self, work: Work) -> bool:
        return not self._outcome(work).answer.error

    def _pending(self) -> Iterator[Work]:
        return (work for work in self._works if not (work.error or self._is_answered(work)))

    def _records(self) -> Iterator[Written]:
        for number, work in enumerate(self._works, 1):
            yield written_record(self._plan, number, work.key, work.values, self._outcome(work), self._of_requests)

    def _outcomes(self) -> Iterator[tuple[Work, Outcome]]:
        plan = self._plan
        check = AnswerCheck(plan.options)

        def settled(answered: tuple[Work, Answer]) -> tuple[Work, Outcome]:
            work, answer = answered
            return work, settle(plan, check, work.task, answer)

        with self._local_answers() as answers:
            if plan.endpoint:
                yield from (outcome for _, outcome in in_parallel(settled, answers, plan.endpoint.width))
            else:
                yield from map(settled, answers)

    @contextmanager
    def _local_answers(self) -> Iterator[Iterator[tuple[Work, Answer]]]:
        plan = self._plan
        if plan.cluster:
            from qwenlet.jobs.batch.cluster import answer_on_ray

            with closing(answer_on_ray(self._pending(), plan.settings, self._access, plan.cluster)) as answers:
                yield answers
        else:
            with load_local(plan.settings, self._access) as local:
                local.check(plan.options)
                yield in_parallel(lambda work: local.answer(work.task), self._pending(), local.width)


@contextmanager
def open_job(plan: Plan, dry_run: bool = False) -> Iterator[Job]:
    """Reads a plan's input, and takes up its progress file. A dry run changes no file."""
    if not dry_run:
        _check_output(plan)
    tables = plan.source.open(likely_columns(plan.format, with_answers=False), partial(is_own_file, plan.output))
    of_requests = holds_requests(plan, tables)
    if plan.endpoint and not (of_requests or plan.options.answer_schema is not None or plan.min_confidence is not None):
        raise RequestError("No row could be escalated. Add --schema or --min-confidence.")
    makers = [TableTasks(plan, table, of_requests) for table in tables]  # these refuse a missing column at once
    with open_journal(journal_path(plan.output), dry_run) as journal, closing(Spool()) as works:
        resumed = resume(plan, journal, tables, of_requests, dry_run)
        if resumed.format != plan.format:
            makers = [TableTasks(resumed, table, of_requests) for table in tables]
        for maker in makers:
            maker.report_unused()
        works.fill(read_work(resumed, makers))
        check_output(plan.output, len(works))
        yield Job(resumed, journal, works, tables, of_requests)


def _check_output(plan: Plan) -> None:
    check_output(plan.output)
    if plan.output.resolve() in [path.resolve() for path in plan.source.paths]:
        raise RequestError("The output would replace the input. Choose another -o.")
    if plan.output.exists() and not (journal_path(plan.output).exists() or plan.restart):
        raise RequestError(f"{plan.output} exists. Choose another -o, or add --restart to replace it.")
