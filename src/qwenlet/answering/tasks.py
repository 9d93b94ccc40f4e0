"""A task for a model, its answer, and the contract of whatever answers it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Protocol

from qwenlet.answering.journal import key_of
from qwenlet.core.json import Json
from qwenlet.tables.prompts import files_in


@dataclass
class Task:
    messages: list[Json]
    options: Json = field(default_factory=dict)  # of `Model.chat`
    route: str | None = None  # for a line of an OpenAI Batch file, whose body is then in `options`
    defaults: Json = field(default_factory=dict)  # for what that body leaves out


@dataclass
class Answer:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)  # names and arguments
    finish_reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    confidence: float | None = None
    response: Json | None = None  # in OpenAI's shape, for a task with a route
    error: str | None = None


class Answerer(Protocol):
    width: int  # tasks to keep in progress

    def answer(self, task: Task) -> Answer:
        """Safe from many threads. A fault in one task goes into its answer, and one in all is raised."""

    def close(self) -> None: ...


def task_key(task: Task, *more: object) -> str:
    """Changes with the task and with the files that it names."""
    return key_of([asdict(task), more, [(s.st_size, s.st_mtime_ns) for s in map(Path.stat, files_in(task.messages))]])
