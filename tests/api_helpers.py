"""What the tests of the APIs share."""

import json

import httpx
import pydantic
from helpers import CASES, WEATHER

FUNCTION = WEATHER[0]["function"]
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
FRANCE = CASES["fact"]["messages"]
COUNT = CASES["count"]["messages"]
CLOCK = {"name": "read_clock", "description": "The time.", "parameters": {"type": "object", "properties": {}}}
CHAT = "/v1/chat/completions"

# The least that each generating route takes.
SMALLEST_BODIES = {
    CHAT: {"messages": FRANCE},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": FRANCE},
    "/v1/messages": {"messages": FRANCE},
    "/api/chat": {"messages": FRANCE},
    "/api/generate": {"prompt": FRANCE[0]["content"]},
    "/infill": {"input_prefix": "Hi"},
}


class Country(pydantic.BaseModel):
    country: str
    capital: str


def body_for(route, options=None, **fields):
    """A small body for a route, with sampling options where its API keeps them."""
    options = options or {}
    placed = {"options": options} if route.startswith("/api/") else options
    return SMALLEST_BODIES[route] | {"stream": False} | placed | fields


def post(url, route, body):
    return httpx.post(url + route, json=body, timeout=120)


def strict_json(text):
    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(text, parse_constant=refuse)


def chunks_of(text):
    """The objects of a stream of server-sent events or of JSON lines."""
    lines = [line.removeprefix("data: ") for line in text.split("\n")]
    return [strict_json(line) for line in lines if line.startswith("{")]
