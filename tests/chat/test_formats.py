"""Schemas, choices and tool calls, through the real engine."""

import dataclasses
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pytest
from helpers import CASES, TINY, WEATHER, ask, cli
from scripted import scripted_replies

import qwenlet
from qwenlet.cli.output import reply_json

FRANCE = "What is the capital of France?"
PERU = "Give Peru as JSON."
PLAIN = {"think": False, "temperature": 0, "max_tokens": 100}


def test_a_typed_function_is_a_tool(tiny):
    def get_weather(city: str, days: int = 1) -> str:
        """Get the weather."""

    (call,) = tiny.chat(CASES["tool-call"]["messages"], tools=[get_weather], temperature=0).tool_calls
    assert (call.name, call.arguments) == ("get_weather", {"city": "Rome", "days": 3})


class Country(pydantic.BaseModel):
    country: str = pydantic.Field(max_length=20)
    capital: Literal["Lima", "Oslo"]


@pytest.mark.parametrize("think", [False, True])
def test_formats_apply_to_the_answer_and_not_the_reasoning(tiny, think):
    options = {"think": think, "temperature": 0, "max_tokens": 200}
    assert (
        Country.model_validate_json(tiny.chat("Give Peru as JSON.", schema=Country, **options).content).capital
        == "Lima"
    )
    reply = tiny.chat("What is the capital of Japan?", choices=["Tōkyō", 'a "b"'], **options)
    assert reply.content in ("Tōkyō", 'a "b"') and reply.reasoning == ("The user asks about Japan." if think else "")
    assert re.fullmatch(r"\d{2}/[a-c]", tiny.chat(FRANCE, regex=r"^\d{2}/[a-c]$", **options).content)


@pytest.mark.parametrize(
    "more, allowed",
    [
        ({}, False),
        ({"additionalProperties": True}, True),
        ({"required": ["country", "capital"]}, True),
        ({"allOf": [{"properties": {"capital": {"type": "string"}}}]}, True),
    ],
)
def test_an_object_gets_keys_that_it_does_not_list_only_when_it_asks(tiny, more, allowed):
    schema = {"type": "object", "properties": {"country": {"type": "string"}}} | more
    answer = json.loads(tiny.chat("Give Peru as JSON.", schema=schema, temperature=0, max_tokens=100).content)
    assert list(answer) == ["country"] + ["capital"] * allowed


SCHEMAS = [
    Country.model_json_schema(),
    {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 99}, "minItems": 2, "maxItems": 4},
    {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}, "id": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}},
        "required": ["ok", "id"],
        "additionalProperties": False,
    },
    {
        "$defs": {
            "p": {
                "type": "object",
                "properties": {"x": {"enum": [1, "two", None]}},
                "required": ["x"],
                "additionalProperties": False,
            }
        },
        "anyOf": [{"$ref": "#/$defs/p"}, {"type": "array", "items": {"$ref": "#/$defs/p"}, "maxItems": 2}],
    },
]


def test_200_sampled_answers_from_a_real_model_fit_their_schemas(smollm2):
    def sample(seed):
        schema = SCHEMAS[seed % 4]
        reply = smollm2.chat("Reply in JSON about Peru.", schema=schema, temperature=1, seed=seed, max_tokens=200)
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.content), schema)
        return reply.content

    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(sample, range(200)))) > 50


