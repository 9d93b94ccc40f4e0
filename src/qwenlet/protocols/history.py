"""The latest responses of the Responses API, which later requests may name. They stay in memory."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qwenlet.core.json import Json
from qwenlet.core.lru_cache import LruCache
from qwenlet.protocols.errors import HttpError

MAX_RESPONSES = 256
MAX_RESPONSE_BYTES = 64 << 20
MAX_ITEMS = 65_536
MAX_ITEM_BYTES = 32 << 20
NOT_HELD = "No such response is held. The latest are kept in memory, unless store was false."


@dataclass(frozen=True)
class StoredResponse:
    """Each string is JSON text, which takes far less memory than the data that it spells."""

    response: str
    context: Sequence[str]  # every input item that the model was given, those of earlier responses included
    output: Mapping[str, str]  # the output items, by id

    @property
    def size_bytes(self) -> int:
        return len(self.response) + sum(map(len, self.context)) + sum(map(len, self.output.values()))


class ResponseStore:
    """Forgets first what was used longest ago. Safe from many threads.

    Output items are kept apart from their responses, and for longer, since a long conversation names all of its items
    but only its last response.
    """

    def __init__(self) -> None:
        self._responses = LruCache[str, StoredResponse](MAX_RESPONSE_BYTES, MAX_RESPONSES)
        self._items = LruCache[str, str](MAX_ITEM_BYTES, MAX_ITEMS)

    def save(self, response_id: str, stored: StoredResponse) -> None:
        """Keeps a response and its output items."""
        self._responses.put(response_id, stored, stored.size_bytes)
        for item_id, item in stored.output.items():
            self._items.put(item_id, item, len(item))

    def response(self, response_id: str) -> StoredResponse | None:
        """A response, if it is still held."""
        return self._responses.get(response_id)

    def item(self, item_id: str) -> str | None:
        """An output item as JSON text, if it is still held."""
        return self._items.get(item_id)

    def fetch(self, response_id: str) -> Json:
        """GET /v1/responses/{id}."""
        response: Json = json.loads(self._held(response_id).response)
        return response

    def delete(self, response_id: str) -> Json:
        """DELETE /v1/responses/{id}, which forgets its output items too."""
        for item_id in self._held(response_id).output:
            self._items.pop(item_id)
        self._responses.pop(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    def _held(self, response_id: str) -> StoredResponse:
        stored = self.response(response_id)
        if not stored:
            raise HttpError(404, NOT_HELD)
        return stored
