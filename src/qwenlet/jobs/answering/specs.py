"""A model or an endpoint with its own settings, as one argument: `4b,think=off` or `https://host/v1,model=big`."""

import re
from collections.abc import Collection

from qwenlet.core.errors import RequestError


def is_url(name: str) -> bool:
    """Whether a name is an endpoint's address, as opposed to a model's name or its page on the Hub."""
    if re.match(r"https?://(www\.)?(huggingface\.co|hf\.co)/", name, re.IGNORECASE):
        return False
    return name.lower().startswith(("http://", "https://"))


def split_spec(spec: str, allowed: Collection[str]) -> tuple[str, dict[str, str]]:
    """Returns the name, and the settings that follow it."""
    name, *pairs = re.split(r",\s*(?=[\w-]+=)", spec)
    settings = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        key = key.replace("-", "_").lower()
        if key not in allowed:
            raise RequestError(f"{key}= cannot follow this model's name. These can: {', '.join(allowed)}.")
        settings[key] = value
    return name, settings
