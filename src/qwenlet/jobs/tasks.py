"""A task for a model, its answer, and the contract of whatever answers it.

A row of a job is read as a `Row`, asked as a `Task`, kept as an `Answer`, and written as an `OutputRow`.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from qwenlet.chat.options import Options
from qwenlet.core.json import Json
from qwenlet.core.parallel import in_parallel
from qwenlet.schema.reading import read_schema
from qwenlet.tables.rows import Row
from qwenlet.tables.spelling import Spelling

GREEDY = Options(temperature=0)  # a task's default, so that it gets the same answer every time
UNKNOWN_SPELLING = Spelling(None)


@dataclass(frozen=True)
class ApiRequest:
    """A line of an OpenAI Batch file."""

    route: str
    body: Json


@dataclass(frozen=True)
class Task:
    """Messages to answer, or else a request whose options only fill in what its body leaves out."""

    messages: list[Json]  # up to the reply; in training, a `weight` of 0 makes one of them only context
    options: Options = field(default_factory=Options)
    request: ApiRequest | None = None
    row: Row = field(default_factory=lambda: Row(""))  # that asks it; one with an error cannot be asked
    choices: Sequence[str] = ()  # of a multiple-choice row
    replies: Sequence[Json] = ()  # the assistant's messages that the row's own chat ends with
    attachment: str | None = None  # the one file within its mail or archive that `extract` reads
    key: str = ""  # under which a journal keeps its answer

    @property
    def prompt(self) -> list[Json]:
        """The messages as a model is asked them."""
        return [{name: value for name, value in message.items() if name != "weight"} for message in self.messages]

    @property
    def tools(self) -> list[Json]:
        """The tools that it offers."""
        return [tool for tool in self.options.tools or () if isinstance(tool, dict)]


@dataclass(frozen=True)
class Answer:
    """What a model made of a task. Progress files store these fields by name."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)  # names and arguments
    finish_reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    confidence: float | None = None
    response: Json | None = None  # in OpenAI's shape, for a request
    error: str | None = None
    probabilities: dict[str, float] = field(default_factory=dict)  # of each label, if the task has choices
    notices: list[str] = field(default_factory=list)  # what the model was not given, and values not in its text
    answer_cut: str | None = None
    local: "Answer | None" = None  # the local model's, if the task was escalated
    seconds: float = 0.0  # its share of the clock: tasks run together, so the time since the answer before it
    spelling: Spelling = UNKNOWN_SPELLING  # of the dates and numbers in its task
    problems: list[str] = field(default_factory=list)  # with its values, though the answer itself did not fail

    @property
    def is_cut_off(self) -> bool:
        """Whether it reached the token limit, or was ended for repeating itself."""
        return self.finish_reason == "length" or bool(self.answer_cut)


class Answerer(Protocol):
    """A local model or an endpoint."""

    width: int  # tasks to keep in progress

    def answer(self, task: Task) -> Answer:
        """Answers from any thread. A fault in one task goes into its answer, and one in all is raised."""


Wrapper = Callable[[Answerer], Answerer]


def answer_all(answerer: Answerer, tasks: Iterable[Task]) -> Generator[tuple[Task, Answer], None, None]:
    """Yields each task with its answer, as they finish."""
    yield from in_parallel(answerer.answer, tasks, answerer.width)


def given_options(options: Options) -> Json:
    """Returns the options that were set, as JSON data under the names that users know."""
    names = {field.alias or name: name for name, field in Options.model_fields.items() if options.is_given(name)}
    given = {known: getattr(options, name) for known, name in sorted(names.items())}
    if not isinstance(options.answer_schema, dict | None):  # as Python's callers give it
        given["schema"] = read_schema(options.answer_schema).json
    return given


class AnswerCheck:
    """Checks answers against the schema or the labels in some options."""

    def __init__(self, options: Options) -> None:
        self._schema = None if options.answer_schema is None else read_schema(options.answer_schema)
        self._labels = options.choices

    def why_not(self, answer: Answer) -> str | None:
        """Returns a sentence about what is wrong with an answer's form, or None."""
        if self._labels is not None and answer.content not in self._labels:
            return f"The answer {answer.content!r:.80} is none of the choices."
        if self._schema is None or answer.tool_calls:
            return None
        try:
            self._schema.parse(answer.content)
        except ValueError as error:
            if answer.answer_cut:
                return "The answer kept repeating itself, and was ended. Try a penalty, or a limit in the schema."
            if answer.finish_reason == "length":
                return "The answer stopped at the token limit. Raise --max-tokens."
            return str(error)
        return None
