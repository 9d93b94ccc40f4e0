"""What a batch job is asked to do, and whether it may go on from its progress file."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.hub.locate import locate
from qwenlet.jobs.answering.cluster import Cluster
from qwenlet.jobs.answering.endpoint import Endpoint
from qwenlet.jobs.batch.inputs import Splitting
from qwenlet.jobs.journal import Journal, journal_path
from qwenlet.jobs.keys import model_identity
from qwenlet.jobs.migrations import version_1_batch_flags
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.tasks import Answer, given_options
from qwenlet.runtime.settings import Settings
from qwenlet.tables.read import TableSource
from qwenlet.tables.rows import Table

ANSWERS_RUN = "batch"
JOB_RUN = "job"
FLAG_NAMES = {"document_mode": "as"}


@dataclass(frozen=True)
class JobStart:
    """How a job was started."""

    flags: Json  # those that decide its answers
    show_schema: bool
    row_tools: bool


@dataclass(frozen=True)
class BatchPlan:
    """The arguments of `qwenlet batch` or `extract`. docs/batch.md explains them."""

    source: TableSource | Table
    output: Path
    format: RowFormat
    settings: Settings
    splitting: Splitting | None = None
    limit: int | None = None
    restart: bool = False
    endpoint: Endpoint | None = None  # to escalate to
    min_confidence: float | None = None
    cluster: Cluster | None = None
    rules: Sequence[str] = ()  # that `extract` checks

    @property
    def options(self) -> Options:
        """The options of every row's reply."""
        return self.format.options

    def start(self) -> JobStart:
        """Returns what the journal keeps of this plan."""
        flags: Json = model_identity(self.settings) | given_options(self.options)
        flags["prompt"] = self.format.prompt
        flags["system"] = self.format.system
        flags["media"] = list(self.format.media)
        flags["min_confidence"] = self.min_confidence
        flags["escalate"] = self.endpoint and [self.endpoint.label, self.endpoint.model]
        flags.pop("encoding", None)  # a row that reads differently with it is answered again
        return JobStart(json.loads(json.dumps(flags)), self.format.shows_schema, self.format.row_tools)

    def earlier_start(self, journal: Journal) -> JobStart | None:
        """Returns how the job was started, if it has answers to go on from."""
        if self.restart:
            return None
        if flags := version_1_batch_flags(journal):
            return JobStart(flags, show_schema=False, row_tools=False)
        with closing(journal.records(ANSWERS_RUN, Answer)) as answers:
            if all(answer.error for answer in answers):
                return None
        started = journal.get(JOB_RUN, "", JobStart)
        if not started:
            raise RequestError(
                f"{journal_path(self.output)} is damaged, and no longer says how its job was started. "
                "Choose another -o, or add --restart to discard the answers so far."
            )
        return started

    def resumed(self, started: JobStart) -> "BatchPlan":
        """Returns the plan with the prompts that the job began with, or raises if a flag would change its answers."""
        flags = self.start().flags
        changed = [name for name in flags | started.flags if flags.get(name) != started.flags.get(name)]
        if "quant" in changed and locate(self.settings.model, self.settings.quant, self.settings.source).is_file():
            changed.remove("quant")  # a GGUF file's content says all
        has_form = self.options.answer_schema is not None or self.options.choices is not None
        if has_form and self.format.show_schema not in (None, started.show_schema):
            changed.append("show_schema")
        if changed:
            listed = ", ".join(sorted(f"--{FLAG_NAMES.get(name, name).replace('_', '-')}" for name in changed))
            raise RequestError(
                f"{self.output} was started with a different {listed}. Change that back to go on, "
                "choose another -o, or add --restart to discard the answers so far."
            )
        given = replace(self.format, show_schema=started.show_schema, row_tools=started.row_tools)
        notice("Going on from %s.", journal_path(self.output))
        if self.format.guidance and not given.guidance:
            notice("As when this job began, the model is not shown the schema. --restart would show it.")
        return replace(self, format=given)
