"""The job behind `qwenlet eval`: every candidate answers every task, with every prompt."""

import datetime
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice
from qwenlet.core.writer import OutputFiles
from qwenlet.evals.candidates import Candidate
from qwenlet.evals.cost import Machine, Prices
from qwenlet.evals.needles import needle_lengths, needle_tasks
from qwenlet.evals.report import html
from qwenlet.evals.results import Report, Result, TimeAndCost, differences, grade, question_text
from qwenlet.evals.tasks import Grading, LabelledTask, checked_tasks, is_file_of_answers, read_tasks, stored_answers
from qwenlet.extract.checked import form_of
from qwenlet.extract.extractor import Extractor, first_tasks
from qwenlet.extract.job import can_see, extraction_of, shared_spelling
from qwenlet.extract.results import Form
from qwenlet.jobs.answering.endpoint import Endpoint, open_answerer
from qwenlet.jobs.answering.local import load_local
from qwenlet.jobs.answering.preview import NUM_SHOWN, DryRunReport, preview_tasks
from qwenlet.jobs.journal import Journal, journal_path, open_journal
from qwenlet.jobs.keys import key_of
from qwenlet.jobs.migrations import drop_version_1, has_version_1
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.tasks import Answer, Task, answer_all
from qwenlet.jobs.typed import TypedFields
from qwenlet.tables.read import TableSource
from qwenlet.tables.rows import as_text, is_among

REPLACE_FIX = "choose another -o, or add --restart to replace it and keep a copy"


@dataclass(frozen=True)
class Round:
    """One prompt, and the tasks that it makes. They are asked as the job would ask them."""

    format: RowFormat
    tasks: list[LabelledTask]
    form: Form | None = None  # if they are the checked rows of `extract`

    def asked(self, candidate: Candidate, tasks: Iterable[Task]) -> Iterator[Task]:
        """Yields what a model is asked for some tasks, if all goes well."""
        if not self.form:
            return map(TypedFields(self.format).asked, tasks)
        return (first for task in tasks for first in first_tasks(self.form, task, _sees(candidate)))

    def answering(self, candidate: Candidate, tasks: Iterator[Task]) -> Generator[tuple[Task, Answer], None, None]:
        """Loads the model, if it is local, and yields each task with its answer."""
        typed = TypedFields(self.format)
        with open_answerer(candidate.model) as answerer:
            if self.form:
                is_local = not isinstance(answerer, Endpoint)
                yield from answer_all(Extractor(self.form, _sees(candidate), answerer, is_local), tasks)
            else:
                for task, answer in answer_all(answerer, map(typed.asked, tasks)):
                    yield task, typed.with_source(task, answer)

    def parsed(self, answers: list[Answer]) -> list[Answer]:
        """Returns the answers with their dates and numbers parsed."""
        if self.form:
            shared = shared_spelling(self.form, iter(answers))
            values = [extraction_of(self.form, answer, shared).value for answer in answers]
            return [replace(answer, content=as_text(value)) for answer, value in zip(answers, values)]
        typed = TypedFields(self.format)
        shared = typed.shared_spelling(answers)
        return [typed.parsed(answer, shared, keep_text=True) for answer in answers]


def _sees(candidate: Candidate) -> bool:
    return isinstance(candidate.model, Endpoint) or can_see(candidate.model)


