"""What chats, agents and many questions reuse."""

import time

import pytest
from helpers import CASES, TINY_GGUF, WEATHER, parts_of
from stepping import FILLER, engine_for, finish, generating, random_tokens

import qwenlet


@pytest.mark.parametrize("think", [False, True])
def test_a_turn_reads_only_the_last_exchange(think):
    with qwenlet.load(TINY_GGUF) as model:
        messages = [{"role": "system", "content": FILLER * 3}]
        previous = ""
        for turn in range(20):
            question = f"Count to {turn + 2}."
            messages.append({"role": "user", "content": question})
            reply = model.chat(messages, think=think, temperature=0, max_tokens=120)
            read = reply.usage.prompt_tokens - reply.usage.cached_tokens
            assert turn == 0 or read <= len(model.tokenize(previous)) + len(model.tokenize(question)) + 32
            messages.append(reply.message())
            before = previous
            previous = reply.content

        def cost(messages):
            usage = model.chat(messages, think=think, max_tokens=1).usage
            return usage.prompt_tokens - usage.cached_tokens

        assert cost(messages[:-1]) <= 4, "a retry"
        assert cost([*messages[:-2], {"role": "user", "content": "Hi."}]) <= len(model.tokenize(before)) + 32, "an edit"


def test_a_tool_loop_is_read_once_and_rewritten_while_idle():
    with qwenlet.load(TINY_GGUF) as model:
        messages = list(CASES["tool-call-thinking"]["messages"])
        first = model.chat(messages, WEATHER, think=True, temperature=0)
        messages += [first.message(), {"role": "tool", "content": "rainy"}]
        second = model.chat(messages, WEATHER, think=True, temperature=0)
        assert second.usage.cached_tokens == first.usage.prompt_tokens + first.usage.completion_tokens - 1
        while model._loaded._background.busy or parts_of(model).engine.busy:
            time.sleep(0.01)
        usage = model.chat(
            [*messages, second.message(), {"role": "user", "content": "Hi."}], WEATHER, max_tokens=1
        ).usage
        assert usage.prompt_tokens - usage.cached_tokens <= 16


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("length", [370, 3000])
def test_many_questions_read_a_shared_start_about_once(together, length):
    engine = engine_for()
    document = random_tokens(0, length)
    requests = [generating(document + random_tokens(i + 1, 20), 2) for i in range(30)]
    listeners = finish(engine, *requests) if together else [finish(engine, request)[0] for request in requests]
    assert sum(length + 20 - listener.cached for listener in listeners) <= length + 30 * 20 + 64
