"""A task for a model, its answer, and the contract of whatever answers it."""

from dataclasses import dataclass, field
from typing import Protocol

from qwenlet.chat.options import Options
from qwenlet.core.json import Json
from qwenlet.jobs.prompts.questions import Question

GREEDY = Options(temperature=0)  # a task's default, so that it gets the same answer every time


@dataclass(frozen=True)
class ApiRequest:
    """A line of an OpenAI Batch file."""

    route: str
    body: Json


@dataclass(frozen=True)
class Task:
    """Messages to answer, or else a request whose options only fill in what its body leaves out."""

    messages: list[Json]
    options: Options = field(default_factory=Options)
    request: ApiRequest | None = None

    @classmethod
    def of(cls, question: Question, options: Options) -> "Task":
        """Returns the task that asks a row's question."""
        messages = [{key: value for key, value in message.items() if key != "weight"} for message in question.messages]
        if question.tools:
            options = options.model_copy(update={"tools": question.tools})
        return cls(messages, options)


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
    notices: list[str] = field(default_factory=list)  # about what the model was not given of an attachment
    answer_cut: str | None = None


class Answerer(Protocol):
    """A local model or an endpoint."""

    width: int  # tasks to keep in progress

    def answer(self, task: Task) -> Answer:
        """Answers from any thread. A fault in one task goes into its answer, and one in all is raised."""

    def close(self) -> None:
        """Frees the model or the connections."""


def given_options(options: Options) -> Json:
    """Returns the options that were set, as JSON data under the names that users know."""
    names = {field.alias or name: name for name, field in Options.model_fields.items() if options.is_given(name)}
    return {known: getattr(options, name) for known, name in sorted(names.items())}
