"""The official clients against a real server. The OpenAI and Anthropic ones check every field against their types."""

import json

import anthropic
import numpy as np
import ollama
import openai
import pydantic
import pytest
from helpers import CASES, WEATHER

FUNCTION = WEATHER[0]["function"]
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
FRANCE, COUNT = CASES["fact"]["messages"], CASES["count"]["messages"]


class Country(pydantic.BaseModel):
    country: str
    capital: str


@pytest.fixture
def gpt(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def claude(url):
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)


def test_openai_tool_loop(gpt):
    settings = {
        "model": "any name",
        "temperature": 0,
        "reasoning_effort": "low",
        "stream_options": {"include_usage": True},
        "tools": [{"type": "function", "function": FUNCTION}],
    }
    with gpt.chat.completions.stream(messages=[QUESTION], **settings) as stream:
        first = stream.get_final_completion()
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (first.choices[0].finish_reason, message.reasoning_content) == ("tool_calls", "I need the tool.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    assert first.usage.completion_tokens_details.reasoning_tokens > 0
    messages = [QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "rainy"}]
    with gpt.chat.completions.stream(messages=messages, **settings) as stream:
        second = stream.get_final_completion()
    assert second.choices[0].message.content == "It is rainy."
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens


def test_openai_parallel_calls_stream_their_arguments(gpt):
    request = {"model": "m", "temperature": 0, "tools": WEATHER, "messages": CASES["two-tool-calls"]["messages"]}
    deltas = [
        call
        for chunk in gpt.chat.completions.create(stream=True, **request)
        for call in chunk.choices[0].delta.tool_calls or []
    ]
    streamed = ["".join(delta.function.arguments for delta in deltas if delta.index == index) for index in (0, 1)]
    whole = gpt.chat.completions.create(**request).choices[0].message
    assert (
        streamed
        == [call.function.arguments for call in whole.tool_calls]
        == ['{"city": "Cairo"}', '{"city": "Berlin"}']
    )
    assert whole.content is None and len(deltas) > 10


def test_openai_choices_logprobs_and_formats(gpt):
    assert [model.id for model in gpt.models.list()] == [gpt.models.retrieve("x").id] == ["tiny-qwen35-Q4_K_M"]
    request = {"model": "m", "messages": COUNT, "n": 3, "seed": 1, "temperature": 9, "max_completion_tokens": 9}
    request["logit_bias"] = dict.fromkeys(("16", "17", "18"), 100)  # among many near ties, rounding would decide
    first, second = ([c.message.content for c in gpt.chat.completions.create(**request).choices] for _ in range(2))
    assert first == second and len(set(first)) == 3
    request = {"model": "m", "messages": FRANCE, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = gpt.chat.completions.create(**request).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in gpt.chat.completions.create(stream=True, **request)]
    assert (
        "".join(entry.token for entry in whole)
        == "".join(e.token for c in chunks if c for e in c.content)
        == CASES["fact"]["raw"]
    )
    assert all(entry.top_logprobs[0].logprob == entry.logprob > entry.top_logprobs[1].logprob for entry in whole)
    parsed = gpt.chat.completions.parse(
        model="m", messages=CASES["json"]["messages"], response_format=Country, temperature=0
    )
    assert parsed.choices[0].message.parsed == Country(country="Peru", capital="Lima")
    looping = gpt.chat.completions.create(
        model="m", messages=CASES["thinking-loop"]["messages"], reasoning_effort="high", temperature=0, max_tokens=500
    )
    assert looping.choices[0].thinking_cut == "repetition" and looping.choices[0].message.content


def test_openai_completions(gpt):
    from helpers import TINY_GGUF

    import qwenlet

    prompt = "<|im_start|>user\nCount to 5.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n1, 2,"
    with qwenlet.load(TINY_GGUF) as model:
        ids = model.tokenize(prompt)
        logits = model.logits(ids)[:, :1186].astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[np.arange(len(ids) - 1), ids[1:]]
    lax = openai.OpenAI(base_url=gpt.base_url, api_key="none")  # its types lack the nulls that the real API sends
    assert [
        choice.text for choice in gpt.completions.create(model="m", prompt=[ids, ids[:-3]], temperature=0).choices
    ] == [" 3, 4, 5.", " 2, 3, 4, 5."]
    assert (
        "".join(
            c.choices[0].text
            for c in lax.completions.create(model="m", prompt=prompt, temperature=0, stream=True, stop="5")
        )
        == " 3, 4, "
    )
    (scored,) = lax.completions.create(model="m", prompt=ids, max_tokens=0, echo=True, logprobs=1).choices
    assert scored.text == "".join(scored.logprobs.tokens) == prompt and scored.logprobs.token_logprobs[0] is None
    assert scored.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.02)
    assert (
        gpt.completions.create(
            model="m", prompt=prompt, max_tokens=40, extra_body={"ignore_eos": True}
        ).usage.completion_tokens
        == 40
    )


