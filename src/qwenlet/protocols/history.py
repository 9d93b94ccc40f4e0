"""The latest responses of the Responses API, which later requests may name. They stay in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qwenlet.core.recent import LruCache

MAX_RESPONSES = 256
MAX_RESPONSE_BYTES = 64 << 20
MAX_ITEMS = 65_536
MAX_ITEM_BYTES = 32 << 20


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

    def delete(self, response_id: str) -> bool:
        """Forgets a response and its output items, and says whether it was held."""
        stored = self._responses.get(response_id)
        if not stored:
            return False
        self._responses.pop(response_id)
        for item_id in stored.output:
            self._items.pop(item_id)
        return True
