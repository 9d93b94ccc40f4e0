"""A row that is waiting for its answer."""

from dataclasses import dataclass

from qwenlet.answering.tasks import Task
from qwenlet.core.json import Json


@dataclass
class Work:
    position: int
    key: str
    values: Json
    task: Task