ORDER = {
    "type": "object",
    "$defs": {"size": {"enum": ["small", "large"]}},
    "properties": {
        "size": {"$ref": "#/$defs/size"},
        "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[a-f]{3}$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "gift": {"type": "boolean"},
        "extras": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
    },
    "required": ["size", "count", "code", "gift"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("more", [{}, {"x": {"const": 1}}], ids=["any order", "many parameters"])
@pytest.mark.parametrize("think", [False, True])
def test_a_forced_call_fits_its_schema(tiny, think, more):
    schema = ORDER | {"properties": ORDER["properties"] | more}
    tools = [*WEATHER, {"name": "order", "parameters": schema, "strict": True}]
    for seed in range(10):
        reply = tiny.chat(
            "What is the weather in Oslo?",
            tools,
            tool_choice="order",
            parallel_tool_calls=False,
            think=think,
            think_budget=20,
            temperature=3,
            top_k=0,
            seed=seed,
            max_tokens=3000,
        )
        (call,) = reply.tool_calls
        assert (call.name, reply.finish_reason) == ("order", "tool_calls")
        jsonschema.validate(call.arguments, schema)


def test_tool_choice(tiny):
    two = CASES["two-tool-calls"]
    assert len(ask(tiny, two, tool_choice="required").tool_calls) == 2
    assert len(ask(tiny, two, parallel_tool_calls=False).tool_calls) == 1
    refused = ask(tiny, two, tool_choice="none")
    assert not refused.tool_calls and "<tool_call>" not in refused.content
    assert ask(tiny, CASES["tool-result"], parallel_tool_calls=False).content == "It is rainy."
    assert ask(tiny, CASES["tool-result"], tool_choice="required").tool_calls


@dataclasses.dataclass
class Place:
    country: str
    capital: str


@pytest.mark.parametrize(
    "schema, parsed",
    [
        (Country, Country(country="Peru", capital="Lima")),
        (Place, Place("Peru", "Lima")),
        ("country, capital", {"country": "Peru", "capital": "Lima"}),
    ],
)
def test_parsed_is_the_schema_s_object_and_the_reply_is_still_json(tiny, schema, parsed):
    reply = tiny.chat(PERU, schema=schema, **PLAIN)
    assert (reply.parsed, reply.finish_reason, reply.schema_error) == (parsed, "stop", None)
    assert json.loads(json.dumps(dataclasses.asdict(reply)))["content"] == reply.content
    assert json.loads(reply_json(reply))["parsed"] == {"country": "Peru", "capital": "Lima"}


NOT_PERU = {"properties": {"country": {"type": "string", "pattern": "^(?!Peru)"}, "capital": {"type": "string"}}}


def test_an_answer_that_fails_what_no_grammar_enforces_is_reported(tiny):
    reply = tiny.chat(PERU, schema=NOT_PERU, **PLAIN)
    assert (reply.finish_reason, reply.parsed) == ("invalid", None)
    assert "at country, 'Peru' does not match" in reply.schema_error
    assert tiny.chat(PERU, schema=Place, stop="Lima", **PLAIN).finish_reason == "invalid"
    done = cli(
        "run", "-m", TINY, "--threads", 1, "--no-think", "--temperature", 0, "--schema", json.dumps(NOT_PERU), PERU
    )
    assert done.returncode == 1 and "Peru" in done.stdout and reply.schema_error in done.stderr


@pytest.mark.parametrize("strict, finish_reason", [(True, "invalid"), (False, "tool_calls")])
def test_a_strict_call_is_checked(tiny, strict, finish_reason):
    parameters = {"type": "object", "properties": {"city": {"type": "string", "not": {"const": "Rome"}}}}
    tool = {"name": "get_weather", "description": "Get the weather.", "parameters": parameters, "strict": strict}
    reply = tiny.chat("What is the weather in Rome?", [tool], parallel_tool_calls=False, **PLAIN)
    assert (reply.tool_calls[0].arguments, reply.finish_reason) == ({"city": "Rome"}, finish_reason)


def test_a_slow_check_holds_up_no_other_request_and_its_error_is_its_own(tiny):
    checking = threading.Event()
    may_end = threading.Event()

    class Slow(Country):
        def model_post_init(self, _):
            checking.set()
            may_end.wait(240)
            raise KeyError("mine")

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(tiny.chat, PERU, schema=Slow, **PLAIN)
        assert checking.wait(240) and "Paris" in tiny.chat(FRANCE, **PLAIN).content and not slow.done()
        may_end.set()
        assert isinstance(slow.exception(), KeyError)


def test_a_grammar_that_is_too_slow_is_left_to_the_check(tiny, monkeypatch):
    monkeypatch.setattr("qwenlet.chat.grammar.matcher.SPARE_SECONDS", -1)
    with scripted_replies() as script:  # the first mask comes with the grammar, and the rest is given up
        script.play('{"sea": 1}', "a road")
        assert tiny.chat(FRANCE, schema=Place, **PLAIN).finish_reason == "invalid"
        assert "not among the choices" in tiny.chat(FRANCE, choices=["a"], **PLAIN).schema_error
    with pytest.raises(qwenlet.Error, match="too complex"):
        tiny.chat(FRANCE, regex="a", **PLAIN)


@pytest.mark.parametrize("choice", ["Cafe\u0301", "10 \u2126", "\u095b\u0930\u0942\u0930"])
def test_a_choice_that_is_not_in_nfc(tiny, choice):
    assert tiny.chat(FRANCE, choices={choice}, **PLAIN).content == choice


def test_a_whole_answer_ends_despite_ignore_eos(tiny):
    assert tiny.chat(PERU, schema=Place, ignore_eos=True, **PLAIN).parsed == Place("Peru", "Lima")
    assert tiny.chat(FRANCE, regex="[a-z ]+", ignore_eos=True, **PLAIN).finish_reason == "length"