@dataclass(frozen=True)
class Evaluation:
    """The arguments of `qwenlet eval`. docs/eval.md explains them."""

    source: TableSource
    formats: Sequence[RowFormat]  # one for each prompt
    grading: Grading
    candidates: Sequence[Candidate]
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
        kept = {task.place for task in checked_tasks(rounds[0].tasks, is_self_graded=bool(self.stored))}
        rounds = [self._narrowed(one, kept, self.limit) for one in rounds]
        results = [self._grade_stored(name, rounds[0].format, rounds[0].tasks) for name in self.stored]
        with open_journal(journal_path(self.page)) as journal:
            files = OutputFiles(self.page)
            if self.restart or not files.written:
                files.claim(self.page)
                files.claim(self.data)
            files.require_free([self.page.name, self.data.name], REPLACE_FIX)
            for candidate in self.candidates:  # a wrong name is found before any model has worked for hours
                self._begin(journal, candidate)
            for candidate in self.candidates:
                for number, one in enumerate(rounds, 1):
                    label = self._label(candidate, number)
                    saved, asked = candidate.saved_answers(journal, [task.task for task in one.tasks])
                    saved.complete(partial(one.answering, candidate), f"Asking {label}")
                    answers = one.parsed(list(map(saved.of, asked)))
                    results.append(grade(label, one.format.prompt, one.tasks, answers, self._spent(candidate, answers)))
            report = self._report(rounds[0].tasks, _named_apart(results))
            with files.writing() as new_file:
                new_file(self.page.name).write_text(html(report), encoding="utf-8")
                new_file(self.data.name).write_text(json.dumps(asdict(report), indent=1) + "\n")
        return report

    def _report(self, tasks: Sequence[LabelledTask], results: list[Result]) -> Report:
        return Report(
            tasks=", ".join(path.name for path in self.source.paths),
            date=str(datetime.date.today()),
            graders=sorted({task.key.grader for task in tasks}),
            machine=self.machine.model_dump(),
            prices_date=self.prices.date,
            models=results,
            differences=differences(results),
        )

    def previews(self) -> list[DryRunReport]:
        """Says what `run` would ask. It loads the local models, and sends nothing to an endpoint."""
        rounds = self._rounds()
        previews = []
        with open_journal(journal_path(self.page), dry_run=True) as journal:
            for candidate in self.candidates:
                for number, one in enumerate(rounds, 1):
                    previews.append(self._preview(journal, candidate, number, one))
        return previews

    def _check_output(self) -> None:
        inputs = [path.resolve() for path in (*self.source.paths, *map(Path, self.stored))]
        if self.output.is_dir() or self.output.suffix.lower() not in (".html", ".json"):
            raise RequestError("-o must name a new file that ends in .html. Change it.")
        if self.data.resolve() in inputs:
            raise RequestError(f"The report would replace {self.data}. Choose another -o.")
        if not (journal_path(self.page).exists() or self.restart):
            OutputFiles(self.page).require_free([self.page.name, self.data.name], REPLACE_FIX)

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
            form = form_of(self.source, given)
            needs_question = bool(self.candidates) or len(columns) < len(self.stored)
            given = replace(form.format if form else given, needs_question=needs_question)
            tasks = read_tasks(self.source, given, self.grading, self.skip_bad_rows, columns, form)
            rounds.append(Round(given, tasks, form))
        shared = set.intersection(*({task.place for task in one.tasks} for one in rounds))
        if not shared:
            raise RequestError("No row can be asked with every prompt. Fix the rows, or compare fewer prompts.")
        return [self._narrowed(one, shared) for one in rounds]

    @staticmethod
    def _narrowed(one: Round, places: set[str], limit: int | None = None) -> Round:
        return replace(one, tasks=[task for task in one.tasks if task.place in places][:limit])

    def _needle_round(self, lengths: Sequence[int]) -> Round:
        given = self.formats[0]
        if self.stored or len(self.source.paths) > 1 or given.prompt or given.system:
            raise RequestError("needle makes its own tasks. Leave out other tables, --prompt, --system and --answers.")
        counting = min(self.candidates, key=lambda candidate: isinstance(candidate.model, Endpoint))
        return Round(given, needle_tasks(lengths, counting.token_counter(), given.options))

    def _as_begun(self, formats: Sequence[RowFormat]) -> Sequence[RowFormat]:
        """An evaluation in version 1 of the progress file goes on with its prompts, which did not show the schema."""
        first = formats[0]
        progress_file = journal_path(self.page)
        shows_by_default = first.show_schema is None and first.options.answer_schema is not None and first.guidance
        if self.restart or not (shows_by_default and progress_file.exists()):
            return formats
        with open_journal(progress_file, dry_run=True) as journal:
            if not has_version_1(journal):
                return formats
        notice("As when this evaluation began, the model is not shown the schema. --show-schema would show it.")
        return [replace(given, show_schema=False) for given in formats]

    def _begin(self, journal: Journal, candidate: Candidate) -> None:
        run = key_of(candidate.identity)
        if self.restart:
            journal.forget(run)
            drop_version_1(journal)

    def _label(self, candidate: Candidate, prompt_number: int) -> str:
        return f"{candidate.label}, prompt {prompt_number}" if len(self.formats) > 1 else candidate.label

    def _grade_stored(self, name: str, given: RowFormat, tasks: Sequence[LabelledTask]) -> Result:
        label = Path(name).name if is_file_of_answers(name) else f"column {name}"
        return grade(label, given.prompt, tasks, stored_answers(name, tasks, given), TimeAndCost())

    def _spent(self, candidate: Candidate, answers: Sequence[Answer]) -> TimeAndCost:
        seconds = sum(answer.seconds for answer in answers)
        if not isinstance(candidate.model, Endpoint):
            return TimeAndCost(True, seconds, self.machine.cost(seconds))
        price = candidate.price or self.prices.find(candidate.model.model)
        if not price:
            notice("%s has no known price. Add price=IN/OUT, in dollars per million tokens.", candidate.label)
        prompt_tokens = sum(answer.prompt_tokens for answer in answers)
        completion_tokens = sum(answer.completion_tokens for answer in answers)
        if not (price and prompt_tokens):  # some endpoints report no usage
            return TimeAndCost(False, seconds)
        return TimeAndCost(False, seconds, price.cost(prompt_tokens, completion_tokens))

    def _preview(self, journal: Journal, candidate: Candidate, number: int, one: Round) -> DryRunReport:
        tasks = one.tasks[: self.limit]
        model = candidate.model
        asked = [task.task for task in tasks]
        pending = list(range(len(tasks)))
        if isinstance(model, Endpoint) and not model.named_model:  # finding its name would take a request
            label = model.label
        else:
            self._begin(journal, candidate)
            label = self._label(candidate, number)
            saved, asked = candidate.saved_answers(journal, asked)
            pending = [index for index in pending if saved.of(asked[index]).error]
        preview = DryRunReport(label, kept=len(tasks) - len(pending))
        if isinstance(model, Endpoint):
            preview.rows = len(pending)
            preview.prompt_tokens = None
            preview.prompts = [question_text(asked[index].messages) for index in pending[:NUM_SHOWN]]
        else:
            with load_local(model) as local:
                preview_tasks(local, one.asked(candidate, (asked[index] for index in pending)), preview)
        if not preview.failed:
            preview.answers = [as_text(tasks[index].key.expected) for index in pending[:NUM_SHOWN]]
        return preview


def _named_apart(results: Sequence[Result]) -> list[Result]:
    """Numbers results that have the same name."""
    names = [result.model for result in results]
    return [
        replace(result, model=f"{result.model} ({number})") if names.count(result.model) > 1 else result
        for number, result in enumerate(results, 1)
    ]
