"""`Model.act`, which runs Python functions as tools."""

import asyncio
import dataclasses
import datetime
import json
import threading

import httpx
import pydantic
import pytest
from helpers import TINY, TINY_GGUF, prompt_of, serving_here
from PIL import Image

import qwenlet
from qwenlet.agent.functions import function_tool
from qwenlet.agent.loop import ToolFailure
from qwenlet.agent.results import CUT_MARK
from qwenlet.chat.reply import Reply, ToolCall

PLAIN = {"think": False, "temperature": 0, "max_tokens": 100}
ROME = "What is the weather in Rome?"


@pytest.fixture(params=["act", "aact"])
def act(request):
    if request.param == "act":
        return qwenlet.Model.act
    return lambda *arguments, **options: asyncio.run(qwenlet.Model.aact(*arguments, **options))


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
def test_the_model_calls_and_then_answers(tiny, act, question, options, calls):
    seen = []
    messages = [{"role": "user", "content": question}]
    reply = act(tiny, messages, tools=[weather_tool(seen)], **PLAIN | options)
    assert (reply.content, reply.finish_reason, seen, len(messages)) == ("It is rainy.", "stop", calls, 1)
    assert [message["role"] for message in reply.messages] == ["assistant", *["tool"] * len(calls), "assistant"]
    assert reply.messages[-1] == reply.message() and not reply.notices
    assert tiny.chat(messages + reply.messages[:-1], [weather_tool([])], **PLAIN).content == "It is rainy."


def test_the_last_step_s_calls_are_not_run(tiny, caplog):
    seen = []
    reply = tiny.act("What is the weather in Rome?", [weather_tool(seen)], max_steps=1, **PLAIN)
    assert (reply.finish_reason, seen) == ("tool_calls", []) and "max_steps=1" in caplog.text


def test_an_exception_goes_to_the_model_and_the_user(tiny, act, caplog):
    def get_weather(city: str, days: int = 1) -> str:
        """Get the weather."""
        raise LookupError(f"no station in {city}")

    reply = act(tiny, ROME, [get_weather], 2, **PLAIN)
    assert reply.messages[1]["content"] == "Error: LookupError: no station in Rome"
    assert "get_weather failed" in reply.notices[0] and "no station in Rome" in caplog.text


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
    with pytest.raises(ToolFailure, match="stay: Missing required argument; days: Input should be"):
        tool.run({"days": "soon"})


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


def test_async_tools_share_a_client_across_calls_and_runs(tiny):
    async def get_weather(city: str, days: int = 1) -> str:
        """Get the weather."""
        (await client.get("/health")).raise_for_status()  # on a connection that is kept open
        return "rainy"

    with serving_here(TINY_GGUF) as server:
        client = httpx.AsyncClient(base_url=server.base_url, trust_env=False)
        for _ in range(3):
            reply = tiny.act(ROME, [get_weather], **PLAIN)
            assert (reply.content, reply.notices) == ("It is rainy.", [])
        function_tool(client.aclose).run({})


def test_aact_runs_async_tools_on_the_caller_s_loop_and_can_be_cancelled(tiny):
    async def main():
        called = asyncio.Future()

        async def get_weather(city: str, days: int = 1) -> str:
            """Get the weather."""
            called.set_result(asyncio.get_running_loop())
            await asyncio.Event().wait()

        acting = asyncio.create_task(tiny.aact(ROME, [get_weather], **PLAIN))
        assert await called is asyncio.get_running_loop()
        acting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await acting
        assert await function_tool(lambda: threading.get_ident()).arun({}) != str(threading.get_ident())

    asyncio.run(main())


def test_an_async_tool_that_exits_leaves_the_loop_running():
    async def leave():
        raise SystemExit(3)

    for _ in range(2):
        with pytest.raises(SystemExit):
            function_tool(leave).run({})


