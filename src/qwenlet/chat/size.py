"""Refuses a prompt that is far past the context, before anything is parsed, copied or tokenized for it."""

from collections.abc import Mapping
from dataclasses import dataclass

from qwenlet.core.errors import ContextError

MOST_BYTES_PER_TOKEN = 16  # over a whole prompt; prose has about 4
LEAST_CONTEXT = 65536  # a smaller context still has its prompts counted this far, so that the error gives a number
BYTES_PER_MESSAGE = 2 * MOST_BYTES_PER_TOKEN  # for the markup around it
BYTES_PER_VALUE = MOST_BYTES_PER_TOKEN // 2  # for the punctuation around a JSON value
# In JSON that is not parsed yet, where they may also be part of a string
BYTES_PER_COMMA = MOST_BYTES_PER_TOKEN // 4
BYTES_PER_BRACKET = MOST_BYTES_PER_TOKEN


@dataclass
class PromptSize:
    """Adds up the bytes that go into one prompt, and raises ContextError as soon as they are too many."""

    context: int
    size_bytes: int = 0

    def add(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        self.require_within(max(self.context, LEAST_CONTEXT))

    def require_within(self, num_tokens: int) -> None:
        """Raises ContextError if the prompt is sure to have more tokens than this."""
        if self.size_bytes > num_tokens * MOST_BYTES_PER_TOKEN:
            raise ContextError(self.size_bytes // MOST_BYTES_PER_TOKEN, self.context, at_least=True)

    def add_tokens(self, num_tokens: int) -> None:
        """Counts what has a known number of tokens, as a picture has."""
        self.add(num_tokens * MOST_BYTES_PER_TOKEN)

    def add_text(self, text: str) -> None:
        """Counts a text as UTF-8."""
        self.add(len(text))  # first, so that a huge text is never copied
        if not text.isascii():
            self.add(len(text.encode(errors="replace")) - len(text))

    def add_data(self, data: object) -> None:
        """Counts JSON data, with all its keys and values."""
        pending = [data]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                self.add_text(value)
            elif isinstance(value, Mapping):
                self.add(len(value) * BYTES_PER_VALUE)
                pending += value.keys()
                pending += value.values()
            elif isinstance(value, list | tuple):
                self.add(len(value) * BYTES_PER_VALUE)
                pending += value
            elif isinstance(value, int):
                self.add(value.bit_length() // 4)  # about its digits

    def add_json(self, text: str) -> None:
        """Counts JSON that is not parsed yet. Parsing makes an object for each value, and holds the GIL meanwhile."""
        self.add_text(text)
        self.add(text.count(",") * BYTES_PER_COMMA)
        self.add((text.count("[") + text.count("{")) * BYTES_PER_BRACKET)
