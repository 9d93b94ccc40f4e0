"""A model or an endpoint with its own settings, as one argument: `4b,think=off` or `https://host/v1,model=big`."""

import re
from collections.abc import Collection

from qwenlet.core.errors import RequestError


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def split_spec(spec: str, allowed: Collection[str]) -> tuple[str, dict[str, str]]:
    name, *pairs = re.split(r",\s*(?=[\w-]+=)", spec)
    settings = {key.replace("-", "_").lower(): value for key, _, value in (pair.partition("=") for pair in pairs)}
    if unknown := set(settings) - set(allowed):
        raise RequestError(f"{min(unknown)}= cannot follow this model's name. These can: {', '.join(allowed)}.")
    return name, settings
