"""`Model.act`, which runs Python functions as tools."""

import asyncio
import datetime

import pydantic
import pytest
from helpers import prompt_of
from PIL import Image

import qwenlet
from qwenlet.agent.functions import act, function_tool

PLAIN = {"think": False, "temperature": 0, "max_tokens": 100}


def weather_tool(seen):
    def get_weather(city: str, days: int = 1) -> str:
        """Get the weather."""
        seen.append((city, days))
        return "rainy"

    return get_weather


@pytest.mark.parametrize(
    "question, options, calls",
    [
        ("What is the weather in Rome for 3 days?", {}, [("Rome", 3)]),
        ("What is the weather in Rome and Lima?", {"think": True}, [("Rome", 1), ("Lima", 1)]),
        ("What is the weather in Rome?", {"tool_choice": "required"}, [("Rome", 1)]),
    ],
)
def test_the_model_calls_and_then_answers(tiny, question, options, calls):
    seen = []
    messages = [{"role": "user", "content": question}]
    reply = tiny.act(messages, tools=[weather_tool(seen)], **PLAIN | options)
    assert (reply.content, reply.finish_reason, seen, len(messages)) == ("It is rainy.", "stop", calls, 1)


def test_the_last_step_s_calls_are_not_run(tiny, caplog):
    seen = []
    reply = tiny.act("What is the weather in Rome?", [weather_tool(seen)], max_steps=1, **PLAIN)
    assert (reply.finish_reason, seen) == ("tool_calls", []) and "max_steps=1" in caplog.text


def test_an_exception_goes_back_to_the_model(tiny):
    def get_weather(city: str, days: int = 1) -> str:
        """Get the weather."""
        raise LookupError(f"no station in {city}")

    prompts = []

    def chat(messages, tools, **options):
        prompts.append(tiny.detokenize(prompt_of(tiny, messages, tools=tools).ids))
        return tiny.chat(messages, tools, **options)

    act(chat, "What is the weather in Rome?", [get_weather], 2, PLAIN)
    assert "<tool_response>\nError: LookupError: no station in Rome\n</tool_response>" in prompts[1]


class Stay(pydantic.BaseModel):
    start: datetime.date
    town: str


def test_arguments_and_results_are_converted_even_under_a_running_loop():
    async def postpone(stay: Stay, days: int) -> Stay:
        return Stay(start=stay.start + datetime.timedelta(days), town=stay.town)

    async def in_a_notebook():
        return tool.run({"stay": {"start": "2024-02-28", "town": "Köln"}, "days": 2})

    tool = function_tool(postpone)
    assert asyncio.run(in_a_notebook()) == '{"start": "2024-03-01", "town": "Köln"}'
    assert tool.run({"days": "soon"}).startswith("Error: stay: Missing required argument; days: Input should be")


@pytest.mark.parametrize(
    "value, num_pictures", [(Image.new("RGB", (64, 64)), 1), ([{"type": "image", "image": "a.png"}], 0)]
)
def test_a_pillow_image_reaches_the_model_and_a_path_stays_text(tiny, value, num_pictures):
    result = function_tool(lambda: value).run({})
    messages = [{"role": "user", "content": "Hi"}, {"role": "tool", "content": result}]
    assert len(prompt_of(tiny, messages).pictures) == num_pictures


@pytest.mark.parametrize(
    "tools, max_steps, message",
    [
        ([{"name": "f"}], 1, "must be a Python function"),
        ([weather_tool([]), weather_tool([])], 1, "Two tools are named get_weather"),
        ([], 0, "max_steps must be"),
    ],
)
def test_bad_arguments(tiny, tools, max_steps, message):
    with pytest.raises(qwenlet.Error, match=message):
        tiny.act("Hi", tools, max_steps)
