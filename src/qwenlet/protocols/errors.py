"""Turns a failure into a status and a body in the shape of the API that was called."""

import logging
import traceback

from pydantic import ValidationError

from qwenlet.core.errors import ContextError, RequestError, ResourceError
from qwenlet.core.json import Json
from qwenlet.core.validation import explain

KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def describe(path: str, error: Exception) -> tuple[int, Json]:
    status, message = 400, str(error)
    if isinstance(error, Refusal):
        status = error.status
    elif isinstance(error, ValidationError):
        message = explain(error)
    elif not isinstance(error, RequestError | ResourceError):
        status, message = 500, f"The server failed with {type(error).__name__}. Its log says where."
        place = "".join([*traceback.format_tb(error.__traceback__), *getattr(error, "__notes__", [])])
        logging.getLogger("qwenlet").error("%s in\n%s", type(error).__name__, place)  # its text could quote a prompt
    kind = KINDS.get(status, "invalid_request_error")
    if path.startswith("/api/"):
        return status, {"error": message}
    if path.startswith("/v1/messages"):
        if isinstance(error, ContextError):  # clients look for these words before they shorten a conversation
            message = f"prompt is too long: {error.num_tokens} tokens > {error.limit} maximum. {message}"
        return status, {"type": "error", "error": {"type": kind, "message": message}}
    code = "context_length_exceeded" if isinstance(error, ContextError) else None
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
