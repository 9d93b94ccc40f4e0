"""Grades a candidate's answers. The records' fields are the keys of the report's JSON."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.evals.graders import MISSING, expected_fields, field_verdicts, given_field, verdict
from qwenlet.evals.matching import OTHER, Confusion, chosen_letter, confusion_matrix, distinct_labels, picked_label
from qwenlet.evals.tasks import LabelledTask
from qwenlet.jobs.prompts.choices import letters_for, right_letter
from qwenlet.jobs.prompts.files import file_label, named_file, parts_in
from qwenlet.jobs.tasks import Answer, AnswerCheck
from qwenlet.tables.rows import as_text

REPORT_VERSION = 1
MAX_QUESTION_CHARACTERS = 1000
Z_95 = 1.959964
SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class GradedAnswer:
    """One answer in the report."""

    task: str  # its place in the table
    verdict: str
    question: str
    expected: str
    answer: str
    finish_reason: str | None
    files: list[str]
    fields: dict[str, bool]  # whether each is right


@dataclass(frozen=True)
class FieldResult:
    """How one field of the expected objects fared."""

    tasks: int
    correct: int
    accuracy: float
    confusion: Confusion | None


@dataclass(frozen=True)
class TimeAndCost:
    """What a candidate's answers took. None means that it is not known."""

    local: bool = False
    seconds: float | None = None
    dollars: float | None = None


@dataclass(frozen=True)
class Result:
    """How one candidate did with one prompt."""

    model: str
    local: bool
    tasks: int
    accuracy: float
    interval: tuple[float, float]
    correct: int
    wrong: int
    abstained: int
    errors: int
    prompt_tokens_per_task: float
    completion_tokens_per_task: float
    reasoning_tokens_per_task: float
    seconds_per_task: float | None
    cost_per_task: float | None
    cost_per_correct: float | None
    cost_per_1000_tasks: float | None
    prompt: str | None
    fields: dict[str, FieldResult]
    confusion: Confusion | None
    failures: list[GradedAnswer]
    answers: list[GradedAnswer]


@dataclass(frozen=True)
class Difference:
    """Whether two results differ by more than chance."""

    first: str
    second: str
    only_first: int  # tasks that it got right and the other did not
    only_second: int
    p_value: float
    significant: bool


@dataclass(frozen=True)
class Report:
    """A whole evaluation."""

    tasks: str  # the names of their files
    date: str
    graders: list[str]
    machine: Json
    prices_date: str
    models: list[Result]
    differences: list[Difference]
    version: int = REPORT_VERSION


def grade(
    label: str, prompt: str | None, tasks: Sequence[LabelledTask], answers: Sequence[Answer], spent: TimeAndCost
) -> Result:
    """Returns the result for these answers to these tasks."""
    graded = list(map(_graded, tasks, answers))
    tally = Counter(entry.verdict for entry in graded)
    count = len(tasks)
    _report_faults(label, tasks, answers, graded)
    return Result(
        model=label,
        local=spent.local,
        tasks=count,
        accuracy=tally["correct"] / count,
        interval=wilson_interval(tally["correct"], count),
        correct=tally["correct"],
        wrong=tally["wrong"],
        abstained=tally["abstained"],
        errors=tally["error"],
        prompt_tokens_per_task=sum(answer.prompt_tokens for answer in answers) / count,
        completion_tokens_per_task=sum(answer.completion_tokens for answer in answers) / count,
        reasoning_tokens_per_task=sum(answer.reasoning_tokens for answer in answers) / count,
        seconds_per_task=_each(spent.seconds, count),
        cost_per_task=_each(spent.dollars, count),
        cost_per_correct=_each(spent.dollars, tally["correct"]),
        cost_per_1000_tasks=_each(spent.dollars, count / 1000),
        prompt=prompt,
        fields=_field_results(tasks, answers, graded),
        confusion=_confusion(tasks, answers, graded),
        failures=[entry for entry in graded if entry.verdict != "correct"],
        answers=graded,
    )


def differences(results: Sequence[Result]) -> list[Difference]:
    """Compares every two results, task by task."""
    found = []
    for first, second in itertools.combinations(results, 2):
        pairs = zip(first.answers, second.answers)
        tally = Counter((one.verdict == "correct", other.verdict == "correct") for one, other in pairs)
        only_first = tally[True, False]
        only_second = tally[False, True]
        p_value = mcnemar_p_value(only_first, only_second)
        found.append(Difference(first.model, second.model, only_first, only_second, p_value, p_value < SIGNIFICANCE))
    return found


def _each(total: float | None, count: float) -> float | None:
    return total / count if total is not None and count else None


def _graded(task: LabelledTask, answer: Answer) -> GradedAnswer:
    messages = task.task.messages
    calls = as_text(answer.tool_calls) if answer.tool_calls else ""
    try:
        fields = field_verdicts(answer, task.key)
        outcome = verdict(answer, task.key)
    except RequestError as error:
        raise RequestError(f"{task.place}: {error} The answers so far are kept.") from error
    return GradedAnswer(
        task=task.place,
        verdict=outcome,
        question=question_text(messages),
        expected=as_text(task.key.expected),
        answer=answer.error or answer.content + calls,
        finish_reason=answer.finish_reason,
        files=[file_label(part) for part in parts_in(messages) if named_file(part)],
        fields=fields,
    )


