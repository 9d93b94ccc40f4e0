"""The scheduler, the prefix cache and speculation, through the real model."""

import asyncio
import os
import random
import stat
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import CASES, TINY, TINY_FUSED, TINY_GGUF, WEATHER, as_raw, ask, assembled, assert_close, cli, parts_of
from hypothesis import given, settings
from hypothesis import strategies as st

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.core.batch import Span
from qwenlet.engine import speculation
from qwenlet.engine.drafters import DraftVocabulary, look_up
from qwenlet.engine.request import Listener, Request, Steering
from qwenlet.engine.sampling import Sampler, Sampling

FILLER = "The road turns north. Rain fell all night. The shop opens early. "


class Recorder(Listener):
    def __init__(self, script=()):
        self.script, self.tokens, self.logits, self.reason, self.cached = script, [], [], None, None

    def on_progress(self, num_read, num_cached):
        self.cached = num_cached

    def steer(self, logits):
        self.logits.append(logits.copy())
        return Steering(forced=self.script[len(self.tokens)] if self.script else None)

    def on_token(self, token):
        self.tokens.append(token)

    def on_finish(self, reason, error):
        assert self.reason is None
        self.reason, self.error = reason, error


def engine_for(path=TINY, **options):
    return assembled(path, **options).engine


def finish(engine, *requests):
    engine.submit(*requests)
    for _ in range(5000):
        if not engine.busy:
            return [request.listener for request in requests]
        engine.step()
    raise AssertionError("the engine makes no progress")


def generating(prompt, count=4, **more):
    return Request(list(prompt), Recorder(), max_tokens=count, **more)


def random_tokens(seed, count):
    return random.Random(seed).choices(range(1100), k=count)


def assert_no_leak(engine):
    assert not engine.busy
    engine.cache.clear()
    assert engine.pool.used_bytes == 0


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


@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
@pytest.mark.parametrize("kind", ["exact", "quantized", "attention only", "torch"])
def test_any_mix_of_features_equals_a_cold_lone_plain_run(
    plain, attention_only, tmp_path_factory, monkeypatch, seed, kind
):
    rng, folder = random.Random(seed), tmp_path_factory.mktemp("prefixes")
    path, quant = {"quantized": (TINY_GGUF, None), "attention only": (attention_only, "none")}.get(kind, (TINY, "none"))
    device = "torch-cpu" if kind == "torch" else "cpu"
    monkeypatch.setattr(speculation, "best_depth", lambda *_: (rng.uniform(1, 3), rng.randrange(8)))
    document = random_tokens(seed, 600)
    history = [document[: rng.randrange(1, 600)]]
    for _ in range(2):  # the second engine is a restart
        service = assembled(
            path, quant=quant, threads=rng.randint(1, 3), cache_dir=folder, max_streams=rng.randint(1, 5), device=device
        )
        engine, requests = service.engine, []
        engine.scheduler._chunk_tokens = rng.choice([13, 64, 256])
        engine.pool.budget_bytes = int(engine.pool.bytes_for(1024) * rng.choice([1, 1.6, 2.5, 50]))
        for _ in range(7):
            if kind == "quantized":
                case = rng.choice(list(CASES.values()))
                prompt = service.preparer.prompt(case["messages"], Options(tools=case["tools"], think=case["think"]))
                request = generating(
                    prompt.ids,
                    min(len(service.preparer.prompter.tokenizer.encode(case["raw"])), 40),
                    marks=prompt.marks,
                )
            else:
                start = rng.choice(history)[:900]
                ids = rng.choice([start, start[: rng.randrange(len(start))], document[:250]]) + random_tokens(
                    rng.random(), rng.randint(1, 40)
                )
                request = generating(
                    ids,
                    rng.randint(1, 24),
                    marks=rng.sample(range(len(ids)), min(2, len(ids))),
                    idle=rng.random() < 0.1,
                )
                # A scripted reply keeps two runs together where logits nearly tie; its repeats get drafts accepted.
                request.listener.script = [rng.choice([*[ids[-1 - i % 3 % len(ids)]] * 5, 7]) for i in range(24)]
                history.append(ids + request.listener.script[: request.max_tokens])
            engine.submit(request)
            requests.append(request)
            for _ in range(rng.choice([0, 0, 1, 4, 40])):
                engine.step()
                assert engine.pool.used_bytes <= engine.pool.budget_bytes
            if rng.random() < 0.2:
                rng.choice(requests).cancelled = True
            if rng.random() < 0.2:
                engine.cache.evict()
        finish(engine)
        assert_no_leak(engine)
        for request in requests:
            got = request.listener
            expected = plain(path, quant, Request(request.prompt, Recorder(got.script), max_tokens=request.max_tokens))
            assert got.reason == "length" or (got.reason == "cancelled" and request.cancelled), got.error
            assert got.tokens == expected.tokens[: len(got.tokens) if request.cancelled else None]
            for ours, theirs in zip(got.logits if quant else [], expected.logits):
                assert_close(ours, theirs)


