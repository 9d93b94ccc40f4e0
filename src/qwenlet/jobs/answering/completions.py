"""Writes a task as a request of OpenAI's Chat Completions API, and reads the response."""

import itertools
import json
import mimetypes
from contextlib import suppress
from pathlib import Path

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.documents.reader import read_document
from qwenlet.engine.sampling import Sampling
from qwenlet.jobs.prompts.choices import normal
from qwenlet.jobs.prompts.files import named_file
from qwenlet.jobs.tasks import Answer, Task, given_options
from qwenlet.media.sources import data_url, png_url
from qwenlet.schema.reading import read_schema
from qwenlet.tables.folders import PART_KINDS

MAX_FILE_BYTES = 64 << 20
SAME_NAME = (*Sampling.model_fields, "max_tokens", "stop", "tools", "tool_choice", "parallel_tool_calls")
TRANSLATED = ("schema", "think", "choices", "document_mode", "encoding", "logprobs")
WEB_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
FILTERED = "The endpoint's content filter withheld the answer."

# What OpenAI's Structured Outputs take. A schema past their limits of size is refused, and then sent without `strict`.
STRICT_KEYWORDS = {"type", "enum", "const", "anyOf", "$ref", "$defs", "definitions", "$schema", "title", "description"}
STRICT_KEYWORDS |= {"properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
STRICT_KEYWORDS |= {"pattern", "format", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
STRICT_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")


def unsent_options(options: Options) -> list[str]:
    """Returns the given options for which the API has no field."""
    return [name for name in given_options(options) if name not in (*SAME_NAME, *TRANSLATED)]


def request_body(task: Task, notices: list[str]) -> Json:
    """Returns the body for a task, with its files inside. What is left out of them is added to `notices`."""
    options = task.options
    messages = []
    for message in task.prompt:
        content = message.get("content")
        if isinstance(content, list):
            message = message | {"content": [sent for part in content for sent in _inline(part, options, notices)]}
        messages.append(message)
    body: Json = {"messages": messages}
    body |= {name: value for name, value in given_options(options).items() if name in SAME_NAME}
    if options.answer_schema is not None:
        schema = read_schema(options.answer_schema).standard
        wanted: Json = {"name": "answer", "schema": schema}
        if schema.get("type") == "object" and "anyOf" not in schema and _can_be_strict(schema):
            wanted["strict"] = True
        body["response_format"] = {"type": "json_schema", "json_schema": wanted}
    if options.think is not None:
        body["reasoning_effort"] = "medium" if options.think else "none"
    return body


def _can_be_strict(node: object) -> bool:
    """Whether a subschema has only strict mode's keywords, and each object requires all its fields and no more."""
    if not isinstance(node, dict) or node.keys() - STRICT_KEYWORDS:
        return False
    if "$ref" in node:
        return len(node) == 1
    if not node.keys() & {"type", "anyOf"} or ("format" in node and node["format"] not in STRICT_FORMATS):
        return False
    types = node.get("type", ())  # a name, or a list of them
    properties = node.get("properties", {})
    is_closed = node.get("additionalProperties") is False and set(node.get("required", ())) == set(properties)
    if "object" in types and not is_closed:
        return False
    inner = [*properties.values(), *node.get("anyOf", ())]
    for keyword in ("$defs", "definitions"):
        if isinstance(node.get(keyword), dict):
            inner += node[keyword].values()
    if "array" in types:
        inner.append(node.get("items"))
    return all(map(_can_be_strict, inner))


def without_strict(body: Json) -> Json:
    """Returns a body whose schema is not marked as strict."""
    match body:
        case {"response_format": {"json_schema": {"strict": True, **wanted}}}:
            return body | {"response_format": body["response_format"] | {"json_schema": wanted}}
    return body


def _inline(part: Json, options: Options, notices: list[str]) -> list[Json]:
    """Returns parts that carry a file. A document becomes the text and pictures that a local model would get."""
    kind = str(part.get("type"))
    source = part.get(kind)
    if kind not in PART_KINDS or not isinstance(source, str):
        return [part]
    path = named_file(part)
    media_type = mimetypes.guess_type(source)[0] or ""
    if kind == "video" or media_type in WEB_PICTURES or not (path or source.startswith("data:")):
        url = data_url(_bytes_of(path), media_type) if path else source
        shown = "video" if kind == "video" else "image"
        return [{"type": f"{shown}_url", f"{shown}_url": {"url": url}}]
    document = read_document(
        source, part.get("pages"), options.document_mode, encoding=options.encoding, image_tokens=options.image_tokens
    )
    notices += document.notices
    pieces = document.parts()
    if any(isinstance(piece, str) for piece in pieces):
        pieces = ["\n\n", *pieces, "\n\n"]  # a document stands apart
    parts: list[Json] = []
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append({"type": "text", "text": "".join(map(str, run))})
        else:
            parts += [{"type": "image_url", "image_url": {"url": png_url(picture)}} for picture in run]
    return parts


def _bytes_of(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise RequestError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, too much to send. Shrink it.")
    return data


def read_response(response: Json, task: Task, notices: list[str]) -> Answer:
    """Returns the answer in a response. One of another shape raises what looking into it does."""
    if task.request and "choices" not in response:
        return Answer(response=response)
    choice = response["choices"][0]
    message = choice.get("message") or {"content": choice["text"]}
    content = str(message.get("content") or message.get("refusal") or "")
    labels = {normal(label): label for label in task.options.choices or ()}
    if content not in (task.options.choices or ()):
        content = labels.get(normal(content), content)
    usage = response.get("usage") or {}
    return Answer(
        content=content,
        reasoning=str(message.get("reasoning_content") or message.get("reasoning") or ""),
        tool_calls=[_call(call["function"]) for call in message.get("tool_calls") or []],
        finish_reason=choice.get("finish_reason") and str(choice["finish_reason"]),
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        completion_tokens=int(usage.get("completion_tokens") or 0),
        reasoning_tokens=int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0),
        response=response if task.request else None,
        error=FILTERED if choice.get("finish_reason") == "content_filter" else None,
        notices=notices,
    )


def _call(function: Json) -> Json:
    arguments = function["arguments"]
    with suppress(ValueError, TypeError):
        arguments = json.loads(arguments)
    return {"name": function["name"], "arguments": arguments}
