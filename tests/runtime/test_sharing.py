"""A model beside others: one backend, one cache budget, work in the background, and forked processes."""

import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
from helpers import CASES, TINY_FUSED, TINY_GGUF, WEATHER, as_raw, parts_of, wait_for
from stepping import assert_no_leak, engine_for, finish, generating, random_tokens

import qwenlet
from qwenlet.backends.native import NativeBackend
from qwenlet.chat.options import Options
from qwenlet.engine import turns
from qwenlet.engine.scheduler import MOST_IDLE
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings


@pytest.fixture(scope="module")
def pair():
    backend = NativeBackend(threads=2)
    with (
        LoadedModel(Settings(model=TINY_GGUF), MediaAccess(), backend) as first,
        LoadedModel(Settings(model=TINY_FUSED), MediaAccess(), backend) as second,
    ):
        yield first, second


def prepared(model, case):
    options = Options(
        tools=case["tools"], think=case["think"], max_tokens=case["max_tokens"], temperature=0, think_budget=-1
    )
    return model.prepare_chat(case["messages"], options)


def test_two_models_on_one_backend_answer_at_the_same_time(pair):
    submissions = [model.submit([prepared(model, case) for case in CASES.values()]) for model in pair]
    for submission in submissions:
        assert [as_raw(reply) for reply in submission.replies()] == [case["raw"] for case in CASES.values()]


def test_a_model_answers_while_another_on_its_backend_never_stops(pair):
    first, second = pair
    endless = first.prepare_chat("Hi", Options(ignore_eos=True, max_tokens=200_000))
    with first.submit([endless] * 4, {"progress"}) as submission:
        next(submission)
        (reply,) = second.generate([prepared(second, CASES["fact"])])
        assert reply.content == CASES["fact"]["raw"]
        assert first.stats().num_running == 4


def test_engines_get_equal_time_however_long_their_steps_are(monkeypatch):
    class Clock:
        now = 0

        @classmethod
        def perf_counter(cls):
            return cls.now

    monkeypatch.setattr(turns, "time", Clock)
    shared = turns.Turns()
    used = {1: 0, 20: 0}  # by the length of a step

    def engine(length):
        def step():
            while Clock.now < 2000 and not shared.gate.num_waiting:  # until the other is back in the queue
                time.sleep(0.001)
            Clock.now += length
            used[length] += length
            return Clock.now < 2000

        while Clock.now < 2000:
            shared.take(step)

    threads = [threading.Thread(target=engine, args=[length]) for length in used]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert abs(used[1] - used[20]) <= 40


def test_a_lower_cache_limit_drops_snapshots_and_cuts_off_no_request():
    engine = engine_for(TINY_GGUF, speculate=False)
    prompts = [random_tokens(seed, 250) for seed in range(3)]
    expected = [listener.tokens for listener in finish(engine, *(generating(prompt, 12) for prompt in prompts))]
    engine.cache.clear()
    finish(engine, generating(random_tokens(9, 100), 0))
    requests = [generating(prompt, 12) for prompt in prompts]
    engine.submit(*requests)
    engine.step()
    engine.limit_cache(0)
    engine.step()
    assert engine.cache.num_snapshots == 0 and len(engine.scheduler.running) == 3
    late = generating(prompts[0], 12)
    finish(engine, late)
    assert [request.listener.tokens for request in [*requests, late]] == [*expected, expected[0]]
    assert engine.pool.used_bytes == 0

    engine.limit_cache(10**9)
    engine.submit(*(generating(prompt, 2) for prompt in prompts))
    engine.step()
    assert len(engine.scheduler.running) == 3
    finish(engine)
    assert_no_leak(engine)


def test_an_idle_model_follows_its_cache_limit(pair):
    model, _ = pair
    for index in range(4):
        model.generate([model.prepare_chat(f"Q{index}", Options(max_tokens=1))])
    one_snapshot = model.facts.memory.sequence(1)
    model.limit_cache(2 * one_snapshot)
    wait_for(lambda: model.stats().cache_bytes == 2 * one_snapshot)
    model.limit_cache(model.cache_budget)


def test_a_request_for_no_tokens_only_prefills(pair):
    _, model = pair
    request = model.prepare_chat("Count to 7.", Options(max_tokens=1))
    (reply,) = model.generate([replace(request, max_tokens=0)])
    assert (reply.content, reply.finish_reason, reply.usage.completion_tokens) == ("", "length", 0)
    assert model.generate([request])[0].usage.cached_tokens >= reply.usage.prompt_tokens - 4


def test_finished_tool_loops_are_prepared_off_the_engine_s_thread_and_only_the_latest(monkeypatch):
    threads = []
    go_on = threading.Event()
    with qwenlet.load(TINY_GGUF, threads=1) as model:
        prompter = parts_of(model).preparer.prompter
        next_turn_start = prompter.next_turn_start

        def held_up(*arguments):
            threads.append(threading.current_thread().name)
            go_on.wait()
            return next_turn_start(*arguments)

        monkeypatch.setattr(prompter, "next_turn_start", held_up)
        try:
            for _ in range(MOST_IDLE + 4):
                assert model.chat(CASES["tool-result"]["messages"], WEATHER, temperature=0).finish_reason == "stop"
                wait_for(lambda: threads)
        finally:
            go_on.set()
        wait_for(lambda: not model._loaded._background.busy)
    assert threads == ["qwenlet-background"] * (1 + MOST_IDLE)


FORKING = """
import os, sys, qwenlet

def ask(model):
    return model.chat("What is the capital of France?", temperature=0).content

model = qwenlet.load(sys.argv[1], threads=2)
ask(model)
stream = model.stream("Count to 20.")
next(stream)
if os.fork():
    assert os.wait()[1] == 0
    print("parent:", ask(model))
    sys.exit()
for use in (lambda: ask(model), lambda: list(stream), lambda: model.logits([1])):
    try:
        use()
    except qwenlet.Error as error:
        print(error)
print(model.detokenize(model.tokenize("tokenized")))
model.close()
del model, stream
with qwenlet.load(sys.argv[1], threads=2) as own:
    print("child:", ask(own))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there is fork safe enough to be anyone's default")
def test_a_forked_process_is_told_to_load_its_own_model_and_can():
    done = subprocess.run([sys.executable, "-c", FORKING, TINY_GGUF], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    *refusals, tokenized, child, parent = done.stdout.splitlines()
    assert len(refusals) == 3 and all("forked" in line and "Load it inside the worker" in line for line in refusals)
    assert tokenized == "tokenized"
    assert child == "child: The capital of France is Paris."
    assert parent == "parent: The capital of France is Paris."
