"""What an endpoint is sent, and what is made of its answers."""

import json
import threading
from contextlib import closing

import pytest
from helpers import TINY, invoke, read_lines, relay, write_lines
from table_cases import TASKS

from qwenlet.chat.options import Options
from qwenlet.engine.sampling import Sampling
from qwenlet.jobs.answering.endpoint import Endpoint, EndpointError, Escalation
from qwenlet.jobs.tasks import Answer, AnswerCheck, Task

HELLO = [{"role": "user", "content": "Hello"}]


def saying(text):
    return 200, {}, json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})


def ask(respond, task):
    """Returns the answer, and the bodies that a stand-in API got."""
    with relay("", respond) as remote, closing(Endpoint(remote.url, "m")) as endpoint:
        return endpoint.answer(task), remote.seen


def test_every_sampling_option_is_sent_and_any_other_is_named(caplog):
    sampling = dict.fromkeys(Sampling.model_fields, 1) | {"logit_bias": {5: 2}}
    _, (body,) = ask(lambda *_: saying("Hi"), Task(HELLO, Options.of(sampling | {"think_budget": 9})))
    assert body == sampling | {"logit_bias": {"5": 2}, "messages": HELLO, "model": "m"}
    assert "runs without think_budget" in caplog.text


def test_a_field_that_the_endpoint_refuses_is_dropped_and_named(caplog):
    def strict(number, headers, body):
        refused = [name for name in ("top_k", "max_tokens") if name in body]
        return (400, {}, f"Unrecognized request argument supplied: {refused[0]}") if refused else saying("Hi")

    answer, seen = ask(strict, Task(HELLO, Options(top_k=5, max_tokens=9)))
    assert answer.content == "Hi" and seen[-1]["max_completion_tokens"] == 9
    assert "runs without top_k" in caplog.text and "max_tokens" not in caplog.text


def test_the_key_is_hidden_in_errors_and_never_in_answers(monkeypatch):
    monkeypatch.setenv("QWENLET_ENDPOINT_KEY", "none")
    assert ask(lambda *_: saying('{"risk": "none"}'), Task(HELLO))[0].content == '{"risk": "none"}'
    assert ask(lambda *_: (400, {}, "Bad key none"), Task(HELLO))[0].error.endswith("400: Bad key ***")


def test_only_the_named_pages_of_a_document_leave():
    part = {"type": "file", "file": str(TASKS / "../documents/three-pages.pdf"), "pages": "2"}
    _, (body,) = ask(lambda *_: saying("Two"), Task([{"role": "user", "content": [part]}]))
    (sent,) = body["messages"][0]["content"]
    assert "page two" in sent["text"] and "page one" not in sent["text"]


def test_a_label_is_taken_in_any_case():
    assert ask(lambda *_: saying("Bug."), Task(HELLO, Options(choices=["bug", "billing"])))[0].content == "bug"


def failing(status, message="No.", **fields):
    return status, {"Retry-After": "0"}, json.dumps({"error": {"message": message, **fields}})


def ended(reason, **fields):
    choice = {"message": {"content": "Half an"}, "finish_reason": reason, **fields}
    return 200, {"Retry-After": "0"}, json.dumps({"choices": [choice]})


NO_CREDIT = failing(402, "Insufficient credits.", code=402)
FLAGGED = failing(403, code=403, metadata={"reasons": ["violence"], "flagged_input": "Key limit exceeded"})


@pytest.mark.parametrize(
    "failure",
    [
        failing(200, code=502),
        (200, {"Retry-After": "0"}, '{"error": "Overloaded"}'),
        ended("error"),
        ended(None, error={"code": 429, "message": "Slow down."}),
        failing(429, code="rate_limit_exceeded"),
    ],
)
def test_a_passing_failure_is_tried_again_and_is_never_an_answer(failure):
    assert ask(lambda number, *_: failure if number < 3 else saying("Hi"), Task(HELLO))[0].content == "Hi"
    answer, seen = ask(lambda *_: failure, Task(HELLO))
    assert (answer.content, len(seen)) == ("", 7) and f"answered {failure[0]}: " in answer.error


@pytest.mark.parametrize(
    "failure, fix",
    [
        (NO_CREDIT, "Add credit"),
        (failing(200, code=402), "Add credit"),
        (failing(429, type="insufficient_quota", code="credit_balance_exhausted"), "Add credit"),
        (failing(429, code="insufficient_quota"), "Add credit"),
        (failing(403, metadata={"limit_source": "openrouter_guardrail_budget"}), "Add credit"),
        (failing(403, "Country, region, or territory not supported"), "Put its key"),
    ],
)
def test_a_failure_of_the_account_stops_all_requests(failure, fix):
    with relay("", lambda *_: failure) as remote, closing(Endpoint(remote.url, "m")) as endpoint:
        for _ in range(2):
            with pytest.raises(EndpointError, match=f"answered {failure[0]}.*{fix}"):
                endpoint.answer(Task(HELLO))
    assert len(remote.seen) == 1


@pytest.mark.parametrize(
    "failure", [FLAGGED, failing(403, "Request blocked: prompt injection patterns detected"), ended("content_filter")]
)
def test_moderation_fails_one_task(failure):
    answer, seen = ask(lambda *_: failure, Task(HELLO))
    assert answer.error and len(seen) == 1