@pytest.mark.parametrize("think", [False, True])
def test_a_turn_reads_only_the_last_exchange(think):
    with qwenlet.load(TINY_GGUF) as model:
        messages, previous = [{"role": "system", "content": FILLER * 3}], ""
        for turn in range(20):
            question = f"Count to {turn + 2}."
            messages.append({"role": "user", "content": question})
            reply = model.chat(messages, think=think, temperature=0, max_tokens=120)
            read = reply.usage.prompt_tokens - reply.usage.cached_tokens
            assert turn == 0 or read <= len(model.tokenize(previous)) + len(model.tokenize(question)) + 32
            messages.append(reply.message())
            previous, before = reply.content, previous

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
        while parts_of(model).engine.busy:
            time.sleep(0.01)
        usage = model.chat(
            [*messages, second.message(), {"role": "user", "content": "Hi."}], WEATHER, max_tokens=1
        ).usage
        assert usage.prompt_tokens - usage.cached_tokens <= 16


def test_idle_work_yields_to_any_request():
    engine, idle, urgent = engine_for(), generating(random_tokens(0, 900), 0, idle=True), generating([5, 6, 7], 3)
    engine.submit(idle)
    engine.step()
    engine.submit(urgent)
    while not urgent.listener.reason:
        engine.step()
        assert not [job for job in engine.scheduler.running if job.request.idle]
    finish(engine)
    assert finish(engine, generating([*idle.prompt, 1]))[0].cached == 900


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("length", [370, 3000])
def test_many_questions_read_a_shared_start_about_once(together, length):
    engine, document = engine_for(), random_tokens(0, length)
    requests = [generating(document + random_tokens(i + 1, 20), 2) for i in range(30)]
    listeners = finish(engine, *requests) if together else [finish(engine, request)[0] for request in requests]
    assert sum(length + 20 - listener.cached for listener in listeners) <= length + 30 * 20 + 64


def test_a_cancelled_request_is_freed_within_a_step_and_keeps_its_progress():
    engine, request = engine_for(), generating(random_tokens(0, 4000))
    engine.submit(request)
    for _ in range(3):
        engine.step()
    done, request.cancelled = engine.scheduler.running[0].num_read, True
    engine.step()
    assert request.listener.reason == "cancelled" and not engine.busy
    assert finish(engine, generating(request.prompt))[0].cached == done > 500


def test_a_long_prompt_stalls_neither_a_stream_nor_a_newcomer():
    engine = engine_for()
    stream, long, late = generating([1, 2, 3], 20), generating(random_tokens(0, 5000)), generating([4, 5, 6], 1)
    engine.submit(stream, long)
    for step in range(20):
        engine.step()
        assert len(stream.listener.tokens) > step or stream.listener.reason
    engine.submit(late)
    engine.step()
    assert late.listener.tokens and not long.listener.tokens


def test_short_memory_makes_requests_wait_or_start_again_and_loses_none(plain):
    engine = engine_for(quant="none")
    engine.pool.budget_bytes = 2 * engine.pool.bytes_for(256) + engine.pool.page_bytes // 2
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
    healthy, bad_listener, bad_step = generating([1, 2], 8), generating([3, 4], 8), generating([5, 999], 8)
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


@pytest.mark.parametrize("path", [TINY, TINY_GGUF])
def test_the_mtp_head_is_wired_as_it_was_trained(path):
    service, first, second = assembled(path), [], []
    decoder, pool = service.engine.decoder, service.engine.pool
    decoder.choose_draft_tokens(np.arange(1280))
    for case in CASES.values():
        prompt = service.preparer.prompt(case["messages"], Options(tools=case["tools"], think=case["think"])).ids
        reply, state = service.preparer.prompter.tokenizer.encode(case["raw"]), pool.new_sequence()
        pool.grow(state, 512)
        for index, tokens in enumerate([prompt, *([token] for token in reply[:-3])]):
            span = Span(state, tokens)
            decoder.commit(span, decoder.forward([span])[0])
            (guesses,) = decoder.draft([state], [reply[index]], 2)
            first.append(guesses[0] == reply[index + 1])
            second.append(guesses[1] == reply[index + 2])
    print(f"first drafts: {sum(first)} of {len(first)}; second: {sum(second)}")
    assert np.mean(first) >= 0.98


@pytest.mark.parametrize("path", [TINY_GGUF, TINY_FUSED])
def test_speculation_changes_no_sampled_reply(path, monkeypatch):
    monkeypatch.setattr(speculation, "best_depth", lambda *_: (2, 3))
    with qwenlet.load(path) as fast, qwenlet.load(path, speculate=False) as slow:
        for seed in range(8):
            options = {"temperature": 2.5, "seed": seed, "max_tokens": 40, "frequency_penalty": 0.3, "think": True}
            assert as_raw(fast.chat("Think forever.", **options)) == as_raw(slow.chat("Think forever.", **options))
        speculator = parts_of(fast).engine.speculator
        assert 0 < speculator.num_accepted < speculator.num_drafted


