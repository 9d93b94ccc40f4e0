"""Everything that opens the progress files of earlier releases.

Version 1 has the tables `rows` and `settings`. Its keys hash dicts, so the order of every name here matters. They
also hash a file's time and not its content, so its answers are taken over one by one, once their tasks are known.
"""

import hashlib
import json
import posixpath
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qwenlet.core.json import Json
from qwenlet.documents.pages import Page, ReadOptions
from qwenlet.jobs.keys import DECIDING_SETTINGS, checksum, key_of
from qwenlet.jobs.prompts.files import files_in
from qwenlet.jobs.tasks import Answer, Task, given_options
from qwenlet.schema.reading import read_schema

if TYPE_CHECKING:
    from qwenlet.jobs.journal import Journal, SavedAnswers

FLAG_ORDER = (
    *("think", "think_budget", "image_tokens", "video_tokens", "video_fps", "max_tokens", "temperature", "top_k"),
    *("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed", "stop", "schema"),
)
OCR_HEADER = b'{"version": 1, "identity": '


def upgrade_from_version_2(database: sqlite3.Connection) -> None:
    """Unwraps each answer, and says which file each row of an output is about. A damaged record stays as it is."""
    query = "SELECT rowid, run, value, checksum FROM records WHERE typeof(value) = 'text' AND rowid > ? LIMIT 1000"
    last = 0
    while rows := database.execute(query, [last]).fetchall():
        for last, run, value, stored_checksum in rows:
            if checksum(value) == stored_checksum:
                upgraded = json.dumps(_in_version_3(run, json.loads(value)))
                update = "UPDATE records SET value = ?, checksum = ? WHERE rowid = ?"
                database.execute(update, [upgraded, checksum(upgraded), last])


def _in_version_3(run: str, record: Json) -> Json:
    if "answer" in record:
        answer: Json = record.pop("answer")
        return answer | record
    if run == "written" and set(record["inputs"]) <= {"file", "files_folder", "source", "page"}:
        cells = record["record"]
        if isinstance(name := cells.get("file"), str):
            name = name.removesuffix(f"#{cells.get('page')}")
            record["file"] = {"path": posixpath.normpath(posixpath.join(cells.get("files_folder") or "", name))}
    return record


@dataclass(frozen=True)
class _Version1Record:
    answer: Answer
    local: Answer | None = None
    seconds: float = 0.0
    values: Json | None = None


def has_version_1(journal: "Journal") -> bool:
    """Whether the journal still has the tables of version 1."""
    return bool(journal.database.execute("SELECT 1 FROM sqlite_master WHERE name = 'rows'").fetchone())


def drop_version_1(journal: "Journal") -> None:
    """Deletes those tables."""
    journal.database.execute("DROP TABLE IF EXISTS rows")
    journal.database.execute("DROP TABLE IF EXISTS settings")


def _version_1_rows(journal: "Journal", run: str) -> list[tuple[str, str]]:
    query = "SELECT key, value FROM rows WHERE run = ? AND typeof(position) = 'integer' ORDER BY position"
    return journal.database.execute(query, [run]).fetchall() if has_version_1(journal) else []


def _version_1_answers(journal: "Journal", run: str) -> Iterator[tuple[str, Answer, Json]]:
    """Yields each answer between its key and its row's cells."""
    for key, value in _version_1_rows(journal, run):
        if record := journal.parsed(value, _Version1Record):
            yield key, replace(record.answer, local=record.local, seconds=record.seconds), record.values or {}


def _version_1_key(task: Task, options: Json, more: Sequence[object] = ()) -> str | None:
    """Returns the key of a task that had these options, or None if one of its files is gone."""
    fields: Json
    if task.request:
        fields = {"messages": [], "options": task.request.body, "route": task.request.route, "defaults": options}
    else:
        fields = {"messages": task.prompt, "options": options, "route": None, "defaults": {}}
    try:
        statuses = [path.stat() for path in files_in(task.messages)]
    except OSError:
        return None
    return key_of([fields, more, [(status.st_size, status.st_mtime_ns) for status in statuses]])


def _version_1_settings(journal: "Journal") -> Json | None:
    query = "SELECT value FROM settings WHERE run = 'batch'"
    found = journal.database.execute(query).fetchone() if has_version_1(journal) else None
    return journal.parsed(found[0], dict[str, Any]) if found else None


