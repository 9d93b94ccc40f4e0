"""Chat completions, through OpenAI's client and a real server."""

import json

import openai
import pytest
from api_helpers import CHAT, CLOCK, COUNT, FRANCE, FUNCTION, QUESTION, Country, chunks_of, post
from helpers import CASES, WEATHER

BOTH = [*WEATHER, {"type": "function", "function": CLOCK}]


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


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def test_an_excluded_tool_is_shown_but_never_called(gpt, prompt_for):
    def called(choice):
        reply = gpt.chat.completions.create(tool_choice=choice, **request)
        return {call.function.name for call in reply.choices[0].message.tool_calls or []}

    request = {"model": "m", "messages": [QUESTION], "tools": BOTH, "temperature": 0, "max_tokens": 60}
    clock = {"type": "function", "function": {"name": "read_clock"}}
    weather = {"type": "function", "function": {"name": "get_weather"}}
    assert called(allowing("required", weather)) == {"get_weather"}
    assert called(allowing("required", clock)) == {"read_clock"}
    assert called({"type": "tool", "name": "read_clock"}) == {"read_clock"}
    assert called({"type": "any"}) == {"get_weather"}
    assert called(allowing("auto", clock)) <= {"read_clock"}
    assert called(allowing("auto")) == set()
    assert prompt_for(CHAT, request | {"tool_choice": allowing("auto", clock)}) == prompt_for(CHAT, request)
    with pytest.raises(openai.BadRequestError, match="read_mind"):
        called(allowing("auto", {"type": "function", "function": {"name": "read_mind"}}))


def test_the_older_functions_dialect(gpt):
    request = {"model": "m", "functions": [FUNCTION], "temperature": 0}
    (first,) = gpt.chat.completions.create(messages=[QUESTION], **request).choices
    call = first.message.function_call
    assert (first.finish_reason, call.name, call.arguments) == ("function_call", "get_weather", '{"city": "Oslo"}')
    assert first.message.tool_calls is None
    choices = [chunk.choices[0] for chunk in gpt.chat.completions.create(messages=[QUESTION], stream=True, **request)]
    pieces = [choice.delta.function_call for choice in choices if choice.delta.function_call]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == (call.name, call.arguments)
    assert choices[-1].finish_reason == "function_call"
    messages = [QUESTION, first.message, {"role": "function", "name": "get_weather", "content": "rainy"}]
    assert gpt.chat.completions.create(messages=messages, **request).choices[0].message.content == "It is rainy."
    refused = gpt.chat.completions.create(messages=[QUESTION], function_call="none", max_tokens=20, **request)
    assert refused.choices[0].message.function_call is None


def test_a_custom_tool_takes_text_that_follows_its_grammar(url, gpt, prompt_for):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "Os[a-z]{2}"}}
    request = {
        "model": "m",
        "messages": [QUESTION],
        "tools": [{"type": "custom", "custom": {"name": "get_weather", "format": grammar}}],
        "tool_choice": {"type": "custom", "custom": {"name": "get_weather"}},
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": 80,
    }
    message = gpt.chat.completions.create(**request).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input[:2], len(call.custom.input)) == (
        "custom",
        "get_weather",
        "Os",
        4,
    )
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks_of(post(url, CHAT, request | {"stream": True}).text)]
    pieces = [piece["custom"] for delta in deltas for piece in delta.get("tool_calls", [])]
    assert (pieces[0]["name"], "".join(piece["input"] for piece in pieces)) == ("get_weather", call.custom.input)
    result = {"role": "tool", "tool_call_id": call.id, "content": "rainy"}
    prompt = prompt_for(CHAT, request | {"messages": [QUESTION, message.to_dict(), result]})
    assert f"<function=get_weather>\n<parameter=input>\n{call.custom.input}\n</parameter>" in prompt


def test_a_base_url_without_v1(url):
    client = openai.OpenAI(base_url=url, api_key="none")
    reply = client.chat.completions.create(model="m", messages=FRANCE, temperature=0)
    response = client.responses.create(model="m", input=FRANCE, temperature=0)
    assert reply.choices[0].message.content == response.output_text == CASES["fact"]["raw"]
    assert client.responses.retrieve(response.id) == response


def test_progress_of_the_prefill_is_sent_when_asked(url):
    def progress(word, **more):
        messages = [{"role": "user", "content": word + " The road turns north." * 150}]
        body = {"messages": messages, "max_tokens": 1, "stream": True} | more
        return [
            chunk["prompt_progress"] for chunk in chunks_of(post(url, CHAT, body).text) if "prompt_progress" in chunk
        ]

    reports = progress("Asked.", return_progress=True)
    done = [report["processed"] for report in reports]
    assert done == sorted(done) and done[0] < done[-1] <= reports[0]["total"]
    assert not progress("Unasked.")


def test_an_earlier_refusal_stays_in_the_conversation(prompt_for):
    messages = [*FRANCE, {"role": "assistant", "content": None, "refusal": "I will not say."}, *COUNT]
    assert "<|im_start|>assistant\nI will not say.<|im_end|>" in prompt_for(CHAT, {"messages": messages})
