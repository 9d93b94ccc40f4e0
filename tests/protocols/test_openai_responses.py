"""The Responses API, through OpenAI's client and a real server."""

import json

import openai
import pytest
from api_helpers import CLOCK, FRANCE, FUNCTION, QUESTION, Country, chunks_of, post
from helpers import CASES

from qwenlet.core.errors import RequestError
from qwenlet.protocols.history import StoredResponse

ROUTE = "/v1/responses"
TOOL = {"type": "function", **FUNCTION}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Find tools.", "parameters": CLOCK["parameters"]}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"Tools of {name}.", "tools": list(tools)}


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
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "Oslo" | "Rome"'}
    events = gpt.responses.create(
        model="m",
        input=[QUESTION],
        tools=[{"type": "custom", "name": "get_weather", "format": grammar}],
        temperature=0,
        tool_choice="required",
        parallel_tool_calls=False,
        stream=True,
        max_output_tokens=99,
    )
    events = list(events)
    (call,) = events[-1].response.output
    assert call.type == "custom_tool_call" and call.input in ("Oslo", "Rome")
    assert [event.input for event in events if event.type == "response.custom_tool_call_input.done"] == [call.input]
    with pytest.raises(openai.BadRequestError, match="not held any more"):
        gpt.responses.create(model="m", input="Hi", previous_response_id="resp_0")


def test_tools_of_one_name_in_two_namespaces(gpt, prompt_for):
    request = {"model": "m", "tools": [namespace("sky", TOOL), namespace("sea", TOOL)], "temperature": 0}
    for name in ("sky", "sea"):
        choice = {"type": "function", "name": "get_weather", "namespace": name}
        forced = {"tool_choice": choice, "parallel_tool_calls": False, "max_output_tokens": 99}
        with gpt.responses.stream(input=[QUESTION], **request, **forced) as stream:
            call = stream.get_final_response().output[-1]
        assert (call.type, call.namespace, call.name) == ("function_call", name, "get_weather")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rainy"}
    prompt = prompt_for(ROUTE, request | {"input": [QUESTION, call.to_dict(), result]})
    assert "sky (get_weather): Tools of sky.\nsea (sea__get_weather): Tools of sea." in prompt
    assert "<function=sea__get_weather>" in prompt


def test_additional_tools_outlast_their_request(gpt):
    added = {"type": "additional_tools", "role": "developer", "tools": [TOOL]}
    first = gpt.responses.create(model="m", input=[added, *FRANCE], temperature=0)
    second = gpt.responses.create(
        model="m", input=[QUESTION], previous_response_id=first.id, tool_choice="required", temperature=0
    )
    assert second.output[0].name == "get_weather"


def test_a_tool_search_loads_a_deferred_tool_and_keeps_the_prompt_s_start(gpt, prompt_for):
    deferred = TOOL | {"defer_loading": True}
    request = {"model": "m", "tools": [SEARCH, deferred], "temperature": 0, "parallel_tool_calls": False}
    before = prompt_for(ROUTE, request | {"input": [QUESTION]})
    assert "get_weather" not in before
    search = gpt.responses.create(input=[QUESTION], tool_choice="required", **request).output[-1]
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {})
    found = {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": [deferred]}
    request["input"] = [QUESTION, search.to_dict(), found]
    after = prompt_for(ROUTE, request)
    assert after.startswith(before) and after.count('"name": "get_weather"') == 1
    call = gpt.responses.create(tool_choice={"type": "function", "name": "get_weather"}, **request).output[-1]
    assert call.name == "get_weather"
    assert "get_weather" in prompt_for(ROUTE, {"input": "Hi", "tools": [{"type": "tool_search"}, deferred]})


@pytest.mark.parametrize("reference", [{"type": "item_reference"}, {}])
def test_a_reference_stands_for_a_stored_item(gpt, reference):
    settings = {"model": "m", "temperature": 0, "reasoning": {"effort": "low"}, "tools": [TOOL]}
    first = gpt.responses.create(input=[QUESTION], **settings)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "rainy"}
    references = [reference | {"id": item.id} for item in first.output]
    by_reference = gpt.responses.create(input=[QUESTION, *references, result], **settings)
    in_full = gpt.responses.create(input=[QUESTION, *first.output, result], **settings)
    assert by_reference.output_text == "It is rainy."
    assert by_reference.usage.input_tokens == in_full.usage.input_tokens


def test_fetching_and_deleting_a_response(gpt):
    with gpt.responses.stream(model="m", input=FRANCE, temperature=0, metadata={"job": "7"}) as stream:
        made = stream.get_final_response()
    fetched = gpt.responses.retrieve(made.id)
    assert (fetched.output_text, fetched.metadata, fetched.usage) == (CASES["fact"]["raw"], {"job": "7"}, made.usage)
    gpt.responses.delete(made.id)
    unstored = gpt.responses.create(model="m", input=FRANCE, store=False)
    for gone in (made, unstored):
        with pytest.raises(openai.NotFoundError):
            gpt.responses.retrieve(gone.id)
        with pytest.raises(openai.NotFoundError):
            gpt.responses.delete(gone.id)
        with pytest.raises(openai.BadRequestError, match=f"item_reference '{gone.output[0].id}' is not held"):
            gpt.responses.create(model="m", input=[{"type": "item_reference", "id": gone.output[0].id}])


@pytest.mark.parametrize(
    "padding, limit", [("x" * (1 << 20), "64 MiB"), ([[]] * 1000, "200,000 lists")], ids=["bytes", "lists"]
)
def test_references_cannot_expand_without_limit(served, prepare, padding, limit):
    item = json.dumps({"role": "assistant", "content": "", "padding": padding})
    served.history.save("resp_1", StoredResponse("{}", [], {"msg_1": item}))
    with pytest.raises(RequestError, match=f"more than {limit}"):
        prepare(ROUTE, {"input": [{"id": "msg_1"}] * 10_000})


def test_logprobs_pass_the_client_s_checks(gpt):
    request = {"model": "m", "input": FRANCE, "temperature": 0, "include": ["message.output_text.logprobs"]}
    whole = gpt.responses.create(top_logprobs=2, **request).output[0].content[0]
    assert "".join(entry.token for entry in whole.logprobs) == whole.text
    assert {len(entry.top_logprobs) for entry in whole.logprobs} == {2}
    events = list(gpt.responses.create(stream=True, **request))
    streamed = [entry for event in events if event.type == "response.output_text.delta" for entry in event.logprobs]
    assert [entry.token for entry in streamed] == [entry.token for entry in whole.logprobs]


def test_a_call_that_was_cut_is_never_done(url):
    body = {"input": [QUESTION], "tools": [TOOL], "temperature": 0, "stream": True}
    needed = chunks_of(post(url, ROUTE, body).text)[-1]["response"]["usage"]["output_tokens"]
    events = chunks_of(post(url, ROUTE, body | {"max_output_tokens": needed * 2 // 3}).text)
    kinds = [event["type"] for event in events]
    assert "response.output_item.added" in kinds and "response.output_item.done" not in kinds
    assert (kinds[-1], events[-1]["response"]["output"][0]["status"]) == ("response.incomplete", "incomplete")
