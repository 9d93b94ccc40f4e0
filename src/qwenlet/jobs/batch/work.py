"""A row on its way through a batch job."""

from dataclasses import dataclass

from qwenlet.core.json import Json
from qwenlet.jobs.answering.tasks import Answer, Task


@dataclass(frozen=True)
class Work:
    """A row of the input, with its task or with why it has none."""

    key: str  # the same for the same task, wherever it stands in the input
    place: str
    values: Json  # the cells that go into the output
    task: Task
    error: str | None = None


@dataclass(frozen=True)
class Outcome:
    """What the journal keeps for a row."""

    answer: Answer
    local: Answer | None = None  # if the row was escalated
