"""The latest conversations of the Responses API, so that `previous_response_id` works. They stay in memory."""

import json
import threading

from qwenlet.chat.messages import Json
from qwenlet.core.errors import RequestError

MAX_RESPONSES, MAX_BYTES = 256, 64 << 20


class History:
    def __init__(self) -> None:
        self._saved: dict[str, str] = {}  # oldest first
        self._lock = threading.Lock()

    def save(self, response_id: str, messages: list[Json]) -> None:
        with self._lock:
            self._saved[response_id] = json.dumps(messages)
            while len(self._saved) > MAX_RESPONSES or sum(map(len, self._saved.values())) > MAX_BYTES:
                del self._saved[next(iter(self._saved))]

    def load(self, response_id: str) -> list[Json]:
        if (saved := self._saved.get(response_id)) is None:
            raise RequestError(
                f"The response {response_id!r:.80} is not held any more. Send the whole conversation in input."
            )
        return list(json.loads(saved))
