"""The job behind `qwenlet eval`: every contender answers every task, with every prompt."""

import datetime
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.core.files import writing_to
from qwenlet.core.report import notice
from qwenlet.core.writer import write_text
from qwenlet.evals.contenders import Candidate
from qwenlet.evals.cost import Machine, Prices
from qwenlet.evals.needles import needle_lengths, needle_tasks
from qwenlet.evals.report import html
from qwenlet.evals.results import Report, Result, TimeAndCost, differences, grade, question_text
from qwenlet.evals.stored import is_file_of_answers, stored_answers
from qwenlet.evals.tasks import Grading, LabelledTask, read_tasks
from qwenlet.jobs.answering.endpoint import Endpoint
from qwenlet.jobs.answering.kept import KeptAnswers, TimedAnswer
from qwenlet.jobs.answering.local import load_local
from qwenlet.jobs.answering.preview import NUM_SHOWN, DryRunReport, preview_tasks
from qwenlet.jobs.answering.tasks import given_options
from qwenlet.jobs.journal import Journal, journal_path, open_journal
from qwenlet.jobs.keys import key_of
from qwenlet.jobs.migrations import in_flag_order, version_1_key
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.tables.read import TableSource
from qwenlet.tables.rows import as_text, is_among

Round = tuple[RowFormat, list[LabelledTask]]  # one prompt, and the tasks that it makes


