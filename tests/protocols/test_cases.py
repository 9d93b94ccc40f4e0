"""Requests that agents and applications really send, against a real server."""

import json

import jsonschema
import pytest
from api_helpers import chunks_of, post
from helpers import read_lines, serving

CASES = {case["id"]: case for name in ("clients", "answers") for case in read_lines(f"cases/{name}.jsonl")}
SCHEMA_CASES = [name for name, case in CASES.items() if "validate" in json.dumps(case["expect"])]


def send(url, name, **changes):
    response = post(url, CASES[name]["route"], CASES[name]["body"] | changes)
    assert response.status_code == 200, response.text
    return chunks_of(response.text) if changes.get("stream") else response.json()


def calls_of(answer):
    calls = answer["choices"][0]["message"].get("tool_calls", [])
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


@pytest.fixture(scope="module")
def smollm2_url(smollm2_folder):
    with serving(model="smollm2") as server:
        yield server.url


def test_infill(url):
    answer = send(url, "infill", temperature=0)
    assert answer["content"] and 0 < answer["tokens_predicted"] <= 8


def test_legacy_functions(url):
    call = send(url, "legacy-functions", temperature=0, max_tokens=60)["choices"][0]["message"]["function_call"]
    assert call == {"name": "get_weather", "arguments": '{"city": "Rome"}'}


def test_adaptive_thinking(url):
    assert send(url, "messages-adaptive-effort")["content"] == [
        {"type": "text", "text": "The capital of Japan is Tokyo."}
    ]


def test_tool_reference(url):
    send(url, "messages-tool-reference")
    choice = {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True}
    answer = send(url, "messages-tool-reference", tool_choice=choice, max_tokens=99, temperature=0)
    assert answer["content"][-1]["name"] == "get_weather"


@pytest.mark.parametrize("name", ["responses-additional-tools", "responses-namespace-tools"])
def test_tools_in_a_namespace(url, name):
    (call,) = send(url, name, temperature=0)["output"]
    assert (call["namespace"], call["name"], call["arguments"]) == ("mcp__sky", "get_weather", '{"city": "Rome"}')


def test_item_reference(url):
    greeting, reference, question = CASES["responses-item-reference"]["body"]["input"]
    (item,) = send(url, "responses-item-reference", input=[greeting], temperature=0)["output"]
    answer = send(
        url, "responses-item-reference", input=[greeting, reference | {"id": item["id"]}, question], temperature=0
    )
    assert answer["output"][0]["content"][0]["text"] == "Your name is Carol."


@pytest.mark.parametrize("name", ["tool-minlength", "tool-maxlength-strict"])
def test_string_bounds_in_a_tool(url, name):
    assert calls_of(send(url, name, temperature=0)) == [("get_weather", {"city": "Rome"})]


def test_a_loop_is_cut(url):
    (choice,) = send(url, "answer-loop-no-limit", max_tokens=2000)["choices"]
    assert (choice["finish_reason"], choice["answer_cut"]) == ("length", "repetition")


def test_logprobs_with_a_stop_string(url):
    (choice,) = send(url, "logprobs-with-stop-string")["choices"]
    spelled = [entry["bytes"] for entry in choice["logprobs"]["content"]]
    assert b"".join(map(bytes, spelled)).decode() == choice["message"]["content"] == "1, 2, 3"
    parts = [chunk["choices"][0].get("logprobs") for chunk in send(url, "logprobs-with-stop-string", stream=True)]
    assert [entry["bytes"] for part in parts if part for entry in part["content"]] == spelled


def test_ollama_logprobs(url):
    answer = send(url, "ollama-generate-logprobs")
    assert b"".join(bytes(entry["bytes"]) for entry in answer["logprobs"]).decode() == answer["response"] != ""


def test_ollama_context(url):
    context = send(url, "ollama-generate-returns-context")["context"]
    assert (
        "Alice" in send(url, "ollama-generate-returns-context", prompt="What is my name?", context=context)["response"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEMA_CASES)
def test_a_good_ending_means_that_the_schema_holds(smollm2_url, name):
    body = CASES[name]["body"]
    response = post(smollm2_url, CASES[name]["route"], body)
    answer = response.json()
    if response.status_code == 422:
        assert answer["error"]["schema_error"]
        return
    (choice,) = answer["choices"]
    assert "schema_error" not in choice
    if choice["finish_reason"] == "stop":
        jsonschema.validate(json.loads(choice["message"]["content"]), body["response_format"]["json_schema"]["schema"])
    if choice["finish_reason"] == "tool_calls":
        for _, arguments in calls_of(answer):
            jsonschema.validate(arguments, body["tools"][0]["function"]["parameters"])


@pytest.mark.slow
def test_a_real_model_s_loop_is_cut_and_no_tag_leaks(smollm2_url):
    answer = send(smollm2_url, "answer-loops-on-empty-rows")
    assert answer["choices"][0]["answer_cut"] == "repetition" and answer["usage"]["completion_tokens"] < 500
    assert not send(smollm2_url, "smollm2-tag-leak")["choices"][0]["message"]["content"]
