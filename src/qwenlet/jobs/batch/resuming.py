"""Decides whether a batch job may go on from its progress file, and brings one from release 0.1.0 up to date."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.jobs.answering.checks import AnswerCheck
from qwenlet.jobs.answering.tasks import Answer, given_options
from qwenlet.jobs.batch.edits import Written
from qwenlet.jobs.batch.inputs import TableTasks
from qwenlet.jobs.batch.output import written_record
from qwenlet.jobs.batch.plan import Plan
from qwenlet.jobs.batch.work import Outcome
from qwenlet.jobs.batch.writing import LastOutput, OutputFile
from qwenlet.jobs.journal import Journal, journal_path
from qwenlet.jobs.keys import Repeats, key_of, model_identity, task_key
from qwenlet.jobs.migrations import FLAG_ORDER, version_1_key
from qwenlet.schema import read_schema
from qwenlet.tables.rows import Row, Table

RUN = "batch"
JOB_RUN = "job"
FLAG_NAMES = {"document_mode": "as"}


@dataclass(frozen=True)
class Started:
    """How a job was started."""

    flags: Json  # those that decide its answers
    show_schema: bool
    row_tools: bool


@dataclass(frozen=True)
class _Version1Record:
    values: Json
    answer: Answer
    local: Answer | None


def resume(plan: Plan, journal: Journal, tables: Sequence[Table], of_requests: bool, dry_run: bool) -> Plan:
    """Returns the plan with the prompts that the job began with, or raises if a flag would change its answers."""
    flags = _deciding_flags(plan)
    output = OutputFile(plan.output, journal)
    released = journal.version_1_settings(RUN)
    started = journal.get(JOB_RUN, "", Started)
    if released is not None:
        started = Started(_as_now(released), show_schema=False, row_tools=False)
    if plan.restart or not _has_answers(journal):
        with journal.transaction():
            if not dry_run and (plan.restart or released is not None):
                output.give_up()
            journal.forget(RUN)
            journal.drop_version_1()
            journal.put(JOB_RUN, "", Started(flags, plan.format.shows_schema, plan.format.row_tools))
        return plan
    if not started:
        raise RequestError(
            f"{journal_path(plan.output)} is damaged, and no longer says how its job was started. "
            "Choose another -o, or add --restart to discard the answers so far."
        )
    _refuse_changes(plan, flags, started)
    resumed = replace(plan, format=replace(plan.format, show_schema=started.show_schema, row_tools=started.row_tools))
    notice("Going on from %s.", journal_path(plan.output))
    if plan.format.guidance and not resumed.format.guidance:
        notice("As when this job began, the model is not shown the schema. --restart would show it.")
    if released is not None:
        with journal.transaction():
            written = _upgraded(resumed, journal, released, TableTasks(resumed, tables[0], of_requests))
            output.remember(written, LastOutput(complete=False))
            journal.drop_version_1()
            journal.put(JOB_RUN, "", started)
    return resumed


def _deciding_flags(plan: Plan) -> Json:
    flags: Json = model_identity(plan.settings) | given_options(plan.options)
    flags["prompt"] = plan.format.prompt
    flags["system"] = plan.format.system
    flags["media"] = list(plan.format.media)
    flags["min_confidence"] = plan.min_confidence
    flags["escalate"] = plan.endpoint and [plan.endpoint.label, plan.endpoint.model]
    flags.pop("encoding", None)  # a row that reads differently with it is answered again
    as_stored: Json = json.loads(json.dumps(flags))
    return as_stored


def _as_now(released: Json) -> Json:
    """Returns the flags that release 0.1.0 stored, as they are spelled now."""
    flags = dict(released)
    for name in ("quant", "kv_cache"):
        if name in flags:
            flags[name] = str(flags[name]).lower()
    if "schema" in flags:
        flags["schema"] = read_schema(flags["schema"]).json
    return flags


def _has_answers(journal: Journal) -> bool:
    with closing(journal.records(RUN, Outcome)) as outcomes:
        if any(not outcome.answer.error for outcome in outcomes):
            return True
    with closing(journal.version_1_records(RUN, _Version1Record)) as records:
        return any(not record.answer.error for _, _, record in records)


def _refuse_changes(plan: Plan, flags: Json, started: Started) -> None:
    changed = [name for name in flags | started.flags if flags.get(name) != started.flags.get(name)]
    has_form = plan.options.answer_schema is not None or plan.options.choices is not None
    if has_form and plan.format.show_schema not in (None, started.show_schema):
        changed.append("show_schema")
    if changed:
        listed = ", ".join(sorted(f"--{FLAG_NAMES.get(name, name).replace('_', '-')}" for name in changed))
        raise RequestError(
            f"{plan.output} was started with a different {listed}. Change that back to go on, "
            "choose another -o, or add --restart to discard the answers so far."
        )


def _upgraded(plan: Plan, journal: Journal, released: Json, maker: TableTasks) -> Iterator[Written]:
    """Stores each old answer under its task's content, and yields the records that the old output had.

    An old key hashes the prompt and its files' times, so an answer is taken over only if it answers the same prompt.
    """
    of_requests = maker.reader is None
    options = {name: released[name] for name in FLAG_ORDER if name in released}
    if plan.min_confidence is not None and not of_requests:
        options["logprobs"] = 0
    check = AnswerCheck(plan.options)
    repeats = Repeats()
    for position, old_key, record in journal.version_1_records(RUN, _Version1Record):
        outcome = Outcome(record.answer, record.local)
        try:
            task = maker.task(Row("", record.values))
        except RequestError as error:
            key = repeats.numbered(key_of([record.values, str(error)]))
        else:
            key = repeats.numbered(task_key(task))
            if version_1_key(task, options, [record.values]) == old_key and not check.why_not(record.answer):
                journal.put(RUN, key, outcome)
        yield written_record(plan, position + 1, key, record.values, outcome, of_requests)
