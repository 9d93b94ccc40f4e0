"""Batching, caching and speculation together, through the real model."""

import asyncio
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers import CASES, TINY, TINY_GGUF, as_raw, ask, assembled, assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from stepping import Recorder, Waits, assert_no_leak, engine_for, finish, generating, random_tokens, set_budget

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.engine import fairness, speculation
from qwenlet.engine.chunks import SHARED_CHUNK_TOKENS
from qwenlet.engine.request import Request
from qwenlet.engine.sampling import Sampler, Sampling


@pytest.fixture(scope="module")
def plain():
    """A cold, lone run with no speculation, per model."""
    engines = {}

    def run(path, quant, request):
        if (path, quant) not in engines:
            engines[path, quant] = engine_for(path, quant=quant, speculate=False, prefix_cache=False)
        return finish(engines[path, quant], request)[0]

    return run


@pytest.fixture(scope="module")
def attention_only(tmp_path_factory):
    import shutil

    import torch
    import transformers

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llama")
    config = transformers.LlamaConfig(
        vocab_size=1190,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    shutil.copy(TINY / "tokenizer.json", folder)
    return folder


def trained_request(rng, parts):
    """One of the tiny model's own tasks, whose reply has no near ties for rounding to tip."""
    case = rng.choice(list(CASES.values()))
    prompt = parts.preparer.prompt(case["messages"], Options(tools=case["tools"], think=case["think"]))
    num_tokens = len(parts.preparer.prompter.tokenizer.encode(case["raw"]))
    return generating(prompt.ids, min(num_tokens, 40), marks=prompt.marks)


def scripted_request(rng, history, document):
    """Goes on from an earlier sequence, or branches off one, and adds itself to the history."""
    earlier = rng.choice(history)[:900]
    start = rng.choice([earlier, earlier[: rng.randrange(len(earlier))], document[:250]])
    ids = start + random_tokens(rng.random(), rng.randint(1, 40))
    marks = rng.sample(range(len(ids)), min(2, len(ids)))
    request = generating(ids, rng.randint(1, 24), marks=marks, idle=rng.random() < 0.1)
    # A scripted reply keeps two runs together where logits nearly tie; its repeats get drafts accepted.
    repeats = [ids[-1 - index % 3 % len(ids)] for index in range(24)]
    request.listener.script = [token if rng.random() < 5 / 6 else 7 for token in repeats]
    history.append(ids + request.listener.script[: request.max_tokens])
    return request


def run_with_disturbances(rng, engine, make_request):
    """Runs seven requests under a random budget, while some are cancelled and evicted. Returns them."""
    chunk_tokens = rng.choice([13, 64, 256])
    engine.scheduler._chunk_tokens = chunk_tokens
    budget = int(engine.pool.bytes_for(1024) * rng.choice([1, 1.6, 2.5, 50]))
    set_budget(engine, budget)
    waits = Waits(engine)
    requests = []
    for _ in range(7):
        requests.append(make_request())
        engine.submit(requests[-1])
        for _ in range(rng.choice([0, 0, 1, 4, 40])):
            waits.step()
            assert engine.pool.used_bytes <= budget
        if rng.random() < 0.2:
            rng.choice(requests).cancelled = True
        if rng.random() < 0.2:
            engine.cache.evict()
    # Nobody waits for longer than the others' work takes, at half a chunk a step. test_fairness.py has endless loads.
    half_chunk = min(chunk_tokens, SHARED_CHUNK_TOKENS) // 2
    most_steps = sum(len(request.prompt) // half_chunk + request.max_tokens + 4 for request in requests)
    while engine.busy:
        waits.step()
        assert waits.longest <= most_steps
    assert_no_leak(engine)
    return requests


@pytest.fixture
def check_mix(plain, request, tmp_path_factory, monkeypatch):
    fixture = request.getfixturevalue  # so that only the model that needs PyTorch imports it

    def check(kind, seed):
        rng = random.Random(seed)
        path = fixture("attention_only") if kind == "attention only" else TINY_GGUF if kind == "quantized" else TINY
        quant = None if kind == "quantized" else "none"
        device = {"torch": "torch-cpu", "mlx": "mlx-cpu"}.get(kind, "cpu")
        folder = tmp_path_factory.mktemp("prefixes")
        monkeypatch.setattr(speculation, "best_depth", lambda *_: (rng.uniform(1, 3), rng.randrange(8)))
        monkeypatch.setattr(fairness, "TURN_STEPS", rng.choice([2, 10, 512]))
        document = random_tokens(seed, 600)
        history = [document[: rng.randrange(1, 600)]]
        for _ in range(2):  # the second engine is a restart
            sizes = {"threads": rng.randint(1, 3), "max_streams": rng.randint(1, 5)}
            parts = assembled(path, quant=quant, cache_dir=folder, device=device, **sizes)
            make_request = partial(scripted_request, rng, history, document)
            if kind == "quantized":
                make_request = partial(trained_request, rng, parts)
            for request in run_with_disturbances(rng, parts.engine, make_request):
                got = request.listener
                alone = Request(request.prompt, Recorder(got.script), max_tokens=request.max_tokens)
                expected = plain(path, quant, alone)
                assert got.reason == "length" or (got.reason == "cancelled" and request.cancelled), got.error
                assert got.tokens == expected.tokens[: len(got.tokens) if request.cancelled else None]
                for ours, theirs in zip(got.logits if quant else [], expected.logits):
                    assert_close(ours, theirs)

    return check


@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
@pytest.mark.parametrize("kind", ["exact", "quantized", "attention only", "torch"])
def test_any_mix_of_features_equals_a_cold_lone_plain_run(check_mix, kind, seed):
    check_mix(kind, seed)


@pytest.mark.slow
def test_a_mix_of_features_on_mlx_equals_a_cold_lone_plain_run(check_mix):
    check_mix("mlx", 0)


def test_idle_work_yields_to_any_request():
    engine = engine_for()
    idle = generating(random_tokens(0, 900), 0, idle=True)
    urgent = generating([5, 6, 7], 3)
    engine.submit(idle)
    engine.step()
    engine.submit(urgent)
    while not urgent.listener.reason:
        engine.step()
        assert not [job for job in engine.scheduler.running if job.request.idle]
    finish(engine)
    assert finish(engine, generating([*idle.prompt, 1]))[0].cached == 900


def test_a_cancelled_request_is_freed_within_a_step_and_keeps_its_progress():
    engine = engine_for()
    request = generating(random_tokens(0, 4000))
    engine.submit(request)
    for _ in range(3):
        engine.step()
    done = engine.scheduler.running[0].num_computed
    request.cancelled = True
    engine.step()
    assert request.listener.reason == "cancelled" and not engine.busy
    assert finish(engine, generating(request.prompt))[0].cached == done > 500


def test_a_long_prompt_stalls_neither_a_stream_nor_a_newcomer():
    engine = engine_for()
    stream = generating([1, 2, 3], 20)
    long = generating(random_tokens(0, 5000))
    late = generating([4, 5, 6], 1)
    engine.submit(stream, long)
    for step in range(20):
        engine.step()
        assert len(stream.listener.tokens) > step or stream.listener.reason
    engine.submit(late)
    engine.step()
    assert late.listener.tokens and not long.listener.tokens


def test_short_memory_makes_requests_wait_or_start_again_and_loses_none(plain):
    engine = engine_for(quant="none")
    set_budget(engine, 2 * engine.pool.bytes_for(256) + engine.pool.page_bytes // 2)
    requests = [Request(random_tokens(i, 250), Recorder(range(20)), max_tokens=20) for i in range(4)]
    for request, got in zip(requests, finish(engine, *requests)):
        assert_close(
            got.logits[19], plain(TINY, "none", Request(request.prompt, Recorder(range(20)), max_tokens=20)).logits[19]
        )
    (hopeless,) = finish(engine, generating(random_tokens(0, 9000)))
    assert "9,000 tokens need" in str(hopeless.error) and "--cache-memory" in str(hopeless.error)
    assert_no_leak(engine)


def test_a_failure_takes_only_its_own_request(monkeypatch):
    engine = engine_for()
    healthy = generating([1, 2], 8)
    bad_listener = generating([3, 4], 8)
    bad_step = generating([5, 999], 8)
    bad_listener.listener.on_token = lambda _: 1 / 0
    forward = engine.decoder.forward

    def failing(spans):
        outputs = forward(spans)
        if any(999 in span.tokens for span in spans):
            raise MemoryError
        return outputs

    monkeypatch.setattr(engine.decoder, "forward", failing)
    finish(engine, healthy, bad_listener, bad_step)
    assert healthy.listener.tokens == finish(engine_for(), generating([1, 2], 8))[0].tokens
    assert isinstance(bad_listener.listener.error, ZeroDivisionError)
    assert "ran out of memory" in str(bad_step.listener.error)
    assert_no_leak(engine)


def test_threads_and_tasks_get_their_own_answers(tiny):
    cases = list(CASES.values()) * 3
    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(lambda case: as_raw(ask(tiny, case)), cases)) == [case["raw"] for case in cases]

    async def gather():
        return await asyncio.gather(*(tiny.achat(CASES[name]["messages"], temperature=0) for name in ("fact", "count")))

    assert [reply.content for reply in asyncio.run(gather())] == [CASES["fact"]["raw"], CASES["count"]["raw"]]


def test_penalties_count_generated_tokens(tiny):
    sampler = Sampler(
        Sampling(presence_penalty=1, frequency_penalty=0.5, repetition_penalty=2, logit_bias={3: 4}),
    )
    for token in (0, 0, 1):
        sampler.record(token)
    logits = np.array([8, -1, 2.5, -2], np.float32)
    assert sampler.choose(logits) == 2
    assert logits.tolist() == [8 / 2 - 1 - 1, -1 * 2 - 1 - 0.5, 2.5, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="only there can psutil read the state of a thread")
def test_an_idle_model_sleeps_and_a_closed_one_lets_go():
    import psutil

    process = psutil.Process(os.getpid())
    before = {thread.id for thread in process.threads()}
    with qwenlet.load(TINY_GGUF, threads=4) as model:
        model.chat("Hi", max_tokens=2)
        ours = [psutil.Process(thread.id) for thread in process.threads() if thread.id not in before]
        for _ in range(500):
            if all(thread.status() == "sleeping" for thread in ours):
                break
            time.sleep(0.01)
        assert len(ours) >= 4 and all(thread.status() == "sleeping" for thread in ours)
    with pytest.raises(qwenlet.Error, match="closed"):
        model.chat("Hi")
