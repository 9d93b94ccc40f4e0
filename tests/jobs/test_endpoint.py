"""What an endpoint is sent, and what is made of its answers."""

import json
from contextlib import closing

from helpers import relay
from table_cases import TASKS

from qwenlet.chat.options import Options
from qwenlet.engine.sampling import Sampling
from qwenlet.jobs.answering.endpoint import Endpoint
from qwenlet.jobs.tasks import Task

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
