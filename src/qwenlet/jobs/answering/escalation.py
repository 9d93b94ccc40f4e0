"""Checks each local answer, and asks an endpoint if it failed or is doubtful."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from qwenlet.chat.options import Options
from qwenlet.core.parallel import in_parallel
from qwenlet.jobs.tasks import Answer, AnswerCheck, Task, given_options

if TYPE_CHECKING:
    from qwenlet.jobs.answering.endpoint import Endpoint

LOCAL_OPTIONS = ("think", "think_budget", "logprobs")  # a stronger model is left to reason as it likes


@dataclass(frozen=True)
class Escalation:
    """What makes an answer doubtful, and whom to ask then. Without an endpoint, answers are only checked."""

    check: AnswerCheck
    endpoint: "Endpoint | None"
    min_confidence: float | None

    def settled(self, answered: Iterator[tuple[Task, Answer]]) -> Iterator[tuple[Task, Answer]]:
        """Yields each task with its final answer."""
        if not self.endpoint:
            return ((task, self._settle(task, answer)) for task, answer in answered)
        done = in_parallel(lambda pair: self._settle(*pair), answered, self.endpoint.width)
        return ((task, answer) for (task, _), answer in done)

    def _settle(self, task: Task, local: Answer) -> Answer:
        if local.error and local.finish_reason is None:  # a task that could not be asked at all is never sent away
            return local
        local = replace(local, error=local.error or self.check.why_not(local))
        if not (self.endpoint and self._is_doubtful(task, local)):
            return local
        second = self.endpoint.answer(_for_endpoint(task, local))
        if second.error:
            return replace(local, error=f"Escalating failed, so this is the local answer. {second.error}", local=local)
        return replace(second, error=self.check.why_not(second), confidence=local.confidence, local=local)

    def _is_doubtful(self, task: Task, local: Answer) -> bool:
        if local.error:
            return True
        if task.request and local.finish_reason == "length" and "response_format" in task.request.body:
            return True
        return local.confidence is not None and local.confidence < (self.min_confidence or 0)


def _for_endpoint(task: Task, local: Answer) -> Task:
    dropped = [*LOCAL_OPTIONS, "max_tokens"] if local.finish_reason == "length" else LOCAL_OPTIONS
    if task.request:
        body = {name: value for name, value in task.request.body.items() if name not in dropped}
        return replace(task, request=replace(task.request, body=body))
    options = {name: value for name, value in given_options(task.options).items() if name not in dropped}
    return replace(task, options=Options.of(options))