def version_1_batch_flags(journal: "Journal") -> Json | None:
    """Returns the flags of a batch job that has answers in version 1, as they are spelled now."""
    flags = _version_1_settings(journal)
    if flags is None or all(answer.error for _, answer, _ in _version_1_answers(journal, "batch")):
        return None
    for name in ("quant", "kv_cache"):
        if name in flags:
            flags[name] = str(flags[name]).lower()
    if "schema" in flags:
        flags["schema"] = read_schema(flags["schema"]).json
    return flags


def version_1_batch(journal: "Journal", task_for: Callable[[Json], Task]) -> Iterator[tuple[Task, Answer, bool]]:
    """Yields the task for each stored row's cells, its answer, and whether that still answers the same prompt."""
    settings = _version_1_settings(journal) or {}
    options = {name: settings[name] for name in FLAG_ORDER if name in settings}
    for key, answer, values in _version_1_answers(journal, "batch"):
        task = task_for(values)
        asked = options | {"logprobs": 0} if task.options.logprobs is not None else options
        yield task, answer, _version_1_key(task, asked, [values]) == key


def version_1_eval_run(identity: object, flagged: frozenset[str], own: Mapping[str, str], own_options: Json) -> str:
    """Returns the run of a model in an evaluation, given the settings that flags gave and those after its name."""
    if isinstance(identity, dict):
        order = ["model", *(name for name in DECIDING_SETTINGS if name in flagged)]
        order += ["quant", "adapter", "kv_cache", "mmproj", "exact_vision"]  # no run of that version has the last
        as_written = {name: own[name] for name in ("quant", "kv_cache", "mmproj") if name in own}
        identity = {name: identity[name] for name in order if name in identity} | as_written
    return key_of([identity, own_options])


def take_over_eval(
    journal: "Journal", saved: "SavedAnswers", run: str, tasks: Iterable[tuple[Task, Task]], own_options: Json
) -> None:
    """Saves the answers that version 1 has for one model. Each task comes as it was read, and as that model gets it."""
    old = {key: answer for key, answer, _ in _version_1_answers(journal, run)}
    for task, asked in tasks if old else ():
        given = given_options(task.options)
        in_order = {name: given[name] for name in FLAG_ORDER if name in given} | given
        answer = old.get(_version_1_key(task, {"temperature": 0} | in_order | own_options) or "")
        if answer and saved.of(asked).error:
            saved.save(asked, answer)


def take_over_teacher(journal: "Journal", saved: "SavedAnswers", identity: object) -> None:
    """Saves the answers that version 1 has for a teacher's pending tasks."""
    old = dict(_version_1_rows(journal, "answers"))
    for task in list(saved.pending()) if old else ():
        given = task.options
        options: Json = {"temperature": 0, "max_tokens": given.max_tokens, "image_tokens": given.image_tokens}
        if given.think is not None:
            options["think"] = given.think
        value = old.get(_version_1_key(task, options | {"tools": given.tools}, [identity]) or "")
        if value and (answer := journal.parsed(value, Answer)):
            saved.save(task, answer)


def version_1_ocr(
    path: Path, file: object, reading: ReadOptions, model: object, max_tokens: int | None
) -> tuple[list[Page], bool] | None:
    """Reads the JSON Lines that `read --ocr` kept. Returns the pages that still hold, and whether they were written."""
    try:
        with path.open("rb") as stored:
            if stored.read(len(OCR_HEADER)) != OCR_HEADER:
                return None
    except OSError:
        return None
    names = ("name", "pages", "mode", "encoding", "pixels", "depth")
    options = ", ".join(f"{name}={getattr(reading, name)!r}" for name in names)
    identity = hashlib.sha256(f"({file!r}, Reading({options}), {model!r}, {max_tokens!r})".encode()).hexdigest()
    header, *lines = path.read_text(encoding="utf-8", errors="replace").split("\n")
    pages: list[Page] = []
    if identity not in header:
        return pages, False
    with suppress(ValueError, TypeError):  # up to a line that a kill cut short
        for line in lines:
            pages.append(Page(**json.loads(line)))
    return pages, '"done"' in lines