@pytest.fixture(scope="module")
def cramped():
    with qwenlet.load(TINY, threads=1, context=2000) as model:
        yield model


def calling(model, monkeypatch, steps):
    """Makes a model call `read` with each step's sizes. Every prompt is still prepared. Returns their lengths."""
    lengths = []

    def chat(messages, tools, **options):
        lengths.append(len(model._prepare(messages, tools, options).prompt.ids))
        if len(lengths) > len(steps):
            return Reply("Done.")
        calls = [ToolCall(str(size), "read", {"size": size}) for size in steps[len(lengths) - 1]]
        return Reply(tool_calls=calls, finish_reason="tool_calls")

    monkeypatch.setattr(model, "chat", chat)
    return lengths


@pytest.mark.parametrize("steps", [[[3000]], [[400_000]], [[1, 150, 3000]], [[400], [401], [402], [403], [1]]])
@pytest.mark.parametrize("word", ["sunny ", "晴れ "])
def test_long_results_are_cut_and_both_are_told(cramped, monkeypatch, steps, word):
    def read(size: int):
        return word * size

    lengths = calling(cramped, monkeypatch, steps)
    reply = cramped.act("Read.", [read])
    assert reply.content == "Done." and max(lengths) <= 1500 and "given only the first" in reply.notices[0]
    results = {
        int(message["tool_call_id"]): message["content"] for message in reply.messages if "tool_call_id" in message
    }
    assert any(result.endswith(CUT_MARK) for result in results.values()) and results.get(1, word) == word
    for size, result in results.items():
        start = result.removesuffix(CUT_MARK)
        assert start and read(size).startswith(start) and (start == read(size)) != result.endswith(CUT_MARK)


def test_the_model_answers_after_a_long_result(cramped, act):
    def get_weather(city: str, days: int = 1) -> str:
        """Get the weather."""
        return "sunny\n" * 3000

    reply = act(cramped, ROME, [get_weather], 2, **PLAIN | {"max_tokens": 60})
    assert reply.usage.prompt_tokens < 2000 - 60 and reply.messages[1]["content"].endswith(CUT_MARK)


def test_the_caller_s_messages_stay_as_they_are_and_a_long_question_is_an_error(cramped):
    messages = [{"role": "user", "content": "Hi"}, {"role": "tool", "content": "sunny " * 3000}]
    assert cramped.act(messages, [], max_tokens=1).notices and messages[1]["content"] == "sunny " * 3000
    with pytest.raises(qwenlet.Error, match="context holds 2,000"):
        cramped.act([{"role": "user", "content": "Hi " * 3000}, messages[1]], [])


def test_too_many_pictures_are_cut_and_the_transcript_is_json(cramped, monkeypatch):
    def read(size: int):
        return ["Frames:", *[Image.new("CMYK", (128, 128))] * size]

    lengths = calling(cramped, monkeypatch, [[200]])
    reply = cramped.act("Read.", [read])
    parts = json.loads(json.dumps(dataclasses.asdict(reply)))["messages"][1]["content"]
    assert max(lengths) <= 1500 and parts[1]["type"] == "image" and parts[-1]["text"] == CUT_MARK


@pytest.mark.slow
def test_a_real_model_finishes_a_task_of_two_tools():
    calls = []

    def get_price(item: str) -> dict:
        """Gives the price of an item in the shop."""
        calls.append(("get_price", item))
        return {"euros": 37}

    async def get_stock(item: str) -> dict:
        """Gives how many of an item the shop has."""
        calls.append(("get_stock", item))
        return {"in_stock": 214}

    with qwenlet.load("smollm3", threads=1, context=4096) as model:
        reply = model.act("What does a kettle cost, and how many are in stock?", [get_price, get_stock], **PLAIN)
    assert sorted(calls) == [("get_price", "kettle"), ("get_stock", "kettle")], reply.messages
    assert reply.finish_reason == "stop" and "37" in reply.content and "214" in reply.content, reply.messages