@pytest.mark.parametrize("stateless", [True, False])
def test_responses_tool_loop(gpt, stateless):
    settings = {
        "model": "m",
        "temperature": 0,
        "reasoning": {"effort": "low"},
        "tools": [{"type": "function", **FUNCTION}],
    }
    with gpt.responses.stream(input=[QUESTION], **settings) as stream:
        events, first = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    reasoning, call = first.output
    assert (reasoning.summary[0].text, json.loads(call.arguments)) == ("I need the tool.", {"city": "Oslo"})
    assert (
        "".join(event.delta for event in events if event.type == "response.function_call_arguments.delta")
        == call.arguments
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rainy"}
    settings |= (
        {"input": [QUESTION, *first.output, result]}
        if stateless
        else {"input": [result], "previous_response_id": first.id}
    )
    with gpt.responses.stream(**settings) as stream:
        second = stream.get_final_response()
    assert second.output_text == gpt.responses.create(**settings).output_text == "It is rainy."
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens


def test_responses_formats_limits_and_free_text_tools(gpt):
    assert (
        gpt.responses.parse(
            model="m", input="Give Peru as JSON.", text_format=Country, temperature=0
        ).output_parsed.capital
        == "Lima"
    )
    cut = gpt.responses.create(model="m", input="Count to 20.", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    events = gpt.responses.create(
        model="m",
        input=[QUESTION],
        tools=[{"type": "custom", "name": "get_weather"}],
        temperature=0,
        tool_choice="required",
        parallel_tool_calls=False,
        stream=True,
        max_output_tokens=99,
    )
    (call,) = list(events)[-1].response.output
    assert call.type == "custom_tool_call" and call.input
    with pytest.raises(openai.BadRequestError, match="not held any more"):
        gpt.responses.create(model="m", input="Hi", previous_response_id="resp_0")


def test_anthropic_tool_loop(claude):
    tools = [{"name": "get_weather", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}]
    settings = {"model": "claude", "tools": tools, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    greedy = {"max_tokens": 2000, "extra_body": {"temperature": 0}}
    with claude.messages.stream(messages=[QUESTION], **settings, **greedy) as stream:
        first = stream.get_final_message()
    thought, call = first.content
    assert (first.stop_reason, thought.thinking, call.input) == ("tool_use", "I need the tool.", {"city": "Oslo"})
    counted = claude.messages.count_tokens(messages=[QUESTION], **settings).input_tokens
    assert (
        counted
        == first.usage.input_tokens + first.usage.cache_read_input_tokens
        == CASES["tool-call-thinking"]["prompt_tokens"]
    )
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "rainy"}]}
    messages = [QUESTION, {"role": "assistant", "content": first.content}, result]
    with claude.messages.stream(messages=messages, **settings, **greedy) as stream:
        second = stream.get_final_message()
    assert (
        second.content[-1].text
        == claude.messages.create(messages=messages, **settings, **greedy).content[-1].text
        == "It is rainy."
    )
    assert second.stop_reason == "end_turn" and second.usage.cache_read_input_tokens > counted


def test_anthropic_stops_and_prefill(claude):
    messages = [*COUNT, {"role": "assistant", "content": "1, 2,"}]
    reply = claude.messages.create(
        model="m", messages=messages, max_tokens=99, stop_sequences=["5"], extra_body={"temperature": 0}
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" 3, 4, ", "stop_sequence", "5")
    assert claude.messages.create(model="m", messages=COUNT, max_tokens=2).stop_reason == "max_tokens"


def test_ollama(url):
    client, greedy = ollama.Client(url), {"options": {"temperature": 0, "num_predict": -1}}
    (listed,) = client.list().models
    assert listed.model == client.ps().models[0].model and "tools" in client.show(listed.model).capabilities
    chunks = list(client.chat("m", [QUESTION], tools=WEATHER, think=True, stream=True, **greedy))
    thinking, (call,) = (
        "".join(c.message.thinking or "" for c in chunks),
        [call for c in chunks for call in c.message.tool_calls or []],
    )
    assert (thinking, call.function.arguments, chunks[-1].done_reason) == ("I need the tool.", {"city": "Oslo"}, "stop")
    messages = [
        QUESTION,
        {"role": "assistant", "thinking": thinking, "tool_calls": [call]},
        {"role": "tool", "content": "rainy"},
    ]
    assert (
        "".join(c.message.content for c in client.chat("m", messages, tools=WEATHER, think=True, stream=True, **greedy))
        == "It is rainy."
    )
    assert client.generate("m", FRANCE[0]["content"], **greedy).response == CASES["fact"]["raw"]
    assert json.loads(client.generate("m", "Give Peru as JSON.", format="json", **greedy).response)["capital"] == "Lima"
    assert client.generate("m").done_reason == "load"
    with pytest.raises(ollama.ResponseError, match="top_p must be"):
        client.generate("m", "Hi", options={"top_p": 3})


def test_a_langchain_agent(url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    asked = []

    def get_weather(city: str, days: int = 1) -> str:
        """Get the weather."""
        asked.append((city, days))
        return "rainy"

    agent = create_agent(ChatOpenAI(base_url=f"{url}/v1", api_key="none", model="m", temperature=0), [get_weather])
    chunks = [chunk for chunk, _ in agent.stream({"messages": CASES["tool-call"]["messages"]}, stream_mode="messages")]
    assert asked == [("Rome", 3)]
    assert "".join(chunk.content for chunk in chunks if chunk.type == "AIMessageChunk") == "It is rainy."
