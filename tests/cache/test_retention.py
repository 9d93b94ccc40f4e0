"""Which snapshots stay in memory, and for how long."""

import random
import time

import pytest
from helpers import TINY_GGUF, assembled, parts_of, wait_for
from stepping import FILLER, assert_no_leak, engine_for, finish, generating, random_tokens, without_arithmetic

import qwenlet
from qwenlet.cache import snapshot
from qwenlet.cache.prefix import KEPT_WHEN_LOW, LOW_MEMORY_BYTES
from qwenlet.chat.options import Options
from qwenlet.engine import loop


class Chats:
    """Asks a model that does no arithmetic, with the real prompts and their marks."""

    def __init__(self):
        parts = assembled(TINY_GGUF, speculate=False, threads=1)
        self.preparer = parts.preparer
        self.engine = without_arithmetic(parts.engine)

    def ask(self, messages):
        """Returns the numbers of tokens that were cached, and that were prefilled."""
        prompt = self.preparer.prompt(messages, Options())
        (listener,) = finish(self.engine, generating(prompt.ids, 2, marks=prompt.marks, keep_reply=False))
        return listener.cached, len(prompt.ids) - listener.cached


def user(text):
    return {"role": "user", "content": text}


def next_turn(messages):
    return [*messages, {"role": "assistant", "content": "Paris."}, user("And?")]


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": FILLER * 20}]], ids=["alone", "after a system"])
@pytest.mark.parametrize("repeats", [1, 2])
def test_one_word_questions_keep_a_few_snapshots(system, repeats):
    chats = Chats()
    for index in list(range(80)) * repeats:
        _, num_prefilled = chats.ask([*system, user(f"Q{index}")])
        assert index == 0 or num_prefilled < 20
        assert chats.engine.cache.num_snapshots <= snapshot.ALWAYS_KEPT + (3 if system else 0)  # in the system text


@pytest.mark.parametrize("length, most", [(50, 10), (200, 20), (280, 23)])
def test_longer_prompts_keep_more(length, most):
    engine = without_arithmetic(engine_for(TINY_GGUF, speculate=False))
    for seed in range(80):
        finish(engine, generating(random_tokens(seed, length), 0))
    assert engine.cache.num_snapshots == most
    assert_no_leak(engine)


def test_a_long_chat_outlasts_many_one_word_questions():
    chats = Chats()
    messages = [user(FILLER * 20)]
    chats.ask(messages)
    for index in range(80):
        chats.ask([user(f"Q{index}")])
    assert chats.ask(next_turn(messages))[1] < 32


def test_a_short_chat_hits_at_every_turn_and_once_it_is_seen_to_go_on_outlasts_many_questions():
    chats = Chats()
    messages = [user("Hi")]
    chats.ask(messages)
    for num_between in (snapshot.ALWAYS_KEPT - 1, 40, 40, 40):
        for index in range(num_between):
            chats.ask([user(f"Q{len(messages)} {index}")])
        messages = next_turn(messages)
        num_cached, num_prefilled = chats.ask(messages)
        assert num_cached > 0 and num_prefilled < 32


def test_sixteen_short_chats_that_take_turns_all_hit_from_their_third_turn():
    chats = Chats()
    conversations = [[user(f"Q{index}")] for index in range(16)]
    for turn in range(1, 7):
        for index in range(16):
            num_cached, num_prefilled = chats.ask(conversations[index])
            assert turn < 3 or (num_cached > 0 and num_prefilled < 32)
            conversations[index] = next_turn(conversations[index])


def test_unused_snapshots_expire_the_cheapest_first():
    engine = without_arithmetic(engine_for(TINY_GGUF, speculate=False))
    long = random_tokens(0, 5000)
    finish(engine, generating(long, 0))
    finish(engine, generating(random_tokens(1, 20), 0))
    num_snapshots = engine.cache.num_snapshots
    now = time.monotonic()
    engine.cache.tidy(now + 60)
    assert engine.cache.num_snapshots == num_snapshots
    engine.cache.tidy(now + 3600)
    assert engine.cache.num_snapshots < num_snapshots
    assert finish(engine, generating(random_tokens(1, 21), 0))[0].cached == 0
    assert finish(engine, generating([*long, 1], 0))[0].cached == 5000
    engine.cache.tidy(now + 24 * 3600)
    assert engine.pool.used_bytes == 0


def test_an_idle_model_lets_its_snapshots_expire(monkeypatch):
    monkeypatch.setattr(loop, "TIDY_SECONDS", 0.01)
    with qwenlet.load(TINY_GGUF, threads=1) as model:
        model.chat("Hi", max_tokens=1)
        assert parts_of(model).engine.cache.num_snapshots == 1
        monkeypatch.setattr(snapshot, "LONGEST_LIFE_SECONDS", 0)
        wait_for(lambda: model._loaded.stats().cache_bytes == 0)


def test_snapshots_give_way_when_the_machine_runs_short_but_the_latest_stay():
    engine = without_arithmetic(engine_for(TINY_GGUF, speculate=False))
    for seed in range(10):
        finish(engine, generating(random_tokens(seed, 200), 0))
    engine.pool.free_bytes = lambda: LOW_MEMORY_BYTES - 3 * engine.pool.bytes_for(200)
    engine.cache.tidy(time.monotonic())
    assert engine.cache.num_snapshots == 7
    running = generating([1, 2, 3], 5, keep_reply=False)
    engine.submit(running)
    engine.step()
    engine.pool.free_bytes = lambda: 0
    engine.cache.tidy(time.monotonic())
    assert engine.cache.num_snapshots == KEPT_WHEN_LOW
    finish(engine)
    assert running.listener.reason == "length"
    assert finish(engine, generating(random_tokens(9, 201), 0))[0].cached == 200


@pytest.mark.parametrize("seed", range(4))
def test_a_snapshot_s_worth_is_what_a_plain_search_says_it_saves(seed):
    rng = random.Random(seed)
    engine = without_arithmetic(engine_for(TINY_GGUF, speculate=False))
    prompts = [[1]]
    for _ in range(60):
        prompts.append(rng.choice(prompts) + random_tokens(rng.random(), rng.randint(1, 60)))
        finish(engine, generating(prompts[-1], 0))
        if rng.random() < 0.2:
            engine.cache.evict()
        kept = {tuple(one.tokens): one for one in engine.cache._snapshots}
        for tokens, one in kept.items():
            is_end = not any(tokens == other[:-1][: len(tokens)] for other in kept)
            earlier = [other for other in kept if other == tokens[:-1][: len(other)]]
            next_best = max((len(other) for other in earlier if kept[other].num_hits > 1 or not is_end), default=0)
            assert one.worth - (len(tokens) - next_best) in (0, snapshot.EXPECTED_BONUS_TOKENS)
