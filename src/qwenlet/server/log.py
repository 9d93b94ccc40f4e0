"""One line for each request. It says what happened and how fast, and never what was asked or answered."""

import logging
import time
from dataclasses import dataclass, field

from qwenlet.chat import attachments
from qwenlet.chat.reply import Reply
from qwenlet.core.errors import RequestError
from qwenlet.protocols.errors import HttpError
from qwenlet.protocols.wire import timings

LOGGER = logging.getLogger("qwenlet.requests")
CLIENT_LEFT = 499  # nginx's status for it
LOG_LEVELS = ("debug", "info", "warning", "error")


class PrivateHttpError(HttpError):
    """Its message quotes the request, so only the client gets that, and the log gets `cause`."""

    def __init__(self, status: int, message: str, cause: str) -> None:
        super().__init__(status, message)
        self.cause = cause


def start_log(level: str) -> None:
    """Sends the lines of this level and above to stderr."""
    if level.lower() not in LOG_LEVELS:
        raise RequestError(f"--log-level must be one of {', '.join(LOG_LEVELS)}, not {level!r}.")
    LOGGER.setLevel(level.upper())
    LOGGER.addHandler(logging.StreamHandler())
    LOGGER.propagate = False
    logging.getLogger("qwenlet").addFilter(_is_for_the_operator)


def _is_for_the_operator(notice: logging.LogRecord) -> bool:
    """Notices about an attachment name it, and reach the request's client anyway."""
    return notice.pathname != attachments.__file__


@dataclass
class LogEntry:
    """Filled in while a request is answered."""

    method: str
    path: str
    routine: bool = False  # it is logged only at the debug level, unless it fails
    model: str = ""
    status: int = 200
    cause: str = ""
    replies: list[Reply] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)

    def write(self) -> None:
        LOGGER.log(self._level(), "%s", self._line())

    def _level(self) -> int:
        if self.status >= 500:
            return logging.ERROR
        if self.status >= 400:
            return logging.WARNING
        return logging.DEBUG if self.routine else logging.INFO

    def _line(self) -> str:
        fields = [time.strftime("%Y-%m-%dT%H:%M:%S"), self.method, _one_line(self.path[:100])]
        if self.model:
            fields.append(f"model={_one_line(self.model)}")
        fields.append(f"status={self.status}")
        fields.append(f"seconds={time.monotonic() - self.started:.2f}")
        if self.replies:
            fields += _usage_fields(self.replies)
        if self.cause:
            fields.append(f'cause="{_one_line(self.cause)}"')
        return " ".join(fields)


def _usage_fields(replies: list[Reply]) -> list[str]:
    """The tokens of all the replies, and the speed of the first."""
    usages = [reply.usage for reply in replies]
    fields = [
        f"finish={','.join(sorted({reply.finish_reason for reply in replies}))}",
        f"prompt_tokens={sum(usage.prompt_tokens for usage in usages)}",
        f"cached_tokens={sum(usage.cached_tokens for usage in usages)}",
        f"completion_tokens={sum(usage.completion_tokens for usage in usages)}",
    ]
    first = timings(usages[0])
    if first["prompt_ms"]:
        fields.append(f"prefill={first['prompt_per_second']:.1f}/s")
    if first["predicted_ms"]:
        fields.append(f"decode={first['predicted_per_second']:.1f}/s")
    return fields


def _one_line(text: str) -> str:
    """A client must not be able to forge a line, or to send the terminal commands."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
