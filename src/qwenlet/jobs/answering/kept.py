"""Answers a list of tasks, asking only for those that a journal does not hold yet."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from qwenlet.core.parallel import in_parallel
from qwenlet.core.report import progress
from qwenlet.jobs.answering.tasks import Answer, Answerer, Task
from qwenlet.jobs.journal import Journal
from qwenlet.jobs.keys import Repeats, task_key


@dataclass(frozen=True)
class TimedAnswer:
    """An answer with its share of the clock. Tasks run together, so that is the time since the answer before it."""

    answer: Answer
    seconds: float = 0.0


class KeptAnswers:
    """One model's answers to some tasks."""

    def __init__(self, journal: Journal, run: str, tasks: Sequence[Task]) -> None:
        """`run` names the model."""
        repeats = Repeats()
        self._journal = journal
        self._run = run
        self._tasks = tasks
        self._keys = [repeats.numbered(task_key(task)) for task in tasks]
        self._answers = [journal.get(run, key, TimedAnswer) for key in self._keys]

    @property
    def pending(self) -> list[int]:
        """The indexes of the tasks that have no answer, or one that failed."""
        return [index for index, kept in enumerate(self._answers) if not kept or kept.answer.error]

    def keep(self, index: int, answer: TimedAnswer) -> None:
        """Stores a task's answer."""
        self._answers[index] = answer
        self._journal.put(self._run, self._keys[index], answer)

    def complete(self, open_answerer: Callable[[], AbstractContextManager[Answerer]], label: str) -> list[TimedAnswer]:
        """Returns every answer. The answerer is opened only if one is missing."""
        pending = self.pending
        if pending:
            with open_answerer() as answerer, progress(f"Asking {label}", len(pending), counted=True) as show:
                last = time.perf_counter()
                done = in_parallel(lambda index: answerer.answer(self._tasks[index]), pending, answerer.width)
                for num_done, (index, answer) in enumerate(done, 1):
                    now = time.perf_counter()
                    self.keep(index, TimedAnswer(answer, now - last))
                    last = now
                    show(num_done)
        return [answer for answer in self._answers if answer]
