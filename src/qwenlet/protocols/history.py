"""The latest conversations of the Responses API, so that `previous_response_id` works. They stay in memory."""

import json

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.recent import Recent

MAX_RESPONSES, MAX_BYTES = 256, 64 << 20


class History:
    def __init__(self) -> None:
        self._saved = Recent[str, str](MAX_BYTES, MAX_RESPONSES)

    def save(self, response_id: str, messages: list[Json]) -> None:
        self._saved.put(response_id, text := json.dumps(messages), len(text))

    def load(self, response_id: str) -> list[Json]:
        if (saved := self._saved.get(response_id)) is None:
            raise RequestError(
                f"The response {response_id!r:.80} is not held any more. Send the whole conversation in input."
            )
        return list(json.loads(saved))
