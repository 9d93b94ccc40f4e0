"""A model beside others: one backend, one cache budget, work in the background, and forked processes."""

import itertools
import random
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
from helpers import CASES, TINY_FUSED, TINY_GGUF, WEATHER, as_raw, parts_of, wait_for
from stepping import assert_no_leak, engine_for, finish, generating, random_tokens, set_budget, without_arithmetic

import qwenlet
from qwenlet.backends.native import NativeBackend
from qwenlet.chat.options import Options
from qwenlet.chat.prompt import Prompt
from qwenlet.diagnostics.description import describe_model
from qwenlet.engine import fairness, turns
from qwenlet.engine.scheduler import MOST_IDLE, RETRY_STEPS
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


def neighbours(count, num_tokens):
    """Engines with no arithmetic, under one budget that holds a sequence of this length."""
    engines = [without_arithmetic(engine_for(TINY_GGUF, speculate=False)) for _ in range(count)]
    for engine in engines:
        set_budget(engine, engine.pool.bytes_for(num_tokens))
    for engine, other in itertools.combinations(engines, 2):
        engine.scheduler.share_memory_with(other.scheduler)
    return engines


def step_all(engines):
    for engine in engines:
        engine.step()
        assert sum(each.pool.used_bytes for each in engines) <= engine.pool.budget_bytes


def test_busy_models_stay_within_one_budget_and_lose_no_request():
    engines = neighbours(3, 1024)
    for seed in range(6):
        rng = random.Random(seed)
        requests = []
        for index in range(12):
            prompt = random_tokens(rng.randrange(4), rng.choice([5, 250, 500, 900]))
            requests.append(generating(prompt, rng.choice([1, 20, 100]), idle=index == 3))
            rng.choice(engines).submit(requests[-1])
            for _ in range(rng.choice([0, 1, 30])):
                step_all(engines)
        for _ in range(2000):
            step_all(engines)
        assert [len(request.listener.tokens) for request in requests] == [request.max_tokens for request in requests]
    for engine in engines:
        assert_no_leak(engine)


def test_one_model_s_endless_reply_does_not_keep_another_waiting_for_ever(monkeypatch):
    monkeypatch.setattr(fairness, "TURN_STEPS", 20)
    engines = neighbours(2, 2048)
    endless = generating(range(50), 10**6)
    large = generating(random_tokens(0, 2000), 1)
    engines[0].submit(endless)
    engines[1].submit(large)
    for _ in range(20 + 50 + RETRY_STEPS + 12):
        step_all(engines)
    assert large.listener.reason == "length"
    num_tokens = len(endless.listener.tokens)
    for _ in range(3):
        step_all(engines)
    assert len(endless.listener.tokens) > num_tokens


def test_the_least_recently_used_snapshot_of_any_model_goes_first():
    engines = neighbours(3, 1)
    for engine in engines:
        set_budget(engine, 2 * engine.pool.bytes_for(1))
    for engine in engines:
        finish(engine, generating([1, 2, 3], 0))
    assert [engine.cache.num_snapshots for engine in engines] == [0, 1, 1]


def test_models_on_one_backend_share_the_budget_that_each_was_given():
    backend = NativeBackend(1)
    settings = Settings(model=TINY_GGUF, cache_memory=2_000_000)
    with LoadedModel(settings, MediaAccess(), backend) as first, LoadedModel(settings, MediaAccess(), backend) as last:
        prompt = Prompt([70] * (first.facts.context - 8), raw=True)
        options = Options(ignore_eos=True, max_tokens=100)
        submissions = [model.submit([model.prepare_completion(prompt, options)]) for model in (first, last)]
        replies = [reply for submission in submissions for reply in submission.replies()]
        assert [(reply.finish_reason, reply.usage.completion_tokens) for reply in replies] == [("length", 8)] * 2
        assert first.stats().cache_bytes + last.stats().cache_bytes <= 2_000_000
        plan = first.facts.memory
        assert plan.sequence(first.facts.context) <= 2_000_000 < plan.sequence(first.facts.context + 1)
    assert describe_model(settings).usable_context == first.facts.context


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
import os, sys, threading, qwenlet
from qwenlet.engine import request

def ask(model):
    return model.chat("What is the capital of France?", temperature=0).content

model = qwenlet.load(sys.argv[1], threads=2)
ask(model)
stream = model.stream("Count to 20.")
next(stream)

# The fork comes while the engine's thread is inside a cached property.
Sampler, inside, forked = request.Sampler, threading.Event(), threading.Event()
def held_up(sampling):
    request.Sampler = Sampler
    inside.set()
    forked.wait()
    return Sampler(sampling)
request.Sampler = held_up
threading.Thread(target=ask, args=[model]).start()
inside.wait()

if os.fork():
    forked.set()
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
for _ in range(16):  # these take the ids of the lost threads, with which a new thread would own their locks
    threading.Thread(target=forked.wait, daemon=True).start()
with qwenlet.load(sys.argv[1], threads=2) as own:
    print("child:", ask(own))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there is fork safe enough to be anyone's default")
def test_a_forked_process_is_told_to_load_its_own_model_and_can():
    done = subprocess.run([sys.executable, "-c", FORKING, TINY_GGUF], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    *refusals, tokenized, child, parent = done.stdout.splitlines()
    assert len(refusals) == 3 and all("forked" in line and "Load it inside the worker" in line for line in refusals)
    assert tokenized == "tokenized"
    assert child == "child: The capital of France is Paris."
    assert parent == "parent: The capital of France is Paris."
