"""The job behind `qwenlet batch`."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from qwenlet.answering.endpoint import Endpoint
from qwenlet.answering.journal import Journal, journal_path, open_journal
from qwenlet.answering.local import Local, identity
from qwenlet.answering.tasks import Answer, Task, task_key
from qwenlet.batch.work import Work
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.parallel import in_parallel
from qwenlet.core.report import notice, progress
from qwenlet.media.sources import MediaAccess
from qwenlet.tables.prompts import RowPrompt, columns_in
from qwenlet.tables.read import Row, Table, open_table
from qwenlet.tables.write import check_output, write_records

RUN = "batch"
COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens")


def schema_check(schema: Any) -> Callable[[Answer], str | None]:
    """A function that says what is wrong with an answer."""
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(schema if isinstance(schema, dict) else {})
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise RequestError(f"The schema is not valid at {error.json_path}: {error.message:.200}.") from error
    validator = kind(schema, registry=referencing.Registry())  # with its own registry it fetches nothing

    def check(answer: Answer) -> str | None:
        try:
            misfit = next(validator.iter_errors(json.loads(answer.content)), None)
        except (ValueError, RecursionError):
            cut = answer.finish_reason == "length"
            return "The answer stopped at the token limit. Raise --max-tokens." if cut else "The answer is not JSON."
        return misfit and f"The answer does not fit the schema at {misfit.json_path}: {misfit.message:.200}."

    return check


@dataclass
class Batch:
    input: Path
    output: Path
    prompt: str | None
    system: str | None
    settings: Json  # of `load`
    options: Json = field(default_factory=dict)  # of `Model.chat`
    media: Sequence[str] = ()
    limit: int | None = None
    restart: bool = False
    endpoint: Endpoint | None = None
    min_confidence: float | None = None
    ray_address: str | None = None
    ray_workers: int | None = None

    def run(self) -> Counter[str]:
        """Returns how many rows there were, failed and were escalated, and their tokens."""
        check_output(self.output)
        progress_file = journal_path(self.output)
        if self.output.resolve() == self.input.resolve():
            raise RequestError("The output would replace the input. Choose another -o.")
        if self.output.exists() and not (progress_file.exists() or self.restart):
            raise RequestError(f"{self.output} exists. Choose another -o, or add --restart to replace it.")
        own = str(self.output.resolve())
        likely = [*columns_in(self.prompt or ""), *self.media]
        table = open_table(self.input, likely, skip=lambda path: str(path.resolve()).startswith(own))
        make_task, schema = self._task_maker(table), self.options.get("schema")
        check = (lambda _: None) if schema is None else schema_check(schema)
        count = sum(1 for _ in itertools.islice(table.rows(), self.limit))
        with open_journal(progress_file) as journal:
            self._notice_changes(journal)
            with progress(f"Answering {count:,} rows", count, counted=True) as show:
                num_done = 0

                def save(work: Work, answer: Answer, local: Answer | None = None) -> None:
                    nonlocal num_done
                    record = {"values": work.values, "answer": asdict(answer), "local": local and asdict(local)}
                    journal.put(RUN, work.position, work.key, record)
                    show(num_done := num_done + 1)

                def pending() -> Iterator[Work]:
                    nonlocal num_done
                    for position, row in enumerate(itertools.islice(table.rows(), count)):
                        task, error = self._task(make_task, row)
                        work = Work(position, task_key(task, row.values), row.values, task)
                        if error:
                            save(work, Answer(error=error))
                        elif (found := journal.get(RUN, position, work.key)) and not found["answer"]["error"]:
                            show(num_done := num_done + 1)
                        else:
                            yield work

                for work, answer, local in self._answers(pending(), check, table):
                    save(work, answer, local)
            write_records(self.output, lambda: map(self._flat, itertools.count(1), journal.records(RUN, count)))
            return self._totals(journal.records(RUN, count))

    def _task_maker(self, table: Table) -> Callable[[Row], Task]:
        if self.prompt is not None:
            prompt = RowPrompt.of(self.prompt, self.system, table, self.media)
            options = self.options | ({} if self.min_confidence is None else {"logprobs": 0})
            return lambda row: Task(prompt.messages(row), options)
        if not any(row.has("custom_id") and row.has("body") for row in table.first_rows()):
            raise RequestError('There is no --prompt. Give one, as in --prompt "Summarize: {text}".')
        if self.system or self.media:
            raise RequestError(
                "The lines of an OpenAI Batch file carry their messages. Leave out --system and --media."
            )

        def from_request(row: Row) -> Task:
            if not isinstance(body := row.get("body"), dict):
                raise RequestError("It has no body. Give it the request as an object.")
            scored = {"logprobs": True} if self.min_confidence is not None and "messages" in body else {}
            return Task([], body | scored, str(row.get("url") or "/v1/chat/completions"), self.options)

        return from_request

    @staticmethod
    def _task(make: Callable[[Row], Task], row: Row) -> tuple[Task, str | None]:
        try:
            if not row.error:
                return make(row), None
        except RequestError as error:
            row.error = str(error)
        return Task([]), f"{row.place.capitalize()}: {row.error}"

    def _notice_changes(self, journal: Journal) -> None:
        now = identity(self.settings) | self.options | {"prompt": self.prompt, "system": self.system}
        now |= {"media": self.media, "min_confidence": self.min_confidence}
        now |= {"escalate": self.endpoint and [self.endpoint.label, self.endpoint.model]}
        now, before = json.loads(json.dumps(now)), journal.settings(RUN)
        if before is None or self.restart or not any(not r["answer"]["error"] for r in journal.records(RUN, 1 << 62)):
            return journal.begin(RUN, now)
        if changed := sorted(
            f"--{name.replace('_', '-')}" for name in now | before if now.get(name) != before.get(name)
        ):
            raise RequestError(
                f"{self.output} was started with a different {', '.join(changed)}. Change that back to go on, "
                "choose another -o, or add --restart to discard the answers so far."
            )
        notice("Going on from %s.", journal_path(self.output))

    def _answers(
        self, pending: Iterator[Work], check: Callable[[Answer], str | None], table: Table
    ) -> Iterator[tuple[Work, Answer, Answer | None]]:
        """Each row's answer, and the local one if that was replaced. No model loads unless a row needs it."""
        if not (first := next(pending, None)):
            return
        pending = itertools.chain([first], pending)
        fix = "Put the data inline, or beside the file."
        access = MediaAccess([table.folder], fix=fix) if self.prompt is None else None
        with ExitStack() as stack:
            if self.ray_address:
                from qwenlet.batch.cluster import answer_on_ray

                on_ray = answer_on_ray(pending, self.settings, access, self.ray_address, self.ray_workers)
                answers: Iterator[tuple[Work, Answer]] = stack.enter_context(closing(on_ray))
            else:
                local = stack.enter_context(closing(Local(self.settings, access)))
                local.check(self.options)
                answers = in_parallel(lambda work: local.answer(work.task), pending, local.width)

            def settle(pair: tuple[Work, Answer]) -> tuple[Work, Answer, Answer | None]:
                work, answer = pair
                if answer.error:
                    return work, answer, None
                answer.error = check(answer)
                doubtful = answer.confidence is not None and answer.confidence < (self.min_confidence or 0)
                cut = work.task.route and answer.finish_reason == "length" and "response_format" in work.task.options
                if not (self.endpoint and (answer.error or doubtful or cut)):
                    return work, answer, None
                options = {k: v for k, v in work.task.options.items() if k not in ("think", "logprobs")}
                if answer.finish_reason == "length":
                    options.pop("max_tokens", None)
                second = self.endpoint.answer(replace(work.task, options=options))
                if second.error:
                    return (
                        work,
                        replace(answer, error=f"Escalating failed, so this is the local answer. {second.error}"),
                        answer,
                    )
                return work, replace(second, error=check(second), confidence=answer.confidence), answer

            if self.endpoint:
                yield from (settled for _, settled in in_parallel(settle, answers, self.endpoint.width))
            else:
                yield from map(settle, answers)

    def _flat(self, number: int, record: Json) -> Json:
        values, answer = record["values"], Answer(**record["answer"])
        marks: Json = {} if self.min_confidence is None else {"confidence": answer.confidence}
        marks |= {"escalated": bool(record["local"])} if self.endpoint else {}
        if self.prompt is None and self.output.suffix.lower() == ".jsonl":  # OpenAI's shape
            response = {"status_code": 200, "request_id": f"req_{number}", "body": answer.response}
            error = answer.error and {"code": "invalid_request_error", "message": answer.error}
            line = {"id": f"batch_req_{number}", "custom_id": values.get("custom_id")}
            return line | {"response": None if error else response, "error": error} | marks
        if self.prompt is None:
            values = {"custom_id": values.get("custom_id")}
        ours = marks | {"finish_reason": answer.finish_reason} | {name: getattr(answer, name) for name in COUNTS}
        ours["error"] = answer.error
        schema, fields = self.options.get("schema"), {}
        parsed = json.loads(answer.content) if schema is not None and not answer.error else None
        if isinstance(schema, dict):
            fields = dict.fromkeys(schema.get("properties", ())) | (parsed if isinstance(parsed, dict) else {})
        fields = {f"answer_{name}" if name in ours or name == "row" else name: v for name, v in fields.items()}
        fields.setdefault("answer", answer.content)
        taken = {"row", *fields, *ours}
        return {"row": number} | {f"input_{n}" if n in taken else n: v for n, v in values.items()} | fields | ours

    def _totals(self, records: Iterable[Json]) -> Counter[str]:
        totals = Counter(dict.fromkeys(("rows", "failed", "escalated", *COUNTS), 0))
        for record in records:
            if (error := record["answer"]["error"]) and totals["failed"] < 3:
                notice("Row %d failed. %s", totals["rows"] + 1, error)
            totals.update(rows=1, failed=bool(error), escalated=bool(record["local"]))
            totals.update({name: record["answer"][name] for name in COUNTS})
        return totals
