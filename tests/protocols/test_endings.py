"""How each API says that a reply or a request went wrong, and that logprobs do not depend on streaming."""

import json
import logging
import math
import re

import pytest
from api_helpers import CHAT, COUNT, FUNCTION, QUESTION, SMALLEST_BODIES, body_for, chunks_of, post, strict_json

from qwenlet.chat.reply import Event, Reply, TokenChance, ToolCall
from qwenlet.core.errors import ClosedError, ContextError, DownloadError, ModelError, RequestError, ResourceError
from qwenlet.protocols.errors import describe, diagnose
from qwenlet.protocols.routes import GENERATING

# Where each API gives the reason for a reply's end, and its words for a good and a cut one.
REASONS = {
    CHAT: ("finish_reason", "stop", "length"),
    "/v1/completions": ("finish_reason", "stop", "length"),
    "/v1/responses": ("status", "completed", "incomplete"),
    "/v1/messages": ("stop_reason", "end_turn", "max_tokens"),
    "/api/chat": ("done_reason", "stop", "length"),
    "/api/generate": ("done_reason", "stop", "length"),
    "/infill": ("stop_type", "eos", "limit"),
}
ASK_LOGPROBS = {
    CHAT: {"logprobs": True, "top_logprobs": 2},
    "/v1/completions": {"logprobs": 2},
    "/v1/responses": {"top_logprobs": 2},
    "/api/chat": {"logprobs": True, "top_logprobs": 2},
    "/api/generate": {"logprobs": True, "top_logprobs": 2},
    "/infill": {"n_probs": 2},
}


def answer(served, route, body, reply, events=()):
    """The objects in which an exchange would send this reply."""
    exchange = GENERATING[route](served, body)
    requests = exchange.prepare()
    if not exchange.stream:
        return [strict_json(json.dumps(exchange.whole([reply])))]
    pieces = list(exchange.opening(requests))
    for event in [*events, Event("done", reply=reply)]:
        pieces += exchange.chunks(0, event)
    return chunks_of("".join([*pieces, *exchange.closing([reply])]))


def ending_of(route, objects):
    """The object that has the reason for the end."""
    last = objects[-1]
    if route == "/v1/messages" and len(objects) > 1:
        return objects[-2]["delta"]
    if route == "/v1/responses":
        return last.get("response", last)
    return last["choices"][0] if "choices" in last else last


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", REASONS)
def test_a_cut_reply_is_never_shown_as_good(served, route, stream):
    def ending(**fields):
        objects = answer(served, route, body_for(route, stream=stream), Reply("a", **fields), [Event("content", "a")])
        return ending_of(route, objects)

    key, good, cut = REASONS[route]
    assert ending()[key] == good
    looped = ending(finish_reason="length", answer_cut="repetition")
    assert (looped[key], looped["answer_cut"]) == (cut, "repetition")


def test_responses_never_hand_over_a_call_that_fails_its_schema(served):
    calls = [ToolCall(name, "get_weather", {"city": name}) for name in "ab"]
    events = [Event(kind, call=call) for call in calls for kind in ("tool_call", "arguments")]
    body = {"input": [QUESTION], "tools": [{"type": "function", **FUNCTION, "strict": True}], "stream": True}

    def kinds(**fields):
        return [
            event["type"] for event in answer(served, "/v1/responses", body, Reply(tool_calls=calls, **fields), events)
        ]

    assert kinds(finish_reason="tool_calls").count("response.output_item.done") == 2
    assert kinds(finish_reason="invalid", schema_error="No.").count("response.output_item.done") == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", SMALLEST_BODIES)
def test_what_a_document_left_out_reaches_the_client(served, route, stream):
    objects = answer(served, route, body_for(route, stream=stream), Reply(notices=["Page 2 is blank."]))
    assert json.dumps(objects).count('"notices": ["Page 2 is blank."]') == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ASK_LOGPROBS)
def test_an_impossible_token_is_not_infinity(served, route, stream):
    chances = [TokenChance(5, -math.inf, [(6, math.nan)])]
    body = body_for(route, stream=stream, **ASK_LOGPROBS[route])
    objects = answer(served, route, body, Reply("a", logprobs=chances), [Event("content", "a", logprobs=chances)])
    assert "-9999.0" in json.dumps(objects)


def logprobs_in(route, piece):
    """The tokens and logprobs in a whole answer or in a chunk."""
    if route == "/v1/completions":
        logprobs = piece["choices"][0]["logprobs"]
        return list(zip(logprobs["tokens"], logprobs["token_logprobs"]))
    if route == CHAT:
        entries = (piece["choices"][0].get("logprobs") or {}).get("content", [])
    elif route == "/v1/responses" and "output" in piece:
        entries = piece["output"][0]["content"][0]["logprobs"]
    elif route == "/v1/responses":
        entries = piece["logprobs"] if piece["type"] == "response.output_text.delta" else []
    else:
        entries = piece.get("logprobs", [])
    return [(bytes(entry["bytes"]).decode(), entry["logprob"]) for entry in entries]


@pytest.mark.parametrize("stop, text", [(", 4", "1, 2, 3"), (", 5.!", "1, 2, 3, 4, 5.")])
@pytest.mark.parametrize("route", [route for route in ASK_LOGPROBS if route != "/infill"])
def test_logprobs_spell_the_answer_streamed_or_not(url, route, stop, text):
    question = "Count to 5."
    asked = {
        "/v1/completions": {
            "prompt": f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        },
        "/v1/responses": {"input": question},
        "/api/generate": {"prompt": question},
    }.get(route, {"messages": [COUNT[0] | {"content": question}]})
    body = body_for(route, {"temperature": 0, "stop": [stop]}, **ASK_LOGPROBS[route], **asked)
    whole = logprobs_in(route, post(url, route, body).json())
    chunks = chunks_of(post(url, route, body | {"stream": True}).text)
    streamed = [entry for chunk in chunks for entry in logprobs_in(route, chunk)]
    assert "".join(token for token, _ in whole) == text
    assert streamed == [(token, pytest.approx(logprob, abs=0.01)) for token, logprob in whole]


@pytest.mark.parametrize("route", [CHAT, "/v1/messages", "/api/chat"])
@pytest.mark.parametrize(
    "error, status, words",
    [
        (RequestError("Bad."), 400, "Bad."),
        (ContextError(9, 8), 400, "exceeds the available context size"),
        (ModelError("w.gguf is cut short."), 500, "w.gguf is cut short."),
        (DownloadError("The hub answered 403."), 502, "The hub answered 403."),
        (ResourceError("Memory is short."), 503, "Memory is short."),
        (MemoryError(), 503, "ran out of memory"),
        (ClosedError(), 503, "Send the request again"),
        (OSError(28, "No space left on device"), 500, "No space left on device"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_error_has_its_status_and_its_cause(route, error, status, words):
    given_status, body = describe(route, error)
    assert given_status == status and words in json.dumps(body)
    assert ("invalid_request_error" in json.dumps(body)) == (status == 400 and route != "/api/chat")


def test_the_overflow_has_the_words_that_claude_code_reads():
    message = describe("/v1/messages", ContextError(1200, 1000))[1]["error"]["message"]
    assert re.match(r"prompt is too long: 1200 tokens > 1000 maximum", message)


def test_no_prompt_reaches_the_log_through_an_error(caplog):
    with caplog.at_level(logging.ERROR, "qwenlet"):
        status, body = describe(CHAT, KeyError("my secret"))
    assert status == 500 and "secret" not in json.dumps(body) + caplog.text + diagnose(RequestError("my secret")).cause
