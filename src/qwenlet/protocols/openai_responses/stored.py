"""The uses of stored responses: earlier input, references to items, and fetching or deleting a response."""

import json
from dataclasses import dataclass

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.errors import HttpError
from qwenlet.protocols.history import MAX_RESPONSE_BYTES, ResponseStore
from qwenlet.protocols.limits import JsonLimiter
from qwenlet.protocols.openai_responses.body import Input, Item, ResponsesBody

NOT_HELD = "No such response is held. The latest are kept in memory, unless store was false."


@dataclass(frozen=True)
class Context:
    """Every item that the model is given."""

    items: list[Item]
    texts: list[str]  # the same items as JSON, to be stored


class _Expansion:
    """Gathers a request's items. A short id can stand for a long item, so the total is bounded as a body's is."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._size_bytes = 0
        self._census = JsonLimiter()

    def add(self, text: str) -> Json:
        self._size_bytes += len(text)
        if self._size_bytes > MAX_RESPONSE_BYTES:
            raise RequestError(
                f"With its stored items the input is larger than {MAX_RESPONSE_BYTES >> 20} MiB. Shorten it."
            )
        self.texts.append(text)
        item: Json = json.loads(text)
        self._census.add(item)
        return item


def gather(history: ResponseStore, body: ResponsesBody) -> Context:
    """The items of the previous response, if one is named, and then the request's own."""
    expansion = _Expansion()
    earlier = [expansion.add(text) for text in _earlier_items(history, body.previous_response_id)]
    own = [expansion.add(_resolved(history, item)) for item in body.input]
    items = Input.read({"input": earlier}).input + Input.read({"input": own}).input
    return Context(items, expansion.texts)


def _earlier_items(history: ResponseStore, response_id: str | None) -> list[str]:
    if not response_id:
        return []
    stored = history.response(response_id)
    if not stored:
        raise RequestError(
            f"The response {response_id!r:.80} is not held any more. Send the whole conversation in input."
        )
    return [*stored.context, *stored.output.values()]


def _resolved(history: ResponseStore, item: Json) -> str:
    """An input item as JSON text. A reference gives way to the item that it names."""
    has_only_id = [key for key, value in item.items() if value is not None] == ["id"]
    if item.get("type") != "item_reference" and not has_only_id:
        return json.dumps(item)
    item_id = item.get("id")
    if not isinstance(item_id, str):
        raise RequestError("An item_reference needs the id of an output item. Give it as a string.")
    stored = history.item(item_id)
    if stored is None:
        raise RequestError(
            f"The item_reference {item_id[:80]!r} is not held any more. Send the item itself, as clients do when "
            "store is false."
        )
    return stored


def fetch_response(history: ResponseStore, response_id: str) -> Json:
    """GET /v1/responses/{id}."""
    stored = history.response(response_id)
    if not stored:
        raise HttpError(404, NOT_HELD)
    response: Json = json.loads(stored.response)
    return response


def delete_response(history: ResponseStore, response_id: str) -> Json:
    """DELETE /v1/responses/{id}."""
    if not history.delete(response_id):
        raise HttpError(404, NOT_HELD)
    return {"id": response_id, "object": "response", "deleted": True}
