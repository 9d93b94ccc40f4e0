"""What an endpoint's failure means. The status alone does not say: OpenAI and OpenRouter put the rest in the body."""

import json
import re
from contextlib import suppress

import httpx

from qwenlet.core.json import Json

SENT_STATUS = "sent_status"  # in a response's extensions
MODERATION = re.compile(r"moderat|flagged|content.?(policy|filter)|guardrail|blocked", re.IGNORECASE)
LIMIT_SPENT = re.compile(r"limit_source|(key|budget) limit exceeded", re.IGNORECASE)


def correct_status(response: httpx.Response) -> None:
    """Gives a response the status that its body means, by which it is tried again or not. It is a hook for httpx.

    402 then stands for any credit or quota that is used up, and 422 also for a prompt that moderation has refused.
    """
    response.read()
    response.extensions[SENT_STATUS] = response.status_code
    error = _error_in(response)
    if error and response.is_success:  # the model failed after the headers were sent
        code = error.get("code")
        response.status_code = code if code in (402, 403) else httpx.codes.BAD_GATEWAY
    if "insufficient_quota" in (error.get("type"), error.get("code")):  # OpenAI sends it as 429
        response.status_code = httpx.codes.PAYMENT_REQUIRED
    elif response.status_code == httpx.codes.FORBIDDEN:
        response.status_code = _meant_by_403(error)


def _meant_by_403(error: Json) -> int:
    metadata = _object(error.get("metadata"))
    if "flagged_input" in metadata or "reasons" in metadata:
        return httpx.codes.UNPROCESSABLE_ENTITY
    text = json.dumps(error)
    if LIMIT_SPENT.search(text):
        return httpx.codes.PAYMENT_REQUIRED
    return httpx.codes.UNPROCESSABLE_ENTITY if MODERATION.search(text) else httpx.codes.FORBIDDEN


def complaint_in(response: httpx.Response) -> str:
    """Returns what a response says is wrong, with the words of the provider behind it, if any."""
    error = _error_in(response)
    if "message" not in error:
        return response.text
    return f"{error['message']} {_object(error.get('metadata')).get('raw') or ''}"


def _error_in(response: httpx.Response) -> Json:
    """Returns the error of a body or of one of its choices, which is empty if there is none."""
    body: Json = {}
    with suppress(ValueError, RecursionError):
        body = _object(response.json())
    choices = body.get("choices")
    for holder in [body, *map(_object, choices if isinstance(choices, list) else ())]:
        if error := holder.get("error"):
            return _object(error) or {"message": error}
        if holder.get("finish_reason") == "error":
            return {"message": "The model failed before it finished its answer."}
    return {}


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}
