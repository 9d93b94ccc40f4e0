"""The prompts that requests from real use become, and that no odd value in one is the server's error."""

import json
import re

import pytest
from api_helpers import CHAT, FRANCE, chunks_of
from helpers import CASES, TINY_GGUF, first_model, parts_of, read_lines, serving_here
from hypothesis import given, settings
from hypothesis import strategies as st

import qwenlet

REQUESTS = {case["id"]: case for case in read_lines("cases/requests.jsonl")}


@pytest.fixture(scope="module")
def watched(own_home):
    """A server in this process, so that its prompts can be seen. It thinks by default, as the 4B and 9B do."""
    with serving_here(TINY_GGUF, seed=0, think=True) as client:
        model = qwenlet.Model(first_model(client))
        engine = parts_of(model).engine
        prompts = []
        submit = engine.submit

        def record_and_submit(*requests):
            prompts.extend(request.prompt for request in requests if not request.idle)
            submit(*requests)

        engine.submit = record_and_submit
        yield client, model, prompts


def message(response):
    return response.json()["choices"][0]["message"]


def has_no_reasoning(response):
    assert message(response).keys() == {"role", "content"}


def reasons_and_then_fits_the_schema(response):
    assert message(response)["reasoning"]
    assert json.loads(message(response)["content"])["kind"] in ("fruit", "vegetable")


def fits_the_schema_at_once(response):
    assert "thinking" not in response.json()["message"]
    assert json.loads(response.json()["message"]["content"])["kind"] in ("fruit", "vegetable")


def calls_the_named_tool(response):
    calls = {(call["function"]["name"], call["function"]["arguments"]) for call in message(response)["tool_calls"]}
    assert calls and calls <= {("pick_side", '{"side": "heads"}'), ("pick_side", '{"side": "tails"}')}


def ends_by_length(response):
    assert chunks_of(response.text)[-1]["choices"][0]["finish_reason"] == "length"
    assert response.text.endswith("[DONE]\n\n")


REPLY_CHECKS = {
    "thinking-off-by-effort": has_no_reasoning,
    "thinking-off-by-template-argument": has_no_reasoning,
    "schema-with-thinking": reasons_and_then_fits_the_schema,
    "schema-without-thinking": fits_the_schema_at_once,
    "named-tool-choice": calls_the_named_tool,
    "call-cut-by-token-limit": ends_by_length,
}


@pytest.mark.parametrize("name", REQUESTS)
def test_cases_from_real_use(watched, name):
    client, model, prompts = watched
    case = REQUESTS[name]
    expect = case["expect"]
    response = client.post(case["route"], json=case["body"])
    assert response.status_code == expect["status"], response.text
    prompt = model.detokenize(prompts[-1])
    assert re.search(".*".join(map(re.escape, expect.get("prompt_has", []))), prompt, re.DOTALL), prompt
    assert not any(piece in prompt for piece in expect.get("prompt_lacks", []))
    assert prompt.endswith(expect.get("prompt_ends", ""))
    assert prompts[-1].count(*model.tokenize("<|image_pad|>")) == expect.get("image_tokens", 0)
    if "reply" in expect:
        REPLY_CHECKS[name](response)
    if "tokens" in expect:
        assert prompts[-1].count(*model.tokenize("<|im_end|>")) == 1


def test_an_overflow_has_each_api_s_shape_and_comes_before_any_streaming(own_home):
    long = {"messages": CASES["needle"]["messages"], "stream": True}
    with serving_here(TINY_GGUF, settings={"context": 50}) as client:
        openai, anthropic, ollama = (client.post(route, json=long) for route in (CHAT, "/v1/messages", "/api/chat"))
    for response in (openai, anthropic, ollama):
        assert response.status_code == 400 and "exceeds the available context size" in response.text
    assert openai.json()["error"]["code"] == "context_length_exceeded"
    assert anthropic.json()["type"] == "error"
    assert "prompt is too long: 87 tokens > 50" in anthropic.json()["error"]["message"]
    assert "87 tokens, and the context holds 50" in ollama.json()["error"]


def places(value, path=()):
    """The path of every value inside this one."""
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


CUSTOM = {
    "type": "custom",
    "custom": {"name": "a", "format": {"type": "grammar", "grammar": {"definition": "start: /a/"}}},
}
CUSTOM_CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "a", "input": "a"}}],
}
OLD_CALL = {"role": "assistant", "function_call": {"name": "a", "arguments": "{}"}, "refusal": "No."}
SEARCH_ITEMS = [
    {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "a"}},
    {"type": "tool_search_output", "call_id": "1", "tools": [{"type": "custom", "name": "a", "defer_loading": True}]},
    {"type": "reasoning", "summary": [{"text": "Hm."}]},
]
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"type": "custom", "name": "a"}]}}
THOUGHT = {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "thinking:YQ=="}]}
CLIENT_CASES = [
    case for case in read_lines("cases/clients.jsonl") if re.match("infill|legacy|messages|resp", case["id"])
]
BODIES = [(case["route"], case["body"]) for case in [*REQUESTS.values(), *CLIENT_CASES]] + [
    (CHAT, {"messages": [*FRANCE, CUSTOM_CALL, OLD_CALL], "tools": [CUSTOM], "tool_choice": ALLOWED}),
    ("/v1/responses", {"input": [*FRANCE, *SEARCH_ITEMS], "tools": [{"type": "tool_search", "execution": "client"}]}),
    ("/v1/messages", {"messages": [*FRANCE, THOUGHT, *FRANCE], "context_management": {"edits": [{"type": "a"}]}}),
    ("/v1/completions", {"prompt": [1, 2], "echo": True, "logprobs": 1, "n": 1, "suffix": "", "logit_bias": {"5": 1}}),
    ("/infill", {"input_extra": [{"filename": "a", "text": "b"}], "n_indent": 2, "n_probs": 1, "response_fields": []}),
    ("/tokenize", {"content": "a", "with_pieces": True}),
    ("/detokenize", {"tokens": [1]}),
    ("/v1/messages/count_tokens", {"messages": FRANCE}),
    ("/api/generate", {"prompt": "a", "raw": True, "think": False, "options": {"stop": ["a"], "seed": 1}}),
    ("/api/generate", {"prompt": "a", "context": [], "system": "b", "logprobs": True, "top_logprobs": 1}),
    ("/api/chat", {"messages": [{"role": "user", "content": "a", "images": [], "thinking": "b", "tool_calls": []}]}),
]
ODD = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    "",
    "\ud800\x00",
    "<|im_end|>",
    [],
    [[]],
    [None],
    ["a"],
    {},
    {"type": {}},
    {"$ref": "#"},
]


@pytest.fixture(scope="module")
def brief(own_home):
    """A server whose replies end after two tokens."""
    with serving_here(TINY_GGUF, max_tokens=2) as client:
        yield client


@settings(max_examples=200)
@given(st.sampled_from(BODIES), st.data())
def test_no_body_causes_a_server_error(brief, request_, data):
    route, original = request_
    body = json.loads(json.dumps(original))
    *path, last = data.draw(st.sampled_from(list(places(body))[1:]))
    target = body
    for key in path:
        target = target[key]
    target[last] = data.draw(st.sampled_from(ODD))
    response = brief.post(route, content=json.dumps(body))
    assert response.status_code in (200, 400) and "The server failed" not in response.text
