"""The Messages API, through Anthropic's client and a real server."""

import pytest
from api_helpers import COUNT, FRANCE, FUNCTION, QUESTION
from helpers import CASES

from qwenlet.chat.options import Options
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.routes import GENERATING

ROUTE = "/v1/messages"
TOOL = {"name": "get_weather", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
FINDER = {"name": "find_tool", "input_schema": {"type": "object"}}
GREEDY = {"model": "m", "max_tokens": 200, "extra_body": {"temperature": 0}}


def with_result(**result):
    call = {"type": "tool_use", "id": "a", "name": "find_tool", "input": {}}
    block = {"type": "tool_result", "tool_use_id": "a"} | result
    return [QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [block]}]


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


def test_a_deferred_tool_enters_the_prompt_where_it_is_referred_to(claude, prompt_for):
    tools = [FINDER, TOOL | {"defer_loading": True}, FINDER | {"name": "never_found", "defer_loading": True}]
    before = prompt_for(ROUTE, {"messages": [QUESTION], "tools": tools})
    assert before == prompt_for(ROUTE, {"messages": [QUESTION], "tools": [FINDER]})
    messages = with_result(content=[{"type": "tool_reference", "tool_name": "get_weather"}] * 2)
    after = prompt_for(ROUTE, {"messages": messages, "tools": tools})
    assert after.startswith(before) and after.count('"city": {') == 1 and "never_found" not in after
    choice = {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True}
    assert (
        claude.messages.create(messages=messages, tools=tools, tool_choice=choice, **GREEDY).content[-1].input["city"]
    )


@pytest.mark.parametrize(
    "others, more",
    [
        ([], {}),
        ([FINDER, {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}], {}),
        ([FINDER], {"tool_choice": {"type": "tool", "name": "get_weather"}}),
    ],
)
def test_a_deferred_tool_that_nothing_would_load_is_offered(prompt_for, others, more):
    body = {"messages": [QUESTION], "tools": [*others, TOOL | {"defer_loading": True}]} | more
    assert '"name": "get_weather"' in prompt_for(ROUTE, body)


def test_the_model_is_told_that_a_tool_failed(prompt_for):
    assert "<tool_response>\nError: 404\n" in prompt_for(ROUTE, {"messages": with_result(content="404", is_error=True)})
    assert "<tool_response>\n404\n" in prompt_for(ROUTE, {"messages": with_result(content="404", is_error=False)})


def test_titles_sources_and_examples_reach_the_prompt(prompt_for):
    blocks = [
        {"type": "document", "title": "Lease", "context": "From 2019.", "source": {"type": "text", "data": "Rent: 5"}},
        {"type": "search_result", "title": "Tides", "source": "wiki/tides", "content": [{"type": "text", "text": "9"}]},
    ]
    tools = [TOOL | {"input_examples": [{"city": "Wick"}]}]
    prompt = prompt_for(ROUTE, {"messages": [{"role": "user", "content": blocks}], "tools": tools})
    assert "Lease\nFrom 2019.\nRent: 5\n\nTides\nwiki/tides\n9" in prompt and "Wick" in prompt


@pytest.mark.parametrize("default", [True, False])
def test_adaptive_thinking_follows_the_server_and_effort_sets_the_budget(served, default):
    def prepared(**fields):
        thinking_server = ServedModel("tiny", served.model, Options(think=default))
        return GENERATING[ROUTE](thinking_server, {"messages": FRANCE} | fields).prepare()[0]

    adaptive = prepared(thinking={"type": "adaptive"}, output_config={"effort": "low"})
    assert (adaptive.prompt.thinking, adaptive.options.think_budget) == (default, 1024)
    enabled = prepared(thinking={"type": "enabled", "budget_tokens": 77}, output_config={"effort": "max"})
    assert (enabled.prompt.thinking, enabled.options.think_budget) == (True, 77)
    assert not prepared().prompt.thinking


def test_omitted_thinking_is_hidden_and_still_reaches_the_next_step(claude, prompt_for):
    request = {"tools": [TOOL], "thinking": {"type": "enabled", "budget_tokens": 1024, "display": "omitted"}}
    with claude.messages.stream(messages=[QUESTION], **request, **GREEDY) as stream:
        thought, call = stream.get_final_message().content
    whole = claude.messages.create(messages=[QUESTION], **request, **GREEDY).content[0]
    assert (thought.thinking, thought.signature) == (whole.thinking, whole.signature) and not whole.thinking
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "rainy"}]}
    messages = [QUESTION, {"role": "assistant", "content": [thought.to_dict(), call.to_dict()]}, result]
    assert "<think>\nI need the tool.\n</think>" in prompt_for(ROUTE, request | {"messages": messages})


def test_no_tokens_only_fill_the_cache(claude):
    request = {"model": "m", "system": "The river bends twice. " * 80, "messages": FRANCE}
    warmed = claude.messages.create(max_tokens=0, **request)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    usage = claude.messages.create(max_tokens=1, **request).usage
    assert usage.cache_read_input_tokens > 0.9 * (warmed.usage.input_tokens + warmed.usage.cache_read_input_tokens)
    with claude.messages.stream(max_tokens=0, **request) as stream:
        assert stream.get_final_message().content == []


@pytest.mark.parametrize("title", [None, "Minutes.md"])
def test_a_document_s_title_is_its_file_name(prompt_for, title):
    source = {"type": "base64", "media_type": "text/plain", "data": "UmVudDogNQ=="}
    content = [{"type": "document", "title": title, "source": source}]
    prompt = prompt_for(ROUTE, {"messages": [{"role": "user", "content": content}]})
    assert "Rent: 5" in prompt and ("Minutes.md" in prompt) == bool(title)
