"""Names a task, and a model, by what decides the answer."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from qwenlet.checkpoint.adapter import open_adapter
from qwenlet.core.json import Json
from qwenlet.core.writer import file_digest
from qwenlet.hub.locate import locate, open_checkpoint
from qwenlet.jobs.prompts.files import named_file
from qwenlet.jobs.tasks import Task, given_options
from qwenlet.runtime.settings import Settings

DECIDING_SETTINGS = ("quant", "context", "kv_cache", "source", "file_template", "adapter", "mmproj")


def key_of(value: Any) -> str:
    """Returns a hash of JSON data."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, default=str).encode())


def checksum(value: str) -> str:
    """Returns what a journal stores beside a record's JSON."""
    return xxhash.xxh3_64_hexdigest(value.encode())


class KeyCounter:
    """Tells equal keys apart by numbering them, since a row that is repeated is sampled again."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._seen = Counter[str]()
        self._taken = set(taken)

    def numbered(self, key: str) -> str:
        """Returns a key with the next number that is not taken."""
        while True:
            self._seen[key] += 1
            if (numbered := f"{key}-{self._seen[key]}") not in self._taken:
                return numbered


def with_keys(tasks: Iterable[Task]) -> list[Task]:
    """Returns the tasks, each with its key."""
    counter = KeyCounter()
    return [replace(task, key=counter.numbered(task_key(task))) for task in tasks]


def task_key(task: Task) -> str:
    """Returns a hash of a task and of its files' contents, which stays the same when they are moved or touched."""
    if task.row.error:
        return key_of([task.row.values, task.row.error])
    messages = []
    for message in task.prompt:
        content = message.get("content")
        if isinstance(content, list):
            message = message | {"content": list(map(_by_content, content))}
        messages.append(message)
    request = task.request and [task.request.route, task.request.body]
    inner = [] if task.attachment is None else [task.attachment]
    return key_of([messages, given_options(task.options), request, *inner])


def _by_content(part: Any) -> Any:
    path = named_file(part)
    digest = content_digest(path) if path else None
    if not (path and digest):
        return part
    return part | {part["type"]: digest + path.suffix.lower()}


def content_digest(path: Path) -> str | None:
    """Returns a hash of a file's bytes, or None if it cannot be read. Answering then says what is wrong with it."""
    try:
        status = path.stat()
        return _digest(path, status.st_size, status.st_mtime_ns + status.st_ctime_ns)
    except OSError:
        return None


@lru_cache(1 << 16)
def _digest(path: Path, size_bytes: int, changed_ns: int) -> str:
    """Remembered, since each page of a file may be a row, and a job that watches a folder runs again and again."""
    return file_digest(path)


def model_identity(settings: Settings) -> dict[str, str]:
    """Returns what decides a local model's answers. It downloads the model, but does not load it."""
    checkpoint = open_checkpoint(locate(settings.model, settings.quant, settings.source))
    identity: Json = {"model": checkpoint.content_sample()}
    for name in DECIDING_SETTINGS:
        value = getattr(settings, name)
        if value is not None and settings.is_given(name):
            identity[name] = str(value)
    if settings.exact_vision:  # only then, so that runs from before this setting keep their identity
        identity["exact_vision"] = "True"
    if settings.adapter:
        identity["adapter"] = str(open_adapter(settings.adapter).fingerprint)
    if (preset := settings.preset) and (preset.system or preset.messages or preset.options):
        identity["preset"] = key_of([preset.system, preset.messages, preset.options])
    return identity