def test_drafting_stops_when_drafts_miss():
    engine = engine_for()
    finish(engine, Request([1, 2, 3], Recorder(random_tokens(0, 600)), max_tokens=600))
    assert engine.speculator.num_drafted < 120
    assert (
        speculation.best_depth(0.9, 0.1, 7)[1]
        > speculation.best_depth(0.5, 0.1, 7)[1]
        > speculation.best_depth(0.9, 1, 7)[1]
        == 0
    )


@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=40))
def test_lookup_agrees_with_a_plain_search(tokens):
    found = [
        (n, end) for n in (8, 4, 2) for end in range(len(tokens) - 1, n - 1, -1) if tokens[end - n : end] == tokens[-n:]
    ]
    assert look_up(array("i", tokens)) == ((found[0][0], (tokens[found[0][1] :] * 7)[:7]) if found else (0, []))


def test_the_draft_vocabulary_follows_the_conversation():
    scripts = np.where(np.arange(248_077) >= 150_000, np.arange(248_077) % 7, 0)  # mixed, as in the real vocabulary
    vocabulary, language = DraftVocabulary(49152, 248_320, lambda: scripts), np.flatnonzero(scripts == 3)
    assert not set(language[:-100]) & set(vocabulary.update()) and vocabulary.update() is None
    vocabulary.observe(language[:6000:60].tolist())
    assert {0, 248046, *language[:6000]} <= set(vocabulary.update())


def test_penalties_count_generated_tokens(tiny):
    sampler = Sampler(
        Sampling(presence_penalty=1, frequency_penalty=0.5, repetition_penalty=2, logit_bias={3: 4}),
    )
    for token in (0, 0, 1):
        sampler.record(token)
    logits = np.array([8, -1, 2.5, -2], np.float32)
    assert sampler.choose(logits) == 2
    assert logits.tolist() == [8 / 2 - 1 - 1, -1 * 2 - 1 - 0.5, 2.5, 2]


def cached_tokens(folder, prompt, path=TINY_GGUF, **options):
    engine = engine_for(path, cache_dir=folder, **options)
    (listener,) = finish(engine, generating(prompt, marks=[len(prompt) - 4]))
    assert_no_leak(engine)
    return listener.cached, listener.tokens


def test_saved_prefixes_are_private_bounded_and_tied_to_the_model(tmp_path):
    prompt = random_tokens(0, 300)
    _, expected = cached_tokens(tmp_path, prompt)
    assert cached_tokens(tmp_path, prompt) == (296, expected)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}
    assert cached_tokens(tmp_path, prompt, TINY_FUSED)[0] == 0
    assert cached_tokens(tmp_path, prompt, kv_cache="q8")[0] == 0
    assert cached_tokens(tmp_path, prompt, context=300_000)[0] == 0
    own = next(tmp_path.iterdir()) / "notes.txt"
    own.write_text("not a prefix")
    cached_tokens(tmp_path, random_tokens(1, 300), cache_dir_size=3_000_000)
    assert sum(path.stat().st_size for path in own.parent.iterdir()) <= 3_000_012 and own.exists()


@pytest.mark.parametrize("kind", ["296-*.state", "256-*.page"])
@pytest.mark.parametrize("damage", ["flip", "cut", "swap", "remove", "version"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, kind, damage):
    prompt = random_tokens(0, 300)
    _, expected = cached_tokens(tmp_path / "a", prompt)
    cached_tokens(tmp_path / "b", random_tokens(1, 300))
    (path,), (other,) = (tmp_path / "a").rglob(kind), (tmp_path / "b").rglob(kind)
    data = path.read_bytes()
    changed = {"flip": data[:999] + bytes([data[999] ^ 1]) + data[1000:], "cut": data[:-1], "swap": other.read_bytes()}
    path.unlink() if damage == "remove" else path.write_bytes(changed.get(damage, data[:7] + b"\x09" + data[8:]))
    earlier = 268 if kind.endswith("state") else 0  # another snapshot, which shares that page
    assert cached_tokens(tmp_path / "a", prompt) == (earlier, expected)
    assert cached_tokens(tmp_path / "a", prompt) == (296, expected)


def test_two_processes_share_a_folder_and_a_later_run_starts_from_it(tmp_path):
    import json

    def run(question):
        done = cli(
            "run",
            "-m",
            TINY_GGUF,
            "--cache-dir",
            tmp_path,
            "--json",
            "--max-tokens",
            3,
            question,
            stdin=(FILLER * 80).encode(),
        )
        return json.loads(done.stdout)["usage"]

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, ["What is the password?"] * 2))
    usage = run("Count to 3.")
    assert usage["prompt_tokens"] - usage["cached_tokens"] <= 64 < usage["cached_tokens"]
    assert not list(tmp_path.rglob("*.tmp"))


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