def question_text(messages: Sequence[Json]) -> str:
    """Returns the last message, with its files' names, shortened in the middle if it is long."""
    content = messages[-1].get("content")
    if isinstance(content, list):
        content = "".join(part["text"] if "text" in part else f"[{file_label(part)}]" for part in content)
    text = as_text(content)
    if len(text) <= MAX_QUESTION_CHARACTERS:
        return text
    half = MAX_QUESTION_CHARACTERS // 2
    return f"{text[:half]} […] {text[-half:]}"


def _field_results(
    tasks: Sequence[LabelledTask], answers: Sequence[Answer], graded: Sequence[GradedAnswer]
) -> dict[str, FieldResult]:
    indexes = defaultdict(list)
    for index, entry in enumerate(graded):
        for name in entry.fields:
            indexes[name].append(index)
    results = {}
    for name, having in indexes.items():
        expected = [expected_fields(tasks[index].key)[name] for index in having]
        given = [given_field(answers[index], name) for index in having]
        right = [graded[index].fields[name] for index in having]
        texts = [None if value is MISSING else as_text(value) for value in given]
        confusion = _label_confusion(expected, texts, right, ())
        results[name] = FieldResult(len(having), sum(right), sum(right) / len(having), confusion)
    return results


def _confusion(
    tasks: Sequence[LabelledTask], answers: Sequence[Answer], graded: Sequence[GradedAnswer]
) -> Confusion | None:
    keys = [task.key for task in tasks]
    if all(key.grader == "choice" for key in keys):
        expected = [str(right_letter(key.expected, key.choices)) for key in keys]
        picked = [chosen_letter(answer.content, key.choices) or OTHER for answer, key in zip(answers, keys)]
        letters = max((letters_for(key.choices) for key in keys), key=len)
        return confusion_matrix(list(zip(expected, picked)), list(letters))
    texts = [None if answer.error else answer.content for answer in answers]
    right = [entry.verdict == "correct" for entry in graded]
    return _label_confusion([key.expected for key in keys], texts, right, keys[0].labels)


def _label_confusion(
    expected: Sequence[object], given: Sequence[str | None], right: Sequence[bool], known: Sequence[str]
) -> Confusion | None:
    """Returns the matrix if the expected values are labels. Its diagonal holds just the correct answers."""
    labels = list(known) or distinct_labels(expected)
    if len(labels) < 2 or not (known or len(labels) < len(expected)):
        return None
    pairs = []
    for value, text, is_right in zip(expected, given, right):
        label = picked_label(as_text(value), labels)
        picked = OTHER if text is None else picked_label(text, labels)
        if is_right or picked == label:
            picked = label if is_right else OTHER
        pairs.append((label, picked))
    return confusion_matrix(pairs, labels)


def _report_faults(
    label: str, tasks: Sequence[LabelledTask], answers: Sequence[Answer], graded: Sequence[GradedAnswer]
) -> None:
    errors = [answer.error for answer in answers if answer.error]
    if errors:
        notice("%s failed on %d tasks. The first: %s", label, len(errors), errors[0])
    if num_cut := sum(answer.is_cut_off for answer in answers):
        notice("%d of %s's answers were cut off. Raise --max-tokens.", num_cut, label)
    check = AnswerCheck(tasks[0].task.options)
    misfits = [reason for answer in answers if not answer.error and (reason := check.why_not(answer))]
    if misfits:
        notice("%d of %s's answers lack the form that was asked for. The first: %s", len(misfits), label, misfits[0])
    num_wordy = 0
    for task, answer, entry in zip(tasks, answers, graded):
        if entry.verdict == "wrong" and task.key.grader == "exact":
            num_wordy += verdict(answer, replace(task.key, grader="contains")) == "correct"
    if num_wordy:
        notice("%d of %s's wrong answers would pass with --grader contains.", num_wordy, label)


def wilson_interval(num_correct: int, count: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval for a share."""
    share = num_correct / count
    middle = share + Z_95**2 / (2 * count)
    reach = Z_95 * math.sqrt(share * (1 - share) / count + (Z_95 / (2 * count)) ** 2)
    scale = 1 + Z_95**2 / count
    return max(0.0, (middle - reach) / scale), min(1.0, (middle + reach) / scale)


def mcnemar_p_value(only_first: int, only_second: int) -> float:
    """Returns the two-sided p-value of McNemar's exact test, from the tasks that only one of two models got right."""
    count = only_first + only_second

    def chance(wins: int) -> float:
        log_ways = math.lgamma(count + 1) - math.lgamma(wins + 1) - math.lgamma(count - wins + 1)
        return math.exp(log_ways - count * math.log(2))

    return min(1.0, 2 * sum(map(chance, range(min(only_first, only_second) + 1))))
