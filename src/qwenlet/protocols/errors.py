"""Gives each failure its status and its words, in the shape of the API that was called."""

import logging
import traceback
from dataclasses import dataclass

from pydantic import ValidationError

from qwenlet.core.errors import ClosedError, ContextError, DownloadError, Error, RequestError, ResourceError
from qwenlet.core.json import Json
from qwenlet.core.validation import explain

KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
OUT_OF_MEMORY = "The machine ran out of memory. Close other programs, or lower --cache-memory."


class HttpError(Exception):
    """Ends a request with this status. The message may be logged, so it never quotes a prompt."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class BodyTooLarge(RequestError):
    """A request's body passes a limit on its size."""

    def __init__(self, limit: str) -> None:
        super().__init__(f"The body has more than {limit}. Send less.")


class ThreadsUnsupported(RequestError):
    """Anthropic's SDK knows this error by its code, and goes on without a thread."""

    def __init__(self) -> None:
        super().__init__("thread is not supported. Send the whole conversation in messages.")


class SchemaFailure(Error):
    """What the model wrote fails its schema, in an API that has no way to end a reply as failed."""

    def __init__(self, reason: str, answer: Json | None = None) -> None:
        """`answer` is the whole answer, unless it has been streamed."""
        super().__init__(f"{reason} Ask again, or loosen the schema.")
        self.details: Json = {"schema_error": reason}
        if answer:
            self.details["answer"] = answer


@dataclass(frozen=True)
class Diagnosis:
    """What an error means to a client and to the log."""

    status: int
    message: str  # for the client
    cause: str = ""  # for the log, in place of a message that may quote a prompt


def diagnose(error: Exception) -> Diagnosis:
    """Says whose fault an error is: 4xx for the request's, and 5xx for the machine's, a hub's or a model's."""
    if isinstance(error, HttpError):
        return Diagnosis(error.status, str(error))
    if isinstance(error, BodyTooLarge):
        return Diagnosis(413, str(error))
    if isinstance(error, SchemaFailure):
        return Diagnosis(422, str(error), "What the model wrote fails its schema.")
    if isinstance(error, ContextError):
        # Clients look for these words before they shorten a conversation.
        return Diagnosis(400, f"The request exceeds the available context size. {error}", str(error))
    if isinstance(error, RequestError):
        return Diagnosis(400, str(error), "The request is not valid.")
    if isinstance(error, ValidationError):
        return Diagnosis(400, explain(error), "The request is not valid.")
    if isinstance(error, MemoryError):
        return Diagnosis(503, OUT_OF_MEMORY)
    if isinstance(error, ClosedError):
        return Diagnosis(503, "The model was unloaded before the reply was finished. Send the request again.")
    for kind, status in ((ResourceError, 503), (DownloadError, 502), (Error, 500)):
        if isinstance(error, kind):
            return Diagnosis(status, str(error))
    if isinstance(error, OSError) and error.strerror:
        return Diagnosis(500, f"The server's system reported: {error.strerror}. Its log says where.")
    return Diagnosis(500, f"The server failed with {type(error).__name__}. Its log says where.")


def describe(path: str, error: Exception) -> tuple[int, Json]:
    """The status and body that answer a failed request to this path. An error that nobody foresaw is logged."""
    diagnosis = diagnose(error)
    if diagnosis.status == 500 and not isinstance(error, Error | HttpError):
        _log_place(error)
    if path.startswith("/api/"):
        return diagnosis.status, _ollama_body(diagnosis, error)
    if path.startswith("/v1/messages"):
        return diagnosis.status, _anthropic_body(diagnosis, error)
    return diagnosis.status, _openai_body(diagnosis, error)


def _log_place(error: Exception) -> None:
    """Logs the traceback without the error's text, which could quote a prompt."""
    place = "".join([*traceback.format_tb(error.__traceback__), *getattr(error, "__notes__", [])])
    logging.getLogger("qwenlet").error("%s in\n%s", type(error).__name__, place)


def _kind(status: int) -> str:
    if status >= 500:
        return "api_error"
    return KINDS.get(status, "invalid_request_error")


def _ollama_body(diagnosis: Diagnosis, error: Exception) -> Json:
    details = error.details if isinstance(error, SchemaFailure) else {}
    return {"error": diagnosis.message} | details


def _anthropic_body(diagnosis: Diagnosis, error: Exception) -> Json:
    message = diagnosis.message
    if isinstance(error, ContextError):  # Claude Code reads both counts from these words
        message = f"prompt is too long: {error.num_tokens} tokens > {error.limit} maximum. {message}"
    fields: Json = {"type": _kind(diagnosis.status), "message": message}
    if isinstance(error, ThreadsUnsupported):
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


def _openai_body(diagnosis: Diagnosis, error: Exception) -> Json:
    details: Json = {"message": diagnosis.message, "type": _kind(diagnosis.status), "param": None, "code": None}
    if isinstance(error, ContextError):  # the counts have llama.cpp's names
        details |= {"code": "context_length_exceeded", "n_prompt_tokens": error.num_tokens, "n_ctx": error.limit}
    if isinstance(error, SchemaFailure):
        details |= {"code": "schema_enforcement_failed"} | error.details
    return {"error": details}
