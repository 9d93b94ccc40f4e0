"""How much a request's body may hold, and the parser that holds it to that.

The limits lie above real use. They bound a body's memory, and how long parsing and validating it hold the GIL.
"""

import json
import math
from typing import Any, NoReturn

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json, require_shallow
from qwenlet.protocols.errors import BodyTooLarge

# The size of a body. Past these the status is 413.
MAX_BODY_BYTES = 32 << 20
MAX_VALUES = 1_200_000  # the longest context as token ids, and some more
MAX_CONTAINERS = 200_000  # lists and objects
MAX_KEYS = 1 << 17  # of one object: enough for a bias on half of the vocabulary
MAX_FLOATS = 1 << 17  # and long integers: both are slow to write as JSON

# What a body asks for. Past these the status is 400.
MAX_NESTING = 100
MAX_RECORDS = 50_000  # typed messages, blocks and the like, each of which takes about a kilobyte
MAX_MESSAGES = 16_384  # or input items
MAX_PARTS = 4_096  # of one message
MAX_IMAGES = 16_384  # in Ollama's messages together
MAX_TOOLS = 2_048
MAX_CHOICES = 64
MAX_COMPLETIONS = 256  # prompts times choices
MAX_PROMPT_TOKENS = 1 << 21  # of all the prompts of a completion
MAX_PROMPT_LOGPROBS = 1 << 18  # that `echo` reports
MAX_PIECES = 1 << 18  # tokens that /tokenize spells one by one
MAX_NAME_LENGTH = 1_024  # of the model's name, which every chunk repeats
MAX_ECHO_BYTES = 2 << 20  # of the settings that a Responses stream repeats

SHORT_INTEGER_DIGITS = 20  # as in 64 bits
COUNTED_AT_ONCE = 1 << 19


def parse_body(data: bytearray) -> Json:
    """Parses a request's body, and empties `data`."""
    try:
        encoding = json.detect_encoding(data)
        if not encoding.startswith("utf-8"):  # counting relies on it
            data[:] = data.decode(encoding, errors="replace").encode()
        body = JsonLimiter().parse(data)
    finally:
        data.clear()
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    require_shallow(body, "The body", MAX_NESTING)
    return body


class JsonLimiter:
    """Parses the JSON texts of one request, and refuses them as soon as they pass a limit together."""

    def __init__(self) -> None:
        self._num_values = 0
        self._num_containers = 0
        self._num_floats = 0

    def parse(self, data: bytes | bytearray) -> Any:
        """Counts a text's values before it builds them. A number that JSON cannot write back is refused."""
        num_values, num_containers = count_values(data)
        self._num_values += num_values
        self._num_containers += num_containers
        if self._num_values > MAX_VALUES:
            raise BodyTooLarge(f"{MAX_VALUES:,} values")
        if self._num_containers > MAX_CONTAINERS:
            raise BodyTooLarge(f"{MAX_CONTAINERS:,} lists and objects")
        try:
            return json.loads(
                data,
                object_hook=_with_few_keys,
                parse_float=self._float,
                parse_int=self._integer,
                parse_constant=_refuse_constant,
            )
        except BodyTooLarge:
            raise
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The body is not valid JSON: {error!s:.200}.") from None

    def _float(self, text: str) -> float:
        self._num_floats += 1
        if self._num_floats > MAX_FLOATS:
            raise BodyTooLarge(f"{MAX_FLOATS:,} numbers with fractions")
        number = float(text)
        if not math.isfinite(number):
            raise ValueError(f"the number {text:.20} is too large")
        return number

    def _integer(self, text: str) -> int:
        if len(text) > SHORT_INTEGER_DIGITS:  # it must fit a float, since converting takes quadratic time
            self._float(text)
        return int(text)


def _with_few_keys(data: Json) -> Json:
    if len(data) > MAX_KEYS:
        raise BodyTooLarge(f"{MAX_KEYS:,} keys in one object")
    return data


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def count_values(data: bytes | bytearray) -> tuple[int, int]:
    """Counts the commas, and the lists and objects, of JSON in UTF-8 without building them. Strings are skipped."""
    num_commas = 0
    num_containers = 0
    in_string = False
    start = 0
    while start < len(data):
        piece = bytes(data[start : start + COUNTED_AT_ONCE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        start += COUNTED_AT_ONCE
        if piece.endswith(b"\\"):  # the next character is escaped
            start += 1
        between_quotes = piece.split(b'"')
        structure = b"".join(between_quotes[in_string::2])
        num_commas += structure.count(b",")
        num_containers += structure.count(b"[") + structure.count(b"{")
        if len(between_quotes) % 2 == 0:
            in_string = not in_string
    return num_commas, num_containers