@dataclass(frozen=True)
class Evaluation:
    """The arguments of `qwenlet eval`. docs/eval.md explains them."""

    source: TableSource
    formats: Sequence[RowFormat]  # one for each prompt
    grading: Grading
    contenders: Sequence[Candidate]
    stored: Sequence[str]  # columns or files with answers that are only graded
    output: Path
    machine: Machine
    prices: Prices
    limit: int | None = None
    restart: bool = False
    skip_bad_rows: bool = False

    @property
    def page(self) -> Path:
        """The report for people."""
        return self.output.with_suffix(".html")

    @property
    def data(self) -> Path:
        """The report for programs."""
        return self.output.with_suffix(".json")

    def run(self) -> Report:
        """Gets the answers that are missing, grades all, and writes the report."""
        self._check_output()
        rounds = self._rounds()
        results = [self._grade_stored(name, *rounds[0]) for name in self.stored]
        with open_journal(journal_path(self.page)) as journal:
            for contender in self.contenders:  # a wrong name is found before any model has worked for hours
                self._begin(journal, contender)
            for contender in self.contenders:
                for number, (given, tasks) in enumerate(rounds, 1):
                    label = self._label(contender, number)
                    timed = _kept_answers(journal, contender, tasks).complete(contender.open, label)
                    answers = [entry.answer for entry in timed]
                    results.append(grade(label, given.prompt, tasks, answers, self._spent(contender, timed)))
        results = _named_apart(results)
        report = Report(
            tasks=", ".join(path.name for path in self.source.paths),
            date=str(datetime.date.today()),
            graders=sorted({task.key.grader for task in rounds[0][1]}),
            machine=self.machine.model_dump(),
            prices_date=self.prices.date,
            models=results,
            differences=differences(results),
        )
        with writing_to(self.page.parent, "choose another -o"):
            write_text(self.page, html(report))
            write_text(self.data, json.dumps(asdict(report), indent=1) + "\n")
        return report

    def previews(self) -> list[DryRunReport]:
        """Says what `run` would ask. It loads the local models, and sends nothing to an endpoint."""
        rounds = self._rounds()
        previews = []
        with open_journal(journal_path(self.page), dry_run=True) as journal:
            for contender in self.contenders:
                for number, (_, tasks) in enumerate(rounds, 1):
                    previews.append(self._preview(journal, contender, number, tasks))
        return previews

    def _check_output(self) -> None:
        inputs = [path.resolve() for path in (*self.source.paths, *map(Path, self.stored))]
        if self.output.is_dir() or self.output.suffix.lower() not in (".html", ".json"):
            raise RequestError("-o must name a new file that ends in .html. Change it.")
        if self.data.resolve() in inputs:
            raise RequestError(f"The report would replace {self.data}. Choose another -o.")
        taken = [path for path in (self.page, self.data) if path.exists()]
        if taken and not (journal_path(self.page).exists() or self.restart):
            raise RequestError(f"{taken[0]} exists. Choose another -o, or add --restart to replace it.")

    def _rounds(self) -> list[Round]:
        """Reads the tasks once for each prompt."""
        lengths = needle_lengths(str(self.source.paths[0]))
        if lengths:
            return [self._needle_round(lengths)]
        columns = [name for name in self.stored if not is_file_of_answers(name)]
        if any(is_among(name, self.formats[0].expected) for name in columns):
            raise RequestError("--answers and --expected name the same column, so all would be right. Change one.")
        rounds = []
        for given in self._as_begun(self.formats):
            given = replace(given, needs_question=bool(self.contenders) or len(columns) < len(self.stored))
            tasks = read_tasks(self.source, given, self.grading, self.skip_bad_rows, columns)
            rounds.append((given, tasks))
        shared = set.intersection(*({task.place for task in tasks} for _, tasks in rounds))
        if not shared:
            raise RequestError("No row can be asked with every prompt. Fix the rows, or compare fewer prompts.")
        return [(given, [task for task in tasks if task.place in shared][: self.limit]) for given, tasks in rounds]

    def _needle_round(self, lengths: Sequence[int]) -> Round:
        given = self.formats[0]
        if self.stored or len(self.source.paths) > 1 or given.prompt or given.system:
            raise RequestError("needle makes its own tasks. Leave out other tables, --prompt, --system and --answers.")
        counting = min(self.contenders, key=lambda contender: isinstance(contender.model, Endpoint))
        return given, needle_tasks(lengths, counting.token_counter(), given.options)[: self.limit]

    def _as_begun(self, formats: Sequence[RowFormat]) -> Sequence[RowFormat]:
        """An evaluation that release 0.1.0 began goes on with its prompts, which did not show the schema."""
        first = formats[0]
        progress_file = journal_path(self.page)
        shows_by_default = first.show_schema is None and first.options.answer_schema is not None and first.guidance
        if self.restart or not (shows_by_default and progress_file.exists()):
            return formats
        with open_journal(progress_file, dry_run=True) as journal:
            if not journal.began_as_version_1:
                return formats
        notice("As when this evaluation began, the model is not shown the schema. --show-schema would show it.")
        return [replace(given, show_schema=False) for given in formats]

    def _begin(self, journal: Journal, contender: Candidate) -> None:
        run = key_of(contender.identity)
        if self.restart:
            journal.forget(run)
            journal.drop_version_1()

    def _label(self, contender: Candidate, prompt_number: int) -> str:
        return f"{contender.label}, prompt {prompt_number}" if len(self.formats) > 1 else contender.label

    def _grade_stored(self, name: str, given: RowFormat, tasks: Sequence[LabelledTask]) -> Result:
        label = Path(name).name if is_file_of_answers(name) else f"column {name}"
        return grade(label, given.prompt, tasks, stored_answers(name, tasks, given), TimeAndCost())

    def _spent(self, contender: Candidate, timed: Sequence[TimedAnswer]) -> TimeAndCost:
        seconds = sum(entry.seconds for entry in timed)
        if not isinstance(contender.model, Endpoint):
            return TimeAndCost(True, seconds, self.machine.cost(seconds))
        price = contender.price or self.prices.find(contender.model.model)
        if not price:
            notice("%s has no known price. Add price=IN/OUT, in dollars per million tokens.", contender.label)
        prompt_tokens = sum(entry.answer.prompt_tokens for entry in timed)
        completion_tokens = sum(entry.answer.completion_tokens for entry in timed)
        if not (price and prompt_tokens):  # some endpoints report no usage
            return TimeAndCost(False, seconds)
        return TimeAndCost(False, seconds, price.cost(prompt_tokens, completion_tokens))

    def _preview(
        self, journal: Journal, contender: Candidate, number: int, tasks: Sequence[LabelledTask]
    ) -> DryRunReport:
        model = contender.model
        if isinstance(model, Endpoint) and not model.named_model:  # finding its name would take a request
            label = model.label
            pending = list(tasks)
        else:
            self._begin(journal, contender)
            label = self._label(contender, number)
            pending = [tasks[index] for index in _kept_answers(journal, contender, tasks).pending]
        preview = DryRunReport(label, kept=len(tasks) - len(pending))
        if isinstance(model, Endpoint):
            preview.rows = len(pending)
            preview.prompt_tokens = None
            preview.prompts = [question_text(task.task.messages) for task in pending[:NUM_SHOWN]]
        else:
            with load_local(model) as local:
                preview_tasks(local, ((task.place, contender.asked(task.task)) for task in pending), preview)
        if not preview.failed:
            preview.answers = [as_text(task.key.expected) for task in pending[:NUM_SHOWN]]
        return preview


def _kept_answers(journal: Journal, contender: Candidate, tasks: Sequence[LabelledTask]) -> KeptAnswers:
    """Returns what the journal has of a contender's answers, with those that release 0.1.0 stored."""
    kept = KeptAnswers(journal, key_of(contender.identity), [contender.asked(task.task) for task in tasks])
    old = {key: answer for _, key, answer in journal.version_1_records(contender.version_1_run, TimedAnswer)}
    for index in kept.pending if old else ():
        task = tasks[index].task
        options = {"temperature": 0} | in_flag_order(given_options(task.options)) | contender.version_1_options
        if answer := old.get(version_1_key(task, options) or ""):
            kept.keep(index, answer)
    return kept


def _named_apart(results: Sequence[Result]) -> list[Result]:
    """Numbers results that have the same name."""
    names = [result.model for result in results]
    return [
        replace(result, model=f"{result.model} ({number})") if names.count(result.model) > 1 else result
        for number, result in enumerate(results, 1)
    ]
