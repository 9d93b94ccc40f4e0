"""Checks a row's local answer, and asks an endpoint if it failed or is doubtful."""

from dataclasses import replace

from qwenlet.chat.options import Options
from qwenlet.jobs.answering.checks import AnswerCheck
from qwenlet.jobs.answering.tasks import Answer, Task, given_options
from qwenlet.jobs.batch.plan import Plan
from qwenlet.jobs.batch.work import Outcome

LOCAL_OPTIONS = ("think", "think_budget", "logprobs")  # a stronger model is left to reason as it likes


def settle(plan: Plan, check: AnswerCheck, task: Task, local: Answer) -> Outcome:
    """Returns a row's outcome. A row that could not be asked at all is never sent away."""
    if local.error and local.finish_reason is None:
        return Outcome(local)
    local = replace(local, error=local.error or check.why_not(local))
    if not (plan.endpoint and _is_doubtful(plan, task, local)):
        return Outcome(local)
    second = plan.endpoint.answer(_for_endpoint(task, local))
    if second.error:
        return Outcome(replace(local, error=f"Escalating failed, so this is the local answer. {second.error}"), local)
    return Outcome(replace(second, error=check.why_not(second), confidence=local.confidence), local)


def _is_doubtful(plan: Plan, task: Task, local: Answer) -> bool:
    if local.error:
        return True
    if task.request and local.finish_reason == "length" and "response_format" in task.request.body:
        return True
    return local.confidence is not None and local.confidence < (plan.min_confidence or 0)


def _for_endpoint(task: Task, local: Answer) -> Task:
    dropped = [*LOCAL_OPTIONS, "max_tokens"] if local.finish_reason == "length" else LOCAL_OPTIONS
    if task.request:
        body = {name: value for name, value in task.request.body.items() if name not in dropped}
        return replace(task, request=replace(task.request, body=body))
    options = {name: value for name, value in given_options(task.options).items() if name not in dropped}
    return replace(task, options=Options.of(options))
