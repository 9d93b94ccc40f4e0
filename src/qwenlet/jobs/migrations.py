"""The keys under which release 0.1.0 stored answers. They hash dicts, so the order of every name here matters."""

from collections.abc import Sequence

from qwenlet.core.json import Json
from qwenlet.jobs.answering.tasks import Task
from qwenlet.jobs.keys import key_of
from qwenlet.jobs.prompts.files import files_in

FLAG_ORDER = (
    *("think", "think_budget", "image_tokens", "video_tokens", "video_fps", "max_tokens", "temperature", "top_k"),
    *("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed", "stop", "schema"),
)


def in_flag_order(options: Json) -> Json:
    """Returns options in the order of that release's flags, and then any that it did not have."""
    return {name: options[name] for name in FLAG_ORDER if name in options} | options


def version_1_key(task: Task, options: Json, more: Sequence[object] = ()) -> str | None:
    """Returns the key of a task that had these options, or None if one of its files is gone."""
    fields: Json
    if task.request:
        fields = {"messages": [], "options": task.request.body, "route": task.request.route, "defaults": options}
    else:
        fields = {"messages": task.messages, "options": options, "route": None, "defaults": {}}
    try:
        statuses = [path.stat() for path in files_in(task.messages)]
    except OSError:
        return None
    return key_of([fields, more, [(status.st_size, status.st_mtime_ns) for status in statuses]])
