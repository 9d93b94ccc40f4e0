"""How much a request's body may hold. The limits lie above real use, and bound what validating a body can cost."""

import math

from qwenlet.core.errors import RequestError

MAX_CONTAINERS = 150_000  # objects and lists in a body
MAX_VALUES = 1_100_000  # in a body: enough for the longest context as token ids
MAX_KEYS = 1 << 17  # of one object: enough for a bias on half of the vocabulary
MAX_FLOATS = 1 << 17  # and integers of over 64 bits: both are slow to write as JSON, which holds the GIL
MAX_INTEGER_BITS = 1_024  # as large as the largest float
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


class JsonLimiter:
    """Counts the JSON data of one request, and refuses it as soon as it passes a limit."""

    def __init__(self) -> None:
        self._num_containers = 0
        self._num_values = 0
        self._num_floats = 0
        self._num_records = 0

    def add(self, data: object) -> None:
        """Counts this value and all that it holds. A number that JSON cannot write back is refused too."""
        pending = [data]
        while pending:
            value = pending.pop()
            if isinstance(value, dict):
                if len(value) > MAX_KEYS:
                    raise RequestError(f"An object in the body has more than {MAX_KEYS:,} keys. Send fewer.")
                self._count_container(len(value))
                pending += value.values()
            elif isinstance(value, list):
                self._count_container(len(value))
                pending += value
            elif isinstance(value, float):
                self._count_float(fits=math.isfinite(value))
            elif isinstance(value, int) and value.bit_length() > 64:
                self._count_float(fits=value.bit_length() <= MAX_INTEGER_BITS)

    def add_record(self) -> None:
        """Counts an object that is about to be validated."""
        self._num_records += 1
        if self._num_records > MAX_RECORDS:
            raise RequestError(f"The body has more than {MAX_RECORDS:,} messages, blocks and items. Send fewer.")

    def _count_float(self, fits: bool) -> None:
        if not fits:
            raise RequestError("The body has a number that is not finite as a float, such as 1e999. Send it as text.")
        self._num_floats += 1
        if self._num_floats > MAX_FLOATS:
            raise RequestError(f"The body has more than {MAX_FLOATS:,} numbers with fractions. Send fewer.")

    def _count_container(self, num_values: int) -> None:
        self._num_containers += 1
        self._num_values += num_values
        if self._num_containers > MAX_CONTAINERS:
            raise RequestError(f"The body has more than {MAX_CONTAINERS:,} objects and lists. Send fewer.")
        if self._num_values > MAX_VALUES:
            raise RequestError(f"The body has more than {MAX_VALUES:,} values. Send fewer.")