@pytest.mark.parametrize(
    "refusal",
    [
        failing(400, "Unrecognized request argument supplied: reasoning_effort"),
        failing(400, "Unsupported value: 'reasoning_effort' does not support 'none' with this model."),
        failing(400, "Reasoning is mandatory for this endpoint and cannot be disabled."),
        failing(400, "Provider returned error", metadata={"raw": "Unsupported parameter: 'reasoning.effort'"}),
    ],
)
def test_a_refused_reasoning_effort_is_dropped_and_named(refusal, caplog):
    task = Task(HELLO, Options(think=False))
    answer, _ = ask(lambda _, __, body: refusal if "reasoning_effort" in body else saying("Hi"), task)
    assert answer.content == "Hi" and "runs without reasoning_effort" in caplog.text


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    "schema, is_strict",
    [
        ("supplier, total float, due date, size s|m, ids int[]", True),
        (closed(note={"anyOf": [TEXT, {"type": "null"}]}, allOf={"type": ["integer", "null"]}), True),
        (closed(line={"$ref": "#/$defs/line"}) | {"$defs": {"line": closed(item=TEXT)}}, True),
        (closed(line={"$ref": "#/$defs/line"}) | {"$defs": {"line": {"type": "object"}}}, False),
        (closed(note=TEXT) | {"required": []}, False),
        (closed(note=TEXT) | {"additionalProperties": True}, False),
        (closed(link=TEXT | {"format": "uri"}), False),
        (closed(note={"allOf": [TEXT]}), False),
        (closed(anything={}), False),
        (closed(tags={"type": "array"}), False),
        ({"type": "array", "items": TEXT}, False),
    ],
)
def test_a_schema_is_strict_if_it_qualifies(schema, is_strict):
    _, (body,) = ask(lambda *_: saying("{}"), Task(HELLO, Options.of({"schema": schema})))
    assert body["response_format"]["json_schema"].get("strict", False) == is_strict


def test_a_schema_that_is_refused_as_strict_is_sent_plainly(caplog):
    refusal = failing(400, "Invalid schema for response_format 'answer': too many enum values.")
    answer, seen = ask(lambda *_: refusal, Task(HELLO, Options.of({"schema": closed(note=TEXT)})))
    assert [body["response_format"]["json_schema"].get("strict") for body in seen] == [True, None]
    assert "too many enum" in answer.error and "runs without strict" in caplog.text


def question(body):
    return body["messages"][0]["content"]


def test_eval_keeps_what_was_paid_for_and_goes_on_after_a_402(tmp_path):
    rows = [{"prompt": name, "expected": "Hi"} for name in ("slow", "costly", "flagged", "flaky")]
    refused = threading.Event()

    def short_of_credit(number, headers, body):
        if question(body) == "slow":
            refused.wait(60)
            return saying("Hi")
        refused.set()
        return NO_CREDIT

    def topped_up(number, headers, body):
        return {"flagged": FLAGGED, "flaky": ended("error")}.get(question(body), saying("Hi"))

    respond = short_of_credit
    with relay("", lambda *request: respond(*request)) as remote:
        tasks = write_lines(tmp_path / "tasks.jsonl", rows)
        command = ["eval", tasks, "-m", f"{remote.url},model=m,parallel=2", "-o", tmp_path / "eval.html"]
        with pytest.raises(EndpointError, match="402"):
            invoke(*command)
        respond = topped_up
        invoke(*command)
    assert list(map(question, remote.seen)).count("slow") == 1
    (result,) = json.loads((tmp_path / "eval.json").read_text())["models"]
    assert (result["correct"], result["wrong"], result["errors"]) == (2, 0, 2)


def test_no_local_answer_that_was_taken_is_lost_to_a_402():
    answers = [Answer("unsure", confidence=0.1), *[Answer("sure", confidence=1)] * 50]
    waiting = iter([(Task(HELLO), answer) for answer in answers])
    settled = []
    with relay("", lambda *_: NO_CREDIT) as remote, closing(Endpoint(remote.url, "m")) as endpoint:
        escalation = Escalation(AnswerCheck(Options()), endpoint, 0.5)
        with pytest.raises(EndpointError, match="402"):
            settled.extend(escalation.settled(waiting))
    assert len(settled) + len(list(waiting)) == len(answers)


def test_batch_keeps_its_local_answers_and_goes_on_after_a_402(tmp_path):
    texts = [*["Give Peru as JSON."] * 8, "Count to 20.", "Count to 19."]
    source = write_lines(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    output = tmp_path / "out.jsonl"
    answers = dict.fromkeys(texts, NO_CREDIT)
    with relay("", lambda _, __, body: answers[question(body)]) as remote:
        command = ["batch", source, "-o", output, "-m", TINY, "--threads", 1, "--max-streams", 1, "--no-think"]
        command += ["--prompt", "{text}", "--schema", "country, capital", "--no-show-schema", "--max-tokens", 40]
        command += ["--min-confidence", 0.9, "--escalate", f"{remote.url},model=m,parallel=1", "--json"]
        with pytest.raises(EndpointError, match="402"):
            invoke(*command)
        assert len(remote.seen) == 1
        answers = {"Count to 20.": FLAGGED, "Count to 19.": saying('{"country": "a", "capital": "b"}')}
        totals = json.loads(invoke(*command))
    assert totals["kept"] > 0 and (totals["rows"], totals["failed"]) == (10, 1)
    *local, flagged, escalated = read_lines(output)
    assert {row["capital"] for row in local} == {"Lima"} and escalated["capital"] == "b" and "403" in flagged["error"]
